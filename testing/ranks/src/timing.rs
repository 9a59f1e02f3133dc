//! The time of an all-reduce. `collectives_peer.py` measures PyTorch's in the same way.

use std::time::Instant;

use anyaccel::{Buffer, Communicator, DeviceManager, Reduction, Result};

const ROUNDS: usize = 7;

pub fn print(world: &Communicator) -> Result<()> {
    let device = world.device();
    for bytes in (12..=26).step_by(2).map(|power| 1usize << power) {
        let mut data = Buffer::<f32>::zeroed(bytes / 4, device)?;
        let calls = if bytes <= 1 << 20 { 10 } else { 2 };
        let (mut whole, mut host) = (Vec::new(), Vec::new());
        for _ in 0..=ROUNDS {
            world.barrier()?;
            let start = Instant::now();
            for _ in 0..calls {
                world.all_reduce(&mut data, Reduction::Sum)?;
            }
            host.push(start.elapsed() / calls);
            device.manager().synchronize(device)?;
            whole.push(start.elapsed() / calls);
        }
        // The first round warms up.
        let [whole, host] = [whole, host].map(|mut times| {
            times[1..].sort();
            times[1 + ROUNDS / 2].as_secs_f64() * 1e6
        });
        if world.rank().get() == 0 {
            println!("time {bytes} {whole:.1} {host:.1}");
        }
    }
    Ok(())
}

//! The time of an all-reduce. `collectives_peer.py` measures PyTorch's in the same way.

use std::time::Instant;

use anyaccel::{Buffer, Communicator, Device, DeviceManager, Error, Reduction, Result, Wait};

const ROUNDS: usize = 7;

/// Opens the device once a line has come, and says so. `in_turn` in `collectives.py` has the reason.
pub fn open_in_turn(device: Device) -> Result<()> {
    std::io::stdin().read_line(&mut String::new()).map_err(Error::host)?;
    Buffer::<u8>::zeroed(1, device)?.to_vec(None)?;
    println!("open");
    Ok(())
}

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

/// The median host time of a small all-reduce, and the median time of one that is waited for, in µs.
pub fn print_of_a_call(world: &Communicator) -> Result<()> {
    let mut data = Buffer::<f32>::zeroed(1024, world.device())?;
    let (mut queued, mut waited) = (Vec::new(), Vec::new());
    for _ in 0..40 {
        for _ in 0..10 {
            let start = Instant::now();
            world.all_reduce(&mut data, Reduction::Sum)?;
            queued.push(start.elapsed());
        }
        world.barrier()?;
        let start = Instant::now();
        world.all_reduce(&mut data, Reduction::Sum)?.wait()?;
        waited.push(start.elapsed());
    }
    let [queued, waited] = [queued, waited].map(|mut times| {
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1e6
    });
    println!("call {queued:.2} {waited:.1}");
    Ok(())
}

/// For a CPU, where the peers' calls block: the time when each call is waited for, and when only the last is.
/// `scripts/cpu` has the same loop for gloo and for Open MPI.
pub fn print_on_the_host(world: &Communicator) -> Result<()> {
    for bytes in (12..=26).step_by(2).map(|power| 1usize << power) {
        let mut data = Buffer::<f32>::new(bytes / 4, world.device())?;
        data.fill(0.0, None)?;
        let calls = ((16 << 20) / bytes).clamp(1, 200) as u32;
        let mut median = |waits: bool| {
            let mut times = Vec::new();
            for _ in 0..=ROUNDS {
                world.barrier()?;
                let start = Instant::now();
                for call in 1..=calls {
                    let done = world.all_reduce(&mut data, Reduction::Sum)?;
                    if waits || call == calls {
                        done.wait()?;
                    }
                }
                times.push(start.elapsed() / calls);
            }
            times[1..].sort();
            Result::<f64>::Ok(times[1 + ROUNDS / 2].as_secs_f64() * 1e6)
        };
        let (waited, queued) = (median(true)?, median(false)?);
        if world.rank().get() == 0 {
            println!("time {bytes} {waited:.2} {queued:.2}");
        }
    }
    Ok(())
}

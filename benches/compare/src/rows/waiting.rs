//! How late a wait that leaves the core to others sees a kernel end.
//!
//! Lateness is counted from when a spinning wait sees the end. anyaccel polls, and cannot foresee the end of a kernel whose
//! length varies. The share of a core is that of the whole process, and is mostly the cost of waking the thread that polls.

use std::time::Instant;

use anyaccel::{Buffer, Device, Event, Grid, Wait};

use crate::Result;
use crate::gpu::{self, Spin};
use crate::measure::{Row, Unit, quartiles};
use crate::peers::raw;

const ROUNDS: usize = 31;

pub fn measure(device: Device) -> Result {
    let stream = gpu::stream(device)?;
    let (mut spin, input) = (Spin::new(&stream)?, Buffer::zeroed(1, &stream)?);
    let (blocking, mut random) = (raw::Event::blocking()?, fastrand::Rng::with_seed(0));
    // The host's time beyond the device's, and the share of a core that the process used while it waited.
    let mut time = |seconds, wait: &dyn Fn(&Event) -> Result| -> Result<[f64; 2]> {
        let (start, first) = (Instant::now(), stream.record_timed()?);
        spin.launch(Grid::new([1], [1]), &input, seconds, &stream)?;
        let (last, used) = (stream.record_timed()?, cpu_time::ProcessTime::now());
        wait(&last)?;
        let (took, used) = (start.elapsed().as_secs_f64(), used.elapsed().as_secs_f64());
        Ok([took - last.elapsed_since(&first)?.as_secs_f64(), used / took])
    };
    // Lengths vary in both, so that polling cannot fall into step with them.
    for (kernel, shortest, spread) in [("20 ms", 20e-3, 1e-3), ("2 to 38 ms", 2e-3, 36e-3)] {
        let (mut spun, mut lateness, mut shares) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let seconds = shortest + random.f64() * spread;
            let [spinning, _] = time(seconds, &|event| Ok(event.wait()?))?;
            let [awaiting, share] = time(seconds, &|event| Ok(pollster::block_on(event.into_future())?))?;
            let [sleeping, _] = time(seconds, &|_| Ok(blocking.synchronize(&stream)?))?;
            spun.push(spinning);
            lateness.push((awaiting, sleeping));
            shares.push((share, 1.0));
        }
        let spinning = quartiles(spun)[1];
        lateness.iter_mut().for_each(|pair| *pair = (pair.0 - spinning, pair.1 - spinning));
        Row::new(format!("Lateness of .await after {kernel}"), "blocking-sync event", None)
            .print(&lateness)?;
        Row::new("The same, its share of a core", "one core", None).unit(Unit::Factor).print(&shares)?;
    }
    Ok(())
}

//! One program for every backend: it names no vendor, and is the same whichever features are on.
//!
//! `ANYACCEL_DEVICE=cpu cargo run --example portable` picks a backend by name.

use anyaccel::{DeviceManager, Prefetcher, Priority};

const BATCHES: u32 = 8;
const TOKENS: usize = 1 << 18;

/// Lists the devices, takes one, and passes batches through it.
pub fn main() -> anyaccel::Result<()> {
    for manager in anyaccel::managers() {
        match manager.devices() {
            Ok(devices) => println!("{}: {devices:?}", manager.name()),
            Err(reason) => println!("{reason}"),
        }
    }

    let manager = anyaccel::manager()?;
    let device = manager.assigned_device()?;
    manager.set_device(device)?;

    // On a backend without streams this is the device's one queue, and the context does nothing.
    let stream = manager.create_stream(device, Priority::HIGH)?;
    let _context = manager.stream_context(&stream)?;

    let batch = |step: u32| ([step].repeat(TOKENS), vec![step as f32 / 2.0]);
    let mut intact = 0;
    for (step, uploaded) in (0..).zip(Prefetcher::new((0..BATCHES).map(batch), 2, device)?) {
        let (tokens, weights) = uploaded?;
        intact += u32::from((tokens.to_vec(None)?, weights.to_vec(None)?) == batch(step));
    }
    println!("{intact} of {BATCHES} batches came back intact from {device}");
    Ok(())
}

//! Communicators, on the CPU backend and on the simulated libraries.
#![cfg(all(target_os = "linux", feature = "cuda", feature = "hip", feature = "hpu"))]

mod confirming;
mod failures;
mod flat;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod float_mode;
mod gaudi;
mod graphs;
mod memory;
mod mesh;
mod ordering;
mod recovery;
mod results;
mod training;

use anyaccel::{Buffer, Communicator, CommunicatorId, CommunicatorOptions, Device, DeviceManager, Result};
use anyaccel_harness::Sim;

/// Enough `f32`s that a missing wait cannot pass by luck.
const LARGE: usize = 1 << 18;

fn cpu(devices: usize) -> Sim {
    Sim::none().env("ANYACCEL_CPU_DEVICES", devices.to_string())
}

/// A machine for each engine that serves several devices of one process, and one with an old NCCL.
fn machines(devices: usize) -> [Sim; 4] {
    let cuda = Sim::cuda().devices(devices);
    [cpu(devices), cuda.clone(), cuda.without_symbol("ncclCommSplit"), Sim::hip().devices(devices)]
}

fn devices() -> Vec<Device> {
    anyaccel::manager().unwrap().devices().unwrap()
}

fn ranks() -> Vec<Communicator> {
    Communicator::for_devices(&devices()).unwrap()
}

/// Ranks that know of each other only through their engine, as those of separate processes do.
fn separate_ranks(options: &CommunicatorOptions) -> Vec<Communicator> {
    let devices = devices();
    let id = CommunicatorId::from_bytes(CommunicatorId::new(devices[0]).unwrap().as_bytes());
    on_threads(&devices, |device| {
        options.with_id(*device, &id, device.index(), devices.len() as u32).unwrap()
    })
}

fn on_threads<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn filled(rank: &Communicator, value: f32, len: usize) -> Buffer<f32> {
    let mut buffer = Buffer::new(len, rank.device()).unwrap();
    buffer.fill(value, None).unwrap();
    buffer
}

#[track_caller]
fn assert_holds(buffer: &Buffer<f32>, value: f32) {
    assert_eq!(buffer.to_vec(None).unwrap().into_iter().find(|&found| found != value), None);
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, text: &str) {
    let message = outcome.err().expect("it fails").to_string();
    assert!(message.contains(text), "{message}");
}

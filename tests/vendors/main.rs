//! Where a vendor's library behaves in a way of its own, on the simulation of it.
#![cfg(all(target_os = "linux", feature = "cuda", feature = "hip", feature = "hpu"))]

mod captures;
mod gaudi;
mod libraries;
#[cfg(feature = "blas")]
mod products;
mod rocm;

use std::time::Duration;

use anyaccel::{
    Buffer, Communicator, CommunicatorId, CommunicatorOptions, Device, DeviceManager, Error, Priority,
    Reduction, Result, Stream, Wait,
};
use anyaccel_harness::{Control, Sim, eventually};

/// For scenarios that hang when they fail.
const PATIENCE: Duration = Duration::from_secs(30);

fn device(index: usize) -> Device {
    anyaccel::manager().unwrap().devices().unwrap()[index]
}

fn stream() -> Stream {
    device(0).manager().create_stream(device(0), Priority::NORMAL).unwrap()
}

/// Runs both at once.
fn beside<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        (first.join().unwrap(), second)
    })
}

/// Waits until another thread has called a function whose name starts with one of `prefixes`.
fn await_call(sim: &Control, prefixes: &[&str]) {
    eventually(|| prefixes.iter().any(|prefix| sim.count(prefix) > 0));
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, text: &str) -> Error {
    let error = outcome.err().expect("it fails");
    assert!(error.to_string().contains(text), "{error}");
    error
}

/// Runs `body` on a thread for each of two devices, with that rank's communicator.
fn on_two_ranks(body: impl Fn(&Communicator) + Sync) {
    let id = CommunicatorId::new(device(0)).unwrap();
    let rank = |rank| {
        let world = Communicator::options().with_id(device(rank), &id, rank as u32, 2).unwrap();
        body(&world);
        world.barrier().unwrap();
    };
    beside(|| rank(0), || rank(1));
}

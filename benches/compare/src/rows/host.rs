//! The CPU backend beside the same work in plain Rust.
//!
//! A tiny launch is behind a channel because it is checked and ordered, and its arguments cross to the core of the stream's thread.

use std::hint::black_box;
use std::sync::mpsc::{Sender, channel};

use anyaccel::{Buffer, Communicator, CpuManager, DeviceManager};

use super::training;
use crate::Result;
use crate::gpu::{self, Add, LANES};
use crate::measure::{Row, each};
use crate::peers::plain;

const PAIRS: usize = 31;
const CALLS: usize = 2000;
const STEPS: usize = 200;

/// A thread that runs closures in order, as a stream does.
struct Thread(Sender<Box<dyn FnOnce() + Send>>);

impl Thread {
    fn new() -> Self {
        let (jobs, queue) = channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(|| queue.into_iter().for_each(|job| job()));
        Self(jobs)
    }

    fn run(&self, job: impl FnOnce() + Send + 'static) -> Result {
        self.0.send(Box::new(job)).map_err(|_| "the thread has ended".into())
    }

    fn add(&self) -> Result {
        self.run(|| {
            gpu::add(black_box(&[1.0; LANES]), black_box(&[2.0; LANES]), black_box(&mut [0.0; LANES]))
        })
    }

    fn wait_for(&self, other: &Self) -> Result {
        let (reached, signal) = channel();
        other.run(move || _ = reached.send(()))?;
        self.run(move || _ = signal.recv())
    }

    fn synchronize(&self) -> Result {
        let (reached, signal) = channel();
        self.run(move || _ = reached.send(()))?;
        Ok(signal.recv()?)
    }
}

/// The seconds for one of many calls, until all have run.
fn to_the_end(mut call: impl FnMut(usize) -> Result, end: impl Fn() -> Result) -> Result<f64> {
    Ok(each(1, || (0..CALLS).try_for_each(&mut call).and_then(|()| end()))? / CALLS as f64)
}

pub fn measure() -> Result {
    let device = CpuManager::new().device(0)?;
    let (streams, threads) = ([gpu::stream(device)?, gpu::stream(device)?], [Thread::new(), Thread::new()]);
    let (add, mut sum) = (Add::new(&streams[0])?, Buffer::new(LANES, &streams[0])?);
    // The channel's closure is empty, and nothing is ordered. By callgrind, a launch takes 1,500 instructions: 55% to check
    // it and note it in three histories, 30% to pack its arguments, and 12% to queue it.
    Row::new("Launch a small Rust body", "a channel", None).pairs(
        PAIRS,
        || to_the_end(|_| Ok(add.launch(&mut sum, &streams[0])?), || Ok(streams[0].synchronize()?)),
        || to_the_end(|_| threads[0].add(), || threads[0].synchronize()),
    )?;
    // Each launch writes what the last wrote, on the other stream, and so waits for it.
    Row::new("Wait for another stream, and launch", "channels", None).pairs(
        PAIRS,
        || to_the_end(|turn| Ok(add.launch(&mut sum, &streams[turn % 2])?), || Ok(streams[1].synchronize()?)),
        || {
            let relay = |turn: usize| {
                threads[turn % 2].wait_for(&threads[1 - turn % 2]).and_then(|()| threads[turn % 2].add())
            };
            to_the_end(relay, || threads[1].synchronize())
        },
    )?;

    let world = Communicator::join(device)?;
    let ours = || training::ours(&world, true, STEPS);
    let expected = ours()?.1;
    Row::new("The training example's step on the CPU", "plain Rust", 1.1).pairs(
        9,
        || training::seconds(ours(), expected),
        || training::seconds(Ok(plain::train(training::TEXT, STEPS)), expected),
    )
}

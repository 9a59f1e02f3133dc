//! The training example's step, with its own model, kernels and text.

use std::time::Instant;

use anyaccel::{Buffer, Communicator, Device, Graph, Prefetcher};
use cudarc::driver::CudaContext;

use super::DRIVER;
use crate::Result;
use crate::measure::Row;
use crate::model::{self, BATCH, Model, WINDOW};
use crate::peers::raw;
use crate::peers::trainer::Trainer;

pub const TEXT: &[u8] = include_bytes!("../train/text.txt");
const STEPS: usize = 2000;
const REPORT_EVERY: usize = 200;

/// Each round trains a new model from the same seed, and gives the seconds of a step after the first, and the final loss.
type Round = Result<(f64, f32)>;

/// How the batches reach the step.
#[derive(Clone, Copy)]
pub enum Feeding {
    /// As in the example.
    GraphInput,
    /// Through a buffer of their own, which is copied to the graph's input.
    GraphCopy,
    NoGraph,
}

pub fn measure(device: Device) -> Result {
    raw::keep_pool_memory()?;
    let world = Communicator::join(device)?;
    let expected = ours(&world, Feeding::GraphInput, STEPS)?.1;
    for (work, feeding, peer, their_graph, target) in [
        ("The training example's step", Feeding::GraphInput, "cudarc", false, Some(1.0 / 1.5)),
        ("The training example's step", Feeding::GraphInput, "cudarc with a graph", true, Some(1.0)),
        ("The same with next and copy_from", Feeding::GraphCopy, "cudarc with a graph", true, None),
        ("The same without a graph", Feeding::NoGraph, "cudarc", false, None),
    ] {
        Row::new(work, peer, target).pairs(
            if their_graph { 21 } else { 5 },
            || seconds(ours(&world, feeding, STEPS), expected),
            || seconds(theirs(their_graph, Trainer::step), expected),
        )?;
    }

    // The least that a step with a new batch can cost, and how much of that is the upload.
    let raw = || seconds(theirs(true, |trainer, _, batch| trainer.raw_step(Some(batch))), expected);
    Row::new("The training example's step", DRIVER, None).pairs(
        21,
        || seconds(ours(&world, Feeding::GraphInput, STEPS), expected),
        raw,
    )?;
    Row::new("The raw driver's upload and graph", "cudarc with a graph", None)
        .pairs(21, raw, || seconds(theirs(true, Trainer::step), expected))?;
    // How much the step depends on where its buffers happen to lie.
    let moved = || {
        let _unused = CudaContext::new(0)?.default_stream().alloc_zeros::<u8>(300 << 10)?;
        raw()
    };
    Row::new("The same, after allocating an unused 300 KiB", "without it", None).pairs(21, moved, raw)?;
    Row::new("The raw driver's upload and graph", "the graph alone", None)
        .pairs(5, raw, || Ok(theirs(true, |trainer, _, _| trainer.raw_step(None))?.0))
}

/// The seconds of a step, if the round reached the `expected` loss.
pub fn seconds(round: Round, expected: f32) -> Result<f64> {
    match round? {
        (seconds, loss) if (loss / expected - 1.0).abs() < 0.01 => Ok(seconds),
        (_, loss) => {
            Err(format!("the sides do different work: their losses are {loss} and {expected}").into())
        }
    }
}

/// The loop of `examples/train/main.rs`.
pub fn ours(world: &Communicator, feeding: Feeding, steps: usize) -> Round {
    let (device, mut random) = (world.device(), fastrand::Rng::with_seed(0));
    let mut model = Model::new(device, &mut random)?;
    let mut input = Buffer::new(BATCH * WINDOW, device)?;
    let step =
        |model: &mut Model, input: &Buffer<u8>| model.backward(input, world).and_then(|()| model.update());
    let mut graph = Graph::capture(device, || step(&mut model, &input))?;
    let mut batches = Prefetcher::new((0..steps).map(move |_| model::sample(TEXT, &mut random)), 16, device)?;

    let (mut start, mut loss) = (Instant::now(), 0.0);
    for done in 1..=steps {
        let mut next = || -> Result<_> { Ok(batches.next().ok_or("the batches have ended")??) };
        match feeding {
            Feeding::GraphInput => batches.next_into(&mut input, None).and_then(|_| graph.replay(None))?,
            Feeding::GraphCopy => input.copy_from(&next()?, None).and_then(|()| graph.replay(None))?,
            Feeding::NoGraph => step(&mut model, &next()?)?,
        }
        if done == 1 {
            start = Instant::now();
        }
        if done.is_multiple_of(REPORT_EVERY) {
            loss = model.take_loss(world)?;
        }
    }
    Ok((start.elapsed().as_secs_f64() / (steps - 1) as f64, loss))
}

/// cudarc has no prefetcher, so it gets its batches drawn before the clock starts.
fn theirs(graph: bool, step: impl Fn(&mut Trainer, usize, &[u8]) -> Result) -> Round {
    let mut random = fastrand::Rng::with_seed(0);
    let mut trainer = if graph { Trainer::with_graph(&mut random) } else { Trainer::new(&mut random) }?;
    let batches: Vec<_> = (0..STEPS).map(|_| model::sample(TEXT, &mut random)).collect();

    let (mut start, mut loss) = (Instant::now(), 0.0);
    for (done, batch) in (1usize..).zip(&batches) {
        step(&mut trainer, done, batch)?;
        if done == 1 {
            start = Instant::now();
        }
        if done.is_multiple_of(REPORT_EVERY) {
            loss = trainer.take_loss()?;
        }
    }
    Ok((start.elapsed().as_secs_f64() / (STEPS - 1) as f64, loss))
}

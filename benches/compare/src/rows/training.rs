//! The training example's step, with its own model, kernels and text.
//!
//! Both sides train from the same seed with the same kernels and batches, and their losses must agree within 1%. To capture a
//! graph, cudarc turns off its tracking of buffers, which is `unsafe`. Its step is then the raw driver's: an upload straight into
//! the graph's input, and a replay. A prefetcher's batch is instead copied into that input on the device.

use std::time::Instant;

use anyaccel::{Buffer, Communicator, Device, Graph, Prefetcher};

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

pub fn measure(device: Device) -> Result {
    raw::keep_pool_memory()?;
    let world = Communicator::join(device)?;
    let expected = ours(&world, true, STEPS)?.1;
    for (work, our_graph, peer, their_graph, target) in [
        ("The training example's step", true, "cudarc", false, Some(1.0 / 1.5)),
        ("The same without a graph", false, "cudarc", false, None),
        // To capture, cudarc turns its tracking off, and then makes the raw driver's calls.
        ("The training example's step", true, "cudarc with a graph", true, None),
    ] {
        Row::new(work, peer, target).pairs(
            11,
            || seconds(ours(&world, our_graph, STEPS), expected),
            || seconds(theirs(their_graph), expected),
        )?;
    }
    Ok(())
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
pub fn ours(world: &Communicator, as_graph: bool, steps: usize) -> Round {
    let (device, mut random) = (world.device(), fastrand::Rng::with_seed(0));
    let mut model = Model::new(device, &mut random)?;
    let mut input = Buffer::new(BATCH * WINDOW, device)?;
    let step =
        |model: &mut Model, input: &Buffer<u8>| model.backward(input, world).and_then(|()| model.update());
    let mut graph = Graph::capture(device, || step(&mut model, &input))?;
    let mut batches = Prefetcher::new((0..steps).map(move |_| model::sample(TEXT, &mut random)), 16, device)?;

    let (mut start, mut loss) = (Instant::now(), 0.0);
    for done in 1..=steps {
        if as_graph {
            batches.next_into(&mut input, None).and_then(|_| graph.replay(None))?;
        } else {
            step(&mut model, &batches.next().ok_or("the batches have ended")??)?;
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
fn theirs(graph: bool) -> Round {
    let mut random = fastrand::Rng::with_seed(0);
    let mut trainer = if graph { Trainer::with_graph(&mut random) } else { Trainer::new(&mut random) }?;
    let batches: Vec<_> = (0..STEPS).map(|_| model::sample(TEXT, &mut random)).collect();

    let (mut start, mut loss) = (Instant::now(), 0.0);
    for (done, batch) in (1usize..).zip(&batches) {
        trainer.step(done, batch)?;
        if done == 1 {
            start = Instant::now();
        }
        if done.is_multiple_of(REPORT_EVERY) {
            loss = trainer.take_loss()?;
        }
    }
    Ok((start.elapsed().as_secs_f64() / (STEPS - 1) as f64, loss))
}

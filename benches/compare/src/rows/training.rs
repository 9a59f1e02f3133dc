//! The training example's step, with its own model, kernels and text.

use std::time::Instant;

use anyaccel::{Buffer, Communicator, Device, DeviceManager, Graph, Prefetcher};

use crate::Result;
use crate::measure::Row;
use crate::model::{self, BATCH, Model, WINDOW};
use crate::peers::raw;
use crate::peers::trainer::Trainer;

const TEXT: &[u8] = include_bytes!("../train/text.txt");
const STEPS: usize = 2000;
const REPORT_EVERY: usize = 200;

/// Each round trains a new model from the same seed, and gives the seconds of a step and the final loss.
type Round = Result<(f64, f32)>;

pub fn measure(device: Device) -> Result {
    raw::keep_pool_memory()?;
    let world = Communicator::join(device)?;
    let _context = device.manager().stream_context(&crate::gpu::stream(device)?)?;
    let expected = ours(&world, true)?.1;
    let checked = |round: Round| match round? {
        (seconds, loss) if (loss / expected - 1.0).abs() < 0.01 => Ok(seconds),
        (_, loss) => {
            Err(format!("the sides do different work: their losses are {loss} and {expected}").into())
        }
    };
    for (work, our_graph, peer, their_graph, target) in [
        ("The training example's step", true, "cudarc", false, Some(1.0 / 1.5)),
        ("The training example's step", true, "cudarc with a graph", true, None),
        ("The same step without a graph", false, "cudarc", false, None),
    ] {
        Row::new(work, peer, target).pairs(
            7,
            || checked(ours(&world, our_graph)),
            || checked(theirs(their_graph)),
        )?;
    }
    Ok(())
}

/// The loop of `examples/train/main.rs`.
fn ours(world: &Communicator, graph: bool) -> Round {
    let (device, mut random) = (world.device(), fastrand::Rng::with_seed(0));
    let mut model = Model::new(device, &mut random)?;
    let mut input = Buffer::new(BATCH * WINDOW, device)?;
    let step =
        |model: &mut Model, input: &Buffer<u8>| model.backward(input, world).and_then(|()| model.update());
    let mut graph = graph.then(|| Graph::capture(device, || step(&mut model, &input))).transpose()?;

    let (start, mut loss) = (Instant::now(), 0.0);
    let batches = (0..STEPS).map(move |_| model::sample(TEXT, &mut random));
    for (done, batch) in (1usize..).zip(Prefetcher::new(batches, 4, device)?) {
        match &mut graph {
            Some(graph) => input.copy_from(&batch?, None).and_then(|()| graph.replay(None))?,
            None => step(&mut model, &batch?)?,
        }
        if done.is_multiple_of(REPORT_EVERY) {
            loss = model.take_loss(world)?;
        }
    }
    Ok((start.elapsed().as_secs_f64() / STEPS as f64, loss))
}

/// cudarc has no prefetcher, so it gets its batches drawn before the clock starts.
fn theirs(graph: bool) -> Round {
    let mut random = fastrand::Rng::with_seed(0);
    let mut trainer = if graph { Trainer::with_graph(&mut random) } else { Trainer::new(&mut random) }?;
    let batches: Vec<_> = (0..STEPS).map(|_| model::sample(TEXT, &mut random)).collect();

    let (start, mut loss) = (Instant::now(), 0.0);
    for (done, batch) in (1usize..).zip(&batches) {
        trainer.step(done, batch)?;
        if done.is_multiple_of(REPORT_EVERY) {
            loss = trainer.take_loss()?;
        }
    }
    Ok((start.elapsed().as_secs_f64() / STEPS as f64, loss))
}

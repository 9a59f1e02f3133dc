//! `gpt train`.

use std::io::Write;
use std::ops::Range;

use anyaccel::replicas::first_rank_to_differ;
use anyaccel::{Buffer, Communicator, Device, Graph, Prefetcher, bf16};
use anyhow::{Result, bail, ensure};

use crate::checkpoint::Run;
use crate::kernels::Real;
use crate::model::Model;
use crate::optimizer::Optimizer;
use crate::options::{Precision, Train};
use crate::plan::Plan;
use crate::progress::Progress;

pub fn run(options: &Train, device: Device) -> Result<()> {
    let plan = Plan::new(options)?;
    let world = Communicator::join(device)?;
    let (ranks, batch) = (world.size() as usize, plan.run.batch);
    ensure!(ranks <= batch, "{ranks} ranks cannot share a batch of {batch}; raise --batch");

    // Each rank has read its own files, and machines that share no disk may have different ones.
    if let Some(rank) = first_rank_to_differ(&world, &plan.summary())? {
        bail!(
            "ranks 0 and {rank} differ in their model, text, last save or settings; give them the same files"
        );
    }

    let usual = if device.properties()?.bf16 { Precision::Bf16 } else { Precision::F32 };
    match options.precision.unwrap_or(usual) {
        Precision::F32 => train::<f32>(options, plan, &world),
        Precision::Bf16 => train::<bf16>(options, plan, &world),
    }
}

fn train<R: Real>(options: &Train, plan: Plan, world: &Communicator) -> Result<()> {
    let (device, rank, ranks) = (world.device(), world.rank().get() as usize, world.size() as usize);
    let mut out: Box<dyn Write> =
        if rank == 0 { Box::new(std::io::stdout()) } else { Box::new(std::io::sink()) };
    let output = if rank == 0 { plan.claim_output(options)? } else { None };
    let Plan { description, ids, state, run, .. } = plan;
    let mut model = Model::<R>::new(&description.layout, &state[0], ranks, device)?;
    let Run { batch, context, .. } = run;
    if ranks == 1 {
        model.spare_processors = model.kernels.spare_processors(batch * context)?;
    }
    let mut optimizer = Optimizer::new(&model, state, world)?;
    writeln!(
        out,
        "training on {device} ({}) in {}, {batch} x {context} tokens a step",
        device.info()?.name,
        R::TYPE
    )?;
    if run.step > 0 {
        writeln!(out, "resuming after step {}", run.step)?;
    }

    // Alone, record a step; each batch then replays its hundreds of launches with a single call.
    let own = batch * rank / ranks..batch * (rank + 1) / ranks;
    let tokens = batch * context;
    let sizes = (context, 1.0 / tokens as f32);
    let mut input = Buffer::new(2 * own.len() * context, device)?;
    let record = || Graph::capture(device, || optimizer.step(&mut model, &input, sizes));
    let mut graph = (ranks == 1 && !options.no_graph).then(record).transpose()?;

    // The next batches upload on a second stream while the current one trains.
    let (first, last) = (run.step.saturating_add(1), run.end);
    let batches = (first..=last).map(move |step| draw(&ids, Run { step, ..run }, own.clone()));
    let mut progress = Progress::new(out, first..=last, tokens, options.log_every, device)?;
    let mut batches = Prefetcher::new(batches, 2, device)?;
    for step in first..=last {
        batches.next_into(&mut input, None)?;
        match &mut graph {
            Some(graph) => graph.replay(None)?,
            None => optimizer.step(&mut model, &input, sizes)?,
        }
        optimizer.plan(&model, step, run.learning_rate)?;
        progress.note(step, &optimizer.totals)?;

        let is_due = step == last || options.save_every.is_some_and(|every| step.is_multiple_of(every));
        if options.save.is_some() && is_due {
            progress.catch_up()?;
            if let (Some(state), Some(output)) = (optimizer.gather(&mut model)?, &output) {
                output.save(&description, &state, Run { step, ..run })?;
            }
        }
    }
    progress.finish()
}

/// Some sequences of a step's batch, and then the token that follows each of theirs.
///
/// A sequence depends only on its number, so neither the ranks nor a restart change what is learnt. Steps of the
/// golden ratio spread the starts evenly over the text.
fn draw(ids: &[u32], Run { step, seed, batch, context, .. }: Run, sequences: Range<usize>) -> Vec<u32> {
    let start = |sequence: usize| {
        let number = (step - 1)
            .wrapping_mul(batch as u64)
            .wrapping_add(sequence as u64)
            .wrapping_add(seed.rotate_left(32));
        let fraction = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((u128::from(fraction) * (ids.len() - context) as u128) >> 64) as usize
    };
    let shifted = |by| sequences.clone().flat_map(move |sequence| &ids[start(sequence) + by..][..context]);
    shifted(0).chain(shifted(1)).copied().collect()
}

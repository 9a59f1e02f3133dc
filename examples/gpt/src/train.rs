//! `gpt train`.

use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;

use anyaccel::{Buffer, Communicator, Device, Graph, Prefetcher, bf16};
use anyhow::{Result, ensure};
use clap::value_parser;

use crate::config::{Config, Preset};
use crate::folder::{Description, Run};
use crate::kernels::Real;
use crate::model::Model;
use crate::optimizer::{Optimizer, State};
use crate::progress::Progress;

const MOST_TOKENS: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// The text to learn from [default: built-in text]
    file: Option<PathBuf>,
    /// The shape of a new model, which reads bytes [default: tiny]
    #[arg(long, ignore_case = true)]
    preset: Option<Preset>,
    /// A Hugging Face folder to start from. One that --save wrote goes on with its run's settings
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// How many more batches to train on
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u32).range(1..))]
    steps: u32,
    /// The sequences in a batch, over all ranks [default: enough for 1,024 tokens]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// The tokens in a sequence [default: the model's most, up to 256]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Fixes a new model's weights, and the batches [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The rate after 20 steps of warming up [default: 0.15 / the model's width, at most 0.001]
    #[arg(long, value_name = "RATE")]
    learning_rate: Option<f64>,
    /// Write the model and the optimizer's state to this folder at the end
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// Save after every N steps as well
    #[arg(long, value_name = "N", requires = "save", value_parser = value_parser!(u64).range(1..))]
    save_every: Option<u64>,
    /// Take only the weights from --model, and start a new run
    #[arg(long, requires = "model")]
    new_optimizer: bool,
    /// Print the loss after every N steps [default: 20 times in all, and every few seconds]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    log_every: Option<u64>,
    /// The type of activations [default: bf16 where the device computes in it]
    #[arg(long, ignore_case = true)]
    precision: Option<Precision>,
    /// Launch kernels one by one, so that a timeline shows them
    #[arg(long)]
    no_graph: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Precision {
    F32,
    Bf16,
}

pub fn run(options: &Options, device: Device) -> Result<()> {
    let description = match &options.model {
        Some(folder) => Description::read(folder)?,
        None => Description::of(options.preset.unwrap_or(Preset::Tiny)),
    };
    let (layout, config) = (&description.layout, &description.layout.config);
    let fits = |preset| Config::of(preset).sizes() == config.sizes();
    ensure!(
        options.preset.is_none_or(fits),
        "--model has another shape than --preset; give only one of them"
    );
    let ids = match &options.file {
        Some(file) => description.tokenizer.encode_file(file)?,
        None => description.tokenizer.encode(include_bytes!("text.txt"))?,
    };
    let unmoved = |weights| ([weights, layout.zeros(), layout.zeros()], None);
    let (state, earlier) = match &options.model {
        Some(folder) if options.new_optimizer => unmoved(description.read_weights(folder)?),
        Some(folder) => description.read_state(folder)?,
        None => unmoved(layout.random(options.seed.unwrap_or(0))),
    };
    let run = options.plan(config, earlier)?;
    let (has, context) = (ids.len(), run.context);
    ensure!(
        has > context,
        "the text has {has} tokens, and a context of {context} needs more; give a longer FILE or a smaller --context"
    );

    let world = Communicator::join(device)?;
    ensure!(
        world.size() as usize <= run.batch,
        "{} ranks cannot share a batch of {}; raise --batch",
        world.size(),
        run.batch
    );
    let usual = if device.properties()?.bf16 { Precision::Bf16 } else { Precision::F32 };
    match options.precision.unwrap_or(usual) {
        Precision::F32 => train::<f32>(options, &description, state, run, ids, &world),
        Precision::Bf16 => train::<bf16>(options, &description, state, run, ids, &world),
    }
}

impl Options {
    /// Each setting is the command line's, or else the earlier run's, or else the default.
    fn plan(&self, config: &Config, earlier: Option<Run>) -> Result<Run> {
        let most = config.n_positions;
        let context = self.context.or(earlier.map(|run| run.context)).unwrap_or(most.min(256));
        ensure!(
            (1..=most).contains(&context),
            "--context must be from 1 to {most} for this model, not {context}"
        );
        let batch = self.batch.or(earlier.map(|run| run.batch)).unwrap_or(1024_usize.div_ceil(context));
        let most = MOST_TOKENS / context;
        ensure!(
            (1..=most).contains(&batch),
            "--batch must be from 1 to {most} with this context, not {batch}"
        );
        let learning_rate = self
            .learning_rate
            .or(earlier.map(|run| run.learning_rate))
            .unwrap_or(0.15 / config.n_embd.max(150) as f64);
        ensure!(
            (0.0..=1.0).contains(&learning_rate),
            "--learning-rate must be from 0 to 1, not {learning_rate}"
        );
        let seed = self.seed.or(earlier.map(|run| run.seed)).unwrap_or(0);
        Ok(Run { step: earlier.map_or(0, |run| run.step), seed, batch, context, learning_rate })
    }
}

fn train<R: Real>(
    options: &Options,
    description: &Description,
    state: State,
    run: Run,
    ids: Vec<u32>,
    world: &Communicator,
) -> Result<()> {
    let (device, rank, ranks) = (world.device(), world.rank().get() as usize, world.size() as usize);
    let mut out: Box<dyn Write> =
        if rank == 0 { Box::new(std::io::stdout()) } else { Box::new(std::io::sink()) };
    if let (Some(folder), 0) = (&options.save, rank) {
        description.prepare(folder)?;
    }
    let mut model = Model::<R>::new(&description.layout, &state[0], run.context, ranks, device)?;
    let mut optimizer = Optimizer::new(&model, state, world)?;
    let Run { batch, context, .. } = run;
    writeln!(
        out,
        "training on {device} ({}) in {}, {batch} x {context} tokens a step",
        device.info()?.name,
        R::NAME
    )?;

    // Alone, record the two passes; each batch then replays their hundreds of launches with a single call.
    let own = batch * rank / ranks..batch * (rank + 1) / ranks;
    let (own_batch, tokens) = (own.len(), batch * context);
    let mut input = Buffer::new(own_batch * (context + 1), device)?;
    let record = || Graph::capture(device, || optimizer.find_gradients(&model, &input, own_batch, tokens));
    let mut graph = (ranks == 1 && !options.no_graph).then(record).transpose()?;

    // The next batches upload on a second stream while the current one trains.
    let (first, last) = (run.step.saturating_add(1), run.step.saturating_add(options.steps.into()));
    let batches = (first..=last).map(move |step| draw(&ids, Run { step, ..run }, own.clone()));
    let mut progress = Progress::new(out, first..=last, tokens, options.log_every, device)?;
    let mut batches = Prefetcher::new(batches, 2, device)?;
    for step in first..=last {
        batches.next_into(&mut input, None)?;
        match &mut graph {
            Some(graph) => graph.replay(None)?,
            None => optimizer.find_gradients(&model, &input, own_batch, tokens)?,
        }
        optimizer.update(&mut model, step, run.learning_rate)?;
        progress.note(step, &optimizer.totals)?;

        let is_due = step == last || options.save_every.is_some_and(|every| step.is_multiple_of(every));
        if let (Some(folder), true) = (&options.save, is_due) {
            progress.catch_up()?;
            if let Some(state) = optimizer.gather()? {
                description.save(folder, &state, Run { step, ..run })?;
            }
        }
    }
    progress.finish()
}

/// Some sequences of a step's batch, each with the token that follows it, in order of position.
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
    let starts: Vec<usize> = sequences.map(start).collect();
    (0..=context).flat_map(|position| starts.iter().map(move |start| ids[start + position])).collect()
}

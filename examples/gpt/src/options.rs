//! The options of `gpt train`, and their defaults.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::value_parser;

use crate::checkpoint::Run;
use crate::config::{Config, Preset};

const MOST_TOKENS: usize = 1 << 20;
/// As many as attention takes.
const MOST_SEQUENCES: usize = 65_535;

#[derive(clap::Args)]
pub struct Train {
    /// The text to learn from [default: built-in text]
    pub file: Option<PathBuf>,
    /// The shape of a new model, which reads bytes [default: tiny]
    #[arg(long, ignore_case = true)]
    pub preset: Option<Preset>,
    /// A Hugging Face folder to start from. One that --save wrote goes on with its run's settings
    #[arg(long, value_name = "DIR")]
    pub model: Option<PathBuf>,
    /// How many more batches to train on. A command that was cut short, when repeated, does the rest of its own
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u32).range(1..))]
    pub steps: u32,
    /// The sequences in a batch, over all ranks [default: enough for 1,024 tokens]
    #[arg(long, value_name = "N")]
    pub batch: Option<usize>,
    /// The tokens in a sequence [default: the model's most, up to 256]
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
    /// Fixes a new model's weights, and the batches [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// The rate after 20 steps of warming up [default: 0.15 / the model's width, at most 0.001]
    #[arg(long, value_name = "RATE")]
    pub learning_rate: Option<f64>,
    /// Write the model and the optimizer's state to this folder at the end. Repeating the command resumes from it
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
    /// Save after every N steps as well
    #[arg(long, value_name = "N", requires = "save", value_parser = value_parser!(u64).range(1..))]
    pub save_every: Option<u64>,
    /// Take only the weights from --model, and start a new run
    #[arg(long, requires = "model")]
    pub new_optimizer: bool,
    /// Go on with the run in --model, although it learnt from another text
    #[arg(long, requires = "model")]
    pub new_text: bool,
    /// Print the loss after every N steps [default: 20 times in all, and every few seconds]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub log_every: Option<u64>,
    /// The type of activations [default: bf16 where the device computes in it]
    #[arg(long, ignore_case = true)]
    pub precision: Option<Precision>,
    /// Launch kernels one by one, so that a timeline shows them
    #[arg(long)]
    pub no_graph: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Precision {
    F32,
    Bf16,
}

impl Train {
    /// Whether `--model` and `--save` are one folder.
    pub fn saves_in_place(&self) -> bool {
        let [model, save] = [&self.model, &self.save].map(|folder| folder.as_ref()?.canonicalize().ok());
        model.is_some() && model == save
    }

    /// Each setting is the command line's, or else the earlier run's, or else the default.
    pub fn settle(&self, config: &Config, earlier: Option<Run>) -> Result<Run> {
        let most = config.n_positions;
        let context = self.context.or(earlier.map(|run| run.context)).unwrap_or(most.min(256));
        ensure!(
            (1..=most).contains(&context),
            "--context must be from 1 to {most} for this model, not {context}"
        );
        let batch = self.batch.or(earlier.map(|run| run.batch)).unwrap_or(1024_usize.div_ceil(context));
        let most = MOST_SEQUENCES.min(MOST_TOKENS / context);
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
        Ok(Run { seed, batch, context, learning_rate, ..earlier.unwrap_or_default() })
    }
}

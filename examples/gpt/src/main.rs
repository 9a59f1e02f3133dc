//! GPT-2, from one source for every backend.
//!
//! `model` is the network, over anyaccel's matrix products and attention and the `kernels`. `optimizer` shards
//! its training over ranks, and `train` is the loop, which follows a `plan`. `layout` places the parameters in
//! memory. `folder`, `tensors` and `checkpoint` store them, and `tokenizer` and `text` feed them.

mod backward;
mod checkpoint;
mod config;
mod files;
mod folder;
mod infer;
mod kernels;
mod layout;
mod model;
mod optimizer;
mod options;
mod plan;
mod progress;
mod tensors;
mod text;
mod tokenizer;
mod train;

use std::process::ExitCode;

use anyaccel::Requirements;
use clap::Parser;

/// Trains and runs GPT-2 models on whichever device the machine has.
#[derive(Parser)]
#[command(name = "gpt")]
struct Options {
    #[command(subcommand)]
    command: Command,
    /// cpu, gpu, ... [default: ANYACCEL_DEVICE, or the best available]
    #[arg(long, global = true, value_name = "NAME")]
    device: Option<String>,
    /// Ignored: DeepSpeed's launcher passes it, and also sets LOCAL_RANK
    #[arg(long = "local_rank", hide = true)]
    _local_rank: Option<u32>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Trains a model. Under a launcher, the ranks share each batch and the optimizer's state
    Train(options::Train),
    /// Prints a model's mean loss on each next token of a text
    Eval(infer::Eval),
    /// Continues a text
    Sample(infer::Sample),
}

fn run(options: Options) -> anyhow::Result<()> {
    let device = anyaccel::select_device(
        options.device.as_deref(),
        Requirements::KERNELS | Requirements::GRAPHS | Requirements::MATMUL,
    )?;
    match &options.command {
        Command::Train(options) => train::run(options, device),
        Command::Eval(options) => infer::eval(options, device),
        Command::Sample(options) => infer::sample(options, device),
    }
}

fn main() -> ExitCode {
    // Shows anyaccel's warnings, such as a card that had to be skipped.
    tracing_subscriber::fmt()
        .with_ansi(false)
        .without_time()
        .with_target(false)
        .with_writer(std::io::stderr)
        .init();
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
            ExitCode::FAILURE
        }
    }
}

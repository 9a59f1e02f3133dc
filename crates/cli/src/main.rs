//! The `anyaccel` command. Each subcommand is a file, and gives a [`Report`] to print.

mod bench;
mod check;
mod compile;
mod doctor;
mod health;
mod job;
mod list;
mod output;
mod run;
mod selection;
mod state;
mod warnings;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output::Report;

/// Shows, explains and checks this machine's accelerators.
///
/// It reads the same variables as any program built on anyaccel: run it where the job runs.
#[derive(Parser)]
#[command(name = "anyaccel", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Ignored: DeepSpeed's launcher passes it, and also sets LOCAL_RANK
    #[arg(long = "local_rank", hide = true)]
    _local_rank: Option<u32>,
}

#[derive(Subcommand)]
enum Command {
    /// List the backends and their devices, and mark the one that this process would use
    List(list::Arguments),
    /// Explain why each backend is or is not usable, and what to do
    Doctor(doctor::Arguments),
    /// Start one rank of a program for each device of this machine
    ///
    /// Each rank gets torchrun's variables, a free port and a secret ANYACCEL_JOB_ID. Only the visible cards are used, and
    /// only those that Ray or ANYACCEL_ASSIGNED_IDS granted. More ranks than cards are refused, unless there is one card or
    /// ANYACCEL_SHARE_DEVICES=1. Each rank then gets its own NCCL_HOSTID, which lets NCCL share a card, slowly.
    ///
    /// Rank 0 has standard input, unless that is a terminal. If a rank fails, the others get SIGTERM, and the exit status
    /// is that rank's, or 128 plus its signal. It is 127 if the program is not found, and 126 if it cannot be started.
    ///
    /// SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP and SIGCONT are passed on. A second SIGINT kills the
    /// ranks at once. Raise --grace if they write a checkpoint when they are told to end.
    ///
    /// Processes that the ranks started are killed when the last rank has ended, or when this command is killed. One that
    /// has left their process group is found only on Linux, and not after a SIGKILL. On Windows only the ranks themselves
    /// are ended. That has run only under Wine, and macOS has not been tested.
    Run(run::Arguments),
    /// Run the conformance suite on a device, or with --job check all ranks of a job together
    Check(check::Arguments),
    /// Measure bandwidth, launch cost and overlap on one device
    Bench(bench::Arguments),
    /// Compile kernel source with no GPU, to check it or to ship it ready
    Compile(compile::Arguments),
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    warnings::listen();
    let report: Report = match arguments.command {
        Command::List(arguments) => list::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Compile(arguments) => compile::run(&arguments),
    };
    report.print()
}

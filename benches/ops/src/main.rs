//! Measures `anyaccel::ops` beside PyTorch, on an NVIDIA GPU or the CPU. It fails if a row misses its target.

mod bench;
mod elements;
mod layers;
mod loading;

use std::process::ExitCode;

use anyaccel::Requirements;
use clap::Parser;

use bench::{Bench, Result};

type Rows = fn(&mut Bench) -> Result<()>;

/// Each with the Python that makes PyTorch's side of its rows.
const GROUPS: &[(&str, Rows, &str)] = &[
    ("elements", elements::rows, include_str!("elements.py")),
    ("layers", layers::rows, include_str!("layers.py")),
    ("loading", loading::rows, include_str!("loading.py")),
];

#[derive(Parser)]
#[command(about)]
struct Arguments {
    /// The groups of rows [default: all]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(GROUPS.iter().map(|group| group.0)))]
    groups: Vec<String>,
    /// The device to measure [default: the best one]
    #[arg(long)]
    device: Option<String>,
    /// Rounds for each row, in each of which both sides take two turns
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

fn run(Arguments { groups, device, rounds }: Arguments) -> Result<bool> {
    let device = anyaccel::select_device(device.as_deref(), Requirements::MATMUL | Requirements::GRAPHS)?;
    println!("{device} ({})", device.info()?.name);
    let mut bench = Bench::new(device, rounds)?;
    for &(name, rows, python) in GROUPS {
        if groups.is_empty() || groups.iter().any(|group| group == name) {
            bench.start_group(name, python)?;
            rows(&mut bench)?;
        }
    }
    Ok(bench.misses == 0)
}

fn main() -> ExitCode {
    let reached = run(Arguments::parse()).inspect_err(|error| eprintln!("error: {error}"));
    if matches!(reached, Ok(true)) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

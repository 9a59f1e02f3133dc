//! Measures matrix products beside PyTorch's. A figure is the median of the rounds.
//!
//! On a GPU these are GPT-2's in bf16, with weights' gradients in `f32`. Both sides replay a graph that repeats the
//! product, timed by the device. PyTorch uses whichever of cuBLAS and cuBLASLt is faster for the shape.

mod cpu;
mod shapes;
mod sides;

use std::process::ExitCode;

use anyaccel::driver::Kind;
use anyaccel::{DeviceManager, Requirements, bf16};
use clap::Parser;

use shapes::Shape;
use sides::{Anyaccel, PyTorch, Result, Side};

#[derive(Parser)]
#[command(about)]
struct Arguments {
    /// The device to measure [default: the best one]
    device: Option<String>,
    /// Rounds for each shape
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The seed of the CPU's shapes [default: a new one]
    #[arg(long)]
    seed: Option<u64>,
}

/// How the sides are compared.
struct Method {
    rounds: u16,
    /// A turn has about this many operations.
    operations: f64,
    /// The least speed, as a share of the peer's.
    target: f64,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Method {
    /// The median seconds of each side, and the median of our speed ÷ the peer's within a round.
    fn measure(&self, shape: &Shape, mut sides: [&mut dyn Side; 2]) -> Result<[f64; 3]> {
        let repeats = ((self.operations / shape.operations()) as usize).clamp(1, 200);
        for side in &mut sides {
            side.prepare(shape, repeats)?;
            side.time()?;
        }
        let mut rounds = Vec::new();
        for _ in 0..self.rounds {
            let mut times = [0.0; 2];
            // A processor is faster after a rest, so each side goes both first and second.
            for side in [0, 1, 1, 0] {
                times[side] += sides[side].time()? / 2.0;
            }
            rounds.push([times[0], times[1], times[1] / times[0]]);
        }
        Ok([0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column]).collect())))
    }

    /// Prints a table for one step, and says whether all its products together reach the target.
    fn compare(
        &self,
        [batch, context]: [usize; 2],
        ours: &mut dyn Side,
        peer: &mut dyn Side,
    ) -> Result<bool> {
        println!(
            "\n{:32} {:>22} {:>12} {:>12} {:>6}",
            format!("{batch} × {context} tokens"),
            "m, n, k",
            "anyaccel µs",
            "peer µs",
            "speed"
        );
        let (mut our_total, mut peer_total) = (0.0, 0.0);
        let line = |name: &str, sizes: String, [ours, peer, speed]: [f64; 3]| {
            let verdict = if speed < self.target { "  below the target" } else { "" };
            println!("{name:32} {sizes:>22} {:12.1} {:12.1} {speed:6.3}{verdict}", ours * 1e6, peer * 1e6);
        };
        for shape in shapes::of_step(batch, context) {
            let row = self.measure(&shape, [ours, peer])?;
            line(&shape.name, format!("{:?}", shape.sizes), row);
            our_total += shape.count as f64 * row[0];
            peer_total += shape.count as f64 * row[0] * row[2];
        }
        line("all of a step's", String::new(), [our_total, peer_total, peer_total / our_total]);
        Ok(peer_total / our_total >= self.target)
    }
}

fn run(Arguments { device, rounds, seed }: Arguments) -> Result<bool> {
    let device = anyaccel::select_device(device.as_deref(), Requirements::MATMUL | Requirements::GRAPHS)?;
    println!("{device} ({})", device.info()?.name);
    if device.manager().capabilities().kind == Kind::Cpu {
        return cpu::compare(device, rounds, seed.unwrap_or_else(|| fastrand::u64(..1_000_000)));
    }
    let (mut peer, mut ours) = (PyTorch::start("cuda")?, Anyaccel::new(device, bf16::from_f32)?);
    let method = Method { rounds, operations: 2e12, target: 0.97 };
    let reached =
        method.compare([16, 1024], &mut ours, &mut peer)? & method.compare([4, 256], &mut ours, &mut peer)?;
    let (ours, peer) = (ours.call_time()? * 1e6, peer.ask(&"call".into())? * 1e6);
    println!("\nthe host's time for a call: {ours:.1} µs, and PyTorch's from Python {peer:.1} µs");
    Ok(reached)
}

fn main() -> ExitCode {
    let reached = run(Arguments::parse()).inspect_err(|error| eprintln!("error: {error}"));
    if matches!(reached, Ok(true)) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

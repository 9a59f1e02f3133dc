//! Measures GPU source on the CPU backend beside the same kernels on PoCL, and beside PyTorch's operations.
//!
//! A figure is the least time of the rounds, from the launch until the work is done. Every side's result is compared
//! with ours. The target is at most 1.2 times PoCL's time for each kernel.
//!
//! Another target is that kernels with barriers or reductions run 15 times as fast as in the release f46ddb6. Layer norm
//! misses it for all but short rows, as memory is not that fast. On one Xeon core, 1,056 rows of 3,980 took 15.5 ms in
//! the release and 1.7 ms here, where `memcpy` took 1.3. On 16 cores it is 5 to 11 times as fast as the release, and
//! takes as long as `scale`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::LazyLock;
use std::time::Instant;

use anyaccel::{Buffer, CpuManager, Device, DeviceManager, Grid, Kernel, Program, Settings};
use clap::Parser;
use serde::Serialize;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TARGET: f64 = 1.2;

#[derive(Parser)]
#[command(about)]
struct Arguments {
    /// Only the kernels whose names hold this
    #[arg(default_value = "")]
    filter: String,
    /// Where conda-forge's pocl-cpu is installed [default: PoCL is left out]
    #[arg(long, default_value = "", hide_default_value = true)]
    pocl: String,
    /// A Python that has PyTorch
    #[arg(long, default_value = "python3")]
    python: String,
    /// For every side [default: all cores]
    #[arg(long)]
    threads: Option<usize>,
    /// The sizes are drawn from this [default: a fresh one]
    #[arg(long)]
    seed: Option<u64>,
    /// About how many floats a kernel reads
    #[arg(long, default_value_t = 1 << 22, value_parser = clap::value_parser!(u32).range(1 << 15..=1 << 28))]
    elements: u32,
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Measure the process's CPU time, which a busy machine disturbs less. For one thread, as idle ones may spin
    #[arg(long)]
    cpu_time: bool,
}

#[derive(Serialize)]
struct Case {
    name: &'static str,
    rows: usize,
    width: usize,
    blocks: [usize; 2],
    threads: [usize; 2],
    rounds: u16,
    cpu_time: bool,
}

/// The seconds that a side took, and the checksum of its result.
type Figure = (f64, f64);

const KERNELS: [&str; 13] = [
    "tree_sum",
    "shuffle_sum",
    "transpose",
    "row_sum",
    "softmax",
    "layer_norm",
    "scale",
    "silu",
    "strided_silu",
    "gelu",
    "tanh_and_log",
    "sine_and_power",
    "through_half",
];

impl Case {
    fn draw(name: &'static str, arguments: &Arguments, random: &mut fastrand::Rng) -> Self {
        let width = 4 * random.usize(128..1024);
        let rows = (arguments.elements as usize / width).next_multiple_of(4);
        let (blocks, threads) = match name {
            "transpose" => ([width.div_ceil(32), rows.div_ceil(32)], [32, 8]),
            "row_sum" | "softmax" => ([rows, 1], [256, 1]),
            "layer_norm" => ([rows / 4, 1], [32, 4]),
            "strided_silu" => ([random.usize(100..1000), 1], [256, 1]),
            _ => ([(rows * width).div_ceil(256), 1], [256, 1]),
        };
        Self { name, rows, width, blocks, threads, rounds: arguments.rounds, cpu_time: arguments.cpu_time }
    }

    fn now(&self) -> f64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        #[cfg(unix)]
        if self.cpu_time {
            // Until another thread sleeps, the system counts its time only at each tick.
            std::thread::sleep(std::time::Duration::from_millis(2));
            let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
            return time.tv_sec as f64 + time.tv_nsec as f64 / 1e9;
        }
        START.elapsed().as_secs_f64()
    }

    fn run(&self, program: &Program, device: Device) -> Result<Figure> {
        let len = self.rows * self.width;
        let values: Vec<f32> = (0..len).map(|at| (at * 7919 % 1021) as f32 / 128.0 - 3.0).collect();
        let (x, mut y) = (Buffer::from_slice(&values, device)?, Buffer::<f32>::zeroed(len, device)?);
        let (kernel, mut least) = (Kernel::from_source(program, self.name, device)?, f64::INFINITY);
        for _ in 0..=self.rounds {
            let (start, grid) = (self.now(), Grid::new(self.blocks, self.threads));
            // SAFETY: each kernel stays within `rows` by `width` floats of either buffer.
            unsafe { kernel.launch(grid, (&x, &mut y, self.rows as i32, self.width as i32), None) }?;
            device.manager().synchronize(device)?;
            least = least.min(self.now() - start);
        }
        let weigh = |(at, value): (usize, &f32)| f64::from(value.abs()) * (at % 7 + 1) as f64;
        Ok((least, y.to_vec(None)?.iter().enumerate().map(weigh).sum()))
    }

    /// PoCL's figure and PyTorch's.
    fn ask(&self, peers: &mut Child) -> Result<[Option<Figure>; 2]> {
        writeln!(peers.stdin.as_ref().ok_or("Python has no input")?, "{}", serde_json::to_string(self)?)?;
        let mut answer = String::new();
        BufReader::new(peers.stdout.as_mut().ok_or("Python has no output")?).read_line(&mut answer)?;
        Ok(serde_json::from_str(&answer).map_err(|_| "the peers gave no answer")?)
    }
}

/// Prints the table, and says whether every kernel reaches the target.
fn run(arguments: &Arguments) -> Result<bool> {
    let threads =
        arguments.threads.map_or_else(|| std::thread::available_parallelism().map(usize::from), Ok)?;
    let mut settings = Settings::from_env()?;
    (settings.cpu_threads, settings.cpu_warp_size) = (Some(threads), 32);
    let device = CpuManager::isolated(settings)?.device(0)?;
    let program = Program::source(include_str!("kernels.cu")).named("kernels.cu");

    let mut python = Command::new(&arguments.python);
    python.args([
        "-c",
        include_str!("peers.py"),
        &arguments.pocl,
        &threads.to_string(),
        include_str!("kernels.cl"),
    ]);
    let peers = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut peers = peers.map_err(|cause| format!("cannot start {}: {cause}", arguments.python))?;

    let seed = arguments.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let (mut random, mut is_reached) = (fastrand::Rng::with_seed(seed), true);
    println!("{}, {threads} threads, seed {seed}; times in ms, with ours ÷ theirs", device.info()?.name);
    println!("{:16}{:>14}{:>10}{:>18}{:>18}", "kernel", "shape", "anyaccel", "PoCL", "PyTorch");
    for name in KERNELS {
        let case = Case::draw(name, arguments, &mut random);
        if !name.contains(&arguments.filter) {
            continue;
        }
        let ([pocl, torch], (ours, checksum)) = (case.ask(&mut peers)?, case.run(&program, device)?);
        print!("{name:16}{:>14}{:10.2}", format!("{} × {}", case.rows, case.width), ours * 1e3);
        for figure in [pocl, torch] {
            if figure.is_some_and(|figure| !(0.9999..1.0001).contains(&(figure.1 / checksum))) {
                return Err(
                    format!("a peer's result for {name} is not ours: {figure:?} for {checksum}").into()
                );
            }
            let cell = figure.map(|(theirs, _)| format!("{:.2} ({:.2})", theirs * 1e3, ours / theirs));
            print!("{:>18}", cell.unwrap_or_default());
        }
        println!();
        is_reached &= pocl.is_none_or(|(theirs, _)| ours <= TARGET * theirs);
    }
    // Waiting closes its input, which ends it.
    peers.wait()?;
    Ok(is_reached)
}

fn main() -> ExitCode {
    let is_reached = run(&Arguments::parse()).inspect_err(|error| eprintln!("error: {error}"));
    if matches!(is_reached, Ok(true)) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

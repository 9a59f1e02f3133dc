//! Measures anyaccel beside the CUDA driver, PyTorch's c10 and cudarc. `scripts/compare` builds and runs it.
//!
//! Each group of rows runs in a process of its own, so that it starts with empty caches and a failure
//! costs no other group. Both sides of a row are in the same process, unless one is Python.

mod chart;
mod gpu;
mod measure;
// `train` has links to the example's files, which `cargo package` follows. Git on Windows makes no links.
#[cfg_attr(not(windows), path = "train/model.rs")]
#[cfg_attr(windows, path = "../../../examples/train/model.rs")]
#[allow(dead_code, reason = "the example uses the rest")]
mod model;
mod peers;
mod report;
mod rows;
mod traces;

use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use report::Report;
use rows::{Choice, Group};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const GROUP_DEADLINE: Duration = Duration::from_secs(90);

/// Compares anyaccel with its peers on an NVIDIA GPU and on the CPU. Fails if a row misses its target or cannot be measured.
#[derive(Parser)]
#[command(
    after_help = "scripts/compare also takes the topics that it lists, such as products, candle and python, or all."
)]
struct Options {
    /// The groups of rows to measure [default: all, or with no GPU those that need none]
    groups: Vec<Group>,
    #[command(flatten)]
    choice: Choice,
    /// Also write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also draw the results as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Show the results of an earlier `--json` and measure nothing
    #[arg(long, value_name = "FILE", conflicts_with = "groups")]
    from: Option<PathBuf>,
    /// Also show the ratios of this earlier `--json`
    #[arg(long, value_name = "FILE")]
    beside: Option<PathBuf>,
    #[arg(long, hide = true)]
    child: Option<Group>,
    #[arg(long, hide = true)]
    probe: Option<rows::Probe>,
}

fn main() -> ExitCode {
    run(Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(options: Options) -> Result {
    if let Some(group) = options.child {
        return group.measure(&options.choice);
    }
    if let Some(probe) = options.probe {
        return probe.print();
    }
    let other = options.beside.as_deref().map(Report::read).transpose()?;
    let report = match &options.from {
        Some(path) => Report::read(path)?,
        None if options.groups.is_empty() => {
            let can_run = |group: &Group| !group.needs_gpu() || gpu::is_present();
            measure(
                &Vec::from_iter(Group::value_variants().iter().copied().filter(can_run)),
                &options.choice,
            )?
        }
        None => measure(&options.groups, &options.choice)?,
    };
    print!("{}", other.map_or_else(|| report.to_string(), |other| report.beside(&other)));
    let write = |path: Option<PathBuf>, text: String| {
        let Some(path) = path else { return Ok(()) };
        std::fs::write(&path, text).map_err(|cause| format!("cannot write {path:?}: {cause}"))
    };
    write(options.json, serde_json::to_string(&report)?)?;
    write(options.chart, chart::draw(&report))?;
    report.verdict()
}

fn measure(groups: &[Group], choice: &Choice) -> Result<Report> {
    let mut report = Report { machine: gpu::describe()?, groups: Vec::new() };
    for &group in groups {
        let start = Instant::now();
        let (printed, failure) = in_child(group, choice)?;
        eprintln!("{group}: {:.1?}", start.elapsed());
        let rows = printed.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        report.groups.push(report::Measured { group, rows, failure });
    }
    Ok(report)
}

/// What the group's process printed, and how it failed if it did.
fn in_child(group: Group, choice: &Choice) -> Result<(String, Option<String>)> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut child = command
        .args(["--child", &group.to_string(), "--seed", &choice.seed.to_string()])
        .args(choice.only.iter().map(|text| format!("--only={text}")))
        .envs(group.variable())
        .stdout(Stdio::piped())
        .spawn()?;
    let output = child.stdout.take().ok_or("the child has no output")?;
    let reader = std::thread::spawn(|| std::io::read_to_string(output));
    let start = Instant::now();
    let failure = loop {
        if let Some(status) = child.try_wait()? {
            break (!status.success()).then(|| status.to_string());
        }
        if start.elapsed() > GROUP_DEADLINE {
            child.kill()?;
            child.wait()?;
            break Some(format!("still running after {GROUP_DEADLINE:?}"));
        }
        std::thread::sleep(Duration::from_millis(50));
    };
    Ok((reader.join().map_err(|_| "cannot read the child's output")??, failure))
}

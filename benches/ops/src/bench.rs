//! Timing a row on both sides: by the host's clock, from an idle device until some calls in a row have run.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyaccel::driver::Kind;
use anyaccel::ops::{Float, Generator};
use anyaccel::{Buffer, Device, DeviceManager, Graph};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The seconds that a turn should take.
const TURN: f64 = 0.005;

pub struct Row {
    pub name: String,
    /// The name of a function of the group's Python and its arguments. It gives the call to time.
    pub peer: Value,
    /// Whether each side replays its calls as a graph, on a GPU.
    pub captured: bool,
    /// The least speed, as a share of PyTorch's.
    pub target: f64,
}

pub struct Bench {
    pub device: Device,
    pub misses: usize,
    rounds: u16,
    python: Child,
    answers: BufReader<ChildStdout>,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Bench {
    pub fn new(device: Device, rounds: u16) -> Result<Self> {
        let is_cpu = device.manager().capabilities().kind == Kind::Cpu;
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("torch_side.py"), if is_cpu { "cpu" } else { "cuda" }]);
        let python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut python = python.map_err(|cause| format!("cannot start python3: {cause}"))?;
        let answers = BufReader::new(python.stdout.take().ok_or("python3 has no output")?);
        Ok(Self { device, misses: 0, rounds, python, answers })
    }

    pub fn is_cpu(&self) -> bool {
        self.device.manager().capabilities().kind == Kind::Cpu
    }

    /// Uniform from -1 to 1, as on PyTorch's side, since a processor's clock depends on its data.
    pub fn random<T: Float>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = Buffer::new(len, self.device)?;
        Generator::new(len as u64, self.device)?.uniform(&mut buffer, -1.0..1.0, None)?;
        Ok(buffer)
    }

    pub fn start_group(&mut self, name: &str, python: &str) -> Result<()> {
        println!("\n{name:56} {:>12} {:>12} {:>6}", "anyaccel µs", "PyTorch µs", "speed");
        self.ask(json!({ "source": python })).map(drop)
    }

    /// Prints the median time of a call on each side, and the median of our speed ÷ PyTorch's within a round.
    pub fn measure(&mut self, row: Row, mut call: impl FnMut() -> anyaccel::Result<()>) -> Result<()> {
        let device = self.device;
        call()?;
        let repeats = ((TURN / seconds(device, &mut call)?) as usize).clamp(1, 500);
        let captured = row.captured && !self.is_cpu();
        self.ask(json!({ "call": row.peer, "repeats": repeats, "captured": captured }))?;
        let mut calls = || (0..repeats).try_for_each(|_| call());
        let mut graph = captured.then(|| Graph::capture(device, &mut calls)).transpose()?;
        let mut turn = || graph.as_mut().map_or_else(&mut calls, |graph| graph.replay(None));
        let mut rounds = Vec::new();
        for _ in 0..self.rounds {
            let mut times = [0.0; 2];
            // A processor is faster after a rest, so each side goes both first and second.
            for side in [0, 1, 1, 0] {
                // An untimed turn hides the switch from the other's context.
                let time = if side == 0 {
                    turn().and_then(|()| seconds(device, &mut turn))?
                } else {
                    self.ask(json!({}))?
                };
                times[side] += time / 2.0 / repeats as f64;
            }
            rounds.push([times[0] * 1e6, times[1] * 1e6, times[1] / times[0]]);
        }
        let [ours, peer, speed] =
            [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column]).collect()));
        let verdict = if speed < row.target { "  below the target" } else { "" };
        println!("{:56} {ours:12.1} {peer:12.1} {speed:6.2}{verdict}", row.name);
        self.misses += usize::from(speed < row.target);
        Ok(())
    }

    fn ask(&mut self, request: Value) -> Result<f64> {
        writeln!(self.python.stdin.as_ref().ok_or("python3 has no input")?, "{request}")?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        Ok(answer.trim().parse().map_err(|_| "PyTorch gave no answer")?)
    }
}

fn seconds(device: Device, work: &mut impl FnMut() -> anyaccel::Result<()>) -> anyaccel::Result<f64> {
    let stream = device.manager().current_stream(device)?;
    stream.synchronize()?;
    let start = Instant::now();
    work()?;
    stream.synchronize().map(|()| start.elapsed().as_secs_f64())
}

impl Drop for Bench {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.python.wait();
    }
}

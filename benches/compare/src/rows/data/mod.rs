//! Every call that moves data, beside PyTorch's for the same work, at small, odd and large sizes.
//!
//! A turn makes enough calls to last a few milliseconds, after as many that warm the caches and wake the
//! threads, and ends when their work has run. So a small row shows the cost of a call, which for PyTorch is from Python.
//! Both sides have made their views beforehand, and their results must have one checksum.

mod cases;
mod ours;

use anyaccel::driver::Kind;
use anyaccel::{Device, DeviceManager};

use crate::Result;
use crate::measure::{Row, Unit, alternate, each, quartiles};
use crate::peers::python::Python;
use cases::Case;
use ours::Arrays;

const PAIRS: usize = 5;
/// The seconds of a turn. On the CPU, the system takes some milliseconds to spread threads that have just woken.
const GPU_TURN: f64 = 3e-3;
const CPU_TURN: f64 = 12e-3;

/// Which of the rows to measure.
#[derive(clap::Args)]
pub struct Choice {
    /// The seed of the shapes in `data` and `data-cpu` [default: a fresh one]
    #[arg(long, default_value_t = fastrand::u32(..), hide_default_value = true)]
    pub seed: u32,
    /// Keep only their rows that have this text, such as fill, copy, slice, permute, transfer or large
    #[arg(long, value_name = "TEXT")]
    pub only: Vec<String>,
}

pub fn measure(device: Device, choice: &Choice) -> Result {
    let is_gpu = device.manager().capabilities().kind != Kind::Cpu;
    let mut python = Python::start(include_str!("../../peers/data.py"), if is_gpu { "cuda" } else { "cpu" })?;
    let mut cases = cases::draw(choice.seed.into(), is_gpu);
    let is_chosen = |case: &Case, text: &String| case.name.to_lowercase().contains(&text.to_lowercase());
    cases.retain(|case| choice.only.is_empty() || choice.only.iter().any(|text| is_chosen(case, text)));
    if cases.is_empty() {
        return Err(format!("no row has any of {:?}", choice.only).into());
    }
    let room = [false, true].map(|on_host| {
        let users = cases.iter().filter(|case| case.is_transfer || !on_host);
        users.map(|case| case.dst_bytes.max(case.src_bytes)).max().unwrap_or(64)
    });
    let mut arrays = Arrays::new(device, room)?;
    let threads = python.ask(&serde_json::to_string(&room)?)?;
    let peer = if is_gpu { "PyTorch".into() } else { format!("PyTorch, {threads} threads") };

    let (turn, mut logarithms) = (if is_gpu { GPU_TURN } else { CPU_TURN }, Vec::new());
    for case in &cases {
        let mut call = arrays.prepare(case)?;
        arrays.repeat(&mut call, 1)?;
        if arrays.checksum(case)? != python.ask(&serde_json::to_string(case)?)? {
            return Err(format!("the result is not PyTorch's: {}", case.name).into());
        }
        let mut ours = |count: usize| -> Result<f64> {
            if count > 1 {
                arrays.repeat(&mut call, count)?;
            }
            Ok(each(1, || arrays.repeat(&mut call, count))? / count as f64)
        };
        // The first guess also has the time of one wait.
        let calls_for = |seconds: f64| ((turn / seconds) as usize).clamp(1, 2000);
        let guess = calls_for(ours(1)?.max(python.ask("1")?));
        let count =
            if guess > 1 { calls_for(ours(guess)?.max(python.ask(&guess.to_string())?)) } else { guess };
        let pairs = alternate(PAIRS, || ours(count), || python.ask(&count.to_string()))?;
        Row::new(&case.name, &peer, case.target).print(&pairs)?;
        if !case.is_transfer {
            logarithms.push(quartiles(pairs.iter().map(|(ours, theirs)| (ours / theirs).ln()).collect())[1]);
        }
    }
    if logarithms.is_empty() {
        return Ok(());
    }
    let mean = (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp();
    let work = format!("Geometric mean on {device} without transfers, seed {}", choice.seed);
    Row::new(work, &peer, 1.0).unit(Unit::Factor).print(&[(mean, 1.0)])
}

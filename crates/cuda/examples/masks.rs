//! Checks listing against the real driver, on a machine with an NVIDIA GPU.
//!
//! It compares the two under many spellings of `CUDA_VISIBLE_DEVICES`, and exits with a non-zero status if
//! they differ. The driver reads its variables once, so every trial is a fresh process.

use std::error::Error;
use std::ffi::{c_int, c_uint};
use std::process::{Command, ExitCode};
use std::{env, thread};

use anyaccel_core::driver::Search;
use anyaccel_core::{DeviceManager, Settings, function_table};
use anyaccel_cuda::CudaManager;

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const MASK: &str = "CUDA_VISIBLE_DEVICES";
const NOT_INITIALIZED: c_int = 3;
const AT_ONCE: usize = 8;

/// Separated by `|`. `U` stands for the first GPU's UUID, `P` for its start, and `H` for it without `GPU-`.
const SPELLINGS: &str = "0|1|2|0,1|1,0|0,|0,,|,0|,|0,,0|0,0|0,1,0|0,1,1|0,-1|-1,0|0,-1,0|0,2,-1,1|0,63|0,64|0,256|\
    256|4294967296|0,99999999999999999999||-1|-2|-0| | 0|0 |0, 1|0 1|0;1|00|01|+0|0x0|0.5|0abc|0-1|0-3|\"0\"|[0]|\
    all|none|void|NoDevFiles|0,NoDevFiles|NoDevFiles,0|U|U,|U,U|U,0|0,U|U,-1| U|U |P|P,P|H|Ux|GPU-|GPU-zz|MIG-|MIG-H";

function_table! {
    struct Raw {
        required {
            fn cuInit(c_uint) -> c_int;
            fn cuDeviceGetCount(*mut c_int) -> c_int;
        }
    }
}

impl Raw {
    fn open() -> Result<Self> {
        let search = Search::new("CUDA", ["libcuda.so.1", "nvcuda.dll"]);
        // SAFETY: the names and signatures are the CUDA driver's.
        let (raw, report) = unsafe { search.load(Settings::current()?, |library| Self::load(library)) };
        raw.ok_or_else(|| report.failure().into())
    }

    fn start(&self) -> c_int {
        // SAFETY: it takes no pointer.
        unsafe { (self.cuInit)(0) }
    }

    fn count(&self) -> std::result::Result<usize, c_int> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        match unsafe { (self.cuDeviceGetCount)(&mut count) } {
            0 => Ok(count as usize),
            status => Err(status),
        }
    }
}

fn main() -> ExitCode {
    let result = match env::args().nth(1).as_deref() {
        None => compare_all(),
        Some("--compare") => compare(),
        Some("--uuid") => uuid(),
        Some(_) => Err("masks takes no arguments".into()),
    };
    result.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Runs this program again, and gives what it printed.
fn child(mode: &str, mask: Option<&str>) -> Result<String> {
    let mut command = Command::new(env::current_exe()?);
    let output = command.arg(mode).env_remove(MASK).envs(mask.map(|mask| (MASK, mask))).output()?;
    if !output.status.success() {
        return Err(format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim()).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

fn uuid() -> Result {
    let first = *CudaManager::new().devices()?.first().ok_or("there is no GPU")?;
    println!("{}", first.info()?.uuid.ok_or("the GPU has no UUID")?);
    Ok(())
}

/// Lists first, then starts the driver. Both must count alike, and describe each device alike.
fn compare() -> Result {
    let list = || CudaManager::new().devices().unwrap_or_default().into_iter().map(|device| device.info());
    let (before, raw) = (list().collect::<anyaccel_core::Result<Vec<_>>>()?, Raw::open()?);
    let source =
        if raw.count() == Err(NOT_INITIALIZED) && !before.is_empty() { " without the driver" } else { "" };
    let count = if raw.start() == 0 { raw.count().unwrap_or(0) } else { 0 };
    let after = list().collect::<anyaccel_core::Result<Vec<_>>>()?;
    if before.len() != count || before != after {
        return Err(format!("we listed {before:?}, but the driver has {count}: {after:?}").into());
    }
    println!("{count}{source}");
    Ok(())
}

fn compare_all() -> Result {
    let uuid = child("--uuid", None)?;
    let expand = |letter| match letter {
        'U' => uuid.clone(),
        'P' => uuid.chars().take(10).collect(),
        'H' => uuid.chars().skip(4).collect(),
        other => other.to_string(),
    };
    // The letters of `GPU-` are no stand-ins.
    let spell =
        |text: &str| if text.starts_with("GPU-") { text.into() } else { text.chars().map(expand).collect() };
    let masks: Vec<Option<String>> = SPELLINGS.split('|').map(spell).map(Some).chain([None]).collect();
    let mut wrong = 0;
    for batch in masks.chunks(AT_ONCE) {
        thread::scope(|scope| {
            let trials: Vec<_> =
                batch.iter().map(|mask| scope.spawn(|| child("--compare", mask.as_deref()))).collect();
            for (mask, trial) in batch.iter().zip(trials) {
                let result = trial.join().unwrap_or_else(|_| Err("the trial panicked".into()));
                wrong += usize::from(result.is_err());
                let shown = mask.as_ref().map_or("unset".into(), |mask| format!("{mask:?}"));
                println!("{shown:24} {}", result.unwrap_or_else(|error| format!("WRONG: {error}")));
            }
        });
    }
    println!("{} of {} spellings agree with the driver", masks.len() - wrong, masks.len());
    if wrong == 0 { Ok(()) } else { Err("listing differs from the driver's".into()) }
}

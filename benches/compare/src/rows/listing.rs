//! Listing devices against starting the driver. Each happens once in a process, so every trial is a new one.

use std::process::Command;

use anyaccel::{CudaManager, DeviceManager};
use clap::ValueEnum;

use crate::Result;
use crate::measure::{Row, each};

#[derive(Clone, Copy, ValueEnum)]
pub enum Probe {
    List,
    Start,
}

impl Probe {
    /// Listing is timed with the loading of its libraries, and `cuInit` without.
    pub fn print(self) -> Result {
        let seconds = match self {
            Self::List => each(1, || CudaManager::new().devices().map(drop))?,
            Self::Start => {
                // SAFETY: it only loads the driver's library.
                unsafe { cudarc::driver::sys::culib() };
                each(1, cudarc::driver::result::init)?
            }
        };
        println!("{seconds}");
        Ok(())
    }
}

pub fn measure() -> Result {
    let trial = |probe| {
        let output = Command::new(std::env::current_exe()?).args(["--probe", probe]).output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).trim().into());
        }
        Ok(String::from_utf8(output.stdout)?.trim().parse()?)
    };
    Row::new("List the devices", "cuInit", 0.25).pairs(5, || trial("list"), || trial("start"))
}

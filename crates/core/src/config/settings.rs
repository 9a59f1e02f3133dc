//! Every `ANYACCEL_*` variable, parsed in one place.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use super::PhysicalId;
use super::{Selector, spelling};
use crate::{Error, Result};

/// The process's settings: the environment's, unless [`Settings::install`] came first.
///
/// ```
/// # use anyaccel_core::Settings;
/// let mut settings = Settings::from_env()?;
/// settings.memory_limit = Some(1 << 30);
/// settings.install()?;
/// # Ok::<(), anyaccel_core::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// `ANYACCEL_DEVICE`: the backend, and perhaps the index, to use.
    pub device: Selector,
    /// `ANYACCEL_ASSIGNED_IDS`: the numbers or UUIDs of the cards that a scheduler gave this process.
    pub assigned_ids: Vec<PhysicalId>,
    /// `ANYACCEL_SHARE_DEVICES`: whether several local ranks may use one device.
    pub share_devices: bool,
    /// `ANYACCEL_MULTISTREAM`: when false, every stream is the default one.
    pub multistream: bool,
    /// `ANYACCEL_MEMORY_LIMIT`: the most bytes to hold on each device.
    pub memory_limit: Option<u64>,
    /// `ANYACCEL_VIRTUAL_MEMORY`: whether heaps map pages into reserved ranges. `None` leaves it to the backend.
    pub virtual_memory: Option<bool>,
    /// `ANYACCEL_MEMORY_HOLDERS`: whether to note the line and the named range that allocate each buffer.
    pub memory_holders: bool,
    /// `ANYACCEL_PINNED_CACHE`: the most bytes of unused pinned memory kept for each device.
    pub pinned_cache: u64,
    /// `ANYACCEL_COPY_THREADS`: the most threads that stage one copy, the caller included.
    pub copy_threads: Option<usize>,
    /// `ANYACCEL_CPU_DEVICES`: how many devices the CPU backend shows.
    pub cpu_devices: u32,
    /// `ANYACCEL_CPU_DELAY_SEED`: delays the CPU backend's work at random, from this seed.
    pub cpu_delay_seed: Option<u64>,
    /// `ANYACCEL_CPU_MPI`: whether the CPU ranks of a job use MPI even where they would not need to.
    pub cpu_mpi: bool,
    /// `ANYACCEL_CPU_THREADS`: the most cores that run one launch of GPU source.
    pub cpu_threads: Option<usize>,
    /// `ANYACCEL_CPU_WARP_SIZE`: the lanes of a warp when the CPU runs GPU source, 32 or 64.
    pub cpu_warp_size: u32,
    /// `ANYACCEL_CPU_COMPILER`: the C++ compiler that builds GPU source for the CPU.
    pub cpu_compiler: Option<PathBuf>,
    /// `ANYACCEL_KERNEL_CACHE`, as a switch: whether compiled code is kept on disk.
    pub kernel_cache: bool,
    /// `ANYACCEL_KERNEL_CACHE`, as a path: the folder for that code, in place of the user's usual one.
    pub kernel_cache_dir: Option<PathBuf>,
    /// `ANYACCEL_KERNEL_CACHE_LIMIT`: the most bytes of compiled code to keep.
    pub kernel_cache_limit: u64,
    /// `ANYACCEL_TRACE`: the file that receives a timeline.
    pub trace: Option<PathBuf>,
    /// `ANYACCEL_COLLECTIVE_TIMEOUT`: the deadline for joining a job and for each collective.
    pub collective_timeout: Duration,
    /// `ANYACCEL_COLLECTIVE_CHECK`: whether ranks compare each collective before it runs.
    pub collective_check: bool,
    /// `NCCL_USE_MULTISTREAM`: when false, collectives run on the default stream.
    pub collective_multistream: bool,
    /// `ANYACCEL_SYSFS`: where sysfs is mounted, for noticing a card that has no working driver.
    pub sysfs: PathBuf,
    /// `ANYACCEL_<NAME>_LIBRARY`: exact paths of vendor libraries, by upper-case `NAME`.
    pub libraries: BTreeMap<String, PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: Selector::default(),
            assigned_ids: Vec::new(),
            share_devices: false,
            multistream: true,
            memory_limit: None,
            virtual_memory: None,
            memory_holders: false,
            pinned_cache: 256 << 20,
            copy_threads: None,
            cpu_devices: 1,
            cpu_delay_seed: None,
            cpu_mpi: false,
            cpu_threads: None,
            cpu_warp_size: 32,
            cpu_compiler: None,
            kernel_cache: true,
            kernel_cache_dir: None,
            kernel_cache_limit: 1 << 30,
            trace: None,
            collective_timeout: Duration::from_secs(600),
            collective_check: false,
            collective_multistream: true,
            sysfs: "/sys".into(),
            libraries: BTreeMap::new(),
        }
    }
}

static INSTALLED: OnceLock<Result<Settings>> = OnceLock::new();
const MOST_CPU_DEVICES: u32 = 4096;
const MOST_CPU_THREADS: usize = 1024;
/// What a path that is switched off becomes, where its field has no `None`.
pub(crate) const NOWHERE: &str = "/dev/null";

impl Settings {
    /// Reads the environment. An empty variable counts as unset.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(std::env::vars_os())
    }

    /// The settings in force. The first call fixes them.
    pub fn current() -> Result<&'static Self> {
        INSTALLED.get_or_init(Self::from_env).as_ref().map_err(Error::clone)
    }

    /// Puts these settings in force. Fails once any other call has read the settings.
    pub fn install(self) -> Result<()> {
        self.validate()?;
        INSTALLED.set(Ok(self)).map_err(|_| {
            Error::invalid("settings are already in use; install them before any other anyaccel call")
        })
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if !(1..=MOST_CPU_DEVICES).contains(&self.cpu_devices) {
            let problem = format!("must be from 1 to {MOST_CPU_DEVICES}");
            return Err(Error::setting("ANYACCEL_CPU_DEVICES", &self.cpu_devices.to_string(), problem));
        }
        let ids: Vec<_> = self.assigned_ids.iter().map(PhysicalId::as_str).collect();
        if ids.contains(&"") || ids.iter().collect::<BTreeSet<_>>().len() < ids.len() {
            return Err(Error::setting(
                "ANYACCEL_ASSIGNED_IDS",
                &ids.join(","),
                "has an empty or repeated id",
            ));
        }
        if self.copy_threads == Some(0) {
            return Err(Error::setting("ANYACCEL_COPY_THREADS", "0", "must be at least 1"));
        }
        if let Some(threads) = self.cpu_threads.filter(|threads| !(1..=MOST_CPU_THREADS).contains(threads)) {
            let problem = format!("must be from 1 to {MOST_CPU_THREADS}");
            return Err(Error::setting("ANYACCEL_CPU_THREADS", &threads.to_string(), problem));
        }
        if ![32, 64].contains(&self.cpu_warp_size) {
            return Err(Error::setting(
                "ANYACCEL_CPU_WARP_SIZE",
                &self.cpu_warp_size.to_string(),
                "must be 32 or 64",
            ));
        }
        if self.collective_timeout.is_zero() {
            return Err(Error::setting("ANYACCEL_COLLECTIVE_TIMEOUT", "0", "must be above zero"));
        }
        Ok(())
    }

    pub(crate) fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let mut settings = Self::default();
        for (name, value) in variables {
            let (Some(name), text) = (name.to_str(), value.to_string_lossy()) else { continue };
            let trimmed = text.trim();
            if trimmed.is_empty() {
                continue;
            }
            let path = || value.to_str().map_or_else(|| value.clone().into(), |_| trimmed.into());
            if !settings.set(name, trimmed, path).map_err(|problem| Error::setting(name, &text, problem))? {
                spelling::warn_of_unknown(name, |name| {
                    Self::default().set(name, "1", PathBuf::new) != Ok(false)
                });
            }
        }
        settings.validate()?;
        Ok(settings)
    }

    /// Tells whether a setting has this name.
    fn set(&mut self, name: &str, text: &str, path: impl Fn() -> PathBuf) -> Parsed<bool> {
        match name {
            "ANYACCEL_DEVICE" => {
                self.device = text.parse().or(Err("is not a device name such as cpu, cuda:0 or auto"))?;
            }
            "ANYACCEL_ASSIGNED_IDS" => self.assigned_ids = text.split(',').map(PhysicalId::new).collect(),
            "ANYACCEL_SHARE_DEVICES" => self.share_devices = switch(text)?,
            "ANYACCEL_MULTISTREAM" => self.multistream = switch(text)?,
            "ANYACCEL_MEMORY_LIMIT" => self.memory_limit = Some(size(text)?),
            "ANYACCEL_VIRTUAL_MEMORY" if text.eq_ignore_ascii_case("auto") => self.virtual_memory = None,
            "ANYACCEL_VIRTUAL_MEMORY" => self.virtual_memory = Some(switch(text)?),
            "ANYACCEL_MEMORY_HOLDERS" => self.memory_holders = switch(text)?,
            "ANYACCEL_PINNED_CACHE" => self.pinned_cache = size(text)?,
            "ANYACCEL_COPY_THREADS" => self.copy_threads = Some(number(text)?),
            "ANYACCEL_CPU_DEVICES" => self.cpu_devices = number(text)?,
            "ANYACCEL_CPU_DELAY_SEED" => self.cpu_delay_seed = Some(number(text)?),
            "ANYACCEL_CPU_MPI" => self.cpu_mpi = switch(text)?,
            "ANYACCEL_CPU_THREADS" => self.cpu_threads = Some(number(text)?),
            "ANYACCEL_CPU_WARP_SIZE" => self.cpu_warp_size = number(text)?,
            "ANYACCEL_CPU_COMPILER" => self.cpu_compiler = switched(text, path, None, Some(NOWHERE.into())),
            "ANYACCEL_KERNEL_CACHE" => {
                let folder = switched(text, path, Some(PathBuf::new()), None);
                self.kernel_cache = folder.is_some();
                self.kernel_cache_dir = folder.filter(|folder| !folder.as_os_str().is_empty());
            }
            "ANYACCEL_KERNEL_CACHE_LIMIT" => self.kernel_cache_limit = size(text)?,
            "ANYACCEL_TRACE" => self.trace = switched(text, path, Some("anyaccel-trace.json".into()), None),
            "ANYACCEL_SYSFS" => self.sysfs = switched(text, path, Self::default().sysfs, NOWHERE.into()),
            "ANYACCEL_COLLECTIVE_TIMEOUT" => self.collective_timeout = duration(text)?,
            "ANYACCEL_COLLECTIVE_CHECK" => self.collective_check = switch(text)?,
            "NCCL_USE_MULTISTREAM" => self.collective_multistream = switch(text)?,
            _ => {
                let library = name.strip_prefix("ANYACCEL_").and_then(|n| n.strip_suffix("_LIBRARY"));
                let exact = switched(text, path, None, Some(NOWHERE.into()));
                self.libraries.extend(library.map(str::to_owned).zip(exact));
                return Ok(library.is_some());
            }
        }
        Ok(true)
    }
}

/// A value, or what is wrong with its text.
type Parsed<T> = Result<T, &'static str>;

fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("is not a switch; use 1 or 0"),
    }
}

/// A path, unless the text is a switch or `none`: nobody means a file called `off`, and `./off` still names one.
fn switched<T: From<PathBuf>>(text: &str, path: impl Fn() -> PathBuf, on: T, off: T) -> T {
    match switch(text) {
        Ok(true) => on,
        Err(_) if !text.eq_ignore_ascii_case("none") => path().into(),
        _ => off,
    }
}

fn number<T: std::str::FromStr>(text: &str) -> Parsed<T> {
    text.parse().or(Err("is not a whole number in range"))
}

/// Splits `1.5 GiB` into 1.5 and `gib`.
fn quantity(text: &str) -> Option<(f64, String)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim().to_ascii_lowercase()))
}

fn size(text: &str) -> Parsed<u64> {
    const PROBLEM: &str = "is not a size such as 512MiB or 1.5GB";
    let (amount, unit) = quantity(text).ok_or(PROBLEM)?;
    let scale = match unit.as_bytes() {
        b"" | b"b" => 1.0,
        [prefix, rest @ ..] => {
            let power = b"kmgt".iter().position(|known| known == prefix).ok_or(PROBLEM)?;
            let base: f64 = match rest {
                b"" | b"i" | b"ib" => 1024.0,
                b"b" => 1000.0,
                _ => return Err(PROBLEM),
            };
            base.powi(power as i32 + 1)
        }
    };
    let bytes = amount * scale;
    // `0.8` is someone asking for a share of the device, not for less than a byte.
    if bytes >= u64::MAX as f64 || (scale == 1.0 && amount.fract() != 0.0) {
        return Err(PROBLEM);
    }
    Ok(bytes as u64)
}

fn duration(text: &str) -> Parsed<Duration> {
    const PROBLEM: &str = "is not a time such as 30s, 500ms or 10min";
    let (amount, unit) = quantity(text).ok_or(PROBLEM)?;
    let seconds = match unit.as_str() {
        "ms" => 0.001,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return Err(PROBLEM),
    };
    Duration::try_from_secs_f64(amount * seconds).or(Err(PROBLEM))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<Settings> {
        Settings::from_variables([(name.into(), value.into())].into_iter())
    }

    #[test]
    fn ordinary_spellings_work() {
        for (text, bytes) in [("1GiB", 1 << 30), (" 1.5 gb ", 1_500_000_000), ("2M", 2 << 20), ("7", 7)] {
            assert_eq!(read("ANYACCEL_MEMORY_LIMIT", text).unwrap().memory_limit, Some(bytes));
        }
        assert!(!read("NCCL_USE_MULTISTREAM", "False").unwrap().collective_multistream);
        assert!(!read("ANYACCEL_MULTISTREAM", " OFF").unwrap().multistream);
        assert_eq!(read("ANYACCEL_CPU_DEVICES", "  ").unwrap(), Settings::default());
        let timeout = read("ANYACCEL_COLLECTIVE_TIMEOUT", "2 min").unwrap().collective_timeout;
        assert_eq!(timeout, Duration::from_secs(120));
        let libraries = read("ANYACCEL_CUDA_LIBRARY", "/a/b.so ").unwrap().libraries;
        assert_eq!(libraries["CUDA"], PathBuf::from("/a/b.so"));
    }

    #[test]
    fn a_switch_is_never_taken_for_a_path() {
        for off in ["off", " OFF ", "0", "false", "No", "none"] {
            assert_eq!(read("ANYACCEL_TRACE", off).unwrap().trace, None);
            assert!(!read("ANYACCEL_KERNEL_CACHE", off).unwrap().kernel_cache);
            assert_eq!(read("ANYACCEL_SYSFS", off).unwrap().sysfs, PathBuf::from(NOWHERE));
            assert_eq!(read("ANYACCEL_NVTX_LIBRARY", off).unwrap().libraries["NVTX"], PathBuf::from(NOWHERE));
        }
        for on in ["on", "1", "True", "yes"] {
            assert_eq!(read("ANYACCEL_TRACE", on).unwrap().trace, Some("anyaccel-trace.json".into()));
            assert_eq!(read("ANYACCEL_SYSFS", on).unwrap(), Settings::default());
            assert_eq!(read("ANYACCEL_KERNEL_CACHE", on).unwrap(), Settings::default());
            assert_eq!(read("ANYACCEL_NVTX_LIBRARY", on).unwrap(), Settings::default());
        }
        assert_eq!(read("ANYACCEL_TRACE", "./off").unwrap().trace, Some("./off".into()));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for (name, value) in [
            ("ANYACCEL_MEMORY_LIMIT", "0.8"),
            ("ANYACCEL_MEMORY_LIMIT", "-1"),
            ("ANYACCEL_MEMORY_LIMIT", "99999999999TiB"),
            ("ANYACCEL_MEMORY_LIMIT", "1 gallon"),
            ("ANYACCEL_CPU_DEVICES", "0"),
            ("ANYACCEL_CPU_DEVICES", "1000000"),
            ("ANYACCEL_COPY_THREADS", "0"),
            ("ANYACCEL_CPU_THREADS", "0"),
            ("ANYACCEL_CPU_WARP_SIZE", "48"),
            ("ANYACCEL_MULTISTREAM", "maybe"),
            ("ANYACCEL_VIRTUAL_MEMORY", "2MiB"),
            ("ANYACCEL_DEVICE", "cuda:"),
            ("ANYACCEL_ASSIGNED_IDS", "1,1"),
            ("ANYACCEL_COLLECTIVE_TIMEOUT", "soon"),
        ] {
            let message = read(name, value).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(value), "{message}");
        }
    }
}

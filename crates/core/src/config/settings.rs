//! Every `ANYACCEL_*` variable, parsed in one place.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use super::value::{NOWHERE, Parsed, Value};
use super::{PhysicalId, Selector, spelling};
use crate::{Error, Result};

/// Declares each setting as `field: type = default, "VARIABLE" => parser;`.
macro_rules! settings {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $default:expr, $variable:literal => $parser:expr;)*) => {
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
            $(#[doc = concat!("`", $variable, "`.")] $(#[$doc])* pub $field: $type,)*
            /// `ANYACCEL_<NAME>_LIBRARY`. Exact paths of vendor libraries, by upper-case `NAME`.
            pub libraries: BTreeMap<String, PathBuf>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* libraries: BTreeMap::new() }
            }
        }

        /// Each variable, with the function that sets its field.
        const VARIABLES: &[(&str, fn(&mut Settings, &Value) -> Parsed<()>)] = &[$(($variable, |settings, value| {
            let parse: fn(&Value) -> Parsed<$type> = $parser;
            parse(value).map(|parsed| settings.$field = parsed)
        })),*];
    };
}

settings! {
    /// The backend, and perhaps the index, to use.
    device: Selector = Selector::default(), "ANYACCEL_DEVICE" => Value::device;
    /// The numbers or UUIDs of the cards that a scheduler gave this process.
    assigned_ids: Vec<PhysicalId> = Vec::new(), "ANYACCEL_ASSIGNED_IDS" => Value::ids;
    /// Whether several local ranks may use one device.
    share_devices: bool = false, "ANYACCEL_SHARE_DEVICES" => Value::switch;
    /// When false, every stream is the default one.
    multistream: bool = true, "ANYACCEL_MULTISTREAM" => Value::switch;
    /// The most bytes to hold on each device.
    memory_limit: Option<u64> = None, "ANYACCEL_MEMORY_LIMIT" => |value| value.size().map(Some);
    /// Whether heaps map pages into reserved ranges. `None` leaves it to the backend.
    virtual_memory: Option<bool> = None, "ANYACCEL_VIRTUAL_MEMORY" => Value::switch_or_auto;
    /// Whether to note the line and the named range that allocate each buffer.
    memory_holders: bool = false, "ANYACCEL_MEMORY_HOLDERS" => Value::switch;
    /// The most bytes of unused pinned memory kept for each device.
    pinned_cache: u64 = 256 << 20, "ANYACCEL_PINNED_CACHE" => Value::size;
    /// The most threads that stage one copy, the caller included.
    copy_threads: Option<usize> = None, "ANYACCEL_COPY_THREADS" => |value| value.number().map(Some);
    /// How many devices the CPU backend shows.
    cpu_devices: u32 = 1, "ANYACCEL_CPU_DEVICES" => Value::number;
    /// Delays the CPU backend's work at random, from this seed.
    cpu_delay_seed: Option<u64> = None, "ANYACCEL_CPU_DELAY_SEED" => |value| value.number().map(Some);
    /// Whether the CPU ranks of a job use MPI even where they would not need to.
    cpu_mpi: bool = false, "ANYACCEL_CPU_MPI" => Value::switch;
    /// The most cores that run one launch of GPU source.
    cpu_threads: Option<usize> = None, "ANYACCEL_CPU_THREADS" => |value| value.number().map(Some);
    /// The lanes of a warp when the CPU runs GPU source, 32 or 64.
    cpu_warp_size: u32 = 32, "ANYACCEL_CPU_WARP_SIZE" => Value::number;
    /// The C++ compiler that builds GPU source for the CPU.
    cpu_compiler: Option<PathBuf> = None, "ANYACCEL_CPU_COMPILER" => |value| Ok(value.exact_path());
    /// The clang that builds GPU source for OpenCL.
    opencl_compiler: Option<PathBuf> = None, "ANYACCEL_OPENCL_COMPILER" => |value| Ok(value.exact_path());
    /// Whether OpenCL's sub-groups serve as warps where they pass their test. `None` takes them on GPUs alone.
    opencl_subgroups: Option<bool> = None, "ANYACCEL_OPENCL_SUBGROUPS" => Value::switch_or_auto;
    /// Whether compiled code is kept on disk.
    kernel_cache: bool = true, "ANYACCEL_KERNEL_CACHE" => |value| Ok(value.is_on() != Some(false));
    /// The folder for that code, in place of the user's usual one.
    kernel_cache_dir: Option<PathBuf> = None, "ANYACCEL_KERNEL_CACHE" => |value| Ok(value.path(None, None));
    /// The most bytes of compiled code to keep.
    kernel_cache_limit: u64 = 1 << 30, "ANYACCEL_KERNEL_CACHE_LIMIT" => Value::size;
    /// Whether to look for mistakes in kernels, which makes them slow.
    sanitize: bool = false, "ANYACCEL_SANITIZE" => Value::switch;
    /// The file that receives a timeline.
    trace: Option<PathBuf> = None, "ANYACCEL_TRACE" =>
        |value| Ok(value.path(Some("anyaccel-trace.json".into()), None));
    /// The deadline for joining a job and for each collective.
    collective_timeout: Duration = Duration::from_secs(600), "ANYACCEL_COLLECTIVE_TIMEOUT" => Value::duration;
    /// Whether each collective's call waits for its result.
    collective_check: bool = false, "ANYACCEL_COLLECTIVE_CHECK" => Value::switch;
    /// Whether results are taken without confirming them with the other ranks.
    collective_trust: bool = false, "ANYACCEL_COLLECTIVE_TRUST" => Value::switch;
    /// When false, collectives run on the default stream.
    collective_multistream: bool = true, "NCCL_USE_MULTISTREAM" => Value::switch;
    /// Where sysfs is mounted, for noticing a card that has no working driver.
    sysfs: PathBuf = "/sys".into(), "ANYACCEL_SYSFS" => |value| Ok(value.path("/sys".into(), NOWHERE.into()));
}

static INSTALLED: OnceLock<Result<Settings>> = OnceLock::new();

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
        let refuse = |variable, value: &dyn ToString, problem: &str| {
            Err(Error::setting(variable, &value.to_string(), problem))
        };
        if !(1..=4096).contains(&self.cpu_devices) {
            return refuse("ANYACCEL_CPU_DEVICES", &self.cpu_devices, "must be from 1 to 4096");
        }
        let ids: Vec<_> = self.assigned_ids.iter().map(PhysicalId::as_str).collect();
        if ids.contains(&"") || ids.iter().collect::<BTreeSet<_>>().len() < ids.len() {
            return refuse("ANYACCEL_ASSIGNED_IDS", &ids.join(","), "has an empty or repeated id");
        }
        if self.copy_threads == Some(0) {
            return refuse("ANYACCEL_COPY_THREADS", &0, "must be at least 1");
        }
        if let Some(threads @ (0 | 1025..)) = self.cpu_threads {
            return refuse("ANYACCEL_CPU_THREADS", &threads, "must be from 1 to 1024");
        }
        if ![32, 64].contains(&self.cpu_warp_size) {
            return refuse("ANYACCEL_CPU_WARP_SIZE", &self.cpu_warp_size, "must be 32 or 64");
        }
        if self.collective_timeout.is_zero() {
            return refuse("ANYACCEL_COLLECTIVE_TIMEOUT", &0, "must be above zero");
        }
        Ok(())
    }

    pub(crate) fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let mut settings = Self::default();
        for (name, value) in variables {
            let (Some(name), Some(value)) = (name.to_str(), Value::new(value)) else { continue };
            let mut is_known = false;
            for (_, set) in VARIABLES.iter().filter(|(variable, _)| *variable == name) {
                set(&mut settings, &value).map_err(|problem| Error::setting(name, &value.text, problem))?;
                is_known = true;
            }
            if let Some(library) =
                name.strip_prefix("ANYACCEL_").and_then(|rest| rest.strip_suffix("_LIBRARY"))
            {
                settings.libraries.extend(value.exact_path().map(|path| (library.to_owned(), path)));
            } else if !is_known {
                spelling::warn_of_unknown(name, VARIABLES.iter().map(|(variable, _)| *variable));
            }
        }
        settings.validate()?;
        Ok(settings)
    }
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
        for (text, ms) in
            [("2 min", 120_000), ("30", 30_000), ("500ms", 500), ("1.5H", 5_400_000), ("1M", 60_000)]
        {
            assert_eq!(read("ANYACCEL_COLLECTIVE_TIMEOUT", text).unwrap().collective_timeout.as_millis(), ms);
        }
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

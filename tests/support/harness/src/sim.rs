//! The description of a simulated machine.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use crate::{Control, child, files};

/// Whose libraries are simulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    /// The CUDA driver, NVML, NVRTC, NCCL and cuBLASLt.
    Cuda,
    /// HIP, hipRTC, RCCL and hipBLASLt.
    Hip,
    /// SynapseAI with HCCL, and HLML.
    Gaudi,
}

/// What a copy between two devices does.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    /// It works. This is the default.
    Direct,
    /// It delivers zeros and no error, as can happen with an IOMMU.
    Zeros,
    /// It works, but the devices report no peer access.
    None,
}

/// A broken installation.
#[derive(Clone, Copy, Debug)]
pub enum Driver {
    /// The CUDA toolkit's stub: every call gives error 34.
    Stub,
    /// CUDA reports 10.2. HIP reports 4.3 and gives error 35.
    Old,
}

const LIBRARIES: [(&str, Vendor); 12] = [
    ("CUDA", Vendor::Cuda),
    ("NVML", Vendor::Cuda),
    ("NVRTC", Vendor::Cuda),
    ("NCCL", Vendor::Cuda),
    ("CUBLASLT", Vendor::Cuda),
    ("HIP", Vendor::Hip),
    ("HIPRTC", Vendor::Hip),
    ("COMGR", Vendor::Hip),
    ("RCCL", Vendor::Hip),
    ("HIPBLASLT", Vendor::Hip),
    ("SYNAPSE", Vendor::Gaudi),
    ("HLML", Vendor::Gaudi),
];

/// The starts of the names of variables that a child does not inherit.
const CLEARED: &str = "ANYACCEL_ ACCELSIM_ CUDA_VISIBLE_ CUDA_DEVICE_ NVIDIA_VISIBLE_ HIP_VISIBLE_ ROCR_ GPU_ HABANA_ \
    HLS_ SCAL_ TERMINATE_SYNAPSE_ NCCL_ RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_ ROLE_ NODE_RANK MASTER_ TORCHELASTIC_ OMPI_ PMI \
    SLURM RAY_ MPI_LOCAL FLUX_ PALS_ JSM_ MV2_ ALPS_ ACCELERATE_ SM_HOSTS HOROVOD_ AWS_BATCH_";

/// After this, a scenario is taken to hang. One that compiles many kernels can take minutes on a slow or busy machine.
const HANG: Duration = Duration::from_secs(600);

/// A machine to run a test on. Libraries that are not simulated are absent, whatever is installed.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sim {
    vendors: Vec<Vendor>,
    variables: BTreeMap<OsString, OsString>,
    missing_libraries: Vec<String>,
    missing_symbols: Vec<String>,
    timeout: Duration,
    signal: Option<i32>,
}

impl Sim {
    /// A machine with no accelerator and no vendor library.
    pub fn none() -> Self {
        Self {
            vendors: Vec::new(),
            variables: BTreeMap::new(),
            missing_libraries: Vec::new(),
            missing_symbols: Vec::new(),
            timeout: HANG,
            signal: None,
        }
    }

    /// A machine with one card from `vendor`.
    pub fn new(vendor: Vendor) -> Self {
        Self::none().and(vendor)
    }

    /// A machine with one NVIDIA GPU.
    pub fn cuda() -> Self {
        Self::new(Vendor::Cuda)
    }

    /// A machine with one AMD GPU.
    pub fn hip() -> Self {
        Self::new(Vendor::Hip)
    }

    /// A machine with one Gaudi.
    pub fn gaudi() -> Self {
        Self::new(Vendor::Gaudi)
    }

    /// Adds a card from another vendor.
    pub fn and(mut self, vendor: Vendor) -> Self {
        self.vendors.push(vendor);
        self.devices(1)
    }

    /// Sets the number of cards of the vendor that was added last.
    pub fn devices(self, count: usize) -> Self {
        let vendor = self.vendors.last().expect("`devices` needs a vendor");
        let name = format!("{vendor:?}_CARDS").to_uppercase();
        self.setting(&name, count)
    }

    /// Sets each device's memory. The default is 4 GiB.
    pub fn memory(self, bytes: usize) -> Self {
        self.setting("MEMORY", bytes)
    }

    /// Delays queued work at random, by up to a millisecond.
    pub fn delays(self, seed: u64) -> Self {
        self.setting("DELAY_SEED", seed)
    }

    /// Sets what copies between devices do.
    pub fn peer(self, peer: Peer) -> Self {
        self.setting("PEER", format!("{peer:?}"))
    }

    /// Breaks the driver.
    pub fn driver(self, driver: Driver) -> Self {
        self.setting("DRIVER", format!("{driver:?}"))
    }

    /// Sets ROCm's version. The default is 7.0.
    pub fn rocm(self, major: u32, minor: u32) -> Self {
        self.setting("ROCM_MAJOR", major).setting("ROCM_MINOR", minor)
    }

    /// Sets the AMD cards' architecture. The default is `gfx942`.
    pub fn architecture(self, name: &str) -> Self {
        self.setting("ARCHITECTURE", name)
    }

    /// Makes the AMD cards partitions of one card, with one UUID.
    pub fn partitions(self) -> Self {
        self.setting("PARTITIONS", true)
    }

    /// Makes the NVIDIA cards Voltas, and cuBLASLt that of CUDA 13, which does not run on them.
    pub fn volta(self) -> Self {
        self.setting("VOLTA", true)
    }

    /// Makes the last NVIDIA card a faster model, so that CUDA and NVML order the cards differently.
    pub fn unequal_cards(self) -> Self {
        self.setting("UNEQUAL", true)
    }

    /// Makes NVML report that MIG is on.
    pub fn mig(self) -> Self {
        self.setting("MIG", true)
    }

    /// Makes NVML report one card as hot, with memory errors and other processes.
    pub fn failing_card(self, index: usize) -> Self {
        self.setting("FAILING_CARD", index)
    }

    /// Lets communicators join processes, through files in `folder`.
    pub fn network(self, folder: impl AsRef<OsStr>) -> Self {
        self.env("ACCELSIM_NETWORK", folder)
    }

    /// Sets the Gaudi cards' module ids, in the order in which they are listed. The default is 0, 1, 2 and so on.
    pub fn modules(self, ids: &[u32]) -> Self {
        self.setting("GAUDI_CARDS", ids.len()).setting("MODULES", list(ids))
    }

    /// Has another process hold the Gaudi cards with these module ids.
    pub fn busy_modules(self, ids: &[u32]) -> Self {
        self.setting("BUSY_MODULES", list(ids))
    }

    /// Shows one card in sysfs, which is otherwise empty, whether or not its libraries exist.
    pub fn pci_card(self, vendor: u16, class: u16) -> Self {
        self.env("ANYACCEL_SYSFS", files::sysfs_with(vendor, class))
    }

    /// Removes one library, named as in `ANYACCEL_<NAME>_LIBRARY`.
    pub fn without_library(mut self, name: &str) -> Self {
        assert!(LIBRARIES.iter().any(|(known, _)| *known == name), "no library is called {name}");
        self.missing_libraries.push(name.into());
        self
    }

    /// Removes one exported function.
    pub fn without_symbol(mut self, name: &str) -> Self {
        self.missing_symbols.push(name.into());
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Sets how long [`run`](Self::run) waits. The default is ten minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes [`run`](Self::run) expect that the vendor's library ends the process with this signal.
    pub fn killed_by(mut self, signal: i32) -> Self {
        self.signal = Some(signal);
        self
    }

    fn setting(self, name: &str, value: impl ToString) -> Self {
        self.env(format!("ACCELSIM_{name}"), value.to_string())
    }

    /// The path of the simulated library.
    pub fn library(&self) -> PathBuf {
        files::library_without(&self.missing_symbols)
    }

    /// Makes `command` run on this machine, with no inherited launcher, visibility or `ANYACCEL_*` variable.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (name, _) in env::vars_os() {
            let is_set = command.get_envs().any(|(set, _)| set == name);
            if !is_set && CLEARED.split(' ').any(|start| name.to_string_lossy().starts_with(start)) {
                command.env_remove(name);
            }
        }
        for (name, vendor) in LIBRARIES {
            let present = self.vendors.contains(&vendor)
                && !self.missing_libraries.iter().any(|missing| missing == name)
                && (!name.ends_with("RTC") || files::has_compiler());
            let path = if present { self.library() } else { files::cache().join("absent") };
            command.env(format!("ANYACCEL_{name}_LIBRARY"), path);
        }
        command.env("ANYACCEL_OPENCL_LIBRARY", files::cache().join("absent"));
        command.env("ANYACCEL_CUDNN_LIBRARY", "off");
        command.env("ACCELSIM_CACHE", files::cache()).env("ACCELSIM_COMPILER", files::compiler());
        command.env("ANYACCEL_KERNEL_CACHE", "off").env("ANYACCEL_SYSFS", files::cache().join("absent"));
        command.envs(&self.variables)
    }

    /// Runs `scenario` on this machine, by running the current `#[test]` again in a child process.
    ///
    /// A test may call this many times, from its own thread. Each child runs the test's other code
    /// too, and one of the scenarios.
    ///
    /// # Panics
    ///
    /// If the child fails, times out or never gets to the scenario, or if the scenario leaves
    /// violations that it has not [taken](Control::take_violations).
    #[track_caller]
    pub fn run(&self, scenario: impl FnOnce(&Control)) {
        self.run_then(scenario, |_| ());
    }

    /// As [`run`](Self::run), and then gives what the child printed to `check`, in the parent only.
    #[track_caller]
    pub fn run_then(&self, scenario: impl FnOnce(&Control), check: impl FnOnce(&Output)) {
        let in_child = || {
            let control = Control::new(self.library(), self.vendors.first().copied());
            scenario(&control);
            if !self.vendors.is_empty() {
                let violations = control.take_violations();
                assert!(violations.is_empty(), "the vendor's rules were broken: {violations:#?}");
            }
        };
        if let Some(output) = child::run(self, self.timeout, self.signal, in_child) {
            check(&output);
        }
    }
}

fn list(ids: &[u32]) -> String {
    ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

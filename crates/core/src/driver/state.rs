//! What a card's management interface says about it. A driver starts from `default()` and sets what it knows.

use std::fmt;

/// A device's condition at one moment, and its place in the machine. What is not known is `None`.
///
/// | Backend | Reads it from | Does not know |
/// |---|---|---|
/// | CUDA | NVML | |
/// | HIP | sysfs | `throttling`, unless the card has `gpu_metrics` 1.3, which the MI300 has not |
/// | HPU | HLML | `corrected_errors`, `other_processes` and links between cards |
///
/// In a container the kernel driver may number processes as the host does, and this process is then among the others.
/// CUDA's readings are compared with `nvidia-smi` on a real card. Links, NUMA nodes, HIP and HPU are tested only on simulations.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct DeviceState {
    /// The bytes of its memory that all processes hold.
    pub memory_used: Option<u64>,
    /// For how much of the last moments it was working, in percent.
    pub utilization: Option<u32>,
    /// In degrees Celsius.
    pub temperature: Option<f64>,
    /// What it draws, in watts.
    pub power: Option<f64>,
    /// What it may draw, in watts.
    pub power_limit: Option<f64>,
    /// What holds its clocks down. Empty if nothing does.
    pub throttling: Option<Vec<Throttle>>,
    /// Memory errors that were corrected, since its kernel driver was loaded.
    pub corrected_errors: Option<u64>,
    /// Memory errors that could not be corrected, since its kernel driver was loaded.
    pub uncorrected_errors: Option<u64>,
    /// The processes that compute on it, other than this one.
    pub other_processes: Option<Vec<DeviceProcess>>,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
    /// The processor cores that are nearest to it, whether or not this process may use them.
    pub cores: Option<Vec<u32>>,
}

/// Why a device runs slower than it could.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Throttle {
    /// It has reached its power limit, as is usual under full load.
    Power,
    /// It is too hot.
    Thermal,
    /// The board or the power supply has slowed it down.
    Hardware,
}

impl Throttle {
    /// Decodes a vendor's flags, given the bits that stand for each reason.
    pub fn from_bits(flags: u64, reasons: &[(u64, Self)]) -> Vec<Self> {
        reasons.iter().filter(|(bits, _)| flags & bits != 0).map(|&(_, reason)| reason).collect()
    }
}

impl fmt::Display for Throttle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Power => "power",
            Self::Thermal => "thermal",
            Self::Hardware => "hardware",
        })
    }
}

/// A process that uses a device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceProcess {
    /// Its id as the kernel driver gives it. In a container that may be the host's number for it.
    pub id: u32,
    /// The bytes of the device's memory that it holds.
    pub memory: Option<u64>,
}

/// The nearest path between two cards.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// The vendor's own interconnect: NVLink or Infinity Fabric.
    Direct,
    /// PCI Express switches, with no processor on the way.
    PcieSwitch,
    /// PCI Express, through the processor of one NUMA node.
    HostBridge,
    /// PCI Express, and the interconnect between NUMA nodes.
    CrossNuma,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::PcieSwitch => "pcie-switch",
            Self::HostBridge => "host-bridge",
            Self::CrossNuma => "cross-numa",
        })
    }
}

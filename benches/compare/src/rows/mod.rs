//! What is measured, by group.

mod copies;
mod data;
mod default_stream;
mod graphs;
mod held;
mod host;
mod kernels;
mod launches;
mod listing;
mod loading;
mod memory;
mod scale;
mod streams;
mod training;
mod waiting;

use anyaccel::{CpuManager, DeviceManager};
use clap::ValueEnum;
pub use data::Choice;
pub use held::Cost;
pub use listing::Probe;
use serde::{Deserialize, Serialize};

use crate::{Result, gpu};

const DRIVER: &str = "raw driver";

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Group {
    /// Current, pooled and exclusive streams, and contexts
    Streams,
    /// Waits, launches, graphs and priority
    Launches,
    /// Awaiting a kernel
    Waiting,
    /// A second start's first kernel
    Starts,
    /// GPU source on the CPU backend, which needs no GPU
    Cpu,
    /// Launches, waits and the example on the CPU backend, which need no GPU
    Host,
    /// Every fill, copy, slice, permutation and transfer, beside PyTorch's
    Data,
    /// The same on the CPU backend, which needs no GPU
    DataCpu,
    /// Allocation, and memory held
    Memory,
    /// Memory held, against PyTorch's expandable segments
    Held,
    /// Memory held without virtual memory
    Segments,
    /// Allocating on many streams
    Misses,
    /// Allocating among holes and in captures, and the memory of graphs
    Graphs,
    /// The training example's step
    Training,
    /// A prefetcher that feeds the default stream
    Default,
    /// Loading a safetensors file
    Loading,
    /// Large copies, and the prefetcher
    Copies,
    /// Listing devices
    Listing,
    /// Copies from 4 bytes to 1 GiB
    Sweep,
    /// Many buffers and many streams
    Scale,
    /// Memory over a million steps
    Steady,
}

impl Group {
    pub fn needs_gpu(self) -> bool {
        !matches!(self, Self::Cpu | Self::Host | Self::DataCpu)
    }

    /// The setting that its process needs.
    pub fn variable(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Held => Some(("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")),
            Self::Segments => Some(("ANYACCEL_VIRTUAL_MEMORY", "0")),
            _ => None,
        }
    }

    /// Prints each row as soon as it is measured.
    pub fn measure(self, choice: &Choice) -> Result {
        match self {
            Self::Streams => streams::measure(gpu::open()?),
            Self::Launches => launches::measure(gpu::open()?),
            Self::Waiting => waiting::measure(gpu::open()?),
            Self::Starts => kernels::starts(),
            Self::Cpu => kernels::on_the_cpu(),
            Self::Host => host::measure(),
            Self::Data => data::measure(gpu::open()?, choice),
            Self::DataCpu => data::measure(CpuManager::new().device(0)?, choice),
            Self::Memory => memory::measure(gpu::open()?),
            Self::Held => held::against_expandable_segments(gpu::open()?),
            Self::Segments => held::with_plain_segments(gpu::open()?),
            Self::Misses => held::on_many_streams(gpu::open()?),
            Self::Graphs => graphs::measure(gpu::open()?),
            Self::Training => training::measure(gpu::open()?),
            Self::Default => default_stream::measure(gpu::open()?),
            Self::Loading => loading::measure(gpu::open()?),
            Self::Copies => copies::large(gpu::open()?),
            Self::Listing => listing::measure(),
            Self::Sweep => copies::sweep(gpu::open()?),
            Self::Scale => scale::measure(gpu::open()?),
            Self::Steady => scale::steady(gpu::open()?),
        }
    }
}

impl std::fmt::Display for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

//! What is measured, by group.

mod copies;
mod launches;
mod listing;
mod memory;
mod scale;
mod streams;
mod training;

use clap::ValueEnum;
pub use listing::Probe;
use serde::{Deserialize, Serialize};

use crate::{Result, gpu};

const DRIVER: &str = "raw driver";

#[derive(Debug, Clone, Copy, ValueEnum, Serialize, Deserialize)]
pub enum Group {
    /// Current, pooled and exclusive streams, and contexts
    Streams,
    /// Waits, launches, graphs and priority
    Launches,
    /// Allocation, and memory held
    Memory,
    /// The training example's step
    Training,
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
    /// Prints each row as soon as it is measured.
    pub fn measure(self) -> Result {
        match self {
            Self::Streams => streams::measure(gpu::open()?),
            Self::Launches => launches::measure(gpu::open()?),
            Self::Memory => memory::measure(gpu::open()?),
            Self::Training => training::measure(gpu::open()?),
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
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

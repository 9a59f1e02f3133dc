//! All that an open device owns, and the way to its driver.
//!
//! This file and `stream/queue.rs` name types of later folders, so that each shows all of its owner's state in one place.

use std::sync::OnceLock;

use parking_lot::Mutex;

use super::{Device, NumaNode};
use crate::driver::{DeviceDriver, DeviceTraits, DriverError, DriverResult, Failure, RawEvent, RawStream};
use crate::kernel::Programs;
use crate::memory::{Arena, PinnedPool};
use crate::order::Sequence;
use crate::process::{Lazy, Table, fork};
use crate::stream::LaunchLog;
use crate::stream::pool::Pools;
use crate::transfer::Staging;
use crate::{Error, Result, Settings};

/// A device with its driver started. It lives as long as the process, and every driver call goes through it.
pub(crate) struct OpenDevice {
    pub(crate) device: Device,
    pub(crate) driver: Box<dyn DeviceDriver>,
    pub(crate) traits: DeviceTraits,
    pub(crate) settings: &'static Settings,
    pub(crate) total_memory: u64,
    /// The fork generation in which it was opened.
    generation: u32,
    fault: OnceLock<Error>,
    pub(crate) numa_node: OnceLock<NumaNode>,

    pub(crate) streams: OnceLock<Pools>,
    /// The capture streams that no capture is using, with their priorities.
    pub(crate) capture_streams: Mutex<Vec<(i32, RawStream)>>,
    /// The events that the driver refused to destroy.
    pub(crate) refused_events: Mutex<Vec<RawEvent>>,

    pub(crate) memory: OnceLock<Arena>,
    pub(crate) pinned_memory: OnceLock<PinnedPool>,
    pub(crate) staging: Staging,
    /// By the id of another device, whether copies can come straight from it.
    pub(crate) peer_paths: Table<Lazy<bool>>,

    pub(crate) programs: Programs,
    #[cfg(feature = "kernels")]
    pub(crate) copy_kernels: OnceLock<Option<crate::kernel::CopyKernels>>,
    /// Those of the streams that have had launches.
    pub(crate) launch_logs: Mutex<Vec<&'static LaunchLog>>,
    /// Those of graphs that are gone.
    #[cfg(feature = "blas")]
    pub(crate) idle_blas_handles: Mutex<Vec<&'static dyn crate::driver::BlasHandle>>,

    /// The sequence of each communicator's rank, and whether the rank is gone. That of one that is gone stays while it has fences.
    pub(crate) collective_sequences: Mutex<Vec<(&'static Sequence, bool)>>,
}

impl OpenDevice {
    pub(super) fn new(
        device: Device,
        driver: Box<dyn DeviceDriver>,
        settings: &'static Settings,
        total_memory: u64,
        generation: u32,
    ) -> Self {
        let mut traits = driver.traits();
        traits.priorities = (*traits.priorities.start()).min(0)..=(*traits.priorities.end()).max(0);
        traits.pool_size = traits.pool_size.max(1);
        if traits.is_under_memory_checker {
            crate::transfer::release_at_exit(device);
        }
        Self {
            device,
            driver,
            traits,
            settings,
            total_memory,
            generation,
            fault: OnceLock::new(),
            numa_node: OnceLock::new(),
            streams: OnceLock::new(),
            capture_streams: Mutex::default(),
            refused_events: Mutex::default(),
            memory: OnceLock::new(),
            pinned_memory: OnceLock::new(),
            staging: Staging::default(),
            peer_paths: Table::new(),
            programs: Programs::default(),
            #[cfg(feature = "kernels")]
            copy_kernels: OnceLock::new(),
            launch_logs: Mutex::default(),
            #[cfg(feature = "blas")]
            idle_blas_handles: Mutex::default(),
            collective_sequences: Mutex::default(),
        }
    }

    /// In a forked child, locks may be held by threads that no longer exist: destructors must do nothing.
    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        self.generation != fork::generation()
    }

    pub(crate) fn launches_block(&self) -> bool {
        self.traits.blocking_variable.and_then(std::env::var_os).is_some_and(|value| value == "1")
    }

    pub(crate) fn allows_graph_branches(&self) -> bool {
        self.driver.graphs().is_some_and(|graphs| graphs.allows_branches())
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_forked() || self.fault.get().is_some() { Err(self.why_unusable()) } else { Ok(()) }
    }

    #[cold]
    fn why_unusable(&self) -> Error {
        match self.fault.get() {
            Some(fault) if !self.is_forked() => fault.clone(),
            _ => Error::Forked { backend: self.device.manager().to_string() },
        }
    }

    #[inline]
    pub(crate) fn call<'a, T>(
        &'a self,
        call: impl FnOnce(&'a dyn DeviceDriver) -> DriverResult<T>,
    ) -> Result<T> {
        self.check()?;
        call(&*self.driver).map_err(|error| self.report(error))
    }

    /// Like [`call`](Self::call), with `None` for memory that ran out.
    pub(crate) fn try_allocate<T>(
        &self,
        call: impl FnOnce(&dyn DeviceDriver) -> DriverResult<T>,
    ) -> Result<Option<T>> {
        self.call(|driver| match call(driver) {
            Err(error) if error.failure() == Failure::OutOfMemory => Ok(None),
            other => other.map(Some),
        })
    }

    /// Turns a driver's error into the user's, and keeps the first fatal one.
    #[cold]
    pub(crate) fn report(&self, error: DriverError) -> Error {
        match error.failure() {
            Failure::Fatal => {
                let cause = || self.programs.failed_guard().unwrap_or_else(|| error.to_string());
                let fault = || Error::Fault {
                    device: self.device.to_string(),
                    cause: LaunchLog::with_suspects(self, cause()),
                };
                self.fault.get_or_init(fault).clone()
            }
            Failure::Unsupported | Failure::Unavailable | Failure::Forked => error.at(self.device.manager()),
            _ => error.at(self.device),
        }
    }
}

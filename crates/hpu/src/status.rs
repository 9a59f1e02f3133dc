//! SynapseAI's statuses as driver errors.

use anyaccel_core::driver::{DriverError, DriverResult, Failure};

use crate::table::{Synapse, text};

const KILL: &str = "SynapseAI kills the process within seconds, unless TERMINATE_SYNAPSE_UPON_DFA=0";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(crate) struct Status(i32);

impl Status {
    pub(crate) const SUCCESS: Self = Self(0);
    const OUT_OF_HOST_MEMORY: Self = Self(3);
    const OUT_OF_DEVICE_MEMORY: Self = Self(4);
    pub(crate) const NO_DEVICE_FOUND: Self = Self(8);
    const DEVICE_ALLOCATION_FAILED: Self = Self(14);
    const DEVICE_RESET: Self = Self(17);
    pub(crate) const ALREADY_ACQUIRED: Self = Self(20);
    pub(crate) const BUSY: Self = Self(22);
    const FAILED: Self = Self(26);
    pub(crate) const ALREADY_INITIALIZED: Self = Self(29);
    const TERMINATED: Self = Self(31);
}

impl Synapse {
    pub(crate) fn check(&self, function: &str, status: Status) -> DriverResult {
        let failure = match status {
            Status::SUCCESS => return Ok(()),
            Status::OUT_OF_HOST_MEMORY | Status::OUT_OF_DEVICE_MEMORY | Status::DEVICE_ALLOCATION_FAILED => {
                Failure::OutOfMemory
            }
            // The memory pool of Gaudi 2 and 3 has no status of its own for being full.
            Status::FAILED if function == "synDeviceMalloc" => Failure::OutOfMemory,
            Status::DEVICE_RESET | Status::TERMINATED => {
                let message = format!("{}; {KILL}", self.describe(function, status));
                return Err(DriverError::new(Failure::Fatal, message));
            }
            _ => Failure::Call,
        };
        Err(DriverError::new(failure, self.describe(function, status)))
    }

    /// `synDeviceMalloc failed with status 4 (Out of device memory)`.
    #[cold]
    pub(crate) fn describe(&self, function: &str, status: Status) -> String {
        // SAFETY: `text` passes a buffer of that length.
        let meaning = text(|buffer, length| unsafe {
            (self.synStatusGetBriefDescription)(status, buffer, length) == Status::SUCCESS
        });
        let meaning = meaning.map(|meaning| format!(" ({meaning})")).unwrap_or_default();
        format!("{function} failed with status {}{meaning}", status.0)
    }
}

//! Collectives through HCCL.

mod connection;
mod library;
mod stall;

use anyaccel_core::Settings;
use anyaccel_core::driver::{CollectiveDriver, Connection, DriverResult, Plan};

use crate::device::HpuDevice;
use library::Hccl;
pub(crate) use library::support;

impl HpuDevice {
    fn hccl(&self, settings: &Settings) -> DriverResult<&'static Hccl> {
        self.check_not_stuck().and_then(|()| Hccl::get(settings))
    }
}

impl CollectiveDriver for HpuDevice {
    fn load(&self, _launched: bool, settings: &Settings) -> DriverResult {
        self.hccl(settings).map(drop)
    }

    fn new_id(&self, settings: &Settings) -> DriverResult<Vec<u8>> {
        // SAFETY: this card is acquired.
        unsafe { self.hccl(settings)?.new_id() }
    }

    fn connect(&self, plan: &Plan) -> DriverResult<Box<dyn Connection>> {
        Ok(Box::new(connection::Communicator::connect(self.hccl(plan.settings)?, plan)?))
    }
}

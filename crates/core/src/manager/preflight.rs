//! What the `anyaccel` command needs to check a job before it starts.

use crate::{Device, Result};

/// Opens `device` and loads the engine that a launched job would use on it.
pub fn load_collectives(device: Device) -> Result<()> {
    let open = device.open()?;
    let engine = open.driver.collectives().ok_or_else(|| device.unsupported("collectives"))?;
    open.call(|_| engine.load(true, open.settings))
}

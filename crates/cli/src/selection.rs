//! What a program would choose here.

use anyaccel::{Device, DeviceManager, Launcher, Result};

use crate::output::Report;

/// The launcher and the device, as a program started in this environment finds them.
pub struct Selection {
    pub launcher: Option<Launcher>,
    pub device: Result<Device>,
}

impl Selection {
    pub fn make() -> Self {
        let launcher = Launcher::detect();
        let device = launcher.clone().and_then(|_| anyaccel::manager()?.assigned_device());
        Self { launcher: launcher.ok().flatten(), device }
    }

    /// Adds the closing lines of a report.
    pub fn describe(&self, report: &mut Report) {
        if let Some(job) = &self.launcher {
            let local = job.local_rank.map(|rank| format!(", local rank {rank}"));
            let local = local
                .map(|local| job.local_world_size.map_or(local.clone(), |size| format!("{local} of {size}")));
            let (name, local) = (job.name, local.unwrap_or_default());
            report.line(format!("Launcher: {name}, rank {} of {}{local}", job.rank, job.world_size));
        }
        match &self.device {
            Ok(device) => report.line(format!("Selected: {device}")),
            Err(_) => report.line("Selected: nothing"),
        }
    }

    /// Fails the command if no device was selected.
    pub fn judge(&self, report: &mut Report) {
        if let Err(error) = &self.device {
            report.fail(error);
        }
    }
}

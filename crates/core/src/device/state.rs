//! A device's condition and its place in the machine, from its driver and from sysfs.

use std::fs;
use std::path::PathBuf;

use super::Device;
use crate::driver::{DeviceInfo, DeviceState, Link};
use crate::{Result, Settings};

/// More cores than any machine has, so that a damaged list cannot ask for much memory.
const MOST_CORES: u32 = 1 << 16;

impl Device {
    /// Its memory in use, load, temperature, power, errors, other users and NUMA node. The device is not opened.
    ///
    /// ```
    /// # use anyaccel::DeviceManager;
    /// let device = anyaccel::manager()?.assigned_device()?;
    /// if let Some(degrees) = device.state()?.temperature {
    ///     println!("{device} is at {degrees} °C");
    /// }
    /// # Ok::<(), anyaccel::Error>(())
    /// ```
    pub fn state(self) -> Result<DeviceState> {
        let (info, settings) = (self.info()?, self.manager().settings()?);
        let mut state = self.manager().driver().state(&info, settings);
        if let Some(processes) = &mut state.other_processes {
            processes.retain(|process| process.id != std::process::id());
        }
        if let Some(slot) = Slot::of(&info, settings) {
            state.numa_node = state.numa_node.or_else(|| slot.numa_node());
            state.cores = state.cores.or_else(|| slot.cores());
        }
        Ok(state)
    }

    /// The path to another card of this backend, if that is known. Neither device is opened.
    pub fn link_to(self, other: Device) -> Result<Option<Link>> {
        self.manager().own("the other device", other)?;
        let (here, there, settings) = (self.info()?, other.info()?, self.manager().settings()?);
        if self == other {
            return Ok(None);
        }
        Ok(match self.manager().driver().has_direct_link(&here, &there, settings) {
            Some(true) => Some(Link::Direct),
            Some(false) => {
                Slot::of(&here, settings).zip(Slot::of(&there, settings)).map(|(a, b)| a.link_to(&b))
            }
            None => None,
        })
    }

    /// Opens the device and loads the engine that a launched job would use on it, to check a node before joining.
    pub fn load_collectives(self) -> Result<()> {
        let open = self.open()?;
        let engine = open.driver.collectives().ok_or_else(|| self.lacks("collectives", "collectives"))?;
        open.call(|_| engine.load(true, open.settings))
    }
}

/// A card's folder in sysfs, whose ancestors are the bridges above it.
pub(super) struct Slot(PathBuf);

impl Slot {
    pub(super) fn of(info: &DeviceInfo, settings: &Settings) -> Option<Self> {
        settings.sysfs.join("bus/pci/devices").join(info.pci_address.as_ref()?).canonicalize().ok().map(Self)
    }

    /// The kernel writes -1 where it does not know.
    pub(super) fn numa_node(&self) -> Option<u32> {
        fs::read_to_string(self.0.join("numa_node")).ok()?.trim().parse().ok()
    }

    pub(super) fn cores(&self) -> Option<Vec<u32>> {
        core_list(&fs::read_to_string(self.0.join("local_cpulist")).ok()?)
    }

    fn link_to(&self, other: &Self) -> Link {
        // A bridge's folder is named by its address, as `0000:3a:00.0`, and a host bridge's as `pci0000:3a`.
        let shared = self.0.components().zip(other.0.components()).take_while(|(a, b)| a == b).last();
        let is_bridge =
            shared.is_some_and(|(name, _)| name.as_os_str().to_string_lossy().matches(':').count() == 2);
        match self.numa_node().zip(other.numa_node()) {
            _ if is_bridge => Link::PcieSwitch,
            Some((here, there)) if here != there => Link::CrossNuma,
            _ => Link::HostBridge,
        }
    }
}

/// `0-2,8` is 0, 1, 2 and 8.
fn core_list(text: &str) -> Option<Vec<u32>> {
    let mut cores = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cores.extend(first.parse::<u32>().ok()?..=last.parse().ok().filter(|&last| last < MOST_CORES)?);
    }
    (!cores.is_empty()).then_some(cores)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_cores_is_read_whole_or_not_at_all() {
        assert_eq!(super::core_list("0-2,8\n").unwrap(), [0, 1, 2, 8]);
        for damaged in ["\n", "0-", "3-1", "0-4294967295", "0,x"] {
            assert_eq!(super::core_list(damaged), None, "{damaged}");
        }
    }
}

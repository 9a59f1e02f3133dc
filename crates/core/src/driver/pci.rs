//! The cards that the operating system sees, whether or not a driver works.

use std::fs;

use crate::Settings;

/// A graphics card or an accelerator on the PCI bus.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PciCard {
    /// As `0000:3b:00.0`.
    pub address: String,
    /// Its class and subclass, such as `0x0302` for a 3D controller.
    pub class: u16,
}

impl PciCard {
    /// The cards with this PCI vendor id, by address. There are none where there is no sysfs.
    pub fn of_vendor(vendor: u16, settings: &Settings) -> Vec<Self> {
        const DISPLAY: u32 = 0x03;
        const ACCELERATOR: u32 = 0x12;
        let card = |entry: fs::DirEntry| {
            let read = |file| {
                let text = fs::read_to_string(entry.path().join(file)).ok()?;
                u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
            };
            read("vendor").filter(|&found| found == u32::from(vendor))?;
            let class = read("class").filter(|class| [DISPLAY, ACCELERATOR].contains(&(class >> 16)))?;
            Some(Self { address: entry.file_name().into_string().ok()?, class: (class >> 8) as u16 })
        };
        let entries = fs::read_dir(settings.sysfs.join("bus/pci/devices")).into_iter().flatten().flatten();
        let mut cards: Vec<_> = entries.filter_map(card).collect();
        cards.sort_by(|a, b| a.address.cmp(&b.address));
        cards
    }
}

//! `CUDA_VISIBLE_DEVICES`, and when its effect is certain without asking the driver.

use std::env;
use std::path::Path;

use anyaccel_core::driver::DeviceInfo;
use anyaccel_gpu::mask::{Entry, Mask, Numbers};

use crate::nvml::Machine;

const MASK: &str = "CUDA_VISIBLE_DEVICES";
const ORDER: &str = "CUDA_DEVICE_ORDER";
/// What the driver reads when it starts.
pub(crate) const VARIABLES: &[&str] = &[MASK, ORDER];

pub(crate) fn mask() -> Option<Mask> {
    Mask::read(MASK, Numbers::Leading)
}

/// Gives each visible device the entry that shows it.
pub(crate) fn label(devices: &mut [DeviceInfo], mask: Option<&Mask>) {
    for (device, entry) in devices.iter_mut().zip(mask.into_iter().flat_map(Mask::entries)) {
        device.physical_id = Some(entry.id());
    }
}

/// Whether CUDA numbers the cards as NVML does. By default it puts the fastest first.
pub(crate) fn is_in_pci_order(machine: &Machine) -> bool {
    let alike =
        |pair: &[DeviceInfo]| pair[0].name == pair[1].name && pair[0].total_memory == pair[1].total_memory;
    machine.cards.windows(2).all(alike) || env::var_os(ORDER).is_some_and(|order| order == "PCI_BUS_ID")
}

/// The devices that the driver would list, or `None` if only the driver can tell.
pub(crate) fn predict(machine: &Machine, mask: Option<&Mask>) -> Option<Vec<DeviceInfo>> {
    let known_order =
        env::var_os(ORDER).is_none_or(|order| order == "PCI_BUS_ID" || order == "FASTEST_FIRST");
    // An MPS server shows its clients a list of its own.
    let mps =
        env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_some() || Path::new("/tmp/nvidia-mps/control").exists();
    if machine.mig || machine.cards.is_empty() || mps || !known_order {
        return None;
    }
    let Some(mask) = mask else { return is_in_pci_order(machine).then(|| machine.cards.clone()) };
    let texts: Vec<_> = mask.value.split(',').collect();
    let by_uuid = |text: &&str| machine.cards.iter().position(|card| card.uuid.as_deref() == Some(text));
    let chosen = match texts.iter().map(by_uuid).collect() {
        Some(chosen) => chosen,
        None => indices(&texts).filter(|chosen| chosen.is_empty() || is_in_pci_order(machine))?,
    };
    if (1..chosen.len()).any(|at| chosen[..at].contains(&chosen[at])) {
        return None;
    }
    let mut devices: Vec<_> =
        chosen.into_iter().map_while(|index| machine.cards.get(index).cloned()).collect();
    label(&mut devices, Some(mask));
    Some(devices)
}

/// The numbers of a list in its plainest spelling, up to an entry that is known to end it.
fn indices(texts: &[&str]) -> Option<Vec<usize>> {
    const MOST_ENTRIES: usize = 64;
    let index = |text: &&str| match Entry::parse(text, Numbers::Exact)? {
        Entry::Index(index) if index < MOST_ENTRIES => Some(index),
        _ => None,
    };
    let listed = texts.iter().take_while(|text| !["", "-1", "NoDevFiles"].contains(text));
    listed.map(index).collect()
}

//! A card's condition and links, from the files of the amdgpu kernel driver. They are only read.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyaccel_core::driver::{DeviceInfo, DeviceProcess, DeviceState, Throttle};

const KFD: &str = "class/kfd/kfd";
/// In `gpu_metrics`, a byte each for the format and its revision.
const VERSION_AT: usize = 2;
/// Where version 1.3 has the flags that mean the same on every card. Later versions have none.
const THROTTLES_AT: usize = 112;
/// Power and current, then temperature, then the rest.
const THROTTLES: [(u64, Throttle); 3] =
    [(0xffff_ffff, Throttle::Power), (0xffff << 32, Throttle::Thermal), (0xffff << 48, Throttle::Hardware)];

fn read<T: FromStr>(path: PathBuf) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The number after `name` in a file of lines such as `domain 0` or `ue: 0`.
fn property(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.trim().parse().ok())
}

fn folders(parent: PathBuf) -> Option<impl Iterator<Item = PathBuf>> {
    Some(fs::read_dir(parent).ok()?.flatten().map(|entry| entry.path()))
}

pub(crate) fn state(info: &DeviceInfo, sysfs: &Path) -> Option<DeviceState> {
    let card = sysfs.join("bus/pci/devices").join(info.pci_address.as_ref()?);
    let sensors = folders(card.join("hwmon")).and_then(|mut all| all.next());
    let sensor = |files: &[&str], scale: f64| {
        files
            .iter()
            .find_map(|file| read::<i64>(sensors.as_ref()?.join(file)))
            .map(|value| value as f64 / scale)
    };
    let errors = fs::read_to_string(card.join("ras/umc_err_count")).unwrap_or_default();
    let mut state = DeviceState::default();
    state.memory_used = read(card.join("mem_info_vram_used"));
    state.utilization = read(card.join("gpu_busy_percent"));
    // The MI300 has no sensor at the edge, only at the junction, and gives its power as of now.
    state.temperature = sensor(&["temp1_input", "temp2_input"], 1e3);
    state.power = sensor(&["power1_average", "power1_input"], 1e6);
    state.power_limit = sensor(&["power1_cap"], 1e6).filter(|&watts| watts > 0.0);
    state.throttling = fs::read(card.join("gpu_metrics")).ok().and_then(|metrics| throttling(&metrics));
    (state.corrected_errors, state.uncorrected_errors) = (property(&errors, "ce:"), property(&errors, "ue:"));
    state.other_processes = Node::of(info, sysfs).and_then(|node| node.processes(sysfs));
    Some(state)
}

fn throttling(metrics: &[u8]) -> Option<Vec<Throttle>> {
    metrics.get(VERSION_AT..)?.starts_with(&[1, 3]).then_some(())?;
    let flags = u64::from_ne_bytes(*metrics.get(THROTTLES_AT..)?.first_chunk()?);
    // The driver fills what it does not know with ones.
    (flags != u64::MAX).then(|| Throttle::from_bits(flags, &THROTTLES))
}

/// Cards that Infinity Fabric joins form a hive.
pub(crate) fn share_a_hive(first: &DeviceInfo, second: &DeviceInfo, sysfs: &Path) -> Option<bool> {
    let [first, second] = [first, second].map(|info| property(&Node::of(info, sysfs)?.properties, "hive_id"));
    Some(first? != 0 && first? == second?)
}

/// A card in the compute driver's topology.
struct Node {
    folder: PathBuf,
    properties: String,
}

impl Node {
    fn of(info: &DeviceInfo, sysfs: &Path) -> Option<Self> {
        let parts =
            info.pci_address.as_ref()?.split([':', '.']).map(|part| u64::from_str_radix(part, 16).ok());
        let [domain, bus, device, function] = parts.collect::<Option<Vec<_>>>()?[..] else { return None };
        folders(sysfs.join(KFD).join("topology/nodes"))?.find_map(|folder| {
            let properties = fs::read_to_string(folder.join("properties")).ok()?;
            let found = (property(&properties, "domain")?, property(&properties, "location_id")?);
            (found == (domain, bus << 8 | device << 3 | function)).then_some(Self { folder, properties })
        })
    }

    /// A process has a file for every card that it can see, so only those with memory on this one count.
    fn processes(&self, sysfs: &Path) -> Option<Vec<DeviceProcess>> {
        let file = format!("vram_{}", read::<u64>(self.folder.join("gpu_id"))?);
        let user = |folder: PathBuf| {
            let mut process = DeviceProcess::default();
            process.id = folder.file_name()?.to_str()?.parse().ok()?;
            process.memory = Some(read(folder.join(&file)).filter(|&bytes| bytes > 0)?);
            Some(process)
        };
        let mut processes: Vec<_> = folders(sysfs.join(KFD).join("proc"))?.filter_map(user).collect();
        processes.sort_by_key(|process| process.id);
        Some(processes)
    }
}

//! The rules that give a rank its devices.

use std::sync::Once;

use crate::driver::{DeviceInfo, Driver, Kind, PhysicalId};
use crate::job::{Launcher, Variables};
use crate::{Error, Result, Selector, Settings};

const RAY_DEVICE: &str = "ACCELERATE_TORCH_DEVICE";

/// The indices of the devices meant for this process. Never empty, and opens no device.
pub(crate) fn assigned_indices(driver: &dyn Driver, settings: &Settings) -> Result<Vec<u32>> {
    assign(driver, settings, Variables::Process)
}

fn assign(driver: &dyn Driver, settings: &Settings, variables: Variables<'_>) -> Result<Vec<u32>> {
    let devices = driver.devices(settings).map_err(|error| error.at(driver.name()))?;
    let node = Node { driver, settings, variables, devices };
    if node.devices.is_empty() {
        return Err(Error::NoDevice { reason: format!("there is no device to assign: {}", node.shown()) });
    }
    if let Some(index) = node.index_in(&settings.device) {
        return node.checked(index, &format!("ANYACCEL_DEVICE={}", settings.device));
    }
    let launcher = Launcher::from_variables(variables)?;
    // A plain host serves every rank, whichever accelerator a scheduler had in mind.
    if driver.capabilities().kind == Kind::Cpu && node.devices.len() == 1 {
        return Ok(vec![0]);
    }
    match node.scheduled()? {
        Some(indices) => Ok(indices),
        None => node.by_rank(launcher.as_ref()),
    }
}

/// `cuda shows 4 (CUDA_VISIBLE_DEVICES=0,1,2,3)`.
fn shown(driver: &dyn Driver, count: usize) -> String {
    let mask = |(name, value): &(String, String)| format!("{name}={}", value.escape_debug());
    let masks: Vec<_> = driver.visibility().iter().map(mask).collect();
    let masks = if masks.is_empty() { String::new() } else { format!(" ({})", masks.join(", ")) };
    format!("{} shows {count}{masks}", driver.name())
}

/// The error for `source`, which names an index at or beyond `count`.
pub(crate) fn no_such_index(driver: &dyn Driver, source: &str, count: usize) -> Error {
    Error::NoDevice {
        reason: format!("{source} names no device: {}; use an index below {count}", shown(driver, count)),
    }
}

/// The index of the one visible device with this id, or with a UUID that starts so.
pub(crate) fn position(
    driver: &dyn Driver,
    devices: &[DeviceInfo],
    id: &PhysicalId,
    source: &str,
) -> Result<u32> {
    let wanted = id.as_str().to_ascii_lowercase();
    let number = wanted.parse::<u32>().ok();
    let mut matches = (0..).zip(devices).filter(|(index, info)| {
        let listed = info.physical_id.as_ref().map(PhysicalId::as_str);
        match number {
            Some(number) => listed.map_or(Some(*index), |id| id.parse().ok()) == Some(number),
            None => [listed, info.uuid.as_deref()]
                .into_iter()
                .flatten()
                .any(|known| known.to_ascii_lowercase().starts_with(&wanted)),
        }
    });
    let problem = match (matches.next(), matches.next()) {
        (Some((index, _)), None) => return Ok(index),
        (Some(_), Some(_)) => "matches several devices",
        (None, _) => "is not a visible device",
    };
    let (id, shown) = (id.as_str(), shown(driver, devices.len()));
    Err(Error::NoDevice { reason: format!("id {id:?}{source} {problem}: {shown}") })
}

/// One backend's devices as this process sees them.
struct Node<'a> {
    driver: &'a dyn Driver,
    settings: &'a Settings,
    variables: Variables<'a>,
    devices: Vec<DeviceInfo>,
}

impl Node<'_> {
    fn count(&self) -> u32 {
        self.devices.len() as u32
    }

    fn shown(&self) -> String {
        shown(self.driver, self.devices.len())
    }

    /// The selector's index, if the selector can mean this backend.
    fn index_in(&self, selector: &Selector) -> Option<u32> {
        let kind = self.driver.capabilities().kind;
        selector.index().filter(|_| selector.matches(self.driver.name(), kind))
    }

    fn checked(&self, index: u32, source: &str) -> Result<Vec<u32>> {
        if index < self.count() {
            return Ok(vec![index]);
        }
        Err(no_such_index(self.driver, source, self.devices.len()))
    }

    /// What a scheduler, or the vendor's own variable, assigned.
    fn scheduled(&self) -> Result<Option<Vec<u32>>> {
        let ids = &self.settings.assigned_ids;
        if let Some(text) = self.variables.text(RAY_DEVICE) {
            let refuse = |_| Error::setting(RAY_DEVICE, &text, "is not a device name such as cuda:0");
            let selector: Selector = text.parse().map_err(refuse)?;
            // PyTorch calls AMD's GPUs `cuda` too.
            let amd = selector.name() == "cuda" && self.driver.name() == "hip";
            if let Some(index) = if amd { selector.index() } else { self.index_in(&selector) } {
                let mut indices = self.checked(index, &format!("{RAY_DEVICE}={selector}"))?;
                // Ray names only a worker's first device.
                for id in ids {
                    indices.extend(Some(self.position(id)?).filter(|&other| other != index));
                }
                return Ok(Some(indices));
            }
        }
        if !ids.is_empty() {
            return ids.iter().map(|id| self.position(id)).collect::<Result<_>>().map(Some);
        }
        let index = self.driver.assigned_index(self.settings).map_err(|error| match error.failure() {
            crate::driver::Failure::Call => Error::NoDevice { reason: error.to_string() },
            _ => error.at(self.driver.name()),
        })?;
        index.map(|index| self.checked(index, &format!("the assigned index {index}"))).transpose()
    }

    fn position(&self, id: &PhysicalId) -> Result<u32> {
        position(self.driver, &self.devices, id, " of ANYACCEL_ASSIGNED_IDS")
    }

    fn by_rank(&self, launcher: Option<&Launcher>) -> Result<Vec<u32>> {
        let (count, share) = (self.count(), self.settings.share_devices);
        let ranks = launcher.and_then(|job| job.local_world_size);
        let bound = launcher.and_then(|job| job.gpus_per_task(self.variables)) == Some(count);
        if count == 1 {
            if ranks > Some(1) && !share && !bound && self.driver.visibility().is_empty() {
                let (ranks, name) = (ranks.unwrap_or_default(), self.driver.name());
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {                tracing::warn!(
                    "{ranks} local ranks share {name}:0, the only device; set ANYACCEL_SHARE_DEVICES=1 if that is meant"
                );});
            }
            return Ok(vec![0]);
        }
        if bound && self.driver.capabilities().kind == Kind::Gpu {
            return Ok((0..count).collect());
        }
        let rank = match launcher {
            None => self.variables.number("LOCAL_RANK")?.map_or(0, |rank| rank.value),
            Some(Launcher { local_rank: Some(rank), .. }) => rank.get(),
            Some(job) if share => job.rank.get(),
            Some(job) => {
                return Err(Error::NoDevice {
                    reason: format!(
                        "rank {} of {} has no local rank to choose a device by: {}; set {}, or an index in \
                         ANYACCEL_DEVICE",
                        job.rank,
                        job.world_size,
                        self.shown(),
                        job.local_rank_variable(),
                    ),
                });
            }
        };
        // Every rank of a crowded node fails, so that none is left waiting for the others.
        let problem = match ranks {
            _ if share => return Ok(vec![rank % count]),
            Some(ranks) if rank >= count => {
                format!("local rank {rank} has no device, with {ranks} local ranks")
            }
            Some(ranks) if ranks > count => format!("{ranks} local ranks cannot each have a device"),
            None if rank >= count => format!("local rank {rank} has no device"),
            _ => return Ok(vec![rank]),
        };
        Err(Error::NoDevice {
            reason: format!(
                "{problem}: {}; start at most {count} ranks per node, or set ANYACCEL_SHARE_DEVICES=1",
                self.shown()
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::{Availability, Capabilities, DeviceDriver, DriverResult};

    /// A backend that shows the cards of a visibility list.
    struct Cards(&'static str, &'static str);

    impl Driver for Cards {
        fn name(&self) -> &'static str {
            self.0
        }

        fn capabilities(&self) -> Capabilities {
            Capabilities { kind: if self.0 == "cpu" { Kind::Cpu } else { Kind::Gpu }, ..Default::default() }
        }

        fn availability(&self, _: &Settings) -> Availability {
            Availability::Available
        }

        fn devices(&self, _: &Settings) -> DriverResult<Vec<DeviceInfo>> {
            let card = |id| DeviceInfo {
                physical_id: Some(PhysicalId::new(id)),
                uuid: Some(format!("GPU-a{id}ff")),
                ..Default::default()
            };
            Ok(self.1.split(',').map(card).collect())
        }

        fn open(&self, _: u32, _: &Settings) -> DriverResult<Box<dyn DeviceDriver>> {
            panic!("assigning opened a device")
        }

        fn visibility(&self) -> Vec<(String, String)> {
            vec![("MASK".into(), self.1.into())]
        }
    }

    const FOUR: Cards = Cards("cuda", "4,5,6,7");
    const THIRD: &str = "RANK=6 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4";
    const TASK: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=4";

    fn given(cards: Cards, list: &str) -> Result<Vec<u32>, String> {
        let pairs = list.split(' ').filter_map(|pair| pair.split_once('='));
        let settings = Settings::from_variables(pairs.map(|(name, value)| (name.into(), value.into())));
        assign(&cards, &settings.unwrap(), Variables::Listed(list)).map_err(|error| error.to_string())
    }

    #[test]
    fn each_rule_comes_before_the_next() {
        let mut list = String::new();
        for (more, index) in
            [("", 0), (THIRD, 2), ("ACCELERATE_TORCH_DEVICE=cuda:1", 1), ("ANYACCEL_DEVICE=gpu:3", 3)]
        {
            list = format!("{list} {more}");
            assert_eq!(given(FOUR, &list).unwrap(), [index], "{list}");
        }
    }

    #[test]
    fn an_index_for_another_backend_is_left_alone() {
        assert_eq!(given(FOUR, "ANYACCEL_DEVICE=hip:3 ACCELERATE_TORCH_DEVICE=hpu:1").unwrap(), [0]);
        assert_eq!(given(Cards("cpu", "0"), "ANYACCEL_DEVICE=gpu:3").unwrap(), [0]);
        assert_eq!(given(Cards("hip", "0,1"), "ACCELERATE_TORCH_DEVICE=cuda:1").unwrap(), [1]);
    }

    #[test]
    fn an_index_out_of_range_gives_the_count_and_the_mask() {
        for list in ["ANYACCEL_DEVICE=cuda:256", "ACCELERATE_TORCH_DEVICE=cuda:4"] {
            let message = given(FOUR, list).unwrap_err();
            assert!(message.contains(list) && message.contains("cuda shows 4 (MASK=4,5,6,7)"), "{message}");
        }
    }

    #[test]
    fn physical_ids_map_to_their_positions() {
        assert_eq!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=6").unwrap(), [2]);
        assert_eq!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=7,gpu-A4").unwrap(), [3, 0]);
        assert_eq!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=4,5 ACCELERATE_TORCH_DEVICE=cuda:1").unwrap(), [1, 0]);
        assert!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=0").unwrap_err().contains("is not a visible device"));
        assert!(given(FOUR, "ANYACCEL_ASSIGNED_IDS=GPU-a").unwrap_err().contains("several"));
    }

    #[test]
    fn a_task_takes_the_devices_that_are_bound_to_it() {
        assert_eq!(given(Cards("cuda", "3"), TASK).unwrap(), [0]);
        assert_eq!(
            given(Cards("cuda", "6,7"), &format!("{TASK} SLURM_GPUS_PER_TASK=a100:2")).unwrap(),
            [0, 1]
        );
        assert_eq!(given(Cards("cpu", "0"), &format!("{TASK} ANYACCEL_ASSIGNED_IDS=3")).unwrap(), [0]);
    }

    #[test]
    fn every_rank_of_a_crowded_node_fails_unless_sharing() {
        for rank in 0..8 {
            let list = format!("RANK={rank} WORLD_SIZE=8 LOCAL_RANK={rank} LOCAL_WORLD_SIZE=8");
            let message = given(FOUR, &list).unwrap_err();
            assert!(message.contains("8 local ranks") && message.contains("shows 4"), "{message}");
            assert_eq!(given(FOUR, &format!("{list} ANYACCEL_SHARE_DEVICES=1")).unwrap(), [rank % 4]);
        }
    }

    #[test]
    fn a_missing_local_rank_is_never_guessed() {
        assert!(given(FOUR, "RANK=1 WORLD_SIZE=2").unwrap_err().contains("LOCAL_RANK"));
        assert_eq!(given(Cards("cuda", "0"), "RANK=1 WORLD_SIZE=2").unwrap(), [0]);
        assert_eq!(given(FOUR, "LOCAL_RANK=3").unwrap(), [3]);
    }
}

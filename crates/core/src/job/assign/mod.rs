//! The rules that give a rank its devices.

use std::sync::Once;

use crate::driver::{DeviceInfo, Driver, Kind, PhysicalId};
use crate::job::grant::{self, Grant, RAY_DEVICE};
use crate::job::{Launcher, Variables};
use crate::{Error, Result, Selector, Settings};

/// The indices of the devices meant for this process. Never empty, and opens no device.
pub(crate) fn assigned_indices(driver: &dyn Driver, settings: &Settings) -> Result<Vec<u32>> {
    assign(driver, settings, Variables::Process)
}

fn assign(driver: &dyn Driver, settings: &Settings, variables: Variables<'_>) -> Result<Vec<u32>> {
    let devices = driver.devices(settings).map_err(|error| error.at(driver.name()))?;
    let mut visible = VisibleDevices { driver, settings, variables, devices };
    if visible.devices.is_empty() {
        return Err(Error::NoDevice { reason: format!("there is no device to assign: {}", visible.shown()) });
    }
    if let Some(index) = visible.index_in(&settings.device) {
        return visible.checked(index, &format!("ANYACCEL_DEVICE={}", settings.device));
    }
    let is_host = driver.capabilities().kind == Kind::Cpu || visible.devices[0].is_host;
    visible.devices.retain(|device| is_host || !device.is_host);
    let launcher = Launcher::from_variables(variables)?;
    // A plain host serves every rank, whichever accelerator a scheduler had in mind.
    if is_host && visible.devices.len() == 1 {
        return Ok(vec![0]);
    }
    visible.compare_with_grant()?;
    match visible.scheduled(launcher.as_ref())? {
        Some(indices) => Ok(indices),
        None => visible.by_rank(launcher.as_ref()),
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
struct VisibleDevices<'a> {
    driver: &'a dyn Driver,
    settings: &'a Settings,
    variables: Variables<'a>,
    devices: Vec<DeviceInfo>,
}

impl VisibleDevices<'_> {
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

    /// Refuses a card that was not granted, and warns if some that were are missing.
    fn compare_with_grant(&self) -> Result<()> {
        if self.driver.capabilities().kind == Kind::Cpu || self.devices[0].is_host {
            return Ok(());
        }
        if grant::is_refused_by_ray(self.settings, self.variables) {
            let reason = format!(
                "this worker was granted no {} device ({RAY_DEVICE}=cpu); ask Ray for one, as with use_gpu=True",
                self.driver.name()
            );
            return Err(Error::NoDevice { reason });
        }
        let grant = Grant::read(self.settings, self.variables, [self.driver]);
        if let Some(grant) = grant.filter(|grant| grant.count() > self.devices.len()) {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| tracing::warn!("{grant}, but {}; a card may have failed", self.shown()));
        }
        Ok(())
    }

    /// The devices of a Ray worker whose first is `first`. Ray names only that one, and shows each worker the
    /// cards of all on its node, which it deals out in equal runs.
    fn ray_share(&self, first: u32, launcher: Option<&Launcher>) -> Vec<u32> {
        let is_private =
            self.variables.text("TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES").is_some_and(|on| on == "0");
        let workers = launcher
            .filter(|job| job.name == "ray" && !self.driver.visibility().is_empty())
            .and_then(|job| if is_private { Some(1) } else { job.local_world_size });
        let each =
            workers.filter(|&workers| self.count().is_multiple_of(workers)).map_or(1, |n| self.count() / n);
        if first.is_multiple_of(each) { (first..first + each).collect() } else { vec![first] }
    }

    /// What a scheduler, or the vendor's own variable, assigned.
    fn scheduled(&self, launcher: Option<&Launcher>) -> Result<Option<Vec<u32>>> {
        let ids = &self.settings.assigned_ids;
        if let Some(text) = self.variables.text(RAY_DEVICE) {
            let refuse = |_| Error::setting(RAY_DEVICE, &text, "is not a device name such as cuda:0");
            let selector: Selector = text.parse().map_err(refuse)?;
            // PyTorch calls AMD's GPUs `cuda` too.
            let amd = selector.name() == "cuda" && self.driver.name() == "hip";
            if let Some(index) = if amd { selector.index() } else { self.index_in(&selector) } {
                let mut indices = self.checked(index, &format!("{RAY_DEVICE}={selector}"))?;
                if ids.is_empty() {
                    return Ok(Some(self.ray_share(index, launcher)));
                }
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
        let bound = launcher.is_some_and(|job| job.binds_gpus(count, self.variables));
        if count == 1 {
            // A visibility list may give each rank another card, unless Slurm knows that there is no other.
            let is_only_card = self.driver.visibility().is_empty()
                || self.variables.text("SLURM_GPUS_ON_NODE").is_some_and(|cards| cards == "1");
            if let Some(ranks) = ranks.filter(|&ranks| ranks > 1 && !share && !bound && is_only_card) {
                static WARNING: Once = Once::new();
                let (name, advice) = (self.driver.name(), "set ANYACCEL_SHARE_DEVICES=1 if that is meant");
                WARNING.call_once(|| {
                    tracing::warn!("{ranks} local ranks share {name}:0, the only device; {advice}")
                });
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
                        job.local_rank_variable(self.variables),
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
mod tests;

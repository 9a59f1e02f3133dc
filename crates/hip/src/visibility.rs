//! ROCm's two masks, which stack. The runtime applies them; this only explains them.

use anyaccel_core::driver::{DeviceInfo, MaskReport};
use anyaccel_gpu::mask::{Entry, Mask, Numbers};

const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
/// What the runtime reads when it starts.
pub(crate) const VARIABLES: &[&str] = &[ROCR, HIP, CUDA];

/// The masks that are set.
pub(crate) struct Masks {
    /// Chooses among the machine's cards.
    first: Option<Mask>,
    /// Chooses among the cards that `first` leaves.
    second: Option<Mask>,
}

impl Masks {
    pub fn read() -> Self {
        let second = [HIP, CUDA].into_iter().find_map(|variable| Mask::read(variable, Numbers::Exact));
        Self { first: Mask::read(ROCR, Numbers::Whole), second }
    }

    /// The masks in force, in the order in which they apply.
    pub fn in_force(self) -> impl Iterator<Item = Mask> {
        self.first.into_iter().chain(self.second)
    }

    /// Gives each visible device its id on the machine, by following its entry through both masks.
    pub fn label(&self, devices: &mut [DeviceInfo]) {
        let first = self.first.as_ref().map(distinct);
        let Some(entries) = self.second.as_ref().map(distinct).or(first.clone()) else { return };
        let outer = first.filter(|_| self.second.is_some());
        for (device, entry) in devices.iter_mut().zip(entries) {
            let entry = match (entry, &outer) {
                (Entry::Index(index), Some(outer)) => outer.get(index).copied().unwrap_or(entry),
                _ => entry,
            };
            device.physical_id = Some(entry.id());
        }
    }

    /// Why the runtime shows no device, if a mask can be the cause.
    pub fn leave_nothing(&self) -> Option<String> {
        let second = self.second.as_ref().filter(|second| second.can_hide_all());
        match (&self.first, second) {
            (Some(first), _) if first.entries().count() == 0 => Some(first.leaves_nothing()),
            (Some(first), Some(second)) if second.entries().count() > 0 => {
                Some(format!("{first} and {second} leave no GPU visible; {}", stacking(second)))
            }
            (first, _) => {
                second.or(first.as_ref().filter(|first| first.can_hide_all())).map(Mask::leaves_nothing)
            }
        }
    }

    /// Explains each variable that is set, on a machine with `cards` cards if that is known.
    pub fn explain(&self, cards: Option<usize>) -> Vec<MaskReport> {
        let mut reports: Vec<_> = self.first.iter().map(|first| first.explain(cards)).collect();
        let Some(second) = &self.second else { return reports };
        let exists = |entry: &Entry<'_>| !matches!((entry, cards), (&Entry::Index(index), Some(cards)) if index >= cards);
        let left = self.first.as_ref().map(|first| distinct(first).into_iter().take_while(exists).count());
        let mut report = second.explain(left.or(cards));
        report.warnings.extend(self.first.is_some().then(|| stacking(second)));
        reports.push(report);
        if let Some(ignored) = Mask::read(CUDA, Numbers::Exact).filter(|_| second.variable == HIP) {
            let mut report = MaskReport::default();
            (report.variable, report.value) = (CUDA.into(), ignored.value);
            report.effect = format!("is ignored, because {HIP} is set");
            reports.push(report);
        }
        reports
    }
}

fn stacking(second: &Mask) -> String {
    format!("{} counts from 0 among the cards that {ROCR} leaves, so set only one of them", second.variable)
}

/// ROCm shows a card only once.
fn distinct(mask: &Mask) -> Vec<Entry<'_>> {
    let mut entries = Vec::new();
    for entry in mask.entries() {
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    entries
}

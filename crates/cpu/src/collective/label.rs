//! The description of a call that goes with each of its chunks, so that ranks that disagree find out.

use anyaccel_core::driver::{Call, Operation};
use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Label {
    count: u64,
    /// How many steps the two ranks had finished together before this one.
    pub(super) turn: u64,
    other: u32,
    operation: u8,
    reduction: u8,
    data_type: u8,
    /// 1 if the call is the only one of its launch.
    pub(super) alone: u8,
}

impl Label {
    pub(super) fn of(call: &Call, alone: bool) -> Self {
        Self {
            count: call.count as u64,
            turn: 0,
            other: call.other,
            operation: call.operation as u8,
            reduction: call.reduction as u8,
            data_type: call.data_type as u8,
            alone: alone.into(),
        }
    }

    /// Whether `theirs`, which came on the lane that answers this call, is its counterpart.
    pub(super) fn matches(&self, theirs: &Self) -> bool {
        let is_pairwise = [Operation::Send as u8, Operation::Receive as u8].contains(&self.operation);
        let terms = |label: &Self| {
            let collective = (label.operation, label.reduction, label.other);
            (label.count, label.data_type, (!is_pairwise).then_some(collective))
        };
        terms(self) == terms(theirs)
    }

    /// Describes the call that it stands for. Only core can make a call, so it changes a copy of `any`.
    pub(super) fn describe(&self, mut any: Call) -> String {
        let known = super::support();
        let (Some(operation), Some(reduction), Some(data_type)) = (
            known.operations.into_iter().find(|&each| each as u8 == self.operation),
            known.reductions.into_iter().find(|&each| each as u8 == self.reduction),
            known.types.into_iter().find(|&each| each as u8 == self.data_type),
        ) else {
            return "an operation that this version does not know".into();
        };
        (any.operation, any.reduction, any.data_type) = (operation, reduction, data_type);
        (any.count, any.other) = (self.count as usize, self.other);
        any.to_string()
    }
}

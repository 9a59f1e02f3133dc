//! Which collectives each range of a buffer was computed from. If one is aborted, that range is poisoned.

use std::ops::Range;

use rangemap::RangeMap;

use super::sequence::{Use, Uses, keep_latest};

/// A range of addresses.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Extent {
    start: u64,
    end: u64,
}

impl Extent {
    /// All of a buffer that is only ever used whole.
    pub(crate) const ALL: Self = Self { start: 0, end: u64::MAX };

    /// `len` elements at `address`.
    #[inline]
    pub(crate) fn of<T>(address: u64, len: usize) -> Self {
        Self { start: address, end: address + (len * size_of::<T>()) as u64 }
    }

    /// `None` if it is empty.
    pub(crate) fn range(self) -> Option<Range<u64>> {
        (self.start < self.end).then_some(self.start..self.end)
    }

    pub(super) fn ends_before(self, other: Self) -> bool {
        self.end <= other.start
    }

    /// What it has in common with `other`.
    pub(super) fn within(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        Self { start, end: self.end.min(other.end).max(start) }
    }

    /// Its first address, and its length in bytes.
    pub(crate) fn span(self) -> (u64, usize) {
        (self.start, (self.end - self.start) as usize)
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end.min(other.end)
    }
}

impl From<Range<u64>> for Extent {
    fn from(Range { start, end }: Range<u64>) -> Self {
        Self { start, end }
    }
}

/// By address, the deferred work that the contents came from. Work that has succeeded is forgotten over time.
#[derive(Clone, Default)]
pub(super) struct Sources(Option<Box<RangeMap<u64, Uses>>>);

impl Sources {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Adds the sources of `extent` that have failed or may yet fail.
    #[inline]
    pub(super) fn add_to(&self, sources: &mut Uses, extent: Extent) {
        let (Some(map), Some(range)) = (&self.0, extent.range()) else { return };
        for &source in map.overlapping(range).flat_map(|(_, known)| known) {
            if !source.has_succeeded() {
                keep_latest(sources, source);
            }
        }
    }

    /// Notes that `extent` now holds what was computed from `sources`.
    #[inline]
    pub(super) fn set(&mut self, extent: Extent, sources: &Uses) {
        if !(self.is_empty() && sources.is_empty()) {
            self.replace(extent, sources);
        }
    }

    fn replace(&mut self, extent: Extent, sources: &Uses) {
        let map = self.0.get_or_insert_default();
        match extent.range() {
            Some(range) if sources.is_empty() => map.remove(range),
            Some(range) => map.insert(range, sources.clone()),
            None => {}
        }
        while let Some((range, _)) =
            map.first_range_value().filter(|(_, known)| known.iter().all(Use::has_succeeded))
        {
            map.remove(range.clone());
        }
        if map.is_empty() {
            self.0 = None;
        }
    }

    /// The sources of `extent` alone.
    pub(super) fn within(&self, extent: Extent) -> Self {
        let (Some(map), Some(range)) = (&self.0, extent.range()) else { return Self(None) };
        let part: RangeMap<_, _> = map
            .overlapping(&range)
            .map(|(at, known)| (at.start.max(range.start)..at.end.min(range.end), known.clone()))
            .collect();
        Self((!part.is_empty()).then(|| Box::new(part)))
    }
}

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

    /// For work that must take turns with all other work on a buffer, loans too, and changes none of its contents.
    pub(crate) const ORDER_ONLY: Self = Self { start: u64::MAX, end: 0 };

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
pub(super) struct Sources(Option<Box<Ranges>>);

#[derive(Clone)]
enum Ranges {
    /// A buffer that is used whole, step after step, needs no map.
    One(Range<u64>, Uses),
    Many(RangeMap<u64, Uses>),
}

impl Ranges {
    /// Visits the sources of each piece of `range` that has any.
    fn visit(&self, range: &Range<u64>, mut visit: impl FnMut(Range<u64>, &Uses)) {
        let mut clip = |at: &Range<u64>, known| {
            let common = at.start.max(range.start)..at.end.min(range.end);
            if !common.is_empty() {
                visit(common, known);
            }
        };
        match self {
            Self::One(at, known) => clip(at, known),
            Self::Many(map) => map.overlapping(range).for_each(|(at, known)| clip(at, known)),
        }
    }
}

impl Sources {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Adds the sources of `extent` that have failed or may yet fail.
    #[inline]
    pub(super) fn add_to(&self, sources: &mut Uses, extent: Extent) {
        let (Some(ranges), Some(range)) = (&self.0, extent.range()) else { return };
        ranges.visit(&range, |_, known| {
            known
                .iter()
                .filter(|source| !source.has_succeeded())
                .for_each(|&source| keep_latest(sources, source));
        });
    }

    /// Notes that `extent` now holds what was computed from `sources`.
    #[inline]
    pub(super) fn set(&mut self, extent: Extent, sources: &Uses) {
        if let Some(range) = extent.range().filter(|_| !(self.is_empty() && sources.is_empty())) {
            self.replace(range, sources);
        }
    }

    fn replace(&mut self, range: Range<u64>, sources: &Uses) {
        let have_succeeded = |known: &Uses| known.iter().all(Use::has_succeeded);
        let ranges = &mut **self.0.get_or_insert_with(|| Box::new(Ranges::One(0..0, Uses::new())));
        if let Ranges::One(at, known) = ranges {
            if (range.start <= at.start && at.end <= range.end) || have_succeeded(known) {
                (*at, *known) = (range, Uses::from_slice(sources));
                self.0.take_if(|_| have_succeeded(sources));
                return;
            }
            *ranges = Ranges::Many([(at.clone(), std::mem::take(known))].into_iter().collect());
        }
        let Ranges::Many(map) = ranges else { return };
        if sources.is_empty() {
            map.remove(range)
        } else {
            map.insert(range, sources.clone())
        }
        while let Some((range, _)) = map.first_range_value().filter(|(_, known)| have_succeeded(known)) {
            map.remove(range.clone());
        }
        if map.is_empty() {
            self.0 = None;
        }
    }

    /// The sources of `extent` alone.
    pub(super) fn within(&self, extent: Extent) -> Self {
        let (Some(ranges), Some(range)) = (&self.0, extent.range()) else { return Self(None) };
        let mut part = RangeMap::new();
        ranges.visit(&range, |at, known| part.insert(at, known.clone()));
        Self((!part.is_empty()).then(|| Box::new(Ranges::Many(part))))
    }
}

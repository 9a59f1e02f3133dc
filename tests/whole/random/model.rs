//! What a program's memory holds if everything runs in order, and which communicators it came through.

use std::ops::Range;

/// A set of a program's communicators, a bit for each.
pub type Sources = u64;

/// A range of one allocation.
#[derive(Clone, Copy)]
pub struct Region {
    allocation: usize,
    start: usize,
    pub len: usize,
}

impl Region {
    pub fn slice(self, range: Range<usize>) -> Self {
        Self { start: self.start + range.start, len: range.len(), ..self }
    }

    fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

#[derive(Clone)]
pub struct Contents {
    pub values: Vec<u32>,
    /// Reading may fail if one of these has, and must otherwise succeed.
    pub sources: Sources,
}

impl From<Vec<u32>> for Contents {
    fn from(values: Vec<u32>) -> Self {
        Self { values, sources: 0 }
    }
}

/// Allocations stay for good, as a graph may use one whose buffer is gone.
#[derive(Default)]
pub struct Model(Vec<Allocation>);

struct Allocation {
    values: Vec<u32>,
    sources: Vec<(Range<usize>, Sources)>,
}

impl Model {
    pub fn allocate(&mut self, Contents { values, sources }: Contents) -> Region {
        let len = values.len();
        self.0.push(Allocation { values, sources: vec![(0..len, sources)] });
        Region { allocation: self.0.len() - 1, start: 0, len }
    }

    pub fn sources(&self, region: Region) -> Sources {
        let ours = region.range();
        let overlapping =
            |(range, _): &&(Range<usize>, _)| range.start.max(ours.start) < range.end.min(ours.end);
        self.0[region.allocation]
            .sources
            .iter()
            .filter(overlapping)
            .fold(0, |all, (_, sources)| all | sources)
    }

    pub fn read(&self, region: Region) -> Contents {
        Contents {
            values: self.0[region.allocation].values[region.range()].to_vec(),
            sources: self.sources(region),
        }
    }

    pub fn write(&mut self, region: Region, contents: Contents) {
        let (Allocation { values, sources }, ours) = (&mut self.0[region.allocation], region.range());
        values[ours.clone()].copy_from_slice(&contents.values);
        let outside = |(range, sources): (Range<usize>, _)| {
            [range.start..range.end.min(ours.start), range.start.max(ours.end)..range.end]
                .map(|part| (part, sources))
        };
        *sources = std::mem::take(sources)
            .into_iter()
            .flat_map(outside)
            .filter(|(part, _)| !part.is_empty())
            .collect();
        sources.push((ours, contents.sources));
    }

    /// Lets the region have come from `more` as well.
    pub fn add_sources(&mut self, region: Region, more: Sources) {
        self.0[region.allocation].sources.push((region.range(), more));
    }
}

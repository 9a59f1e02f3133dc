//! Cutting a product into parts for threads.

use std::ops::Range;

use crate::product::Product;
use crate::vector::MOST_LANES;

/// With less work than this many cycles, another thread costs more than it saves.
const LEAST_CYCLES: f64 = 4000.0;
/// What it costs to start writing a row of the output, in cycles.
const EACH_ROW: f64 = 10.0;
/// And if the row is cut, so that two threads write to one line.
const EACH_CUT_ROW: f64 = 100.0;
/// The most sums that are kept when `k` is cut.
const MOST_TERMS: usize = 1 << 20;
/// What it costs to add up the terms of a cut `k`, in cycles: once, and for each sum of a part.
const SECOND_PASS: f64 = 10_000.0;
const EACH_TERM: f64 = 8.0;
/// One thread adds up this many vectors of terms sooner than others can join it.
const MOST_ADDED_ALONE: usize = 1024;
/// The share of a part by which some thread will be late. With small parts, the others make up for that.
const LATENESS: f64 = 0.25;

/// How a way to compute parts likes them. Arrays go by `m`, `n` and `k`, and costs are rough counts of cycles.
pub(crate) struct Costs {
    /// Parts are cut at multiples of these.
    pub units: [usize; 3],
    /// Columns beyond a multiple of this are slower.
    pub panel: usize,
    pub most_rows: usize,
    pub most_columns: usize,
    pub multiplication: f64,
    /// For each element that a part reads.
    pub left: f64,
    pub right: f64,
    /// For each step along `k`.
    pub step: f64,
}

impl Costs {
    fn of(&self, sizes: [usize; 3]) -> f64 {
        let [m, n, k] = sizes.map(|size| size as f64);
        let n = if sizes[1].is_multiple_of(self.panel) { n } else { n + (self.panel / 8) as f64 };
        let output = m * (EACH_ROW + n / 4.0);
        k * (m * n * self.multiplication + m * self.left + n * self.right + self.step) + output
    }
}

/// What one thread computes at a time.
#[derive(Clone)]
pub(crate) struct Part {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depth: Range<usize>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Split {
    pub threads: usize,
    /// Whether it is too little work to share, however many threads there are.
    pub is_brief: bool,
    /// Into how many ranges `m`, `n` and `k` are cut.
    pub counts: [usize; 3],
    sizes: [usize; 3],
    units: [usize; 3],
}

impl Split {
    /// The split with which the last thread should finish soonest.
    pub fn new(product: &Product, costs: &Costs, threads: usize) -> Self {
        let Product { sizes, batches, .. } = *product;
        let useful = (batches as f64 * costs.of(sizes) / LEAST_CYCLES) as usize;
        let threads = threads.min(useful).max(1);
        let most = [0, 1, 2].map(|axis| sizes[axis].div_ceil(costs.units[axis]));
        let least_rows = most[0].div_ceil(costs.most_rows / costs.units[0]);
        let least_columns = most[1].div_ceil(costs.most_columns / costs.units[1]);
        let mut best = Self {
            threads,
            is_brief: useful < 2,
            counts: [least_rows, least_columns, 1],
            sizes,
            units: costs.units,
        };
        if threads == 1 {
            return best;
        }
        let outputs = best.padded_output().into_iter().fold(batches, usize::saturating_mul);
        let mut least_time = f64::INFINITY;
        let halves = std::iter::successors(Some(threads), |&count| (count > 1).then_some(count / 2));
        for depths in halves.filter(|&count| count == 1 || count <= most[2].min(MOST_TERMS / outputs)) {
            for rows in least_rows..=most[0].min(least_rows + threads / depths) {
                let others = batches * rows * depths;
                let least_rounds = (others * least_columns).div_ceil(threads);
                for rounds in [least_rounds, least_rounds + 1] {
                    let counts = [rows, (rounds * threads / others).min(most[1]), depths];
                    let largest = [0, 1, 2]
                        .map(|axis| sizes[axis].min(most[axis].div_ceil(counts[axis]) * costs.units[axis]));
                    let rounds = (others * counts[1]).div_ceil(threads) as f64 + LATENESS;
                    let mut time = rounds * costs.of(largest);
                    if counts[1] > 1 {
                        time += rounds * largest[0] as f64 * EACH_CUT_ROW;
                    }
                    if depths > 1 {
                        time += SECOND_PASS + rounds * (largest[0] * largest[1]) as f64 * EACH_TERM;
                    }
                    if time < least_time {
                        (least_time, best.counts) = (time, counts);
                    }
                }
            }
        }
        best
    }

    /// The output's rows and columns, in whole units.
    pub fn padded_output(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.sizes[axis].next_multiple_of(self.units[axis]))
    }

    /// The split for adding up the terms of a cut `k`.
    pub fn for_adding(self, batches: usize) -> Self {
        let [m, n, _] = self.sizes;
        let vectors = batches * self.counts[2] * m * n.div_ceil(MOST_LANES);
        let threads = if vectors <= MOST_ADDED_ALONE { 1 } else { self.threads };
        let columns = threads.min(n.div_ceil(self.units[1]));
        let units = [1, self.units[1], self.units[2]];
        Self { threads, counts: [(threads / columns).min(m), columns, 1], units, ..self }
    }

    /// The parts of one matrix of the batch.
    pub fn len(&self) -> usize {
        self.counts.iter().product()
    }

    /// A part, and the number of its range of `k`.
    pub fn part(&self, mut index: usize) -> (Part, usize) {
        let mut take = |axis: usize| {
            let (size, unit, count) = (self.sizes[axis], self.units[axis], self.counts[axis]);
            if count == 1 {
                return (0..size, 0);
            }
            let (number, units) = (index % count, size.div_ceil(unit));
            index /= count;
            let start = |number: usize| size.min((units / count * number + number.min(units % count)) * unit);
            (start(number)..start(number + 1), number)
        };
        let ((rows, _), (columns, _), (depth, term)) = (take(0), take(1), take(2));
        (Part { batch: index, rows, columns, depth }, term)
    }
}

/// `range` in pieces of `size`, of which the last may be shorter.
pub(crate) fn pieces(range: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let end = range.end;
    range.clone().step_by(size).map(move |start| start..end.min(start + size))
}

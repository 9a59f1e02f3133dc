//! Timing, and turning interleaved pairs into a row.
//!
//! The side that goes first alternates, one pair warms up, and queues are drained between rounds, outside the clock.
//! Absolute times on a shared host vary far more than ratios do.

use std::sync::Barrier;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::Result;

/// What a row's figures count. Less is always better.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Unit {
    Seconds,
    /// Seconds to move this many bytes, shown as a rate.
    SecondsFor(usize),
    Bytes,
    Factor,
}

/// One comparison. Every figure is a median over the pairs.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub work: String,
    pub peer: String,
    pub unit: Unit,
    pub ours: f64,
    pub theirs: f64,
    /// The quartiles of ours ÷ theirs, taken within each pair.
    pub ratio: [f64; 3],
    /// The most that the median ratio may be.
    pub target: Option<f64>,
}

impl Row {
    pub fn new(work: impl Into<String>, peer: &str, target: impl Into<Option<f64>>) -> Self {
        let (work, peer, target) = (work.into(), peer.into(), target.into());
        Self { work, peer, unit: Unit::Seconds, ours: 0.0, theirs: 0.0, ratio: [0.0; 3], target }
    }

    pub fn unit(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    /// Measures `count` pairs after one that warms up, and prints the row.
    pub fn pairs(
        self,
        count: usize,
        ours: impl FnMut() -> Result<f64>,
        theirs: impl FnMut() -> Result<f64>,
    ) -> Result {
        self.print(&alternate(count + 1, ours, theirs)?[1..])
    }

    /// Prints the row as a line of JSON, for the parent process.
    pub fn print(self, pairs: &[(f64, f64)]) -> Result {
        println!("{}", serde_json::to_string(&self.summarize(pairs))?);
        Ok(())
    }

    fn summarize(self, pairs: &[(f64, f64)]) -> Self {
        let of = |figure: fn(&(f64, f64)) -> f64| quartiles(pairs.iter().map(figure).collect());
        Self {
            ours: of(|pair| pair.0)[1],
            theirs: of(|pair| pair.1)[1],
            ratio: of(|pair| pair.0 / pair.1),
            ..self
        }
    }

    pub fn misses(&self) -> bool {
        self.target.is_some_and(|target| self.ratio[1] > target)
    }
}

/// Measures `count` pairs, changing which side goes first.
pub fn alternate(
    count: usize,
    mut ours: impl FnMut() -> Result<f64>,
    mut theirs: impl FnMut() -> Result<f64>,
) -> Result<Vec<(f64, f64)>> {
    let pair = |index: usize| {
        if index.is_multiple_of(2) {
            Ok((ours()?, theirs()?))
        } else {
            let theirs = theirs()?;
            Ok((ours()?, theirs))
        }
    };
    (0..count).map(pair).collect()
}

pub fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [last / 4, last / 2, last - last / 4].map(|index| values[index])
}

/// The seconds that one of `count` calls takes.
#[inline]
pub fn each<E>(count: usize, mut work: impl FnMut() -> std::result::Result<(), E>) -> Result<f64>
where
    Box<dyn std::error::Error + Send + Sync>: From<E>,
{
    let start = Instant::now();
    for _ in 0..count {
        work()?;
    }
    Ok(start.elapsed().as_secs_f64() / count as f64)
}

/// Runs `work(thread, count)` on several threads at once, each warmed up, and gives the mean of their figures.
pub fn on_threads(
    threads: usize,
    count: usize,
    work: impl Fn(usize, usize) -> Result<f64> + Sync,
) -> Result<f64> {
    let start = Barrier::new(threads);
    let run = |thread| {
        let warm = work(thread, 64);
        start.wait();
        warm.and_then(|_| work(thread, count))
    };
    std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|thread| scope.spawn(move || run(thread))).collect();
        let figures = running.into_iter().map(|thread| thread.join().map_err(|_| "a thread panicked")?);
        Ok(figures.sum::<Result<f64>>()? / threads as f64)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_judged_by_the_median_of_the_ratios_within_pairs() {
        let pairs = [(1.0, 4.0), (100.0, 1.0), (3.0, 2.0), (8.0, 8.0), (5.0, 10.0)];
        let row = |target| Row::new("work", "peer", target).summarize(&pairs);
        assert_eq!((row(1.0).ours, row(1.0).theirs, row(1.0).ratio), (5.0, 4.0, [0.5, 1.0, 1.5]));
        assert!(!row(1.0).misses() && row(0.99).misses());
    }
}

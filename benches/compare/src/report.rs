//! The results of one run, and their table.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::measure::{Row, Unit};
use crate::rows::Group;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub machine: String,
    pub groups: Vec<Measured>,
}

#[derive(Serialize, Deserialize)]
pub struct Measured {
    pub group: Group,
    pub rows: Vec<Row>,
    /// Why the rest of its rows are absent.
    pub failure: Option<String>,
}

impl Report {
    pub fn verdict(&self) -> Result {
        let missed = self.groups.iter().flat_map(|group| &group.rows).filter(|row| row.misses()).count();
        match (missed, self.groups.iter().filter(|group| group.failure.is_some()).count()) {
            (0, 0) => Ok(()),
            (_, failed) => Err(format!("rows that missed: {missed}; groups that failed: {failed}").into()),
        }
    }
}

/// A Markdown table.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |[work, peer, ours, theirs, ratio, target]: [&str; 6]| {
            writeln!(f, "| {work:50} | {peer:20} | {ours:>10} | {theirs:>10} | {ratio:26} | {target:13} |")
        };
        line(["Work", "Peer", "anyaccel", "Peer's", "Cost ÷ peer's (quartiles)", "Target"])?;
        line(["---"; 6])?;
        for Measured { group, rows, failure } in &self.groups {
            for row in rows {
                let [low, median, high] = row.ratio.map(digits);
                let verdict = if row.misses() { " MISS" } else { "" };
                let target = row.target.map(|target| format!("≤ {}{verdict}", (target * 1e3).round() / 1e3));
                let (ours, theirs) = (figure(row.ours, row.unit), figure(row.theirs, row.unit));
                let ratio = format!("{median} ({low}–{high})");
                line([&row.work, &row.peer, &ours, &theirs, &ratio, &target.unwrap_or_default()])?;
            }
            if let Some(failure) = failure {
                line([&format!("{group}: {failure}"), "", "", "", "", "FAILED"])?;
            }
        }
        writeln!(f, "\n{}", self.machine)
    }
}

/// Three significant digits.
pub fn digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 5.0) as usize)
}

pub fn figure(value: f64, unit: Unit) -> String {
    let (value, name) = match unit {
        Unit::Seconds if value < 1e-6 => (value * 1e9, " ns"),
        Unit::Seconds if value < 1e-3 => (value * 1e6, " µs"),
        Unit::Seconds => (value * 1e3, " ms"),
        Unit::SecondsFor(bytes) => (bytes as f64 / value / 1e9, " GB/s"),
        Unit::Bytes => (value / f64::from(1 << 20), " MiB"),
        Unit::Factor => (value, ""),
    };
    digits(value) + name
}

//! The results of one run, and their table.

use std::fmt;
use std::path::Path;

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
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> { Ok(serde_json::from_slice(&std::fs::read(path)?)?) };
        read().map_err(|cause| format!("cannot read {path:?}: {cause}").into())
    }

    /// A Markdown table with the ratios of both runs, in which a miss is bold.
    pub fn beside(&self, other: &Self) -> String {
        let median =
            |row: &Row| format!("{0}{1}{0}", if row.misses() { "**" } else { "" }, digits(row.ratio[1]));
        let mut table =
            String::from("| Work | Peer | anyaccel | Peer's | First (quartiles) | Second | Target |\n");
        table += "|---|---|---:|---:|---|---|---|\n";
        for Measured { group, rows, .. } in &self.groups {
            let others = other.groups.iter().find(|other| other.group == *group);
            for (index, row) in rows.iter().enumerate() {
                let again = others.and_then(|others| others.rows.get(index));
                let again = again.filter(|again| (&again.work, &again.peer) == (&row.work, &row.peer));
                let (ours, theirs) = (figure(row.ours, row.unit), figure(row.theirs, row.unit));
                let ([low, _, high], first, second) = (row.ratio.map(digits), median(row), again.map(median));
                let (work, peer, second) = (&row.work, &row.peer, second.unwrap_or_default());
                let target = target(row);
                table += &format!(
                    "| {work} | {peer} | {ours} | {theirs} | {first} ({low}–{high}) | {second} | {target} |\n"
                );
            }
        }
        format!("{table}\nFirst: {}\nSecond: {}\n", self.machine, other.machine)
    }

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
            writeln!(f, "| {work:58} | {peer:20} | {ours:>10} | {theirs:>10} | {ratio:26} | {target:13} |")
        };
        line(["Work", "Peer", "anyaccel", "Peer's", "Cost ÷ peer's (quartiles)", "Target"])?;
        line(["---"; 6])?;
        for Measured { group, rows, failure } in &self.groups {
            for row in rows {
                let [low, median, high] = row.ratio.map(digits);
                let verdict = if row.misses() { " MISS" } else { "" };
                let (ours, theirs) = (figure(row.ours, row.unit), figure(row.theirs, row.unit));
                let ratio = format!("{median} ({low}–{high})");
                line([&row.work, &row.peer, &ours, &theirs, &ratio, &(target(row) + verdict)])?;
            }
            if let Some(failure) = failure {
                line([&format!("{group}: {failure}"), "", "", "", "", "FAILED"])?;
            }
        }
        writeln!(f, "\n{}", self.machine)
    }
}

fn target(row: &Row) -> String {
    row.target.map(|target| format!("≤ {}", (target * 1e3).round() / 1e3)).unwrap_or_default()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_runs_are_matched_row_by_row_and_a_miss_is_bold() {
        let run = |rows: &[(&str, f64)]| {
            let row = |&(work, ratio): &(&str, f64)| Row {
                ours: 2e-6,
                theirs: 1e-6,
                ratio: [ratio; 3],
                ..Row::new(work, "peer", 2.5)
            };
            let groups =
                vec![Measured { group: Group::Host, rows: rows.iter().map(row).collect(), failure: None }];
            Report { machine: String::new(), groups }
        };
        let table = run(&[("a", 2.0), ("b", 3.0)]).beside(&run(&[("a", 4.0), ("c", 1.0)]));
        assert!(
            table.contains("| a | peer | 2.00 µs | 1.00 µs | 2.00 (2.00–2.00) | **4.00** | ≤ 2.5 |"),
            "{table}"
        );
        assert!(
            table.contains("| b | peer | 2.00 µs | 1.00 µs | **3.00** (3.00–3.00) |  | ≤ 2.5 |"),
            "{table}"
        );
    }
}

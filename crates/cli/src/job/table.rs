//! What rank 0 has learned of all ranks, and which of them stand out.

use std::collections::BTreeMap;

use serde::Serialize;

use super::member::Member;
use crate::output::Report;

/// A rank is slow below this share of the median. A PCI Express link of half the width gives a half.
const SLOW: f64 = 2.0 / 3.0;

#[derive(Serialize)]
pub struct Findings {
    passed: bool,
    error: Option<String>,
    launcher: Option<&'static str>,
    world_size: u32,
    pub all_reduce: Option<f64>,
    /// Empty on all ranks but 0.
    pub ranks: Vec<Member>,
}

impl Findings {
    pub fn new(launcher: Option<&'static str>, world_size: u32) -> Self {
        Self { passed: true, error: None, launcher, world_size, all_reduce: None, ranks: Vec::new() }
    }

    pub fn fail(&mut self, cause: String) {
        (self.passed, self.error) = (false, Some(cause));
    }

    pub fn first_problem(&self) -> Option<String> {
        let mut problems = self.ranks.iter().filter_map(Member::failure);
        let first = problems.next()?;
        Some(match problems.count() {
            0 => first,
            more => format!("{first} (and {more} more in rank 0's table)"),
        })
    }

    /// Adds the nodes of the ranks that `message` names, as in `rank 3` and `ranks 1, 2 and 5`.
    pub fn with_hosts(&self, message: &str) -> String {
        let (mut named, mut in_list) = (BTreeMap::new(), false);
        for word in message.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
            match word.parse::<usize>() {
                Ok(rank) if in_list => named.extend(
                    self.ranks
                        .get(rank)
                        .filter(|member| member.name.is_some())
                        .map(|member| (rank, member.to_string())),
                ),
                _ => in_list = ["rank", "ranks"].contains(&word) || (in_list && word == "and"),
            }
        }
        let named: Vec<_> = named.into_values().collect();
        if named.is_empty() { message.into() } else { format!("{message} ({})", named.join(", ")) }
    }

    /// `own` stands in if the others were never heard.
    pub fn print(mut self, own: Member, json: bool, report: &mut Report) {
        if self.ranks.is_empty() {
            self.ranks.push(own);
        }
        mark(&mut self.ranks);
        if json {
            return report.json(&self);
        }
        let header =
            ["RANK", "HOST", "DEVICE", "CARD", "UUID", "VERSIONS", "UPLOAD", "COPY", "RECEIVE", "NOTES"];
        report.table(
            &[header.map(String::from).into()]
                .into_iter()
                .chain(self.ranks.iter().map(row))
                .collect::<Vec<_>>(),
        );
        report.line("");
        let reduced =
            self.all_reduce.map(|speed| format!(" An all-reduce moves {speed:.2} through each rank."));
        report.line(format!("Speeds are in GB/s.{}", reduced.unwrap_or_default()));
        if self.passed {
            let marked = self.ranks.iter().filter(|member| !member.marks.is_empty()).count();
            report.line(match self.launcher {
                Some(name) => format!("Passed under {name}: world size {}, {marked} marked", self.world_size),
                None => "Passed as a world of one: no launcher started this process".into(),
            });
        }
    }
}

fn row(member: &Member) -> Vec<String> {
    let versions: Vec<_> =
        member.versions.iter().map(|(name, version)| format!("{name} {version}")).collect();
    let speed = |speed: Option<f64>| speed.map(|speed| format!("{speed:.2}"));
    let problem = member.problem.iter().map(|problem| format!("FAILED: {problem}"));
    let notes: Vec<_> = problem.chain(member.marks.iter().cloned()).collect();
    let cells = [
        Some(member.rank.to_string()),
        Some(member.host.clone()),
        member.device.clone(),
        member.name.clone(),
        member.uuid.clone(),
        Some(versions.join(", ")),
        speed(member.upload),
        speed(member.copy),
        speed(member.receive),
        Some(if notes.is_empty() { String::new() } else { format!("! {}", notes.join("; ")) }),
    ];
    cells.map(|cell| cell.unwrap_or("-".into())).into()
}

/// Marks the ranks that differ from most, or are much slower.
fn mark(ranks: &mut [Member]) {
    differing(ranks, "another card", |member| member.name.clone());
    differing(ranks, "other versions", |member| member.name.as_ref().map(|_| member.versions.clone()));
    slow(ranks, "slow upload", |member| member.upload);
    slow(ranks, "slow copy", |member| member.copy);
    // A link within a node is compared only with its like, and so is one between nodes.
    let hosts: Vec<_> = ranks.iter().map(|member| member.host.clone()).collect();
    let is_local =
        |member: &Member| hosts[(member.rank as usize + hosts.len() - 1) % hosts.len()] == member.host;
    for local in [true, false] {
        slow(ranks, "slow receive", |member| member.receive.filter(|_| is_local(member) == local));
    }
}

fn differing<T: Ord>(ranks: &mut [Member], mark: &str, value: impl Fn(&Member) -> Option<T>) {
    let mut counts = BTreeMap::<T, usize>::new();
    ranks.iter().filter_map(&value).for_each(|value| *counts.entry(value).or_default() += 1);
    // Of equally common values, the lowest rank's is the usual one.
    let usual = ranks.iter().rev().filter_map(&value).max_by_key(|value| counts[value]);
    for member in ranks.iter_mut().filter(|member| value(member).is_some() && value(member) != usual) {
        member.marks.push(mark.into());
    }
}

fn slow(ranks: &mut [Member], mark: &str, speed: impl Fn(&Member) -> Option<f64>) {
    let mut speeds: Vec<_> = ranks.iter().filter_map(&speed).collect();
    speeds.sort_by(f64::total_cmp);
    let least = speeds.get(speeds.len() / 2).map_or(0.0, |median| median * SLOW);
    for member in ranks.iter_mut().filter(|member| speed(member).is_some_and(|speed| speed < least)) {
        member.marks.push(mark.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two ranks on each of three nodes, whose links between nodes are far slower than those within.
    fn ranks() -> Vec<Member> {
        let member = |rank: u32| Member {
            rank,
            host: format!("n{}", rank / 2),
            name: Some("H100".into()),
            upload: Some(50.0),
            receive: Some(if rank.is_multiple_of(2) { 20.0 } else { 300.0 }),
            ..Member::default()
        };
        (0..6).map(member).collect()
    }

    #[test]
    fn only_the_ranks_that_stand_out_are_marked() {
        let mut ranks = ranks();
        ranks[0].name = Some("A100".into());
        ranks[1].upload = Some(25.0);
        ranks[2].receive = Some(5.0);
        ranks[3].upload = Some(45.0);
        ranks[5].versions.insert("NCCL".into(), "2.19.3".into());
        mark(&mut ranks);
        let marks: Vec<_> = ranks.iter().map(|member| member.marks.join(";")).collect();
        assert_eq!(marks, ["another card", "slow upload", "slow receive", "", "", "other versions"]);
    }

    #[test]
    fn an_error_gets_the_nodes_of_the_ranks_that_it_names() {
        let findings = Findings { ranks: ranks(), ..Findings::new(None, 6) };
        let message = findings.with_hosts("ranks 1, 2 and 5 have left after 3 calls");
        assert_eq!(
            message,
            "ranks 1, 2 and 5 have left after 3 calls (rank 1 on n0, rank 2 on n1, rank 5 on n2)"
        );
    }
}

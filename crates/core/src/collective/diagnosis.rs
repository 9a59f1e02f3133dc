//! Finding, from the ranks' flight recorders, who holds up a job. All ranks here are numbered as in the job.

use std::collections::{BTreeMap, BTreeSet};

use crate::job::rendezvous::name_ranks;

/// The most findings in one message.
const MOST: usize = 4;

/// How far one rank has come on one communicator.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct RankReport {
    /// The same on all of the communicator's ranks.
    pub(super) communicator: u64,
    pub(super) collectives: u64,
    /// What it issued last, or that it has dropped the communicator.
    pub(super) latest: String,
    /// Its oldest unfinished work.
    pub(super) waiting: Option<Waiting>,
    /// By peer, the sends and the receives.
    pub(super) pairs: BTreeMap<u32, [u64; 2]>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Waiting {
    /// Which of the communicator's collectives it is, from 1. It is 0 for sends and receives.
    pub(super) number: u64,
    pub(super) what: String,
}

impl RankReport {
    /// One line, with tabs between the fields.
    pub(super) fn encode(&self) -> String {
        let Self { communicator, collectives, latest, waiting, pairs } = self;
        let waiting =
            waiting.as_ref().map_or("\t".into(), |Waiting { number, what }| format!("{number}\t{what}"));
        let pairs: String =
            pairs.iter().map(|(peer, [sends, receives])| format!("{peer} {sends} {receives} ")).collect();
        format!("{communicator}\t{collectives}\t{latest}\t{waiting}\t{pairs}\n")
    }

    pub(super) fn parse(line: &str) -> Option<Self> {
        let [communicator, collectives, latest, number, what, pairs] =
            line.split('\t').collect::<Vec<_>>().try_into().ok()?;
        let pairs: Vec<u64> =
            pairs.split_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?;
        Some(Self {
            communicator: communicator.parse().ok()?,
            collectives: collectives.parse().ok()?,
            latest: latest.into(),
            waiting: number.parse().ok().map(|number| Waiting { number, what: what.into() }),
            pairs: pairs.chunks_exact(3).map(|pair| (pair[0] as u32, [pair[1], pair[2]])).collect(),
        })
    }

    /// Whether `peer`, which has come as far as `theirs`, has yet to issue its part of what `rank` waits for here.
    fn awaits(&self, rank: u32, peer: u32, theirs: &Self) -> bool {
        let counts = |progress: &Self, other| progress.pairs.get(&other).copied().unwrap_or_default();
        let ([sends, receives], [their_sends, their_receives]) = (counts(self, peer), counts(theirs, rank));
        match self.waiting {
            None => false,
            Some(Waiting { number: 0, .. }) => sends > their_receives || receives > their_sends,
            Some(Waiting { number, .. }) => theirs.collectives < number,
        }
    }
}

/// By rank, its progress on each of its communicators. `None` for a rank that has not answered.
pub(super) type Reports = [Option<Vec<RankReport>>];

/// Says who has not reached what, the likeliest causes first. `hosts` gives the hosts of some ranks.
pub(super) fn diagnose(reports: &Reports, hosts: impl Fn(&[u32]) -> Vec<String>) -> String {
    let name = |ranks: &[u32]| {
        let hosts: BTreeSet<_> = hosts(&ranks[..ranks.len().min(16)]).into_iter().collect();
        let hosts = Vec::from_iter(hosts).join(", ");
        if hosts.is_empty() { name_ranks(ranks) } else { format!("{} (on {hosts})", name_ranks(ranks)) }
    };
    let mut findings = Vec::new();
    let silent: Vec<u32> =
        (0..).zip(reports).filter(|(_, report)| report.is_none()).map(|(rank, _)| rank).collect();
    if !silent.is_empty() {
        findings.push(format!("{} gave no sign of life, and may be stopped or cut off", name(&silent)));
    }
    let mut communicators = BTreeMap::<u64, Vec<(u32, &RankReport)>>::new();
    for (rank, report) in (0..).zip(reports) {
        for progress in report.iter().flatten() {
            communicators.entry(progress.communicator).or_default().push((rank, progress));
        }
    }
    let is_waiting = |rank: &u32| reports[*rank as usize].iter().flatten().any(|each| each.waiting.is_some());
    let mut lags = Vec::new();
    for members in communicators.values() {
        let mut seen = BTreeMap::new();
        for &(rank, progress) in members {
            let Some(Waiting { number, what }) = &progress.waiting else { continue };
            match seen.insert(number, (rank, what)).filter(|_| *number > 0) {
                Some((_, same)) if same == what => continue,
                Some((other, theirs)) => {
                    findings.push(format!("rank {other} called {theirs} where rank {rank} called {what}"))
                }
                None => {}
            }
            let late: Vec<_> =
                members.iter().filter(|(peer, theirs)| progress.awaits(rank, *peer, theirs)).collect();
            if let Some((_, first)) = late.first() {
                let ranks: Vec<_> = late.iter().map(|(peer, _)| *peer).collect();
                lags.push((ranks.iter().all(is_waiting), ranks, rank, (*number, what), &first.latest));
            }
        }
    }
    // A rank that waits for others itself is only a link in the chain.
    lags.sort_by_key(|(is_link, ..)| *is_link);
    for (is_link, ranks, waiter, (number, what), latest) in lags.into_iter().take(MOST) {
        let operation = match number {
            0 => format!("the other end of {what} on rank {waiter}"),
            _ => format!("{what}, the communicator's collective {number}, in which rank {waiter} waits"),
        };
        let state = if is_link { "being held up elsewhere" } else { latest };
        findings.push(format!("{} had not reached {operation}, {state}", name(&ranks)));
    }
    findings.truncate(MOST);
    if findings.is_empty() {
        return "every rank had issued it, so a device is still busy with earlier work, or the network has failed".into();
    }
    findings.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(communicator: u64, collectives: u64, waits_in: Option<&str>) -> RankReport {
        let waiting = waits_in.map(|what| Waiting { number: collectives, what: what.into() });
        RankReport { communicator, collectives, latest: "idle".into(), waiting, pairs: BTreeMap::new() }
    }

    fn findings(reports: &Reports) -> String {
        let sent =
            |progress: &RankReport| RankReport::parse(progress.encode().trim_end_matches('\n')).unwrap();
        let reports: Vec<_> =
            reports.iter().map(|report| Some(report.as_ref()?.iter().map(sent).collect())).collect();
        diagnose(&reports, |ranks| ranks.iter().map(|rank| format!("node{rank}")).collect())
    }

    #[test]
    fn the_end_of_a_chain_of_waiting_ranks_is_named_first() {
        let text = findings(&[
            Some(vec![at(1, 5, Some("broadcast"))]),
            Some(vec![at(1, 4, None), at(2, 9, Some("reduce"))]),
            Some(vec![at(2, 8, None)]),
        ]);
        assert!(
            text.starts_with("rank 2 (on node2) had not reached reduce, the communicator's collective 9"),
            "{text}"
        );
        assert!(text.contains("rank 1 (on node1) had not reached broadcast"), "{text}");
    }

    #[test]
    fn a_silent_rank_a_missing_receive_and_different_calls_are_each_named() {
        assert!(
            findings(&[Some(vec![at(0, 1, Some("reduce"))]), None]).starts_with("rank 1 (on node1) gave no")
        );
        let sender = RankReport { pairs: [(1, [3, 0])].into(), ..at(0, 0, Some("send")) };
        let receiver = |count| Some(vec![RankReport { pairs: [(0, [0, count])].into(), ..at(0, 0, None) }]);
        assert!(
            findings(&[Some(vec![sender.clone()]), receiver(2)]).contains("the other end of send on rank 0")
        );
        assert!(findings(&[Some(vec![sender]), receiver(3)]).starts_with("every rank had issued it"));
        let differing = ["reduce", "broadcast"].map(|what| Some(vec![at(0, 1, Some(what))]));
        assert_eq!(findings(&differing), "rank 0 called reduce where rank 1 called broadcast");
    }
}

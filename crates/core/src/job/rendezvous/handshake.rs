//! What ranks say through a store, so that all get one engine's id from rank 0.
//!
//! A store may outlive its ranks, so no key with a fixed name can be trusted. Rank 0 announces a random
//! round. Every other rank signs in under that round with a random ticket, and reads its verdict under that
//! ticket: what either side accepts was written after it arrived. A rank that has signed in under a stale
//! round gets no verdict, looks again, and finds the new one.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::client::Client;
use super::host::{Host, WILL};
use super::{Endpoint, Monitor};
use crate::{Error, Result};

/// A rank, as the others are told of it.
#[derive(Debug, Clone)]
pub(crate) struct Participant {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// What all ranks must have in common, on one line.
    pub(crate) terms: String,
    /// What no two ranks may have in common, on one line. Empty if it is not known.
    pub(crate) device: String,
}

/// Meets the other ranks, and gives the id that rank 0 made with `new_id`.
pub(crate) fn meet(
    endpoint: &Endpoint,
    participant: &Participant,
    timeout: Duration,
    new_id: impl Fn() -> Result<Vec<u8>>,
) -> Result<(Vec<u8>, Monitor)> {
    let deadline = Instant::now() + timeout;
    let mut meeting = Meeting { endpoint, participant, timeout, deadline, ticket: random(), host: None };
    let mut pause = Duration::from_millis(2);
    loop {
        let attempt = meeting.connect().and_then(|mut store| {
            let verdict = if participant.rank == 0 {
                meeting.lead(&mut store, &new_id)
            } else {
                meeting.follow(&mut store)
            };
            Ok((verdict?, store))
        });
        let reason = match attempt {
            Ok((Ok(Welcome { round, hosted, id }), store)) => {
                return Ok((
                    id,
                    Monitor::new(store, meeting.host.take(), hosted, meeting.key(&round, "gone")),
                ));
            }
            Ok((Err(reason), _)) => reason,
            Err(Setback::Final(reason)) => reason,
            Err(Setback::Passing(error)) if Instant::now() >= deadline => {
                let owner = if endpoint.provided { "the launcher" } else { "rank 0" };
                format!(
                    "{owner} did not answer at {endpoint} within {timeout:?} ({error}); check that it is running, \
                     and that MASTER_ADDR and MASTER_PORT lead to it from every node"
                )
            }
            Err(Setback::Passing(_)) => {
                std::thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
                pause = (pause * 2).min(Duration::from_millis(250));
                continue;
            }
        };
        return Err(Error::Join { reason });
    }
}

enum Setback {
    /// The store is not there yet, or is being replaced.
    Passing(io::Error),
    Final(String),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Passing(error)
    }
}

struct Welcome {
    round: String,
    /// Whether rank 0 runs the store.
    hosted: bool,
    id: Vec<u8>,
}

/// A welcome, or why there is no job.
type Verdict = Result<Welcome, String>;

const HOSTED: u8 = b'H';
const GUEST: u8 = b'G';
const REFUSED: u8 = b'R';

struct Meeting<'a> {
    endpoint: &'a Endpoint,
    participant: &'a Participant,
    timeout: Duration,
    deadline: Instant,
    ticket: String,
    host: Option<Host>,
}

impl Meeting<'_> {
    fn key(&self, round: &str, name: impl std::fmt::Display) -> String {
        format!("{}/{round}/{name}", self.endpoint.prefix)
    }

    fn sign_in_keys(&self, round: &str) -> Vec<String> {
        (1..self.participant.size).map(|rank| self.key(round, rank)).collect()
    }

    fn connect(&mut self) -> Result<Client, Setback> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let patience = left.clamp(Duration::from_millis(500), Duration::from_secs(10));
        let addresses = self.endpoint.resolve()?;
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        for &address in &addresses {
            match Client::connect(address, patience) {
                Ok(store) => return Ok(store),
                Err(error) => failure = error,
            }
        }
        if self.participant.rank != 0 || self.endpoint.provided || self.host.is_some() {
            return Err(failure.into());
        }
        for &address in &addresses {
            match Host::start(address, self.participant.size as usize) {
                Ok(host) => {
                    self.host = Some(host);
                    return Ok(Client::connect(address, patience)?);
                }
                Err(error) => failure = error,
            }
            if failure.kind() == ErrorKind::AddrInUse {
                break;
            }
        }
        Err(Setback::Final(format!(
            "rank 0 cannot listen at {} ({failure}); set MASTER_ADDR to an address of its node and \
             MASTER_PORT to a free port",
            self.endpoint
        )))
    }

    fn lead(&self, store: &mut Client, new_id: &dyn Fn() -> Result<Vec<u8>>) -> Result<Verdict, Setback> {
        let round = random();
        store.set(WILL, &Monitor::will(&self.key(&round, "gone"), 0))?;
        store.set(&self.key("round", ""), round.as_bytes())?;
        let keys = self.sign_in_keys(&round);
        store.wait(&keys, self.deadline)?;
        let guests: Vec<_> =
            store.get_all(&keys)?.iter().map(|entry| Guest::parse(entry.as_ref()?)).collect();
        if let Some(host) = &self.host {
            host.stop_listening();
        }
        let hosted = self.host.is_some();
        let id = self.review(&guests).and_then(|()| new_id().map_err(|error| format!("on rank 0, {error}")));
        let verdict = match &id {
            Ok(id) => [&[if hosted { HOSTED } else { GUEST }], &id[..]].concat(),
            Err(reason) => [&[REFUSED], reason.as_bytes()].concat(),
        };
        for guest in guests.iter().flatten() {
            store.set(&self.key(&round, &guest.ticket), &verdict)?;
        }
        // Setting has no reply. This round trip shows that the verdicts have arrived.
        store.get(&self.key("round", ""))?;
        Ok(id.map(|id| Welcome { round, hosted, id }))
    }

    /// Checks ranks 1 and up against rank 0 and each other.
    fn review(&self, guests: &[Option<Guest>]) -> Result<(), String> {
        let present = || (1u32..).zip(guests).filter_map(|(rank, guest)| Some((rank, guest.as_ref()?)));
        let terms = self.terms();
        if let Some((rank, guest)) = present().find(|(_, guest)| guest.terms != terms) {
            let theirs = guest.terms.escape_debug();
            return Err(format!("rank 0 has {terms}, but rank {rank} has {theirs}; start all ranks alike"));
        }
        if guests.iter().any(Option::is_none) {
            return Err(self.absence(guests.iter().map(Option::is_some)));
        }
        let mut owners = HashMap::from([(self.participant.device.as_str(), 0)]);
        for (rank, Guest { device, .. }) in present().filter(|(_, guest)| !guest.device.is_empty()) {
            if let Some(first) = owners.insert(device, rank) {
                return Err(format!(
                    "ranks {first} and {rank} are on the same device ({}); give each rank its own, or to \
                     share one in a test, give each its own NCCL_HOSTID",
                    device.escape_debug()
                ));
            }
        }
        Ok(())
    }

    fn terms(&self) -> String {
        format!("world size {}, {}", self.participant.size, self.participant.terms)
    }

    /// Names the ranks that are missing, given whether each from 1 up has signed in.
    fn absence(&self, present: impl IntoIterator<Item = bool>) -> String {
        let missing: Vec<_> =
            (1..).zip(present).filter(|(_, present)| !present).map(|(rank, _)| rank).collect();
        let ranks = name_ranks(if missing.is_empty() { &[0] } else { &missing });
        let advice = match self.host.as_ref().and_then(Host::trouble) {
            Some(trouble) => format!("rank 0 could not accept a connection ({trouble}); raise its ulimit -n"),
            None => "check that every rank was started and can reach that address".into(),
        };
        format!("{ranks} did not arrive at {} within {:?}; {advice}", self.endpoint, self.timeout)
    }

    fn follow(&self, store: &mut Client) -> Result<Verdict, Setback> {
        let announcement = [self.key("round", "")];
        store.set(WILL, b"")?;
        if !store.wait(&announcement, self.deadline)? {
            return Ok(Err(self.absence([])));
        }
        let mut round = String::new();
        let mut pause = Duration::from_millis(50);
        loop {
            let latest = String::from_utf8_lossy(&store.get(&announcement[0])?).into_owned();
            if latest != round {
                round = latest;
                store.set(WILL, &Monitor::will(&self.key(&round, "gone"), self.participant.rank))?;
                let entry = format!("{}\n{}\n{}", self.ticket, self.terms(), self.participant.device);
                store.set(&self.key(&round, self.participant.rank), entry.as_bytes())?;
            }
            let mine = [self.key(&round, &self.ticket)];
            if store.wait(&mine, self.deadline.min(Instant::now() + pause))? {
                let verdict = store.get(&mine[0])?;
                return Ok(match verdict.split_first() {
                    Some((&tag @ (HOSTED | GUEST), id)) => {
                        Ok(Welcome { round, hosted: tag == HOSTED, id: id.into() })
                    }
                    _ => Err(String::from_utf8_lossy(verdict.get(1..).unwrap_or_default()).into_owned()),
                });
            }
            if Instant::now() >= self.deadline {
                return Ok(Err(self.absence(store.check_each(&self.sign_in_keys(&round))?)));
            }
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }
}

/// What a rank wrote when it signed in.
struct Guest {
    ticket: String,
    terms: String,
    device: String,
}

impl Guest {
    fn parse(entry: &[u8]) -> Option<Self> {
        let mut lines = str::from_utf8(entry).ok()?.splitn(3, '\n').map(String::from);
        Some(Self { ticket: lines.next()?, terms: lines.next()?, device: lines.next()? })
    }
}

/// A name that no earlier process has used, even if the program seeds its random numbers.
fn random() -> String {
    let half = || RandomState::new().hash_one((std::process::id(), Instant::now()));
    format!("{:016x}{:016x}", half(), half())
}

/// `rank 3`, or `ranks 1, 2 and 5`, cut short if there are many.
pub(crate) fn name_ranks(ranks: &[u32]) -> String {
    const MOST: usize = 16;
    let list = |ranks: &[u32]| ranks.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
    match ranks {
        [] => "no rank".into(),
        [only] => format!("rank {only}"),
        _ if ranks.len() > MOST => format!("ranks {} and {} more", list(&ranks[..MOST]), ranks.len() - MOST),
        [first @ .., last] => format!("ranks {} and {last}", list(first)),
    }
}

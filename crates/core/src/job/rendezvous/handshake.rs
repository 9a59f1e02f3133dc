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

use super::address::Endpoint;
use super::client::Client;
use super::host::{Host, ON_DISCONNECT};
use super::monitor::Monitor;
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
    let mut decide = |_: &[Option<&str>], review: Result<(), String>| {
        review.and_then(|()| new_id().map_err(|error| format!("on rank 0, {error}")))
    };
    shake_hands(endpoint, participant, timeout, &mut decide)
}

/// Rank 0's answer to all, given each rank's [`device`](Participant::device) and whether they could form a job.
pub(super) type Decide<'a> =
    &'a mut dyn FnMut(&[Option<&str>], Result<(), String>) -> Result<Vec<u8>, String>;

pub(super) fn shake_hands(
    endpoint: &Endpoint,
    participant: &Participant,
    timeout: Duration,
    decide: Decide<'_>,
) -> Result<(Vec<u8>, Monitor)> {
    let deadline = Instant::now() + timeout;
    let mut handshake = Handshake { endpoint, participant, timeout, deadline, ticket: random(), host: None };
    let mut pause = Duration::from_millis(2);
    loop {
        let attempt = handshake.connect().and_then(|mut store| {
            handshake.claim(&mut store)?;
            let verdict = if participant.rank == 0 {
                handshake.lead(&mut store, decide)
            } else {
                handshake.follow(&mut store)
            };
            Ok((verdict?, store))
        });
        let reason = match attempt {
            Ok((Ok(Accepted { round, host_rank, id }), store)) => {
                return Ok((
                    id,
                    Monitor::new(store, handshake.host.take(), host_rank, handshake.key(&round, "")),
                ));
            }
            Ok((Err(reason), _)) => reason,
            Err(AttemptError::Final(reason)) => reason,
            Err(AttemptError::Transient(error)) if Instant::now() >= deadline => {
                let owner = if endpoint.provided { "the launcher" } else { "rank 0" };
                format!(
                    "{owner} did not answer at {endpoint} within {timeout:?} ({error}); check that it is running, \
                     and that MASTER_ADDR and MASTER_PORT lead to it from every node, and not to loopback on its own"
                )
            }
            Err(AttemptError::Transient(_)) => {
                std::thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
                pause = (pause * 2).min(Duration::from_millis(250));
                continue;
            }
        };
        return Err(Error::Join { reason });
    }
}

enum AttemptError {
    /// The store is not there yet, or is being replaced.
    Transient(io::Error),
    Final(String),
}

impl From<io::Error> for AttemptError {
    fn from(error: io::Error) -> Self {
        Self::Transient(error)
    }
}

struct Accepted {
    round: String,
    /// The rank that runs the store, unless the launcher does.
    host_rank: Option<u32>,
    id: Vec<u8>,
}

/// An acceptance, or why there is no job.
type Verdict = Result<Accepted, String>;

/// Raised whenever what ranks say to each other changes, in the store or in collectives, so that they refuse to mix.
const PROTOCOL: u32 = 2;
/// In a store that a rank runs for its own job. A store without it is a launcher's, and may be adopted.
const PRIVATE: &str = "/anyaccel/private";
/// How long a scheduler's name for a node may fail to resolve.
const RESOLVING: Duration = Duration::from_secs(3);
/// How long ranks of other nodes may be missing before a store on loopback is suspected.
const SUSPICION: Duration = Duration::from_secs(30);
const SHARED_PORT: &str = "give each job its own MASTER_PORT";

const HOSTED: u8 = b'H';
/// Followed by the number of the rank that runs the store, which is not 0.
const HOSTED_ELSEWHERE: u8 = b'E';
const ADOPTED: u8 = b'G';
const REFUSED: u8 = b'R';

struct Handshake<'a> {
    endpoint: &'a Endpoint,
    participant: &'a Participant,
    timeout: Duration,
    deadline: Instant,
    ticket: String,
    host: Option<Host>,
}

impl Handshake<'_> {
    fn key(&self, round: &str, name: impl std::fmt::Display) -> String {
        format!("{}/{round}/{name}", self.endpoint.prefix)
    }

    fn sign_in_keys(&self, round: &str) -> Vec<String> {
        (1..self.participant.size).map(|rank| self.key(round, rank)).collect()
    }

    fn connect(&mut self) -> Result<Client, AttemptError> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let patience = left.clamp(Duration::from_millis(500), Duration::from_secs(10));
        let addresses = self.endpoint.resolve().map_err(|error| {
            let cause = format!("the name {:?} does not resolve ({error})", self.endpoint.host);
            match self.endpoint.from_scheduler && self.timeout.saturating_sub(left) >= RESOLVING {
                true => {
                    AttemptError::Final(format!("{cause}; set MASTER_ADDR to an address of rank 0's node"))
                }
                false => io::Error::other(cause).into(),
            }
        })?;
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        for &address in &addresses {
            match Client::connect(address, patience) {
                Ok(store) => return Ok(store),
                Err(error) => failure = error,
            }
        }
        if !self.endpoint.listens || self.endpoint.provided || self.host.is_some() {
            return Err(failure.into());
        }
        for &address in &addresses {
            match Host::start(address, self.participant.size as usize, &[PRIVATE, &self.command_key("ours")])
            {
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
        Err(AttemptError::Final(format!(
            "rank {} cannot listen at {} ({failure}); set MASTER_ADDR to an address of rank 0's node and \
             MASTER_PORT to a free port",
            self.participant.rank, self.endpoint
        )))
    }

    /// Refuses a store that another job runs where this rank was to run one.
    fn claim(&self, store: &mut Client) -> Result<(), AttemptError> {
        if self.host.is_some() {
            store.set(&self.key("host", ""), &self.participant.rank.to_be_bytes())?;
        } else if self.endpoint.listens && self.is_private(store)? {
            // This job's other ranks are on their way here. They can be turned away if their command tells them apart.
            if !store.check_each(&[self.command_key("ours")])?[0] {
                store.set_once(&self.command_key("refused"), b"yes")?;
            }
            return Err(AttemptError::Final(self.taken()));
        }
        Ok(())
    }

    fn command_key(&self, whose: &str) -> String {
        format!("{PRIVATE}/{whose}/{:x}", self.endpoint.command)
    }

    fn lead(&self, store: &mut Client, decide: Decide<'_>) -> Result<Verdict, AttemptError> {
        let round = random();
        store.set(ON_DISCONNECT, &Monitor::on_disconnect(&self.key(&round, ""), 0))?;
        Monitor::introduce(store, &self.key(&round, ""), 0)?;
        store.set(&self.key("round", ""), round.as_bytes())?;
        let keys = self.sign_in_keys(&round);
        let suspects_loopback = self.endpoint.on_one_node == Some(false) && self.host.is_some();
        if !store.wait(&keys, self.deadline.min(Instant::now() + SUSPICION))? {
            if let Some(advice) = suspects_loopback.then(|| self.endpoint.loopback_advice()).flatten() {
                tracing::warn!("ranks have yet to arrive at {}; {advice}", self.endpoint);
            }
            store.wait(&keys, self.deadline)?;
        }
        let sign_ins: Vec<_> =
            store.get_all(&keys)?.iter().map(|entry| SignIn::parse(entry.as_ref()?)).collect();
        let host_rank = store.get_all(&[self.key("host", "")])?.pop().flatten();
        let host_rank = host_rank.and_then(|rank| rank.try_into().ok()).map(u32::from_be_bytes);
        self.host.iter().for_each(Host::stop_listening);
        let repeated = store.get_all(&[self.key(&round, "repeated")])?.pop().flatten();
        let review = repeated.map_or_else(
            || self.review(&sign_ins),
            |rank| Err(self.repetition(&String::from_utf8_lossy(&rank))),
        );
        let others = sign_ins.iter().map(|sign_in| Some(sign_in.as_ref()?.device.as_str()));
        let id = decide(
            &[Some(self.participant.device.as_str())].into_iter().chain(others).collect::<Vec<_>>(),
            review,
        );
        let verdict = match &id {
            Ok(id) => match host_rank {
                None => [&[ADOPTED], &id[..]].concat(),
                Some(0) => [&[HOSTED], &id[..]].concat(),
                Some(rank) => [&[HOSTED_ELSEWHERE][..], &rank.to_be_bytes(), id].concat(),
            },
            Err(reason) => [&[REFUSED], reason.as_bytes()].concat(),
        };
        // The port must be closed before any other rank can come back to it, to form another communicator.
        if let Some(Some(listener)) = host_rank.and_then(|rank| sign_ins.get(rank.checked_sub(1)? as usize)) {
            store.set(&self.key(&round, &listener.ticket), &verdict)?;
            store.wait(&[self.key(&round, "closed")], self.deadline)?;
        }
        for sign_in in sign_ins.iter().flatten() {
            store.set(&self.key(&round, &sign_in.ticket), &verdict)?;
        }
        // Setting has no reply. This round trip shows that the verdicts have arrived.
        store.get(&self.key("round", ""))?;
        Ok(id.map(|id| Accepted { round, host_rank, id }))
    }

    fn is_private(&self, store: &mut Client) -> io::Result<bool> {
        Ok(!self.endpoint.provided && store.check_each(&[PRIVATE.into()])?[0])
    }

    fn taken(&self) -> String {
        format!("another job's rank 0 is listening at {}; {SHARED_PORT}", self.endpoint)
    }

    /// Nobody can tell which of the two belongs to this job, so neither is taken.
    fn repetition(&self, rank: &str) -> String {
        format!("two processes arrived at {} as rank {}; {SHARED_PORT}", self.endpoint, rank.escape_debug())
    }

    /// Checks ranks 1 and up against rank 0 and each other.
    fn review(&self, sign_ins: &[Option<SignIn>]) -> Result<(), String> {
        let present = || (1u32..).zip(sign_ins).filter_map(|(rank, sign_in)| Some((rank, sign_in.as_ref()?)));
        let terms = self.terms();
        if let Some((rank, sign_in)) = present().find(|(_, sign_in)| sign_in.terms != terms) {
            let theirs = sign_in.terms.escape_debug();
            return Err(format!("rank 0 has {terms}, but rank {rank} has {theirs}; start all ranks alike"));
        }
        if sign_ins.iter().any(Option::is_none) {
            return Err(self.absence(sign_ins.iter().map(Option::is_some)));
        }
        let mut owners = HashMap::from([(self.participant.device.as_str(), 0)]);
        for (rank, SignIn { device, .. }) in present().filter(|(_, sign_in)| !sign_in.device.is_empty()) {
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
        format!(
            "world size {}, {}, anyaccel protocol {PROTOCOL}",
            self.participant.size, self.participant.terms
        )
    }

    /// Names the ranks that are missing, given whether each from 1 up has signed in.
    fn absence(&self, present: impl IntoIterator<Item = bool>) -> String {
        let missing: Vec<_> =
            (1..).zip(present).filter(|(_, present)| !present).map(|(rank, _)| rank).collect();
        let ranks = name_ranks(if missing.is_empty() { &[0] } else { &missing });
        let advice = match self.host.as_ref().and_then(Host::trouble) {
            Some(trouble) => format!("rank 0 could not accept a connection ({trouble}); raise its ulimit -n"),
            None => {
                let loopback = self.host.as_ref().and_then(|_| self.endpoint.loopback_advice());
                let loopback = loopback.map(|advice| format!(": {advice}")).unwrap_or_default();
                format!("check that every rank was started and can reach that address{loopback}")
            }
        };
        format!("{ranks} did not arrive at {} within {:?}; {advice}", self.endpoint, self.timeout)
    }

    fn follow(&self, store: &mut Client) -> Result<Verdict, AttemptError> {
        let announcement = [self.key("round", "")];
        store.set(ON_DISCONNECT, b"")?;
        if !store.wait(&announcement, self.deadline)? {
            return Ok(Err(self.absence([])));
        }
        let is_private = self.is_private(store)?;
        if is_private && store.check_each(&[self.command_key("refused")])?[0] {
            return Ok(Err(self.taken()));
        }
        let mut round = String::new();
        let mut pause = Duration::from_millis(50);
        loop {
            let latest = String::from_utf8_lossy(&store.get(&announcement[0])?).into_owned();
            if latest != round {
                round = latest;
                store.set(
                    ON_DISCONNECT,
                    &Monitor::on_disconnect(&self.key(&round, ""), self.participant.rank),
                )?;
                Monitor::introduce(store, &self.key(&round, ""), self.participant.rank)?;
                let entry = format!("{}\n{}\n{}", self.ticket, self.terms(), self.participant.device);
                let (rank, key) =
                    (self.participant.rank.to_string(), self.key(&round, self.participant.rank));
                if !is_private {
                    // The round may be a stale one, with an entry from an earlier start of this rank.
                    store.set(&key, entry.as_bytes())?;
                } else if store.set_once(&key, entry.as_bytes())? != entry.as_bytes() {
                    store.set_once(&self.key(&round, "repeated"), rank.as_bytes())?;
                    return Ok(Err(self.repetition(&rank)));
                }
            }
            let mine = [self.key(&round, &self.ticket)];
            if store.wait(&mine, self.deadline.min(Instant::now() + pause))? {
                let verdict = store.get(&mine[0])?;
                if let Some(host) = &self.host {
                    host.stop_listening();
                    store.set(&self.key(&round, "closed"), b"")?;
                }
                let accept = |host_rank, id: &[u8]| Ok(Accepted { round, host_rank, id: id.into() });
                return Ok(match verdict[..] {
                    [ADOPTED, ref id @ ..] => accept(None, id),
                    [HOSTED, ref id @ ..] => accept(Some(0), id),
                    [HOSTED_ELSEWHERE, a, b, c, d, ref id @ ..] => {
                        accept(Some(u32::from_be_bytes([a, b, c, d])), id)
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
struct SignIn {
    ticket: String,
    terms: String,
    device: String,
}

impl SignIn {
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

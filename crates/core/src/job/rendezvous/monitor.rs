//! The connection that a rank keeps after the rendezvous, to hear of ranks that leave, fail or die.
//!
//! The first to go says so under one key. If it dies, our host says so for it, and if the host itself is gone
//! then so is rank 0. A launcher's store notices no deaths, but then the launcher does.
//!
//! An aborted engine can end its peers' work with garbage. So a rank that is about to abort says so under a
//! second key, which all go on watching, and waits until they have counted themselves as stopped under a third.

use std::io;
use std::time::Duration;

use super::client::Client;
use super::host::Host;

/// Why a rank takes no further part.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Notice {
    /// Its connection ended without a word.
    Died {
        rank: u32,
    },
    /// It dropped its communicator, having finished this many collectives.
    Left {
        rank: u32,
        collectives: u64,
    },
    Failed {
        rank: u32,
        cause: String,
    },
}

impl Notice {
    fn encode(&self) -> String {
        match self {
            Self::Died { rank } => format!("died {rank} "),
            Self::Left { rank, collectives } => format!("left {rank} {collectives}"),
            Self::Failed { rank, cause } => format!("failed {rank} {cause:.2000}"),
        }
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(bytes).ok()?.splitn(3, ' ');
        let (kind, rank, rest) = (words.next()?, words.next()?.parse().ok()?, words.next()?);
        match kind {
            "died" => Some(Self::Died { rank }),
            "left" => Some(Self::Left { rank, collectives: rest.parse().ok()? }),
            "failed" => Some(Self::Failed { rank, cause: rest.into() }),
            _ => None,
        }
    }
}

impl std::fmt::Display for Notice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Died { rank } => write!(f, "rank {rank} has died or lost its connection"),
            Self::Left { rank, .. } => write!(f, "rank {rank} has dropped its communicator"),
            Self::Failed { rank, cause } => write!(f, "rank {rank} reports: {cause}"),
        }
    }
}

/// The first notice of any kind.
const FIRST: &str = "gone";
/// The first [`Notice::Failed`].
const FAILURE: &str = "failed";
/// How many ranks trust no more of the communicator's work.
const STOPPED: &str = "stopped";

pub(crate) struct Monitor {
    /// It is closed once there is nothing more to hear or say, and before the host.
    store: Option<Client>,
    _host: Option<Host>,
    hosted_by_rank_0: bool,
    /// What the keys start with.
    prefix: String,
    /// Whether the store has been asked to wait for a key, and has not answered.
    waiting: bool,
    first: Option<Notice>,
    failure: Option<Notice>,
}

impl Monitor {
    /// What a host is to do when the connection of `rank` ends.
    pub(super) fn on_disconnect(prefix: &str, rank: u32) -> Vec<u8> {
        format!("{prefix}{FIRST}\n{}", Notice::Died { rank }.encode()).into_bytes()
    }

    pub(super) fn new(mut store: Client, host: Option<Host>, hosted_by_rank_0: bool, prefix: String) -> Self {
        store.patience = Duration::from_secs(1);
        let (store, first, failure) = (Some(store), None, None);
        let mut monitor =
            Self { store, _host: host, hosted_by_rank_0, prefix, waiting: false, first, failure };
        monitor.poll();
        monitor
    }

    /// The job's first notice, if there is one yet. It blocks only to fetch a notice that has come.
    pub(crate) fn poll(&mut self) -> Option<&Notice> {
        self.talk(|monitor, store| {
            while monitor.failure.is_none() {
                let key = monitor.key(if monitor.first.is_none() { FIRST } else { FAILURE });
                if !std::mem::replace(&mut monitor.waiting, true) {
                    // The key may be there already, and the reply to a wait would come too late to say so.
                    let is_there =
                        monitor.first.is_some() && store.check_each(std::slice::from_ref(&key))?[0];
                    if !is_there {
                        store.start_waiting(std::slice::from_ref(&key))?;
                        break;
                    }
                } else if !store.poll_wait()? {
                    break;
                }
                monitor.waiting = false;
                monitor.hear(&store.get(&key)?)?;
            }
            Ok(())
        });
        if self.hosted_by_rank_0 && matches!(self.first, Some(Notice::Left { rank: 0, .. })) {
            // Its host waits for us to hang up.
            self.store = None;
        }
        self.first.as_ref()
    }

    /// Why the job has failed, if a rank has said that it is aborting, as of the last [`poll`](Self::poll).
    pub(crate) fn failure(&self) -> Option<&Notice> {
        let died = self.first.as_ref().filter(|first| matches!(first, Notice::Died { .. }));
        self.failure.as_ref().map(|failure| died.unwrap_or(failure))
    }

    /// Tells the other ranks, unless one of them has spoken first. Gives whichever notice came first.
    ///
    /// A failure is in the store when this returns.
    pub(crate) fn announce(&mut self, notice: &Notice) -> Option<&Notice> {
        self.talk(|monitor, store| {
            if monitor.failure.is_some() {
                return Ok(());
            }
            monitor.stop_waiting(store)?;
            // In this order, so that whoever hears the first notice and then looks for a failure finds it.
            let failure = matches!(notice, Notice::Failed { .. })
                .then(|| store.publish(&monitor.key(FAILURE), notice.encode().as_bytes()))
                .transpose()?;
            let said = failure.clone().unwrap_or_else(|| notice.encode().into_bytes());
            monitor.hear(&store.publish(&monitor.key(FIRST), &said)?)?;
            failure.map_or(Ok(()), |failure| monitor.hear(&failure))
        });
        self.first.as_ref()
    }

    /// Adds `ranks` to those that have stopped, and gives how many have stopped or died. `None` if nobody can be asked.
    pub(crate) fn count_stopped(&mut self, ranks: u32) -> Option<u32> {
        let stopped = self.talk(|monitor, store| {
            monitor.stop_waiting(store)?;
            store.add(&monitor.key(STOPPED), ranks.into())
        })?;
        Some(stopped as u32 + u32::from(matches!(self.first, Some(Notice::Died { .. }))))
    }

    pub(crate) fn hang_up(&mut self) {
        self.store = None;
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn stop_waiting(&mut self, store: &mut Client) -> io::Result<()> {
        if std::mem::take(&mut self.waiting) { store.cancel_wait().map(drop) } else { Ok(()) }
    }

    fn hear(&mut self, value: &[u8]) -> io::Result<()> {
        let notice = Notice::parse(value).ok_or(io::ErrorKind::InvalidData)?;
        if matches!(notice, Notice::Failed { .. }) {
            self.failure.get_or_insert_with(|| notice.clone());
        }
        self.first.get_or_insert(notice);
        Ok(())
    }

    /// Runs `exchange` if the store is still there. One that fails ends the connection.
    fn talk<R>(&mut self, exchange: impl FnOnce(&mut Self, &mut Client) -> io::Result<R>) -> Option<R> {
        let mut store = self.store.take()?;
        let outcome = exchange(self, &mut store).ok();
        if outcome.is_some() {
            self.store = Some(store);
        } else if self.hosted_by_rank_0 {
            self.first.get_or_insert(Notice::Died { rank: 0 });
        }
        outcome
    }
}

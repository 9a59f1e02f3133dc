//! The connection that a rank keeps after the meeting, to hear of the first rank that goes.
//!
//! A rank that leaves or fails says so under one key. If it dies, our host says so for it, and if the host
//! itself is gone then so is rank 0. A launcher's store notices no deaths, but then the launcher does.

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

pub(crate) struct Monitor {
    /// Waits for `key`. It is closed once there is nothing more to hear, and before the host.
    store: Option<Client>,
    _host: Option<Host>,
    hosted_by_rank_0: bool,
    key: String,
    heard: Option<Notice>,
}

impl Monitor {
    /// What a host is to do when the connection of `rank` ends.
    pub(super) fn will(key: &str, rank: u32) -> Vec<u8> {
        format!("{key}\n{}", Notice::Died { rank }.encode()).into_bytes()
    }

    pub(super) fn new(mut store: Client, host: Option<Host>, hosted_by_rank_0: bool, key: String) -> Self {
        store.patience = Duration::from_secs(1);
        // A connection that is already broken shows at the first poll.
        let _ = store.start_waiting(std::slice::from_ref(&key));
        Self { store: Some(store), _host: host, hosted_by_rank_0, key, heard: None }
    }

    /// The job's first notice, if there is one yet.
    pub(crate) fn poll(&mut self) -> Option<&Notice> {
        if let Some(store) = &mut self.store {
            let value = store.poll_wait().and_then(|came| came.then(|| store.get(&self.key)).transpose());
            if let Some(value) = value.transpose() {
                self.hear(value);
            }
        }
        self.heard.as_ref()
    }

    /// Tells the other ranks, unless one of them has spoken first. Gives whichever notice came first.
    pub(crate) fn announce(&mut self, notice: &Notice) -> Option<&Notice> {
        if let Some(store) = &mut self.store {
            let value =
                store.cancel_wait().and_then(|_| store.set_once(&self.key, notice.encode().as_bytes()));
            self.hear(value);
        }
        self.heard.as_ref()
    }

    fn hear(&mut self, value: std::io::Result<Vec<u8>>) {
        self.store = None;
        self.heard = match value {
            Ok(value) => Notice::parse(&value),
            Err(_) => self.hosted_by_rank_0.then_some(Notice::Died { rank: 0 }),
        };
    }
}

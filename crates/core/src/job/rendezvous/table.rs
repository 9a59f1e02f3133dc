//! The keys that a host holds, and who waits for which.

use std::collections::{HashMap, HashSet};

/// The most bytes to hold, counting [`OVERHEAD`] for each key.
pub(super) const MOST_BYTES: usize = 64 << 20;
const OVERHEAD: usize = 64;

/// Clients are numbers here. Each has at most one wait.
#[derive(Default)]
pub(super) struct Entries {
    values: HashMap<Vec<u8>, Vec<u8>>,
    bytes: usize,
    /// For each waiting client, the keys that are still missing.
    waits: HashMap<usize, HashSet<Vec<u8>>>,
    waiters: HashMap<Vec<u8>, HashSet<usize>>,
    /// Clients whose wait has ended and who have not been told.
    pub(super) woken: Vec<usize>,
}

impl Entries {
    pub(super) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(Vec::as_slice)
    }

    /// Gives `None` if the table is full.
    pub(super) fn set(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        let cost = |value: &[u8]| OVERHEAD + key.len() + value.len();
        let bytes = self.bytes - self.get(key).map_or(0, cost) + cost(value);
        self.bytes = (bytes <= MOST_BYTES).then_some(bytes)?;
        self.values.insert(key.to_vec(), value.to_vec());
        for client in self.waiters.remove(key).unwrap_or_default() {
            if self.waits.get_mut(&client).is_some_and(|missing| missing.remove(key) && missing.is_empty()) {
                self.waits.remove(&client);
                self.woken.push(client);
            }
        }
        Some(())
    }

    /// Adds to a counter, which is kept as decimal text. Gives `None` if the value is no number.
    pub(super) fn add(&mut self, key: &[u8], amount: i64) -> Option<i64> {
        let before: i64 = str::from_utf8(self.get(key).unwrap_or(b"0")).ok()?.parse().ok()?;
        let total = before.checked_add(amount)?;
        self.set(key, total.to_string().as_bytes()).map(|()| total)
    }

    pub(super) fn wait(&mut self, client: usize, keys: &[&[u8]]) {
        self.cancel(client);
        let missing: HashSet<_> =
            keys.iter().filter(|key| self.get(key).is_none()).map(|k| k.to_vec()).collect();
        if missing.is_empty() {
            return self.woken.push(client);
        }
        for key in &missing {
            self.waiters.entry(key.clone()).or_default().insert(client);
        }
        self.waits.insert(client, missing);
    }

    pub(super) fn cancel(&mut self, client: usize) {
        for key in self.waits.remove(&client).unwrap_or_default() {
            if self.waiters.get_mut(&key).is_some_and(|clients| clients.remove(&client) && clients.is_empty())
            {
                self.waiters.remove(&key);
            }
        }
    }
}

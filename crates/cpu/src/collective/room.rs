//! Ranks in one process. Each posts its input to those who need it, and works out its own output.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use anyaccel_core::driver::{Call, DriverError, DriverResult, Failure, Operation, Plan};
use parking_lot::{Condvar, Mutex};

use super::{Exchange, GLANCE, NEEDS_MPI, arithmetic, failure};

/// What this process's ids start with.
static PROCESS: LazyLock<[u8; 8]> =
    LazyLock::new(|| RandomState::new().hash_one(std::process::id()).to_ne_bytes());
static ROOMS: Mutex<BTreeMap<Vec<u8>, Weak<Room>>> = Mutex::new(BTreeMap::new());

type Letter = Arc<(Call, Vec<u8>)>;

pub(super) struct Room {
    size: u32,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// For each rank that has entered, whether it is still there.
    ranks: BTreeMap<u32, bool>,
    /// By sender, receiver, and whether they are sends.
    letters: BTreeMap<(u32, u32, bool), VecDeque<Letter>>,
}

pub(super) fn new_id() -> Vec<u8> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    [*PROCESS, NEXT.fetch_add(1, Ordering::Relaxed).to_ne_bytes()].concat()
}

/// Waits until all ranks have entered.
pub(super) fn enter(plan: &Plan) -> DriverResult<Arc<Room>> {
    if !plan.id.starts_with(&*PROCESS) {
        return Err(DriverError::new(Failure::Unsupported, NEEDS_MPI));
    }
    let mut rooms = ROOMS.lock();
    rooms.retain(|_, room| room.strong_count() > 0);
    let room = rooms.get(&plan.id).and_then(Weak::upgrade);
    let room = room.unwrap_or_else(|| {
        Arc::new(Room { size: plan.size, state: Mutex::default(), changed: Condvar::new() })
    });
    rooms.insert(plan.id.clone(), Arc::downgrade(&room));
    drop(rooms);

    let mut state = room.state.lock();
    for member in &plan.members {
        if room.size != plan.size || state.ranks.insert(member.rank, true).is_some() {
            return Err(failure(format!(
                "rank {} is taken, or the ranks disagree on their number",
                member.rank
            )));
        }
    }
    room.changed.notify_all();
    room.changed.wait_while_until(&mut state, |state| state.ranks.len() < plan.size as usize, plan.deadline);
    if let Some(missing) = (0..plan.size).find(|rank| !state.ranks.contains_key(rank)) {
        return Err(failure(format!("rank {missing} did not join in time")));
    }
    drop(state);
    Ok(room)
}

impl Room {
    /// Waits for the counterpart of `call` from rank `from`.
    fn collect(&self, rank: u32, call: &Call, from: u32, aborted: &AtomicBool) -> Result<Letter, String> {
        let is_send = call.operation == Operation::Receive;
        let mut state = self.state.lock();
        let letter = loop {
            if let Some(letter) = state.letters.get_mut(&(from, rank, is_send)).and_then(VecDeque::pop_front)
            {
                break letter;
            }
            if aborted.load(Ordering::Acquire) || state.ranks.get(&from) == Some(&false) {
                return Err(format!("rank {from} has ended its communicator"));
            }
            self.changed.wait_for(&mut state, GLANCE);
        };
        let terms = |call: &Call| {
            (call.count, call.data_type, (!is_send).then_some((call.operation, call.reduction, call.other)))
        };
        if terms(call) == terms(&letter.0) {
            return Ok(letter);
        }
        let [ours, theirs] =
            [call, &letter.0].map(|call| format!("{} of {} {}", call.operation, call.count, call.data_type));
        Err(format!("ranks disagree: rank {rank} called {ours}, but rank {from} called {theirs}"))
    }

    fn output(&self, rank: u32, call: &Call, aborted: &AtomicBool) -> Result<Vec<u8>, String> {
        let senders = match call.operation {
            Operation::Send => 0..0,
            Operation::Receive => call.other..call.other + 1,
            _ => 0..self.size,
        };
        let letters =
            senders.map(|from| self.collect(rank, call, from, aborted)).collect::<Result<Vec<_>, _>>()?;
        let share = call.count * call.data_type.size();
        let is_split = matches!(call.operation, Operation::ReduceScatter | Operation::AllToAll);
        let inputs = letters.iter().map(|letter| &letter.1[..]);
        let parts: Vec<_> = inputs
            .map(|input| if is_split { &input[rank as usize * share..][..share] } else { input })
            .collect();
        Ok(match call.operation {
            _ if call.extents(rank, self.size).1 == 0 => Vec::new(),
            Operation::AllReduce | Operation::Reduce | Operation::ReduceScatter => {
                arithmetic::reduce(call.data_type, call.reduction, &parts)
            }
            _ => parts.concat(),
        })
    }
}

impl Exchange for Room {
    fn run(
        &self,
        rank: u32,
        calls: Vec<(Call, Vec<u8>)>,
        aborted: &AtomicBool,
    ) -> Result<Vec<Vec<u8>>, String> {
        let letters: Vec<Letter> = calls.into_iter().map(Arc::new).collect();
        let mut state = self.state.lock();
        for letter in &letters {
            let (receivers, is_send) = match letter.0.operation {
                Operation::Send => (letter.0.other..letter.0.other + 1, true),
                Operation::Receive => (0..0, false),
                _ => (0..self.size, false),
            };
            receivers.for_each(|to| {
                state.letters.entry((rank, to, is_send)).or_default().push_back(letter.clone())
            });
        }
        drop(state);
        self.changed.notify_all();
        letters.iter().map(|letter| self.output(rank, &letter.0, aborted)).collect()
    }

    fn leave(&self, rank: u32, _finished: bool) {
        self.state.lock().ranks.insert(rank, false);
        self.changed.notify_all();
    }
}

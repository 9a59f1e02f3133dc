//! Collectives within a graph.
//!
//! Each replay takes positions on every communicator that the graph uses, as a group does. So it is ordered with
//! their other work, has their deadline, and its outputs are poisoned if one of them is aborted.
//!
//! A replay takes positions on each communicator in its graph. So it gets their order, deadline and poisoning from the code
//! that serves a group.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::compose;
use super::replays::Replays;
use super::signature::{Calls, Signature};
use super::world::World;
use crate::driver::Call;
use crate::order::{Access, Claim, Use, Uses, keep_latest};
use crate::stream::{Executable, Work};
use crate::{Error, Event, Result, Stream};

thread_local! {
    /// It has no destructor, so that it works while the thread is ending.
    static CAPTURED: ManuallyDrop<RefCell<Option<CapturedCalls>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Queues the graph itself.
type QueueGraph<'a> = &'a dyn Fn() -> Result<()>;

/// Records a group of the world's one local rank. The caller holds its `issuing` lock.
pub(super) fn capture(world: &Arc<World>, calls: &[Call], accesses: &[Access<'_>]) -> Result<Event> {
    let (local, stream) = (&world.locals[0], world.locals[0].stream());
    if world.locals.len() > 1 {
        return Err(Error::NotCapturable { what: "a collective of ranks from `for_devices`" });
    } else if world.size > 1 && !stream.device().manager().abilities().collectives.graphs {
        return Err(Error::NotCapturable { what: "a collective of this backend" });
    } else if world.size > 1 && !stream.open().allows_graph_branches() {
        // An engine forks streams of its own into the capture.
        return Err(Error::NotCapturable {
            what: "a collective, on a runtime whose graphs cannot have branches",
        });
    }
    stream.submit(Work::Device("collective"), accesses, |raw| {
        let _schedule = world.schedule.lock();
        world.check()?;
        CAPTURED.with(|slot| slot.borrow_mut().get_or_insert_default().add(world, calls));
        let calls: Calls = calls.iter().map(|call| Call { stream: raw, ..*call }).collect();
        // An engine may wait here until it has connected to the other ranks.
        *local.capturing.lock() = calls.first().map(|call| (Signature::of(call), Instant::now()));
        // SAFETY: the graph keeps the calls' buffers, and the schedule's lock keeps other launches out.
        let launched = unsafe { compose::launch(&*world.connection, &world.locals, world.size, &calls) };
        *local.capturing.lock() = None;
        launched.map_err(|error| world.fail_launch(&error))
    })?;
    Ok(Event::new(stream.sequence().at(0), None))
}

/// A graph's collectives.
#[derive(Default)]
pub(crate) struct CapturedCalls {
    /// In order of address.
    worlds: Vec<Weak<World>>,
    /// In the order of the capture.
    groups: Vec<(Weak<World>, Calls)>,
    replays: Option<Arc<Replays>>,
}

impl CapturedCalls {
    fn add(&mut self, world: &Arc<World>, calls: &[Call]) {
        let world = Arc::downgrade(world);
        if let Err(index) = self.worlds.binary_search_by_key(&world.as_ptr(), Weak::as_ptr) {
            self.worlds.insert(index, world.clone());
        }
        self.groups.push((world, calls.into()));
    }

    fn worlds(&self) -> Result<Vec<Arc<World>>> {
        self.worlds.iter().map(|world| world.upgrade().ok_or_else(Replays::dropped)).collect()
    }

    /// Takes a position for each group, and adds it to `sources`. Each may pass on what earlier ones deliver.
    fn take_positions(&self, sources: &mut Uses) -> Result<()> {
        for (world, calls) in &self.groups {
            let world = world.upgrade().ok_or_else(Replays::dropped)?;
            let at = world.take_position(0, calls, &[], sources)?;
            keep_latest(sources, at);
        }
        Ok(())
    }

    fn replay_on(
        &self,
        worlds: &[Arc<World>],
        replays: &Replays,
        stream: &Stream,
        accesses: &[Access<'_>],
        launch: QueueGraph<'_>,
    ) -> Result<()> {
        // All threads take these in the order of the addresses.
        let _issuing: Vec<_> = worlds.iter().map(|world| world.locals[0].issuing.lock()).collect();
        for world in worlds {
            world.report()?;
            if world.locals[0].dropped.load(Ordering::Acquire) {
                return Err(Replays::dropped());
            }
        }
        let mut last = replays.last.lock();
        last.clone()?;
        let claim = Claim::new(accesses, stream.sequence())?;
        let mut sources = claim.after.sources.clone();
        sources.iter().try_for_each(Use::check)?;
        let launched = self.take_positions(&mut sources);
        let positions: Vec<Use> = worlds.iter().map(|world| world.locals[0].queue.tail()).collect();
        // A replay fails as a whole.
        worlds.iter().for_each(|world| world.depend_on(0, &positions));
        match launched.and_then(|()| Self::launch(worlds, &positions, &sources, stream, accesses, launch)) {
            Ok(end) => *last = Ok(Some(end)),
            Err(error) => {
                // The graph may have been launched all the same.
                *last = stream.record().map(Some).or(last.clone());
                for (world, at) in worlds.iter().zip(&positions) {
                    world.fail(error.clone());
                    let _ = world.locals[0].queue.note_queued(at.position);
                }
                return Err(worlds[0].report().err().unwrap_or(error));
            }
        }
        Ok(())
    }

    /// Queues the replay, which has `positions`. A failure leaves the ranks out of step.
    fn launch(
        worlds: &[Arc<World>],
        positions: &[Use],
        sources: &Uses,
        stream: &Stream,
        accesses: &[Access<'_>],
        launch: QueueGraph<'_>,
    ) -> Result<Event> {
        for world in worlds {
            world.check()?;
            stream.wait_stream(world.locals[0].stream())?;
        }
        let launched = launch();
        for (allocation, extent) in
            accesses.iter().filter(|each| each.is_output()).filter_map(|each| each.target())
        {
            allocation.set_sources(extent, sources);
        }
        let end = launched.and(stream.record())?;
        for (world, at) in worlds.iter().zip(positions) {
            let queue = &world.locals[0].queue;
            queue.stream().wait_event(&end)?;
            queue.note_queued(at.position)?;
        }
        Ok(end)
    }

    /// Takes those that this thread has captured.
    pub(crate) fn take() -> Option<Self> {
        CAPTURED.with(|slot| slot.take())
    }

    /// Called once the capture has succeeded.
    pub(crate) fn bind(&mut self, executable: &Arc<Executable>) -> Result<()> {
        let replays = self.replays.insert(Replays::new(executable)).clone();
        self.worlds()?.iter().try_for_each(|world| world.report().and_then(|()| world.graphs.add(&replays)))
    }

    /// Calls `launch`, unless the graph may not run.
    pub(crate) fn replay(
        &self,
        stream: &Stream,
        accesses: &[Access<'_>],
        launch: QueueGraph<'_>,
    ) -> Result<()> {
        let replays = self.replays.as_ref().ok_or_else(Replays::dropped)?;
        let worlds = self.worlds().map_err(|dropped| replays.last.lock().clone().err().unwrap_or(dropped))?;
        let replayed = self.replay_on(&worlds, replays, stream, accesses, launch);
        replayed.inspect_err(|_| worlds.iter().for_each(|world| world.note_refused(0, accesses)))?;
        worlds
            .iter()
            .try_for_each(|world| world.await_if_checked(&Event::new(world.locals[0].queue.tail(), None)))
    }
}

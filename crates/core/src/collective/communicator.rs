//! One rank's handle on a communicator.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::element::Number;
use super::group::CollectiveGroup;
use super::local::Local;
use super::watchdog::Watchdog;
use super::world::World;
use crate::driver::Reduction;
use crate::{Buffer, Device, Error, Event, Rank, Result, Stream, View, ViewMut, Wait};

/// One rank of a set of devices that exchange data, on NCCL, RCCL, HCCL or the CPU.
///
/// Operations are queued on the communicator's own [stream](Self::stream) and ordered with all other work on
/// their buffers, so they overlap compute and need no waiting. Each gives an [`Event`] for its end. All ranks
/// must issue the same collectives in the same order.
///
/// When an operation misses its deadline or a rank fails, the communicator is aborted: every unfinished and later
/// operation is an error, and so is reading its output or anything computed from that. A communicator that was to pass
/// such data on is aborted too. Form new ones to go on.
///
/// Dropping the process's last rank waits for the operations that were issued.
///
/// ```
/// use anyaccel::{Buffer, Communicator, DeviceManager, Reduction};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let world = Communicator::join(device)?;
/// let mut gradients = Buffer::from_slice(&[0.5f32, 1.5], device)?;
/// world.all_reduce(&mut gradients, Reduction::Sum)?;
/// println!("rank {} of {} has {:?}", world.rank(), world.size(), gradients.to_vec(None)?);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub struct Communicator {
    watchdog: Arc<Watchdog>,
    member: usize,
}

impl Communicator {
    pub(super) fn new(watchdog: Arc<Watchdog>, member: usize) -> Self {
        Self { watchdog, member }
    }

    fn world(&self) -> &World {
        &self.watchdog.world
    }

    fn local(&self) -> &Local {
        &self.world().locals[self.member]
    }

    /// Its place among the ranks.
    pub fn rank(&self) -> Rank {
        Rank::new(self.local().rank)
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.world().size
    }

    /// The device whose buffers it takes.
    pub fn device(&self) -> Device {
        self.stream().device()
    }

    /// Where its operations run: an exclusive stream of high priority, or the default stream under
    /// `NCCL_USE_MULTISTREAM=False`.
    pub fn stream(&self) -> &Stream {
        self.local().stream()
    }

    /// Replaces `data` on every rank with the reduction of all ranks' `data`.
    pub fn all_reduce<'a, T: Number>(
        &'a self,
        data: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<Event> {
        self.group(|group| group.all_reduce(data, reduction))
    }

    /// Replaces `data` on `root` with the reduction of all ranks' `data`. The others keep theirs.
    pub fn reduce<'a, T: Number>(
        &'a self,
        data: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
        root: impl Into<Rank>,
    ) -> Result<Event> {
        self.group(|group| group.reduce(data, reduction, root))
    }

    /// Replaces `data` on every rank with that of `root`.
    pub fn broadcast<'a, T: Number>(
        &'a self,
        data: impl Into<ViewMut<'a, T>>,
        root: impl Into<Rank>,
    ) -> Result<Event> {
        self.group(|group| group.broadcast(data, root))
    }

    /// Fills `output` with every rank's `input`, in order of rank.
    pub fn all_gather<'a, T: Number>(
        &'a self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<Event> {
        self.group(|group| group.all_gather(input, output))
    }

    /// Reduces all ranks' `input`, which has a part for each rank, and gives this rank's part in `output`.
    pub fn reduce_scatter<'a, T: Number>(
        &'a self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<Event> {
        self.group(|group| group.reduce_scatter(input, output, reduction))
    }

    /// Sends part `r` of `input` to rank `r`, and receives part `r` of `output` from it. All parts are equal in length.
    pub fn all_to_all<'a, T: Number>(
        &'a self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<Event> {
        self.group(|group| group.all_to_all(input, output))
    }

    /// Sends `data` to a rank's next [`receive`](Self::receive) from this one. Later operations may wait until it
    /// is received, so ranks that send to each other need a [`group`](Self::group).
    pub fn send<'a, T: Number>(&'a self, data: impl Into<View<'a, T>>, to: impl Into<Rank>) -> Result<Event> {
        self.group(|group| group.send(data, to))
    }

    /// Fills `data` from a rank's next [`send`](Self::send) to this one, which has the same length and type.
    pub fn receive<'a, T: Number>(
        &'a self,
        data: impl Into<ViewMut<'a, T>>,
        from: impl Into<Rank>,
    ) -> Result<Event> {
        self.group(|group| group.receive(data, from))
    }

    /// Queues the operations that `add` adds as one, once it returns, so that they progress together.
    /// If it fails, none is queued.
    pub fn group<'a>(&'a self, add: impl FnOnce(&mut CollectiveGroup<'a>) -> Result<()>) -> Result<Event> {
        let mut group = CollectiveGroup::new(self.world(), self.member);
        add(&mut group)?;
        group.end()
    }

    /// Blocks until every rank has reached its barrier, and this rank's earlier operations have finished.
    pub fn barrier(&self) -> Result<()> {
        self.start_barrier()?.wait()
    }

    /// Queues a [`barrier`](Self::barrier) without waiting for it, as a thread with several ranks must.
    pub fn start_barrier(&self) -> Result<Event> {
        crate::stream::capture::refuse("a collective")?;
        self.all_reduce(&mut Buffer::<i32>::zeroed(1, self.stream())?, Reduction::Sum)
    }

    /// Copies `data` to a new buffer on the device of `receiver`, another rank from the same
    /// [`for_devices`](Self::for_devices), by a send and a receive. The host does not wait for it.
    pub fn transfer<'a, T: Number>(
        &'a self,
        data: impl Into<View<'a, T>>,
        receiver: &Communicator,
    ) -> Result<Buffer<T>> {
        if !Arc::ptr_eq(&self.watchdog, &receiver.watchdog) {
            return Err(Error::invalid("a transfer needs two ranks from one call of `for_devices`"));
        }
        let data = data.into();
        if self.member == receiver.member {
            return data.clone_to(self.stream());
        }
        let mut copy = Buffer::new(data.len(), receiver.stream())?;
        self.send(data, receiver.rank())?;
        receiver.receive(&mut copy, self.rank())?;
        Ok(copy)
    }

    /// Aborts the communicator, from any thread, without blocking. The other ranks fail too.
    pub fn abort(&self) {
        self.end_with("`abort` was called");
    }

    fn end_with(&self, what: &str) {
        let local = self.local();
        if !local.stream().open().is_forked() {
            self.world().fail(Error::Aborted { cause: format!("{what} on rank {}", local.rank) });
            let _ = self.world().report();
            self.watchdog.wake();
        }
    }

    /// Gives the error that aborted the communicator, if one has.
    pub fn check(&self) -> Result<()> {
        self.world().report()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.end_with("a thread panicked");
        }
        self.local().dropped.store(true, Ordering::Release);
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let local = self.local();
        write!(f, "Communicator for rank {} of {} on {}", local.rank, self.size(), local.stream().device())
    }
}

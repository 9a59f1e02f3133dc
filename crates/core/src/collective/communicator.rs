//! One rank's handle on a communicator.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::element::Number;
use super::group::CollectiveGroup;
use super::local::Local;
use super::watchdog::Watchdog;
use super::world::World;
use crate::driver::Reduction;
use crate::{Buffer, Device, Error, Event, Pod, Rank, Result, Stream, View, ViewMut, Wait};

/// One rank of a set of devices that exchange data, on NCCL, RCCL, HCCL or the CPU.
///
/// Operations are queued on the communicator's own [stream](Self::stream) and ordered with all other work on
/// their buffers, so they overlap compute and need no waiting. Each gives an [`Event`] for its end. All ranks
/// must issue the same collectives in the same order. Reductions take [numbers](Number), and the others any plain type.
///
/// Operations can be part of a [`Graph`](crate::Graph) on NCCL, RCCL and the CPU, unless the ranks are from
/// [`for_devices`](Self::for_devices). Their events then stand for nothing. The graph ends with the communicator.
///
/// The ranks' calls are compared in the background, and no result reaches the host until they are known to agree.
///
/// When ranks disagree, an operation misses its deadline or a rank fails, the communicator is aborted: every unfinished
/// and later operation is an error, and so is reading its output or anything computed from that. A communicator that
/// was to pass such data on is aborted too. Form new ones to go on.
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
pub struct Communicator(Arc<Membership>);

/// A rank's part in a world, which lasts as long as its handle and its children.
struct Membership {
    watchdog: Arc<Watchdog>,
    member: usize,
    /// It is dropped after the watchdog, which waits for this world's work.
    _parent: Option<Arc<Membership>>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        let local = &self.watchdog.world.locals[self.member];
        // A graph's replay issues without a handle.
        let _issuing = (!local.stream().open().is_forked()).then(|| local.issuing.lock());
        local.dropped.store(true, Ordering::Release);
    }
}

impl Communicator {
    pub(super) fn new(watchdog: Arc<Watchdog>, member: usize, parent: Option<&Self>) -> Self {
        Self(Arc::new(Membership { watchdog, member, _parent: parent.map(|parent| parent.0.clone()) }))
    }

    pub(super) fn watchdog(&self) -> &Arc<Watchdog> {
        &self.0.watchdog
    }

    pub(super) fn world(&self) -> &Arc<World> {
        &self.0.watchdog.world
    }

    pub(super) fn local(&self) -> &Local {
        &self.world().locals[self.0.member]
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
    pub fn broadcast<'a, T: Pod>(
        &'a self,
        data: impl Into<ViewMut<'a, T>>,
        root: impl Into<Rank>,
    ) -> Result<Event> {
        self.group(|group| group.broadcast(data, root))
    }

    /// Fills `output` with every rank's `input`, in order of rank.
    pub fn all_gather<'a, T: Pod>(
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

    /// The range of this rank's part among `len` elements, in the operations in place. All parts are equal in length.
    pub fn shard(&self, len: usize) -> Result<Range<usize>> {
        let share = super::group::share_of(len, self.size())?;
        Ok(share * self.local().rank as usize..share * (self.local().rank as usize + 1))
    }

    /// Fills `data` on every rank with each rank's own [`shard`](Self::shard) of it.
    pub fn all_gather_in_place<'a, T: Pod>(&'a self, data: impl Into<ViewMut<'a, T>>) -> Result<Event> {
        self.group(|group| group.all_gather_in_place(data))
    }

    /// Reduces all ranks' `data`, and leaves on each rank its own [`shard`](Self::shard) of the result.
    /// The rest of `data` is then unspecified.
    pub fn reduce_scatter_in_place<'a, T: Number>(
        &'a self,
        data: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<Event> {
        self.group(|group| group.reduce_scatter_in_place(data, reduction))
    }

    /// Fills `output` on `root` with every rank's `input`, in order of rank. The others' `output` is not used, and
    /// may be empty.
    pub fn gather<'a, T: Pod>(
        &'a self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
        root: impl Into<Rank>,
    ) -> Result<Event> {
        self.group(|group| group.gather(input, output, root))
    }

    /// Fills `output` on rank `r` with part `r` of the `input` of `root`. The others' `input` is not used, and may
    /// be empty.
    pub fn scatter<'a, T: Pod>(
        &'a self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
        root: impl Into<Rank>,
    ) -> Result<Event> {
        self.group(|group| group.scatter(input, output, root))
    }

    /// As [`all_to_all`](Self::all_to_all), with the length of each part given. Each list has one for every rank,
    /// and adds up to its buffer's length. What one rank sends to another, that one must expect.
    pub fn all_to_all_uneven<'a, T: Pod>(
        &'a self,
        input: impl Into<View<'a, T>>,
        input_lens: &[usize],
        output: impl Into<ViewMut<'a, T>>,
        output_lens: &[usize],
    ) -> Result<Event> {
        self.group(|group| group.all_to_all_uneven(input, input_lens, output, output_lens))
    }

    /// Sends part `r` of `input` to rank `r`, and receives part `r` of `output` from it. All parts are equal in length.
    pub fn all_to_all<'a, T: Pod>(
        &'a self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<Event> {
        self.group(|group| group.all_to_all(input, output))
    }

    /// Sends `data` to a rank's next [`receive`](Self::receive) from this one. Later operations may wait until it
    /// is received, so ranks that send to each other need a [`group`](Self::group).
    pub fn send<'a, T: Pod>(&'a self, data: impl Into<View<'a, T>>, to: impl Into<Rank>) -> Result<Event> {
        self.group(|group| group.send(data, to))
    }

    /// Fills `data` from a rank's next [`send`](Self::send) to this one, which has the same length and type.
    pub fn receive<'a, T: Pod>(
        &'a self,
        data: impl Into<ViewMut<'a, T>>,
        from: impl Into<Rank>,
    ) -> Result<Event> {
        self.group(|group| group.receive(data, from))
    }

    /// Queues the operations that `add` adds as one, once it returns, so that they progress together.
    /// If it fails, none is queued.
    pub fn group<'a>(&'a self, add: impl FnOnce(&mut CollectiveGroup<'a>) -> Result<()>) -> Result<Event> {
        let mut group = CollectiveGroup::new(self.world(), self.0.member);
        add(&mut group)?;
        group.end()
    }

    /// Blocks until every rank has reached its barrier, and this rank's earlier operations have finished.
    pub fn barrier(&self) -> Result<()> {
        self.start_barrier()?.wait()
    }

    /// Queues a [`barrier`](Self::barrier) without waiting for it, as a thread with several ranks must.
    pub fn start_barrier(&self) -> Result<Event> {
        crate::stream::capture::refuse("a barrier")?;
        self.all_reduce(&mut Buffer::<i32>::zeroed(1, self.stream())?, Reduction::Sum)
    }

    /// Copies `data` to a new buffer on the device of `receiver`, another rank from the same
    /// [`for_devices`](Self::for_devices), by a send and a receive. The host does not wait for it.
    pub fn transfer<'a, T: Pod>(
        &'a self,
        data: impl Into<View<'a, T>>,
        receiver: &Communicator,
    ) -> Result<Buffer<T>> {
        if !Arc::ptr_eq(self.watchdog(), receiver.watchdog()) {
            return Err(Error::invalid("a transfer needs two ranks from one call of `for_devices`"));
        }
        let data = data.into();
        if self.0.member == receiver.0.member {
            return data.clone_to(self.stream());
        }
        let mut copy = Buffer::new(data.len(), receiver.stream())?;
        self.send(data, receiver.rank())?;
        receiver.receive(&mut copy, self.rank())?;
        Ok(copy)
    }

    /// Aborts the communicator, from any thread, without blocking. The other ranks fail too, and so do the
    /// communicators that it was [split](Self::split) from or into.
    pub fn abort(&self) {
        self.end_with("`abort` was called");
    }

    fn end_with(&self, what: &str) {
        let local = self.local();
        if !local.stream().open().is_forked() {
            self.world()
                .fail(Error::Aborted { cause: format!("{what} on rank {}", self.world().name(local)) });
            let _ = self.world().report();
            self.watchdog().wake();
        }
    }

    /// Gives the error that aborted the communicator, if one has.
    pub fn check(&self) -> Result<()> {
        self.world().report()
    }

    /// The flight recorder, for a log: a line for each of this rank's last operations, and whether it finished.
    ///
    /// The first rank to miss a deadline collects the others' records, to say who is late. That delays its error by up to three
    /// seconds if one does not answer.
    pub fn flight_record(&self) -> String {
        self.local().recorder.lock().lines()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.end_with("a thread panicked");
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let local = self.local();
        write!(f, "Communicator for rank {} of {} on {}", local.rank, self.size(), local.stream().device())
    }
}

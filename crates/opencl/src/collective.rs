//! Collectives, through the CPU backend's engine.
//!
//! A launch holds its stream. When the stream has come that far, the rank's own thread downloads the inputs, runs the
//! CPU's engine on them, uploads the outputs and lets the stream go on.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    Call, CollectiveDriver, CollectiveSupport, Connection, DeviceDriver, DriverError, DriverResult, Failure,
    Operation, Plan, RawStream, Worker,
};
use parking_lot::Mutex;

use crate::context::Context;
use crate::device::OpenClDevice;
use crate::event::{Hold, Marker};
use crate::queue::Queue;

/// Each call's data starts on a cache line of its own.
const LINE: usize = 64;

/// Input and output are staged apart, so core composes the operations in place.
pub(crate) fn support() -> CollectiveSupport {
    let mut support = CollectiveSupport::matching(|_| true, |_| true);
    support.operations.extend([Operation::Gather, Operation::Scatter]);
    (support.graphs, support.compares) = (true, true);
    support
}

pub(crate) struct Engine {
    context: &'static Context,
    /// A device of the CPU backend that nothing else uses.
    host: &'static dyn DeviceDriver,
    /// Streams are never destroyed, so those of ranks that are gone wait here.
    spare_lanes: Arc<Mutex<Vec<Lane>>>,
}

/// A rank's queue for copies, and its stream on the host.
#[derive(Clone, Copy)]
struct Lane(&'static Queue, RawStream);

impl Engine {
    pub(crate) fn new(context: &'static Context, settings: &Settings) -> Self {
        Self {
            context,
            host: Box::leak(anyaccel_cpu::open_private_device(settings)),
            spare_lanes: Arc::default(),
        }
    }

    fn host_engine(&self) -> DriverResult<&dyn CollectiveDriver> {
        self.host.collectives().ok_or_else(|| DriverError::new(Failure::Unsupported, "collectives"))
    }

    fn rank(&self, number: u32) -> DriverResult<Rank> {
        let spare = self.spare_lanes.lock().pop();
        let lane = match spare {
            Some(lane) => lane,
            None => Lane(Queue::create(self.context, 0)?, self.host.create_stream(0)?),
        };
        let (worker, spare_lanes) = (Worker::new("anyaccel-opencl"), self.spare_lanes.clone());
        Ok(Rank { number, host: self.host, lane, spare_lanes, worker, staging: Mutex::default() })
    }
}

impl CollectiveDriver for Engine {
    fn load(&self, launched: bool, settings: &Settings) -> DriverResult {
        self.host_engine()?.load(launched, settings)
    }

    fn new_id(&self, settings: &Settings) -> DriverResult<Vec<u8>> {
        self.host_engine()?.new_id(settings)
    }

    fn connect(&self, plan: &Plan) -> DriverResult<Box<dyn Connection>> {
        let mut ranks = Vec::new();
        for member in &plan.members {
            let foreign = || DriverError::new(Failure::Call, "a rank's device is not OpenCL's");
            let device: &OpenClDevice = (member.device as &dyn Any).downcast_ref().ok_or_else(foreign)?;
            ranks.push(device.engine.rank(member.rank)?);
        }
        let (host, held) = (self.host_engine()?.connect(plan)?, Mutex::new(Some(Vec::new())));
        Ok(Box::new(Staged(Arc::new(Shared {
            host,
            size: plan.size,
            ranks,
            failure: OnceLock::new(),
            held,
        }))))
    }
}

struct Rank {
    number: u32,
    host: &'static dyn DeviceDriver,
    lane: Lane,
    spare_lanes: Arc<Mutex<Vec<Lane>>>,
    worker: Worker,
    /// Kept from one launch to the next. Its words align any element.
    staging: Mutex<Vec<u64>>,
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.spare_lanes.lock().push(self.lane);
    }
}

struct Staged(Arc<Shared>);

struct Shared {
    host: Box<dyn Connection>,
    size: u32,
    ranks: Vec<Rank>,
    /// What went wrong outside the CPU's engine.
    failure: OnceLock<DriverError>,
    /// The streams whose work could not deliver, until the abort.
    held: Mutex<Option<Vec<Hold>>>,
}

impl Shared {
    /// `calls` are one member's.
    fn queue(self: &Arc<Self>, calls: &Arc<[Call]>, queue: &Queue) -> DriverResult {
        let (ready, hold) = (queue.marker()?, queue.hold()?);
        let (shared, own) = (self.clone(), calls.clone());
        let queued = self.ranks[calls[0].member].worker.run(move || {
            // SAFETY: the calls' stream is held in their place, so their memory is allocated and theirs alone.
            if let Err(cause) = unsafe { shared.exchange(&own, &ready) } {
                shared.failure.get_or_init(|| DriverError::new(Failure::Call, cause.to_string()));
                shared.host.halt();
                if let Some(held) = &mut *shared.held.lock() {
                    held.push(hold);
                }
            }
        });
        // The stream has been let go, and would take garbage for a result.
        queued.map_err(|cause| queue.context.fail(cause))
    }

    unsafe fn exchange(&self, calls: &[Call], ready: &Marker) -> DriverResult {
        let rank = &self.ranks[calls[0].member];
        let (Lane(copier, stream), mut staging) = (rank.lane, rank.staging.lock());
        // After a fault this fails, so no garbage reaches the other ranks.
        ready.wait()?;
        self.health()?;

        let (mut staged, mut len) = (calls.to_vec(), 0);
        for call in &mut staged {
            let (read, written) = call.extents(rank.number, self.size);
            let is_in_place = call.input == call.output && call.operation == Operation::AllReduce;
            let output = if is_in_place { len } else { len + read.next_multiple_of(LINE) };
            (call.stream, call.input, call.output) = (stream, len as u64, output as u64);
            len = output + written.next_multiple_of(LINE);
        }
        if staging.len() < len / 8 {
            let no_memory =
                |()| DriverError::new(Failure::Call, format!("the host has no {len} bytes to stage it in"));
            *staging = bytemuck::try_zeroed_vec(len / 8).map_err(no_memory)?;
        }
        let start = staging.as_mut_ptr().expose_provenance() as u64;
        let (mut downloads, mut uploads) = (Vec::new(), Vec::new());
        for (call, on_host) in calls.iter().zip(&mut staged) {
            let (read, written) = call.extents(rank.number, self.size);
            (on_host.input, on_host.output) = (start + on_host.input, start + on_host.output);
            downloads.push((on_host.input, call.input, read));
            uploads.push((call.output, on_host.output, written));
        }
        // SAFETY: the caller vouches for the device's ranges, the others are in the staging memory, which stays until
        // each step has ended, and the stream is the host's.
        unsafe {
            copy_and_wait(copier, &downloads)?;
            self.host.launch(&staged).and(rank.host.synchronize_stream(stream))?;
            self.health()?;
            copy_and_wait(copier, &uploads)
        }
    }

    fn health(&self) -> DriverResult {
        // Ours comes before the halt that it causes.
        let of_host = self.host.health();
        self.failure.get().cloned().map_or(of_host, Err)
    }
}

/// Each copy is a destination, a source and a length. An error is made a fault, which waits for the copies before it.
///
/// # Safety
/// The ranges must be valid until it returns.
unsafe fn copy_and_wait(queue: &Queue, copies: &[(u64, u64, usize)]) -> DriverResult {
    for &(dst, src, bytes) in copies.iter().filter(|copy| copy.2 > 0) {
        // SAFETY: passed on to the caller.
        unsafe { queue.copy(dst, src, bytes) }.map_err(|cause| queue.context.fail(cause))?;
    }
    queue.marker().map_err(|cause| queue.context.fail(cause))?.wait()
}

// SAFETY: only a call's own extents are copied, and work that fails keeps its hold until the abort.
unsafe impl Connection for Staged {
    unsafe fn launch(&self, calls: &[Call]) -> DriverResult {
        for member in 0..self.0.ranks.len() {
            let own: Arc<[Call]> = calls.iter().filter(|call| call.member == member).copied().collect();
            let Some(first) = own.first() else { continue };
            // SAFETY: the caller vouches for the stream.
            let (queue, shared) = (unsafe { Queue::from_raw(first.stream) }, self.0.clone());
            queue.submit(move |queue| shared.queue(&own, queue))?;
        }
        Ok(())
    }

    fn health(&self) -> DriverResult {
        self.0.health()
    }

    fn halt(&self) {
        self.0.host.halt();
    }

    fn abort(&self) -> bool {
        let has_ended = self.0.host.abort();
        let held = self.0.held.lock().take();
        drop(held);
        has_ended
    }

    fn close(&self) {
        self.0.host.close();
    }
}

//! Collectives among the CPU devices of one process, and through MPI among processes.

mod arithmetic;
#[cfg(feature = "mpi")]
mod mpi;
mod room;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    Call, CollectiveDriver, CollectiveSupport, Connection, DriverError, DriverResult, Failure, Plan,
};

use crate::device::CpuDevice;
use crate::queue::Queue;

/// How often a rank that waits looks whether it was aborted.
const GLANCE: Duration = Duration::from_millis(10);

const NEEDS_MPI: &str = "collectives between processes without MPI; build with anyaccel's `mpi` feature and \
    start the ranks with mpirun, or use several devices in one process with ANYACCEL_CPU_DEVICES";

pub(crate) fn support() -> CollectiveSupport {
    CollectiveSupport::matching(|_| true, |_| true)
}

/// Carries out a rank's calls on the thread of its stream.
trait Exchange: Send + Sync {
    /// Gives each call's output, given its input. It gives up soon after `aborted` is set.
    fn run(
        &self,
        rank: u32,
        calls: Vec<(Call, Vec<u8>)>,
        aborted: &AtomicBool,
    ) -> Result<Vec<Vec<u8>>, String>;

    /// Says that `rank` makes no more calls, and whether it has finished those that it made.
    fn leave(&self, rank: u32, finished: bool);
}

impl CollectiveDriver for CpuDevice {
    fn load(&self, launched: bool, _settings: &Settings) -> DriverResult {
        #[cfg(feature = "mpi")]
        if launched {
            return mpi::check_launcher();
        }
        if launched { Err(DriverError::new(Failure::Unsupported, NEEDS_MPI)) } else { Ok(()) }
    }

    fn new_id(&self, _settings: &Settings) -> DriverResult<Vec<u8>> {
        Ok(room::new_id())
    }

    fn connect(&self, plan: &Plan) -> DriverResult<Box<dyn Connection>> {
        let exchange: Arc<dyn Exchange> = match plan.launched {
            #[cfg(feature = "mpi")]
            true => Arc::new(mpi::Mpi::join(plan).map_err(failure)?),
            _ => room::enter(plan)?,
        };
        let shared =
            Shared { size: plan.size, exchange, aborted: AtomicBool::new(false), failure: OnceLock::new() };
        Ok(Box::new(Ranks {
            members: plan.members.iter().map(|member| member.rank).collect(),
            shared: Arc::new(shared),
        }))
    }
}

fn failure(message: impl Into<String>) -> DriverError {
    DriverError::new(Failure::Call, message)
}

struct Ranks {
    members: Vec<u32>,
    shared: Arc<Shared>,
}

struct Shared {
    size: u32,
    exchange: Arc<dyn Exchange>,
    aborted: AtomicBool,
    failure: OnceLock<String>,
}

impl Shared {
    /// Only copies leave this function, so no other rank ever touches this one's memory.
    ///
    /// # Safety
    /// It runs at the calls' place in their stream.
    unsafe fn run(&self, rank: u32, calls: &[Call]) {
        if self.aborted.load(Ordering::Acquire) {
            return;
        }
        let bytes = |address: u64, len| {
            let start = std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
            std::ptr::slice_from_raw_parts_mut(if len == 0 { std::ptr::dangling_mut() } else { start }, len)
        };
        // SAFETY: a call's input is initialized, and nothing writes it meanwhile.
        let input = |call: &Call| unsafe { &*bytes(call.input, call.extents(rank, self.size).0) }.to_vec();
        match self.exchange.run(rank, calls.iter().map(|call| (*call, input(call))).collect(), &self.aborted)
        {
            Ok(outputs) => {
                for (call, output) in calls.iter().zip(outputs) {
                    let written = call.extents(rank, self.size).1;
                    // SAFETY: nothing else uses a call's output meanwhile.
                    unsafe { &mut *bytes(call.output, written) }.copy_from_slice(&output[..written]);
                }
            }
            Err(cause) => {
                self.failure.get_or_init(|| cause);
                while !self.aborted.load(Ordering::Acquire) {
                    std::thread::sleep(GLANCE);
                }
            }
        }
    }
}

// SAFETY: `Shared::run` touches a call's own extents alone, and holds the stream after a failure.
unsafe impl Connection for Ranks {
    unsafe fn launch(&self, calls: &[Call]) -> DriverResult {
        self.members.iter().enumerate().try_for_each(|(member, &rank)| {
            let calls: Vec<Call> = calls.iter().filter(|call| call.member == member).copied().collect();
            let (Some(&Call { stream, .. }), shared) = (calls.first(), self.shared.clone()) else {
                return Ok(());
            };
            // SAFETY: the caller vouches for the stream, on which the job runs in the calls' place.
            unsafe {
                Queue::from_raw(stream).run(move || {
                    shared.run(rank, &calls);
                    Ok(())
                })
            }
        })
    }

    fn health(&self) -> DriverResult {
        self.shared.failure.get().map_or(Ok(()), |cause| Err(failure(cause)))
    }

    fn abort(&self) -> bool {
        self.shared.aborted.store(true, Ordering::Release);
        self.members.iter().for_each(|&rank| self.shared.exchange.leave(rank, false));
        true
    }

    fn close(&self) {
        self.members.iter().for_each(|&rank| self.shared.exchange.leave(rank, true));
    }
}

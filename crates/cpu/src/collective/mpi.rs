//! Ranks in several processes, through Open MPI's non-blocking calls.
//!
//! MPI cannot take a call back. So it is given copies, and after an abort those are left to it, and it is
//! not called again.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyaccel_core::Launcher;
use anyaccel_core::driver::{Call, DataType, DriverError, DriverResult, Failure, Operation, Plan, Reduction};
use parking_lot::Mutex;

use super::{Exchange, arithmetic};

/// In Open MPI, every handle is the address of an object.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
struct Handle(usize);

type In = *const u8;
type Out = *mut u8;
type Request = *mut Handle;

#[link(name = "mpi")]
unsafe extern "C" {
    fn MPI_Initialized(flag: *mut c_int) -> c_int;
    fn MPI_Init_thread(argc: *mut c_int, argv: *mut c_void, required: c_int, provided: *mut c_int) -> c_int;
    fn MPI_Query_thread(provided: *mut c_int) -> c_int;
    fn MPI_Finalized(flag: *mut c_int) -> c_int;
    fn MPI_Finalize() -> c_int;
    fn MPI_Error_string(status: c_int, text: *mut c_char, len: *mut c_int) -> c_int;
    fn MPI_Comm_idup(_: Handle, copy: *mut Handle, _: Request) -> c_int;
    fn MPI_Comm_set_errhandler(_: Handle, handler: Handle) -> c_int;
    fn MPI_Comm_free(_: *mut Handle) -> c_int;
    fn MPI_Test(_: Request, done: *mut c_int, status: *mut c_void) -> c_int;
    fn MPI_Iallreduce(_: In, _: Out, count: c_int, kind: Handle, how: Handle, _: Handle, _: Request)
    -> c_int;
    fn MPI_Ireduce(
        _: In,
        _: Out,
        count: c_int,
        kind: Handle,
        how: Handle,
        root: c_int,
        _: Handle,
        _: Request,
    ) -> c_int;
    fn MPI_Ireduce_scatter_block(
        _: In,
        _: Out,
        count: c_int,
        kind: Handle,
        how: Handle,
        _: Handle,
        _: Request,
    ) -> c_int;
    fn MPI_Ibcast(_: Out, count: c_int, kind: Handle, root: c_int, _: Handle, _: Request) -> c_int;
    fn MPI_Iallgather(
        _: In,
        count: c_int,
        kind: Handle,
        _: Out,
        _: c_int,
        _: Handle,
        _: Handle,
        _: Request,
    ) -> c_int;
    fn MPI_Ialltoall(
        _: In,
        count: c_int,
        kind: Handle,
        _: Out,
        _: c_int,
        _: Handle,
        _: Handle,
        _: Request,
    ) -> c_int;
    fn MPI_Isend(_: In, count: c_int, kind: Handle, to: c_int, tag: c_int, _: Handle, _: Request) -> c_int;
    fn MPI_Irecv(_: Out, count: c_int, kind: Handle, from: c_int, tag: c_int, _: Handle, _: Request)
    -> c_int;
    fn atexit(handler: extern "C" fn()) -> c_int;
}

/// The handle of one of Open MPI's predefined objects.
macro_rules! predefined {
    ($symbol:ident) => {{
        unsafe extern "C" {
            static $symbol: u8;
        }
        Handle((&raw const $symbol).expose_provenance())
    }};
}

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), $function($($argument),*))
    };
}

const THREAD_SERIALIZED: c_int = 2;
const THREAD_MULTIPLE: c_int = 3;
const BROKEN: &str = "MPI cannot be used again after an abort; restart the job";

/// Its lock is held during every call into MPI.
static LIBRARY: Mutex<Library> = Mutex::new(Library { started: false, broken: false, communicators: 0 });

struct Library {
    started: bool,
    broken: bool,
    communicators: usize,
}

pub(super) fn check_launcher() -> DriverResult {
    if !Launcher::detect().is_ok_and(|job| job.is_some_and(|job| job.name == "openmpi")) {
        let what = "collectives between processes that Open MPI did not start; start the ranks with mpirun";
        return Err(DriverError::new(Failure::Unsupported, what));
    }
    if LIBRARY.lock().broken { Err(DriverError::new(Failure::Call, BROKEN)) } else { Ok(()) }
}

fn check(function: &str, status: c_int) -> Result<(), String> {
    if status == 0 {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; 1024], 0);
    // SAFETY: Open MPI's messages have at most 256 bytes.
    unsafe { MPI_Error_string(status, text.as_mut_ptr().cast(), &mut len) };
    Err(format!(
        "{function} failed: {}",
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy()
    ))
}

/// Finalizing waits for all ranks, so a process that ends in the middle of its work must not. Then `mpirun`
/// ends the job.
extern "C" fn finalize() {
    if LIBRARY.try_lock().is_some_and(|library| !library.broken && library.communicators == 0) {
        let mut finalized = 0;
        // SAFETY: MPI has started, and none of our calls is under way or can follow.
        unsafe {
            if MPI_Finalized(&mut finalized) == 0 && finalized == 0 {
                MPI_Finalize();
            }
        }
    }
}

impl Library {
    fn start(&mut self) -> Result<(), String> {
        let (mut by_others, mut provided) = (0, 0);
        // SAFETY: the pointers are to locals, and MPI may be started without arguments.
        unsafe {
            call!(MPI_Initialized(&mut by_others))?;
            if by_others == 0 {
                call!(MPI_Init_thread(null_mut(), null_mut(), THREAD_SERIALIZED, &mut provided))?;
                atexit(finalize);
            }
            call!(MPI_Query_thread(&mut provided))?;
        }
        self.started = provided >= if by_others == 0 { THREAD_SERIALIZED } else { THREAD_MULTIPLE };
        self.started.then_some(()).ok_or_else(|| "MPI must be started with MPI_THREAD_MULTIPLE".into())
    }
}

/// Runs `body` as the only caller of MPI. Any failure may leave requests behind, so it is the last.
fn enter<T>(body: impl FnOnce(&mut Library) -> Result<T, String>) -> Result<T, String> {
    let mut library = LIBRARY.lock();
    let outcome = if library.broken { Err(BROKEN.into()) } else { body(&mut library) };
    library.broken = outcome.is_err();
    outcome
}

/// Waits for a request. MPI makes progress on all others meanwhile.
fn complete(request: &mut Handle, give_up: impl Fn() -> bool) -> Result<(), String> {
    let (start, mut done) = (Instant::now(), 0);
    while done == 0 {
        enter(|_| {
            if give_up() {
                return Err("the other ranks did not answer in time".into());
            }
            // SAFETY: the request is live, and a null status is ignored.
            unsafe { call!(MPI_Test(request, &mut done, null_mut())) }
        })?;
        if start.elapsed() < Duration::from_millis(20) {
            std::thread::yield_now()
        } else {
            std::thread::sleep(Duration::from_micros(100))
        }
    }
    Ok(())
}

pub(super) struct Mpi {
    communicator: Handle,
    size: u32,
}

/// A call in MPI's hands. Its memory is in words, so that it is aligned for any type.
#[derive(Default)]
struct Started {
    request: Handle,
    input: Vec<u64>,
    output: Vec<u64>,
    output_bytes: usize,
}

impl Mpi {
    pub(super) fn join(plan: &Plan) -> Result<Self, String> {
        // MPI may write it until the request is complete, which may be never.
        let (communicator, mut request) = (Box::into_raw(Box::default()), Handle::default());
        enter(|library| {
            if !library.started {
                library.start()?;
            }
            // SAFETY: MPI has started, and both pointers are valid.
            unsafe { call!(MPI_Comm_idup(predefined!(ompi_mpi_comm_world), communicator, &mut request)) }
        })?;
        complete(&mut request, || Instant::now() >= plan.deadline)?;
        // SAFETY: it came from a box, and MPI is done with it.
        let communicator = *unsafe { Box::from_raw(communicator) };
        enter(|library| {
            library.communicators += 1;
            // SAFETY: the communicator is live.
            unsafe { call!(MPI_Comm_set_errhandler(communicator, predefined!(ompi_mpi_errors_return))) }
        })?;
        Ok(Self { communicator, size: plan.size })
    }

    fn start(&self, rank: u32, call: &Call, input: Vec<u8>, started: &mut Started) -> Result<(), String> {
        let (data_type, input) =
            if reduces(call) { arithmetic::widen(call.data_type, &input) } else { (call.data_type, input) };
        let kind = match data_type {
            DataType::I8 | DataType::U8 => predefined!(ompi_mpi_uint8_t),
            DataType::I32 => predefined!(ompi_mpi_int32_t),
            DataType::U32 => predefined!(ompi_mpi_uint32_t),
            DataType::I64 => predefined!(ompi_mpi_int64_t),
            DataType::U64 => predefined!(ompi_mpi_uint64_t),
            DataType::F32 => predefined!(ompi_mpi_float),
            DataType::F64 => predefined!(ompi_mpi_double),
            _ => predefined!(ompi_mpi_uint16_t),
        };
        let how = match call.reduction {
            Reduction::Product => predefined!(ompi_mpi_op_prod),
            Reduction::Min => predefined!(ompi_mpi_op_min),
            Reduction::Max => predefined!(ompi_mpi_op_max),
            _ => predefined!(ompi_mpi_op_sum),
        };
        let count =
            c_int::try_from(call.count).or(Err("MPI takes at most 2147483647 elements for each rank"))?;
        started.output_bytes = call.extents(rank, self.size).1 / call.data_type.size() * data_type.size();
        started.output = vec![0; started.output_bytes.div_ceil(8)];
        started.input = bytemuck::pod_collect_to_vec(&input);
        let (from, into) =
            (started.input.as_mut_ptr().cast::<u8>(), started.output.as_mut_ptr().cast::<u8>());
        let (other, ranks, request) = (call.other as c_int, self.communicator, &raw mut started.request);
        // SAFETY: the communicator is live. Both buffers have the lengths that the operation needs, and are
        // freed only once the request is complete.
        enter(|_| unsafe {
            match call.operation {
                Operation::AllReduce => call!(MPI_Iallreduce(from, into, count, kind, how, ranks, request)),
                Operation::Reduce => call!(MPI_Ireduce(from, into, count, kind, how, other, ranks, request)),
                Operation::ReduceScatter => {
                    call!(MPI_Ireduce_scatter_block(from, into, count, kind, how, ranks, request))
                }
                Operation::Broadcast => {
                    call!(MPI_Ibcast(
                        if rank == call.other { from } else { into },
                        count,
                        kind,
                        other,
                        ranks,
                        request
                    ))
                }
                Operation::AllGather => {
                    call!(MPI_Iallgather(from, count, kind, into, count, kind, ranks, request))
                }
                Operation::AllToAll => {
                    call!(MPI_Ialltoall(from, count, kind, into, count, kind, ranks, request))
                }
                Operation::Send => call!(MPI_Isend(from, count, kind, other, 0, ranks, request)),
                Operation::Receive => call!(MPI_Irecv(into, count, kind, other, 0, ranks, request)),
                unknown => Err(format!("MPI has no {unknown}")),
            }
        })
    }
}

fn reduces(call: &Call) -> bool {
    matches!(call.operation, Operation::AllReduce | Operation::Reduce | Operation::ReduceScatter)
}

impl Exchange for Mpi {
    fn run(
        &self,
        rank: u32,
        calls: Vec<(Call, Vec<u8>)>,
        aborted: &AtomicBool,
    ) -> Result<Vec<Vec<u8>>, String> {
        // Any early return leaves the buffers to MPI.
        let mut started = std::mem::ManuallyDrop::new(Vec::new());
        for (call, input) in calls {
            started.push((call, Started::default()));
            started.last_mut().map(|(_, started)| self.start(rank, &call, input, started)).transpose()?;
        }
        for (_, started) in started.iter_mut() {
            complete(&mut started.request, || aborted.load(Ordering::Acquire))?;
        }
        let outputs = std::mem::ManuallyDrop::into_inner(started).into_iter().map(|(call, started)| {
            let output = bytemuck::cast_slice(&started.output)[..started.output_bytes].to_vec();
            if reduces(&call) {
                arithmetic::finish(call.data_type, call.reduction, self.size, output)
            } else {
                output
            }
        });
        Ok(outputs.collect())
    }

    fn leave(&self, _rank: u32, finished: bool) {
        // After a failure the communicator is left as it is.
        let _ = enter(|library| {
            finished.then_some(()).ok_or(BROKEN)?;
            library.communicators -= 1;
            // SAFETY: the communicator is live and idle, and is not used again.
            unsafe { call!(MPI_Comm_free(&mut { self.communicator })) }
        });
    }
}

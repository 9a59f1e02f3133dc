//! Collectives through HCCL. It looks like NCCL, but its id, its constants and its abilities differ.
//!
//! A call that waits for a missing rank cannot be interrupted. So calls are made on a thread of their own,
//! which a deadline can leave behind.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyaccel_core::__private::Worker;
use anyaccel_core::driver::{
    Call, CollectiveDriver, CollectiveSupport, Connection, DataType, DriverError, DriverResult, Failure,
    LibraryReport, Operation, Plan, RawStream, Reduction,
};
use anyaccel_core::{Settings, function_table};
use parking_lot::Mutex;

use crate::device::HpuDevice;
use crate::table::Synapse;

const ID_BYTES: usize = 1024;
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId {
    bytes: [u8; ID_BYTES],
    len: usize,
}

/// An `hcclComm_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(usize);

function_table! {
    /// Buffers are `u64`, and followed by a count, a type, and then a reduction, a root or a peer.
    struct Hccl {
        required {
            fn hcclGetErrorString(c_int) -> *const c_char;
            fn hcclGetUniqueId(*mut UniqueId) -> c_int;
            fn hcclCommInitRank(*mut Handle, c_int, UniqueId, c_int) -> c_int;
            fn hcclCommGetAsyncError(Handle, *mut c_int) -> c_int;
            fn hcclCommAbort(Handle) -> c_int;
            fn hcclCommDestroy(Handle) -> c_int;
            fn hcclGroupStart() -> c_int;
            fn hcclGroupEnd() -> c_int;
            fn hcclAllReduce(u64, u64, usize, c_int, c_int, Handle, RawStream) -> c_int;
            fn hcclReduce(u64, u64, usize, c_int, c_int, c_int, Handle, RawStream) -> c_int;
            fn hcclReduceScatter(u64, u64, usize, c_int, c_int, Handle, RawStream) -> c_int;
            fn hcclBroadcast(u64, u64, usize, c_int, c_int, Handle, RawStream) -> c_int;
            fn hcclAllGather(u64, u64, usize, c_int, Handle, RawStream) -> c_int;
            fn hcclAlltoAll(u64, u64, usize, c_int, Handle, RawStream) -> c_int;
            fn hcclSend(u64, usize, c_int, c_int, Handle, RawStream) -> c_int;
            fn hcclRecv(u64, usize, c_int, c_int, Handle, RawStream) -> c_int;
        }
    }
}

macro_rules! call {
    ($api:ident.$function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}

fn failure(message: impl Into<String>) -> DriverError {
    DriverError::new(Failure::Call, message)
}

fn reduction(reduction: Reduction) -> DriverResult<c_int> {
    match reduction {
        Reduction::Sum => Ok(0),
        Reduction::Min => Ok(2),
        Reduction::Max => Ok(3),
        other => Err(DriverError::new(Failure::Unsupported, other.to_string())),
    }
}

fn data_type(data_type: DataType) -> DriverResult<c_int> {
    match data_type {
        DataType::I32 => Ok(2),
        DataType::U32 => Ok(3),
        DataType::F16 => Ok(6),
        DataType::F32 => Ok(7),
        DataType::Bf16 => Ok(9),
        other => Err(DriverError::new(Failure::Unsupported, other.to_string())),
    }
}

pub(crate) fn support() -> CollectiveSupport {
    CollectiveSupport::matching(|each| reduction(each).is_ok(), |each| data_type(each).is_ok())
}

impl Hccl {
    fn get(settings: &Settings) -> DriverResult<&'static Self> {
        static LOADED: OnceLock<(Option<Hccl>, LibraryReport)> = OnceLock::new();
        // SAFETY: SynapseAI's library exports HCCL, whose signatures the table declares.
        let (api, report) =
            LOADED.get_or_init(|| unsafe { Synapse::search().load(settings, |library| Self::load(library)) });
        api.as_ref().ok_or_else(|| failure(format!("collectives need HCCL: {}", report.failure())))
    }

    fn check(&self, function: &str, status: c_int) -> DriverResult {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string, or null.
        let text = unsafe { (self.hcclGetErrorString)(status).as_ref().map(|text| CStr::from_ptr(text)) };
        Err(failure(format!(
            "{function} failed with status {status} ({})",
            text.unwrap_or(c"unknown").to_string_lossy()
        )))
    }

    /// # Safety
    /// The handle is live and has `size` ranks. The calls' streams and extents are valid.
    unsafe fn queue(&self, handle: Handle, size: u32, calls: &[Call]) -> DriverResult {
        let one = |&Call { input, output, count, stream, operation, .. }: &Call, kind, how, other| {
            // SAFETY: passed on to the caller.
            unsafe {
                match operation {
                    Operation::AllReduce => {
                        call!(self.hcclAllReduce(input, output, count, kind, how, handle, stream))
                    }
                    Operation::Reduce => {
                        call!(self.hcclReduce(input, output, count, kind, how, other, handle, stream))
                    }
                    Operation::ReduceScatter => {
                        call!(self.hcclReduceScatter(input, output, count, kind, how, handle, stream))
                    }
                    Operation::Broadcast => {
                        call!(self.hcclBroadcast(input, output, count, kind, other, handle, stream))
                    }
                    Operation::AllGather => {
                        call!(self.hcclAllGather(input, output, count, kind, handle, stream))
                    }
                    // This one counts the whole buffer.
                    Operation::AllToAll => {
                        call!(self.hcclAlltoAll(input, output, count * size as usize, kind, handle, stream))
                    }
                    Operation::Send => call!(self.hcclSend(input, count, kind, other, handle, stream)),
                    Operation::Receive => call!(self.hcclRecv(output, count, kind, other, handle, stream)),
                    unknown => Err(DriverError::new(Failure::Unsupported, unknown.to_string())),
                }
            }
        };
        let queue = |call: &Call| {
            one(call, data_type(call.data_type)?, reduction(call.reduction)?, call.other as c_int)
        };
        if let [only] = calls {
            return queue(only);
        }
        // SAFETY: neither takes anything, and they are paired on one thread.
        unsafe {
            call!(self.hcclGroupStart())?;
            calls.iter().try_for_each(queue).and(call!(self.hcclGroupEnd()))
        }
    }
}

impl CollectiveDriver for HpuDevice {
    fn load(&self, _launched: bool, settings: &Settings) -> DriverResult {
        Hccl::get(settings).map(drop)
    }

    fn new_id(&self, settings: &Settings) -> DriverResult<Vec<u8>> {
        let (api, mut id) = (Hccl::get(settings)?, UniqueId { bytes: [0; ID_BYTES], len: 0 });
        // SAFETY: a card is acquired, and the pointer is to a local.
        unsafe { call!(api.hcclGetUniqueId(&mut id)) }?;
        Ok(id.bytes[..id.len.min(ID_BYTES)].to_vec())
    }

    fn connect(&self, plan: &Plan) -> DriverResult<Box<dyn Connection>> {
        let api = Hccl::get(plan.settings)?;
        let [member] = plan.members[..] else {
            return Err(DriverError::new(Failure::Unsupported, "several ranks in one process"));
        };
        let mut id = UniqueId { bytes: [0; ID_BYTES], len: plan.id.len() };
        let start =
            id.bytes.get_mut(..id.len).ok_or_else(|| failure("the id was not made by this backend"))?;
        start.copy_from_slice(&plan.id);
        let mut handle = Handle(0);
        // SAFETY: a card is acquired, the id's length is within it, and the pointer is to a local.
        unsafe { call!(api.hcclCommInitRank(&mut handle, plan.size as c_int, id, member.rank as c_int)) }?;
        Ok(Box::new(Communicator {
            api,
            size: plan.size,
            handle: Arc::new(Mutex::new(Some(handle))),
            caller: Worker::new("anyaccel-hccl"),
            aborting: AtomicBool::new(false),
        }))
    }
}

struct Communicator {
    api: &'static Hccl,
    size: u32,
    /// Its lock is held during every call on it.
    handle: Arc<Mutex<Option<Handle>>>,
    caller: Worker,
    aborting: AtomicBool,
}

// SAFETY: HCCL orders its work on the stream that it is given, and stays within a call's buffers.
unsafe impl Connection for Communicator {
    unsafe fn launch(&self, calls: &[Call]) -> DriverResult {
        let (api, size, handle, calls) = (self.api, self.size, self.handle.clone(), calls.to_vec());
        let (report, outcome) = mpsc::channel();
        let job = move || {
            if let Some(handle) = &*handle.lock() {
                // SAFETY: the handle is live, and the calls stay valid unless `abort` has taken it.
                let _ = report.send(unsafe { api.queue(*handle, size, &calls) });
            }
        };
        self.caller.run(job).map_err(|error| failure(error.to_string()))?;
        loop {
            match outcome.recv_timeout(PATIENCE) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) if !self.aborting.load(Ordering::Acquire) => {}
                Err(_) => return Err(failure("the communicator has ended")),
            }
        }
    }

    fn health(&self) -> DriverResult {
        let (api, handle, mut status) = (self.api, self.handle.try_lock(), 0);
        let Some(Some(handle)) = handle.as_deref() else { return Ok(()) };
        // SAFETY: the handle is live and locked, and the pointer is to a local.
        unsafe { call!(api.hcclCommGetAsyncError(*handle, &mut status)) }?;
        api.check("communication", status)
    }

    fn abort(&self) -> bool {
        self.aborting.store(true, Ordering::Release);
        let Some(mut handle) = self.handle.try_lock_for(PATIENCE) else { return false };
        // SAFETY: the handle is live, no call on it is under way, and it is forgotten.
        handle.take().map(|handle| unsafe { (self.api.hcclCommAbort)(handle) });
        true
    }

    fn close(&self) {
        // SAFETY: as in `abort`.
        self.handle.lock().take().map(|handle| unsafe { (self.api.hcclCommDestroy)(handle) });
    }
}

//! HCCL's functions. It looks like NCCL, but its id, its constants and its abilities differ.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use anyaccel_core::driver::{
    Call, CollectiveSupport, DataType, DriverError, DriverResult, Failure, LibraryReport, Operation,
    RawStream, Reduction,
};
use anyaccel_core::{Settings, function_table};

use crate::table::Synapse;

const ID_BYTES: usize = 1024;
const GROUP_LIMIT: usize = 1024;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId {
    bytes: [u8; ID_BYTES],
    len: usize,
}

/// An `hcclComm_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(usize);

function_table! {
    /// Buffers are `u64`, and followed by a count, a type, and then a reduction, a root or a peer.
    pub(super) struct Hccl {
        required {
            fn hcclGetErrorString(c_int) -> *const c_char;
            fn hcclGetUniqueId(*mut UniqueId) -> c_int;
            fn hcclCommInitRank(*mut Handle, c_int, UniqueId, c_int) -> c_int;
            fn hcclCommGetAsyncError(Handle, *mut c_int) -> c_int;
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

pub(super) fn failure(message: impl Into<String>) -> DriverError {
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
    let mut support =
        CollectiveSupport::matching(|each| reduction(each).is_ok(), |each| data_type(each).is_ok());
    support.group_limit = Some(GROUP_LIMIT);
    support
}

impl Hccl {
    pub(super) fn get(settings: &Settings) -> DriverResult<&'static Self> {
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
    /// A card is acquired.
    pub(super) unsafe fn new_id(&self) -> DriverResult<Vec<u8>> {
        let mut id = UniqueId { bytes: [0; ID_BYTES], len: 0 };
        // SAFETY: passed on to the caller; the pointer is to a local.
        unsafe { call!(self.hcclGetUniqueId(&mut id)) }?;
        Ok(id.bytes[..id.len.min(ID_BYTES)].to_vec())
    }

    /// Blocks until every rank has joined.
    ///
    /// # Safety
    /// A card is acquired.
    pub(super) unsafe fn join(&self, bytes: &[u8], rank: u32, size: u32) -> DriverResult<Handle> {
        let (mut id, mut handle) = (UniqueId { bytes: [0; ID_BYTES], len: bytes.len() }, Handle(0));
        let start =
            id.bytes.get_mut(..id.len).ok_or_else(|| failure("the id was not made by this backend"))?;
        start.copy_from_slice(bytes);
        // SAFETY: passed on to the caller; the id's length is within it, and the pointer is to a local.
        unsafe { call!(self.hcclCommInitRank(&mut handle, size as c_int, id, rank as c_int)) }
            .map(|()| handle)
    }

    /// # Safety
    /// The handle is live and not in use.
    pub(super) unsafe fn health(&self, handle: Handle) -> DriverResult {
        let mut status = 0;
        // SAFETY: passed on to the caller; the pointer is to a local.
        unsafe { call!(self.hcclCommGetAsyncError(handle, &mut status)) }?;
        self.check("communication", status)
    }

    /// # Safety
    /// The handle is live and has `size` ranks. The stream, which replaces the calls' own, and their extents are valid.
    pub(super) unsafe fn queue(
        &self,
        handle: Handle,
        size: u32,
        stream: RawStream,
        calls: &[Call],
    ) -> DriverResult {
        let one = |&Call { input, output, count, operation, .. }: &Call, kind, how, other| {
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

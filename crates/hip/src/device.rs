//! One open GPU, as far as HIP differs from CUDA.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, Ordering};

use anyaccel_core::Settings;
use anyaccel_core::driver::{Compiler, DeviceTraits, DriverError, DriverResult, Failure, Launch, Rows};
use anyaccel_gpu::{
    Calls, Failed, FunctionLimit, Gpu, Graphs, LazyCompiler, Nccl, Outcome, PropertyCodes, Vendor, call,
    named, values_of,
};

use crate::compiler::Target;
use crate::library::Api;
use crate::listing::architecture;
use crate::search::search;
use crate::table::{self, Table};

/// Whether we have opened device 0.
static FIRST_IS_OPEN: AtomicBool = AtomicBool::new(false);

pub(crate) struct Hip {
    api: Api,
    ordinal: c_int,
    target: String,
    compiler: LazyCompiler<Target>,
    settings: Settings,
}

impl Hip {
    /// Opens a device of the runtime that was loaded from `runtime`.
    pub fn open(api: Api, runtime: &str, index: u32, settings: &Settings) -> DriverResult<Gpu<Self>> {
        let ordinal = index.try_into().unwrap_or(-1);
        let target = api.target(ordinal).map_err(|failed| api.error(failed))?.unwrap_or_default();
        FIRST_IS_OPEN.fetch_or(ordinal == 0, Ordering::Relaxed);
        let compiler =
            Target { settings: settings.clone(), api, runtime: runtime.into(), name: target.clone() };
        let hip =
            Self { api, ordinal, target, settings: settings.clone(), compiler: LazyCompiler::new(compiler) };
        // SAFETY: the calls are those of the runtime that has the device.
        unsafe { Gpu::new(hip, calls(&api.table)) }
    }

    /// Whether foreign code has memory or streams on device 0.
    fn first_is_active(&self) -> bool {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the pointers are to locals.
        let status = self
            .api
            .table
            .hipDevicePrimaryCtxGetState
            .map(|read| unsafe { read(0, &mut flags, &mut active) });
        status.is_some_and(|status| self.api.succeeded(status)) && active != 0
    }
}

// SAFETY: `tests/support/hip-abi` checks the types and constants against AMD's headers.
unsafe impl Vendor for Hip {
    type Stream = c_void;
    type Event = c_void;
    type Module = c_void;
    type Function = c_void;
    type Graph = c_void;
    type Node = c_void;
    type Executable = c_void;
    type Address = *mut c_void;
    type Context = c_int;
    type DeviceAttribute = c_int;
    type FunctionAttribute = c_int;
    type CaptureMode = c_int;

    const BLAS: &str = "hipBLASLt";
    /// Each priority has four hardware queues, and a stream takes milliseconds to create.
    const POOL_SIZE: usize = 4;
    const RELAXED_CAPTURE: c_int = table::CAPTURE_RELAXED;
    const MOST_BLOCKS: [c_int; 3] = table::MAX_GRID_DIM;
    const MOST_THREADS: [c_int; 3] = table::MAX_BLOCK_DIM;
    const MOST_SHARED: c_int = table::MAX_SHARED_MEMORY_PER_BLOCK;
    const PROPERTIES: PropertyCodes<c_int> = PropertyCodes {
        processors: table::MULTIPROCESSOR_COUNT,
        warp_size: table::WARP_SIZE,
        cache_bytes: table::L2_CACHE_SIZE,
        cooperative_launch: table::COOPERATIVE_LAUNCH,
    };
    const FUNCTION_LIMIT: FunctionLimit<c_int> =
        FunctionLimit { threads: table::FUNCTION_MAX_THREADS, static_shared: table::FUNCTION_SHARED_BYTES };
    const MOST_THREADS_PER_AXIS: u64 = u32::MAX as u64;
    const WAITS_HOLD_LOCKS: bool = true;
    /// Ending a capture recurses from each stream into those that waited for it.
    const CIRCULAR_WAITS: bool = false;
    const BLAS_HAS_GAPS: bool = true;
    const BLAS_HANDLES_SYNCHRONIZE: bool = true;
    /// Before 6.3 it is taken for a pointer.
    const KNOWS_LEGACY_STREAM: bool = false;

    fn address(number: u64) -> *mut c_void {
        with_exposed_provenance_mut(number as usize)
    }

    fn number(address: *mut c_void) -> u64 {
        address.expose_provenance() as u64
    }

    fn ordinal(&self) -> c_int {
        self.ordinal
    }

    fn context(&self) -> c_int {
        self.ordinal
    }

    fn raw_context(&self) -> usize {
        self.ordinal as usize
    }

    #[inline]
    fn current(&self) -> Outcome<c_int> {
        let mut ordinal = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.api.table, hipGetDevice(&mut ordinal)) }.map(|()| ordinal)
    }

    /// A thread that has chosen no device reports device 0, which must stay untouched if nobody uses it.
    fn is_chosen(&self, ordinal: c_int) -> bool {
        ordinal != 0 || FIRST_IS_OPEN.load(Ordering::Relaxed) || self.first_is_active()
    }

    fn error(&self, failed: Failed) -> DriverError {
        self.api.error(failed)
    }

    fn forget_failure(&self) {
        self.api.forget_failure();
    }

    fn graphs(&self) -> Graphs {
        self.api.graphs()
    }

    /// Both put them into the kernel's one object, which before 6.3 only a launch locks.
    fn graphs_race_with_launches(&self) -> bool {
        self.api.version < Some((6, 3))
    }

    unsafe fn owns(&self, stream: *mut c_void) -> Outcome<bool> {
        // SAFETY: the caller vouches for the stream.
        Ok(unsafe { (self.api.table.hipGetStreamDeviceId)(stream) } == self.ordinal)
    }

    unsafe fn copy_rows(&self, stream: *mut c_void, dst: u64, src: u64, rows: Rows) -> Outcome {
        let (dst, src, kind) = (Self::address(dst), Self::address(src), table::DEVICE_TO_DEVICE);
        let Rows { width, count, dst_pitch, src_pitch, .. } = rows;
        // SAFETY: the caller vouches for the stream and every row.
        unsafe {
            call!(
                self.api.table,
                hipMemcpy2DAsync(dst, dst_pitch, src, src_pitch, width, count, kind, stream)
            )
        }
    }

    unsafe fn dependents(&self, node: *mut c_void, found: *mut *mut c_void, count: &mut usize) -> Outcome {
        // SAFETY: the caller vouches for the node and the room.
        unsafe { call!(self.api.table, hipGraphNodeGetDependentNodes(node, found, count)) }
    }

    unsafe fn add_copy(
        &self,
        graph: *mut c_void,
        before: &[*mut c_void],
        dst: u64,
        src: u64,
        bytes: usize,
    ) -> Outcome<*mut c_void> {
        let (dst, src, kind) = (Self::address(dst), Self::address(src), table::DEVICE_TO_DEVICE);
        let (mut node, count) = (null_mut(), before.len());
        // SAFETY: the caller vouches for the handles and the ranges.
        unsafe {
            call!(
                self.api.table,
                hipGraphAddMemcpyNode1D(&mut node, graph, before.as_ptr(), count, dst, src, bytes, kind)
            )
        }
        .map(|()| node)
    }

    fn load_blas(&self) -> Result<anyaccel_gpu::Lt, String> {
        crate::blas::load_for(architecture(&self.target), &self.api, &self.settings)
    }

    /// Nothing but such a call tells whether a stream of the process is capturing.
    fn allows_synchronous_calls(&self) -> bool {
        // SAFETY: it fills nothing.
        self.api.succeeded(unsafe { (self.api.table.hipMemsetD8)(null_mut(), 0, 0) })
    }

    fn nccl() -> &'static Nccl {
        // SAFETY: these are RCCL's files.
        static RCCL: Nccl = unsafe { Nccl::new(|| search("RCCL", &["librccl.so.1", "librccl.so"])) };
        &RCCL
    }

    unsafe fn launch_cooperatively(&self, stream: *mut c_void, launch: &Launch<'_>) -> Outcome<DriverResult> {
        let mut capturing = 0;
        // SAFETY: the caller vouches for the stream, and the pointer is to a local.
        unsafe { call!(self.api.table, hipStreamIsCapturing(stream, &mut capturing)) }?;
        // A runtime that cannot capture one runs it at once.
        let Some(call) = self.api.table.hipModuleLaunchCooperativeKernel.filter(|_| capturing == 0) else {
            return Ok(Err(DriverError::new(Failure::Unsupported, "cooperative launches in a graph")));
        };
        let ([x, y, z], [width, height, depth]) = (launch.blocks, launch.threads);
        let (function, shared) = (launch.function.as_ptr(), launch.shared_bytes);
        // SAFETY: the caller vouches for the handles and the values, which the runtime only reads.
        let status =
            unsafe { call(function, x, y, z, width, height, depth, shared, stream, values_of(launch)) };
        Failed::check("hipModuleLaunchCooperativeKernel", status).map(Ok)
    }

    fn complete(&self, properties: &mut DeviceTraits) {
        let is =
            |families: &[&str]| families.iter().any(|family| architecture(&self.target).starts_with(family));
        properties.bf16 = is(&["gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"]);
        properties.blocking_variable = Some("HIP_LAUNCH_BLOCKING");
        properties.tf32 = is(&["gfx94"]);
        properties.fp8 = is(&["gfx94", "gfx95", "gfx12"]);
        properties.cooperative_launch &= self.api.table.hipModuleLaunchCooperativeKernel.is_some();
    }

    fn compiler(&self) -> &dyn Compiler {
        &self.compiler
    }
}

fn calls(table: &Table) -> Calls<Hip> {
    Calls {
        priority_range: named!(table.hipDeviceGetStreamPriorityRange),
        create_stream: named!(table.hipStreamCreateWithPriority),
        stream_priority: named!(table.hipStreamGetPriority),
        query_stream: named!(table.hipStreamQuery),
        synchronize_stream: named!(table.hipStreamSynchronize),
        wait_event: named!(table.hipStreamWaitEvent),
        create_event: named!(table.hipEventCreateWithFlags),
        destroy_event: named!(table.hipEventDestroy),
        record_event: named!(table.hipEventRecord),
        query_event: named!(table.hipEventQuery),
        synchronize_event: named!(table.hipEventSynchronize),
        elapsed: named!(table.hipEventElapsedTime),
        memory_info: named!(table.hipMemGetInfo),
        allocate: named!(table.hipMalloc),
        free: named!(table.hipFree),
        allocate_pinned: named!(table.hipHostMalloc),
        free_pinned: named!(table.hipHostFree),
        upload: named!(table.hipMemcpyHtoDAsync),
        download: named!(table.hipMemcpyDtoHAsync),
        copy: named!(table.hipMemcpyDtoDAsync),
        fill_8: named!(table.hipMemsetD8Async),
        fill_16: named!(table.hipMemsetD16Async),
        fill_32: named!(table.hipMemsetD32Async),
        can_access_peer: named!(table.hipDeviceCanAccessPeer),
        enable_peer: named!(table.hipDeviceEnablePeerAccess),
        copy_peer: named!(table.hipMemcpyPeerAsync),
        device_attribute: named!(table.hipDeviceGetAttribute),
        load_module: named!(table.hipModuleLoadData),
        unload_module: named!(table.hipModuleUnload),
        function: named!(table.hipModuleGetFunction),
        function_attribute: named!(table.hipFuncGetAttribute),
        occupancy: named!(table.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor),
        launch: named!(table.hipModuleLaunchKernel),
        exchange_capture_mode: named!(table.hipThreadExchangeStreamCaptureMode),
        begin_capture: named!(table.hipStreamBeginCapture),
        end_capture: named!(table.hipStreamEndCapture),
        capture_info: named!(table.hipStreamGetCaptureInfo_v2),
        add_dependencies: named!(table.hipGraphAddDependencies),
        instantiate: named!(table.hipGraphInstantiateWithFlags),
        destroy_graph: named!(table.hipGraphDestroy),
        launch_executable: named!(table.hipGraphLaunch),
        destroy_executable: named!(table.hipGraphExecDestroy),
        set_context: named!(table.hipSetDevice),
    }
}

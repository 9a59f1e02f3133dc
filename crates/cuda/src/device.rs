//! One open GPU, as far as CUDA differs from HIP.

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use anyaccel_core::Settings;
use anyaccel_core::driver::{Compiler, DeviceTraits, DriverError, DriverResult, Launch, Rows, Search};
use anyaccel_gpu::{
    Calls, Failed, FunctionLimit, Gpu, LazyCompiler, Nccl, Outcome, PropertyCodes, Vendor, call, named,
    values_of,
};
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUfunction, CUgraph, CUgraphNode, CUpointer_attribute, CUstream,
};

use crate::compiler::{Architecture, Target};
use crate::library::Api;
use crate::table::{EdgeData, Table};

/// The driver copies this much ordinary memory into its command queue, rather than waiting for the stream.
const INLINE_LIMIT: usize = 64 << 10;

pub(crate) struct Cuda {
    api: Api,
    device: CUdevice,
    /// The primary context, which is retained for good.
    context: CUcontext,
    architecture: c_int,
    compiler: LazyCompiler<Target>,
    settings: Settings,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Cuda {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cuda {}

impl Cuda {
    /// Opens a device of a driver that has started.
    pub fn open(api: Api, index: u32, settings: &Settings) -> DriverResult<Gpu<Self>> {
        let retain = || {
            let device = api.device(index.try_into().unwrap_or(-1))?;
            let (architecture, mut context) = (api.architecture(device)?, null_mut());
            // SAFETY: the pointer is to a local.
            unsafe { call!(api.table, cuDevicePrimaryCtxRetain(&mut context, device)) }?;
            let target = Target {
                settings: settings.clone(),
                driver: api.version,
                architecture: Architecture::OfDevice(architecture),
            };
            Ok(Self {
                api,
                device,
                context,
                architecture,
                settings: settings.clone(),
                compiler: LazyCompiler::new(target),
            })
        };
        let cuda = retain().map_err(|failed| api.error(failed))?;
        let mapping = api.mapping.filter(|_| settings.virtual_memory != Some(false));
        // SAFETY: the calls are those of the driver that made the context.
        unsafe {
            Gpu::new(cuda, calls(&api.table))?.with_virtual_memory(
                mapping,
                CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
                CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
            )
        }
    }
}

// SAFETY: the types and constants are cudarc's.
unsafe impl Vendor for Cuda {
    type Stream = sys::CUstream_st;
    type Event = sys::CUevent_st;
    type Module = sys::CUmod_st;
    type Function = sys::CUfunc_st;
    type Graph = sys::CUgraph_st;
    type Node = sys::CUgraphNode_st;
    type Executable = sys::CUgraphExec_st;
    type Address = sys::CUdeviceptr;
    type Context = CUcontext;
    type DeviceAttribute = sys::CUdevice_attribute;
    type FunctionAttribute = sys::CUfunction_attribute;
    type CaptureMode = sys::CUstreamCaptureMode;

    const BLAS: &str = "cuBLASLt";
    const POOL_SIZE: usize = 32;
    const NULL_STREAM_EXCLUDES: bool = true;
    const RELAXED_CAPTURE: Self::CaptureMode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    const MOST_BLOCKS: [Self::DeviceAttribute; 3] = [
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
    ];
    const MOST_THREADS: [Self::DeviceAttribute; 3] = [
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
    ];
    const MOST_SHARED: Self::DeviceAttribute = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    const PROPERTIES: PropertyCodes<Self::DeviceAttribute> = PropertyCodes {
        processors: CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        warp_size: CU_DEVICE_ATTRIBUTE_WARP_SIZE,
        cache_bytes: CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
        cooperative_launch: CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH,
    };
    const FUNCTION_LIMIT: FunctionLimit<Self::FunctionAttribute> = FunctionLimit {
        threads: CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        static_shared: CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
    };

    fn address(number: u64) -> u64 {
        number
    }

    fn number(address: u64) -> u64 {
        address
    }

    fn ordinal(&self) -> c_int {
        self.device
    }

    fn context(&self) -> CUcontext {
        self.context
    }

    fn raw_context(&self) -> usize {
        self.context.expose_provenance()
    }

    #[inline]
    fn current(&self) -> Outcome<CUcontext> {
        let mut context = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.api.table, cuCtxGetCurrent(&mut context)) }.map(|()| context)
    }

    fn is_chosen(&self, context: CUcontext) -> bool {
        !context.is_null()
    }

    fn error(&self, failed: Failed) -> DriverError {
        self.api.error(failed)
    }

    unsafe fn owns(&self, stream: CUstream) -> Outcome<bool> {
        let mut context = null_mut();
        // SAFETY: the caller vouches for the stream, and the pointer is to a local.
        unsafe { call!(self.api.table, cuStreamGetCtx(stream, &mut context)) }?;
        Ok(context == self.context)
    }

    unsafe fn uploads_inline(&self, source: &[u8]) -> Outcome<bool> {
        if source.len() > INLINE_LIMIT {
            return Ok(false);
        }
        // Memory that the driver knows, pinned or managed, is read only when the copy runs.
        let (mut attribute, mut kind) = (CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
        let (mut out, address) = ((&raw mut kind).cast(), source.as_ptr().addr() as u64);
        // SAFETY: this attribute has 32 bits, and the call takes any address.
        unsafe { call!(self.api.table, cuPointerGetAttributes(1, &mut attribute, &mut out, address)) }?;
        Ok(kind == 0)
    }

    unsafe fn copy_rows(&self, stream: CUstream, dst: u64, src: u64, rows: Rows) -> Outcome {
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: null(),
            srcDevice: src,
            srcArray: null_mut(),
            srcPitch: rows.src_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: dst,
            dstArray: null_mut(),
            dstPitch: rows.dst_pitch,
            WidthInBytes: rows.width,
            Height: rows.count,
        };
        // SAFETY: the caller vouches for the stream and every row.
        unsafe { call!(self.api.table, cuMemcpy2DAsync_v2(&copy, stream)) }
    }

    unsafe fn dependents(&self, node: CUgraphNode, found: *mut CUgraphNode, count: &mut usize) -> Outcome {
        // The older call refuses a node whose edges have data, as those between cuBLAS's kernels can.
        let Some(with_edges) = self.api.table.cuGraphNodeGetDependentNodes_v2 else {
            // SAFETY: the caller vouches for the node and the room.
            return unsafe { call!(self.api.table, cuGraphNodeGetDependentNodes(node, found, count)) };
        };
        let mut edges = vec![EdgeData::default(); *count];
        let edges = if found.is_null() { null_mut() } else { edges.as_mut_ptr() };
        // SAFETY: as above, and there is room for as many edges.
        Failed::check("cuGraphNodeGetDependentNodes_v2", unsafe { with_edges(node, found, edges, count) })
    }

    unsafe fn add_copy(
        &self,
        graph: CUgraph,
        before: &[CUgraphNode],
        dst: u64,
        src: u64,
        bytes: usize,
    ) -> Outcome<CUgraphNode> {
        let copy = sys::CUDA_MEMCPY3D {
            srcXInBytes: 0,
            srcY: 0,
            srcZ: 0,
            srcLOD: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: null(),
            srcDevice: src,
            srcArray: null_mut(),
            reserved0: null_mut(),
            srcPitch: 0,
            srcHeight: 0,
            dstXInBytes: 0,
            dstY: 0,
            dstZ: 0,
            dstLOD: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: dst,
            dstArray: null_mut(),
            reserved1: null_mut(),
            dstPitch: 0,
            dstHeight: 0,
            WidthInBytes: bytes,
            Height: 1,
            Depth: 1,
        };
        let (mut node, count) = (null_mut(), before.len());
        // SAFETY: the caller vouches for the handles and the ranges.
        unsafe {
            call!(
                self.api.table,
                cuGraphAddMemcpyNode(&mut node, graph, before.as_ptr(), count, &copy, self.context)
            )
        }
        .map(|()| node)
    }

    unsafe fn allow_shared(&self, function: CUfunction, bytes: c_int) -> Outcome {
        let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the caller vouches for the function.
        unsafe { call!(self.api.table, cuFuncSetAttribute(function, attribute, bytes)) }
    }

    fn load_blas(&self) -> Result<anyaccel_gpu::Lt, String> {
        let (lt, report) = crate::blas::load(&self.settings, self.api.version, self.architecture);
        lt.ok_or_else(|| report.failure())
    }

    fn nccl() -> &'static Nccl {
        // SAFETY: these are NCCL's files.
        static NCCL: Nccl = unsafe {
            Nccl::new(|| {
                Search::new("NCCL", ["libnccl.so.2", "libnccl.so"]).folders(crate::compiler::folders())
            })
        };
        &NCCL
    }

    unsafe fn parameter_sizes(&self, function: CUfunction) -> Outcome<Option<Vec<usize>>> {
        let (Some(describe), mut sizes) = (self.api.table.cuFuncGetParamInfo, Vec::new()) else {
            return Ok(None);
        };
        loop {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the caller vouches for the function, and the pointers are to locals.
            let mut ask = || unsafe { describe(function, sizes.len(), &mut offset, &mut size) };
            // Only this status tells their number, so it is asked for twice, in case it meant something else.
            match Some(ask()).filter(|&status| status != Failed::INVALID_VALUE).unwrap_or_else(ask) {
                0 => sizes.push(size),
                Failed::INVALID_VALUE => return Ok(Some(sizes)),
                _ => return Ok(None),
            }
        }
    }

    unsafe fn launch_cooperatively(&self, stream: CUstream, launch: &Launch<'_>) -> Outcome<DriverResult> {
        let ([x, y, z], [width, height, depth]) = (launch.blocks, launch.threads);
        let (function, shared, values) = (launch.function.as_ptr(), launch.shared_bytes, values_of(launch));
        // SAFETY: the caller vouches for the handles and the values, which the driver only reads.
        unsafe {
            call!(
                self.api.table,
                cuLaunchCooperativeKernel(function, x, y, z, width, height, depth, shared, stream, values)
            )
        }
        .map(Ok)
    }

    fn complete(&self, properties: &mut DeviceTraits) {
        (properties.bf16, properties.tf32) = (self.architecture >= 80, self.architecture >= 80);
        properties.fp8 = self.architecture >= 89;
        properties.blocking_variable = Some("CUDA_LAUNCH_BLOCKING");
        // compute-sanitizer sets this for the program that it starts.
        properties.is_under_memory_checker = std::env::var_os("NV_SANITIZER_INJECTION_PORT_BASE").is_some();
    }

    fn compiler(&self) -> &dyn Compiler {
        &self.compiler
    }
}

fn calls(table: &Table) -> Calls<Cuda> {
    Calls {
        priority_range: named!(table.cuCtxGetStreamPriorityRange),
        create_stream: named!(table.cuStreamCreateWithPriority),
        stream_priority: named!(table.cuStreamGetPriority),
        query_stream: named!(table.cuStreamQuery),
        synchronize_stream: named!(table.cuStreamSynchronize),
        wait_event: named!(table.cuStreamWaitEvent),
        create_event: named!(table.cuEventCreate),
        destroy_event: named!(table.cuEventDestroy_v2),
        record_event: named!(table.cuEventRecord),
        query_event: named!(table.cuEventQuery),
        synchronize_event: named!(table.cuEventSynchronize),
        elapsed: named!(table.cuEventElapsedTime),
        memory_info: named!(table.cuMemGetInfo_v2),
        allocate: named!(table.cuMemAlloc_v2),
        free: named!(table.cuMemFree_v2),
        allocate_pinned: named!(table.cuMemHostAlloc),
        free_pinned: named!(table.cuMemFreeHost),
        upload: named!(table.cuMemcpyHtoDAsync_v2),
        download: named!(table.cuMemcpyDtoHAsync_v2),
        copy: named!(table.cuMemcpyDtoDAsync_v2),
        fill_8: named!(table.cuMemsetD8Async),
        fill_16: named!(table.cuMemsetD16Async),
        fill_32: named!(table.cuMemsetD32Async),
        can_access_peer: named!(table.cuDeviceCanAccessPeer),
        enable_peer: named!(table.cuCtxEnablePeerAccess),
        copy_peer: named!(table.cuMemcpyPeerAsync),
        device_attribute: named!(table.cuDeviceGetAttribute),
        load_module: named!(table.cuModuleLoadData),
        unload_module: named!(table.cuModuleUnload),
        function: named!(table.cuModuleGetFunction),
        function_attribute: named!(table.cuFuncGetAttribute),
        occupancy: named!(table.cuOccupancyMaxActiveBlocksPerMultiprocessor),
        launch: named!(table.cuLaunchKernel),
        exchange_capture_mode: named!(table.cuThreadExchangeStreamCaptureMode),
        begin_capture: named!(table.cuStreamBeginCapture_v2),
        end_capture: named!(table.cuStreamEndCapture),
        capture_info: named!(table.cuStreamGetCaptureInfo_v2),
        add_dependencies: named!(table.cuGraphAddDependencies),
        instantiate: named!(table.cuGraphInstantiateWithFlags),
        destroy_graph: named!(table.cuGraphDestroy),
        launch_executable: named!(table.cuGraphLaunch),
        destroy_executable: named!(table.cuGraphExecDestroy),
        set_context: named!(table.cuCtxSetCurrent),
    }
}

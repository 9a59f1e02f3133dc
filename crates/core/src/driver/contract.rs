//! The traits that a backend implements.

use std::any::Any;
use std::time::Duration;

use super::{
    Availability, Capabilities, CollectiveDriver, Compiler, CopyKind, DeviceInfo, DeviceState, DeviceTraits,
    Diagnosis, DriverError, DriverResult, Failure, Launch, LaunchLimits, MemoryInfo, RawEvent, RawFunction,
    RawModule, RawStream, Rows,
};
use crate::Settings;

/// Finds a vendor's devices and opens them. Building one loads nothing, and only
/// [`open`](Self::open) may create a context or acquire a card.
///
/// # Safety
/// Core passes events, pinned memory and peers between the devices of one driver. So all that `open` gives must
/// accept each other's.
pub unsafe trait Driver: Send + Sync + 'static {
    /// The name in `name:0`: lower-case ASCII that starts and ends with a letter.
    fn name(&self) -> &'static str;

    /// What the backend can do.
    fn capabilities(&self) -> Capabilities;

    /// Takes from `wanted` what a listed device cannot do with the libraries at hand, and gives the reasons. It may
    /// load those that `wanted` asks about.
    fn narrow(&self, _device: &DeviceInfo, _wanted: &mut Capabilities, _settings: &Settings) -> Vec<String> {
        Vec::new()
    }

    /// Whether [`devices`](Self::devices) would list at least one device.
    fn availability(&self, settings: &Settings) -> Availability;

    /// The visible devices, by index. Called often: cache what cannot change.
    fn devices(&self, settings: &Settings) -> DriverResult<Vec<DeviceInfo>>;

    /// Opens a listed device. Core keeps the first success for the life of the process.
    fn open(&self, index: u32, settings: &Settings) -> DriverResult<Box<dyn DeviceDriver>>;

    /// The visibility variables that are set, for messages and `anyaccel doctor`.
    fn visibility(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// The index that the vendor's own variables give this process, such as `HLS_MODULE_ID`.
    fn assigned_index(&self, _settings: &Settings) -> DriverResult<Option<u32>> {
        Ok(None)
    }

    /// The condition of a listed device, found without opening it. Core adds its NUMA node from sysfs.
    fn state(&self, _device: &DeviceInfo, _settings: &Settings) -> DeviceState {
        DeviceState::default()
    }

    /// Whether the vendor's own interconnect joins two listed devices, if that is known.
    fn has_direct_link(&self, _from: &DeviceInfo, _to: &DeviceInfo, _settings: &Settings) -> Option<bool> {
        None
    }

    /// A compiler for an architecture such as `sm_90`, which needs no device.
    fn compiler(&self, _architecture: &str, _settings: &Settings) -> DriverResult<Box<dyn Compiler>> {
        Err(DriverError::new(Failure::Unsupported, "compiling without a device"))
    }

    /// The folders in which the vendor's installers and Python packages put its libraries.
    fn library_folders(&self) -> Vec<std::path::PathBuf> {
        Vec::new()
    }

    /// Opens a named range in the vendor's profiler, and gives its id if one is listening.
    fn begin_range(&self, _name: &std::ffi::CStr, _settings: &Settings) -> Option<u64> {
        None
    }

    /// Ends a range, on any thread.
    fn end_range(&self, _id: u64) {}

    /// Everything that helps a person to get the backend working.
    fn diagnose(&self, _settings: &Settings) -> Diagnosis {
        Diagnosis::default()
    }
}

/// Works on one open device, through raw handles.
///
/// # Safety
/// Core's safe interface is sound only if all of this holds:
///
/// - Work on one stream runs in the order in which it was queued. Streams are otherwise independent.
/// - An event completes once all that was queued on its stream before its latest record has run. A
///   wait is for the record made before it, whatever happens to the event afterwards.
/// - Every method may be called from any thread, and from several at once, also on one stream. None
///   relies on a thread's current device, leaves a different one current, or touches another device.
/// - Device and host memory is aligned to 128 bytes, and initialized if the host can address it.
/// - After a [`Failure::Fatal`](super::Failure::Fatal), no copy touches host memory any more.
///
/// # Safety of the methods
/// Callers pass only live handles that this device created or the user adopted, and address ranges
/// that lie in live allocations, do not overlap, are not empty, and stay allocated until the work has run.
#[allow(clippy::missing_safety_doc, reason = "stated once, above")]
pub unsafe trait DeviceDriver: Any + Send + Sync {
    /// Its fixed properties. Read once.
    fn traits(&self) -> DeviceTraits;

    /// Makes this the vendor's current device on this thread, for foreign code.
    fn make_current(&self) -> DriverResult {
        Ok(())
    }

    /// The vendor's handle of the device: a `CUcontext`, a HIP ordinal or a `synDeviceId`.
    fn raw_device(&self) -> usize {
        0
    }

    /// The vendor's null stream, or the only queue of a backend without streams.
    fn default_stream(&self) -> RawStream;

    /// Creates a stream that does not wait for the default one. `priority` is within the device's range.
    /// Never called on a backend without streams. Core recycles streams and never destroys one.
    fn create_stream(&self, priority: i32) -> DriverResult<RawStream>;

    /// Checks that a foreign stream can be used on this device from any thread, and gives its priority.
    unsafe fn inspect_stream(&self, _stream: RawStream) -> DriverResult<i32> {
        Ok(0)
    }

    /// Whether all work on the stream has run.
    unsafe fn query_stream(&self, stream: RawStream) -> DriverResult<bool>;

    /// Blocks until the work queued on the stream so far has run.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult;

    /// Creates an event. Core records it many times.
    fn create_event(&self, timed: bool) -> DriverResult<RawEvent>;

    /// Destroys an event. Records and waits that are already queued stay in force.
    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult;

    /// Queues a record of the event.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> DriverResult;

    /// Makes the stream wait for a recorded event, which may be of another device of this backend.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult;

    /// Whether a recorded event is complete.
    unsafe fn query_event(&self, event: RawEvent) -> DriverResult<bool>;

    /// Blocks until a recorded event is complete.
    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult;

    /// The time between two complete, timed events; zero if `end` came first.
    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> DriverResult<Duration>;

    /// Free and total memory.
    fn memory_info(&self) -> DriverResult<MemoryInfo>;

    /// Allocates device memory and returns its address. Core caches it and hands out parts.
    fn allocate(&self, bytes: usize) -> DriverResult<u64>;

    /// Frees a whole allocation that no queued work uses. It may wait for the device.
    unsafe fn free(&self, address: u64, bytes: usize) -> DriverResult;

    /// Allocates host memory that every device of this backend can copy without blocking, and that kernels can reach
    /// at the same address, as far as [`DeviceTraits::shares_pinned`] says. Core initializes it.
    fn allocate_pinned(&self, bytes: usize) -> DriverResult<*mut u8>;

    /// Frees pinned memory that no queued work uses. It may wait for the device.
    unsafe fn free_pinned(&self, address: *mut u8, bytes: usize) -> DriverResult;

    /// Queues a copy. Host memory is pinned, or else ordinary and no larger than
    /// [`DeviceTraits::direct_copy_limit`], in which case the call may block.
    unsafe fn copy(
        &self,
        stream: RawStream,
        kind: CopyKind,
        dst: u64,
        src: u64,
        bytes: usize,
    ) -> DriverResult;

    /// Queues an upload that has read all of `src` when it returns, without waiting for the stream.
    /// Returns `false`, having queued nothing, if that cannot be promised for this `src`.
    unsafe fn upload_inline(&self, _stream: RawStream, _dst: u64, _src: &[u8]) -> DriverResult<bool> {
        Ok(false)
    }

    /// Runs an upload or a download on the calling thread, in the place of an idle stream. Returns `false`, having
    /// done nothing, if the host cannot do that.
    unsafe fn copy_now(&self, _stream: RawStream, _dst: u64, _src: u64, _bytes: usize) -> DriverResult<bool> {
        Ok(false)
    }

    /// Queues a two-dimensional copy within the device.
    unsafe fn copy_rows(&self, stream: RawStream, dst: u64, src: u64, rows: Rows) -> DriverResult {
        (0..rows.count).try_for_each(|row| {
            let (dst, src) = (dst + (row * rows.dst_pitch) as u64, src + (row * rows.src_pitch) as u64);
            // SAFETY: the caller vouches for every row.
            unsafe { self.copy(stream, CopyKind::OnDevice, dst, src, rows.width) }
        })
    }

    /// Queues `count` repeats of `pattern`, which has 1, 2 or 4 bytes. `dst` is aligned to that size.
    unsafe fn fill(&self, stream: RawStream, dst: u64, pattern: &[u8], count: usize) -> DriverResult;

    /// Its own strided copies and wide fills. Without them core launches kernels for those, or if it can compile
    /// none, makes many calls of the methods above.
    fn strided(&self) -> Option<&dyn super::StridedDriver> {
        None
    }

    /// Virtual memory, for a heap that holds less than one of plain allocations. Read once.
    fn virtual_memory(&self) -> Option<&dyn super::VirtualMemoryDriver> {
        None
    }

    /// Kernels, if [`Capabilities::kernels`] is set.
    fn kernels(&self) -> Option<&dyn KernelDriver> {
        None
    }

    /// Graphs, if [`Capabilities::graphs`] is set.
    fn graphs(&self) -> Option<&dyn super::GraphDriver> {
        None
    }

    /// Matrix products, if [`Capabilities::matmul`] is set.
    fn blas(&self) -> Option<&dyn super::BlasDriver> {
        None
    }

    /// Direct copies from other devices of this backend.
    fn peers(&self) -> Option<&dyn PeerDriver> {
        None
    }

    /// The collective engine, if [`Capabilities::collectives`] lists any operation.
    fn collectives(&self) -> Option<&dyn CollectiveDriver> {
        None
    }
}

/// Loads and launches kernels.
///
/// # Safety
/// As for [`DeviceDriver`].
#[allow(clippy::missing_safety_doc, reason = "stated once, on DeviceDriver")]
pub unsafe trait KernelDriver: Send + Sync {
    /// Whether launches run [`Launch::host_body`] where a kernel has one. Core then loads nothing for that kernel,
    /// and its function is zero. Such a backend is given no ready binaries.
    fn runs_host_bodies(&self) -> bool {
        false
    }

    /// The compiler for this device. Core caches its output.
    fn compiler(&self) -> DriverResult<&dyn Compiler>;

    /// Loads what the compiler made, or a user's binary, with a zero byte appended. The image stays where it is until
    /// the module has been unloaded.
    unsafe fn load_module(&self, image: &[u8]) -> DriverResult<RawModule>;

    /// Unloads a module whose launches have all run. It may wait for the device.
    unsafe fn unload_module(&self, module: RawModule) -> DriverResult;

    /// Finds a kernel by its symbol, loads it fully, and gives its limits on this device.
    unsafe fn function(&self, module: RawModule, name: &str) -> DriverResult<(RawFunction, LaunchLimits)>;

    /// The size of each of a kernel's parameters, if they are known. Core asks only where it has no signature from the
    /// compiler, as for a binary that was made elsewhere.
    unsafe fn parameter_sizes(&self, _function: RawFunction) -> DriverResult<Option<Vec<usize>>> {
        Ok(None)
    }

    /// How many blocks of a kernel one processor runs at once. The sizes are within the kernel's limits.
    unsafe fn occupancy(&self, function: RawFunction, threads: u32, shared_bytes: u32) -> DriverResult<u32>;

    /// Queues a launch that is within its limits.
    unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> DriverResult;
}

/// Copies directly between two devices of one backend.
///
/// # Safety
/// As for [`DeviceDriver`].
#[allow(clippy::missing_safety_doc, reason = "stated once, on DeviceDriver")]
pub unsafe trait PeerDriver: Send + Sync {
    /// Prepares copies from `source` to this device. Returns whether there is a direct path.
    fn enable_peer(&self, source: &dyn DeviceDriver) -> DriverResult<bool>;

    /// Queues a copy from `source`'s memory on a stream of this device.
    unsafe fn copy_from_peer(
        &self,
        stream: RawStream,
        dst: u64,
        source: &dyn DeviceDriver,
        src: u64,
        bytes: usize,
    ) -> DriverResult;
}

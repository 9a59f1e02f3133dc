//! Raw handles and the plain descriptions of work that cross the contract.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use super::host_body::{HostBody, NamedBody};

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub usize);

        impl $name {
            /// Wraps a vendor's handle.
            pub fn from_ptr<T>(pointer: *mut T) -> Self {
                Self(pointer.expose_provenance())
            }

            /// The handle as the vendor's pointer type.
            pub fn as_ptr<T>(self) -> *mut T {
                std::ptr::with_exposed_provenance_mut(self.0)
            }
        }
    )*};
}

handles! {
    /// A vendor's stream: `CUstream`, `hipStream_t` or `synStreamHandle`.
    RawStream
    /// A vendor's event: `CUevent`, `hipEvent_t` or `synEventHandle`.
    RawEvent
    /// Loaded device code.
    RawModule
    /// One kernel of a module.
    RawFunction
    /// A captured graph, ready to launch.
    RawGraph
}

/// Where a copy's two addresses lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CopyKind {
    /// From the host to the device.
    Upload,
    /// From the device to the host.
    Download,
    /// Within the device.
    OnDevice,
}

/// The shape of a two-dimensional copy, in bytes. Both pitches are at least `width`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Rows {
    /// Bytes in each row.
    pub width: usize,
    /// Number of rows.
    pub count: usize,
    /// Distance between the destination's rows.
    pub dst_pitch: usize,
    /// Distance between the source's rows.
    pub src_pitch: usize,
}

/// The largest launch that a kernel accepts.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct LaunchLimits {
    /// Blocks along each axis.
    pub blocks: [u32; 3],
    /// Threads of a block along each axis.
    pub threads: [u32; 3],
    /// Threads in a block.
    pub threads_per_block: u32,
    /// Blocks times threads, along any one axis.
    pub threads_per_axis: u64,
    /// Bytes of dynamic shared memory for a block.
    pub shared_bytes: u32,
}

impl Default for LaunchLimits {
    /// What current GPUs allow. Only ROCm limits the threads along an axis.
    fn default() -> Self {
        Self {
            blocks: [i32::MAX as u32, 65_535, 65_535],
            threads: [1024, 1024, 64],
            threads_per_block: 1024,
            threads_per_axis: u64::MAX,
            shared_bytes: 48 << 10,
        }
    }
}

/// Where a buffer of a launch lies, for a backend that checks each access.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Bounds {
    /// The index of the argument that is or holds it.
    pub argument: usize,
    /// Its addresses.
    pub own: Range<u64>,
    /// The addresses around it that the kernel has no other right to, unless they are another argument's.
    pub allocation: Range<u64>,
}

/// One argument of a launch, as [`HostBody`] needs it.
#[derive(Debug, Clone, Copy)]
pub struct Param {
    /// Bytes in the value: 8 for a buffer, whose value is its address.
    pub(crate) size: usize,
    /// A buffer's length in elements.
    pub(crate) len: usize,
    pub(crate) is_buffer: bool,
}

/// One argument of a launch, for a runtime that sets each in turn.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Argument<'a> {
    /// Its value. A buffer's is its address, or zero for an optional one that is absent.
    pub bytes: &'a [u8],
    /// Whether it is a buffer.
    pub is_buffer: bool,
}

/// One launch. It borrows the arguments, which must be copied before the driver returns.
#[non_exhaustive]
pub struct Launch<'a> {
    /// The kernel.
    pub function: RawFunction,
    /// Blocks along each axis.
    pub blocks: [u32; 3],
    /// Threads of a block along each axis.
    pub threads: [u32; 3],
    /// Bytes of dynamic shared memory for a block.
    pub shared_bytes: u32,
    /// Whether all blocks must run at once. Set only if [`DeviceTraits`](super::DeviceTraits) allows it.
    pub cooperative: bool,
    /// A pointer to each argument's value, as `cuLaunchKernel` takes them.
    pub values: &'a [*mut c_void],
    /// Its buffers, under `ANYACCEL_SANITIZE`.
    pub buffers: &'a [Bounds],
    pub(crate) params: &'a [Param],
    pub(crate) name: &'a str,
    pub(crate) body: Option<&'a Arc<NamedBody>>,
}

impl std::fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Launch")
            .field("name", &self.name)
            .field("blocks", &self.blocks)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}

impl Launch<'_> {
    /// The name by which the user knows the kernel.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Its arguments.
    pub fn arguments(&self) -> impl Iterator<Item = Argument<'_>> {
        self.values.iter().zip(self.params).map(|(&value, param)| {
            // SAFETY: each of `values` points to `param.size` initialized bytes during the launch.
            let bytes = unsafe { std::slice::from_raw_parts(value.cast::<u8>(), param.size) };
            Argument { bytes, is_buffer: param.is_buffer }
        })
    }

    /// The kernel's Rust body with a copy of the arguments, for a backend whose memory the host can address.
    pub fn host_body(&self) -> Option<HostBody> {
        let lens = self.params.iter().map(|param| param.len);
        Some(HostBody::new(self.body?.clone(), self.arguments().zip(lens)))
    }
}

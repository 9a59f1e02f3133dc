//! Buckets in cubecl's own memory, on CUDA and ROCm.
//!
//! cubecl shares no stream, so the host orders the two libraries: cubecl's work has run before ours is queued, and
//! ours before burn's user gets a tensor. We write only to new buckets, as a gradient's memory may be shared.

mod fusion;
mod gather;

use anyaccel::{Buffer, Error, Event, Result, Stream, Wait};
use burn::backend::tensor::FloatTensor;
use burn::backend::{BackendTensor, Cube, DispatchDevice, DispatchKindConversion, DispatchTensor, read_sync};
use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use burn_cubecl::cubecl;
use burn_cubecl::cubecl::client::Client;
use burn_cubecl::cubecl::server::Handle;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl_runtime::runtime::Runtime;

use self::fusion::OverCube;
use self::gather::{Gather, Part, Rows};
use crate::bucket::{ALIGNMENT, Bucket};

/// A GPU as cubecl sees it.
pub(crate) struct Gpu {
    device: CubeDevice,
    client: Client,
    gather: Gather,
}

/// A handle's memory, which cubecl neither frees nor moves while `guard` lives.
struct Pinned {
    address: u64,
    bytes: u64,
    guard: Box<dyn Send>,
}

#[derive(Default)]
struct Packed {
    /// Each bucket's memory, for us and for cubecl.
    buffers: Vec<Buffer<u8>>,
    handles: Vec<Handle>,
}

impl Gpu {
    /// `device` has no autodiff, and is the same GPU as `ours`.
    pub(crate) fn open(device: &Device, ours: anyaccel::Device) -> Option<Self> {
        let DispatchDevice::Cube(device) = device.as_dispatch() else { return None };
        let client = device.client();
        let is_aligned = (ALIGNMENT as u64).is_multiple_of(client.properties().memory.alignment);
        is_aligned.then(|| Self { device: device.clone(), client, gather: Gather::new(ours) })
    }

    /// Packs the buckets, has `start` queue collectives on them, and gives each slot's tensor once those have ended.
    pub(crate) fn reduce(
        &self,
        buckets: &[Bucket<'_>],
        stream: &Stream,
        start: impl FnOnce(&mut [Buffer<u8>]) -> Result<Vec<Event>>,
    ) -> Result<Vec<DispatchTensor>> {
        let mut packed = self.pack(buckets, stream)?;
        let ends = start(&mut packed.buffers)?;
        let views = self.views(buckets, &packed.handles);
        ends.iter().try_for_each(Wait::wait)?;
        // The memory then goes back to cubecl at once, and not by a callback.
        stream.synchronize()?;
        Ok(views)
    }

    /// Queues copying the gradients into new memory.
    fn pack(&self, buckets: &[Bucket<'_>], stream: &Stream) -> Result<Packed> {
        let gradients =
            buckets.iter().flat_map(|bucket| &bucket.slots).filter_map(|slot| slot.gradient.clone());
        let gradients = Cube::resolve(gradients.map(primitive).collect::<Result<_>>()?, &self.device)?;

        // Each address is a question to cubecl's thread, so ask them all from there.
        let pin_all = || -> Result<_> {
            let gradients = Vec::from_iter(gradients.into_iter().map(|gradient| self.in_rows(gradient)));
            let handles = Vec::from_iter(buckets.iter().map(|bucket| self.client.empty(bucket.bytes)));
            let sources =
                gradients.into_iter().map(|(gradient, rows)| Ok((self.pin(gradient.handle)?, rows)));
            let targets = handles.into_iter().map(|handle| Ok((self.pin(handle.clone())?, handle)));
            let pinned = (sources.collect::<Result<Vec<_>>>()?, targets.collect::<Result<Vec<_>>>()?);
            // Pinning made this stream wait for a gradient's own. It may also still use a bucket's recycled memory.
            Ok((pinned, self.client.sync()))
        };
        let ((sources, targets), idle) = self.client.exclusive(pin_all).map_err(Error::host)??;
        read_sync(idle).map_err(Error::host)?;

        let (mut sources, mut packed) = (sources.into_iter(), Packed::default());
        for (bucket, (target, handle)) in buckets.iter().zip(targets) {
            let (mut parts, mut guards) = (Vec::new(), Vec::new());
            for (slot, (source, rows)) in
                bucket.slots.iter().filter(|slot| slot.gradient.is_some()).zip(&mut sources)
            {
                if rows.count * rows.bytes != slot.range.len() {
                    return Err(Error::host("a gradient has another size in cubecl than in burn"));
                }
                let address = source.address_of((rows.count - 1) * rows.pitch + rows.bytes)?;
                parts.push(Part { address, rows, range: slot.range.clone() });
                guards.push(source.guard);
            }
            let address = target.address_of(bucket.bytes)?;
            // SAFETY: cubecl has finished with the memory, which is zeroed before it is read. Only `handle` leads to
            // it, and burn's user gets that once our work has run.
            let mut buffer = unsafe { Buffer::adopt(address, bucket.bytes, (target.guard, guards), stream) }?;
            buffer.fill(0, stream)?;
            // SAFETY: slots are apart and within their bucket. cubecl has written the sources, and the buffer has their
            // guards. Each is a slot's own memory, which burn does not write while it is shared, or a copy of ours.
            unsafe { self.gather.queue(&parts, &mut buffer, stream) }?;
            packed.buffers.push(buffer);
            packed.handles.push(handle);
        }
        Ok(packed)
    }

    /// A tensor that is not empty, as rows that `gather` takes. Any other layout costs a launch for a copy.
    fn in_rows(&self, tensor: CubeTensor) -> (CubeTensor, Rows) {
        let (shape, strides, size) = (tensor.meta.shape(), tensor.meta.strides(), tensor.dtype.size());
        let elements = shape.num_elements();
        if let [.., pitch, 1] = strides[..]
            && self.gather.takes_rows()
            && !tensor.meta.is_tiled()
            && !tensor.is_contiguous()
            && (1..strides.len() - 1).all(|axis| strides[axis - 1] == shape[axis] * strides[axis])
        {
            let width = shape[strides.len() - 1];
            return (tensor, Rows { count: elements / width, bytes: width * size, pitch: pitch * size });
        }
        (into_contiguous(tensor), Rows { count: 1, bytes: elements * size, pitch: 0 })
    }

    /// Each slot's part of its bucket's memory, as a tensor. It queues no work, and burn must not be given any for
    /// them until ours has run.
    fn views(&self, buckets: &[Bucket<'_>], handles: &[Handle]) -> Vec<DispatchTensor> {
        let mut views = Vec::new();
        for (bucket, handle) in buckets.iter().zip(handles) {
            for slot in &bucket.slots {
                let part = handle.clone().offset_start(slot.range.start as u64);
                let part = part.offset_end((bucket.bytes - slot.range.end) as u64);
                let (client, shape) = (self.client.clone(), slot.parameter.shape.clone());
                views.push(CubeTensor::new_contiguous(
                    client,
                    self.device.clone(),
                    shape,
                    part,
                    bucket.dtype,
                ));
            }
        }
        let views = Cube::wrap(views, &self.device).into_iter().map(BackendTensor::Float);
        views.map(<DispatchTensor as DispatchKindConversion<Cube>>::from_backend).collect()
    }

    /// Drops the tensors, more quickly than one by one.
    pub(crate) fn discard(&self, tensors: Vec<DispatchTensor>) {
        Cube::discard(tensors.into_iter().flat_map(primitive).collect(), &self.device);
    }

    /// It is an error if a kernel that was to write the memory has failed.
    fn pin(&self, handle: Handle) -> Result<Pinned> {
        let bytes = handle.size_in_used();
        macro_rules! on {
            ($runtime:ty) => {{
                let resource = self.client.get_resource::<<$runtime as Runtime>::Server>(handle);
                let guard = resource.map_err(Error::host)?;
                Ok(Pinned { address: guard.resource().ptr as u64, bytes, guard: Box::new(guard) })
            }};
        }
        match self.device {
            #[cfg(feature = "cuda")]
            CubeDevice::Cuda(_) => on!(cubecl::cuda::CudaRuntime),
            #[cfg(feature = "rocm")]
            CubeDevice::Hip(_) => on!(cubecl::hip::HipRuntime),
            _ => Err(Error::host(format!("the memory of {:?} cannot be reached", self.device))),
        }
    }
}

fn primitive(tensor: DispatchTensor) -> Result<FloatTensor<Cube>> {
    let tensor = <DispatchTensor as DispatchKindConversion<Cube>>::try_into_backend(tensor);
    tensor.map(BackendTensor::float).map_err(Error::host)
}

impl Pinned {
    /// The address of its first `bytes` bytes.
    fn address_of(&self, bytes: usize) -> Result<u64> {
        if self.bytes < bytes as u64 {
            return Err(Error::host(format!("a tensor of {bytes} bytes has only {} in cubecl", self.bytes)));
        }
        Ok(self.address)
    }
}

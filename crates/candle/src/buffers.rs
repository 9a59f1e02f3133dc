//! Running anyaccel's work on tensors.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError};

use anyaccel::{Buffer, DeviceManager, Pod, Priority, Stream, View, ViewMut};
use candle_core::{DType, Result, Storage, StorageRef, Tensor, WithDType, bail};

use crate::OrCandle;
use crate::backward::without_backward;
use crate::device::Pair;
use crate::storage::{self, Contents};

/// A tensor's elements in row-major order, to read.
#[derive(Debug, Clone, Copy)]
pub struct Input<'a>(View<'a, u8>, DType);

/// The elements of a new tensor in row-major order, to write. They start as zeros.
#[derive(Debug)]
pub struct Output<'a>(ViewMut<'a, u8>, DType);

impl<'a> Input<'a> {
    /// The range of a buffer that holds them. `T` must be the tensor's type.
    pub fn view<T: WithDType + Pod>(self) -> anyaccel::Result<View<'a, T>> {
        check_type::<T>("an input", self.1).and_then(|()| self.0.cast())
    }
}

impl<'a> Output<'a> {
    /// The range of a buffer that holds them. `T` must be the tensor's type.
    pub fn view_mut<T: WithDType + Pod>(self) -> anyaccel::Result<ViewMut<'a, T>> {
        check_type::<T>("an output", self.1).and_then(|()| self.0.cast())
    }
}

fn check_type<T: WithDType>(what: &str, dtype: DType) -> anyaccel::Result<()> {
    if T::DTYPE == dtype {
        return Ok(());
    }
    let message = format!("{what} of type {} cannot be viewed as {}", dtype.as_str(), T::DTYPE.as_str());
    Err(anyaccel::Error::invalid(message))
}

/// Makes tensors of the dimensions and types in `outputs`, by kernels, products, copies or collectives of anyaccel's.
///
/// `work` gets the memory of `inputs` and of the new tensors. What it queues on them, on any stream, follows candle's
/// earlier work and precedes its later work. On a GPU candle's stream is current within it, and the host blocks only for
/// collectives, since candle could not tell a failed one's output from a good one. On the CPU it blocks for all of it.
///
/// - `inputs` must be on [`device_for(device)`](crate::device_for). They may overlap, and are never written. One that is
///   not contiguous is copied first; others are not, so they may be aligned only as their elements are.
/// - They are locked for reading meanwhile, so `work` must not [`set`](candle_core::Var::set) one: that would never return.
/// - A [`Graph`](anyaccel::Graph) cannot capture work on any of the tensors.
/// - A backward pass that reaches an output is an error. [`custom_op`](crate::custom_op) takes a gradient.
///
/// ```
/// use anyaccel::DeviceManager;
/// use candle_core::{DType, Tensor};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let x = Tensor::new(&[1f32, 2.0], &anyaccel_candle::device_for(device)?)?;
/// let [padded] = anyaccel_candle::with_buffers(device, [&x], [(&[3], DType::F32)], |[x], [padded]| {
///     padded.view_mut::<f32>()?.slice_mut(..2)?.copy_from(x.view()?, None)
/// })?;
/// assert_eq!(padded.to_vec1::<f32>()?, [1.0, 2.0, 0.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn with_buffers<const N: usize, const M: usize>(
    device: anyaccel::Device,
    inputs: [&Tensor; N],
    outputs: [(&[usize], DType); M],
    work: impl FnOnce([Input<'_>; N], [Output<'_>; M]) -> anyaccel::Result<()>,
) -> Result<[Tensor; M]> {
    let written = compute(device, &inputs, &outputs, |inputs, outputs| work(array(inputs), array(outputs)))?;
    let tensors =
        written.into_iter().zip(outputs).map(|(new, (dims, _))| without_backward(new, dims, &inputs));
    tensors.collect::<Result<_>>().map(array)
}

pub(crate) fn array<T, const N: usize>(items: Vec<T>) -> [T; N] {
    items.try_into().unwrap_or_else(|_| unreachable!("there is one for each item of an array of {N}"))
}

/// The memory that queued work may use. It is taken back once candle's work is ordered after that, and otherwise goes
/// with the last of the buffers.
type Owner = Arc<Mutex<(Vec<Tensor>, Vec<Storage>)>>;

/// As [`with_buffers`], giving the outputs' storage.
pub(crate) fn compute(
    device: anyaccel::Device,
    inputs: &[&Tensor],
    outputs: &[(&[usize], DType)],
    work: impl FnOnce(Vec<Input<'_>>, Vec<Output<'_>>) -> anyaccel::Result<()>,
) -> Result<Vec<Storage>> {
    // SAFETY: the outputs are zeros.
    unsafe { compute_into(Contents::Zeros, device, inputs, outputs, work) }
}

/// As [`compute`], with outputs that start as `contents`.
///
/// # Safety
/// If they are unwritten, `work` reads no element before it has written it, and succeeds only if it writes all.
pub(crate) unsafe fn compute_into(
    contents: Contents,
    device: anyaccel::Device,
    inputs: &[&Tensor],
    outputs: &[(&[usize], DType)],
    work: impl FnOnce(Vec<Input<'_>>, Vec<Output<'_>>) -> anyaccel::Result<()>,
) -> Result<Vec<Storage>> {
    let pair = Pair::of_ours(device)?;
    let is_cpu = pair.candle.is_cpu();
    // Threads that are ranks on one CPU would wait for each other in a shared stream.
    let own_stream = is_cpu.then(|| device.manager().create_stream(device, Priority::NORMAL));
    let stream = own_stream.transpose().or_candle()?.unwrap_or_else(|| pair.stream.clone());

    let inputs = inputs.iter().map(|input| pair.own(input).and_then(|()| input.detach().contiguous()));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let new = outputs.iter().map(|&(dims, dtype)| storage::new(dims, dtype, &pair.candle, contents));
    let mut new = new.collect::<Result<Vec<_>>>()?;
    let locks = Locks::of(&inputs);

    let mut ranges = Vec::with_capacity(inputs.len() + outputs.len());
    for (index, input) in inputs.iter().enumerate() {
        ranges.push(range_of(input, locks.storage(index), &pair)?);
    }
    for (new, (dims, dtype)) in new.iter_mut().zip(outputs) {
        ranges.push((storage::write(new)?, dims.iter().product::<usize>() * dtype.size_in_bytes()));
    }
    let owner: Owner = Arc::new(Mutex::new((inputs.clone(), new)));
    // SAFETY: each range is within its storage, on which candle has finished (CPU) or queued its work on this stream
    // (CUDA). Nothing else has the outputs. The inputs are only read, and locked against writes until the buffers have
    // been handed back. `work` gets only borrows, so it can queue nothing later.
    let buffers = ranges.into_iter().map(|range| unsafe { borrow(range, &owner, &stream) });
    let mut buffers = buffers.collect::<anyaccel::Result<Vec<_>>>().or_candle()?;

    let (read, written) = buffers.split_at_mut(inputs.len());
    let read = read.iter().zip(&inputs).map(|(buffer, input)| Input(buffer.into(), input.dtype()));
    let written = written.iter_mut().zip(outputs).map(|(buffer, output)| Output(buffer.into(), output.1));
    // Work that was queued before an error or a panic must be ordered too.
    let outcome = catch_unwind(AssertUnwindSafe(|| stream.scope(|| work(read.collect(), written.collect()))));
    let mut ordered = Ok(());
    for buffer in buffers {
        // SAFETY: on CUDA candle frees in the order of this stream. On the CPU `owner` outlasts the stream's work.
        ordered = ordered.and(unsafe { buffer.hand_back_in_order(&stream) });
    }
    if is_cpu {
        // After a fault, nobody can tell whether the work has stopped.
        ordered = ordered.and(stream.synchronize().inspect_err(|_| std::mem::forget(owner.clone())));
    }
    // This tells candle's other streams.
    let told = locks.held.iter().try_for_each(|lock| storage::read(lock).map(drop));
    drop(locks);
    outcome.unwrap_or_else(|panic| resume_unwind(panic)).and(ordered).or_candle().and(told)?;

    let (_, mut new) = std::mem::take(&mut *owner.lock().unwrap_or_else(PoisonError::into_inner));
    for (new, (dims, _)) in new.iter_mut().zip(outputs) {
        // SAFETY: they were zeros, or the work has succeeded, and on the CPU it has run.
        unsafe { storage::assume_written(new, dims.iter().product()) }?;
        storage::write(new)?;
    }
    Ok(new)
}

/// # Safety
/// As for [`Buffer::adopt`], until the buffer has been handed back.
unsafe fn borrow(range: (u64, usize), owner: &Owner, stream: &Stream) -> anyaccel::Result<Buffer<u8>> {
    // SAFETY: passed on to the caller. With no graph, no work can follow the handing back.
    let mut buffer = unsafe { Buffer::adopt(range.0, range.1, owner.clone(), stream) }?;
    buffer.forbid_capture().map(|()| buffer)
}

/// The address and the bytes of a contiguous tensor. Safe code can give a tensor any storage, so this trusts neither.
fn range_of(tensor: &Tensor, storage: &Storage, pair: &Pair) -> Result<(u64, usize)> {
    if storage.dtype() != tensor.dtype() || !storage.device().same_device(&pair.candle) {
        bail!("a tensor's storage has another type or device than the tensor")
    }
    let ((address, stored), start) = (storage::read(storage)?, tensor.layout().start_offset());
    let size = tensor.dtype().size_in_bytes();
    match tensor.dims().iter().try_fold(1, |len: usize, &dim| len.checked_mul(dim)) {
        Some(0) => Ok((0, 0)),
        Some(len) if start <= stored && len <= stored - start => {
            Ok((address + (start * size) as u64, len * size))
        }
        _ => bail!("a tensor of shape {:?} is larger than its storage", tensor.shape()),
    }
}

/// The read locks of some tensors' storage. A second lock on one storage could wait behind a writer that waits for the
/// first, so each is taken once. They are taken by address, which is candle's order too.
struct Locks<'a> {
    held: Vec<StorageRef<'a>>,
    /// Which of them is each tensor's.
    places: Vec<usize>,
}

impl<'a> Locks<'a> {
    fn of(tensors: &'a [Tensor]) -> Self {
        let address = |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr();
        let mut sorted = Vec::from_iter(tensors.iter().map(address).zip(0..tensors.len()));
        sorted.sort_unstable();
        let mut locks = Self { held: Vec::new(), places: vec![0; tensors.len()] };
        for sharing in sorted.chunk_by(|a, b| a.0 == b.0) {
            sharing.iter().for_each(|&(_, index)| locks.places[index] = locks.held.len());
            locks.held.push(tensors[sharing[0].1].storage_and_layout().0);
        }
        locks
    }

    fn storage(&self, index: usize) -> &Storage {
        &self.held[self.places[index]]
    }
}

//! Collectives on tensors.

use std::hash::{Hash, Hasher};

use anyaccel::{Buffer, Communicator, Rank, Reduction, Wait};
use candle_core::shape::Dim;
use candle_core::{DType, Result, Shape, Tensor, Var, bail};

use crate::backward::{empty_from, without_backward};
use crate::buffers::{Input, Output, array, compute_into};
use crate::device_for;
use crate::storage::{Contents, Element, by_dtype};

/// The operations of a [`Communicator`], as methods of a tensor on [its device](crate::device_for).
///
/// Each gives a new tensor and leaves its input, which may be any view, as it was. Each blocks until it has finished, so
/// a failed collective is an error and never a wrong tensor, and each rank needs its own thread or process. All ranks
/// make the same calls in the same order, with one type and, unless a method says otherwise, one shape. A tensor of
/// another shape, or another `dim`, is an error on the ranks that would get a result from it.
///
/// If any of the ranks' inputs depends on a variable, a backward pass that reaches the result is an error.
/// [`custom_op`](crate::custom_op) can give a collective a gradient.
///
/// ```
/// use anyaccel::{Communicator, DeviceManager, Reduction};
/// use anyaccel_candle::Collectives;
///
/// let world = Communicator::join(anyaccel::manager()?.assigned_device()?)?;
/// let loss = candle_core::Tensor::new(0.5f32, &anyaccel_candle::device_for(world.device())?)?;
/// assert_eq!(loss.all_reduce(&world, Reduction::Average)?.to_scalar::<f32>()?, 0.5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Collectives: sealed::Sealed {
    /// The reduction of all ranks' tensors.
    fn all_reduce(&self, world: &Communicator, reduction: Reduction) -> Result<Tensor> {
        Call::AllReduce(reduction).run(world, self.tensor(), 0, self.tensor().dims())
    }

    /// As [`all_reduce`](Self::all_reduce), for `root` alone.
    fn reduce_to(
        &self,
        world: &Communicator,
        reduction: Reduction,
        root: impl Into<Rank>,
    ) -> Result<Option<Tensor>> {
        let root = root.into();
        let reduced = Call::Reduce(reduction, root).run(world, self.tensor(), 0, self.tensor().dims())?;
        Ok((world.rank() == root).then_some(reduced))
    }

    /// The tensor of `root`. Of the others', only the shape and the type are used.
    fn broadcast_from(&self, world: &Communicator, root: impl Into<Rank>) -> Result<Tensor> {
        let root = root.into();
        Call::Broadcast(root).run(world, &only_on(root, world, self.tensor())?, 0, self.tensor().dims())
    }

    /// All ranks' tensors, joined along `dim` in order of rank.
    fn all_gather(&self, world: &Communicator, dim: impl Dim) -> Result<Tensor> {
        along(self.tensor(), dim, |rows, len, dim| {
            Call::AllGather.run(world, rows, dim, &with_rows(rows, len.saturating_mul(world.size() as usize)))
        })
    }

    /// As [`all_gather`](Self::all_gather), for `root` alone.
    fn gather_to(
        &self,
        world: &Communicator,
        dim: impl Dim,
        root: impl Into<Rank>,
    ) -> Result<Option<Tensor>> {
        let root = root.into();
        let parts = if world.rank() == root { world.size() as usize } else { 0 };
        let gathered = along(self.tensor(), dim, |rows, len, dim| {
            Call::Gather(root).run(world, rows, dim, &with_rows(rows, len.saturating_mul(parts)))
        })?;
        Ok((parts > 0).then_some(gathered))
    }

    /// On rank `r`, part `r` of the reduction of all ranks' tensors, which is cut into equal parts along `dim`.
    fn reduce_scatter(&self, world: &Communicator, dim: impl Dim, reduction: Reduction) -> Result<Tensor> {
        along(self.tensor(), dim, |rows, len, dim| {
            Call::ReduceScatter(reduction).run(world, rows, dim, &with_rows(rows, share_of(len, world)?))
        })
    }

    /// On rank `r`, part `r` of the tensor of `root`, which is cut into equal parts along `dim`. Of the others', only the
    /// shape and the type are used.
    fn scatter_from(&self, world: &Communicator, dim: impl Dim, root: impl Into<Rank>) -> Result<Tensor> {
        let root = root.into();
        along(self.tensor(), dim, |rows, len, dim| {
            let dims = with_rows(rows, share_of(len, world)?);
            Call::Scatter(root).run(world, &only_on(root, world, rows)?, dim, &dims)
        })
    }

    /// On rank `r`, part `r` of every rank's tensor, in order of rank. The parts are equal, and lie along `dim`.
    fn all_to_all(&self, world: &Communicator, dim: impl Dim) -> Result<Tensor> {
        along(self.tensor(), dim, |rows, len, dim| {
            share_of(len, world).and_then(|_| Call::AllToAll.run(world, rows, dim, rows.dims()))
        })
    }

    /// As [`all_to_all`](Self::all_to_all), with the length along `dim` of the part that goes to each rank, and of the
    /// part that comes from each.
    fn all_to_all_uneven(
        &self,
        world: &Communicator,
        dim: impl Dim,
        input_lens: &[usize],
        output_lens: &[usize],
    ) -> Result<Tensor> {
        let total = |lens: &[usize]| lens.iter().fold(0, |sum, &len| len.saturating_add(sum));
        along(self.tensor(), dim, |rows, len, dim| {
            if total(input_lens) != len {
                bail!("the lengths {input_lens:?} do not add up to the dimension's, {len}")
            }
            let row: usize = rows.dims()[1..].iter().product();
            let elements = |lens: &[usize]| Vec::from_iter(lens.iter().map(|len| len.saturating_mul(row)));
            let dims = with_rows(rows, total(output_lens));
            Call::Uneven(&elements(input_lens), &elements(output_lens)).run(world, rows, dim, &dims)
        })
    }

    /// Sends it to a rank's next [`receive_from`](Self::receive_from), and may block until that is called.
    fn send_to(&self, world: &Communicator, to: impl Into<Rank>) -> Result<()> {
        Call::Pair { to: Some(to.into()), from: None }.run(world, self.tensor(), 0, &[0]).map(drop)
    }

    /// The tensor of a rank's next [`send_to`](Self::send_to), which has this shape and type. For a pipeline, make it a
    /// [`Var`], and send its gradient back.
    fn receive_from(
        shape: impl Into<Shape>,
        dtype: DType,
        world: &Communicator,
        from: impl Into<Rank>,
    ) -> Result<Tensor> {
        let nothing = Tensor::zeros(0, dtype, &device_for(world.device())?)?;
        Call::Pair { to: None, from: Some(from.into()) }.run(world, &nothing, 0, shape.into().dims())
    }

    /// Sends it, and at the same time receives a tensor of its shape and type, as ranks in a ring must.
    fn send_and_receive(
        &self,
        world: &Communicator,
        to: impl Into<Rank>,
        from: impl Into<Rank>,
    ) -> Result<Tensor> {
        let call = Call::Pair { to: Some(to.into()), from: Some(from.into()) };
        call.run(world, self.tensor(), 0, self.tensor().dims())
    }
}

impl Collectives for Tensor {}

mod sealed {
    use candle_core::Tensor;

    pub trait Sealed {
        fn tensor(&self) -> &Tensor;
    }

    impl Sealed for Tensor {
        fn tensor(&self) -> &Tensor {
            self
        }
    }
}

/// Runs `exchange` with `dim` as the first dimension, and gives it that dimension's length and number.
fn along(
    tensor: &Tensor,
    dim: impl Dim,
    exchange: impl FnOnce(&Tensor, usize, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let dim = dim.to_index(tensor.shape(), "collective")?;
    exchange(&tensor.transpose(0, dim)?, tensor.dims()[dim], dim)?.transpose(0, dim)?.contiguous()
}

/// The dimensions of `tensor`, with `len` as the first.
fn with_rows(tensor: &Tensor, len: usize) -> Vec<usize> {
    [&[len], &tensor.dims()[1..]].concat()
}

fn share_of(len: usize, world: &Communicator) -> Result<usize> {
    let ranks = world.size() as usize;
    if !len.is_multiple_of(ranks) {
        bail!("cannot cut a dimension of {len} into equal parts for {ranks} ranks; pad it to a multiple")
    }
    Ok(len / ranks)
}

/// `tensor` on `root`, and elsewhere an empty one, which a backward pass fails to get through too.
fn only_on(root: Rank, world: &Communicator, tensor: &Tensor) -> Result<Tensor> {
    if world.rank() == root { Ok(tensor.clone()) } else { empty_from(&[tensor], tensor.dtype()) }
}

#[derive(Clone, Copy)]
enum Call<'a> {
    AllReduce(Reduction),
    Reduce(Reduction, Rank),
    Broadcast(Rank),
    AllGather,
    Gather(Rank),
    ReduceScatter(Reduction),
    Scatter(Rank),
    AllToAll,
    Uneven(&'a [usize], &'a [usize]),
    Pair { to: Option<Rank>, from: Option<Rank> },
}

impl Call<'_> {
    /// Gives the output, which has the dimensions `dims`. The first of both tensors' is the user's `dim`.
    fn run(self, world: &Communicator, input: &Tensor, dim: usize, dims: &[usize]) -> Result<Tensor> {
        let dtype = input.dtype();
        by_dtype!(
            dtype,
            run(self, world, input, dim, dims),
            bail!("tensors of type {} cannot be exchanged between ranks", dtype.as_str())
        )
    }

    /// The dimensions that must be the same on all ranks. The communicator itself compares only numbers of elements.
    fn shared<'a>(self, input: &'a [usize], output: &'a [usize]) -> &'a [usize] {
        match self {
            Call::Gather(_) | Call::Pair { from: None, .. } => input,
            Call::Uneven(..) => &input[1..],
            _ => output,
        }
    }
}

fn run<T: Element>(
    call: Call<'_>,
    world: &Communicator,
    input: &Tensor,
    dim: usize,
    dims: &[usize],
) -> Result<Tensor> {
    // A label travels with each tensor: the hash of its shape, and whether it depends on a variable.
    let mut shape = siphasher::sip::SipHasher13::new();
    (call.shared(input.dims(), dims), dim).hash(&mut shape);
    let label = [shape.finish(), u64::from(input.track_op() && !input.sorted_nodes().is_empty())];
    let peers = if matches!(call, Call::Pair { .. }) { 1 } else { world.size() as usize };
    // This rank's, and a place for each peer's.
    let mut labels = label.repeat(1 + peers);

    let exchange = |inputs: Vec<Input<'_>>, outputs: Vec<Output<'_>>| {
        let ([input], [output]) = (array(inputs), array(outputs));
        let (input, mut output) = (input.view::<T>()?, output.view_mut::<T>()?);
        let mut uploaded = Buffer::from_slice(&labels, world.stream())?;
        let [own, mut theirs] = uploaded.slices_mut([0..label.len(), label.len()..labels.len()])?;
        // These work in place, and other tensors may share the input's storage.
        if matches!(call, Call::AllReduce(_) | Call::Reduce(..) | Call::Broadcast(_)) && !input.is_empty() {
            output.copy_from(input, None)?;
        }
        let end = world.group(|group| {
            match call {
                Call::AllReduce(reduction) => group.all_reduce(output, reduction)?,
                Call::Reduce(reduction, root) => group.reduce(output, reduction, root)?,
                Call::Broadcast(root) => group.broadcast(output, root)?,
                Call::AllGather => group.all_gather(input, output)?,
                Call::Gather(root) => group.gather(input, output, root)?,
                Call::ReduceScatter(reduction) => group.reduce_scatter(input, output, reduction)?,
                Call::Scatter(root) => group.scatter(input, output, root)?,
                Call::AllToAll => group.all_to_all(input, output)?,
                Call::Uneven(sent, received) => group.all_to_all_uneven(input, sent, output, received)?,
                Call::Pair { to, from } => {
                    if let Some(to) = to {
                        group.send(input, to)?;
                        group.send(&own, to)?;
                    }
                    if let Some(from) = from {
                        group.receive(output, from)?;
                        group.receive(&mut theirs, from)?;
                    }
                    return Ok(());
                }
            }
            group.all_gather(&own, &mut theirs)
        });
        let end = end?;
        // Queued right behind the collective, it shares the host's wait.
        let downloaded = theirs.download(&mut labels[label.len()..], world.stream());
        end.wait().and(downloaded)?;
        // Only ranks that agree on the shape are sure to fill each other's outputs.
        if labels.chunks(label.len()).any(|theirs| theirs[0] != label[0]) {
            let message =
                "the ranks differ in the shape of their tensors, or in `dim`; make the same call on each";
            return Err(anyaccel::Error::invalid(message));
        }
        Ok(())
    };
    // SAFETY: each call writes all of its output. One that reads it starts from a copy of the input, of the same shape.
    let output =
        unsafe { compute_into(Contents::Unwritten, world.device(), &[input], &[(dims, T::DTYPE)], exchange) };
    let [output] = array(output?);

    // Another rank's variables would silently miss their gradients, so a variable of no elements stands for them.
    let has_variables = labels.chunks(label.len()).any(|theirs| theirs[1] != 0);
    let stand_in = has_variables.then(|| Var::zeros(0, DType::F32, input.device())).transpose()?;
    let inputs = Vec::from_iter([input].into_iter().chain(stand_in.as_deref()));
    without_backward(output, dims, &inputs)
}

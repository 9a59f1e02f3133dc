//! Giving what anyaccel has computed a place in candle's backward pass.

use std::sync::{Mutex, PoisonError};

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor,
    bail,
};

use crate::buffers::{Input, Output, array, compute};
use crate::storage::{self, Contents};

/// Of one operation of candle's.
const MOST_INPUTS: usize = 3;

/// An operation with one output that candle can differentiate.
///
/// `forward` is as the work of [`with_buffers`](crate::with_buffers). `backward` gets the inputs, the output and the
/// output's gradient, and gives each input's gradient, or `None` for zeros. As with candle's own custom
/// operations, at most three of the inputs may depend on variables.
///
/// ```
/// use anyaccel::DeviceManager;
/// use candle_core::Var;
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let x = Var::new(&[1f32, 2.0], &anyaccel_candle::device_for(device)?)?;
/// let reversing_gradients = anyaccel_candle::custom_op(
///     device,
///     [&x],
///     (x.dims(), x.dtype()),
///     |[x], y| y.view_mut::<f32>()?.copy_from(x.view()?, None),
///     |_inputs, _output, gradient| Ok([Some(gradient.neg()?)]),
/// )?;
/// let gradients = reversing_gradients.sum_all()?.backward()?;
/// assert_eq!(gradients.get(&x).unwrap().to_vec1::<f32>()?, [-1.0, -1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn custom_op<const N: usize>(
    device: anyaccel::Device,
    inputs: [&Tensor; N],
    output: (&[usize], DType),
    forward: impl FnOnce([Input<'_>; N], Output<'_>) -> anyaccel::Result<()>,
    backward: impl Fn([&Tensor; N], &Tensor, &Tensor) -> Result<[Option<Tensor>; N]> + Send + Sync + 'static,
) -> Result<Tensor> {
    let places = Vec::from_iter((0..N).filter(|&index| inputs[index].track_op()));
    if places.len() > MOST_INPUTS {
        bail!("{} of an operation's inputs depend on variables, but candle allows three", places.len())
    }
    let work =
        |inputs: Vec<Input<'_>>, mut outputs: Vec<Output<'_>>| forward(array(inputs), outputs.remove(0));
    let [new] = array(compute(device, &inputs, &[output], work)?);

    let (tracked, kept) =
        (Vec::from_iter(places.iter().map(|&index| inputs[index])), inputs.map(Tensor::detach));
    attach(new, output.0, &tracked, move |output, gradient| {
        let all = backward(kept.each_ref(), &output.detach(), gradient)?;
        let mut gradients = Gradients::default();
        for (gradient, &index) in gradients.iter_mut().zip(&places) {
            // candle panics if a tensor that it tracks gets no gradient.
            *gradient = Some(all[index].clone().map_or_else(|| kept[index].zeros_like(), Ok)?);
        }
        Ok(gradients)
    })
}

/// The tensor in `new`, computed from `inputs`. Merely detaching it would leave their gradients silently wrong.
pub(crate) fn without_backward(new: Storage, dims: &[usize], inputs: &[&Tensor]) -> Result<Tensor> {
    // One would not do: the backward pass skips some that candle tracks, such as masks, and all that is computed from them alone.
    let mut tracked = Vec::from_iter(inputs.iter().copied().filter(|input| input.track_op()));
    let others = (tracked.len() > MOST_INPUTS).then(|| tracked.split_off(MOST_INPUTS - 1));
    let others = others.map(|others| empty_from(&others, DType::F32)).transpose()?;
    tracked.extend(&others);
    attach(new, dims, &tracked, |_, _| {
        bail!(
            "the backward pass has reached the result of a collective or of `with_buffers`, which has no gradient; \
             detach it, or use `custom_op`"
        )
    })
}

/// A tensor with no elements that counts as computed from `inputs`, of which there is at least one.
pub(crate) fn empty_from(inputs: &[&Tensor], dtype: DType) -> Result<Tensor> {
    without_backward(storage::new(&[0], dtype, inputs[0].device(), Contents::Zeros)?, &[0], inputs)
}

type Gradients = [Option<Tensor>; MOST_INPUTS];

fn attach(
    new: Storage,
    dims: &[usize],
    tracked: &[&Tensor],
    backward: impl Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let Some((first, others)) = tracked.split_first() else {
        return Ok(Tensor::from_storage(new, dims, BackpropOp::none(), false));
    };
    let op = Computed { new: Mutex::new(Some(new)), shape: dims.into(), backward };
    match others {
        [] => first.apply_op1(op),
        [second] => first.apply_op2(second, op),
        [second, third, ..] => first.apply_op3(second, third, op),
    }
}

/// An operation of candle's whose forward pass has already been run.
struct Computed<B> {
    new: Mutex<Option<Storage>>,
    shape: Shape,
    backward: B,
}

macro_rules! forward {
    ($($input:ident)*) => {
        fn name(&self) -> &'static str {
            "anyaccel"
        }

        forward!(cpu_fwd, Cpu, CpuStorage, $($input)*);
        forward!(cuda_fwd, Cuda, CudaStorage, $($input)*);
    };
    ($method:ident, $variant:ident, $storage:ty, $($input:ident)*) => {
        fn $method(&self, $($input: &$storage, _: &Layout),*) -> Result<($storage, Shape)> {
            match self.new.lock().unwrap_or_else(PoisonError::into_inner).take() {
                Some(Storage::$variant(new)) => Ok((new, self.shape.clone())),
                _ => bail!("an operation's output is not on the device of its inputs"),
            }
        }
    };
}

impl<B: Fn(&Tensor, &Tensor) -> Result<Gradients>> CustomOp1 for Computed<B> {
    forward!(_first);

    fn bwd(&self, _: &Tensor, output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        (self.backward)(output, gradient).map(|[first, ..]| first)
    }
}

impl<B: Fn(&Tensor, &Tensor) -> Result<Gradients>> CustomOp2 for Computed<B> {
    forward!(_first _second);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        (self.backward)(output, gradient).map(|[first, second, _]| (first, second))
    }
}

impl<B: Fn(&Tensor, &Tensor) -> Result<Gradients>> CustomOp3 for Computed<B> {
    forward!(_first _second _third);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.backward)(output, gradient).map(Into::into)
    }
}

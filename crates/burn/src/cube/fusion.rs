//! From burn's tensors to cubecl's and back. Any crate in a program can turn fusion on, so the types choose here, and
//! no feature of ours.

use std::marker::PhantomData;
use std::sync::mpsc;

use anyaccel::{Error, Result};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, ExecutionError, StreamId, TensorMetadata};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::custom::{CustomOpIr, HandleContainer, Operation, OperationIr, TensorIr};
use burn_fusion::{Fusion, FusionBackend, FusionRuntime, FusionTensor, get_client};

/// A backend whose tensors are cubecl's, or will be.
pub(super) trait OverCube: Backend {
    /// Launches whatever the tensors still wait for.
    fn resolve(tensors: Vec<FloatTensor<Self>>, device: &CubeDevice) -> Result<Vec<CubeTensor>>;

    fn wrap(tensors: Vec<CubeTensor>, device: &CubeDevice) -> Vec<FloatTensor<Self>>;

    fn discard(tensors: Vec<FloatTensor<Self>>, device: &CubeDevice);
}

impl OverCube for CubeBackend {
    fn resolve(tensors: Vec<CubeTensor>, _: &CubeDevice) -> Result<Vec<CubeTensor>> {
        Ok(tensors)
    }

    fn wrap(tensors: Vec<CubeTensor>, _: &CubeDevice) -> Vec<CubeTensor> {
        tensors
    }

    fn discard(_: Vec<CubeTensor>, _: &CubeDevice) {}
}

impl<B> OverCube for Fusion<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
    B::FusionRuntime: FusionRuntime<FusionDevice = CubeDevice>,
{
    fn resolve(tensors: Vec<FloatTensor<Self>>, device: &CubeDevice) -> Result<Vec<CubeTensor>> {
        let (sender, resolved) = mpsc::channel();
        Exchange::<B>::queue(tensors, Some(sender), Vec::new(), device);
        let launched = get_client::<B>(device).try_sync(|| ());
        launched.map_err(|error| Error::host(format!("burn's fusion failed: {error:?}")))?;
        // Fusion skips an operation whose input could not be computed.
        resolved
            .try_recv()
            .map_err(|_| Error::host("burn could not compute a gradient; read each to learn why"))
    }

    fn wrap(tensors: Vec<CubeTensor>, device: &CubeDevice) -> Vec<FloatTensor<Self>> {
        Exchange::<B>::queue(Vec::new(), None, tensors, device)
    }

    fn discard(tensors: Vec<FloatTensor<Self>>, device: &CubeDevice) {
        Exchange::<B>::queue(tensors, None, Vec::new(), device);
    }
}

/// An operation that takes tensors out of fusion, or puts them in. Fusion searches its queue anew for each operation,
/// and reading, creating or dropping a tensor alone is one.
#[derive(Debug)]
struct Exchange<B> {
    inputs: Vec<TensorIr>,
    /// Where the inputs go.
    taker: Option<mpsc::Sender<Vec<CubeTensor>>>,
    outputs: Vec<(TensorIr, CubeTensor)>,
    backend: PhantomData<B>,
}

impl<B: FusionBackend<FloatTensorPrimitive = CubeTensor>> Exchange<B> {
    fn queue(
        inputs: Vec<FloatTensor<Fusion<B>>>,
        taker: Option<mpsc::Sender<Vec<CubeTensor>>>,
        outputs: Vec<CubeTensor>,
        device: &B::Device,
    ) -> Vec<FloatTensor<Fusion<B>>> {
        let client = get_client::<B>(device);
        let inputs = Vec::from_iter(inputs.into_iter().map(FusionTensor::into_ir));
        let describe = |tensor: &CubeTensor| {
            TensorIr::uninit(client.create_empty_handle(), tensor.shape(), tensor.dtype)
        };
        let described = Vec::from_iter(outputs.iter().map(describe));
        let description = OperationIr::Custom(CustomOpIr::new("anyaccel_exchange", &inputs, &described));
        let outputs = described.into_iter().zip(outputs).collect();
        let exchange = Self { inputs, taker, outputs, backend: PhantomData };
        let outputs = client.register(StreamId::current(), description, exchange);
        // Fusion's thread then works while this one waits for the ranks.
        client.flush_queue();
        outputs
    }
}

impl<B: FusionBackend<FloatTensorPrimitive = CubeTensor>> Operation<B::FusionRuntime> for Exchange<B> {
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        // Fusion itself frees the inputs that nothing else refers to.
        if let Some(taker) = &self.taker {
            let inputs = self.inputs.iter().map(|input| handles.get_float_tensor::<B>(input));
            // Nobody listens once `resolve` has failed.
            let _ = taker.send(inputs.collect());
        }
        self.outputs
            .iter()
            .for_each(|(output, tensor)| handles.register_float_tensor::<B>(&output.id, tensor.clone()));
        Ok(())
    }
}

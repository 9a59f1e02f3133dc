//! Giving every rank the weights of rank 0. It happens once, so on every backend it goes through the host.

use std::any::Any;
use std::collections::{HashMap, VecDeque};

use anyaccel::{Buffer, Communicator, Error, Result};
use burn::module::{Module, ModuleMapper, Param, ParamId, ParameterValue};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Int, Tensor, TensorData};

use crate::parameters::Occurrence;

/// Replaces the tensors of `model`, which has these `occurrences`, once all of rank 0's have arrived.
pub(crate) fn broadcast<M: Module>(
    model: &mut M,
    occurrences: Vec<Occurrence>,
    world: &Communicator,
) -> Result<()> {
    let mut replacer = Replacer::default();
    for (index, occurrence) in occurrences.into_iter().enumerate() {
        if occurrence.first_clone == index {
            let own = (occurrence.download)().map_err(Error::host)?;
            replacer.values.insert(index, of_rank_0(own, world)?);
        }
        let place = (occurrence.parameter.id, occurrence.parameter.path);
        replacer.places.entry(place).or_default().push_back(occurrence.first_clone);
    }
    let replaced = model.clone().map(&mut replacer);
    if replacer.is_lost || replacer.places.values().any(|left| !left.is_empty()) {
        return Err(Error::host(
            "the model's `map` does not reach the same tensors, by the same names, as its `visit`; \
             mend its implementation of `Module`",
        ));
    }
    *model = replaced;
    Ok(())
}

fn of_rank_0(own: TensorData, world: &Communicator) -> Result<TensorData> {
    if own.as_bytes().is_empty() {
        return Ok(own);
    }
    let mut buffer = Buffer::from_slice(own.as_bytes(), world.stream())?;
    world.broadcast(&mut buffer, 0)?;
    let bytes = buffer.to_vec(world.stream())?;
    TensorData::try_from_bytes_vec(bytes, own.shape().clone(), own.dtype()).map_err(Error::host)
}

#[derive(Default)]
struct Replacer {
    path: Vec<String>,
    /// Which value belongs at each id and path. Only a module that does not name its fields has several there.
    places: HashMap<(ParamId, String), VecDeque<usize>>,
    values: HashMap<usize, TensorData>,
    /// The `Param` made of each value. Tied weights must stay clones, or their gradients would not add up.
    made: HashMap<usize, Box<dyn Any>>,
    is_lost: bool,
}

impl Replacer {
    fn replace<const D: usize, K: Basic + 'static>(
        &mut self,
        param: Param<Tensor<D, K>>,
        finish: impl FnOnce(Tensor<D, K>) -> Tensor<D, K>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: ParameterValue,
    {
        let index = self.places.get_mut(&(param.id, self.path.join("."))).and_then(VecDeque::pop_front);
        let made = index.and_then(|index| {
            if let Some(data) = self.values.remove(&index) {
                let new = |old: Tensor<D, K>| finish(Tensor::from_data(data, (&old.device(), old.dtype())));
                self.made.insert(index, Box::new(param.clone().map(new)));
            }
            self.made.get(&index)?.downcast_ref().cloned()
        });
        self.is_lost |= made.is_none();
        made.unwrap_or(param)
    }
}

impl ModuleMapper for Replacer {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_trained = param.is_require_grad();
        self.replace(param, |new| if is_trained { new.require_grad() } else { new })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param, |new| new)
    }

    fn map_bool<const D: usize>(&mut self, param: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
        self.replace(param, |new| new)
    }
}

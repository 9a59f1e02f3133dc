//! Ranks laid out along named axes.

use super::communicator::Communicator;
use crate::{Error, Result};

/// A communicator's ranks as a grid with named axes, such as data × tensor × pipeline.
///
/// Neighbouring ranks differ in the last axis, so put the one with the most traffic there: it then stays within a node.
///
/// ```
/// use anyaccel::{Communicator, DeviceManager, Mesh};
///
/// let world = Communicator::join(anyaccel::manager()?.assigned_device()?)?;
/// let width = world.size().min(8);
/// let mesh = Mesh::new(&world, &[("data", world.size() / width), ("tensor", width)])?;
/// let tensor = mesh.axis("tensor")?;
/// assert_eq!((tensor.rank().get(), tensor.size()), (world.rank().get() % width, width));
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Debug)]
pub struct Mesh(Vec<(String, Communicator)>);

impl Mesh {
    /// [Splits](Communicator::split) `world` along each axis, given by its name and size. The sizes must multiply to
    /// the world's. It blocks until all ranks have called it, with the same axes.
    pub fn new(world: &Communicator, axes: &[(&str, u32)]) -> Result<Self> {
        if axes.iter().try_fold(1u32, |ranks, (_, size)| ranks.checked_mul(*size)) != Some(world.size()) {
            let ranks = world.size();
            return Err(Error::invalid(format!(
                "the sizes of the mesh {axes:?} do not multiply to its {ranks} ranks"
            )));
        }
        for (index, (name, _)) in axes.iter().enumerate() {
            if axes[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(Error::invalid(format!("the mesh has two axes called {name:?}")));
            }
        }
        let (rank, mut stride) = (world.rank().get(), world.size());
        let along = |&(name, size): &(&str, u32)| {
            stride /= size;
            let coordinate = rank / stride % size;
            Ok((name.into(), world.split_for(axes, rank - coordinate * stride, coordinate.into())?))
        };
        axes.iter().map(along).collect::<Result<_>>().map(Self)
    }

    /// The ranks that differ from this one only along the axis `name`. Its rank is this one's coordinate there.
    pub fn axis(&self, name: &str) -> Result<&Communicator> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, axis)| axis).ok_or_else(|| {
            let names: Vec<_> = self.0.iter().map(|(name, _)| name).collect();
            Error::invalid(format!("the mesh has no axis {name:?}, only {names:?}"))
        })
    }
}

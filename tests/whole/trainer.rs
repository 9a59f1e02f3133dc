use anyaccel::{Buffer, Communicator, Result};

#[path = "../../examples/train/model.rs"]
#[allow(dead_code)]
mod model;

/// The training example's model, for a job of one.
pub struct Trainer<'a>(model::Model, &'a Communicator);

impl<'a> Trainer<'a> {
    pub fn new(world: &'a Communicator) -> Result<Self> {
        Ok(Self(model::Model::new(world.device(), &mut fastrand::Rng::with_seed(0))?, world))
    }

    /// A few rows are enough, and much quicker to simulate than a whole batch.
    pub fn batch() -> Vec<u8> {
        model::sample(b"some text to learn from", &mut fastrand::Rng::with_seed(0))[..4 * model::WINDOW]
            .to_vec()
    }

    pub fn train(&mut self, batch: &Buffer<u8>) -> Result<()> {
        self.0.backward(batch, self.1).and_then(|()| self.0.update())
    }

    pub fn take_loss(&mut self) -> Result<f32> {
        self.0.take_loss(self.1)
    }
}

//! Fits a curve with a custom operation and a sharded optimizer, whose gradients travel as bf16:
//!
//! ```text
//! torchrun --nproc-per-node=2 --no-python target/release/examples/sharded
//! ```

mod gate;
mod optimizer;

use anyaccel::{Communicator, DeviceManager, Reduction};
use anyaccel_candle::{Collectives, device_for};
use candle_core::{DType, Error, Result, Tensor, Var};

use gate::Gate;
use optimizer::ShardedAdam;

const POINTS: usize = 120;
const HIDDEN: usize = 15;

fn train() -> Result<()> {
    let joined = anyaccel::manager().and_then(|manager| Communicator::join(manager.assigned_device()?));
    let world = joined.map_err(Error::wrap)?;
    let device = device_for(world.device())?;

    let share = world.shard(POINTS).map_err(Error::wrap)?;
    let x = Tensor::from_iter(share.map(|point| 4.0 * point as f32 / POINTS as f32 - 2.0), &device)?;
    let (inputs, wanted) = (Tensor::stack(&[&x, &x.ones_like()?], 1)?, (2.0 * x)?.sin()?.unsqueeze(1)?);

    let mut random = fastrand::Rng::with_seed(0);
    let mut weights = |rows, columns| {
        Var::from_vec((0..rows * columns).map(|_| random.f32() - 0.5).collect(), (rows, columns), &device)
    };
    let (a, b, output) = (weights(2, HIDDEN)?, weights(2, HIDDEN)?, weights(HIDDEN, 1)?);
    let gate = Gate::new(world.device())?;
    let loss = || {
        let hidden = gate.apply(&inputs.matmul(&a)?, &inputs.matmul(&b)?)?;
        candle_nn::loss::mse(&hidden.matmul(&output)?, &wanted)
    };
    let report = |when: &str| -> Result<()> {
        if let Some(mean) = loss()?.reduce_to(&world, Reduction::Average, 0)? {
            println!("{when} loss {:.4} on {:?}", mean.to_scalar::<f32>()?, device.location());
        }
        Ok(())
    };

    let mut optimizer =
        ShardedAdam::new(&world, vec![a.clone(), b.clone(), output.clone()], 0.03, DType::BF16)?;
    report("first")?;
    for _ in 0..200 {
        optimizer.step(&loss()?.backward()?)?;
    }
    report("final")
}

fn main() {
    if let Err(error) = train() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}

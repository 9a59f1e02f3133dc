//! The example's operation and optimizer, against candle's own.

use candle_nn::{AdamW, Optimizer, ParamsAdamW};

use super::gate::Gate;
use super::optimizer::ShardedAdam;
use super::*;

fn random(seed: u64, shape: (usize, usize), device: &Device) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed);
    Tensor::from_vec((0..shape.0 * shape.1).map(|_| 2.0 * random.f32() - 1.0).collect(), shape, device)
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, within: f64) {
    assert_eq!(found.dims(), expected.dims());
    for (found, expected) in values(found).unwrap().into_iter().zip(values(expected).unwrap()) {
        assert!((found - expected).abs() <= within, "{found} is not {expected}");
    }
}

#[test]
fn custom_operation_has_candles_values_and_gradients_on_any_views() -> Result<()> {
    let (device, gate) = (assigned_device()?, Gate::new(assigned())?);
    let (x, constant) = (Var::from_tensor(&random(1, (6, 6), &device)?)?, random(2, (6, 6), &device)?);
    let pairs = [
        (x.as_tensor().clone(), x.as_tensor().clone()),
        (x.t()?, x.narrow(0, 1, 1)?.broadcast_as((6, 6))?),
        (x.narrow(0, 1, 3)?, x.narrow(0, 2, 3)?),
        (constant.clone(), x.sqr()?),
        (x.sqr()?, constant),
    ];
    for (a, b) in pairs {
        let (ours, candles) = (gate.apply(&a, &b)?, (a.silu()? * &b)?);
        assert_close(&ours, &candles, 1e-5);
        let [ours, candles] = [ours, candles].map(|y| y.t()?.exp()?.sum_all()?.backward());
        assert_close(ours?.get(&x).unwrap(), candles?.get(&x).unwrap(), 1e-4);
    }
    Ok(())
}

#[test]
fn ranks_with_a_sharded_optimizer_take_the_steps_of_one_with_candles() {
    on_ranks(3, |rank, world, device| {
        let gate = Gate::new(world.device())?;
        for (travel, within) in [(DType::F32, 1e-5), (DType::BF16, 2e-3)] {
            // 35 weights, which need padding.
            let model = |seed: u64| {
                let weights = (seed..).zip([(2, 7), (2, 7), (7, 1)]);
                weights.map(|(seed, shape)| Var::from_tensor(&random(seed, shape, device)?)).collect()
            };
            let (shards, whole): (Result<Vec<_>>, Result<Vec<_>>) = (model(10 * u64::from(rank)), model(0));
            let (shards, whole) = (shards?, whole?);
            let mut ours = ShardedAdam::new(&world, shards.clone(), 0.01, travel)?;
            let mut candles =
                AdamW::new(whole.clone(), ParamsAdamW { lr: 0.01, weight_decay: 0.0, ..Default::default() })?;
            for step in 0..5 {
                let batch = random(100 + step, (12, 2), device)?;
                let hidden = (batch.matmul(&whole[0])?.silu()? * batch.matmul(&whole[1])?)?;
                candles.backward_step(&hidden.matmul(&whole[2])?.sqr()?.mean_all()?)?;

                let share = &batch.chunk(world.size() as usize, 0)?[rank as usize];
                let hidden = gate.apply(&share.matmul(&shards[0])?, &share.matmul(&shards[1])?)?;
                ours.step(&hidden.matmul(&shards[2])?.sqr()?.mean_all()?.backward()?)?;
            }
            shards.iter().zip(&whole).for_each(|(ours, candles)| assert_close(ours, candles, within));
        }
        Ok(())
    });
}

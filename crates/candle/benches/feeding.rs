//! How fast candle is fed batches of 64 MiB: by `Tensor::from_slice`, and by the prefetcher.
//!
//! Both loops take the same batches from ordinary memory and run the same step on each. They alternate, and the
//! medians are compared. A round includes starting the prefetcher and ends when the result is on the host.

use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor, bail};

const SIDE: usize = 4096;
const BATCH_BYTES: usize = SIDE * SIDE * size_of::<f32>();
/// Enough different batches that none stays in the processor's cache.
const DISTINCT: usize = 8;
const BATCHES: usize = 48;
const ROUNDS: usize = 5;

/// Multiplies each batch by `weights`. Gives the seconds since `start`, and the sum of the products.
fn consume(
    start: Instant,
    batches: impl Iterator<Item = Result<Tensor>>,
    weights: &Tensor,
) -> Result<(f64, Tensor)> {
    let mut total = Tensor::zeros((SIDE, weights.dim(1)?), DType::F32, weights.device())?;
    for batch in batches {
        total = (total + batch?.matmul(weights)?)?;
    }
    weights.device().synchronize()?;
    Ok((start.elapsed().as_secs_f64(), total))
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

fn main() -> Result<()> {
    let device = anyaccel_candle::assigned_device()?;
    if device.is_cpu() {
        println!("skipped: feeding needs a GPU and the `cuda` feature");
        return Ok(());
    }
    let batch =
        |seed: usize| Vec::from_iter((0..SIDE * SIDE).map(|index| ((index + seed) % 251 * seed) as f32));
    let slices = Vec::from_iter((1..=DISTINCT).map(batch));
    let tensors = slices.iter().map(|slice| Tensor::from_slice(slice, (SIDE, SIDE), &Device::Cpu));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;

    for columns in [64, 4096] {
        let weights = Tensor::rand(0f32, 1.0, (SIDE, columns), &device)?;
        let (mut plain, mut prefetched) = (Vec::new(), Vec::new());
        // The first round warms both up.
        for round in 0..=ROUNDS {
            let direct = slices.iter().cycle().take(BATCHES);
            let direct = direct.map(|slice| Tensor::from_slice(slice, (SIDE, SIDE), &device));
            let (theirs, expected) = consume(Instant::now(), direct, &weights)?;
            let ahead = tensors.clone().into_iter().cycle().take(BATCHES).map(Ok);
            let (ours, found) =
                consume(Instant::now(), anyaccel_candle::prefetch(ahead, 2, &device)?, &weights)?;
            if expected.ne(&found)?.max_all()?.to_scalar::<u8>()? != 0 {
                bail!("the two loops computed different results");
            }
            if round > 0 {
                plain.push(theirs);
                prefetched.push(ours);
            }
        }
        let (plain, prefetched) = (median(plain), median(prefetched));
        let rate = |seconds: f64| (BATCHES * BATCH_BYTES) as f64 / seconds / 1e9;
        println!(
            "step of {SIDE}x{SIDE}x{columns}: from_slice {:.1} GB/s, prefetch {:.1} GB/s, ratio {:.2}",
            rate(plain),
            rate(prefetched),
            plain / prefetched
        );
    }
    Ok(())
}

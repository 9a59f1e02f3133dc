//! What averaging burn's gradients adds to a bare all-reduce of as many bytes.
//!
//! Start it with any number of ranks. One rank does all the same work but exchanges nothing, so it shows the cost without
//! the noise of a transport.
//!
//! The gradients are those of 100 linear layers, fresh from a backward pass in each round. The two sides take turns to
//! go first, each after a barrier, and a round counts as long as its slowest rank.
//!
//! Processes that share a card take turns of about 2 ms on it, and a second rank adds about two such turns. So the target is
//! for ranks with a card each, or for one rank.

use std::time::Instant;

use anyaccel::{Buffer, Error, Reduction, Result, Wait};
use anyaccel_burn::{DataParallel, assigned_device};
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;

const LAYERS: usize = 100;
/// A layer's gradient is 1 MiB.
const WIDTH: usize = 512;
const WARM_UP: usize = 4;
const ROUNDS: usize = 61;

fn quartiles(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| values[values.len() * quarter / 4]);
    format!("{median:.2} ms (quartiles {low:.2} and {high:.2})")
}

fn main() -> Result<()> {
    let device = assigned_device()?.autodiff();
    let layer = LinearConfig::new(WIDTH, WIDTH).with_bias(false);
    let mut model: Vec<Linear> = (0..LAYERS).map(|_| layer.init(&device)).collect();
    let parallel = DataParallel::join(&mut model, &device)?;
    let world = parallel.communicator();
    let mut bare = Buffer::<f32>::zeroed(LAYERS * WIDTH * WIDTH, world.stream())?;
    let idle = || device.sync().map_err(Error::host);

    let mut times = Vec::new();
    for round in 0..WARM_UP + ROUNDS {
        let output =
            model.iter().fold(Tensor::<2>::ones([8, WIDTH], &device), |input, layer| layer.forward(input));
        let mut gradients = GradientsParams::from_grads(output.sum().backward(), &model);
        assert_eq!(gradients.len(), LAYERS);
        idle()?;
        let mut pair = [0.0; 2];
        for side in [round % 2, 1 - round % 2] {
            world.barrier()?;
            let start = Instant::now();
            if side == 0 {
                world.all_reduce(&mut bare, Reduction::Average)?.wait()?;
            } else {
                parallel.__average(&mut gradients)?;
            }
            // What is left to burn's threads counts too.
            idle()?;
            pair[side] = start.elapsed().as_secs_f64() * 1e3;
        }
        times.push(pair);
    }

    let mut slowest = Buffer::from_slice(times[WARM_UP..].as_flattened(), world.stream())?;
    world.all_reduce(&mut slowest, Reduction::Max)?;
    let slowest = slowest.to_vec(world.stream())?;
    if world.rank().get() == 0 {
        let of = |figure: fn(&[f64]) -> f64| quartiles(slowest.chunks(2).map(figure).collect());
        println!("{parallel:?}");
        println!("bare {}", of(|pair| pair[0]));
        println!("burn {}", of(|pair| pair[1]));
        println!("added {}", of(|pair| pair[1] - pair[0]));
    }
    Ok(())
}

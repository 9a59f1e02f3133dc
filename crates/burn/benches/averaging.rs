//! What averaging burn's gradients adds to a bare all-reduce of as many bytes.
//!
//! Start it with any number of ranks. One rank does all the same work but exchanges nothing, so it shows the cost without
//! the noise of a transport.
//!
//! The gradients are those of 100 linear layers, fresh from a backward pass in each round. The two sides take turns to
//! go first, each after a barrier, and a round counts as long as its slowest rank. With a number as an argument, a small
//! and an odd model come first, whose sizes are drawn from that seed.
//!
//! Processes that share a card take turns of about 2 ms on it, and a second rank adds about two such turns. So the target is
//! for ranks with a card each, or for one rank.
//!
//! On the CPU the gradients are copied into a bucket and out of it, and the copy out goes to fresh pages. For large ones,
//! those two copies take about twice as long as the all-reduce.

use std::time::Instant;

use anyaccel::{Buffer, Error, Reduction, Result, Wait};
use anyaccel_burn::{DataParallel, assigned_device};
use burn::nn::{Initializer, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;

const LAYERS: usize = 100;
/// A layer's gradient is 1 MiB.
const WIDTH: usize = 512;
const WARM_UP: usize = 4;
const ROUNDS: usize = 41;

fn quartiles(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| values[values.len() * quarter / 4]);
    format!("{median:.3} (quartiles {low:.3} and {high:.3})")
}

fn main() -> Result<()> {
    if let Some(seed) = std::env::args().find_map(|argument| argument.parse().ok()) {
        let mut random = fastrand::Rng::with_seed(seed);
        measure(random.usize(2..6), random.usize(16..48))?;
        measure(random.usize(10..40), random.usize(100..300) | 1)?;
    }
    measure(LAYERS, WIDTH)
}

fn measure(layers: usize, width: usize) -> Result<()> {
    let device = assigned_device()?.autodiff();
    // Random weights would shrink the values to subnormal ones, which a CPU is slow with.
    let weights = Initializer::Constant { value: 1.0 / width as f64 };
    let layer = LinearConfig::new(width, width).with_bias(false).with_initializer(weights);
    let mut model: Vec<Linear> = (0..layers).map(|_| layer.init(&device)).collect();
    let parallel = DataParallel::join(&mut model, &device)?;
    let world = parallel.communicator();
    let mut bare = Buffer::<f32>::zeroed(layers * width * width, world.stream())?;
    let idle = || device.sync().map_err(Error::host);

    let mut times = Vec::new();
    for round in 0..WARM_UP + ROUNDS {
        let output =
            model.iter().fold(Tensor::<2>::ones([8, width], &device), |input, layer| layer.forward(input));
        let mut gradients = GradientsParams::from_grads(output.sum().backward(), &model);
        assert_eq!(gradients.len(), layers);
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
        println!("{layers} layers of {width} × {width}, in ms: {parallel:?}");
        println!("bare {}", of(|pair| pair[0]));
        println!("burn {}", of(|pair| pair[1]));
        println!("added {}", of(|pair| pair[1] - pair[0]));
        // One rank's bare all-reduce does nothing.
        if world.size() > 1 {
            println!("ratio {}", of(|pair| pair[1] / pair[0]));
        }
    }
    Ok(())
}

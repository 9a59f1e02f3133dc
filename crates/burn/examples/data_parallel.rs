//! Trains a small burn network to tell three spirals apart, alone or with one process for each device:
//!
//! ```text
//! anyaccel run -n 2 -- target/release/examples/data_parallel
//! ```
//!
//! The lines marked `anyaccel` are all that differs from plain burn. The ranks share out the same batches that one
//! process would see, so any number of them that divides the batch reaches the same loss.

use anyaccel_burn::{DataParallel, assigned_device}; // anyaccel
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;

const BATCH: usize = 120;
const HIDDEN: usize = 32;
const STEPS: u64 = 200;

#[derive(Module, Debug)]
struct Network {
    hidden: Linear,
    output: Linear,
}

impl Network {
    fn loss(&self, points: Tensor<2>, classes: Tensor<1, Int>) -> Tensor<1> {
        let scores = self.output.forward(self.hidden.forward(points).tanh());
        CrossEntropyLossConfig::new().init(&scores.device()).forward(scores, classes)
    }
}

/// Points and their classes.
fn spirals(seed: u64, device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let classes: Vec<i32> = (0..BATCH).map(|_| random.i32(0..3)).collect();
    let points = classes.iter().flat_map(|&class| {
        let radius = random.f32();
        let angle = 2.1 * class as f32 + 3.0 * radius + 0.5 * random.f32();
        [2.0 * radius * angle.cos(), 2.0 * radius * angle.sin()]
    });
    let points = Tensor::from_data(TensorData::new(points.collect(), [BATCH, 2]), device);
    (points, Tensor::from_data(TensorData::new(classes, [BATCH]), device))
}

fn train() -> Result<(), Box<dyn std::error::Error>> {
    let device = assigned_device()?.autodiff(); // anyaccel
    device.seed(0);
    let mut network = Network {
        hidden: LinearConfig::new(2, HIDDEN).init(&device),
        output: LinearConfig::new(HIDDEN, 3).init(&device),
    };
    let mut optimizer = AdamConfig::new().init();
    let parallel = DataParallel::join(&mut network, &device)?; // anyaccel
    let route = if parallel.goes_through_host() { "through the host" } else { "on the device" }; // anyaccel
    println!("{:?}, averaging {route}", parallel.communicator()); // anyaccel

    let (test_points, test_classes) = spirals(STEPS, &device);
    let test =
        |network: &Network| network.loss(test_points.clone(), test_classes.clone()).into_scalar::<f32>();
    println!("first loss {:.4}", test(&network));
    for step in 0..STEPS {
        let (points, classes) = spirals(step, &device);
        let (points, classes) = (parallel.shard(points)?, parallel.shard(classes)?); // anyaccel
        let mut gradients = GradientsParams::from_grads(network.loss(points, classes).backward(), &network);
        parallel.average(&mut gradients)?; // anyaccel
        network = optimizer.step(0.03, network, gradients);
    }
    println!("final loss {:.4}", test(&network));
    Ok(())
}

fn main() {
    if let Err(error) = train() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}

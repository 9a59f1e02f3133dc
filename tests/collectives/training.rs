//! The example's model, trained on two devices from one thread.

#[path = "../../examples/train/model.rs"]
mod model;

use anyaccel::Prefetcher;
use model::Model;

use super::*;

const STEPS: usize = 6;

/// The mean loss of the first step, and of the last.
fn train(devices: &[Device]) -> [f32; 2] {
    let ranks = Communicator::for_devices(devices).unwrap();
    let replica = |rank: &Communicator| {
        let mut random = fastrand::Rng::with_seed(0);
        let (model, share) = (Model::new(rank.device(), &mut random).unwrap(), model::share(rank));
        let text = include_bytes!("../../examples/train/text.txt");
        let batches = (0..STEPS).map(move |_| model::sample(text, &mut random)[share.clone()].to_vec());
        (model, Prefetcher::new(batches, 2, rank.device()).unwrap())
    };
    let mut replicas: Vec<_> = ranks.iter().map(replica).collect();
    let alone: Vec<_> =
        devices.iter().flat_map(|&device| Communicator::for_devices(&[device]).unwrap()).collect();
    let losses = [(); STEPS].map(|()| {
        for ((model, batches), rank) in replicas.iter_mut().zip(&ranks) {
            model.backward(&batches.next().unwrap().unwrap(), rank).unwrap();
        }
        replicas.iter_mut().for_each(|(model, _)| model.update().unwrap());
        replicas.iter_mut().zip(&alone).map(|((model, _), own)| model.take_loss(own).unwrap()).sum()
    });
    [losses[0], losses[STEPS - 1]]
}

fn assert_two_devices_reach_the_loss_of_one() {
    let all = devices();
    let ([first, alone], [_, together]) = (train(&all[..1]), train(&all));
    assert!(alone < first - 0.5, "it learns: {first} to {alone}");
    assert!((together - alone).abs() < 1e-3, "{together} against {alone}");
}

#[test]
fn one_thread_on_two_cpu_devices_reaches_the_loss_of_one() {
    cpu(2).env("ANYACCEL_CPU_DELAY_SEED", "3").run(|_| assert_two_devices_reach_the_loss_of_one());
}

#[anyaccel_attributes::compiler_test]
fn one_thread_on_two_cuda_devices_reaches_the_loss_of_one_with_a_compiler() {
    Sim::cuda().devices(2).delays(3).run(|_| assert_two_devices_reach_the_loss_of_one());
}

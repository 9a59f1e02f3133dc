//! Memory that a held collective keeps, when one thread serves every rank.

use std::time::Duration;

use anyaccel::{Buffer, Communicator, Error, Prefetcher, Reduction, Wait};
use anyaccel_harness::Sim;

use crate::{assert_holds, devices, filled, machines, ranks};

const MIB: usize = 1 << 20;

/// Runs `step` on each rank in turn, after it has issued a collective whose buffer it dropped.
fn between_the_ranks_calls(step: fn(&Communicator)) {
    for sim in machines(2) {
        sim.env("ANYACCEL_MEMORY_LIMIT", "64MiB").run(|_| {
            let options = Communicator::options().timeout(Duration::from_secs(30));
            let ranks = options.for_devices(&devices()).unwrap();
            let mut sums: Vec<_> = ranks.iter().map(|rank| filled(rank, 1.0, 4)).collect();
            for (rank, sum) in ranks.iter().zip(&mut sums) {
                drop(Buffer::<u8>::new(40 * MIB, rank.device()).unwrap());
                rank.start_barrier().unwrap();
                step(rank);
                rank.all_reduce(sum, Reduction::Sum).unwrap();
            }
            sums.iter().for_each(|sum| assert_holds(sum, 2.0));
        });
    }
}

#[test]
fn allocating_at_the_limit_does_not_wait_for_a_held_collective() {
    between_the_ranks_calls(|rank| {
        let _fits = Buffer::<u8>::new(42 * MIB, rank.device()).unwrap();
        assert!(matches!(Buffer::<u8>::new(42 * MIB, rank.device()), Err(Error::OutOfMemory { .. })));
    });
}

#[test]
fn emptying_the_cache_does_not_wait_for_a_held_collective() {
    between_the_ranks_calls(|rank| {
        rank.device().empty_cache().unwrap();
        assert!(rank.device().memory_stats().unwrap().reserved_bytes < 40 * MIB as u64);
    });
}

#[test]
fn a_prefetcher_does_not_wait_for_batches_in_a_held_collective() {
    between_the_ranks_calls(|rank| {
        for batch in Prefetcher::new(vec![vec![1f32; 8]; 6], 1, rank.device()).unwrap() {
            rank.all_reduce(&mut batch.unwrap(), Reduction::Sum).unwrap();
        }
    });
}

#[test]
fn growing_frees_no_plain_segment_while_a_collective_waits_for_its_peer() {
    Sim::hip().devices(2).run(|sim| {
        let ranks = ranks();
        let grow = |mebibytes: usize| drop(Buffer::<u8>::new(mebibytes * MIB, ranks[0].device()).unwrap());
        let gate = sim.hold_on(1, ranks[1].stream().raw().0);
        let barriers: Vec<_> = ranks.iter().map(|rank| rank.start_barrier().unwrap()).collect();
        sim.reset_calls();
        (100..110).step_by(2).for_each(grow);
        assert_eq!(sim.count("hipFree"), 0, "on a real card that waits for the device");
        drop(gate);
        barriers.iter().for_each(|barrier| barrier.wait().unwrap());
        grow(200);
        assert!(sim.count("hipFree") > 0);
    });
}

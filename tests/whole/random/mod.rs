//! Random programs over several streams, devices, threads and communicators, some of which are aborted. Every read
//! gives what running the program in order gives, or else an error that an abort accounts for.
//!
//! `PROGRAMS` sets how many each test runs.

mod collective;
mod local;
mod model;
mod program;
mod site;

use anyaccel::{Device, DeviceManager, Result};
use fastrand::Rng;
use program::{Program, Tally};
use site::{Machine, Site};

use crate::support::cpu;

const STEPS: u64 = 40;

fn run_program(sites: &[Site], seed: u64, tally: &mut Tally) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    // One in 32 is large enough to be staged.
    let len = if seed % 32 == 31 { 300_000 } else { 256 << random.u8(..6) };
    let mut program = Program {
        sites,
        random,
        len,
        tally,
        model: Default::default(),
        arrays: Vec::new(),
        recordings: Vec::new(),
        communicators: Vec::new(),
        formed: 0,
        aborted: 0,
        aborters: Vec::new(),
        readings: Vec::new(),
        scratch: Vec::new(),
    };
    for step in 0..STEPS {
        // So that the heap keeps growing, which is when streams trade memory. On a GPU it is slow.
        if seed < 200 && step == seed % STEPS {
            sites[0].device.empty_cache()?;
        }
        // Half of the programs have no collectives, which slow the host and so hide missing waits.
        let communicates = seed % 8 < 4 && program.random.u8(..3) == 0;
        let elsewhere = program.random.u8(..8) == 0;
        let mut step = || if communicates { program.collective_step() } else { program.local_step() };
        if elsewhere { std::thread::scope(|scope| scope.spawn(step).join().unwrap())? } else { step()? }
    }
    program.finish()
}

/// Programs run side by side, sharing each device's default stream and memory.
fn run_programs(devices: &[Device], machine: Machine, programs: u64, threads: u64) {
    let programs = std::env::var("PROGRAMS").map_or(programs, |count| count.parse().unwrap());
    let run_from = |first| {
        let sites: Vec<_> = devices.iter().map(|&device| Site::new(device, &machine)).collect();
        let mut tally = Tally::default();
        for seed in (first..programs).step_by(threads as usize) {
            let run = std::panic::AssertUnwindSafe(|| run_program(&sites, seed, &mut tally).unwrap());
            std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("program {seed} failed"));
        }
        tally
    };
    let tallies: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|first| scope.spawn(move || run_from(first))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    devices.iter().for_each(|&device| device.manager().synchronize(device).unwrap());
    let total = |count: fn(&Tally) -> u64| tallies.iter().map(count).sum::<u64>();
    let counts = [total(|t| t.collectives), total(|t| t.poisoned), total(|t| t.rebuilt)];
    let [collectives, poisoned, rebuilt] = counts;
    println!(
        "{programs} programs agreed on {}: {collectives} collectives, {poisoned} refusals, {rebuilt} communicators rebuilt",
        devices[0]
    );
    assert!(programs < 20 || !counts.contains(&0), "the programs never came to some of these");
}

#[test]
fn random_programs_match_running_in_order_with_delays() {
    let mut devices = cpu(|settings| (settings.cpu_devices, settings.cpu_delay_seed) = (3, Some(1)));
    // A second backend, which is reached through the host.
    devices.extend(cpu(|settings| settings.cpu_delay_seed = Some(2)));
    run_programs(&devices, Machine::Real, 200, 4);
}

#[cfg(all(target_os = "linux", feature = "cuda", feature = "hip", feature = "hpu"))]
mod simulated {
    use anyaccel_attributes::compiler_test;
    use anyaccel_harness::Sim;

    use super::*;

    fn run_on(machine: Sim, most_devices: usize) {
        let programs = std::env::var("PROGRAMS").unwrap_or("40".into());
        machine.delays(1).env("PROGRAMS", programs).run(|sim| {
            let mut devices = anyaccel::manager().unwrap().devices().unwrap();
            assert_eq!(devices.len(), most_devices);
            devices.extend(cpu(|_| ()));
            run_programs(&devices, Machine::Simulated(sim.clone()), 0, 3);
        });
    }

    #[compiler_test]
    fn random_programs_match_running_in_order_on_cuda() {
        run_on(Sim::cuda().devices(3), 3);
    }

    #[compiler_test]
    fn random_programs_match_running_in_order_on_hip() {
        run_on(Sim::hip().devices(3), 3);
    }

    #[test]
    fn random_programs_match_running_in_order_on_gaudi() {
        run_on(Sim::gaudi().devices(1), 1);
    }
}

/// With one GPU, each communicator has one rank.
#[test]
#[ignore = "needs a GPU"]
fn random_programs_match_running_in_order_on_a_gpu() {
    let gpu = anyaccel::select_device(Some("gpu"), anyaccel::Requirements::KERNELS).unwrap();
    run_programs(&[gpu, cpu(|_| ())[0]], Machine::Real, 10_000, 8);
}

#[cfg(feature = "opencl")]
#[test]
#[ignore = "needs an OpenCL device and clang"]
fn random_programs_match_running_in_order_on_opencl() {
    let mut devices = anyaccel::OpenClManager::new().devices().unwrap();
    devices.extend(cpu(|_| ()));
    run_programs(&devices, Machine::Real, 200, 3);
}

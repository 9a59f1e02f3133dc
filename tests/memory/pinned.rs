//! The cache of pinned memory, and a driver that will not pin.

use anyaccel::{Buffer, Device, Error, PinnedBuffer};
use anyaccel_harness::{Sim, eventually};

use crate::stats;
use crate::support::{MIB, assigned, cpu};

fn wait_until_pinned_is_at_most(bytes: usize, device: Device) {
    eventually(|| stats(device).pinned_bytes <= bytes as u64);
}

#[test]
fn the_cache_keeps_what_is_in_use_now() {
    let device = cpu(|settings| settings.pinned_cache = 16 * MIB as u64)[0];
    let pin = |bytes| PinnedBuffer::<u8>::new(bytes, device).unwrap();
    drop((0..15).map(|_| pin(MIB)).collect::<Vec<_>>());
    pin(4 * MIB).write().unwrap()[0] = 7;
    for _ in 0..3 {
        // One that can never stay pushes nothing else out.
        drop(pin(17 * MIB));
        wait_until_pinned_is_at_most(16 * MIB, device);
        assert_eq!(pin(4 * MIB).read().unwrap()[0], 7, "new memory would be zeroed");
    }
}

fn copies_work_with_one_warning(sim: Sim, refuse: impl Fn(&anyaccel_harness::Control)) {
    let program = |sim: &_| {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        assigned().memory_info().unwrap();
        refuse(sim);
        for len in [1, 3 * MIB + 5] {
            let data: Vec<u32> = (0..len as u32).collect();
            assert!(Buffer::from_slice(&data, assigned()).unwrap().to_vec(None).unwrap() == data);
        }
        assert!(stats(assigned()).staging_bytes < MIB as u64);
    };
    sim.run_then(program, |output| {
        assert_eq!(String::from_utf8_lossy(&output.stderr).matches("cannot pin host memory").count(), 1);
    });
}

#[test]
fn ordinary_copies_work_when_nothing_can_be_pinned() {
    // Running out, and the operating system's refusal.
    for (sim, call, status) in [
        (Sim::cuda(), "cuMemHostAlloc", 2),
        (Sim::cuda(), "cuMemHostAlloc", 304),
        (Sim::hip(), "hipHostMalloc", 2),
    ] {
        copies_work_with_one_warning(sim.delays(1), |sim| {
            (1..100).for_each(|nth| sim.fail(call, nth, status));
            assert!(matches!(
                PinnedBuffer::<u8>::new(1, assigned()),
                Err(Error::OutOfMemory { .. } | Error::Driver { .. })
            ));
        });
    }
}

#[test]
fn gaudi_copies_through_the_little_that_it_can_pin() {
    let sim = Sim::gaudi().env("ANYACCEL_COPY_THREADS", "1");
    copies_work_with_one_warning(sim, |sim| (1..=6).for_each(|nth| sim.fail("synHostMalloc", nth, 2)));
}

//! The cache, its limit, and pinned memory.

use anyaccel::{Buffer, DeviceManager, Error, Grid, Kernel, PinnedBuffer, Prefetcher, Program};
use anyaccel_harness::eventually;

use crate::support::{Gate, MIB, cpu, stream};

#[test]
fn a_limit_is_met_by_waiting_for_buffers_that_a_slow_stream_still_reads() {
    let device = cpu(|settings| settings.memory_limit = Some(1 << 30))[0];
    let (own, slow) = (stream(device), stream(device));
    let read = |data: &[u32], sum: &mut [u32]| {
        std::thread::sleep(std::time::Duration::from_millis(3));
        sum[0] += data[0];
    };
    let read = Kernel::new(&Program::source(""), "read", read, device).unwrap();
    let mut sum = Buffer::<u32>::zeroed(1, &slow).unwrap();
    for round in 1..=100 {
        let mut data = Buffer::<u32>::new(40 * MIB, &own).unwrap();
        data.slice_mut(..1).unwrap().fill(round, &own).unwrap();
        // SAFETY: only the Rust body runs.
        unsafe { read.launch(Grid::linear(1), (&data, &mut sum), &slow) }.unwrap();
    }
    assert_eq!(sum.to_vec(&slow).unwrap(), [5050]);
    assert!(device.memory_stats().unwrap().peak_reserved_bytes <= 1 << 30);
}

#[test]
fn running_out_reports_what_was_asked_what_is_free_and_what_is_cached() {
    let device = cpu(|settings| settings.memory_limit = Some(16 * MIB as u64))[0];
    let held = [Buffer::<u8>::new(8 * MIB, device).unwrap(), Buffer::new(1024, device).unwrap()];
    let error = Buffer::<u8>::new(7 * MIB, device).unwrap_err();
    let Error::OutOfMemory { requested, free, cached, .. } = error else { panic!("{error}") };
    assert_eq!([requested, free, cached].map(|bytes| bytes as usize), [7 * MIB, 6 * MIB, 2 * MIB - 1024]);
    assert!(error.to_string().contains("ANYACCEL_MEMORY_LIMIT"));
    drop(held);
    Buffer::<u8>::new(16 * MIB, &stream(device)).expect("the caches are released for it");
}

#[test]
fn memory_that_one_stream_has_finished_with_serves_another() {
    let device = cpu(|_| ())[0];
    let (first, second) = (stream(device), stream(device));
    let gate = Gate::close(&first);
    let address = Buffer::<u8>::zeroed(4 * MIB, &first).unwrap().raw();
    let while_busy = Buffer::<u8>::new(4 * MIB, &second).unwrap();
    assert_ne!(while_busy.raw(), address);
    drop(gate);
    first.synchronize().unwrap();
    assert_eq!(Buffer::<u8>::new(4 * MIB, &second).unwrap().raw(), address);
}

#[test]
fn statistics_follow_the_cache_and_emptying_it_returns_everything() {
    let device = cpu(|_| ())[0];
    let stats = || device.memory_stats().unwrap();
    for _ in 0..10 {
        let _buffer = Buffer::<f32>::zeroed(1000, device).unwrap();
        assert_eq!(stats().live_bytes, 4096);
    }
    drop(PinnedBuffer::<u8>::new(MIB, device).unwrap());
    let before = stats();
    assert_eq!((before.live_bytes, before.allocations, before.driver_allocations), (0, 10, 1));
    assert_eq!((before.cached_bytes, before.pinned_bytes), (2 * MIB as u64, MIB as u64));
    device.empty_cache().unwrap();
    assert_eq!(
        (stats().reserved_bytes, stats().pinned_bytes, stats().peak_reserved_bytes),
        (0, 0, 2 * MIB as u64)
    );
}

#[test]
fn unused_pinned_memory_is_recycled_up_to_its_cap() {
    let device = cpu(|settings| settings.pinned_cache = 4 * MIB as u64)[0];
    let pin = || PinnedBuffer::<u8>::new(MIB, device).unwrap();
    let address = pin().raw();
    assert_eq!(pin().raw(), address);
    drop((0..16).map(|_| pin()).collect::<Vec<_>>());
    eventually(|| device.memory_stats().unwrap().pinned_bytes <= 4 * MIB as u64);
}

#[test]
fn staging_stays_within_its_cap_however_many_threads_copy() {
    let device = cpu(|settings| (settings.cpu_delay_seed, settings.copy_threads) = (Some(1), Some(64)))[0];
    std::thread::scope(|scope| {
        for value in 0..20 {
            scope.spawn(move || {
                let (stream, data) = (stream(device), vec![value as u8; 16 * MIB + value]);
                assert!(Buffer::from_slice(&data, &stream).unwrap().to_vec(&stream).unwrap() == data);
            });
        }
    });
    assert!((1..=128 * MIB as u64).contains(&device.memory_stats().unwrap().staging_bytes));
}

#[test]
fn a_host_that_runs_ahead_of_the_device_does_not_pile_up_batches() {
    let device = cpu(|settings| settings.cpu_delay_seed = Some(1))[0];
    let slow = |_: &[u8]| std::thread::sleep(std::time::Duration::from_millis(2));
    let slow = Kernel::new(&Program::source(""), "slow", slow, device).unwrap();
    for batch in Prefetcher::new((0..60).map(|_| vec![0u8; 2 * MIB]), 2, device).unwrap() {
        // SAFETY: only the Rust body runs.
        unsafe { slow.launch(Grid::linear(1), (&batch.unwrap(),), None) }.unwrap();
    }
    device.manager().synchronize(device).unwrap();
    assert!(device.memory_stats().unwrap().peak_reserved_bytes <= (2 * 2 + 2 + 1) * 2 * MIB as u64);
}

#[test]
fn a_kernel_body_that_panics_is_a_fault_that_later_calls_name() {
    let device = cpu(|_| ())[0];
    let kernel = Kernel::new(&Program::source(""), "stray", |data: &mut [u8]| data[9] = 1, device).unwrap();
    let mut data = Buffer::<u8>::new(1, device).unwrap();
    // SAFETY: only the Rust body runs.
    unsafe { kernel.launch(Grid::linear(1), (&mut data,), None) }.unwrap();
    for error in [data.to_vec(None).unwrap_err(), Buffer::<u8>::new(1, device).unwrap_err()] {
        let message = error.to_string();
        assert!(
            matches!(error, Error::Fault { .. })
                && message.contains("\"stray\" panicked: index out of bounds"),
            "{message}"
        );
    }
}

//! Forking before and after the driver has started.

use anyaccel::{Buffer, DeviceManager, Error, Graph, PinnedBuffer, Prefetcher, Priority, Wait};
use anyaccel_harness::Sim;

use crate::support::{MIB, assigned, fork, join, stream};

/// Runs `child` in a forked process, and fails if that panics or hangs.
fn in_a_child(child: impl FnOnce()) {
    join(fork(child, libc::_exit));
}

fn list_then_use_in_a_child() {
    let manager = anyaccel::manager().unwrap();
    assert_eq!(manager.name(), "cuda");
    assert!(!manager.devices().unwrap()[0].info().unwrap().name.is_empty());
    in_a_child(|| {
        let data = vec![5u8; 4 * MIB];
        assert!(Buffer::from_slice(&data, assigned()).unwrap().to_vec(None).unwrap() == data);
    });
}

/// `driver_calls` counts the calls made so far, where that can be known.
fn use_then_fork(driver_calls: impl Fn() -> usize) {
    let (device, stream) = (assigned(), stream(assigned()));
    let mut buffer = Buffer::<u8>::zeroed(MIB, &stream).unwrap();
    let graph = Graph::capture(&stream, || buffer.fill(1, None)).unwrap();
    let (event, pinned) = (stream.record().unwrap(), PinnedBuffer::<u8>::new(8, device).unwrap());
    let mut batches = Prefetcher::new(std::iter::repeat(vec![0u8; 8]), 2, device).unwrap();
    batches.next().unwrap().unwrap();
    in_a_child(|| {
        let before = driver_calls();
        for outcome in [
            buffer.fill(0, None),
            event.wait(),
            pinned.read().map(drop),
            batches.next().unwrap().map(drop),
            device.manager().create_stream(device, Priority::HIGH).map(drop),
            device.manager().devices().map(drop),
            Buffer::<u8>::new(1, device).map(drop),
        ] {
            assert!(matches!(outcome, Err(Error::Forked { .. })), "{outcome:?}");
        }
        drop((buffer, graph, event, pinned, batches, stream));
        assert_eq!(driver_calls(), before);
    });
    assert_eq!(Buffer::from_slice(&[1u8], device).unwrap().to_vec(None).unwrap(), [1]);
}

#[test]
fn a_process_lists_devices_and_its_child_uses_one() {
    Sim::cuda().run(|sim| {
        list_then_use_in_a_child();
        assert!(!sim.started());
    });
}

#[test]
fn a_child_gets_that_error_on_a_new_stream_while_another_thread_holds_the_allocators_lock() {
    Sim::none().run(|_| {
        // The lock is held while their caches are listed.
        let used: Vec<_> = (0..2000).map(|_| stream(assigned())).collect();
        used.iter().for_each(|stream| drop(Buffer::<u8>::new(1, stream).unwrap()));
        let (device, new) = (assigned(), stream(assigned()));
        std::thread::scope(|scope| {
            let allocate = || assert!(matches!(Buffer::<u8>::new(1, &new), Err(Error::Forked { .. })));
            let forking = scope.spawn(move || (0..200).for_each(|_| in_a_child(allocate)));
            while !forking.is_finished() {
                device.memory_stats().unwrap();
            }
        });
    });
}

#[test]
fn a_child_forked_after_the_start_gets_an_error_and_leaves_the_driver_alone() {
    Sim::cuda().run(|sim| use_then_fork(|| sim.count("")));
}

#[test]
fn background_work_that_a_child_inherits_is_an_error_there() {
    Sim::none().run(|_| {
        let (stream, (entered, has_entered)) = (stream(assigned()), std::sync::mpsc::channel());
        let gate = crate::support::Gate::close(&stream);
        let mut transfer = Some(Buffer::<u8>::new(MIB, &stream).unwrap().upload_owned(vec![1; MIB], &stream));
        let busy = stream.clone();
        let request = anyaccel::Request::from_blocking(move || (entered.send(()), busy.synchronize()).1);
        request.mark_pending();
        assert!(!request.is_complete().unwrap() && has_entered.recv().is_ok());
        in_a_child(|| {
            for outcome in [transfer.take().unwrap().join().map(drop).map_err(Error::from), request.wait()] {
                assert!(matches!(outcome, Err(Error::Forked { .. })), "{outcome:?}");
            }
        });
        drop(gate);
        transfer.unwrap().join().unwrap();
        request.wait().unwrap();
    });
}

#[test]
fn a_child_has_a_pool_of_threads_of_its_own() {
    // It hangs unless every lane joins.
    let meet = || {
        let all = std::sync::Barrier::new(3);
        anyaccel::driver::parallel(3, |_| _ = all.wait());
    };
    Sim::none().run(|_| {
        meet();
        in_a_child(meet);
    });
}

#[test]
#[ignore = "needs a GPU, and a process of its own"]
fn forking_works_before_the_start_and_is_refused_after_it_on_a_gpu() {
    list_then_use_in_a_child();
    use_then_fork(|| 0);
}

//! Threads that meet on captured buffers, and the threads that anyaccel starts.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Waker};
use std::time::Instant;

use anyaccel::{Buffer, Error, Graph, Group, Request, Wait};
use anyaccel_harness::eventually;

use crate::support::{GLIMPSE, Gate, MIB, PATIENCE, cpu, in_time, stream};

/// A buffer of zeros, and a graph that fills it with ones.
fn captured(device: anyaccel::Device) -> (Buffer<u8>, Graph) {
    let mut buffer = Buffer::zeroed(4, device).unwrap();
    let graph = Graph::capture(device, || buffer.fill(1, None)).unwrap();
    (buffer, graph)
}

#[test]
fn two_loans_can_each_read_the_others_captured_buffer() {
    in_time(|| {
        let (device, both_lent) = (cpu(|_| {})[0], &Barrier::new(2));
        let ((a, _first), (b, _second)) = (captured(device), captured(device));
        std::thread::scope(|scope| {
            for (ours, theirs) in [(&a, &b), (&b, &a)] {
                let read = move |_, _| (both_lent.wait(), theirs.to_vec(None).unwrap()).1;
                scope.spawn(move || assert_eq!(stream(device).lend((ours,), read).unwrap(), [0; 4]));
            }
        });
    });
}

#[test]
fn a_replay_waits_for_a_loan_of_what_it_writes() {
    let device = cpu(|_| {})[0];
    let (buffer, mut graph) = captured(device);
    std::thread::scope(|scope| {
        let during = stream(device).lend((&buffer,), |_, _| {
            scope.spawn(move || graph.replay(None).unwrap());
            std::thread::sleep(GLIMPSE);
            buffer.to_vec(None).unwrap()
        });
        assert_eq!(during.unwrap(), [0; 4]);
    });
    assert_eq!(buffer.to_vec(None).unwrap(), [1; 4]);
}

#[test]
fn a_thread_that_reads_during_replays_sees_only_whole_ones() {
    const LEN: usize = 32 << 10;
    let device = cpu(|_| {})[0];
    let (mut output, mut even, mut odd) = (
        Buffer::<u8>::zeroed(LEN, device).unwrap(),
        Buffer::zeroed(LEN, device).unwrap(),
        Buffer::zeroed(LEN, device).unwrap(),
    );
    odd.fill(1, None).unwrap();
    // Each replay swaps the two, and leaves 9 in the output only while it runs.
    let mut graph = Graph::capture(device, || {
        output.copy_from(&even, None)?;
        even.copy_from(&odd, None)?;
        odd.copy_from(&output, None)?;
        output.fill(9, None)?;
        output.copy_from(&even, None)
    })
    .unwrap();
    std::thread::scope(|scope| {
        let replays = scope.spawn(move || (0..1001).for_each(|_| graph.replay(None).unwrap()));
        let reader = stream(device);
        while !replays.is_finished() {
            let seen = output.clone_to(&reader).unwrap().to_vec(&reader).unwrap();
            assert!(seen == [0; LEN] || seen == [1; LEN]);
        }
    });
    assert!(output.to_vec(&stream(device)).unwrap() == [1; LEN]);
}

#[test]
fn of_two_loans_that_would_wait_for_each_other_one_gets_an_error() {
    let outcomes = in_time(|| {
        let (device, both_lent) = (cpu(|_| {})[0], &Barrier::new(2));
        let ((a, writes_a), (b, writes_b)) = (captured(device), captured(device));
        std::thread::scope(|scope| {
            let threads = [(&a, writes_b), (&b, writes_a)].map(|(ours, mut graph)| {
                let replay = move |_, _| (both_lent.wait(), graph.replay(None)).1;
                scope.spawn(move || stream(device).lend((ours,), replay).unwrap())
            });
            threads.map(|thread| thread.join().unwrap())
        })
    });
    let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    assert!(matches!(&errors[..], [error] if error.to_string().contains("would deadlock")), "{errors:?}");
}

/// A copy through the host goes in pieces of 64 MiB.
const TWO_PIECES: usize = 64 * MIB + 1;

/// Copies `source` to `target`, of another backend, and replays `graph` on another thread as soon as that can be.
fn copy_beside_a_replay(target: &mut Buffer<u8>, source: &Buffer<u8>, mut graph: Graph) {
    let (held, replayed) = (stream(target.device()), AtomicBool::new(false));
    let (gate, device) = (Gate::close(&held), source.device());
    std::thread::scope(|scope| {
        scope.spawn(|| target.copy_from(source, &held).unwrap());
        // The first piece has been read, and its upload waits for the gate.
        eventually(|| device.memory_stats().unwrap().staging_bytes > 0);
        scope.spawn(|| replayed.store(graph.replay(None).is_ok(), Ordering::Relaxed));
        std::thread::sleep(GLIMPSE);
        drop(gate);
    });
    assert!(replayed.into_inner());
}

fn ends(buffer: &Buffer<u8>) -> [u8; 2] {
    [0, buffer.len() - 1].map(|index| buffer.slice(index..=index).unwrap().to_vec(None).unwrap()[0])
}

#[test]
fn no_replay_comes_between_the_pieces_of_a_copy_through_the_host() {
    let large = || {
        // With delays, the CPU backend stages its copies.
        let device = cpu(|settings| settings.cpu_delay_seed = Some(1))[0];
        Buffer::<u8>::zeroed(TWO_PIECES, device).unwrap()
    };
    let (mut source, mut target) = (large(), large());
    let writer = Graph::capture(source.device(), || source.fill(1, None)).unwrap();
    copy_beside_a_replay(&mut target, &source, writer);
    assert_eq!((ends(&target), ends(&source)), ([0, 0], [1, 1]));

    let source =
        Buffer::<u8>::zeroed(TWO_PIECES, cpu(|settings| settings.cpu_delay_seed = Some(1))[0]).unwrap();
    let writer = Graph::capture(target.device(), || target.fill(2, None)).unwrap();
    copy_beside_a_replay(&mut target, &source, writer);
    assert!(matches!(ends(&target), [0, 0] | [2, 2]));
}

#[test]
fn joining_a_transfer_that_was_awaited_is_an_error() {
    let mut transfer = Buffer::<u8>::new(4, cpu(|_| {})[0]).unwrap().upload_owned(vec![1; 4], None);
    transfer.wait().unwrap();
    let mut poll = || std::pin::Pin::new(&mut transfer).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(poll(), std::task::Poll::Ready(Ok(_))));
    assert!(matches!(poll(), std::task::Poll::Ready(Err(_))));
    let error = transfer.join().unwrap_err();
    assert!(error.to_string().contains("was awaited before"), "{error}");
    assert!(error.into_inner().is_none());
}

#[test]
#[cfg(target_os = "linux")]
fn blocking_requests_leave_few_threads_behind() {
    anyaccel_harness::Sim::none().run(|_| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let finished = || {
            let request = Request::from_blocking(|| Ok(()));
            request.mark_pending();
            request.wait().map(|()| request).unwrap()
        };
        let dropped = (0..500).map(|_| (drop(finished()), threads()).1).max().unwrap();
        assert!(dropped < 50, "{dropped} threads");
        let mut kept = Vec::new();
        let most = (0..500).map(|_| (kept.push(finished()), threads()).1).max().unwrap();
        assert!(most < 120, "{most} threads");
    });
}

#[test]
fn polling_a_growing_group_costs_the_same_each_time() {
    let (group, failed, pending, start) = (Group::new(), Request::new(), Request::new(), Instant::now());
    [&failed, &pending].into_iter().for_each(Request::mark_pending);
    failed.complete(Err(Error::host("on purpose")));
    // Looking at every member at each poll would be 10¹⁰ looks.
    for _ in 0..100_000 {
        group.push(&failed);
        assert!(group.is_complete().is_err() && start.elapsed() < 6 * PATIENCE);
    }
    for _ in 0..100_000 {
        group.push(&pending);
        assert!(!group.is_complete().unwrap() && start.elapsed() < 6 * PATIENCE);
    }
    pending.complete(Ok(()));
    assert!(group.wait().is_err());
}

#[test]
fn a_groups_completion_leaves_out_later_members_and_outlives_clearing() {
    let (group, [first, second]) = (Group::new(), [(); 2].map(|()| Request::new()));
    [&first, &second].into_iter().for_each(Request::mark_pending);
    group.push(&first);
    let early = group.completion();
    group.push(&second);
    let late = group.completion();
    group.clear();
    assert!(group.is_complete().unwrap() && !early.is_complete().unwrap());
    first.complete(Ok(()));
    second.complete(Err(Error::host("on purpose")));
    assert!(late.wait().is_err() && early.is_complete().unwrap());
}

//! A host that drops memory faster than the device finishes with it.

use std::task::{Context, Waker};
use std::time::Duration;

use anyaccel::{Buffer, Graph, Grid, Kernel, PinnedBuffer, Prefetcher, Program, Stream};

use crate::support::{GLIMPSE, Gate, MIB, in_time, stream};
use crate::{cpu_with, marked, stats};

const SIZE: usize = 16 * MIB;
const BACKLOG: usize = 256 * MIB;

fn slow_down(stream: &Stream) {
    let body = || std::thread::sleep(Duration::from_millis(3));
    let kernel = Kernel::new(&Program::source(""), "slow", body, stream.device()).unwrap();
    // SAFETY: the kernel takes no arguments.
    unsafe { kernel.launch(Grid::linear(1), (), stream) }.unwrap();
}

/// Drops a new buffer that `reader` has yet to use.
fn hand_over(from: &Stream, reader: &Stream) {
    marked(SIZE, 1, from).unwrap().slice_mut(..1).unwrap().fill(2, reader).unwrap();
}

#[test]
fn dropped_buffers_pile_up_no_higher_than_256_mib_or_the_live_bytes() {
    for (pages, live) in [(true, 0), (false, 0), (true, 512 * MIB)] {
        let device = cpu_with(pages, None);
        let (quick, slow, _live) = (stream(device), stream(device), Buffer::<u8>::new(live, device).unwrap());
        for _ in 0..150 {
            slow_down(&slow);
            hand_over(&quick, &slow);
        }
        // On a loaded machine a wait may give up, and let a few more through.
        let most = live + BACKLOG.max(live) + 8 * SIZE;
        assert!(stats(device).peak_reserved_bytes <= most as u64, "{:?}", stats(device));
    }
}

#[test]
fn dropped_pinned_buffers_pile_up_no_higher_either() {
    let device = cpu_with(true, None);
    let (slow, mut input) = (stream(device), Buffer::<u8>::new(4 * MIB, device).unwrap());
    let gate = Gate::close(&slow);
    let mut step = || {
        slow_down(&slow);
        input.upload_pinned(&PinnedBuffer::new(4 * MIB, device).unwrap(), &slow).unwrap();
        stats(device).pinned_bytes
    };
    (0..BACKLOG / (4 * MIB)).for_each(|_| _ = step());
    (0..100).for_each(|_| slow_down(&slow));
    drop(gate);
    assert!((0..100).map(|_| step()).max().unwrap() <= (BACKLOG + 2 * SIZE) as u64);
}

#[test]
fn work_that_cannot_finish_delays_only_a_few_allocations() {
    let device = cpu_with(true, None);
    let (quick, stuck) = (stream(device), stream(device));
    let (_gate, start) = (Gate::close(&stuck), std::time::Instant::now());
    (0..128).for_each(|_| hand_over(&quick, &stuck));
    // A wait for each would take 28 s.
    assert!((250..14_000).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
}

#[test]
fn a_capture_never_waits_for_the_backlog() {
    let time_in_a_capture = |_| {
        let device = cpu_with(true, None);
        let (quick, stuck) = (stream(device), stream(device));
        let _gate = Gate::close(&stuck);
        marked(2 * BACKLOG, 1, &quick).unwrap().slice_mut(..1).unwrap().fill(2, &stuck).unwrap();
        let start = std::time::Instant::now();
        Graph::capture(&quick, || Buffer::<u8>::new(SIZE, &quick).map(drop)).unwrap();
        start.elapsed()
    };
    // A wait would last this long each time.
    assert!((0..5).map(time_in_a_capture).any(|time| time < Duration::from_millis(250)));
}

#[test]
fn polling_a_prefetcher_does_not_wait_for_memory_even_for_batches_drawn_before_it_was_async() {
    let work = stream(cpu_with(true, Some(2 * MIB)));
    let gate = Gate::close(&work);
    drop(marked(2 * MIB, 1, &work).unwrap());
    let batches = Prefetcher::new([vec![1u8], vec![2]], 3, work.device()).unwrap();
    std::thread::sleep(GLIMPSE);
    let mut batches = in_time(|| {
        let mut batches = batches.into_async();
        for _ in 0..2 {
            assert!(
                std::pin::pin!(batches.next()).poll(&mut Context::from_waker(Waker::noop())).is_pending()
            );
        }
        batches
    });
    drop(gate);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let all = std::iter::from_fn(|| runtime.block_on(batches.next())).map(|batch| batch?.to_vec(None));
    assert_eq!(all.collect::<anyaccel::Result<Vec<_>>>().unwrap(), [[1], [2]]);
}

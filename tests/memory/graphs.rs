//! Reusing the temporaries of a capture.

use anyaccel::{Buffer, Graph, Grid, Kernel, Program, Stream};
use anyaccel_harness::Sim;

use crate::support::{Gate, MIB, assigned, stream};
use crate::{cpu_with, stats};

/// Passes `input` through temporaries of the given sizes, each on the next stream, and gives the last.
fn chain(input: &Buffer<u8>, sizes: &[usize], streams: &[Stream]) -> anyaccel::Result<Buffer<u8>> {
    let mut last = input.clone_to(&streams[0])?;
    for (&size, stream) in sizes.iter().zip(streams.iter().cycle()) {
        let mut next = Buffer::new(size, &streams[0])?;
        next.fill(0, stream)?;
        next.slice_mut(size - 1..)?.copy_from(last.slice(last.len() - 1..)?, stream)?;
        last = next;
    }
    Ok(last)
}

/// The simulation runs a graph's branches in the worst order, so a missing edge shows.
#[test]
fn a_graph_holds_the_peak_of_its_temporaries_and_computes_the_same() {
    // Their sum is 120 MiB. Those in different plain segments cannot be joined.
    for (sim, most) in [(Sim::none(), 12), (Sim::cuda().delays(1), 12), (Sim::hip(), 24)] {
        sim.run(|_| {
            let (streams, mut random) = ([(); 3].map(|()| stream(assigned())), fastrand::Rng::with_seed(1));
            let sizes: Vec<_> = (0..60).map(|_| random.usize(MIB + 1..=3 * MIB)).collect();
            let (mut input, mut output) = (Buffer::zeroed(1, assigned()).unwrap(), None);
            let capture = || chain(&input, &sizes, &streams).map(|last| output = Some(last));
            let mut graph = Graph::capture(&streams[0], capture).unwrap();
            assert!(stats(assigned()).live_bytes <= most * MIB as u64, "{:?}", stats(assigned()));
            let output = output.unwrap();
            for value in 1..4 {
                input.fill(value, None).unwrap();
                graph.replay(&streams[1]).unwrap();
                let found = output.to_vec(None).unwrap();
                assert!(
                    found.split_last().is_some_and(|(&last, rest)| last == value && !rest.contains(&value))
                );
            }
            drop((graph, input, output));
            assert_eq!(stats(assigned()).live_bytes, 0);
        });
    }
}

#[test]
fn memory_is_reused_only_after_a_reader_on_another_branch() {
    Sim::cuda().run(|_| {
        let (main, side) = (stream(assigned()), stream(assigned()));
        let mut seen = Buffer::<u8>::zeroed(64, &main).unwrap();
        let step = || {
            let mut first = Buffer::new(64, &main)?;
            first.fill(1, &main)?;
            seen.copy_from(&first, &side)?;
            let address = first.raw();
            drop(first);
            let mut second = Buffer::<u8>::new(64, &main)?;
            assert_eq!(second.raw(), address);
            second.fill(2, &main)
        };
        Graph::capture(&main, step).unwrap().replay(&main).unwrap();
        assert_eq!(seen.to_vec(None).unwrap(), [1; 64]);
    });
}

#[test]
fn a_replay_waits_for_readers_of_an_output_that_shares_memory_with_temporaries() {
    let main = stream(cpu_with(true, None));
    let (device, mut outputs) = (main.device(), Vec::new());
    let mut input = Buffer::from_slice(&[5u8; 64], &main).unwrap();
    let step = || {
        drop(input.clone_to(&main)?);
        outputs = Buffer::<u8>::new(64, &main)?.split(&[32, 32])?;
        outputs[0].fill(1, &main)
    };
    let mut graph = Graph::capture(&main, step).unwrap();
    graph.replay(&main).unwrap();
    let (reader, unwritten) = (stream(device), outputs.remove(1));
    drop(outputs);
    input.fill(9, &main).unwrap();
    let gate = Gate::close(&reader);
    let seen = unwritten.clone_to(&reader).unwrap();
    graph.replay(&main).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(20));
    drop(gate);
    assert_eq!(seen.to_vec(&reader).unwrap(), [5; 32]);
}

#[test]
fn what_was_put_into_a_joined_buffer_is_never_overwritten_in_silence() {
    let stream = stream(cpu_with(true, None));
    let fill: fn(&mut Buffer<u8>) -> _ = |state| state.fill(7, None);
    for seed in [fill, |state| state.upload(&[7, 7], None)] {
        let mut parts = Vec::new();
        let write_one_part = || {
            Buffer::<u8>::zeroed(2, &stream).map(drop)?;
            parts = Buffer::<u8>::new(2, &stream)?.split(&[1, 1])?;
            parts[0].fill(1, &stream)
        };
        let mut graph = Graph::capture(&stream, write_one_part).unwrap();
        graph.replay(&stream).unwrap();
        let mut joined = Buffer::join(parts).unwrap();
        seed(&mut joined).unwrap();
        assert!(graph.replay(&stream).unwrap_err().to_string().contains("before the capture"));
    }
}

#[test]
fn what_was_put_into_a_buffer_from_outside_is_never_overwritten_in_silence() {
    let stream = stream(cpu_with(true, None));
    let add =
        Kernel::new(&Program::source(""), "add", |sum: &mut [u8]| sum[0] += 1, stream.device()).unwrap();
    let after_a_temporary =
        || Buffer::<u8>::zeroed(1, &stream).map(drop).and_then(|()| Buffer::<u8>::new(1, &stream));
    let (mut kept, mut seen) = (None, Buffer::<u8>::zeroed(1, &stream).unwrap());

    let only_read = Graph::capture(&stream, || seen.copy_from(&*kept.insert(after_a_temporary()?), &stream));
    assert!(only_read.unwrap_err().to_string().contains("before the capture"));

    // SAFETY: only the Rust body runs.
    let accumulate = || unsafe { add.launch(Grid::linear(1), (kept.insert(after_a_temporary()?),), &stream) };
    let mut graph = Graph::capture(&stream, accumulate).unwrap();
    kept.as_mut().unwrap().fill(7, &stream).unwrap();
    assert!(graph.replay(&stream).unwrap_err().to_string().contains("before the capture"));

    let fill: fn(&mut Buffer<u8>) -> _ = |state| state.fill(7, None);
    for seed in [fill, |state| state.upload(&[7], None)] {
        // SAFETY: only the Rust body runs.
        let increment = |state: &mut Buffer<u8>| unsafe { add.launch(Grid::linear(1), (state,), &stream) };
        let mut graph = Graph::capture(&stream, || increment(kept.insert(after_a_temporary()?))).unwrap();
        let state = kept.as_mut().unwrap();
        (0..3).for_each(|_| graph.replay(&stream).and_then(|()| increment(state)).unwrap());
        seed(state).unwrap();
        assert!(graph.replay(&stream).unwrap_err().to_string().contains("before the capture"));
    }

    let mut parts = Vec::new();
    let write_one_part = || {
        Buffer::<u8>::zeroed(2, &stream).map(drop)?;
        parts = Buffer::<u8>::new(2, &stream)?.split(&[1, 1])?;
        parts[0].fill(1, &stream)
    };
    let mut graph = Graph::capture(&stream, write_one_part).unwrap();
    graph.replay(&stream).unwrap();
    parts[1].fill(5, &stream).unwrap();
    assert!(graph.replay(&stream).unwrap_err().to_string().contains("before the capture"));

    let with_a_table = || {
        let mut table = Buffer::<u8>::new(1, &stream)?;
        seen.copy_from(&table, &stream)?;
        std::thread::scope(|scope| scope.spawn(|| table.upload(&[4], &stream)).join().unwrap())?;
        drop(table);
        Buffer::<u8>::zeroed(1, &stream).map(drop)
    };
    let mut graph = Graph::capture(&stream, with_a_table).unwrap();
    (0..2).for_each(|_| graph.replay(&stream).unwrap());
    assert_eq!(seen.to_vec(&stream).unwrap(), [4]);
}

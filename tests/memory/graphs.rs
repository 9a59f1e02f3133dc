//! Reusing the temporaries of a capture.

use anyaccel::{Buffer, Graph, Stream};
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

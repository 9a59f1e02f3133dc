//! Buffers that outlive the capture in which they took the memory of temporaries.

use std::ops::Range;

use anyaccel::{Buffer, Error, Graph, Grid, Kernel, Program, Result, Stream};
use anyaccel_harness::Sim;

use crate::support::{GLIMPSE, Gate, MIB, assigned, stream};
use crate::{cpu_with, stats};

fn after_a_temporary(len: usize, stream: &Stream) -> Result<Buffer<u8>> {
    let mut temporary = Buffer::<u8>::new(len, stream)?;
    temporary.fill(99, stream)?;
    let address = temporary.raw();
    drop(temporary);
    Buffer::new(len, stream).inspect(|buffer| assert_eq!(buffer.raw(), address))
}

/// Adds one to a buffer's first byte, on the CPU.
fn incrementer(stream: &Stream) -> impl Fn(&mut Buffer<u8>) -> Result<()> {
    let add =
        Kernel::new(&Program::source(""), "add", |sum: &mut [u8]| sum[0] += 1, stream.device()).unwrap();
    // SAFETY: only the Rust body runs.
    move |sum| unsafe { add.launch(Grid::linear(1), (sum,), stream) }
}

/// A graph that copies such a buffer, with it and the copy.
fn copying_a_survivor(len: usize, stream: &Stream) -> (Graph, Buffer<u8>, Buffer<u8>) {
    let (mut input, mut output) = (None, Buffer::zeroed(len, stream).unwrap());
    let graph =
        Graph::capture(stream, || output.copy_from(&*input.insert(after_a_temporary(len, stream)?), stream));
    (graph.unwrap(), input.unwrap(), output)
}

#[test]
fn state_is_kept_however_and_whenever_it_is_written() {
    let stream = stream(cpu_with(true, None));
    let increment = incrementer(&stream);
    let seven = Buffer::from_slice(&[7u8], &stream).unwrap();
    let set = Kernel::new(&Program::source(""), "set", |x: &mut [u8]| x[0] = 7, stream.device()).unwrap();
    type Write<'a> = &'a dyn Fn(&mut Buffer<u8>) -> Result<()>;
    let writes: [Write<'_>; 5] = [
        &|state| state.fill(7, None),
        &|state| state.upload(&[7], None),
        &|state| state.copy_from(&seven, None),
        // SAFETY: only the Rust body runs.
        &|state| unsafe { set.launch(Grid::linear(1), (state,), None) },
        &|state| Graph::capture(&stream, || state.fill(7, None))?.replay(None),
    ];
    for (write, earlier_replays) in writes.into_iter().flat_map(|write| [(write, 0), (write, 40)]) {
        let mut state = None;
        let mut graph =
            Graph::capture(&stream, || increment(state.insert(after_a_temporary(1, &stream)?))).unwrap();
        let mut state = state.unwrap();
        (0..earlier_replays).for_each(|_| graph.replay(&stream).unwrap());
        write(&mut state).unwrap();
        (0..40).for_each(|_| graph.replay(&stream).unwrap());
        assert_eq!(state.to_vec(None).unwrap(), [47]);
    }
}

#[test]
fn parts_that_the_graph_leaves_alone_are_kept() {
    let (stream, mut parts) = (stream(cpu_with(true, None)), Vec::new());
    let write_one_part = || {
        parts = after_a_temporary(2, &stream)?.split(&[1, 1])?;
        parts[0].fill(1, &stream)
    };
    let mut graph = Graph::capture(&stream, write_one_part).unwrap();
    graph.replay(&stream).unwrap();
    let mut joined = Buffer::join(parts).unwrap();
    joined.upload(&[7, 7], None).unwrap();
    graph.replay(&stream).unwrap();
    assert_eq!(joined.to_vec(None).unwrap(), [1, 7]);
}

#[test]
fn a_table_that_another_thread_fills_during_the_capture_is_kept() {
    let stream = stream(cpu_with(true, None));
    let mut seen = Buffer::<u8>::zeroed(1, &stream).unwrap();
    let with_a_table = || {
        let mut table = after_a_temporary(1, &stream)?;
        seen.copy_from(&table, &stream)?;
        std::thread::scope(|scope| scope.spawn(|| table.upload(&[4], &stream)).join().unwrap())?;
        drop(table);
        Buffer::<u8>::zeroed(1, &stream).map(drop)
    };
    let mut graph = Graph::capture(&stream, with_a_table).unwrap();
    (0..2).for_each(|_| graph.replay(&stream).unwrap());
    assert_eq!(seen.to_vec(&stream).unwrap(), [4]);
}

#[test]
fn a_write_within_lend_reaches_a_replay_within_it() {
    let stream = stream(cpu_with(true, None));
    let (mut graph, mut input, output) = copying_a_survivor(1, &stream);
    let address = std::ptr::with_exposed_provenance_mut::<u8>(input.raw() as usize);
    let write_and_replay = |_, _| {
        // SAFETY: the CPU's addresses are the host's, the buffer is lent, and its stream is idle.
        unsafe { address.write(7) };
        graph.replay(&stream)
    };
    stream.lend((&mut input,), write_and_replay).unwrap().unwrap();
    assert_eq!(output.to_vec(None).unwrap(), [7]);
}

#[test]
fn a_replay_waits_for_a_loan_of_one_that_it_only_restores() {
    let (stream, mut kept) = (stream(cpu_with(true, None)), None);
    let mut graph =
        Graph::capture(&stream, || after_a_temporary(1, &stream).map(|new| kept = Some(new))).unwrap();
    let (kept, stream) = (kept.unwrap(), &stream);
    std::thread::scope(|scope| {
        let beside_a_replay = |_, _| {
            let replaying = scope.spawn(move || graph.replay(stream).unwrap());
            std::thread::sleep(GLIMPSE);
            assert!(!replaying.is_finished());
        };
        stream.lend((&kept,), beside_a_replay).unwrap();
    });
}

#[test]
fn a_dropped_graph_lets_go_at_once_and_finishes_its_replay() {
    let work = stream(cpu_with(true, None));
    let (mut graph, mut input, output) = copying_a_survivor(MIB, &work);
    input.fill(7, &work).unwrap();
    graph.replay(&work).unwrap();
    let held = stream(work.device());
    let gate = Gate::close(&held);
    graph.replay(&held).unwrap();
    drop(graph);
    input.forbid_capture().unwrap();
    assert_eq!(stats(work.device()).live_bytes, 2 * MIB as u64);
    drop(gate);
    assert!(output.to_vec(None).unwrap() == vec![7; MIB]);
}

#[test]
fn a_dropped_graphs_backup_is_not_reused_before_the_last_replay_has_read_it() {
    let first = stream(cpu_with(true, None));
    let (second, (mut input, mut gate)) = (stream(first.device()), (None, None));
    let mut output = Buffer::<u8>::zeroed(MIB, &first).unwrap();
    let mut graph = Graph::capture(&first, || {
        gate = Some(Gate::close(&first));
        output.copy_from(&*input.insert(after_a_temporary(MIB, &first)?), &first)
    })
    .unwrap();
    input.unwrap().fill(7, &first).unwrap();
    gate.as_ref().unwrap().let_one_pass();
    graph.replay(&first).and_then(|()| graph.replay(&second)).unwrap();
    drop(graph);
    // By now the second replay has saved the input, and stands before the copy that restores it.
    std::thread::sleep(GLIMPSE);
    Buffer::<u8>::zeroed(MIB, &first).and_then(|_| first.synchronize()).unwrap();
    drop(gate);
    assert!(output.to_vec(None).unwrap() == vec![7; MIB]);
}

#[test]
fn a_replay_that_is_already_queued_does_not_read_the_backup() {
    let stream = stream(cpu_with(true, None));
    let (mut graph, mut input, output) = copying_a_survivor(1, &stream);
    let gate = Gate::close(&stream);
    graph.replay(&stream).unwrap();
    let first = output.clone_to(&stream).unwrap();
    input.fill(7, &stream).unwrap();
    graph.replay(&stream).unwrap();
    drop(gate);
    assert_eq!([first, output].map(|buffer| buffer.to_vec(None).unwrap()), [[99], [7]]);
}

#[test]
fn one_that_only_replays_write_costs_no_memory_and_no_copy() {
    Sim::cuda().run(|sim| {
        let stream = stream(assigned());
        let (mut graph, mut input, output) = copying_a_survivor(MIB, &stream);
        let mut cost = || {
            input.to_vec(None).unwrap();
            sim.reset_calls();
            (0..3).for_each(|_| graph.replay(&stream).unwrap());
            let counts = [sim.count("cuMemcpy"), sim.count("cuGraphInstantiate")];
            input.fill(7, None).unwrap();
            (stats(assigned()).live_bytes as usize / MIB, counts)
        };
        assert_eq!([cost(), cost(), cost()], [(2, [0, 0]), (3, [3, 1]), (3, [3, 0])]);
        assert!(output.to_vec(None).unwrap() == [7; MIB]);
    });
}

#[test]
fn with_no_room_for_a_backup_a_replay_fails_and_loses_nothing() {
    let stream = stream(cpu_with(true, Some(12 * MIB)));
    let (mut graph, mut input, output) = copying_a_survivor(4 * MIB, &stream);
    let ballast = Buffer::<u8>::new(4 * MIB, &stream).unwrap();
    input.fill(7, None).unwrap();
    for _ in 0..2 {
        assert!(matches!(graph.replay(&stream), Err(Error::OutOfMemory { .. })));
    }
    drop(ballast);
    graph.replay(&stream).unwrap();
    assert!(output.to_vec(None).unwrap() == vec![7; 4 * MIB]);
}

#[test]
fn a_driver_that_refuses_the_change_fails_only_the_replays_that_need_it() {
    for call in ["cuStreamGetCaptureInfo", "cuGraphNodeGet", "cuGraphAddMemcpy", "cuGraphAddDependencies"] {
        Sim::cuda().run(|sim| {
            let stream = stream(assigned());
            sim.fail(call, 1, 1);
            let (mut graph, mut input, _output) = copying_a_survivor(1, &stream);
            graph.replay(&stream).unwrap();
            input.fill(7, None).unwrap();
            for _ in 0..2 {
                let refusal = graph.replay(&stream).unwrap_err().to_string();
                assert!(refusal.contains(call) && refusal.contains("before the capture"), "{refusal}");
            }
            assert_eq!(input.to_vec(None).unwrap(), [7]);
        });
    }
}

#[test]
fn failing_any_call_of_the_replay_that_changes_the_graph_gives_an_error_or_the_right_result() {
    let folder = tempfile::tempdir().unwrap();
    let traced = Sim::cuda().env("ANYACCEL_TRACE", folder.path().join("trace.json"));
    [Sim::cuda(), traced].into_iter().for_each(|machine| {
        machine.run(|sim| {
            // Dropping one would call the driver in the background.
            let (stream, mut graphs) = (stream(assigned()), Vec::new());
            for nth in 1.. {
                let (mut graph, mut input, output) = copying_a_survivor(1, &stream);
                input.fill(7, None).unwrap();
                sim.fail("", nth, 1);
                let replayed = graph.replay(&stream);
                let failed = sim.stop_failing();
                if replayed.or_else(|_| graph.replay(&stream)).is_ok() {
                    assert_eq!(output.to_vec(None).unwrap(), [7], "{failed:?}");
                }
                assert_eq!(input.to_vec(None).unwrap(), [7], "{failed:?}");
                graphs.push(graph);
                if failed.is_empty() {
                    return assert!(nth > 8);
                }
            }
        })
    });
}

const LEN: usize = 4;
const SLOTS: usize = 5;

/// Each byte of each slot's buffer, or `None` where it is unspecified.
type Model = [[Option<u8>; LEN]; SLOTS];

#[derive(Debug, Clone)]
enum Step {
    /// Drops the slot's buffer, and allocates another.
    Renew(usize),
    Fill(usize, Range<usize>, u8),
    Copy {
        to: usize,
        from: usize,
        range: Range<usize>,
    },
}

impl Step {
    fn draw(random: &mut fastrand::Rng, may_renew: bool) -> Self {
        let (slot, start) = (random.usize(..SLOTS), random.usize(..LEN) * random.usize(..2));
        let range = start..random.usize(start + 1..=2 * LEN).min(LEN);
        match random.u8(..5) {
            0 | 1 if may_renew => Self::Renew(slot),
            0..=2 => Self::Fill(slot, range, random.u8(..)),
            _ => Self::Copy { to: slot, from: (slot + random.usize(1..SLOTS)) % SLOTS, range },
        }
    }

    fn queue(&self, slots: &mut [Option<Buffer<u8>>], stream: &Stream, home: &Stream) -> Result<()> {
        match self.clone() {
            Self::Renew(slot) => {
                slots[slot] = None;
                Buffer::new(LEN, home).map(|buffer| slots[slot] = Some(buffer))
            }
            Self::Fill(slot, range, value) => {
                slots[slot].as_mut().unwrap().slice_mut(range)?.fill(value, stream)
            }
            Self::Copy { to, from, range } => {
                let [Some(to), Some(from)] = slots.get_disjoint_mut([to, from]).unwrap() else {
                    unreachable!()
                };
                to.slice_mut(range.clone())?.copy_from(from.slice(range)?, stream)
            }
        }
    }

    /// `renewed` gives a new buffer's contents.
    fn apply(&self, model: &mut Model, renewed: impl FnOnce(usize) -> [Option<u8>; LEN]) {
        match self.clone() {
            Self::Renew(slot) => model[slot] = renewed(slot),
            Self::Fill(slot, range, value) => model[slot][range].fill(Some(value)),
            Self::Copy { to, from, range } => range.for_each(|at| model[to][at] = model[from][at]),
        }
    }
}

/// Captures random steps, and then mixes replays with outside writes.
fn check_a_random_graph(seed: u64, streams: &[Stream]) {
    let mut random = fastrand::Rng::with_seed(seed);
    let steps = (0..SLOTS).map(Step::Renew).chain((0..30).map(|_| Step::draw(&mut random, true)));
    let (steps, mut slots) = (Vec::from_iter(steps), [const { None }; SLOTS]);
    let capture = || {
        steps.iter().try_for_each(|step| step.queue(&mut slots, random.choice(streams).unwrap(), &streams[0]))
    };
    let mut graph = Graph::capture(&streams[0], capture).unwrap();

    let (mut model, mut is_written): (Model, _) = ([[None; LEN]; SLOTS], [false; SLOTS]);
    for _ in 0..6 {
        for _ in 0..random.usize(..3) {
            let step = Step::draw(&mut random, false);
            step.queue(&mut slots, random.choice(streams).unwrap(), &streams[0]).unwrap();
            step.apply(&mut model, |_| unreachable!());
            let (Step::Renew(slot) | Step::Fill(slot, ..) | Step::Copy { to: slot, .. }) = step;
            is_written[slot] = true;
        }
        graph.replay(random.choice(streams)).unwrap();
        let before = model;
        for (index, step) in steps.iter().enumerate() {
            let is_dropped =
                |slot| steps[index + 1..].iter().any(|later| matches!(later, &Step::Renew(at) if at == slot));
            step.apply(&mut model, |slot| {
                if is_written[slot] && !is_dropped(slot) { before[slot] } else { [None; LEN] }
            });
        }
        for (slot, expected) in model.iter().enumerate().filter(|_| random.bool()) {
            let found = slots[slot].as_ref().unwrap().to_vec(None).unwrap();
            let is_right = expected
                .iter()
                .zip(&found)
                .all(|(expected, found)| expected.is_none_or(|known| known == *found));
            assert!(is_right, "seed {seed}, slot {slot}: {found:?}, not {expected:?}, after {steps:?}");
        }
    }
}

#[test]
fn random_graphs_keep_all_that_is_written_from_outside() {
    for sim in [Sim::none(), Sim::cuda().delays(1), Sim::hip()] {
        sim.run(|_| {
            let streams = [(); 3].map(|()| stream(assigned()));
            (0..200).for_each(|seed| check_a_random_graph(seed, &streams));
        });
    }
}

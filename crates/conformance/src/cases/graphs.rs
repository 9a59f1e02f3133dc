//! Capturing work and replaying it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyaccel_core::{Buffer, DeviceManager, Error, Graph, GraphPool, PinnedBuffer, Priority, Stream};

use crate::executor::{elsewhere, panic_quietly};
use crate::kernels::Kernels;
use crate::rig::{CHANCE, LEN, Rig, completes_within, holds, stays_pending};
use crate::verdict::{Verdict, require};

cases! {
    work_runs_at_each_replay_and_not_before,
    empty_step_can_be_replayed,
    default_stream_can_be_captured,
    step_may_fork_to_other_streams,
    step_owns_what_it_allocates,
    step_reuses_the_temporaries_that_it_drops,
    what_a_step_allocates_keeps_what_is_written_to_it,
    graphs_of_a_pool_keep_each_others_outputs,
    replay_waits_for_outside_work,
    outside_work_waits_for_a_replay,
    outside_work_waits_for_the_last_of_many_replays,
    graphs_that_share_buffers_wait_for_each_other,
    graph_keeps_its_buffers_alive,
    dropped_graph_finishes_its_replay,
    what_cannot_be_captured_is_refused_where_it_is_called,
    work_on_another_device_is_refused,
    failed_capture_leaves_the_streams_usable,
    another_thread_on_the_same_stream_is_not_captured,
}

fn need_graphs(rig: &Rig) -> Verdict<Kernels> {
    require(rig.manager.capabilities().graphs, "the backend has no graphs")?;
    rig.kernels()
}

/// A graph that copies `input` to `output`. It has been replayed once, since the first time may wait for the device.
fn copying(rig: &Rig, output: &mut Buffer<u32>, input: &Buffer<u32>, stream: &Stream) -> Verdict<Graph> {
    let kernels = need_graphs(rig)?;
    let mut graph = Graph::capture(stream, || kernels.copy(output, input, stream))?;
    graph.replay(stream)?;
    stream.synchronize()?;
    Ok(graph)
}

fn work_runs_at_each_replay_and_not_before(rig: &Rig) -> Verdict {
    let (kernels, a, b) = (need_graphs(rig)?, rig.stream()?, rig.stream()?);
    let (mut data, mut copy) = (rig.filled(1, &a)?, rig.filled(0, &a)?);
    let mut graph = Graph::capture(&a, || {
        kernels.scale_and_add(&mut data, [10, 2], None)?;
        copy.copy_from(&data, None)
    })?;
    holds(&data, 1).and(holds(&copy, 0))?;
    graph.replay(&a)?;
    graph.replay(&b)?;
    graph.replay(None)?;
    holds(&copy, 1222)?;
    data.fill(7, &b)?;
    graph.replay(&a)?;
    holds(&copy, 72)
}

fn empty_step_can_be_replayed(rig: &Rig) -> Verdict {
    need_graphs(rig)?;
    let mut graph = Graph::capture(&rig.stream()?, || Ok(()))?;
    ensure_eq!(graph.device(), rig.device);
    Ok(graph.replay(None)?)
}

fn default_stream_can_be_captured(rig: &Rig) -> Verdict {
    need_graphs(rig)?;
    let mut data = Buffer::<u32>::zeroed(LEN, rig.device)?;
    let mut graph = Graph::capture(rig.device, || data.fill(4, None))?;
    holds(&data, 0)?;
    graph.replay(None)?;
    holds(&data, 4)
}

fn step_may_fork_to_other_streams(rig: &Rig) -> Verdict {
    let (kernels, a, b) = (need_graphs(rig)?, rig.stream()?, rig.stream()?);
    let c = rig.manager.create_stream(rig.device, Priority::HIGH)?;
    let (mut data, mut left, mut right) = (rig.filled(1, &a)?, rig.filled(0, &a)?, rig.filled(0, &a)?);
    let mut unjoined = rig.filled(5, &a)?;
    let mut graph = Graph::capture(&a, || {
        kernels.scale_and_add(&mut unjoined, [10, 5], &c)?;
        kernels.scale_and_add(&mut data, [10, 2], &a)?;
        kernels.copy(&mut left, &data, &b)?;
        kernels.copy(&mut right, &data, &c)?;
        kernels.scale_and_add(&mut data, [10, 3], &a)?;
        kernels.scale_and_add(&mut data, [10, 4], &b)?;
        c.wait_stream(&b)
    })?;
    holds(&unjoined, 5)?;
    graph.replay(&a)?;
    graph.replay(&c)?;
    holds(&left, 12342).and(holds(&right, 12342))?;
    holds(&data, 1_234_234).and(holds(&unjoined, 555))
}

fn step_owns_what_it_allocates(rig: &Rig) -> Verdict {
    let (kernels, a) = (need_graphs(rig)?, rig.stream()?);
    let (input, mut result) = (rig.filled(1, &a)?, None);
    let mut graph = Graph::capture(&a, || {
        let mut scratch = input.clone_to(&a)?;
        kernels.scale_and_add(&mut scratch, [10, 2], &a)?;
        // Larger than anything cached, so that the driver allocates within the capture.
        let mut large = Buffer::new(48 * LEN, &a)?;
        large.slice_mut(..LEN)?.copy_from(&scratch, &a)?;
        result = Some(large.slice(..LEN)?.clone_to(&a)?);
        Ok(())
    })?;
    let bystanders = (0..3).map(|_| rig.filled(9, &a)).collect::<Verdict<Vec<_>>>()?;
    graph.replay(&a)?;
    result.iter().try_for_each(|result| holds(result, 12))?;
    bystanders.iter().try_for_each(|buffer| holds(buffer, 9))?;
    let live = rig.device.memory_stats()?.live_bytes;
    drop(graph);
    ensure!(rig.device.memory_stats()?.live_bytes + (49 << 20) + rig.guard_bytes()? <= live);
    Ok(())
}

fn step_reuses_the_temporaries_that_it_drops(rig: &Rig) -> Verdict {
    let (kernels, a, b) = (need_graphs(rig)?, rig.stream()?, rig.stream()?);
    let mut addresses = [0; 2];
    let temporary = |address: &mut u64| Buffer::<u32>::zeroed(1, &a).map(|buffer| *address = buffer.raw());
    let _probe = Graph::capture(&a, || addresses.iter_mut().try_for_each(temporary))?;
    require(addresses[0] == addresses[1], "the graphs of this runtime have no branches")?;

    let (mut input, mut result) = (rig.filled(0, &a)?, None);
    let before = rig.device.memory_stats()?.live_bytes;
    let mut graph = Graph::capture(&a, || {
        let mut last = input.clone_to(&a)?;
        for stream in [&a, &b, &b].repeat(7) {
            let mut next = Buffer::new(LEN, &a)?;
            next.copy_from(&last, stream)?;
            kernels.scale_and_add(&mut next, [1, 1], stream)?;
            last = next;
        }
        result = Some(last);
        Ok(())
    })?;
    ensure!(rig.device.memory_stats()?.live_bytes <= before + (2 << 20) + 2 * rig.guard_bytes()?);
    for value in [100, 200] {
        input.fill(value, &a)?;
        graph.replay(&a)?;
        result.iter().try_for_each(|result| holds(result, value + 21))?;
    }
    Ok(())
}

fn what_a_step_allocates_keeps_what_is_written_to_it(rig: &Rig) -> Verdict {
    let (kernels, a, b) = (need_graphs(rig)?, rig.stream()?, rig.stream()?);
    let (mut output, mut kept) = (rig.filled(0, &a)?, Vec::new());
    let mut graph = Graph::capture(&a, || {
        let mut temporaries =
            [(); 3].map(|()| Buffer::<u32>::new(LEN, &a)).into_iter().collect::<Result<Vec<_>, _>>()?;
        temporaries.iter_mut().zip([&a, &b, &b]).try_for_each(|(buffer, stream)| buffer.fill(99, stream))?;
        drop(temporaries);
        let (mut sum, input) = (Buffer::new(LEN, &a)?, Buffer::new(LEN, &a)?);
        kernels.scale_and_add(&mut sum, [10, 1], &b)?;
        kernels.copy(&mut output, &input, &a)?;
        kept = vec![sum, input, Buffer::new(LEN, &a)?];
        Ok(())
    })?;
    graph.replay(&a)?;
    for (buffer, value) in kept.iter_mut().zip([2, 3, 4]) {
        buffer.fill(value, &b)?;
        graph.replay(&a)?;
    }
    kept.iter().chain([&output]).zip([2111, 3, 4, 3]).try_for_each(|(buffer, value)| holds(buffer, value))
}

fn graphs_of_a_pool_keep_each_others_outputs(rig: &Rig) -> Verdict {
    let (kernels, a, b) = (need_graphs(rig)?, rig.stream()?, rig.stream()?);
    let (mut pool, mut graphs, mut counts) = (GraphPool::new(&a)?, Vec::new(), Vec::new());
    for step in 1..=3 {
        graphs.push(pool.capture(|| {
            Buffer::<u32>::new(4 * LEN, &a)?.fill(99, &a)?;
            let mut count = Buffer::new(LEN, &a)?;
            kernels.scale_and_add(&mut count, [1, step], &a).map(|()| counts.push(count))
        })?);
    }
    counts.iter_mut().try_for_each(|count| count.fill(0, &b))?;
    for (graph, stream) in [0, 1, 2, 2, 1, 0, 0].into_iter().zip([&a, &b].into_iter().cycle()) {
        graphs[graph].replay(stream)?;
    }
    counts.iter().zip([3, 4, 6]).try_for_each(|(count, value)| holds(count, value))
}

fn replay_waits_for_outside_work(rig: &Rig) -> Verdict {
    let (_, [a, b, _]) = (need_graphs(rig)?, rig.lanes()?);
    let (mut input, mut output, mut seen) = (rig.filled(1, &a)?, rig.filled(0, &a)?, rig.filled(0, &b)?);
    let mut graph = copying(rig, &mut output, &input, &a)?;

    let gate = rig.hold(&b)?;
    input.fill(2, &b)?;
    graph.replay(&a)?;
    stays_pending(&a)?;
    gate.open()?;
    holds(&output, 2)?;

    input.fill(3, &a)?;
    let gate = rig.hold(&b)?;
    rig.copy(&mut seen, &output, &b)?;
    graph.replay(&a)?;
    stays_pending(&a)?;
    gate.open()?;
    holds(&seen, 2).and(holds(&output, 3))
}

fn outside_work_waits_for_a_replay(rig: &Rig) -> Verdict {
    let (_, [a, b, c]) = (need_graphs(rig)?, rig.lanes()?);
    let (mut input, mut output, mut seen) = (rig.filled(1, &a)?, rig.filled(0, &a)?, rig.filled(0, &b)?);
    let mut graph = copying(rig, &mut output, &input, &a)?;
    input.fill(2, &a)?;
    let gate = rig.hold(&a)?;
    graph.replay(&a)?;
    rig.copy(&mut seen, &output, &b)?;
    input.fill(3, &c)?;
    stays_pending(&b).and(stays_pending(&c))?;
    gate.open()?;
    holds(&seen, 2)
}

fn outside_work_waits_for_the_last_of_many_replays(rig: &Rig) -> Verdict {
    let (kernels, [a, b, c]) = (need_graphs(rig)?, rig.lanes()?);
    let (mut input, mut count, mut seen) = (rig.filled(1, &a)?, rig.filled(0, &a)?, rig.filled(0, &b)?);
    let mut output = rig.filled(0, &a)?;
    let mut graph = Graph::capture(&a, || {
        kernels.scale_and_add(&mut count, [1, 1], &a).and_then(|()| kernels.copy(&mut output, &input, &a))
    })?;
    (0..3).try_for_each(|_| graph.replay(&a))?;
    a.synchronize()?;
    let gate = rig.hold(&a)?;
    graph.replay(&a)?;
    rig.copy(&mut seen, &count, &b)?;
    input.fill(3, &c)?;
    stays_pending(&b).and(stays_pending(&c))?;
    gate.open()?;
    holds(&seen, 4).and(holds(&output, 1))?;
    graph.replay(&a)?;
    holds(&output, 3)
}

fn graphs_that_share_buffers_wait_for_each_other(rig: &Rig) -> Verdict {
    let (kernels, [a, b, _]) = (need_graphs(rig)?, rig.lanes()?);
    let (mut data, mut copy) = (rig.filled(0, &a)?, rig.filled(0, &b)?);
    let mut reader = copying(rig, &mut copy, &data, &b)?;
    let mut writer = Graph::capture(&a, || kernels.scale_and_add(&mut data, [1, 1], &a))?;
    // So many that the change of streams is forgotten.
    (0..40).try_for_each(|_| writer.replay(&a))?;
    a.synchronize()?;
    let gate = rig.hold(&a)?;
    writer.replay(&a)?;
    reader.replay(&b)?;
    writer.replay(&a)?;
    stays_pending(&b)?;
    gate.open()?;
    holds(&copy, 41).and(holds(&data, 42))
}

fn graph_keeps_its_buffers_alive(rig: &Rig) -> Verdict {
    let a = rig.stream()?;
    let (mut output, input) = (rig.filled(0, &a)?, rig.filled(1, &a)?);
    let mut graph = copying(rig, &mut output, &input, &a)?;
    drop(input);
    rig.device.empty_cache()?;
    let _fresh = (0..4).map(|_| rig.filled(9, &a)).collect::<Verdict<Vec<_>>>()?;
    output.fill(0, &a)?;
    graph.replay(&a)?;
    holds(&output, 1)
}

fn dropped_graph_finishes_its_replay(rig: &Rig) -> Verdict {
    let (_, [a, b, _]) = (need_graphs(rig)?, rig.lanes()?);
    let (mut output, input) = (rig.filled(0, &a)?, rig.filled(1, &b)?);
    let mut graph = copying(rig, &mut output, &input, &a)?;
    output.fill(0, &a)?;
    let gate = rig.hold(&a)?;
    graph.replay(&a)?;
    drop((graph, input));
    let _fresh = (0..4).map(|_| Buffer::<u32>::zeroed(LEN, &b)).collect::<Result<Vec<_>, _>>()?;
    completes_within(&b.record()?, CHANCE)?;
    gate.open()?;
    holds(&output, 1)
}

fn what_cannot_be_captured_is_refused_where_it_is_called(rig: &Rig) -> Verdict {
    let (_, a) = (need_graphs(rig)?, rig.stream()?);
    let (mut data, mut pinned) =
        (rig.filled(1, &a)?, PinnedBuffer::from_slice(&[2].repeat(LEN), rig.device)?);
    let (event, mut earlier, mut outcomes) = (a.record()?, Graph::capture(&a, || Ok(()))?, Vec::new());
    let mut graph = Graph::capture(&a, || {
        outcomes = vec![
            data.upload(&[2].repeat(LEN), &a),
            data.slice_mut(..1)?.upload(&[2], &a),
            data.to_vec(&a).map(drop),
            data.upload_pinned(&pinned, &a),
            data.download_pinned(&mut pinned, &a),
            data.ready_event().map(drop),
            a.record().map(drop),
            a.wait_event(&event),
            a.query().map(drop),
            a.synchronize(),
            rig.manager.synchronize(rig.device),
            rig.device.empty_cache(),
            earlier.replay(&a),
            Graph::capture(&a, || Ok(())).map(drop),
        ];
        data.fill(3, &a)
    })?;
    for (index, outcome) in outcomes.into_iter().enumerate() {
        ensure!(matches!(outcome, Err(Error::NotCapturable { .. })), "call {index} gave {outcome:?}");
    }
    holds(&data, 1)?;
    graph.replay(&a)?;
    holds(&data, 3)
}

fn work_on_another_device_is_refused(rig: &Rig) -> Verdict {
    let (_, a) = (need_graphs(rig)?, rig.stream()?);
    let (mut here, mut there) = (rig.filled(1, &a)?, Buffer::<u32>::zeroed(LEN, rig.other_device()?)?);
    refused!(Graph::capture(&a, || there.fill(2, None)), NotCapturable);
    refused!(Graph::capture(&a, || here.copy_from(&there, None)), NotCapturable);
    let mut graph = Graph::capture(&a, || here.fill(2, None))?;
    refused!(graph.replay(&rig.manager.default_stream(there.device())?), WrongDevice);
    holds(&here, 1).and(holds(&there, 0))
}

fn failed_capture_leaves_the_streams_usable(rig: &Rig) -> Verdict {
    let (kernels, a, b) = (need_graphs(rig)?, rig.stream()?, rig.stream()?);
    let before = rig.manager.current_stream(rig.device)?;
    for panics in [false, true] {
        let mut data = rig.filled(1, &a)?;
        let step = || {
            data.fill(8, &a)?;
            data.fill(9, &b)?;
            if panics { panic_quietly() } else { Err(Error::host("the step gave up")) }
        };
        match catch_unwind(AssertUnwindSafe(|| Graph::capture(&a, step))) {
            Ok(captured) => refused!(captured, Host),
            Err(_) => assert!(panics, "the capture panicked by itself"),
        }
        ensure_eq!(rig.manager.current_stream(rig.device)?, before);
        kernels.scale_and_add(&mut data, [10, 2], &a)?;
        kernels.scale_and_add(&mut data, [10, 3], &b)?;
        Graph::capture(&b, || kernels.scale_and_add(&mut data, [10, 4], &a))?.replay(&a)?;
        holds(&data, 1234)?;
    }
    Ok(())
}

fn another_thread_on_the_same_stream_is_not_captured(rig: &Rig) -> Verdict {
    let (kernels, a) = (need_graphs(rig)?, rig.stream()?);
    let (mut ours, mut theirs, mut meanwhile) = (rig.filled(1, &a)?, rig.filled(1, &a)?, Ok(()));
    let mut graph = Graph::capture(&a, || {
        kernels.scale_and_add(&mut ours, [10, 2], &a)?;
        meanwhile = elsewhere(|| {
            kernels.scale_and_add(&mut theirs, [10, 7], &a)?;
            rig.manager.synchronize(rig.device)?;
            holds(&theirs, 17).and(holds(&ours, 1))
        });
        kernels.scale_and_add(&mut ours, [10, 3], &a)
    })?;
    meanwhile?;
    graph.replay(&a)?;
    holds(&ours, 123).and(holds(&theirs, 17))
}

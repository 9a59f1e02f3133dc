//! Events, waits between streams, and callbacks.

use std::sync::mpsc::channel;
use std::thread;
use std::time::Instant;

use anyaccel_core::{Buffer, Error, Wait};

use crate::executor::{block_on, panic_quietly, poll_once};
use crate::rig::{CHANCE, LEN, PATIENCE, Rig, holds, stays_pending};
use crate::verdict::Verdict;

cases! {
    event_completes_with_the_work_before_it,
    event_does_not_wait_for_later_work,
    stream_waits_for_an_event_and_the_host_does_not,
    stream_waits_for_a_stream_and_the_host_does_not,
    wait_is_for_the_record_made_before_it,
    unused_buffer_is_ready,
    elapsed_time_spans_the_work_between,
    elapsed_time_needs_two_timed_events,
    event_wakes_the_task_that_awaits_it,
    callback_runs_after_the_work_and_may_queue_more,
    callback_that_panics_stops_no_other,
}

fn event_completes_with_the_work_before_it(rig: &Rig) -> Verdict {
    let [a, ..] = rig.lanes()?;
    let gate = rig.hold(&a)?;
    let event = a.record()?;
    ensure!(!event.is_complete()?);
    refused!(event.wait_timeout(CHANCE), Timeout);
    gate.open()?;
    let gate = rig.hold_briefly(&a)?;
    let later = a.record()?;
    later.wait()?;
    ensure!(gate.expired() && later.is_complete()? && event.is_complete()?);
    Ok(event.wait()?)
}

fn event_does_not_wait_for_later_work(rig: &Rig) -> Verdict {
    let [a, ..] = rig.lanes()?;
    let _buffer = Buffer::<u32>::zeroed(LEN, &a)?;
    let event = a.record()?;
    let gate = rig.hold(&a)?;
    event.wait()?;
    gate.open()
}

fn stream_waits_for_an_event_and_the_host_does_not(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let gate = rig.hold(&a)?;
    b.wait_event(&a.record()?)?;
    stays_pending(&b)?;
    gate.open()
}

fn stream_waits_for_a_stream_and_the_host_does_not(rig: &Rig) -> Verdict {
    let [a, b, c] = rig.lanes()?;
    let gate = rig.hold(&a)?;
    a.wait_stream(&a)?;
    b.wait_stream(&a)?;
    c.wait_stream(&b)?;
    stays_pending(&c)?;
    gate.open()
}

/// The second wait records again the event that the first one used.
fn wait_is_for_the_record_made_before_it(rig: &Rig) -> Verdict {
    let [a, b, c] = rig.independent_lanes()?;
    let (first, second) = (rig.hold(&a)?, rig.hold(&c)?);
    b.wait_stream(&a)?;
    let after_first = b.record()?;
    b.wait_stream(&c)?;
    first.open()?;
    after_first.wait()?;
    stays_pending(&b)?;
    second.open()
}

fn unused_buffer_is_ready(rig: &Rig) -> Verdict {
    let event = Buffer::<u32>::new(0, rig.device)?.ready_event()?;
    ensure!(event.is_complete()?);
    rig.stream()?.wait_event(&event)?;
    Ok(event.wait()?)
}

fn elapsed_time_spans_the_work_between(rig: &Rig) -> Verdict {
    let ([a, ..], clock) = (rig.lanes()?, Instant::now());
    let start = a.record_timed()?;
    start.wait()?;
    let gate = rig.hold(&a)?;
    let end = a.record_timed()?;
    refused!(end.elapsed_since(&start), InvalidArgument);
    thread::sleep(CHANCE);
    gate.open()?;
    end.wait()?;
    // Wide enough for any clock's drift, and too narrow for a wrong unit.
    let (elapsed, plausible) = (end.elapsed_since(&start)?, CHANCE / 2..clock.elapsed() * 2);
    ensure!(plausible.contains(&elapsed), "the events are {elapsed:?} apart, not {plausible:?}");
    ensure!(start.elapsed_since(&end)?.is_zero());
    Ok(())
}

fn elapsed_time_needs_two_timed_events(rig: &Rig) -> Verdict {
    let stream = rig.stream()?;
    let (timed, plain, later) = (stream.record_timed()?, stream.record()?, stream.record_timed()?);
    stream.synchronize()?;
    refused!(plain.elapsed_since(&timed), InvalidArgument);
    refused!(later.elapsed_since(&plain), InvalidArgument);
    ensure!(later.elapsed_since(&timed)? < PATIENCE);
    Ok(())
}

fn event_wakes_the_task_that_awaits_it(rig: &Rig) -> Verdict {
    let [a, ..] = rig.lanes()?;
    let gate = rig.hold(&a)?;
    let (mut cancelled, mut kept) = (a.record()?.into_future(), a.record()?.into_future());
    ensure!(poll_once(&mut cancelled).is_pending() && poll_once(&mut kept).is_pending());
    drop(cancelled);
    let _longer = rig.hold_briefly(&a)?;
    let last = a.record()?;
    gate.open()?;
    block_on(kept)?;
    block_on(&last)?;
    ensure!(last.is_complete()?);
    Ok(())
}

fn callback_runs_after_the_work_and_may_queue_more(rig: &Rig) -> Verdict {
    let ([a, b, _], (sender, called)) = (rig.lanes()?, channel());
    let mut buffer = rig.filled(0, &a)?;
    let gate = rig.hold(&a)?;
    buffer.fill(8, &a)?;
    buffer
        .ready_event()?
        .on_complete(move |outcome| drop(sender.send(outcome.and_then(|()| buffer.clone_to(&b)))));
    ensure!(called.recv_timeout(CHANCE).is_err(), "the callback ran before the work");
    gate.open()?;
    holds(&called.recv_timeout(PATIENCE).map_err(Error::host)??, 8)
}

fn callback_that_panics_stops_no_other(rig: &Rig) -> Verdict {
    let (event, (sender, called)) = (rig.stream()?.record()?, channel());
    event.on_complete(|_| panic_quietly());
    for turn in 0..3 {
        let sender = sender.clone();
        event.on_complete(move |outcome| _ = sender.send((turn, outcome.is_ok(), thread::current().id())));
    }
    for turn in 0..3 {
        let (found, succeeded, thread) = called.recv_timeout(PATIENCE).map_err(Error::host)?;
        ensure!(found == turn && succeeded && thread != thread::current().id());
    }
    Ok(())
}

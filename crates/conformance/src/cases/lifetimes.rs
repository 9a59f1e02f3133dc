//! Work in flight owns its device memory.

use anyaccel_core::{Buffer, Stream, Wait};

use crate::rig::{CHANCE, LEN, Rig, completes_within, holds};
use crate::verdict::Verdict;

cases! {
    dropped_buffer_is_not_reused_until_every_reader_is_done,
    dropped_buffer_is_not_reused_until_its_writer_is_done,
    dropped_buffer_is_not_given_to_another_stream_early,
    reused_memory_waits_for_its_earlier_work,
    dropped_part_keeps_its_allocation,
    emptying_the_cache_waits_for_dropped_buffers,
    dropped_stream_finishes_its_work,
}

/// Allocates whatever the cache offers first, and writes to it. The writing is given the chance to run.
fn scribble(len: usize, stream: &Stream) -> Verdict<Vec<Buffer<u32>>> {
    let mut fresh = (0..3).map(|_| Buffer::new(len, stream)).collect::<Result<Vec<_>, _>>()?;
    fresh.iter_mut().try_for_each(|buffer| buffer.fill(9, stream))?;
    completes_within(&stream.record()?, CHANCE)?;
    Ok(fresh)
}

fn dropped_buffer_is_not_reused_until_every_reader_is_done(rig: &Rig) -> Verdict {
    let [a, b, c] = rig.lanes()?;
    for held in [&b, &c] {
        let (data, mut first, mut second) = (rig.filled(1, &a)?, rig.filled(0, &b)?, rig.filled(0, &c)?);
        let gate = rig.hold(held)?;
        rig.copy(&mut first, &data, &b)?;
        rig.copy(&mut second, &data, &c)?;
        drop(data);
        let _fresh = scribble(LEN, &a)?;
        gate.open()?;
        holds(&first, 1).and(holds(&second, 1))?;
    }
    Ok(())
}

fn dropped_buffer_is_not_reused_until_its_writer_is_done(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let mut data = rig.filled(1, &a)?;
    let gate = rig.hold(&b)?;
    data.fill(2, &b)?;
    drop(data);
    let fresh = scribble(LEN, &a)?;
    gate.open()?;
    b.synchronize()?;
    fresh.iter().try_for_each(|buffer| holds(buffer, 9))
}

/// With the cache empty, the dropped memory is all that the other stream could be given.
fn dropped_buffer_is_not_given_to_another_stream_early(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    rig.device.empty_cache()?;
    let (mut seen, mut data) = (rig.filled(0, &a)?, Buffer::<u32>::new(24 * LEN, &a)?);
    data.fill(1, &a)?;
    a.synchronize()?;
    // Allocating from the driver may wait for the device.
    let _gate = rig.hold_for(&a, 5 * CHANCE)?;
    seen.copy_from(data.slice(..LEN)?, &a)?;
    drop(data);
    let mut fresh = Buffer::new(24 * LEN, &b)?;
    fresh.fill(9, &b)?;
    holds(&seen, 1)
}

fn reused_memory_waits_for_its_earlier_work(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (mut seen, data) = (rig.filled(0, &a)?, rig.filled(1, &a)?);
    let gate = rig.hold(&a)?;
    rig.copy(&mut seen, &data, &a)?;
    drop(data);
    let mut fresh = Buffer::new(LEN, &a)?;
    fresh.fill(9, &b)?;
    completes_within(&b.record()?, CHANCE)?;
    gate.open()?;
    holds(&seen, 1).and(holds(&fresh, 9))
}

fn dropped_part_keeps_its_allocation(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (mut seen, mut whole) = (rig.filled(0, &b)?, Buffer::new(2 * LEN, &a)?);
    whole.fill(1, &a)?;
    let mut parts = whole.split(&[LEN, LEN])?;
    parts.truncate(1);
    drop(scribble(2 * LEN, &a)?);
    a.synchronize()?;
    let gate = rig.hold(&b)?;
    rig.copy(&mut seen, &parts[0], &b)?;
    drop(parts);
    let _fresh = scribble(2 * LEN, &a)?;
    gate.open()?;
    holds(&seen, 1)
}

fn emptying_the_cache_waits_for_dropped_buffers(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    for reader in [&a, &b] {
        let (mut seen, mut data) = (rig.filled(0, reader)?, Buffer::new(24 * LEN, &a)?);
        data.fill(1, &a)?;
        let _gate = rig.hold_briefly(reader)?;
        seen.copy_from(data.slice(..LEN)?, reader)?;
        let read = seen.ready_event()?;
        drop(data);
        rig.device.empty_cache()?;
        ensure!(read.is_complete()?);
        holds(&seen, 1)?;
    }
    Ok(())
}

fn dropped_stream_finishes_its_work(rig: &Rig) -> Verdict {
    let ([a, ..], passing) = (rig.lanes()?, rig.stream()?);
    let mut data = rig.filled(0, &passing)?;
    let gate = rig.hold(&a)?;
    passing.wait_stream(&a)?;
    data.fill(3, &passing)?;
    drop(passing);
    gate.open()?;
    holds(&data, 3)
}

//! Work on one buffer runs in the order in which it was queued, on whichever streams, and waits for no more.

use std::thread;

use anyaccel_core::{Buffer, Wait};

use crate::executor::joined;
use crate::rig::{LEN, Rig, holds, stays_pending};
use crate::verdict::Verdict;

cases! {
    read_waits_for_a_write,
    write_waits_for_a_write,
    write_waits_for_a_read,
    write_waits_for_a_read_where_the_buffer_was_allocated,
    write_waits_for_every_reader,
    reader_sees_the_first_of_two_writes,
    readers_do_not_wait_for_each_other,
    range_is_ordered_as_its_buffer,
    split_parts_wait_for_the_whole,
    split_parts_are_ordered_separately,
    urgent_reader_of_a_ready_buffer_passes_later_work,
    copy_on_the_device_never_blocks_the_host,
    threads_share_streams_and_buffers,
}

fn read_waits_for_a_write(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (mut data, mut seen) = (rig.filled(1, &a)?, rig.filled(0, &b)?);
    // Again, since a stream that has waited once must still wait for the next write.
    for value in [2, 3] {
        let gate = rig.hold(&a)?;
        data.fill(value, &a)?;
        rig.copy(&mut seen, &data, &b)?;
        stays_pending(&b)?;
        gate.open()?;
        holds(&seen, value)?;
    }
    Ok(())
}

fn write_waits_for_a_write(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let mut data = rig.filled(1, &a)?;
    let gate = rig.hold(&a)?;
    data.fill(2, &a)?;
    data.fill(3, &b)?;
    stays_pending(&b)?;
    gate.open()?;
    a.synchronize()?;
    holds(&data, 3)
}

fn write_waits_for_a_read(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (mut data, mut seen) = (rig.filled(1, &a)?, rig.filled(0, &b)?);
    let gate = rig.hold(&b)?;
    rig.copy(&mut seen, &data, &b)?;
    data.fill(2, &a)?;
    stays_pending(&a)?;
    gate.open()?;
    holds(&seen, 1).and(holds(&data, 2))
}

fn write_waits_for_a_read_where_the_buffer_was_allocated(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (mut data, mut seen) = (rig.filled(1, &a)?, rig.filled(0, &a)?);
    let gate = rig.hold(&a)?;
    rig.copy(&mut seen, &data, &a)?;
    data.fill(2, &b)?;
    stays_pending(&b)?;
    gate.open()?;
    holds(&seen, 1).and(holds(&data, 2))
}

fn write_waits_for_every_reader(rig: &Rig) -> Verdict {
    let [a, b, c] = rig.lanes()?;
    for held in [&b, &c] {
        let (mut data, mut first, mut second) = (rig.filled(1, &a)?, rig.filled(0, &b)?, rig.filled(0, &c)?);
        let gate = rig.hold(held)?;
        rig.copy(&mut first, &data, &b)?;
        rig.copy(&mut second, &data, &c)?;
        data.fill(2, &a)?;
        stays_pending(&a)?;
        gate.open()?;
        holds(&first, 1).and(holds(&second, 1))?;
    }
    Ok(())
}

fn reader_sees_the_first_of_two_writes(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    for held in [&a, &b] {
        let (mut data, mut seen) = (rig.filled(0, &a)?, rig.filled(0, &b)?);
        let gate = rig.hold(held)?;
        data.fill(1, &a)?;
        rig.copy(&mut seen, &data, &b)?;
        data.fill(2, &a)?;
        stays_pending(&a).and(stays_pending(&b))?;
        gate.open()?;
        holds(&seen, 1).and(holds(&data, 2))?;
    }
    Ok(())
}

fn readers_do_not_wait_for_each_other(rig: &Rig) -> Verdict {
    let [a, b, c] = rig.independent_lanes()?;
    let (data, mut slow, mut quick) = (rig.filled(1, &a)?, rig.filled(0, &b)?, rig.filled(0, &c)?);
    let gate = rig.hold(&b)?;
    rig.copy(&mut slow, &data, &b)?;
    rig.copy(&mut quick, &data, &c)?;
    c.synchronize()?;
    gate.open()?;
    holds(&slow, 1).and(holds(&quick, 1))
}

fn range_is_ordered_as_its_buffer(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (mut data, mut seen) = (Buffer::<u32>::zeroed(2 * LEN, &a)?, rig.filled(0, &b)?);
    let gate = rig.hold(&a)?;
    data.slice_mut(LEN / 2..)?.fill(2, &a)?;
    seen.copy_from(data.slice(LEN..)?, &b)?;
    stays_pending(&b)?;
    gate.open()?;
    holds(&seen, 2)
}

fn split_parts_wait_for_the_whole(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (mut whole, mut seen) = (Buffer::<u32>::zeroed(2 * LEN, &a)?, rig.filled(0, &b)?);
    let gate = rig.hold(&a)?;
    whole.fill(2, &a)?;
    let parts = whole.split(&[LEN, LEN])?;
    rig.copy(&mut seen, &parts[1], &b)?;
    stays_pending(&b)?;
    gate.open()?;
    holds(&seen, 2)
}

fn split_parts_are_ordered_separately(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.independent_lanes()?;
    let mut buckets = Buffer::<u32>::zeroed(2 * LEN, &a)?.split(&[LEN, LEN])?;
    let (ones, twos) = (rig.filled(1, &a)?, rig.filled(2, &a)?);
    let gate = rig.hold(&b)?;
    rig.copy(&mut buckets[0], &ones, &b)?;
    rig.copy(&mut buckets[1], &twos, &a)?;
    a.synchronize()?;
    gate.open()?;
    holds(&buckets[0], 1).and(holds(&buckets[1], 2))
}

fn urgent_reader_of_a_ready_buffer_passes_later_work(rig: &Rig) -> Verdict {
    let [a, _, urgent] = rig.independent_lanes()?;
    let (mut data, mut bulk, mut seen) = (rig.filled(0, &a)?, rig.filled(0, &a)?, rig.filled(0, &urgent)?);
    data.fill(2, &a)?;
    drop(data.ready_event()?);
    let gate = rig.hold(&a)?;
    bulk.fill(1, &a)?;
    rig.copy(&mut seen, &data, &urgent)?;
    urgent.synchronize()?;
    gate.open()?;
    holds(&seen, 2)
}

fn copy_on_the_device_never_blocks_the_host(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let mut data = rig.filled(0, &a)?;
    let gate = rig.hold(&a)?;
    data.fill(2, &a)?;
    let copy = data.clone_to(&b)?;
    let ready = copy.ready_event()?;
    ensure!(!ready.is_complete()?);
    gate.open()?;
    ready.wait()?;
    holds(&copy, 2)
}

fn threads_share_streams_and_buffers(rig: &Rig) -> Verdict {
    let streams = [rig.stream()?, rig.stream()?, rig.stream()?];
    let mut data = rig.filled(0, &streams[0])?;
    for round in 1..6 {
        data.fill(round as u32, &streams[round % 3])?;
        let read = |turn: usize| data.clone_to(&streams[turn % 3])?.clone_to(&streams[(turn + round) % 3]);
        let copies =
            thread::scope(|threads| [0, 1, 2, 3].map(|turn| threads.spawn(move || read(turn))).map(joined));
        data.fill(0, &streams[(round + 1) % 3])?;
        copies.into_iter().try_for_each(|copy| holds(&copy?, round as u32))?;
    }
    Ok(())
}

//! Work that spans two devices.

use std::time::Duration;

use anyaccel_core::{Buffer, DeviceManager, Layout, PinnedBuffer, Priority, Stream, Wait};

use crate::executor::elsewhere;
use crate::rig::{LEN, Rig, holds, pattern, stays_pending};
use crate::verdict::{Verdict, require, same};

cases! {
    buffer_moves_there_and_back,
    copy_leaves_the_callers_device_and_streams,
    copy_waits_for_the_write_of_its_source,
    peer_copy_never_blocks_and_keeps_its_source,
    stream_waits_for_an_event_of_another_device,
    pinned_memory_serves_every_device,
    objects_work_whichever_device_is_current,
    objects_of_another_device_are_refused,
}

fn stream_there(rig: &Rig) -> Verdict<Stream> {
    Ok(rig.manager.create_stream(rig.other_device()?, Priority::NORMAL)?)
}

fn buffer_moves_there_and_back(rig: &Rig) -> Verdict {
    let (other, mut model) = (rig.other_device()?, pattern(1));
    let mut moved = Buffer::from_slice(&model, rig.device)?.move_to(other)?;
    ensure_eq!(moved.device(), other);
    same(&moved.to_vec(None)?, &model)?;
    let patch = Buffer::from_slice(&[1, 2, 3, 4], rig.device)?;
    moved.slice_mut(9..12)?.copy_from(patch.slice(1..)?, None)?;
    model[9..12].copy_from_slice(&[2, 3, 4]);
    same(&moved.move_to(&rig.stream()?)?.to_vec(None)?, &model)
}

fn copy_leaves_the_callers_device_and_streams(rig: &Rig) -> Verdict {
    let (other, manager) = (rig.other_device()?, rig.manager);
    let current = || {
        Verdict::Ok((
            manager.current_device()?,
            manager.current_stream(rig.device)?,
            manager.current_stream(other)?,
        ))
    };
    manager.set_device(rig.device)?;
    let _context = manager.streams_context(&[rig.stream()?, stream_there(rig)?])?;
    let (before, source) = (current()?, rig.filled(1, &rig.stream()?)?);
    let mut copy = source.clone_to(other)?;
    refused!(copy.copy_from(source.slice(1..)?, None), LengthMismatch);
    ensure_eq!(current()?, before);
    holds(&copy, 1)
}

fn copy_waits_for_the_write_of_its_source(rig: &Rig) -> Verdict {
    let (there, [a, ..]) = (stream_there(rig)?, rig.lanes()?);
    let mut source = rig.filled(1, &a)?;
    let mut copy = source.clone_to(&there)?;
    let _gate = rig.hold_briefly(&a)?;
    source.fill(2, &a)?;
    copy.copy_from(&source, &there)?;
    source.fill(3, &a)?;
    holds(&copy, 2)
}

fn peer_copy_never_blocks_and_keeps_its_source(rig: &Rig) -> Verdict {
    let (there, [a, ..]) = (stream_there(rig)?, rig.lanes()?);
    let mut source = rig.filled(1, &there)?;
    // The first copy checks the path.
    let mut copy = source.clone_to(&a)?;
    source.fill(2, &there)?;
    let gate = rig.hold_for(&a, Duration::from_secs(1))?;
    copy.copy_from(&source, &a)?;
    require(!a.query()?, "copies between the two devices go through the host")?;
    source.fill(3, &there)?;
    stays_pending(&there).or_else(|early| if gate.expired() { Ok(()) } else { Err(early) })?;
    holds(&copy, 2)
}

fn stream_waits_for_an_event_of_another_device(rig: &Rig) -> Verdict {
    let (there, [a, ..]) = (stream_there(rig)?, rig.lanes()?);
    let ways: [fn(&Stream, &Stream) -> anyaccel_core::Result<()>; 2] =
        [Stream::wait_stream, |waiter, held| waiter.wait_event(&held.record()?)];
    for wait in ways {
        let gate = rig.hold(&a)?;
        wait(&there, &a)?;
        stays_pending(&there)?;
        gate.open()?;
        there.synchronize()?;
    }
    Ok(())
}

fn pinned_memory_serves_every_device(rig: &Rig) -> Verdict {
    let (there, mut pinned) = (stream_there(rig)?, PinnedBuffer::new(LEN, rig.device)?);
    Buffer::from_slice(&pattern(2), &there)?.download_pinned(&mut pinned, &there)?;
    let mut here = Buffer::new(LEN, rig.device)?;
    here.upload_pinned(&pinned, None)?;
    same(&here.to_vec(None)?, &pattern(2))
}

fn objects_work_whichever_device_is_current(rig: &Rig) -> Verdict {
    let (other, stream) = (rig.other_device()?, rig.stream()?);
    let mut buffer = rig.filled(1, &stream)?;
    elsewhere(move || {
        rig.manager.set_device(other)?;
        buffer.fill(2, &stream)?;
        stream.record()?.wait()?;
        holds(&buffer.clone_to(&stream)?, 2)?;
        ensure_eq!(rig.manager.current_device()?, other);
        Ok(())
    })
}

fn objects_of_another_device_are_refused(rig: &Rig) -> Verdict {
    let (here, there, whole) = (rig.stream()?, stream_there(rig)?, Layout::new(&[LEN])?);
    let (mut ours, theirs) = (rig.filled(1, &here)?, rig.filled(2, &there)?);
    refused!(ours.fill(3, &there), WrongDevice);
    refused!(ours.copy_from(&theirs, &there), WrongDevice);
    refused!(ours.copy_strided(&whole, &theirs, &whole, &here), WrongDevice);
    refused!(here.lend((&theirs,), |_, _| ()), WrongDevice);
    let (start, end) = (there.record_timed()?, here.record_timed()?);
    start.wait().and(end.wait())?;
    refused!(end.elapsed_since(&start), WrongDevice);
    holds(&ours, 1)
}

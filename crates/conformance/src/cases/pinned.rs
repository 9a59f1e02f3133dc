//! Pinned memory: its copies never block the host, and it cannot be touched while they run.

use anyaccel_core::{Buffer, PinnedBuffer, Wait};

use crate::executor::poll_once;
use crate::rig::{LEN, Rig, holds, pattern, stays_pending};
use crate::verdict::{Verdict, same};

cases! {
    data_makes_a_round_trip,
    copies_never_block_the_host,
    writing_waits_for_an_upload,
    reading_waits_for_a_download,
    download_waits_for_an_upload_on_another_stream,
    memory_in_flight_is_not_reused_however_it_is_let_go,
    pinning_takes_about_what_was_asked,
}

fn data_makes_a_round_trip(rig: &Rig) -> Verdict {
    let (sent, mut arrived) =
        (PinnedBuffer::from_slice(&pattern(1), rig.device)?, PinnedBuffer::new(LEN, rig.device)?);
    let mut buffer = Buffer::<u32>::zeroed(LEN + 2, rig.device)?;
    buffer.slice_mut(1..=LEN)?.upload_pinned(&sent, &rig.stream()?)?;
    buffer.slice(2..)?.download_pinned(&mut arrived, &rig.stream()?)?;
    same(arrived.read()?, &[&pattern(1)[1..], &[0]].concat())
}

fn copies_never_block_the_host(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (sent, mut arrived) =
        (PinnedBuffer::from_slice(&pattern(2), rig.device)?, PinnedBuffer::new(LEN, rig.device)?);
    let mut buffer = rig.filled(0, &a)?;
    let gate = rig.hold(&a)?;
    buffer.upload_pinned(&sent, &a)?;
    buffer.download_pinned(&mut arrived, &b)?;
    same(sent.read()?, &pattern(2))?;
    ensure!(!sent.is_complete()? && !arrived.is_complete()?);
    gate.open()?;
    same(arrived.read()?, &pattern(2))
}

fn writing_waits_for_an_upload(rig: &Rig) -> Verdict {
    let ([a, ..], later) = (rig.lanes()?, pattern(3));
    let (mut pinned, mut buffer) =
        (PinnedBuffer::from_slice(&[1].repeat(LEN), rig.device)?, rig.filled(0, &a)?);
    let _gate = rig.hold_briefly(&a)?;
    buffer.upload_pinned(&pinned, &a)?;
    pinned.write()?.copy_from_slice(&later);
    holds(&buffer, 1)
}

fn reading_waits_for_a_download(rig: &Rig) -> Verdict {
    let ([a, ..], expected) = (rig.lanes()?, [5].repeat(LEN));
    let (mut pinned, buffer) = (PinnedBuffer::from_slice(&pattern(4), rig.device)?, rig.filled(5, &a)?);
    let _gate = rig.hold_briefly(&a)?;
    buffer.download_pinned(&mut pinned, &a)?;
    same(pinned.read()?, &expected)
}

fn download_waits_for_an_upload_on_another_stream(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let mut pinned = PinnedBuffer::from_slice(&[1].repeat(LEN), rig.device)?;
    let (mut first, second) = (rig.filled(0, &a)?, rig.filled(2, &b)?);
    let gate = rig.hold(&a)?;
    first.upload_pinned(&pinned, &a)?;
    second.download_pinned(&mut pinned, &b)?;
    stays_pending(&b)?;
    gate.open()?;
    holds(&first, 1).and(same(pinned.read()?, &[2].repeat(LEN)))
}

fn memory_in_flight_is_not_reused_however_it_is_let_go(rig: &Rig) -> Verdict {
    let cancel = |pinned: PinnedBuffer<u32>| {
        let _pending = poll_once(&mut Box::pin(async move { pinned.completion().await }));
    };
    for let_go in [drop, std::mem::forget, cancel] {
        let ([a, ..], junk) = (rig.lanes()?, pattern(6));
        let (pinned, mut buffer) =
            (PinnedBuffer::from_slice(&[1].repeat(LEN), rig.device)?, rig.filled(0, &a)?);
        let gate = rig.hold(&a)?;
        buffer.upload_pinned(&pinned, &a)?;
        let_go(pinned);
        let _fresh =
            (0..3).map(|_| PinnedBuffer::from_slice(&junk, rig.device)).collect::<Result<Vec<_>, _>>()?;
        gate.open()?;
        holds(&buffer, 1)?;
    }
    Ok(())
}

fn pinning_takes_about_what_was_asked(rig: &Rig) -> Verdict {
    const ASKED: u64 = 129_500_000;
    rig.device.empty_cache()?;
    let before = rig.device.memory_stats()?.pinned_bytes;
    let pinned = PinnedBuffer::<u8>::new(ASKED as usize, rig.device)?;
    let taken = rig.device.memory_stats()?.pinned_bytes.saturating_sub(before);
    drop(pinned);
    rig.device.empty_cache()?;
    ensure!((ASKED..ASKED + ASKED / 50).contains(&taken), "pinning {ASKED} bytes took {taken}");
    Ok(())
}

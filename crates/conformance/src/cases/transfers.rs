//! Copies of ordinary memory, and partial updates.

use std::thread;

use anyaccel_core::{Buffer, Layout};

use crate::executor::joined;
use crate::rig::{CHANCE, LEN, Rig, holds, pattern};
use crate::verdict::{Verdict, same};

cases! {
    every_size_arrives_whole_and_no_further,
    threads_copy_at_once,
    host_memory_may_change_once_an_upload_returns,
    download_waits_for_a_write_on_any_stream,
    upload_is_seen_on_every_other_stream,
    blocked_copy_holds_up_no_other_stream,
    writing_to_a_copy_leaves_its_source,
    moving_to_its_own_device_copies_nothing,
    partial_updates_apply_in_the_order_queued,
}

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Bytes with a prime period, so that a chunk in the wrong place shows.
fn bytes(len: usize, seed: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..4099).map(|n: usize| (n * 7 + n / 251 + seed % 251) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// The sizes lie around those at which a copy changes its route or its chunks. Both ends are misaligned.
fn every_size_arrives_whole_and_no_further(rig: &Rig) -> Verdict {
    let around =
        [4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB].into_iter().flat_map(|size| size - 1..=size + 1);
    let stream = rig.stream()?;
    for len in [1, 3].into_iter().chain(around).chain([16 * MIB + 5, 37 * MIB + 4097]) {
        let (sent, mut buffer) = (bytes(len + 3, len), Buffer::<u8>::zeroed(len + 2, &stream)?);
        buffer.slice_mut(1..=len)?.upload(&sent[3..], &stream)?;
        let mut arrived = vec![0xff; len + 4];
        buffer.download(&mut arrived[1..len + 3], &stream)?;
        same(&arrived[2..len + 2], &sent[3..])?;
        ensure_eq!([&arrived[..2], &arrived[len + 2..]], [[0xff, 0], [0, 0xff]]);
    }
    ensure!(rig.device.memory_stats()?.staging_bytes <= 128 << 20);
    Ok(())
}

fn threads_copy_at_once(rig: &Rig) -> Verdict {
    let shared = rig.stream()?;
    let copy = |seed: usize| {
        let (stream, sent) =
            (if seed < 2 { shared.clone() } else { rig.stream()? }, bytes(3 * MIB + seed, seed));
        (0..2).try_for_each(|_| same(&Buffer::from_slice(&sent, &stream)?.to_vec(&shared)?, &sent))
    };
    thread::scope(|threads| {
        [0, 1, 2, 3].map(|seed| threads.spawn(move || copy(seed))).into_iter().try_for_each(joined)
    })
}

fn host_memory_may_change_once_an_upload_returns(rig: &Rig) -> Verdict {
    let [a, ..] = rig.lanes()?;
    for len in [16, 64 * KIB, MIB, 3 * MIB] {
        let (mut host, mut buffer) = (bytes(len, 1), Buffer::new(len, &a)?);
        let zeros = vec![0; len];
        let _gate = rig.hold_briefly(&a)?;
        buffer.upload(&host, &a)?;
        host.copy_from_slice(&zeros);
        drop(std::hint::black_box(host));
        same(&buffer.to_vec(&a)?, &bytes(len, 1))?;
    }
    Ok(())
}

fn download_waits_for_a_write_on_any_stream(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    for (reader, len) in [(&a, LEN), (&b, LEN), (&b, 3 * LEN)] {
        let mut buffer = Buffer::<u32>::zeroed(len, &a)?;
        let _gate = rig.hold_briefly(&a)?;
        buffer.fill(4, &a)?;
        same(&buffer.to_vec(reader)?, &[4].repeat(len))?;
    }
    Ok(())
}

fn upload_is_seen_on_every_other_stream(rig: &Rig) -> Verdict {
    let ([a, b, c], sent) = (rig.lanes()?, pattern(3));
    for len in [16, LEN] {
        let mut buffer = Buffer::zeroed(len, &a)?;
        let _gate = rig.hold_briefly(&a)?;
        buffer.upload(&sent[..len], &a)?;
        let copy = buffer.clone_to(&b)?;
        same(&buffer.to_vec(&c)?, &sent[..len])?;
        same(&copy.to_vec(&b)?, &sent[..len])?;
    }
    Ok(())
}

fn blocked_copy_holds_up_no_other_stream(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.independent_lanes()?;
    // Pins the driver's staging memory and ours, and more than the copies below need.
    for len in [MIB, 16 * MIB] {
        Buffer::from_slice(&bytes(len, 0), &b)?.to_vec(&b)?;
    }
    for len in [MIB, MIB + 4] {
        let (sent, mut blocked, mut free) = (bytes(len, 2), Buffer::new(len, &a)?, Buffer::new(len, &b)?);
        a.synchronize()?;
        let gate = rig.hold(&a)?;
        thread::scope(|threads| {
            let waiting = threads.spawn(|| blocked.upload(&sent, &a));
            thread::sleep(CHANCE);
            free.upload(&sent, &b)?;
            same(&free.to_vec(&b)?, &sent)?;
            gate.open()?;
            Verdict::Ok(joined(waiting)?)
        })?;
        same(&blocked.to_vec(&a)?, &sent)?;
    }
    Ok(())
}

fn writing_to_a_copy_leaves_its_source(rig: &Rig) -> Verdict {
    let source = Buffer::from_slice(&pattern(4), rig.device)?;
    let mut copy = source.clone_to(&rig.stream()?)?;
    same(&copy.to_vec(None)?, &pattern(4))?;
    copy.fill(1, None)?;
    holds(&copy, 1)?;
    same(&source.to_vec(None)?, &pattern(4))
}

fn moving_to_its_own_device_copies_nothing(rig: &Rig) -> Verdict {
    let buffer = rig.filled(6, &rig.stream()?)?;
    let address = buffer.raw();
    let moved = buffer.move_to(rig.device)?.move_to(&rig.stream()?)?;
    ensure_eq!(moved.raw(), address);
    holds(&moved, 6)
}

fn partial_updates_apply_in_the_order_queued(rig: &Rig) -> Verdict {
    let ([a, b, c], data) = (rig.lanes()?, pattern(5));
    let (mut buffer, source, mut model) = (rig.filled(0, &a)?, Buffer::from_slice(&data, &a)?, vec![0; LEN]);
    let rows = Layout::new(&[LEN / 4096, 4096])?;
    let (to, from) =
        (rows.clone().slice(0, .., 2)?.slice(1, ..100, 1)?, rows.slice(0, 1.., 2)?.slice(1, 7..107, 1)?);
    let _gate = rig.hold_briefly(&a)?;
    buffer.slice_mut(..LEN / 2)?.fill(1, &a)?;
    buffer.copy_strided(&to, &source, &from, &b)?;
    buffer.slice_mut(50..LEN / 4)?.copy_from(source.slice(..LEN / 4 - 50)?, &c)?;
    buffer.slice_mut(60..63)?.upload(&[7; 3], &b)?;

    model[..LEN / 2].fill(1);
    (0..LEN).step_by(8192).for_each(|row| model[row..][..100].copy_from_slice(&data[row + 4103..][..100]));
    model[50..LEN / 4].copy_from_slice(&data[..LEN / 4 - 50]);
    model[60..63].fill(7);
    a.synchronize()?;
    same(&buffer.to_vec(&a)?, &model)
}

//! The prefetcher.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;

use anyaccel_core::{Batch, Buffer, Error, PinnedBuffer, Prefetcher, Result, Stream};

use crate::executor::{block_on, joined, panic_quietly, poll_once};
use crate::rig::{CHANCE, LEN, PATIENCE, Rig, holds};
use crate::verdict::{Stop, Verdict, same};

cases! {
    batches_arrive_in_order_and_ready_for_any_stream,
    batch_may_have_several_arrays,
    small_batches_keep_their_order_among_large_ones,
    batch_goes_into_an_input_or_stays_the_next,
    batch_is_not_read_before_its_upload,
    error_takes_the_place_of_its_batch,
    panic_of_the_source_is_the_last_item,
    dropping_early_stops_the_source,
    awaiting_never_blocks_and_cancelling_loses_nothing,
    memory_is_bounded_while_the_device_lags,
    small_batches_are_bounded_too,
}

#[track_caller]
fn some<T>(item: Option<Result<T>>) -> Verdict<T> {
    let Some(item) = item else { return Err(Stop::failed("the batches ended early")) };
    Ok(item?)
}

fn batches_arrive_in_order_and_ready_for_any_stream(rig: &Rig) -> Verdict {
    let streams = [rig.stream()?, rig.stream()?];
    refused!(Prefetcher::new([vec![0u32]], 0, rig.device), InvalidArgument);
    for depth in [1, 3] {
        let batches =
            Prefetcher::new((0..8).map(|step| [step].repeat(LEN + step as usize)), depth, rig.device)?;
        let copies = batches.zip(streams.iter().cycle()).map(|(batch, stream)| batch?.clone_to(stream));
        let copies: Vec<Buffer<u32>> = copies.collect::<Result<_>>()?;
        ensure_eq!(copies.iter().map(Buffer::len).collect::<Vec<_>>(), Vec::from_iter(LEN..LEN + 8));
        (0..).zip(&copies).try_for_each(|(step, copy)| holds(copy, step))?;
    }
    Ok(())
}

fn batch_may_have_several_arrays(rig: &Rig) -> Verdict {
    let device = rig.device;
    let batch = move |n: u8| {
        (vec![f32::from(n); 9], [vec![n; 3], vec![]], PinnedBuffer::from_slice(&[i64::from(n)], device))
    };
    let mut batches = Prefetcher::new((0..4).map(batch), 2, device)?;
    for n in 0..4 {
        let (floats, [bytes, empty], label) = some(batches.next())?;
        same(&floats.to_vec(None)?, &[f32::from(n); 9])?;
        same(&bytes.to_vec(None)?, &[n; 3])?;
        same(&label.to_vec(None)?, &[i64::from(n)])?;
        ensure!(empty.is_empty());
    }
    ensure!(batches.next().is_none());
    Ok(())
}

fn small_batches_keep_their_order_among_large_ones(rig: &Rig) -> Verdict {
    let (lens, stream) = ([1, 0, 9, 5, LEN, 7, LEN, 2], rig.stream()?);
    let batch = |(n, len): (u32, usize)| (vec![n as u8; 3], [vec![n; len], vec![n + 1]]);
    let mut batches = Prefetcher::new((0..).zip(lens).map(batch), 3, rig.device)?;
    for (n, len) in (0..).zip(lens) {
        let (bytes, [first, second]) = some(batches.next())?;
        same(&first.to_vec(&stream)?, &vec![n; len])?;
        same(&bytes.to_vec(None)?, &[n as u8; 3]).and(holds(&second, n + 1))?;
    }
    ensure!(batches.next().is_none());
    Ok(())
}

fn batch_goes_into_an_input_or_stays_the_next(rig: &Rig) -> Verdict {
    for len in [5, LEN] {
        let source = [Ok(vec![1; len]), Err("bad record"), Ok(vec![2; len - 1]), Ok(vec![3; len])];
        let (mut batches, mut input) =
            (Prefetcher::new(source, 2, rig.device)?, Buffer::new(len, rig.device)?);
        ensure!(batches.next_into(&mut input, None)?);
        refused!(batches.next_into(&mut input, None), Host);
        refused!(batches.next_into(&mut input, None), LengthMismatch);
        holds(&input, 1).and(holds(&some(batches.next())?, 2))?;
        ensure!(batches.next_into(&mut input, &rig.stream()?)?);
        ensure!(!batches.next_into(&mut input, None)?);
        holds(&input, 3)?;
    }
    Ok(())
}

/// A batch that does something on the prefetcher's stream just before it is uploaded.
struct Preceded<F, B>(F, B);

impl<F: FnOnce(&Stream) -> Result<()>, B: Batch> Batch for Preceded<F, B> {
    type OnDevice = B::OnDevice;

    fn upload(self, stream: &Stream) -> Result<B::OnDevice> {
        self.0(stream).and_then(|()| self.1.upload(stream))
    }
}

fn batch_is_not_read_before_its_upload(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (pinned, mut seen) =
        (PinnedBuffer::from_slice(&[0x5eed].repeat(LEN), rig.device)?, rig.filled(0, &b)?);
    let _gate = rig.hold_briefly(&a)?;
    let late = Preceded(move |stream: &Stream| stream.wait_stream(&a), pinned);
    rig.copy(&mut seen, &some(Prefetcher::new([late], 1, rig.device)?.next())?, &b)?;
    holds(&seen, 0x5eed)
}

fn error_takes_the_place_of_its_batch(rig: &Rig) -> Verdict {
    let mut batches = Prefetcher::new([Ok(vec![1]), Err("bad record"), Ok(vec![3])], 3, rig.device)?;
    holds(&some(batches.next())?, 1)?;
    ensure!(matches!(batches.next(), Some(Err(error)) if error.to_string() == "bad record"));
    holds(&some(batches.next())?, 3)?;
    ensure!(batches.next().is_none());
    Ok(())
}

fn panic_of_the_source_is_the_last_item(rig: &Rig) -> Verdict {
    let mut batches =
        Prefetcher::new((1..).map(|n| if n < 2 { vec![n] } else { panic_quietly() }), 2, rig.device)?;
    holds(&some(batches.next())?, 1)?;
    ensure!(matches!(batches.next(), Some(Err(Error::Host(_)))));
    ensure!(batches.next().is_none());
    Ok(())
}

fn dropping_early_stops_the_source(rig: &Rig) -> Verdict {
    let (sender, taken) = channel();
    let endless = (0..).map_while(move |n: u32| sender.send(n).ok().map(|()| [n].repeat(LEN)));
    let mut batches = Prefetcher::new(endless, 2, rig.device)?;
    let first = some(batches.next())?;
    drop(batches);
    while let Ok(n) = taken.recv_timeout(PATIENCE) {
        ensure!(n <= 2, "batch {n} was taken, with one used and a depth of two");
    }
    ensure_eq!(taken.recv_timeout(CHANCE), Err(RecvTimeoutError::Disconnected));
    holds(&first, 0)
}

fn awaiting_never_blocks_and_cancelling_loses_nothing(rig: &Rig) -> Verdict {
    let (sender, source) = channel();
    let mut batches = Prefetcher::new(source, 2, rig.device)?.into_async();
    for n in 0..3 {
        ensure!(poll_once(&mut Box::pin(batches.next())).is_pending());
        sender.send([n].repeat(LEN)).map_err(Error::host)?;
        holds(&some(block_on(batches.next()))?, n)?;
    }
    drop(sender);
    ensure!(block_on(batches.next()).is_none());
    Ok(())
}

fn memory_is_bounded_while_the_device_lags(rig: &Rig) -> Verdict {
    const DEPTH: usize = 2;
    let ([a, ..], uploads) = (rig.lanes()?, Arc::new(AtomicUsize::new(0)));
    let (mut seen, counter) = (rig.filled(0, &a)?, uploads.clone());
    let source = (0..24).map(move |n| {
        let counter = counter.clone();
        let count = move |_: &Stream| {
            counter.fetch_add(1, Ordering::SeqCst);
            Ok(())
        };
        Preceded(count, [n].repeat(LEN))
    });
    let gate = rig.hold(&a)?;
    let mut batches = Prefetcher::new(source, DEPTH, rig.device)?;
    thread::scope(|threads| {
        let trainer = threads.spawn(|| batches.try_for_each(|batch| rig.copy(&mut seen, &batch?, &a)));
        thread::sleep(5 * CHANCE);
        let held = uploads.load(Ordering::SeqCst);
        gate.open().and(joined(trainer))?;
        // The trainer keeps one.
        ensure!(held <= 2 * DEPTH + 3, "{held} batches were uploaded while none could be read");
        Ok(())
    })?;
    holds(&seen, 23)
}

fn small_batches_are_bounded_too(rig: &Rig) -> Verdict {
    const DEPTH: usize = 2;
    let ([a, ..], taken) = (rig.lanes()?, AtomicUsize::new(0));
    let mut seen = Buffer::from_slice(&[0; 4], &a)?;
    let gate = rig.hold(&a)?;
    let batches = Prefetcher::new((0..24).map(|n| vec![n; 4]), DEPTH, rig.device)?;
    let mut batches = batches.inspect(|_| _ = taken.fetch_add(1, Ordering::SeqCst));
    thread::scope(|threads| {
        let trainer = threads.spawn(|| batches.try_for_each(|batch| rig.copy(&mut seen, &batch?, &a)));
        thread::sleep(5 * CHANCE);
        let held = taken.load(Ordering::SeqCst);
        gate.open().and(joined(trainer))?;
        // In a single queue, each batch takes over the memory of the last.
        ensure!(
            held <= 2 * DEPTH + 3 || !rig.has_streams()?,
            "{held} batches were taken while none could be read"
        );
        Ok(())
    })?;
    holds(&seen, 23)
}

//! Allocating, filling, slicing and splitting, and the errors that change no data.

use std::fmt::Debug;

use anyaccel_core::{Buffer, Layout, PinnedBuffer, Pod, bf16, f16};

use crate::rig::{LEN, Rig, holds, pattern};
use crate::verdict::{Stop, Verdict, require, same};

cases! {
    every_element_type_is_copied_and_filled,
    fill_stays_within_its_range_at_any_alignment,
    empty_buffers_work,
    ranges_nest,
    split_parts_are_disjoint,
    length_mismatch_changes_no_data,
    range_out_of_bounds_is_refused,
    size_that_overflows_is_refused,
    request_larger_than_the_device_leaves_it_usable,
    steady_loop_is_served_by_the_cache,
    emptying_the_cache_keeps_live_buffers,
    memory_between_live_buffers_goes_back_and_comes_again,
    small_buffer_does_not_keep_a_large_ones_memory,
    peak_of_live_bytes_spans_streams_and_can_be_reset,
}

/// Uploads `values`, repeated, then fills a range with each in turn.
fn round_trip<T: Pod + PartialEq + Debug>(rig: &Rig, values: &[T]) -> Verdict {
    let mut model = values.repeat(1001);
    let mut buffer = Buffer::from_slice(&model, rig.device)?;
    same(&buffer.clone_to(rig.device)?.to_vec(None)?, &model)?;
    for (index, &value) in values.iter().enumerate() {
        let range = index + 1..model.len() - 3 * index - 1;
        buffer.slice_mut(range.clone())?.fill(value, None)?;
        model[range].fill(value);
        same(&buffer.to_vec(None)?, &model)?;
    }
    drop(buffer);
    same(&Buffer::<T>::zeroed(model.len(), rig.device)?.to_vec(None)?, &vec![T::zeroed(); model.len()])
}

fn every_element_type_is_copied_and_filled(rig: &Rig) -> Verdict {
    macro_rules! integers {
        ($($integer:ty),*) => {$(
            round_trip(rig, &[<$integer>::MAX, <$integer>::MIN, 0x0102_0304_0506_0708_090a_0b0c_0d0e_0f10u128 as $integer])?;
        )*};
    }
    integers!(u8, i8, u16, i16, u32, i32, u64, i64, u128);
    round_trip(rig, &[f16::MAX, f16::from_f32(-1.5)])?;
    round_trip(rig, &[bf16::MAX, bf16::from_f32(-1.5)])?;
    round_trip(rig, &[f32::INFINITY, -1.5, f32::MIN_POSITIVE])?;
    round_trip(rig, &[f64::INFINITY, -1.5, std::f64::consts::PI])?;
    round_trip(rig, &[[1u8, 2, 3], [7; 3]])?;
    round_trip(rig, &[[1u16, 2, 3], [0x0102; 3]])?;
    round_trip(rig, &[[1.0f32, 2.0, 3.0, 4.0, 5.0], [0.5; 5]])
}

fn fill_stays_within_its_range_at_any_alignment(rig: &Rig) -> Verdict {
    let mut model = vec![[0u8; 4]; 64];
    let mut words = Buffer::from_slice(&model, rig.device)?;
    words.slice_mut(3..60)?.fill([1, 2, 3, 4], None)?;
    model[3..60].fill([1, 2, 3, 4]);
    same(&words.to_vec(None)?, &model)?;

    let mut model = vec![0u8; 300];
    let mut bytes = Buffer::from_slice(&model, rig.device)?;
    for (value, (start, len)) in (1..).zip((0..9).flat_map(|start| [255, 16, 3, 1].map(|len| (start, len)))) {
        bytes.slice_mut(start..start + len)?.fill(value, None)?;
        model[start..start + len].fill(value);
        same(&bytes.to_vec(None)?, &model)?;
    }
    Ok(())
}

fn empty_buffers_work(rig: &Rig) -> Verdict {
    let mut empty = Buffer::<u32>::from_slice(&[], rig.device)?;
    let mut pinned = PinnedBuffer::new(0, rig.device)?;
    empty.fill(1, None)?;
    empty.upload_pinned(&pinned, None)?;
    empty.download_pinned(&mut pinned, None)?;
    ensure!(empty.is_empty() && pinned.read()?.is_empty());
    ensure!(empty.clone_to(rig.device)?.to_vec(None)?.is_empty());
    let mut full = rig.filled(1, &rig.stream()?)?;
    full.slice_mut(LEN..)?.copy_from(&empty, None)?;
    full.slice_mut(5..5)?.fill(2, None)?;
    ensure_eq!(empty.split(&[0, 0])?.len(), 2);
    ensure_eq!(Buffer::from_slice(&[(); 3], rig.device)?.to_vec(None)?, [(); 3]);
    holds(&full, 1)
}

fn ranges_nest(rig: &Rig) -> Verdict {
    let mut model = pattern(1);
    let mut buffer = Buffer::from_slice(&model, rig.device)?;
    same(&buffer.slice(100..)?.slice(..=50)?.slice(7..)?.to_vec(None)?, &model[107..=150])?;
    buffer.slice_mut(1000..2000)?.slice_mut(10..13)?.upload(&[1, 2, 3], None)?;
    model[1010..1013].copy_from_slice(&[1, 2, 3]);
    same(&buffer.to_vec(None)?, &model)
}

fn split_parts_are_disjoint(rig: &Rig) -> Verdict {
    let model = pattern(2);
    let Err(refusal) = Buffer::from_slice(&model, rig.device)?.split(&[LEN, usize::MAX, 1]) else {
        return Err(Stop::failed("lengths that do not add up were taken"));
    };
    let mut parts = refusal.into_inner().split(&[3, 0, 1000, LEN - 1003])?;
    parts[2].fill(9, None)?;
    same(&parts[0].to_vec(None)?, &model[..3])?;
    same(&parts[3].to_vec(None)?, &model[1003..])?;
    holds(&parts[2], 9)
}

fn length_mismatch_changes_no_data(rig: &Rig) -> Verdict {
    let mut buffer = rig.filled(1, &rig.stream()?)?;
    for len in [0, LEN - 1, LEN + 1] {
        let mut host = [2].repeat(len);
        let (mut pinned, other) =
            (PinnedBuffer::from_slice(&host, rig.device)?, Buffer::from_slice(&host, rig.device)?);
        refused!(buffer.upload(&host, None), LengthMismatch);
        refused!(buffer.download(&mut host, None), LengthMismatch);
        refused!(buffer.upload_pinned(&pinned, None), LengthMismatch);
        refused!(buffer.download_pinned(&mut pinned, None), LengthMismatch);
        refused!(buffer.copy_from(&other, None), LengthMismatch);
        let whole = Layout::new(&[LEN])?;
        refused!(buffer.copy_strided(&whole, &other, &whole, None), LengthMismatch);
        same(&host, &[2].repeat(len))?;
        same(pinned.read()?, &host)?;
    }
    holds(&buffer, 1)
}

fn range_out_of_bounds_is_refused(rig: &Rig) -> Verdict {
    let mut buffer = rig.filled(1, &rig.stream()?)?;
    for (start, end) in [(0, LEN + 1), (LEN + 1, LEN + 1), (9, 8), (usize::MAX, 0), (1, usize::MAX)] {
        refused!(buffer.slice(start..end), OutOfBounds);
        refused!(buffer.slice_mut(start..end), OutOfBounds);
    }
    refused!(buffer.slice(..=usize::MAX), OutOfBounds);
    refused!(buffer.slice_mut(..10)?.slice_mut(..11), OutOfBounds);
    refused!(Layout::new(&[4, 4])?.slice(1, 2..5, 1), OutOfBounds);
    holds(&buffer, 1)
}

fn size_that_overflows_is_refused(rig: &Rig) -> Verdict {
    for len in [usize::MAX, usize::MAX / 8 + 2] {
        refused!(Buffer::<u64>::new(len, rig.device), InvalidArgument);
        refused!(PinnedBuffer::<u64>::new(len, rig.device), InvalidArgument);
    }
    refused!(Layout::new(&[usize::MAX / 2, 3]), InvalidArgument);
    Ok(())
}

fn request_larger_than_the_device_leaves_it_usable(rig: &Rig) -> Verdict {
    let total = usize::try_from(rig.device.info()?.total_memory).unwrap_or(0);
    require(total > 0, "the device does not tell its size")?;
    let kept = rig.filled(1, &rig.stream()?)?;
    for len in [total + 1, isize::MAX as usize] {
        refused!(Buffer::<u8>::new(len, rig.device), OutOfMemory);
    }
    holds(&rig.filled(2, &rig.stream()?)?, 2)?;
    holds(&kept, 1)
}

fn steady_loop_is_served_by_the_cache(rig: &Rig) -> Verdict {
    let stream = rig.stream()?;
    let step = || {
        [1000, LEN, 3 * LEN]
            .map(|len| Buffer::<u32>::zeroed(len, &stream))
            .into_iter()
            .try_for_each(|made| made.map(drop))
    };
    step()?;
    let before = rig.device.memory_stats()?;
    (0..20).try_for_each(|_| step())?;
    let after = rig.device.memory_stats()?;
    rig.guard_bytes()?;
    ensure_eq!(after.allocations, before.allocations + 60);
    ensure_eq!(
        (after.driver_allocations, after.reserved_bytes),
        (before.driver_allocations, before.reserved_bytes)
    );
    Ok(())
}

fn emptying_the_cache_keeps_live_buffers(rig: &Rig) -> Verdict {
    rig.device.empty_cache()?;
    let stream = rig.stream()?;
    let kept = rig.filled(1, &stream)?;
    let before = rig.device.memory_stats()?;
    let large = Buffer::<u32>::zeroed(32 * LEN, &stream)?;
    ensure_eq!(rig.device.memory_stats()?.live_bytes, before.live_bytes + (32 << 20) + rig.guard_bytes()?);
    drop(large);
    ensure!(rig.device.memory_stats()?.cached_bytes >= 32 << 20);
    rig.device.empty_cache()?;
    ensure!(rig.device.memory_stats()?.reserved_bytes <= before.reserved_bytes);
    holds(&kept, 1)
}

fn memory_between_live_buffers_goes_back_and_comes_again(rig: &Rig) -> Verdict {
    let (stream, data) = (rig.stream()?, pattern(1).repeat(9));
    let mut kept = Vec::new();
    for gap in [3, 70, 5] {
        let mut passing = Buffer::<u32>::new(gap * LEN + 1, &stream)?;
        passing.slice_mut(gap * LEN..)?.fill(9, &stream)?;
        kept.push((Some(passing), Buffer::from_slice(&data[..2 * LEN + gap], &stream)?));
    }
    kept.iter_mut().for_each(|(passing, _)| *passing = None);
    rig.device.empty_cache()?;
    let mut large = Buffer::<u32>::zeroed(69 * LEN, &stream)?;
    large.slice_mut(60 * LEN..)?.upload(&data, &stream)?;
    same(&large.slice(60 * LEN..)?.to_vec(&stream)?, &data)?;
    kept.iter().try_for_each(|(_, buffer)| same(&buffer.to_vec(&stream)?, &data[..buffer.len()]))
}

fn small_buffer_does_not_keep_a_large_ones_memory(rig: &Rig) -> Verdict {
    const LARGE: u64 = 160 << 20;
    let (stream, total) = (rig.stream()?, rig.device.info()?.total_memory);
    require(total == 0 || total > 2 * LARGE, "the device is too small")?;
    rig.device.empty_cache()?;
    let before = rig.device.memory_stats()?.reserved_bytes;
    drop(Buffer::<u8>::new(LARGE as usize, &stream)?);
    let _small = Buffer::<u32>::zeroed(2 * LEN, &stream)?;
    rig.device.empty_cache()?;
    ensure!(rig.device.memory_stats()?.reserved_bytes < before + LARGE / 2);
    Ok(())
}

fn peak_of_live_bytes_spans_streams_and_can_be_reset(rig: &Rig) -> Verdict {
    let (a, b) = (rig.stream()?, rig.stream()?);
    drop(Buffer::<u32>::new(8 * LEN, &a)?);
    rig.device.reset_peak_memory()?;
    let before = rig.device.memory_stats()?.live_bytes;
    drop((Buffer::<u32>::new(LEN, &a)?, Buffer::<u32>::new(2 * LEN, &b)?));
    drop(Buffer::<u32>::new(2 * LEN, &a)?);
    ensure_eq!(rig.device.memory_stats()?.peak_live_bytes, before + (3 << 20) + 2 * rig.guard_bytes()?);
    Ok(())
}

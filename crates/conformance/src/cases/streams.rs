//! Devices, streams, their pools and their priorities.

use std::collections::HashSet;
use std::thread;

use anyaccel_core::{Buffer, DeviceManager, Priority, Stream};

use crate::executor::{elsewhere, joined};
use crate::rig::{LEN, Rig, holds};
use crate::verdict::Verdict;

cases! {
    devices_are_listed_and_found_by_name,
    stream_is_a_value_that_any_thread_can_use,
    stream_is_busy_until_its_work_has_run,
    synchronizing_a_device_waits_for_every_stream,
    stream_packs_into_an_integer,
    stale_id_is_refused,
    default_streams_of_two_devices_differ,
    single_queue_serves_every_request,
    pool_is_one_round_robin_for_all_threads,
    exclusive_streams_are_never_shared,
    dropped_exclusive_streams_are_recycled,
    every_priority_is_offered_and_others_are_clamped,
    adopting_a_known_handle_gives_its_stream,
    held_stream_holds_up_no_other,
}

fn devices_are_listed_and_found_by_name(rig: &Rig) -> Verdict {
    let devices = rig.manager.devices()?;
    ensure!(rig.manager.is_available() && devices.contains(&rig.device));
    for (index, &device) in (0..).zip(&devices) {
        ensure_eq!((device.index(), device.manager()), (index, rig.manager));
        ensure_eq!(device.to_string(), format!("{}:{index}", rig.manager.name()));
        ensure_eq!(rig.manager.find_device(&device.to_string().parse()?)?, device);
        ensure!(!device.info()?.name.is_empty());
    }
    refused!(rig.manager.device(devices.len() as u32), NoDevice);
    let memory = rig.device.memory_info()?;
    ensure!(memory.free <= memory.total);
    Ok(())
}

fn stream_is_a_value_that_any_thread_can_use(rig: &Rig) -> Verdict {
    let (stream, other) = (rig.stream()?, rig.stream()?);
    let clone = stream.clone();
    ensure_eq!((clone.device(), clone.raw(), &clone), (rig.device, stream.raw(), &stream));
    let distinct = HashSet::from([stream.clone(), clone.clone(), other]).len();
    ensure_eq!(distinct, if rig.has_streams()? { 2 } else { 1 });
    ensure!(stream.to_string().contains(&rig.device.to_string()));
    let buffer = elsewhere(move || rig.filled(7, &clone))?;
    ensure!(stream.query()?);
    holds(&buffer, 7)
}

fn stream_is_busy_until_its_work_has_run(rig: &Rig) -> Verdict {
    let [a, ..] = rig.lanes()?;
    let mut buffer = rig.filled(0, &a)?;
    let gate = rig.hold(&a)?;
    buffer.fill(1, &a)?;
    ensure!(!a.query()?);
    let _longer = rig.hold_briefly(&a)?;
    gate.open()?;
    a.synchronize()?;
    ensure!(a.query()?);
    Ok(())
}

fn synchronizing_a_device_waits_for_every_stream(rig: &Rig) -> Verdict {
    let [a, _, c] = rig.lanes()?;
    for stream in [a, c, rig.manager.default_stream(rig.device)?] {
        let _gate = rig.hold_briefly(&stream)?;
        let _buffer = Buffer::<u32>::zeroed(LEN, &stream)?;
        rig.manager.synchronize(rig.device)?;
        ensure!(stream.query()?);
    }
    Ok(())
}

fn stream_packs_into_an_integer(rig: &Rig) -> Verdict {
    let pooled = rig.manager.pooled_stream(rig.device, Priority::NORMAL)?;
    for stream in [rig.stream()?, pooled, rig.manager.default_stream(rig.device)?] {
        ensure_eq!(Stream::from_bits(stream.to_bits())?, stream);
        refused!(Stream::from_bits(stream.to_bits() ^ 1), InvalidArgument);
    }
    for invented in [0, 1, 42, u64::MAX] {
        refused!(Stream::from_bits(invented), InvalidArgument);
    }
    Ok(())
}

fn stale_id_is_refused(rig: &Rig) -> Verdict {
    rig.need_streams()?;
    let first = rig.stream()?;
    let (bits, raw) = (first.to_bits(), first.raw());
    // Handles from the thread's current stream count like any other, no less and no more.
    let current =
        first.scope(|| (0..100).map(|_| rig.manager.current_stream(rig.device)).collect::<Vec<_>>());
    drop(first);
    ensure_eq!(Stream::from_bits(bits)?.raw(), raw);
    drop(current);
    refused!(Stream::from_bits(bits), InvalidArgument);
    let mut taken = vec![rig.stream()?];
    while taken.len() < 256 && taken.iter().all(|stream| stream.raw() != raw) {
        taken.push(rig.stream()?);
    }
    refused!(Stream::from_bits(bits), InvalidArgument);
    Ok(())
}

fn default_streams_of_two_devices_differ(rig: &Rig) -> Verdict {
    let other = rig.other_device()?;
    let (here, there) = (rig.manager.default_stream(rig.device)?, rig.manager.default_stream(other)?);
    ensure!(here != there && here.to_bits() != there.to_bits());
    ensure_eq!((here.device(), there.device()), (rig.device, other));
    Ok(())
}

/// All or nothing: either each way to get a stream gives the default one, or none does.
fn single_queue_serves_every_request(rig: &Rig) -> Verdict {
    let (default, single) = (rig.manager.default_stream(rig.device)?, !rig.has_streams()?);
    ensure!(rig.manager.supports_stream() || single);
    for priority in [Priority::HIGH, Priority::NORMAL, Priority::LOW] {
        ensure_eq!(rig.manager.create_stream(rig.device, priority)? == default, single);
        ensure_eq!(rig.manager.pooled_stream(rig.device, priority)? == default, single);
    }
    Ok(())
}

fn pooled(rig: &Rig, count: usize) -> Verdict<Vec<Stream>> {
    (0..count).map(|_| Ok(rig.manager.pooled_stream(rig.device, Priority::NORMAL)?)).collect()
}

fn pool_is_one_round_robin_for_all_threads(rig: &Rig) -> Verdict {
    rig.need_streams()?;
    let raced = thread::scope(|threads| {
        [(); 8]
            .map(|()| threads.spawn(|| pooled(rig, 64)))
            .into_iter()
            .map(joined)
            .collect::<Verdict<Vec<_>>>()
    })?;
    let pool: HashSet<_> = raced.iter().flatten().map(Stream::raw).collect();
    let turns = pooled(rig, 2 * pool.len())?;
    let (first, second) = turns.split_at(pool.len());
    ensure_eq!(first, second);
    ensure_eq!(first.iter().map(Stream::raw).collect::<HashSet<_>>(), pool);
    Ok(())
}

fn exclusive(rig: &Rig, count: usize) -> Verdict<Vec<Stream>> {
    (0..count).map(|_| rig.stream()).collect()
}

fn exclusive_streams_are_never_shared(rig: &Rig) -> Verdict {
    rig.need_streams()?;
    let held = exclusive(rig, 100)?;
    let handles: HashSet<_> = held.iter().map(Stream::raw).collect();
    ensure_eq!(handles.len(), 100);
    ensure!(pooled(rig, 200)?.iter().all(|stream| !handles.contains(&stream.raw())));
    Ok(())
}

fn dropped_exclusive_streams_are_recycled(rig: &Rig) -> Verdict {
    rig.need_streams()?;
    let kept = rig.stream()?.clone();
    let handles = (0..1000).map(|_| Ok(rig.stream()?.raw())).collect::<Verdict<HashSet<_>>>()?;
    ensure!(handles.len() < 500, "1,000 streams, one at a time, had {} handles", handles.len());
    ensure!(!handles.contains(&kept.raw()));
    Ok(())
}

fn every_priority_is_offered_and_others_are_clamped(rig: &Rig) -> Verdict {
    rig.need_streams()?;
    let range = rig.manager.priority_range(rig.device)?;
    let (most, least) = (range.start().level(), range.end().level());
    ensure!(range.contains(&Priority::NORMAL));
    ensure_eq!(rig.manager.default_stream(rig.device)?.priority(), Priority::NORMAL);
    let named = [Priority::HIGH, Priority::NORMAL, Priority::LOW, Priority::new(i32::MIN)];
    for asked in (most - 2..=least + 2).map(Priority::new).chain(named) {
        let granted = asked.level().clamp(most, least);
        ensure_eq!(rig.manager.pooled_stream(rig.device, asked)?.priority().level(), granted);
        let stream = rig.manager.create_stream(rig.device, asked)?;
        ensure_eq!(stream.priority().level(), granted);
        holds(&rig.filled(3, &stream)?, 3)?;
    }
    Ok(())
}

fn adopting_a_known_handle_gives_its_stream(rig: &Rig) -> Verdict {
    for stream in [rig.stream()?, rig.manager.default_stream(rig.device)?] {
        // SAFETY: the handle is this device's, and `stream` outlives the result.
        ensure_eq!(unsafe { Stream::adopt(rig.device, stream.raw()) }?, stream);
    }
    Ok(())
}

fn held_stream_holds_up_no_other(rig: &Rig) -> Verdict {
    let [a, b, c] = rig.independent_lanes()?;
    let (ones, mut copies) =
        (rig.filled(1, &b)?, [rig.filled(0, &a)?, rig.filled(0, &b)?, rig.filled(0, &c)?]);
    let gate = rig.hold(&a)?;
    copies.iter_mut().zip([&a, &b, &c]).try_for_each(|(copy, stream)| rig.copy(copy, &ones, stream))?;
    b.synchronize().and(c.synchronize())?;
    gate.open()?;
    copies.iter().try_for_each(|copy| holds(copy, 1))
}

//! Waiting for host work as for device work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use anyaccel_core::{Error, Group, Request, Wait};

use crate::executor::{block_on, poll_once};
use crate::rig::{CHANCE, Rig};
use crate::verdict::Verdict;

cases! {
    nothing_pending_is_complete_at_once,
    request_is_pending_until_someone_completes_it,
    failure_of_a_request_reaches_every_waiter,
    foreign_wait_is_called_once_for_each_mark,
    group_waits_for_host_and_device_work,
}

fn nothing_pending_is_complete_at_once(_: &Rig) -> Verdict {
    for idle in [Request::new().completion(), Group::new().completion()] {
        idle.wait()?;
        idle.wait_timeout(Duration::ZERO)?;
        ensure!(poll_once(&mut idle.into_future()).is_ready());
    }
    Ok(())
}

fn request_is_pending_until_someone_completes_it(_: &Rig) -> Verdict {
    let request = Request::new();
    for awaited in [false, true] {
        request.mark_pending();
        ensure!(!request.is_complete()?);
        refused!(request.wait_timeout(Duration::from_millis(1)), Timeout);
        let server = request.clone();
        thread::spawn(move || {
            thread::sleep(CHANCE / 4);
            server.complete(Ok(()));
        });
        if awaited {
            block_on(&request)?
        } else {
            request.wait()?
        }
        ensure!(request.is_complete()?);
        request.wait()?;
    }
    Ok(())
}

fn failure_of_a_request_reaches_every_waiter(_: &Rig) -> Verdict {
    let (request, group) = (Request::new(), Group::new());
    request.mark_pending();
    group.push(&request);
    request.complete(Err(Error::host("the server is gone")));
    for outcome in [request.wait(), request.wait(), block_on(&request), group.wait(), block_on(&group)] {
        ensure!(outcome.is_err_and(|error| error.to_string() == "the server is gone"));
    }
    request.mark_pending();
    let abandoned = request.completion();
    drop(request);
    refused!(abandoned.wait(), Host);
    Ok(())
}

fn foreign_wait_is_called_once_for_each_mark(_: &Rig) -> Verdict {
    let calls = Arc::new(AtomicU32::new(0));
    let counted = calls.clone();
    let request = Request::from_blocking(move || {
        counted.fetch_add(1, Ordering::SeqCst);
        Ok(())
    });
    for marks in 0..3 {
        request.wait()?;
        block_on(&request)?;
        ensure_eq!(calls.load(Ordering::SeqCst), marks);
        request.mark_pending();
    }
    Ok(())
}

fn group_waits_for_host_and_device_work(rig: &Rig) -> Verdict {
    let ([a, ..], first, last, group) = (rig.lanes()?, Request::new(), Request::new(), Group::new());
    let gate = rig.hold(&a)?;
    first.mark_pending();
    last.mark_pending();
    group.push(&first);
    group.push(&a.record()?);
    let without_last = group.completion();
    group.push(&last);
    let mut awaited = (&group).into_future();
    ensure!(poll_once(&mut awaited).is_pending());
    first.complete(Ok(()));
    refused!(without_last.wait_timeout(CHANCE), Timeout);
    gate.open()?;
    without_last.wait()?;
    ensure!(!group.is_complete()? && poll_once(&mut awaited).is_pending());
    last.complete(Ok(()));
    block_on(awaited)?;
    Ok(group.wait()?)
}

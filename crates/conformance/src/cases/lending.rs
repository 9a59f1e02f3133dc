//! Lending buffers to foreign work, and borrowing foreign memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{RecvTimeoutError, channel};

use anyaccel_core::{Buffer, Stream};

use crate::executor::panic_quietly;
use crate::rig::{CHANCE, LEN, PATIENCE, Rig, holds, stays_pending};
use crate::verdict::Verdict;

cases! {
    foreign_code_gets_the_stream_and_the_addresses,
    foreign_work_waits_for_earlier_work,
    later_work_waits_for_foreign_work_even_after_a_panic,
    adopted_memory_waits_for_its_stream,
    owner_of_adopted_memory_outlives_its_work,
}

fn foreign_code_gets_the_stream_and_the_addresses(rig: &Rig) -> Verdict {
    let stream = rig.stream()?;
    let (input, mut output) = (rig.filled(1, &stream)?, rig.filled(2, &stream)?);
    let expected = (stream.raw(), [input.raw() + 12, output.raw()]);
    ensure_eq!(stream.lend((input.slice(3..)?, &mut output), |raw, addresses| (raw, addresses))?, expected);
    refused!(stream.lend((&input, 1u32), |_, _| ()), InvalidArgument);
    Ok(())
}

/// Fills lent memory as foreign code would: unknown to the buffer that owns it.
fn fill_unseen(address: u64, value: u32, stream: &Stream) -> Verdict {
    // SAFETY: callers pass a lent buffer of `LEN` words, which stays allocated for work on `stream`.
    Ok(unsafe { Buffer::adopt(address, LEN, (), stream) }?.fill(value, stream)?)
}

fn foreign_work_waits_for_earlier_work(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (mut data, mut seen) = (rig.filled(1, &a)?, rig.filled(0, &a)?);
    let gate = rig.hold(&a)?;
    rig.copy(&mut seen, &data, &a)?;
    b.lend((&mut data,), |_, [address]| fill_unseen(address, 2, &b))??;
    stays_pending(&b)?;
    gate.open()?;
    holds(&seen, 1).and(holds(&data, 2))
}

fn later_work_waits_for_foreign_work_even_after_a_panic(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    for panics in [false, true] {
        let (mut data, mut seen) = (rig.filled(1, &b)?, rig.filled(0, &b)?);
        let gate = rig.hold(&a)?;
        let work =
            |_, [address]: [u64; 1]| fill_unseen(address, 2, &a).map(|()| panics.then(|| panic_quietly()));
        ensure_eq!(catch_unwind(AssertUnwindSafe(|| a.lend((&mut data,), work))).is_err(), panics);
        rig.copy(&mut seen, &data, &b)?;
        stays_pending(&b)?;
        gate.open()?;
        holds(&seen, 2)?;
    }
    Ok(())
}

fn adopted_memory_waits_for_its_stream(rig: &Rig) -> Verdict {
    let [a, b, _] = rig.lanes()?;
    let (mut owner, mut seen) = (rig.filled(1, &a)?, rig.filled(0, &b)?);
    let gate = rig.hold(&a)?;
    owner.fill(2, &a)?;
    // SAFETY: the owner holds `LEN` words, and its last work is on `a`.
    let adopted = unsafe { Buffer::adopt(owner.raw(), LEN, owner, &a) }?;
    rig.copy(&mut seen, &adopted, &b)?;
    stays_pending(&b)?;
    gate.open()?;
    holds(&seen, 2)
}

fn owner_of_adopted_memory_outlives_its_work(rig: &Rig) -> Verdict {
    let ([a, b, _], (alive, dropped)) = (rig.lanes()?, channel::<()>());
    let (owner, mut seen) = (rig.filled(1, &a)?, rig.filled(0, &b)?);
    // SAFETY: the owner holds `LEN` words, and has no work pending.
    let adopted = unsafe { Buffer::adopt(owner.raw(), LEN, (owner, alive), &a) }?;
    let gate = rig.hold(&b)?;
    rig.copy(&mut seen, &adopted, &b)?;
    drop(adopted);
    ensure_eq!(dropped.recv_timeout(CHANCE), Err(RecvTimeoutError::Timeout));
    gate.open()?;
    ensure_eq!(dropped.recv_timeout(PATIENCE), Err(RecvTimeoutError::Disconnected));
    holds(&seen, 1)
}

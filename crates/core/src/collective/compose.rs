//! Making what an engine lacks from what it has, at the moment of the launch.
//!
//! | It lacks | It gets |
//! |---|---|
//! | All-gather or reduce-scatter in place | A broadcast or a reduce of each rank's part |
//! | Gather or scatter | Sends and receives |
//! | The type of an operation that only moves data | The same bytes as another type, padded in a copy if need be |
//!
//! Composing this late lets the comparisons between ranks, and every message, see the user's own call.

use super::local::Local;
use super::signature::is_pairwise;
use crate::driver::{
    Call, CollectiveSupport, Connection, CopyKind, DataType, DriverError, DriverResult, Failure, Operation,
};
use crate::stream::Work;
use crate::{Buffer, Error, Result, ViewMut};

/// The operations that stand in for one that an engine lacks.
fn substitutes(operation: Operation) -> &'static [Operation] {
    match operation {
        Operation::AllGatherInPlace => &[Operation::Broadcast],
        Operation::ReduceScatterInPlace => &[Operation::Reduce],
        Operation::Gather | Operation::Scatter => &[Operation::Send, Operation::Receive],
        _ => &[],
    }
}

/// Fails unless the engine can do `call`, or it can be composed. Gives how many calls the engine gets for it at most.
pub(super) fn prepare(local: &Local, size: u32, call: &Call) -> Result<usize> {
    let (device, operation) = (local.stream().device(), call.operation);
    let abilities = device.manager().abilities();
    let support = &abilities.collectives;
    let (has, others) = (|operation| support.operations.contains(operation), substitutes(operation));
    if !has(&operation) && (others.is_empty() || !others.iter().all(has)) {
        return Err(device.unsupported(operation.to_string()));
    }
    if !support.types.contains(&call.data_type) && (operation.reduces() || support.types.is_empty()) {
        return Err(device.unsupported(format!("collectives on {}", call.data_type)));
    }
    if operation.reduces() && !support.reductions.contains(&call.reduction) {
        return Err(device.unsupported(format!("{operation} by {}", call.reduction)));
    }
    Ok(if has(&operation) { 1 } else { size as usize })
}

/// Has the engine launch `calls`, which have been [prepared](prepare).
///
/// # Safety
/// As for [`Connection::launch`].
pub(super) unsafe fn launch(
    engine: &dyn Connection,
    locals: &[Local],
    size: u32,
    calls: &[Call],
) -> DriverResult {
    let support = &locals[0].stream().device().manager().abilities().collectives;
    let is_wanted = |call: &Call| call.count > 0 || support.compares;
    let is_native =
        |call: &Call| support.operations.contains(&call.operation) && support.types.contains(&call.data_type);
    let is_in_order = support.compares || calls.is_sorted_by_key(|call| is_pairwise(call.operation));
    // The engine of a single rank does everything.
    if size == 1 || (is_in_order && calls.iter().all(|call| is_wanted(call) && is_native(call))) {
        // SAFETY: passed on to the caller.
        return if calls.is_empty() { Ok(()) } else { unsafe { engine.launch(calls) } };
    }
    let mut composition =
        Composition { support, locals, size, calls: Vec::new(), copies: Vec::new(), padded: Vec::new() };
    // Collectives go first, so that on every rank the sends that stand in for them pair up apart from the user's own.
    let (pairwise, collectives): (Vec<&Call>, _) =
        calls.iter().filter(|call| is_wanted(call)).partition(|call| is_pairwise(call.operation));
    // SAFETY: each new call and copy stays within the extents of the call that it is made for, or a padded copy.
    let launched = unsafe {
        collectives.iter().chain(&pairwise).try_for_each(|call| composition.add(call)).and_then(|()| {
            if !composition.calls.is_empty() {
                engine.launch(&composition.calls)?;
            }
            composition.finish()
        })
    };
    // After a failure nobody knows what still uses them.
    launched.inspect_err(|_| std::mem::forget(composition.padded))
}

fn as_failure(error: Error) -> DriverError {
    DriverError::new(Failure::Call, error.to_string())
}

/// Orders a padded copy at this point of the stream. The work on it lies between two such points.
fn note_use(buffer: &mut Buffer<u8>, local: &Local) -> DriverResult {
    let access = &[ViewMut::from(buffer).into_overwrite()];
    local.stream().submit(Work::Device("padding"), access, |_| Ok(())).map_err(as_failure)
}

/// Its unsafe methods have the conditions of [`launch`].
struct Composition<'a> {
    support: &'a CollectiveSupport,
    locals: &'a [Local],
    size: u32,
    calls: Vec<Call>,
    /// What must be copied after the engine's work: the call that it is for, where to, from where, and the bytes.
    copies: Vec<(Call, u64, u64, usize)>,
    /// The padded copies, each with its member.
    padded: Vec<(usize, Buffer<u8>)>,
}

impl Composition<'_> {
    unsafe fn add(&mut self, call: &Call) -> DriverResult {
        let call = *call;
        if self.support.operations.contains(&call.operation) {
            // SAFETY: passed on to the caller.
            return unsafe { self.push(call) };
        }
        let (rank, root, share) =
            (self.locals[call.member].rank, call.other, call.count * call.data_type.size());
        let on =
            |operation, other, address| Call { operation, other, input: address, output: address, ..call };
        for peer in 0..self.size {
            let part = |start: u64| start + u64::from(peer) * share as u64;
            let substitute = match (call.operation, rank == root, peer == root) {
                (Operation::AllGatherInPlace, ..) => on(Operation::Broadcast, peer, part(call.output)),
                (Operation::ReduceScatterInPlace, ..) => on(Operation::Reduce, peer, part(call.input)),
                (Operation::Gather, true, false) => on(Operation::Receive, peer, part(call.output)),
                (Operation::Gather, false, true) => on(Operation::Send, root, call.input),
                (Operation::Scatter, true, false) => on(Operation::Send, peer, part(call.input)),
                (Operation::Scatter, false, true) => on(Operation::Receive, root, call.output),
                (operation, is_root, _) => {
                    let gathers = operation == Operation::Gather;
                    let (to, from) = if gathers {
                        (part(call.output), call.input)
                    } else {
                        (call.output, part(call.input))
                    };
                    self.copies.extend(is_root.then_some((call, to, from, share)));
                    continue;
                }
            };
            // SAFETY: passed on to the caller.
            unsafe { self.push(substitute) }?;
        }
        Ok(())
    }

    /// Adds a call whose operation the engine has. All ranks choose the same type and count for it.
    unsafe fn push(&mut self, mut call: Call) -> DriverResult {
        let types = self.support.types.iter().copied();
        let is_float = |each| matches!(each, DataType::F16 | DataType::Bf16 | DataType::F32 | DataType::F64);
        let carrier = types.min_by_key(|&each| (each != call.data_type, is_float(each), each.size()));
        let (carrier, local) = (carrier.unwrap_or(call.data_type), &self.locals[call.member]);
        let (share, unit) = (call.count * call.data_type.size(), carrier.size());
        if share > 0 && !(call.input | call.output | share as u64).is_multiple_of(unit as u64) {
            let (read, written) = call.extents(local.rank, self.size);
            let (reads, writes, padded) = (read / share, written / share, share.next_multiple_of(unit));
            let mut buffer =
                Buffer::<u8>::new((reads + writes) * padded, local.stream()).map_err(as_failure)?;
            note_use(&mut buffer, local)?;
            let (start, original) = (buffer.raw(), call);
            let slot = |index: usize| start + (index * padded) as u64;
            self.padded.push((call.member, buffer));
            for index in 0..reads {
                // SAFETY: the share lies in the call's input, and the slot in the new buffer.
                unsafe { self.copy(&call, slot(index), call.input + (index * share) as u64, share) }?;
            }
            let back =
                |index| (original, original.output + (index * share) as u64, slot(reads + index), share);
            self.copies.extend((0..writes).map(back));
            (call.input, call.output) = (start, if writes > 0 { slot(reads) } else { start });
        }
        self.calls.push(Call { data_type: carrier, count: share.div_ceil(unit), ..call });
        Ok(())
    }

    unsafe fn copy(&self, call: &Call, to: u64, from: u64, bytes: usize) -> DriverResult {
        let driver = &self.locals[call.member].stream().open().driver;
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: passed on to the caller.
        unsafe { driver.copy(call.stream, CopyKind::OnDevice, to, from, bytes) }
    }

    /// Queues what follows the engine's work.
    unsafe fn finish(&mut self) -> DriverResult {
        for (call, to, from, bytes) in &self.copies {
            // SAFETY: passed on to the caller.
            unsafe { self.copy(call, *to, *from, *bytes) }?;
        }
        for (member, buffer) in &mut self.padded {
            note_use(buffer, &self.locals[*member])?;
        }
        Ok(())
    }
}

//! Checking an operation's arguments, and collecting operations that must progress together.

use std::sync::Arc;

use smallvec::SmallVec;

use super::element::{Number, describe};
use super::local::Local;
use super::signature::Calls;
use super::world::World;
use super::{captured, compose};
use crate::driver::{Call, Operation, Reduction};
use crate::order::{Access, Extent};
use crate::stream::capture;
use crate::{Error, Event, Pod, Rank, Result, View, ViewMut};

/// The operations of one [`Communicator::group`](crate::Communicator::group). It holds their buffers until the group ends.
///
/// ```
/// use anyaccel::{Buffer, Communicator, DeviceManager, Reduction};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let world = Communicator::join(device)?;
/// let (mut loss, mut tokens) = (Buffer::from_slice(&[0.5f32], device)?, Buffer::from_slice(&[64u32], device)?);
/// world.group(|group| {
///     group.all_reduce(&mut loss, Reduction::Average)?;
///     group.all_reduce(&mut tokens, Reduction::Sum)
/// })?;
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub struct CollectiveGroup<'a> {
    world: &'a Arc<World>,
    member: usize,
    calls: Calls,
    accesses: SmallVec<[Access<'a>; 2]>,
    /// How many calls the engine gets at most.
    engine_calls: usize,
}

/// An operation with its arguments, other than buffers.
#[derive(Clone, Copy)]
struct Spec(Operation, Reduction, u32);

const NO_REDUCTION: Reduction = Reduction::Sum;

impl<'a> CollectiveGroup<'a> {
    pub(super) fn new(world: &'a Arc<World>, member: usize) -> Self {
        Self { world, member, calls: Calls::new(), accesses: SmallVec::new(), engine_calls: 0 }
    }

    fn local(&self) -> &'a Local {
        &self.world.locals[self.member]
    }

    /// Adds [`Communicator::all_reduce`](crate::Communicator::all_reduce).
    pub fn all_reduce<T: Number>(
        &mut self,
        data: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        self.in_place(Spec(Operation::AllReduce, reduction, 0), data.into())
    }

    /// Adds [`Communicator::reduce`](crate::Communicator::reduce).
    pub fn reduce<T: Number>(
        &mut self,
        data: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
        root: impl Into<Rank>,
    ) -> Result<()> {
        self.in_place(Spec(Operation::Reduce, reduction, root.into().get()), data.into())
    }

    /// Adds [`Communicator::broadcast`](crate::Communicator::broadcast).
    pub fn broadcast<T: Pod>(
        &mut self,
        data: impl Into<ViewMut<'a, T>>,
        root: impl Into<Rank>,
    ) -> Result<()> {
        self.in_place(Spec(Operation::Broadcast, NO_REDUCTION, root.into().get()), data.into())
    }

    /// Adds [`Communicator::all_gather`](crate::Communicator::all_gather).
    pub fn all_gather<T: Pod>(
        &mut self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        Error::same_length(self.for_all_ranks(input.len), output.len)?;
        self.between(Spec(Operation::AllGather, NO_REDUCTION, 0), input.len, input, output)
    }

    /// Adds [`Communicator::reduce_scatter`](crate::Communicator::reduce_scatter).
    pub fn reduce_scatter<T: Number>(
        &mut self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        Error::same_length(self.for_all_ranks(output.len), input.len)?;
        self.between(Spec(Operation::ReduceScatter, reduction, 0), output.len, input, output)
    }

    /// Adds [`Communicator::all_to_all`](crate::Communicator::all_to_all).
    pub fn all_to_all<T: Pod>(
        &mut self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        Error::same_length(input.len, output.len)?;
        let share = share_of(input.len, self.world.size)?;
        self.between(Spec(Operation::AllToAll, NO_REDUCTION, 0), share, input, output)
    }

    /// Adds [`Communicator::all_to_all_uneven`](crate::Communicator::all_to_all_uneven).
    pub fn all_to_all_uneven<T: Pod>(
        &mut self,
        input: impl Into<View<'a, T>>,
        input_lens: &[usize],
        output: impl Into<ViewMut<'a, T>>,
        output_lens: &[usize],
    ) -> Result<()> {
        let (input, output, size) = (input.into(), output.into(), self.world.size);
        let sides = [
            (Operation::Send, input.address, input.len, input_lens),
            (Operation::Receive, output.address, output.len, output_lens),
        ];
        let accesses = [input.read(), output.into_overwrite()];
        self.check_device(&accesses)?;
        let mut calls = Vec::new();
        for (operation, mut address, len, lens) in sides {
            if lens.len() != size as usize {
                let found = lens.len();
                return Err(Error::invalid(format!(
                    "all_to_all_uneven needs {size} lengths, one for each rank, not {found}"
                )));
            }
            Error::same_length(len, lens.iter().fold(0, |sum, &len| len.saturating_add(sum)))?;
            for (peer, &len) in (0..).zip(lens) {
                calls.push(self.call::<T>(Spec(operation, NO_REDUCTION, peer), len, [address; 2])?.0);
                address += (len * size_of::<T>()) as u64;
            }
        }
        self.engine_calls += calls.len();
        self.calls.extend(calls);
        self.accesses.extend(accesses);
        Ok(())
    }

    /// Adds [`Communicator::all_gather_in_place`](crate::Communicator::all_gather_in_place).
    pub fn all_gather_in_place<T: Pod>(&mut self, data: impl Into<ViewMut<'a, T>>) -> Result<()> {
        let data = data.into();
        let (share, own) = self.own_part(&data)?;
        let (spec, extent) =
            (Spec(Operation::AllGatherInPlace, NO_REDUCTION, 0), Extent::of::<T>(own, share));
        // Only its own part is read, so the rest may be poisoned, as it is when a checkpoint has been reloaded.
        let accesses =
            [Access::Read(data.allocation, extent), Access::Replace(data.allocation, data.extent())];
        self.add::<T, 2>(spec, share, [own, data.address], accesses)
    }

    /// Adds [`Communicator::reduce_scatter_in_place`](crate::Communicator::reduce_scatter_in_place).
    pub fn reduce_scatter_in_place<T: Number>(
        &mut self,
        data: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        let (data, spec) = (data.into(), Spec(Operation::ReduceScatterInPlace, reduction, 0));
        let (share, own) = self.own_part(&data)?;
        self.add::<T, 1>(spec, share, [data.address, own], [data.into_write()])
    }

    /// Adds [`Communicator::gather`](crate::Communicator::gather).
    pub fn gather<T: Pod>(
        &mut self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
        root: impl Into<Rank>,
    ) -> Result<()> {
        let (input, output, spec) =
            (input.into(), output.into(), Spec(Operation::Gather, NO_REDUCTION, root.into().get()));
        if spec.2 != self.local().rank {
            return self.add::<T, 1>(spec, input.len, [input.address; 2], [input.read()]);
        }
        Error::same_length(self.for_all_ranks(input.len), output.len)?;
        self.between(spec, input.len, input, output)
    }

    /// Adds [`Communicator::scatter`](crate::Communicator::scatter).
    pub fn scatter<T: Pod>(
        &mut self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
        root: impl Into<Rank>,
    ) -> Result<()> {
        let (input, output, spec) =
            (input.into(), output.into(), Spec(Operation::Scatter, NO_REDUCTION, root.into().get()));
        if spec.2 != self.local().rank {
            return self.add::<T, 1>(spec, output.len, [output.address; 2], [output.into_overwrite()]);
        }
        Error::same_length(self.for_all_ranks(output.len), input.len)?;
        self.between(spec, output.len, input, output)
    }

    /// Adds [`Communicator::send`](crate::Communicator::send).
    pub fn send<T: Pod>(&mut self, data: impl Into<View<'a, T>>, to: impl Into<Rank>) -> Result<()> {
        let (data, spec) = (data.into(), Spec(Operation::Send, NO_REDUCTION, to.into().get()));
        self.add::<T, 1>(spec, data.len, [data.address; 2], [data.read()])
    }

    /// Adds [`Communicator::receive`](crate::Communicator::receive).
    pub fn receive<T: Pod>(&mut self, data: impl Into<ViewMut<'a, T>>, from: impl Into<Rank>) -> Result<()> {
        self.in_place(Spec(Operation::Receive, NO_REDUCTION, from.into().get()), data.into())
    }

    fn for_all_ranks(&self, len: usize) -> usize {
        len.saturating_mul(self.world.size as usize)
    }

    /// The length and the address of this rank's part of `data`.
    fn own_part<T>(&self, data: &ViewMut<'_, T>) -> Result<(usize, u64)> {
        let share = share_of(data.len, self.world.size)?;
        Ok((share, data.address + (self.local().rank as usize * share * size_of::<T>()) as u64))
    }

    fn in_place<T: Pod>(&mut self, spec: Spec, data: ViewMut<'a, T>) -> Result<()> {
        let (count, address) = (data.len, data.address);
        let access = match (spec.0, spec.2 == self.local().rank) {
            (Operation::Broadcast, true) | (Operation::Reduce, false) => data.into_read(),
            (Operation::Broadcast | Operation::Receive, _) => data.into_overwrite(),
            _ => data.into_write(),
        };
        self.add::<T, 1>(spec, count, [address; 2], [access])
    }

    fn between<T: Pod>(
        &mut self,
        spec: Spec,
        count: usize,
        input: View<'a, T>,
        output: ViewMut<'a, T>,
    ) -> Result<()> {
        let addresses = [input.address, output.address];
        self.add::<T, 2>(spec, count, addresses, [input.read(), output.into_overwrite()])
    }

    fn add<T: Pod, const N: usize>(
        &mut self,
        spec: Spec,
        len: usize,
        addresses: [u64; 2],
        accesses: [Access<'a>; N],
    ) -> Result<()> {
        self.check_device(&accesses)?;
        let (call, engine_calls) = self.call::<T>(spec, len, addresses)?;
        self.engine_calls += engine_calls;
        self.calls.push(call);
        self.accesses.extend(accesses);
        Ok(())
    }

    fn check_device(&self, accesses: &[Access<'_>]) -> Result<()> {
        let device = self.local().stream().device();
        accesses
            .iter()
            .filter_map(|access| access.target())
            .try_for_each(|(allocation, _)| device.own("the buffer", allocation.open.device))
    }

    /// The call for shares of `len` elements, and how many the engine gets for it.
    fn call<T: Pod>(&self, spec: Spec, len: usize, [input, output]: [u64; 2]) -> Result<(Call, usize)> {
        let (Spec(operation, reduction, other), size) = (spec, self.world.size);
        if other >= size {
            let last = size - 1;
            return Err(Error::invalid(format!(
                "{operation} names rank {other}, but the ranks are 0 to {last}"
            )));
        }
        let (member, stream, (data_type, count)) =
            (self.member, self.local().stream().raw(), describe::<T>(len));
        let call = Call { member, stream, operation, reduction, other, data_type, count, input, output };
        Ok((call, compose::prepare(self.local(), size, &call)?))
    }

    /// An engine fails on a group that is too large, which would end the communicator.
    fn check_size(&self) -> Result<()> {
        let (device, size) = (self.local().stream().device(), self.engine_calls);
        match device.manager().abilities().collectives.group_limit {
            Some(limit) if size > limit => Err(Error::invalid(format!(
                "a group on {device} has at most {limit} operations, and this has {size}; split it"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn end(self) -> Result<Event> {
        let rank = self.local().rank;
        let to_self = |operation| {
            let calls =
                self.calls.iter().filter(move |call| call.operation == operation && call.other == rank);
            calls.map(|call| (call.count, call.data_type))
        };
        if !to_self(Operation::Send).eq(to_self(Operation::Receive)) {
            return Err(Error::invalid(format!(
                "what rank {rank} sends to itself, it must receive in the same group"
            )));
        }
        let (world, local) = (self.world, self.local());
        self.check_size()?;
        local.stream().open().check()?;
        let issue = |accesses: &[Access<'_>]| {
            let _issuing = local.issuing.lock();
            if capture::is_active() {
                return captured::capture(world, &self.calls, accesses);
            }
            let event = world.issue(self.member, self.calls.clone(), accesses)?;
            world.await_if_checked(&event).map(|()| event)
        };
        issue(&self.accesses).inspect_err(|_| world.note_refused(self.member, &self.accesses))
    }
}

/// How many of `len` elements each of `ranks` ranks has.
pub(super) fn share_of(len: usize, ranks: u32) -> Result<usize> {
    if len.is_multiple_of(ranks as usize) {
        return Ok(len / ranks as usize);
    }
    Err(Error::invalid(format!(
        "cannot share {len} elements equally among {ranks} ranks; pad them to a multiple"
    )))
}

impl std::fmt::Debug for CollectiveGroup<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CollectiveGroup of {} operations on rank {}", self.calls.len(), self.local().rank)
    }
}

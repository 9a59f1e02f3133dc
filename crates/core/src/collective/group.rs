//! Checking an operation's arguments, and collecting operations that must progress together.

use smallvec::SmallVec;

use super::checked;
use super::element::Number;
use super::local::Local;
use super::signature::{Calls, is_pairwise, reduces};
use super::world::World;
use crate::driver::{Call, Operation, Reduction};
use crate::order::Access;
use crate::stream::capture;
use crate::{Error, Event, Rank, Result, View, ViewMut};

/// The operations of one [`Communicator::group`](crate::Communicator::group). It holds their buffers until the group ends.
pub struct CollectiveGroup<'a> {
    world: &'a World,
    member: usize,
    calls: Calls,
    accesses: SmallVec<[Access<'a>; 2]>,
}

/// An operation with its arguments, other than buffers.
#[derive(Clone, Copy)]
struct Spec(Operation, Reduction, u32);

const NO_REDUCTION: Reduction = Reduction::Sum;

impl<'a> CollectiveGroup<'a> {
    pub(super) fn new(world: &'a World, member: usize) -> Self {
        Self { world, member, calls: Calls::new(), accesses: SmallVec::new() }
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
    pub fn broadcast<T: Number>(
        &mut self,
        data: impl Into<ViewMut<'a, T>>,
        root: impl Into<Rank>,
    ) -> Result<()> {
        self.in_place(Spec(Operation::Broadcast, NO_REDUCTION, root.into().get()), data.into())
    }

    /// Adds [`Communicator::all_gather`](crate::Communicator::all_gather).
    pub fn all_gather<T: Number>(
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
    pub fn all_to_all<T: Number>(
        &mut self,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (input, output, size) = (input.into(), output.into(), self.world.size as usize);
        Error::same_length(input.len, output.len)?;
        if !input.len.is_multiple_of(size) {
            return Err(Error::invalid(format!(
                "all_to_all cannot share {} elements equally among {size} ranks",
                input.len
            )));
        }
        self.between(Spec(Operation::AllToAll, NO_REDUCTION, 0), input.len / size, input, output)
    }

    /// Adds [`Communicator::send`](crate::Communicator::send).
    pub fn send<T: Number>(&mut self, data: impl Into<View<'a, T>>, to: impl Into<Rank>) -> Result<()> {
        let (data, spec) = (data.into(), Spec(Operation::Send, NO_REDUCTION, to.into().get()));
        self.add::<T, 1>(spec, data.len, [data.address; 2], [data.read()])
    }

    /// Adds [`Communicator::receive`](crate::Communicator::receive).
    pub fn receive<T: Number>(
        &mut self,
        data: impl Into<ViewMut<'a, T>>,
        from: impl Into<Rank>,
    ) -> Result<()> {
        self.in_place(Spec(Operation::Receive, NO_REDUCTION, from.into().get()), data.into())
    }

    fn for_all_ranks(&self, len: usize) -> usize {
        len.saturating_mul(self.world.size as usize)
    }

    fn in_place<T: Number>(&mut self, spec: Spec, data: ViewMut<'a, T>) -> Result<()> {
        let (count, address) = (data.len, data.address);
        let access = match (spec.0, spec.2 == self.local().rank) {
            (Operation::Broadcast, true) | (Operation::Reduce, false) => data.into_read(),
            (Operation::Broadcast | Operation::Receive, _) => data.into_overwrite(),
            _ => data.into_write(),
        };
        self.add::<T, 1>(spec, count, [address; 2], [access])
    }

    fn between<T: Number>(
        &mut self,
        spec: Spec,
        count: usize,
        input: View<'a, T>,
        output: ViewMut<'a, T>,
    ) -> Result<()> {
        let addresses = [input.address, output.address];
        self.add::<T, 2>(spec, count, addresses, [input.read(), output.into_overwrite()])
    }

    fn add<T: Number, const N: usize>(
        &mut self,
        Spec(operation, reduction, other): Spec,
        count: usize,
        [input, output]: [u64; 2],
        accesses: [Access<'a>; N],
    ) -> Result<()> {
        let (stream, size) = (self.local().stream(), self.world.size);
        let device = stream.device();
        accesses
            .iter()
            .filter_map(Access::tracker)
            .try_for_each(|buffer| device.own("the buffer", buffer.device()))?;
        if other >= size {
            return Err(Error::invalid(format!(
                "{operation} names rank {other}, but the ranks are 0 to {}",
                size - 1
            )));
        }
        let support = &device.manager().abilities().collectives;
        if !support.operations.contains(&operation) {
            return Err(device.unsupported(operation.to_string()));
        } else if !support.types.contains(&T::TYPE) {
            return Err(device.unsupported(format!("collectives on {}", T::TYPE)));
        } else if reduces(operation) && !support.reductions.contains(&reduction) {
            return Err(device.unsupported(format!("{operation} by {reduction}")));
        }
        let (member, stream) = (self.member, stream.raw());
        self.calls.push(Call {
            member,
            stream,
            operation,
            reduction,
            other,
            data_type: T::TYPE,
            count,
            input,
            output,
        });
        self.accesses.extend(accesses);
        Ok(())
    }

    /// An engine fails on a group that is too large, which would end the communicator.
    fn check_size(&self, is_compared: bool) -> Result<()> {
        let device = self.local().stream().device();
        let Some(limit) = device.manager().abilities().collectives.group_limit else { return Ok(()) };
        let twice = self.calls.iter().filter(|call| is_compared && is_pairwise(call.operation)).count();
        let size = self.calls.len() + twice;
        if size <= limit {
            return Ok(());
        }
        let note = if twice > 0 { ", as sends and receives count twice in the checked mode" } else { "" };
        Err(Error::invalid(format!(
            "a group on {device} has at most {limit} operations, and this has {size}{note}; split it"
        )))
    }

    pub(super) fn end(mut self) -> Result<Event> {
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
        capture::refuse("a collective")?;
        let (world, local) = (self.world, self.local());
        // The schedule compares the ranks of a whole world in any case.
        let is_compared = world.checked && !world.is_whole() && !self.calls.is_empty();
        self.check_size(is_compared)?;
        local.stream().open().check()?;
        let _issuing = local.issuing.lock();
        let mut issue = || {
            if is_compared {
                checked::await_inputs(&self.accesses)?;
                checked::confirm(world, &self.calls)?;
            }
            world.issue(self.member, self.calls.clone(), &mut self.accesses, &self.calls)
        };
        issue().inspect_err(|_| _ = world.report())
    }
}

impl std::fmt::Debug for CollectiveGroup<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CollectiveGroup of {} operations on rank {}", self.calls.len(), self.local().rank)
    }
}

//! The steps that use communicators, abort them and form new ones.

use std::sync::Arc;
use std::time::Duration;

use anyaccel::{Communicator, Reduction, Result};

use super::model::Contents;
use super::program::{Program, Ranks};

/// A program has this many at a time, over some of its first backend's devices.
const COMMUNICATORS: usize = 3;

impl Program<'_> {
    pub fn collective_step(&mut self) -> Result<()> {
        self.learn_of_failures();
        let failed = self.communicators.iter().position(|each| each.ranks[0].check().is_err());
        if let Some(index) = failed.filter(|_| self.random.bool()) {
            self.communicators.remove(index);
            self.tally.rebuilt += 1;
        }
        let index = self.random.usize(..COMMUNICATORS).min(self.communicators.len());
        if index == self.communicators.len() {
            self.form()?;
        }
        if self.random.u8(..4) == 0 {
            self.stall_and_abort(index)?;
        }
        self.exchange(index)
    }

    fn form(&mut self) -> Result<()> {
        let backend = self.sites[0].device.manager();
        let mut devices: Vec<_> = self.sites.iter().map(|site| site.device).collect();
        devices.retain(|device| device.manager() == backend);
        self.random.shuffle(&mut devices);
        devices.truncate(self.random.usize(2..=3));
        let ranks = Arc::new(Communicator::for_devices(&devices)?);
        self.communicators.push(Ranks { ranks, id: 1 << self.formed, inputs: 0 });
        self.formed += 1;
        Ok(())
    }

    /// One rank stalls, and some steps later another thread aborts the communicator.
    fn stall_and_abort(&mut self, index: usize) -> Result<()> {
        let Ranks { ranks, id, .. } = &self.communicators[index];
        let (ranks, stalled) = (ranks.clone(), &ranks[self.random.usize(..ranks.len())]);
        let gate = self.site(stalled.device()).stall(stalled.stream())?;
        let delay = Duration::from_micros(self.random.u64(..8000));
        self.aborted |= id;
        self.aborters.push(std::thread::spawn(move || {
            std::thread::sleep(delay);
            ranks[0].abort();
            drop(gate);
        }));
        Ok(())
    }

    /// An all-reduce, a broadcast or a send, with one buffer on each rank.
    fn exchange(&mut self, index: usize) -> Result<()> {
        let (ranks, id) = (self.communicators[index].ranks.clone(), self.communicators[index].id);
        let take = |rank: &Communicator| self.take_on(self.site(rank.device()));
        let mut arrays = ranks.iter().map(take).collect::<Result<Vec<_>>>()?;
        let len = arrays.iter().map(|array| array.buffer.len()).min().unwrap_or(0);
        let regions: Vec<_> = arrays.iter().map(|array| array.region.slice(0..len)).collect();
        let (kind, root) = (self.random.usize(..ranks.len().min(3)), self.random.usize(..ranks.len()));
        let (sums, sends, receiver) = (kind == 0, kind == 2, (root + 1) % ranks.len());

        let mut result = self.model.read(regions[root]);
        for other in (0..ranks.len()).filter(|&rank| sums && rank != root) {
            let Contents { values, sources } = self.model.read(regions[other]);
            result.values.iter_mut().zip(values).for_each(|(sum, value)| *sum = sum.wrapping_add(value));
            result.sources |= sources;
        }
        self.communicators[index].inputs |= result.sources;
        result.sources |= id;

        let mut order: Vec<_> =
            (0..ranks.len()).filter(|&rank| !sends || rank == root || rank == receiver).collect();
        self.random.shuffle(&mut order);
        for rank in order {
            let (communicator, data) = (&ranks[rank], arrays[rank].buffer.slice_mut(..len)?);
            let issued = match (sums, sends, rank == root) {
                (true, ..) => communicator.all_reduce(data, Reduction::Sum),
                (_, true, true) => communicator.send(&data, receiver as u32),
                (_, true, false) => communicator.receive(data, root as u32),
                _ => communicator.broadcast(data, root as u32),
            };
            if self.unless_poisoned(result.sources, issued)?.is_none() {
                // The other ranks would wait for it. The buffer is as it was, or else poisoned.
                self.aborted |= id;
                communicator.abort();
                self.model.add_sources(regions[rank], result.sources);
            } else if sums || rank != root {
                self.model.write(regions[rank], result.clone());
            }
        }
        self.tally.collectives += 1;
        self.arrays.extend(arrays);
        Ok(())
    }
}

//! One random program: its buffers, what they must hold, and the checking of reads.

use std::sync::Arc;
use std::thread::JoinHandle;

use anyaccel::{Buffer, Communicator, Error, Graph, PinnedBuffer, Result};
use fastrand::Rng;

use super::model::{Contents, Model, Region, Sources};
use super::site::Site;

/// A buffer, and its place in the model.
pub struct Array {
    pub buffer: Buffer<u32>,
    pub region: Region,
}

/// A graph that outlives the step that captured it, and perhaps its buffers.
pub struct Recording {
    pub graph: Graph,
    pub effect: Effect,
}

#[derive(Clone, Copy)]
pub enum Effect {
    Mix { dst: Region, src: Region },
    Copy { dst: Region, src: Region },
}

/// All ranks of one communicator.
pub struct Ranks {
    pub ranks: Arc<Vec<Communicator>>,
    /// Its own bit, and those of the communicators whose outputs it has been given.
    pub id: Sources,
    pub inputs: Sources,
}

/// How often what is rare has happened, so that a test can tell that it did.
#[derive(Default, Debug)]
pub struct Tally {
    pub poisoned: u64,
    pub collectives: u64,
    pub rebuilt: u64,
}

pub struct Program<'a> {
    pub sites: &'a [Site],
    pub random: Rng,
    pub len: usize,
    pub model: Model,
    pub arrays: Vec<Array>,
    pub recordings: Vec<Recording>,
    pub communicators: Vec<Ranks>,
    pub formed: u32,
    /// The communicators that the program has aborted or is about to, and those that failed because of that.
    pub aborted: Sources,
    pub aborters: Vec<JoinHandle<()>>,
    /// Downloads that are checked later, so that checking does not drain the streams.
    pub readings: Vec<(PinnedBuffer<u32>, Contents)>,
    pub scratch: Vec<PinnedBuffer<u32>>,
    pub tally: &'a mut Tally,
}

impl<'a> Program<'a> {
    pub fn site(&self, device: anyaccel::Device) -> &'a Site {
        self.sites.iter().find(|site| site.device == device).unwrap()
    }

    pub fn some_site(&mut self) -> &'a Site {
        // Mostly the first, so that buffers meet.
        &self.sites[self.random.usize(..self.sites.len()) * usize::from(self.random.u8(..4) == 0)]
    }

    pub fn data(&mut self, len: usize) -> Vec<u32> {
        let first = self.random.u32(..u32::MAX / 2);
        (first..first + len as u32).collect()
    }

    pub fn allocate(&mut self, site: &Site) -> Result<Array> {
        let (len, value) = (self.len >> self.random.u8(..2), self.random.u32(..));
        let mut buffer = Buffer::new(len, site.any(&mut self.random))?;
        buffer.fill(value, site.any(&mut self.random))?;
        Ok(self.array(buffer, vec![value; len].into()))
    }

    pub fn array(&mut self, buffer: Buffer<u32>, contents: Contents) -> Array {
        Array { buffer, region: self.model.allocate(contents) }
    }

    /// Takes a buffer out of the program; a step that does not put it back drops it. Recent ones are likelier.
    pub fn take(&mut self) -> Result<Array> {
        let (len, site) = (self.arrays.len(), self.some_site());
        if len < 3 {
            return self.allocate(site);
        }
        Ok(self.arrays.remove(self.random.usize(..len).max(self.random.usize(..len))))
    }

    pub fn take_on(&mut self, site: &Site) -> Result<Array> {
        match self.arrays.iter().rposition(|array| array.buffer.device() == site.device) {
            Some(index) => Ok(self.arrays.remove(index)),
            None => self.allocate(site),
        }
    }

    /// Notes which communicators have failed. Only an abort, or an input from an aborted one, is a reason to.
    pub fn learn_of_failures(&mut self) {
        let failed = |each: &&Ranks| each.ranks[0].check().is_err();
        // A source fails before its dependents, so look at those first.
        let dependents: Vec<_> =
            self.communicators.iter().filter(failed).map(|each| (each.id, each.inputs)).collect();
        let all = self.communicators.iter().filter(failed).fold(self.aborted, |all, each| all | each.id);
        for (id, inputs) in dependents {
            assert!(self.aborted & id != 0 || inputs & !id & all != 0, "a communicator failed for no reason");
        }
        self.aborted = all;
    }

    /// What work on data from `sources` gave, or `None` if it was rightly refused.
    pub fn unless_poisoned<T>(&mut self, sources: Sources, outcome: Result<T>) -> Result<Option<T>> {
        let Err(error @ Error::Aborted { .. }) = &outcome else { return outcome.map(Some) };
        self.learn_of_failures();
        assert!(sources & self.aborted != 0, "data that no abort has touched was refused: {error}");
        self.tally.poisoned += 1;
        Ok(None)
    }

    /// Has the model follow work that gave `outcome`. Work that is refused changes nothing.
    pub fn apply(&mut self, effect: Effect, outcome: Result<()>) -> Result<()> {
        let (dst, contents) = match effect {
            Effect::Copy { dst, src } => (dst, self.model.read(src)),
            Effect::Mix { dst, src } => {
                let (mut mixed, src) = (self.model.read(dst), self.model.read(src));
                super::site::mix(&mut mixed.values, &src.values, 0, 0);
                (dst, Contents { sources: mixed.sources | src.sources, ..mixed })
            }
        };
        if self.unless_poisoned(contents.sources, outcome)?.is_some() {
            self.model.write(dst, contents);
        }
        Ok(())
    }

    pub fn expect(&mut self, found: Result<&[u32]>, expected: &Contents) -> Result<()> {
        let found = self.unless_poisoned(expected.sources, found)?;
        assert!(found.is_none_or(|found| found == expected.values), "a read gave other data");
        Ok(())
    }

    pub fn read_later(&mut self, array: &Array) -> Result<()> {
        let (device, expected) = (array.buffer.device(), self.model.read(array.region));
        let mut pinned = PinnedBuffer::new(array.buffer.len(), device)?;
        let queued = array.buffer.download_pinned(&mut pinned, self.site(device).any(&mut self.random));
        if self.unless_poisoned(expected.sources, queued)?.is_some() {
            self.readings.push((pinned, expected));
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        std::mem::take(&mut self.arrays).iter().try_for_each(|array| self.read_later(array))?;
        for (pinned, expected) in std::mem::take(&mut self.readings).iter().rev() {
            self.expect(pinned.read(), expected)?;
        }
        self.aborters.drain(..).for_each(|aborter| aborter.join().unwrap());
        self.learn_of_failures();
        Ok(())
    }
}

//! The steps that need no communicator.

use std::ops::Range;

use anyaccel::{Buffer, DeviceManager, Graph, PinnedBuffer, Result, Stream};

use super::program::{Array, Effect, Program, Recording};

impl Program<'_> {
    pub fn local_step(&mut self) -> Result<()> {
        let (mut a, mut b) = (self.take()?, self.take()?);
        let (site, together) = (self.site(a.buffer.device()), a.buffer.device() == b.buffer.device());
        let (stream, common) = (site.any(&mut self.random), a.buffer.len().min(b.buffer.len()));
        let start = self.random.usize(..=common) * self.random.usize(..2);
        let range = start..self.random.usize(start..=common).max(common * self.random.usize(..2));
        let (dst, src) = (a.region.slice(range.clone()), b.region.slice(range.clone()));
        let can_launch = together && site.has_kernels();
        match self.random.u8(..26) {
            0..2 => {
                let value = self.random.u32(..);
                a.buffer.slice_mut(range)?.fill(value, stream)?;
                self.model.write(dst, vec![value; dst.len].into());
            }
            2 => self.upload(&mut a, range, stream)?,
            3 => {
                // As a checkpoint is loaded, which must mend whatever an abort has done.
                for range in [start..a.buffer.len(), 0..start] {
                    self.upload(&mut a, range, stream)?;
                }
            }
            4..6 => self.upload_pinned(&mut a, stream)?,
            6 => {
                let found = a.buffer.slice(range)?.to_vec(stream);
                self.expect(found.as_deref().map_err(Clone::clone), &self.model.read(dst))?;
            }
            7..9 => self.read_later(&a)?,
            9..13 if can_launch => {
                let mixed =
                    site.mix(a.buffer.slice_mut(range.clone())?, b.buffer.slice(range)?, &mut self.random);
                self.apply(Effect::Mix { dst, src }, mixed)?;
            }
            13 if can_launch => self.read_at_once(&mut a, &b, range)?,
            14 if together && site.device.manager().capabilities().graphs => {
                self.capture(&mut a, &b, range, stream)?
            }
            15..18 if !self.recordings.is_empty() => self.replay()?,
            18 if together && !range.is_empty() => self.copy_as_foreign_code(&mut a, &b, range, stream)?,
            19 => {
                let (place, contents) = (self.some_site().any(&mut self.random), self.model.read(a.region));
                if place.device() != site.device {
                    let moved = a.buffer.move_to(place).map_err(Into::into);
                    let Some(buffer) = self.unless_poisoned(contents.sources, moved)? else { return Ok(()) };
                    a = self.array(buffer, contents);
                }
            }
            20 => {
                let (len, region) = (a.buffer.len(), a.region);
                let mut parts = a.buffer.split(&[start, len - start])?;
                self.arrays.push(Array { buffer: parts.remove(1), region: region.slice(start..len) });
                a = Array { buffer: parts.remove(0), region: region.slice(0..start) };
            }
            21..24 => {
                // Drop a buffer with a read in flight, and allocate at once.
                self.read_later(&b)?;
                drop(b);
                let site = self.some_site();
                b = self.allocate(site)?;
            }
            _ => {
                let copied = a.buffer.slice_mut(range.clone())?.copy_from(b.buffer.slice(range)?, stream);
                self.apply(Effect::Copy { dst, src }, copied)?;
            }
        }
        self.arrays.extend([b, a]);
        Ok(())
    }

    fn upload(&mut self, array: &mut Array, range: Range<usize>, stream: &Stream) -> Result<()> {
        let data = self.data(range.len());
        array.buffer.slice_mut(range.clone())?.upload(&data, stream)?;
        self.model.write(array.region.slice(range), data.into());
        Ok(())
    }

    fn upload_pinned(&mut self, array: &mut Array, stream: &Stream) -> Result<()> {
        let (len, device) = (array.buffer.len(), array.buffer.device());
        let is_first = device == self.sites[0].device;
        let reused = self.scratch.pop().filter(|pinned| pinned.len() == len && is_first);
        let (mut pinned, data) = (reused.map_or_else(|| PinnedBuffer::new(len, device), Ok)?, self.data(len));
        pinned.write()?.copy_from_slice(&data);
        array.buffer.upload_pinned(&pinned, stream)?;
        self.model.write(array.region, data.into());
        if self.random.bool() && is_first {
            self.scratch.push(pinned);
        }
        Ok(())
    }

    /// Two threads read `src` at the same time, perhaps on the same stream.
    fn read_at_once(&mut self, dst: &mut Array, src: &Array, range: Range<usize>) -> Result<()> {
        let (site, mut other) = (self.site(src.buffer.device()), self.random.fork());
        let (to, from) = (dst.buffer.slice_mut(range.clone())?, src.buffer.slice(range.clone())?);
        let (mixed, copy) = std::thread::scope(|scope| {
            let copier = scope.spawn(|| src.buffer.clone_to(site.any(&mut other)));
            (site.mix(to, from, &mut self.random), copier.join().unwrap())
        });
        self.apply(
            Effect::Mix { dst: dst.region.slice(range.clone()), src: src.region.slice(range) },
            mixed,
        )?;
        let contents = self.model.read(src.region);
        if let Some(copy) = self.unless_poisoned(contents.sources, copy)? {
            let copy = self.array(copy, contents);
            self.arrays.push(copy);
        }
        Ok(())
    }

    /// Captures a mix or a copy, directly or through a temporary, and replays some graph.
    fn capture(&mut self, dst: &mut Array, src: &Array, range: Range<usize>, stream: &Stream) -> Result<()> {
        let (site, random) = (self.site(stream.device()), &mut self.random);
        let (mixes, is_direct) = (random.bool(), random.bool());
        let (mut to, from) = (dst.buffer.slice_mut(range.clone())?, src.buffer.slice(range.clone())?);
        let graph = Graph::capture(stream, || {
            let temporary = (!is_direct).then(|| from.clone_to(site.any(random))).transpose()?;
            let from = temporary.as_ref().map_or(from, Into::into);
            if mixes { site.mix(to, from, random) } else { to.copy_from(from, site.any(random)) }
        })?;
        let (dst, src) = (dst.region.slice(range.clone()), src.region.slice(range));
        let effect = if mixes { Effect::Mix { dst, src } } else { Effect::Copy { dst, src } };
        self.recordings.push(Recording { graph, effect });
        self.replay()
    }

    fn replay(&mut self) -> Result<()> {
        let mut recording = self.recordings.swap_remove(self.random.usize(..self.recordings.len()));
        let stream = self.site(recording.graph.device()).any(&mut self.random);
        // A replay that follows another visits fewer buffers.
        for _ in 0..self.random.usize(1..=3) {
            self.apply(recording.effect, recording.graph.replay(stream))?;
        }
        if self.random.u8(..4) > 0 {
            self.recordings.push(recording);
        }
        Ok(())
    }

    /// Copies through the addresses alone, so that only the loan orders it.
    fn copy_as_foreign_code(
        &mut self,
        dst: &mut Array,
        src: &Array,
        range: Range<usize>,
        stream: &Stream,
    ) -> Result<()> {
        let lent = (dst.buffer.slice_mut(range.clone())?, src.buffer.slice(range.clone())?);
        let copied = stream.lend(lent, |_, [to, from]| {
            // SAFETY: both are lent for work on this stream, and are used for nothing else.
            let alias = |address| unsafe { Buffer::<u32>::adopt(address, range.len(), (), stream) };
            alias(to)?.copy_from(&alias(from)?, stream)
        });
        let (dst, src) = (dst.region.slice(range.clone()), src.region.slice(range));
        // Foreign code may read what it is lent to write.
        let kept = self.model.sources(dst);
        if let Some(copied) = self.unless_poisoned(kept | self.model.sources(src), copied)? {
            self.apply(Effect::Copy { dst, src }, copied)?;
            self.model.add_sources(dst, kept);
        }
        Ok(())
    }
}

//! What cases work with: a device, streams, gates and test data. Each part is made on first need.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyaccel_core::driver::DeviceTraits;
use anyaccel_core::{
    Backend, Buffer, Device, DeviceManager, Error, Kernel, PinnedBuffer, Priority, Program, Stream, Wait,
};

use crate::gate::{Gate, Gates, Hold};
use crate::kernels::Kernels;
use crate::verdict::{Stop, Verdict, require, same};

/// Elements in a test buffer: 1 MiB. Small copies pass by luck.
pub(crate) const LEN: usize = 1 << 18;
/// How long something that must happen may take.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// How long something that must not happen is given the chance to.
pub(crate) const CHANCE: Duration = Duration::from_millis(20);
/// How long a stream may take for one operation before it counts as stuck behind a held one.
const PROBE: Duration = Duration::from_millis(250);
/// More than a GPU has hardware queues, by default.
const CANDIDATES: usize = 10;

pub(crate) struct Rig {
    pub(crate) manager: Backend,
    pub(crate) device: Device,
    gates: Gates,
    other_device: OnceLock<Device>,
    kernels: OnceLock<Verdict<Kernels>>,
    kept: Mutex<Vec<Kernel>>,
    hold: OnceLock<Verdict<Hold>>,
    /// Three streams, and whether each runs while another is held.
    lanes: OnceLock<Verdict<([Stream; 3], bool)>>,
}

impl Rig {
    pub(crate) fn new(device: Device, gates: Gates) -> Self {
        let (other_device, kernels, kept, hold, lanes) = Default::default();
        Self { manager: device.manager(), device, gates, other_device, kernels, kept, hold, lanes }
    }

    /// Waits for what a case left queued, so that a fault counts against that case.
    pub(crate) fn settle(&self) -> Verdict {
        let mut devices = [self.device].into_iter().chain(self.other_device.get().copied());
        Ok(devices.try_for_each(|device| self.manager.synchronize(device))?)
    }

    pub(crate) fn other_device(&self) -> Verdict<Device> {
        let allowed = self.manager.capabilities().devices_per_process.is_none_or(|most| most > 1);
        let other = self.manager.devices()?.into_iter().find(|&other| allowed && other != self.device);
        let other = other.ok_or_else(|| Stop::Unsupported("it needs two devices".into()))?;
        Ok(*self.other_device.get_or_init(|| other))
    }

    pub(crate) fn kernels(&self) -> Verdict<Kernels> {
        self.kernels.get_or_init(|| Kernels::load(self.device)).clone()
    }

    /// A kernel that has no Rust body.
    #[track_caller]
    pub(crate) fn compile(&self, program: &Program, name: &str) -> Verdict<Kernel> {
        self.kernels()?;
        match Kernel::from_source(program, name, self.device) {
            Err(Error::Compile { log, .. }) if log.contains("not all of the toolkit's headers") => {
                Err(Stop::Unsupported("the CUDA toolkit's headers are not installed".into()))
            }
            made => supported(made),
        }
    }

    /// As [`compile`](Self::compile), for a program that several cases use. It stays loaded, so it is compiled once.
    #[track_caller]
    pub(crate) fn compile_and_keep(&self, program: &Program, name: &str) -> Verdict<Kernel> {
        let kernel = self.compile(program, name)?;
        self.kept.lock().unwrap_or_else(PoisonError::into_inner).push(kernel.clone());
        Ok(kernel)
    }

    pub(crate) fn properties(&self) -> Verdict<DeviceTraits> {
        supported(self.device.properties())
    }

    /// What each buffer counts for besides its own bytes: its guards, under `ANYACCEL_SANITIZE`.
    pub(crate) fn guard_bytes(&self) -> Verdict<u64> {
        if !anyaccel_core::Settings::current()?.sanitize {
            return Ok(0);
        }
        let is_apart = self.device.properties().is_ok_and(|traits| traits.is_under_memory_checker);
        require(!is_apart, "for a memory checker, buffers are not taken from the cache")?;
        Ok(2048)
    }

    pub(crate) fn stream(&self) -> Verdict<Stream> {
        Ok(self.manager.create_stream(self.device, Priority::NORMAL)?)
    }

    /// False for a backend without streams, and under `ANYACCEL_MULTISTREAM=0`.
    pub(crate) fn has_streams(&self) -> Verdict<bool> {
        Ok(self.stream()? != self.manager.default_stream(self.device)?)
    }

    pub(crate) fn need_streams(&self) -> Verdict {
        require(self.has_streams()?, "the device has a single queue")
    }

    /// Streams for a case that closes gates. The last is urgent. On a device with one queue, all are that queue.
    ///
    /// Memory is made ready too, since allocating it from the driver may wait for a held stream.
    pub(crate) fn lanes(&self) -> Verdict<[Stream; 3]> {
        let (lanes, _) = self.lanes.get_or_init(|| self.find_lanes()).clone()?;
        let buffers = (0..16).map(|_| Buffer::<u32>::new(LEN, &lanes[0])).collect::<Result<Vec<_>, _>>()?;
        let pinned =
            (0..4).map(|_| PinnedBuffer::<u32>::new(LEN, self.device)).collect::<Result<Vec<_>, _>>()?;
        drop((buffers, pinned));
        Ok(lanes)
    }

    /// As [`lanes`](Self::lanes), where each was seen to run while another was held.
    pub(crate) fn independent_lanes(&self) -> Verdict<[Stream; 3]> {
        self.need_streams()?;
        let lanes = self.lanes()?;
        require(matches!(self.lanes.get(), Some(Ok((_, true)))), "no three streams run independently")?;
        Ok(lanes)
    }

    /// Streams may share a hardware queue, so try more until three do not.
    fn find_lanes(&self) -> Verdict<([Stream; 3], bool)> {
        let first = self.stream()?;
        self.try_gate(&first)?;
        let (mut lanes, mut rejected, mut independent) = (vec![first], Vec::new(), self.has_streams()?);
        while lanes.len() < 3 {
            let priority = if lanes.len() == 2 { Priority::HIGH } else { Priority::NORMAL };
            let (candidate, mut fits) = (self.manager.create_stream(self.device, priority)?, true);
            self.exercise(&candidate)?;
            for lane in lanes.iter().filter(|_| independent) {
                fits = fits && self.passes(&candidate, lane)? && self.passes(lane, &candidate)?;
            }
            if fits {
                lanes.push(candidate)
            } else {
                rejected.push(candidate)
            }
            independent &= rejected.len() < CANDIDATES;
        }
        Ok((std::array::from_fn(|index| lanes[index].clone()), independent))
    }

    fn try_gate(&self, stream: &Stream) -> Verdict {
        self.holder()?;
        self.exercise(stream)?;
        let gate = self.hold(stream)?;
        ensure!(
            !stream.record()?.is_complete()?,
            "an event behind a gate is complete; under a tool that runs one kernel at a time, leave gates out"
        );
        gate.open()?;
        Ok(stream.synchronize()?)
    }

    /// Runs each kind of work once, since a driver may load its code on first use and wait for the device to do so.
    fn exercise(&self, stream: &Stream) -> Verdict {
        let (mut first, mut second) = (self.filled(0x0102_0304, stream)?, self.filled(0, stream)?);
        let mut pinned = PinnedBuffer::new(LEN, self.device)?;
        first.slice_mut(1..1000)?.fill(1, stream)?;
        first.slice_mut(..4)?.upload(&[1; 4], stream)?;
        second.copy_from(&first, stream)?;
        second.download_pinned(&mut pinned, stream)?;
        first.upload_pinned(&pinned, stream)?;
        self.copy(&mut first, &second, stream)?;
        if let Ok(kernels) = self.kernels() {
            kernels.scale_and_add(&mut first, [1, 1], stream)?;
        }
        Ok(stream.synchronize()?)
    }

    /// Whether work on `free` completes while `held` has work waiting behind a gate.
    fn passes(&self, free: &Stream, held: &Stream) -> Verdict<bool> {
        let (mut ahead, mut behind) = (self.filled(0, free)?, self.filled(0, held)?);
        let input = self.filled(0, free)?;
        let gate = self.hold(held)?;
        self.copy(&mut behind, &input, held)?;
        held.record()?;
        self.copy(&mut ahead, &input, free)?;
        let passed = completes_within(&free.record()?, PROBE)?;
        gate.open()?;
        held.synchronize().and(free.synchronize())?;
        Ok(passed)
    }

    fn holder(&self) -> Verdict<Hold> {
        self.hold.get_or_init(|| self.gates.prepare(self.device, || self.kernels())).clone()
    }

    /// Holds one of the [`lanes`](Self::lanes) until the gate is opened.
    pub(crate) fn hold(&self, stream: &Stream) -> Verdict<Gate> {
        self.hold_for(stream, PATIENCE)
    }

    /// Holds it for a moment, for a case in which the host may block.
    pub(crate) fn hold_briefly(&self, stream: &Stream) -> Verdict<Gate> {
        self.hold_for(stream, 2 * CHANCE)
    }

    pub(crate) fn hold_for(&self, stream: &Stream, at_most: Duration) -> Verdict<Gate> {
        Gate::close(&self.holder()?, stream, at_most)
    }

    /// Queues a copy, by a kernel if there are any: on a copy engine, a held copy may block other streams'.
    pub(crate) fn copy(&self, out: &mut Buffer<u32>, input: &Buffer<u32>, stream: &Stream) -> Verdict {
        match self.kernels() {
            Ok(kernels) => Ok(kernels.copy(out, input, stream)?),
            Err(_) => Ok(out.copy_from(input, stream)?),
        }
    }

    /// A buffer full of `value`, with no work pending.
    pub(crate) fn filled(&self, value: u32, stream: &Stream) -> Verdict<Buffer<u32>> {
        let mut buffer = Buffer::new(LEN, stream)?;
        buffer.fill(value, stream)?;
        stream.synchronize()?;
        Ok(buffer)
    }
}

/// Makes the case unsupported if the backend says that it lacks the ability.
#[track_caller]
pub(crate) fn supported<T>(outcome: Result<T, Error>) -> Verdict<T> {
    match outcome {
        Err(error @ Error::Unsupported { .. }) => Err(Stop::Unsupported(error.to_string())),
        other => Ok(other?),
    }
}

/// [`LEN`] words that differ for each seed. Their period is prime, so a piece in the wrong place shows.
pub(crate) fn pattern(seed: u32) -> Vec<u32> {
    let period: Vec<u32> = (1..=4099u32).map(|n| n.wrapping_mul(0x9e37_79b9).wrapping_add(seed)).collect();
    let mut words = period.repeat(LEN.div_ceil(period.len()));
    words.truncate(LEN);
    words
}

/// Checks that every element is `value`.
#[track_caller]
pub(crate) fn holds(buffer: &Buffer<u32>, value: u32) -> Verdict {
    same(&buffer.to_vec(None)?, &[value].repeat(buffer.len()))
}

#[track_caller]
pub(crate) fn completes_within(work: &impl Wait, time: Duration) -> Verdict<bool> {
    match work.wait_timeout(time) {
        Err(Error::Timeout { .. }) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

/// Checks that the work queued on `stream` does not complete, given the chance.
#[track_caller]
pub(crate) fn stays_pending(stream: &Stream) -> Verdict {
    ensure!(
        !completes_within(&stream.record()?, CHANCE)?,
        "work ran before the held work that it depends on"
    );
    Ok(())
}

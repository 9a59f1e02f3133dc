//! Random programs over several streams, devices and threads give what running them in order gives.

use anyaccel::{
    Buffer, Device, DeviceManager, Graph, Grid, Kernel, PinnedBuffer, Priority, Program, Result, Stream,
};
use fastrand::Rng;

use crate::support::{cpu, stream};

/// On a GPU it dawdles before it reads, so that a missing wait shows.
const MIX: &str = r#"
extern "C" __global__ void mix(unsigned* dst, const unsigned* src, unsigned len, unsigned pause) {
    for (long long start = clock64(); clock64() - start < pause;) {}
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) dst[i] = dst[i] * 3 + src[i];
}"#;

fn mix(dst: &mut [u32], src: &[u32], _len: u32, _pause: u32) {
    dst.iter_mut().zip(src).for_each(|(dst, src)| *dst = dst.wrapping_mul(3).wrapping_add(*src));
}

struct Site {
    streams: Vec<Stream>,
    mix: Kernel,
}

impl Site {
    fn new(device: Device) -> Self {
        let manager = device.manager();
        let urgent = manager.create_stream(device, Priority::HIGH).unwrap();
        let streams = vec![manager.default_stream(device).unwrap(), urgent, stream(device), stream(device)];
        Self { streams, mix: Kernel::new(&Program::source(MIX), "mix", mix, device).unwrap() }
    }

    fn any(&self, random: &mut Rng) -> &Stream {
        &self.streams[random.usize(..self.streams.len())]
    }

    fn mix(&self, dst: &mut Buffer<u32>, src: &Buffer<u32>, random: &mut Rng) -> Result<()> {
        let (len, pause) = (dst.len().min(src.len()), random.u32(..300_000) * random.u32(..2));
        let args = (dst.slice_mut(..len)?, src.slice(..len)?, len as u32, pause);
        // SAFETY: the kernel stays below `len`.
        unsafe { self.mix.launch(Grid::linear(len), args, self.any(random)) }
    }
}

/// A buffer, and what it must hold.
struct Twin {
    buffer: Buffer<u32>,
    expected: Vec<u32>,
}

struct Run<'a> {
    sites: &'a [Site],
    random: Rng,
    len: usize,
    twins: Vec<Twin>,
    /// Downloads that are checked later, so that checking does not drain the streams.
    readings: Vec<(PinnedBuffer<u32>, Vec<u32>)>,
    scratch: Vec<PinnedBuffer<u32>>,
}

impl<'a> Run<'a> {
    fn site(&self, twin: &Twin) -> &'a Site {
        self.sites.iter().find(|site| site.mix.device() == twin.buffer.device()).unwrap()
    }

    fn data(&mut self, len: usize) -> Vec<u32> {
        let first = self.random.u32(..u32::MAX / 2);
        (first..first + len as u32).collect()
    }

    fn some_site(&mut self) -> &'a Site {
        // Mostly the first, so that buffers meet.
        &self.sites[self.random.usize(..self.sites.len()) * usize::from(self.random.u8(..4) == 0)]
    }

    fn allocate(&mut self) -> Result<Twin> {
        let (len, value, site) = (self.len >> self.random.u8(..2), self.random.u32(..), self.some_site());
        let mut buffer = Buffer::new(len, site.any(&mut self.random))?;
        buffer.fill(value, site.any(&mut self.random))?;
        Ok(Twin { buffer, expected: vec![value; len] })
    }

    /// Takes a buffer out of the program; a step that does not put it back drops it.
    fn take(&mut self) -> Result<Twin> {
        match self.twins.len() {
            0..3 => self.allocate(),
            len => Ok(self.twins.swap_remove(self.random.usize(..len))),
        }
    }

    fn read_later(&mut self, twin: &Twin) -> Result<()> {
        let mut pinned = PinnedBuffer::new(twin.buffer.len(), twin.buffer.device())?;
        twin.buffer.download_pinned(&mut pinned, self.site(twin).any(&mut self.random))?;
        self.readings.push((pinned, twin.expected.clone()));
        Ok(())
    }

    fn upload_pinned(&mut self, twin: &mut Twin, stream: &Stream) -> Result<()> {
        let (len, device) = (twin.buffer.len(), twin.buffer.device());
        let reused =
            self.scratch.pop().filter(|pinned| pinned.len() == len && device == self.sites[0].mix.device());
        let mut pinned = reused.map_or_else(|| PinnedBuffer::new(len, device), Ok)?;
        twin.expected = self.data(len);
        pinned.write()?.copy_from_slice(&twin.expected);
        twin.buffer.upload_pinned(&pinned, stream)?;
        if self.random.bool() && device == self.sites[0].mix.device() {
            self.scratch.push(pinned);
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let (mut a, mut b) = (self.take()?, self.take()?);
        let (site, together) = (self.site(&a), a.buffer.device() == b.buffer.device());
        let (stream, common) = (site.any(&mut self.random), a.buffer.len().min(b.buffer.len()));
        let start = self.random.usize(..=common) * self.random.usize(..2);
        let range = start..self.random.usize(start..=common).max(common * self.random.usize(..2));
        match self.random.u8(..20) {
            0..2 => {
                let value = self.random.u32(..);
                a.buffer.slice_mut(range.clone())?.fill(value, stream)?;
                a.expected[range].fill(value);
            }
            2 => {
                let data = self.data(range.len());
                a.buffer.slice_mut(range.clone())?.upload(&data, stream)?;
                a.expected[range].copy_from_slice(&data);
            }
            3..5 => self.upload_pinned(&mut a, stream)?,
            5 => assert!(a.buffer.to_vec(stream)? == a.expected, "a download gave other data"),
            6..8 => self.read_later(&a)?,
            8..12 if together => {
                site.mix(&mut a.buffer, &b.buffer, &mut self.random)?;
                mix(&mut a.expected, &b.expected, 0, 0);
            }
            12 if together => self.read_at_once(&mut a, &b)?,
            13 if together => {
                let mut graph =
                    Graph::capture(stream, || site.mix(&mut a.buffer, &b.buffer, &mut self.random))?;
                for _ in 0..2 {
                    graph.replay(site.any(&mut self.random))?;
                    mix(&mut a.expected, &b.expected, 0, 0);
                }
            }
            14 => a.buffer = a.buffer.move_to(self.some_site().any(&mut self.random))?,
            15 => {
                let lens = [start, a.buffer.len() - start];
                let mut parts = a.buffer.split(&lens)?;
                self.twins.push(Twin { buffer: parts.remove(1), expected: a.expected.split_off(start) });
                a.buffer = parts.remove(0);
            }
            16..19 => {
                // Drop a buffer with a read in flight, and allocate at once.
                self.read_later(&b)?;
                drop(b);
                b = self.allocate()?;
            }
            _ => {
                a.buffer.slice_mut(range.clone())?.copy_from(b.buffer.slice(range.clone())?, stream)?;
                a.expected[range.clone()].copy_from_slice(&b.expected[range]);
            }
        }
        self.twins.extend([a, b]);
        Ok(())
    }

    /// Two threads read `src` at the same time, perhaps on the same stream.
    fn read_at_once(&mut self, dst: &mut Twin, src: &Twin) -> Result<()> {
        let (site, mut other) = (self.site(src), self.random.fork());
        let copy = std::thread::scope(|scope| {
            let copier = scope.spawn(|| src.buffer.clone_to(site.any(&mut other)));
            site.mix(&mut dst.buffer, &src.buffer, &mut self.random).and(copier.join().unwrap())
        })?;
        mix(&mut dst.expected, &src.expected, 0, 0);
        self.twins.push(Twin { buffer: copy, expected: src.expected.clone() });
        Ok(())
    }
}

fn run_program(sites: &[Site], seed: u64) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    // One in 32 is large enough to be staged.
    let len = if seed % 32 == 31 { 300_000 } else { 256 << random.u8(..6) };
    let mut run = Run { sites, random, len, twins: Vec::new(), readings: Vec::new(), scratch: Vec::new() };
    for step in 0..40 {
        // So that the heap keeps growing, which is when streams trade memory. On a GPU it is slow.
        if seed < 200 && step == seed % 40 {
            sites[0].mix.device().empty_cache()?;
        }
        if run.random.u8(..8) == 0 {
            std::thread::scope(|scope| scope.spawn(|| run.step()).join().unwrap())?;
        } else {
            run.step()?;
        }
    }
    for twin in std::mem::take(&mut run.twins) {
        run.read_later(&twin)?;
    }
    for (pinned, expected) in run.readings.iter().rev() {
        assert!(pinned.read()? == expected, "program {seed} read other data");
    }
    Ok(())
}

/// Programs run side by side, sharing each device's default stream and memory.
fn run_programs(devices: &[Device], programs: u64, threads: u64) {
    std::thread::scope(|scope| {
        for first in 0..threads {
            scope.spawn(move || {
                let sites: Vec<_> = devices.iter().copied().map(Site::new).collect();
                for seed in (first..programs).step_by(threads as usize) {
                    run_program(&sites, seed).unwrap_or_else(|error| panic!("program {seed}: {error}"));
                }
            });
        }
    });
    for device in devices {
        device.manager().synchronize(*device).unwrap();
    }
}

#[test]
fn random_programs_match_running_in_order_with_delays() {
    let mut devices = cpu(|settings| (settings.cpu_devices, settings.cpu_delay_seed) = (2, Some(1)));
    // A second backend, which is reached through the host.
    devices.extend(cpu(|settings| settings.cpu_delay_seed = Some(2)));
    run_programs(&devices, 200, 4);
}

#[test]
#[ignore = "needs a GPU"]
fn random_programs_match_running_in_order_on_a_gpu() {
    let gpu = anyaccel::select_device(Some("gpu"), anyaccel::Requirements::KERNELS).unwrap();
    let programs = std::env::var("PROGRAMS").map_or(10_000, |count| count.parse().unwrap());
    run_programs(&[gpu, cpu(|_| ())[0]], programs, 8);
    println!("{programs} programs agreed on {gpu}");
}

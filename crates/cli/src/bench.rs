//! `anyaccel bench`: bandwidth, launch cost, overlap and matrix products on this machine.

use std::time::Instant;

use anyaccel::{
    Buffer, Device, DeviceManager, Error, Graph, Grid, Kernel, MatMul, MatMulElement, PinnedBuffer, Priority,
    Program, Requirements, Result, Stream, bf16,
};
use serde_json::json;

use crate::output::Report;

const ROUNDS: usize = 7;
const LAUNCHES: usize = 100;
const STREAMS: usize = 32;

/// One thread that stays busy for a chosen time.
const SPIN: &str = r#"
extern "C" __global__ void spin(unsigned* state, unsigned turns) {
    unsigned x = state[0];
    for (unsigned turn = 0; turn < turns; turn++) x = (x ^ x >> 7) * 2654435761u + turn;
    state[0] = x;
}"#;

fn spin(state: &mut [u32], turns: u32) {
    state[0] =
        (0..turns).fold(state[0], |x, turn| (x ^ x >> 7).wrapping_mul(2_654_435_761).wrapping_add(turn));
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The device to measure [default: the one that this process would use]
    device: Option<String>,
    /// The size of each copy, from 1 to 4096
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..=4096))]
    mib: u16,
    /// Print JSON in place of a table
    ///
    /// {"device", "name", "copy_bytes", "results": [{"name", "unit", "median", "min", "max", "reason"}]}
    ///
    /// Each result is of 7 rounds. Where the backend lacks an ability, "reason" is set and the figures are null.
    #[arg(long, verbatim_doc_comment)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Report {
    let mut report = Report::default();
    if let Err(error) = measure(arguments, &mut report) {
        report.fail(error);
    }
    report
}

fn measure(arguments: &Arguments, report: &mut Report) -> Result<()> {
    let device = anyaccel::select_device(arguments.device.as_deref(), Requirements::NONE)?;
    let bytes = usize::from(arguments.mib) << 20;
    let mut bench = Bench::new(device, bytes)?;
    type Round = fn(&mut Bench) -> Result<f64>;
    let rounds: [(_, _, Round); 12] = [
        ("upload", "GB/s", |b| b.bandwidth(|b| b.data.upload(&b.ordinary, &b.copies))),
        ("download", "GB/s", |b| b.bandwidth(|b| b.data.download(&mut b.ordinary, &b.copies))),
        ("pinned_upload", "GB/s", |b| b.bandwidth(Bench::upload_pinned)),
        ("pinned_download", "GB/s", |b| b.bandwidth(|b| b.data.download_pinned(&mut b.pinned, &b.copies))),
        ("copy_on_device", "GB/s", |b| b.bandwidth(|b| b.spare.copy_from(&b.data, &b.copies))),
        ("allocate_and_free", "µs", |b| b.each(|b| Buffer::<u8>::new(1 << 20, &b.copies).map(drop))),
        ("launch", "µs", |b| b.each(|b| b.spin(0, 0))),
        ("launch_in_a_graph", "µs", Bench::replay),
        ("copy_hidden_by_compute", "%", Bench::overlap),
        ("streams_at_once", "of 32", Bench::concurrency),
        ("product_f32", "GFLOP/s", |b| b.product(|value| value)),
        ("product_bf16", "GFLOP/s", |b| b.product(bf16::from_f32)),
    ];
    let (mut rows, mut results) =
        (vec![["WORK", "  MEDIAN", "RANGE"].map(String::from).to_vec()], Vec::new());
    for (name, unit, round) in rounds {
        let (_range, words) = (bench.copies.range(name)?, name.replace('_', " "));
        let ([median, min, max], reason) = match bench.sample(round) {
            Ok(figures @ [median, min, max]) => {
                rows.push(vec![words, format!("{median:8.2} {unit}"), format!("{min:.2} to {max:.2}")]);
                (figures.map(Some), None)
            }
            Err(error @ Error::Unsupported { .. }) => {
                rows.push(vec![words, error.to_string()]);
                ([None; 3], Some(error.to_string()))
            }
            Err(error) => return Err(error),
        };
        results.push(
            json!({ "name": name, "unit": unit, "median": median, "min": min, "max": max, "reason": reason }),
        );
    }
    let (name, device) = (device.info()?.name, device.to_string());
    if arguments.json {
        report.json(&json!({ "device": device, "name": name, "copy_bytes": bytes, "results": results }));
    } else {
        report.line(format!("{device} ({name}), copies of {} MiB, {ROUNDS} rounds", arguments.mib));
        report.line("");
        report.table(&rows);
    }
    Ok(())
}

struct Bench {
    copies: Stream,
    /// Streams for kernels, each with a state of its own.
    lanes: Vec<(Stream, Buffer<u32>)>,
    ordinary: Vec<u8>,
    pinned: PinnedBuffer<u8>,
    data: Buffer<u8>,
    spare: Buffer<u8>,
    spin: Result<Kernel>,
}

impl Bench {
    fn new(device: Device, bytes: usize) -> Result<Self> {
        let stream = || device.manager().create_stream(device, Priority::NORMAL);
        let lane = |_| stream().and_then(|stream| Ok((stream.clone(), Buffer::zeroed(1, &stream)?)));
        let ordinary: Vec<u8> = (0..bytes).map(|index| (index % 251) as u8).collect();
        Ok(Self {
            copies: stream()?,
            lanes: (0..STREAMS).map(lane).collect::<Result<_>>()?,
            pinned: PinnedBuffer::from_slice(&ordinary, device)?,
            data: Buffer::new(bytes, device)?,
            spare: Buffer::new(bytes, device)?,
            ordinary,
            spin: Kernel::new(&Program::source(SPIN), "spin", spin, device),
        })
    }

    /// The median, the least and the most of the rounds that follow one to warm up.
    fn sample(&mut self, round: fn(&mut Self) -> Result<f64>) -> Result<[f64; 3]> {
        round(self)?;
        let mut values = (0..ROUNDS).map(|_| round(self)).collect::<Result<Vec<_>>>()?;
        values.sort_by(f64::total_cmp);
        Ok([values[ROUNDS / 2], values[0], values[ROUNDS - 1]])
    }

    fn upload_pinned(&mut self) -> Result<()> {
        self.data.upload_pinned(&self.pinned, &self.copies)
    }

    fn spin(&mut self, lane: usize, turns: u32) -> Result<()> {
        let (kernel, (stream, state)) = (self.spin.as_ref().map_err(Error::clone)?, &mut self.lanes[lane]);
        // SAFETY: the kernel's one thread uses the state's one element.
        unsafe { kernel.launch(Grid::new([1], [1]), (state, turns), &*stream) }
    }

    /// Seconds until the work on the copy stream and the first `lanes` lanes has run.
    fn time(&mut self, lanes: usize, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<f64> {
        let device = self.copies.device();
        device.manager().synchronize(device)?;
        let start = Instant::now();
        work(self)?;
        self.lanes[..lanes]
            .iter()
            .map(|lane| &lane.0)
            .chain([&self.copies])
            .try_for_each(Stream::synchronize)?;
        Ok(start.elapsed().as_secs_f64())
    }

    fn bandwidth(&mut self, copy: fn(&mut Self) -> Result<()>) -> Result<f64> {
        Ok(self.data.len() as f64 / self.time(0, copy)? / 1e9)
    }

    fn each(&mut self, call: fn(&mut Self) -> Result<()>) -> Result<f64> {
        Ok(self.time(1, |bench| (0..LAUNCHES).try_for_each(|_| call(bench)))? * 1e6 / LAUNCHES as f64)
    }

    fn replay(&mut self) -> Result<f64> {
        let stream = self.lanes[0].0.clone();
        let mut graph = Graph::capture(&stream, || (0..LAUNCHES).try_for_each(|_| self.spin(0, 0)))?;
        graph.replay(&stream)?;
        Ok(self.time(1, |_| graph.replay(&stream))? * 1e6 / LAUNCHES as f64)
    }

    /// Multiplies square matrices, the largest up to a side of 4096 that take no more than about 20 ms.
    fn product<T: MatMulElement>(&mut self, convert: fn(f32) -> T) -> Result<f64> {
        let row: Vec<T> = (0..4099).map(|index| convert((index as f32).sin())).collect();
        let mut side = 64;
        loop {
            let input =
                Buffer::from_slice(&row.repeat(usize::div_ceil(side * side, row.len())), &self.copies)?;
            let mut output = Buffer::<T>::new(side * side, &self.copies)?;
            let mut multiply =
                |b: &mut Self| MatMul::new(side, side, side).run(&input, &input, &mut output, &b.copies);
            // The first time chooses an algorithm.
            multiply(self)?;
            let seconds = self.time(0, multiply)?;
            if side == 4096 || seconds > 0.0025 {
                return Ok(2.0 * (side as f64).powi(3) / seconds / 1e9);
            }
            side *= 2;
        }
    }

    /// The turns that take about `seconds`, and what they do take.
    fn calibrate(&mut self, seconds: f64) -> Result<(u32, f64)> {
        let turns = (100_000.0 * seconds / self.time(1, |bench| bench.spin(0, 100_000))?) as u32;
        Ok((turns, self.time(1, |bench| bench.spin(0, turns))?))
    }

    /// With a copy and a kernel of equal length, how much of the shorter one runs during the other.
    fn overlap(&mut self) -> Result<f64> {
        let copy = self.time(0, Self::upload_pinned)?;
        let (turns, compute) = self.calibrate(copy)?;
        let both = self.time(1, |bench| bench.spin(0, turns).and_then(|()| bench.upload_pinned()))?;
        Ok(100.0 * (copy + compute - both) / copy.min(compute))
    }

    /// How many streams' worth of kernels run at a time, with two queued on each.
    fn concurrency(&mut self) -> Result<f64> {
        let (turns, one) = self.calibrate(0.003)?;
        let all = self
            .time(STREAMS, |bench| (0..2 * STREAMS).try_for_each(|launch| bench.spin(launch / 2, turns)))?;
        Ok(one * (2 * STREAMS) as f64 / all)
    }
}

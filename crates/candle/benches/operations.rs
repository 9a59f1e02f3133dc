//! What it costs to go through this crate, on the assigned device, at small, odd and large sizes.
//!
//! A copy or a transposition by `with_buffers` is timed beside candle's own, and a collective on a tensor beside the
//! same on buffers with a wait. The sides take turns, and each turn ends when its work has run. Start it with any
//! number of ranks. A number among its arguments is the seed of the sizes. With an argument such as `small:Copy`, it
//! repeats our side of that row until it is stopped, for a profiler.
//!
//! On the CPU a new tensor is a `Vec`, where a new buffer comes from a cache. The system zeroes the fresh pages of a
//! large one, which is most of what a large collective adds. On CUDA, candle's pool gives freed memory back to the
//! system at each wait, and maps it again. A small collective also uploads, gathers and downloads the ranks' shapes.

use std::time::Instant;

use anyaccel::{Buffer, Communicator, DeviceManager, Layout, Reduction, Wait};
use anyaccel_candle::{Collectives, with_buffers};
use candle_core::{DType, Tensor};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const PAIRS: usize = 9;

struct Bench<'a> {
    world: &'a Communicator,
    calls: usize,
    size: &'static str,
    shape: String,
    profiled: Option<&'a str>,
}

impl Bench<'_> {
    fn turn(&self, call: &mut dyn FnMut() -> Result) -> Result<f64> {
        let start = Instant::now();
        (0..self.calls).try_for_each(|_| call())?;
        self.world.device().manager().synchronize(self.world.device())?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / self.calls as f64)
    }

    fn row(&self, work: &str, ours: &mut dyn FnMut() -> Result, peer: &mut dyn FnMut() -> Result) -> Result {
        if let Some(profiled) = self.profiled {
            if profiled != format!("{}:{work}", self.size) {
                return Ok(());
            }
            loop {
                self.turn(ours)?;
            }
        }
        let mut pairs = Vec::new();
        for index in 0..=PAIRS {
            pairs.push(if index % 2 == 0 {
                (self.turn(ours)?, self.turn(peer)?)
            } else {
                let peer = self.turn(peer)?;
                (self.turn(ours)?, peer)
            });
        }
        // The first pair warms up.
        pairs[1..].sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
        let (ours, peer) = pairs[1 + PAIRS / 2];
        if self.world.rank().get() == 0 {
            println!("| {work} | {} | {ours:.1} µs | {peer:.1} µs | {:.2} |", self.shape, ours / peer);
        }
        Ok(())
    }

    fn copies(&self, x: &Tensor) -> Result {
        let (rows, columns) = x.dims2()?;
        for (work, axes, dims) in [("Copy", [0, 1], [rows, columns]), ("Transpose", [1, 0], [columns, rows])]
        {
            let (to, from) = (Layout::new(&dims)?, Layout::new(x.dims())?.permute(&axes)?);
            let ours = || {
                with_buffers(self.world.device(), [x], [(&dims, DType::F32)], |[x], [y]| {
                    y.view_mut::<f32>()?.copy_strided(&to, x.view()?, &from, None)
                })
            };
            let peer = || x.permute(axes.as_slice())?.force_contiguous();
            if ours()?[0].ne(&peer()?)?.max_all()?.to_scalar::<u8>()? != 0 {
                return Err(format!("{work}: the two results differ").into());
            }
            self.row(work, &mut || Ok(ours().map(drop)?), &mut || Ok(peer().map(drop)?))?;
        }
        Ok(())
    }

    /// The buffers' side also makes a new result and leaves its input as it was.
    fn collectives(&self, x: &Tensor) -> Result {
        let (world, ranks, len) = (self.world, self.world.size() as usize, x.elem_count());
        let input = Buffer::<f32>::zeroed(len, world.device())?;
        let (copy, new) = (|| input.clone_to(world.device()), |len| Buffer::<f32>::new(len, world.device()));
        let sum = Reduction::Sum;
        self.row("all_reduce", &mut || Ok(x.all_reduce(world, sum).map(drop)?), &mut || {
            Ok(world.all_reduce(&mut copy()?, sum)?.wait()?)
        })?;
        self.row("broadcast_from", &mut || Ok(x.broadcast_from(world, 0).map(drop)?), &mut || {
            Ok(world.broadcast(&mut copy()?, 0)?.wait()?)
        })?;
        self.row("all_gather", &mut || Ok(x.all_gather(world, 0).map(drop)?), &mut || {
            Ok(world.all_gather(&input, &mut new(len * ranks)?)?.wait()?)
        })?;
        self.row("reduce_scatter", &mut || Ok(x.reduce_scatter(world, 0, sum).map(drop)?), &mut || {
            Ok(world.reduce_scatter(&input, &mut new(len / ranks)?, sum)?.wait()?)
        })?;
        self.row("all_to_all", &mut || Ok(x.all_to_all(world, 0).map(drop)?), &mut || {
            Ok(world.all_to_all(&input, &mut new(len)?)?.wait()?)
        })
    }
}

fn main() -> Result {
    let world = Communicator::join(anyaccel::manager()?.assigned_device()?)?;
    let device = anyaccel_candle::device_for(world.device())?;
    let seed =
        std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or_else(|| fastrand::u32(..));
    let seed = Tensor::new(&[seed], &device)?.broadcast_from(&world, 0)?.to_vec1::<u32>()?[0];
    if world.rank().get() == 0 {
        println!("{} ranks on {}, seed {seed}\n", world.size(), world.device());
        println!("| Work | Shape of f32 | Through anyaccel-candle | Peer | Ratio |\n|---|---|---|---|---|");
    }
    let mut random = fastrand::Rng::with_seed(seed.into());
    let profiled = std::env::args().skip(1).find(|argument| argument.contains(':'));
    for (size, sides, calls) in [("small", 32..90, 200), ("odd", 400..1400, 20), ("large", 4000..5000, 1)] {
        let [rows, columns] = [(); 2].map(|()| random.usize(sides.clone()) | 1);
        let rows = rows.next_multiple_of(world.size() as usize);
        if profiled.as_ref().is_some_and(|row| !row.starts_with(size)) {
            continue;
        }
        let x = Tensor::arange(0f32, columns as f32, &device)?;
        let x = x.broadcast_add(&Tensor::rand(0f32, 1.0, (rows, 1), &device)?)?;
        let bench = Bench {
            world: &world,
            calls,
            size,
            shape: format!("{rows} × {columns}"),
            profiled: profiled.as_deref(),
        };
        bench.copies(&x)?;
        bench.collectives(&x)?;
    }
    Ok(())
}

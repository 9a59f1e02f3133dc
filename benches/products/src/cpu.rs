//! The CPU's products in `f32` beside PyTorch's, and in `bf16` beside our own `f32` ones.
//!
//! Each side calls without a graph, on all cores, and is timed by the host until its last product has finished.

use std::time::{Duration, Instant};

use anyaccel::{Device, bf16};

use crate::median;
use crate::shapes::{self, Shape};
use crate::sides::{Eager, PyTorch, Result, Side};

/// The most time that any shape may take, as a share of PyTorch's. Each table as a whole must be level or ahead.
///
/// On a Xeon, a thin product or a very short sum misses it now and then. These wait for the caches, and vary with the host.
const MOST_RATIO: f64 = 1.5;
/// `bf16` must be no slower than `f32`. Where both wait for the same thing, this much is noise.
///
/// On a Xeon, some products that take under 20 µs miss it, at up to 1.3: AMX is too slow to start, the dot product is
/// slower than `f32`, and so they do all of `f32`'s work and convert as well.
const MOST_BF16_RATIO: f64 = 1.1;
/// A turn takes about this many seconds.
const TURN: f64 = 0.006;
/// In each round, our two sides take turns for at least this long. A pair of turns is off by more than a tenth too
/// often, even with `f32` on both sides, for the median of a few to settle a ratio near 1.
const OUR_TURNS: Duration = Duration::from_millis(40);

/// Ours in `f32`, ours in `bf16`, and PyTorch.
struct Sides([Box<dyn Side>; 3]);

impl Sides {
    /// Our median seconds, and the medians of ours ÷ PyTorch's within a round and of `bf16` ÷ `f32` within a pair of turns.
    fn measure(&mut self, shape: &Shape, rounds: u16) -> Result<[f64; 3]> {
        let Self(sides) = self;
        sides[0].prepare(shape, 2)?;
        let repeats = ((TURN / sides[0].time()?) as usize).clamp(1, 500);
        for side in &mut *sides {
            side.prepare(shape, repeats)?;
            side.time()?;
        }
        let (mut seconds, mut ratios, mut bf16_ratios) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..rounds {
            let (start, mut ours) = (Instant::now(), Vec::new());
            while ours.is_empty() || start.elapsed() < OUR_TURNS {
                let mut times = [0.0; 2];
                // A processor is faster after a rest, so the order changes.
                for side in [[0, 1], [1, 0]][bf16_ratios.len() % 2] {
                    times[side] = sides[side].time()?;
                }
                ours.push(times[0]);
                bf16_ratios.push(times[1] / times[0]);
            }
            // PyTorch has one turn, so only our first counts against it.
            seconds.push(ours[0]);
            ratios.push(ours[0] / sides[2].time()?);
        }
        Ok([seconds, ratios, bf16_ratios].map(median))
    }
}

fn print(name: &str, sizes: &str, [seconds, ratio, bf16_ratio]: [f64; 3], most_ratio: f64) -> bool {
    let holds = ratio <= most_ratio && bf16_ratio <= MOST_BF16_RATIO;
    let verdict = if holds { "" } else { "  misses the target" };
    println!("{name:32} {sizes:>22} {:12.1} {ratio:10.2} {bf16_ratio:10.2}{verdict}", seconds * 1e6);
    holds
}

/// Prints the tables, and says whether all reach their targets.
pub fn compare(device: Device, rounds: u16, seed: u64) -> Result<bool> {
    let mut sides = Sides([
        Box::new(Eager::<f32>::new(device, |value| value)?),
        Box::new(Eager::new(device, bf16::from_f32)?),
        Box::new(PyTorch::start("cpu")?),
    ]);
    let mut holds = true;
    for (title, shapes, is_one_job) in [
        (format!("shapes from seed {seed}"), shapes::from_seed(seed), false),
        ("a step of 4 × 256 tokens".into(), shapes::of_step(4, 256), true),
        ("sampling a token".into(), shapes::of_token(), true),
    ] {
        println!(
            "\n{title:32} {:>22} {:>12} {:>10} {:>10}",
            "m, n, k", "anyaccel µs", "÷ PyTorch", "bf16 ÷ f32"
        );
        let (mut totals, mut means) = ([0.0; 3], [1.0; 3]);
        for shape in &shapes {
            let row @ [seconds, ratio, bf16_ratio] = sides.measure(shape, rounds)?;
            holds &= print(&shape.name, &format!("{:?}", shape.sizes), row, MOST_RATIO);
            for (column, time) in [seconds, seconds / ratio, seconds * bf16_ratio].into_iter().enumerate() {
                totals[column] += shape.count as f64 * time;
                means[column] *= time.powf(1.0 / shapes.len() as f64);
            }
        }
        let (name, [ours, peer, narrow]) =
            if is_one_job { ("all together", totals) } else { ("geometric mean", means) };
        holds &= print(name, "", [ours, ours / peer, narrow / ours], 1.0);
    }
    Ok(holds)
}

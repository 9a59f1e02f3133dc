//! `opencl:0` beside plain OpenCL calls on the same runtime. The targets are 1.3 times as long for a launch, and 1.1 for
//! a large copy. The two sides take turns, and each row is the median of the rounds' ratios.
//!
//! With the argument `products`, it gives the speed of some matrix products instead.

#[allow(dead_code, unused_imports, reason = "the backend's own declarations")]
#[path = "../../../crates/opencl/src/api.rs"]
mod api;
mod plain;

use std::time::Instant;

use anyaccel_core::{Buffer, Device, DeviceManager, Grid, Kernel, MatMul, PinnedBuffer, Program, Settings};
use anyaccel_opencl::OpenClManager;
use plain::Plain;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const ROUNDS: usize = 41;
const LAUNCHES: usize = 1000;
const THREADS: usize = 32;
const BYTES: usize = 64 << 20;
const SOURCE: &str =
    r#"extern "C" __global__ void add(float* data, float value) { data[threadIdx.x] += value; }"#;

fn seconds(mut work: impl FnMut() -> Outcome) -> Outcome<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Each call of a side does `count` operations.
fn row(
    name: &str,
    count: usize,
    mut ours: impl FnMut() -> Outcome,
    mut theirs: impl FnMut() -> Outcome,
) -> Outcome {
    ours().and(theirs())?;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push([seconds(&mut ours)?, seconds(&mut theirs)?]);
    }
    let [ours, theirs] =
        [0, 1].map(|side| median(rounds.iter().map(|round| round[side]).collect()) * 1e6 / count as f64);
    let ratio = median(rounds.iter().map(|[ours, theirs]| ours / theirs).collect());
    println!("{name:<28}{ours:>12.2} µs{theirs:>12.2} µs{ratio:>8.2}");
    Ok(())
}

fn launches(device: Device, plain: &Plain) -> Outcome {
    let (program, stream) = (Program::source(SOURCE), device.manager().current_stream(device)?);
    let (kernel, mut data) =
        (Kernel::from_source(&program, "add", device)?, Buffer::<f32>::zeroed(THREADS, device)?);
    let (spirv, address) =
        (program.compile(device.manager(), "spirv")?.image, plain.allocate(4 * THREADS, false)?);
    // SAFETY: the module is the compiler's, and both sides give the kernel a float for each thread.
    unsafe {
        let raw = plain.kernel(&spirv, c"add")?;
        for (name, run) in [("Launch, 1,000 at a time", LAUNCHES), ("Launch and wait", 1)] {
            let ours = || {
                for launched in 1..=LAUNCHES {
                    kernel.launch(Grid::new([1], [THREADS]), (&mut data, 1f32), &stream)?;
                    if launched % run == 0 {
                        stream.synchronize()?;
                    }
                }
                Ok(())
            };
            let theirs = || {
                for launched in 1..=LAUNCHES {
                    plain.launch(raw, THREADS, address, 1.0)?;
                    if launched % run == 0 {
                        plain.finish()?;
                    }
                }
                Ok(())
            };
            row(name, LAUNCHES, ours, theirs)?;
        }
    }
    Ok(())
}

fn copies(device: Device, plain: &Plain) -> Outcome {
    let stream = device.manager().current_stream(device)?;
    let (mut own, mut other) = (vec![1u8; BYTES], vec![1u8; BYTES]);
    let (mut data, mut pinned) = (Buffer::<u8>::new(BYTES, device)?, PinnedBuffer::from_slice(&own, device)?);
    let (on_device, on_host) = (plain.allocate(BYTES, false)?, plain.allocate(BYTES, true)?);
    let ordinary = other.as_mut_ptr().expose_provenance() as u64;
    // SAFETY: each address has this many bytes.
    let copy = |dst, src| Ok(unsafe { plain.copy(dst, src, BYTES) }?);
    let wait = |queued: anyaccel_core::Result<()>| Ok(queued.and_then(|()| stream.synchronize())?);
    row("Upload a Vec of 64 MiB", 1, || wait(data.upload(&own, &stream)), || copy(on_device, ordinary))?;
    row(
        "Download into that Vec",
        1,
        || wait(data.download(&mut own, &stream)),
        || copy(ordinary, on_device),
    )?;
    row(
        "Download to pinned memory",
        1,
        || wait(data.download_pinned(&mut pinned, &stream)),
        || copy(on_host, on_device),
    )?;
    row("Upload pinned memory", 1, || wait(data.upload_pinned(&pinned, &stream)), || copy(on_device, on_host))
}

fn products(device: Device) -> Outcome {
    let stream = device.manager().current_stream(device)?;
    for [m, n, k] in [[256, 768, 768], [1, 3072, 768]] {
        let (a, b) = (Buffer::<f32>::zeroed(m * k, device)?, Buffer::<f32>::zeroed(k * n, device)?);
        let mut c = Buffer::<f32>::new(m * n, device)?;
        for (layout, product) in
            [("a · b", MatMul::new(m, n, k)), ("a · bᵀ", MatMul::new(m, n, k).transpose_b())]
        {
            let mut least = f64::MAX;
            for _ in 0..9 {
                least = least
                    .min(seconds(|| Ok(product.run(&a, &b, &mut c, &stream).and(stream.synchronize())?))?);
            }
            println!("{m} × {n} × {k}, {layout}: {:.1} GFLOP/s", (2 * m * n * k) as f64 / least / 1e9);
        }
    }
    Ok(())
}

fn main() -> Outcome {
    let device = OpenClManager::new().device(0)?;
    let name = device.info()?.name;
    if std::env::args().nth(1).is_some_and(|what| what == "products") {
        return products(device);
    }
    println!("{name:<28}{:>15}{:>15}{:>8}", "anyaccel", "OpenCL", "ratio");
    let plain = Plain::open(&name, Settings::current()?)?;
    launches(device, &plain)?;
    copies(device, &plain)
}

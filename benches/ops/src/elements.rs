//! Conversions and random fills.

use anyaccel::ops::{Float, Generator, convert};
use anyaccel::{Buffer, bf16, f16};
use serde_json::json;

use crate::bench::{Bench, Result, Row};

pub fn rows(bench: &mut Bench) -> Result<()> {
    for len in [10_000, if bench.is_cpu() { 10_000_000 } else { 200_000_000 }] {
        conversion::<f32, bf16>(bench, len, 0)?;
        conversion::<f32, bf16>(bench, len, 1)?;
        conversion::<bf16, f32>(bench, len, 0)?;
        conversion::<f32, f16>(bench, len, 0)?;
        conversion::<f16, bf16>(bench, len, 0)?;
        fills::<f32>(bench, len)?;
        fills::<bf16>(bench, len)?;
    }
    Ok(())
}

fn conversion<S: Float, T: Float>(bench: &mut Bench, len: usize, offset: usize) -> Result<()> {
    let (source, mut target) = (bench.random::<S>(len + offset)?, Buffer::<T>::new(len, bench.device)?);
    let name = format!("{len} {} to {}{}", S::TYPE, T::TYPE, if offset > 0 { ", not aligned" } else { "" });
    let peer = json!(["convert", len, S::TYPE.to_string(), T::TYPE.to_string(), offset]);
    // Both sides can run at the speed of memory.
    bench.measure(Row { name, peer, captured: false, target: 0.95 }, || {
        convert(source.slice(offset..)?, &mut target, None)
    })
}

fn fills<T: Float>(bench: &mut Bench, len: usize) -> Result<()> {
    let (mut generator, mut target) =
        (Generator::new(0, bench.device)?, Buffer::<T>::new(len, bench.device)?);
    for is_normal in [false, true] {
        let name = format!("{len} {} {}", if is_normal { "normal" } else { "uniform" }, T::TYPE);
        let peer = json!(["fill", len, T::TYPE.to_string(), is_normal]);
        bench.measure(Row { name, peer, captured: false, target: 0.95 }, || match is_normal {
            true => generator.normal(&mut target, 0.0, 1.0, None),
            false => generator.uniform(&mut target, 0.0..1.0, None),
        })?;
    }
    Ok(())
}

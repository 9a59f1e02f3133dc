//! Times attention in bf16, for `torch_attention.py`.
//!
//! Each argument is `batch,queries,keys,heads,key_heads,size,causal,backward,heads_first,portable`. For each it prints the seconds of one
//! call within a graph, and those of the first call, which compiles. One query decodes from a cache with room to spare.

use std::time::Instant;

use anyaccel::ops::{Attention, Generator, Strides};
use anyaccel::{Buffer, Device, DeviceManager, Graph, Requirements, Result, bf16};

const ROUNDS: usize = 5;
const ROUND_SECONDS: f64 = 0.01;

fn time(shape: [usize; 10], device: Device) -> Result<[f64; 2]> {
    let [batch, queries, keys, heads, key_heads, size, causal, backward, heads_first, portable] = shape;
    let capacity = if queries == 1 { keys + 100 } else { keys };
    let lengths = Buffer::from_slice(&vec![keys as u32; batch], device)?;
    let mut attention =
        Attention::new(batch, queries, heads, size).keys(capacity).key_heads(key_heads).causal(causal == 1);
    if heads_first == 1 {
        let strides = [(queries, heads), (capacity, key_heads), (capacity, key_heads)];
        attention =
            attention.strides(strides.map(|(tokens, heads)| Strides::heads_first(tokens, heads, size)));
    }
    if portable == 1 {
        // No faster way takes a negative scale.
        attention = attention.scale(-(size as f32).sqrt().recip());
    }
    if queries == 1 {
        attention = attention.key_lengths(&lengths);
    }
    let mut generator = Generator::new(0, device)?;
    let mut random = |len| {
        let mut buffer = Buffer::<bf16>::new(len, device)?;
        generator.normal(&mut buffer, 0.0, 1.0, None).map(|()| buffer)
    };
    let (of_queries, of_keys) = (batch * queries * heads * size, batch * capacity * key_heads * size);
    let (q, k, v) = (random(of_queries)?, random(of_keys)?, random(of_keys)?);
    let (mut d_q, mut d_k, mut d_v) = (random(of_queries)?, random(of_keys)?, random(of_keys)?);
    let (d_output, mut output) = (random(of_queries)?, random(of_queries)?);
    let mut call = || {
        let log_sums = attention.forward((&q, &k, &v), &mut output, None)?;
        if backward == 1 {
            attention.backward(
                (&q, &k, &v),
                &output,
                &log_sums,
                &d_output,
                (&mut d_q, &mut d_k, &mut d_v),
                None,
            )?;
        }
        Ok(())
    };
    let seconds = |work: &mut dyn FnMut() -> Result<()>| {
        device.manager().synchronize(device)?;
        let began = Instant::now();
        work().and_then(|()| device.manager().synchronize(device)).map(|()| began.elapsed().as_secs_f64())
    };
    let first = seconds(&mut call)?;
    let calls = (ROUND_SECONDS / seconds(&mut call)?).ceil().min(100.0);
    let mut graph = Graph::capture(device, || (0..calls as usize).try_for_each(|_| call()))?;
    let mut rounds = (0..=ROUNDS).map(|_| seconds(&mut || graph.replay(None))).collect::<Result<Vec<_>>>()?;
    rounds[1..].sort_by(f64::total_cmp);
    Ok([rounds[1 + ROUNDS / 2] / calls, first])
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let device =
        anyaccel::select_device(None, Requirements::KERNELS | Requirements::MATMUL | Requirements::GRAPHS)?;
    for shape in std::env::args().skip(1) {
        let sizes: Vec<usize> = shape.split(',').map(str::parse).collect::<std::result::Result<_, _>>()?;
        let [seconds, first] = time(sizes.try_into().map_err(|_| "a shape is ten numbers")?, device)?;
        println!("{seconds} {first}");
    }
    Ok(())
}

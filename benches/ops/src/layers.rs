//! The products of GPT-2's linear layers that have an epilogue, and layers of one row, in bf16 on a GPU.

use anyaccel::ops::{Activation, Linear};
use anyaccel::{Buffer, bf16};
use serde_json::json;

use crate::bench::{Bench, Result, Row};

pub fn rows(bench: &mut Bench) -> Result<()> {
    if bench.is_cpu() {
        return Ok(());
    }
    for rows in [16_384, 1024] {
        for (inputs, outputs) in [(768, 3072), (3072, 768), (768, 2304), (768, 768)] {
            layer(bench, rows, inputs, outputs)?;
        }
    }
    for (inputs, outputs) in [(768, 768), (3072, 768), (1000, 136), (4096, 768)] {
        layer(bench, 1, inputs, outputs)?;
    }
    Ok(())
}

fn layer(bench: &mut Bench, rows: usize, inputs: usize, outputs: usize) -> Result<()> {
    let random = |len| bench.random::<bf16>(len);
    let (x, weights, bias) = (random(rows * inputs)?, random(inputs * outputs)?, random(outputs)?);
    let (mut y, mut before, mut d_x) = (random(rows * outputs)?, random(rows * outputs)?, random(x.len())?);
    let (d_y, layer, gelu) = (random(y.len())?, Linear::new(rows, inputs, outputs), Activation::Gelu);
    let (mut d_weights, mut d_bias) =
        (Buffer::new(weights.len(), bench.device)?, Buffer::new(outputs, bench.device)?);
    let row = |name| Row {
        name: format!("{rows} × {inputs} × {outputs}: {name}"),
        peer: json!(["layer", name, rows, inputs, outputs]),
        captured: true,
        target: 0.97,
    };
    if rows == 1 {
        let bias = Some(bias.slice(..)?);
        return bench.measure(row("forward"), || layer.run(&x, &weights, bias, &mut y, None));
    }
    if outputs == 4 * inputs {
        let bias = Some(bias.slice(..)?);
        bench.measure(row("gelu"), || layer.run_activated(&x, &weights, bias, (gelu, None), &mut y, None))?;
        bench.measure(row("gelu, keeping its input"), || {
            layer.run_activated(&x, &weights, bias, (gelu, Some((&mut before).into())), &mut y, None)
        })?;
    } else if inputs == 4 * outputs {
        bench.measure(row("gradient through gelu"), || {
            layer.input_gradient_through(&d_y, &weights, (gelu, &x), &mut d_x, None)
        })?;
    }
    bench.measure(row("gradients of weights and bias"), || {
        layer.weight_gradients(&x, &d_y, &mut d_weights, Some((&mut d_bias).into()), None)
    })
}

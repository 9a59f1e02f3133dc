//! The CPU's own `expf` and its kin keep within the errors that CUDA documents.

use anyaccel::{Buffer, Grid, Kernel, Program};
use anyaccel_attributes::compiler_test;
use fastrand::Rng;

use crate::cpu;

/// A call, the most units in the last place by which it may be off, and what it should give.
type Function = (&'static str, f64, fn(f64, f64) -> f64);
const FUNCTIONS: [Function; 11] = [
    ("expf(x)", 2.0, |x, _| x.exp()),
    ("exp2f(x)", 2.0, |x, _| x.exp2()),
    ("exp10f(x)", 2.0, |x, _| 10f64.powf(x)),
    ("logf(x)", 1.0, |x, _| x.ln()),
    ("log2f(x)", 1.0, |x, _| x.log2()),
    ("log10f(x)", 2.0, |x, _| x.log10()),
    ("sinf(x)", 2.0, |x, _| x.sin()),
    ("cosf(x)", 2.0, |x, _| x.cos()),
    ("tanhf(x)", 2.0, |x, _| x.tanh()),
    ("powf(x, y)", 4.0, f64::powf),
    // Rust has no error function, so the C library's for doubles is the measure.
    ("erff(x) - erf((double)x)", 2.0, |x, _| x),
];

fn unit_in_last_place(value: f64) -> f64 {
    let size = (value as f32).abs().min(f32::MAX.next_down());
    f64::from(size.next_up()) - f64::from(size)
}

#[compiler_test]
fn functions_of_floats_are_as_exact_as_cudas() {
    let mut random = Rng::with_seed(1);
    // The last two are among the floats that come nearest to a multiple of a quarter turn.
    let edges = [
        0.0,
        0.5,
        1.0,
        2.0,
        3.0,
        88.72,
        103.9,
        1e-40,
        1e30,
        f32::INFINITY,
        f32::NAN,
        2.1999385e10,
        4.399877e10,
    ];
    let edges: Vec<f32> = edges.into_iter().flat_map(|edge| [edge, -edge]).collect();
    let mut pairs: Vec<[f32; 2]> = edges.iter().flat_map(|&x| edges.iter().map(move |&y| [x, y])).collect();
    for _ in 0..20_000 {
        pairs.push([f32::from_bits(random.u32(..)), 4.0 * random.f32() - 2.0]);
        pairs.push([(random.f32() - 0.5) * 2f32.powi(random.i32(0..9)), 60.0 * random.f32() - 30.0]);
    }

    let define = |(number, (call, ..)): (usize, &Function)| {
        format!(
            "__global__ void f{number}(const float* pairs, double* out, int len) {{
                int at = blockIdx.x * blockDim.x + threadIdx.x;
                if (at < len) {{ float x = pairs[2 * at], y = pairs[2 * at + 1]; out[at] = {call}; }}
            }}\n"
        )
    };
    let (program, device) =
        (Program::source(&FUNCTIONS.iter().enumerate().map(define).collect::<String>()), cpu(|_| ()));
    let given = Buffer::from_slice(pairs.as_flattened(), device).unwrap();
    for (number, (call, most, exact)) in FUNCTIONS.into_iter().enumerate() {
        let kernel = Kernel::from_source(&program, &format!("f{number}"), device).unwrap();
        let mut out = Buffer::<f64>::zeroed(pairs.len(), device).unwrap();
        // SAFETY: the kernel stays within `len` pairs and results.
        unsafe { kernel.launch(Grid::linear(pairs.len()), (&given, &mut out, pairs.len() as i32), None) }
            .unwrap();
        for (&[x, y], found) in pairs.iter().zip(out.to_vec(None).unwrap()) {
            let expected = exact(x.into(), y.into());
            let is_right = match call.starts_with("erff") {
                _ if expected.is_nan() => found.is_nan(),
                true => found.abs() <= most * unit_in_last_place(expected.abs().min(0.75)),
                false if found.is_infinite() => found as f32 == expected as f32,
                false => {
                    (found - expected).abs() <= most * unit_in_last_place(expected)
                        && found.signum() == expected.signum()
                }
            };
            assert!(is_right, "{call} at {x:e} and {y:e} is {found:e}, for {expected:e}");
        }
    }
}

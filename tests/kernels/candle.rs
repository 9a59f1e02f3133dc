//! The kernels of the crate `candle-kernels`, unchanged, give a GPU's results on the CPU.

use std::path::Path;
use std::{env, thread};

use anyaccel::{ArgList, Buffer, Device, DeviceManager, Grid, Kernel, Program, Result, bf16, f16};

use self::Argument::{Float, Input, Int, Output, Size};
use crate::cpu;

const ROWS: usize = 64;
const COLUMNS: usize = 1024;
const LEN: usize = ROWS * COLUMNS;

#[derive(Clone, Copy, PartialEq)]
enum Type {
    U8,
    U32,
    F8,
    F16,
    Bf16,
    F32,
    F64,
}

const FLOATS: [(&str, Type); 4] =
    [("f16", Type::F16), ("bf16", Type::Bf16), ("f32", Type::F32), ("f64", Type::F64)];
const F8: (&str, Type) = ("f8_e4m3", Type::F8);

impl Type {
    fn encode(self, value: f64) -> Vec<u8> {
        match self {
            Self::U8 => vec![value as u8],
            Self::U32 => (value as u32).to_ne_bytes().into(),
            // Any code will do, and this reaches every one.
            Self::F8 => vec![(value * 1000.0) as i64 as u8],
            Self::F16 => f16::from_f64(value).to_ne_bytes().into(),
            Self::Bf16 => bf16::from_f64(value).to_ne_bytes().into(),
            Self::F32 => (value as f32).to_ne_bytes().into(),
            Self::F64 => value.to_ne_bytes().into(),
        }
    }

    fn decode(self, bytes: &[u8]) -> f64 {
        match self {
            Self::F8 if bytes[0] & 0x7f == 0x7f => f64::NAN,
            Self::U8 | Self::F8 => bytes[0].into(),
            Self::U32 => u32::from_ne_bytes(bytes.try_into().unwrap()).into(),
            Self::F16 => f16::from_ne_bytes(bytes.try_into().unwrap()).into(),
            Self::Bf16 => bf16::from_ne_bytes(bytes.try_into().unwrap()).into(),
            Self::F32 => f32::from_ne_bytes(bytes.try_into().unwrap()).into(),
            Self::F64 => f64::from_ne_bytes(bytes.try_into().unwrap()),
        }
    }

    fn size(self) -> usize {
        self.encode(0.0).len()
    }

    /// What a result may differ by where it depends on fused operations or on a maths library, as a part of its size.
    fn tolerance(self) -> f64 {
        match self {
            Self::U8 | Self::U32 | Self::F8 => 0.0,
            Self::F16 => 2f64.powi(-9),
            Self::Bf16 => 2f64.powi(-6),
            Self::F32 => 1e-5,
            Self::F64 => 1e-13,
        }
    }
}

#[derive(Clone)]
enum Argument {
    Input(Vec<u8>),
    /// This many elements, which start as zeros. A kernel has one.
    Output(Type, usize),
    Size(usize),
    Int(usize),
    Float(f32),
}

struct Case {
    kernel: String,
    grid: Grid,
    arguments: Vec<Argument>,
    is_exact: bool,
}

fn exact(kernel: String, grid: Grid, arguments: Vec<Argument>) -> Case {
    Case { kernel, grid, arguments, is_exact: true }
}

fn close(kernel: String, grid: Grid, arguments: Vec<Argument>) -> Case {
    Case { kernel, grid, arguments, is_exact: false }
}

/// From 0 up to 1.
fn noise(seed: usize, index: usize) -> f64 {
    let mixed = (((seed as u64) << 32 | index as u64) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 11) as f64 / 2f64.powi(53)
}

fn between(low: f64, high: f64, kind: Type, seed: usize) -> Argument {
    Input((0..LEN).flat_map(|index| kind.encode(low + (high - low) * noise(seed, index))).collect())
}

fn numbers(kind: Type, seed: usize) -> Argument {
    between(-4.0, 4.0, kind, seed)
}

fn sizes(values: &[usize]) -> Argument {
    Input(values.iter().flat_map(|value| value.to_ne_bytes()).collect())
}

/// The count, rank, shape and strides with which elementwise kernels start. The first operand is transposed.
fn elementwise(kernel: String, is_exact: bool, rest: impl IntoIterator<Item = Argument>) -> Case {
    let layouts = sizes(&[ROWS, COLUMNS, 1, ROWS, COLUMNS, 1, COLUMNS, 1]);
    let arguments = [Size(LEN), Size(2), layouts].into_iter().chain(rest).collect();
    Case { kernel, grid: Grid::linear(LEN), arguments, is_exact }
}

fn unary() -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, kind) in FLOATS {
        let exact = ["neg", "abs", "sqr", "recip", "ceil", "floor", "round", "relu", "sign"];
        for op in exact
            .into_iter()
            .chain(["exp", "log", "sin", "sqrt", "tanh", "erf", "gelu", "gelu_erf", "silu", "sigmoid"])
        {
            cases.push(elementwise(
                format!("u{op}_{name}"),
                exact.contains(&op),
                [numbers(kind, 1), Output(kind, LEN)],
            ));
        }
    }
    cases
}

fn binary() -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, kind) in FLOATS.into_iter().chain([F8]) {
        for op in ["badd", "bsub", "bmul", "bdiv", "bmaximum", "bminimum", "lt", "ge"] {
            let result = if op.starts_with('b') { kind } else { Type::U8 };
            // NVIDIA divides 16-bit floats through an approximate reciprocal.
            let is_exact = op != "bdiv" || kind.size() != 2;
            cases.push(elementwise(
                format!("{op}_{name}"),
                is_exact,
                [numbers(kind, 1), numbers(kind, 2), Output(result, LEN)],
            ));
        }
    }
    cases
}

fn cast() -> Vec<Case> {
    let mut cases = Vec::new();
    for (from, source) in FLOATS.into_iter().chain([F8]) {
        for (to, target) in FLOATS.into_iter().chain([F8]) {
            cases.push(elementwise(
                format!("cast_{from}_{to}"),
                true,
                [between(-600.0, 600.0, source, 1), Output(target, LEN)],
            ));
        }
    }
    for (name, kind) in &FLOATS[..2] {
        cases.push(elementwise(
            format!("cast_{name}_u32"),
            true,
            [between(-9.0, 7e4, *kind, 1), Output(Type::U32, LEN)],
        ));
        cases.push(elementwise(
            format!("cast_u32_{name}"),
            true,
            [between(0.0, 7e4, Type::U32, 1), Output(*kind, LEN)],
        ));
    }
    cases
}

fn reduce() -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, kind) in FLOATS {
        let (input, by_rows) = (numbers(kind, 1), Grid::new([ROWS], [256]));
        for (op, result) in
            [("sum", kind), ("max", kind), ("min", kind), ("argmax", Type::U32), ("argmin", Type::U32)]
        {
            let layout = sizes(&[ROWS, COLUMNS, COLUMNS, 1]);
            let arguments =
                vec![Size(LEN), Size(COLUMNS), Size(2), layout, input.clone(), Output(result, ROWS)];
            cases.push(exact(format!("fast_{op}_{name}"), by_rows, arguments));
        }
        let arguments = vec![input.clone(), Output(kind, LEN), Int(COLUMNS)];
        cases.push(close(format!("softmax_{name}"), Grid::new([ROWS], [1, 32]), arguments));
        // These work in f32, whatever the type.
        for (op, weights) in [("rmsnorm", 1), ("layernorm", 2)].into_iter().filter(|_| kind != Type::F64) {
            let mut arguments = vec![input.clone(), Output(kind, LEN)];
            arguments.extend((0..weights).map(|seed| numbers(kind, 2 + seed)));
            arguments.extend([Int(COLUMNS), Int(1024), Float(1e-5)]);
            cases.push(close(format!("{op}_{name}"), Grid::new([ROWS], [1024]), arguments));
        }
        let arguments = vec![
            input,
            numbers(kind, 2),
            numbers(kind, 3),
            Output(kind, LEN),
            Int(ROWS),
            Int(COLUMNS),
            Int(64),
            Int(0),
        ];
        cases.push(close(format!("rope_{name}"), Grid::linear(LEN / 2), arguments));
    }
    cases
}

fn sort() -> Vec<Case> {
    let grid = Grid::new([ROWS], [256]).with_shared_bytes(4 * COLUMNS);
    let mut cases = Vec::new();
    for (name, kind) in FLOATS {
        let arguments = vec![numbers(kind, 1), Output(Type::U32, ROWS * 1000), Int(1000), Int(COLUMNS)];
        cases.push(exact(format!("asort_desc_{name}"), grid, arguments));
    }
    cases
}

fn conv() -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, kind) in FLOATS {
        // Eight filters of width 3 over 64 channels, with a stride, padding and dilation of 1.
        let layouts = sizes(&[1, ROWS, COLUMNS, LEN, COLUMNS, 1, 8, ROWS, 3, 3 * ROWS, 3, 1]);
        let mut arguments = vec![Size(LEN), Size(COLUMNS), Size(1), Size(1), Size(1), layouts];
        arguments.extend([numbers(kind, 1), numbers(kind, 2), Output(kind, 8 * COLUMNS)]);
        cases.push(close(format!("conv1d_{name}"), Grid::linear(8 * COLUMNS), arguments));
        for op in ["avg", "max"] {
            let mut arguments = vec![Size(LEN), Size(2), Size(2), Size(2), Size(2)];
            arguments.extend([
                sizes(&[1, 1, ROWS, COLUMNS, LEN, LEN, COLUMNS, 1]),
                numbers(kind, 1),
                Output(kind, LEN / 4),
            ]);
            cases.push(exact(format!("{op}_pool2d_{name}"), Grid::linear(LEN / 4), arguments));
        }
    }
    cases
}

fn indexing() -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, kind) in FLOATS {
        let mut arguments =
            vec![Size(LEN), between(0.0, COLUMNS as f64, Type::U32, 1), numbers(kind, 2), Output(kind, LEN)];
        arguments.extend([Size(ROWS), Size(COLUMNS), Size(COLUMNS), Size(1)]);
        cases.push(exact(format!("gather_u32_{name}"), Grid::linear(LEN), arguments));
    }
    cases
}

/// Random blocks of `bytes` bytes for `weights` weights each, which have halves for their scales at `scales`.
fn blocks(bytes: usize, weights: usize, scales: &[usize]) -> Argument {
    let mut all: Vec<u8> =
        (0..LEN / weights * bytes).map(|index| (256.0 * noise(bytes, index)) as u8).collect();
    for (index, block) in all.chunks_mut(bytes).enumerate() {
        for &at in scales {
            block[at..at + 2].copy_from_slice(&Type::F16.encode(noise(at, index) / 16.0));
        }
    }
    Input(all)
}

fn quantized() -> Vec<Case> {
    let (mut cases, activations) = (Vec::new(), blocks(36, 32, &[0, 2]));
    for (name, weights) in [
        ("q4_0", blocks(18, 32, &[0])),
        ("q4_1", blocks(20, 32, &[0, 2])),
        ("q5_0", blocks(22, 32, &[0])),
        ("q5_1", blocks(24, 32, &[0, 2])),
        ("q8_0", blocks(34, 32, &[0])),
        ("q2_K", blocks(84, 256, &[80, 82])),
        ("q3_K", blocks(110, 256, &[108])),
        ("q4_K", blocks(144, 256, &[0, 2])),
        ("q5_K", blocks(176, 256, &[0, 2])),
        ("q6_K", blocks(210, 256, &[208])),
    ] {
        let operands = [weights, activations.clone()];
        let rest = [Output(Type::F32, ROWS), Int(COLUMNS), Int(ROWS), Int(COLUMNS), Int(ROWS)];
        cases.push(close(
            format!("mul_mat_vec_{name}_q8_1_cuda1"),
            Grid::new([ROWS], [32, 4]),
            [&operands[..], &rest].concat(),
        ));
        let rest =
            [Output(Type::F32, ROWS * ROWS), Int(COLUMNS), Int(ROWS), Int(ROWS), Int(COLUMNS), Int(ROWS)];
        cases.push(close(
            format!("mul_mat_{name}"),
            Grid::new([1], [32, 4]),
            [&operands[..], &rest].concat(),
        ));
    }
    let arguments = vec![numbers(Type::F32, 1), Output(Type::U8, LEN / 32 * 36), Int(COLUMNS), Int(COLUMNS)];
    cases.push(exact("quantize_q8_1".into(), Grid::new([COLUMNS / 256, ROWS], [256]), arguments));
    cases
}

impl Case {
    fn output(&self) -> (Type, usize) {
        let output =
            |argument: &Argument| if let Output(kind, len) = *argument { Some((kind, len)) } else { None };
        self.arguments.iter().find_map(output).unwrap()
    }

    fn run(&self, program: &Program, device: Device) -> Result<Vec<f64>> {
        let (kernel, (kind, len)) = (Kernel::from_source(program, &self.kernel, device)?, self.output());
        let mut inputs = Vec::new();
        for argument in &self.arguments {
            if let Input(bytes) = argument {
                inputs.push(Buffer::from_slice(bytes, device)?);
            }
        }
        let mut output = Buffer::<u8>::zeroed(len * kind.size(), device)?;
        let (mut list, mut inputs, mut unused_output) = (ArgList::new(), inputs.iter(), Some(&mut output));
        for argument in &self.arguments {
            match *argument {
                Input(_) => list.push(inputs.next().unwrap()),
                Output(..) => list.push(unused_output.take().unwrap()),
                Size(size) => list.push(size as u64),
                Int(number) => list.push(number as i32),
                Float(number) => list.push(number),
            };
        }
        // SAFETY: each case gives its kernel the buffers, sizes and grid that candle would.
        unsafe { kernel.launch_list(self.grid, list, None) }?;
        Ok(output.to_vec(None)?.chunks(kind.size()).map(|bytes| kind.decode(bytes)).collect())
    }

    /// Says how the results differ, if they do. One near zero is measured against the average size.
    fn compare(&self, found: &[f64], expected: &[f64]) -> Option<String> {
        let finite: Vec<_> =
            expected.iter().filter(|value| value.is_finite()).map(|value| value.abs()).collect();
        let average = finite.iter().sum::<f64>() / finite.len() as f64;
        if finite.len() < expected.len() / 4 || average == 0.0 {
            return Some("the GPU's results show nothing".into());
        }
        let tolerance = if self.is_exact { 0.0 } else { self.output().0.tolerance() };
        let differs = |(found, expected): &(&f64, &f64)| {
            let is_near =
                expected.is_finite() && (*found - *expected).abs() <= tolerance * expected.abs().max(average);
            !(found == expected || is_near || (found.is_nan() && expected.is_nan()))
        };
        let wrong: Vec<_> = found.iter().zip(expected).filter(differs).collect();
        wrong
            .first()
            .map(|(found, expected)| format!("{} differ, such as {found} for {expected}", wrong.len()))
    }
}

/// Prints each kernel and size of warp whose results are not those of `gpu`, and counts them.
fn differences(file: &Path, cases: &[Case], gpu: Device) -> usize {
    let program = Program::file(file).unwrap();
    let with_lanes = |lanes| cpu(|settings| settings.cpu_warp_size = lanes);
    let all = |device| cases.iter().map(|case| case.run(&program, device)).collect::<Vec<_>>();
    let [expected, of_32, of_64] = thread::scope(|scope| {
        [gpu, with_lanes(32), with_lanes(64)]
            .map(|device| scope.spawn(move || all(device)))
            .map(|thread| thread.join().unwrap())
    });
    let mut lines = Vec::new();
    for (lanes, results) in [(32, of_32), (64, of_64)] {
        for ((case, found), expected) in cases.iter().zip(&results).zip(&expected) {
            let difference = match (found, expected) {
                (Ok(found), Ok(expected)) => case.compare(found, expected),
                (Err(error), _) | (_, Err(error)) => Some(error.to_string()),
            };
            lines.extend(difference.map(|how| format!("{} with {lanes} lanes: {how}\n", case.kernel)));
        }
    }
    let exact = cases.iter().filter(|case| case.is_exact).count();
    println!(
        "{}: {} kernels, of which {exact} must be exact\n{}",
        file.display(),
        cases.len(),
        lines.concat()
    );
    lines.len()
}

#[test]
#[ignore = "needs a GPU, and the crate's folder `src` in CANDLE_KERNELS"]
fn candles_kernels_give_a_gpus_results_on_the_cpu() {
    let folder = env::var("CANDLE_KERNELS").unwrap();
    let gpu = anyaccel::manager().unwrap().device(0).unwrap();
    let files = [
        ("unary.cu", unary()),
        ("binary.cu", binary()),
        ("cast.cu", cast()),
        ("reduce.cu", reduce()),
        ("sort.cu", sort()),
        ("conv.cu", conv()),
        ("indexing.cu", indexing()),
        ("quantized.cu", quantized()),
    ];
    println!("{gpu} and the CPU");
    let folder = Path::new(&folder);
    let counts = thread::scope(|scope| {
        let threads =
            files.map(|(file, cases)| scope.spawn(move || differences(&folder.join(file), &cases, gpu)));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(counts, [0; 8]);
}

//! Matrix products.

use anyaccel_core::{
    Buffer, DeviceManager, Epilogue, Error, Graph, MatMul, MatMulElement, Stream, bf16, f16,
};

use crate::product::{Float, Product, upload};
use crate::rig::{Rig, stays_pending};
use crate::verdict::{Stop, Verdict, require, same};

cases! {
    first_product_may_be_in_a_capture,
    f32_is_right_in_every_layout,
    f64_is_right_in_every_layout,
    f16_is_right_in_every_layout,
    bf16_is_right_in_every_layout,
    f16_into_f32_is_right_in_every_layout,
    bf16_into_f32_is_right_in_every_layout,
    batch_may_be_longer_than_a_grid,
    halves_are_summed_in_f32,
    tf32_is_used_only_when_asked_for,
    f64_keeps_its_precision,
    any_number_of_processors_may_be_spared,
    bad_extents_are_refused_and_change_nothing,
    operand_of_another_device_is_refused,
    product_waits_for_its_inputs_and_is_waited_for,
    streams_and_graphs_that_run_at_once_keep_their_sums_apart,
    threads_may_share_a_stream,
    epilogue_is_right_or_declined,
    epilogue_is_ordered_with_its_operand,
}

/// The side of the square matrices of the cases about ordering.
const SIDE: usize = 24;
const SQUARE: MatMul = MatMul::new(SIDE, SIDE, SIDE);

/// A stream of a device that multiplies these types.
fn need<T: Float + MatMulElement<U>, U: Float>(rig: &Rig) -> Verdict<Stream> {
    let stream = rig.stream()?;
    let (one, mut out) = (upload::<T>(&[1.0], &stream)?, upload::<U>(&[0.0], &stream)?);
    supported(MatMul::new(1, 1, 1).run(&one, &one, &mut out, &stream), rig).map(|()| stream)
}

fn supported<T>(outcome: Result<T, Error>, rig: &Rig) -> Verdict<T> {
    if !rig.manager.capabilities().matmul {
        refused!(outcome, Unsupported);
        return Err(Stop::Unsupported("the backend has no matrix products".into()));
    }
    match outcome {
        Err(error @ Error::Unsupported { .. }) => Err(Stop::Unsupported(error.to_string())),
        other => Ok(other?),
    }
}

fn square(value: f32, stream: &Stream) -> Verdict<Buffer<f32>> {
    let buffer = Buffer::from_slice(&[value; SIDE * SIDE], stream)?;
    Ok(stream.synchronize().map(|()| buffer)?)
}

#[track_caller]
fn holds(buffer: &Buffer<f32>, value: f32) -> Verdict {
    same(&buffer.to_vec(None)?, &[value].repeat(buffer.len()))
}

/// It comes first, so that the library starts within the capture.
fn first_product_may_be_in_a_capture(rig: &Rig) -> Verdict {
    require(rig.manager.capabilities().graphs, "the backend has no graphs")?;
    let (a, b) = (rig.stream()?, rig.stream()?);
    let (mut input, bias, mut out) = (square(1.0, &a)?, square(5.0, &a)?, square(0.0, &a)?);
    let step = || {
        let mut hidden = Buffer::<f32>::new(SIDE * SIDE, &a)?;
        SQUARE.run(&input, &input, &mut hidden, &a)?;
        SQUARE.beta(1.0).run_with_bias(&hidden, &input, &bias, &mut out, &b)
    };
    let mut graph = supported(Graph::capture(&a, step), rig)?;
    holds(&out, 0.0)?;
    graph.replay(&a)?;
    input.fill(2.0, &b)?;
    graph.replay(&b)?;
    holds(&out, (SIDE * SIDE * (1 + 8) + 10) as f32)
}

fn every_layout() -> Vec<Product> {
    let (aligned, odd) = (Product::new(24, 16, 32), Product::new(5, 7, 19));
    let mut products = vec![Product { has_bias: true, ..Product::new(40, 64, 24) }];
    for plain in [aligned, odd, Product::new(1, 9, 17), Product::new(9, 1, 17), Product::new(3, 4, 1)] {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            products.push(Product { transposed, ..plain });
            let full =
                Product { gaps: [8, 16, 24], batches: 2, alpha: 0.5, beta: -2.0, has_bias: true, ..plain };
            products.push(Product { transposed, ..full });
        }
    }
    // One shape, with each thing in turn less aligned than it was.
    for offsets in [[0; 4], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [2, 4, 8, 4]] {
        products.push(Product { offsets, has_bias: true, ..aligned });
    }
    products.extend([
        Product { gaps: [1, 3, 5], beta: 1.0, ..aligned },
        Product { batches: 2, strides: Some([769, 513, 385]), ..aligned },
        // Inputs that repeat and overlap, then heads that interleave.
        Product { batches: 3, strides: Some([0, 2, 35]), ..odd },
        Product { batches: 3, gaps: [0, 32, 32], strides: Some([24 * 32, 16, 16]), ..aligned },
    ]);
    let empty = [[0, 4, 4], [4, 0, 4], [4, 4, 0]].map(|sizes| Product { sizes, ..odd });
    for plain in empty.into_iter().chain([Product { batches: 0, ..odd }, Product { alpha: 0.0, ..odd }]) {
        let full = Product { batches: plain.batches * 2, gaps: [1; 3], beta: 3.0, has_bias: true, ..plain };
        products.extend([plain, full, Product { has_bias: true, ..plain }]);
    }
    products
}

macro_rules! layout_cases {
    ($($case:ident($input:ty, $output:ty),)*) => {$(
        fn $case(rig: &Rig) -> Verdict {
            let stream = need::<$input, $output>(rig)?;
            every_layout().iter().try_for_each(|product| product.check::<$input, $output>(&stream))
        }
    )*};
}

layout_cases! {
    f32_is_right_in_every_layout(f32, f32),
    f64_is_right_in_every_layout(f64, f64),
    f16_is_right_in_every_layout(f16, f16),
    bf16_is_right_in_every_layout(bf16, bf16),
    f16_into_f32_is_right_in_every_layout(f16, f32),
    bf16_into_f32_is_right_in_every_layout(bf16, f32),
}

fn batch_may_be_longer_than_a_grid(rig: &Rig) -> Verdict {
    Product { batches: 65_538, ..Product::new(1, 1, 1) }.check::<f32, f32>(&need::<f32, f32>(rig)?)
}

fn halves_are_summed_in_f32(rig: &Rig) -> Verdict {
    // The halves of each sum cancel but for a little, and neither is exact in bf16. So few outputs make a GPU split it.
    const TERMS: usize = 1 << 14;
    let stream = need::<bf16, bf16>(rig)?;
    let row = (0..TERMS).map(|term| if term < TERMS / 2 { 1.0 } else { -1.0 } + f64::from(term % 1001 == 0));
    let a = upload::<bf16>(&row.collect::<Vec<_>>().repeat(2), &stream)?;
    let (b, mut c) = (upload::<bf16>(&[1.0].repeat(TERMS * 8), &stream)?, Buffer::<bf16>::new(16, &stream)?);
    MatMul::new(2, 8, TERMS).run(&a, &b, &mut c, &stream)?;
    same(&c.to_vec(None)?, &[bf16::from_f32(17.0); 16])
}

/// Multiplies a matrix full of `value` by the identity. It is large enough for a GPU to want its tensor cores.
fn times_identity<F: Float + MatMulElement>(
    value: f64,
    tf32: bool,
    alpha: f64,
    rig: &Rig,
) -> Verdict<Vec<f64>> {
    const N: usize = 64;
    let stream = need::<F, F>(rig)?;
    let identity: Vec<_> = (0..N * N).map(|at| f64::from(at % (N + 1) == 0)).collect();
    let (a, b) = (upload::<F>(&[value].repeat(N * N), &stream)?, upload::<F>(&identity, &stream)?);
    let mut c = Buffer::<F>::new(N * N, &stream)?;
    MatMul::new(N, N, N).tf32(tf32).alpha(alpha).run(&a, &b, &mut c, &stream)?;
    Ok(c.to_vec(None)?.into_iter().map(F::value).collect())
}

fn tf32_is_used_only_when_asked_for(rig: &Rig) -> Verdict {
    let fine = 1.0 + f64::from(f32::EPSILON);
    ensure!(times_identity::<f32>(fine, true, 1.0, rig)?.iter().all(|&found| found == 1.0 || found == fine));
    ensure!(times_identity::<f32>(fine, false, 1.0, rig)?.iter().all(|&found| found == fine));
    Ok(())
}

fn f64_keeps_its_precision(rig: &Rig) -> Verdict {
    let fine = 1.0 + 1e-12;
    ensure!(times_identity::<f64>(fine, true, fine, rig)?.iter().all(|&found| found == fine * fine));
    Ok(())
}

fn any_number_of_processors_may_be_spared(rig: &Rig) -> Verdict {
    const N: usize = 64;
    let stream = need::<bf16, bf16>(rig)?;
    let ones = upload::<bf16>(&[1.0].repeat(N * N), &stream)?;
    for spare in [1, 1 << 31, usize::MAX] {
        let mut c = Buffer::<bf16>::zeroed(N * N, &stream)?;
        MatMul::new(N, N, N).spare_processors(spare).run(&ones, &ones, &mut c, &stream)?;
        same(&c.to_vec(None)?, &[bf16::from_f32(N as f32); N * N])?;
    }
    Ok(())
}

fn bad_extents_are_refused_and_change_nothing(rig: &Rig) -> Verdict {
    let stream = need::<f32, f32>(rig)?;
    let (input, mut out, most) = (square(1.0, &stream)?, square(7.0, &stream)?, usize::MAX);
    let small = MatMul::new(2, 4, 2);
    for bad in [
        MatMul::new(SIDE, 1, SIDE + 1),
        MatMul::new(1, SIDE, SIDE + 1),
        MatMul::new(SIDE + 1, SIDE, 1),
        MatMul::new(most, most, most),
        small.leading_dimensions([1, 4, 4]),
        small.transpose_b().leading_dimensions([2, 1, 4]),
        small.leading_dimensions([2, 4, 3]),
        small.leading_dimensions([2, 4, most]),
        small.batches(2, [SIDE * SIDE - 3, 0, 8]),
        small.batches(3, [0, most / 2 + 1, 8]),
        small.batches(most, [0; 3]),
        small.batches(2, [0, 0, 7]),
        small.leading_dimensions([2, 4, 10]).batches(3, [0, 0, 4]),
    ] {
        refused!(bad.run(&input, &input, &mut out, &stream), InvalidArgument);
    }
    refused!(small.run_with_bias(&input, &input, input.slice(..3)?, &mut out, &stream), LengthMismatch);
    holds(&out, 7.0)
}

fn operand_of_another_device_is_refused(rig: &Rig) -> Verdict {
    let (stream, other) = (need::<f32, f32>(rig)?, rig.manager.default_stream(rig.other_device()?)?);
    let (here, there, mut out) = (square(1.0, &stream)?, square(1.0, &other)?, square(7.0, &stream)?);
    refused!(SQUARE.run(&there, &here, &mut out, None), WrongDevice);
    refused!(SQUARE.run(&here, &there, &mut out, None), WrongDevice);
    refused!(SQUARE.run_with_bias(&here, &here, &there, &mut out, None), WrongDevice);
    refused!(SQUARE.run(&here, &here, &mut out, &other), WrongDevice);
    let mut far = square(0.0, &other)?;
    SQUARE.run(&there, &there, &mut far, None)?;
    holds(&out, 7.0).and(holds(&far, SIDE as f32))
}

fn product_waits_for_its_inputs_and_is_waited_for(rig: &Rig) -> Verdict {
    let (_, [a, b, c]) = (need::<f32, f32>(rig)?, rig.lanes()?);
    // It runs with each operand in turn held back. The first round loads its code, with nothing held.
    for (held, expected) in
        [(4, SIDE + 2), (0, 3 * SIDE + 2), (1, 3 * SIDE + 2), (2, SIDE + 4), (3, SIDE + 4)]
    {
        let mut operands = [square(1.0, &b)?, square(1.0, &b)?, square(1.0, &b)?, square(1.0, &b)?];
        let mut seen = square(0.0, &c)?;
        let gate = (held < 4).then(|| rig.hold(&a)).transpose()?;
        operands.get_mut(held).map_or(Ok(()), |late| late.fill(3.0, &a))?;
        let [left, right, bias, out] = &mut operands;
        SQUARE.beta(1.0).run_with_bias(&*left, &*right, &*bias, &mut *out, &b)?;
        [left, right, bias].into_iter().try_for_each(|input| input.fill(9.0, &c))?;
        seen.copy_from(&*out, &c)?;
        if let Some(gate) = gate {
            stays_pending(&b).and(stays_pending(&c))?;
            gate.open()?;
        }
        holds(&seen, expected as f32)?;
    }
    Ok(())
}

/// Every factor is 1/8, so every element of the product is 3/8, and every sum of a factor is 3.
fn epilogue_is_right_or_declined(rig: &Rig) -> Verdict {
    let stream = need::<bf16, bf16>(rig)?;
    let filled = |value: f64, len: usize| upload::<bf16>(&vec![value; len], &stream);
    let (m, n, len) = (16, 32, 16 * 32);
    let (input, bias) = (filled(0.125, n * SIDE)?, filled(-1.375, n)?);
    // With the output, and the length and the value of what is written to the operand.
    for (case, (output, written, value)) in
        [(-0.1588, 0, 0.0), (-0.1588, len, -1.0), (0.4061, 0, 0.0), (0.375, m, 3.0), (0.375, n, 3.0)]
            .into_iter()
            .enumerate()
    {
        let (mut operand, mut c) = (filled(1.0, len + 8)?, filled(7.0, len)?);
        let epilogue = match case {
            0 => Epilogue::Gelu,
            1 => Epilogue::GeluKeeping((&mut operand).into()),
            2 => Epilogue::GeluGradient((&operand).into()),
            3 => Epilogue::SumOfA((&mut operand).into()),
            _ => Epilogue::SumOfB((&mut operand).into()),
        };
        let (product, bias) = (MatMul::new(m, n, SIDE).transpose_a(), (case < 2).then(|| (&bias).into()));
        let is_fused = product.try_fused(&input, &input, bias, epilogue, &mut c, &stream)?;
        let (output, written) = if is_fused { (output, written) } else { (7.0, 0) };
        let found = c.to_vec(&stream)?;
        let is_near = |found: &bf16| (found.to_f64() - output).abs() < 0.004;
        if let Some(wrong) = found.iter().find(|found| !is_near(found)) {
            return Err(Stop::failed(format!("epilogue {case} gave {wrong}, not {output}")));
        }
        let mut expected = vec![bf16::ONE; len + 8];
        expected[..written].fill(bf16::of(value));
        same(&operand.to_vec(&stream)?, &expected)?;

        let short = Epilogue::GeluKeeping(operand.slice_mut(..len - 1)?);
        refused!(product.try_fused(&input, &input, None, short, &mut c, &stream), LengthMismatch);
    }
    Ok(())
}

fn epilogue_is_ordered_with_its_operand(rig: &Rig) -> Verdict {
    let (_, [a, b, c]) = (need::<bf16, bf16>(rig)?, rig.lanes()?);
    let ones = |stream| upload::<bf16>(&[1.0; SIDE * SIDE], stream);
    // The first round loads its code, with nothing held.
    for is_held in [false, true] {
        let (input, mut out, mut kept, mut seen) = (ones(&b)?, ones(&b)?, ones(&a)?, ones(&c)?);
        let gate = is_held.then(|| rig.hold(&a)).transpose()?;
        kept.fill(bf16::ZERO, &a)?;
        let is_fused = SQUARE.try_fused(
            &input,
            &input,
            None,
            Epilogue::GeluKeeping((&mut kept).into()),
            &mut out,
            &b,
        )?;
        seen.copy_from(&kept, &c)?;
        if let Some(gate) = gate {
            if is_fused {
                stays_pending(&b)?;
            }
            gate.open()?;
        }
        same(&seen.to_vec(&c)?, &[bf16::of(if is_fused { SIDE as f64 } else { 0.0 }); SIDE * SIDE])?;
    }
    Ok(())
}

/// A shape for which a library splits its sums, and keeps their parts in the workspace.
const DEEP: [usize; 3] = [8, 8, 1024];

/// Operands of the shape [`DEEP`], whose product is full of `value` times the number of terms.
fn deep(value: f32, stream: &Stream) -> Verdict<[Buffer<f32>; 3]> {
    let [m, n, k] = DEEP;
    let filled = |value: f32, len| Buffer::from_slice(&[value].repeat(len), stream);
    Ok([filled(value, m * k)?, filled(1.0, k * n)?, filled(0.0, m * n)?])
}

fn add_deep([a, b, c]: &mut [Buffer<f32>; 3], stream: &Stream) -> Result<(), Error> {
    MatMul::new(DEEP[0], DEEP[1], DEEP[2]).beta(1.0).run(&*a, &*b, c, stream)
}

fn streams_and_graphs_that_run_at_once_keep_their_sums_apart(rig: &Rig) -> Verdict {
    require(rig.manager.capabilities().graphs, "the backend has no graphs")?;
    let (_, [a, b, c]) = (need::<f32, f32>(rig)?, rig.lanes()?);
    let mut operands = [deep(1.0, &a)?, deep(2.0, &a)?, deep(3.0, &a)?];
    let [first, second, direct] = &mut operands;
    // Both are captured on the stream that then runs its own products.
    let mut graphs =
        [Graph::capture(&a, || add_deep(first, &a))?, Graph::capture(&a, || add_deep(second, &a))?];
    let mut round = || graphs[0].replay(&b).and(graphs[1].replay(&c)).and(add_deep(direct, &a));
    round()?;
    rig.settle()?;
    let gate = rig.hold_briefly(&a)?;
    b.wait_stream(&a).and(c.wait_stream(&a))?;
    (0..3).try_for_each(|_| round())?;
    drop(gate);
    (1..).zip(&operands).try_for_each(|(value, [.., out])| holds(out, (value * 4 * DEEP[2]) as f32))
}

fn threads_may_share_a_stream(rig: &Rig) -> Verdict {
    let stream = &need::<f32, f32>(rig)?;
    let work = |value: usize| {
        let mut operands = deep(value as f32, stream)?;
        (0..4).try_for_each(|_| add_deep(&mut operands, stream))?;
        holds(&operands[2], (value * 4 * DEEP[2]) as f32)
    };
    std::thread::scope(|scope| {
        let threads = [1, 2, 3].map(|value| scope.spawn(move || work(value)));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|_| Err(Stop::failed("a thread panicked"))))
    })
}

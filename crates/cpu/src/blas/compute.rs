//! One matrix of a batch. 16-bit elements are converted to `f32` and back, so they are rounded once.

use std::ops::{Add, Mul};
use std::ptr::with_exposed_provenance_mut;
use std::slice;

use anyaccel_core::driver::{DataType, Gemm, Matrix};
use anyaccel_core::{bf16, f16};
use gemm::Parallelism;
use half::slice::HalfFloatSliceExt;

/// The bytes for the `f32` copies of one matrix of each operand, and of the bias.
pub(super) fn scratch_bytes(gemm: &Gemm) -> usize {
    let [m, n, k] = gemm.sizes();
    let inputs = if gemm.input.size() == 2 { m * k + k * n } else { 0 };
    let outputs = if gemm.output.size() == 2 { m * n + n } else { 0 };
    (inputs + outputs).saturating_mul(size_of::<f32>())
}

/// Computes matrix `index` of the batch.
///
/// # Safety
/// The operands are allocated. Nothing else writes the inputs, or uses that matrix or the [`scratch_bytes`] at `scratch`.
pub(super) unsafe fn multiply(gemm: &Gemm, index: usize, scratch: u64, parallelism: Parallelism) {
    let mut one = *gemm;
    one.skip(index);
    // SAFETY: passed on to the caller, and the types are those that the product names.
    unsafe {
        match gemm.input {
            DataType::F16 => converted::<f16>(one, scratch, parallelism),
            DataType::Bf16 => converted::<bf16>(one, scratch, parallelism),
            DataType::F64 => native(&one, [gemm.alpha, gemm.beta, 1.0], parallelism),
            _ => native(&one, [gemm.alpha as f32, gemm.beta as f32, 1.0], parallelism),
        }
    }
}

fn pointer<T>(address: u64) -> *mut T {
    with_exposed_provenance_mut(address as usize)
}

fn row<T>(matrix: &Matrix, index: usize) -> *mut T {
    pointer::<T>(matrix.address).wrapping_add(index * matrix.leading_dimension)
}

/// # Safety
/// As for [`multiply`], for the first matrix, with all elements of type `F`.
unsafe fn native<F>(gemm: &Gemm, [alpha, mut beta, one]: [F; 3], parallelism: Parallelism)
where
    F: Copy + Add<Output = F> + Mul<Output = F> + 'static,
{
    let ([m, n, k], mut reads_output) = (gemm.sizes(), gemm.beta != 0.0);
    if let Some(bias) = gemm.bias {
        for index in 0..m {
            // SAFETY: both have `n` elements, and the row is ours alone.
            let (bias, row) = unsafe {
                (
                    slice::from_raw_parts(pointer::<F>(bias), n),
                    slice::from_raw_parts_mut(row(&gemm.c, index), n),
                )
            };
            if reads_output {
                row.iter_mut().zip(bias).for_each(|(old, &bias)| *old = beta * *old + bias);
            } else {
                row.copy_from_slice(bias);
            }
        }
        (beta, reads_output) = (one, true);
    }
    // The steps to the next column, and to the next row.
    let [a, b, c] = [gemm.a, gemm.b, gemm.c].map(|matrix| {
        let leading = matrix.leading_dimension as isize;
        if matrix.transposed { (leading, 1) } else { (1, leading) }
    });
    let [at_a, at_b, at_c] = [gemm.a, gemm.b, gemm.c].map(|matrix| pointer::<F>(matrix.address));
    // SAFETY: the steps stay within the operands. The crate takes the output's factor first.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            at_c,
            c.0,
            c.1,
            reads_output,
            at_a,
            a.0,
            a.1,
            at_b,
            b.0,
            b.1,
            beta,
            alpha,
            false,
            false,
            false,
            parallelism,
        )
    }
}

/// # Safety
/// As for [`multiply`], for the first matrix, with inputs of type `H`.
unsafe fn converted<H>(mut gemm: Gemm, mut scratch: u64, parallelism: Parallelism)
where
    [H]: HalfFloatSliceExt,
{
    let mut widen = |from: Matrix, has_values: bool| {
        let mut to = from;
        (to.address, to.leading_dimension) = (scratch, from.columns);
        scratch += (from.rows * from.columns * size_of::<f32>()) as u64;
        for index in (0..from.rows).filter(|_| has_values) {
            // SAFETY: one row is of an operand, and the other of the scratch, which has room for all copies.
            unsafe {
                let wide = slice::from_raw_parts_mut(row(&to, index), to.columns);
                slice::from_raw_parts(row::<H>(&from, index), from.columns).convert_to_f32_slice(wide);
            }
        }
        to
    };
    (gemm.a, gemm.b) = (widen(gemm.a, true), widen(gemm.b, true));
    let narrow = (gemm.output == gemm.input).then_some(gemm.c);
    if let Some(c) = narrow {
        gemm.c = widen(c, gemm.beta != 0.0);
        gemm.bias = gemm.bias.map(|address| {
            let mut bias = c;
            (bias.address, bias.rows) = (address, 1);
            widen(bias, true).address
        });
    }
    // SAFETY: every operand is now of `f32`, and the last rows are those of the output and of its copy.
    unsafe {
        native(&gemm, [gemm.alpha as f32, gemm.beta as f32, 1.0], parallelism);
        let Some(c) = narrow else { return };
        for index in 0..c.rows {
            let wide = slice::from_raw_parts(row(&gemm.c, index), c.columns);
            slice::from_raw_parts_mut(row::<H>(&c, index), c.columns).convert_from_f32_slice(wide);
        }
    }
}

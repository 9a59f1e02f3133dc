//! Every set of instructions that this processor has, against sums in `f64`. Elements are small integers, so all
//! sums are exact, and each result is the exact one rounded once.

#[cfg(target_arch = "x86_64")]
mod tiles;

use fastrand::Rng;
use half::{bf16, f16};

use crate::plan::{PLANNERS, Planner};
use crate::{Float, Matrix, Product};

const TYPES: [[Float; 2]; 6] = [
    [Float::F32, Float::F32],
    [Float::F64, Float::F64],
    [Float::F16, Float::F16],
    [Float::F16, Float::F32],
    [Float::Bf16, Float::Bf16],
    [Float::Bf16, Float::F32],
];

fn planners() -> Vec<Planner> {
    let simulated: &[Planner] = &[
        #[cfg(target_arch = "x86_64")]
        crate::bfloat::tiles_plan::<tiles::Simulated>,
    ];
    [PLANNERS, simulated].concat()
}

/// A batch of matrices with NaN in its gaps and on both sides.
struct Operand {
    values: Vec<f64>,
    /// Its address counts elements of `values`.
    matrix: Matrix,
}

impl Operand {
    fn new(random: &mut Rng, [batches, rows, columns]: [usize; 3], is_transposed: bool) -> Self {
        const MARGIN: usize = 67;
        let (runs, length) = if is_transposed { (columns, rows) } else { (rows, columns) };
        let step = length + random.choice([0, 0, 1, 13]).unwrap();
        let (row_step, column_step) = if is_transposed { (1, step) } else { (step, 1) };
        let matrix = Matrix { address: MARGIN, row_step, column_step, batch_step: runs * step };
        let mut values = vec![f64::NAN; batches * runs * step + 2 * MARGIN];
        for run in values[MARGIN..].chunks_mut(step).take(batches * runs) {
            run[..length].fill_with(|| random.i8(-4..=4).into());
        }
        Self { values, matrix }
    }

    fn index(&self, batch: usize, row: usize, column: usize) -> usize {
        self.matrix.at::<u8>(batch, row, column).addr()
    }

    /// Its elements as `float`, and their place.
    fn stored(&self, float: Float) -> (Vec<u64>, Matrix) {
        let mut words = vec![0u64; (self.values.len() * float.size()).div_ceil(8)];
        let start = words.as_mut_ptr();
        for (index, &value) in self.values.iter().enumerate() {
            // SAFETY: the words have room for all.
            unsafe {
                match float {
                    Float::F16 => start.cast::<f16>().add(index).write(f16::from_f64(value)),
                    Float::Bf16 => start.cast::<bf16>().add(index).write(bf16::from_f64(value)),
                    Float::F32 => start.cast::<f32>().add(index).write(value as f32),
                    Float::F64 => start.cast::<f64>().add(index).write(value),
                }
            }
        }
        (
            words,
            Matrix { address: start.expose_provenance() + self.matrix.address * float.size(), ..self.matrix },
        )
    }
}

/// Checks a product of these sizes, with all else drawn from `random`. Says whether a plan cut `k`.
fn check(random: &mut Rng, sizes @ [m, n, k]: [usize; 3], [input, output]: [Float; 2]) -> bool {
    let (batches, threads) = (random.choice([1, 1, 3]).unwrap(), random.choice([1, 3, 16]).unwrap());
    let (alpha, beta) = (random.choice([1.0, -0.5]).unwrap(), random.choice([0.0, 0.0, 1.0, 2.0]).unwrap());
    let (has_bias, transposed) = (random.bool(), [random.bool(), random.bool()]);
    let a = Operand::new(random, [batches, m, k], transposed[0]);
    let b = Operand::new(random, [batches, k, n], transposed[1]);
    let (mut c, mut bias) =
        (Operand::new(random, [batches, m, n], false), Operand::new(random, [1, 1, n], false));
    (bias.matrix.row_step, bias.matrix.batch_step) = (0, 0);

    let mut expected = Operand { values: c.values.clone(), matrix: c.matrix };
    for element in 0..batches * m * n {
        let (batch, row, column) = (element / (m * n), element / n % m, element % n);
        let term = |at| a.values[a.index(batch, row, at)] * b.values[b.index(batch, at, column)];
        let (index, bias) = (c.index(batch, row, column), bias.values[bias.index(0, 0, column)]);
        // The last term makes a zero positive.
        let rest = beta * c.values[index] + if has_bias { bias } else { 0.0 };
        expected.values[index] = alpha * (0..k).map(term).sum::<f64>() + rest + 0.0;
        if beta == 0.0 {
            c.values[index] = f64::NAN;
        }
    }

    let ((_a, a), (_b, b), (_bias, bias)) = (a.stored(input), b.stored(input), bias.stored(output));
    let (expected, bias) = (expected.stored(output).0, has_bias.then_some(bias));
    let mut has_cut = false;
    for (number, planner) in planners().into_iter().enumerate() {
        let (found, c) = c.stored(output);
        let product = Product { sizes, batches, a, b, c, bias, input, output, alpha, beta };
        let Some(plan) = planner(&product, threads) else { continue };
        // SAFETY: the operands are allocated, and apart.
        unsafe { plan.run(|_, count, work| (0..count).rev().for_each(work)) };
        assert!(found == expected, "planner {number}: {plan:#?}");
        has_cut |= plan.split.counts[2] > 1;
    }
    has_cut
}

#[test]
fn small_products_of_any_size_are_exact_and_write_only_their_output() {
    let mut random = Rng::with_seed(1);
    for round in 0..3000 {
        let sizes = [(); 3].map(|()| match random.u8(..4) {
            0 => random.usize(1..4),
            1 => 16 * random.usize(1..5),
            _ => random.usize(1..80),
        });
        check(&mut random, sizes, TYPES[round % TYPES.len()]);
    }
}

#[test]
fn products_of_several_blocks_and_parts_are_exact() {
    let mut random = Rng::with_seed(2);
    for sizes in
        [[70, 130, 1100], [100, 64, 1056], [1600, 17, 40], [13, 1100, 530], [2, 7000, 35], [3300, 3, 70]]
    {
        for types in TYPES.repeat(2) {
            check(&mut random, sizes, types);
        }
    }
}

#[test]
fn narrow_bf16_products_are_exact_with_whole_and_partial_tiles() {
    let mut random = Rng::with_seed(5);
    for round in 0..200 {
        let [long, k] =
            [3..12, 8..40].map(|range| 32 * random.usize(range) + random.choice([0, 0, 1, 16, 30]).unwrap());
        let few = random.usize(1..36);
        let sizes = if random.bool() { [few, long, k] } else { [long, few, k] };
        check(&mut random, sizes, TYPES[4 + round % 2]);
    }
}

#[test]
fn products_are_exact_whether_all_some_or_none_of_b_is_packed() {
    let mut random = Rng::with_seed(6);
    // Whole vectors, a last panel that is not, too many rows, and rows of `b` that are a page apart.
    for sizes in [[20, 208, 600], [20, 197, 600], [260, 80, 30], [14, 1030, 20]] {
        for types in TYPES[..2].repeat(6) {
            check(&mut random, sizes, types);
        }
    }
}

#[test]
fn long_sums_are_shared_among_threads() {
    let mut random = Rng::with_seed(3);
    for sizes in [
        [1, 1, 90_001],
        [1, 100, 9000],
        [5, 7, 9001],
        [8, 8, 9003],
        [15, 13, 5001],
        [40, 3, 7000],
        [35, 21, 5003],
    ] {
        let cuts = TYPES.repeat(3).into_iter().filter(|&types| check(&mut random, sizes, types)).count();
        assert!(cuts > 0, "{sizes:?}");
    }
}

#[test]
fn sums_of_any_bits_are_rounded_as_half_rounds_them() {
    let mut random = Rng::with_seed(4);
    let edges =
        [0x3f80_8000, 0x3f81_8000, 0x3f80_1000, 0x7f7f_ffff, 0x7f80_0000, 0x7f80_0001, 0xffff_ffff, 0x8000];
    for value in edges.into_iter().chain((0..2000).map(|_| random.u32(1..))).map(f32::from_bits) {
        for (float, one, expected) in [
            (Float::Bf16, bf16::ONE.to_bits(), bf16::from_f32(value).to_bits()),
            (Float::F16, f16::ONE.to_bits(), f16::from_f32(value).to_bits()),
        ] {
            // A thin product's sums are rounded in memory, and a tile's in registers.
            for (planner, rows) in planners().into_iter().flat_map(|planner| [(planner, 1), (planner, 17)]) {
                let (ones, mut found) = ([one; 17 * 17], vec![0u16; 17 * rows]);
                let row = |address| Matrix { address, row_step: 17, column_step: 1, batch_step: 0 };
                let (a, c) =
                    (row(ones.as_ptr().expose_provenance()), row(found.as_mut_ptr().expose_provenance()));
                let (sizes, input, output, alpha) = ([rows, 17, 1], float, float, value.into());
                let product =
                    Product { sizes, batches: 1, a, b: a, c, bias: None, input, output, alpha, beta: 0.0 };
                let Some(plan) = planner(&product, 1) else { continue };
                // SAFETY: the operands are allocated, and the output is apart.
                unsafe { plan.run(|_, count, work| (0..count).for_each(work)) };
                // The processor's own rounding takes subnormal numbers for zero. Its planners serve only `bf16`.
                let is_native = planner(&Product { input: Float::F16, ..product }, 1).is_none();
                let expected =
                    if is_native && rows > 1 && value.is_subnormal() { expected & 0x8000 } else { expected };
                assert_eq!(found, vec![expected; 17 * rows], "{float:?} of {:x}", value.to_bits());
            }
        }
    }
}

#[test]
fn a_nan_of_any_bits_stays_one_in_a_bf16_output() {
    let (one, nan, wide_nan) = (bf16::ONE, bf16::from_bits(!0), f64::from_bits(!0));
    for (factor, term, beta) in [(nan, one, 1.0), (one, nan, 1.0), (one, nan, 2.0), (one, one, wide_nan)] {
        for sizes @ [m, n, _] in [[1, 17, 1], [17, 17, 3], [40, 40, 40]] {
            for planner in planners() {
                let (factors, mut found) = ([factor; 40 * 40], vec![term; m * n]);
                let row = |address| Matrix { address, row_step: n, column_step: 1, batch_step: 0 };
                let (a, c) =
                    (row(factors.as_ptr().expose_provenance()), row(found.as_mut_ptr().expose_provenance()));
                let (input, output) = (Float::Bf16, Float::Bf16);
                let product =
                    Product { sizes, batches: 1, a, b: a, c, bias: None, input, output, alpha: 1.0, beta };
                let Some(plan) = planner(&product, 1) else { continue };
                // SAFETY: the operands are allocated, and the output is apart.
                unsafe { plan.run(|_, count, work| (0..count).for_each(work)) };
                assert!(found.iter().all(|value| value.is_nan()), "{plan:#?}");
            }
        }
    }
}

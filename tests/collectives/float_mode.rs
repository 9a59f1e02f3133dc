//! The CPU's results in a program that has changed its thread's floating-point mode, which new threads inherit.

use std::arch::asm;
use std::hint::black_box;
use std::sync::Barrier;

use anyaccel::Reduction;

use super::*;

const SUBNORMAL: f32 = f32::from_bits(1);
/// Adding it to 1 gives 1, unless the sum is rounded up.
const SLIGHT: f32 = 1e-10;

/// Makes this thread round up and flush subnormal numbers to zero.
fn change_mode() {
    // SAFETY: this changes only the results of arithmetic, in a process that runs one test.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &0xdfc0u32);
        #[cfg(target_arch = "aarch64")]
        asm!("msr fpcr, {}", in(reg) 0x0140_0000u64);
    }
}

fn rounds_up() -> bool {
    black_box(1.0) + black_box(SLIGHT) > 1.0
}

/// Comparing floats would depend on the mode too.
#[track_caller]
fn assert_holds_bits(buffer: &Buffer<f32>, value: f32) {
    let mut bits = buffer.to_vec(None).unwrap().into_iter().map(f32::to_bits);
    assert_eq!(bits.find(|&found| found != value.to_bits()), None);
}

#[test]
fn a_collective_ignores_the_mode_of_its_caller_and_leaves_that_as_it_was() {
    cpu(2).run(|_| {
        change_mode();
        on_threads(&ranks(), |rank| {
            // A small one starts in the call, and a large one in the wait or on the stream's thread.
            for len in [1, 2 * LARGE] {
                for (terms, sum) in [([1.0, SLIGHT], 1.0), ([SUBNORMAL, 0.0], SUBNORMAL)] {
                    let mut buffer = filled(rank, terms[rank.rank().get() as usize], len);
                    rank.all_reduce(&mut buffer, Reduction::Sum).unwrap();
                    assert_holds_bits(&buffer, sum);
                }
            }
            assert!(rounds_up());
        });
    });
}

#[test]
#[cfg(feature = "blas")]
fn a_product_ignores_the_mode_of_its_caller() {
    cpu(1).run(|_| {
        change_mode();
        let device = devices()[0];
        let ones = Buffer::from_slice(&[1f32; 2], device).unwrap();
        for (terms, sum) in [([1.0, SLIGHT], 1.0), ([SUBNORMAL, 0.0], SUBNORMAL)] {
            let (terms, mut out) =
                (Buffer::from_slice(&terms, device).unwrap(), Buffer::new(1, device).unwrap());
            anyaccel::MatMul::new(1, 1, 2).run(&terms, &ones, &mut out, None).unwrap();
            assert_holds_bits(&out, sum);
        }
    });
}

#[test]
fn the_pools_threads_do_not_keep_the_mode_of_the_one_that_started_them() {
    cpu(1).run(|_| {
        change_mode();
        let joined = Barrier::new(2);
        anyaccel::driver::parallel(2, |lane| {
            joined.wait();
            assert_eq!(rounds_up(), lane == 0);
        });
    });
}

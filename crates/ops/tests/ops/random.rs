use anyaccel::ops::{Draw, Generator};
use anyaccel::{Buffer, Device, Graph, Grid, Kernel, Program, bf16, f16};
use anyaccel_attributes::compiler_test;

use crate::{cpu, on_each_device};

const SOURCE: &str = r#"
#include "random.h"
__global__ void groups(const anyaccel::Draw* draw, uint4* out, unsigned long long first, unsigned count) {
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        out[i] = draw->bits(first + i);
}"#;

/// `count` groups from `first` on, through the header.
fn groups(draw: &Buffer<Draw>, first: u64, count: usize, grid: Grid) -> Vec<u32> {
    let program = Program::source(SOURCE).header("random.h", Generator::HEADER);
    let kernel = Kernel::from_source(&program, "groups", draw.device()).unwrap();
    let mut out = Buffer::<u32>::new(4 * count, draw.device()).unwrap();
    // SAFETY: the kernel takes these arguments, and stays below `count`.
    unsafe { kernel.launch(grid, (draw, &mut out, first, count as u32), None) }.unwrap();
    out.to_vec(None).unwrap()
}

fn bits(state: Draw, len: usize, device: Device) -> Vec<u32> {
    let mut out = Buffer::new(len, device).unwrap();
    Generator::resume(state, device).unwrap().bits(&mut out, None).unwrap();
    out.to_vec(None).unwrap()
}

#[compiler_test]
fn philox_gives_its_published_answers() {
    // Random123's `kat_vectors`: the counter's two halves, the key, and the result.
    let answers = [
        (0, 0, 0, [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]),
        (u64::MAX, u64::MAX, u64::MAX, [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]),
        (
            0x85a308d3_243f6a88,
            0x03707344_13198a2e,
            0x299f31d0_a4093822,
            [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1],
        ),
    ];
    on_each_device(|device| {
        for (group, counter, seed, expected) in answers {
            let draw = Generator::resume(Draw { seed, counter }, device).unwrap().draw(None).unwrap();
            assert_eq!(groups(&draw, group, 1, Grid::linear(1)), expected);
        }
    });
}

#[compiler_test]
fn a_fill_is_the_headers_numbers_for_any_grid_and_alignment_and_a_replay_draws_new_ones() {
    on_each_device(|device| {
        let mut generator = Generator::new(7, device).unwrap();
        let mut out = Buffer::<u32>::zeroed(10_003, device).unwrap();
        let mut graph = Graph::capture(device, || generator.bits(out.slice_mut(1..10_002)?, None)).unwrap();
        for (counter, grid) in [(0, Grid::new([1], [1])), (1, Grid::new([3], [96]))] {
            let state = Draw { seed: 7, counter };
            assert_eq!(generator.state(None).unwrap(), state);
            graph.replay(None).unwrap();
            let expected = groups(&Buffer::from_slice(&[state], device).unwrap(), 0, 2501, grid);
            assert!(out.to_vec(None).unwrap() == [&[0], &expected[..10_001], &[0]].concat());
            assert!(bits(state, 10_003, device) == expected[..10_003]);
        }
        assert_ne!(
            bits(Draw { seed: 7, counter: 0 }, 4, device),
            bits(Draw { seed: 7, counter: 1 }, 4, device)
        );
    });
}

#[compiler_test]
fn floats_are_the_stated_functions_of_the_bits() {
    on_each_device(|device| {
        let (len, mut generator) = (40_000, Generator::new(3, device).unwrap());
        let mut out = Buffer::<f32>::new(len, device).unwrap();
        generator.uniform(&mut out, -2.0..5.0, None).unwrap();
        let words = bits(Draw { seed: 3, counter: 0 }, len, device);
        let expected = words.iter().map(|word| ((word >> 8) as f32 / 16_777_216.0).mul_add(7.0, -2.0));
        assert!(out.to_vec(None).unwrap().into_iter().eq(expected));

        generator.normal(&mut out, 1.0, 2.0, None).unwrap();
        let mut on_cpu = Buffer::<f32>::new(len + 1, cpu()).unwrap();
        Generator::resume(Draw { seed: 3, counter: 1 }, cpu())
            .unwrap()
            .normal(on_cpu.slice_mut(1..).unwrap(), 1.0, 2.0, None)
            .unwrap();
        assert!(out.to_vec(None).unwrap() == on_cpu.to_vec(None).unwrap()[1..]);
        let found: Vec<f64> = out.to_vec(None).unwrap().iter().map(|&x| (f64::from(x) - 1.0) / 2.0).collect();
        for (pair, words) in found.chunks(2).zip(bits(Draw { seed: 3, counter: 1 }, len, device).chunks(2)) {
            let radius = (-2.0 * f64::from((words[0] as f32 + 0.5) / 2f32.powi(32)).ln()).sqrt();
            let (sine, cosine) = (f64::from(words[1]) / 2f64.powi(32) * std::f64::consts::TAU).sin_cos();
            assert!((pair[0] - radius * cosine).abs() + (pair[1] - radius * sine).abs() < 1e-5, "{pair:?}");
        }
        for (power, moment, slack) in [(1, 0.0, 0.02), (2, 1.0, 0.03), (4, 3.0, 0.2)] {
            let mean = found.iter().map(|x| x.powi(power)).sum::<f64>() / len as f64;
            assert!((mean - moment).abs() < slack, "moment {power} is {mean}");
        }
    });
}

#[compiler_test]
fn a_uniform_fill_stays_in_its_range_once_rounded_and_bad_parameters_draw_nothing() {
    on_each_device(|device| {
        let mut generator = Generator::new(0, device).unwrap();
        let mut out = Buffer::<bf16>::new(20_000, device).unwrap();
        for (range, ends) in
            [(0.5..1.0, [0.5, 0.99609375]), (-259.0..-250.1, [-258.0, -251.0]), (256.0..257.5, [256.0; 2])]
        {
            generator.uniform(&mut out, range, None).unwrap();
            let mut found: Vec<f32> = out.to_vec(None).unwrap().into_iter().map(f32::from).collect();
            found.sort_by(f32::total_cmp);
            assert_eq!([found[0], found[19_999]], ends);
        }
        for range in [1.0..1.0, 2.0..1.0, 256.5..257.5, 0.0..f32::NAN, 0.0..f32::INFINITY, f32::MIN..f32::MAX]
        {
            assert!(generator.uniform(&mut out, range.clone(), None).is_err(), "{range:?}");
        }
        assert!(generator.uniform(&mut Buffer::<f16>::new(1, device).unwrap(), -1e5..0.0, None).is_err());
        assert!(generator.normal(&mut out, 0.0, -1.0, None).is_err());
        assert_eq!(generator.state(None).unwrap().counter, 3);
    });
}

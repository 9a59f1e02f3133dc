use std::any::type_name;

use anyaccel::ops::{Element, convert};
use anyaccel::{Buffer, Device, Error, Graph, bf16, f16};
use anyaccel_attributes::compiler_test;
use bytemuck::cast_slice;

use crate::{cpu, on_each_device};

fn converted<S: Element, T: Element>(values: &[S], device: Device) -> Vec<T> {
    let mut target = Buffer::new(values.len(), device).unwrap();
    convert(&Buffer::from_slice(values, device).unwrap(), &mut target, None).unwrap();
    target.to_vec(None).unwrap()
}

#[track_caller]
fn assert_gives<S: Element + std::fmt::Debug, T: Element>(cases: &[(S, T)], device: Device) {
    let sources: Vec<S> = cases.iter().map(|case| case.0).collect();
    for ((source, expected), found) in cases.iter().zip(converted::<S, T>(&sources, device)) {
        let (found, expected) = (bytemuck::bytes_of(&found), bytemuck::bytes_of(expected));
        assert_eq!(found, expected, "{source:?} as {}", type_name::<T>());
    }
}

/// Elements of random bits, a third of them small.
fn random<T: Element>(len: usize) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    let mut values = vec![T::zeroed(); len];
    rng.fill(bytemuck::cast_slice_mut(&mut values));
    let small: Vec<f64> = (0..len / 3).map(|_| (rng.f64() - 0.5) * 2f64.powi(rng.i32(-30..40))).collect();
    values[..len / 3].copy_from_slice(&converted(&small, cpu()));
    values
}

#[compiler_test]
fn ties_limits_and_nan_are_as_stated() {
    on_each_device(|device| {
        let (brain, half) = (bf16::from_bits, f16::from_bits);
        let singles =
            [(257.0, 0x4380), (259.0, 0x4382), (f32::MAX, 0x7f80), (-0.0, 0x8000), (-f32::NAN, 0x7fff)];
        assert_gives(&singles.map(|(from, to)| (from, brain(to))), device);
        assert_gives(&[(f32::from_bits(0x1_8000), brain(2))], device);
        let singles = [(65519.0, 0x7bff), (65520.0, 0x7c00), (3e-8, 1), (2.9e-8, 0), (-f32::NAN, 0x7fff)];
        assert_gives(&singles.map(|(from, to)| (from, half(to))), device);
        assert_gives(
            &[(brain(0xffc1), f32::from_bits(0x7fff_ffff)), (brain(1), f32::from_bits(1 << 16))],
            device,
        );
        // Through the nearest `f32`, each first one would be a tie, and round down.
        let doubles =
            [(257.0 + 1e-12, 0x4381), (257.0, 0x4380), (-1e300, 0xff80), (1e-300, 0), (f64::NAN, 0x7fff)];
        assert_gives(&doubles.map(|(from, to)| (from, brain(to))), device);
        let longs =
            [((257 << 40) + 1, 0x5781), (257 << 40, 0x5780), (-3, 0xc040), (i64::MIN, 0xdf00), (0, 0)];
        assert_gives(&longs.map(|(from, to)| (from, brain(to))), device);
        assert_gives(&[(-2.9, -2), (2.9, 2), (3e9, i32::MAX), (-3e9, i32::MIN), (f32::NAN, 0)], device);
        assert_gives(
            &[(-1.0, 0u8), (255.5, 255), (256.0, 255)].map(|(from, to)| (f16::from_f32(from), to)),
            device,
        );
        assert_gives(&[(-1i64, 65535u16), (65537, 1)], device);
    });
}

#[test]
fn the_cpu_agrees_with_rusts_casts_and_the_half_crate() {
    let singles: Vec<f32> = random::<f32>(600_000).into_iter().filter(|value| !value.is_nan()).collect();
    assert!(converted::<_, bf16>(&singles, cpu()).into_iter().eq(singles.iter().map(|&x| bf16::from_f32(x))));
    assert!(converted::<_, f16>(&singles, cpu()).into_iter().eq(singles.iter().map(|&x| f16::from_f32(x))));
    assert!(converted::<_, u64>(&singles, cpu()).into_iter().eq(singles.iter().map(|&x| x as u64)));
    let longs = random::<i64>(1000);
    assert!(converted::<_, f32>(&longs, cpu()).into_iter().eq(longs.iter().map(|&x| x as f32)));
}

#[compiler_test]
fn a_device_gives_the_cpus_bits_at_any_length_and_alignment() {
    fn check<S: Element, T: Element>(device: Device) {
        let values = random::<S>(20_011);
        let (source, expected) =
            (Buffer::from_slice(&values, device).unwrap(), converted::<S, T>(&values, cpu()));
        for (from, to, len) in [(0, 0, 20_011), (1, 0, 17_000), (0, 3, 16_384), (5, 5, 1), (0, 0, 0)] {
            let mut target = Buffer::<T>::zeroed(to + len + 1, device).unwrap();
            convert(source.slice(from..from + len).unwrap(), target.slice_mut(to..to + len).unwrap(), None)
                .unwrap();
            let whole = [&vec![T::zeroed(); to], &expected[from..from + len], &[T::zeroed()]].concat();
            let same = cast_slice::<T, u8>(&target.to_vec(None).unwrap()) == cast_slice::<T, u8>(&whole);
            assert!(same, "{len} of {} as {}", type_name::<S>(), type_name::<T>());
        }
    }
    on_each_device(|device| {
        check::<f32, bf16>(device);
        check::<f32, f16>(device);
        check::<bf16, f32>(device);
        check::<f64, bf16>(device);
        check::<i64, bf16>(device);
        check::<f32, i32>(device);
        check::<f16, u8>(device);
        check::<i64, u16>(device);
        check::<f16, f16>(device);
    });
}

#[compiler_test]
fn the_first_conversion_can_be_captured_and_a_wrong_length_changes_nothing() {
    on_each_device(|device| {
        let mut source = Buffer::from_slice(&[1.0f32; 3], device).unwrap();
        let mut target = Buffer::<bf16>::zeroed(3, device).unwrap();
        let mut graph = Graph::capture(device, || convert(&source, &mut target, None)).unwrap();
        let error = convert(source.slice(1..).unwrap(), &mut target, None).unwrap_err();
        assert!(matches!(error, Error::InvalidArgument { .. }), "{error}");
        assert_eq!(target.to_vec(None).unwrap(), [bf16::ZERO; 3]);
        source.fill(-1.0, None).unwrap();
        graph.replay(None).unwrap();
        assert_eq!(target.to_vec(None).unwrap(), [bf16::NEG_ONE; 3]);
    });
}

use anyaccel::ops::{Activation, Float, Linear, convert};
use anyaccel::{Buffer, Device, Graph, Result, bf16, f16};
use anyaccel_attributes::compiler_test;

use crate::on_each_device;

/// Multiples of 1/4 up to 1, so that short sums of products are exact in every type.
fn values(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.i32(-4..=4) as f32 / 4.0).collect()
}

/// A buffer with one more element, which holds 9.
fn upload<T: Float>(values: &[f32], device: Device) -> Result<Buffer<T>> {
    let mut buffer = Buffer::new(values.len() + 1, device)?;
    convert(&Buffer::from_slice(&[values, &[9.0]].concat(), device)?, &mut buffer, None).map(|()| buffer)
}

#[track_caller]
fn assert_near<T: Float>(found: &Buffer<T>, expected: impl Iterator<Item = f64>, what: &str) {
    let mut singles = Buffer::<f32>::new(found.len(), found.device()).unwrap();
    convert(found, &mut singles, None).unwrap();
    let (singles, expected) = (singles.to_vec(None).unwrap(), expected.chain([9.0]).collect::<Vec<_>>());
    assert_eq!(singles.len(), expected.len());
    let (relative, absolute) = if size_of::<T>() == 2 { (0.008, 0.004) } else { (1e-5, 1e-5) };
    for (at, (found, expected)) in singles.into_iter().zip(expected).enumerate() {
        let error = (f64::from(found) - expected).abs();
        assert!(error <= absolute + relative * expected.abs(), "{what}: {found} at {at}, not {expected}");
    }
}

fn apply(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu => x.max(0.0),
        _ => 0.5 * x * (1.0 + (0.7978845608028654 * (x + 0.044715 * x * x * x)).tanh()),
    }
}

/// From the left, as ReLU's is at 0.
fn derivative(activation: Activation, x: f64) -> f64 {
    (apply(activation, x) - apply(activation, x - 1e-8)) / 1e-8
}

/// The `m × n` product of two matrices that are given as functions of a row and a column.
fn product(
    [m, n, k]: [usize; 3],
    a: impl Fn(usize, usize) -> f32,
    b: impl Fn(usize, usize) -> f32,
) -> Vec<f64> {
    (0..m * n).map(|at| (0..k).map(|term| f64::from(a(at / n, term) * b(term, at % n))).sum()).collect()
}

fn check<T: Float>([rows, inputs, outputs]: [usize; 3], is_transposed: bool, device: Device) -> Result<()> {
    let what = format!("{rows} × {inputs} × {outputs} of {}, transposed: {is_transposed}", T::TYPE);
    let layer = Linear::new(rows, inputs, outputs);
    let layer = if is_transposed { layer.transpose_weights() } else { layer };
    let (x, w) = (values(rows * inputs, 1), values(inputs * outputs, 2));
    let (bias, d_y) = (values(outputs, 3), values(rows * outputs, 4));
    let weight =
        |input, output| w[if is_transposed { output * inputs + input } else { input * outputs + output }];
    let (in_x, in_d_y) = (|row, input| x[row * inputs + input], |row, output| d_y[row * outputs + output]);
    let plain = product([rows, outputs, inputs], in_x, weight);
    let d_x = product([rows, inputs, outputs], in_d_y, |output, input| weight(input, output));
    let d_w = match is_transposed {
        false => product([inputs, outputs, rows], |input, row| in_x(row, input), in_d_y),
        true => product([outputs, inputs, rows], |output, row| in_d_y(row, output), in_x),
    };
    let d_bias = product([1, outputs, rows], |_, _| 1.0, in_d_y);

    let [x_there, w, bias_there, d_y] =
        [&x, &w, &bias, &d_y].map(|values| upload::<T>(values, device).unwrap());
    let unset = |len| upload::<T>(&vec![f32::NAN; len], device);
    for activation in [Activation::Relu, Activation::Gelu] {
        for (has_bias, keeps) in [(true, true), (true, false), (false, true)] {
            let (mut y, mut before) = (unset(rows * outputs)?, unset(rows * outputs)?);
            let (added, kept) = (has_bias.then(|| (&bias_there).into()), keeps.then(|| (&mut before).into()));
            layer.run_activated(&x_there, &w, added, (activation, kept), &mut y, None)?;
            let bias = |at: usize| if has_bias { f64::from(bias[at % outputs]) } else { 0.0 };
            let sums = || plain.iter().enumerate().map(|(at, sum)| sum + bias(at));
            assert_near(&y, sums().map(|sum| apply(activation, sum)), &format!("{activation:?} of {what}"));
            if keeps {
                assert_near(&before, sums(), &format!("what {activation:?} keeps of {what}"));
            }
        }
        let mut d_before = unset(rows * inputs)?;
        layer.input_gradient_through(&d_y, &w, (activation, &x_there), &mut d_before, None)?;
        let expected = d_x.iter().zip(&x).map(|(d_x, &x)| d_x * derivative(activation, x.into()));
        assert_near(&d_before, expected, &format!("the derivative of {activation:?} of {what}"));
    }
    let unset = |len| upload::<f32>(&vec![f32::NAN; len], device);
    let (mut of_weights, mut of_bias) = (unset(inputs * outputs)?, unset(outputs)?);
    for times in [1.0, 2.0] {
        let layer = layer.accumulate(times > 1.0);
        layer.weight_gradients(&x_there, &d_y, &mut of_weights, Some((&mut of_bias).into()), None)?;
        assert_near(&of_weights, d_w.iter().map(|sum| sum * times), &format!("the weights of {what}"));
        assert_near(&of_bias, d_bias.iter().map(|sum| sum * times), &format!("the bias of {what}"));
    }
    Ok(())
}

#[compiler_test]
fn a_layer_and_its_gradients_are_right_in_one_pass_or_two() {
    on_each_device(|device| {
        for is_transposed in [false, true] {
            for shape in [[24, 16, 72], [1, 8, 8], [5, 7, 3], [1100, 8, 9], [0, 8, 8], [8, 0, 8], [8, 8, 0]] {
                check::<bf16>(shape, is_transposed, device).unwrap();
            }
            check::<f32>([70, 3, 68], is_transposed, device).unwrap();
        }
        check::<f16>([1032, 8, 8], false, device).unwrap();
    });
}

#[compiler_test]
fn a_single_row_is_right_at_any_width() {
    on_each_device(|device| {
        for shape in [[1, 300, 40], [1, 3, 1208], [1, 9, 12]] {
            check::<f16>(shape, false, device).unwrap();
            check::<f32>(shape, false, device).unwrap();
        }
    });
}

#[compiler_test]
fn relu_keeps_a_nan() {
    on_each_device(|device| {
        for rows in [1, 8] {
            let [x, weights] = [f32::NAN, 1.0].map(|value| upload::<bf16>(&[value; 64], device).unwrap());
            let (layer, mut y) = (Linear::new(rows, 8, 8), Buffer::zeroed(rows * 8, device).unwrap());
            layer.run_activated(&x, &weights, None, (Activation::Relu, None), &mut y, None).unwrap();
            assert!(y.to_vec(None).unwrap().iter().all(|y| y.is_nan()), "{rows} rows");
        }
    });
}

fn check_stack<T: Float>(count: usize, [rows, inputs, outputs]: [usize; 3], device: Device) -> Result<()> {
    let (x, d_y) = (values(count * rows * inputs, 1), values(count * rows * outputs, 2));
    let (x_there, d_y_there) = (upload::<T>(&x, device)?, upload::<T>(&d_y, device)?);
    let (mut d_w, mut d_bias) = (Vec::new(), Vec::new());
    for first in (0..count).map(|layer| layer * rows) {
        let in_d_y = |row, output| d_y[(first + row) * outputs + output];
        d_w.extend(product([inputs, outputs, rows], |input, row| x[(first + row) * inputs + input], in_d_y));
        d_bias.extend(product([1, outputs, rows], |_, _| 1.0, in_d_y));
        d_w.extend([f64::NAN; 8]);
        d_bias.push(f64::NAN);
    }
    let sevens = |len| upload::<f32>(&vec![7.0; len], device);
    let (mut of_weights, mut of_bias) = (sevens(d_w.len())?, sevens(d_bias.len())?);
    for times in [1.0, 2.0] {
        let layer = Linear::new(rows, inputs, outputs).accumulate(times > 1.0);
        let stack = layer.stack(count, [inputs * outputs + 8, outputs + 1]);
        stack.weight_gradients(&x_there, &d_y_there, &mut of_weights, Some((&mut of_bias).into()), None)?;
        let or_gap = |sum: &f64| if sum.is_nan() { 7.0 } else { sum * times };
        assert_near(&of_weights, d_w.iter().map(or_gap), &format!("the weights of {stack:?}"));
        assert_near(&of_bias, d_bias.iter().map(or_gap), &format!("the biases of {stack:?}"));
    }
    Ok(())
}

#[compiler_test]
fn a_stack_gives_each_layer_its_gradients_and_spares_the_gaps() {
    on_each_device(|device| {
        for (count, shape) in [(3, [24, 16, 72]), (2, [1100, 3, 9]), (1, [8; 3]), (2, [0, 8, 8]), (0, [8; 3])]
        {
            check_stack::<bf16>(count, shape, device).unwrap();
        }
        check_stack::<f32>(3, [5, 7, 3], device).unwrap();

        let ones = |len| upload::<f32>(&vec![1.0; len], device).unwrap();
        let (x, mut d_weights, mut d_bias) = (ones(12), ones(12), ones(6));
        for (count, strides, cause) in [
            (3, [4, 1], "overlap"),
            (3, [3, 2], "overlap"),
            (3, [4, 3], "elements but needs"),
            (3, [4, usize::MAX], "elements but needs"),
            (1 << 16, [4, 2], "up to 65535"),
        ] {
            let (stack, d_bias) = (Linear::new(2, 2, 2).stack(count, strides), Some((&mut d_bias).into()));
            let error = stack.weight_gradients(&x, &x, &mut d_weights, d_bias, None).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
        for buffer in [&d_weights, &d_bias] {
            assert_near(buffer, (1..buffer.len()).map(|_| 1.0), "an output");
        }
    });
}

#[compiler_test]
#[ignore = "too slow for a simulation"]
fn a_layer_large_enough_for_the_librarys_fastest_kernels_is_right() {
    on_each_device(|device| {
        check::<bf16>([2048, 128, 384], false, device).unwrap();
        check::<bf16>([4096, 4104, 8], false, device).unwrap();
        check::<bf16>([1288, 264, 136], true, device).unwrap();
        check::<f32>([1, 1501, 2308], false, device).unwrap();
        check_stack::<bf16>(5, [256, 192, 320], device).unwrap();
    });
}

#[compiler_test]
fn a_first_layer_can_be_captured_and_short_operands_change_nothing() {
    on_each_device(|device| {
        let (layer, relu) = (Linear::new(1030, 2, 2), Activation::Relu);
        let new = |len| upload::<f32>(&vec![1.0; len], device).unwrap();
        let (x, weights, mut y, mut before, mut d_weights, mut d_bias) =
            (new(2060), new(4), new(2060), new(2060), new(4), new(2));
        let mut graph = Graph::capture(device, || {
            layer.run_activated(&x, &weights, None, (relu, Some((&mut before).into())), &mut y, None)?;
            layer.weight_gradients(&x, &y, &mut d_weights, Some((&mut d_bias).into()), None)
        })
        .unwrap();
        let kept = Some((&mut before).into());
        let errors = [
            layer.run_activated(&x, &weights, None, (relu, kept), y.slice_mut(2..).unwrap(), None),
            layer.input_gradient_through(&x, &weights, (relu, before.slice(2..).unwrap()), &mut y, None),
            layer.weight_gradients(&x, &x, &mut d_weights, d_bias.slice_mut(2..).ok(), None),
        ];
        for error in errors {
            assert!(error.unwrap_err().to_string().contains("elements but needs"));
        }
        for buffer in [&y, &before, &d_weights] {
            assert_near(buffer, (1..buffer.len()).map(|_| 1.0), "an output");
        }
        graph.replay(None).unwrap();
        assert_near(&d_bias, [2060.0; 2].into_iter(), "the bias");
    });
}

#[cfg(target_os = "linux")]
#[compiler_test]
fn a_simulated_library_that_has_the_epilogue_needs_no_second_pass() {
    use anyaccel_harness::Sim;
    for (machine, launch) in [(Sim::cuda(), "cuLaunchKernel"), (Sim::hip(), "hipModuleLaunchKernel")] {
        machine.run(|sim| {
            let device = crate::device(None);
            let (x, mut y) =
                (Buffer::<bf16>::zeroed(65, device).unwrap(), Buffer::zeroed(64, device).unwrap());
            for (offset, launches) in [(0, 0), (1, 1)] {
                let (x, gelu) = (x.slice(offset..).unwrap(), (Activation::Gelu, None));
                sim.reset_calls();
                Linear::new(8, 8, 8).run_activated(x, x, Some(x), gelu, &mut y, None).unwrap();
                assert_eq!(sim.count(launch), launches);
            }
        });
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_single_row_needs_no_compiler_on_a_simulated_gpu() {
    anyaccel_harness::Sim::cuda().without_library("NVRTC").run(|_| {
        let device = crate::device(Some("cuda"));
        let (x, mut y) =
            (Buffer::from_slice(&[1.0f32; 16], device).unwrap(), Buffer::new(4, device).unwrap());
        Linear::new(1, 4, 4).run(&x, &x, Some((&x).into()), &mut y, None).unwrap();
        assert_eq!(y.to_vec(None).unwrap(), [5.0; 4]);
    });
}

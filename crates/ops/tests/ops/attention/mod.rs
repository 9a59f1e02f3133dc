mod case;

use std::any::type_name;
use std::io::Write;

use anyaccel::ops::{Attention, Float, Strides};
use anyaccel::{Buffer, Device, Error, Graph, bf16, f16};
use anyaccel_attributes::compiler_test;
use case::{Case, Run, download, upload};
use fastrand::Rng;

use crate::{device, on_each_device};

/// The definition, query by query.
fn reference(case: &Case, [q, k, v, d_output]: &[Vec<f32>; 4]) -> [Vec<f32>; 4] {
    let [mut d_q, mut d_k, mut d_v, mut output] = [q, k, v, q].map(|like| vec![0.0; like.len()]);
    let dot = |a: &[f32], b: &[f32]| (0..case.size).map(|i| a[i] * b[i]).sum::<f32>();
    for row in 0..case.batch * case.queries * case.heads {
        let (sequence, query, head) =
            (row / case.heads / case.queries, row / case.heads % case.queries, row % case.heads);
        let ([queries, keys], own) = (case.lengths(sequence), row * case.size);
        let sees = |&key: &usize| query < queries && (!case.is_causal || key + queries <= query + keys);
        let key_head = head / (case.heads / case.key_heads);
        let place = |key| ((sequence * case.keys + key) * case.key_heads + key_head) * case.size;
        let seen: Vec<usize> = (0..keys).filter(sees).map(place).collect();

        let mut weights: Vec<f32> =
            seen.iter().map(|&key| (case.scale * dot(&q[own..], &k[key..])).exp()).collect();
        let sum: f32 = weights.iter().sum();
        weights.iter_mut().for_each(|weight| *weight /= sum);
        let d_weights: Vec<f32> = seen.iter().map(|&key| dot(&d_output[own..], &v[key..])).collect();
        let expected: f32 = weights.iter().zip(&d_weights).map(|(weight, d)| weight * d).sum();
        for ((&key, weight), d_weight) in seen.iter().zip(weights).zip(d_weights) {
            let d_score = case.scale * weight * (d_weight - expected);
            for i in 0..case.size {
                output[own + i] += weight * v[key + i];
                d_v[key + i] += weight * d_output[own + i];
                d_q[own + i] += d_score * k[key + i];
                d_k[key + i] += d_score * q[own + i];
            }
        }
    }
    [d_q, d_k, d_v, output]
}

fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, what: impl Fn() -> String) {
    let largest = expected.iter().fold(1.0, |most: f32, value| most.max(value.abs()));
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= tolerance * largest,
            "{found} for {expected} at {index} of {}",
            what()
        );
    }
}

#[compiler_test]
fn attention_and_its_gradients_match_their_definition() {
    fn check<T: Float>(size: usize, tolerance: f32, device: Device) {
        let mut random = Rng::with_seed(size as u64);
        for number in 0..40 {
            // Past 64 queries there are several tiles.
            let case = Case::draw(&mut random, size, if number % 8 == 0 { 80 } else { 20 });
            let Run { inputs, results } = case.run::<T>(&mut random, device);
            for (tensor, expected) in reference(&case, &inputs).iter().enumerate() {
                assert_close(&results[tensor], expected, tolerance, || {
                    format!("result {tensor} of {case:?}")
                });
            }
        }
    }
    on_each_device(|device| {
        check::<f32>(11, 1e-4, device);
        check::<bf16>(32, 2e-2, device);
    });
}

#[compiler_test]
fn without_queries_or_without_keys_every_result_is_zero() {
    on_each_device(|device| {
        let (size, ones) = (32, upload::<bf16>(&[1.0; 640], device));
        for [queries, keys] in [[0, 0], [0, 20], [20, 0]] {
            let [mut output, mut d_q, mut d_k, mut d_v] = [0; 4].map(|_| ones.clone_to(device).unwrap());
            let (attention, qkv) = (Attention::new(1, queries, 1, size).keys(keys), (&ones, &ones, &ones));
            let log_sums = attention.forward(qkv, &mut output, None).unwrap();
            attention.backward(qkv, &output, &log_sums, &ones, (&mut d_q, &mut d_k, &mut d_v), None).unwrap();
            for (result, tokens) in [(output, queries), (d_q, queries), (d_k, keys), (d_v, keys)] {
                assert_eq!(download(&result), [if tokens == 0 { 1.0 } else { 0.0 }; 640]);
            }
        }
    });
}

#[compiler_test]
fn a_huge_score_takes_all_the_weight() {
    const SIZE: usize = 32;
    let of_keys = |fifth: f32, others: f32| -> Vec<f32> {
        (0..70).flat_map(|key| [if key == 5 { fifth } else { others }; SIZE]).collect()
    };
    on_each_device(|device| {
        for (queries, large, scale) in [(1, 12_000.0, 0.177), (20, 30_000.0, 0.177), (20, 3.0, 1e20)] {
            let of_queries = |value: f32| vec![value; queries * SIZE];
            let [q, k, v, d_output] =
                [of_queries(large), of_keys(large, 1.0), of_keys(2.0, 7.0), of_queries(1.0)]
                    .map(|values| upload::<f16>(&values, device));
            let [mut output, mut d_q, mut d_k, mut d_v] =
                [&q, &q, &k, &v].map(|like| like.clone_to(device).unwrap());
            let (attention, qkv) = (Attention::new(1, queries, 1, SIZE).keys(70).scale(scale), (&q, &k, &v));
            let log_sums = attention.forward(qkv, &mut output, None).unwrap();
            attention
                .backward(qkv, &output, &log_sums, &d_output, (&mut d_q, &mut d_k, &mut d_v), None)
                .unwrap();
            let expected =
                [of_queries(2.0), of_queries(0.0), of_keys(0.0, 0.0), of_keys(queries as f32, 0.0)];
            assert_eq!([output, d_q, d_k, d_v].each_ref().map(download), expected, "{large} by {scale}");
        }
    });
}

#[compiler_test]
fn one_graph_decodes_every_step_as_the_whole_sequence_gives_it() {
    on_each_device(|device| {
        let (tokens, heads, key_heads, size) = (150, 4, 2, 32);
        let (row, mut random) = ((heads + 2 * key_heads) * size, Rng::with_seed(1));
        let values: Vec<f32> = (0..tokens * row).map(|_| random.f32() * 4.0 - 2.0).collect();
        let qkv = upload::<bf16>(&values, device);
        let mut whole = Buffer::new(tokens * heads * size, device).unwrap();
        let attention = Attention::new(1, tokens, heads, size).key_heads(key_heads).causal(true);
        let mut prefill =
            Graph::capture(device, || attention.forward(&qkv, &mut whole, None).map(drop)).unwrap();
        prefill.replay(None).unwrap();
        let whole = download(&whole);

        let (mut query, mut output) =
            (Buffer::new(row, device).unwrap(), Buffer::new(heads * size, device).unwrap());
        let (mut cache, mut length) =
            (upload::<bf16>(&vec![f32::NAN; values.len()], device), Buffer::new(1, device).unwrap());
        let rows = Strides::tokens_first(tokens, heads + 2 * key_heads, size);
        let strides = [0, heads, heads + key_heads].map(|before| Strides { start: before * size, ..rows });
        let attention = Attention::new(1, 1, heads, size).keys(tokens).key_heads(key_heads).strides(strides);
        let decode =
            || attention.key_lengths(&length).forward((&query, &cache, &cache), &mut output, None).map(drop);
        let mut step = Graph::capture(device, decode).unwrap();
        for token in [0, 1, 16, 63, 64, 130, 149] {
            let end = (token + 1) * row;
            query.copy_from(qkv.slice(end - row..end).unwrap(), None).unwrap();
            cache.slice_mut(..end).unwrap().copy_from(qkv.slice(..end).unwrap(), None).unwrap();
            length.fill(token as u32 + 1, None).unwrap();
            step.replay(None).unwrap();
            let expected = &whole[token * heads * size..][..heads * size];
            assert_close(&download(&output), expected, 2e-2, || format!("token {token}"));
        }
    });
}

#[compiler_test]
fn attention_takes_memory_that_is_linear_in_the_length() {
    let peak_of = |tokens: usize, device: Device| {
        let qkv = Buffer::<f32>::zeroed(tokens * 33, device).unwrap();
        let (mut output, mut gradient) = (qkv.clone_to(device).unwrap(), qkv.clone_to(device).unwrap());
        let attention = Attention::new(1, tokens, 1, 11);
        let passes = || {
            let log_sums = attention.forward(&qkv, &mut output, None)?;
            attention.backward(&qkv, &output, &log_sums, &output, &mut gradient, None)
        };
        // A capture allocates all that the passes need, and runs nothing.
        let _graph = Graph::capture(device, passes).unwrap();
        device.memory_stats().unwrap().peak_reserved_bytes
    };
    on_each_device(|device| {
        // The scores alone would take 16 GiB.
        let peak = peak_of(65_536, device);
        assert!(peak < 1 << 30, "{peak}");
    });
}

#[compiler_test]
fn a_million_equal_weights_in_f16_still_sum_to_one() {
    let (device, keys) = (crate::cpu(), 1_000_000);
    let (zeros, ones) =
        (Buffer::zeroed(9, device).unwrap(), Buffer::from_slice(&vec![f16::ONE; keys], device).unwrap());
    let mut output = Buffer::new(9, device).unwrap();
    Attention::new(1, 9, 1, 1).keys(keys).forward((&zeros, &ones, &ones), &mut output, None).unwrap();
    assert_close(&download(&output), &[1.0; 9], 2e-3, || "the mean of ones".into());
}

#[test]
fn extents_that_do_not_fit_are_errors_that_change_nothing() {
    let device = crate::cpu();
    let (qkv, short) =
        (Buffer::<f32>::zeroed(3 * 48, device).unwrap(), Buffer::<u32>::zeroed(1, device).unwrap());
    let mut output = Buffer::from_slice(&[7.0; 3 * 48], device).unwrap();
    let (right, plain) = (Attention::new(2, 3, 2, 4), Strides::tokens_first(3, 2, 4));
    let huge = Strides { token: usize::MAX, sequence: usize::MAX, ..plain };
    for (attention, words) in [
        (Attention::new(2, 4, 2, 4), "the queries has 144 elements but needs 176"),
        (right.keys(5), "cannot hold 3 queries and 5 keys"),
        (Attention::new(1, 1, 4, 4).key_heads(3), "3 key heads cannot share 4"),
        (right.key_heads(0), "1 to 2 key heads, not 0"),
        (Attention::new(2, 3, 2, 0), "elements in a head, not 0"),
        (Attention::new(usize::MAX, 3, 2, 4), "sequences"),
        (Attention::new(60_000, 60_000, 2, 4), "heads of all tokens together"),
        (right.scale(f32::NAN), "finite"),
        (right.key_lengths(&short), "the key lengths has 1 elements but needs 2"),
        (right.strides([plain, plain, huge]), "the values has 144 elements"),
        (right.output_strides(Strides { start: 97, ..plain }), "the output has 144 elements but needs 145"),
        (right.output_strides(Strides { head: 3, ..plain }), "the output overlap"),
    ] {
        let error = attention.forward(&qkv, &mut output, None).unwrap_err();
        assert!(
            matches!(error, Error::InvalidArgument { .. }) && error.to_string().contains(words),
            "{error}"
        );
    }
    for (attention, log_sums, words) in [
        (right, 11, "the log sums has 11 elements but needs 12"),
        (right.strides([plain; 3]), 12, "the packed gradients overlap"),
    ] {
        let error = attention
            .backward(&qkv, &qkv, qkv.slice(..log_sums).unwrap(), &qkv, &mut output, None)
            .unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    assert_eq!(output.to_vec(None).unwrap(), [7.0; 3 * 48]);
}

/// For each case: a line of JSON, and then its inputs and results as `f32`.
#[test]
#[ignore = "scripts/ops/check_attention.py runs it, and compares with PyTorch"]
fn write_cases_for_python() {
    fn write<T: Float>(size: usize, out: &mut impl Write) {
        let setting = |name| std::env::var(name).unwrap().parse::<usize>().unwrap();
        let mut random = Rng::with_seed((setting("SEED") * 1000 + size) as u64);
        for _ in 0..setting("CASES") {
            let case = Case::draw(&mut random, size, setting("MOST_TOKENS"));
            let Run { inputs, results } = case.run::<T>(&mut random, device(None));
            let lengths: Vec<_> = (0..case.batch).map(|sequence| case.lengths(sequence)).collect();
            let sizes = [case.batch, case.queries, case.keys, case.heads, case.key_heads, size];
            let (name, text) = (type_name::<T>(), format!("{case:?}"));
            writeln!(out, "[{name:?}, {sizes:?}, {}, {}, {lengths:?}, {text:?}]", case.is_causal, case.scale)
                .unwrap();
            out.write_all(bytemuck::cast_slice(&[inputs.concat(), results.concat()].concat())).unwrap();
        }
    }
    let mut out = std::fs::File::create(std::env::var("FILE").unwrap()).unwrap();
    for kind in std::env::var("KINDS").unwrap().split(',') {
        let (name, size) = kind.split_once('x').unwrap();
        let write = match name {
            "f32" => write::<f32>,
            "f16" => write::<f16>,
            _ => write::<bf16>,
        };
        write(size.parse().unwrap(), &mut out);
    }
}

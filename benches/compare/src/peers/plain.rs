//! The training example's model with no device layer: its Rust bodies, called one after another.

use std::time::Instant;

use crate::model::{self, BATCH, BYTES, CONTEXT, HIDDEN};

/// Trains for `steps`, and gives the seconds of a step and the sum of their losses.
pub fn train(text: &[u8], steps: usize) -> (f64, f32) {
    let mut random = fastrand::Rng::with_seed(0);
    let [mut embedding, mut output] = [CONTEXT * BYTES * HIDDEN, BYTES * HIDDEN]
        .map(|len| [model::first_weights(len, &mut random), vec![0.0; len], vec![0.0; len]]);
    let [mut hidden, mut odds, mut errors, mut losses] =
        [HIDDEN, BYTES, BYTES, 1].map(|width| vec![0.0; BATCH * width]);

    let batches: Vec<_> = (0..steps).map(|_| model::sample(text, &mut random)).collect();

    let start = Instant::now();
    for batch in &batches {
        model::embed(batch, &embedding[0], &mut hidden);
        model::score(&hidden, &output[0], &mut odds);
        model::blame(batch, &odds, &mut errors, &mut losses);
        model::output_gradients(&hidden, &errors, &mut output[1], BATCH as u32);
        model::embedding_gradients(batch, &hidden, &errors, &output[0], &mut embedding[1]);
        for [weights, gradients, squares] in [&mut output, &mut embedding] {
            model::update(weights, gradients, squares);
        }
    }
    (start.elapsed().as_secs_f64() / steps as f64, losses.iter().sum::<f32>() / BATCH as f32)
}

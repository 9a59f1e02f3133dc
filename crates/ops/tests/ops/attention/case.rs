//! Random calls of attention, and running them.

use anyaccel::ops::{Attention, Float, Strides, convert};
use anyaccel::{Buffer, Device};
use fastrand::Rng;

/// What no call may change.
const UNTOUCHED: f32 = 7.0;

#[derive(Debug)]
pub struct Case {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub size: usize,
    pub is_causal: bool,
    pub scale: f32,
    pub query_lengths: Option<Vec<u32>>,
    pub key_lengths: Option<Vec<u32>>,
    is_packed: bool,
    /// Of the queries, keys, values and output.
    strides: [Strides; 4],
}

/// Tensors as `[batch, tokens, heads, size]`.
pub struct Run {
    /// The queries, keys and values, and the output's gradient.
    pub inputs: [Vec<f32>; 4],
    /// The gradients of the first three, and the output.
    pub results: [Vec<f32>; 4],
}

impl Case {
    pub fn draw(random: &mut Rng, size: usize, most_tokens: usize) -> Self {
        let count = |random: &mut Rng| match random.u8(..10) {
            0 => random.usize(..2),
            1 | 2 => random.usize(1..10),
            3 => most_tokens.next_power_of_two() / 2,
            _ => random.usize(2..=most_tokens),
        };
        let (batch, keys, key_heads) = (random.usize(1..4), count(random), random.usize(1..3));
        let queries = [keys, keys, count(random), random.usize(1..4)][random.usize(..4)];
        let heads = key_heads * [1, 1, 2, 5][random.usize(..4)];
        let mut lengths = |most: usize| {
            let choices = |random: &mut Rng| {
                [0, 1, u32::MAX, most as u32, random.u32(..=most as u32)][random.usize(..8).min(4)]
            };
            (random.u8(..5) < 2).then(|| (0..batch).map(|_| choices(random)).collect())
        };
        let (query_lengths, key_lengths) = (lengths(queries), lengths(keys));

        let (is_packed, gap) = (queries == keys && random.bool(), [0, 0, 0, 8, 8, 3][random.usize(..6)]);
        let mut apart = |tokens, heads| {
            let order = if random.bool() { Strides::tokens_first } else { Strides::heads_first };
            Strides { start: gap, ..order(tokens, heads, size + gap) }
        };
        let mut strides =
            [apart(queries, heads), apart(keys, key_heads), apart(keys, key_heads), apart(queries, heads)];
        if is_packed {
            let whole = Strides::tokens_first(keys, heads + 2 * key_heads, size + gap);
            for (strides, before) in strides.iter_mut().zip([0, heads, heads + key_heads]) {
                *strides = Strides { start: before * (size + gap), ..whole };
            }
        }
        let (is_causal, scale) =
            (random.bool(), [1.0, 1.0, 1.0, 2.5, 2.5, -1.0][random.usize(..6)] / (size as f32).sqrt());
        Self {
            batch,
            queries,
            keys,
            heads,
            key_heads,
            size,
            is_causal,
            scale,
            query_lengths,
            key_lengths,
            is_packed,
            strides,
        }
    }

    /// The queries and the keys that count in a sequence.
    pub fn lengths(&self, sequence: usize) -> [usize; 2] {
        let of = |lengths: &Option<Vec<u32>>, most: usize| {
            lengths.as_ref().map_or(most, |all| most.min(all[sequence] as usize))
        };
        [of(&self.query_lengths, self.queries), of(&self.key_lengths, self.keys)]
    }

    /// The place of each element of a tensor in its buffer, and whether it is within the lengths.
    fn places(&self, tensor: usize) -> Vec<(usize, bool)> {
        let (side, strides) = (usize::from(matches!(tensor, 1 | 2)), self.strides[tensor]);
        let (tokens, heads) = [(self.queries, self.heads), (self.keys, self.key_heads)][side];
        let mut places = Vec::new();
        for row in 0..self.batch * tokens * heads {
            let (sequence, token, head) = (row / heads / tokens, row / heads % tokens, row % heads);
            let start =
                strides.start + sequence * strides.sequence + token * strides.token + head * strides.head;
            let counts = token < self.lengths(sequence)[side];
            places.extend((start..start + self.size).map(|place| (place, counts)));
        }
        places
    }

    /// Runs both passes with NaN in all padding and gaps, and checks that no gap of a result was written.
    pub fn run<T: Float>(&self, random: &mut Rng, device: Device) -> Run {
        let places = [0, 1, 2, 3].map(|tensor| self.places(tensor));
        let buffer_of = |tensor: usize| if self.is_packed && tensor < 3 { 0 } else { tensor };
        let len = places.iter().flatten().map(|place| place.0 + 9).max().unwrap_or(0);
        // Multiples of 1/64 below 2 are exact in every type.
        let inputs = places
            .each_ref()
            .map(|all| all.iter().map(|_| f32::from(random.i8(..)) / 64.0).collect::<Vec<_>>());
        let mut stored = [0; 4].map(|_| vec![f32::NAN; len]);
        for tensor in 0..4 {
            for (&(place, counts), &value) in places[tensor].iter().zip(&inputs[tensor]) {
                stored[buffer_of(tensor)][place] = if counts { value } else { f32::NAN };
            }
        }
        let [q, k, v, d_output] = stored.map(|values| upload::<T>(&values, device));
        let [mut d_q, mut d_k, mut d_v, mut output] =
            [0; 4].map(|_| upload::<T>(&vec![UNTOUCHED; len], device));

        let lengths = [&self.query_lengths, &self.key_lengths]
            .map(|all| Some(Buffer::from_slice(all.as_ref()?, device).unwrap()));
        let [strides @ .., output_strides] = self.strides;
        let mut attention = Attention::new(self.batch, self.queries, self.heads, self.size)
            .keys(self.keys)
            .key_heads(self.key_heads)
            .causal(self.is_causal)
            .scale(self.scale)
            .strides(strides)
            .output_strides(output_strides);
        attention = lengths[0].as_ref().map_or(attention, |lengths| attention.query_lengths(lengths));
        attention = lengths[1].as_ref().map_or(attention, |lengths| attention.key_lengths(lengths));
        if self.is_packed {
            let log_sums = attention.forward(&q, &mut output, None).unwrap();
            attention.backward(&q, &output, &log_sums, &d_output, &mut d_q, None).unwrap();
        } else {
            let log_sums = attention.forward((&q, &k, &v), &mut output, None).unwrap();
            attention
                .backward((&q, &k, &v), &output, &log_sums, &d_output, (&mut d_q, &mut d_k, &mut d_v), None)
                .unwrap();
        }

        let mut stored = [d_q, d_k, d_v, output].map(|buffer| download(&buffer));
        let results = [0, 1, 2, 3].map(|tensor| {
            let take = |&(place, _): &(usize, bool)| {
                std::mem::replace(&mut stored[buffer_of(tensor)][place], UNTOUCHED)
            };
            places[tensor].iter().map(take).collect()
        });
        assert!(stored.iter().flatten().all(|&value| value == UNTOUCHED), "a gap was written: {self:?}");
        Run { inputs, results }
    }
}

pub fn upload<T: Float>(values: &[f32], device: Device) -> Buffer<T> {
    let mut buffer = Buffer::new(values.len(), device).unwrap();
    convert(&Buffer::from_slice(values, device).unwrap(), &mut buffer, None).unwrap();
    buffer
}

pub fn download<T: Float>(buffer: &Buffer<T>) -> Vec<f32> {
    let mut wide = Buffer::new(buffer.len(), buffer.device()).unwrap();
    convert(buffer, &mut wide, None).unwrap();
    wide.to_vec(None).unwrap()
}

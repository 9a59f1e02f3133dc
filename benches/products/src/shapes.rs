//! The products of one training step of GPT-2 with 124M weights.

use anyaccel::MatMul;
use serde::Serialize;

const WIDTH: usize = 768;
const HEADS: usize = 12;
const LAYERS: usize = 12;
const VOCABULARY: usize = 50_304;

#[derive(Clone, Default, Serialize)]
pub struct Shape {
    pub name: String,
    /// How many of it a step has.
    pub count: usize,
    pub sizes: [usize; 3],
    pub batches: usize,
    pub transposed: [bool; 2],
    pub has_bias: bool,
    /// Whether its output is `f32` whatever its input is.
    pub is_wide: bool,
}

impl Shape {
    /// The elements of one matrix of `a`, `b` and `c`.
    pub fn strides(&self) -> [usize; 3] {
        let [m, n, k] = self.sizes;
        [m * k, k * n, m * n]
    }

    pub fn operations(&self) -> f64 {
        (2 * self.batches * self.sizes.iter().product::<usize>()) as f64
    }

    pub fn product(&self) -> MatMul {
        let [m, n, k] = self.sizes;
        let product = MatMul::new(m, n, k).batches(self.batches, self.strides());
        let product = if self.transposed[0] { product.transpose_a() } else { product };
        if self.transposed[1] { product.transpose_b() } else { product }
    }
}

pub fn of_step(batch: usize, context: usize) -> Vec<Shape> {
    let (rows, head) = (batch * context, WIDTH / HEADS);
    let shape = |name: &str, count, sizes, transposed| Shape {
        name: name.into(),
        count,
        sizes,
        batches: 1,
        transposed,
        ..Shape::default()
    };
    let (plain, first, second) = ([false, false], [true, false], [false, true]);
    let mut shapes = Vec::new();
    for (name, inputs, outputs) in [("qkv", 1, 3), ("projection", 1, 1), ("mlp up", 1, 4), ("mlp down", 4, 1)]
    {
        let (inputs, outputs) = (inputs * WIDTH, outputs * WIDTH);
        shapes.extend([
            Shape { has_bias: true, ..shape(name, LAYERS, [rows, outputs, inputs], plain) },
            shape(&format!("{name}, input's gradient"), LAYERS, [rows, inputs, outputs], second),
            Shape {
                is_wide: true,
                ..shape(&format!("{name}, weights' gradient"), LAYERS, [inputs, outputs, rows], first)
            },
        ]);
    }
    let attention = |name, sizes, transposed| Shape {
        batches: batch * HEADS,
        ..shape(name, 2 * LAYERS, sizes, transposed)
    };
    shapes.extend([
        shape("logits", 1, [rows, VOCABULARY, WIDTH], second),
        shape("logits, input's gradient", 1, [rows, WIDTH, VOCABULARY], plain),
        Shape { is_wide: true, ..shape("logits, weights' gradient", 1, [VOCABULARY, WIDTH, rows], first) },
        attention("attention scores", [context, context, head], second),
        attention("attention values", [context, head, context], plain),
        attention("attention, values' gradient", [context, head, context], first),
    ]);
    shapes
}

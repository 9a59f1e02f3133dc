//! The products of GPT-2 with 124M weights, and others that are drawn from a seed.

use anyaccel::MatMul;
use serde::Serialize;

const WIDTH: usize = 768;
const HEADS: usize = 12;
const LAYERS: usize = 12;
const VOCABULARY: usize = 50_304;
/// A layer's weights, with their inputs and outputs.
const LINEAR: [(&str, usize, usize); 4] = [
    ("qkv", WIDTH, 3 * WIDTH),
    ("projection", WIDTH, WIDTH),
    ("mlp up", WIDTH, 4 * WIDTH),
    ("mlp down", 4 * WIDTH, WIDTH),
];

#[derive(Clone, Serialize)]
pub struct Shape {
    pub name: String,
    /// How many of it a step has.
    pub count: usize,
    pub sizes: [usize; 3],
    pub batches: usize,
    pub transposed: [bool; 2],
    pub has_bias: bool,
    /// Whether it adds to its output.
    pub accumulates: bool,
    /// Between how many copies of `b` it takes turns, so that none stays in a cache.
    pub copies: usize,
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
        let product =
            MatMul::new(m, n, k).batches(self.batches, self.strides()).beta(self.accumulates.into());
        let product = if self.transposed[0] { product.transpose_a() } else { product };
        if self.transposed[1] { product.transpose_b() } else { product }
    }
}

fn shape(name: &str, count: usize, sizes: [usize; 3], transposed: [bool; 2]) -> Shape {
    let (has_bias, accumulates, is_wide) = (false, false, false);
    Shape {
        name: name.into(),
        count,
        sizes,
        batches: 1,
        transposed,
        has_bias,
        accumulates,
        copies: 1,
        is_wide,
    }
}

/// Those that sample one token. Each shape passes through as many weights as the whole model has.
pub fn of_token() -> Vec<Shape> {
    let mut shapes = vec![shape("logits", 1, [1, 50_257, WIDTH], [false, true])];
    for (name, inputs, outputs) in LINEAR {
        shapes.push(Shape { has_bias: true, ..shape(name, LAYERS, [1, outputs, inputs], [false, false]) });
    }
    for shape in &mut shapes {
        shape.copies = 124_000_000 / shape.strides()[1];
    }
    shapes
}

/// One shape of each kind for each way to transpose the factors.
pub fn from_seed(seed: u64) -> Vec<Shape> {
    let kinds = [
        ("small", [1..2, 8..128, 8..128, 8..128]),
        ("medium", [1..2, 128..700, 128..700, 128..700]),
        ("large", [1..2, 700..2500, 700..2500, 700..2500]),
        ("one row", [1..2, 1..2, 300..5000, 300..5000]),
        ("few rows", [1..2, 2..48, 300..5000, 300..5000]),
        ("few columns", [1..2, 300..5000, 1..24, 300..5000]),
        ("short sums", [1..2, 300..3000, 300..3000, 1..32]),
        ("long sums", [1..2, 4..100, 4..100, 5000..60_000]),
        ("a batch", [4..100, 8..300, 8..300, 8..300]),
    ];
    let (mut random, mut shapes) = (fastrand::Rng::with_seed(seed), Vec::new());
    for (kind, ranges) in kinds {
        for (suffix, transposed) in [
            ("", [false, false]),
            (", aᵀ", [true, false]),
            (", bᵀ", [false, true]),
            (", aᵀ bᵀ", [true, true]),
        ] {
            let [batches, m, n, k] = ranges.clone().map(|range| random.usize(range));
            let (extra, has_bias, accumulates) =
                [("", false, false), ("", false, false), (", bias", true, false), (", beta", false, true)]
                    [random.usize(..4)];
            let name =
                if batches > 1 { format!("{kind} of {batches}") } else { kind.into() } + suffix + extra;
            shapes.push(Shape { batches, has_bias, accumulates, ..shape(&name, 1, [m, n, k], transposed) });
        }
    }
    shapes
}

/// Those of one training step.
pub fn of_step(batch: usize, context: usize) -> Vec<Shape> {
    let (rows, head) = (batch * context, WIDTH / HEADS);
    let (plain, first, second) = ([false, false], [true, false], [false, true]);
    let mut shapes = Vec::new();
    for (name, inputs, outputs) in LINEAR {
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

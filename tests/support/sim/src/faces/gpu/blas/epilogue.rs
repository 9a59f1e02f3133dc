//! What follows a product. Both libraries number it alike, in bits.

use super::product::Layout;
use crate::status::{Result, Status, require};

pub const RELU: usize = 2;
pub const BIAS: usize = 4;
pub const GELU: usize = 32;
pub const DGELU: usize = 64;
pub const AUX: usize = 128;
pub const BGRADA: usize = 256;
pub const BGRADB: usize = 512;

#[derive(Clone, Copy, Default)]
pub struct Epilogue {
    code: usize,
    /// The address of the bias, or of its gradient.
    pub vector: usize,
    /// The address and the leading dimension of what GELU is applied to.
    pub matrix: usize,
    pub leading: usize,
}

impl Epilogue {
    pub fn choose(&mut self, code: usize) -> Result {
        let is_known = [1, 2, 4, 6, 32, 36, 160, 164, 192, 256, 512].contains(&code);
        require(is_known, Status::INVALID_VALUE).map(|()| self.code = code)
    }

    /// Whether it has one of these bits.
    pub fn has(&self, bits: usize) -> bool {
        self.code & bits != 0
    }

    /// The address and the length of its vector, for this output.
    pub fn vector(&self, output: Layout) -> Option<(usize, usize)> {
        let len = if self.has(BGRADB) { output.columns } else { output.rows };
        self.has(BIAS | BGRADA | BGRADB).then_some((self.vector, len))
    }

    /// The layout and the address of its matrix, for this output.
    pub fn matrix(&self, output: Layout) -> Option<(Layout, usize)> {
        self.has(AUX).then_some((Layout { leading: self.leading, ..output }, self.matrix))
    }

    /// The libraries sum a factor only if its terms are not adjacent in memory.
    pub fn check(&self, output: Layout, transposed: [bool; 2]) -> Result {
        let fits = self.leading >= output.rows && self.leading.is_multiple_of(8) && self.matrix != 0;
        require(fits || !self.has(AUX), Status::INVALID_VALUE)?;
        let are_adjacent = (self.has(BGRADA) && transposed[0]) || (self.has(BGRADB) && !transposed[1]);
        require(!are_adjacent, Status::NOT_SUPPORTED)
    }
}

pub fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

pub fn gelu_derivative(x: f64) -> f64 {
    (gelu(x + 1e-6) - gelu(x - 1e-6)) / 2e-6
}

//! The arithmetic of a product of column-major matrices.

use half::{bf16, f16};

use super::epilogue::{BGRADA, BGRADB, BIAS, DGELU, Epilogue, GELU, RELU, gelu, gelu_derivative};
use crate::status::{Result, Status};

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    F32,
    F64,
    F16,
    Bf16,
}

impl Element {
    pub fn new(code: i32) -> Result<Self> {
        let known = [(0, Self::F32), (1, Self::F64), (2, Self::F16), (14, Self::Bf16)];
        known.into_iter().find(|known| known.0 == code).map(|known| known.1).ok_or(Status::INVALID_VALUE)
    }

    pub fn size(self) -> usize {
        [4, 8, 2, 2][self as usize]
    }

    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F32 => f64::from(value as f32),
            Self::F64 => value,
            Self::F16 => f16::from_f64(value).to_f64(),
            Self::Bf16 => bf16::from_f64(value).to_f64(),
        }
    }

    /// # Safety
    /// There is an element at `address`.
    pub unsafe fn read(self, address: usize) -> f64 {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Self::F32 => f64::from(*(address as *const f32)),
                Self::F64 => *(address as *const f64),
                Self::F16 => (*(address as *const f16)).to_f64(),
                Self::Bf16 => (*(address as *const bf16)).to_f64(),
            }
        }
    }

    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn write(self, address: usize, value: f64) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Self::F32 => *(address as *mut f32) = value as f32,
                Self::F64 => *(address as *mut f64) = value,
                Self::F16 => *(address as *mut f16) = f16::from_f64(value),
                Self::Bf16 => *(address as *mut bf16) = bf16::from_f64(value),
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    pub leading: usize,
    pub batches: usize,
    pub stride: usize,
}

impl Layout {
    /// From its first byte to its last.
    pub fn bytes(&self) -> usize {
        self.offset([self.batches - 1, self.rows - 1, self.columns - 1]) + self.element.size()
    }

    fn offset(&self, [batch, row, column]: [usize; 3]) -> usize {
        (batch * self.stride + column * self.leading + row) * self.element.size()
    }
}

/// `d = alpha · a · b + beta · c + bias`, and then the epilogue.
#[derive(Clone, Copy)]
pub struct Product {
    /// Those of `a`, `b`, `c` and `d`, with their addresses.
    pub operands: [(Layout, usize); 4],
    pub transposed: [bool; 2],
    pub alpha: f64,
    pub beta: f64,
    pub epilogue: Epilogue,
    pub tf32: bool,
    /// The type in which partial sums are kept.
    pub sums: Element,
}

impl Product {
    /// The batch, row and column of each element of the output.
    pub fn places(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let Layout { rows, columns, batches, .. } = self.operands[3].0;
        (0..batches * rows * columns).map(move |at| [at / (rows * columns), at % rows, at / rows % columns])
    }

    /// # Safety
    /// The operands are allocated.
    unsafe fn element(&self, operand: usize, [batch, row, column]: [usize; 3]) -> f64 {
        let (layout, address) = &self.operands[operand];
        let is_transposed = operand < 2 && self.transposed[operand];
        let place = if is_transposed { [batch, column, row] } else { [batch, row, column] };
        // SAFETY: passed on to the caller.
        let value = unsafe { layout.element.read(address + layout.offset(place)) };
        if self.tf32 && operand < 2 {
            f64::from(f32::from_bits((value as f32).to_bits() & !0x1fff))
        } else {
            value
        }
    }

    /// One element of `a · b`.
    ///
    /// # Safety
    /// The operands are allocated.
    pub unsafe fn sum(&self, [batch, row, column]: [usize; 3]) -> f64 {
        // SAFETY: passed on to the caller.
        let term = |at| unsafe { self.element(0, [batch, row, at]) * self.element(1, [batch, at, column]) };
        self.total(term)
    }

    fn total(&self, term: impl Fn(usize) -> f64) -> f64 {
        let a = self.operands[0].0;
        let terms = if self.transposed[0] { a.rows } else { a.columns };
        (0..terms).fold(0.0, |sum, at| self.sums.round(sum + term(at)))
    }

    /// # Safety
    /// The operands and the epilogue's are allocated.
    pub unsafe fn store(&self, place: [usize; 3], sum: f64) {
        let (layout @ Layout { element, .. }, address) = self.operands[3];
        // SAFETY: passed on to the caller.
        unsafe {
            let old = if self.beta == 0.0 { 0.0 } else { self.beta * self.element(2, place) };
            let (epilogue, [_, row, column]) = (self.epilogue, place);
            let in_vector = |index: usize| epilogue.vector + index * element.size();
            let bias = if epilogue.has(BIAS) { element.read(in_vector(row)) } else { 0.0 };
            let mut value = self.alpha * sum + old + bias;
            if let Some((kept, start)) = epilogue.matrix(layout) {
                if epilogue.has(DGELU) {
                    value *= gelu_derivative(element.read(start + kept.offset(place)));
                } else {
                    element.write(start + kept.offset(place), value);
                }
            }
            if epilogue.has(GELU) {
                value = gelu(value);
            } else if epilogue.has(RELU) {
                value = value.max(0.0);
            } else if epilogue.has(BGRADA) && column == 0 {
                element.write(in_vector(row), self.total(|at| self.element(0, [0, row, at])));
            } else if epilogue.has(BGRADB) && row == 0 {
                element.write(in_vector(column), self.total(|at| self.element(1, [0, at, column])));
            }
            element.write(address + layout.offset(place), value);
        }
    }
}

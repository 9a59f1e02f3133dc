//! From sums to the output.

use crate::element::Element;
use crate::kernel::Rows;
use crate::product::{Matrix, Product};
use crate::split::Part;
use crate::vector::{Scalar, Vector};

/// The sums of a part's rows and columns, as `count` terms that lie `step` apart.
#[derive(Clone, Copy)]
pub(crate) struct Terms<T> {
    pub first: Rows<T>,
    pub count: usize,
    pub step: usize,
}

impl<T> Terms<T> {
    pub fn one(first: Rows<T>) -> Self {
        Self { first, count: 1, step: 0 }
    }
}

/// Writes a part of the output, for inputs of type `T`. Each element is rounded once.
pub(crate) unsafe fn finish<V: Vector, T: Element<V>>(product: &Product, part: &Part, terms: Terms<V::Scalar>)
where
    V::Scalar: Element<V>,
{
    // SAFETY: passed on to the caller, and the type is the output's.
    unsafe {
        if product.output == product.input {
            write::<V, T>(product, part, terms);
        } else {
            write::<V, V::Scalar>(product, part, terms);
        }
    }
}

unsafe fn write<V: Vector, U: Element<V>>(product: &Product, part: &Part, terms: Terms<V::Scalar>) {
    let (Product { c, bias, .. }, [alpha, beta]) = (*product, product.factors());
    let place = |matrix: Matrix| Place {
        rows: Rows {
            start: matrix.at(part.batch, part.rows.start, part.columns.start),
            step: matrix.row_step,
        },
        step: matrix.column_step,
    };
    let output = Output::<V, U> {
        terms,
        c: place(c),
        bias: bias.map(place),
        alpha,
        beta: (product.beta != 0.0).then_some(beta),
    };
    let sizes = [part.rows.len(), part.columns.len()];
    let is_plain = terms.count == 1 && c.column_step == 1 && bias.is_none_or(|bias| bias.column_step == 1);
    // SAFETY: passed on to the caller.
    unsafe {
        V::enabled(
            #[inline(always)]
            move || {
                if !is_plain {
                    return output.write_all(sizes);
                }
                // Constants let the compiler drop the rare cases from the loops of the usual ones.
                let (terms, c) = (Terms::one(terms.first), Place { step: 1, ..output.c });
                let bias = output.bias.map(|bias| Place { step: 1, ..bias });
                match (bias, output.beta) {
                    (None, None) => Output { terms, c, bias: None, beta: None, ..output }.write_all(sizes),
                    _ => Output { terms, c, bias, ..output }.write_all(sizes),
                }
            },
        );
    }
}

/// Rows whose elements are `step` apart.
#[derive(Clone, Copy)]
struct Place<U> {
    rows: Rows<U>,
    step: usize,
}

impl<U> Place<U> {
    #[inline(always)]
    fn address(&self, row: usize, column: usize) -> *mut U {
        self.rows.address(row, column * self.step)
    }
}

struct Output<V: Vector, U> {
    terms: Terms<V::Scalar>,
    c: Place<U>,
    bias: Option<Place<U>>,
    alpha: V::Scalar,
    beta: Option<V::Scalar>,
}

impl<V: Vector, U: Element<V>> Output<V, U> {
    #[inline(always)]
    unsafe fn write_all(self, [rows, columns]: [usize; 2]) {
        let (vectors, rest) = (columns / V::LANES, columns % V::LANES);
        // SAFETY: passed on to the caller.
        unsafe {
            // Row by row, each load of the output would wait for the masked store before it, which it overlaps.
            if rest > 0 {
                for row in 0..rows {
                    self.write(row, vectors * V::LANES, rest);
                }
            }
            for row in 0..rows {
                for vector in 0..vectors {
                    self.write(row, vector * V::LANES, V::LANES);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn write(&self, row: usize, column: usize, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            let (first, one) = (self.terms.first.address(row, column), V::splat(Scalar::from_f64(1.0)));
            let mut sum = V::load(first);
            for term in 1..self.terms.count {
                sum = V::load(first.add(term * self.terms.step)).mul_add(one, sum);
            }
            let output = self.c.address(row, column);
            let mut rest = match self.bias {
                Some(bias) => U::load_spaced(bias.address(row, column), bias.step, count),
                None => V::zero(),
            };
            if let Some(beta) = self.beta {
                rest = U::load_spaced(output, self.c.step, count).mul_add(V::splat(beta), rest);
            }
            U::store_spaced(sum.mul_add(V::splat(self.alpha), rest), output, self.c.step, count);
        }
    }
}

//! From sums to the output.

use crate::element::Element;
use crate::kernel::Rows;
use crate::product::Product;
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
    // SAFETY: passed on to the caller.
    unsafe {
        V::enabled(
            #[inline(always)]
            || {
                let (Product { c, bias, alpha, beta, .. }, width) = (*product, part.columns.len());
                let bias_step = bias.map_or(1, |bias| bias.column_step);
                let is_plain = c.column_step == 1 && bias_step == 1 && terms.count == 1;
                let plain_vectors = if is_plain { width / V::LANES } else { 0 };
                for (index, number) in part.rows.clone().enumerate() {
                    let row = Row::<V, U> {
                        terms: Terms { first: terms.first.at(index, 0), ..terms },
                        output: c.at(part.batch, number, part.columns.start),
                        output_step: c.column_step,
                        bias: bias.map(|bias| bias.at(0, number, part.columns.start)),
                        bias_step,
                        alpha: Scalar::from_f64(alpha),
                        beta: (beta != 0.0).then(|| Scalar::from_f64(beta)),
                    };
                    // Constants for the usual case let the compiler drop the others from its loop.
                    let plain =
                        Row { terms: Terms::one(row.terms.first), output_step: 1, bias_step: 1, ..row };
                    for vector in 0..plain_vectors {
                        plain.write(vector * V::LANES, V::LANES);
                    }
                    for vector in plain_vectors..width.div_ceil(V::LANES) {
                        row.write(vector * V::LANES, width - vector * V::LANES);
                    }
                }
            },
        );
    }
}

/// One row of a part.
struct Row<V: Vector, U> {
    terms: Terms<V::Scalar>,
    output: *mut U,
    output_step: usize,
    bias: Option<*mut U>,
    bias_step: usize,
    alpha: V::Scalar,
    beta: Option<V::Scalar>,
}

impl<V: Vector, U: Element<V>> Row<V, U> {
    /// Writes up to `count` elements.
    #[inline(always)]
    unsafe fn write(&self, column: usize, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            let (first, one) = (self.terms.first.address(0, column), V::splat(Scalar::from_f64(1.0)));
            let mut sum = V::load(first);
            for term in 1..self.terms.count {
                sum = V::load(first.add(term * self.terms.step)).mul_add(one, sum);
            }
            let output = self.output.add(column * self.output_step);
            let mut rest = match self.bias {
                Some(bias) => U::load_spaced(bias.add(column * self.bias_step), self.bias_step, count),
                None => V::zero(),
            };
            if let Some(beta) = self.beta {
                rest = U::load_spaced(output, self.output_step, count).mul_add(V::splat(beta), rest);
            }
            U::store_spaced(sum.mul_add(V::splat(self.alpha), rest), output, self.output_step, count);
        }
    }
}

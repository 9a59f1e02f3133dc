//! Checking an operand's layout against its buffer.

use crate::driver::Matrix;
use crate::{Error, Result};

/// Checks that the batch lies within `len` elements, and gives the number from its first to its last.
pub(super) fn check_fits(name: &str, matrix: &Matrix, batches: usize, len: usize) -> Result<usize> {
    let Matrix { rows, columns, leading_dimension, stride, .. } = *matrix;
    if leading_dimension < columns {
        return Err(Error::invalid(format!(
            "the leading dimension of {name} is {leading_dimension}, but its stored rows have {columns} elements"
        )));
    }
    if rows == 0 || columns == 0 || batches == 0 {
        return Ok(0);
    }
    let before_last = |count: usize, step: usize| (count as u128 - 1) * step as u128;
    let span =
        (before_last(rows, leading_dimension) + columns as u128).saturating_add(before_last(batches, stride));
    if span > len as u128 {
        let batch = if batches > 1 {
            format!(", in a batch of {batches} with stride {stride}")
        } else {
            String::new()
        };
        return Err(Error::invalid(format!(
            "{name} has {len} elements but needs {span}: it is stored as {rows} × {columns} with leading dimension \
             {leading_dimension}{batch}"
        )));
    }
    Ok(span as usize)
}

/// Checks that no two matrices of the output, which fits in `span` elements, share one.
pub(super) fn check_apart(matrix: &Matrix, batches: usize, span: usize) -> Result<()> {
    let Matrix { rows, columns, leading_dimension, stride, .. } = *matrix;
    if span == 0 {
        return Ok(());
    }
    // Only the distance between two matrices matters. Within one's reach, the other must start in a gap, and fit.
    let reach = (rows - 1) * leading_dimension + columns;
    let mut distances = (1..batches).map(|apart| apart * stride).take_while(|&distance| distance < reach);
    if distances
        .all(|distance| (columns..=leading_dimension - columns).contains(&(distance % leading_dimension)))
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the matrices of c overlap: they are {rows} × {columns} with leading dimension {leading_dimension} and \
         stride {stride}"
    )))
}

/// Whether an output that passed both checks has every element of its span.
pub(super) fn is_dense(matrix: &Matrix, batches: usize, span: usize) -> bool {
    span == 0 || batches * matrix.rows * matrix.columns == span
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn matrix(rows: usize, columns: usize, leading_dimension: usize, stride: usize) -> Matrix {
        Matrix { address: 0, rows, columns, leading_dimension, stride, transposed: false }
    }

    #[test]
    fn the_checks_agree_with_listing_every_element_of_small_layouts() {
        for code in 0..4 * 4 * 4 * 8 * 32 {
            let (batches, rows, columns) = (code % 4 + 1, code / 4 % 4 + 1, code / 16 % 4 + 1);
            let (leading, stride) = (columns + code / 64 % 8, code / 512);
            let place = |at| at / (rows * columns) * stride + at / columns % rows * leading + at % columns;
            let count = batches * rows * columns;
            let places: BTreeSet<usize> = (0..count).map(place).collect();
            let (layout, span) = (matrix(rows, columns, leading, stride), places.last().unwrap() + 1);
            assert_eq!(check_fits("c", &layout, batches, span).unwrap(), span);
            assert!(check_fits("c", &layout, batches, span - 1).is_err());
            let is_apart = places.len() == count;
            assert_eq!(check_apart(&layout, batches, span).is_ok(), is_apart, "{batches} of {layout:?}");
            assert!(!is_apart || is_dense(&layout, batches, span) == (places.len() == span));
        }
    }

    #[test]
    fn the_largest_layouts_do_not_wrap_around() {
        let most = usize::MAX;
        for layout in [matrix(most, most, most, most), matrix(2, 1, most, 0), matrix(1, 1, 1, most / 2 + 1)] {
            assert!(check_fits("a", &layout, most, most).is_err(), "{layout:?}");
        }
    }
}

//! Checking an epilogue's operand against its product.

use super::operand::is_dense;
use crate::driver::{Epilogue, Gemm};
use crate::memory::{View, ViewMut};
use crate::order::Access;
use crate::{Device, Error, Result};

/// Adds `epilogue` to a product whose output spans `span` elements, and gives the use of its operand.
pub(super) fn bind<'a, U>(
    epilogue: Epilogue<View<'a, U>, ViewMut<'a, U>>,
    gemm: &mut Gemm,
    span: usize,
    device: Device,
) -> Result<Access<'a>> {
    let fit = |operand: View<'_, U>, len| {
        device.own("the epilogue's operand", operand.device())?;
        let short = |_| Error::LengthMismatch { expected: len, found: operand.len };
        operand.slice(..len).map(|used| used.extent()).map_err(short)
    };
    let write = |operand: ViewMut<'a, U>, len, is_whole| -> Result<Access<'a>> {
        let written = fit((&operand).into(), len)?;
        Ok(if is_whole { Access::Replace } else { Access::Write }(operand.allocation, written))
    };
    let (bound, access) = match epilogue {
        Epilogue::Gelu => (Epilogue::Gelu, Access::None),
        Epilogue::GeluKeeping(kept) => {
            (Epilogue::GeluKeeping(kept.address), write(kept, span, is_dense(&gemm.c, gemm.batches, span))?)
        }
        Epilogue::GeluGradient(kept) => {
            (Epilogue::GeluGradient(kept.address), Access::Read(kept.allocation, fit(kept, span)?))
        }
        Epilogue::SumOfA(sums) => (Epilogue::SumOfA(sums.address), write(sums, gemm.c.rows, true)?),
        Epilogue::SumOfB(sums) => (Epilogue::SumOfB(sums.address), write(sums, gemm.c.columns, true)?),
    };
    gemm.epilogue = Some(bound);
    Ok(access)
}

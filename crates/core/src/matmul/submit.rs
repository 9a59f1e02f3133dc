//! Queueing a product that has been checked, as calls that every library takes.

use bytemuck::Pod;

use super::handles::{Handle, handle};
use crate::driver::{Gemm, Matrix};
use crate::memory::{Buffer, View, ViewMut};
use crate::order::Access;
use crate::stream::{Stream, Work};
use crate::{Error, Result};

const WORKSPACE_ALIGNMENT: usize = 256;

/// How a product uses its buffers.
pub(super) struct Operands<'a> {
    pub(super) a: Access<'a>,
    pub(super) b: Access<'a>,
    pub(super) bias: Access<'a>,
    /// The epilogue's.
    pub(super) auxiliary: Access<'a>,
    pub(super) c: Access<'a>,
}

impl Operands<'_> {
    /// `one` is that number in the output's type. It gives `false` for an epilogue that the library lacks.
    pub(super) fn submit<U: Pod>(self, gemm: Gemm, one: U, stream: &Stream) -> Result<bool> {
        let open = stream.open();
        open.check()?;
        let blas = open.driver.blas().ok_or_else(|| open.device.unsupported("matrix products"))?;
        let [m, n, k] = gemm.sizes();
        if m == 0 || n == 0 || gemm.batches == 0 {
            return Ok(gemm.epilogue.is_none());
        }
        let handle = handle(blas, stream)?;
        let prepare = |gemm: Gemm| open.call(|_| handle.prepare(&gemm)).map(|bytes| (gemm, bytes));
        let has_terms = k > 0 && gemm.alpha != 0.0;
        if gemm.epilogue.is_some() && !(has_terms && gemm.batches == 1 && handle.has_epilogues()) {
            return Ok(false);
        }
        if has_terms {
            match prepare(gemm) {
                Err(Error::Unsupported { .. }) if gemm.epilogue.is_some() => return Ok(false),
                Err(Error::Unsupported { .. }) if gemm.bias.is_some() => {}
                prepared => return self.run(handle, &[prepared?], Access::None, stream).map(|()| true),
            }
        }
        let terms = has_terms.then(|| prepare(Gemm { bias: None, beta: 1.0, ..gemm })).transpose()?;
        // A column of ones times the bias, or times a row of zeros, does all but add the terms.
        let mut constants = Buffer::<U>::new(m + n, stream)?;
        let zeros = constants.address + (m * size_of::<U>()) as u64;
        let (a, b) = (dense(constants.address, m, 1), dense(gemm.bias.unwrap_or(zeros), 1, n));
        let start = prepare(Gemm { a, b, bias: None, input: gemm.output, alpha: 1.0, tf32: false, ..gemm })?;
        constants.slice_mut(..m)?.fill(one, stream)?;
        constants.slice_mut(m..)?.fill(U::zeroed(), stream)?;
        let steps: Vec<_> = [start].into_iter().chain(terms).collect();
        let read = if has_terms { self } else { Self { a: Access::None, b: Access::None, ..self } };
        read.run(handle, &steps, View::from(&constants).read(), stream).map(|()| true)
    }

    /// Queues prepared products, each with the bytes of workspace that it needs, as one operation.
    fn run(
        self,
        handle: Handle,
        steps: &[(Gemm, usize)],
        constants: Access<'_>,
        stream: &Stream,
    ) -> Result<()> {
        // As any temporary, it comes from this stream's cache or stays with the graph, and no other work has it meanwhile.
        let bytes = steps.iter().map(|step| step.1).max().filter(|&bytes| bytes > 0);
        let allocate = |bytes: usize| Buffer::<u8>::new(bytes.saturating_add(WORKSPACE_ALIGNMENT), stream);
        let mut workspace = bytes.map(allocate).transpose()?;
        let address = workspace.as_ref().map_or(0, Buffer::raw).next_multiple_of(WORKSPACE_ALIGNMENT as u64);
        let workspace =
            workspace.as_mut().map_or(Access::None, |buffer| ViewMut::from(buffer).into_overwrite());
        let accesses = [self.a, self.b, self.bias, self.auxiliary, self.c, constants, workspace];
        let name =
            stream.open().settings.trace.as_ref().zip(steps.last()).map(|(_, (gemm, _))| describe(gemm));
        stream.submit(Work::Device(name.as_deref().unwrap_or("product")), &accesses, |raw| {
            steps.iter().try_for_each(|(gemm, bytes)| {
                // SAFETY: it was prepared, its operands lie in their buffers, and the histories keep all allocated.
                stream
                    .open()
                    .call(|_| unsafe { handle.multiply(raw, gemm, address..address + *bytes as u64) })
            })
        })
    }
}

/// A product's name in the timeline, such as `product 8 × (64 × 32)(32 × 16) bf16 → f32`.
fn describe(gemm: &Gemm) -> String {
    let ([m, n, k], Gemm { input, output, batches, .. }) = (gemm.sizes(), gemm);
    let batch = if *batches > 1 { format!("{batches} × ") } else { String::new() };
    format!("product {batch}({m} × {k})({k} × {n}) {input} → {output}")
}

/// One matrix for the whole batch.
fn dense(address: u64, rows: usize, columns: usize) -> Matrix {
    Matrix { address, rows, columns, leading_dimension: columns, stride: 0, transposed: false }
}

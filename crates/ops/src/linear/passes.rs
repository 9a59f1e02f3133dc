//! The second passes. Each is made ready before its product is queued, so that a failure changes nothing.

use std::marker::PhantomData;

use anyaccel_core::driver::DataType;
use anyaccel_core::{Buffer, Device, Grid, Kernel, Optional, Result, Stream, View, ViewMut};

use super::Activation;
use crate::Float;
use crate::convert::on_host;
use crate::kernels::{Kernels, program, tiles};

/// An activation, or the product with its derivative.
pub(super) struct Elementwise<T>(&'static Kernel, PhantomData<T>);

impl<T: Float> Elementwise<T> {
    pub(super) fn activate(activation: Activation, device: Device) -> Result<Self> {
        Self::load("activate", activation, device)
    }

    pub(super) fn differentiate(activation: Activation, device: Device) -> Result<Self> {
        Self::load("differentiate", activation, device)
    }

    fn load(name: &'static str, activation: Activation, device: Device) -> Result<Self> {
        static KERNELS: Kernels<(DataType, Activation, &str)> = Kernels::new();
        let kernel = KERNELS.get(device, (T::TYPE, activation, name), || {
            let program = program("activation.cu", include_str!("activation.cu")).define("Real", T::C_NAME);
            Kernel::from_source(&program.define("Activation", format!("{activation:?}")), name, device)
        })?;
        Ok(Self(kernel, PhantomData))
    }

    /// Works on the first `len` elements. With no `before`, an activation is applied in place.
    pub(super) fn run(
        self,
        before: Option<View<'_, T>>,
        mut output: ViewMut<'_, T>,
        len: usize,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let before = before.map(|before| before.slice(..len)).transpose()?;
        let arguments = (Optional(before), output.slice_mut(..len)?, len as u64);
        // SAFETY: the kernel takes these arguments, and stays below `len`.
        unsafe { self.0.launch(tiles(len, size_of::<T>()), arguments, stream) }
    }
}

/// The rows that one block sums, unless there are so few that one pass does, or very many.
const BAND: usize = 512;
const MOST_BANDS: usize = 2 * BAND;

/// Sums a matrix's rows: in bands, and then those sums. The order depends on the shape alone.
pub(super) struct ColumnSums<T> {
    shape: [usize; 2],
    kernel: &'static Kernel,
    /// The bands' sums, and the kernel that joins them.
    bands: Option<(Buffer<f32>, &'static Kernel)>,
    elements: PhantomData<T>,
}

impl<T: Float> ColumnSums<T> {
    pub(super) fn new(
        shape @ [rows, columns]: [usize; 2],
        device: Device,
        scratch: impl FnOnce(usize) -> Result<Buffer<f32>>,
    ) -> Result<Self> {
        let mut bands = None;
        if rows > 2 * BAND {
            bands =
                Some((scratch(rows.div_ceil(BAND).min(MOST_BANDS) * columns)?, sum_kernel::<f32>(device)?));
        }
        Ok(Self { shape, kernel: sum_kernel::<T>(device)?, bands, elements: PhantomData })
    }

    pub(super) fn run(
        self,
        matrix: View<'_, T>,
        mut sums: ViewMut<'_, f32>,
        adds: bool,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let [rows, columns] = self.shape;
        if columns == 0 {
            return Ok(());
        }
        let (matrix, sums) = (matrix.slice(..rows * columns)?, sums.slice_mut(..columns)?);
        let Some((mut bands, join)) = self.bands else {
            return sum_bands(self.kernel, matrix, sums, columns, adds, stream);
        };
        sum_bands(self.kernel, matrix, (&mut bands).into(), columns, false, stream)?;
        sum_bands::<f32>(join, (&bands).into(), sums, columns, adds, stream)
    }
}

fn sum_kernel<T: Float>(device: Device) -> Result<&'static Kernel> {
    static KERNELS: Kernels<DataType> = Kernels::new();
    KERNELS.get(device, T::TYPE, || {
        let program = program("sums.cu", include_str!("sums.cu")).define("Real", T::C_NAME);
        Kernel::new(&program, "sum_bands", sum_on_host::<T>, device)
    })
}

/// Gives each row of `sums` the sum of one band of the rows of `matrix`. Both are whole rows of `columns`.
fn sum_bands<T: Float>(
    kernel: &Kernel,
    matrix: View<'_, T>,
    sums: ViewMut<'_, f32>,
    columns: usize,
    adds: bool,
    stream: Option<&Stream>,
) -> Result<()> {
    let (rows, bands) = (matrix.len() / columns, sums.len() / columns);
    let grid = Grid::new([columns.div_ceil(128 / size_of::<T>()), bands], [8, 32]);
    let arguments = (matrix, sums, rows as u64, columns as u64, rows.div_ceil(bands) as u64, u32::from(adds));
    // SAFETY: the kernel takes these arguments in such blocks, and stays within `rows`, `columns` and its band.
    unsafe { kernel.launch(grid, arguments, stream) }
}

fn sum_on_host<T: Float>(matrix: &[T], sums: &mut [f32], _rows: u64, columns: u64, band: u64, adds: u32) {
    let (mut rows, mut widened) = (matrix.chunks(columns as usize), vec![0.0f32; columns as usize]);
    if adds == 0 {
        sums.fill(0.0);
    }
    for sums in sums.chunks_mut(columns as usize) {
        for row in rows.by_ref().take(band as usize) {
            on_host(row, &mut widened);
            for (sum, term) in sums.iter_mut().zip(&widened) {
                *sum += term;
            }
        }
    }
}

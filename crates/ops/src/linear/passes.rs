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

/// Sums the rows of each of some matrices: in bands, and then those sums. The order depends on the shape alone.
pub(super) struct ColumnSums<T> {
    /// The matrices, and the rows and the columns of each.
    shape: [usize; 3],
    kernel: &'static Kernel,
    /// The bands' sums, and the kernel that joins them.
    bands: Option<(Buffer<f32>, &'static Kernel)>,
    elements: PhantomData<T>,
}

impl<T: Float> ColumnSums<T> {
    pub(super) fn new(
        shape @ [count, rows, columns]: [usize; 3],
        device: Device,
        scratch: impl FnOnce(usize) -> Result<Buffer<f32>>,
    ) -> Result<Self> {
        let mut bands = None;
        if rows > 2 * BAND {
            bands = Some((scratch(count * bands_of(rows) * columns)?, sum_kernel::<f32>(device)?));
        }
        Ok(Self { shape, kernel: sum_kernel::<T>(device)?, bands, elements: PhantomData })
    }

    /// The matrices' sums are `stride` apart, and the last one's end `sums`.
    pub(super) fn run(
        self,
        matrices: View<'_, T>,
        (sums, stride): (ViewMut<'_, f32>, usize),
        adds: bool,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let shape @ [count, rows, columns] = self.shape;
        if columns == 0 {
            return Ok(());
        }
        let matrices = matrices.slice(..count * rows * columns)?;
        let Some((mut of_bands, join)) = self.bands else {
            return sum_bands(self.kernel, (matrices, shape), 1, (sums, stride), adds, stream);
        };
        let bands = bands_of(rows);
        sum_bands(
            self.kernel,
            (matrices, shape),
            bands,
            ((&mut of_bands).into(), bands * columns),
            false,
            stream,
        )?;
        sum_bands::<f32>(join, ((&of_bands).into(), [count, bands, columns]), 1, (sums, stride), adds, stream)
    }
}

fn bands_of(rows: usize) -> usize {
    rows.div_ceil(BAND).min(MOST_BANDS)
}

fn sum_kernel<T: Float>(device: Device) -> Result<&'static Kernel> {
    static KERNELS: Kernels<DataType> = Kernels::new();
    KERNELS.get(device, T::TYPE, || {
        let program = program("sums.cu", include_str!("sums.cu")).define("Real", T::C_NAME);
        Kernel::new(&program, "sum_bands", sum_on_host::<T>, device)
    })
}

/// Cuts each matrix into `bands` bands of rows, and gives each band a row of sums. The matrices' sums are `stride` apart.
fn sum_bands<T: Float>(
    kernel: &Kernel,
    (matrices, [count, rows, columns]): (View<'_, T>, [usize; 3]),
    bands: usize,
    (sums, stride): (ViewMut<'_, f32>, usize),
    adds: bool,
    stream: Option<&Stream>,
) -> Result<()> {
    let grid = Grid::new([columns.div_ceil(128 / size_of::<T>()), bands, count], [8, 32]);
    let arguments =
        (matrices, sums, rows as u64, columns as u64, stride as u64, bands as u32, u32::from(adds));
    // SAFETY: the kernel takes these arguments in such blocks, and stays within its matrix and its row of sums.
    unsafe { kernel.launch(grid, arguments, stream) }
}

fn sum_on_host<T: Float>(
    matrices: &[T],
    sums: &mut [f32],
    rows: u64,
    columns: u64,
    stride: u64,
    bands: u32,
    adds: u32,
) {
    let (rows, columns, bands) = (rows as usize, columns as usize, bands as usize);
    let mut widened = vec![0.0f32; columns];
    for (nth, sums) in sums.chunks_mut(stride as usize).enumerate() {
        let mut own_rows = matrices[nth * rows * columns..].chunks(columns).take(rows);
        for sums in sums.chunks_mut(columns).take(bands) {
            if adds == 0 {
                sums.fill(0.0);
            }
            for row in own_rows.by_ref().take(rows.div_ceil(bands)) {
                on_host(row, &mut widened);
                for (sum, term) in sums.iter_mut().zip(&widened) {
                    *sum += term;
                }
            }
        }
    }
}

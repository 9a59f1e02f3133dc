//! Multiplies anyaccel's buffers with cuBLAS, on anyaccel's stream, and checks the product against the CPU's.

use std::error::Error;
use std::process::ExitCode;

use anyaccel::{Buffer, DeviceManager, Priority, Stream};
use cudarc::cublas::{result, sys};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROWS: usize = 384;
const INNER: usize = 512;
const COLUMNS: usize = 256;

/// A cuBLAS handle that works on one stream.
struct Blas {
    handle: sys::cublasHandle_t,
    stream: Stream,
}

impl Blas {
    fn new(stream: Stream) -> Result<Self> {
        // cudarc panics on a missing library, so ask first.
        // SAFETY: loading cuBLAS runs only its own initializers.
        if !unsafe { sys::is_culib_present() } {
            return Err(
                "cuBLAS was not found; install it, and put the folder of libcublas.so in LD_LIBRARY_PATH"
                    .into(),
            );
        }
        // A handle belongs to the device that is current, and within `lend` that is the stream's.
        let handle = stream.lend((), |_, []| result::create_handle())?;
        Ok(Self { handle: handle.map_err(|status| format!("cuBLAS did not start: {status}"))?, stream })
    }

    /// Queues `c = a * b`, for matrices that are stored by rows.
    fn multiply(&mut self, a: &Buffer<f32>, b: &Buffer<f32>, c: &mut Buffer<f32>) -> Result<()> {
        if [a.len(), b.len(), c.len()] != [ROWS * INNER, INNER * COLUMNS, ROWS * COLUMNS] {
            return Err("the matrices have the wrong sizes".into());
        }
        let (m, k, n, plain) =
            (ROWS as i32, INNER as i32, COLUMNS as i32, sys::cublasOperation_t::CUBLAS_OP_N);
        let queued = self.stream.lend((a, b, c), |stream, [a, b, c]| {
            let (a, b, c) = (a as *const f32, b as *const f32, c as *mut f32);
            // SAFETY: the sizes were checked above, only `c` is written, and the work goes on the lent stream.
            unsafe {
                result::set_stream(self.handle, stream.as_ptr())?;
                // cuBLAS stores by columns, so it is asked for the transpose.
                result::sgemm(self.handle, plain, plain, n, m, k, &1.0, b, n, a, k, &0.0, c, n)
            }
        })?;
        Ok(queued.map_err(|status| format!("cuBLAS did not multiply: {status}"))?)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle came from `create_handle`, and is destroyed only here.
        let _ = self.stream.lend((), |_, []| unsafe { result::destroy_handle(self.handle) });
    }
}

/// Small whole numbers, so that the product is exact in any order of summing.
fn matrix(len: usize, period: usize) -> Vec<f32> {
    (0..len).map(|index| (index * index % period) as f32 - (period / 2) as f32).collect()
}

fn run() -> Result<()> {
    let manager = anyaccel::manager_for("cuda")?;
    let device = manager.assigned_device()?;
    let copies = manager.create_stream(device, Priority::NORMAL)?;
    let mut blas = Blas::new(manager.create_stream(device, Priority::HIGH)?)?;

    // Two streams and no event: cuBLAS waits for the uploads, and the download waits for cuBLAS.
    let (a, b) = (matrix(ROWS * INNER, 23), matrix(INNER * COLUMNS, 19));
    let mut product = Buffer::zeroed(ROWS * COLUMNS, &copies)?;
    blas.multiply(&Buffer::from_slice(&a, &copies)?, &Buffer::from_slice(&b, &copies)?, &mut product)?;

    for (index, found) in product.to_vec(&copies)?.into_iter().enumerate() {
        let (row, column) = (index / COLUMNS, index % COLUMNS);
        let expected: f32 = (0..INNER).map(|k| a[row * INNER + k] * b[k * COLUMNS + column]).sum();
        if found != expected {
            return Err(
                format!("row {row}, column {column}: cuBLAS gave {found}, and the CPU {expected}").into()
            );
        }
    }
    println!(
        "cuBLAS on {device} ({}) matches the CPU in all {} elements",
        device.info()?.name,
        product.len()
    );
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

//! anyaccel and its peers. Each gives the seconds of one product, as the mean of some in a row.

use std::error::Error;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyaccel::driver::Kind;
use anyaccel::{Buffer, Device, DeviceManager, Graph, MatMulElement, Pod, Priority, Stream, Wait};

use crate::shapes::Shape;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub trait Side {
    /// Makes ready to run `repeats` products of this shape at each call of [`time`](Self::time).
    fn prepare(&mut self, shape: &Shape, repeats: usize) -> Result<()>;
    fn time(&mut self) -> Result<f64>;
}

/// Uniform from -1 to 1 on every side, since a processor's clock depends on its data.
fn random<T: Copy>(len: usize, convert: fn(f32) -> T) -> Vec<T> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..len).map(|_| convert(2.0 * random.f32() - 1.0)).collect()
}

pub struct Anyaccel<T> {
    stream: Stream,
    /// Every input repeats this.
    block: Buffer<T>,
    prepared: Option<(Graph, usize)>,
}

impl<T: MatMulElement + MatMulElement<f32>> Anyaccel<T> {
    pub fn new(device: Device, convert: fn(f32) -> T) -> Result<Self> {
        Ok(Self {
            stream: device.manager().create_stream(device, Priority::NORMAL)?,
            block: Buffer::from_slice(&random(1 << 20, convert), device)?,
            prepared: None,
        })
    }

    fn capture<U: Pod>(&self, shape: &Shape, repeats: usize) -> anyaccel::Result<Graph>
    where
        T: MatMulElement<U>,
    {
        let [a, b, c] = shape.strides().map(|each| each * shape.batches);
        let (a, b, stream) = (self.filled(a)?, self.filled(b)?, &self.stream);
        let (bias, mut c) = (Buffer::<U>::zeroed(shape.sizes[1], stream)?, Buffer::<U>::zeroed(c, stream)?);
        let mut run = || match shape.has_bias {
            true => shape.product().run_with_bias(&a, &b, &bias, &mut c, stream),
            false => shape.product().run(&a, &b, &mut c, stream),
        };
        Graph::capture(stream, || (0..repeats).try_for_each(|_| run()))
    }

    fn filled(&self, len: usize) -> anyaccel::Result<Buffer<T>> {
        let (block, mut buffer) = (&self.block, Buffer::new(len, &self.stream)?);
        for start in (0..len).step_by(block.len()) {
            let part = block.slice(..block.len().min(len - start))?;
            buffer.slice_mut(start..start + part.len())?.copy_from(part, &self.stream)?;
        }
        Ok(buffer)
    }

    /// The host's seconds to queue a small product, outside a graph.
    pub fn call_time(&self) -> Result<f64> {
        let (a, mut c) = (self.filled(64 * 64)?, self.filled(64 * 64)?);
        let mut round = || -> anyaccel::Result<f64> {
            self.stream.synchronize()?;
            let start = Instant::now();
            (0..200).try_for_each(|_| {
                anyaccel::MatMul::new(64, 64, 64).run::<T, T>(&a, &a, &mut c, &self.stream)
            })?;
            Ok(start.elapsed().as_secs_f64() / 200.0)
        };
        Ok(crate::median((0..9).map(|_| round()).collect::<anyaccel::Result<_>>()?))
    }
}

impl<T: MatMulElement + MatMulElement<f32>> Side for Anyaccel<T> {
    fn prepare(&mut self, shape: &Shape, repeats: usize) -> Result<()> {
        self.prepared = None;
        let graph = if shape.is_wide {
            self.capture::<f32>(shape, repeats)
        } else {
            self.capture::<T>(shape, repeats)
        };
        self.prepared = Some((graph?, repeats));
        Ok(self.stream.synchronize()?)
    }

    fn time(&mut self) -> Result<f64> {
        let (graph, repeats) = self.prepared.as_mut().ok_or("no shape is prepared")?;
        let stream = &self.stream;
        if stream.device().manager().capabilities().kind != Kind::Cpu {
            // It hides the switch from the peer's context, and the host's time.
            graph.replay(stream)?;
        }
        let start = stream.record_timed()?;
        graph.replay(stream)?;
        let end = stream.record_timed()?;
        end.wait()?;
        Ok(end.elapsed_since(&start)?.as_secs_f64() / *repeats as f64)
    }
}

/// PyTorch, in a process that answers each line with one.
pub struct PyTorch {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl PyTorch {
    pub fn start() -> Result<Self> {
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("torch_products.py")]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = python.spawn().map_err(|cause| format!("cannot start python3: {cause}"))?;
        Ok(Self { answers: BufReader::new(process.stdout.take().ok_or("python3 has no output")?), process })
    }

    pub fn ask(&mut self, request: &serde_json::Value) -> Result<f64> {
        writeln!(self.process.stdin.as_ref().ok_or("python3 has no input")?, "{request}")?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        Ok(answer.trim().parse().map_err(|_| "PyTorch gave no answer")?)
    }
}

impl Drop for PyTorch {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.process.wait();
    }
}

impl Side for PyTorch {
    fn prepare(&mut self, shape: &Shape, repeats: usize) -> Result<()> {
        self.ask(&serde_json::json!({ "shape": shape, "repeats": repeats })).map(drop)
    }

    fn time(&mut self) -> Result<f64> {
        self.ask(&"time".into())
    }
}

/// The `gemm` crate on all cores, a matrix at a time.
#[derive(Default)]
pub struct Gemm {
    shape: Shape,
    repeats: usize,
    operands: [Vec<f32>; 3],
    bias: Vec<f32>,
}

impl Side for Gemm {
    fn prepare(&mut self, shape: &Shape, repeats: usize) -> Result<()> {
        let operands = shape.strides().map(|each| random(each * shape.batches, |value| value));
        *self = Self { shape: shape.clone(), repeats, operands, bias: vec![0.0; shape.sizes[1]] };
        Ok(())
    }

    fn time(&mut self) -> Result<f64> {
        let Shape { sizes: [m, n, k], transposed, has_bias, .. } = self.shape;
        let steps = |transposed, rows: usize, columns: usize| {
            if transposed { (rows as isize, 1) } else { (1, columns as isize) }
        };
        let (in_a, in_b, start) = (steps(transposed[0], m, k), steps(transposed[1], k, n), Instant::now());
        for _ in 0..self.repeats {
            let [a, b, c] = &mut self.operands;
            for ((a, b), c) in a.chunks(m * k).zip(b.chunks(k * n)).zip(c.chunks_mut(m * n)) {
                c.chunks_mut(n).filter(|_| has_bias).for_each(|row| row.copy_from_slice(&self.bias));
                let (a, b, c, all) = (a.as_ptr(), b.as_ptr(), c.as_mut_ptr(), gemm::Parallelism::Rayon(0));
                // SAFETY: each slice is one dense matrix of these sizes.
                unsafe {
                    gemm::gemm(
                        m, n, k, c, 1, n as isize, has_bias, a, in_a.0, in_a.1, b, in_b.0, in_b.1, 1.0, 1.0,
                        false, false, false, all,
                    );
                }
            }
        }
        Ok(start.elapsed().as_secs_f64() / self.repeats as f64)
    }
}

//! anyaccel and its peers. Each gives the seconds of one product, as the mean of some in a row.

use std::error::Error;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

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

type Queuer = Box<dyn FnMut() -> anyaccel::Result<()>>;

/// It replays a graph, and the device times that.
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
        let mut queue = self.queuer::<U>(shape)?;
        Graph::capture(&self.stream, || (0..repeats).try_for_each(|_| queue()))
    }

    /// A function that queues one product at each call.
    fn queuer<U: Pod>(&self, shape: &Shape) -> anyaccel::Result<Queuer>
    where
        T: MatMulElement<U>,
    {
        let ([a, b, c], stream) = (shape.strides().map(|each| each * shape.batches), self.stream.clone());
        let (a, all_b) = (self.filled(a)?, self.filled(b * shape.copies)?);
        let (bias, mut c) = (Buffer::<U>::zeroed(shape.sizes[1], &stream)?, Buffer::<U>::zeroed(c, &stream)?);
        let (product, has_bias, mut start) = (shape.product(), shape.has_bias, 0);
        Ok(Box::new(move || {
            start = (start + b) % all_b.len();
            match has_bias {
                true => product.run_with_bias(&a, all_b.slice(start..)?, &bias, &mut c, &stream),
                false => product.run(&a, all_b.slice(start..)?, &mut c, &stream),
            }
        }))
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
        // It hides the switch from the peer's context, and the host's time.
        graph.replay(stream)?;
        let start = stream.record_timed()?;
        graph.replay(stream)?;
        let end = stream.record_timed()?;
        end.wait()?;
        Ok(end.elapsed_since(&start)?.as_secs_f64() / *repeats as f64)
    }
}

/// anyaccel without a graph, timed by the host.
pub struct Eager<T> {
    inputs: Anyaccel<T>,
    prepared: Option<(Queuer, usize)>,
}

impl<T: MatMulElement + MatMulElement<f32>> Eager<T> {
    pub fn new(device: Device, convert: fn(f32) -> T) -> Result<Self> {
        Ok(Self { inputs: Anyaccel::new(device, convert)?, prepared: None })
    }
}

impl<T: MatMulElement + MatMulElement<f32>> Side for Eager<T> {
    fn prepare(&mut self, shape: &Shape, repeats: usize) -> Result<()> {
        self.prepared = None;
        let inputs = &self.inputs;
        let queue = if shape.is_wide { inputs.queuer::<f32>(shape) } else { inputs.queuer::<T>(shape) };
        self.prepared = Some((queue?, repeats));
        Ok(inputs.stream.synchronize()?)
    }

    fn time(&mut self) -> Result<f64> {
        let (queue, repeats) = self.prepared.as_mut().ok_or("no shape is prepared")?;
        let mut run = |count: usize| -> Result<f64> {
            let start = Instant::now();
            (0..count).try_for_each(|_| queue())?;
            self.inputs.stream.synchronize()?;
            Ok(start.elapsed().as_secs_f64())
        };
        // It wakes the threads.
        run((*repeats / 2).max(2))?;
        Ok(run(*repeats)? / *repeats as f64)
    }
}

/// PyTorch, in a process that answers each line with one.
pub struct PyTorch {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl PyTorch {
    /// `device` is `cuda` or `cpu`.
    pub fn start(device: &str) -> Result<Self> {
        let mut python = Command::new("python3");
        python
            .args(["-c", include_str!("torch_products.py"), device])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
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

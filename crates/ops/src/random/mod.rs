//! Random numbers from a seed and a counter.

use std::ops::Range;

use anyaccel_core::driver::DataType;
use anyaccel_core::{Buffer, Device, Error, Grid, Kernel, Optional, Place, Result, Stream, ViewMut};

use crate::element::sealed::{Element as _, Value};
use crate::kernels::{Kernels, program, tiles};
use crate::{Element, Float};

/// Names an endless array of random numbers. In [`Generator::HEADER`] it is `anyaccel::Draw`.
///
/// Element `i` is word `i % 4` of Philox4x32-10, with the key `seed` and the 128-bit counter `counter · 2⁶⁴ + i / 4`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Draw {
    /// Which sequence of draws it is from.
    pub seed: u64,
    /// How many draws came before it.
    pub counter: u64,
}

/// A sequence of [`Draw`]s, of which each fill takes one. The counter is on the device, so a replay draws new numbers.
///
/// A fill has the same bits on every backend, and a shorter one is the start of a longer one.
///
/// ```no_run
/// use anyaccel::ops::Generator;
/// use anyaccel::{Buffer, Requirements, bf16};
///
/// let device = anyaccel::select_device(None, Requirements::KERNELS)?;
/// let mut weights = Buffer::<bf16>::new(1024, device)?;
/// Generator::new(42, device)?.normal(&mut weights, 0.0, 0.02, None)?;
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Debug)]
pub struct Generator {
    next: Buffer<Draw>,
}

impl Generator {
    /// A header for [`Program::header`](anyaccel_core::Program::header). Its `anyaccel::Draw` has the methods
    /// `uint4 bits(group)`, `float4 uniform(group)` and `float4 normal(group)`, for the elements from `4 * group` on.
    pub const HEADER: &str = include_str!("../include/ops/random.h");

    /// Starts at the counter 0.
    pub fn new<'a>(seed: u64, place: impl Into<Place<'a>>) -> Result<Self> {
        Self::resume(Draw { seed, counter: 0 }, place)
    }

    /// Goes on from what [`state`](Self::state) gave, on any device.
    pub fn resume<'a>(state: Draw, place: impl Into<Place<'a>>) -> Result<Self> {
        Ok(Self { next: Buffer::from_slice(&[state], place)? })
    }

    /// Waits for the draws so far, and gives the next one.
    pub fn state<'s>(&self, stream: impl Into<Option<&'s Stream>>) -> Result<Draw> {
        Ok(self.next.to_vec(stream)?[0])
    }

    /// Takes a draw for your own kernels, whose parameter is a `const anyaccel::Draw*`. Each launch that is given it
    /// sees the same numbers, so a backward pass can make dropout's mask again.
    pub fn draw<'s>(&mut self, stream: impl Into<Option<&'s Stream>>) -> Result<Buffer<Draw>> {
        let (stream, device) = (stream.into(), self.next.device());
        let mut taken = Buffer::new(1, stream.map_or(device.into(), Place::from))?;
        self.advance::<u32>(Some(&mut taken), stream).map(|()| taken)
    }

    /// Fills `target` with random bits.
    pub fn bits<'t, 's>(
        &mut self,
        target: impl Into<ViewMut<'t, u32>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (target, stream) = (target.into(), stream.into());
        let (kernel, len) = (kernel::<u32>("bits", self.next.device())?, target.len());
        // SAFETY: the kernel takes these arguments, and stays below `len`.
        unsafe { kernel.launch(tiles(len, 4), (&self.next, target, len as u64), stream) }?;
        self.advance::<u32>(None, stream)
    }

    /// Fills `target` evenly from `range`, with 24 random bits each. None is outside it, even once rounded.
    pub fn uniform<'t, 's, T: Float>(
        &mut self,
        target: impl Into<ViewMut<'t, T>>,
        range: Range<f32>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (target, stream, width) = (target.into(), stream.into(), range.end - range.start);
        let (least, most) = (first_above::<T>(range.start.next_down()), -first_above::<T>(-range.end));
        let fits = [width, rounded::<T>(range.start), rounded::<T>(range.end)].map(f32::is_finite);
        if !(fits == [true; 3] && least <= most) {
            return Err(Error::invalid(format!(
                "cannot draw {} from {range:?}, which is empty or too wide",
                T::TYPE
            )));
        }
        let (kernel, len) = (kernel::<T>("uniform", self.next.device())?, target.len());
        let arguments = (&self.next, target, len as u64, range.start, width, least, most);
        // SAFETY: the kernel takes these arguments, and stays below `len`.
        unsafe { kernel.launch(tiles(len, 4), arguments, stream) }?;
        self.advance::<T>(None, stream)
    }

    /// Fills `target` from a normal distribution.
    pub fn normal<'t, 's, T: Float>(
        &mut self,
        target: impl Into<ViewMut<'t, T>>,
        mean: f32,
        deviation: f32,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        if !(mean.is_finite() && deviation.is_finite() && deviation >= 0.0) {
            return Err(Error::invalid(format!(
                "no distribution has the mean {mean} and the deviation {deviation}"
            )));
        }
        let (target, stream) = (target.into(), stream.into());
        let (kernel, len) = (kernel::<T>("normal", self.next.device())?, target.len());
        // SAFETY: the kernel takes these arguments, and stays below `len`.
        unsafe { kernel.launch(tiles(len, 4), (&self.next, target, len as u64, mean, deviation), stream) }?;
        self.advance::<T>(None, stream)
    }

    /// Uses the program for `T`, which a fill has just compiled.
    fn advance<T: Element>(
        &mut self,
        taken: Option<&mut Buffer<Draw>>,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let kernel = kernel::<T>("advance", self.next.device())?;
        // SAFETY: the kernel takes these arguments, each of one element.
        unsafe { kernel.launch(Grid::new([1], [1]), (&mut self.next, Optional(taken)), stream) }
    }
}

fn kernel<T: Element>(name: &'static str, device: Device) -> Result<&'static Kernel> {
    static KERNELS: Kernels<(DataType, &str)> = Kernels::new();
    KERNELS.get(device, (T::TYPE, name), || {
        Kernel::from_source(
            &program("fill.cu", include_str!("fill.cu"))
                .define("Element", T::C_NAME)
                .define("IS_FLOAT", T::TYPE != DataType::U32),
            name,
            device,
        )
    })
}

/// The least `T` that is greater than `bound`.
fn first_above<T: Float>(bound: f32) -> f32 {
    // The first step that rounds to more is less than a gap between two elements, so it skips none.
    let mut step = bound.next_up() - bound;
    while rounded::<T>(bound + step) <= bound && step.is_finite() {
        step *= 2.0;
    }
    rounded::<T>(bound + step)
}

fn rounded<T: Float>(value: f32) -> f32 {
    f32::from_value(T::from_value(Value::Single(value)).to_value())
}

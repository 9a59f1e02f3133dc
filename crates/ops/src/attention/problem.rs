//! A call whose extents have been checked, and the kernels that serve it.

use anyaccel_core::driver::DataType;
use anyaccel_core::{Device, DeviceManager, Error, Kernel, Optional, Program, Result, Stream, View, ViewMut};
use bytemuck::{Pod, Zeroable};

use super::layout::{Heads, Qkv, Strides, are_apart};
use super::{Attention, Backward};
use crate::Float;
use crate::kernels::{Kernels, program, starts_a_pack};

/// The elements that a thread moves at once. Rows of our own temporaries are whole packs.
pub(super) const PACK: usize = 8;
const MOST_HEADS: usize = 65_535;
const MOST_TOKENS: usize = 1 << 24;
const MOST_SIZE: usize = 1 << 14;
/// For all heads of all tokens.
const MOST_ROWS: u128 = 1 << 28;

/// The sizes, as `attention.h` has them.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Shape {
    pub batch: u32,
    pub queries: u32,
    pub keys: u32,
    pub heads: u32,
    pub key_heads: u32,
    pub size: u32,
    pub is_causal: u32,
    pub scale: f32,
}

impl Shape {
    /// The query heads that share a key head.
    pub fn group(&self) -> usize {
        (self.heads / self.key_heads) as usize
    }

    pub fn query_rows(&self) -> usize {
        self.batch as usize * self.heads as usize * self.queries as usize
    }

    /// A head's size in our own temporaries.
    pub fn width(&self) -> usize {
        (self.size as usize).next_multiple_of(PACK)
    }
}

/// [`Strides`], as `attention.h` has them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Steps([u64; 4]);

impl From<Heads> for Steps {
    fn from(Heads { strides, .. }: Heads) -> Self {
        Self([strides.start, strides.sequence, strides.token, strides.head].map(|step| step as u64))
    }
}

pub(super) struct Problem<'a> {
    pub shape: Shape,
    pub qkv: [Heads; 3],
    pub output: Heads,
    pub query_lengths: Optional<View<'a, u32>>,
    pub key_lengths: Optional<View<'a, u32>>,
    pub stream: Stream,
}

impl<'a> Problem<'a> {
    /// Checks that every head lies within its buffer.
    pub fn new<T>(
        attention: Attention<'a>,
        qkv: &Qkv<View<T>>,
        output: View<T>,
        stream: Option<&Stream>,
    ) -> Result<Self> {
        let Attention { batch, queries, keys, heads, key_heads, size, .. } = attention;
        let shape = shape_of(&attention)?;
        let strides = match (attention.strides, qkv) {
            (Some(strides), _) => strides,
            (None, Qkv::Apart(_)) => [(queries, heads), (keys, key_heads), (keys, key_heads)]
                .map(|(tokens, heads)| Strides::tokens_first(tokens, heads, size)),
            (None, Qkv::Packed(_)) if queries == keys => [0, heads, heads + key_heads].map(|before| {
                Strides { start: before * size, ..Strides::tokens_first(keys, heads + 2 * key_heads, size) }
            }),
            (None, Qkv::Packed(_)) => {
                return Err(Error::invalid(format!(
                    "one buffer cannot hold {queries} queries and {keys} keys token by token; give three, or strides"
                )));
            }
        };
        let of_queries = |strides| Heads { strides, batch, tokens: queries, heads, size };
        let of_keys = |strides| Heads { strides, batch, tokens: keys, heads: key_heads, size };
        let device = output.device();
        let problem = Self {
            shape,
            qkv: [of_queries(strides[0]), of_keys(strides[1]), of_keys(strides[2])],
            output: of_queries(
                attention.output_strides.unwrap_or(Strides::tokens_first(queries, heads, size)),
            ),
            query_lengths: Optional(attention.query_lengths),
            key_lengths: Optional(attention.key_lengths),
            stream: stream
                .map_or_else(|| device.manager().current_stream(device), |stream| Ok(stream.clone()))?,
        };
        problem.check_fits("the output", output, problem.output.end())?;
        for (index, name) in ["the queries", "the keys", "the values"].into_iter().enumerate() {
            problem.check_fits(name, *qkv.get(index), problem.qkv[index].end())?;
        }
        for (name, lengths) in
            [("the query lengths", attention.query_lengths), ("the key lengths", attention.key_lengths)]
        {
            lengths.map_or(Ok(()), |lengths| problem.check_fits(name, lengths, batch as u128))?;
        }
        Ok(problem)
    }

    pub fn check_output_is_apart(&self) -> Result<()> {
        check_apart("the output", &[self.output])
    }

    pub fn check_gradients<T>(&self, given: &Backward<T>, gradients: &Qkv<ViewMut<T>>) -> Result<()> {
        self.check_fits("the log sums", given.log_sums, self.shape.query_rows() as u128)?;
        self.check_fits("the output's gradient", given.output_gradient, self.output.end())?;
        let names = ["the queries' gradient", "the keys' gradient", "the values' gradient"];
        for (index, name) in names.into_iter().enumerate() {
            self.check_fits(name, gradients.get(index).into(), self.qkv[index].end())?;
            check_apart(name, &self.qkv[index..=index])?;
        }
        match gradients {
            Qkv::Packed(_) => check_apart("the packed gradients", &self.qkv),
            Qkv::Apart(_) => Ok(()),
        }
    }

    fn check_fits<T>(&self, name: &str, buffer: View<T>, needed: u128) -> Result<()> {
        let (theirs, ours, len) = (buffer.device(), self.device(), buffer.len());
        if theirs != ours {
            return Err(Error::invalid(format!(
                "attention runs on {ours}, but the buffer of {name} is on {theirs}"
            )));
        }
        if needed > len as u128 {
            let Shape { batch, queries, keys, heads, key_heads, size, .. } = self.shape;
            return Err(Error::invalid(format!(
                "the buffer of {name} has {len} elements but needs {needed}, for {batch} sequences of {queries} queries \
                 with {heads} heads and {keys} keys with {key_heads}, of size {size}"
            )));
        }
        Ok(())
    }

    /// All that the forward pass reads or writes.
    pub fn forward_tensors<'t, T>(
        &self,
        qkv: [View<'t, T>; 3],
        output: View<'t, T>,
    ) -> [(View<'t, T>, Heads); 4] {
        let [queries, keys, values] = [0, 1, 2].map(|index| (qkv[index], self.qkv[index]));
        [queries, keys, values, (output, self.output)]
    }

    /// The same for the backward pass, which has the gradient of each too.
    pub fn backward_tensors<'t, T>(
        &self,
        given: &Backward<'t, T>,
        gradients: &'t Qkv<ViewMut<T>>,
    ) -> Vec<(View<'t, T>, Heads)> {
        let of_gradients =
            self.forward_tensors([0, 1, 2].map(|index| gradients.get(index).into()), given.output_gradient);
        [self.forward_tensors(given.qkv, given.output), of_gradients].concat()
    }

    pub fn device(&self) -> Device {
        self.stream.device()
    }

    /// Whether a block is best as a single thread, whose loops the compiler vectorizes.
    pub fn is_on_cpu(&self) -> bool {
        self.device().manager().name() == "cpu"
    }

    /// Whether it is a card of NVIDIA's from Ampere on, whose matrix cores take both 16-bit types.
    pub fn is_on_ampere_or_later(&self) -> Result<bool> {
        Ok(self.device().manager().name() == "cuda" && self.device().properties()?.bf16)
    }

    /// The threads for a block that would use `wanted` on a GPU. The kernels are right for any number.
    pub fn threads(&self, wanted: usize) -> usize {
        if self.is_on_cpu() { 1 } else { wanted }
    }

    /// A kernel of `source`, for elements of `T` and this size of head.
    pub fn kernel<T: Float>(&self, source: Source, name: &'static str) -> Result<&'static Kernel> {
        static KERNELS: Kernels<(&str, [usize; 2], DataType, u32)> = Kernels::new();
        let (device, size) = (self.device(), self.shape.size);
        let load = || Kernel::from_source(&self.program::<T>(source), name, device);
        KERNELS.get(device, (name, source.team, T::TYPE, size), load)
    }

    pub fn program<T: Float>(&self, source: Source) -> Program {
        program(source.file, source.text)
            .header("attention.h", include_str!("attention.h"))
            .header("matrix_cores.h", include_str!("matrix_cores.h"))
            .header("warps.h", include_str!("warps.h"))
            .define("Real", T::C_NAME)
            .define("SIZE", self.shape.size)
            .define("LANES", source.team[0])
            .define("ROWS", source.team[1])
            .fast_math(true)
    }
}

/// A file of kernels.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub file: &'static str,
    pub text: &'static str,
    /// The lanes that work together, and on how many queries, if the file asks.
    pub team: [usize; 2],
}

/// Whether every head starts on 16 bytes and is whole packs, given elements of 16 bits.
pub(super) fn is_aligned<T: Float>(buffer: View<T>, heads: &Heads) -> bool {
    heads.size.is_multiple_of(PACK)
        && heads.axes().iter().all(|&(count, stride)| count == 1 || stride.is_multiple_of(PACK))
        && buffer.slice(heads.strides.start..).is_ok_and(starts_a_pack)
}

fn shape_of(attention: &Attention) -> Result<Shape> {
    let Attention { batch, queries, keys, heads, key_heads, size, .. } = *attention;
    for (name, count, range) in [
        ("sequences", batch, 0..=MOST_HEADS),
        ("queries", queries, 0..=MOST_TOKENS),
        ("keys", keys, 0..=MOST_TOKENS),
        ("heads", heads, 1..=MOST_HEADS),
        ("key heads", key_heads, 1..=heads),
        ("elements in a head", size, 1..=MOST_SIZE),
    ] {
        if !range.contains(&count) {
            let (least, most) = range.into_inner();
            return Err(Error::invalid(format!("attention takes {least} to {most} {name}, not {count}")));
        }
    }
    if !heads.is_multiple_of(key_heads) {
        return Err(Error::invalid(format!("{key_heads} key heads cannot share {heads} query heads evenly")));
    }
    let rows = batch as u128 * heads as u128 * queries.max(keys) as u128;
    if rows > MOST_ROWS {
        return Err(Error::invalid(format!(
            "attention takes {MOST_ROWS} heads of all tokens together, not {rows}"
        )));
    }
    let scale = attention.scale.unwrap_or_else(|| (size as f32).sqrt().recip());
    if !scale.is_finite() {
        return Err(Error::invalid(format!("attention's scale must be finite, not {scale}")));
    }
    let [batch, queries, keys, heads, key_heads, size] =
        [batch, queries, keys, heads, key_heads, size].map(|count| count as u32);
    Ok(Shape { batch, queries, keys, heads, key_heads, size, is_causal: attention.is_causal.into(), scale })
}

fn check_apart(name: &str, tensors: &[Heads]) -> Result<()> {
    if are_apart(tensors) {
        return Ok(());
    }
    let strides: Vec<Strides> = tensors.iter().map(|tensor| tensor.strides).collect();
    Err(Error::invalid(format!("the heads of {name} overlap, or their axes do not nest: {strides:?}")))
}

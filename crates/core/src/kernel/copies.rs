//! Strided copies and fills by kernels of our own, for every driver that can compile them.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::Program;
use super::code::Code;
use super::module::Loader;
use crate::Result;
use crate::device::OpenDevice;
use crate::driver::{
    Axis, DriverResult, KernelDriver, Launch, Param, RawFunction, RawStream, StridedCopy, StridedDriver,
};

const THREADS: usize = 256;
/// The kernels count in 32 bits, and their division needs one to spare. A copy that spans more units is cut.
const MOST_SPAN: usize = 1 << 31;
const MOST_AXES: usize = MOST_SPAN.ilog2() as usize;
/// The most bytes of an element that one launch carries. OpenCL promises 1,024 for all arguments.
const MOST_ELEMENT: usize = 512;
/// So that the bytes of one vector for each thread can be counted in 32 bits.
const MOST_FILL_BLOCKS: usize = 1 << 19;
/// For units of 1, 2, 4, 8 and 16 bytes: how many a thread copies, and the side of a transposition's tile.
const LOADS: [usize; 5] = [8, 8, 4, 4, 2];
const TILES: [usize; 5] = [64, 64, 64, 32, 32];

/// One device's kernels. They stay loaded for good, so no stream or graph has to keep them.
pub(crate) struct CopyKernels {
    driver: &'static dyn KernelDriver,
    copy: Vec<RawFunction>,
    transpose: Vec<RawFunction>,
    fill: RawFunction,
    _code: Arc<Code>,
}

impl CopyKernels {
    /// Loads them on first need. `None` if the device cannot have them.
    pub(crate) fn of(open: &'static OpenDevice) -> Option<&'static Self> {
        open.check().ok()?;
        let loader = Loader { open, kernels: open.driver.kernels()? };
        let warn = |error: &_| {
            tracing::warn!("strided copies and wide fills on {} will take many calls: {error}", open.device);
        };
        open.copy_kernels.get_or_init(|| Self::load(loader).inspect_err(warn).ok()).as_ref()
    }

    fn load(loader: Loader) -> Result<Self> {
        let program = Program::source(include_str!("copies.cu")).named("copies.cu");
        let find = |name: &str| match loader.find(&program, name)? {
            (found, code) if found.limits.threads_per_block as usize >= THREADS => Ok((found.raw, code)),
            _ => Err(loader.open.device.unsupported(format!("blocks of {THREADS} threads"))),
        };
        let for_each_unit = |name: &str| -> Result<_> {
            (0..LOADS.len()).map(|power| Ok(find(&format!("{name}_{}", 1 << power))?.0)).collect()
        };
        let (fill, _code) = find("fill")?;
        let (copy, transpose) = (for_each_unit("copy")?, for_each_unit("transpose")?);
        Ok(Self { driver: loader.kernels, copy, transpose, fill, _code })
    }

    /// # Safety
    /// The kernel takes these addresses and then `job`, and stays within ranges that the contract allows.
    unsafe fn launch<T>(
        &self,
        stream: RawStream,
        (name, function): (&str, RawFunction),
        blocks: usize,
        addresses: &[u64],
        job: &T,
    ) -> DriverResult {
        let (mut values, mut params) = (SmallVec::<[_; 3]>::new(), SmallVec::<[_; 3]>::new());
        for address in addresses {
            values.push(std::ptr::from_ref(address).cast_mut().cast());
            params.push(Param { size: size_of::<u64>(), len: 0, is_buffer: true });
        }
        values.push(std::ptr::from_ref(job).cast_mut().cast());
        params.push(Param { size: size_of::<T>(), len: 0, is_buffer: false });
        let launch = Launch {
            function,
            blocks: [blocks as u32, 1, 1],
            threads: [THREADS as u32, 1, 1],
            shared_bytes: 0,
            cooperative: false,
            values: &values,
            buffers: &[],
            params: &params,
            name,
            body: None,
        };
        // SAFETY: passed on to the caller.
        unsafe { self.driver.launch(stream, &launch) }
    }

    /// # Safety
    /// As for [`StridedDriver::copy_strided`]. The copy spans at most [`MOST_SPAN`] units of `1 << power` bytes, to
    /// which all of it is aligned.
    unsafe fn copy_part(&self, stream: RawStream, copy: &StridedCopy, power: usize) -> DriverResult {
        let in_units = |axis: &Axis| Axis {
            len: axis.len,
            dst_step: axis.dst_step >> power,
            src_step: axis.src_step >> power,
        };
        let mut axes: SmallVec<[Axis; 8]> = copy.axes().iter().map(in_units).collect();
        let (tile, width, mut job) = (TILES[power], copy.width >> power, CopyJob::default());
        // In tiles that are mostly empty, the idle threads cost more than the scattered reads would.
        let fills_tiles = |down: &usize| {
            let share = |axis: Axis| axis.len as f32 / axis.len.next_multiple_of(tile) as f32;
            width == 1 && share(axes[0]) * share(axes[*down]) > 0.3
        };
        let (kernel, per_block) = if let Some(down) = copy.transposed_axis().filter(fills_tiles) {
            axes[1..=down].rotate_right(1);
            for (axis, side) in axes.iter_mut().zip(&mut job.sides) {
                let tiles = axis.len.div_ceil(tile);
                *side = [axis.len, tiles, axis.dst_step, axis.src_step].map(|size| size as u32);
                *axis = Axis { len: tiles, dst_step: axis.dst_step * tile, src_step: axis.src_step * tile };
            }
            (("transpose", self.transpose[power]), 1)
        } else {
            if width > 1 || axes.is_empty() {
                axes.insert(0, Axis { len: width, dst_step: 1, src_step: 1 });
            }
            (("copy", self.copy[power]), THREADS * LOADS[power])
        };
        job.count(&axes);
        let blocks = (job.units as usize).div_ceil(per_block);
        // SAFETY: the kernel visits the copy's own indices, for which the caller vouches.
        unsafe { self.launch(stream, kernel, blocks, &[copy.dst, copy.src], &job) }
    }
}

// SAFETY: each operation is launches on its stream, of kernels that stay loaded.
unsafe impl StridedDriver for CopyKernels {
    unsafe fn copy_strided(&self, stream: RawStream, copy: &StridedCopy) -> DriverResult {
        let steps = copy.axes().iter().fold(0, |bits, axis| bits | axis.dst_step | axis.src_step);
        let power = (copy.dst | copy.src | (copy.width | steps | 16) as u64).trailing_zeros() as usize;
        // SAFETY: the parts are short enough and as aligned as the whole, for which the caller vouches.
        in_parts(copy, 1 << power, MOST_SPAN, &mut |part| unsafe { self.copy_part(stream, part, power) })
    }

    unsafe fn fill_elements(
        &self,
        stream: RawStream,
        dst: u64,
        element: &[u8],
        count: usize,
    ) -> DriverResult {
        let (size, bytes) = (element.len(), element.len() * count);
        if size > MOST_ELEMENT {
            let axes = smallvec![Axis { len: count - 1, dst_step: size, src_step: 0 }];
            let rest = StridedCopy { dst: dst + size as u64, src: dst, width: size, axes };
            // SAFETY: the pieces make up the first element, and the copy the others.
            return unsafe {
                for (index, piece) in element.chunks(MOST_ELEMENT).enumerate() {
                    self.fill_elements(stream, dst + (index * MOST_ELEMENT) as u64, piece, 1)?;
                }
                if count > 1 { self.copy_strided(stream, &rest) } else { Ok(()) }
            };
        }
        let head = bytes.min((dst.wrapping_neg() % 16) as usize);
        let (vectors, tail) = ((bytes - head) / 16, (bytes - head) % 16);
        let mut job = FillJob {
            vectors: vectors as u64,
            sizes: [head, tail, size, (bytes - tail) % size].map(|size| size as u32),
            repeated: [0; MOST_ELEMENT + 20],
        };
        job.repeated[..size + 16].iter_mut().zip(element.iter().cycle()).for_each(|(to, from)| *to = *from);
        // A block's bytes are a multiple of every power of two that can divide the size.
        let odd_part = size >> size.trailing_zeros();
        let blocks = vectors.div_ceil(4 * THREADS).clamp(1, MOST_FILL_BLOCKS).next_multiple_of(odd_part);
        // SAFETY: the head, the vectors and the tail make up the range, for which the caller vouches.
        unsafe { self.launch(stream, ("fill", self.fill), blocks, &[dst], &job) }
    }
}

/// Halves the copy until no part spans more than `most` units on either side.
fn in_parts(
    copy: &StridedCopy,
    unit: usize,
    most: usize,
    visit: &mut impl FnMut(&StridedCopy) -> DriverResult,
) -> DriverResult {
    let reach = |axis: &Axis| (axis.len - 1) * axis.dst_step.max(axis.src_step);
    if (copy.width + copy.axes().iter().map(reach).sum::<usize>()) / unit <= most {
        return visit(copy);
    }
    let (mut first, mut second) = (copy.clone(), copy.clone());
    let farthest = (0..copy.axes.len()).max_by_key(|&index| reach(&copy.axes[index]));
    let (dst_offset, src_offset) = match farthest {
        Some(index) if reach(&copy.axes[index]) >= copy.width => {
            let Axis { len, dst_step, src_step } = copy.axes[index];
            (first.axes[index].len, second.axes[index].len) = (len / 2, len - len / 2);
            (len / 2 * dst_step, len / 2 * src_step)
        }
        _ => {
            first.width = copy.width / unit / 2 * unit;
            second.width -= first.width;
            (first.width, first.width)
        }
    };
    (second.dst, second.src) = (copy.dst + dst_offset as u64, copy.src + src_offset as u64);
    for mut half in [first, second] {
        half.axes.retain(|axis| axis.len > 1);
        in_parts(&half, unit, most, visit)?;
    }
    Ok(())
}

/// `Copy` in the source.
#[derive(Default)]
#[repr(C)]
struct CopyJob {
    units: u32,
    sides: [[u32; 4]; 2],
    axes: u32,
    digits: [[u32; 4]; MOST_AXES],
}

impl CopyJob {
    /// Sets the digits by which the kernel counts through `axes`.
    fn count(&mut self, axes: &[Axis]) {
        (self.units, self.axes) = (1, axes.len() as u32);
        let mut before = [1u32, 0, 0];
        for (digit, axis) in self.digits.iter_mut().zip(axes) {
            let [len, dst, src] = [axis.len, axis.dst_step, axis.src_step].map(|size| size as u32);
            let [divisor, dst_before, src_before] = before;
            // Granlund and Montgomery's division by a constant.
            let shift = divisor.next_power_of_two().ilog2();
            let multiplier = (((1 << shift) - u64::from(divisor)) << 32) / u64::from(divisor) + 1;
            // A step along this axis also takes the one before back to its start.
            let carry = |step: u32, step_before: u32| step.wrapping_sub(divisor.wrapping_mul(step_before));
            *digit = [multiplier as u32, shift, carry(dst, dst_before), carry(src, src_before)];
            (before, self.units) = ([len, dst, src], self.units * len);
        }
    }
}

/// `Fill` in the source.
#[repr(C)]
struct FillJob {
    vectors: u64,
    sizes: [u32; 4],
    repeated: [u8; MOST_ELEMENT + 20],
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moved_bytes(copy: &StridedCopy) -> Vec<(u64, u64)> {
        let mut pairs: Vec<_> = (0..copy.width as u64).map(|at| (copy.dst + at, copy.src + at)).collect();
        for axis in copy.axes() {
            let (inner, dst_step, src_step) = (pairs.clone(), axis.dst_step as u64, axis.src_step as u64);
            for at in 1..axis.len as u64 {
                pairs.extend(inner.iter().map(|(dst, src)| (dst + at * dst_step, src + at * src_step)));
            }
        }
        pairs
    }

    #[test]
    fn parts_are_short_and_aligned_and_make_up_the_copy() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (unit, most) = (1 << random.usize(..3), random.usize(1..60));
            let mut axis = |_| {
                let [dst_step, src_step] = [1, 0].map(|least| unit * random.usize(least..50));
                Axis { len: random.usize(2..6), dst_step, src_step }
            };
            let axes = (0..most % 4).map(&mut axis).collect();
            let copy = StridedCopy { dst: 64, src: 4096, width: unit * random.usize(1..40), axes };
            let mut moved = Vec::new();
            let mut visit = |part: &StridedCopy| {
                assert!((part.dst | part.src | part.width as u64).is_multiple_of(unit as u64));
                let (pairs, span) = (moved_bytes(part), (most * unit) as u64);
                assert!(pairs.iter().all(|(dst, src)| dst - part.dst < span && src - part.src < span));
                moved.extend(pairs);
                Ok(())
            };
            in_parts(&copy, unit, most, &mut visit).unwrap();
            let mut expected = moved_bytes(&copy);
            moved.sort_unstable();
            expected.sort_unstable();
            assert_eq!(moved, expected);
        }
    }
}

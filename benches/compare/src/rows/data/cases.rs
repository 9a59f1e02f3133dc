//! The operations that move data, with shapes from a seed.

use fastrand::Rng;
use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Element {
    name: &'static str,
    /// PyTorch's type of it, or of its fields.
    dtype: &'static str,
    pub size: usize,
}

const U8: Element = Element { name: "u8", dtype: "uint8", size: 1 };
const BF16: Element = Element { name: "bf16", dtype: "bfloat16", size: 2 };
const F32: Element = Element { name: "f32", dtype: "float32", size: 4 };
const I64: Element = Element { name: "i64", dtype: "int64", size: 8 };
const F32X3: Element = Element { name: "[f32; 3]", dtype: "float32", size: 12 };

/// Named as anyaccel's calls are.
#[derive(Clone, Serialize)]
pub enum Operation {
    Fill,
    Zeroed,
    CopyFrom,
    CloneTo,
    Strided { to: Slice, from: Slice },
    CloneToCpu,
    Upload,
    Download,
    FromSlice,
    ToVec,
    UploadPinned,
    DownloadPinned,
    UploadOwned,
    DownloadOwned,
    Prefetch,
}

/// An array's shape, the start, end and step along each axis, and then the order of the axes.
#[derive(Clone, Serialize)]
pub struct Slice {
    pub shape: Vec<usize>,
    pub slices: Vec<[usize; 3]>,
    pub axes: Vec<usize>,
}

impl Slice {
    fn whole(shape: &[usize]) -> Self {
        let slices = shape.iter().map(|&len| [0, len, 1]).collect();
        Self { shape: shape.to_vec(), slices, axes: (0..shape.len()).collect() }
    }

    fn permuted(shape: &[usize], axes: &[usize]) -> Self {
        Self { axes: axes.to_vec(), ..Self::whole(shape) }
    }

    fn cut(mut self, axis: usize, slice: [usize; 3]) -> Self {
        self.slices[axis] = slice;
        self
    }

    /// A whole array of what it keeps.
    fn packed(&self) -> Self {
        let kept = |[start, end, step]: [usize; 3]| (end - start).div_ceil(step);
        Self::whole(&Vec::from_iter(self.axes.iter().map(|&axis| kept(self.slices[axis]))))
    }
}

#[derive(Serialize)]
pub struct Case {
    pub name: String,
    pub operation: Operation,
    pub element: Element,
    pub dst_bytes: usize,
    pub src_bytes: usize,
    /// Whether one of its ends is the host's memory.
    pub is_transfer: bool,
    /// The most that its time may be, as a share of PyTorch's.
    pub target: f64,
}

/// The cases of one size.
struct Cases<'a> {
    all: &'a mut Vec<Case>,
    random: &'a mut Rng,
    size: &'static str,
    bytes: std::ops::Range<usize>,
    is_gpu: bool,
}

pub fn draw(seed: u64, is_gpu: bool) -> Vec<Case> {
    let (mut all, mut random) = (Vec::new(), Rng::with_seed(seed));
    // A large array fits in no cache of a GPU, and in none of a core.
    let large = if is_gpu { 256 << 20..384 << 20 } else { 64 << 20..96 << 20 };
    for (size, bytes) in [("small", 4 << 10..32 << 10), ("odd", 512 << 10..8 << 20), ("large", large)] {
        let mut cases = Cases { all: &mut all, random: &mut random, size, bytes, is_gpu };
        cases.fills_and_copies();
        cases.slices();
        cases.permutations();
        cases.transfers();
    }
    all
}

impl Cases<'_> {
    /// How many elements an array has.
    fn count(&mut self, element: Element) -> usize {
        self.random.usize(self.bytes.clone()) / element.size
    }

    /// Makes a length odd, or in the other sizes round.
    fn length(&self, rough: usize) -> usize {
        match self.size {
            "odd" => rough | 1,
            _ if rough >= 256 => rough / 64 * 64,
            _ => rough.max(2),
        }
    }

    /// Two lengths of about this product.
    fn plane(&mut self, area: usize) -> [usize; 2] {
        let side = area.isqrt().max(4);
        let rows = self.random.usize(side * 2 / 3..=side * 3 / 2);
        [rows, (area / rows).max(4)].map(|rough| self.length(rough))
    }

    /// A batch of images, as its size, the channels, the height and the width.
    fn images(&mut self, element: Element, channels: usize) -> [usize; 4] {
        let pixels = self.count(element) / channels;
        let batch = (pixels / self.random.usize(5_000..100_000)).max(2);
        let [height, width] = self.plane(pixels / batch);
        [batch, channels, height, width]
    }

    fn add(
        &mut self,
        what: &str,
        operation: Operation,
        element: Element,
        [dst, src]: [&[usize]; 2],
    ) -> &mut Case {
        let [dst_bytes, src_bytes] = [dst, src].map(|shape| shape.iter().product::<usize>() * element.size);
        let name = format!("{what}, {}: {} {src:?}", self.size, element.name);
        let target = if self.is_gpu { 1.2 } else { 1.5 };
        self.all.push(Case { name, operation, element, dst_bytes, src_bytes, is_transfer: false, target });
        self.all.last_mut().expect("one was just added")
    }

    fn add_flat(&mut self, what: &str, operation: Operation, element: Element, share: usize) -> &mut Case {
        let rough = self.count(element) / share;
        let shape = [self.length(rough)];
        self.add(what, operation, element, [&shape, &shape])
    }

    fn add_strided(&mut self, what: &str, element: Element, to: Slice, from: Slice) -> &mut Case {
        let shapes = [to.shape.clone(), from.shape.clone()];
        self.add(what, Operation::Strided { to, from }, element, [&shapes[0], &shapes[1]])
    }

    fn add_packing(&mut self, what: &str, element: Element, from: Slice) -> &mut Case {
        self.add_strided(what, element, from.packed(), from)
    }

    fn fills_and_copies(&mut self) {
        for element in [U8, BF16, F32, I64, F32X3] {
            self.add_flat("Fill", Operation::Fill, element, 1);
        }
        self.add_flat("Fill a new buffer with zeros", Operation::Zeroed, F32, 1);
        self.add_flat("Copy", Operation::CopyFrom, F32, 1);
        self.add_flat("Copy to a new buffer", Operation::CloneTo, F32, 1);
    }

    fn crop(&mut self, element: Element) -> Slice {
        let mut crop = Slice::whole(&self.images(element, 3));
        for axis in [2, 3] {
            let margin = crop.shape[axis] / 8 + 1;
            let start = self.random.usize(..=margin);
            crop.slices[axis] = [start, crop.shape[axis] - margin + start, 1];
        }
        crop
    }

    fn slices(&mut self) {
        for element in [U8, F32] {
            let crop = self.crop(element);
            self.add_packing("Slice: crop images", element, crop);
        }
        let crop = self.crop(BF16);
        self.add_strided("Slice: pad images", BF16, crop.clone(), crop.packed());
        let shape = self.images(F32, 3);
        let halved = Slice::whole(&shape).cut(2, [0, shape[2], 2]).cut(3, [1, shape[3], 2]);
        self.add_packing("Slice: step on two axes", F32, halved);
        let columns = self.random.usize(3..12);
        let shape = [self.count(I64) / columns, columns];
        self.add_packing("Slice: one column", I64, Slice::whole(&shape).cut(1, [1, 2, 1]));
        let rough = 3 * 64 * self.random.usize(1..=self.bytes.start.ilog2() as usize / 4);
        let shape = [self.count(BF16) / rough, rough];
        self.add_packing(
            "Slice: a third of each row",
            BF16,
            Slice::whole(&shape).cut(1, [rough / 3, rough / 3 * 2, 1]),
        );
    }

    fn permutations(&mut self) {
        for element in [U8, BF16, F32, I64] {
            let area = self.count(element);
            let (shape, is_tiled) = (self.plane(area), self.is_gpu && self.size == "large");
            let case = self.add_packing("Permute: transpose", element, Slice::permuted(&shape, &[1, 0]));
            if is_tiled {
                case.target = 0.6;
            }
        }
        for (element, channels) in [(F32, 3), (BF16, 8 * self.random.usize(2..16))] {
            let shape = self.images(element, channels);
            self.add_packing("Permute: channels last", element, Slice::permuted(&shape, &[0, 2, 3, 1]));
        }
        let [batch, channels, height, width] = self.images(U8, 3);
        let pixels = Slice::permuted(&[batch, height, width, channels], &[0, 3, 1, 2]);
        self.add_packing("Permute: channels first", U8, pixels);

        let heads = self.random.usize(2..=self.bytes.start.ilog2() as usize / 2);
        let tokens = self.count(BF16) / (2 * heads * 64);
        let shape = [2, self.length(tokens), heads, 64];
        self.add_packing("Permute: split heads", BF16, Slice::permuted(&shape, &[0, 2, 1, 3]));

        let count = self.count(F32);
        let side = (count as f64).powf(0.2) as usize;
        let mut shape = Vec::from_iter((0..4).map(|_| self.random.usize((side / 2).max(2)..=side * 3 / 2)));
        shape.push((count / shape.iter().product::<usize>()).max(2));
        let mut axes = [0, 1, 2, 3, 4];
        self.random.shuffle(&mut axes);
        self.add_packing(&format!("Permute: by {axes:?}"), F32, Slice::permuted(&shape, &axes));
    }

    fn transfers(&mut self) {
        let transfers = [
            ("Transfer: upload", Operation::Upload),
            ("Transfer: download", Operation::Download),
            ("Transfer: from_slice", Operation::FromSlice),
            ("Transfer: to_vec", Operation::ToVec),
            ("Transfer: upload_pinned", Operation::UploadPinned),
            ("Transfer: download_pinned", Operation::DownloadPinned),
            ("Transfer: upload_owned", Operation::UploadOwned),
            ("Transfer: download_owned", Operation::DownloadOwned),
            ("Transfer: prefetch 8 batches", Operation::Prefetch),
            ("Transfer: clone_to the CPU", Operation::CloneToCpu),
        ];
        let share = if self.is_gpu && self.size == "large" { 4 } else { 1 };
        for (what, operation) in transfers {
            if self.is_gpu || !matches!(operation, Operation::CloneToCpu) {
                let case = self.add_flat(what, operation, F32, share);
                (case.is_transfer, case.target) = (true, 1.5);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_gives_slices_that_are_within_their_arrays_and_not_empty() {
        for case in (0..200).flat_map(|seed| draw(seed, seed % 2 == 0)) {
            assert!(case.dst_bytes.min(case.src_bytes) > 0 && case.src_bytes < 1 << 30, "{}", case.name);
            let Operation::Strided { to, from } = case.operation else { continue };
            for slice in [to, from] {
                let mut axes = slice.slices.iter().zip(&slice.shape);
                assert!(axes.all(|(&[start, end, _], &len)| start < end && end <= len), "{}", case.name);
            }
        }
    }
}

//! Strided copies and wide fills, against plain loops on the host.

use anyaccel_core::{Buffer, DeviceManager, Graph, Layout, Pod};
use fastrand::Rng;

use crate::rig::Rig;
use crate::verdict::{Verdict, require, same};

cases! {
    slices_and_permutations_match_the_host,
    transpositions_match_the_host,
    large_copies_match_the_host,
    element_of_any_size_fills_just_its_range,
    permutation_that_is_none_is_refused,
}

pub(super) mod in_graphs {
    use super::graph_replays_them_with_new_data;

    cases! { graph_replays_them_with_new_data, }
}

/// A layout, with the length of its array and the place there of each of its elements, in row-major order.
struct Slice {
    layout: Layout,
    total: usize,
    places: Vec<usize>,
}

impl Slice {
    /// One of `shape`, whose axes lie in memory in `order`, the outermost first. `margins` gives for each axis how many
    /// indices it leaves out at the start, its step, and how many it leaves out at the end.
    fn new(shape: &[usize], order: &[usize], mut margins: impl FnMut() -> [usize; 3]) -> Verdict<Self> {
        let margins: Vec<_> = shape.iter().map(|_| margins()).collect();
        let range =
            |axis: usize| margins[axis][0]..margins[axis][0] + (shape[axis] - 1) * margins[axis][1] + 1;
        let stored: Vec<_> = order.iter().map(|&axis| range(axis).end + margins[axis][2]).collect();
        let mut stored_at = vec![0; shape.len()];
        order.iter().enumerate().for_each(|(place, &axis)| stored_at[axis] = place);

        let (mut layout, mut places) = (Layout::new(&stored)?.permute(&stored_at)?, vec![0]);
        for (axis, &[_, step, _]) in margins.iter().enumerate() {
            layout = layout.slice(axis, range(axis), step)?;
            let stride: usize = stored[stored_at[axis] + 1..].iter().product();
            let along = |outer| range(axis).step_by(step).map(move |at| outer + at * stride);
            places = places.into_iter().flat_map(along).collect();
        }
        ensure_eq!(layout.shape(), shape);
        Ok(Self { layout, total: stored.iter().product(), places })
    }

    fn whole(shape: &[usize], order: &[usize]) -> Verdict<Self> {
        Self::new(shape, order, || [0, 1, 0])
    }

    fn random(shape: &[usize], random: &mut Rng) -> Verdict<Self> {
        let mut order = Vec::from_iter(0..shape.len());
        if random.bool() {
            random.shuffle(&mut order);
        }
        Self::new(shape, &order, || match random.bool() {
            true => [0, 1, 0],
            false => [random.usize(..3), random.usize(1..3), random.usize(..3)],
        })
    }
}

fn noise(bytes: usize, random: &mut Rng) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    random.fill(&mut noise);
    noise
}

/// Copies elements of `N` bytes, between arrays that begin `offset` bytes into their buffers.
fn copy<const N: usize>(rig: &Rig, to: &Slice, from: &Slice, offset: usize, random: &mut Rng) -> Verdict
where
    [u8; N]: Pod,
{
    let [mut model, source] = [to, from].map(|slice| noise(offset + slice.total * N, random));
    let (mut dst, src) = (Buffer::from_slice(&model, rig.device)?, Buffer::from_slice(&source, rig.device)?);
    let elements = src.slice(offset..)?.cast::<[u8; N]>()?;
    dst.slice_mut(offset..)?.cast()?.copy_strided(&to.layout, elements, &from.layout, None)?;
    for (to, from) in to.places.iter().zip(&from.places) {
        model[offset + to * N..][..N].copy_from_slice(&source[offset + from * N..][..N]);
    }
    let (to, from) = (&to.layout, &from.layout);
    ensure!(
        dst.to_vec(None)? == model,
        "copying {from:?} into {to:?}, of {N} bytes at {offset}, gave other data"
    );
    Ok(())
}

fn slices_and_permutations_match_the_host(rig: &Rig) -> Verdict {
    let copies = [
        copy::<1>, copy::<2>, copy::<3>, copy::<4>, copy::<6>, copy::<8>, copy::<12>, copy::<16>, copy::<24>,
    ];
    let mut random = Rng::with_seed(1);
    for round in 0..120 {
        let rank = round % 6;
        let shape: Vec<_> = (0..rank).map(|_| random.usize(1..=[0, 3000, 40, 9, 5, 3][rank])).collect();
        let (to, from) = (Slice::random(&shape, &mut random)?, Slice::random(&shape, &mut random)?);
        let offset = if random.bool() { 0 } else { 1 << random.usize(..4) };
        copies[random.usize(..copies.len())](rig, &to, &from, offset, &mut random)?;
    }
    Ok(())
}

fn transpositions_match_the_host(rig: &Rig) -> Verdict {
    let mut random = Rng::with_seed(2);
    for copy in [copy::<1>, copy::<2>, copy::<4>, copy::<8>, copy::<16>] {
        let shape = [random.usize(65..140), random.usize(65..140)];
        copy(rig, &Slice::whole(&shape, &[0, 1])?, &Slice::whole(&shape, &[1, 0])?, 0, &mut random)?;
        // With an axis between the two, and a step on each side.
        let shape = [random.usize(40..70), 2, random.usize(40..70)];
        let (to, from) =
            (Slice::new(&shape, &[0, 1, 2], || [1, 2, 0])?, Slice::new(&shape, &[2, 1, 0], || [0, 2, 1])?);
        copy(rig, &to, &from, 0, &mut random)?;
    }
    Ok(())
}

/// Large enough for several threads or many blocks: a few long rows, a crop, and images from one layout to another.
fn large_copies_match_the_host(rig: &Rig) -> Verdict {
    let mut random = Rng::with_seed(3);
    for (shape, order) in [([1, 3, 20_011], [0, 1, 2]), ([5, 77, 131], [0, 1, 2]), ([2, 3, 9001], [0, 2, 1])]
    {
        let (plain, other) = (Slice::whole(&shape, &[0, 1, 2])?, Slice::new(&shape, &order, || [1, 1, 0])?);
        copy::<4>(rig, &plain, &other, 0, &mut random)?;
        copy::<4>(rig, &other, &plain, 0, &mut random)?;
    }
    Ok(())
}

fn fill<T: Pod>(rig: &Rig, random: &mut Rng) -> Verdict {
    let size = size_of::<T>();
    for count in [1, 2, random.usize(3..100), random.usize(200_000..300_000) / size] {
        let start = align_of::<T>() * random.usize(..32);
        let (range, mut value) = (start..start + count * size, T::zeroed());
        let mut model = noise(range.end + 40, random);
        let mut buffer = Buffer::from_slice(&model, rig.device)?;
        let element = bytemuck::bytes_of_mut(&mut value);
        random.fill(element);
        model[range.clone()].copy_from_slice(&element.repeat(count));
        buffer.slice_mut(range.clone())?.cast()?.fill(value, None)?;
        ensure!(
            buffer.to_vec(None)? == model,
            "filling {range:?} with elements of {size} bytes gave other data"
        );
    }
    Ok(())
}

fn element_of_any_size_fills_just_its_range(rig: &Rig) -> Verdict {
    let fills = [
        fill::<[u8; 2]>,
        fill::<[u8; 3]>,
        fill::<u32>,
        fill::<[u8; 8]>,
        fill::<u64>,
        fill::<[f32; 3]>,
        fill::<u128>,
        fill::<[u8; 31]>,
        fill::<[u16; 256]>,
        fill::<[[u8; 23]; 23]>,
        fill::<[[u64; 17]; 9]>,
    ];
    let mut random = Rng::with_seed(4);
    fills.into_iter().try_for_each(|fill| fill(rig, &mut random))
}

fn permutation_that_is_none_is_refused(_: &Rig) -> Verdict {
    for axes in [&[0, 1][..], &[0, 1, 1], &[0, 1, 3], &[0, 1, 2, 3]] {
        refused!(Layout::new(&[2, 3, 4])?.permute(axes), InvalidArgument);
    }
    Ok(())
}

fn graph_replays_them_with_new_data(rig: &Rig) -> Verdict {
    require(rig.manager.capabilities().graphs, "the backend has no graphs")?;
    let (to, from) = (Slice::new(&[50, 60], &[0, 1], || [0, 1, 1])?, Slice::whole(&[50, 60], &[1, 0])?);
    let (mut dst, mut src) =
        (Buffer::<u64>::new(to.total, rig.device)?, Buffer::new(from.total, rig.device)?);
    let mut graph = Graph::capture(rig.device, || {
        dst.fill(1 << 40, None)?;
        dst.copy_strided(&to.layout, &src, &from.layout, None)
    })?;
    let [a, b, c] = rig.lanes()?;
    for round in 1..3 {
        let (source, mut model) = (Vec::from_iter((0..3000).map(|n| n * round)), vec![1 << 40; to.total]);
        to.places.iter().zip(&from.places).for_each(|(&to, &from)| model[to] = source[from]);
        dst.fill(0, &a)?;
        src.upload(&source, &a)?;
        graph.replay(&b)?;
        same(&dst.to_vec(&c)?, &model)?;
    }
    Ok(())
}

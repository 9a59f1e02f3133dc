//! The subset of CUDA C++ that every backend has. The kernels are in `headers.cu` and `libraries.cu`.

use anyaccel_core::{Buffer, Grid, Kernel, Pod, Program, bf16, f16};

use crate::rig::{Rig, pattern};
use crate::verdict::{Verdict, require, same};

cases! {
    standard_headers_and_maths_work,
    narrow_floats_round_to_the_nearest,
    narrow_floats_compute,
    ties_limits_and_nans_give_cudas_values,
    atomics_lose_no_update,
    warps_shuffle_and_vote,
    tiles_reduce_and_scan,
    eight_bit_floats_round_to_the_nearest,
    nvidias_standard_library_works,
    cub_reduces_and_scans,
    tiles_of_matrices_multiply,
    source_for_nvcc_takes_a_current_cards_branches,
    reductions_are_right_for_a_block_of_any_size,
    block_can_have_all_shared_memory_and_lose_threads,
    cooperative_blocks_meet,
    limits_and_occupancy_follow_the_kernel,
}

fn kernel(rig: &Rig, name: &str) -> Verdict<Kernel> {
    let program = Program::source(include_str!("../headers.cu")).named("headers.cu");
    let templates = ["round_to<half>", "round_to<nv_bfloat16>", "reverse<unsigned>"];
    rig.compile_and_keep(&templates.into_iter().fold(program, Program::instantiate), name)
}

fn library_kernel(rig: &Rig, name: &str) -> Verdict<Kernel> {
    rig.compile_and_keep(&Program::source(include_str!("../libraries.cu")).named("libraries.cu"), name)
}

/// Runs a kernel that checks itself.
fn checks_itself(kernel: &Kernel, threads: usize, file: &str) -> Verdict {
    let mut failed_line = Buffer::<i32>::zeroed(1, kernel.device())?;
    // SAFETY: such a kernel writes one word, and is written for a block of this size.
    unsafe { kernel.launch(Grid::new([3], [threads]), (&mut failed_line, 1f32), None) }?;
    let line = failed_line.to_vec(None)?[0];
    ensure!(line == 0, "the check on line {line} of {file} failed");
    Ok(())
}

fn passes(rig: &Rig, name: &str) -> Verdict {
    checks_itself(&kernel(rig, name)?, 192, "headers.cu")
}

fn nvidias_standard_library_works(rig: &Rig) -> Verdict {
    checks_itself(&library_kernel(rig, "standard")?, 1, "libraries.cu")
}

fn cub_reduces_and_scans(rig: &Rig) -> Verdict {
    for (name, threads) in [("cub_warps", 192), ("cub_whole_warps", 192), ("cub_last_warp_in_part", 72)] {
        checks_itself(&library_kernel(rig, name)?, threads, "libraries.cu")?;
    }
    Ok(())
}

fn tiles_of_matrices_multiply(rig: &Rig) -> Verdict {
    checks_itself(&library_kernel(rig, "tiles")?, 128, "libraries.cu")
}

fn source_for_nvcc_takes_a_current_cards_branches(rig: &Rig) -> Verdict {
    let program = Program::source(include_str!("../for_nvcc.cu")).named("for_nvcc.cu");
    checks_itself(&rig.compile(&program, "for_nvcc")?, 1, "for_nvcc.cu")
}

fn eight_bit_floats_round_to_the_nearest(rig: &Rig) -> Verdict {
    let (kernel, mut out) =
        (library_kernel(rig, "to_eight_bits")?, Buffer::<[f32; 2]>::new(1 << 16, rig.device)?);
    // SAFETY: each thread writes its own element.
    unsafe { kernel.launch(Grid::new([256], [256]), (&mut out,), None) }?;
    let found = out.to_vec(None)?;
    // For E4M3 and E5M2: the places, the least normal number and the greatest.
    for (format, (places, normal, most)) in
        [(3, 2f32.powi(-6), 448.0), (2, 2f32.powi(-14), 57344.0)].into_iter().enumerate()
    {
        for bits in 0..=u16::MAX {
            let (value, found) = (f16::from_bits(bits).to_f32(), found[usize::from(bits)][format]);
            let clamped = value.clamp(-most, most);
            let step = f32::from_bits(clamped.to_bits() & 0xff << 23).max(normal) / (1 << places) as f32;
            let expected = (clamped / step).round_ties_even() * step;
            let is_right = found.to_bits() == expected.to_bits() || (found.is_nan() && value.is_nan());
            ensure!(is_right, "with {places} places, {value} became {found} and not {expected}");
        }
    }
    Ok(())
}

fn standard_headers_and_maths_work(rig: &Rig) -> Verdict {
    passes(rig, "maths")
}

fn narrow_floats_compute(rig: &Rig) -> Verdict {
    passes(rig, "narrow_floats")
}

fn ties_limits_and_nans_give_cudas_values(rig: &Rig) -> Verdict {
    let text = include_str!("../values.cu");
    let mut failures = Buffer::<[u64; 2]>::zeroed(text.lines().count(), rig.device)?;
    for zeros in [0, 1] {
        let kernel =
            rig.compile(&Program::source(text).named("values.cu").define("ZEROS", zeros), "values")?;
        // SAFETY: the kernel writes to the element of a line of its source.
        unsafe { kernel.launch(Grid::new([1], [1]), (&mut failures,), None) }?;
    }
    let mut report = String::new();
    for (line, [found, expected]) in text.lines().zip(failures.to_vec(None)?) {
        if found != expected {
            report += &format!("\n{found:#x} is not {expected:#x} in {}", line.trim());
        }
    }
    ensure!(report.is_empty(), "{report}");
    Ok(())
}

fn warps_shuffle_and_vote(rig: &Rig) -> Verdict {
    passes(rig, "warps")
}

fn tiles_reduce_and_scan(rig: &Rig) -> Verdict {
    passes(rig, "groups")
}

fn narrow_floats_round_to_the_nearest(rig: &Rig) -> Verdict {
    fn rounds<T: Pod + Into<f32>>(rig: &Rig, name: &str, round: fn(f32) -> T) -> Verdict {
        // Every tie and both its neighbours, for either format, and so every exponent.
        let ties = (0..1u32 << 19)
            .step_by(3)
            .map(|high| high << 13 | 1 << 12)
            .chain((0..1 << 16).map(|high| high << 16 | 1 << 15));
        let bits = ties.flat_map(|tie| [tie - 1, tie, tie + 1]).chain([0, 1 << 31, 0xff << 23]);
        let values: Vec<_> = bits.map(f32::from_bits).collect();
        let (kernel, len) = (kernel(rig, name)?, values.len());
        let (mut narrow, mut wide) =
            (Buffer::<T>::new(len, rig.device)?, Buffer::<f32>::new(len, rig.device)?);
        let input = Buffer::from_slice(&values, rig.device)?;
        // SAFETY: each buffer has `len` elements, and the kernel skips the rest.
        unsafe { kernel.launch(Grid::linear(len), (&mut narrow, &mut wide, &input, len as u32), None) }?;
        let bits = |value: f32| (!value.is_nan()).then(|| value.to_bits());
        let expected: Vec<_> = values.iter().map(|&value| bits(round(value).into())).collect();
        same(
            &narrow.to_vec(None)?.into_iter().map(|value| bits(value.into())).collect::<Vec<_>>(),
            &expected,
        )?;
        same(&wide.to_vec(None)?.into_iter().map(bits).collect::<Vec<_>>(), &expected)
    }
    rounds(rig, "round_to<half>", f16::from_f32)?;
    rounds(rig, "round_to<nv_bfloat16>", bf16::from_f32)
}

fn atomics_lose_no_update(rig: &Rig) -> Verdict {
    let (kernel, device) = (kernel(rig, "atomics")?, rig.device);
    let (mut words, mut sum) = (Buffer::<u32>::zeroed(5, device)?, Buffer::<f32>::zeroed(1, device)?);
    let (mut halves, mut pair) = (Buffer::<f16>::zeroed(4, device)?, Buffer::<bf16>::zeroed(2, device)?);
    // SAFETY: the kernel updates these many elements of each.
    unsafe { kernel.launch(Grid::new([24], [128]), (&mut words, &mut sum, &mut halves, &mut pair), None) }?;
    same(&words.to_vec(None)?, &[3072 * 3071 / 2, 3071, (1 << 20) - 1, 72, 6144])?;
    same(&sum.to_vec(None)?, &[1536.0])?;
    same(&halves.to_vec(None)?, &[1024.0, 1024.0, 1024.0, 1.0].map(f16::from_f32))?;
    same(&pair.to_vec(None)?, &[192.0, -192.0].map(bf16::from_f32))
}

fn reductions_are_right_for_a_block_of_any_size(rig: &Rig) -> Verdict {
    let (kernel, warp_size) = (kernel(rig, "reductions")?, rig.properties()?.warp_size);
    for [width, height] in [[1, 1], [31, 1], [32, 1], [33, 1], [64, 1], [10, 10], [256, 1], [32, 32]] {
        let threads = width * height;
        let values: Vec<_> =
            pattern(4)[..3 * threads].iter().map(|word| (word >> 22) as f32 - 500.0).collect();
        let (input, mut out) =
            (Buffer::from_slice(&values, rig.device)?, Buffer::<[f32; 4]>::new(values.len(), rig.device)?);
        // SAFETY: both buffers have an element for each thread.
        unsafe { kernel.launch(Grid::new([3], [width, height]), (&mut out, &input), None) }?;
        let expected = values.chunks(threads).flat_map(|block| {
            let fold = |start, op: fn(f32, f32) -> f32| block.iter().copied().fold(start, op);
            let [sum, least, most] = [block.iter().sum(), fold(f32::MAX, f32::min), fold(f32::MIN, f32::max)];
            block
                .chunks(warp_size)
                .flat_map(move |warp| vec![[warp.iter().sum(), sum, least, most]; warp.len()])
        });
        same(&out.to_vec(None)?, &expected.collect::<Vec<_>>())?;
    }
    Ok(())
}

fn block_can_have_all_shared_memory_and_lose_threads(rig: &Rig) -> Verdict {
    let (kernel, bytes) = (kernel(rig, "reverse<unsigned>")?, rig.properties()?.shared_bytes);
    ensure!(bytes >= 48 << 10 && kernel.limits().shared_bytes as usize == bytes);
    let mut model = pattern(5)[..bytes / 4].to_vec();
    let mut data = Buffer::from_slice(&model, rig.device)?;
    // SAFETY: the buffer and the shared memory both have this many words.
    unsafe {
        kernel.launch(Grid::new([1], [256]).with_shared_bytes(bytes), (&mut data, model.len() as u32), None)
    }?;
    model.reverse();
    same(&data.to_vec(None)?, &model)
}

fn cooperative_blocks_meet(rig: &Rig) -> Verdict {
    let (kernel, properties) = (kernel(rig, "rotate")?, rig.properties()?);
    require(properties.cooperative_launch, "the device has no cooperative launches")?;
    let blocks = properties.processors * kernel.occupancy(128, 0)?;
    let mut model: Vec<_> = (0..blocks as u32 * 128).collect();
    let mut data = Buffer::from_slice(&model, rig.device)?;
    // SAFETY: the buffer has an element for each thread of the grid that is accepted.
    unsafe {
        refused!(
            kernel.launch(Grid::new([blocks + 1], [128]).cooperative(), (&mut data, 7u32), None),
            InvalidArgument
        );
        kernel.launch(Grid::new([blocks], [128]).cooperative(), (&mut data, 7u32), None)?;
    }
    model.rotate_left(7 % blocks * 128);
    same(&data.to_vec(None)?, &model)
}

fn limits_and_occupancy_follow_the_kernel(rig: &Rig) -> Verdict {
    let (kernel, properties) = (kernel(rig, "bounded")?, rig.properties()?);
    ensure!(properties.processors > 0 && [32, 64].contains(&properties.warp_size), "{properties:?}");
    ensure_eq!(kernel.limits().threads_per_block, 64);
    let crowded = kernel.occupancy(64, properties.shared_bytes)?;
    ensure!((1..=kernel.occupancy(64, 0)?).contains(&crowded));
    refused!(kernel.occupancy(65, 0), InvalidArgument);
    refused!(kernel.occupancy(64, properties.shared_bytes + 1), InvalidArgument);
    Ok(())
}

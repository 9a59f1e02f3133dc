//! Compiling and launching kernels.

use anyaccel_core::{Buffer, Error, Grid, Kernel, Program};

use crate::kernels::scale_and_add;
use crate::rig::{LEN, Rig, holds, pattern, stays_pending};
use crate::verdict::{Stop, Verdict, same};

cases! {
    kernel_gives_the_result_of_its_rust_body,
    values_of_every_width_arrive,
    grid_has_three_axes_and_shared_memory,
    range_is_passed_as_its_first_element,
    launches_are_ordered_across_streams,
    compile_error_carries_the_log,
    missing_kernel_is_named,
    bad_grid_is_refused,
    wrong_arguments_are_refused,
    buffer_of_another_device_is_refused,
}

fn kernel_gives_the_result_of_its_rust_body(rig: &Rig) -> Verdict {
    let (kernels, mut model) = (rig.kernels()?, pattern(1));
    model.truncate(LEN - 7);
    let mut buffer = Buffer::from_slice(&model, rig.device)?;
    kernels.scale_and_add(&mut buffer, [3, 5], None)?;
    kernels.scale_and_add(&mut Buffer::new(0, rig.device)?, [3, 5], None)?;
    scale_and_add(&mut model, 3, 5, LEN as u32 - 7);
    same(&buffer.to_vec(None)?, &model)
}

fn values_of_every_width_arrive(rig: &Rig) -> Verdict {
    fn sum_values(out: &mut [f64], a: u8, b: f64, c: i16, d: f32, e: i64) {
        out[0] = f64::from(a) + b + f64::from(c) + f64::from(d) + e as f64;
    }
    let kernel = Kernel::new(&rig.kernels()?.program, "sum_values", sum_values, rig.device)?;
    let mut out = Buffer::<f64>::zeroed(1, rig.device)?;
    // SAFETY: one thread writes one element, and the types are the kernel's.
    unsafe {
        kernel.launch(Grid::new([1], [1]), (&mut out, 200u8, 0.125f64, -3000i16, 0.5f32, 1i64 << 40), None)
    }?;
    same(&out.to_vec(None)?, &[(1i64 << 40) as f64 - 2799.375])
}

fn grid_has_three_axes_and_shared_memory(rig: &Rig) -> Verdict {
    fn reverse_runs(data: &mut [u32], run: u32) {
        data.chunks_mut(run as usize).for_each(<[u32]>::reverse);
    }
    let kernel = Kernel::new(&rig.kernels()?.program, "reverse_runs", reverse_runs, rig.device)?;
    let mut model = pattern(2)[..24 * 128].to_vec();
    let mut buffer = Buffer::from_slice(&model, rig.device)?;
    let grid = Grid::new([2, 3, 4], [16, 4, 2]).with_shared_bytes(128 * size_of::<u32>());
    // SAFETY: each of the 24 blocks has a run of 128 elements, and as many threads and shared words.
    unsafe { kernel.launch(grid, (&mut buffer, 128u32), None) }?;
    reverse_runs(&mut model, 128);
    same(&buffer.to_vec(None)?, &model)
}

fn range_is_passed_as_its_first_element(rig: &Rig) -> Verdict {
    let (kernel, data, mut model) = (rig.kernels()?.copy_words, pattern(3), vec![0; 1000]);
    let (input, mut out) = (Buffer::from_slice(&data, rig.device)?, Buffer::<u32>::zeroed(1000, rig.device)?);
    // SAFETY: both ranges have 300 elements.
    unsafe {
        kernel.launch(Grid::linear(300), (out.slice_mut(5..305)?, input.slice(77..377)?, 300u32), None)
    }?;
    model[5..305].copy_from_slice(&data[77..377]);
    same(&out.to_vec(None)?, &model)
}

fn launches_are_ordered_across_streams(rig: &Rig) -> Verdict {
    let (kernels, [a, b, c]) = (rig.kernels()?, rig.lanes()?);
    let mut data = rig.filled(1, &a)?;
    let gate = rig.hold(&a)?;
    for (digit, stream) in [(2, &a), (3, &b), (4, &a), (5, &c)] {
        kernels.scale_and_add(&mut data, [10, digit], stream)?;
    }
    stays_pending(&c)?;
    gate.open()?;
    holds(&data, 12345)
}

/// The error of loading a kernel that has no Rust body.
fn refusal(rig: &Rig, program: &Program, name: &str) -> Verdict<Error> {
    match Kernel::from_source(program, name, rig.device) {
        Ok(_) => Err(Stop::failed(format_args!("the kernel {name:?} was loaded"))),
        Err(Error::Unsupported { .. }) => Err(Stop::Unsupported("the backend compiles no source".into())),
        Err(error) => Ok(error),
    }
}

fn compile_error_carries_the_log(rig: &Rig) -> Verdict {
    rig.kernels()?;
    let program =
        Program::source(r#"extern "C" __global__ void broken(int* out) { *out = never_declared; }"#);
    let error = refusal(rig, &program, "broken")?;
    ensure!(
        matches!(&error, Error::Compile { log, .. } if log.contains("never_declared")),
        "the error is {error:?}"
    );
    kernel_gives_the_result_of_its_rust_body(rig)
}

fn missing_kernel_is_named(rig: &Rig) -> Verdict {
    let error = refusal(rig, &rig.kernels()?.program, "not_in_the_source")?;
    ensure!(error.to_string().contains("not_in_the_source"), "the error is {error:?}");
    Ok(())
}

fn bad_grid_is_refused(rig: &Rig) -> Verdict {
    let (kernel, stream) = (rig.kernels()?.copy_words, rig.stream()?);
    let (mut out, input) = (rig.filled(1, &stream)?, rig.filled(2, &stream)?);
    let grids = [
        Grid::new([0], [32]),
        Grid::new([1], [32, 0]),
        Grid::new([1], [1 << 20]),
        Grid::new([1], [1024, 1024]),
        Grid::new([usize::MAX], [1]),
        Grid::linear(1).with_shared_bytes(1 << 30),
    ];
    for grid in grids {
        // SAFETY: with any grid, the kernel touches one element of each buffer.
        let launched = unsafe { kernel.launch(grid, (&mut out, &input, 1u32), &stream) };
        refused!(launched, InvalidArgument);
    }
    holds(&out, 1)
}

fn wrong_arguments_are_refused(rig: &Rig) -> Verdict {
    let (kernel, stream, grid) = (rig.kernels()?.copy_words, rig.stream()?, Grid::linear(1));
    let (mut out, input, floats) =
        (rig.filled(1, &stream)?, rig.filled(2, &stream)?, Buffer::<f32>::zeroed(4, &stream)?);
    // A launch that was accepted must not vouch for later ones.
    // SAFETY: the grid has a thread for the one word.
    unsafe { kernel.launch(grid, (&mut rig.filled(0, &stream)?, &input, 1u32), &stream) }?;
    // SAFETY: arguments that the Rust body does not take never reach the driver.
    let launched = unsafe {
        [
            kernel.launch(grid, (&mut out, &input), &stream),
            kernel.launch(grid, (&mut out, &input, 1u32, 1u32), &stream),
            kernel.launch(grid, (&mut out, &input, 1u64), &stream),
            kernel.launch(grid, (&mut out, &floats, 1u32), &stream),
            kernel.launch(grid, (&out, &input, 1u32), &stream),
        ]
    };
    for launched in launched {
        refused!(launched, InvalidArgument);
    }
    holds(&out, 1)
}

fn buffer_of_another_device_is_refused(rig: &Rig) -> Verdict {
    let (kernels, stream) = (rig.kernels()?, rig.stream()?);
    let (mut ours, mut theirs) = (rig.filled(1, &stream)?, Buffer::zeroed(LEN, rig.other_device()?)?);
    refused!(kernels.copy(&mut ours, &theirs, &stream), WrongDevice);
    refused!(kernels.scale_and_add(&mut theirs, [1, 1], None), WrongDevice);
    holds(&ours, 1).and(holds(&theirs, 0))
}

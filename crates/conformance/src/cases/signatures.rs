//! Arguments against the types in a kernel's source, which is in `signatures.cu`.

use anyaccel_core::{ArgList, Args, Buffer, Error, Grid, Kernel, Pod, Program, bf16, f16};

use crate::rig::{LEN, Rig, holds, stays_pending};
use crate::verdict::{Stop, Verdict, same};

cases! {
    argument_of_another_type_is_refused_by_its_parameters_name,
    kernels_of_templates_and_macros_are_checked_too,
    bytes_vectors_and_structs_are_taken,
    shared_buffer_for_a_pointer_that_is_not_const_is_ordered_as_a_write,
    threads_that_share_such_a_buffer_take_turns,
}

fn kernel(rig: &Rig, name: &str) -> Verdict<Kernel> {
    // Names that a program may well define must not reach the lines that read its signatures.
    let program = Program::source(include_str!("../signatures.cu")).define("Element", "int").define("Of", 1);
    rig.compile(&program.instantiate("clear<nv_bfloat16>"), name)
}

fn zeros<T: Pod>(rig: &Rig) -> Verdict<Buffer<T>> {
    Ok(Buffer::zeroed(16, rig.device)?)
}

fn launch<const N: usize>(kernel: &Kernel, arguments: impl Args<N>) -> anyaccel_core::Result<()> {
    // SAFETY: with one thread, these kernels use only the first element of each buffer.
    unsafe { kernel.launch(Grid::new([1], [1]), arguments, None) }
}

#[track_caller]
fn refused_for(launched: anyaccel_core::Result<()>, words: &str) -> Verdict {
    match launched {
        Err(Error::InvalidArgument { reason, .. }) if reason.contains(words) => Ok(()),
        other => {
            Err(Stop::failed(format_args!("the launch gave {other:?}, not an error that says {words:?}")))
        }
    }
}

fn argument_of_another_type_is_refused_by_its_parameters_name(rig: &Rig) -> Verdict {
    let (scale, mut x) = (kernel(rig, "scale")?, Buffer::from_slice(&[2.0f32], rig.device)?);
    launch(&scale, (&mut x, 3.0f32))?;
    refused_for(launch(&scale, (&mut x, 3i32)), "takes f32 as argument 2, `float by`, not i32")?;
    refused_for(launch(&scale, (&mut x, 3.0f64)), "`float by`, not f64")?;
    refused_for(launch(&scale, (&mut x, &zeros::<f32>(rig)?)), "`float by`")?;
    refused_for(
        launch(&scale, (&mut zeros::<bf16>(rig)?, 3.0f32)),
        "a buffer of f32 as argument 1, `float* x`",
    )?;
    refused_for(launch(&scale, (&mut zeros::<u32>(rig)?, 3.0f32)), "`float* x`")?;
    refused_for(launch(&scale, (3.0f64, 3.0f32)), "`float* x`")?;
    refused_for(launch(&scale, (&mut x,)), "takes 2 arguments")?;
    let mut list = ArgList::new();
    list.push(&mut x).push(3u32);
    // SAFETY: the launch is refused.
    refused_for(unsafe { scale.launch_list(Grid::new([1], [1]), list, None) }, "`float by`")?;
    same(&x.to_vec(None)?, &[6.0])
}

fn kernels_of_templates_and_macros_are_checked_too(rig: &Rig) -> Verdict {
    let (clear, first) = (kernel(rig, "clear<nv_bfloat16>")?, kernel(rig, "first_half")?);
    let (mut halves, mut brains) = (zeros::<f16>(rig)?, zeros::<bf16>(rig)?);
    launch(&clear, (&mut brains,))?;
    refused_for(launch(&clear, (&mut halves,)), "a buffer of bf16 as argument 1, `Type* x`")?;
    launch(&first, (&mut halves, &zeros::<f16>(rig)?))?;
    refused_for(launch(&first, (&mut halves, &brains)), "a buffer of f16 as argument 2")?;
    let (first, mut signed) = (kernel(rig, "first_word")?, zeros::<i32>(rig)?);
    launch(&first, (&mut signed, &zeros::<u8>(rig)?))?;
    refused_for(launch(&first, (&mut signed, &zeros::<u64>(rig)?)), "a buffer of u32 or i32")
}

fn bytes_vectors_and_structs_are_taken(rig: &Rig) -> Verdict {
    let ignore = kernel(rig, "tables::ignore")?;
    let (floats, brains, fours) = (zeros::<f32>(rig)?, zeros::<bf16>(rig)?, zeros::<[f32; 4]>(rig)?);
    let (addresses, pair) = (zeros::<u64>(rig)?, [0u32; 2]);
    launch(&ignore, (&brains, &floats, &floats, &brains, &floats, &floats, &addresses, pair, 1i32))?;
    launch(&ignore, (&fours, floats.raw(), &fours, 0u64, &fours, &brains, &addresses, pair, 1u32))?;
    let wrong_vector = (&brains, &floats, &brains, &brains, &floats, &floats, &addresses, pair, 1i32);
    refused_for(launch(&ignore, wrong_vector), "a buffer of 4 × f32 as argument 3")?;
    let wrong_struct = (&brains, &floats, &floats, &brains, &floats, &floats, &addresses, [0u32; 3], 1i32);
    refused_for(launch(&ignore, wrong_struct), "a struct of 8 bytes as argument 8, `Pair pair`")
}

fn shared_buffer_for_a_pointer_that_is_not_const_is_ordered_as_a_write(rig: &Rig) -> Verdict {
    let (increment, [a, b, c]) = (kernel(rig, "increment")?, rig.lanes()?);
    let (words, mut before, mut after) = (rig.filled(1, &a)?, rig.filled(0, &a)?, rig.filled(0, &c)?);
    let gate = rig.hold(&a)?;
    rig.copy(&mut before, &words, &a)?;
    let mut list = ArgList::new();
    list.push(&words);
    // SAFETY: there is a thread for each word, and no other thread has them.
    unsafe {
        increment.launch_list(Grid::linear(LEN), list, &b)?;
        stays_pending(&b)?;
        rig.copy(&mut after, &words, &c)?;
        // The second time, the types are known.
        increment.launch(Grid::linear(LEN), (&words,), &b)?;
        rig.copy(&mut after, &words, &c)?;
        increment.launch(Grid::linear(LEN), (&words,), &b)?;
    }
    stays_pending(&c)?;
    gate.open()?;
    holds(&before, 1)?;
    holds(&after, 3)?;
    holds(&words, 4)
}

fn threads_that_share_such_a_buffer_take_turns(rig: &Rig) -> Verdict {
    let (increment, streams) = (kernel(rig, "increment")?, rig.lanes()?);
    let words = Buffer::<u32>::zeroed(4096, &streams[0])?;
    // SAFETY: there is a thread for each word, and nothing reads them meanwhile but these launches.
    let launch = |stream| unsafe { increment.launch(Grid::linear(4096), (&words,), stream) };
    let outcomes = std::thread::scope(|scope| {
        let start = |stream| scope.spawn(move || (0..200).try_for_each(|_| launch(stream)));
        streams.each_ref().map(start).map(|thread| thread.join())
    });
    for outcome in outcomes {
        outcome.map_err(|_| Stop::failed("a thread panicked"))??;
    }
    same(&words.to_vec(None)?, &[600; 4096])
}

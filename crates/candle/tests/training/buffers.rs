//! anyaccel's work on tensors: its order with candle's, and what is refused.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyaccel::{Buffer, Graph, Grid, Kernel, Priority, Program, Stream};
use anyaccel_candle::{custom_op, with_buffers};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Storage};

use super::*;

/// A stream that is not candle's, and is busy for a tenth of a second.
fn busy_stream() -> Stream {
    let source = r#"extern "C" __global__ void dawdle() {
        for (long long start = clock64(); clock64() - start < 200000000;) {}
    }"#;
    let body = || std::thread::sleep(Duration::from_millis(100));
    let kernel = Kernel::new(&Program::source(source), "dawdle", body, assigned()).unwrap();
    let stream = assigned().manager().create_stream(assigned(), Priority::NORMAL).unwrap();
    // SAFETY: the kernel takes no arguments.
    unsafe { kernel.launch(Grid::linear(1), (), &stream) }.unwrap();
    stream
}

#[test]
fn candle_reads_an_output_only_after_our_work_on_another_stream() -> Result<()> {
    let ramp = Tensor::arange(0f32, 4096.0, &assigned_device()?)?;
    let (input, stream) = ((&ramp + 1.0)?, busy_stream());
    let [copy] = with_buffers(assigned(), [&input], [(ramp.dims(), DType::F32)], |[input], [copy]| {
        copy.view_mut::<f32>()?.copy_from(input.view()?, &stream)
    })?;
    assert_same(&(copy - 1.0)?, &ramp);
    Ok(())
}

#[test]
fn candle_overwrites_or_frees_an_input_only_after_our_work_however_that_ends() -> Result<()> {
    let device = assigned_device()?;
    for ending in ["success", "error", "panic"] {
        let (kept, freed) = (Var::ones(4096, DType::F32, &device)?, Tensor::ones(4096, DType::F32, &device)?);
        let mut copies = [(); 2].map(|()| Buffer::<f32>::zeroed(4096, assigned()).unwrap());
        let stream = busy_stream();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            with_buffers(assigned(), [&kept, &freed], [], |inputs, []| {
                for (copy, input) in copies.iter_mut().zip(inputs) {
                    copy.copy_from(input.view()?, &stream)?;
                }
                assert_ne!(ending, "panic");
                if ending == "error" { inputs[0].view::<u8>().map(drop) } else { Ok(()) }
            })
        }));
        assert_eq!(outcome.map_or("panic", |result| result.map_or("error", |[]| "success")), ending);
        drop(freed);
        kept.set(&Tensor::zeros(4096, DType::F32, &device)?)?;
        assert!(copies.iter().all(|copy| copy.to_vec(None).unwrap() == [1.0; 4096]), "after {ending}");
    }
    Ok(())
}

#[test]
fn overlapping_inputs_are_read_whole_while_another_thread_sets_them() -> Result<()> {
    let device = assigned_device()?;
    let (variable, done) = (Var::zeros(2048, DType::U32, &device)?, AtomicBool::new(false));
    let views = [variable.narrow(0, 0, 1024)?, variable.narrow(0, 1023, 1024)?];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for value in (0u32..).take_while(|_| !done.load(Ordering::Relaxed)) {
                variable.set(&Tensor::new(vec![value; 2048], &device).unwrap()).unwrap();
            }
        });
        let torn = (0..50).map(|_| {
            let [both] =
                with_buffers(assigned(), views.each_ref(), [(&[2048], DType::U32)], |inputs, [both]| {
                    let mut both = both.view_mut::<u32>()?;
                    both.slice_mut(..1024)?.copy_from(inputs[0].view()?, None)?;
                    both.slice_mut(1024..)?.copy_from(inputs[1].view()?, None)
                })?;
            let both = both.to_vec1::<u32>()?;
            Ok(both != [both[0]; 2048])
        });
        let torn = torn.collect::<Result<Vec<_>>>();
        done.store(true, Ordering::Relaxed);
        assert_eq!(torn?, [false; 50]);
        Ok(())
    })
}

#[test]
fn no_graph_can_keep_a_tensors_memory() -> Result<()> {
    let (device, x) = (assigned(), Tensor::ones(4, DType::F32, &assigned_device()?)?);
    let mut own = Buffer::<f32>::zeroed(4, device).unwrap();
    let reading = with_buffers(device, [&x], [], |[x], []| {
        Graph::capture(device, || own.copy_from(x.view()?, None)).map(drop)
    });
    assert_fails(reading, "cannot capture");
    let writing = with_buffers(device, [], [(&[4], DType::F32)], |[], [y]| {
        Graph::capture(device, || y.view_mut()?.fill(1f32, None)).map(drop)
    });
    assert_fails(writing, "cannot capture");
    let within = || {
        assert_fails(with_buffers(device, [&x], [], |_, _| unreachable!()), "cannot capture");
        own.fill(0.0, None)
    };
    Graph::capture(device, within).unwrap();
    Ok(())
}

#[test]
fn wrong_types_devices_and_sizes_are_refused() -> Result<()> {
    let (device, x) = (assigned(), Tensor::ones(4, DType::F32, &assigned_device()?)?);
    let input = |device, x: &Tensor| with_buffers(device, [x], [], |[x], []| x.view::<u32>().map(drop));
    let output = |new| with_buffers(device, [], [new], |[], [y]| y.view_mut::<f32>().map(drop));
    assert_fails(input(device, &x), "an input of type f32 cannot be viewed as u32");
    with_buffers(device, [&x], [], |[x], []| {
        assert!(matches!(x.view::<u32>(), Err(anyaccel::Error::InvalidArgument { .. })));
        Ok(())
    })?;
    assert_fails(output((&[1], DType::I32)), "an output of type i32 cannot be viewed as f32");
    assert_fails(output((&[1], DType::F8E4M3)), "no buffers of this tensor's type");
    assert_fails(output((&[1 << 32, 1 << 32], DType::F32)), "too large");

    let cpu = anyaccel::CpuManager::new().device(0).unwrap();
    assert_fails(with_buffers(cpu, [], [(&[1 << 55], DType::F32)], |_, _| Ok(())), "too large for the host");
    let short = Tensor::from_storage(Storage::Cpu(CpuStorage::U32(vec![0; 3])), 4, BackpropOp::none(), false);
    assert_fails(input(cpu, &short), "larger than its storage");
    assert_fails(input(cpu, &short.narrow(0, 3, 1)?), "larger than its storage");
    if device != cpu {
        assert_fails(input(cpu, &x), "is not on the device");
        assert_fails(input(device, &x.to_device(&Device::Cpu)?), "is not on the device");
    }
    Ok(())
}

#[test]
fn gradients_reach_the_inputs_that_they_are_for() -> Result<()> {
    let device = assigned_device()?;
    let (constant, x) = (Tensor::ones(1, DType::F32, &device)?, Var::ones(1, DType::F32, &device)?);
    let [a, b, c] = [1.0, 10.0, 100.0].map(|scale| x.affine(scale, 0.0).unwrap());
    let apply = |inputs| {
        custom_op(
            assigned(),
            inputs,
            (&[1], DType::F32),
            |_, _| Ok(()),
            |_, _, dy| Ok([Some((dy * 2.0)?), Some((dy * 7.0)?), None, Some((dy * 3.0)?)]),
        )
    };
    assert_eq!(values(apply([&a, &constant, &b, &c])?.backward()?.get(&x).unwrap())?, [302.0]);
    assert!(!apply([&constant; 4])?.track_op());
    assert_fails(apply([&a, &b, &c, &x]), "candle allows three");

    let [y] = with_buffers(assigned(), [&constant, &a], [(&[1], DType::F32)], |_, _| Ok(()))?;
    assert_fails(y.backward(), "has no gradient");
    assert_eq!(values((y.detach() + b)?.backward()?.get(&x).unwrap())?, [10.0]);
    Ok(())
}

#[test]
fn backward_pass_is_refused_whichever_input_leads_to_a_variable() -> Result<()> {
    let x = Var::new(&[1f32, 2.0], &assigned_device()?)?;
    let mask = x.ge(0f32)?;
    // candle tracks each of these, and its backward pass skips them.
    for skipped in [mask.to_dtype(DType::F32)?, mask, x.round()?, x.sign()?] {
        for place in 0..6 {
            let mut inputs = [&skipped; 6];
            inputs[place] = &x;
            let [y] = with_buffers(assigned(), inputs, [(&[2], DType::F32)], |_, _| Ok(()))?;
            assert_fails((y + x.as_tensor())?.backward(), "has no gradient");
        }
        let [y] = with_buffers(assigned(), [&skipped; 6], [(&[2], DType::F32)], |_, _| Ok(()))?;
        assert_eq!(values((y + x.as_tensor())?.backward()?.get(&x).unwrap())?, [1.0, 1.0]);
    }
    Ok(())
}

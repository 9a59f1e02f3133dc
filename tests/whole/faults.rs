//! What happens when the driver fails.

use std::cell::RefCell;

use anyaccel::{
    Buffer, Device, DeviceManager, Error, Graph, Grid, Kernel, PinnedBuffer, Prefetcher, Priority, Program,
    Result, Wait,
};
use anyaccel_harness::{Control, Sim, eventually};

use crate::support::{MIB, assigned, stream};
use crate::trainer::Trainer;

/// Causes `fault`, then checks that every call names it and that nothing panics on the way out.
fn everything_names_the_first_fault(device: Device, fault: impl FnOnce(&anyaccel::Stream)) {
    thread_local!(static KEPT: RefCell<Vec<Box<dyn std::any::Any>>> = RefCell::default());
    let (manager, stream) = (device.manager(), stream(device));
    let mut buffer = Buffer::<u8>::zeroed(2 * MIB, &stream).unwrap();
    let mut pinned = PinnedBuffer::<u8>::new(2 * MIB, device).unwrap();
    let mut graph = Graph::capture(&stream, || buffer.fill(1, None)).unwrap();
    graph.replay(&stream).unwrap();
    let event = stream.record().unwrap();
    fault(&stream);
    let first = stream.synchronize().unwrap_err().to_string();
    assert!(first.contains("ILLEGAL_ADDRESS") && first.contains("must restart"), "{first}");
    let (sender, called) = std::sync::mpsc::channel();
    event.on_complete(move |outcome| sender.send(outcome).unwrap());
    for outcome in [
        called.recv().unwrap(),
        buffer.fill(0, None),
        buffer.to_vec(&stream).map(drop),
        buffer.upload_pinned(&pinned, &stream),
        pinned.write().map(drop),
        graph.replay(None),
        event.wait(),
        stream.query().map(drop),
        stream.record().map(drop),
        Buffer::<u8>::new(2 * MIB, &stream).map(drop),
        Prefetcher::new([vec![0u8]], 1, device).map(drop),
        manager.pooled_stream(device, Priority::NORMAL).map(drop),
        manager.stream_context(&stream).map(drop),
        manager.synchronize(device),
        device.empty_cache(),
    ] {
        assert_eq!(outcome.unwrap_err().to_string(), first);
    }
    drop((graph, pinned));
    let keep = move || KEPT.with_borrow_mut(|kept| kept.push(Box::new((buffer, event, stream))));
    std::thread::spawn(keep).join().unwrap();
}

fn write_through_null(stream: &anyaccel::Stream) {
    let program =
        Program::source(r#"extern "C" __global__ void stray(volatile int* nowhere) { *nowhere = 1; }"#);
    let kernel = Kernel::from_source(&program, "stray", stream.device()).unwrap();
    // SAFETY: the device stops the access; no memory is changed.
    unsafe { kernel.launch(Grid::linear(1), (0u64,), stream) }.unwrap();
}

#[test]
fn after_a_fault_every_call_names_it_and_dropping_is_quiet() {
    Sim::cuda().run(|sim| everything_names_the_first_fault(assigned(), |_| sim.fault()));
}

#[anyaccel_attributes::compiler_test]
fn an_illegal_address_is_such_a_fault_with_a_compiler() {
    Sim::cuda().run(|_| everything_names_the_first_fault(assigned(), write_through_null));
}

#[test]
#[ignore = "needs a GPU, and a process of its own"]
fn an_illegal_address_is_such_a_fault_on_a_gpu() {
    everything_names_the_first_fault(assigned(), write_through_null);
}

#[test]
fn objects_in_thread_locals_can_be_used_and_dropped_as_the_thread_ends() {
    struct Late(Buffer<u8>, #[allow(dead_code)] anyaccel::Context);
    impl Drop for Late {
        fn drop(&mut self) {
            assert_eq!(self.0.to_vec(None).unwrap(), [0; 4]);
        }
    }
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    Sim::cuda().run(|_| {
        // Touching ours first makes it outlive anyaccel's own.
        let thread = std::thread::spawn(|| {
            LATE.with_borrow_mut(|late| {
                let context = assigned().manager().stream_context(&stream(assigned())).unwrap();
                *late = Some(Late(Buffer::zeroed(4, assigned()).unwrap(), context));
            });
        });
        thread.join().unwrap();
    });
}

/// Fails each driver call of `step` in turn. The simulation itself reports memory that is freed too early.
fn fail_each_call<T: PartialEq + std::fmt::Debug>(sim: &Control, code: i32, step: impl Fn() -> Result<T>) {
    let settled = || {
        assigned().manager().synchronize(assigned()).unwrap();
        // A graph is destroyed in the background, and only then gives up its buffers.
        let (sender, idle) = std::sync::mpsc::channel();
        std::thread::sleep(std::time::Duration::from_millis(3));
        anyaccel::Request::new().on_complete(move |_| sender.send(()).unwrap());
        idle.recv().unwrap();
        assigned().empty_cache().unwrap();
        assigned().memory_stats().unwrap()
    };
    let expected = step().unwrap();
    settled();
    let before = sim.live();
    let mut failed = Vec::new();
    for nth in 1.. {
        sim.fail("", nth, code);
        let outcome = step();
        let calls = sim.stop_failing();
        match outcome {
            Ok(result) => assert_eq!(result, expected, "after failing {calls:?}"),
            Err(error) => assert!(
                matches!(error, Error::Driver { .. } | Error::OutOfMemory { .. }),
                "{calls:?}: {error}"
            ),
        }
        let stats = settled();
        assert_eq!((stats.reserved_bytes, stats.pinned_bytes), (0, 0), "after failing {calls:?}");
        assert_eq!(sim.live().events, 0, "after failing {calls:?}");
        if calls.is_empty() {
            break;
        }
        failed.extend(calls);
    }
    assert_eq!(step().unwrap(), expected);
    settled();
    assert!(failed.len() > 30, "{failed:?}");
    // What the driver refused to destroy is all that may be left. Streams are pooled.
    let (live, refused) =
        (sim.live(), |prefix: &str| failed.iter().filter(|call| call.starts_with(prefix)).count());
    assert_eq!(
        (live.allocations, live.modules, live.streams),
        (0, before.modules, before.streams),
        "{live:?}"
    );
    assert_eq!(live.pinned_bytes as u64, assigned().memory_stats().unwrap().staging_bytes);
    assert!(live.graphs + live.executables <= refused("cuGraph"), "{live:?}");
    assert_eq!(live.events, 0);
}

#[test]
fn failing_any_call_of_a_round_of_transfers_gives_an_error_or_the_right_result() {
    let round = || {
        let (device, manager) = (assigned(), assigned().manager());
        let (first, second) =
            (manager.create_stream(device, Priority::HIGH)?, manager.default_stream(device)?);
        let large = Buffer::from_slice(&vec![7u8; 4 * MIB + 1], &first)?;
        let mut small = Buffer::new(1000, &second)?;
        small.upload_pinned(&PinnedBuffer::from_slice(&[3u8; 1000], device)?, &first)?;
        let mut copy = large.clone_to(&second)?;
        copy.slice_mut(..1000)?.copy_from(&small, &second)?;
        drop((large, small));
        Buffer::<u8>::zeroed(4 * MIB + 1, &first)?;
        Ok(copy.to_vec(&first)?[998..1002].to_vec())
    };
    // An invalid value, and running out of memory.
    for code in [1, 2] {
        Sim::cuda().delays(1).run(|sim| fail_each_call(sim, code, round));
    }
}

#[anyaccel_attributes::compiler_test]
fn failing_any_call_of_a_training_step_gives_an_error_or_the_right_result_with_a_compiler() {
    Sim::cuda().delays(1).run(|sim| {
        let (world, batch) = (anyaccel::Communicator::join(assigned()).unwrap(), Trainer::batch());
        // It keeps the program loaded from one step to the next.
        let program = Program::source(include_str!("../../examples/train/kernels.cu"));
        Kernel::from_source(&program, "update", assigned()).unwrap();
        fail_each_call(sim, 1, || {
            let mut model = Trainer::new(&world)?;
            for batch in Prefetcher::new([batch.clone(), batch.clone()], 2, assigned())? {
                model.train(&batch?)?;
            }
            model.take_loss()
        });
    });
}

/// As on WSL and on virtual GPUs.
#[anyaccel_attributes::compiler_test]
fn a_model_trains_whichever_call_of_virtual_memory_is_refused_with_a_compiler() {
    for call in
        ["GetAllocationGranularity", "AddressReserve", "Create", "Map", "SetAccess", "Release", "Unmap"]
    {
        Sim::cuda().run(|sim| {
            const NOT_SUPPORTED: i32 = 801;
            (1..=200).for_each(|nth| sim.fail(&format!("cuMem{call}"), nth, NOT_SUPPORTED));
            let world = anyaccel::Communicator::join(assigned()).unwrap();
            let mut model = Trainer::new(&world).unwrap();
            let batch = Buffer::from_slice(&Trainer::batch(), assigned()).unwrap();
            let mut graph = Graph::capture(assigned(), || model.train(&batch)).unwrap();
            let losses = [(); 4].map(|()| graph.replay(None).and_then(|_| model.take_loss()).unwrap());
            assert!(losses.is_sorted_by(|earlier, later| *later < earlier * 0.99), "{losses:?}");
            assert!(!sim.stop_failing().is_empty() && sim.count("cuMemAlloc") > 0);
        });
    }
}

#[test]
fn communicators_that_come_and_go_leave_no_events() {
    Sim::cuda().run(|sim| {
        let (device, stream) = (assigned(), stream(assigned()));
        let mut data = Buffer::<f32>::zeroed(8, &stream).unwrap();
        for _ in 0..40 {
            let world = anyaccel::Communicator::join(device).unwrap();
            world.all_reduce(&mut data, anyaccel::Reduction::Sum).unwrap().wait().unwrap();
        }
        assert!(sim.live().events < 10, "only the latest may keep any: {:?}", sim.live());
        device.empty_cache().unwrap();
        assert_eq!(sim.live().events, 0);
    });
}

#[test]
fn a_failed_capture_call_leaves_the_stream_usable() {
    Sim::cuda().run(|sim| {
        let (stream, side) = (stream(assigned()), stream(assigned()));
        let (mut a, mut b) = (Buffer::<u8>::zeroed(8, &stream).unwrap(), Buffer::zeroed(8, &stream).unwrap());
        for value in 1.. {
            sim.fail("", value.into(), 1);
            let graph = Graph::capture(&stream, || a.fill(value, &side).and_then(|()| b.copy_from(&a, None)));
            let done = sim.stop_failing().is_empty();
            match graph {
                Ok(mut graph) => graph.replay(&stream).unwrap(),
                Err(_) => b.fill(value, &stream).unwrap(),
            }
            assert_eq!(b.to_vec(&side).unwrap(), [value; 8]);
            if done {
                return assert!(value > 10);
            }
        }
    });
}

#[test]
fn a_small_download_reports_a_wait_for_earlier_work_that_fails_once() {
    Sim::cuda().run(|sim| {
        let buffer = Buffer::<u8>::zeroed(64, assigned()).unwrap();
        sim.fail("cuStreamSynchronize", 1, 1);
        assert!(matches!(buffer.to_vec(None), Err(Error::Driver { .. })));
        assert_eq!(buffer.to_vec(None).unwrap(), [0; 64]);
        assert_eq!(sim.count("cuMemHostAlloc"), 1, "the page is not lost");
    });
}

#[test]
fn a_page_that_a_failed_download_may_still_write_serves_no_other() {
    Sim::cuda().run(|sim| {
        let (held, free) = (stream(assigned()), stream(assigned()));
        let other = Buffer::from_slice(&[9u8; 64], &free).unwrap();
        let gate = sim.hold(held.raw().0);
        let buffer = Buffer::<u8>::zeroed(64, &held).unwrap();
        for call in ["cuStreamSynchronize", "cuStreamQuery", "cuEventSynchronize"] {
            (1..=50).for_each(|nth| sim.fail(call, nth, 1));
        }
        let mut target = [1; 64];
        assert!(matches!(buffer.download(&mut target, &held), Err(Error::Driver { .. })));
        sim.stop_failing();
        assert_eq!(other.to_vec(&free).unwrap(), [9; 64]);
        assert_eq!(sim.count("cuMemHostAlloc"), 2);
        drop(gate);
        held.synchronize().unwrap();
        assert_eq!(target, [1; 64]);
    });
}

#[test]
fn a_download_outlasts_a_driver_that_refuses_to_wait_for_it() {
    Sim::cuda().run(|sim| {
        let stream = stream(assigned());
        let buffer = Buffer::from_slice(&[7u8; 64], &stream).unwrap();
        stream.synchronize().unwrap();
        // Into pinned memory, a driver's copy is still running when the call returns.
        let mut target = anyaccel::PinnedBuffer::from_slice(&[0u8; 64], assigned()).unwrap();
        for call in ["cuStreamSynchronize", "cuStreamQuery", "cuEventSynchronize"] {
            (1..=50).for_each(|nth| sim.fail(call, nth, 1));
        }
        let gate = sim.hold(stream.raw().0);
        std::thread::scope(|scope| {
            let download = scope.spawn(|| buffer.download(target.write().unwrap(), &stream));
            eventually(|| sim.count("cuStreamSynchronize") >= 50 || download.is_finished());
            assert!(!download.is_finished(), "the memory was given back while the copy was held");
            drop(gate);
            download.join().unwrap().unwrap();
        });
        assert_eq!(target.read().unwrap(), [7; 64]);
    });
}

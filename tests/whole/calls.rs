//! Which driver calls are made, and on which device.

use anyaccel::{Buffer, DeviceManager, Graph, PinnedBuffer, Prefetcher, Priority, Wait};
use anyaccel_harness::{Sim, eventually};

use crate::support::{MIB, assigned, in_time, stream};
use crate::trainer::Trainer;

#[test]
fn work_that_stays_on_one_stream_makes_no_event_call() {
    Sim::cuda().run(|sim| {
        let stream = stream(assigned());
        let mut total = Buffer::from_slice(&[0u32; 1024], &stream).unwrap();
        for round in 0..200 {
            let mut part = Buffer::new(1024 + round as usize * 4000, &stream).unwrap();
            part.fill(round, &stream).unwrap();
            total.copy_from(part.slice(..1024).unwrap(), &stream).unwrap();
        }
        assert_eq!(total.to_vec(&stream).unwrap(), [199; 1024]);
        assert_eq!((sim.count("cuEvent"), sim.count("cuStreamWaitEvent")), (0, 0), "{:?}", sim.calls());
    });
}

#[test]
fn a_branch_of_a_graph_waits_once_for_each_write_of_another() {
    Sim::cuda().run(|sim| {
        let (device, side) = (assigned(), stream(assigned()));
        let [mut weights, mut out] = [0; 2].map(|_| Buffer::<u8>::zeroed(64, device).unwrap());
        let step = || {
            for value in [1, 2] {
                weights.fill(value, &side)?;
                sim.reset_calls();
                (0..100).try_for_each(|_| out.copy_from(&weights, None))?;
                assert_eq!(sim.count("cuStreamWaitEvent"), 1);
            }
            Ok(())
        };
        anyaccel::Graph::capture(device, step).unwrap().replay(None).unwrap();
        assert_eq!(out.to_vec(None).unwrap(), [2; 64]);
    });
}

#[test]
fn a_stream_waits_once_for_what_it_reads_again_and_again() {
    Sim::cuda().run(|sim| {
        let (writer, reader) = (stream(assigned()), stream(assigned()));
        let _gate = sim.hold(writer.raw().0);
        let (weights, mut out) =
            (Buffer::<u8>::zeroed(64, &writer).unwrap(), Buffer::new(64, &reader).unwrap());
        let mut read = || (0..100).for_each(|_| out.copy_from(&weights, &reader).unwrap());
        read();
        assert_eq!(sim.count("cuStreamWaitEvent"), 1);
        sim.reset_calls();
        read();
        assert_eq!(sim.count("cuEvent"), 0, "a buffer that has settled on one stream is free again");
    });
}

#[test]
fn small_buffers_that_cross_streams_are_reused_with_few_questions_to_the_driver() {
    Sim::cuda().run(|sim| {
        let streams = [stream(assigned()), stream(assigned())];
        let mut last = Buffer::from_slice(&[7u32; 8], &streams[0]).unwrap();
        let reserved = assigned().memory_stats().unwrap().reserved_bytes;
        for stream in streams.iter().cycle().take(640) {
            last = last.clone_to(stream).unwrap();
        }
        assert_eq!(last.to_vec(None).unwrap(), [7; 8]);
        assert!(sim.count("cuEventQuery") <= 640 / 8, "{:?}", sim.calls());
        assert_eq!(assigned().memory_stats().unwrap().reserved_bytes, reserved);
    });
}

#[test]
fn a_small_buffer_that_another_stream_still_reads_is_not_reused() {
    Sim::cuda().run(|sim| {
        let (home, reader) = (stream(assigned()), stream(assigned()));
        let filled = |value: u32| {
            let mut buffer = Buffer::new(8, &home).unwrap();
            buffer.fill(value, &home).unwrap();
            buffer
        };
        let gate = sim.hold(reader.raw().0);
        let copy = filled(7).clone_to(&reader).unwrap();
        assert_eq!(filled(9).to_vec(&home).unwrap(), [9; 8]);
        drop(gate);
        assert_eq!(copy.to_vec(&reader).unwrap(), [7; 8]);
    });
}

#[test]
fn a_small_download_behind_work_is_one_copy_and_one_wait() {
    Sim::cuda().delays(1).run(|sim| {
        let mut loss = Buffer::<u32>::new(128, assigned()).unwrap();
        sim.reset_calls();
        for value in 0..20 {
            loss.fill(value, None).unwrap();
            assert_eq!(loss.to_vec(None).unwrap(), [value; 128]);
        }
        let counts = ["cuMemcpy", "cuStreamSynchronize", "cuMemHostAlloc"].map(|call| sim.count(call));
        assert_eq!(counts, [20, 20, 1], "{:?}", sim.calls());
    });
}

#[test]
fn a_driver_that_pins_nothing_is_not_asked_again_for_each_small_download() {
    Sim::cuda().run(|sim| {
        let loss = Buffer::from_slice(&[7u32; 128], assigned()).unwrap();
        (1..=20).for_each(|nth| sim.fail("cuMemHostAlloc", nth, 2));
        (0..20).for_each(|_| assert_eq!(loss.to_vec(None).unwrap(), [7; 128]));
        assert_eq!(sim.stop_failing().len(), 4, "once for each page");
    });
}

#[test]
fn small_downloads_that_wait_hold_up_no_other_and_each_gets_its_own_data() {
    Sim::cuda().run(|sim| {
        let held: Vec<_> = (0..8).map(|_| stream(assigned())).collect();
        let gates: Vec<_> = held.iter().map(|stream| sim.hold(stream.raw().0)).collect();
        let download = |value: u32, stream| {
            let mut buffer = Buffer::new(64, stream).unwrap();
            buffer.fill(value, stream).unwrap();
            assert_eq!(buffer.to_vec(stream).unwrap(), [value; 64]);
        };
        let free = stream(assigned());
        sim.reset_calls();
        std::thread::scope(|scope| {
            (0..).zip(&held).for_each(|(value, stream)| _ = scope.spawn(move || download(value, stream)));
            eventually(|| sim.count("cuStreamSynchronize") >= held.len());
            download(99, &free);
            drop(gates);
        });
    });
}

#[test]
fn a_taker_of_batches_may_wait_for_the_source_to_be_read() {
    Sim::cuda().run(|_| {
        in_time(|| {
            let (requests, source) = std::sync::mpsc::sync_channel(0);
            let mut batches = Prefetcher::new(source, 16, assigned()).unwrap();
            (0..16u32).for_each(|n| requests.send(vec![n; 4]).unwrap());
            for n in 0..40u32 {
                // The line is full, so the thread goes to sleep.
                std::thread::sleep(std::time::Duration::from_millis(2));
                assert_eq!(batches.next().unwrap().unwrap().to_vec(None).unwrap(), [n; 4]);
                requests.send(vec![n + 16; 4]).unwrap();
            }
        })
    });
}

#[test]
fn taking_a_batch_that_is_ready_never_waits_for_the_device() {
    Sim::cuda().run(|sim| {
        let ((drawn, draws), reader) = (std::sync::mpsc::channel(), stream(assigned()));
        let source = (0..12).map(move |n| (drawn.send(n), vec![n; 4]).1);
        let mut batches = Prefetcher::new(source, 2, assigned()).unwrap();
        let kept: Vec<_> = batches.by_ref().take(8).map(Result::unwrap).collect();
        // So batch 8 is ready.
        assert!(draws.iter().any(|n| n == 9));
        let _gate = sim.hold(reader.raw().0);
        let _copies: Vec<_> = kept.into_iter().map(|batch| batch.clone_to(&reader).unwrap()).collect();
        assert_eq!(batches.next().unwrap().unwrap().to_vec(None).unwrap(), [8; 4]);
    });
}

#[test]
fn a_batch_can_be_taken_within_a_capture() {
    Sim::cuda().run(|_| {
        let mut batches = Prefetcher::new([vec![5u32; 4]], 1, assigned()).unwrap();
        let mut output = Buffer::<u32>::zeroed(4, assigned()).unwrap();
        let mut graph =
            Graph::capture(assigned(), || output.copy_from(&batches.next().unwrap()?, None)).unwrap();
        assert_eq!(output.to_vec(None).unwrap(), [0; 4]);
        graph.replay(None).unwrap();
        assert_eq!(output.to_vec(None).unwrap(), [5; 4]);
    });
}

#[test]
fn the_pool_is_filled_one_stream_at_a_time_and_once() {
    Sim::cuda().run(|sim| {
        let device = assigned();
        let ask = || device.manager().pooled_stream(device, Priority::NORMAL).unwrap();
        ask();
        assert_eq!(sim.count("cuStreamCreate"), 1);
        std::thread::scope(|scope| {
            (0..8).for_each(|_| _ = scope.spawn(|| (0..100).for_each(|_| drop(ask()))))
        });
        assert_eq!(sim.count("cuStreamCreate"), 32);
    });
}

#[anyaccel_attributes::compiler_test]
fn a_steady_training_step_allocates_nothing_with_a_compiler() {
    Sim::cuda().run(|sim| {
        let (device, batch) = (assigned(), Trainer::batch());
        let world = anyaccel::Communicator::join(device).unwrap();
        let mut model = Trainer::new(&world).unwrap();
        let mut input = Buffer::from_slice(&batch, device).unwrap();
        let mut graph = Graph::capture(device, || model.train(&input)).unwrap();
        for (step, batch) in Prefetcher::new(std::iter::repeat_n(batch, 40), 2, device).unwrap().enumerate() {
            if step == 10 {
                model.take_loss().unwrap();
                sim.reset_calls();
            }
            input.copy_from(&batch.unwrap(), None).unwrap();
            if step % 2 == 0 { graph.replay(None) } else { model.train(&input) }.unwrap();
        }
        assert!(model.take_loss().unwrap() > 0.0);
        assert_eq!((sim.count("cuGraphLaunch"), sim.count("cuLaunchKernel")), (15, 15 * 7));
        assert_eq!(sim.count("cuMemAlloc") + sim.count("cuMemHostAlloc") + sim.count("cuMemFree"), 0);

        sim.reset_calls();
        let mut alone = Trainer::new(&world).unwrap();
        let input = Buffer::from_slice(&Trainer::batch(), device).unwrap();
        (0..3).for_each(|_| alone.train(&input).unwrap());
        assert_eq!(
            sim.count("cuEventRecord") + sim.count("cuStreamWaitEvent"),
            0,
            "launches on one stream need no event"
        );
    });
}

#[test]
fn a_rank_on_device_3_never_opens_device_0_from_any_thread() {
    let rank_3 = |sim: Sim| {
        sim.devices(4)
            .env("RANK", "3")
            .env("WORLD_SIZE", "4")
            .env("LOCAL_RANK", "3")
            .env("LOCAL_WORLD_SIZE", "4")
    };
    for sim in [Some(Sim::cuda()), cfg!(feature = "hip").then(Sim::hip)].into_iter().flatten() {
        rank_3(sim).run(|sim| {
            fn fresh(work: impl FnOnce() + Send) {
                std::thread::scope(|scope| _ = scope.spawn(work));
            }
            let stream = stream(assigned());
            let buffer = Buffer::from_slice(&vec![1u8; 8 * MIB], &stream).unwrap();
            let (event, (sender, called)) = (stream.record().unwrap(), std::sync::mpsc::channel());
            event.on_complete(move |outcome| sender.send(outcome).unwrap());
            called.recv().unwrap().unwrap();
            fresh(|| _ = stream.record_timed().unwrap().is_complete().unwrap());
            fresh(|| _ = stream.query().unwrap());
            fresh(|| drop(PinnedBuffer::<u8>::new(MIB, assigned()).unwrap()));
            fresh(|| assert_eq!(anyaccel::manager().unwrap().current_device().unwrap().index(), 3));
            let graph = Graph::capture(&stream, || Buffer::<u8>::zeroed(8, &stream).map(drop)).unwrap();
            fresh(move || drop((buffer, event, graph, stream)));
            fresh(|| assigned().empty_cache().unwrap());
            assert_eq!(sim.contexts(), [3]);
        });
    }
}

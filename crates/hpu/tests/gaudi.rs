//! The Gaudi backend on the simulated libraries.
#![cfg(target_os = "linux")]

use std::fmt::Debug;
use std::sync::LazyLock;

use anyaccel_core::driver::Availability;
use anyaccel_core::{
    Buffer, Device, DeviceManager, Error, Layout, PinnedBuffer, Priority, RawStream, Result, Wait,
};
use anyaccel_harness::{Driver, Sim};
use anyaccel_hpu::{HpuManager, ModuleId};

static HPU: LazyLock<HpuManager> = LazyLock::new(HpuManager::new);
const LEN: usize = 1 << 19;

fn device() -> Device {
    HPU.assigned_device().unwrap()
}

#[track_caller]
fn refusal(result: Result<impl Debug>, parts: &[&str]) -> Error {
    let error = result.unwrap_err();
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{parts:?}: {error}");
    error
}

#[test]
fn listing_with_no_gaudi_is_an_error_that_says_why() {
    for (sim, cause) in [
        (Sim::none(), "ANYACCEL_HLML_LIBRARY"),
        (Sim::gaudi().devices(0), "lists none"),
        (Sim::gaudi().driver(Driver::Stub), "kernel driver is not loaded"),
        (Sim::gaudi().env("HABANA_VISIBLE_MODULES", "-1"), "hides every card"),
    ] {
        sim.run(|_| {
            assert!(matches!(HPU.availability(), Availability::Absent(_)));
            refusal(HPU.devices(), &["hpu is not available", cause]);
        });
    }
}

#[test]
fn a_card_that_cannot_be_used_is_told_from_none() {
    for (sim, cause) in [
        (Sim::gaudi().without_library("SYNAPSE"), "ANYACCEL_SYNAPSE_LIBRARY"),
        (Sim::gaudi().without_symbol("synEventRecord"), "synEventRecord"),
        (Sim::gaudi().driver(Driver::Stub).pci_card(0x1da3, 0x1200), "kernel driver is not loaded"),
        (Sim::gaudi().devices(4).env("HABANA_VISIBLE_MODULES", "0-3"), "range"),
    ] {
        sim.run(|_| {
            assert!(matches!(HPU.availability(), Availability::Unusable(_)));
            refusal(HPU.devices(), &[cause]);
        });
    }
}

#[test]
fn listing_goes_by_module_id_and_acquires_nothing() {
    Sim::gaudi().modules(&[6, 2, 3]).memory(1 << 30).env("HABANA_VISIBLE_DEVICES", "0").run(|sim| {
        let cards: Vec<_> = HPU.devices().unwrap().into_iter().map(|device| device.info().unwrap()).collect();
        let modules: Vec<_> = cards.iter().map(|card| card.physical_id.as_ref().unwrap().as_str()).collect();
        assert_eq!(modules, ["2", "3", "6"]);
        assert!(cards[2].uuid.as_ref().unwrap().ends_with("00") && cards[2].total_memory == 1 << 30);
        HPU.diagnose().unwrap();
        assert!(!sim.started() && sim.contexts().is_empty());
    });
}

#[test]
fn module_5_alone_is_index_0() {
    Sim::gaudi().devices(8).env("HABANA_VISIBLE_MODULES", "5").env("LOCAL_RANK", "5").run(|sim| {
        assert_eq!(HPU.devices().unwrap(), [device()]);
        HPU.set_device(device()).unwrap();
        assert_eq!((device().index(), device().raw().unwrap(), sim.contexts()), (0, 0, vec![5]));
    });
}

#[test]
fn hls_module_id_comes_before_the_local_rank() {
    let node = || Sim::gaudi().devices(8).env("HABANA_VISIBLE_MODULES", "4,7,2").env("LOCAL_RANK", "1");
    node().run(|_| assert_eq!(device().index(), 1));
    node().env("HLS_MODULE_ID", " 2").run(|_| assert_eq!(device().index(), 2));
    for value in ["0", "two"] {
        node()
            .env("HLS_MODULE_ID", value)
            .run(|_| drop(refusal(HPU.assigned_device(), &["HLS_MODULE_ID", "4,7,2"])));
    }
}

#[test]
fn a_card_set_by_module_is_the_one_that_other_threads_use() {
    Sim::gaudi().modules(&[2, 3]).run(|sim| {
        refusal(HPU.backend().set_device(ModuleId::new(0)), &["\"0\"", "hpu shows 2"]);
        HPU.backend().set_device(ModuleId::new(3)).unwrap();
        let device = HPU.current_device().unwrap();
        assert_eq!((device.index(), sim.contexts()), (1, vec![3]));
        assert_eq!(std::thread::spawn(|| HPU.current_device().unwrap()).join().unwrap(), device);
    });
}

#[test]
fn a_second_card_is_refused_and_the_first_stays_usable() {
    Sim::gaudi().devices(2).run(|sim| {
        let buffer = Buffer::from_slice(&[7u8], device()).unwrap();
        let error = refusal(HPU.set_device(HPU.device(1).unwrap()), &["hpu:1", "holds module 0"]);
        assert!(matches!(error, Error::DeviceBusy { .. }));
        assert_eq!((buffer.to_vec(None).unwrap(), sim.contexts()), (vec![7], vec![0]));
    });
}

#[test]
fn a_card_held_by_another_process_has_its_own_error_and_another_can_be_taken() {
    Sim::gaudi().devices(2).busy_modules(&[0]).run(|sim| {
        let error = refusal(HPU.set_device(device()), &["module 0", "another process"]);
        assert!(matches!(error, Error::DeviceBusy { .. }));
        HPU.set_device(HPU.device(1).unwrap()).unwrap();
        assert_eq!(sim.contexts(), [1]);
    });
}

#[test]
fn a_failed_opening_holds_no_card_and_can_be_repeated() {
    for function in ["synInitialize", "synDeviceAcquireByModuleId", "synStreamCreateGeneric"] {
        Sim::gaudi().run(|sim| {
            sim.fail(function, 1, 26);
            refusal(HPU.set_device(device()), &[function, "26"]);
            HPU.set_device(device()).unwrap();
        });
    }
}

#[test]
fn a_mask_changed_after_acquiring_is_reported_and_moves_no_index() {
    Sim::gaudi().devices(4).env("HABANA_VISIBLE_MODULES", "2").run(|_| {
        assert!(HPU.is_available());
        HPU.set_device(device()).unwrap();
        // SAFETY: the card is idle, and no other thread of this child reads the environment.
        unsafe { std::env::set_var("HABANA_VISIBLE_MODULES", "3") };
        assert_eq!(device().info().unwrap().physical_id.unwrap().as_str(), "2");
        assert!(
            HPU.diagnose().unwrap().notes.iter().any(|note| note.contains("changed from \"2\" to \"3\""))
        );
    });
}

#[test]
fn every_stream_is_the_one_queue() {
    Sim::gaudi().run(|sim| {
        let queue = HPU.default_stream(device()).unwrap();
        assert!(!HPU.supports_stream());
        assert_eq!(HPU.create_stream(device(), Priority::HIGH).unwrap(), queue);
        assert_eq!(HPU.pooled_stream(device(), Priority::HIGH).unwrap(), queue);
        assert_eq!(sim.live().streams, 1);
    });
}

#[test]
fn copies_and_fills_arrive_in_order() {
    Sim::gaudi().delays(1).run(|_| {
        let data: Vec<u32> = (0..LEN as u32).collect();
        let mut buffer = Buffer::from_slice(&data, device()).unwrap();
        assert_eq!(buffer.raw() % 256, 0);
        let copy = buffer.clone_to(device()).unwrap();
        buffer.fill(0x0102_0304, None).unwrap();
        assert!(copy.to_vec(None).unwrap() == data);
        assert!(buffer.to_vec(None).unwrap() == vec![0x0102_0304; LEN]);

        let mut halves = Buffer::<u16>::zeroed(5, device()).unwrap();
        halves.slice_mut(1..4).unwrap().fill(0x0102, None).unwrap();
        assert_eq!(halves.to_vec(None).unwrap(), [0, 0x0102, 0x0102, 0x0102, 0]);
    });
}

#[test]
fn a_strided_copy_takes_one_call_for_many_rows() {
    Sim::gaudi().run(|sim| {
        const ROWS: usize = 2500;
        let data: Vec<u32> = (0..3 * ROWS as u32).collect();
        let source = Buffer::from_slice(&data, device()).unwrap();
        let mut target = Buffer::<u32>::zeroed(2 * ROWS, device()).unwrap();
        let columns = Layout::new(&[ROWS, 3]).unwrap().slice(1, 1.., 1).unwrap();
        target.copy_strided(&Layout::new(&[ROWS, 2]).unwrap(), &source, &columns, None).unwrap();
        assert_eq!(sim.count("synMemCopyAsyncMultiple"), 3);
        assert!(target.to_vec(None).unwrap().into_iter().eq(data.into_iter().filter(|n| n % 3 != 0)));
    });
}

#[test]
fn foreign_code_queues_work_through_the_raw_handles() {
    type Memset = unsafe extern "C" fn(u64, u32, usize, RawStream) -> i32;
    Sim::gaudi().delays(2).run(|sim| {
        let mut buffer = Buffer::<u32>::zeroed(LEN, device()).unwrap();
        // SAFETY: that is the function's type, and the buffer has `LEN` elements.
        let status = HPU.default_stream(device()).unwrap().lend((&mut buffer,), |queue, [address]| unsafe {
            sim.library().get::<Memset>("synMemsetD32Async").unwrap()(address, 7, LEN, queue)
        });
        assert_eq!(status.unwrap(), 0);
        assert!(buffer.to_vec(None).unwrap() == vec![7; LEN]);
    });
}

#[test]
fn events_follow_a_held_queue_and_time_it() {
    Sim::gaudi().run(|sim| {
        let queue = HPU.default_stream(device()).unwrap();
        let pinned = PinnedBuffer::from_slice(&vec![9u32; LEN], device()).unwrap();
        let mut buffer = Buffer::new(LEN, device()).unwrap();
        let start = queue.record_timed().unwrap();
        let gate = sim.hold(queue.raw().0);
        buffer.upload_pinned(&pinned, None).unwrap();
        let end = queue.record_timed().unwrap();
        queue.wait_event(&end).unwrap();
        assert!(!end.is_complete().unwrap() && !queue.query().unwrap());
        gate.release();
        queue.synchronize().unwrap();
        assert!(end.is_complete().unwrap());
        assert!(!end.elapsed_since(&start).unwrap().is_zero());
        assert!(start.elapsed_since(&end).unwrap().is_zero());
        assert_eq!(sim.count("synStreamWaitEvent"), 0, "a queue may not wait for its own event");
    });
}

#[test]
fn memory_that_runs_out_is_freed_and_reported() {
    Sim::gaudi().memory(64 << 20).run(|sim| {
        drop(Buffer::<u8>::new(40 << 20, device()).unwrap());
        let _kept = Buffer::<u8>::new(50 << 20, device()).unwrap();
        assert!(matches!(Buffer::<u8>::new(40 << 20, device()), Err(Error::OutOfMemory { .. })));
        // A full pool on Gaudi 2 gives the general failure.
        sim.fail("synDeviceMalloc", 1, 26);
        Buffer::<u8>::new(4 << 20, device()).unwrap();
    });
}

#[test]
fn after_a_reset_every_call_names_it() {
    Sim::gaudi().run(|sim| {
        let buffer = Buffer::from_slice(&[1u8], device()).unwrap();
        sim.fault();
        for _ in 0..2 {
            assert!(matches!(refusal(buffer.to_vec(None), &["status 17", "restart"]), Error::Fault { .. }));
        }
    });
}

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyaccel_core::driver::{Availability, Driver, Failure};
use anyaccel_harness::{Driver as Broken, Sim};

use super::settings;
use crate::driver::CudaDriver;

const NVIDIA: u16 = 0x10de;

/// Whether `check` holds in a forked child.
fn holds_after_fork(check: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: no other thread holds a lock here, and the child leaves without running exit handlers.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!catch_unwind(AssertUnwindSafe(check)).unwrap_or(false))),
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    status == 0
}

#[test]
fn a_broken_driver_gives_a_reason_that_says_how() {
    for (sim, words) in [
        (Sim::none(), "no library found"),
        (Sim::cuda().driver(Broken::Stub), "toolkit's stub"),
        (Sim::cuda().driver(Broken::Old), "too old: it supports CUDA 10.2"),
        (Sim::cuda().without_symbol("cuGraphLaunch"), "lacks the symbol cuGraphLaunch"),
    ] {
        sim.pci_card(NVIDIA, 0x0302).run(|_| {
            let driver = CudaDriver::new();
            let Availability::Unusable(reason) = driver.availability(settings()) else { panic!("{words}") };
            assert!(reason.contains(words) && reason.contains("a card is present"), "{reason}");
            assert_eq!(driver.open(0, settings()).err().unwrap().failure(), Failure::Unavailable);
            assert_eq!(driver.diagnose(settings()).libraries[0].refused.len(), 1);
        });
    }
}

#[test]
fn no_driver_is_no_fault_unless_a_card_is_meant_to_be_used() {
    const AUDIO: u16 = 0x0403;
    let card = || Sim::none().pci_card(NVIDIA, 0x0300);
    for sim in [
        Sim::none(),
        Sim::none().pci_card(NVIDIA, AUDIO),
        Sim::none().pci_card(0x8086, 0x0300),
        card().env("CUDA_VISIBLE_DEVICES", ""),
        card().env("NVIDIA_VISIBLE_DEVICES", "void"),
    ] {
        sim.run(|_| assert!(matches!(CudaDriver::new().availability(settings()), Availability::Absent(_))));
    }
}

#[test]
fn a_driver_that_lists_but_does_not_start_is_diagnosed() {
    Sim::cuda().run(|sim| {
        sim.fail("cuInit", 1, 802);
        let notes = CudaDriver::new().diagnose(settings()).notes.join("\n");
        assert!(
            notes.contains("does not start: cuInit failed") && notes.contains("fabricmanager"),
            "{notes}"
        );
    });
}

#[test]
fn a_child_can_use_the_gpu_unless_the_parent_started_the_driver() {
    Sim::cuda().devices(2).run(|_| {
        let driver = CudaDriver::new();
        let is_refused = |driver: &CudaDriver| {
            driver.open(1, settings()).is_err_and(|error| error.failure() == Failure::Forked)
        };
        driver.devices(settings()).unwrap();
        assert!(holds_after_fork(|| driver.open(0, settings()).unwrap().allocate(256).is_ok()));
        driver.open(0, settings()).unwrap();
        assert!(holds_after_fork(|| is_refused(&driver)));
        // A second instance knows as little of the start as if foreign code had made it.
        assert!(holds_after_fork(|| is_refused(&CudaDriver::new())));
    });
}

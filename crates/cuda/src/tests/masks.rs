use std::env;

use anyaccel_core::driver::{Availability, DeviceInfo, Driver};
use anyaccel_harness::Sim;

use super::settings;
use crate::driver::CudaDriver;

const MASK: &str = "CUDA_VISIBLE_DEVICES";
const SECOND: &str = "GPU-a1513ed0-1234-5678-9abc-def012345678";
const FOURTH: &str = "GPU-a3513ed0-1234-5678-9abc-def012345678";

/// The cards' places on the bus.
fn cards(devices: &[DeviceInfo]) -> Vec<u8> {
    let bus =
        |device: &DeviceInfo| u8::from_str_radix(&device.pci_address.as_ref().unwrap()[5..7], 16).unwrap();
    devices.iter().map(|device| bus(device) - 0x1a).collect()
}

fn set_mask(value: &str) {
    // SAFETY: the child process runs one test, and no other thread reads the environment.
    unsafe { env::set_var(MASK, value) };
}

/// Checks the listing, whether it started the driver, and that a started driver lists just the same.
#[track_caller]
fn check(sim: Sim, expected: &[u8], starts_driver: bool) {
    sim.run(|sim| {
        let (driver, mask) = (CudaDriver::new(), env::var(MASK));
        let listed = driver.devices(settings()).unwrap_or_default();
        assert_eq!(cards(&listed), expected, "{mask:?}");
        assert_eq!(sim.count("cuInit") > 0, starts_driver, "{mask:?}");
        assert!(sim.contexts().is_empty());
        assert_eq!(driver.open(0, settings()).is_ok(), !expected.is_empty(), "{mask:?}");
        assert_eq!(driver.devices(settings()).unwrap_or_default(), listed, "{mask:?}");
    });
}

#[test]
fn plain_masks_are_read_as_the_driver_reads_them_without_starting_it() {
    check(Sim::cuda().devices(4), &[0, 1, 2, 3], false);
    for (mask, expected) in [
        ("3,1", &[3, 1][..]),
        ("0,2,-1,1", &[0, 2]),
        ("1,7,0", &[1]),
        ("2,", &[2]),
        (&format!("{FOURTH},{SECOND}"), &[3, 1]),
        ("", &[]),
        ("-1", &[]),
        (",0", &[]),
        ("4", &[]),
        ("NoDevFiles", &[]),
    ] {
        check(Sim::cuda().devices(4).env(MASK, mask), expected, false);
    }
}

#[test]
fn other_masks_are_left_to_the_driver() {
    for (mask, expected) in [
        ("0-3", &[0][..]),
        (" 1, 2", &[1, 2]),
        ("GPU-a2", &[2]),
        (&format!("0,{SECOND}"), &[0, 1]),
        ("MIG-a1513ed0-1234-5678-9abc-def012345678", &[1]),
        ("MIG-ff513ed0-1234-5678-9abc-def012345678", &[]),
        ("1,1", &[]),
        ("all", &[]),
    ] {
        check(Sim::cuda().devices(4).env(MASK, mask), expected, true);
    }
}

#[test]
fn nvml_is_trusted_only_where_it_must_agree() {
    let unequal = || Sim::cuda().devices(4).unequal_cards();
    check(unequal(), &[3, 0, 1, 2], true);
    check(unequal().env(MASK, "0"), &[3], true);
    check(unequal().env(MASK, "0").env("CUDA_DEVICE_ORDER", "PCI_BUS_ID"), &[0], false);
    check(unequal().env(MASK, SECOND), &[1], false);
    check(Sim::cuda().mig(), &[0], true);
    check(Sim::cuda().env("CUDA_MPS_PIPE_DIRECTORY", "/nowhere"), &[0], true);
    check(Sim::cuda().without_library("NVML"), &[0], true);
}

#[test]
fn each_device_has_the_entry_that_shows_it() {
    for (mask, ids) in
        [("3,1", ["3", "1"]), (" 03,+1", ["3", "1"]), (&format!("{FOURTH},GPU-a0"), [FOURTH, "GPU-a0"])]
    {
        Sim::cuda().devices(4).env(MASK, mask).run(|_| {
            let devices = CudaDriver::new().devices(settings()).unwrap();
            let found: Vec<_> =
                devices.iter().map(|device| device.physical_id.as_ref().unwrap().as_str()).collect();
            assert_eq!(found, ids);
        });
    }
}

#[test]
fn a_mask_counts_until_the_driver_starts_and_a_later_change_is_reported() {
    Sim::cuda().devices(4).run(|_| {
        let driver = CudaDriver::new();
        assert_eq!(cards(&driver.devices(settings()).unwrap()), [0, 1, 2, 3]);
        set_mask("2,3");
        assert_eq!(cards(&driver.devices(settings()).unwrap()), [2, 3]);
        driver.open(0, settings()).unwrap();
        set_mask("1");
        assert_eq!(cards(&driver.devices(settings()).unwrap()), [2, 3]);
        let notes = driver.diagnose(settings()).notes.join("\n");
        assert!(notes.contains(r#"CUDA_VISIBLE_DEVICES changed from "2,3" to "1""#), "{notes}");
    });
}

#[test]
fn a_late_change_is_logged_once() {
    Sim::cuda().devices(2).run_then(
        |_| {
            tracing_subscriber::fmt().with_writer(std::io::stderr).init();
            let driver = CudaDriver::new();
            driver.open(0, settings()).unwrap();
            set_mask("1");
            (0..3).for_each(|_| assert_eq!(driver.devices(settings()).unwrap().len(), 2));
        },
        |output| {
            assert_eq!(String::from_utf8_lossy(&output.stderr).matches("after the driver started").count(), 1)
        },
    );
}

#[test]
fn a_driver_that_foreign_code_started_is_asked_and_not_predicted() {
    Sim::cuda().devices(4).env(MASK, "2").run(|_| {
        CudaDriver::new().open(0, settings()).unwrap();
        set_mask("0,1");
        assert_eq!(cards(&CudaDriver::new().devices(settings()).unwrap()), [2]);
    });
}

#[test]
fn hiding_every_card_by_mistake_is_told_from_doing_so_on_purpose() {
    for (mask, on_purpose) in
        [("", true), ("-1", true), ("NoDevFiles", true), ("all", false), ("1", false), ("0,0", false)]
    {
        Sim::cuda().env(MASK, mask).run(|_| {
            let availability = CudaDriver::new().availability(settings());
            assert_eq!(matches!(availability, Availability::Absent(_)), on_purpose, "{availability:?}");
            assert!(availability.reason().unwrap().contains(&format!("{MASK}={mask:?}")), "{availability:?}");
        });
    }
}

#[test]
fn the_diagnosis_explains_a_misleading_mask_and_opens_no_context() {
    Sim::cuda().devices(4).env(MASK, "0-3").env("CUDA_DEVICE_MAX_CONNECTIONS", "32").run(|sim| {
        let diagnosis = CudaDriver::new().diagnose(settings());
        assert_eq!(diagnosis.masks[0].effect, "shows card 0 and hides 1, 2, 3");
        assert!(diagnosis.masks[0].warnings[0].contains("no ranges"));
        assert_eq!((diagnosis.cards.len(), diagnosis.stream_overlap.unwrap().0), (4, 32));
        assert_eq!(diagnosis.libraries[0].version.as_deref(), Some("13.0"));
        assert!(sim.contexts().is_empty());
    });
}

use anyaccel_core::driver::{Availability, Driver};
use anyaccel_harness::{Driver as Broken, Sim};

use super::settings;
use crate::driver::HipDriver;

const AMD: u16 = 0x1002;

#[test]
fn a_broken_runtime_gives_a_reason_that_says_how() {
    for (sim, words) in [
        (Sim::none(), "no library found"),
        (Sim::hip().driver(Broken::Old), "too old: it is HIP 4.3"),
        (Sim::hip().without_symbol("hipMalloc"), "lacks the symbol hipMalloc"),
        (Sim::hip().devices(0), "/dev/kfd"),
    ] {
        sim.pci_card(AMD, 0x1200).run(|_| {
            let Availability::Unusable(reason) = HipDriver::new().availability(settings()) else {
                panic!("{words}")
            };
            assert!(reason.contains(words) && reason.contains("0000:3b:00.0"), "{reason}");
        });
    }
}

#[test]
fn a_laptops_graphics_without_rocm_is_no_fault() {
    Sim::none().pci_card(AMD, 0x0300).run(|_| {
        assert!(matches!(HipDriver::new().availability(settings()), Availability::Absent(_)));
    });
}

#[test]
fn the_architecture_is_found_in_either_layout_of_the_properties() {
    for missing in ["hipGetDeviceProperties", "hipGetDevicePropertiesR0600"] {
        Sim::hip().without_symbol(missing).run(|_| {
            let device = HipDriver::new().devices(settings()).unwrap().remove(0);
            assert_eq!(device.architecture.as_deref(), Some("gfx942"));
            assert_eq!(device.uuid.as_deref(), Some("GPU-a0513ed012345678"));
        });
    }
}

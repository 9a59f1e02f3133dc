use std::env;

use anyaccel_core::driver::Driver;
use anyaccel_harness::Sim;

use super::settings;
use crate::driver::HipDriver;

const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";

fn machine(masks: &[(&str, &str)]) -> Sim {
    masks.iter().fold(Sim::hip().devices(4), |sim, (name, value)| sim.env(name, value))
}

#[test]
fn the_two_masks_stack_and_each_device_knows_its_card() {
    for (masks, cards) in [
        (&[(ROCR, "2,3")][..], &[2, 3][..]),
        (&[(HIP, "3,3,1")], &[3, 1]),
        (&[(CUDA, "1")], &[1]),
        (&[(HIP, "2"), (CUDA, "1")], &[2]),
        (&[(ROCR, "2,3"), (HIP, "1")], &[3]),
        (&[(ROCR, "3,0,1"), (CUDA, "2,0,-1,1")], &[1, 3]),
    ] {
        machine(masks).run(|sim| {
            let devices = HipDriver::new().devices(settings()).unwrap();
            let found: Vec<_> = devices
                .into_iter()
                .map(|d| (d.physical_id.unwrap().to_string(), d.pci_address.unwrap()))
                .collect();
            let expected: Vec<_> =
                cards.iter().map(|card| (card.to_string(), format!("0000:{:x}:00.0", 0x5a + card))).collect();
            assert_eq!(found, expected, "{masks:?}");
            assert!(sim.contexts().is_empty());
        });
    }
}

#[test]
fn the_mask_that_leaves_nothing_is_named() {
    for (masks, words) in [
        (
            &[(ROCR, "1"), (HIP, "1")][..],
            "HIP_VISIBLE_DEVICES counts from 0 among the cards that ROCR_VISIBLE_DEVICES leaves",
        ),
        (&[(ROCR, ""), (HIP, "1")], "ROCR_VISIBLE_DEVICES=\"\" leaves no GPU"),
        (&[(ROCR, "9"), (HIP, "0")], "ROCR_VISIBLE_DEVICES=\"9\" leaves no GPU"),
        (&[(CUDA, "-1")], "CUDA_VISIBLE_DEVICES=\"-1\" leaves no GPU"),
    ] {
        machine(masks).run(|_| {
            let availability = HipDriver::new().availability(settings());
            assert!(availability.reason().unwrap().contains(words), "{availability:?}");
        });
    }
}

#[test]
fn the_diagnosis_explains_each_mask_and_a_late_change() {
    machine(&[(ROCR, "2,3"), (HIP, "1,0-3"), (CUDA, "0")]).run(|_| {
        let driver = HipDriver::new();
        let masks = driver.diagnose(settings()).masks;
        let effects: Vec<_> = masks.iter().map(|mask| mask.effect.as_str()).collect();
        assert_eq!(
            effects,
            [
                "shows card 2, 3 and hides any other",
                "shows card 1 and hides 0",
                "is ignored, because HIP_VISIBLE_DEVICES is set"
            ]
        );
        assert!(masks[1].warnings[0].contains("the list ends there; there are no ranges"), "{masks:?}");
        // SAFETY: the child process runs one test, and no other thread reads the environment.
        unsafe { env::remove_var(ROCR) };
        let notes = driver.diagnose(settings()).notes.join("\n");
        assert!(notes.contains("ROCR_VISIBLE_DEVICES changed from \"2,3\" to unset"), "{notes}");
    });
}

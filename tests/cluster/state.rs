//! A device's state and links, for each vendor.

use anyaccel::driver::{DeviceState, Link, Throttle};
use anyaccel::{Device, DeviceManager};
use anyaccel_harness::Sim;

use crate::sysfs::Sysfs;

fn devices() -> Vec<Device> {
    anyaccel::manager().unwrap().devices().unwrap()
}

fn users(state: &DeviceState) -> Vec<(u32, Option<u64>)> {
    state.other_processes.iter().flatten().map(|process| (process.id, process.memory)).collect()
}

#[test]
fn the_state_is_that_of_the_card_behind_the_index_and_starts_no_driver() {
    Sim::cuda().devices(4).env("CUDA_VISIBLE_DEVICES", "3,1").failing_card(1).run(|sim| {
        let devices = devices();
        assert_eq!(sim.count("nvmlDeviceGetTemperature"), 0);
        let (healthy, failing) = (devices[0].state().unwrap(), devices[1].state().unwrap());
        assert_eq!((healthy.memory_used, healthy.utilization), (Some(3 << 20), Some(30)));
        assert_eq!([healthy.temperature, healthy.power, healthy.power_limit], [33.0, 70.5, 700.0].map(Some));
        assert_eq!((healthy.throttling, healthy.other_processes), (Some(vec![]), Some(vec![])));
        assert_eq!((healthy.uncorrected_errors, healthy.numa_node, healthy.cores), (Some(0), None, None));

        assert_eq!(failing.throttling, Some(vec![Throttle::Thermal]));
        assert_eq!((failing.corrected_errors, failing.uncorrected_errors), (Some(40), Some(2)));
        assert_eq!(users(&failing)[98..], [((1 << 30) + 98, Some(1 << 20)), ((1 << 30) + 99, None)]);
        assert!(!sim.started() && sim.contexts().is_empty());
    });
}

#[test]
fn what_is_not_known_is_absent() {
    Sim::cuda().without_symbol("nvmlDeviceGetPowerUsage").run(|sim| {
        sim.fail("nvmlDeviceGetTemperature", 1, 3);
        let state = devices()[0].state().unwrap();
        assert_eq!((state.power, state.temperature, state.power_limit), (None, None, Some(700.0)));
    });
    for sim in [Sim::cuda().devices(2).without_library("NVML"), Sim::hip().devices(2), Sim::none()] {
        sim.env("ANYACCEL_CPU_DEVICES", "2").run(|_| {
            let devices = devices();
            assert_eq!(devices[0].state().unwrap(), DeviceState::default());
            assert_eq!(devices[0].link_to(devices[1]).unwrap(), None);
        });
    }
}

#[test]
fn links_are_the_vendors_own_or_else_the_path_through_the_bridges() {
    let sysfs = Sysfs::new("links");
    let switch = "pci0000:10/0000:10:01.0/0000:11:00.0";
    sysfs.card(&format!("{switch}/0000:12:00.0"), 0x1a, 0, "0-1,8");
    sysfs.card(&format!("{switch}/0000:12:01.0"), 0x1b, 0, "0-1,8");
    sysfs.card(&format!("{switch}/0000:12:02.0"), 0x1c, 0, "0-1,8");
    sysfs.card("pci0000:10/0000:10:02.0", 0x1d, -1, "0-15");
    sysfs.card("pci0000:80/0000:80:01.0", 0x1e, 1, "2-7");
    Sim::cuda().devices(6).env("ANYACCEL_SYSFS", &sysfs.0).run(|_| {
        use Link::{CrossNuma, Direct, HostBridge, PcieSwitch};
        let devices = devices();
        let links: Vec<_> = devices.iter().map(|&other| devices[0].link_to(other).unwrap()).collect();
        assert_eq!(links, [None, Some(Direct), Some(PcieSwitch), Some(HostBridge), Some(CrossNuma), None]);
        let state = devices[0].state().unwrap();
        assert_eq!((state.numa_node, state.cores), (Some(0), Some(vec![0, 1, 8])));
        assert_eq!(devices[3].state().unwrap().numa_node, None);
        assert!(devices[0].link_to(anyaccel::manager_for("cpu").unwrap().device(0).unwrap()).is_err());
    });
}

#[test]
fn an_amd_cards_state_comes_from_sysfs() {
    let sysfs = Sysfs::new("amd");
    for (node, bus, hive) in [(2, 0x5a, 77), (3, 0x5b, 77), (4, 0x5c, 0)] {
        sysfs.card("pci0000:50", bus, 0, "0");
        let folder = format!("class/kfd/kfd/topology/nodes/{node}");
        sysfs.write(
            &format!("{folder}/properties"),
            format!("location_id {}\ndomain 0\nhive_id {hive}\n", bus << 8),
        );
        sysfs.write(&format!("{folder}/gpu_id"), format!("90{node}\n"));
    }
    let mut metrics = [&[120, 0, 1, 3][..], &[0; 108], &(1u64 << 36 | 1).to_ne_bytes()].concat();
    sysfs.write("devices/pci0000:50/0000:5a:00.0/gpu_metrics", &metrics);
    metrics[3] = 5;
    sysfs.write("devices/pci0000:50/0000:5b:00.0/gpu_metrics", &metrics);
    for (file, text) in [
        ("mem_info_vram_used", "4096\n"),
        ("gpu_busy_percent", "97\n"),
        ("hwmon/hwmon3/temp2_input", "61500\n"),
        ("hwmon/hwmon3/power1_input", "412000000\n"),
        ("hwmon/hwmon3/power1_cap", "750000000\n"),
        ("ras/umc_err_count", "ue: 1\nce: 5\n"),
    ] {
        sysfs.write(&format!("devices/pci0000:50/0000:5a:00.0/{file}"), text);
    }
    sysfs.write("class/kfd/kfd/proc/5000000/vram_902", "4096\n");
    sysfs.write("class/kfd/kfd/proc/5000000/vram_903", "0\n");
    Sim::hip().devices(3).env("ANYACCEL_SYSFS", &sysfs.0).run(|sim| {
        let devices = devices();
        let (state, other) = (devices[0].state().unwrap(), devices[1].state().unwrap());
        assert_eq!((state.memory_used, state.utilization), (Some(4096), Some(97)));
        assert_eq!([state.temperature, state.power, state.power_limit], [61.5, 412.0, 750.0].map(Some));
        assert_eq!(state.throttling, Some(vec![Throttle::Power, Throttle::Thermal]));
        assert_eq!((state.corrected_errors, state.uncorrected_errors), (Some(5), Some(1)));
        assert_eq!(users(&state), [(5_000_000, Some(4096))]);
        assert_eq!((other.throttling, other.power, other.other_processes), (None, None, Some(vec![])));
        let links = [1, 2].map(|other| devices[0].link_to(devices[other]).unwrap());
        assert_eq!(links, [Some(Link::Direct), Some(Link::HostBridge)]);
        assert!(sim.contexts().is_empty());
    });
}

#[test]
fn a_gaudi_that_another_process_holds_still_tells_its_state() {
    Sim::gaudi().modules(&[5, 2]).busy_modules(&[2]).memory(1 << 30).run(|sim| {
        let state = devices()[0].state().unwrap();
        assert_eq!((state.memory_used, state.utilization), (Some(1 << 30), Some(10)));
        assert_eq!([state.temperature, state.power, state.power_limit], [Some(31.0), Some(90.0), None]);
        assert_eq!((state.corrected_errors, state.uncorrected_errors), (None, Some(0)));
        assert_eq!((state.throttling, state.other_processes), (Some(vec![Throttle::Power]), None));
        assert_eq!(sim.count("synDeviceAcquire"), 0);
    });
}

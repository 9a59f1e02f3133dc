//! A process gets the right backend and device, or the reason why not.
#![cfg(all(target_os = "linux", feature = "cuda", feature = "hip", feature = "hpu"))]

use anyaccel::{DeviceManager, Error, Launcher, Requirements};
use anyaccel_harness::{Driver, Sim, Vendor};

const NVIDIA_CARD: (u16, u16) = (0x10de, 0x0302);

/// Sets `NAME=value` pairs that have spaces between them.
fn with(sim: Sim, variables: &str) -> Sim {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.fold(sim, |sim, (name, value)| sim.env(name, value))
}

fn torchrun(rank: u32, size: u32) -> String {
    format!("RANK={rank} WORLD_SIZE={size} LOCAL_RANK={rank} LOCAL_WORLD_SIZE={size}")
}

const SRUN: &str =
    "SLURM_PROCID=7 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_NODEID=1";
const MPIRUN: &str =
    "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=4";

fn selected() -> anyaccel::Result<String> {
    Ok(anyaccel::manager()?.assigned_device()?.to_string())
}

#[track_caller]
fn selects(sim: Sim, device: &str) {
    sim.run(|_| assert_eq!(selected().unwrap(), device));
}

#[track_caller]
fn refuses(sim: Sim, parts: &[&str]) {
    sim.run(|_| {
        let message = selected().unwrap_err().to_string();
        assert!(parts.iter().all(|part| message.contains(part)), "{parts:?}: {message}");
    });
}

/// Runs `scenario`, and checks that it logs one warning for each of `warnings`, and no other.
#[track_caller]
fn warns(sim: Sim, warnings: &[&str], scenario: impl FnOnce()) {
    let logged = |_: &_| {
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(std::io::stderr).init();
        scenario();
    };
    sim.run_then(logged, |output| {
        let log = String::from_utf8_lossy(&output.stderr);
        let lines: Vec<_> = log.lines().filter(|line| line.contains("WARN")).collect();
        assert_eq!(lines.len(), warnings.len(), "{log}");
        assert!(lines.iter().zip(warnings).all(|(line, part)| line.contains(part)), "{warnings:?}: {log}");
    });
}

fn every_vendor() -> Sim {
    Sim::cuda().devices(2).and(Vendor::Hip).devices(2).and(Vendor::Gaudi).devices(2)
}

fn broken_drivers() -> [(Sim, &'static str); 4] {
    [
        (Sim::cuda().without_library("CUDA"), "no library found"),
        (Sim::cuda().driver(Driver::Stub), "stub"),
        (Sim::cuda().driver(Driver::Old), "too old"),
        (Sim::cuda().without_symbol("cuEventRecord"), "cuEventRecord"),
    ]
    .map(|(sim, cause)| (sim.pci_card(NVIDIA_CARD.0, NVIDIA_CARD.1), cause))
}

fn accelerators() -> Vec<String> {
    anyaccel::accelerators().unwrap().iter().map(ToString::to_string).collect()
}

#[test]
fn accelerators_are_the_visible_cards_of_every_backend_and_none_is_opened() {
    with(every_vendor(), "HIP_VISIBLE_DEVICES=1 ANYACCEL_DEVICE=cpu").run(|sim| {
        assert_eq!(accelerators(), ["cuda:0", "cuda:1", "hip:0", "hpu:0", "hpu:1"]);
        assert!(sim.contexts().is_empty());
    });
}

#[test]
fn the_cpu_is_no_accelerator() {
    warns(Sim::cuda().env("CUDA_VISIBLE_DEVICES", ""), &[], || assert!(accelerators().is_empty()));
}

#[test]
fn an_unusable_card_is_left_out_of_the_accelerators_with_a_warning() {
    for (sim, cause) in broken_drivers() {
        warns(sim, &[cause], || assert!(accelerators().is_empty()));
    }
}

#[test]
fn a_bad_setting_does_not_look_like_a_machine_without_accelerators() {
    Sim::cuda().env("ANYACCEL_MEMORY_LIMIT", "lots").run(|_| {
        assert!(matches!(anyaccel::accelerators(), Err(Error::Setting { .. })));
    });
}

#[test]
fn under_each_launcher_a_rank_opens_its_own_device_and_no_other() {
    for (variables, name, rank, index) in [
        (torchrun(1, 4), "torchrun", 1, 1),
        (format!("{} ACCELERATE_TORCH_DEVICE=cuda:3", torchrun(1, 4)), "ray", 1, 3),
        (MPIRUN.into(), "openmpi", 6, 2),
        (SRUN.into(), "slurm", 7, 3),
        (format!("{SRUN} {MPIRUN}"), "openmpi", 6, 2),
        (format!("{SRUN} {}", torchrun(1, 4)), "torchrun", 1, 1),
    ] {
        with(Sim::cuda().devices(4), &variables).run(|sim| {
            let job = Launcher::detect().unwrap().unwrap();
            assert_eq!((job.name, job.rank.get()), (name, rank));
            let manager = anyaccel::manager().unwrap();
            let device = manager.current_device().unwrap();
            assert_eq!((device.index(), sim.contexts()), (index, vec![]));
            manager.synchronize(device).unwrap();
            assert_eq!(sim.contexts(), [index as usize]);
        });
    }
}

#[test]
fn slurm_with_one_gpu_per_task_gives_local_rank_3_index_0() {
    let masks = "CUDA_VISIBLE_DEVICES=3 ROCR_VISIBLE_DEVICES=3 GPU_DEVICE_ORDINAL=3";
    warns(with(Sim::cuda().devices(4), &format!("{SRUN} {masks}")), &[], || {
        assert_eq!(selected().unwrap(), "cuda:0");
    });
    // With cgroups the task sees only its own card, and every vendor's variable says 0.
    selects(with(Sim::hip(), &format!("{SRUN} {}", masks.replace('3', "0"))), "hip:0");
}

#[test]
fn a_batch_script_without_srun_takes_index_0() {
    selects(with(Sim::cuda().devices(2), "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8"), "cuda:0");
}

#[test]
fn eight_local_ranks_on_four_gpus_get_an_error_with_both_counts() {
    let node = |rank| with(Sim::cuda().devices(8), &torchrun(rank, 8)).env("CUDA_VISIBLE_DEVICES", "0,1,2,3");
    for rank in [0, 5] {
        refuses(
            node(rank),
            &["8 local ranks", "cuda shows 4 (CUDA_VISIBLE_DEVICES=0,1,2,3)", "SHARE_DEVICES=1"],
        );
    }
    selects(node(5).env("ANYACCEL_SHARE_DEVICES", "1"), "cuda:1");
}

#[test]
fn ranks_share_the_cpu_quietly_and_a_lone_gpu_with_a_warning() {
    warns(with(Sim::none(), &torchrun(5, 8)), &[], || assert_eq!(selected().unwrap(), "cpu:0"));
    warns(with(Sim::cuda(), &torchrun(1, 2)), &["2 local ranks share cuda:0"], || {
        assert_eq!([selected().unwrap(), selected().unwrap()], ["cuda:0"; 2]);
    });
}

#[test]
fn a_schedulers_ids_are_positions_in_the_visibility_list() {
    let node = || Sim::cuda().devices(8).env("CUDA_VISIBLE_DEVICES", "4,5,6,7");
    node().env("ANYACCEL_ASSIGNED_IDS", "6, 4").run(|_| {
        let devices = anyaccel::manager().unwrap().assigned_devices().unwrap();
        assert_eq!(format!("{devices:?}"), "[cuda:2, cuda:0]");
    });
    refuses(node().env("ANYACCEL_ASSIGNED_IDS", "2"), &["\"2\"", "4,5,6,7"]);
}

#[test]
fn a_launchers_bad_value_is_an_error_that_names_the_variable() {
    refuses(with(Sim::cuda().devices(2), &torchrun(1, 2)).env("LOCAL_RANK", "one"), &["LOCAL_RANK=\"one\""]);
    refuses(with(Sim::none(), &torchrun(2, 2)), &["RANK=\"2\"", "WORLD_SIZE=2"]);
}

#[test]
fn each_name_selects_its_backend() {
    for (name, device) in [
        ("", "cuda:0"),
        ("auto", "cuda:0"),
        ("gpu:1", "cuda:1"),
        ("accelerator", "cuda:0"),
        (" ROCm:1 ", "hip:1"),
        ("Gaudi:1", "hpu:1"),
        ("cpu", "cpu:0"),
    ] {
        selects(every_vendor().env("ANYACCEL_DEVICE", name), device);
    }
}

#[test]
fn a_class_takes_the_first_backend_of_its_kind_and_never_the_cpu() {
    selects(Sim::hip().and(Vendor::Gaudi).env("ANYACCEL_DEVICE", "gpu"), "hip:0");
    selects(Sim::gaudi().env("ANYACCEL_DEVICE", "accelerator"), "hpu:0");
    refuses(Sim::gaudi().env("ANYACCEL_DEVICE", "gpu"), &["cuda is not available", "hip is not available"]);
    refuses(Sim::none().env("ANYACCEL_DEVICE", "accelerator"), &["no Gaudi found"]);
}

#[test]
fn an_index_never_wraps() {
    refuses(every_vendor().env("ANYACCEL_DEVICE", "cuda:256"), &["cuda:256", "cuda shows 2"]);
    refuses(
        every_vendor().env("ANYACCEL_DEVICE", "cuda:4294967296"),
        &["ANYACCEL_DEVICE=\"cuda:4294967296\""],
    );
}

#[test]
fn a_backend_that_was_named_never_falls_back() {
    refuses(Sim::hip().env("ANYACCEL_DEVICE", "cuda"), &["cuda is not available"]);
    refuses(
        every_vendor().env("ANYACCEL_DEVICE", "cuda").env("CUDA_VISIBLE_DEVICES", ""),
        &["CUDA_VISIBLE_DEVICES"],
    );
    for (sim, cause) in broken_drivers() {
        refuses(sim.env("ANYACCEL_DEVICE", "cuda"), &[cause]);
    }
}

#[test]
fn a_card_with_a_broken_driver_is_one_warning_and_the_program_goes_on_with_the_cpu() {
    for (sim, cause) in broken_drivers() {
        warns(sim, &[cause], || {
            assert_eq!([selected().unwrap(), selected().unwrap()], ["cpu:0"; 2]);
            let device = anyaccel::manager().unwrap().current_device().unwrap();
            let buffer = anyaccel::Buffer::from_slice(&[1u8, 2, 3], device).unwrap();
            assert_eq!(buffer.to_vec(None).unwrap(), [1, 2, 3]);
        });
    }
}

#[test]
fn a_card_with_a_broken_driver_is_an_error_with_more_than_one_rank() {
    for (sim, cause) in broken_drivers() {
        refuses(with(sim.clone(), &torchrun(0, 2)), &[cause]);
        selects(with(sim.clone(), &torchrun(0, 1)), "cpu:0");
        selects(with(sim, &torchrun(0, 2)).env("ANYACCEL_DEVICE", "cpu"), "cpu:0");
    }
}

#[test]
fn no_card_or_one_hidden_on_purpose_is_no_warning() {
    let hidden = |mask| with(Sim::cuda(), &torchrun(1, 2)).env("CUDA_VISIBLE_DEVICES", mask);
    for sim in [Sim::none(), Sim::cuda().driver(Driver::Stub), hidden(""), hidden("-1"), hidden("NoDevFiles")]
    {
        warns(sim, &[], || assert_eq!(selected().unwrap(), "cpu:0"));
    }
}

#[test]
fn a_program_that_needs_kernels_passes_over_gaudi_with_a_warning() {
    let select = |name| anyaccel::select_device(Some(name), Requirements::KERNELS);
    warns(Sim::gaudi(), &["kernels"], || {
        assert_eq!(select("auto").unwrap().to_string(), "cpu:0");
        assert!(matches!(select("hpu"), Err(Error::Unsupported { .. })));
    });
}

#[test]
fn a_library_that_is_switched_off_is_not_loaded() {
    let off = || Sim::cuda().env("ANYACCEL_CUDA_LIBRARY", "off");
    selects(off(), "cpu:0");
    refuses(off().env("ANYACCEL_DEVICE", "cuda"), &["ANYACCEL_CUDA_LIBRARY", "turns the library off"]);
}

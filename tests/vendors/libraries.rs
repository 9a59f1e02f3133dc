//! Which file is loaded, and what differs between NCCL's versions.

use std::fs;
use std::path::{Path, PathBuf};

use super::*;

/// A folder beside the simulated library, with each of `files` a link to that of its machine.
fn installed(name: &str, files: &[(&str, &Sim)]) -> PathBuf {
    let root = Sim::hip().library().with_file_name("sim-cache").join(name);
    for (file, machine) in files {
        let (link, library) = (root.join(file), machine.library());
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        if !link.is_symlink() {
            std::os::unix::fs::symlink(library, link).unwrap();
        }
    }
    root
}

/// A machine on which the runtime and RCCL are searched for.
fn searching() -> Sim {
    Sim::hip().env("ANYACCEL_HIP_LIBRARY", "").env("ANYACCEL_RCCL_LIBRARY", "")
}

#[track_caller]
fn assert_loads(name: &str, file: &Path) {
    let libraries = anyaccel::manager_for("hip").unwrap().diagnose().unwrap().libraries;
    let loaded =
        libraries.iter().find(|library| library.name == name).and_then(|library| library.loaded.as_ref());
    assert!(loaded.is_some_and(|loaded| file.ends_with(loaded)), "{libraries:?}");
}

#[test]
fn a_runtime_that_the_process_holds_is_used_with_the_libraries_beside_it() {
    let (system, own) = (Sim::hip(), Sim::hip().without_symbol("hipMemsetAsync"));
    let root = installed(
        "two-runtimes",
        &[
            ("system/libamdhip64.so.7", &system),
            ("system/librccl.so.1", &system),
            ("own/libamdhip64.so.6", &own),
            ("own/librccl.so", &own),
        ],
    );
    let path = std::env::join_paths([root.join("system"), root.join("own")]).unwrap();
    searching().env("LD_LIBRARY_PATH", path).run(|_| {
        // SAFETY: it is the simulated library, which runs no code when it is loaded.
        assert!(!unsafe { libc::dlopen(c"libamdhip64.so.6".as_ptr(), libc::RTLD_LAZY) }.is_null());
        assert_loads("HIP", &root.join("own/libamdhip64.so.6"));
        assert_loads("RCCL", &root.join("own/librccl.so"));
    });
}

#[test]
fn rocm_is_found_where_pip_puts_it() {
    for (name, runtime, rccl) in [
        (
            "pip-sdk",
            "_rocm_sdk_core/lib/libamdhip64.so.7",
            "_rocm_sdk_libraries_gfx94X_dcgpu/lib/librccl.so.1",
        ),
        ("pip-torch", "torch/lib/libamdhip64.so", "torch/lib/librccl.so"),
    ] {
        let [runtime, rccl] = [runtime, rccl].map(|file| format!("lib/python3.12/site-packages/{file}"));
        let root = installed(name, &[(&runtime, &Sim::hip()), (&rccl, &Sim::hip())]);
        searching().env("VIRTUAL_ENV", &root).run(|_| {
            assert_loads("HIP", &root.join(&runtime));
            assert_loads("RCCL", &root.join(&rccl));
        });
    }
}

#[test]
fn a_collective_library_that_is_too_old_names_the_oldest_that_will_do() {
    for (machine, oldest) in [(Sim::hip(), "ROCm 5.5"), (Sim::cuda(), "NCCL 2.14")] {
        machine
            .without_symbol("ncclCommInitRankConfig")
            .run(|_| drop(assert_fails(CommunicatorId::new(device(0)), oldest)));
    }
}

#[test]
fn a_communicator_outlives_the_thread_that_joined() {
    for (machine, aborts) in
        [(Sim::cuda(), false), (Sim::hip(), true), (Sim::cuda().without_symbol("ncclCommSplit"), true)]
    {
        machine.devices(2).timeout(PATIENCE).run(|sim| {
            let ranks = Communicator::for_devices(&[device(0), device(1)]).unwrap();
            let is_joining = |task: fs::DirEntry| {
                fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.trim() == "anyaccel-join")
            };
            eventually(|| !fs::read_dir("/proc/self/task").unwrap().flatten().any(is_joining));
            if aborts {
                ranks[0].abort();
            }
            drop(ranks);
            assert_eq!(sim.live().communicators, 0);
        });
    }
}

#[test]
fn a_devices_capabilities_lack_what_its_libraries_do() {
    for (machine, collectives) in [(Sim::cuda(), "NCCL"), (Sim::hip(), "RCCL")] {
        machine.run(|_| assert_eq!(&device(0).capabilities().unwrap(), device(0).manager().capabilities()));
        machine.without_library(collectives).run(|_| {
            let capabilities = device(0).capabilities().unwrap();
            assert!(capabilities.collectives.operations.is_empty() && capabilities.matmul);
        });
    }
    for machine in [
        Sim::cuda().without_library("CUBLASLT"),
        Sim::cuda().volta(),
        Sim::hip().without_library("HIPBLASLT").without_library("HIPRTC"),
        Sim::hip().architecture("gfx1030").without_library("HIPRTC"),
        Sim::hip().architecture("gfx803"),
    ] {
        machine.run(|_| {
            assert!(!device(0).capabilities().unwrap().matmul);
            let name = device(0).manager().name();
            assert_fails(
                anyaccel::select_device(Some(name), anyaccel::Requirements::MATMUL),
                "matrix products",
            );
        });
    }
}

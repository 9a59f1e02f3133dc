//! The conformance suite on every built-in backend, and what it cannot show from inside one of them.

use anyaccel::{CpuManager, Settings};
use anyaccel_conformance::{Outcome, Suite};

const ONE_DEVICE: &str = "it needs two devices";
const ONE_QUEUE: &str = "the device has a single queue";
const NO_SOURCE: &str = "the backend compiles no source";
const NO_PRODUCTS: &str = "the backend has no matrix products";
const NO_COMPILER: &str = "without a C++ compiler";

/// Runs the suite. Cases must be unsupported for exactly the `reasons`, so that a skip cannot hide.
#[track_caller]
fn conforms(suite: Suite, reasons: &[&str]) {
    let report = suite.run();
    println!("{report}");
    report.assert_passed();
    let mut unused = reasons.to_vec();
    for case in report.cases() {
        if let Outcome::Unsupported(found) = &case.outcome {
            let is_left_out = !cfg!(feature = "blas") && found == NO_PRODUCTS;
            assert!(is_left_out || reasons.iter().any(|reason| found.contains(reason)), "{case}");
            unused.retain(|reason| !found.contains(reason));
        }
    }
    assert!(unused.is_empty(), "no case was unsupported because {unused:?}");
}

fn on_the_cpu(change: impl FnOnce(&mut Settings)) -> Suite {
    let mut settings = Settings::default();
    settings.cpu_compiler = Some("none of this name".into());
    change(&mut settings);
    Suite::new(&CpuManager::isolated(settings).unwrap())
}

#[test]
fn cpu_conforms() {
    conforms(on_the_cpu(|_| ()), &[ONE_DEVICE, NO_SOURCE, NO_COMPILER]);
}

#[cfg(target_os = "linux")]
#[anyaccel_attributes::compiler_test]
fn cpu_conforms_with_a_compiler_and_either_warp() {
    for warp_size in [32, 64] {
        let suite = on_the_cpu(|settings| {
            (settings.cpu_compiler, settings.cpu_warp_size, settings.cpu_threads) =
                (None, warp_size, Some(3));
            (settings.cpu_devices, settings.kernel_cache_dir) = (2, Some(env!("CARGO_TARGET_TMPDIR").into()));
        });
        conforms(suite.filter("kernels::"), &[]);
    }
}

#[test]
fn cpu_conforms_with_several_devices_and_delays() {
    for seed in [1, 2] {
        let suite = on_the_cpu(|settings| (settings.cpu_devices, settings.cpu_delay_seed) = (3, Some(seed)));
        conforms(suite, &[NO_SOURCE, NO_COMPILER]);
    }
}

#[test]
fn cpu_conforms_with_every_stream_the_default_one() {
    let suite = on_the_cpu(|settings| (settings.cpu_devices, settings.multistream) = (2, false));
    conforms(suite, &[ONE_QUEUE, NO_SOURCE, NO_COMPILER]);
}

#[cfg(all(target_os = "linux", feature = "cuda", feature = "hip", feature = "hpu"))]
#[path = "../examples/portable.rs"]
mod portable;

#[cfg(all(target_os = "linux", feature = "cuda", feature = "hip", feature = "hpu"))]
mod simulated {
    use std::collections::HashSet;
    use std::ffi::c_uint;

    use anyaccel::{Buffer, DeviceManager, Error, Priority, RawStream, Stream, manager_for};
    use anyaccel_harness::{Control, Peer, Sim, Vendor};

    use super::*;

    const LEN: usize = 1 << 18;
    const NO_PEER_PATH: &str = "go through the host";

    /// The suite, with the simulation's gate in place of a kernel.
    fn held_by(sim: &Control, backend: &str) -> Suite {
        let sim = sim.clone();
        let hold = move |stream: &Stream| sim.hold_on(stream.device().index() as usize, stream.raw().0);
        Suite::new(&manager_for(backend).unwrap()).gate(hold)
    }

    #[anyaccel_attributes::compiler_test]
    fn cuda_conforms_with_a_compiler() {
        let machine = Sim::cuda().devices(3).delays(1).env("LOCAL_RANK", "2");
        machine.run(|_| conforms(Suite::new(&manager_for("cuda").unwrap()), &[]));
    }

    #[anyaccel_attributes::compiler_test]
    fn hip_conforms_with_a_compiler() {
        Sim::hip().devices(2).delays(2).run(|_| conforms(Suite::new(&manager_for("hip").unwrap()), &[]));
    }

    #[anyaccel_attributes::compiler_test]
    fn cases_that_share_a_program_compile_it_once_without_a_cache() {
        Sim::cuda().run(|sim| {
            let compilations = |cases| {
                let before = sim.count("nvrtcCompileProgram");
                conforms(Suite::new(&manager_for("cuda").unwrap()).filter(cases), &[]);
                sim.count("nvrtcCompileProgram") - before
            };
            let (two_cases, one_case) =
                (compilations("narrow_floats"), compilations("narrow_floats_compute"));
            assert!(one_case > 0);
            assert_eq!(two_cases, one_case);
        });
    }

    #[test]
    fn cuda_conforms_without_its_compiler_library() {
        Sim::cuda().devices(2).without_library("NVRTC").run(|sim| conforms(held_by(sim, "cuda"), &["NVRTC"]));
    }

    #[test]
    fn hip_conforms_without_its_compiler_library_and_with_every_stream_the_default_one() {
        let machine = Sim::hip().devices(2).without_library("HIPRTC").env("ANYACCEL_MULTISTREAM", "0");
        machine.run(|sim| conforms(held_by(sim, "hip"), &[ONE_QUEUE, "HIPRTC"]));
    }

    #[test]
    fn hpu_conforms_on_the_one_card_that_it_acquires() {
        Sim::gaudi().devices(4).delays(3).run(|sim| {
            conforms(
                held_by(sim, "hpu"),
                &[ONE_DEVICE, ONE_QUEUE, "has no kernels", "has no graphs", NO_PRODUCTS],
            );
            assert_eq!(sim.contexts(), [0]);
        });
    }

    #[test]
    fn one_caller_runs_on_all_four_backends() {
        for (machine, backend) in
            [(Sim::cuda(), "cuda"), (Sim::hip(), "hip"), (Sim::gaudi(), "hpu"), (Sim::none(), "cpu")]
        {
            machine.delays(5).run_then(
                |_| portable::main().unwrap(),
                |output| {
                    let said = String::from_utf8_lossy(&output.stdout);
                    assert!(said.contains(&format!("{backend}: [{backend}:0]")), "{said}");
                    assert!(
                        said.contains(&format!("8 of 8 batches came back intact from {backend}:0")),
                        "{said}"
                    );
                },
            );
        }
    }

    #[test]
    fn backend_without_its_driver_fails_with_the_reason() {
        Sim::none().run(|_| {
            let report = Suite::new(&manager_for("cuda").unwrap()).run();
            assert!(!report.passed() && report.to_string().contains("cuda is not available"), "{report}");
        });
    }

    #[test]
    fn copies_go_through_the_host_when_the_peer_path_is_broken_or_absent() {
        for (vendor, backend) in [(Vendor::Cuda, "cuda"), (Vendor::Hip, "hip")] {
            for peer in [Peer::Zeros, Peer::None] {
                Sim::new(vendor).devices(2).peer(peer).run(|sim| {
                    conforms(held_by(sim, backend).filter("devices::"), &[NO_PEER_PATH]);
                    let copies: usize = sim
                        .calls()
                        .iter()
                        .filter(|(name, _)| name.contains("MemcpyPeer"))
                        .map(|(_, count)| count)
                        .sum();
                    assert_eq!(copies, if matches!(peer, Peer::Zeros) { 2 } else { 0 }, "one check each way");
                });
            }
        }
    }

    #[test]
    fn buffer_moves_between_any_two_vendors() {
        Sim::cuda().and(Vendor::Hip).and(Vendor::Gaudi).delays(4).run(|_| {
            let devices =
                ["cuda", "hip", "hpu", "cpu"].map(|name| manager_for(name).unwrap().device(0).unwrap());
            for (value, (from, to)) in
                (1u32..).zip(devices.iter().flat_map(|&from| devices.map(|to| (from, to))))
            {
                let stream = from.manager().create_stream(from, Priority::NORMAL).unwrap();
                let mut buffer = Buffer::new(3 * LEN, &stream).unwrap();
                buffer.fill(value, &stream).unwrap();
                let moved = buffer.move_to(to).unwrap();
                assert_eq!(moved.device(), to);
                assert!(moved.to_vec(None).unwrap() == [value].repeat(3 * LEN), "from {from} to {to}");
            }
        });
    }

    #[test]
    fn cuda_pool_has_32_streams_for_each_of_six_priorities_made_one_at_a_time() {
        Sim::cuda().run(|sim| {
            let manager = manager_for("cuda").unwrap();
            let device = manager.device(0).unwrap();
            assert_eq!(manager.priority_range(device).unwrap(), Priority::new(-5)..=Priority::NORMAL);
            manager.pooled_stream(device, Priority::HIGH).unwrap();
            assert_eq!(sim.count("cuStreamCreate"), 1);
            let asked = (-5..=0).cycle().take(600).map(Priority::new);
            let pool: HashSet<_> =
                asked.map(|level| manager.pooled_stream(device, level).unwrap().raw()).collect();
            assert_eq!((pool.len(), sim.count("cuStreamCreate")), (6 * 32, 6 * 32));
        });
    }

    #[test]
    fn foreign_stream_is_adopted_ordered_and_never_destroyed() {
        Sim::cuda().devices(2).run(|sim| {
            let manager = manager_for("cuda").unwrap();
            let (device, mut raw) = (manager.device(0).unwrap(), RawStream(0));
            manager.set_device(device).unwrap();
            // SAFETY: these are the functions' signatures.
            let (create, destroy) = unsafe {
                let library = sim.library();
                (
                    library
                        .get::<extern "C" fn(&mut RawStream, c_uint, i32) -> i32>(
                            "cuStreamCreateWithPriority",
                        )
                        .unwrap(),
                    library.get::<extern "C" fn(RawStream) -> i32>("cuStreamDestroy_v2").unwrap(),
                )
            };
            assert_eq!(create(&mut raw, 1, -2), 0);

            // SAFETY: the stream is live, and the driver is asked whose it is before anything is queued on it.
            assert!(unsafe { Stream::adopt(manager.device(1).unwrap(), raw) }.is_err());
            // SAFETY: the stream is the device's, and is destroyed only after the last handle is gone.
            let stream = unsafe { Stream::adopt(device, raw) }.unwrap();
            assert_eq!((stream.raw(), stream.priority()), (raw, Priority::new(-2)));
            let (mut buffer, gate) = (Buffer::<u32>::zeroed(LEN, device).unwrap(), sim.hold(raw.0));
            stream.scope(|| {
                assert_eq!(manager.current_stream(device).unwrap(), stream);
                buffer.fill(7, None).unwrap();
            });
            let bits = stream.to_bits();
            drop(stream);
            assert!(Stream::from_bits(bits).is_err());
            assert_eq!(sim.count("cuStreamDestroy"), 0);
            assert_eq!(destroy(raw), 0);

            let copy = buffer.clone_to(device).unwrap();
            assert!(!manager.default_stream(device).unwrap().query().unwrap());
            gate.release();
            manager.synchronize(device).unwrap();
            assert!(copy.to_vec(None).unwrap() == [7].repeat(LEN));
        });
    }

    #[test]
    fn per_thread_handle_is_refused() {
        Sim::cuda().run(|_| {
            // SAFETY: 2 is a stream of every CUDA device.
            let adopted =
                unsafe { Stream::adopt(manager_for("cuda").unwrap().device(0).unwrap(), RawStream(2)) };
            assert!(
                matches!(&adopted, Err(Error::Driver { message, .. }) if message.contains("per-thread")),
                "{adopted:?}"
            );
        });
    }
}

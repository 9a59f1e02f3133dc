//! The OpenCL backend on a real runtime, which `.ci/run 65-opencl` provides. The CPU backend is the reference.
#![cfg(feature = "opencl")]

use anyaccel::{
    Buffer, Communicator, CpuManager, Device, DeviceManager, Error, Grid, Kernel, OpenClManager,
    PinnedBuffer, Priority, Program, Requirements, Settings,
};
use anyaccel_conformance::{Outcome, Suite};

/// A backend of its own, so that a fault stays within one test.
fn manager(change: impl FnOnce(&mut Settings)) -> OpenClManager {
    let mut settings = Settings::from_env().unwrap();
    change(&mut settings);
    OpenClManager::isolated(settings).unwrap()
}

fn device() -> Device {
    manager(|_| ()).device(0).unwrap()
}

/// The words that a kernel of `(unsigned* out, unsigned seed)` writes.
fn words(kernel: &Kernel, grid: Grid, len: usize, seed: u32) -> anyaccel::Result<Vec<u32>> {
    let mut out = Buffer::<u32>::zeroed(len, kernel.device())?;
    // SAFETY: each caller gives as many words as its kernel writes.
    unsafe { kernel.launch(grid, (&mut out, seed), None) }?;
    out.to_vec(None)
}

#[test]
#[ignore = "needs an OpenCL device and clang"]
fn conforms() {
    let manager = manager(|_| ());
    let suite = Suite::new(&manager).gate(|stream| OpenClManager::hold(stream).unwrap());
    let suite = suite.filter(&std::env::var("CASES").unwrap_or_default());
    let report = suite.deadline(std::time::Duration::from_secs(300)).run();
    println!("{report}");
    report.assert_passed();
    let mut reasons = vec!["needs grid_sync", "go through the host"];
    reasons.extend((manager.devices().unwrap().len() == 1).then_some("it needs two devices"));
    for case in report.cases() {
        if let Outcome::Unsupported(found) = &case.outcome {
            assert!(reasons.iter().any(|reason| found.contains(reason)), "{case}");
        }
    }
}

#[test]
#[ignore = "needs an OpenCL device and clang"]
fn threads_that_part_ways_give_the_cpus_results_in_blocks_of_any_shape() {
    let (program, devices) =
        (Program::source(include_str!("divergent.cu")), [device(), CpuManager::new().device(0).unwrap()]);
    for name in [
        "tree",
        "survivors",
        "warps_apart",
        "lanes_apart",
        "overwritten",
        "odd_widths",
        "own_array",
        "own_struct",
        "together",
    ] {
        let kernels = devices.map(|device| Kernel::from_source(&program, name, device).unwrap());
        for (seed, block) in (5..).zip([[3, 1, 1], [128, 1, 1], [10, 10, 1], [5, 3, 7]]) {
            let threads: usize = block.iter().product();
            let grid = Grid::new([9], block).with_shared_bytes(4 * threads);
            let [found, expected] =
                kernels.each_ref().map(|kernel| words(kernel, grid, 9 * threads, seed).unwrap());
            assert!(found == expected, "{name} in blocks of {block:?} gave\n{found:?}, not\n{expected:?}");
        }
    }
}

#[test]
#[ignore = "needs an OpenCL device and clang"]
fn clangs_own_operations_are_right_at_the_edges_of_any_width() {
    let text = include_str!("widths.cu");
    let kernel = Kernel::from_source(&Program::source(text), "widths", device()).unwrap();
    let failures = words(&kernel, Grid::new([8], [8]), text.lines().count(), 0).unwrap();
    let failed: Vec<_> = failures.into_iter().zip(text.lines()).filter(|(bits, _)| *bits != 0).collect();
    assert!(failed.is_empty(), "these fail, each at this width: {failed:#?}");
}

#[test]
#[ignore = "needs an OpenCL device and clang"]
fn a_failed_assertion_stops_its_thread_and_is_a_fault_even_while_a_stream_is_held() {
    let text = "extern \"C\" __global__ void checked(unsigned* out, unsigned len) {
        assert(threadIdx.x < len);
        __syncthreads();
        out[threadIdx.x < len ? threadIdx.x : 1ULL << 44] = 1;
    }";
    let (manager, program) = (manager(|_| ()), Program::source(text).named("checked.cu"));
    let device = manager.device(0).unwrap();
    let kernel = Kernel::from_source(&program, "checked", device).unwrap();
    assert_eq!(words(&kernel, Grid::new([2], [40]), 40, 40).unwrap(), [1; 40]);
    let held = manager.create_stream(device, Priority::NORMAL).unwrap();
    let _hold = OpenClManager::hold(&held).unwrap();
    for error in [words(&kernel, Grid::new([2], [40]), 7, 7).unwrap_err(), held.synchronize().unwrap_err()] {
        let said = error.to_string();
        assert!(
            matches!(error, Error::Fault { .. }) && said.contains("`threadIdx.x < len` at checked.cu:2"),
            "{said}"
        );
    }
}

#[test]
#[ignore = "needs two OpenCL devices and clang"]
fn with_two_devices_a_rank_with_a_fault_passes_nothing_on() {
    let devices = manager(|_| ()).devices().unwrap();
    let [healthy, faulty] = [devices[0], devices[1]];
    let program = Program::source("extern \"C\" __global__ void stop(unsigned*) { __trap(); }");
    let kernel = Kernel::from_source(&program, "stop", faulty).unwrap();
    let ranks = Communicator::for_devices(&[healthy, faulty]).unwrap();
    let mut buffers = [healthy, faulty].map(|device| Buffer::<u32>::zeroed(64, device).unwrap());
    let stream = faulty.manager().current_stream(faulty).unwrap();
    let hold = OpenClManager::hold(&stream).unwrap();
    // SAFETY: the kernel touches nothing.
    unsafe { kernel.launch(Grid::new([1], [1]), (&mut buffers[1],), None) }.unwrap();
    for (rank, buffer) in ranks.iter().zip(&mut buffers) {
        rank.all_reduce(buffer, anyaccel::Reduction::Sum).unwrap();
    }
    drop(hold);
    let said = buffers[0].to_vec(None).unwrap_err().to_string();
    assert!(said.contains("a trap"), "{said}");
}

#[test]
#[ignore = "needs an OpenCL device and clang"]
fn a_kernel_that_needs_what_opencl_lacks_fails_alone_with_the_reason() {
    let program = Program::source(
        "__device__ unsigned fibonacci(unsigned n) { return n < 2 ? n : fibonacci(n - 1) * fibonacci(n - 2) + 1; }
         __global__ void recursive(unsigned* out, unsigned n) { *out = fibonacci(n); }
         __global__ void timed(unsigned* out, unsigned) { *out = clock64(); }
         template <int N> __global__ void plain(unsigned* out, unsigned n) { *out = N + n; }
         template __global__ void plain<1>(unsigned*, unsigned);",
    );
    let device = device();
    for (name, reason) in [("recursive", "recursion"), ("timed", "clock64")] {
        let error = Kernel::from_source(&program, name, device).unwrap_err();
        assert!(matches!(&error, Error::Unsupported { what, .. } if what.contains(reason)), "{error}");
    }
    let kernel = Kernel::from_source(&program, "plain<1>", device).unwrap();
    assert_eq!(words(&kernel, Grid::new([1], [1]), 1, 2).unwrap(), [3]);
}

#[test]
#[ignore = "needs an OpenCL device and clang"]
fn compiled_code_runs_with_no_compiler_where_source_says_what_to_install() {
    let program = Program::source(include_str!("divergent.cu"));
    let compile = |architecture| program.compile(manager(|_| ()).backend(), architecture).unwrap().image;
    let bare = manager(|settings| {
        (settings.opencl_compiler, settings.opencl_subgroups) = (Some("no-such-clang".into()), Some(false))
    });
    let device = bare.device(0).unwrap();
    let said = Kernel::from_source(&program, "together", device).unwrap_err().to_string();
    assert!(said.contains("install clang-23") && !device.capabilities().unwrap().kernels, "{said}");

    // SAFETY: both are whole.
    let [portable, native] =
        ["spirv:subgroups-", "spirv"].map(|name| unsafe { Program::binary(&compile(name)) });
    let said = Kernel::from_source(&native, "together", device).unwrap_err().to_string();
    assert!(said.contains("compile it for spirv:subgroups-"), "{said}");
    if Settings::from_env().unwrap().opencl_subgroups == Some(true) {
        Kernel::from_source(&native, "together", self::device()).expect("the sub-groups pass their test");
    }
    let [found, expected] =
        [(&portable, device), (&program, CpuManager::new().device(0).unwrap())].map(|(program, device)| {
            words(
                &Kernel::from_source(program, "together", device).unwrap(),
                Grid::new([9], [128]),
                9 * 128,
                6,
            )
            .unwrap()
        });
    assert!(found == expected);
}

#[test]
#[ignore = "needs an OpenCL device and clang"]
fn printf_takes_cudas_formats() {
    if std::env::var_os("PRINTS").is_some() {
        let text = r#"__global__ void say(unsigned*, unsigned n) { printf("<%u %s %lld %.2f 100%%>\n", n, "é\\", -1LL << 40, n / 2.f); }"#;
        let kernel = Kernel::from_source(&Program::source(text), "say", device()).unwrap();
        return drop(words(&kernel, Grid::new([1], [1]), 1, 3).unwrap());
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--ignored", "printf_takes"]).env("PRINTS", "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("<3 é\\ -1099511627776 1.50 100%>"), "{said}");
}

#[test]
#[ignore = "needs two OpenCL devices and clang"]
fn with_two_devices_a_kernel_is_refused_the_others_pinned_memory() {
    let devices = manager(|_| ()).devices().unwrap();
    let [ours, theirs] = [devices[0], devices[1]];
    let program = Program::source("extern \"C\" __global__ void set(unsigned* out) { *out = 1; }");
    let (kernel, grid) = (Kernel::from_source(&program, "set", ours).unwrap(), Grid::new([1], [1]));
    let [mut own, mut foreign] = [ours, theirs].map(|device| PinnedBuffer::<u32>::new(1, device).unwrap());
    // SAFETY: the kernel writes one word.
    unsafe {
        kernel.launch(grid, (&mut own,), None).unwrap();
        assert!(matches!(kernel.launch(grid, (&mut foreign,), None), Err(Error::WrongDevice { .. })));
    }
}

#[test]
#[ignore = "needs an OpenCL runtime for the CPU, and no GPU"]
fn a_runtime_for_the_cpu_is_selected_only_by_name() {
    let select = |name| anyaccel::select_device(Some(name), Requirements::KERNELS | Requirements::F64);
    assert_eq!(select("auto").unwrap().to_string(), "cpu:0");
    assert_eq!(select("opencl").unwrap().to_string(), "opencl:0");
    let said = select("gpu").unwrap_err().to_string();
    assert!(said.contains("only the host's processor"), "{said}");
    assert!(OpenClManager::new().backend().set_device("gpu:0").is_err());
    assert_eq!(anyaccel::accelerators().unwrap(), []);
}

#[test]
fn without_a_loader_the_backend_is_absent_with_the_reason() {
    let manager =
        manager(|settings| drop(settings.libraries.insert("OPENCL".into(), "no-such-library".into())));
    let availability = manager.availability();
    assert!(
        matches!(&availability, anyaccel::Availability::Absent(reason) if reason.contains("ANYACCEL_OPENCL_LIBRARY"))
    );
    assert!(matches!(manager.device(0), Err(Error::Unavailable { .. })));
}

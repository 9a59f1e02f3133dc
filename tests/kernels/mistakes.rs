//! What a fault says of its kernel, and what `ANYACCEL_SANITIZE` finds on a GPU.

use anyaccel::{Buffer, Device, DeviceManager, Error, Graph, Grid, Kernel, Program, Result};
use anyaccel_attributes::compiler_test;
use anyaccel_harness::{Sim, Vendor};

const SOURCE: &str = "__global__ void harmless(unsigned* out) { *out = 1; }
__global__ void stray(volatile unsigned* nowhere) { *nowhere = 1; }
__global__ void ones(const unsigned char* in, unsigned char* out) { out[threadIdx.x] = *in + 1; }";

fn device() -> Device {
    anyaccel::manager().unwrap().device(0).unwrap()
}

fn kernel(name: &str) -> Kernel {
    Kernel::from_source(&Program::source(SOURCE), name, device()).unwrap()
}

/// The message of the fault that `work` has, when it is queued or when it is waited for.
#[track_caller]
fn fault_of(work: impl FnOnce() -> Result<()>) -> String {
    let error = work().and_then(|()| device().manager().synchronize(device())).unwrap_err();
    assert!(matches!(error, Error::Fault { .. }), "{error}");
    println!("{error}");
    error.to_string()
}

/// Launches a faulty kernel behind a harmless one, both of which are dropped before the fault is seen.
fn harmless_and_stray([harmless, stray]: [Kernel; 2], out: &mut Buffer<u32>) -> Result<()> {
    // SAFETY: the first writes one word, and the device stops the second.
    unsafe {
        harmless.launch(Grid::new([2], [1]), (out,), None)?;
        stray.launch(Grid::new([3, 2], [32]), (0u64,), None)
    }
}

fn fault_names_the_unfinished_kernels(is_in_a_graph: bool) {
    let (kernels, mut out) = (["harmless", "stray"].map(kernel), Buffer::zeroed(1, device()).unwrap());
    // SAFETY: it writes one word.
    unsafe { kernels[0].launch(Grid::new([77], [1]), (&mut out,), None) }.unwrap();
    device().manager().synchronize(device()).unwrap();
    let said = match is_in_a_graph {
        true => fault_of(|| Graph::capture(device(), || harmless_and_stray(kernels, &mut out))?.replay(None)),
        false => fault_of(|| harmless_and_stray(kernels, &mut out)),
    };
    assert!(said.contains(r#""stray" (3 × 2 blocks of 32 threads)"#) && !said.contains("77 blocks"));
    if ["CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING"].iter().any(|name| std::env::var_os(name).is_some()) {
        assert!(!said.contains("harmless"));
    } else {
        assert!(
            said.contains(r#""harmless" (2 blocks of 1 threads)"#) && said.contains("_LAUNCH_BLOCKING=1")
        );
    }
}

#[compiler_test]
fn a_fault_names_the_unfinished_kernels_and_only_one_when_launches_block() {
    Sim::cuda().run(|_| fault_names_the_unfinished_kernels(false));
    Sim::cuda().run(|_| fault_names_the_unfinished_kernels(true));
    Sim::cuda().env("CUDA_LAUNCH_BLOCKING", "1").run(|_| fault_names_the_unfinished_kernels(false));
    Sim::hip().rocm(7, 0).env("HIP_LAUNCH_BLOCKING", "1").run(|_| fault_names_the_unfinished_kernels(false));
}

#[test]
#[ignore = "needs a GPU, and a process of its own"]
fn a_fault_names_its_kernels_on_a_gpu() {
    fault_names_the_unfinished_kernels(std::env::var_os("IN_A_GRAPH").is_some());
}

/// Runs `threads` over a buffer of 101 bytes.
fn ones(kernel: &Kernel, threads: usize) -> Result<()> {
    let (input, mut out) = (Buffer::<u8>::zeroed(1, device())?, Buffer::<u8>::new(101, device())?);
    // SAFETY: under `ANYACCEL_SANITIZE`, what lies just past a buffer belongs to no other.
    unsafe { kernel.launch(Grid::new([1], [threads]), (&input, &mut out), None) }
}

fn one_byte_too_many_is_reported(is_in_a_graph: bool) {
    let kernel = kernel("ones");
    let run = |threads| match is_in_a_graph {
        true => Graph::capture(device(), || ones(&kernel, threads))?.replay(None),
        false => ones(&kernel, threads),
    };
    run(101).and_then(|()| device().manager().synchronize(device())).unwrap();
    let said = fault_of(|| run(102));
    assert!(
        said.contains(r#"kernel "ones" wrote past the end of argument 2"#) && said.contains("102 threads")
    );
}

#[compiler_test]
fn a_write_just_past_a_buffer_is_reported_with_its_kernel() {
    for (vendor, is_in_a_graph) in [(Vendor::Cuda, false), (Vendor::Cuda, true), (Vendor::Hip, false)] {
        let sim = Sim::new(vendor).rocm(7, 0).env("ANYACCEL_SANITIZE", "1");
        sim.run(|_| one_byte_too_many_is_reported(is_in_a_graph));
    }
}

#[test]
#[ignore = "needs a GPU, ANYACCEL_SANITIZE, and a process of its own"]
fn a_write_just_past_a_buffer_is_reported_on_a_gpu() {
    one_byte_too_many_is_reported(std::env::var_os("IN_A_GRAPH").is_some());
}

#[compiler_test]
fn compute_sanitizer_sees_each_buffers_bounds_and_no_call_that_is_refused() {
    Sim::cuda().env("ANYACCEL_SANITIZE", "1").env("NV_SANITIZER_INJECTION_PORT_BASE", "49152").run(|sim| {
        let (kernel, before) = (kernel("ones"), sim.count("cuMemAlloc"));
        ones(&kernel, 101).and_then(|()| device().manager().synchronize(device())).unwrap();
        assert_eq!([sim.count("cuMemAlloc") - before, sim.count("cuLaunchKernel")], [2, 1]);
        assert_eq!([sim.count("cuModuleGetFunction"), sim.count("cuFuncGetParamInfo")], [1, 0]);
    });
}

#[compiler_test]
fn a_compilers_log_is_readable_when_main_returns_it() {
    let program = Program::source("__global__ void broken() {\n    \"nonsense\"();\n}");
    let error = Kernel::from_source(&program, "broken", crate::cpu(|_| ())).unwrap_err();
    let printed = format!("{error:?}");
    assert!(printed.lines().any(|line| line.starts_with("kernel.cu:2:")), "{printed}");
    assert!(!printed.contains("\\n") && !printed.contains("signature"), "{printed}");
}

#[test]
fn under_compute_sanitizer_no_cached_memory_is_left_at_exit() {
    static SIM: std::sync::OnceLock<anyaccel_harness::Control> = std::sync::OnceLock::new();
    extern "C" fn last() {
        let live = SIM.get().unwrap().live();
        println!("left: {} and {}", live.allocated_bytes, live.pinned_bytes);
    }
    for setting in ["0", "1"] {
        let sim =
            Sim::cuda().env("ANYACCEL_SANITIZE", setting).env("NV_SANITIZER_INJECTION_PORT_BASE", "49152");
        let program = |sim: &anyaccel_harness::Control| {
            SIM.get_or_init(|| sim.of(Vendor::Cuda));
            // SAFETY: the handler is a plain function. It is the first, and so runs last.
            unsafe { libc::atexit(last) };
            let data = Buffer::from_slice(&vec![1u8; 8 << 20], device()).unwrap();
            assert_eq!(data.slice(..1).unwrap().to_vec(None).unwrap(), [1]);
            drop((data.clone_to(device()).unwrap(), anyaccel::PinnedBuffer::<u8>::new(1, device()).unwrap()));
        };
        sim.run_then(program, |output| {
            let said = String::from_utf8_lossy(&output.stdout);
            assert!(said.contains("left: 0 and 0"), "{said}");
        });
    }
}

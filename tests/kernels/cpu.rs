//! GPU source on the CPU backend. The kernels are in `cpu.cu`.

use anyaccel::{Buffer, Error, Grid, Kernel, Program};
use anyaccel_attributes::compiler_test;

use crate::{cpu, word, words};

fn program() -> Program {
    Program::source(include_str!("cpu.cu")).named("cpu.cu")
}

#[compiler_test]
fn a_sum_that_assumes_32_lanes_is_wrong_at_64_and_ours_is_not() {
    let sums = [32, 64].map(|lanes| {
        let device = cpu(|settings| settings.cpu_warp_size = lanes);
        assert_eq!(device.properties().unwrap().warp_size, lanes as usize);
        ["sum_of_32_lanes", "sum_of_any_lanes"]
            .map(|name| words(&program(), name, Grid::new([1], [64]), 1, device).unwrap()[0])
    });
    assert_eq!(sums, [[2016, 2016], [496, 2016]]);
}

#[compiler_test]
fn a_mask_of_32_bits_names_the_same_lanes_in_each_half_of_64() {
    for (lanes, expected) in [(32, [3, 0, 1]), (64, [3, 3, 1])] {
        let device = cpu(|settings| settings.cpu_warp_size = lanes);
        assert_eq!(words(&program(), "narrow_mask", Grid::new([1], [64]), 3, device).unwrap(), expected);
    }
}

#[compiler_test]
fn a_fault_names_its_kernel_and_its_cause() {
    for (name, cause) in [
        (
            "deadlocks",
            "a deadlock: 59 threads wait for their block, 0 for the grid and 5 for lanes of their warp",
        ),
        ("meets_the_grid", "not cooperative"),
        ("asserts", "blockIdx.x != 1` at cpu.cu:31 in thread 40, in block (1, 0, 0)"),
        ("strays", "an illegal or misaligned address"),
        ("overflows", "an illegal or misaligned address"),
        ("abandons", "a trap in thread 0, in block (0, 0, 0)"),
    ] {
        let device = cpu(|settings| settings.cpu_threads = Some(3));
        let error = words(&program(), name, Grid::new([3], [64]), 1, device).unwrap_err();
        let said = error.to_string();
        assert!(
            matches!(error, Error::Fault { .. }) && said.contains(name) && said.contains(cause),
            "{said}"
        );
    }
}

#[compiler_test]
fn threads_that_poll_let_the_others_run() {
    let turns = words(&program(), "takes_turns", Grid::new([1], [40]), 41, cpu(|_| ())).unwrap();
    assert_eq!(turns, (0..=40).rev().collect::<Vec<_>>());
}

#[compiler_test]
fn blocks_run_on_as_many_cores_as_there_are() {
    let device = cpu(|settings| settings.cpu_threads = Some(4));
    assert_eq!(words(&program(), "waits_for_all_blocks", Grid::new([4], [1]), 1, device).unwrap(), [4]);
}

#[compiler_test]
fn a_grid_can_have_millions_of_blocks() {
    let found =
        words(&program(), "counts_far_blocks", Grid::new([(1 << 20) + 8], [1]), 3, cpu(|_| ())).unwrap();
    assert_eq!(found, [7, (1 << 19) + 7, (1 << 20) + 7]);
}

#[compiler_test]
fn every_dynamic_shared_array_starts_at_one_address() {
    let grid = Grid::new([1], [4]).with_shared_bytes(16);
    assert_eq!(words(&program(), "shares_one_dynamic_array", grid, 4, cpu(|_| ())).unwrap(), [15; 4]);
}

#[compiler_test]
fn using_more_dynamic_shared_memory_than_was_asked_for_is_a_fault() {
    let run = |name, threads, bytes, device| {
        words(&program(), name, Grid::new([2], [threads]).with_shared_bytes(bytes), 1, device)
    };
    let device = cpu(|_| ());
    for threads in [1, 1000, 25, 16] {
        assert_eq!(run("fills_dynamic", threads, 4 * threads, device).unwrap(), [7]);
    }
    for (name, threads, bytes) in [
        ("fills_dynamic", 1, 0),
        ("fills_dynamic", 26, 100),
        ("fills_dynamic", 17, 64),
        ("reads_far_dynamic", 1, 1024),
    ] {
        let said = run(name, threads, bytes, cpu(|_| ())).unwrap_err().to_string();
        assert!(
            said.contains(name) && said.contains("more dynamic shared memory than the launch asked for"),
            "{said}"
        );
    }
}

#[compiler_test]
fn the_sanitizer_also_sees_too_much_dynamic_shared_memory() {
    let grid = Grid::new([1], [26]).with_shared_bytes(100);
    let program = Program::source(
        "extern __shared__ unsigned all[];
         __global__ void fills(unsigned*) { all[threadIdx.x] = 7; }",
    );
    let said =
        words(&program, "fills", grid, 1, cpu(|settings| settings.sanitize = true)).unwrap_err().to_string();
    assert!(said.contains("more dynamic shared memory") && said.contains("in thread 25"), "{said}");
}

#[compiler_test]
fn a_loop_that_polls_with_a_fence_ends() {
    assert_eq!(words(&program(), "polls_with_a_fence", Grid::new([1], [64]), 1, cpu(|_| ())).unwrap(), [1]);
}

#[compiler_test]
fn inline_assembly_is_an_error_at_its_line() {
    let program = Program::source(
        "__global__ void lane(unsigned* out) {\n asm volatile(\"mov.u32 %0, %laneid;\" : \"=r\"(*out));\n}",
    );
    let said = word(&program, "lane", cpu(|_| ())).unwrap_err().to_string();
    assert!(said.contains("kernel.cu:2") && said.contains("inline assembly is for one vendor"), "{said}");
}

#[compiler_test]
fn no_source_runs_before_the_first_launch() {
    let folder = tempfile::tempdir().unwrap();
    let (mark, device) = (folder.path().join("ran"), cpu(|settings| settings.kernel_cache = false));
    let program = Program::source(
        r#"extern "C" int mkdir(const char*, unsigned);
           __attribute__((constructor)) void constructor() { mkdir(MARK, 0700); }
           __global__ void nothing(unsigned*) {}"#,
    )
    .define("MARK", format!("{mark:?}"));
    let kernel = Kernel::from_source(&program, "nothing", device).unwrap();
    assert!(kernel.occupancy(1, 0).is_ok() && !mark.exists());
    word(&program, "nothing", device).unwrap();
    assert!(mark.exists());
}

#[test]
fn without_a_compiler_source_says_what_to_install_and_a_rust_body_runs() {
    let device = cpu(|settings| settings.cpu_compiler = Some("/no/such/compiler".into()));
    let program = Program::source("not even C++");
    let error = Kernel::from_source(&program, "one", device).unwrap_err();
    let said = error.to_string();
    assert!(
        matches!(error, Error::Unsupported { .. })
            && said.contains("/no/such/compiler")
            && said.contains("install g++"),
        "{said}"
    );

    let (kernel, mut out) = (
        Kernel::new(&program, "one", |out: &mut [u32]| out[0] = 1, device).unwrap(),
        Buffer::<u32>::zeroed(1, device).unwrap(),
    );
    // SAFETY: the body is all that runs.
    unsafe { kernel.launch(Grid::linear(1), (&mut out,), None) }.unwrap();
    assert_eq!(out.to_vec(None).unwrap(), [1]);
}

#[test]
fn binaries_are_refused() {
    // SAFETY: the CPU backend loads no binary.
    let binary = unsafe { Program::binary(b"\x7fELF") };
    let refused = Kernel::from_source(&binary, "any", cpu(|_| ()));
    assert!(matches!(refused, Err(Error::Unsupported { .. })), "{refused:?}");
}

#[compiler_test]
fn a_sum_over_packs_under_a_condition_is_not_vectorized_wrongly() {
    let program = Program::source(include_str!("miscompiled.cu"));
    assert_eq!(
        word(&program, "conditional_sums", cpu(|_| {})).unwrap(),
        (0..136).map(|at| at * at).sum::<u32>()
    );
}

/// Each is a program of its own, since one that is found gets the remedy for all.
#[compiler_test]
fn subtracting_a_converted_zero_from_zero_gives_plus_zero() {
    for value in
        ["0.f - (float)i", "0 - (double)i", "Zero<float> - i", "-(float)i + 0.f", "1 / (1 / (0.f - i))"]
    {
        let program = Program::source(&format!(
            "template <class Real> constexpr Real Zero = 0;
             __global__ void k(int* word) {{ int i = *word; *word = __float_as_int({value}); }}"
        ));
        assert_eq!(word(&program, "k", cpu(|_| {})).unwrap(), 0, "{value}");
    }
}

//! A program's options, its kernels' names, and its errors.

use anyaccel_core::{Buffer, Error, Grid, Kernel, Program};

use crate::rig::Rig;
use crate::verdict::{Stop, Verdict, same};

cases! {
    defines_and_headers_reach_the_source,
    kernels_are_found_by_their_cpp_names,
    kernels_of_a_program_share_its_variables_or_are_refused,
    every_kind_of_variable_is_shared_or_refused,
    kernels_that_only_read_constants_can_be_compiled_apart,
    variables_last_as_long_as_their_program,
    error_gives_the_file_and_line,
    what_a_backend_lacks_is_a_compile_error_that_says_so,
    host_code_is_one_error_that_says_what_to_cut,
    program_may_bring_its_own_standard_library,
    bad_option_is_refused,
}

/// What a kernel of one thread writes into one word.
fn result(kernel: &Kernel) -> Verdict<u32> {
    let mut out = Buffer::<u32>::zeroed(1, kernel.device())?;
    // SAFETY: these kernels write one word.
    unsafe { kernel.launch(Grid::new([1], [1]), (&mut out,), None) }?;
    Ok(out.to_vec(None)?[0])
}

fn log(rig: &Rig, program: &Program, name: &str) -> Verdict<String> {
    rig.compile(&names(), "plain")?;
    match Kernel::from_source(program, name, rig.device) {
        Err(Error::Compile { log, .. }) => Ok(log),
        other => Err(Stop::failed(format_args!("compiling gave {other:?}"))),
    }
}

fn defines_and_headers_reach_the_source(rig: &Rig) -> Verdict {
    // As Windows saves it.
    let text = "\u{feff}#include \"ops/outer.h\"\r\n#include <ops/inner.h>\r\n#define SUM \\\r\n (OUTER + inner + TWICE(GIVEN))\r\n\
                __global__ void sum(unsigned* out) { *out = SUM; }";
    let program = Program::source(text)
        .header("ops/outer.h", "\u{feff}#include \"inner.h\"\r\n#define OUTER 100")
        .header("ops/inner.h", "#pragma once\nconstexpr int inner = 20;")
        .define("TWICE(x)", "(2 * x)")
        .define("GIVEN", 1)
        .flag("another", "--unknown-here")
        .fast_math(true)
        .line_info(true);
    let results =
        [result(&rig.compile(&program, "sum")?)?, result(&rig.compile(&program.define("GIVEN", 2), "sum")?)?];
    same(&results, &[122, 124])
}

fn names() -> Program {
    Program::source(
        "__global__ void plain(unsigned* out) { *out = 1; }
         namespace ops::deep { __global__ void plain(unsigned* out) { *out = 2; } }
         static __global__ void hidden(unsigned* out) { *out = 3; }
         template <class Type, int Factor> __global__ void size(unsigned* out) { *out = sizeof(Type) * Factor; }",
    )
    .instantiate("size<char, 4>")
}

fn kernels_are_found_by_their_cpp_names(rig: &Rig) -> Verdict {
    for (name, expected) in
        [("plain", 1), ("ops::deep::plain", 2), ("hidden", 3), ("size<char,4>", 4), ("size<float, 5>", 20)]
    {
        ensure_eq!(result(&rig.compile(&names(), name)?)?, expected);
    }
    Ok(())
}

fn kernels_of_a_program_share_its_variables_or_are_refused(rig: &Rig) -> Verdict {
    let text = "__device__ unsigned total;\ntemplate <int N> __global__ void add(unsigned* out) { *out = total += N; }";
    let program = Program::source(text).instantiate("add<1>").instantiate("add<10>");
    let before = result(&rig.compile(&program, "add<1>")?)?;
    ensure_eq!(result(&rig.compile(&program, "add<10>")?)?, before + 10);
    refused!(Kernel::from_source(&program, "add<100>", rig.device), InvalidArgument);
    Ok(())
}

fn every_kind_of_variable_is_shared_or_refused(rig: &Rig) -> Verdict {
    // An optimizer drops the last two from code that only writes them, and from code that only reads them.
    for (declaration, place) in [
        ("__device__ unsigned\n reconstructed[(1 << 8)];", "reconstructed[9]"),
        ("static __device__ unsigned total = 1;", "total"),
        ("__device__ unsigned& total() { static unsigned n; return n; }", "total()"),
    ] {
        let program = Program::source(&format!(
            "{declaration}
             template <int N> __global__ void set(unsigned*) {{ {place} = N; }}
             template <int N> __global__ void get(unsigned* out) {{ *out = {place}; }}"
        ));
        result(&rig.compile(&program, "set<7>")?)?;
        refused!(Kernel::from_source(&program, "get<0>", rig.device), InvalidArgument);
    }
    let program = Program::source(
        "__device__ unsigned total;
         template <int N> __global__ void set(unsigned*) { total = N; }
         __global__ void get(unsigned* out) { *out = total; }",
    );
    result(&rig.compile(&program, "set<7>")?)?;
    ensure_eq!(result(&rig.compile(&program, "get")?)?, 7);
    Ok(())
}

fn kernels_that_only_read_constants_can_be_compiled_apart(rig: &Rig) -> Verdict {
    let program = Program::source(
        r#"#include <anyaccel/reduce.h>
           #include <cooperative_groups.h>
           #include <cuda_bf16.h>
           #include <cuda_fp16.h>
           __device__ const unsigned ones[] = {1, 2};
           __constant__ unsigned tens[] = {10, 20};
           template <int N> __global__ void sum(unsigned* out) {
               static const unsigned hundreds[] = {100, 200};
               __shared__ unsigned at;
               at = *out + N;
               assert(at < 2);
               if (sinf(at) > 1) printf("%s", "never");
               *out = anyaccel::block_sum(ones[at] + tens[at] + hundreds[at]);
           }"#,
    );
    same(
        &[result(&rig.compile(&program, "sum<0>")?)?, result(&rig.compile(&program, "sum<1>")?)?],
        &[111, 222],
    )
}

fn variables_last_as_long_as_their_program(rig: &Rig) -> Verdict {
    let text = "__device__ unsigned calls;\n__global__ void count(unsigned* out) { *out = ++calls; }";
    for _ in 0..2 {
        let program = Program::source(text);
        ensure_eq!(result(&rig.compile(&program, "count")?)?, 1);
        let kernel = rig.compile(&program, "count")?;
        drop(program);
        ensure_eq!(result(&kernel)?, 2);
        ensure_eq!(result(&rig.compile(&Program::source(text), "count")?)?, 3);
    }
    Ok(())
}

fn error_gives_the_file_and_line(rig: &Rig) -> Verdict {
    let program = Program::source("#include \"mine.h\"\n\n__global__ void broken() { in_the_file; }")
        .named("mine.cu")
        .define("UNUSED", 1)
        .header("mine.h", "\n__device__ int helper() { return in_the_header; }");
    let log = log(rig, &program, "broken")?;
    for (file, line, word) in [("mine.cu", 3, "in_the_file"), ("mine.h", 2, "in_the_header")] {
        let is_placed = |said: &str| {
            said.starts_with(&format!("{file}:{line}:")) || said.starts_with(&format!("{file}({line})"))
        };
        ensure!(log.lines().any(|said| is_placed(said) && said.contains(word)), "the log is {log:?}");
    }
    Ok(())
}

fn what_a_backend_lacks_is_a_compile_error_that_says_so(rig: &Rig) -> Verdict {
    let text = "#ifdef ANYACCEL_CUDA\n#error NVIDIA only lacks nothing\n#endif\n#include <cuda_pipeline.h>\n__global__ void uses() {}";
    let log = log(rig, &Program::source(text), "uses")?;
    ensure!(
        log.contains("cuda_pipeline.h is for NVIDIA only") || log.contains("lacks nothing"),
        "the log is {log:?}"
    );
    Ok(())
}

fn host_code_is_one_error_that_says_what_to_cut(rig: &Rig) -> Verdict {
    let kernel = "__global__ void one(unsigned* out) { *out = 1; }";
    for (host, place, what) in [
        ("#include <cublas_v2.h>\n#include <iostream>", "mine.cu:2:", "<cublas_v2.h>"),
        ("#include \"host.h\"", "host.h:2:", "<vector>"),
        (
            "void start(unsigned* out, cudaStream_t stream) {\n    one<<<1, 1, 0, stream>>>(out);\n}",
            "mine.cu:3:",
            "<<<",
        ),
        ("#define GO(out) one<<<1, 1>>>(out);\nvoid start(unsigned* out) { GO(out) }", "mine.cu:", "<<<"),
        (
            "#define PIN(out) cudaMallocHost(out, 4)\nvoid prepare(void** out) { PIN(out); }",
            "mine.cu:",
            "cudaMallocHost",
        ),
        ("void prepare(void** out) {\n\n    cudaMallocHost(out, 4);\n}", "mine.cu:4:", "cudaMallocHost"),
    ] {
        let program =
            |text: String| Program::source(&text).named("mine.cu").header("host.h", "\n#include <vector>");
        let log = log(rig, &program(format!("{kernel}\n{host}")), "one")?;
        let is_clear = log.starts_with(place) && log.contains(what) && log.contains("cut");
        ensure!(is_clear && log.lines().count() == 1, "the log is {log:?}");
        let guarded = program(format!("{kernel}\n#ifndef __CUDACC_RTC__\n{host}\n#endif"));
        ensure_eq!(result(&rig.compile(&guarded, "one")?)?, 1);
    }
    Ok(())
}

fn program_may_bring_its_own_standard_library(rig: &Rig) -> Verdict {
    for (declaration, value) in [
        ("typedef unsigned long uint64_t;", "uint64_t(7)"),
        ("constexpr int CHAR_MAX = 7;", "CHAR_MAX"),
        ("namespace std { template <class> constexpr int seven = 7; enum { int8_t }; }", "std::seven<int>"),
    ] {
        let text = format!("{declaration}\n__global__ void seven(unsigned* out) {{ *out = {value}; }}");
        ensure_eq!(result(&rig.compile(&Program::source(&text), "seven")?)?, 7);
    }
    Ok(())
}

fn bad_option_is_refused(rig: &Rig) -> Verdict {
    rig.compile(&names(), "plain")?;
    for program in [
        names().define("two words", 1),
        names().define("TWO", "lines\n#error"),
        names().header("../outside.h", ""),
        names().include_dir("no such folder"),
        names().flag("cpu", "-fplugin=other.so"),
        names().instantiate(""),
    ] {
        refused!(Kernel::from_source(&program, "plain", rig.device), InvalidArgument);
    }
    Ok(())
}

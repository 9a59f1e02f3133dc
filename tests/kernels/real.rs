//! What NVIDIA's and AMD's real compilers tell of a program. No GPU is needed.

use std::path::PathBuf;
use std::{env, fs};

use anyaccel::driver::Compiled;
use anyaccel::{DeviceManager, Program, Result};

/// Compiles for each of the `backend:architecture`s in `TARGETS`.
fn on_each_target(program: &Program, check: impl Fn(&str, Result<Compiled>)) {
    for target in env::var("TARGETS").unwrap().split(',') {
        let (backend, architecture) = target.split_once(':').unwrap();
        check(backend, program.compile(anyaccel::manager_for(backend).unwrap().backend(), architecture));
    }
}

#[test]
#[ignore = "needs NVRTC or hipRTC, and TARGETS"]
fn real_compilers_tell_which_headers_they_read() {
    let folder = tempfile::tempdir().unwrap();
    let header = folder.path().join("my n.h");
    fs::write(&header, "#define N 1\n").unwrap();
    let text = format!(
        "%:include {header:?}\n#include <cuda_fp16.h>\n#include <limits>\n#include <m.h>\n__global__ void k(int* x) {{ *x = N + M; }}"
    );
    let program = Program::source(&text).header("m.h", "#define M 2").flag("hip", "-Werror");
    on_each_target(&program, |backend, compiled| {
        let headers: Vec<PathBuf> = compiled.unwrap().headers.unwrap();
        assert!(
            headers.contains(&header) && headers.iter().all(|file| file.is_absolute() && file.is_file()),
            "{headers:?}"
        );
        assert_eq!(headers.iter().any(|file| file.ends_with("cuda_fp16.h")), backend == "cuda");
    });
}

#[test]
#[ignore = "needs NVRTC or hipRTC, and TARGETS"]
fn real_compilers_tell_variables_from_constants() {
    let headers = "#include <anyaccel/reduce.h>\n#include <cooperative_groups.h>\n#include <cuda_bf16.h>\n\
                   #include <cuda/std/tuple>";
    for (declaration, statement, expected) in [
        ("__device__ unsigned\n total;", "atomicAdd(&total, 1)", true),
        ("__device__ unsigned bins[(1 << 8)];", "bins[*x] += 1", true),
        ("static __device__ int seed = 5;", "seed = *x", true),
        ("__device__ int& total() { static int n; return n; }", "total() = *x", true),
        ("__device__ int n; __device__ int* const to[] = {&n, nullptr};", "*to[*x] = 1", true),
        (
            "__device__ int n; __noinline__ __device__ void set(int* to) { *to = 1; }",
            "set(*x ? &n : x)",
            true,
        ),
        ("__device__ const int table[] = {1, 2, 3};", "for (int i = 0; i < x[1]; ++i) *x += table[i]", false),
        (
            "__constant__ int table[] = {1, 2, 3}; __constant__ const int more[] = {4, 5};",
            "*x = table[*x] + more[*x]",
            false,
        ),
        ("", "static const int table[] = {1, 2, 3}; *x = anyaccel::block_sum(table[*x])", false),
        (
            "",
            "assert(*x); printf(\"%s %f\", \"text\", sin((double)*x)); cooperative_groups::this_grid().sync()",
            false,
        ),
    ] {
        let text = format!(
            "{headers}\n{declaration}\ntemplate <class T> __global__ void k(T* x) {{ {statement}; }}"
        );
        on_each_target(&Program::source(&text).instantiate("k<int>"), |backend, compiled| {
            assert_eq!(compiled.unwrap().has_variables, expected, "{backend}: {declaration} {statement}");
        });
    }
}

#[test]
#[ignore = "needs NVRTC or hipRTC, and TARGETS"]
fn real_compilers_refuse_what_is_past_a_limit() {
    let cycle = Program::source("#include <a.h>")
        .header("a.h", "#include <b.h>\n#include <b.h>")
        .header("b.h", "#include <a.h>");
    let mut doubling = Program::source("#include <0.h>").header("60.h", "");
    for number in 0..60 {
        doubling =
            doubling.header(&format!("{number}.h"), &format!("#include <{}.h>\n", number + 1).repeat(2));
    }
    let shared = Program::source(
        "__global__ void k(int* x) { __shared__ volatile int all[1 << 20]; all[*x] = 1; *x = all[0]; }",
    );
    for (program, causes) in [
        (cycle, ["includes itself", "nested"]),
        (doubling, ["included 32768 times"; 2]),
        (shared, ["too much shared data", "local memory (4194304) exceeds limit"]),
    ] {
        on_each_target(&program, |backend, compiled| {
            let said = compiled.unwrap_err().to_string();
            assert!(
                said.contains(causes[usize::from(backend == "hip")]) && said.len() < 70_000,
                "{said:.3000}"
            );
        });
    }
}

#[test]
#[ignore = "needs NVRTC or hipRTC, and TARGETS"]
fn real_compilers_tell_the_same_signatures_as_the_hosts() {
    let program = Program::source(include_str!("../../crates/conformance/src/signatures.cu"))
        .instantiate("clear<float>");
    let signatures = |compiled: Result<Compiled>| {
        let image = String::from_utf8_lossy(&compiled.unwrap().image).into_owned();
        let mut words = image.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.find(|word| word.starts_with("_Z19anyaccel_signatures")).unwrap().to_owned()
    };
    let expected = signatures(program.compile(anyaccel::CpuManager::new().backend(), "cpu"));
    on_each_target(&program, |_, compiled| {
        let kernels = compiled.as_ref().unwrap().kernels.clone();
        assert!(kernels.contains(&"first_half".into()) && kernels.len() == 7, "{kernels:?}");
        assert_eq!(signatures(compiled), expected);
    });
}

/// The PTX of `statements`, where a `Row` has `len` integers.
fn ptx_with_rows(len: usize, statements: &str) -> String {
    let text = format!(
        "#include <cstring>\nstruct Row {{ int items[{len}]; }};\n__global__ void k(int* x, int by) {{ {statements} }}"
    );
    let backend = anyaccel::manager_for("cuda").unwrap().backend();
    String::from_utf8_lossy(&Program::source(&text).compile(backend, "compute_80").unwrap().image).into()
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_loads_all_of_a_move_before_it_stores_any() {
    for statements in [
        "Row row; memcpy(&row, x, sizeof row); std::memcpy(x + by, &row, sizeof row);",
        "Row row = *(Row*)x; memcpy(x + by, &row, sizeof row);",
        "Row row; memcpy(&row, x + by, sizeof row); *(Row*)x = row;",
    ] {
        for len in [31, 32, 256, 9999] {
            let ptx = ptx_with_rows(len, statements);
            let (last_load, first_store) = (ptx.rfind("ld.global").unwrap(), ptx.find("st.global").unwrap());
            // In a loop, the next round's load comes after the store.
            let share_a_loop =
                ptx[first_store..].contains("bra") && !ptx[last_load..first_store].contains("bra");
            assert!(last_load < first_store && !share_a_loop, "{len} by `{statements}`:\n{ptx:.3000}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_holds_no_plain_copy_in_registers() {
    for statements in ["((Row*)x)[by] = *(Row*)x;", "memcpy(x + by, x, sizeof(Row));"] {
        assert!(ptx_with_rows(256, statements).matches("ld.global").count() < 32, "{statements}");
    }
}

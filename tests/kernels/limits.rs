//! Source that is past a limit.

use std::fs::File;

use anyaccel::{Error, Program};
use anyaccel_attributes::compiler_test;

use crate::{cpu, word};

const KERNEL: &str = "\n__global__ void one(unsigned* out) { *out = 1; }";

#[track_caller]
fn refused(program: &Program, cause: &str) {
    let error = word(program, "one", cpu(|_| ())).unwrap_err();
    let said = error.to_string();
    assert!(matches!(error, Error::Compile { .. } | Error::InvalidArgument { .. }), "{said:.2000}");
    assert!(said.contains(cause) && said.len() < 70_000, "{said:.2000}");
}

/// Includes `0.h`, of `count` headers whose texts `text` gives.
fn with_headers(count: usize, text: impl Fn(usize) -> String) -> Program {
    let mut program = Program::source(&format!("#include <0.h>{KERNEL}"));
    for number in 0..count {
        program = program.header(&format!("{number}.h"), &text(number));
    }
    program.header(&format!("{count}.h"), "")
}

#[compiler_test]
fn a_file_that_is_too_long_or_never_ends_is_refused() {
    let long = tempfile::NamedTempFile::new().unwrap();
    File::set_len(long.as_file(), 1 << 40).unwrap();
    for (path, cause) in [(long.path(), "limit of 16 MiB"), ("/dev/zero".as_ref(), "not a regular file")] {
        assert!(Program::file(path).unwrap_err().to_string().contains("limit of 16 MiB"));
        refused(&Program::source(&format!("#include {path:?}{KERNEL}")), cause);
    }
    refused(&Program::source(&" ".repeat((64 << 20) + 1)), "limit of 64 MiB");
}

#[compiler_test]
fn headers_are_refused_past_their_number_their_depth_and_their_inclusions() {
    let next = |number: usize| format!("#include <{}.h>\n", number + 1);
    assert_eq!(word(&with_headers(127, next), "one", cpu(|_| ())).unwrap(), 1);
    refused(&with_headers(128, next), "nested 128 deep");
    let all = |number| if number == 0 { (0..4096).map(next).collect() } else { String::new() };
    refused(&with_headers(4096, all), "4096 headers");
    refused(&with_headers(60, |number| next(number).repeat(2)), "included 32768 times");
    let cycle = |number| if number == 0 { next(0) + &next(1) } else { "#include <0.h>".into() };
    refused(&with_headers(3, cycle), "nested");
}

#[compiler_test]
fn a_compiler_is_stopped_once_its_output_is_too_long() {
    let table = "__attribute__((used)) __device__ char table[1 << 30] = {1};";
    refused(&Program::source(&format!("{table}{KERNEL}")), "limit of 128 MiB");
    let errors = "static_assert(false, \"a message\");\n".repeat(2000);
    refused(&Program::source(&errors), "a message");
}

#[compiler_test]
fn static_shared_memory_is_refused_past_its_limit() {
    let text = "__global__ void one(unsigned* out) { __shared__ volatile char all[SIZE]; all[*out] = 1; *out = all[0]; }";
    let twice = format!("{text}\n{}", text.replace("one", "another"));
    assert_eq!(word(&Program::source(&twice).define("SIZE", "48 << 10"), "one", cpu(|_| ())).unwrap(), 1);
    refused(&Program::source(text).define("SIZE", "49153"), "has 49153 bytes of static shared memory");
    let in_helpers = "template <int N> __device__ int part(int at) { __shared__ volatile char all[N]; all[at] = 1; __syncthreads(); return all[0]; }
                      __global__ void one(unsigned* out) { *out = part<30000>(*out) + part<20000>(*out); }";
    refused(&Program::source(in_helpers), "has 50000 bytes of static shared memory");
    refused(&Program::source(text).define("SIZE", "1LL << 36"), "MiB of static shared memory");
}

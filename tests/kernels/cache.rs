//! The cache of compiled code, from one process to the next.

use std::path::PathBuf;
use std::{env, fs};

use anyaccel::{DeviceManager, Program};
use anyaccel_attributes::compiler_test;
use anyaccel_harness::{Sim, Vendor};

use crate::word;

#[compiler_test]
fn a_second_start_loads_no_compiler() {
    let scratch = tempfile::tempdir().unwrap();
    // The signature of a kernel that a macro defines takes a compilation of its own.
    let program = Program::source(
        "template <int N> __global__ void set(unsigned* out) { *out = N; }
        #define KERNEL(name) __global__ void name(unsigned* out)
        KERNEL(made) { *out = 8; }",
    );
    for (vendor, prefix) in [(Vendor::Cuda, "nvrtc"), (Vendor::Hip, "hiprtc")] {
        for is_first in [true, false] {
            Sim::new(vendor).env("ANYACCEL_KERNEL_CACHE", scratch.path()).run(|sim| {
                let device = anyaccel::manager().unwrap().device(0).unwrap();
                assert_eq!(["set<7>", "made"].map(|name| word(&program, name, device).unwrap()), [7, 8]);
                assert_eq!(sim.count(prefix) > 0, is_first);
            });
        }
    }
}

#[compiler_test]
fn the_cache_is_in_the_users_own_folder_unless_it_is_off() {
    let scratch = tempfile::tempdir().unwrap();
    for (switch, folders) in [("off", 0), ("", 1)] {
        Sim::cuda().env("XDG_CACHE_HOME", scratch.path()).env("ANYACCEL_KERNEL_CACHE", switch).run(|_| {
            let program = Program::source("__global__ void set(unsigned* out) { *out = 1; }");
            assert_eq!(word(&program, "set", anyaccel::manager().unwrap().device(0).unwrap()).unwrap(), 1);
            let ours = PathBuf::from(env::var_os("XDG_CACHE_HOME").unwrap()).join("anyaccel");
            assert_eq!(fs::read_dir(ours).map_or(0, Iterator::count), folders);
        });
    }
}

#[compiler_test]
fn a_header_that_only_the_compiler_finds_is_cached_and_never_stale() {
    let scratch = tempfile::tempdir().unwrap();
    for (vendor, prefix) in [(Vendor::Cuda, "nvrtc"), (Vendor::Hip, "hiprtc")] {
        for (value, compiles) in [(1, true), (1, false), (2, true)] {
            Sim::new(vendor).env("ANYACCEL_KERNEL_CACHE", scratch.path()).run(|sim| {
                // With the same size and time.
                let header = PathBuf::from(env::var_os("ANYACCEL_KERNEL_CACHE").unwrap()).join("my n.h");
                fs::write(&header, format!("#define N {value}\n")).unwrap();
                fs::File::open(&header).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
                let text =
                    format!("%:include {header:?}\n__global__ void set(unsigned* out) {{ *out = N; }}");
                let device = anyaccel::manager().unwrap().device(0).unwrap();
                assert_eq!(word(&Program::source(&text), "set", device).unwrap(), value);
                assert_eq!(sim.count(prefix) > 0, compiles);
            });
        }
    }
}

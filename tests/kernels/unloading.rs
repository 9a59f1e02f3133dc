//! Dropped programs.

use std::time::Duration;
use std::{fs, thread};

use anyaccel::{Buffer, Device, DeviceManager, Graph, Grid, Kernel, Priority, Program, Stream};
use anyaccel_attributes::compiler_test;
use anyaccel_harness::{Sim, Vendor, eventually};

use crate::{cpu, word};

fn adding(value: u32) -> Program {
    Program::source("__global__ void add(unsigned* out) { *out += VALUE; }").define("VALUE", value)
}

/// Queues a kernel of a program that is dropped at once.
fn add(value: u32, out: &mut Buffer<u32>, stream: &Stream) -> anyaccel::Result<()> {
    let kernel = Kernel::from_source(&adding(value), "add", stream.device())?;
    // SAFETY: it writes one word.
    unsafe { kernel.launch(Grid::new([1], [1]), (out,), stream) }
}

#[compiler_test]
fn a_program_is_unloaded_after_its_launches_and_its_graphs() {
    for (vendor, unload) in [(Vendor::Cuda, "cuModuleUnload"), (Vendor::Hip, "hipModuleUnload")] {
        Sim::new(vendor).run(|sim| {
            let device: Device = anyaccel::manager().unwrap().device(0).unwrap();
            let stream = device.manager().create_stream(device, Priority::NORMAL).unwrap();
            let mut out = Buffer::<u32>::zeroed(1, &stream).unwrap();
            let mut graph = Graph::capture(&stream, || add(10, &mut out, &stream)).unwrap();
            // Programs are unloaded in the order in which they are let go.
            add(1, &mut out, &stream).unwrap();
            eventually(|| sim.count(unload) > 0);

            let gate = sim.hold(stream.raw().0);
            add(1, &mut out, &stream).unwrap();
            graph.replay(&stream).unwrap();
            drop(graph);
            thread::sleep(Duration::from_millis(100));
            assert_eq!(sim.count(unload), 1);
            gate.release();
            assert_eq!(out.to_vec(&stream).unwrap(), [12]);
            eventually(|| sim.count(unload) == 3);
        });
    }
}

#[compiler_test]
fn a_program_that_the_driver_refuses_to_unload_stops_no_other() {
    Sim::cuda().run(|sim| {
        let device = anyaccel::manager().unwrap().device(0).unwrap();
        sim.fail("cuModuleUnload", 1, 1);
        for value in [1, 10] {
            assert_eq!(word(&adding(value), "add", device).unwrap(), value);
        }
        eventually(|| sim.count("cuModuleUnload") == 2 && sim.live().modules == 1);
    });
}

#[compiler_test]
fn the_cpu_unmaps_a_dropped_program() {
    let (device, program) = (
        cpu(|_| ()),
        Program::source("__global__ void place(unsigned* out) { *(const char**)out = \"here\"; }"),
    );
    let place = crate::words(&program, "place", Grid::new([1], [1]), 2, device).unwrap();
    let address = bytemuck::pod_read_unaligned::<u64>(bytemuck::cast_slice(&place));
    let maps = || fs::read_to_string("/proc/self/maps").unwrap();
    let holds_it = |line: &&str| {
        let [start, end] =
            [0, 1].map(|at| u64::from_str_radix(line.split(['-', ' ']).nth(at).unwrap(), 16).unwrap());
        (start..end).contains(&address)
    };
    let file =
        maps().lines().find(holds_it).and_then(|line| Some(line[line.find('/')?..].to_owned())).unwrap();
    assert_eq!(word(&adding(1), "add", device).unwrap(), 1);
    assert!(maps().contains(&file));
    drop(program);
    eventually(|| !maps().contains(&file));
}

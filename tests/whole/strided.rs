//! How many calls a strided copy or a wide fill takes, and copies whose offsets do not fit in 32 bits.

use anyaccel::{Buffer, Graph, Layout};
use anyaccel_harness::Sim;

use crate::support::assigned;

#[anyaccel_attributes::compiler_test]
fn each_is_one_launch_and_the_first_may_be_in_a_capture() {
    for (machine, launch) in [(Sim::cuda(), "cuLaunchKernel"), (Sim::hip(), "hipModuleLaunchKernel")] {
        machine.run(|sim| {
            let source = Buffer::from_slice(&Vec::from_iter(0..120u64), assigned()).unwrap();
            let mut target = Buffer::<u64>::new(120, assigned()).unwrap();
            let to = Layout::new(&[5, 4, 3, 2]).unwrap().slice(0, 1..2, 1).unwrap();
            let from =
                Layout::new(&[2, 3, 4, 5]).unwrap().slice(3, 4.., 1).unwrap().permute(&[3, 2, 1, 0]).unwrap();
            let step = || {
                target.fill(1 << 40, None)?;
                target.copy_strided(&to, &source, &from, None)
            };
            sim.reset_calls();
            let mut graph = Graph::capture(assigned(), step).unwrap();
            let copies = sim.count("cuMemcpy") + sim.count("hipMemcpy");
            assert_eq!((sim.count(launch), copies), (2, 0));
            graph.replay(None).unwrap();
            assert_eq!(target.to_vec(None).unwrap()[23..28], [1 << 40, 4, 64, 24, 84]);
        });
    }
}

/// The arrays are mostly gaps, which are never touched.
fn far_apart() {
    let (rows, columns, apart) = (70, 67, (1 << 26) + 1);
    let values = Vec::from_iter((0..rows * columns).map(|at| (at % 251) as u8));
    let mut long = Buffer::<u8>::new(rows * apart, assigned()).unwrap();
    let corner = Layout::new(&[rows, apart]).unwrap().slice(1, 5..5 + columns, 1).unwrap();
    let mut short = Buffer::from_slice(&values, assigned()).unwrap();
    long.copy_strided(&corner, &short, &Layout::new(&[rows, columns]).unwrap(), None).unwrap();
    for (row, expected) in values.chunks(columns).enumerate() {
        let start = row * apart + 5;
        assert_eq!(long.slice(start..start + columns).unwrap().to_vec(None).unwrap(), expected);
    }
    let turned = corner.permute(&[1, 0]).unwrap();
    short.copy_strided(&Layout::new(&[columns, rows]).unwrap(), &long, &turned, None).unwrap();
    let expected = Vec::from_iter((0..rows * columns).map(|at| values[at % rows * columns + at / rows]));
    assert_eq!(short.to_vec(None).unwrap(), expected);
}

#[anyaccel_attributes::compiler_test]
fn slices_of_long_arrays_are_right() {
    Sim::cuda().memory(8 << 30).env("ANYACCEL_VIRTUAL_MEMORY", "0").run(|_| far_apart());
}

#[test]
#[ignore = "needs a GPU with 8 GiB"]
fn slices_of_long_arrays_are_right_on_a_gpu() {
    far_apart();
}

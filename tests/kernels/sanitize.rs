//! What `ANYACCEL_SANITIZE` finds on the CPU.

use anyaccel::{Buffer, Device, Error, Grid, Kernel, Program, Result, ViewMut};
use anyaccel_attributes::compiler_test;

use crate::cpu;

const SOURCE: &str = include_str!("sanitize.cu");

fn device() -> Device {
    cpu(|settings| settings.sanitize = true)
}

fn launch(name: &str, words: ViewMut<'_, i32>, device: Device) -> Result<()> {
    let kernel = Kernel::from_source(&Program::source(SOURCE).named("mine.cu"), name, device)?;
    // SAFETY: the kernel is stopped before any access outside its buffer.
    unsafe { kernel.launch(Grid::new([3], [128]).with_shared_bytes(512), (words,), None) }
}

fn run(name: &str) -> Result<Vec<i32>> {
    let mut words = Buffer::zeroed(100, device())?;
    let device = words.device();
    launch(name, words.slice_mut(..)?, device)?;
    words.to_vec(None)
}

#[track_caller]
fn reported(name: &str, cause: &str, thread: u32) {
    let error = run(name).expect_err(name);
    let line = SOURCE.lines().position(|line| line.ends_with(&format!("// {name}"))).unwrap() + 1;
    let place = format!("at mine.cu:{line} in thread {thread}, in block");
    for part in [&format!("{name:?} (3 blocks of 128 threads)"), cause, &place] {
        assert!(matches!(error, Error::Fault { .. }) && error.to_string().contains(part), "{part}: {error}");
    }
}

#[compiler_test]
fn an_access_just_outside_a_buffer_is_reported_with_its_thread_and_line() {
    reported("write_past", "a write past the end of argument 1 (at byte 400 of 400)", 100);
    reported("read_past", "a read past the end of argument 1", 99);
    reported("read_before", "a read before the start of argument 1 (at byte -4 of 400)", 0);
    reported("add_past", "past the end of argument 1", 100);
    reported("copy_past", "a write past the end of argument 1 (at byte 360 of 400)", 7);
    reported("write_past_shared", "more dynamic shared memory than the launch asked for", 127);
}

#[compiler_test]
fn so_is_one_outside_a_range_and_within_its_buffer() {
    let mut words = Buffer::zeroed(1000, device()).unwrap();
    let device = words.device();
    let outcome =
        launch("write_past", words.slice_mut(10..20).unwrap(), device).and_then(|()| words.to_vec(None));
    let said = outcome.unwrap_err().to_string();
    assert!(said.contains("(at byte 40 of 40)"), "{said}");
}

#[compiler_test]
fn the_source_is_checked_in_place_of_a_rust_body() {
    let mut words = Buffer::<i32>::zeroed(100, device()).unwrap();
    let body = |words: &mut [i32]| words.fill(1);
    let kernel =
        Kernel::new(&Program::source(SOURCE).named("mine.cu"), "write_past", body, words.device()).unwrap();
    // SAFETY: the kernel is stopped before any access outside its buffer.
    let launched = unsafe { kernel.launch(Grid::linear(100), (&mut words,), None) };
    assert!(
        launched
            .and_then(|()| words.to_vec(None))
            .is_err_and(|error| error.to_string().contains("a write past the end"))
    );
}

#[compiler_test]
fn a_conversion_or_shift_that_is_out_of_range_is_reported() {
    reported("convert", "a conversion of a float that its integer cannot hold", 3);
    reported("shift", "a shift by", 32);
}

#[compiler_test]
fn a_missing_barrier_is_reported_with_both_accesses() {
    reported(
        "read_too_early",
        "a missing barrier in shared memory, between a write at mine.cu:27 in thread 0 and a read",
        1,
    );
    reported("write_too_early", "between a read at mine.cu:34 in thread 0 and a write", 1);
    reported("only_the_warp_waits", "a missing barrier", 32);
    reported("no_wait_within_a_warp", "a missing barrier", 1);
    reported("different_values", "in thread 0 and a write", 1);
}

#[compiler_test]
fn barriers_atomics_and_equal_writes_are_not_reported() {
    assert_eq!(run("correct").unwrap(), [128 * 128; 100]);
}

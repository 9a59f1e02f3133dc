//! Processes that inherit one `ANYACCEL_TRACE` keep each other's timelines.
#![cfg(target_os = "linux")]

use std::collections::BTreeSet;
use std::process::Command;

use anyaccel::{Buffer, Device, Settings};
use anyaccel_harness::{Sim, eventually};
use serde_json::Value;

use crate::support::{assigned, cpu, join, stream};

const PART: &str = "TRACE_TEST_PART";

fn work_on(device: Device, name: &str) {
    let stream = stream(device);
    let range = stream.range(name).unwrap();
    Buffer::<u8>::zeroed(8, &stream).unwrap();
    drop(range);
    stream.synchronize().unwrap();
}

fn work(name: &str) {
    work_on(assigned(), name);
}

/// A shell that runs `script`, in which `"$@"` is the current test.
fn shell(script: &str, part: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script, "sh"]).arg(std::env::current_exe().unwrap()).env(PART, part);
    command.args(["--exact", std::thread::current().name().unwrap()]);
    command
}

/// Also waits for orphans, which hold the output open.
fn finish(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn fork(child: impl FnOnce()) -> libc::pid_t {
    crate::support::fork(child, libc::exit)
}

/// Runs `program` as `script` says. `expected` has the ranges in `trace.json`, then those of each other file.
fn check(script: &str, program: impl FnOnce(), expected: &[&str]) {
    match std::env::var(PART).as_deref() {
        Ok("program") => return program(),
        Ok(name) => return work(name),
        Err(_) => (),
    }
    let folder = tempfile::tempdir().unwrap();
    finish(
        Sim::none().env("ANYACCEL_TRACE", "trace.json").apply(shell(script, "program").current_dir(&folder)),
    );
    let read = |file: std::io::Result<std::fs::DirEntry>| {
        let file = file.unwrap();
        let events: Vec<Value> = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
        let ranges = events.iter().filter(|event| event["cat"] == "range");
        let names: Vec<_> = ranges.map(|event| event["name"].as_str().unwrap()).collect();
        (file.file_name() != "trace.json", names.join(" "))
    };
    let files: BTreeSet<_> = std::fs::read_dir(&folder).unwrap().map(read).collect();
    assert_eq!(files.iter().map(|(_, ranges)| ranges).collect::<Vec<_>>(), expected);
}

const ONCE: &str = r#""$@" && true"#;

#[test]
fn a_child_spawned_midway_writes_a_file_of_its_own() {
    let program = || {
        work("before");
        finish(&mut shell(ONCE, "child"));
        work("after");
    };
    check(ONCE, program, &["before after", "child"]);
}

#[test]
fn a_parent_that_starts_late_keeps_the_trace_of_a_spawned_child() {
    let program = || {
        finish(&mut shell(ONCE, "child"));
        work("parent");
    };
    check(ONCE, program, &["parent", "child"]);
}

#[test]
fn children_forked_before_the_start_keep_each_others_traces() {
    let program = || {
        join(fork(|| work("first")));
        join(fork(|| work("second")));
        work("third");
    };
    check(ONCE, program, &["third", "first", "second"]);
}

#[test]
fn a_child_forked_after_the_start_traces_its_own_backend_apart() {
    let program = || {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let own = threads();
        work("before");
        // A child may start threads only if its parent had none of anyaccel's: they share the table of waiting threads.
        eventually(|| threads() <= own);
        join(fork(|| work_on(cpu(|settings| *settings = Settings::from_env().unwrap())[0], "child")));
        work("after");
    };
    check(ONCE, program, &["before after", "child"]);
}

#[test]
fn a_forked_child_keeps_the_trace_of_a_parent_that_has_ended() {
    let program = || {
        let parent = std::process::id();
        fork(|| {
            eventually(|| std::os::unix::process::parent_id() != parent);
            work("orphan");
        });
        work("parent");
    };
    check(ONCE, program, &["orphan", "parent"]);
}

#[test]
fn a_file_that_a_stranger_is_writing_is_left_to_it() {
    let program = || {
        let file = std::fs::File::create("trace.json").unwrap();
        std::io::Write::write_all(&mut &file, br#"[{"cat":"range","name":"stranger"}]"#).unwrap();
        // SAFETY: the descriptor is open.
        assert_eq!(unsafe { libc::flock(std::os::fd::AsRawFd::as_raw_fd(&file), libc::LOCK_EX) }, 0);
        work("ours");
    };
    check(ONCE, program, &["stranger", "ours"]);
}

#[test]
fn a_later_run_takes_the_name_and_keeps_the_earlier_traces() {
    let runs = format!(r#"{PART}=a-much-longer-name "$@" && {PART}=second "$@" && exec "$@""#);
    check(
        &format!(r#"sh -c '{runs}' sh "$@" && true"#),
        || work("last"),
        &["last", "a-much-longer-name", "second"],
    );
}

#[test]
fn off_writes_no_file() {
    check(r#"ANYACCEL_TRACE=off "$@""#, || work("unseen"), &[]);
}

//! The command as users run it, on simulated machines.
#![cfg(target_os = "linux")]

mod health;
mod job;
mod run;

use std::fs::File;
use std::process::Command;

use anyaccel_harness::{Driver, Sim, Vendor};
use serde_json::{Value, json};

struct Outcome {
    code: Option<i32>,
    out: String,
    err: String,
}

/// `COMMAND_UNDER_TEST` names another build of the command, such as one that aborts on panic.
fn command(sim: &Sim, arguments: &str) -> Command {
    let program = std::env::var_os("COMMAND_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_anyaccel").into());
    let mut command = Command::new(program);
    sim.apply(&mut command).args(arguments.split(' '));
    command
}

fn run(sim: &Sim, arguments: &str) -> Outcome {
    outcome_of(command(sim, arguments))
}

fn outcome_of(mut command: Command) -> Outcome {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
}

fn document(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.out)
        .unwrap_or_else(|error| panic!("{error}: {}{}", outcome.out, outcome.err))
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

fn rank(sim: Sim, rank: &str, size: &str) -> Sim {
    sim.env("RANK", rank).env("LOCAL_RANK", rank).env("WORLD_SIZE", size).env("LOCAL_WORLD_SIZE", size)
}

#[test]
fn with_no_accelerator_list_selects_the_cpu_and_gives_each_reason() {
    let outcome = run(&Sim::none(), "list --json");
    assert_eq!((outcome.code, outcome.err.as_str()), (Some(0), ""));
    let listing = document(&outcome);
    assert_eq!((&listing["selected"], &listing["launcher"]), (&json!("cpu:0"), &Value::Null));
    let backends = listing["backends"].as_array().unwrap();
    assert_eq!(
        backends.iter().map(|backend| &backend["name"]).collect::<Vec<_>>(),
        ["cuda", "hip", "hpu", "opencl", "cpu"]
    );
    for backend in &backends[..4] {
        assert_eq!((&backend["available"], &backend["devices"]), (&json!(false), &json!([])));
        assert_says(backend["reason"].as_str().unwrap(), &["no library found"]);
    }
    assert_eq!((&backends[4]["available"], &backends[4]["reason"]), (&json!(true), &Value::Null));
    assert_eq!(backends[4]["devices"][0]["device"], "cpu:0");
}

#[test]
fn list_shows_the_launcher_and_marks_this_ranks_device() {
    let sim = rank(Sim::cuda().devices(2).memory(1 << 30).and(Vendor::Gaudi), "1", "2");
    let listing = document(&run(&sim, "list --json"));
    assert_eq!(listing["selected"], "cuda:1");
    let job = json!({"name": "torchrun", "rank": 1, "world_size": 2, "local_rank": 1, "local_world_size": 2});
    assert_eq!(listing["launcher"], job);
    let card = &listing["backends"][0]["devices"][1];
    assert_eq!(card["total_memory"], 1 << 30);
    assert!(
        ["name", "architecture", "uuid", "pci_address"].iter().all(|key| card[key].is_string()),
        "{card}"
    );

    let table = run(&sim, "list").out;
    assert_says(
        &table,
        &["\n  cuda:0 ", "\n* cuda:1 ", "\n  hpu:0 ", "1.0 GiB", "not available", "rank 1 of 2"],
    );
}

#[test]
fn settings_that_select_nothing_fail_with_the_cause() {
    for (sim, cause) in [
        (Sim::none().env("ANYACCEL_DEVICE", "cuda"), "cuda is not available"),
        (Sim::none().env("ANYACCEL_DEVICE", "cuda:"), "ANYACCEL_DEVICE=\"cuda:\""),
        (Sim::none().env("ANYACCEL_DEVICE", "cpu:1"), "cpu shows 1"),
        (Sim::none().env("ANYACCEL_DEVICE", "tpu"), "unknown backend"),
        (rank(Sim::none(), "one", "2"), "RANK=\"one\""),
        (rank(Sim::cuda().devices(4), "5", "8"), "8 local ranks: cuda shows 4"),
    ] {
        for arguments in ["list", "list --json", "doctor"] {
            let outcome = run(&sim, arguments);
            assert_eq!(outcome.code, Some(1), "{arguments}: {cause}");
            assert_says(&outcome.err, &[cause]);
        }
        assert_eq!(document(&run(&sim, "list --json"))["selected"], Value::Null);
    }
}

#[test]
fn doctor_shows_libraries_masks_and_overlap() {
    let outcome = run(&Sim::cuda().devices(4).env("CUDA_VISIBLE_DEVICES", "0-3"), "doctor");
    assert_eq!(outcome.code, Some(0));
    let parts =
        ["cuda: usable", ", version 1", "CUDA_VISIBLE_DEVICES=\"0-3\"", "warning", "range", "can overlap"];
    assert_says(&outcome.out, &parts);
    assert_says(&outcome.out, &["hip: not available", "tried ", "Selected: cuda:0"]);
    assert_says(&outcome.out, &["CUBLASLT", "version 12.8.4"]);
    let without = run(&Sim::hip().without_library("HIPBLASLT"), "doctor");
    assert_says(&without.out, &["hip: usable", "gfx942: matrix products", "ANYACCEL_HIPBLASLT_LIBRARY"]);

    let gaudi = run(&Sim::gaudi().modules(&[2, 5]).env("HABANA_VISIBLE_MODULES", "5"), "doctor");
    assert_says(&gaudi.out, &["shows module 5 as hpu:0; hides 2", "version 1.21.0"]);
}

#[test]
fn doctor_points_at_a_card_with_no_working_driver() {
    let outcome = run(&Sim::cuda().driver(Driver::Stub).pci_card(0x10de, 0x0302), "doctor");
    assert_eq!(outcome.code, Some(0));
    assert_says(&outcome.out, &["cuda: present, but NOT USABLE", "stub", "cards", "Selected: cpu:0"]);
    assert_eq!(outcome.err.matches("WARN").count(), 1, "{}", outcome.err);
}

#[test]
fn control_characters_in_values_never_reach_the_terminal() {
    for variable in
        ["CUDA_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES", "ANYACCEL_HIP_LIBRARY", "ANYACCEL_DEVICE", "RANK"]
    {
        let sim = Sim::cuda().and(Vendor::Gaudi).env(variable, "x\x1b[2J\nforged\u{202e}");
        for arguments in ["list", "doctor"] {
            let outcome = run(&sim, arguments);
            let text = outcome.out + &outcome.err;
            assert_says(&text, &["forged"]);
            assert!(!text.contains(['\x1b', '\u{202e}']) && !text.contains("\nforged"), "{text}");
        }
    }
}

#[test]
fn a_closed_pipe_is_no_failure_and_a_full_disk_is_one() {
    for arguments in ["list", "list --json", "doctor"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(&Sim::none(), arguments).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
    }
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = command(&Sim::none(), "list").stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_says(&String::from_utf8_lossy(&output.stderr), &["cannot write the output"]);
}

#[test]
fn a_broken_driver_is_explained_and_the_cpu_is_selected() {
    for (sim, backend, cause) in [
        (Sim::cuda().without_library("CUDA"), 0, "no library found"),
        (Sim::cuda().driver(Driver::Stub), 0, "stub"),
        (Sim::cuda().driver(Driver::Old), 0, "too old"),
        (Sim::cuda().without_symbol("cuEventRecord"), 0, "cuEventRecord"),
        (Sim::hip().driver(Driver::Old), 1, "too old"),
        (Sim::hip().without_symbol("hipEventRecord"), 1, "hipEventRecord"),
        (Sim::gaudi().without_symbol("synEventRecord"), 2, "synEventRecord"),
    ] {
        let outcome = run(&sim, "list --json");
        let listing = document(&outcome);
        assert_eq!((outcome.code, &listing["selected"]), (Some(0), &json!("cpu:0")));
        assert_says(listing["backends"][backend]["reason"].as_str().unwrap(), &[cause]);
    }
}

#[test]
fn bench_measures_what_a_backend_has_and_says_what_it_lacks() {
    let results =
        |sim: Sim| document(&run(&sim, "bench --mib 2 --json"))["results"].as_array().unwrap().clone();
    let on_the_cpu = results(Sim::none());
    assert_eq!(on_the_cpu.len(), 12);
    for row in &on_the_cpu {
        let [min, median, max] = ["min", "median", "max"].map(|key| row[key].as_f64().unwrap());
        assert!(min <= median && median <= max && row["reason"].is_null(), "{row}");
    }
    let on_a_gaudi = results(Sim::gaudi());
    assert!(on_a_gaudi[0]["median"].as_f64().unwrap() > 0.0);
    assert_eq!(on_a_gaudi[6]["reason"], "hpu does not support kernel launches");
    assert_eq!(on_a_gaudi[10]["reason"], "hpu does not support matrix products");
    assert_says(&run(&Sim::gaudi(), "bench --mib 1").out, &["hpu:0", "pinned upload", "GB/s"]);
    let refused = run(&Sim::none(), "bench cuda");
    assert!(
        refused.code == Some(1) && refused.err.starts_with("error: cuda is not available"),
        "{}",
        refused.err
    );
}

#[test]
fn check_reports_each_case_on_the_device_that_was_named() {
    let outcome = run(&Sim::cuda().and(Vendor::Gaudi).devices(2), "check gaudi:1 --json");
    let report = document(&outcome);
    assert_eq!((outcome.code, &report["device"]), (Some(0), &json!("hpu:1")), "{report:#}");
    let cases = report["cases"].as_array().unwrap();
    assert!(cases.iter().any(|case| case["outcome"] == "passed"));
    assert!(cases.iter().any(|case| case["outcome"] == "unsupported" && case["reason"].is_string()));

    let outcome = run(&Sim::none(), "check --filter contexts::");
    assert_eq!(outcome.code, Some(0), "{}", outcome.out);
    assert_says(&outcome.out, &["passed       contexts::", "cpu:0: ", " 0 failed"]);
}

#[test]
fn check_fails_when_a_case_does() {
    let outcome = run(&Sim::gaudi().memory(1024), "check");
    assert_eq!(outcome.code, Some(1));
    assert_says(&outcome.out, &["FAILED", "out of memory"]);
}

#[test]
fn check_fails_when_it_would_check_nothing_or_the_wrong_device() {
    for (sim, arguments, cause) in [
        (Sim::none(), "check --filter nonsense", "no case matches"),
        (Sim::none(), "check hip", "hip is not available"),
        (Sim::gaudi().busy_modules(&[0]), "check", "another process"),
        (Sim::gaudi().without_library("SYNAPSE"), "check", "hpu cannot be checked"),
    ] {
        let outcome = run(&sim, arguments);
        assert_eq!(outcome.code, Some(1), "{cause}");
        assert_says(&outcome.err, &[cause]);
    }
}

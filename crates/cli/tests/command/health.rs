//! `list --state`, and `doctor` as a gate.

use anyaccel_harness::{Driver, Peer, Sim};
use serde_json::{Value, json};

use crate::{assert_says, document, rank, run};

#[test]
fn list_shows_the_state_only_when_asked_and_null_for_what_is_not_known() {
    let sim = Sim::cuda().devices(3).failing_card(2);
    assert!(document(&run(&sim, "list --json"))["backends"][0]["devices"][0].get("state").is_none());
    let listing = document(&run(&sim, "list --state --json"));
    let expected = json!({
        "memory_used": 1 << 20, "utilization": 10, "temperature": 31.0, "power": 70.5, "power_limit": 700.0,
        "throttling": [], "corrected_errors": 0, "uncorrected_errors": 0, "other_processes": [],
        "numa_node": null, "cores": null, "links": { "cuda:0": "direct" },
    });
    assert_eq!(listing["backends"][0]["devices"][1]["state"], expected);
    assert_eq!(
        listing["backends"][0]["devices"][2]["state"]["other_processes"][1],
        json!({ "id": (1 << 30) + 1, "memory": null })
    );
    let unknown = expected.as_object().unwrap().keys().map(|field| (field, Value::Null));
    assert_eq!(listing["backends"][4]["devices"][0]["state"], unknown.collect::<Value>());
    assert_says(
        &run(&sim, "list --state").out,
        &["95 °C", "thermal", " of 700 W", " 0 B ", "LINKS", "direct"],
    );
}

#[test]
fn a_healthy_node_passes_the_strict_doctor() {
    for sim in
        [Sim::none(), Sim::cuda().devices(2), rank(Sim::hip().devices(2), "1", "2"), Sim::gaudi().devices(2)]
    {
        let outcome = run(&sim, "doctor --strict --json");
        let report = document(&outcome);
        assert_eq!((outcome.code, &report["warnings"]), (Some(0), &json!([])), "{}", outcome.err);
        assert!(report["selected"].is_string() && report["backends"][0]["libraries"][0]["name"] == "CUDA");
        assert_eq!(report["backends"][4]["devices"], json!([{ "device": "cpu:0" }]));
    }
}

#[test]
fn each_warning_is_reported_once_and_fails_only_the_strict_doctor() {
    let two = || Sim::cuda().devices(2);
    for (sim, count, warning) in [
        (rank(two().without_library("NCCL"), "0", "2"), 1, "collectives need NCCL"),
        (two().env("SLURM_GPUS_ON_NODE", "4"), 1, "granted 4 cards"),
        (Sim::none().env("SLURM_GPUS_ON_NODE", "4"), 1, "but finds none"),
        (two().peer(Peer::Zeros), 2, "from cuda:1 to cuda:0"),
        (two().failing_card(1), 2, "cuda:1 has 2 uncorrected"),
        (two().driver(Driver::Stub).pci_card(0x10de, 0x0302), 1, "stub"),
        (two().env("CUDA_VISIBLE_DEVICES", "0-1"), 1, "range"),
        (two().env("ANYACCEL_DEVISE", "cpu"), 1, "did you mean"),
        (two().env("WORLD_SIZE", "2"), 1, "suggests a job"),
    ] {
        let (lenient, strict) = (run(&sim, "doctor"), run(&sim, "doctor --strict --json"));
        assert_eq!((lenient.code, strict.code), (Some(0), Some(1)), "{warning}");
        assert_says(&lenient.out, &["Warning: ", warning]);
        let warnings = &document(&strict)["warnings"];
        assert_eq!(warnings.as_array().unwrap().len(), count, "{warnings}");
        assert_says(&warnings.to_string(), &[warning]);
    }
    assert_eq!(run(&two().without_library("NCCL"), "doctor --strict").code, Some(0));
    assert_says(&run(&Sim::gaudi().busy_modules(&[0]), "doctor --strict").err, &["another process"]);
}

#[test]
fn check_does_not_pass_on_the_cpu_for_a_card_that_was_granted() {
    let outcome = run(&Sim::none().env("SLURM_STEP_GPUS", "0"), "check");
    assert_eq!(outcome.code, Some(1));
    assert_says(&outcome.err, &["error: this process was granted 1 card"]);
}

//! The timeline that `ANYACCEL_TRACE` writes.
#![cfg(target_os = "linux")]

use anyaccel::Buffer;
use anyaccel_harness::Sim;
use serde_json::Value;

use crate::support::{Gate, MIB, assigned, stream};

/// Runs `program` to its exit, and gives the events of the file `name` beside the one asked for.
fn check_trace(sim: Sim, name: &str, program: impl FnOnce(), check: impl FnOnce(Vec<Value>)) {
    let folder = tempfile::tempdir().unwrap();
    sim.env("ANYACCEL_TRACE", folder.path().join("trace.json")).run_then(
        |_| program(),
        |_| check(serde_json::from_slice(&std::fs::read(folder.path().join(name)).unwrap()).unwrap()),
    );
}

#[test]
fn the_timeline_shows_each_streams_work_and_the_wait_between_them() {
    const NAME: &str = "step \"1\"\n\\ <é>\0";
    let program = || {
        let (writer, reader) = (stream(assigned()), stream(assigned()));
        let gate = Gate::close(&writer);
        let data = Buffer::<u8>::zeroed(MIB, &writer).unwrap();
        let range = reader.range(NAME).unwrap();
        data.clone_to(&reader).unwrap();
        drop((range, gate));
    };
    check_trace(Sim::none(), "trace.json", program, |events| {
        let find = |key: &str, value: &str| events.iter().find(|event| event[key] == value).expect(value);
        let start = |event: &Value| event["ts"].as_f64().unwrap();
        let end = |event: &Value| start(event) + event["dur"].as_f64().unwrap();
        let [gate, fill, wait, copy, range] =
            ["gate", "fill", "wait", "copy", NAME].map(|name| find("name", name));
        assert!(gate["tid"] == fill["tid"] && wait["tid"] == copy["tid"] && fill["tid"] != copy["tid"]);
        assert!(end(gate) <= start(fill) && end(fill) <= start(copy) + 0.01);
        assert!(start(range) <= start(copy) && end(copy) <= end(range) + 0.01);
        for (point, slice) in [(find("ph", "s"), fill), (find("ph", "f"), wait)] {
            assert!(point["tid"] == slice["tid"] && (start(slice)..=end(slice)).contains(&start(point)));
        }
        assert_eq!(find("name", "process_name")["args"]["name"], "cpu:0");
        assert_eq!(find("name", "anyaccel")["args"]["missing_operations"], 0);
    });
}

#[test]
fn operations_beyond_the_bound_are_counted_and_not_kept() {
    let program = || {
        let (held, busy) = (stream(assigned()), stream(assigned()));
        let (_gate, mut data) = (Gate::close(&held), Buffer::<u8>::new(1, &busy).unwrap());
        (0..70_000).for_each(|_| data.fill(0, &busy).unwrap());
    };
    check_trace(Sim::none(), "trace.json", program, |events| {
        let written = events.iter().filter(|event| event["ph"] == "X").count() as u64;
        let missing = events.last().unwrap()["args"]["missing_operations"].as_u64().unwrap();
        assert!(written <= 65_537 && written + missing == 70_001, "{written} and {missing}");
    });
}

#[test]
fn each_rank_writes_a_file_of_its_own_on_every_backend() {
    for sim in [Sim::cuda(), Sim::hip(), Sim::gaudi()] {
        let rank =
            sim.env("RANK", "1").env("WORLD_SIZE", "2").env("LOCAL_RANK", "0").env("LOCAL_WORLD_SIZE", "1");
        let program = || drop(Buffer::from_slice(&vec![1u8; 2 * MIB], assigned()).unwrap());
        check_trace(rank, "trace.rank1.json", program, |events| {
            assert!(events.iter().any(|event| event["name"] == "upload"))
        });
    }
}

#[test]
fn a_file_that_cannot_be_written_is_an_error_that_names_the_variable() {
    Sim::none().env("ANYACCEL_TRACE", "/no/such/folder/trace.json").run(|_| {
        let message = Buffer::<u8>::zeroed(1, assigned()).unwrap_err().to_string();
        assert!(
            message.starts_with("ANYACCEL_TRACE=\"/no/such/folder/trace.json\" cannot be written"),
            "{message}"
        );
    });
}

#[cfg(feature = "blas")]
#[test]
fn a_product_shows_its_shape_and_types() {
    let program = || {
        let factor = |len| Buffer::<anyaccel::bf16>::zeroed(len, assigned()).unwrap();
        let mut output = Buffer::<f32>::new(8, assigned()).unwrap();
        anyaccel::MatMul::new(2, 4, 3).run(&factor(6), &factor(12), &mut output, None).unwrap();
    };
    check_trace(Sim::none(), "trace.json", program, |events| {
        assert!(
            events.iter().any(|event| event["name"] == "product (2 × 3)(3 × 4) bf16 → f32"),
            "{events:?}"
        );
    });
}

//! `anyaccel check`: the conformance suite on this machine's hardware.

use anyaccel::driver::Kind;
use anyaccel::{Availability, Device, DeviceManager, OpenClManager, Requirements, Selector, Settings};
use anyaccel_conformance::{Case, Outcome, Suite};
use serde_json::{Value, json};

use crate::job;
use crate::output::Report;

#[derive(clap::Args)]
pub struct Arguments {
    /// The device to check, such as cuda:1 or hpu [default: the one that `list` marks]
    device: Option<String>,
    /// Run only the cases whose name contains this text
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Leave out the cases that hold a stream, for tools that run kernels one at a time
    #[arg(long)]
    no_gates: bool,
    /// Check the job that a launcher has started: each rank, the collectives, and the speeds
    ///
    /// UPLOAD, COPY and RECEIVE are GB/s from pinned memory, within the card, and from the rank before: the best of five
    /// rounds. NOTES marks a speed below two thirds of the median, another card or other versions than most ranks have,
    /// uncorrected memory errors, throttling other than by power, and warnings. Links within a node are compared apart
    /// from those between nodes. A note does not fail the check.
    #[arg(long, conflicts_with_all = ["filter", "no_gates"])]
    job: bool,
    /// With --job, the size of each timed transfer, from 1 to 4096
    #[arg(long, value_name = "N", default_value_t = 64, requires = "job", value_parser = clap::value_parser!(u16).range(1..=4096))]
    mib: u16,
    /// Print JSON in place of text
    ///
    /// {"device", "passed", "cases": [{"name", "outcome", "reason", "seconds"}]}, where an outcome is
    /// "passed", "unsupported" or "failed". With --job:
    /// {"passed", "error", "launcher", "world_size", "all_reduce", "ranks": [{"rank", "host", "device",
    ///  "name", "uuid", "versions", "upload", "copy", "receive", "marks", "problem"}]}
    #[arg(long, verbatim_doc_comment)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Report {
    let mut report = Report::default();
    let open = || open(arguments.device.as_deref());
    if arguments.job {
        job::check(open, usize::from(arguments.mib) << 20, arguments.json, &mut report);
        return report;
    }
    match open() {
        Ok(device) => check(device, arguments, &mut report),
        Err(cause) => report.fail(cause),
    }
    report
}

fn open(name: Option<&str>) -> Result<Device, Box<dyn std::error::Error>> {
    // A pass on the CPU must not be taken for a pass of the card that was skipped.
    let is_automatic = name.is_none() && Settings::current()?.device == Selector::default();
    if is_automatic {
        for manager in anyaccel::managers().iter().take_while(|manager| !manager.is_available()) {
            if let Availability::Unusable(reason) = manager.availability() {
                let name = manager.name();
                return Err(
                    format!("{name} cannot be checked: {reason}; name a device to check another").into()
                );
            }
        }
    }
    let device = anyaccel::select_device(name, Requirements::NONE)?;
    if is_automatic
        && device.manager().capabilities().kind == Kind::Cpu
        && let Some(grant) = anyaccel::registry::grant_of(&anyaccel::managers())
    {
        return Err(format!("{grant}, but finds none; name a device to check another").into());
    }
    device.manager().set_device(device)?;
    Ok(device)
}

fn check(device: Device, arguments: &Arguments, report: &mut Report) {
    let suite = Suite::new(&device.manager()).filter(arguments.filter.as_deref().unwrap_or(""));
    let suite = if arguments.no_gates {
        suite.without_gates()
    } else if device.manager() == OpenClManager::new().backend() {
        // A stream that cannot be held fails the case that checks the gate.
        suite.gate(OpenClManager::hold)
    } else {
        suite
    };
    let run = suite.run_with(|case| {
        if !arguments.json {
            case.to_string().lines().for_each(|line| report.line(line));
            report.flush();
        }
    });
    if arguments.json {
        let cases: Value = run.cases().iter().map(entry).collect();
        report.json(&json!({ "device": device.to_string(), "passed": run.passed(), "cases": cases }));
    } else if run.passed() {
        report.line(run.summary());
    }
    if !run.passed() {
        report.fail(run.summary());
    }
}

fn entry(case: &Case) -> Value {
    let (outcome, reason) = match &case.outcome {
        Outcome::Passed => ("passed", None),
        Outcome::Unsupported(reason) => ("unsupported", Some(reason.as_str())),
        Outcome::Failed(cause) => ("failed", Some(cause.as_str())),
        _ => ("unknown", None),
    };
    json!({ "name": case.name, "outcome": outcome, "reason": reason, "seconds": case.duration.as_secs_f64() })
}

//! `anyaccel doctor`: why each backend is or is not usable, and what to do.

use anyaccel::driver::{Availability, Diagnosis, LibraryReport};
use anyaccel::{DeviceManager, Settings};

use crate::output::{Report, size};
use crate::selection::Selection;

/// Labelled lines under one backend's heading.
#[derive(Default)]
struct Findings(Vec<Vec<String>>);

impl Findings {
    fn add(&mut self, label: &str, text: impl ToString) {
        self.0.push(vec![format!("  {label:8}"), text.to_string()]);
    }
}

pub fn run() -> Report {
    let (mut report, selection) = (Report::default(), Selection::make());
    // No backend can say more than the error itself while a setting is wrong.
    if Settings::current().is_ok() {
        for manager in anyaccel::managers().iter() {
            examine(manager, &mut report);
            report.line("");
        }
    }
    selection.describe(&mut report);
    selection.judge(&mut report);
    report
}

fn examine(manager: &dyn DeviceManager, report: &mut Report) {
    let availability = manager.availability();
    let verdict = match availability {
        Availability::Available => "usable",
        Availability::Unusable(_) => "present, but NOT USABLE",
        _ => "not available",
    };
    report.line(format!("{}: {verdict}", manager.name()));
    let mut findings = Findings::default();
    if let Some(reason) = availability.reason() {
        findings.add("reason", reason);
    }
    for device in manager.devices().unwrap_or_default() {
        let info = device.info().map(|info| format!("{}, {}", info.name, size(info.total_memory)));
        findings.add("device", format!("{device} {}", info.unwrap_or_else(|error| error.to_string())));
    }
    match manager.diagnose() {
        Ok(diagnosis) => explain(&diagnosis, &mut findings),
        Err(error) => findings.add("error", error),
    }
    report.table(&findings.0);
}

fn explain(diagnosis: &Diagnosis, findings: &mut Findings) {
    if !diagnosis.cards.is_empty() {
        findings.add("cards", diagnosis.cards.join(", "));
    }
    for report in &diagnosis.libraries {
        library(report, findings);
    }
    for mask in &diagnosis.masks {
        findings.add("variable", format!("{}={:?} {}", mask.variable, mask.value, mask.effect));
        for warning in &mask.warnings {
            findings.add("warning", warning);
        }
    }
    if let Some((streams, variable)) = &diagnosis.stream_overlap {
        findings.add("streams", format!("up to {streams} can overlap; {variable} changes that"));
    }
    for note in &diagnosis.notes {
        findings.add("note", note);
    }
}

fn library(report: &LibraryReport, findings: &mut Findings) {
    let outcome = match (&report.loaded, &report.version) {
        (Some(file), Some(version)) => format!("{file}, version {version}"),
        (Some(file), None) => file.clone(),
        (None, _) => "not loaded".into(),
    };
    findings.add("library", format!("{}: {outcome}", report.name));
    for tried in report.refused.chunk_by(|a, b| a.1 == b.1) {
        let files: Vec<_> = tried.iter().map(|(file, _)| file.as_str()).collect();
        findings.add("", format!("  tried {}: {}", files.join(", "), tried[0].1));
    }
}

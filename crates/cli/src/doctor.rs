//! `anyaccel doctor`: why each backend is or is not usable, and what to do.

use anyaccel::driver::{Availability, Diagnosis, LibraryReport, MaskReport};
use anyaccel::{Device, DeviceManager, Settings};
use serde_json::{Value, json};

use crate::output::{Report, size};
use crate::selection::Selection;
use crate::{health, state, warnings};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also open the selected device, and fail on any warning
    #[arg(long)]
    strict: bool,
    /// Print JSON in place of text
    ///
    /// {"selected", "error", "launcher", "warnings", "backends": [{"name", "available", "reason",
    ///  "devices": [{"device"}], "cards", "libraries", "variables", "stream_overlap", "notes"}]}
    #[arg(long, verbatim_doc_comment)]
    json: bool,
}

/// What is known of one backend.
struct Examined {
    name: &'static str,
    availability: Availability,
    devices: Vec<Device>,
    diagnosis: anyaccel::Result<Diagnosis>,
}

/// Labelled lines under one backend's heading.
#[derive(Default)]
struct Findings(Vec<Vec<String>>);

impl Findings {
    fn add(&mut self, label: &str, text: impl ToString) {
        self.0.push(vec![format!("  {label:8}"), text.to_string()]);
    }
}

pub fn run(arguments: &Arguments) -> Report {
    let (mut report, selection) = (Report::default(), Selection::make());
    // No backend can say more than the error itself while a setting is wrong.
    let managers = if Settings::current().is_ok() { anyaccel::managers() } else { Vec::new() };
    let backends: Vec<_> = managers.iter().map(|manager| Examined::new(manager)).collect();
    let in_use = selection
        .device
        .as_ref()
        .map(|&device| health::examine(device, selection.launcher.as_ref(), arguments.strict));
    let mut warnings = warnings::logged();
    for warning in backends.iter().flat_map(Examined::warnings).chain(in_use.unwrap_or_default()) {
        if !warnings.iter().any(|earlier| earlier.starts_with(&warning)) {
            warnings.push(warning);
        }
    }

    if arguments.json {
        let mut document = selection.json(backends.iter().map(Examined::json).collect());
        document["warnings"] = json!(warnings);
        report.json(&document);
    } else {
        for backend in &backends {
            backend.describe(&mut report);
            report.line("");
        }
        warnings.iter().for_each(|warning| report.line(format!("Warning: {warning}")));
        selection.describe(&mut report);
    }
    selection.judge(&mut report);
    if let Some(first) = warnings.first().filter(|_| arguments.strict) {
        report.fail(format!("warning 1 of {}: {first}", warnings.len()));
    }
    report
}

impl Examined {
    fn new(manager: &dyn DeviceManager) -> Self {
        let (availability, devices) = (manager.availability(), manager.devices().unwrap_or_default());
        Self { name: manager.name(), availability, devices, diagnosis: manager.diagnose() }
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = match &self.availability {
            Availability::Available => Vec::new(),
            Availability::Unusable(reason) => vec![format!("{} is not available: {reason}", self.name)],
            // Another vendor's variables do no harm on a machine that has none of its cards.
            _ => return Vec::new(),
        };
        match &self.diagnosis {
            Ok(diagnosis) => {
                for mask in &diagnosis.masks {
                    warnings
                        .extend(mask.warnings.iter().map(|warning| format!("{}: {warning}", mask.variable)));
                }
                warnings.extend(diagnosis.warnings.iter().map(|warning| format!("{}: {warning}", self.name)));
            }
            Err(error) => warnings.push(error.to_string()),
        }
        for &device in &self.devices {
            warnings.extend(state::trouble(device).iter().map(|trouble| format!("{device} {trouble}")));
        }
        warnings
    }

    fn json(&self) -> Value {
        let diagnosis = self.diagnosis.clone().unwrap_or_default();
        let library = |library: &LibraryReport| {
            let refused = library.refused.iter().map(|(file, cause)| json!({ "file": file, "cause": cause }));
            json!({ "name": library.name, "loaded": library.loaded, "version": library.version, "refused": refused.collect::<Value>() })
        };
        let variable =
            |mask: &MaskReport| json!({ "name": mask.variable, "value": mask.value, "effect": mask.effect });
        json!({
            "name": self.name,
            "available": self.availability == Availability::Available,
            "reason": self.availability.reason(),
            "devices": self.devices.iter().map(|device| json!({ "device": device.to_string() })).collect::<Value>(),
            "cards": diagnosis.cards,
            "libraries": diagnosis.libraries.iter().map(library).collect::<Value>(),
            "variables": diagnosis.masks.iter().map(variable).collect::<Value>(),
            "stream_overlap": diagnosis.stream_overlap.map(|(streams, _)| streams),
            "notes": diagnosis.notes,
        })
    }

    fn describe(&self, report: &mut Report) {
        let verdict = match self.availability {
            Availability::Available => "usable",
            Availability::Unusable(_) => "present, but NOT USABLE",
            _ => "not available",
        };
        report.line(format!("{}: {verdict}", self.name));
        let mut findings = Findings::default();
        if let Some(reason) = self.availability.reason() {
            findings.add("reason", reason);
        }
        for device in &self.devices {
            let info = device.info().map(|info| format!("{}, {}", info.name, size(info.total_memory)));
            findings.add("device", format!("{device} {}", info.unwrap_or_else(|error| error.to_string())));
        }
        match &self.diagnosis {
            Ok(diagnosis) => explain(diagnosis, &mut findings),
            Err(error) => findings.add("error", error),
        }
        report.table(&findings.0);
    }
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

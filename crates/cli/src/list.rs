//! `anyaccel list`: the backends and their devices. No device is opened.

use anyaccel::{Device, DeviceInfo, DeviceManager, Manager, PhysicalId};
use serde_json::{Value, json};

use crate::output::{Report, size};
use crate::selection::Selection;
use crate::state::{self, State};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also show each device's load, heat, errors and other users, its NUMA node, and the links between cards
    #[arg(long)]
    state: bool,
    /// Print JSON in place of a table
    ///
    /// {"selected", "error", "launcher": {"name", "rank", "world_size", "local_rank", "local_world_size"},
    ///  "backends": [{"name", "available", "reason", "devices": [{"device", "name", "total_memory",
    ///  "architecture", "uuid", "pci_address", "physical_id"}]}]}
    ///
    /// It is printed after a failure too, with "selected" null and the cause in "error". With --state each
    /// device also has "state": the fields of `DeviceState`, and "links", such as {"cuda:1": "direct"}.
    /// What is not known is null.
    #[arg(long, verbatim_doc_comment)]
    json: bool,
}

/// A backend's name, with its devices or the reason why it has none.
type Backend = (&'static str, Result<Vec<Card>, String>);

struct Card {
    device: Device,
    info: DeviceInfo,
    state: Option<State>,
}

pub fn run(arguments: &Arguments) -> Report {
    let (mut report, selection) = (Report::default(), Selection::make());
    let backend = |manager: Manager| (manager.name(), cards(manager, arguments.state));
    let backends: Vec<Backend> = anyaccel::managers().into_iter().map(backend).collect();
    if arguments.json {
        report.json(&selection.json(backends.iter().map(backend_json).collect()));
    } else {
        table(&backends, selection.device.as_ref().ok(), &mut report);
        report.line("");
        selection.describe(&mut report);
    }
    selection.judge(&mut report);
    report
}

fn cards(manager: Manager, with_state: bool) -> Result<Vec<Card>, String> {
    if let Some(reason) = manager.availability().reason() {
        return Err(reason.to_owned());
    }
    let card = |device: Device| {
        Ok(Card { device, info: device.info()?, state: with_state.then(|| State::read(device)).transpose()? })
    };
    manager.devices().and_then(|all| all.into_iter().map(card).collect()).map_err(|error| error.to_string())
}

fn backend_json((name, cards): &Backend) -> Value {
    let mut devices = Vec::new();
    for Card { device, info, state } in cards.iter().flatten() {
        let mut card = json!({
            "device": device.to_string(),
            "name": info.name,
            "total_memory": info.total_memory,
            "architecture": info.architecture,
            "uuid": info.uuid,
            "pci_address": info.pci_address,
            "physical_id": info.physical_id.as_ref().map(PhysicalId::as_str),
        });
        if let Some(state) = state {
            card["state"] = state.json();
        }
        devices.push(card);
    }
    json!({ "name": name, "available": cards.is_ok(), "reason": cards.as_ref().err(), "devices": devices })
}

fn table(backends: &[Backend], selected: Option<&Device>, report: &mut Report) {
    let header = ["  DEVICE", "NAME", "MEMORY", "ARCHITECTURE", "PCI ADDRESS", "UUID"];
    let (mut rows, mut states) = (vec![header.map(String::from).to_vec()], Vec::new());
    for Card { device, info, state } in backends.iter().flat_map(|(_, cards)| cards).flatten() {
        let mark = if selected == Some(device) { '*' } else { ' ' };
        let mut row = vec![format!("{mark} {device}"), info.name.clone(), size(info.total_memory)];
        let facts = [&info.architecture, &info.pci_address, &info.uuid];
        row.extend(facts.map(|fact| fact.as_deref().unwrap_or("-").to_owned()));
        rows.push(row);
        states.extend(state);
    }
    for (name, cards) in backends {
        if let Err(reason) = cards {
            rows.push(vec![format!("  {name}"), format!("not available: {reason}")]);
        }
    }
    report.table(&rows);
    if !states.is_empty() {
        report.line("");
        state::tables(&states, report);
    }
}

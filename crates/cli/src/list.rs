//! `anyaccel list`: the backends and their devices. No device is opened.

use anyaccel::{Device, DeviceManager, Launcher, Rank, Result};
use serde::Serialize;

use crate::output::{Report, size};
use crate::selection::Selection;
use crate::state::{self, State};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also show each device's load, heat, errors and other users, its NUMA node, and the links between cards
    #[arg(long)]
    state: bool,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    selected: Option<String>,
    launcher: Option<Job>,
    backends: Vec<Backend>,
}

#[derive(Serialize)]
pub struct Job {
    name: &'static str,
    rank: u32,
    world_size: u32,
    local_rank: Option<u32>,
    local_world_size: Option<u32>,
}

#[derive(Serialize)]
struct Backend {
    name: &'static str,
    available: bool,
    reason: Option<String>,
    devices: Vec<Card>,
}

#[derive(Serialize)]
struct Card {
    device: String,
    name: String,
    total_memory: u64,
    architecture: Option<String>,
    uuid: Option<String>,
    pci_address: Option<String>,
    physical_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<State>,
}

pub fn run(arguments: &Arguments) -> Report {
    let selection = Selection::make();
    let listing = Listing {
        selected: selection.device.as_ref().ok().map(Device::to_string),
        launcher: selection.launcher.as_ref().map(job),
        backends: anyaccel::managers().iter().map(|manager| backend(manager, arguments.state)).collect(),
    };
    let mut report = Report::default();
    if arguments.json {
        report.json(&listing);
    } else {
        table(&listing, &mut report);
        report.line("");
        selection.describe(&mut report);
    }
    selection.judge(&mut report);
    report
}

pub fn job(launcher: &Launcher) -> Job {
    Job {
        name: launcher.name,
        rank: launcher.rank.get(),
        world_size: launcher.world_size,
        local_rank: launcher.local_rank.map(Rank::get),
        local_world_size: launcher.local_world_size,
    }
}

fn backend(manager: &dyn DeviceManager, with_state: bool) -> Backend {
    let devices = match manager.availability().reason() {
        Some(reason) => Err(reason.to_owned()),
        None => cards(manager, with_state).map_err(|error| error.to_string()),
    };
    let reason = devices.as_ref().err().cloned();
    Backend {
        name: manager.name(),
        available: reason.is_none(),
        reason,
        devices: devices.unwrap_or_default(),
    }
}

fn cards(manager: &dyn DeviceManager, with_state: bool) -> Result<Vec<Card>> {
    let card = |device: Device| {
        let state = with_state.then(|| State::read(device)).transpose()?;
        device.info().map(|info| Card {
            device: device.to_string(),
            name: info.name,
            total_memory: info.total_memory,
            architecture: info.architecture,
            uuid: info.uuid,
            pci_address: info.pci_address,
            physical_id: info.physical_id.map(|id| id.to_string()),
            state,
        })
    };
    manager.devices()?.into_iter().map(card).collect()
}

fn table(listing: &Listing, report: &mut Report) {
    let header = ["  DEVICE", "NAME", "MEMORY", "ARCHITECTURE", "PCI ADDRESS", "UUID"];
    let mut rows = vec![header.map(String::from).to_vec()];
    for card in listing.backends.iter().flat_map(|backend| &backend.devices) {
        let mark = if listing.selected.as_ref() == Some(&card.device) { '*' } else { ' ' };
        let mut row = vec![format!("{mark} {}", card.device), card.name.clone(), size(card.total_memory)];
        let facts = [&card.architecture, &card.pci_address, &card.uuid];
        row.extend(facts.map(|fact| fact.as_deref().unwrap_or("-").to_owned()));
        rows.push(row);
    }
    rows.extend(listing.backends.iter().filter_map(|backend| {
        Some(vec![format!("  {}", backend.name), format!("not available: {}", backend.reason.as_ref()?)])
    }));
    report.table(&rows);
    let cards = listing.backends.iter().flat_map(|backend| &backend.devices);
    let states: Vec<_> = cards.filter_map(|card| card.state.as_ref()).collect();
    if !states.is_empty() {
        report.line("");
        state::tables(&states, report);
    }
}

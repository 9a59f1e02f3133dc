//! anyaccel's side of `docs/porting.md`. `scripts/porting/check.py` compares what it prints with the other side's.
//!
//! The argument names a table. Each line of output has a row's first call, and what was seen of its counterpart here.

mod cupy;
mod distributed;
mod pytorch;

use anyaccel::{DeviceManager, Result};
use serde_json::{Value, json};

fn row(name: &str, observe: impl FnOnce() -> Result<Value>) {
    let seen = observe().unwrap_or_else(|error| json!({ "error": error.to_string() }));
    println!("{}", json!([name, seen]));
}

/// Within a worker of Ray Train.
fn ray() -> Result<()> {
    let manager = anyaccel::manager()?;
    row("get_torch_device_manager_by_context()", || Ok(json!(manager.name())));
    row("get_torch_device_manager_by_device_type(\"cuda\")", || {
        Ok(json!(anyaccel::manager_for("cuda")?.name()))
    });
    row("get_devices()", || {
        let all: Vec<u32> = manager.assigned_devices()?.iter().map(|device| device.index()).collect();
        Ok(json!([all, manager.assigned_device()?.index()]))
    });
    row("supports_stream()", || Ok(json!(manager.supports_stream())));
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("pytorch") => pytorch::rows(),
        Some("distributed") => distributed::rows(),
        Some("cupy") => cupy::rows(),
        Some("ray") => ray(),
        _ => Err(anyaccel::Error::invalid("name a table: pytorch, distributed, cupy or ray")),
    }
}

//! The driver on the simulated libraries.

mod devices;
mod installation;
mod masks;

use anyaccel_core::Settings;

fn settings() -> &'static Settings {
    Settings::current().unwrap()
}

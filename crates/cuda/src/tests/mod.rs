//! The driver on the simulated libraries.

mod composed;
mod devices;
mod installation;
mod masks;

use anyaccel_core::Settings;

fn settings() -> &'static Settings {
    Settings::current().unwrap()
}

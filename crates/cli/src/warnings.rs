//! The library's warnings: printed as they come, and kept for the subcommands that judge by them.

use std::fmt;
use std::io;
use std::sync::{Mutex, PoisonError};

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

static LOGGED: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Keeper;

impl<S: Subscriber> Layer<S> for Keeper {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, text: &dyn fmt::Debug| {
            if field.name() == "message" {
                LOGGED.lock().unwrap_or_else(PoisonError::into_inner).push(format!("{text:?}"));
            }
        });
    }
}

pub fn listen() {
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(Level::WARN)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .with_target(false)
        .without_time()
        .finish()
        .with(Keeper)
        .init();
}

/// Those that have been logged so far.
pub fn logged() -> Vec<String> {
    LOGGED.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

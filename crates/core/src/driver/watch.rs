//! Noticing a visibility variable that was changed too late.

use std::env;
use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};

/// The values of the variables that a vendor's runtime reads once, when it starts.
#[derive(Debug)]
pub struct MaskWatch {
    values: Vec<(&'static str, Option<OsString>)>,
    warned: AtomicBool,
}

impl MaskWatch {
    /// Remembers the variables as they are now.
    pub fn new(variables: &[&'static str]) -> Self {
        let values = variables.iter().map(|&variable| (variable, env::var_os(variable))).collect();
        Self { values, warned: AtomicBool::new(false) }
    }

    /// A sentence for each variable that has changed.
    pub fn changes(&self) -> Vec<String> {
        let show =
            |value: &Option<OsString>| value.as_ref().map_or("unset".into(), |value| format!("{value:?}"));
        let change = |(variable, then): &(&str, Option<OsString>)| {
            let now = env::var_os(variable);
            (now != *then).then(|| {
                format!(
                    "{variable} changed from {} to {} after the driver started, which has no effect; \
                     set it before the first use of a device",
                    show(then),
                    show(&now)
                )
            })
        };
        self.values.iter().filter_map(change).collect()
    }

    /// Logs the changes, the first time that there are any.
    pub fn warn_if_changed(&self) {
        let changes = self.changes();
        if !changes.is_empty() && !self.warned.swap(true, Ordering::Relaxed) {
            tracing::warn!("{}", changes.join("; "));
        }
    }
}

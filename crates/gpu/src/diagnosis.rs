//! Putting a backend's state into words.

use std::env;

use anyaccel_core::driver::{Availability, Diagnosis, DriverError};

use crate::mask::Mask;

/// Whether listing failed with `error` because there is nothing to use, or although `cards` are present.
pub fn unavailability(
    error: &DriverError,
    masks: impl IntoIterator<Item = Mask>,
    cards: &[String],
) -> Availability {
    if cards.is_empty() || masks.into_iter().any(|mask| mask.hides_all_on_purpose()) {
        return Availability::Absent(error.to_string());
    }
    Availability::Unusable(format!("a card is present ({}), but: {error}", cards.join(", ")))
}

/// Notes how many streams run at once: what `variable` says, from 1 to `most`, or else `default`.
pub fn stream_overlap(diagnosis: &mut Diagnosis, variable: &str, default: u32, most: u32) {
    let value = env::var_os(variable).unwrap_or_default();
    let count = value.to_string_lossy().trim().parse().ok().filter(|count| (1..=most).contains(count));
    if count.is_none() && !value.is_empty() {
        diagnosis.notes.push(format!("{variable}={value:?} is not a number of queues that the driver takes"));
    }
    diagnosis.stream_overlap = Some((count.unwrap_or(default), variable.into()));
}

//! How long SynapseAI lets work stall before it takes that for a fault, and kills the process.

use std::time::Duration;

const MINUTE: Duration = Duration::from_secs(60);

/// The longest deadline that comes before SynapseAI's own, given a way to read its variables.
pub(crate) fn longest_timeout(variable: impl Fn(&str) -> Option<String>) -> Option<Duration> {
    // As SynapseAI reads them: the leading digits.
    let number =
        |name| variable(name)?.trim_start().split(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok();
    if number("SCAL_DISABLE_TIMEOUT") == Some(1) {
        return None;
    }
    let [micros, seconds] =
        ["SCAL_TIMEOUT_VALUE", "SCAL_TIMEOUT_VALUE_SECONDS"].map(|name| number(name).unwrap_or(0));
    let engines = Duration::from_micros(micros).saturating_add(Duration::from_secs(seconds));
    let default = engines.saturating_add(MINUTE).max(10 * MINUTE);
    let limit = number("SCAL_TIMEOUT_NO_PROGRESS").map_or(default, Duration::from_micros);
    Some(limit - MINUTE.min(limit / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_comes_a_minute_before_synapses_own() {
        for (name, value, seconds) in [
            ("", "", Some(540)),
            ("SCAL_TIMEOUT_NO_PROGRESS", " 3600000000", Some(3540)),
            ("SCAL_TIMEOUT_NO_PROGRESS", "20000000us", Some(10)),
            ("SCAL_TIMEOUT_NO_PROGRESS", "soon", Some(540)),
            ("SCAL_TIMEOUT_VALUE_SECONDS", "1800", Some(1800)),
            ("SCAL_DISABLE_TIMEOUT", "1", None),
        ] {
            let found = longest_timeout(|asked| (asked == name).then(|| value.into()));
            assert_eq!(found, seconds.map(Duration::from_secs), "{name}={value}");
        }
    }
}

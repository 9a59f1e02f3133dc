//! Noticing a variable that is meant for us and that we do not read.

use std::collections::BTreeSet;

use parking_lot::Mutex;

const PREFIX: &str = "ANYACCEL_";
const LETTERS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ_";
/// The project's own CI scripts keep their variables under this name.
const NOT_SETTINGS: &str = "ANYACCEL_CI_";

/// Warns, once for each name, if `name` looks like a setting. `is_known` is the parser's word on a name.
pub(super) fn warn_of_unknown(name: &str, is_known: impl Fn(&str) -> bool) {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let capitals = name.to_ascii_uppercase();
    if !capitals.starts_with(PREFIX) || name.starts_with(NOT_SETTINGS) || !WARNED.lock().insert(name.into()) {
        return;
    }
    let advice = nearest(&capitals, is_known).map(|meant| format!("; did you mean {meant}?"));
    tracing::warn!("{} is not a setting, and is ignored{}", name.escape_debug(), advice.unwrap_or_default());
}

/// A known name that is at most one slip of the hand away.
fn nearest(name: &str, is_known: impl Fn(&str) -> bool) -> Option<String> {
    const LONGEST: usize = 64;
    let name = Some(name.as_bytes()).filter(|name| name.len() <= LONGEST)?;
    let slips = (PREFIX.len()..=name.len()).flat_map(|at| {
        let (start, rest) = name.split_at(at);
        let after = rest.get(1..).unwrap_or_default();
        let swapped = rest.split_first_chunk().map(|(&[a, b], rest)| [start, &[b, a], rest].concat());
        let typed =
            LETTERS.chunks(1).flat_map(move |letter| [rest, after].map(|end| [start, letter, end].concat()));
        swapped.into_iter().chain([[start, after].concat()]).chain(typed)
    });
    [name.to_vec()]
        .into_iter()
        .chain(slips)
        .filter_map(|name| String::from_utf8(name).ok())
        .find(|name| is_known(name))
}

#[cfg(test)]
mod tests {
    #[test]
    fn one_slip_is_traced_to_the_name_that_was_meant() {
        let nearest = |end| super::nearest(&format!("ANYACCEL_{end}"), |name| name == "ANYACCEL_DEVICE");
        for end in ["DEVICE", "DEVICES", "DEVCE", "DEVIEC", "DEVISE"] {
            assert_eq!(nearest(end).as_deref(), Some("ANYACCEL_DEVICE"), "{end}");
        }
        assert_eq!((nearest("CARD"), nearest("É")), (None, None));
    }
}

//! The lists in visibility variables, for explaining them. Only a vendor's runtime applies them.

use std::{env, fmt};

use anyaccel_core::driver::{MaskReport, PhysicalId};

/// A visibility variable that is set.
#[derive(Debug, Clone)]
pub struct Mask {
    /// Its name.
    pub variable: &'static str,
    /// Its value.
    pub value: String,
    numbers: Numbers,
}

/// What a runtime takes for a number.
#[derive(Debug, Clone, Copy)]
pub enum Numbers {
    /// Whatever starts with one: `0-3` is 0.
    Leading,
    /// A number with nothing but space around it.
    Whole,
    /// Only the plainest spelling: no space, sign or leading zero.
    Exact,
}

/// One entry of a list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Entry<'a> {
    /// A card's number.
    Index(usize),
    /// A UUID or its start, with `GPU-` or `MIG-`.
    Uuid(&'a str),
}

impl<'a> Entry<'a> {
    /// An entry is a UUID or a number. Anything else ends the list.
    pub fn parse(text: &'a str, numbers: Numbers) -> Option<Self> {
        if text.len() > 4 && (text.starts_with("GPU-") || text.starts_with("MIG-")) {
            return Some(Self::Uuid(text));
        }
        let index = match numbers {
            Numbers::Leading => {
                let text = text.trim_start();
                text.strip_prefix('+')
                    .unwrap_or(text)
                    .split(|c: char| !c.is_ascii_digit())
                    .next()?
                    .parse()
                    .ok()
            }
            Numbers::Whole => text.trim().parse().ok(),
            Numbers::Exact => text.parse().ok().filter(|index: &usize| index.to_string() == text),
        };
        index.map(Self::Index)
    }

    /// The entry as a device's id on its machine.
    pub fn id(self) -> PhysicalId {
        match self {
            Self::Index(index) => PhysicalId::new(index),
            Self::Uuid(uuid) => PhysicalId::new(uuid),
        }
    }
}

impl Mask {
    /// Reads a variable. An empty one is set.
    pub fn read(variable: &'static str, numbers: Numbers) -> Option<Self> {
        env::var_os(variable).map(|value| Self {
            variable,
            value: value.to_string_lossy().into_owned(),
            numbers,
        })
    }

    /// The entries before the first malformed one.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.value.split(',').map_while(|text| Entry::parse(text, self.numbers))
    }

    /// Whether the value is one of the usual ways to hide every device.
    pub fn hides_all_on_purpose(&self) -> bool {
        let first = self.value.split(',').next().unwrap_or_default().trim();
        self.value.trim().is_empty()
            || first.parse::<i64>().is_ok_and(|number| number < 0)
            || ["NoDevFiles", "none", "void"].iter().any(|word| first.eq_ignore_ascii_case(word))
    }

    /// Whether the value can be why no device is visible. One that starts with 0 cannot.
    pub fn can_hide_all(&self) -> bool {
        self.entries().next() != Some(Entry::Index(0))
    }

    /// The reason to give when no device is visible under this value.
    pub fn leaves_nothing(&self) -> String {
        let advice = self.explain(None).warnings.pop().unwrap_or("change or unset it to use one".into());
        format!("{self} leaves no GPU visible; {advice}")
    }

    /// Explains the value, where it chooses among `cards` cards if their number is known.
    pub fn explain(&self, cards: Option<usize>) -> MaskReport {
        let mut report = MaskReport::default();
        (report.variable, report.value) = (self.variable.into(), self.value.clone());
        let (mut shown, mut texts) = (Vec::new(), self.value.split(','));
        while let Some(text) = texts.next() {
            let entry = Entry::parse(text, self.numbers);
            let warning = match entry {
                None if self.hides_all_on_purpose() => break,
                None if ["", "-1"].contains(&text.trim()) && texts.clone().next().is_none() => break,
                None => format!("{text:?} is no index or UUID, so the list ends there{}", hint(text)),
                Some(Entry::Index(index)) if cards.is_some_and(|cards| index >= cards) => {
                    format!("there is no card {index} to choose, so the list ends there")
                }
                Some(entry) if shown.contains(&entry) => {
                    report.warnings.push(format!("{text:?} is listed twice"));
                    continue;
                }
                Some(entry) => {
                    if let Entry::Index(index) = entry
                        && text.trim().parse::<usize>().is_err()
                    {
                        report.warnings.push(format!("{text:?} is read as {index}{}", hint(text)));
                    }
                    shown.push(entry);
                    continue;
                }
            };
            report.warnings.push(warning);
            break;
        }
        report.effect = effect(&shown, cards);
        report
    }
}

impl fmt::Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={:?}", self.variable, self.value)
    }
}

fn hint(text: &str) -> &'static str {
    match text.trim() {
        text if text.eq_ignore_ascii_case("all") => "; unset the variable to show all cards",
        text if text.parse::<usize>().is_ok() => "; leave out spaces, signs and leading zeros",
        text if text.contains(['"', '\'', '[']) => "; leave out quotes and brackets",
        text if text.starts_with(|c: char| c.is_ascii_digit()) => {
            "; there are no ranges, and only commas separate"
        }
        _ => "",
    }
}

fn effect(shown: &[Entry<'_>], cards: Option<usize>) -> String {
    if shown.is_empty() {
        return "hides every card".into();
    }
    let list = |entries: &[Entry<'_>]| {
        let ids: Vec<_> =
            entries.iter().map(|entry| entry.id().as_str().escape_debug().to_string()).collect();
        ids.join(", ")
    };
    let by_index = shown.iter().all(|entry| matches!(entry, Entry::Index(_)));
    let hidden = cards
        .filter(|_| by_index)
        .map(|cards| (0..cards).map(Entry::Index).filter(|card| !shown.contains(card)).collect::<Vec<_>>());
    let hidden = match hidden.as_deref() {
        None => "any other".into(),
        Some([]) => "none".into(),
        Some(hidden) => list(hidden),
    };
    format!("shows card {} and hides {hidden}", list(shown))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explain(value: &str) -> (String, String) {
        let report =
            Mask { variable: "MASK", value: value.into(), numbers: Numbers::Leading }.explain(Some(4));
        (report.effect, report.warnings.join("\n"))
    }

    #[test]
    fn plain_values_draw_no_warning() {
        for (value, effect) in [
            ("2,0", "shows card 2, 0 and hides 1, 3"),
            ("0, 1,2,3,", "shows card 0, 1, 2, 3 and hides none"),
            ("GPU-ab", "shows card GPU-ab and hides any other"),
            ("", "hides every card"),
            ("-1", "hides every card"),
            ("NoDevFiles", "hides every card"),
        ] {
            assert_eq!(explain(value), (effect.into(), String::new()), "{value:?}");
        }
    }

    #[test]
    fn a_misleading_value_is_pointed_out() {
        for (value, effect, warning) in [
            ("0-3", "shows card 0 and hides 1, 2, 3", "no ranges"),
            ("0 1", "shows card 0 and hides 1, 2, 3", "only commas"),
            ("0,2,-1,1", "shows card 0, 2 and hides 1, 3", "ends there"),
            ("7,0", "hides every card", "no card 7"),
            ("all", "hides every card", "unset"),
            ("\"0\"", "hides every card", "quotes"),
            (",0", "hides every card", "ends there"),
            ("1,1", "shows card 1 and hides 0, 2, 3", "twice"),
        ] {
            let found = explain(value);
            assert!(found.0 == effect && found.1.contains(warning), "{value:?}: {found:?}");
        }
    }
}

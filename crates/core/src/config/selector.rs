//! Device names as users write them.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// What sort of devices a backend has, for the selectors `gpu` and `accelerator`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Kind {
    /// The host's processor.
    Cpu,
    /// A GPU.
    Gpu,
    /// Any other accelerator.
    #[default]
    Accelerator,
}

/// A parsed device name such as `cuda:1`, `rocm` or `auto`. Parsing looks at no hardware.
///
/// ```
/// # use anyaccel_core::Selector;
/// let selector: Selector = " ROCm:1 ".parse()?;
/// assert_eq!(selector.to_string(), "hip:1");
/// # Ok::<(), anyaccel_core::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Selector {
    name: String,
    index: Option<u32>,
}

impl Selector {
    /// A backend's own name in lower case, or `auto`, `gpu` or `accelerator`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The index, if one was written.
    pub fn index(&self) -> Option<u32> {
        self.index
    }

    /// Whether it stands for a sort of backend and not for one.
    pub(crate) fn is_class(&self) -> bool {
        matches!(self.name(), "auto" | "gpu" | "accelerator")
    }

    pub(crate) fn matches(&self, backend: &str, kind: Kind) -> bool {
        match self.name() {
            "auto" => true,
            "gpu" => kind == Kind::Gpu,
            "accelerator" => kind != Kind::Cpu,
            name => name == backend,
        }
    }
}

impl Default for Selector {
    fn default() -> Self {
        Self { name: "auto".into(), index: None }
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = || Error::DeviceName { text: text.into() };
        let lower = text.trim().to_ascii_lowercase();
        let (name, index) = match lower.split_once(':') {
            Some((name, digits)) if digits.bytes().all(|b| b.is_ascii_digit()) => {
                (name, Some(digits.parse().map_err(|_| refuse())?))
            }
            Some(_) => return Err(refuse()),
            None => (lower.as_str(), None),
        };
        let letter = |c: char| c.is_ascii_lowercase();
        // A name ends in a letter, so that `cuda1` is refused and not looked up.
        if !name.starts_with(letter)
            || !name.ends_with(letter)
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
        {
            return Err(refuse());
        }
        let name = match name {
            "rocm" => "hip",
            "gaudi" => "hpu",
            other => other,
        };
        Ok(Self { name: name.into(), index })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Some(index) => f.pad(&format!("{}:{index}", self.name)),
            None => f.pad(&self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepted_names_round_trip() {
        for (text, printed) in [
            ("cpu", "cpu"),
            (" CUDA:0\t", "cuda:0"),
            ("rocm:1", "hip:1"),
            ("Gaudi:3", "hpu:3"),
            ("auto", "auto"),
            ("gpu", "gpu"),
            ("accelerator", "accelerator"),
            ("my-npu:2", "my-npu:2"),
            ("cuda:256", "cuda:256"),
        ] {
            let selector: Selector = text.parse().unwrap();
            assert_eq!(selector.to_string(), printed);
            assert_eq!(printed.parse::<Selector>().unwrap(), selector);
        }
    }

    #[test]
    fn refused_names_are_quoted() {
        for text in [
            "cuda:",
            "cuda:-1",
            "cuda:+1",
            "cuda:1.0",
            "cuda:2:3",
            "cuda:2 cuda:3",
            "cuda1",
            ":0",
            "",
            "cuda:4294967296",
            "cu da",
            "cuda\u{1b}[0m",
        ] {
            let message = text.parse::<Selector>().unwrap_err().to_string();
            assert!(message.contains(&format!("{text:?}")), "{message}");
        }
    }
}

//! `HABANA_VISIBLE_MODULES`, which SynapseAI leaves to its callers.

use anyaccel_core::driver::MaskReport;

use crate::module_id::{ModuleId, list};

pub(crate) const MASK: &str = "HABANA_VISIBLE_MODULES";
pub(crate) const HIDE_ALL: &str = "-1";

/// A variable without space around it. Empty counts as unset, as it does in Intel's PyTorch.
pub(crate) fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// The modules that `mask` shows of those `present`, by index.
///
/// A bad entry is an error: skipping it would give later indices to other cards.
pub(crate) fn shown(mask: Option<&str>, present: &[ModuleId]) -> Result<Vec<ModuleId>, String> {
    let mask = match mask {
        None => return Ok(present.to_vec()),
        Some(HIDE_ALL) => return Ok(Vec::new()),
        Some(mask) => mask,
    };
    let mut modules = Vec::new();
    for entry in mask.split_terminator(',').map(str::trim) {
        let problem = match entry.parse().map(ModuleId::new) {
            Ok(module) if modules.contains(&module) => format!("names module {module} twice"),
            Ok(module) if present.contains(&module) => {
                modules.push(module);
                continue;
            }
            Ok(module) => format!("names module {module}, which is not here"),
            Err(_) if entry.contains('-') => {
                format!("has {entry:?}, but it takes no range or negative number")
            }
            Err(_) => format!("has {entry:?}, which is not a module id"),
        };
        let present = list(present.iter().copied());
        return Err(format!("{MASK}={mask:?} {problem}; list some of {present}, or unset it"));
    }
    Ok(modules)
}

pub(crate) fn report(mask: &str, present: &[ModuleId]) -> MaskReport {
    let mut report = MaskReport::default();
    (report.variable, report.value) = (MASK.into(), mask.into());
    report.effect = match shown(Some(mask), present) {
        _ if present.is_empty() => "has no effect, as there is no card".into(),
        Ok(modules) if modules.is_empty() => "hides every card".into(),
        Ok(modules) => {
            let names =
                modules.iter().enumerate().map(|(index, module)| format!("module {module} as hpu:{index}"));
            let hidden = list(present.iter().copied().filter(|module| !modules.contains(module)));
            let hidden = if hidden.is_empty() { "nothing" } else { &hidden };
            format!("shows {}; hides {hidden}", names.collect::<Vec<_>>().join(", "))
        }
        Err(problem) => {
            report.warnings.push(problem);
            "is refused, so no card is used".into()
        }
    };
    report
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRESENT: [ModuleId; 3] = [ModuleId::new(2), ModuleId::new(3), ModuleId::new(5)];

    #[test]
    fn an_index_is_a_position_in_the_list() {
        for (mask, modules) in [("5", "5"), ("5, 2", "5,2"), ("3,", "3"), ("-1", "")] {
            assert_eq!(list(shown(Some(mask), &PRESENT).unwrap()), modules);
        }
        assert_eq!(report("5,2", &PRESENT).effect, "shows module 5 as hpu:0, module 2 as hpu:1; hides 3");
    }

    #[test]
    fn a_bad_entry_is_never_skipped() {
        for (mask, problem) in
            [("2-3", "range"), ("0,2", "not here"), ("2,2", "twice"), ("all", "not a module")]
        {
            let message = shown(Some(mask), &PRESENT).unwrap_err();
            assert!([MASK, problem, "2,3,5"].iter().all(|part| message.contains(part)), "{message}");
        }
    }
}

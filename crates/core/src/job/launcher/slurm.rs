//! Slurm's steps and its compressed lists.

use super::variables::{Number, Variables};
use crate::{Error, Result};

/// Whether `srun` started this process. A batch script has task 0's variables, and none of a step.
pub(super) fn in_step(variables: Variables<'_>) -> bool {
    let step = ["SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_TASKS_PER_NODE"];
    variables.text("SLURM_PROCID").is_some_and(|id| id != "0" || step.iter().any(|name| variables.has(name)))
}

/// The number of this node's tasks. `2(x3),1` is 2, 2, 2, 1.
pub(super) fn local_size(variables: Variables<'_>) -> Result<Option<Number>> {
    let variable = "SLURM_STEP_TASKS_PER_NODE";
    let Some(text) = variables.text(variable) else { return Ok(None) };
    let run = |entry: &str| -> Option<(u32, u32)> {
        let (tasks, nodes) = entry.split_once("(x").unwrap_or((entry, "1)"));
        Some((tasks.trim().parse().ok()?, nodes.trim().strip_suffix(')')?.parse().ok()?))
    };
    let runs: Option<Vec<_>> = text.split(',').map(run).collect();
    let runs = runs.ok_or_else(|| Error::setting(variable, &text, "is not a list such as 2(x3),1"))?;
    let Some(node) = variables.number("SLURM_NODEID")? else {
        return Ok((runs.len() == 1).then(|| Number { value: runs[0].0, variable, text }));
    };
    let mut before = node.value;
    for (value, nodes) in runs {
        match before.checked_sub(nodes) {
            Some(rest) => before = rest,
            None => return Ok(Some(Number { value, variable, text })),
        }
    }
    Err(node.refuse(format!("is past the last node of {variable}={}", text.escape_debug())))
}

/// The GPUs that Slurm binds to each task. The value is a count, perhaps after a model: `a100:2`.
pub(super) fn gpus_per_task(variables: Variables<'_>) -> Option<u32> {
    variables.text("SLURM_GPUS_PER_TASK")?.rsplit(':').next()?.parse().ok()
}

/// The first host of a node list: `rack[1-2]-n[007-009,012],login` gives `rack1-n007`.
pub(super) fn first_host(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let end = rest.find(['[', ',']).unwrap_or(rest.len());
        host += &rest[..end];
        let Some(opened) = rest[end..].strip_prefix('[') else { break };
        let (ranges, after) = opened.split_once(']')?;
        host += ranges.split(['-', ',']).next().filter(|first| first.parse::<u64>().is_ok())?;
        rest = after;
    }
    let plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    (!host.is_empty() && host.chars().all(plain)).then_some(host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_keeps_its_zeros_and_every_part() {
        for (list, host) in [
            ("alpha", Some("alpha")),
            ("alpha,beta[1-2]", Some("alpha")),
            ("rack[1-2]-n[007-009,012],login", Some("rack1-n007")),
            ("n[3,5].cluster", Some("n3.cluster")),
            ("n[1-2", None),
            ("n[]", None),
            ("n1]", None),
            (",", None),
        ] {
            assert_eq!(first_host(list).as_deref(), host, "{list}");
        }
    }

    #[test]
    fn each_node_finds_its_own_task_count() {
        for (node, tasks) in [2, 2, 2, 1].into_iter().enumerate() {
            let list = format!("SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NODEID={node}");
            assert_eq!(local_size(Variables::Listed(&list)).unwrap().unwrap().value, tasks);
        }
    }
}

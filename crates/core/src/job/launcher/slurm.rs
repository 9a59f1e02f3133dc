//! Slurm's steps and its compressed lists.

use super::variables::{NumberVariable, Variables};
use crate::job::grant::entries;
use crate::{Error, Result};

/// Whether `srun` started this process. A batch script has task 0's variables, and none of a step.
pub(super) fn in_step(variables: Variables<'_>) -> bool {
    let step = ["SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_TASKS_PER_NODE"];
    variables.text("SLURM_PROCID").is_some_and(|id| id != "0" || step.iter().any(|name| variables.has(name)))
}

/// The number of this node's tasks.
pub(super) fn local_size(variables: Variables<'_>) -> Result<Option<NumberVariable>> {
    // A heterogeneous step sorts its counts by node, but numbers its nodes by component. This list is always right.
    let (variable, rank) = ("SLURM_GTIDS", variables.text("SLURM_PROCID"));
    match variables.text(variable).filter(|list| list.split(',').any(|task| Some(task) == rank.as_deref())) {
        Some(text) => Ok(Some(NumberVariable { value: entries(&text) as u32, variable, text })),
        None => tasks_per_node(variables),
    }
}

/// This node's entry of the step's counts, where `2(x3),1` is 2, 2, 2, 1.
fn tasks_per_node(variables: Variables<'_>) -> Result<Option<NumberVariable>> {
    let variable = "SLURM_STEP_TASKS_PER_NODE";
    let Some(text) = variables.text(variable) else { return Ok(None) };
    let run = |entry: &str| -> Option<(u32, u32)> {
        let (tasks, nodes) = entry.split_once("(x").unwrap_or((entry, "1)"));
        Some((tasks.trim().parse().ok()?, nodes.trim().strip_suffix(')')?.parse().ok()?))
    };
    let runs: Option<Vec<_>> = text.split(',').map(run).collect();
    let runs = runs.ok_or_else(|| Error::setting(variable, &text, "is not a list such as 2(x3),1"))?;
    let Some(node) = variables.number("SLURM_NODEID")? else {
        return Ok((runs.len() == 1).then(|| NumberVariable { value: runs[0].0, variable, text }));
    };
    let mut before = node.value;
    for (value, nodes) in runs {
        match before.checked_sub(nodes) {
            Some(rest) => before = rest,
            None => return Ok(Some(NumberVariable { value, variable, text })),
        }
    }
    Err(node.refuse(format!("is past the last node of {variable}={}", text.escape_debug())))
}

/// Whether the `visible` GPUs are bound to this task, one of `tasks` on its node.
pub(super) fn binds_gpus(visible: u32, tasks: Option<u32>, variables: Variables<'_>) -> bool {
    let count = |text: &str| text.split([',', '+']).next()?.rsplit(':').next()?.parse::<u32>().ok();
    let on_node = variables.text("SLURM_GPUS_ON_NODE").and_then(|text| count(&text));
    // The step's own binding, such as `gpu:verbose,per_task:2`.
    let binding = variables.text("SLURMD_TRES_BIND").unwrap_or_default();
    if let Some((_, rest)) = binding.split_once("per_task:") {
        return count(rest) == Some(visible);
    }
    let all_fit = on_node.zip(tasks).map(|(on_node, tasks)| visible.saturating_mul(tasks) <= on_node);
    if all_fit == Some(false) || binding.contains("none") || binding.contains("closest") {
        return false;
    }
    let is_own_list =
        variables.text("SLURM_STEP_GPUS").is_some_and(|list| entries(&list) == visible as usize);
    // This one is the allocation's, which a step may override. It is a count, perhaps after a model: `a100:2`.
    let requested = variables.text("SLURM_GPUS_PER_TASK").and_then(|text| count(&text));
    (is_own_list && all_fit.is_some()) || requested == Some(visible)
}

/// The first node of the step's list.
pub(super) fn first_node(variables: Variables<'_>) -> Result<Option<String>> {
    let nodes = "SLURM_STEP_NODELIST";
    let Some(list) = variables.text(nodes) else { return Ok(None) };
    first_host(&list)
        .map(Some)
        .ok_or_else(|| Error::setting(nodes, &list, "is not a node list such as node[01-04]"))
}

/// The first host of a node list: `rack[1-2]-n[007-009,012],login` gives `rack1-n007`.
fn first_host(list: &str) -> Option<String> {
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

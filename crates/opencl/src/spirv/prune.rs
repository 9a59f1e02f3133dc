//! Dropping what no kernel uses. A runtime refuses a whole module for one `double` that it cannot compile.

use std::collections::{HashMap, HashSet};

use rspirv::dr::{Instruction, Module, Operand};
use rspirv::spirv::{Capability, Op, Word};

use super::editor::InstructionExt;

/// What each function, type, constant and variable of a module refers to.
pub(super) struct Uses(HashMap<Word, Vec<Word>>);

impl Uses {
    pub(super) fn of(module: &Module) -> Self {
        let named = |instruction: &Instruction| {
            instruction.ids().chain(instruction.result_type).chain(instruction.result_id).collect::<Vec<_>>()
        };
        let mut uses = HashMap::new();
        for global in &module.types_global_values {
            uses.extend(global.result_id.map(|id| (id, named(global))));
        }
        for function in &module.functions {
            uses.extend(function.def_id().map(|id| (id, function.all_inst_iter().flat_map(named).collect())));
        }
        Self(uses)
    }

    /// Every id that the roots need, they included.
    pub(super) fn from(&self, roots: impl IntoIterator<Item = Word>) -> HashSet<Word> {
        let (mut reached, mut waiting) = (HashSet::new(), Vec::from_iter(roots));
        while let Some(id) = waiting.pop() {
            if reached.insert(id) {
                waiting.extend(self.0.get(&id).into_iter().flatten());
            }
        }
        reached
    }
}

pub(super) fn is_f64(global: &Instruction) -> bool {
    global.is(Op::TypeFloat) && global.operands[0] == Operand::LiteralBit32(64)
}

/// Leaves only what the module's entry points need.
pub(super) fn prune(module: &mut Module) {
    let used = Uses::of(module).from(module.entry_points.iter().map(Instruction::first_id));
    let is_used =
        |instruction: &Instruction| used.contains(&instruction.result_id.unwrap_or(instruction.first_id()));
    module.functions.retain(|function| function.def.as_ref().is_some_and(is_used));
    module.types_global_values.retain(is_used);
    module.execution_modes.retain(is_used);
    module.debug_names.retain(is_used);
    module.annotations.retain(is_used);

    let has_f64 = module.types_global_values.iter().any(is_f64);
    let has_subgroups = module.execution_modes.iter().any(super::image::asks_for_subgroups);
    module.capabilities.retain(|capability| match capability.operands[0].unwrap_capability() {
        Capability::Float64 => has_f64,
        Capability::SubgroupDispatch
        | Capability::GroupNonUniform
        | Capability::GroupNonUniformBallot
        | Capability::GroupNonUniformShuffle => has_subgroups,
        _ => true,
    });
}

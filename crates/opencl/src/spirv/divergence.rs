//! Finding the blocks of a kernel that some threads of a block may run and others not.
//!
//! A value is *divergent* if it may differ between threads. A branch on one makes every block divergent up to the one
//! where its paths must join, and with them the values that are computed there. In doubt, a value is divergent.

use std::collections::{HashMap, HashSet};

use rspirv::dr::{Function, Instruction, Module, Operand};
use rspirv::spirv::{BuiltIn, Decoration, MemoryAccess, Op, Word};

use super::editor::{InstructionExt, decorated};

/// For each block of `kernel`, whether it is divergent.
pub(super) fn divergent_blocks(module: &Module, kernel: &Function) -> Vec<bool> {
    let successors = successors(kernel);
    let joins = post_dominators(&successors);
    let mut values = divergent_inputs(module);
    let count = kernel.blocks.len();
    let (mut is_divergent, mut is_join, mut has_split) =
        (vec![false; count], vec![false; count + 1], vec![false; count]);
    loop {
        let mut has_changed = false;
        for (index, block) in kernel.blocks.iter().enumerate() {
            for instruction in &block.instructions {
                let differs = is_divergent[index]
                    || (is_join[index] && instruction.is(Op::Phi))
                    || differs_by_itself(instruction)
                    || instruction.ids().any(|id| values.contains(&id));
                has_changed |= differs && instruction.result_id.is_some_and(|id| values.insert(id));
            }
            let branches_apart =
                block.instructions.last().is_some_and(|last| values.contains(&last.first_id()));
            if !branches_apart || std::mem::replace(&mut has_split[index], true) {
                continue;
            }
            (is_join[joins[index]], has_changed) = (true, true);
            let (mut seen, mut waiting) = (HashSet::from([joins[index], count]), successors[index].clone());
            while let Some(next) = waiting.pop() {
                if seen.insert(next) {
                    is_divergent[next] = true;
                    waiting.extend(&successors[next]);
                }
            }
        }
        if !has_changed {
            return is_divergent;
        }
    }
}

/// The built-in variables that give a thread's place.
fn divergent_inputs(module: &Module) -> HashSet<Word> {
    let same_for_all =
        [BuiltIn::WorkgroupId, BuiltIn::WorkgroupSize, BuiltIn::NumWorkgroups].map(Operand::from);
    let differs =
        |decoration: &Instruction| !decoration.operands.iter().any(|each| same_for_all.contains(each));
    decorated(module, Decoration::BuiltIn.into()).filter(|found| differs(found.1)).map(|(id, _)| id).collect()
}

/// A variable's address differs, and so does whatever is loaded through it.
fn differs_by_itself(instruction: &Instruction) -> bool {
    let is_volatile = |operand: &Operand| matches!(operand, Operand::MemoryAccess(access) if access.contains(MemoryAccess::VOLATILE));
    matches!(instruction.class.opcode, Op::Variable | Op::FunctionCall)
        || ["Atomic", "Group"].iter().any(|kind| instruction.class.opname.starts_with(kind))
        || instruction.operands.iter().any(is_volatile)
}

/// By the blocks' indices. A block that leaves the kernel leads to one more, the exit.
fn successors(kernel: &Function) -> Vec<Vec<usize>> {
    let indices: HashMap<_, _> = kernel
        .blocks
        .iter()
        .enumerate()
        .filter_map(|(index, block)| Some((block.label_id()?, index)))
        .collect();
    let mut successors = Vec::new();
    for block in &kernel.blocks {
        let ids = block.instructions.last().into_iter().flat_map(Instruction::ids);
        let targets: Vec<_> = ids.filter_map(|id| indices.get(&id).copied()).collect();
        successors.push(if targets.is_empty() { vec![kernel.blocks.len()] } else { targets });
    }
    successors
}

/// For each block, the first other one on every path from it to the exit. This is Cooper, Harvey and Kennedy's
/// algorithm, on the reversed graph.
fn post_dominators(successors: &[Vec<usize>]) -> Vec<usize> {
    let exit = successors.len();
    let mut predecessors = vec![Vec::new(); exit + 1];
    for (block, targets) in successors.iter().enumerate() {
        targets.iter().for_each(|&target| predecessors[target].push(block));
    }
    // The blocks in the order in which a search from the exit finishes them, and each one's place in that order.
    let (mut order, mut place) = (Vec::new(), vec![0; exit + 1]);
    let (mut path, mut seen) = (vec![exit], HashSet::from([exit]));
    while let Some(&block) = path.last() {
        match predecessors[block].pop() {
            Some(next) => path.extend(seen.insert(next).then_some(next)),
            None => {
                place[block] = order.len();
                order.extend(path.pop());
            }
        }
    }

    let mut dominator = vec![None; exit + 1];
    dominator[exit] = Some(exit);
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for &block in order.iter().rev().skip(1) {
            let common = |mut a: usize, mut b: usize| {
                while a != b {
                    let earlier = if place[a] < place[b] { &mut a } else { &mut b };
                    *earlier = dominator[*earlier].unwrap_or(exit);
                }
                a
            };
            let found =
                successors[block].iter().copied().filter(|&next| dominator[next].is_some()).reduce(common);
            has_changed |= std::mem::replace(&mut dominator[block], found) != found;
        }
    }
    // A block in an endless loop has none.
    dominator.into_iter().map(|found| found.unwrap_or(exit)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_join_after_a_diamond_and_a_loop_but_not_around_a_return() {
        // 0 is a diamond that joins at 3, which loops with 4. Then 5 either returns in 6, or goes on to 7.
        let graph = [vec![1, 2], vec![3], vec![3], vec![4], vec![3, 5], vec![6, 7], vec![8], vec![8]];
        assert_eq!(post_dominators(&graph), [3, 3, 3, 4, 5, 8, 8, 8, 8]);
    }
}

//! Keeping PoCL from its default way of running a block, which gives wrong results.
//!
//! Up to 7.1 at least, that way repeats a load after a barrier in place of keeping its value, also for the barriers that
//! it adds to loops by itself, and mishandles barriers under a condition. PoCL has a second way, which it takes for a
//! kernel that has a barrier in a loop with two exits. So each kernel starts with such a loop, and goes round it once.
//!
//! The second way gives all threads one copy of a private array, unless it sees the array itself, and not just an address
//! within it, on both sides of a barrier. So the loop reads each array before its barrier and after.

use std::collections::HashSet;

use rspirv::dr::{Function, Instruction, Module, Operand};
use rspirv::spirv::{Capability, MemoryAccess, MemorySemantics, Op, Scope, StorageClass, Word};

use super::editor::{Editor, InstructionExt, block, instructions, statement, take_variables, value};

pub(super) fn avoid_work_item_loops(module: Module) -> Module {
    let mut editor = Editor::new(module);
    editor.require(Capability::Int8);
    let kernels: Vec<_> = editor.module.entry_points.iter().map(Instruction::first_id).collect();
    let mut functions = std::mem::take(&mut editor.module.functions);
    for function in
        functions.iter_mut().filter(|function| function.def_id().is_some_and(|id| kernels.contains(&id)))
    {
        start_with_the_loop(&mut editor, function);
    }
    Module { functions, ..editor.module }
}

fn start_with_the_loop(editor: &mut Editor, kernel: &mut Function) {
    let (word, boolean) = (editor.integer(32), editor.declare(Op::TypeBool, None, Vec::new()));
    let (zero, scope) = (editor.constant(0), editor.constant(Scope::Workgroup as u32));
    let order = MemorySemantics::SEQUENTIALLY_CONSISTENT | MemorySemantics::WORKGROUP_MEMORY;
    let barrier = statement(Op::ControlBarrier, &[scope, scope, editor.constant(order.bits())]);
    let (mut start, variable) = (take_variables(kernel), editor.variable(word));
    let addressed = addressed(&start, kernel);
    let again = variable.result_id.unwrap_or_default();
    let body = kernel.blocks[0].label_id().unwrap_or_default();
    let [entry, head, tail] = [(); 3].map(|()| editor.id());
    start.extend([variable, statement(Op::Store, &[again, zero]), statement(Op::Branch, &[head])]);

    let mut first = [touch(editor, &addressed), vec![barrier], touch(editor, &addressed)].concat();
    let mut leave_or_go_to = |next| {
        let (loaded, leaves) = (editor.id(), editor.id());
        let branch = statement(Op::BranchConditional, &[leaves, body, next]);
        vec![volatile_load(word, loaded, again), value(Op::IEqual, boolean, leaves, &[loaded, zero]), branch]
    };
    first.extend(leave_or_go_to(tail));
    kernel.blocks.splice(..0, [block(entry, start), block(head, first), block(tail, leave_or_go_to(head))]);
}

/// Those of the variables whose addresses the kernel computes with. The others become registers.
fn addressed(variables: &[Instruction], kernel: &Function) -> Vec<Word> {
    let mut used = HashSet::new();
    for instruction in instructions(kernel) {
        let is_access = instruction.is(Op::Load) || instruction.is(Op::Store);
        used.extend(instruction.ids().skip(usize::from(is_access)));
    }
    variables.iter().filter_map(|variable| variable.result_id).filter(|id| used.contains(id)).collect()
}

/// Reads the first byte of each variable.
fn touch(editor: &mut Editor, variables: &[Word]) -> Vec<Instruction> {
    let byte = editor.integer(8);
    let pointer =
        editor.declare(Op::TypePointer, None, vec![StorageClass::Function.into(), Operand::IdRef(byte)]);
    let mut reads = Vec::new();
    for &variable in variables {
        let address = editor.id();
        reads.extend([
            value(Op::Bitcast, pointer, address, &[variable]),
            volatile_load(byte, editor.id(), address),
        ]);
    }
    reads
}

/// No optimizer removes it, or sees through it.
fn volatile_load(of_type: Word, result: Word, address: Word) -> Instruction {
    let mut load = value(Op::Load, of_type, result, &[address]);
    load.operands.push(MemoryAccess::VOLATILE.into());
    load
}

//! Keeping PoCL from its default way of running a block, which gives wrong results.
//!
//! Up to 7.1 at least, that way repeats a load after a barrier in place of keeping its value, also for the barriers that
//! it adds to loops by itself, and mishandles barriers under a condition. PoCL has a second way, which it takes for a
//! kernel that has a barrier in a loop with two exits. So each kernel starts with such a loop, and goes round it once.

use rspirv::dr::{Function, Instruction, Module};
use rspirv::spirv::{MemoryAccess, MemorySemantics, Op, Scope};

use super::editor::{Editor, InstructionExt, block, statement, take_variables, value};

pub(super) fn avoid_work_item_loops(module: Module) -> Module {
    let mut editor = Editor::new(module);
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
    let order = editor
        .constant((MemorySemantics::SEQUENTIALLY_CONSISTENT | MemorySemantics::WORKGROUP_MEMORY).bits());
    let (mut start, variable) = (take_variables(kernel), editor.variable(word));
    let (again, body) =
        (variable.result_id.unwrap_or_default(), kernel.blocks[0].label_id().unwrap_or_default());
    let [entry, head, tail] = [(); 3].map(|()| editor.id());
    start.extend([variable, statement(Op::Store, &[again, zero]), statement(Op::Branch, &[head])]);

    // The load is volatile, so that no optimizer sees through it.
    let mut leave_or_go_to = |next| {
        let (loaded, leaves) = (editor.id(), editor.id());
        let mut load = value(Op::Load, word, loaded, &[again]);
        load.operands.push(MemoryAccess::VOLATILE.into());
        vec![
            load,
            value(Op::IEqual, boolean, leaves, &[loaded, zero]),
            statement(Op::BranchConditional, &[leaves, body, next]),
        ]
    };
    let first = [vec![statement(Op::ControlBarrier, &[scope, scope, order])], leave_or_go_to(tail)].concat();
    kernel.blocks.splice(..0, [block(entry, start), block(head, first), block(tail, leave_or_go_to(head))]);
}

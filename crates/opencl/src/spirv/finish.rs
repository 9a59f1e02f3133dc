//! Completes the kernels that clang has written: fills in what `opencl.h` only declares, and notes what a launch must know.

use std::collections::HashMap;
use std::mem::take;

use rspirv::binary::Assemble;
use rspirv::dr::{Function, Instruction, Operand};
use rspirv::spirv::{
    Capability, Decoration, ExecutionMode, FunctionControl, FunctionParameterAttribute, Op, OpenclStd100Op,
    Scope, StorageClass, Word,
};

use super::divergence::divergent_blocks;
use super::editor::{
    Editor, InstructionExt, decorated, instructions, parse, statement, take_variables, value,
};
use super::image::{Hidden, Note};
use super::prune::{Uses, prune};
use super::rounds::{MEET, is_meeting, run_in_rounds};
use crate::compiler::DYNAMIC_SHARED;

/// `bounds` has the most threads in a block, for the kernels that say so.
pub(crate) fn finish(spirv: &[u8], bounds: &HashMap<String, u32>) -> Result<Vec<u8>, String> {
    let mut editor = Editor::new(parse(spirv)?);
    // Only the runtime's built-in variables are linked.
    let built_in: Vec<_> = decorated(&editor.module, Decoration::BuiltIn.into()).map(|(id, _)| id).collect();
    let is_linkage =
        |annotation: &Instruction| annotation.operands.contains(&Decoration::LinkageAttributes.into());
    editor
        .module
        .annotations
        .retain(|annotation| !is_linkage(annotation) || built_in.contains(&annotation.first_id()));
    editor.imports.retain(|id, _| !built_in.contains(id));

    let mut entries = take(&mut editor.module.entry_points);
    let mut notes = Vec::new();
    for function in &mut editor.module.functions {
        tidy(function, entries.iter().any(|entry| Some(entry.first_id()) == function.def_id()));
    }
    for entry in &entries {
        let id = entry.first_id();
        let index = editor.module.functions.iter().position(|function| function.def_id() == Some(id));
        let index = index.ok_or("an entry point has no function")?;
        let mut kernel = take(&mut editor.module.functions[index]);
        let mut note = Note {
            symbol: entry.text().into(),
            most_threads: bounds.get(entry.text()).copied(),
            ..Note::default()
        };
        note.lacks = finish_kernel(&mut editor, &mut kernel, &mut note.hidden).err();
        editor.module.functions[index] = kernel;
        notes.push(note);
    }

    let uses = Uses::of(&editor.module);
    for (entry, note) in entries.iter_mut().zip(&mut notes) {
        let used = uses.from([entry.first_id()]);
        let missing = editor.imports.iter().filter(|(id, _)| used.contains(id)).map(|(_, name)| name).min();
        note.lacks = note.lacks.take().or(missing.cloned());
        // An entry point lists the built-in variables that it reads, now also through the functions for meetings.
        entry.operands.truncate(3);
        entry.operands.extend(built_in.iter().filter(|id| used.contains(id)).map(|&id| Operand::IdRef(id)));
    }
    for (entry, note) in entries.into_iter().zip(notes) {
        let string = Instruction::new(Op::String, None, Some(editor.id()), vec![note.to_string().into()]);
        editor.module.debug_string_source.push(string);
        editor.module.entry_points.extend(note.lacks.is_none().then_some(entry));
    }
    prune(&mut editor.module);
    Ok(bytemuck::cast_slice(&editor.module.assemble()).to_vec())
}

fn tidy(function: &mut Function, is_kernel: bool) {
    if let Some(definition) = function.def.as_mut().filter(|_| !is_kernel) {
        definition.operands[0] = FunctionControl::INLINE.into();
    }
    for block in &mut function.blocks {
        // These are only hints. Clang puts the first in invalid places, and rounds would outlive the others.
        let is_hint =
            |op| matches!(op, Op::LoopMerge | Op::SelectionMerge | Op::LifetimeStart | Op::LifetimeStop);
        block.instructions.retain(|instruction| !is_hint(instruction.class.opcode));
        // It follows `anyaccel_exit`.
        if let Some(last) = block.instructions.last_mut().filter(|last| is_kernel && last.is(Op::Unreachable))
        {
            *last = statement(Op::Return, &[]);
        }
    }
}

/// The error is what the kernel needs and OpenCL lacks.
fn finish_kernel(editor: &mut Editor, kernel: &mut Function, hidden: &mut Vec<Hidden>) -> Result<(), String> {
    // All other functions have been inlined, but for those with which the backend expands `memset` and the like.
    let expansions = editor.module.debug_names.iter().filter(|name| name.text().starts_with("spirv."));
    let expansions: Vec<_> = expansions.map(Instruction::first_id).collect();
    let is_known =
        |call: &Instruction| editor.callee(call).is_some() || expansions.contains(&call.first_id());
    if !instructions(kernel).filter(|each| each.is(Op::FunctionCall)).all(is_known) {
        return Err("recursion".into());
    }
    let has_subgroups = uses_subgroups(editor, kernel);
    if has_subgroups {
        let mut mode = statement(Op::ExecutionMode, &Vec::from_iter(kernel.def_id()));
        mode.operands.extend([ExecutionMode::SubgroupSize.into(), Operand::LiteralBit32(32)]);
        editor.module.execution_modes.push(mode);
        editor.require(Capability::SubgroupDispatch);
    }
    fill_in_calls(editor, kernel, has_subgroups, hidden);
    pass_dynamic_shared(editor, kernel, hidden);
    copy_written_structs(editor, kernel);
    arrange_meetings(editor, kernel, hidden).ok_or("anyaccel's prelude")?;
    let void = kernel.def.as_ref().and_then(|definition| definition.result_type);
    let types =
        void.into_iter().chain(kernel.parameters.iter().filter_map(|parameter| parameter.result_type));
    let signature = editor.declare(Op::TypeFunction, None, types.map(Operand::IdRef).collect());
    kernel.def.iter_mut().for_each(|definition| definition.operands[1] = Operand::IdRef(signature));

    Ok(())
}

/// Has barriers and warp functions call the function in `opencl_warps.h` that they need, if any.
fn arrange_meetings(editor: &mut Editor, kernel: &mut Function, hidden: &mut Vec<Hidden>) -> Option<()> {
    let mut blocks = kernel.blocks.iter().zip(divergent_blocks(&editor.module, kernel));
    let meets_apart =
        blocks.any(|(block, apart)| apart && block.instructions.iter().any(|each| is_meeting(editor, each)));
    if !meets_apart && !instructions(kernel).any(|each| editor.callee(each) == Some(MEET)) {
        return Some(());
    }
    let (apart, together) =
        (editor.exports.get("anyaccel_meet_apart"), editor.exports.get("anyaccel_meet_together"));
    let function = *if meets_apart { apart } else { together }?;
    hidden.push(if together.is_some() { Hidden::BoardForWarps } else { Hidden::Board });
    let definition = editor.module.functions.iter().find(|each| each.def_id() == Some(function))?;
    let of_type = definition.parameters.first()?.result_type?;
    let board = add_parameter(editor, &mut kernel.parameters, of_type);
    if meets_apart {
        run_in_rounds(editor, kernel, [function, board]);
    }
    for call in kernel.all_inst_iter_mut().filter(|each| editor.callee(each) == Some(MEET)) {
        call.operands.splice(..1, [function, board].map(Operand::IdRef));
    }
    Some(())
}

fn uses_subgroups(editor: &Editor, kernel: &Function) -> bool {
    let lane = rspirv::spirv::BuiltIn::SubgroupLocalInvocationId;
    let lanes: Vec<_> = decorated(&editor.module, lane.into()).map(|(id, _)| id).collect();
    let scope = |barrier: &Instruction| {
        editor.global(barrier.first_id()).and_then(|constant| constant.operands.first())
    };
    instructions(kernel).any(|each| {
        each.class.opname.starts_with("GroupNonUniform")
            || each.ids().any(|id| lanes.contains(&id))
            || (each.is(Op::ControlBarrier)
                && scope(each) == Some(&Operand::LiteralBit32(Scope::Subgroup as u32)))
    })
}

fn add_parameter(editor: &mut Editor, kernel: &mut Vec<Instruction>, of_type: Word) -> Word {
    let id = editor.id();
    kernel.push(value(Op::FunctionParameter, of_type, id, &[]));
    id
}

/// Replaces the calls that stand for hidden parameters, for a return, and for the C library's maths.
fn fill_in_calls(editor: &mut Editor, kernel: &mut Function, has_subgroups: bool, hidden: &mut Vec<Hidden>) {
    let library = editor.module.ext_inst_imports.iter().find(|import| import.text() == "OpenCL.std");
    let library = library.and_then(|import| import.result_id);
    let mut parameters = HashMap::new();
    for call in kernel.blocks.iter_mut().flat_map(|block| &mut block.instructions) {
        let (Some(name), Some(of_type), Some(id)) = (editor.callee(call), call.result_type, call.result_id)
        else {
            continue;
        };
        let wanted = match name {
            "anyaccel_shape" if has_subgroups => Hidden::Shape,
            "anyaccel_shape" => {
                *call = value(Op::CopyObject, of_type, id, &[editor.constant(0)]);
                continue;
            }
            "anyaccel_report" => Hidden::Report,
            "anyaccel_exit" => {
                *call = statement(Op::Nop, &[]);
                continue;
            }
            _ => {
                if let Some((library, function)) = library.zip(maths(name)) {
                    let arguments: Vec<_> = call.ids().skip(1).collect();
                    *call = value(Op::ExtInst, of_type, id, &arguments);
                    call.operands
                        .splice(..0, [Operand::IdRef(library), Operand::LiteralExtInstInteger(function)]);
                }
                continue;
            }
        };
        let parameter = *parameters.entry(wanted).or_insert_with(|| {
            hidden.push(wanted);
            add_parameter(editor, &mut kernel.parameters, of_type)
        });
        *call = value(Op::CopyObject, of_type, id, &[parameter]);
    }
    kernel
        .blocks
        .iter_mut()
        .for_each(|block| block.instructions.retain(|instruction| !instruction.is(Op::Nop)));
}

/// The number in `OpenCL.std` of a function of the C library. Its functions for floats come first, under C's names.
fn maths(name: &str) -> Option<u32> {
    let is_named = |function: OpenclStd100Op| {
        let known = format!("{function:?}");
        name == known || name.strip_suffix('f') == Some(&known)
    };
    (0..=OpenclStd100Op::trunc as u32).find(|&number| OpenclStd100Op::from_u32(number).is_some_and(is_named))
}

/// OpenCL sizes shared memory at a launch only through a parameter, so that takes the place of the array.
fn pass_dynamic_shared(editor: &mut Editor, kernel: &mut Function, hidden: &mut Vec<Hidden>) {
    let Some((&array, _)) = editor.imports.iter().find(|(_, name)| *name == DYNAMIC_SHARED) else { return };
    // The array, and the constant addresses within it, which the kernel must now compute.
    let mut addresses: Vec<Instruction> = Vec::new();
    let has = |addresses: &[Instruction], id| addresses.iter().any(|address| address.result_id == Some(id));
    for global in &editor.module.types_global_values {
        let is_derived = global.is(Op::SpecConstantOp) && global.ids().any(|id| has(&addresses, id));
        if global.result_id == Some(array) || is_derived {
            addresses.push(global.clone());
        }
    }
    if !instructions(kernel).flat_map(Instruction::ids).any(|id| has(&addresses, id)) {
        return;
    }
    // A runtime aligns the memory as the type that the parameter points to.
    let word = editor.integer(32);
    let vector = editor.declare(Op::TypeVector, None, vec![Operand::IdRef(word), Operand::LiteralBit32(4)]);
    let pointer =
        editor.declare(Op::TypePointer, None, vec![StorageClass::Workgroup.into(), Operand::IdRef(vector)]);
    let parameter = add_parameter(editor, &mut kernel.parameters, pointer);
    hidden.push(Hidden::DynamicShared);

    let mut renamed = HashMap::new();
    for address in &mut addresses {
        let (Some(of_type), Some(old), new) = (address.result_type, address.result_id, editor.id()) else {
            continue;
        };
        renamed.insert(old, new);
        *address = match address.operands[0] {
            Operand::LiteralSpecConstantOpInteger(op) => {
                value(op, of_type, new, &Vec::from_iter(address.ids()))
            }
            _ => value(Op::Bitcast, of_type, new, &[parameter]),
        };
    }
    rename(kernel, &renamed);
    for id in addresses.iter_mut().flat_map(|each| &mut each.operands).filter_map(Operand::id_ref_any_mut) {
        *id = renamed.get(id).copied().unwrap_or(*id);
    }
    let variables = take_variables(kernel);
    kernel.blocks[0].instructions.splice(..0, variables.into_iter().chain(addresses));
}

/// A runtime for the CPU may give all threads of a block one copy of a struct, so those that they write get their own.
fn copy_written_structs(editor: &mut Editor, kernel: &mut Function) {
    let with = |attribute: FunctionParameterAttribute| -> Vec<Word> {
        decorated(&editor.module, attribute.into()).map(|(id, _)| id).collect()
    };
    let (structs, only_read) =
        (with(FunctionParameterAttribute::ByVal), with(FunctionParameterAttribute::NoWrite));
    let (mut start, mut copies, mut renamed) = (take_variables(kernel), Vec::new(), HashMap::new());
    for parameter in &kernel.parameters {
        let Some(id) = parameter.result_id.filter(|id| structs.contains(id) && !only_read.contains(id))
        else {
            continue;
        };
        let own = editor.id();
        start.push(Instruction::new(
            Op::Variable,
            parameter.result_type,
            Some(own),
            vec![StorageClass::Function.into()],
        ));
        let mut alignment = statement(Op::Decorate, &[own]);
        alignment.operands.extend([Decoration::Alignment.into(), Operand::LiteralBit32(64)]);
        editor.module.annotations.push(alignment);
        // Intel's compiler for GPUs fails on `OpCopyMemory`.
        let of_type =
            parameter.result_type.and_then(|pointer| editor.global(pointer)).map_or(0, Instruction::first_id);
        let contents = editor.id();
        copies.extend([value(Op::Load, of_type, contents, &[id]), statement(Op::Store, &[own, contents])]);
        renamed.insert(id, own);
    }
    rename(kernel, &renamed);
    kernel.blocks[0].instructions.splice(..0, start.into_iter().chain(copies));
}

fn rename(kernel: &mut Function, renamed: &HashMap<Word, Word>) {
    for id in
        kernel.all_inst_iter_mut().flat_map(|each| &mut each.operands).filter_map(Operand::id_ref_any_mut)
    {
        *id = renamed.get(id).copied().unwrap_or(*id);
    }
}

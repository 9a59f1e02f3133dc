//! Barriers that not every thread comes to, as when some have returned. CUDA allows that, and OpenCL does not.
//!
//! Such a kernel becomes a loop. In each round a thread runs from where it last stopped to its next meeting or its
//! return, and then all threads call `anyaccel_meet_apart` in one place, which tells each whether to go on:
//!
//! ```text
//! next = START
//! do {
//!     switch (next) { each piece of the kernel: …; place = the piece after it; stop = why }
//!     next, result = anyaccel_meet_apart(place, stop, …)
//! } while (next != ALL_RETURNED)
//! ```

use std::collections::HashMap;
use std::mem::take;

use rspirv::dr::{Block, Function, Instruction, Operand};
use rspirv::spirv::{Op, Scope, Word};

use super::editor::{Editor, InstructionExt, block, statement, take_variables, value};

/// As in `opencl_warps.h`.
pub(super) const MEET: &str = "anyaccel_meet";
const RETURNED: u32 = 0;
const AT_BARRIER: u32 = 1;
const ALL_RETURNED: u32 = u32::MAX;
/// The place of the kernel's start. Zero means that a thread stays where it is.
const START: u32 = 1;

/// Whether it is a barrier of the block, or a warp function that goes through shared memory.
pub(super) fn is_meeting(editor: &Editor, instruction: &Instruction) -> bool {
    let scope = || editor.global(instruction.first_id()).and_then(|constant| constant.operands.first());
    editor.callee(instruction) == Some(MEET)
        || (instruction.is(Op::ControlBarrier)
            && scope() != Some(&Operand::LiteralBit32(Scope::Subgroup as u32)))
}

/// `meet_apart` is the id of that function, and `board` that of its first argument.
pub(super) fn run_in_rounds(editor: &mut Editor, kernel: &mut Function, [meet_apart, board]: [Word; 2]) {
    let mut variables = take_variables(kernel);
    let mut rounds = Rounds { editor, variables: &mut variables };
    rounds.remove_phis(kernel);

    let word = rounds.editor.integer(32);
    let (next, result) = (rounds.variable(word), rounds.variable(word));
    // The place, and the four arguments of `anyaccel_meet`.
    let arguments = [(); 5].map(|()| rounds.variable(word));
    let [entry, head, meeting, exit] = [(); 4].map(|()| rounds.editor.id());
    let places = rounds.cut(kernel, arguments, result, meeting);
    rounds.keep_in_variables(kernel);

    let (zero, start) = (editor.constant(0), editor.constant(START));
    variables.extend(arguments.map(|argument| statement(Op::Store, &[argument, zero])));
    variables.extend([statement(Op::Store, &[next, start]), statement(Op::Branch, &[head])]);

    let chosen = editor.id();
    let mut switch = statement(Op::Switch, &[chosen, meeting]);
    for (place, label) in (START..).zip(places) {
        switch.operands.extend([Operand::LiteralBit32(place), Operand::IdRef(label)]);
    }
    let choice = block(head, vec![value(Op::Load, word, chosen, &[next]), switch]);
    kernel.blocks.splice(..0, [block(entry, variables), choice]);

    let (long, boolean) = (editor.integer(64), editor.declare(Op::TypeBool, None, Vec::new()));
    let half = editor.declare(Op::Constant, Some(long), vec![Operand::LiteralBit64(32)]);
    let all_returned = editor.constant(ALL_RETURNED);
    let mut body = Vec::new();
    let mut compute = |op, of_type, ids: &[Word]| {
        let id = editor.id();
        body.push(value(op, of_type, id, ids));
        id
    };
    let mut call = vec![meet_apart, board];
    call.extend(arguments.map(|argument| compute(Op::Load, word, &[argument])));
    let outcome = compute(Op::FunctionCall, long, &call);
    let upper = compute(Op::ShiftRightLogical, long, &[outcome, half]);
    let (place, lower) = (compute(Op::UConvert, word, &[upper]), compute(Op::UConvert, word, &[outcome]));
    let is_over = compute(Op::IEqual, boolean, &[place, all_returned]);
    body.extend([statement(Op::Store, &[next, place]), statement(Op::Store, &[result, lower])]);
    body.push(statement(Op::BranchConditional, &[is_over, exit, head]));
    kernel.blocks.extend([block(meeting, body), block(exit, vec![statement(Op::Return, &[])])]);
}

struct Rounds<'a> {
    editor: &'a mut Editor,
    variables: &'a mut Vec<Instruction>,
}

impl Rounds<'_> {
    fn variable(&mut self, of_type: Word) -> Word {
        let variable = self.editor.variable(of_type);
        let id = variable.result_id.unwrap_or_default();
        self.variables.push(variable);
        id
    }

    /// Each phi becomes a load of a variable that its predecessors store.
    fn remove_phis(&mut self, kernel: &mut Function) {
        let mut stores: HashMap<Word, Vec<Instruction>> = HashMap::new();
        for phi in kernel.all_inst_iter_mut().filter(|instruction| instruction.is(Op::Phi)) {
            let (Some(of_type), Some(id)) = (phi.result_type, phi.result_id) else { continue };
            let variable = self.variable(of_type);
            for pair in phi.ids().collect::<Vec<_>>().chunks_exact(2) {
                stores.entry(pair[1]).or_default().push(statement(Op::Store, &[variable, pair[0]]));
            }
            *phi = value(Op::Load, of_type, id, &[variable]);
        }
        for block in &mut kernel.blocks {
            let stores = block.label_id().and_then(|label| stores.remove(&label)).unwrap_or_default();
            let last = block.instructions.len() - 1;
            block.instructions.splice(last..last, stores);
        }
    }

    /// Ends a block at each meeting and return, with a branch to `meeting`. Gives the label of each place.
    fn cut(&mut self, kernel: &mut Function, arguments: [Word; 5], result: Word, meeting: Word) -> Vec<Word> {
        let mut places = Vec::from_iter(kernel.blocks[0].label_id());
        for whole in take(&mut kernel.blocks) {
            let mut piece = Block { label: whole.label, instructions: Vec::new() };
            for instruction in whole.instructions {
                let returns = instruction.is(Op::Return);
                if !returns && !is_meeting(self.editor, &instruction) {
                    piece.instructions.push(instruction);
                    continue;
                }
                let mut values = vec![self.editor.constant(START + places.len() as u32)];
                match instruction.class.opcode {
                    Op::FunctionCall => values.extend(instruction.ids().skip(1)),
                    _ => values.push(self.editor.constant(if returns { RETURNED } else { AT_BARRIER })),
                }
                let stores =
                    arguments.iter().zip(values).map(|(&argument, id)| statement(Op::Store, &[argument, id]));
                piece.instructions.extend(stores.chain([statement(Op::Branch, &[meeting])]));
                if !returns {
                    let label = self.editor.id();
                    let given = instruction.result_type.zip(instruction.result_id);
                    let load = given.map(|(of_type, id)| value(Op::Load, of_type, id, &[result]));
                    places.push(label);
                    kernel.blocks.push(std::mem::replace(&mut piece, block(label, Vec::from_iter(load))));
                }
            }
            kernel.blocks.push(piece);
        }
        places
    }

    /// A block no longer follows those that compute its inputs, so values pass between blocks through variables. The
    /// runtime's compiler puts them back into registers.
    fn keep_in_variables(&mut self, kernel: &mut Function) {
        let mut homes = HashMap::new();
        for (index, block) in kernel.blocks.iter().enumerate() {
            homes.extend(
                block
                    .instructions
                    .iter()
                    .filter_map(|each| Some((each.result_id?, (index, each.result_type?)))),
            );
        }
        let mut kept = HashMap::new();
        for (index, block) in kernel.blocks.iter_mut().enumerate() {
            for mut instruction in take(&mut block.instructions) {
                for id in instruction.operands.iter_mut().filter_map(Operand::id_ref_any_mut) {
                    let Some(&(_, of_type)) = homes.get(id).filter(|home| home.0 != index) else { continue };
                    let variable = *kept.entry(*id).or_insert_with(|| self.variable(of_type));
                    *id = self.editor.id();
                    block.instructions.push(value(Op::Load, of_type, *id, &[variable]));
                }
                block.instructions.push(instruction);
            }
        }
        for block in &mut kernel.blocks {
            for instruction in take(&mut block.instructions) {
                let store =
                    instruction.result_id.and_then(|id| Some(statement(Op::Store, &[*kept.get(&id)?, id])));
                block.instructions.push(instruction);
                block.instructions.extend(store);
            }
        }
    }
}

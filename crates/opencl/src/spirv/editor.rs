//! A module under change, with new ids, types and constants on demand.

use std::collections::HashMap;

use rspirv::dr::{self, Block, Function, Instruction, Module, Operand};
use rspirv::spirv::{Capability, Decoration, LinkageType, Op, StorageClass, Word};

pub(super) fn parse(bytes: &[u8]) -> Result<Module, String> {
    // The parser reads words in place.
    let words: Vec<u32> = bytemuck::pod_collect_to_vec(bytes);
    dr::load_words(words).map_err(|cause| format!("the code is not valid SPIR-V: {cause}"))
}

/// An instruction whose operands are all ids, and that has no result.
pub(super) fn statement(op: Op, ids: &[Word]) -> Instruction {
    Instruction::new(op, None, None, ids.iter().copied().map(Operand::IdRef).collect())
}

/// The same with a result.
pub(super) fn value(op: Op, of_type: Word, result: Word, ids: &[Word]) -> Instruction {
    Instruction { result_type: Some(of_type), result_id: Some(result), ..statement(op, ids) }
}

pub(super) fn block(label: Word, instructions: Vec<Instruction>) -> Block {
    Block { label: Some(Instruction::new(Op::Label, None, Some(label), Vec::new())), instructions }
}

pub(super) trait InstructionExt {
    fn is(&self, op: Op) -> bool;
    /// The ids among its operands.
    fn ids(&self) -> impl Iterator<Item = Word>;
    fn first_id(&self) -> Word;
    fn text(&self) -> &str;
    /// Whether it declares a variable or a pointer type of this storage class.
    fn is_in(&self, class: StorageClass) -> bool;
}

impl InstructionExt for Instruction {
    fn is(&self, op: Op) -> bool {
        self.class.opcode == op
    }

    fn ids(&self) -> impl Iterator<Item = Word> {
        self.operands.iter().filter_map(Operand::id_ref_any)
    }

    fn first_id(&self) -> Word {
        self.ids().next().unwrap_or(0)
    }

    fn text(&self) -> &str {
        let text = self.operands.iter().find(|operand| matches!(operand, Operand::LiteralString(_)));
        text.map_or("", Operand::unwrap_literal_string)
    }

    fn is_in(&self, class: StorageClass) -> bool {
        self.operands.first() == Some(&Operand::StorageClass(class))
    }
}

pub(super) fn instructions(function: &Function) -> impl Iterator<Item = &Instruction> {
    function.blocks.iter().flat_map(|block| &block.instructions)
}

/// Takes out a function's variables, for a new first block.
pub(super) fn take_variables(function: &mut Function) -> Vec<Instruction> {
    function.blocks[0].instructions.extract_if(.., |instruction| instruction.is(Op::Variable)).collect()
}

/// The ids that have a decoration with this operand, each with that instruction.
pub(super) fn decorated(module: &Module, with: Operand) -> impl Iterator<Item = (Word, &Instruction)> {
    let found = module.annotations.iter().filter(move |annotation| annotation.operands.contains(&with));
    found.map(|annotation| (annotation.first_id(), annotation))
}

pub(super) struct Editor {
    pub(super) module: Module,
    /// The names of the functions and variables that it imports, and of those that it exports.
    pub(super) imports: HashMap<Word, String>,
    pub(super) exports: HashMap<String, Word>,
}

impl Editor {
    pub(super) fn new(module: Module) -> Self {
        let (mut imports, mut exports) = (HashMap::new(), HashMap::new());
        for (id, linkage) in decorated(&module, Decoration::LinkageAttributes.into()) {
            if linkage.operands.contains(&LinkageType::Import.into()) {
                imports.insert(id, linkage.text().to_owned());
            } else {
                exports.insert(linkage.text().to_owned(), id);
            }
        }
        Self { module, imports, exports }
    }

    pub(super) fn id(&mut self) -> Word {
        let header = self.module.header.as_mut().expect("a parsed module has a header");
        header.bound += 1;
        header.bound - 1
    }

    /// The name of the imported function that an instruction calls, if it does.
    pub(super) fn callee(&self, instruction: &Instruction) -> Option<&str> {
        let name = instruction.is(Op::FunctionCall).then(|| self.imports.get(&instruction.first_id()));
        name.flatten().map(String::as_str)
    }

    pub(super) fn require(&mut self, capability: Capability) {
        let declaration = Instruction::new(Op::Capability, None, None, vec![capability.into()]);
        if !self.module.capabilities.contains(&declaration) {
            self.module.capabilities.push(declaration);
        }
    }

    pub(super) fn global(&self, id: Word) -> Option<&Instruction> {
        self.module.types_global_values.iter().find(|global| global.result_id == Some(id))
    }

    /// Finds or adds a type or a constant.
    pub(super) fn declare(&mut self, op: Op, of_type: Option<Word>, operands: Vec<Operand>) -> Word {
        let is_same =
            |other: &&Instruction| other.is(op) && other.result_type == of_type && other.operands == operands;
        if let Some(id) = self.module.types_global_values.iter().find(is_same).and_then(|same| same.result_id)
        {
            return id;
        }
        let id = self.id();
        self.module.types_global_values.push(Instruction::new(op, of_type, Some(id), operands));
        id
    }

    pub(super) fn integer(&mut self, bits: u32) -> Word {
        self.declare(Op::TypeInt, None, vec![Operand::LiteralBit32(bits), Operand::LiteralBit32(0)])
    }

    pub(super) fn constant(&mut self, number: u32) -> Word {
        let of_type = self.integer(32);
        self.declare(Op::Constant, Some(of_type), vec![Operand::LiteralBit32(number)])
    }

    /// A variable of a function. Its instruction belongs at the start of the first block.
    pub(super) fn variable(&mut self, of_type: Word) -> Instruction {
        let class = Operand::StorageClass(StorageClass::Function);
        let pointer = self.declare(Op::TypePointer, None, vec![class.clone(), Operand::IdRef(of_type)]);
        Instruction::new(Op::Variable, Some(pointer), Some(self.id()), vec![class])
    }
}

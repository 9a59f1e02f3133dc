//! Reading a finished module: its kernels, their parameters, and which of them a device can run.

use std::collections::HashMap;
use std::fmt;

use rspirv::binary::Assemble;
use rspirv::dr::{Instruction, Module, Operand};
use rspirv::spirv::{Decoration, ExecutionMode, Op, StorageClass, Word};

use super::editor::{InstructionExt, decorated, parse};
use super::prune::{Uses, is_f64, prune};

/// A parameter that follows those of the source, and that a launch supplies itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Hidden {
    /// The shape of a block that runs along one axis, as `opencl.h` reads it.
    Shape,
    /// The address of the device's report of a fault.
    Report,
    DynamicShared,
    /// The shared memory of `opencl_warps.h`: its flags alone, or also its words for each thread.
    Board,
    BoardForWarps,
}

impl Hidden {
    const LETTERS: [(Self, char); 5] = [
        (Self::Shape, 's'),
        (Self::Report, 'r'),
        (Self::DynamicShared, 'd'),
        (Self::Board, 'b'),
        (Self::BoardForWarps, 'w'),
    ];
}

/// What SPIR-V cannot say of a kernel. The module has it as a string, with tabs between the fields.
#[derive(Debug, Default)]
pub(super) struct Note {
    pub(super) symbol: String,
    pub(super) most_threads: Option<u32>,
    pub(super) hidden: Vec<Hidden>,
    /// What it needs and OpenCL lacks. The kernel itself is then left out.
    pub(super) lacks: Option<String>,
}

/// Users keep compiled modules, so a change to the notes or to the hidden parameters needs a new version.
const NOTE: &str = "anyaccel kernel, version ";
const VERSION: &str = "1";

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter =
            |hidden: &Hidden| Hidden::LETTERS.iter().find(|pair| pair.0 == *hidden).map(|pair| pair.1);
        let hidden: String = self.hidden.iter().filter_map(letter).collect();
        let (threads, lacks) = (self.most_threads.unwrap_or(0), self.lacks.as_deref().unwrap_or_default());
        write!(f, "{NOTE}{VERSION}\t{}\t{threads}\t{hidden}\t{lacks}", self.symbol)
    }
}

impl Note {
    /// `text` follows [`NOTE`].
    fn read(text: &str) -> Option<Self> {
        let [VERSION, symbol, threads, hidden, lacks] = text.split('\t').collect::<Vec<_>>()[..] else {
            return None;
        };
        let named = |letter| Hidden::LETTERS.iter().find(|pair| pair.1 == letter).map(|pair| pair.0);
        Some(Self {
            symbol: symbol.into(),
            most_threads: Some(threads.parse().ok()?).filter(|&threads| threads > 0),
            hidden: hidden.chars().map(named).collect::<Option<_>>()?,
            lacks: (!lacks.is_empty()).then(|| lacks.into()),
        })
    }
}

/// What differs between devices.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Abilities {
    pub(crate) f64: bool,
    pub(crate) subgroups: bool,
    pub(crate) is_pocl: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Parameter {
    pub(crate) size: usize,
    pub(crate) is_pointer: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct KernelInfo {
    /// Those of the source.
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) hidden: Vec<Hidden>,
    pub(crate) most_threads: Option<u32>,
    pub(crate) has_subgroups: bool,
}

/// A module as one device can build it.
pub(crate) struct Image {
    /// `None` if no kernel is left.
    pub(crate) words: Option<Vec<u32>>,
    /// By its symbol, each kernel or else what it needs.
    pub(crate) kernels: HashMap<String, Result<KernelInfo, String>>,
}

pub(super) fn asks_for_subgroups(mode: &Instruction) -> bool {
    mode.operands.contains(&ExecutionMode::SubgroupSize.into())
}

impl Image {
    /// Leaves out the kernels that need more than `abilities`, so that they fail alone.
    pub(crate) fn read(bytes: &[u8], abilities: Abilities) -> Result<Self, String> {
        let mut module = parse(bytes)?;
        let (mut notes, mut kernels) = (HashMap::new(), HashMap::new());
        for text in module.debug_string_source.iter().filter_map(|string| string.text().strip_prefix(NOTE)) {
            let note = Note::read(text).ok_or("the code was compiled by a later version of anyaccel")?;
            if let Some(lacks) = &note.lacks {
                kernels.insert(note.symbol.clone(), Err(format!("{lacks}, which OpenCL lacks")));
            }
            notes.insert(note.symbol.clone(), note);
        }
        let (uses, types) = (Uses::of(&module), Types::of(&module));
        let double =
            module.types_global_values.iter().find(|global| is_f64(global)).and_then(|found| found.result_id);
        for entry in &module.entry_points {
            let (id, note) = (entry.first_id(), notes.remove(entry.text()).unwrap_or_default());
            let has_subgroups =
                module.execution_modes.iter().any(|mode| mode.first_id() == id && asks_for_subgroups(mode));
            let kernel = if !abilities.f64 && double.is_some_and(|double| uses.from([id]).contains(&double)) {
                Err("f64, which this device lacks; a literal such as 0.5 is a double, and 0.5f is not".into())
            } else if has_subgroups && !abilities.subgroups {
                Err("sub-groups of 32, which this device does not use; compile it for spirv:subgroups-"
                    .into())
            } else {
                let function = module.functions.iter().find(|function| function.def_id() == Some(id));
                let all = function.map_or(&[][..], |function| &function.parameters);
                let own = &all[..all.len().saturating_sub(note.hidden.len())];
                let parameters =
                    own.iter().map(|each| types.parameter(each.result_type?)).collect::<Option<_>>();
                let Note { hidden, most_threads, .. } = note;
                let info = parameters.map(|parameters| KernelInfo {
                    parameters,
                    hidden,
                    most_threads,
                    has_subgroups,
                });
                info.ok_or_else(|| "a parameter of a type that a launch cannot pass".into())
            };
            kernels.insert(entry.text().to_owned(), kernel);
        }
        module.entry_points.retain(|entry| kernels[entry.text()].is_ok());
        prune(&mut module);
        if abilities.is_pocl {
            module = super::pocl::avoid_work_item_loops(module);
        }
        Ok(Self { words: (!module.entry_points.is_empty()).then(|| module.assemble()), kernels })
    }
}

struct Types<'a> {
    globals: HashMap<Word, &'a Instruction>,
    packed: Vec<Word>,
}

impl<'a> Types<'a> {
    fn of(module: &'a Module) -> Self {
        let globals =
            module.types_global_values.iter().filter_map(|global| Some((global.result_id?, global)));
        let packed = decorated(module, Decoration::CPacked.into()).map(|(id, _)| id).collect();
        Self { globals: globals.collect(), packed }
    }

    fn parameter(&self, of_type: Word) -> Option<Parameter> {
        let declared = self.globals.get(&of_type)?;
        // A struct is passed as a pointer to the thread's copy.
        let is_copy = declared.is_in(StorageClass::Function);
        let (size, _) = self.layout(if is_copy { declared.first_id() } else { of_type })?;
        Some(Parameter { size, is_pointer: declared.is(Op::TypePointer) && !is_copy })
    }

    /// A type's size and alignment, as in C.
    fn layout(&self, of_type: Word) -> Option<(usize, usize)> {
        let declared = self.globals.get(&of_type)?;
        let number = |instruction: &Instruction| match *instruction
            .operands
            .iter()
            .find(|each| each.id_ref_any().is_none())?
        {
            Operand::LiteralBit32(number) => Some(number as usize),
            Operand::LiteralBit64(number) => Some(number as usize),
            _ => None,
        };
        let aligned = |size| Some((size, size));
        match declared.class.opcode {
            Op::TypeInt | Op::TypeFloat => aligned(number(declared)? / 8),
            Op::TypePointer => aligned(8),
            Op::TypeVector => {
                aligned(self.layout(declared.first_id())?.0 * number(declared)?.next_power_of_two())
            }
            Op::TypeArray => {
                let (size, alignment) = self.layout(declared.first_id())?;
                Some((size * number(self.globals.get(&declared.ids().nth(1)?)?)?, alignment))
            }
            Op::TypeStruct => {
                let (mut end, mut widest) = (0usize, 1);
                for member in declared.ids() {
                    let (size, alignment) = self.layout(member)?;
                    let alignment = if self.packed.contains(&of_type) { 1 } else { alignment };
                    (end, widest) = (end.next_multiple_of(alignment) + size, widest.max(alignment));
                }
                Some((end.next_multiple_of(widest), widest))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use anyaccel_core::Settings;
    use anyaccel_core::driver::{Compiler, Source};

    use super::*;
    use crate::compiler::{Clang, SpirvCompiler};

    /// No runtime for the CPU lacks `f64`, so Intel's compiler for an Arc stands in for such a device.
    #[test]
    #[ignore = "needs clang and ocloc"]
    fn a_kernel_with_a_double_fails_alone_where_the_device_has_none() {
        let mut source = Source::default();
        source.text = r#"extern "C" __global__ void wide(float* x) { *x = *x * 0.1 + 0.3; }
                         extern "C" __global__ void narrow(float* x) { *x = *x * 0.1f + 0.3f; }"#
            .into();
        let clang = Clang::find(&Settings::from_env().unwrap()).unwrap();
        let spirv = SpirvCompiler { clang, has_subgroups: true }.compile(&source).unwrap().image;
        let folder = anyaccel_emulator::scratch().unwrap();
        for f64 in [true, false] {
            let image = Image::read(&spirv, Abilities { f64, subgroups: true, is_pocl: false }).unwrap();
            assert!(image.kernels["narrow"].is_ok());
            assert_eq!(image.kernels["wide"].as_ref().is_err_and(|needs| needs.starts_with("f64")), !f64);
            std::fs::write(folder.path().join("code.spv"), bytemuck::cast_slice(&image.words.unwrap()))
                .unwrap();
            let mut ocloc = std::process::Command::new("ocloc");
            ocloc
                .args("compile -spirv_input -file code.spv -device dg2".split(' '))
                .current_dir(folder.path());
            assert_eq!(ocloc.output().unwrap().status.success(), !f64);
        }
    }
}

//! Compiled source, as an image and once loaded.

use std::path::Path;
use std::sync::Arc;

use super::{Parameter, Shape};
use crate::abi::In;
use crate::status::{Result, Status, require};

/// An image is a C string: this, the path of what the emulator compiled, and its symbols as PTX has them.
const IMAGE_START: &str = "// simulated image\n// .version 8.0\n// .target host\n// ";

pub struct Program(Vec<Kernel>);

#[derive(Clone)]
pub struct Kernel {
    kernel: Arc<anyaccel_emulator::Kernel>,
    pub parameters: Arc<[Parameter]>,
}

impl Program {
    /// What the simulated compilers give as PTX, cubin and code object alike.
    pub(super) fn image(file: &Path, symbols: &[String]) -> String {
        let code = std::fs::read(file).unwrap_or_default();
        let mut words = code.split(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_');
        // To a GPU's compiler, the function that spells the signatures is a kernel too.
        let signatures =
            words.find(|word| word.starts_with(b"_Z19anyaccel_signatures")).map(String::from_utf8_lossy);
        let symbols = symbols.iter().map(String::as_str).chain(signatures.as_deref());
        let entries: String = symbols.map(|symbol| format!("\n.entry {symbol}()")).collect();
        format!("{IMAGE_START}{}{entries}", file.display())
    }

    pub(super) fn read(file: &Path) -> Option<Self> {
        let kernels = anyaccel_emulator::Kernel::read_all(&std::fs::read(file).ok()?)?.into_iter();
        let share = |kernel: anyaccel_emulator::Kernel| Kernel {
            parameters: kernel.parameters[..].into(),
            kernel: kernel.into(),
        };
        Some(Self(kernels.map(share).collect()))
    }

    pub(super) fn symbols(&self) -> Vec<String> {
        self.0.iter().map(|it| it.kernel.symbol.clone()).collect()
    }

    pub fn load(image: &In<u8>) -> Result<Self> {
        for (index, byte) in IMAGE_START.bytes().enumerate() {
            require(image.at(index)? == byte, Status::INVALID_IMAGE)?;
        }
        let text = image.text()?;
        text[IMAGE_START.len()..]
            .lines()
            .next()
            .and_then(|file| Self::read(file.as_ref()))
            .ok_or(Status::INVALID_IMAGE)
    }

    /// As on a GPU, only an `extern "C"` kernel is found by its plain name.
    pub fn kernel(&self, name: &str) -> Option<Kernel> {
        self.0.iter().find(|it| it.kernel.symbol == name).cloned()
    }
}

impl Kernel {
    pub fn most_threads(&self) -> u32 {
        self.kernel.most_threads
    }

    /// The values of the arguments that are pointers.
    pub fn pointers(&self, arguments: &[Vec<u8>]) -> impl Iterator<Item = usize> {
        let pointers = self.parameters.iter().zip(arguments).filter(|(parameter, _)| parameter.is_pointer);
        pointers.filter_map(|(_, bytes)| Some(usize::from_ne_bytes(*bytes.first_chunk()?)))
    }

    /// Runs the blocks one after another, unless the launch is cooperative.
    pub fn run(&self, shape: Shape, arguments: &[Vec<u8>]) -> Result {
        let shape = anyaccel_emulator::Shape {
            blocks: shape.grid,
            threads: shape.block,
            shared_bytes: shape.shared_bytes,
            cooperative: shape.cooperative,
        };
        // SAFETY: there is one argument of the right size for each parameter, and whoever launched the kernel
        // vouches for what it does.
        unsafe {
            let call = self.kernel.bind(shape, arguments.to_vec()).map_err(|_| Status::LAUNCH_FAILED)?;
            call.run(1).map_err(|_| Status::ILLEGAL_ADDRESS)
        }
    }
}

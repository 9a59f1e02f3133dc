//! Compiled source, as an image and once loaded.

use std::path::Path;

use libloading::Library;

use super::grid::{self, Entry, Shape};
use crate::abi::In;
use crate::status::{Result, Status, require};

/// An image is a C string: this, then the path of a shared object.
const IMAGE_START: &str = "// simulated image\n// .version 8.0\n// .target host\n// ";

/// A shared object. It is never unloaded, since queued work may be running its code.
pub struct Program(&'static Library);

#[repr(C)]
pub struct Parameter {
    pub size: u32,
    pub alignment: u32,
    is_pointer: u32,
}

#[derive(Clone)]
pub struct Kernel {
    entry: Entry,
    pub parameters: &'static [Parameter],
}

impl Program {
    /// What the simulated compilers give as PTX, cubin and code object alike.
    pub fn image(object: &Path) -> String {
        format!("{IMAGE_START}{}", object.display())
    }

    pub fn load(image: &In<u8>) -> Result<Self> {
        for (index, byte) in IMAGE_START.bytes().enumerate() {
            require(image.at(index)? == byte, Status::INVALID_IMAGE)?;
        }
        // SAFETY: the image names an object that `compile` built, which runs no code when loaded.
        let library = unsafe { Library::new(&image.text()?[IMAGE_START.len()..]) };
        Ok(Self(Box::leak(Box::new(library.map_err(|_| Status::INVALID_IMAGE)?))))
    }

    pub fn kernel(&self, name: &str) -> Option<Kernel> {
        type Describe = unsafe extern "C" fn() -> *const Parameter;
        // SAFETY: `SIM_EXPORT` in the shim defines both functions with these types, and the list of
        // parameters is static and ends with one of size 0.
        unsafe {
            // As on a GPU, only an `extern "C"` kernel is found by its plain name.
            self.0.get::<*const ()>(name).ok()?;
            let entry = *self.0.get::<Entry>(format!("sim_entry_{name}")).ok()?;
            let list = self.0.get::<Describe>(format!("sim_parameters_{name}")).ok()?();
            let count = (0..).take_while(|&index| (*list.add(index)).size > 0).count();
            Some(Kernel { entry, parameters: std::slice::from_raw_parts(list, count) })
        }
    }
}

impl Kernel {
    /// The values of the arguments that are pointers.
    pub fn pointers(&self, arguments: &[Vec<u8>]) -> impl Iterator<Item = usize> {
        let pointers =
            self.parameters.iter().zip(arguments).filter(|(parameter, _)| parameter.is_pointer != 0);
        pointers.filter_map(|(_, bytes)| Some(usize::from_ne_bytes(*bytes.first_chunk()?)))
    }

    pub fn run(&self, shape: Shape, arguments: &[Vec<u8>]) -> Result {
        let arguments: Vec<_> = arguments.iter().map(Vec::as_ptr).collect();
        grid::run(self.entry, shape, &arguments)
    }
}

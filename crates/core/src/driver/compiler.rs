//! Compiling, which is apart from loading so that core can cache what any backend compiles.

use std::path::PathBuf;

use super::DriverResult;

/// Turns source into code for one architecture.
pub trait Compiler: Send + Sync {
    /// Everything besides the source that affects the result, such as the architecture and the compiler's version.
    /// It is part of the cache's key, so it should not have to load a large library.
    fn identity(&self) -> String;

    /// Compiles. It runs none of the source.
    fn compile(&self, source: &Source) -> DriverResult<Compiled>;
}

/// A program, ready for a compiler. No text has a byte-order mark, a carriage return or a zero byte.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Source {
    /// The defines, and then the main file. `#line` gives the user's name for each file.
    pub text: String,
    /// The name and text of each of the user's headers that it may include. Core has read those on disk.
    pub headers: Vec<(String, String)>,
    /// Absolute folders to search, if there is an `#include` that core cannot follow. Nothing is cached then, as a
    /// header may appear in a folder that is searched earlier.
    pub include_dirs: Vec<PathBuf>,
    /// The C++ names of kernels that must be in the result, such as `scale<float>`.
    pub names: Vec<String>,
    /// Whether maths may be less exact.
    pub fast_math: bool,
    /// Whether profilers are to see source lines.
    pub line_info: bool,
    /// Whether the code is to check its own accesses and arithmetic, if this compiler can make it.
    pub sanitize: bool,
    /// The flags that the user gave for this backend.
    pub flags: Vec<String>,
}

/// What a compiler made.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compiled {
    /// The code, such as a cubin.
    pub image: Vec<u8>,
    /// The symbol of each C++ name that was asked for, in their order.
    pub symbols: Vec<String>,
    /// The symbols of all its kernels, if they are known. Core reads those of PTX, a cubin or a code object by itself.
    /// Without them, each kernel that a macro defines costs a compilation, for its signature.
    pub kernels: Vec<String>,
    /// The compiler's own files and folders, also those that it missed. The cache drops the code if one changes.
    pub inputs: Vec<PathBuf>,
    /// The headers that the compiler says it has read from disk. The cache drops the code if one changes, and does not
    /// keep it if they are not known.
    pub headers: Option<Vec<PathBuf>>,
    /// Whether the code has a variable that a kernel may change, so that two copies of it could come to differ.
    /// Core asks only where the source has names.
    pub has_variables: bool,
}

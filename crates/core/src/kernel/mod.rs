//! Programs and their kernels, and lending buffers to foreign work.

mod args;
mod lend;

pub use args::{Arg, Args, Optional};

cfg_if::cfg_if! {
    if #[cfg(feature = "kernels")] {
        mod body;
        mod cache;
        mod check;
        mod code;
        mod copies;
        mod grid;
        mod guard;
        mod host_code;
        mod includes;
        mod launch;
        mod list;
        mod module;
        mod program;
        mod signature;

        pub use body::Body;
        pub use cache::compile as compile_cached;
        pub(crate) use code::Programs;
        pub(crate) use copies::CopyKernels;
        pub use grid::Grid;
        pub use launch::Kernel;
        pub use list::ArgList;
        pub use program::Program;
    } else {
        #[derive(Default)]
        pub(crate) struct Programs {}

        impl Programs {
            pub(crate) fn failed_guard(&self) -> Option<String> {
                None
            }
        }
    }
}

//! GPU source on the host, where the emulator runs.

cfg_if::cfg_if! {
    if #[cfg(all(unix, any(target_arch = "x86_64", target_arch = "aarch64")))] {
        mod emulated;
        pub(crate) use emulated::*;
    } else {
        mod unsupported;
        pub(crate) use unsupported::*;
    }
}

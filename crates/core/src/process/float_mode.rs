//! A thread's floating-point mode: how it rounds, and whether it flushes subnormal numbers to zero.
//!
//! Other libraries change it, as `torch.set_flush_denormal` does, and a new thread inherits it.

use std::marker::PhantomData;

/// Keeps this thread in the default floating-point mode until it is dropped.
#[derive(Debug)]
pub struct DefaultFloatMode {
    before: u64,
    on_this_thread: PhantomData<*const ()>,
}

impl DefaultFloatMode {
    /// Costs only a read of a register if the thread is in that mode already.
    #[inline]
    pub fn enter() -> Self {
        let before = register::read();
        if before != register::DEFAULT {
            register::write(register::DEFAULT);
        }
        Self { before, on_this_thread: PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if self.before != register::DEFAULT {
            register::write(self.before);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub const DEFAULT: u64 = 0x1f80;
    /// These only record which exceptions have occurred.
    const STATUS_BITS: u32 = 0x3f;

    #[inline]
    pub fn read() -> u64 {
        let mut mxcsr = 0u32;
        // SAFETY: it writes only the local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut mxcsr, options(nostack)) };
        (mxcsr & !STATUS_BITS).into()
    }

    pub fn write(mode: u64) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(mode as u32), options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub const DEFAULT: u64 = 0;

    #[inline]
    pub fn read() -> u64 {
        let mode;
        // SAFETY: it changes nothing.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack)) };
        mode
    }

    pub fn write(mode: u64) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const DEFAULT: u64 = 0;

    pub fn read() -> u64 {
        DEFAULT
    }

    pub fn write(_: u64) {}
}

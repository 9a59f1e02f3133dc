//! NVRTC and hipRTC, which have one interface under two sets of names.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use anyaccel_core::driver::{DriverError, DriverResult, Failure};

use crate::calls::run;
use crate::{Failed, Named, Outcome, Status, static_text, text};

/// The handle of one compilation.
pub type Program = *mut c_void;

type Texts = *const *const c_char;

/// The pair of functions that fetches one product of a compilation.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Output {
    pub size: Named<unsafe extern "C" fn(Program, *mut usize) -> Status>,
    pub read: Named<unsafe extern "C" fn(Program, *mut c_char) -> Status>,
}

/// A run-time compiler's functions.
#[allow(missing_docs, clippy::type_complexity)]
pub struct Compiler {
    pub create: Named<
        unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> Status,
    >,
    pub compile: Named<unsafe extern "C" fn(Program, c_int, Texts) -> Status>,
    pub destroy: Named<unsafe extern "C" fn(*mut Program) -> Status>,
    pub describe: unsafe extern "C" fn(Status) -> *const c_char,
    pub log: Output,
}

impl Output {
    /// # Safety
    /// `program` is a live compilation of this library.
    unsafe fn fetch(&self, program: Program) -> Outcome<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the caller vouches for the program, and the buffer has the size that it asks for.
        unsafe {
            run!(self.size, program, &mut size)?;
            // Libraries differ on whether the size counts a final zero.
            let mut bytes = vec![0u8; size + 1];
            if size > 0 {
                run!(self.read, program, bytes.as_mut_ptr().cast())?;
            }
            Ok(bytes)
        }
    }
}

impl Compiler {
    /// Compiles `source` as C++17 for `target`, an option that names the architecture.
    ///
    /// # Safety
    /// The functions, and `output`, are those of one library, which survives being given `target`.
    pub unsafe fn build(&self, source: &str, target: &str, output: Output) -> DriverResult<Vec<u8>> {
        let (Ok(source), Ok(target)) = (CString::new(source), CString::new(target)) else {
            return Err(DriverError::new(Failure::Compile, "the source contains a zero byte"));
        };
        let (options, mut program) = ([target.as_ptr(), c"-std=c++17".as_ptr()], null_mut());
        // SAFETY: the strings outlive the program, which is destroyed once, after its last use.
        unsafe {
            run!(self.create, &mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null())
                .map_err(|failed| self.error(failed))?;
            let image = match run!(self.compile, program, options.len() as c_int, options.as_ptr()) {
                Ok(()) => output.fetch(program).map_err(|failed| self.error(failed)),
                Err(failed) => Err(match text(&self.log.fetch(program).unwrap_or_default()).trim() {
                    "" => self.error(failed),
                    log => DriverError::new(Failure::Compile, log),
                }),
            };
            let _ = run!(self.destroy, &mut program);
            image
        }
    }

    /// # Safety
    /// As for [`build`](Self::build).
    unsafe fn error(&self, Failed { call, status }: Failed) -> DriverError {
        // SAFETY: both libraries give a static string for any status.
        let meaning = unsafe { static_text((self.describe)(status)) }.unwrap_or_default();
        DriverError::new(Failure::Compile, format!("{call} failed: {meaning} ({status})"))
    }
}

//! The structs and codes of `dlpack.h`.
//!
//! They are declared here because they are all that is needed of `dlpark`, which would add a macro crate to the build.
//! The checks against real PyTorch, NumPy and CuPy cover them.

use std::ffi::c_void;

use crate::driver::DataType;

pub(super) const MAJOR: u32 = 1;
pub(super) const READ_ONLY: u64 = 1;

pub(super) const CPU: i32 = 1;
pub(super) const CUDA: i32 = 2;
pub(super) const CUDA_PINNED: i32 = 3;
pub(super) const ROCM: i32 = 10;
pub(super) const ROCM_PINNED: i32 = 11;

/// `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub(super) struct DlDataType {
    pub(super) code: u8,
    pub(super) bits: u8,
    pub(super) lanes: u16,
}

/// `DLTensor`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Description {
    pub(super) data: *mut c_void,
    pub(super) device_type: i32,
    pub(super) device_id: i32,
    pub(super) ndim: i32,
    pub(super) element: DlDataType,
    pub(super) shape: *mut i64,
    pub(super) strides: *mut i64,
    pub(super) byte_offset: u64,
}

/// It is given the struct that it is part of.
pub(super) type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

/// `DLManagedTensor`.
#[repr(C)]
pub(super) struct Legacy {
    pub(super) description: Description,
    pub(super) context: *mut c_void,
    pub(super) deleter: Deleter,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub(super) struct Versioned {
    pub(super) major: u32,
    pub(super) minor: u32,
    pub(super) context: *mut c_void,
    pub(super) deleter: Deleter,
    pub(super) flags: u64,
    pub(super) description: Description,
}

impl DlDataType {
    pub(super) fn of(data_type: DataType) -> Self {
        let (signed, unsigned, float, bfloat) = (0, 1, 2, 4);
        let (code, bits) = match data_type {
            DataType::I8 => (signed, 8),
            DataType::I16 => (signed, 16),
            DataType::I32 => (signed, 32),
            DataType::I64 => (signed, 64),
            DataType::U8 => (unsigned, 8),
            DataType::U16 => (unsigned, 16),
            DataType::U32 => (unsigned, 32),
            DataType::U64 => (unsigned, 64),
            DataType::F16 => (float, 16),
            DataType::F32 => (float, 32),
            DataType::F64 => (float, 64),
            DataType::Bf16 => (bfloat, 16),
        };
        Self { code, bits, lanes: 1 }
    }

    pub(super) fn data_type(self) -> Option<DataType> {
        DataType::ALL.iter().copied().find(|&data_type| Self::of(data_type) == self)
    }
}

impl std::fmt::Display for DlDataType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self { code: 5, bits, lanes: 1 } => write!(f, "complex{bits}"),
            Self { code: 6, lanes: 1, .. } => f.write_str("bool"),
            Self { code, bits, lanes } => write!(f, "(code {code}, bits {bits}, lanes {lanes})"),
        }
    }
}

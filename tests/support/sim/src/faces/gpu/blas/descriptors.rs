//! Handles and descriptors, with each vendor's numbers for their attributes.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use super::epilogue::Epilogue;
use super::product::{Element, Layout};
use crate::abi::In;
use crate::engine::{Device, Table, Vendor};
use crate::ledger::refuse;
use crate::status::{Result, Status, require};

#[derive(Clone)]
pub struct Handle {
    pub device: Device,
    /// Set from the first kernel of a product to its last.
    pub is_busy: Arc<AtomicBool>,
}

#[derive(Clone, Copy)]
pub struct Operation {
    pub sums: Element,
    pub tf32: bool,
    pub transposed: [bool; 2],
    pub epilogue: Epilogue,
    pub bias_type: Option<Element>,
}

#[derive(Clone, Copy)]
pub struct Preference {
    pub workspace: usize,
    pub alignments: [u32; 4],
    /// Whether partial sums may be kept in the output's type.
    pub rounds_sums: bool,
}

#[derive(Default)]
pub struct Descriptors {
    pub handles: Table<Handle>,
    pub operations: Table<Operation>,
    pub layouts: Table<Layout>,
    pub preferences: Table<Preference>,
}

pub fn descriptors() -> MutexGuard<'static, Descriptors> {
    static DESCRIPTORS: LazyLock<Mutex<Descriptors>> = LazyLock::new(Mutex::default);
    DESCRIPTORS.lock().unwrap()
}

/// The value of an attribute, with its size.
pub struct Value(pub In<u8>, pub usize);

impl Value {
    fn of<const BYTES: usize>(&self) -> Result<usize> {
        if self.1 != BYTES {
            return Err(refuse(
                Status::INVALID_VALUE,
                format_args!("the attribute has {BYTES} bytes, not {}", self.1),
            ));
        }
        Ok(self.0.take(BYTES)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    /// Whether it is the second of two codes.
    fn chooses(&self, codes: [usize; 2]) -> Result<bool> {
        let code = self.of::<4>()?;
        require(codes.contains(&code), Status::INVALID_VALUE).map(|()| code == codes[1])
    }
}

fn unknown(attribute: i32) -> Result {
    Err(refuse(Status::INVALID_VALUE, format_args!("the attribute {attribute} is not simulated")))
}

impl Operation {
    pub fn new(vendor: Vendor, compute: i32, scale: i32) -> Result<Self> {
        let (sums, tf32) = match (vendor, compute) {
            (Vendor::Cuda, 68) | (Vendor::Hip, 2) => (Element::F32, false),
            (Vendor::Cuda, 77) | (Vendor::Hip, 6) => (Element::F32, true),
            (Vendor::Cuda, 70) | (Vendor::Hip, 7) => (Element::F64, false),
            _ => return Err(Status::INVALID_VALUE),
        };
        require(Element::new(scale)? == sums, Status::INVALID_VALUE)?;
        Ok(Self { sums, tf32, transposed: [false; 2], epilogue: Epilogue::default(), bias_type: None })
    }

    pub fn set(&mut self, vendor: Vendor, attribute: i32, value: &Value) -> Result {
        match (vendor, attribute) {
            (Vendor::Cuda, 3 | 4) => self.transposed[attribute as usize - 3] = value.chooses([0, 1])?,
            (Vendor::Hip, 0 | 1) => self.transposed[attribute as usize] = value.chooses([111, 112])?,
            (Vendor::Cuda, 7) | (Vendor::Hip, 2) => self.epilogue.choose(value.of::<4>()?)?,
            (Vendor::Cuda, 8) | (Vendor::Hip, 3) => self.epilogue.vector = value.of::<8>()?,
            (Vendor::Cuda, 11) | (Vendor::Hip, 10) => self.epilogue.matrix = value.of::<8>()?,
            (Vendor::Cuda, 12) | (Vendor::Hip, 11) => self.epilogue.leading = value.of::<8>()?,
            (Vendor::Cuda, 15) => require(value.of::<4>()? <= i32::MAX as usize, Status::INVALID_VALUE)?,
            (Vendor::Hip, 4) => self.bias_type = Some(Element::new(value.of::<4>()? as i32)?),
            _ => return unknown(attribute),
        }
        Ok(())
    }
}

impl Layout {
    pub fn set(&mut self, vendor: Vendor, attribute: i32, value: &Value) -> Result {
        match (vendor, attribute) {
            (Vendor::Cuda, 5) | (Vendor::Hip, 0) => self.batches = value.of::<4>()?,
            (Vendor::Cuda, 6) | (Vendor::Hip, 1) => self.stride = value.of::<8>()?,
            _ => return unknown(attribute),
        }
        Ok(())
    }
}

impl Preference {
    pub fn new(vendor: Vendor) -> Self {
        let is_cuda = vendor == Vendor::Cuda;
        Self { workspace: 0, alignments: [if is_cuda { 256 } else { 1 }; 4], rounds_sums: is_cuda }
    }

    pub fn set(&mut self, vendor: Vendor, attribute: i32, value: &Value) -> Result {
        match (vendor, attribute) {
            (_, 1) => self.workspace = value.of::<8>()?,
            (Vendor::Cuda, 3) => self.rounds_sums = value.of::<4>()? & !2 != 0,
            (Vendor::Cuda, 5..=8) => self.alignments[attribute as usize - 5] = value.of::<4>()? as u32,
            _ => return unknown(attribute),
        }
        Ok(())
    }
}

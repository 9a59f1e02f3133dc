use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use super::abi::{self, Description, DlDataType, Legacy, Versioned};
use super::{DlpackFormat, DlpackTensor};
use crate::driver::DataType;

/// Takes a producer's tensor of `f32` at 0x1000 after `change`. Gives its address, or why it was refused.
fn take(shape: &[i64], strides: Option<&[i64]>, change: fn(&mut Versioned)) -> Result<u64, String> {
    unsafe extern "C" fn count_deletion(raw: *mut c_void) {
        // SAFETY: the struct is the one below, whose context is its counter.
        unsafe { *(*raw.cast::<Versioned>()).context.cast::<u32>() += 1 }
    }
    let mut deletions = 0u32;
    let description = Description {
        data: std::ptr::without_provenance_mut(0x1000),
        device_type: abi::CPU,
        device_id: 0,
        ndim: shape.len() as i32,
        element: DlDataType::of(DataType::F32),
        shape: if shape.is_empty() { null_mut() } else { shape.as_ptr().cast_mut() },
        strides: strides.map_or(null_mut(), |strides| strides.as_ptr().cast_mut()),
        byte_offset: 0,
    };
    let context = (&raw mut deletions).cast();
    let mut raw =
        Versioned { major: 1, minor: 9, context, deleter: Some(count_deletion), flags: 0, description };
    change(&mut raw);
    // SAFETY: the struct outlives the tensor, whose data is never touched.
    let taken = unsafe { DlpackTensor::from_raw(NonNull::from(&mut raw).cast(), DlpackFormat::Versioned) };
    let outcome = taken.map(|tensor| tensor.address).map_err(|error| error.to_string());
    assert_eq!(deletions, u32::from(outcome.is_ok() && raw.deleter.is_some()));
    outcome
}

#[test]
#[cfg(target_pointer_width = "64")]
fn the_structs_have_the_sizes_of_the_header() {
    assert_eq!([size_of::<Description>(), size_of::<Legacy>(), size_of::<Versioned>()], [48, 64, 80]);
}

#[test]
fn every_way_to_describe_a_contiguous_tensor_is_taken() {
    assert_eq!(take(&[2, 3], Some(&[3, 1]), |_| ()), Ok(0x1000));
    assert_eq!(take(&[2, 3], None, |_| ()), Ok(0x1000));
    assert_eq!(take(&[], None, |_| ()), Ok(0x1000));
    assert_eq!(take(&[1, 3, 1], Some(&[0, 1, -7]), |_| ()), Ok(0x1000));
    assert_eq!(take(&[3], None, |raw| raw.description.byte_offset = 8), Ok(0x1008));
    assert_eq!(take(&[3], None, |raw| raw.deleter = None), Ok(0x1000));
    assert_eq!(take(&[3], None, |raw| raw.flags = 2), Ok(0x1000));
    assert_eq!(take(&[2, 0], Some(&[5, 5]), |raw| raw.description.byte_offset = 1), Ok(0));
    assert_eq!(take(&[0], None, |raw| raw.description.data = null_mut()), Ok(0));
}

#[test]
fn what_no_buffer_can_hold_is_refused_and_not_deleted() {
    let refusals = [
        (take(&[2, 3], Some(&[1, 2]), |_| ()), "strides [1, 2], not [3, 1]"),
        (take(&[2, 3], Some(&[4, 1]), |_| ()), "not contiguous"),
        (take(&[3], Some(&[0]), |_| ()), "not contiguous"),
        (take(&[3], Some(&[-1]), |_| ()), "not contiguous"),
        (take(&[-3], None, |_| ()), "[-3] is not the shape"),
        (take(&[1 << 40, 0, 1 << 40], None, |_| ()), "overflows"),
        (take(&[1; 65], None, |_| ()), "axes, not 65"),
        (take(&[3], None, |raw| raw.description.ndim = -1), "axes, not -1"),
        (take(&[3], None, |raw| raw.description.shape = null_mut()), "no shape"),
        (take(&[3], None, |raw| raw.description.data = null_mut()), "no data"),
        (take(&[3], None, |raw| raw.description.byte_offset = u64::MAX), "no data"),
        (take(&[3], None, |raw| raw.description.element.lanes = 4), "lanes 4"),
        (take(&[3], None, |raw| raw.description.element.code = 5), "complex32"),
        (take(&[3], None, |raw| raw.flags = abi::READ_ONLY), "read-only"),
        (take(&[3], None, |raw| raw.major = 2), "DLPack 2.9"),
    ];
    for (outcome, cause) in refusals {
        assert!(outcome.as_ref().is_err_and(|message| message.contains(cause)), "{cause}: {outcome:?}");
    }
}

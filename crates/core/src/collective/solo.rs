//! The engine of a communicator with one rank, in which every operation is a copy or nothing.

use crate::driver::{Call, Connection, CopyKind, DeviceDriver, DriverResult, Operation};

pub(super) struct Solo(pub(super) &'static dyn DeviceDriver);

// SAFETY: it queues copies between a call's own extents, which always finish.
unsafe impl Connection for Solo {
    unsafe fn launch(&self, calls: &[Call]) -> DriverResult {
        let mut sends = calls.iter().filter(|call| call.operation == Operation::Send);
        calls.iter().try_for_each(|call| {
            let source = if call.operation == Operation::Receive { sends.next() } else { Some(call) };
            match (source, call.extents(0, 1).1) {
                // SAFETY: the caller vouches for both extents, and the schedule has checked that they are equal.
                (Some(source), bytes @ 1..) if source.input != call.output => unsafe {
                    self.0.copy(call.stream, CopyKind::OnDevice, call.output, source.input, bytes)
                },
                _ => Ok(()),
            }
        })
    }

    fn health(&self) -> DriverResult {
        Ok(())
    }

    fn abort(&self) -> bool {
        true
    }

    fn close(&self) {}
}

//! Giving cached memory back as the process ends, so that a memory checker reports only the program's own leaks.

use parking_lot::Mutex;

use super::landing::Page;
use crate::Result;
use crate::device::Device;

static DEVICES: Mutex<Vec<Device>> = Mutex::new(Vec::new());

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
}

/// Handlers run in reverse, so call it once the device's driver has started.
pub(crate) fn release_at_exit(device: Device) {
    DEVICES.lock().push(device);
    atexit(release_last);
}

extern "C" fn release_last() {
    // In a forked child, a thread that is gone may have the lock.
    if let Some(device) = DEVICES.try_lock().and_then(|mut devices| devices.pop()) {
        let _ = release(device);
    }
}

fn release(device: Device) -> Result<()> {
    let Some(open) = device.opened() else { return Ok(()) };
    open.check()?;
    let mut blocks = open.staging.take_idle();
    for mut page in open.staging.pages.iter().filter_map(Mutex::try_lock) {
        if let Page::Pinned(block) = std::mem::replace(&mut *page, Page::Unusable) {
            blocks.push(block);
        }
    }
    for block in blocks {
        // SAFETY: a block that is idle has no copy in flight, and this one is nobody's now.
        open.call(|driver| unsafe { driver.free_pinned(block.address, block.size) })?;
    }
    device.empty_cache().inspect(|()| crate::memory::await_frees())
}

//! Mapping pages into reserved ranges. CUDA and HIP differ here only in the prefix of their names.
//!
//! Enabling peer access covers no mapped page, and NCCL's ranks in one process reach each other's buffers
//! directly. So every page is opened to each device that this process has opened and that can reach it.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyaccel_core::driver::{DriverResult, Library, VirtualMemoryDriver};
use parking_lot::Mutex;

use crate::calls::run;
use crate::peer::TOO_MANY_PEERS;
use crate::{Failed, Gpu, Named, Outcome, Status, Vendor};

/// From here on, larger pages save little time.
const LARGEST_PAGE: usize = 64 << 20;
const PINNED: c_uint = 1;
const ON_DEVICE: c_uint = 1;
const READ_WRITE: c_uint = 3;
const SMALLEST_GRANULARITY: c_uint = 0;

/// `CUmemAllocationProp` and `hipMemAllocationProp`.
#[repr(C)]
#[derive(Default)]
struct PageProperties {
    kind: c_uint,
    handle_types: c_uint,
    location: [c_uint; 2],
    win32_metadata: usize,
    compression: u8,
    rdma_capable: u8,
    rest: [u8; 6],
}

/// `CUmemAccessDesc` and `hipMemAccessDesc`.
#[repr(C)]
struct Access {
    location: [c_uint; 2],
    flags: c_uint,
}

macro_rules! mapping_calls {
    ($(fn $name:ident($($input:ty),*);)*) => {
        /// The functions of virtual memory. Addresses and handles have 64 bits for both vendors.
        #[derive(Clone, Copy)]
        pub struct MappingCalls {
            $($name: Named<unsafe extern "C" fn($($input),*) -> Status>,)*
        }

        impl MappingCalls {
            /// Use [`load_mapping_calls`](crate::load_mapping_calls).
            ///
            /// # Safety
            /// The symbols are the library's functions, in the order of the fields.
            pub unsafe fn load(library: &Library, [$($name),*]: [&'static str; 7]) -> Option<Self> {
                // SAFETY: passed on to the caller.
                let calls = unsafe { Self { $($name: Named($name, library.function($name)?),)* } };
                cfg!(target_pointer_width = "64").then_some(calls)
            }
        }
    };
}

mapping_calls! {
    fn granularity(*mut usize, *const PageProperties, c_uint);
    fn reserve(*mut u64, usize, usize, u64, u64);
    fn create(*mut u64, usize, *const PageProperties, u64);
    fn map(u64, usize, usize, u64, u64);
    fn set_access(u64, usize, *const Access, usize);
    fn release(u64);
    fn unmap(u64, usize);
}

/// Looks up the [`MappingCalls`] whose names start with `cu` or `hip`. The library must be that vendor's.
#[macro_export]
macro_rules! load_mapping_calls {
    ($library:expr, $prefix:literal) => {
        $crate::MappingCalls::load(
            $library,
            [
                concat!($prefix, "MemGetAllocationGranularity"),
                concat!($prefix, "MemAddressReserve"),
                concat!($prefix, "MemCreate"),
                concat!($prefix, "MemMap"),
                concat!($prefix, "MemSetAccess"),
                concat!($prefix, "MemRelease"),
                concat!($prefix, "MemUnmap"),
            ],
        )
    };
}

/// One device's mapped pages.
pub(crate) struct Mappings {
    calls: MappingCalls,
    ordinal: c_int,
    properties: PageProperties,
    granularity: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Their sizes, by address.
    pages: BTreeMap<u64, usize>,
    /// The other devices that may use them.
    peers: Vec<c_int>,
}

impl Mappings {
    fn allow<V: Vendor>(&self, vendor: &V, device: c_int, address: u64, bytes: usize) -> Outcome {
        let access = Access { location: [ON_DEVICE, device as c_uint], flags: READ_WRITE };
        // SAFETY: the pointer is to a local, and the driver checks the range.
        match unsafe { run!(self.calls.set_access, address, bytes, &access, 1) } {
            // Then no direct path is enabled either.
            Err(Failed { status: TOO_MANY_PEERS, .. }) if device != self.ordinal => {
                vendor.forget_failure();
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Opens all pages, present and future, to `peer` if it can reach this device.
    fn admit<V: Vendor>(&self, peer: c_int, gpu: &Gpu<V>) -> Outcome {
        let (mut state, mut reachable) = (self.state.lock(), 0);
        // SAFETY: the pointer is to a local.
        unsafe { run!(gpu.calls.can_access_peer, &mut reachable, peer, self.ordinal) }?;
        if reachable != 0 && !state.peers.contains(&peer) {
            state
                .pages
                .iter()
                .try_for_each(|(&address, &page)| self.allow(&gpu.vendor, peer, address, page))?;
            state.peers.push(peer);
        }
        Ok(())
    }

    /// # Safety
    /// The page is reserved and not mapped.
    unsafe fn map_page(&self, address: u64, page: usize) -> Outcome {
        let (calls, mut handle) = (&self.calls, 0);
        // SAFETY: the pointers are to live values, and the handle is ours. The mapping keeps its memory.
        unsafe {
            run!(calls.create, &mut handle, page, &self.properties, 0)?;
            let mapped = run!(calls.map, address, page, 0, handle, 0);
            let outcome = mapped.and_then(|()| run!(calls.release, handle));
            if outcome.is_err() {
                let _ = mapped.and_then(|()| run!(calls.unmap, address, page));
                let _ = run!(calls.release, handle);
            }
            outcome
        }
    }
}

impl<V: Vendor> Gpu<V> {
    /// Gives the device virtual memory if it has the attribute `supported`. If it has `rdma` too, network cards can
    /// reach its pages.
    ///
    /// # Safety
    /// `calls` are the functions of the library that opened the device.
    pub unsafe fn with_virtual_memory(
        mut self,
        calls: Option<MappingCalls>,
        supported: V::DeviceAttribute,
        rdma: Option<V::DeviceAttribute>,
    ) -> DriverResult<Self> {
        static OPEN: Mutex<Vec<Arc<Mappings>>> = Mutex::new(Vec::new());
        let ordinal = self.vendor.ordinal();
        let has = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            self.enter(|calls| unsafe { run!(calls.device_attribute, &mut value, attribute, ordinal) })?;
            DriverResult::Ok(value != 0)
        };
        let Some(calls) = calls else { return Ok(self) };
        if !has(supported)? {
            return Ok(self);
        }
        let properties = PageProperties {
            kind: PINNED,
            location: [ON_DEVICE, ordinal as c_uint],
            rdma_capable: rdma.map_or(Ok(false), has)?.into(),
            ..PageProperties::default()
        };
        let mut granularity = 0;
        // SAFETY: both pointers are to locals.
        self.enter(|_| unsafe {
            run!(calls.granularity, &mut granularity, &properties, SMALLEST_GRANULARITY)
        })?;
        if !granularity.is_power_of_two() {
            return Ok(self);
        }
        let ours = Arc::new(Mappings { calls, ordinal, properties, granularity, state: Mutex::default() });
        let mut open = OPEN.lock();
        for other in open.iter().filter(|other| other.calls.map.0 == calls.map.0 && other.ordinal != ordinal)
        {
            self.enter(|_| other.admit(ordinal, &self).and_then(|()| ours.admit(other.ordinal, &self)))?;
        }
        open.push(ours.clone());
        self.mappings = Some(ours);
        Ok(self)
    }

    fn with_mappings<T>(&self, body: impl FnOnce(&Mappings) -> Outcome<T>) -> DriverResult<T> {
        let lacking = Failed { call: "mapping memory", status: Failed::NOT_INITIALIZED };
        self.enter(|_| body(self.mappings.as_deref().ok_or(lacking)?))
    }
}

// SAFETY: both vendors promise this of mapped memory once access is set, and a failed `map` is undone.
unsafe impl<V: Vendor> VirtualMemoryDriver for Gpu<V> {
    fn page_sizes(&self) -> RangeInclusive<usize> {
        let smallest = self.mappings.as_ref().map_or(LARGEST_PAGE, |mappings| mappings.granularity);
        smallest..=smallest.max(LARGEST_PAGE)
    }

    fn reserve(&self, bytes: usize) -> DriverResult<u64> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        self.with_mappings(|mappings| unsafe { run!(mappings.calls.reserve, &mut address, bytes, 0, 0, 0) })?;
        Ok(address)
    }

    unsafe fn map(&self, address: u64, bytes: usize, page: usize) -> DriverResult {
        self.with_mappings(|mappings| {
            let (mut state, mut mapped) = (mappings.state.lock(), Vec::new());
            let outcome = (address..address + bytes as u64).step_by(page).try_for_each(|address| {
                // SAFETY: passed on to the caller.
                unsafe { mappings.map_page(address, page) }.map(|()| mapped.push(address))
            });
            let outcome = outcome.and_then(|()| {
                let mut users = [&mappings.ordinal].into_iter().chain(&state.peers);
                users.try_for_each(|&device| mappings.allow(&self.vendor, device, address, bytes))
            });
            for address in mapped {
                if outcome.is_ok() {
                    state.pages.insert(address, page);
                } else {
                    // SAFETY: the page was just mapped, and nothing has it.
                    let _ = unsafe { run!(mappings.calls.unmap, address, page) };
                }
            }
            outcome
        })
    }

    unsafe fn unmap(&self, address: u64, page: usize) -> DriverResult {
        self.with_mappings(|mappings| {
            let mut state = mappings.state.lock();
            // SAFETY: passed on to the caller.
            unsafe { run!(mappings.calls.unmap, address, page) }.map(|()| _ = state.pages.remove(&address))
        })
    }
}

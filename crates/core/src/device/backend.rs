//! Backends and their devices: cheap handles over state that lives as long as the process.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use super::OpenDevice;
use crate::driver::{Capabilities, DeviceInfo, Driver};
use crate::job::assign;
use crate::process::fork;
use crate::process::{Lazy, Table};
use crate::{Error, PhysicalId, Result, Settings};

/// A [`Driver`] with everything that core builds on it. It is itself a [`DeviceManager`](crate::DeviceManager).
#[derive(Clone, Copy)]
pub struct Backend(&'static BackendState);

struct BackendState {
    id: u32,
    name: &'static str,
    capabilities: Capabilities,
    driver: Box<dyn Driver>,
    settings: Option<Settings>,
    devices: Table<DeviceEntry>,
    /// The fork generation in which the first device was opened.
    started: OnceLock<u32>,
    assigned: OnceLock<Device>,
}

impl Backend {
    /// Wraps a driver, loading nothing. The state is never freed: keep one backend per driver, in a `static`.
    pub fn new(driver: impl Driver) -> Self {
        Self::build(Box::new(driver), None)
    }

    /// Like [`new`](Self::new), with settings of its own in place of the process's.
    pub fn with_settings(driver: impl Driver, settings: Settings) -> Result<Self> {
        settings.validate()?;
        Ok(Self::build(Box::new(driver), Some(settings)))
    }

    fn build(driver: Box<dyn Driver>, settings: Option<Settings>) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        Self(Box::leak(Box::new(BackendState {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            name: driver.name(),
            capabilities: driver.capabilities(),
            driver,
            settings,
            devices: Table::new(),
            started: OnceLock::new(),
            assigned: OnceLock::new(),
        })))
    }

    #[inline]
    pub(crate) fn id(self) -> u32 {
        self.0.id
    }

    pub(crate) fn label(self) -> &'static str {
        self.0.name
    }

    #[inline]
    pub(crate) fn abilities(self) -> &'static Capabilities {
        &self.0.capabilities
    }

    pub(crate) fn driver(self) -> &'static dyn Driver {
        &*self.0.driver
    }

    /// Its own settings, or else the process's.
    pub fn settings(self) -> Result<&'static Settings> {
        self.0.settings.as_ref().map_or_else(Settings::current, Ok)
    }

    /// Where the vendor's other libraries, such as cuDNN, may be besides the loader's path: for a
    /// [`Search`](crate::driver::Search).
    pub fn library_folders(self) -> Vec<std::path::PathBuf> {
        self.0.driver.library_folders()
    }

    pub(crate) fn refuse_forked(self) -> Result<()> {
        match self.0.started.get() {
            Some(&started) if started != fork::generation() => {
                Err(Error::Forked { backend: self.0.name.into() })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn list(self) -> Result<Vec<DeviceInfo>> {
        self.refuse_forked()?;
        self.0.driver.devices(self.settings()?).map_err(|error| error.at(self.0.name))
    }

    /// The handle of an index that was listed.
    pub(crate) fn listed(self, index: u32) -> Device {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        Device(self.0.devices.get_or_init(index, || DeviceEntry {
            backend: self,
            index,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            opened: Lazy::default(),
        }))
    }

    pub(crate) fn at(self, index: u32) -> Result<Device> {
        let count = self.list()?.len();
        if (index as usize) < count { Ok(self.listed(index)) } else { Err(self.no_device(index, count)) }
    }

    fn no_device(self, index: u32, count: usize) -> Error {
        assign::no_such_index(self.driver(), &format!("{self}:{index}"), count)
    }

    pub(crate) fn with_id(self, id: &PhysicalId) -> Result<Device> {
        assign::position(self.driver(), &self.list()?, id, "").map(|index| self.listed(index))
    }

    pub(crate) fn assigned_all(self) -> Result<Vec<Device>> {
        self.refuse_forked()?;
        let indices = assign::assigned_indices(self.driver(), self.settings()?)?;
        Ok(indices.into_iter().map(|index| self.listed(index)).collect())
    }

    #[inline]
    pub(crate) fn assigned(self) -> Result<Device> {
        if let Some(&device) = self.0.assigned.get() {
            return Ok(device);
        }
        let device = self.assigned_all()?[0];
        // Until a device is open, a program may still change its variables, as a forked worker does.
        Ok(if device.opened().is_some() { *self.0.assigned.get_or_init(|| device) } else { device })
    }

    /// Refuses a device of another backend.
    #[inline]
    pub(crate) fn own(self, what: &'static str, device: Device) -> Result<()> {
        if device.manager() == self { Ok(()) } else { Err(wrong_device(what, self, device)) }
    }
}

#[cold]
fn wrong_device(what: &'static str, owner: impl fmt::Display, found: Device) -> Error {
    Error::WrongDevice { what, expected: format!("one of {owner}"), found: found.to_string() }
}

/// One device of one backend. It prints as `cuda:1`. Holding one opens nothing.
///
/// ```
/// use anyaccel::DeviceManager;
///
/// for device in anyaccel::manager()?.devices()? {
///     let info = device.info()?;
///     println!("{device} is a {} with {} GiB", info.name, info.total_memory >> 30);
/// }
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Device(&'static DeviceEntry);

struct DeviceEntry {
    backend: Backend,
    index: u32,
    id: u32,
    opened: Lazy<OpenDevice>,
}

impl Device {
    /// Its index among the devices that this process sees.
    pub fn index(self) -> u32 {
        self.0.index
    }

    /// Its manager.
    #[inline]
    pub fn manager(self) -> Backend {
        self.0.backend
    }

    /// Its name, memory and addresses. The device is not opened.
    pub fn info(self) -> Result<DeviceInfo> {
        let listed = self.manager().list()?;
        let count = listed.len();
        listed
            .into_iter()
            .nth(self.0.index as usize)
            .ok_or_else(|| self.manager().no_device(self.0.index, count))
    }

    /// The vendor's handle: a `CUcontext`, a HIP ordinal or a `synDeviceId`. Opens the device.
    pub fn raw(self) -> Result<usize> {
        Ok(self.open()?.driver.raw_device())
    }

    /// Unique among the devices of all backends.
    #[inline]
    pub(crate) fn id(self) -> u32 {
        self.0.id
    }

    #[inline]
    pub(crate) fn opened(self) -> Option<&'static OpenDevice> {
        self.0.opened.get()
    }

    /// Opens the device if need be, and checks that it is still usable.
    #[inline]
    pub(crate) fn open(self) -> Result<&'static OpenDevice> {
        let open = self.opened().map_or_else(|| self.open_now(), Ok)?;
        open.check().map(|()| open)
    }

    #[cold]
    fn open_now(self) -> Result<&'static OpenDevice> {
        let backend = self.manager();
        let total_memory = self.info()?.total_memory;
        self.0.opened.get_or_try(|| {
            let (settings, generation) = (backend.settings()?, fork::watch());
            let driver = backend.driver().open(self.0.index, settings).map_err(|error| error.at(self))?;
            backend.0.started.get_or_init(|| generation);
            Ok(OpenDevice::new(self, driver, settings, total_memory, generation))
        })
    }

    /// Refuses an object of any other device.
    #[inline]
    pub(crate) fn own(self, what: &'static str, found: Device) -> Result<()> {
        if self == found { Ok(()) } else { Err(wrong_device(what, self, found)) }
    }

    pub(crate) fn unsupported(self, what: impl Into<String>) -> Error {
        Error::Unsupported { backend: self.manager().to_string(), what: what.into() }
    }

    /// [`unsupported`](Self::unsupported), for what the CPU backend has only with a cargo feature.
    pub(crate) fn lacks(self, what: &str, feature: &str) -> Error {
        if self.manager().label() != "cpu" {
            return self.unsupported(what);
        }
        self.unsupported(format!("{what} without anyaccel's cargo feature `{feature}`"))
    }
}

macro_rules! by_identity {
    ($($handle:ty),*) => {$(
        impl PartialEq for $handle {
            #[inline]
            fn eq(&self, other: &Self) -> bool {
                std::ptr::eq(self.0, other.0)
            }
        }

        impl Eq for $handle {}

        impl Hash for $handle {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.0.id.hash(state);
            }
        }

        impl fmt::Debug for $handle {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}

by_identity!(Backend, Device);

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.name)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.0.backend, self.0.index))
    }
}

//! The [`DeviceManager`] trait.

use std::fmt;
use std::ops::RangeInclusive;

use crate::device::{Backend, Device};
use crate::driver::{Availability, Capabilities, Diagnosis};
use crate::stream::pool::Pools;
use crate::stream::{Context, Priority, Stream, context};
use crate::{Error, PhysicalId, Result, Selector};

/// Finds one backend's devices, and manages their streams and the thread's current ones.
///
/// A manager is a cheap handle, usable as `&dyn DeviceManager`. To implement it, give [`backend`](Self::backend)
/// and leave the rest. A method that you do override also runs through `&`, `Box` and `Arc`, and through
/// `anyaccel::Manager` once [registered](crate::register_backend). The [`Backend`] itself, which
/// [`Device::manager`] gives, keeps the defaults, so an override can call them there.
///
/// ```
/// use anyaccel::{DeviceManager, Priority, Result, Stream};
///
/// fn copy_stream(manager: &dyn DeviceManager) -> Result<Stream> {
///     manager.create_stream(manager.current_device()?, Priority::HIGH)
/// }
///
/// let manager = anyaccel::manager()?;
/// let device = manager.assigned_device()?;
/// manager.set_device(device)?;
/// assert_eq!(copy_stream(&manager)?.device(), device);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub trait DeviceManager: Send + Sync {
    /// The shared state behind this manager. Always the same.
    fn backend(&self) -> Backend;

    /// The backend's name, such as `cuda`.
    fn name(&self) -> &'static str {
        self.backend().label()
    }

    /// What the backend can do. Loads nothing.
    fn capabilities(&self) -> &'static Capabilities {
        self.backend().abilities()
    }

    /// Whether the backend has a device on this machine. The CPU backend always has; to ask whether there is a GPU,
    /// use `anyaccel::accelerators()`.
    fn is_available(&self) -> bool {
        self.availability() == Availability::Available
    }

    /// Like [`is_available`](Self::is_available), with the reason. Opens no device.
    fn availability(&self) -> Availability {
        let backend = self.backend();
        match backend.refuse_forked().and_then(|()| backend.settings()) {
            Ok(settings) => backend.driver().availability(settings),
            Err(error) => Availability::Unusable(error.to_string()),
        }
    }

    /// Libraries, cards and variables, for a person who is finding out why the backend does not work.
    fn diagnose(&self) -> Result<Diagnosis> {
        Ok(self.backend().driver().diagnose(self.backend().settings()?))
    }

    /// The devices that this process sees, or why there are none. Opens none.
    fn devices(&self) -> Result<Vec<Device>> {
        let backend = self.backend();
        Ok((0..backend.list()?.len() as u32).map(|index| backend.listed(index)).collect())
    }

    /// The device with this index.
    fn device(&self, index: u32) -> Result<Device> {
        self.backend().at(index)
    }

    /// The visible device with this number on the machine, or with a UUID that starts so.
    fn device_with_id(&self, id: &PhysicalId) -> Result<Device> {
        self.backend().with_id(id)
    }

    /// The device that a name selects. Without an index, that is the [assigned](Self::assigned_device) one.
    fn find_device(&self, selector: &Selector) -> Result<Device> {
        if !selector.matches(self.name(), self.capabilities().kind) {
            let (expected, found) = (format!("one of {}", self.name()), selector.name().to_owned());
            return Err(Error::WrongDevice { what: "the device", expected, found });
        }
        let device = selector.index().map_or_else(|| self.assigned_device(), |index| self.device(index))?;
        if selector.is_class() && device.info()?.is_host {
            let reason = format!("{selector} names no device: {device} is the host's processor");
            return Err(Error::NoDevice { reason });
        }
        Ok(device)
    }

    /// The device meant for this rank, by `ANYACCEL_DEVICE`, the scheduler and the launcher.
    ///
    /// Ray Train's `cuda:1` also means `hip:1`. `ANYACCEL_ASSIGNED_IDS` numbers cards as the machine does: with `4,5,6,7`
    /// visible, id 6 is index 2.
    fn assigned_device(&self) -> Result<Device> {
        self.backend().assigned()
    }

    /// All devices meant for this rank. The first is [`assigned_device`](Self::assigned_device).
    fn assigned_devices(&self) -> Result<Vec<Device>> {
        self.backend().assigned_all()
    }

    /// Opens `device` and makes it current on this thread, in the vendor's library too.
    ///
    /// [`Backend::set_device`] also takes an index or a name.
    fn set_device(&self, device: Device) -> Result<()> {
        self.backend().own("the device", device)?;
        device.open()?.call(|driver| driver.make_current())?;
        context::set_device(self.backend(), Some(device));
        Ok(())
    }

    /// This thread's device: the one that it set, or else the assigned one.
    #[inline]
    fn current_device(&self) -> Result<Device> {
        context::device_set(self.backend()).map_or_else(|| self.assigned_device(), Ok)
    }

    /// Makes `device` current until the guard is dropped. No stream changes.
    fn device_context(&self, device: Device) -> Result<Context> {
        self.backend().own("the device", device)?;
        Ok(Context::enter([(device, None)].into_iter()))
    }

    /// Whether a device has more than one queue. If not, every way to get a stream gives that queue.
    fn supports_stream(&self) -> bool {
        self.capabilities().streams
    }

    /// The device's priorities, from the most urgent to the least.
    fn priority_range(&self, device: Device) -> Result<RangeInclusive<Priority>> {
        self.backend().own("the device", device)?;
        let levels = &device.open()?.traits.priorities;
        Ok(Priority::new(*levels.start())..=Priority::new(*levels.end()))
    }

    /// The vendor's null stream.
    fn default_stream(&self, device: Device) -> Result<Stream> {
        Ok(pools(self.backend(), device)?.default_stream())
    }

    /// This thread's stream for `device`. It starts as the default stream.
    #[inline]
    fn current_stream(&self, device: Device) -> Result<Stream> {
        self.backend().own("the device", device)?;
        context::current_stream(device)
    }

    /// Makes `stream` this thread's stream for its device. The current device stays.
    fn set_current_stream(&self, stream: &Stream) -> Result<()> {
        usable(self.backend(), stream).map(|()| context::set_stream(stream))
    }

    /// A stream that nobody else is given until its last clone is dropped. It is then recycled, with any work
    /// that is still on it.
    #[inline]
    fn create_stream(&self, device: Device, priority: Priority) -> Result<Stream> {
        pools(self.backend(), device)?.exclusive(priority)
    }

    /// The next stream of a shared pool, round robin, so others may be using it too.
    ///
    /// Once the pool is full, threads that ask at the same instant may get the same stream.
    #[inline]
    fn pooled_stream(&self, device: Device, priority: Priority) -> Result<Stream> {
        pools(self.backend(), device)?.pooled(priority)
    }

    /// Makes `stream` and its device current until the guard is dropped. Does nothing on a backend without streams.
    #[inline]
    fn stream_context(&self, stream: &Stream) -> Result<Context> {
        usable(self.backend(), stream).map(|()| Context::of_stream(stream))
    }

    /// Makes each stream current on its own device until the guard is dropped. The current device stays.
    fn streams_context(&self, streams: &[Stream]) -> Result<Context> {
        streams.iter().try_for_each(|stream| usable(self.backend(), stream))?;
        let device = context::device_set(self.backend());
        let entered = Context::of_streams(streams.iter());
        context::set_device(self.backend(), device);
        Ok(entered)
    }

    /// Blocks until the work queued so far on all of the device's streams, adopted ones too, has run.
    fn synchronize(&self, device: Device) -> Result<()> {
        pools(self.backend(), device)?.synchronize()
    }
}

#[inline]
fn pools(backend: Backend, device: Device) -> Result<&'static Pools> {
    backend.own("the device", device)?;
    Pools::of(device)
}

#[inline]
fn usable(backend: Backend, stream: &Stream) -> Result<()> {
    backend.own("the stream", stream.device())?;
    stream.open().check()
}

impl DeviceManager for Backend {
    #[inline]
    fn backend(&self) -> Backend {
        *self
    }
}

impl fmt::Debug for dyn DeviceManager + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

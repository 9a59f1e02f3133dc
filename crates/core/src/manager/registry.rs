//! Choosing among backends, and how those of other crates join the choice.

/// What [`register_backend!`](crate::register_backend) expands to.
pub use inventory::submit;

use crate::device::Backend;
use crate::driver::{Availability, Capabilities, Kind};
use crate::job::Variables;
use crate::job::grant::{self, Grant};
use crate::{Device, DeviceManager, Error, Launcher, Result, Selector};

/// A backend of another crate. Made by [`register_backend!`](crate::register_backend).
#[derive(Debug)]
pub struct Registration {
    order: i32,
    lend: Lend,
}

/// Calls its argument once, with the registered manager.
type Lend = fn(&mut dyn FnMut(&dyn DeviceManager));

inventory::collect!(Registration);

impl Registration {
    /// `order` is its place in the order of choice.
    pub const fn new(order: i32, lend: Lend) -> Self {
        Self { order, lend }
    }

    /// Every registered backend with its place in the order of choice, in no particular order.
    pub fn all() -> impl Iterator<Item = (i32, Backend)> {
        inventory::iter::<Self>
            .into_iter()
            .map(|entry| (entry.order, entry.with(|manager| manager.backend())))
    }

    /// Calls the manager that registered `backend`, or the backend itself if none did.
    #[inline(never)]
    pub fn with_manager_of<R>(backend: Backend, call: impl Fn(&dyn DeviceManager) -> R) -> R {
        let entries = inventory::iter::<Self>.into_iter();
        let own = entries.filter(|entry| entry.with(|manager| manager.backend() == backend));
        own.min_by_key(|entry| entry.order).map_or_else(|| call(&backend), |entry| entry.with(&call))
    }

    fn with<R>(&self, call: impl Fn(&dyn DeviceManager) -> R) -> R {
        let mut result = None;
        (self.lend)(&mut |manager| result = Some(call(manager)));
        result.expect("`register_backend!` lends its manager")
    }
}

/// Makes a manager known to `anyaccel::managers()` and to selection.
///
/// `order` is its place in the order of choice, lowest first: CUDA is 100, HIP 200, HPU 300, OpenCL 400 and the CPU 1000.
/// `manager` is evaluated at each use, so one with state of its own belongs in a `static`.
/// A program that never names the crate must write `use the_crate as _;`, or the linker drops it.
#[macro_export]
macro_rules! register_backend {
    ($manager:expr, order = $order:expr) => {
        $crate::registry::submit! {
            $crate::registry::Registration::new($order, |call| call(&$manager))
        }
    };
}

/// What a program needs of a backend. Selection skips those that lack it, with a warning.
///
/// ```
/// use anyaccel::Requirements;
///
/// let device = anyaccel::select_device(None, Requirements::KERNELS | Requirements::GRAPHS)?;
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Requirements {
    kernels: bool,
    graphs: bool,
    streams: bool,
    matmul: bool,
    f64: bool,
}

impl Requirements {
    /// Any backend will do.
    pub const NONE: Self = Self { kernels: false, graphs: false, streams: false, matmul: false, f64: false };
    /// It must launch kernels.
    pub const KERNELS: Self = Self { kernels: true, ..Self::NONE };
    /// It must capture graphs.
    pub const GRAPHS: Self = Self { graphs: true, ..Self::NONE };
    /// It must have several streams.
    pub const STREAMS: Self = Self { streams: true, ..Self::NONE };
    /// It must multiply matrices.
    pub const MATMUL: Self = Self { matmul: true, ..Self::NONE };
    /// Its kernels and products must compute in `f64`.
    pub const F64: Self = Self { f64: true, ..Self::NONE };

    /// The backend's availability to a program with these needs, which the device that it would get must meet.
    fn availability(self, manager: &impl DeviceManager, selector: &Selector) -> Result<Availability> {
        let (backend, availability) = (manager.backend(), manager.availability());
        if availability != Availability::Available {
            return Ok(availability);
        }
        let devices = backend.list()?;
        if selector.is_class() && devices.first().is_some_and(|first| first.is_host) {
            let reason = format!("it has only the host's processor, which ANYACCEL_DEVICE={backend} selects");
            return Ok(Availability::Absent(reason));
        }
        if self == Self::NONE {
            return Ok(availability);
        }
        // If the selector gives no device, the caller gets that error when it asks for one.
        let index = manager.find_device(selector).map_or(0, Device::index);
        let Some(device) = devices.get(index as usize) else { return Ok(availability) };
        let Self { kernels, graphs, streams, matmul, f64 } = self;
        let mut wanted = Capabilities { kernels, graphs, streams, matmul, f64, ..Capabilities::default() };
        let reasons = backend.driver().narrow(device, &mut wanted, backend.settings()?);
        Ok(if reasons.is_empty() { availability } else { Availability::Unusable(reasons.join("; ")) })
    }

    fn unmet(self, offered: &Capabilities) -> Option<&'static str> {
        let needs = [
            (self.kernels, offered.kernels, "kernels"),
            (self.graphs, offered.graphs, "graphs"),
            (self.streams, offered.streams, "streams"),
            (self.matmul, offered.matmul, "matrix products"),
            (self.f64, offered.f64, "f64"),
        ];
        needs.into_iter().find_map(|(needed, offered, what)| (needed && !offered).then_some(what))
    }
}

impl Device {
    /// What it can do with the runtime and the libraries at hand. This loads them, and does not open the device.
    pub fn capabilities(self) -> Result<Capabilities> {
        let (backend, mut capabilities) = (self.manager(), self.manager().abilities().clone());
        let info = self.info()?;
        if info.is_host {
            capabilities.kind = Kind::Cpu;
        }
        backend.driver().narrow(&info, &mut capabilities, backend.settings()?);
        Ok(capabilities)
    }
}

impl std::ops::BitOr for Requirements {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            kernels: self.kernels | other.kernels,
            graphs: self.graphs | other.graphs,
            streams: self.streams | other.streams,
            matmul: self.matmul | other.matmul,
            f64: self.f64 | other.f64,
        }
    }
}

/// The first of `managers` that `selector` matches, that is available and that meets `needs`.
///
/// `anyaccel::select_device` is this over the backends of the build.
pub fn choose<M: DeviceManager + Copy>(
    managers: &[M],
    selector: &Selector,
    needs: Requirements,
) -> Result<M> {
    // One rank that quietly fell back would stall or spoil the whole job.
    let in_job = || Ok::<_, Error>(Launcher::detect()?.is_some_and(|launcher| launcher.world_size > 1));
    let (mut reasons, mut saw_a_card) = (Vec::new(), false);
    for &manager in
        managers.iter().filter(|manager| selector.matches(manager.name(), manager.capabilities().kind))
    {
        let (backend, name) = (manager.backend(), manager.name());
        backend.refuse_forked()?;
        let (settings, is_cpu) = (backend.settings()?, manager.capabilities().kind == Kind::Cpu);
        if !is_cpu
            && *selector == Selector::default()
            && grant::is_meant_for_the_cpu(settings, Variables::Process)
        {
            continue;
        }
        let unavailable = |reason| Error::Unavailable { backend: name.into(), reason };
        let (error, has_card) =
            match (needs.availability(&manager, selector)?, needs.unmet(manager.capabilities())) {
                (Availability::Available, None) => {
                    let falls_back = is_cpu && selector.name() != name && !saw_a_card;
                    if let Some(grant) = falls_back.then(|| grant_of(managers)).flatten() {
                        let reason =
                            [format!("{grant}, but finds none (to use the CPU, set ANYACCEL_DEVICE=cpu)")]
                                .into_iter()
                                .chain(reasons);
                        let error = Error::Unavailable {
                            backend: "an accelerator".into(),
                            reason: reason.collect::<Vec<_>>().join("; "),
                        };
                        // A build with no other backend was meant for the CPU.
                        if managers.len() > 1 && in_job()? {
                            return Err(error);
                        }
                        warn_once(backend, &error);
                    }
                    return Ok(manager);
                }
                (Availability::Available, Some(what)) => (
                    Error::Unsupported {
                        backend: name.into(),
                        what: format!("{what}, which this program needs"),
                    },
                    true,
                ),
                (Availability::Absent(reason), _) => (unavailable(reason), false),
                (Availability::Unusable(reason), _) => (unavailable(reason), true),
            };
        if selector.name() == name || (has_card && matches!(error, Error::Unavailable { .. }) && in_job()?) {
            return Err(error);
        }
        if has_card {
            saw_a_card = true;
            warn_once(backend, &error);
        }
        reasons.push(error.to_string());
    }
    if reasons.is_empty() && !selector.is_class() {
        return Err(unknown_backend(managers, selector.name()));
    }
    let reason = if reasons.is_empty() {
        "this program was built with no such backend".into()
    } else {
        reasons.join("; ")
    };
    Err(Error::Unavailable { backend: selector.name().into(), reason })
}

/// The one of `managers` with this name or alias, available or not.
pub fn find<M: DeviceManager + Copy>(managers: &[M], name: &str) -> Result<M> {
    let selector: Selector = name.parse()?;
    let found =
        managers.iter().find(|manager| selector.index().is_none() && manager.name() == selector.name());
    found.copied().ok_or_else(|| unknown_backend(managers, &selector.to_string()))
}

/// What a scheduler has granted this process, in words, unless that is hidden from `managers` on purpose.
pub fn grant_of<M: DeviceManager>(managers: &[M]) -> Option<String> {
    let drivers = managers.iter().map(|manager| manager.backend().driver());
    let settings = managers.first()?.backend().settings().ok()?;
    Grant::read(settings, Variables::Process, drivers).map(|grant| grant.to_string())
}

fn unknown_backend(managers: &[impl DeviceManager], name: &str) -> Error {
    let advice = if matches!(name, "cuda" | "hip" | "hpu" | "opencl") {
        format!("this program was built without anyaccel's cargo feature `{name}`")
    } else {
        let known: Vec<_> = managers.iter().map(DeviceManager::name).collect();
        format!(
            "this program has {}; a backend from another crate needs `use that_crate as _;`",
            known.join(", ")
        )
    };
    Error::UnknownBackend { name: name.into(), advice }
}

fn warn_once(backend: Backend, error: &Error) {
    static WARNED: crate::process::Table<()> = crate::process::Table::new();
    WARNED.get_or_init(backend.id(), || tracing::warn!("{error}; trying the next backend"));
}

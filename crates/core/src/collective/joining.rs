//! The ways to form a communicator.

use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::communicator::Communicator;
use super::family::Lineage;
use super::local::Local;
use super::solo::Solo;
use super::watchdog::Watchdog;
use super::world::{GRACE, World};
use crate::device::OpenDevice;
use crate::driver::{CollectiveDriver, Connection, Failure, Kind, Member, Plan};
use crate::job::Variables;
use crate::job::rendezvous::{self, Endpoint, Monitor, Notice, Participant};
use crate::stream::capture;
use crate::{Device, DeviceManager, Error, Launcher, Priority, Rank, Result};

/// Any longer deadline counts as this one, so that clocks cannot overflow.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const MOST_RANKS: u32 = 1 << 20;

/// What the ranks of one communicator must share. One rank makes it, and it serves once.
///
/// ```
/// use anyaccel::{Communicator, CommunicatorId, DeviceManager};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let bytes = CommunicatorId::new(device)?.as_bytes().to_vec(); // send these to the other ranks
/// let (rank, size) = (0, 1);
/// let world = Communicator::with_id(device, &CommunicatorId::from_bytes(bytes), rank, size)?;
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct CommunicatorId(pub(super) Vec<u8>);

impl CommunicatorId {
    /// Makes an id for the engine of `device`. This process must live until all ranks have joined.
    pub fn new(device: Device) -> Result<Self> {
        let open = device.open()?;
        let engine = engine(open)?;
        open.call(|_| engine.new_id(open.settings)).map(Self)
    }

    /// The bytes to send to the other ranks.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The id whose bytes these are.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }
}

impl fmt::Debug for CommunicatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommunicatorId").finish_non_exhaustive()
    }
}

impl Communicator {
    /// Joins the job that a launcher started, as this process's rank. With no launcher it is a world of one,
    /// unless variables show a job and not this process's place in it, which is an error.
    ///
    /// It blocks until all ranks have called it. Two such calls at once in one process fail, as two claims to one rank.
    ///
    /// Where Slurm puts rank 0 on another node than the step's first, as in a heterogeneous job, that node's first rank hosts the
    /// store. The store survives stray and silent clients: it allows keys of 1 KiB, values of 64 KiB, 64 MiB in all, and 64 idle
    /// connections besides one for each rank.
    pub fn join(device: Device) -> Result<Self> {
        Self::options().join(device)
    }

    /// One rank for each of this process's `devices`, in order.
    ///
    /// One thread may use them all: an operation is held until its counterparts on the other ranks have been
    /// issued. Until then its buffers cannot be used, and synchronizing a stream or device does not cover it.
    ///
    /// So issue an operation on every rank before you use its output. A thread that does not looks just like a late rank: it gets
    /// a warning after three seconds, and an error at the deadline. These ranks ignore the checked mode. They wait on the host
    /// before they pass on data that other processes have yet to confirm.
    ///
    /// ```
    /// use anyaccel::{Buffer, Communicator, DeviceManager, Reduction};
    ///
    /// let ranks = Communicator::for_devices(&anyaccel::manager_for("cpu")?.devices()?)?;
    /// let mut buffers = Vec::new();
    /// for rank in &ranks {
    ///     let mut ones = Buffer::from_slice(&[1u32], rank.device())?;
    ///     rank.all_reduce(&mut ones, Reduction::Sum)?;
    ///     buffers.push(ones);
    /// }
    /// assert_eq!(buffers[0].to_vec(None)?, [ranks.len() as u32]);
    /// # Ok::<(), anyaccel::Error>(())
    /// ```
    pub fn for_devices(devices: &[Device]) -> Result<Vec<Self>> {
        Self::options().for_devices(devices)
    }

    /// Joins as `rank` of `size`, with an id that the caller has shared. It blocks until all ranks have called it.
    pub fn with_id(device: Device, id: &CommunicatorId, rank: impl Into<Rank>, size: u32) -> Result<Self> {
        Self::options().with_id(device, id, rank, size)
    }

    /// Starts a communicator with a deadline or a checked mode of its own.
    pub fn options() -> CommunicatorOptions {
        CommunicatorOptions::default()
    }
}

/// Forms communicators that differ from the [`Settings`](crate::Settings). See [`Communicator::options`].
///
/// ```
/// use std::time::Duration;
/// use anyaccel::{Communicator, DeviceManager};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let world = Communicator::options().timeout(Duration::from_secs(30)).join(device)?;
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct CommunicatorOptions {
    timeout: Option<Duration>,
    checked: Option<bool>,
}

impl CommunicatorOptions {
    /// Sets the deadline for joining and for each operation, in place of `ANYACCEL_COLLECTIVE_TIMEOUT`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sets whether each call waits for its result, so that an error comes from the call at fault, in
    /// place of `ANYACCEL_COLLECTIVE_CHECK`.
    pub fn checked(mut self, checked: bool) -> Self {
        self.checked = Some(checked);
        self
    }

    /// As [`Communicator::join`].
    pub fn join(&self, device: Device) -> Result<Communicator> {
        let Some(job) = Launcher::to_join()? else {
            return self.begin(&[device], 0, 1)?.finish_one(Vec::new(), None);
        };
        let joining = self.begin(&[device], job.rank.get(), job.world_size)?;
        let engine = engine(joining.open)?;
        joining.open.call(|_| engine.load(true, joining.open.settings))?;
        let participant = Participant {
            rank: job.rank.get(),
            size: job.world_size,
            terms: format!(
                "backend {}, ANYACCEL_COLLECTIVE_TRUST {}",
                device.manager(),
                if joining.open.settings.collective_trust { "on" } else { "off" }
            ),
            device: identity(device)?,
        };
        let endpoint = Endpoint::of(&job, Variables::Process)?;
        let (id, monitor) =
            rendezvous::meet(
                &endpoint,
                &participant,
                joining.timeout,
                || Ok(CommunicatorId::new(device)?.0),
            )?;
        joining.finish_one(id, Some(monitor))
    }

    /// As [`Communicator::for_devices`].
    pub fn for_devices(&self, devices: &[Device]) -> Result<Vec<Communicator>> {
        let joining = self.begin(devices, 0, u32::try_from(devices.len()).unwrap_or(u32::MAX))?;
        let id = if devices.len() > 1 { CommunicatorId::new(devices[0])?.0 } else { Vec::new() };
        let lineage = Lineage::first(0, joining.size, None);
        let watchdog = joining.finish(id, lineage)?;
        Ok((0..devices.len()).map(|member| Communicator::new(watchdog.clone(), member, None)).collect())
    }

    /// As [`Communicator::with_id`].
    pub fn with_id(
        &self,
        device: Device,
        id: &CommunicatorId,
        rank: impl Into<Rank>,
        size: u32,
    ) -> Result<Communicator> {
        self.begin(&[device], rank.into().get(), size)?.finish_one(id.0.clone(), None)
    }

    /// Checks the arguments, and opens the devices, whose ranks count up from `first_rank`.
    pub(super) fn begin(&self, devices: &[Device], first_rank: u32, size: u32) -> Result<Joining> {
        capture::refuse("forming a communicator")?;
        let first =
            *devices.first().ok_or_else(|| Error::invalid("a communicator needs at least one device"))?;
        if first_rank >= size || size > MOST_RANKS {
            let reason = format!(
                "rank {first_rank} of {size} cannot be: ranks count from 0, and there are at most {MOST_RANKS}"
            );
            return Err(Error::invalid(reason));
        }
        for (rank, &device) in devices.iter().enumerate() {
            first.manager().own("a communicator's device", device)?;
            if let Some(earlier) = devices[..rank].iter().position(|&other| other == device) {
                let reason = format!(
                    "ranks {earlier} and {rank} are on the same device ({device}); give each rank its own"
                );
                return Err(Error::Join { reason });
            }
        }
        let open = first.open()?;
        let timeout = self.timeout.unwrap_or(open.settings.collective_timeout).min(LONGEST);
        if timeout.is_zero() {
            return Err(Error::invalid("a communicator's timeout must be above zero"));
        }
        let local = |(rank, &device): (u32, &Device)| {
            let stream = match open.settings.collective_multistream {
                true => device.manager().create_stream(device, Priority::HIGH),
                false => device.manager().default_stream(device),
            };
            stream.map(|stream| Local::new(rank, stream))
        };
        let locals = (first_rank..).zip(devices).map(local).collect::<Result<_>>()?;
        let checked = self.checked.unwrap_or(open.settings.collective_check);
        Ok(Joining { open, locals, size, timeout, checked })
    }
}

pub(super) struct Joining {
    /// The first rank's device.
    open: &'static OpenDevice,
    locals: Vec<Local>,
    size: u32,
    timeout: Duration,
    checked: bool,
}

impl Joining {
    fn finish_one(self, id: Vec<u8>, monitor: Option<Monitor>) -> Result<Communicator> {
        let lineage = Lineage::first(self.locals[0].rank, self.size, monitor);
        Communicator::new(self.finish(id, lineage)?, 0, None).link()
    }

    pub(super) fn finish(self, id: Vec<u8>, lineage: Lineage) -> Result<Arc<Watchdog>> {
        let connection = match self.size {
            1 => Box::new(Solo(&*self.open.driver)),
            _ => self.connect(id, &lineage)?,
        };
        let timeout = connection.longest_timeout().map_or(self.timeout, |longest| longest.min(self.timeout));
        let world = World::new(self.size, self.locals, (timeout, self.checked), connection, lineage);
        Watchdog::start(world).map(Arc::new)
    }

    /// Has the engine connect on a thread of its own, so that one that cannot give up still meets the deadline.
    fn connect(&self, id: Vec<u8>, lineage: &Lineage) -> Result<Box<dyn Connection>> {
        let monitor = || lineage.family.monitor.as_ref().map(|monitor| monitor.lock());
        let in_job = lineage.family.monitor.is_some();
        let (open, deadline) = (self.open, Instant::now() + self.timeout);
        let member = |local: &Local| Member { rank: local.rank, device: &*local.stream().open().driver };
        let members = self.locals.iter().map(member).collect();
        let plan = Plan {
            id,
            size: self.size,
            members,
            launched: in_job && lineage.id == 0,
            processes: if in_job { lineage.names.clone() } else { Vec::new() },
            deadline,
            settings: open.settings,
        };
        engine(open)?;
        // It holds nothing, so a connection that comes too late is handed back.
        let (report, outcome) = mpsc::sync_channel(0);
        let connect = move || {
            let Ok(engine) = engine(open) else { return };
            if let Err(mpsc::SendError(Ok(late))) = report.send(engine.connect(&plan)) {
                late.abort();
            }
        };
        std::thread::Builder::new().name("anyaccel-join".into()).spawn(connect).map_err(Error::host)?;

        let reason = loop {
            match outcome.recv_timeout(GRACE / 20) {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(error)) if error.failure() != Failure::Call => return Err(open.report(error)),
                Ok(Err(error)) => break error.to_string(),
                Err(mpsc::RecvTimeoutError::Timeout) if Instant::now() < deadline + GRACE / 4 => {}
                Err(_) => break format!("the ranks did not all connect within {:?}", self.timeout),
            }
            if let Some(mut monitor) = monitor() {
                monitor.poll();
                if let Some(notice) = monitor.failure().or(monitor.loss()) {
                    return Err(Error::Join { reason: notice.to_string() });
                }
            }
        };
        let own = Notice::Failed { rank: lineage.family.rank, cause: reason.clone() };
        let first = monitor().and_then(|mut monitor| monitor.announce(&own).cloned());
        let first = first.filter(|first| *first != own);
        Err(Error::Join { reason: first.map_or(reason.clone(), |first| format!("{first}; here, {reason}")) })
    }
}

fn engine(open: &'static OpenDevice) -> Result<&'static dyn CollectiveDriver> {
    open.driver.collectives().ok_or_else(|| open.device.lacks("collectives", "collectives"))
}

/// What two ranks have in common exactly when the engine would find them on one device.
fn identity(device: Device) -> Result<String> {
    let info = device.info()?;
    let is_exclusive = device.manager().abilities().kind != Kind::Cpu;
    // The partitions of an AMD card can share a UUID, and those of an NVIDIA card share an address.
    let id = [info.uuid, info.pci_address].into_iter().flatten().collect::<Vec<_>>().join(" at ");
    if id.is_empty() || !is_exclusive {
        return Ok(String::new());
    }
    let host = Variables::Process.text("NCCL_HOSTID").or_else(machine);
    Ok(host.map(|host| format!("{id} of {host}")).unwrap_or_default())
}

/// What NCCL tells machines apart by.
fn machine() -> Option<String> {
    #[cfg(target_os = "linux")]
    if let Ok(boot) = procfs::sys::kernel::random::boot_id() {
        return Some(format!("{} {}", gethostname::gethostname().display(), boot.trim()));
    }
    None
}

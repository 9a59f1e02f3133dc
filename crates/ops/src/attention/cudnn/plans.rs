//! Each device's cuDNN handle, and the plans that were made with it.

use std::collections::HashMap;
use std::ptr::null_mut;

use anyaccel_core::{Device, Error, RawStream, Result, Stream};
use parking_lot::Mutex;

use super::graph::{Graph, Plan};
use super::library::{Cudnn, Outcome, Raw};
use super::patterns::Pattern;

/// A plan is never destroyed, as a graph may have captured its kernels. Further shapes go without.
const MOST_PLANS: usize = 4096;

pub(super) struct Planner {
    pub cudnn: Cudnn,
    device: Device,
    state: Mutex<State>,
}

struct State {
    handle: Raw,
    /// `None` for a pattern that cuDNN has refused.
    plans: HashMap<Pattern, Option<Plan>>,
}

// SAFETY: a handle may be used by any thread, one at a time.
unsafe impl Send for State {}

impl Planner {
    /// The one for the stream's device, unless cuDNN is missing or cannot start there.
    pub fn of(stream: &Stream) -> Result<Option<&'static Self>> {
        static ALL: Mutex<Vec<(Device, Option<&'static Planner>)>> = Mutex::new(Vec::new());
        let (device, mut all) = (stream.device(), ALL.lock());
        if let Some(&(_, planner)) = all.iter().find(|entry| entry.0 == device) {
            return Ok(planner);
        }
        let cudnn = Cudnn::find(device.manager())?;
        let started = stream.lend((), |_, []| Self::start(cudnn?, device))?;
        let planner = started
            .inspect_err(|cause| {
                tracing::warn!("{device}: attention over long sequences is slower without cuDNN: {cause}")
            })
            .map(|planner| &*Box::leak(Box::new(planner)));
        all.push((device, planner.as_ref().ok().copied()));
        Ok(planner.ok())
    }

    fn start(cudnn: Cudnn, device: Device) -> Outcome<Self> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a local.
        cudnn.check(unsafe { (cudnn.cudnnCreate)(&mut handle) })?;
        Ok(Self { cudnn, device, state: Mutex::new(State { handle, plans: HashMap::new() }) })
    }

    /// Makes a plan if there is none yet, and gives the bytes of its workspace. `None` means that cuDNN cannot do it.
    pub fn prepare(&'static self, pattern: &Pattern, stream: &Stream) -> Result<Option<usize>> {
        let mut state = self.state.lock();
        if !state.plans.contains_key(pattern) && state.plans.len() < MOST_PLANS {
            let mut graph = Graph::new(&self.cudnn);
            let plan = stream
                .lend((), |_, []| pattern.build(&mut graph).and_then(|()| graph.into_plan(state.handle)))?;
            let (device, sizes) = (self.device, pattern.output.sizes);
            if let Err(cause) = &plan {
                tracing::warn!(
                    "{device}: attention for queries of {sizes:?} is slower, as cuDNN refuses it: {cause}"
                );
            }
            state.plans.insert(*pattern, plan.ok());
            if state.plans.len() == MOST_PLANS {
                tracing::warn!(
                    "{device}: attention has met {MOST_PLANS} shapes, and new ones go without cuDNN; vary lengths instead"
                );
            }
        }
        Ok(state.plans.get(pattern).and_then(|plan| Some(plan.as_ref()?.workspace)))
    }

    /// Queues a pattern that was prepared.
    ///
    /// # Safety
    /// The stream is this device's, which is current. The rest is as for [`Plan::execute`].
    pub unsafe fn run(
        &self,
        pattern: &Pattern,
        stream: RawStream,
        address: impl Fn(i64) -> u64,
        workspace: u64,
    ) -> Result<()> {
        let state = self.state.lock();
        let outcome = match state.plans.get(pattern) {
            // SAFETY: passed on to the caller. The lock keeps the handle on this stream.
            Some(Some(plan)) => unsafe {
                let status = (self.cudnn.cudnnSetStream)(state.handle, stream.as_ptr());
                self.cudnn.check(status).and_then(|()| plan.execute(state.handle, address, workspace))
            },
            _ => Err("it has no plan".into()),
        };
        outcome.map_err(|cause| Error::host(format!("{}: cuDNN's attention failed: {cause}", self.device)))
    }
}

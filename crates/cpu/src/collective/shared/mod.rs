//! Ranks on one machine, which share a `segment` of memory and pass chunks through its `rings`.

mod rings;
mod segment;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "portable.rs")]
mod system;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyaccel_core::Launcher;
use anyaccel_core::driver::Plan;

use super::link::{Link, Outcome};
use super::{Token, retry};
use rings::Rings;
use segment::{ABSENT, Layout, Segment};
pub(super) use system::machine;

/// Waits until all ranks have come, and gives each member's link. `origin` is the machine that made the id.
pub(super) fn join(plan: &Plan, token: Token, origin: &[u8]) -> Outcome<Vec<Box<dyn Link>>> {
    let (layout, names) = (Layout::new(plan.size)?, super::names(plan));
    let boxed = |rings| Box::new(rings) as Box<dyn Link>;
    let &[member] = &plan.members[..] else {
        let segment = Arc::new(Segment::private(layout)?);
        return plan
            .members
            .iter()
            .map(|member| Rings::enter(segment.clone(), member.rank, &names).map(boxed))
            .collect();
    };
    if origin != machine().as_bytes() {
        return Err(format!("rank {} {}", names[member.rank as usize], system::OUT_OF_REACH));
    }
    let (segment, door) = system::open(token, layout, member.rank, plan.deadline)?;
    let own = system::cores();
    for (all, own) in segment.cores().iter().zip(own) {
        all.fetch_or(own, Ordering::Relaxed);
    }
    let mut rings = Rings::enter(segment.clone(), member.rank, &names)?;
    let absent =
        || (0..plan.size).find(|&rank| segment.presence(rank).state.load(Ordering::Acquire) == ABSENT);
    retry(plan.deadline, || {
        door.iter().try_for_each(system::Door::admit)?;
        Ok(absent().is_none().then_some(()))
    })?;
    if let Some(rank) = absent() {
        return Err(format!("rank {} did not join in time", names[rank as usize]));
    }
    rings.may_spin = has_a_core_each(&segment, own);
    Ok(vec![boxed(rings)])
}

fn has_a_core_each(segment: &Segment, own: [u64; 16]) -> bool {
    let all = segment.cores().each_ref().map(|word| word.load(Ordering::Relaxed));
    if all != own {
        // The launcher has bound the ranks to different cores.
        return all.iter().map(|word| word.count_ones()).sum::<u32>() >= segment.layout.ranks;
    }
    // The job's other ranks compete for these cores too, and a container's quota counts.
    let job = Launcher::detect().ok().flatten().map(|job| job.local_world_size.unwrap_or(job.world_size));
    let ranks = segment.layout.ranks.max(job.unwrap_or(0));
    std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= ranks as usize)
}

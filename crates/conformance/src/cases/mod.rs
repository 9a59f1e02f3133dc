//! The cases, in groups.

mod arguments;
mod buffers;
mod completions;
mod contexts;
mod devices;
mod events;
mod graphs;
mod headers;
mod kernels;
mod lending;
mod lifetimes;
mod ordering;
mod owned;
mod pinned;
mod prefetch;
mod products;
mod programs;
mod signatures;
mod streams;
mod strided;
mod transfers;

use crate::rig::Rig;
use crate::verdict::Verdict;

pub(crate) type Check = fn(&Rig) -> Verdict;

/// Every case with its full name, the basic ones first.
pub(crate) fn all() -> impl Iterator<Item = (String, Check)> {
    let groups = [
        ("streams", streams::CASES),
        ("contexts", contexts::CASES),
        ("buffers", buffers::CASES),
        ("transfers", transfers::CASES),
        ("transfers::strided", strided::CASES),
        ("events", events::CASES),
        ("completions", completions::CASES),
        ("ordering", ordering::CASES),
        ("lifetimes", lifetimes::CASES),
        ("pinned", pinned::CASES),
        ("owned", owned::CASES),
        ("devices", devices::CASES),
        ("kernels", kernels::CASES),
        // Backends' tests know by the first word what a case needs, so all that compute start with `kernels`.
        ("kernels::programs", programs::CASES),
        ("kernels::headers", headers::CASES),
        ("kernels::arguments", arguments::CASES),
        ("kernels::signatures", signatures::CASES),
        ("lending", lending::CASES),
        ("prefetch", prefetch::CASES),
        ("graphs", graphs::CASES),
        ("graphs::strided", strided::in_graphs::CASES),
        ("kernels::products", products::CASES),
    ];
    groups.into_iter().flat_map(|(group, cases)| {
        cases.iter().map(move |&(name, check)| (format!("{group}::{name}"), check))
    })
}

//! Adding copies to a graph after its capture.

use std::collections::BTreeSet;
use std::ptr::{null, null_mut, with_exposed_provenance_mut as pointer};

use anyaccel_core::driver::{
    CaptureMark, DriverError, DriverResult, Failure, GraphEditor, InsertedCopy, RawGraph, RawStream,
};

use crate::calls::run;
use crate::graph::Graph;
use crate::{Gpu, Outcome, Vendor};

/// A place in a capture. What follows it is whatever comes to depend on `before` later on. A driver may leave out an edge
/// that others imply, so that includes what depends on it through `beside`.
struct Mark {
    /// The nodes that the stream's next work would depend on.
    before: Vec<usize>,
    /// Those that depend on any of them already, directly or not.
    beside: BTreeSet<usize>,
}

/// # Safety of the methods
/// The device is current, and the nodes and the graph are of one capture of its own.
impl<V: Vendor> Gpu<V> {
    /// The nodes that depend directly on any of `nodes`.
    unsafe fn dependents<'a>(&self, nodes: impl IntoIterator<Item = &'a usize>) -> Outcome<BTreeSet<usize>> {
        let mut all = BTreeSet::new();
        for &node in nodes {
            let mut count = 0;
            // SAFETY: passed on to the caller. The second call has room for `count`.
            unsafe {
                self.vendor.dependents(pointer(node), null_mut(), &mut count)?;
                let mut found = vec![null_mut(); count];
                if count > 0 {
                    self.vendor.dependents(pointer(node), found.as_mut_ptr(), &mut count)?;
                }
                all.extend(found.into_iter().map(<*mut V::Node>::expose_provenance));
            }
        }
        Ok(all)
    }

    /// Adds a node between a mark and the captured work that follows it, and gives it.
    unsafe fn insert(
        &self,
        source: *mut V::Graph,
        inserted: &[usize],
        mark: &Mark,
        copy: &InsertedCopy<'_>,
    ) -> Outcome<usize> {
        // SAFETY: passed on to the caller. Each new edge leads from earlier to later work, so no circle forms.
        unsafe {
            let mut after = self.dependents(mark.before.iter().chain(&mark.beside))?;
            after.retain(|node| !mark.beside.contains(node) && !inserted.contains(node));
            let before: Vec<_> = mark.before.iter().map(|&node| pointer(node)).collect();
            let node = self.vendor.add_copy(source, &before, copy.dst, copy.src, copy.bytes)?;
            for next in after {
                run!(self.calls.add_dependencies, source, &node, &pointer(next), 1)?;
            }
            Ok(node.expose_provenance())
        }
    }
}

// SAFETY: as for `DeviceDriver`. A mark only reads the graph, and a change reaches no executable that exists.
unsafe impl<V: Vendor> GraphEditor for Gpu<V> {
    unsafe fn mark(&self, stream: RawStream) -> DriverResult<Option<CaptureMark>> {
        let (mut status, mut nodes, mut count) = (0, null(), 0);
        // SAFETY: the caller vouches for the stream. The driver's array has `count` nodes until the stream's next call.
        self.enter(|calls| unsafe {
            run!(
                calls.capture_info,
                stream.as_ptr(),
                &mut status,
                null_mut(),
                null_mut(),
                &mut nodes,
                &mut count
            )?;
            let before: Vec<_> =
                (0..count).map(|index| nodes.add(index).read().expose_provenance()).collect();
            let (mut beside, mut next) = (BTreeSet::new(), self.dependents(&before)?);
            while !next.is_empty() {
                beside.extend(&next);
                next = &self.dependents(&next)? - &beside;
            }
            Ok((count > 0).then(|| CaptureMark::new(Mark { before, beside })))
        })
    }

    unsafe fn insert_copies(&self, graph: RawGraph, copies: &[InsertedCopy<'_>]) -> DriverResult {
        let marks: Option<Vec<&Mark>> = copies.iter().map(|copy| copy.at.downcast_ref()).collect();
        let marks = marks.ok_or_else(|| DriverError::new(Failure::Call, "a mark is another driver's"))?;
        // SAFETY: the graph is a box of ours, and no other call uses it.
        let graph = unsafe { &mut *graph.as_ptr::<Graph<V>>() };
        let mut inserted = graph.inserted.clone()?;
        // SAFETY: the caller vouches for the marks and the ranges.
        graph.inserted = self.enter(|_| unsafe {
            for (mark, copy) in marks.into_iter().zip(copies) {
                inserted.push(self.insert(graph.source, &inserted, mark, copy)?);
            }
            let changed = self.instantiate(graph.source)?;
            graph.replaced.push(std::mem::replace(&mut graph.executable, changed));
            Ok(inserted)
        });
        graph.inserted.as_ref().map(drop).map_err(DriverError::clone)
    }
}

//! Shares the kernels of a large program among several shared objects, which are compiled at once.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

/// GCC takes about five seconds for so much of split kernels, and a third of a second to read a program again.
const BYTES_IN_PART: usize = 128 << 10;
const MOST_PARTS: usize = 64;

/// Some of a program's kernels. Which they are does not depend on the machine.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub number: usize,
    count: usize,
}

impl Part {
    pub const WHOLE: Self = Self { number: 0, count: 1 };

    pub fn has(self, kernel: &str) -> bool {
        let mut hasher = DefaultHasher::new();
        kernel.hash(&mut hasher);
        hasher.finish() % self.count as u64 == self.number as u64
    }
}

/// How many parts are worth their cost, for a program that splitting makes longer by `bytes`.
pub(crate) fn count(bytes: usize) -> usize {
    (bytes / BYTES_IN_PART).clamp(1, MOST_PARTS)
}

/// Builds each part, on as many threads as there are cores.
pub(crate) fn build_all<Built: Send + Sync>(
    count: usize,
    build: impl Fn(Part) -> io::Result<Built> + Sync,
) -> io::Result<Vec<Built>> {
    let (results, next): (Vec<_>, _) = ((0..count).map(|_| OnceLock::new()).collect(), AtomicUsize::new(0));
    let work = || {
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            let Some(result) = results.get(number) else { break };
            result.get_or_init(|| build(Part { number, count }));
        }
    };
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(count) {
            // The others take the share of a thread that cannot start.
            let _ = thread::Builder::new().name("anyaccel-compiler".into()).spawn_scoped(scope, work);
        }
        work();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

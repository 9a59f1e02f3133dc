//! How much idle memory goes back to the driver before a heap grows.
//!
//! Giving all of it back would hold the least, but a step whose phases need different sizes would then call the
//! driver for ever. So a heap may hold a margin over the most that the program has needed, and the margin widens
//! when giving back proves to be in vain.

use rustc_hash::FxHashSet;

const LEAST_MARGIN: u64 = 16 << 20;
const MOST_REMEMBERED: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Budget {
    /// The most live bytes at any growth.
    need: u64,
    /// What `need` was when `extra` began.
    settled_need: u64,
    extra: u64,
    /// The growths for which memory was to go back: the size, and how many such the live bytes were.
    /// In a steady loop the same pair comes round again.
    seen: FxHashSet<(u64, u64)>,
}

/// A heap that is about to grow. All are bytes.
pub(super) struct Growth {
    pub(super) request: u64,
    pub(super) live: u64,
    pub(super) held: u64,
    pub(super) added: u64,
    /// The size of a page, if pages are mapped.
    pub(super) page: Option<u64>,
}

impl Budget {
    /// The bytes to give back first.
    pub(super) fn surplus(&mut self, &Growth { request, live, held, added, page }: &Growth) -> u64 {
        self.need = self.need.max(live + request);
        if self.need > self.settled_need + self.settled_need / 16 {
            (self.settled_need, self.extra) = (self.need, 0);
            self.seen.clear();
        }
        let over =
            |margin: u64| (held + added).saturating_sub(self.need + margin.max(LEAST_MARGIN) + self.extra);
        // Within the margin, a little of each growth is paid for with idle pages. More would slow a step whose
        // sizes keep changing, since the next one maps them again.
        let moved = page.map_or(0, |page| over(2 * page).min(added).min(self.need / 128 / page * page));
        let surplus = over((self.need / 4).max(2 * page.unwrap_or(0))).max(moved);
        if surplus == 0 {
            return 0;
        }
        if self.seen.len() == MOST_REMEMBERED {
            self.seen.clear();
        }
        if self.seen.insert((request, live / request)) {
            return surplus;
        }
        self.extra += added;
        0
    }
}

//! A table that only grows, for state that lives as long as its device or stream.

use std::sync::OnceLock;

/// Slots by small integer id. Reading takes no lock, and a value never moves.
///
/// Each layer keeps its per-device or per-stream state in a table of its own, so that lower layers
/// need not know about higher ones.
pub(crate) struct Table<T> {
    /// Bucket `n` holds the `2^n` ids from `2^n - 1`.
    buckets: [OnceLock<Box<[OnceLock<T>]>>; 33],
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Table<T> {
    pub(crate) const fn new() -> Self {
        Self { buckets: [const { OnceLock::new() }; 33] }
    }

    #[inline]
    pub(crate) fn get(&self, id: u32) -> Option<&T> {
        let (bucket, slot) = place(id);
        self.buckets[bucket].get()?[slot].get()
    }

    #[inline]
    pub(crate) fn get_or_init(&self, id: u32, make: impl FnOnce() -> T) -> &T {
        self.get(id).unwrap_or_else(|| self.init(id, make))
    }

    #[cold]
    fn init(&self, id: u32, make: impl FnOnce() -> T) -> &T {
        let (bucket, slot) = place(id);
        let slots = || (0..1usize << bucket).map(|_| OnceLock::new()).collect();
        self.buckets[bucket].get_or_init(slots)[slot].get_or_init(make)
    }

    #[inline]
    pub(crate) fn at(&self, id: u32) -> &T
    where
        T: Default,
    {
        self.get_or_init(id, T::default)
    }
}

#[inline]
fn place(id: u32) -> (usize, usize) {
    let number = u64::from(id) + 1;
    let bucket = number.ilog2();
    (bucket as usize, (number - (1 << bucket)) as usize)
}

/// A value that is made at most once, by a call that may fail and be tried again.
pub(crate) struct Lazy<T> {
    value: OnceLock<T>,
    making: parking_lot::Mutex<()>,
}

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), making: parking_lot::Mutex::new(()) }
    }
}

impl<T> Lazy<T> {
    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        self.value.get()
    }

    #[inline]
    pub(crate) fn get_or_try<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        self.get().map_or_else(|| self.make(make), Ok)
    }

    #[cold]
    fn make<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let _turn = self.making.lock();
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let value = make()?;
        Ok(self.value.get_or_init(|| value))
    }
}

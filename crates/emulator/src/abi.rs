//! What compiled code and the scheduler share. `include/cpu.h` has the same declarations.

/// Why a thread pauses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[repr(u32)]
#[allow(dead_code, reason = "compiled code makes the values")]
pub(crate) enum Reason {
    #[default]
    BlockBarrier,
    /// It waits for the lanes of its mask.
    WarpBarrier,
    /// It waits for those lanes of its mask that are in its own half of the warp.
    HalfWarpBarrier,
    GridBarrier,
    /// It waits for memory to change, and can go on at any time.
    Polling,
    /// It cannot go on. Its word is the address of a C string that says why.
    Trap,
}

/// A paused thread's request.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Wait {
    pub reason: Reason,
    pub thread: u32,
    pub lanes: u64,
    /// What it offers to the threads that it meets.
    pub word: u64,
    /// Lanes meet only in the same operation.
    pub operation: u32,
}

#[repr(C)]
pub(crate) struct Shared {
    pub index: [u32; 3],
    pub size: [u32; 3],
    pub grid: [u32; 3],
    /// The threads that a new fiber is to run.
    pub first: u32,
    pub end: u32,
    /// While no thread pauses, it goes on with the next block along x, up to this one.
    pub last_block: u32,
    pub pause: extern "C" fn(Reason, u32, u64, u64, u32),
    pub clock: extern "C" fn() -> i64,
    /// The block's dynamic shared memory.
    pub dynamic: *mut u8,
    pub dynamic_bytes: usize,
    /// The lanes that met.
    pub present: u64,
    /// The lanes that offered a word other than zero; after a block's barrier, how many threads did.
    pub count: u64,
    /// Each lane's word, or zero if it is not present.
    pub words: [u64; 64],
}

/// Runs threads of a kernel, given a pointer to each argument.
pub(crate) type Entry = unsafe extern "C" fn(*mut Shared, *const *const u8);

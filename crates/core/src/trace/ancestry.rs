//! Telling a trace of this run, which a parent, child or sibling wrote, from one of an earlier run.

/// Ids of a process and its ancestors, nearest first. Only Linux has any.
#[derive(Default)]
pub(super) struct Ancestry {
    pub(super) ids: Vec<u64>,
    /// How many of the ids are of this program. The shell that started it also started earlier runs.
    own: usize,
}

impl Ancestry {
    /// Whether the process that has the ids `other` and this one descend from the same start of either's program.
    pub(super) fn is_related_to(&self, other: &[u64]) -> bool {
        let is_my_ancestor = other.get(1).is_some_and(|process| self.ids.contains(process));
        is_my_ancestor || self.ids[..self.own].iter().any(|id| other.contains(id))
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn of_this_process() -> Self {
        Self::default()
    }

    /// The first id is shared by all forks of one start, even after their parent has ended. The second is the process's.
    #[cfg(target_os = "linux")]
    pub(super) fn of_this_process() -> Self {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

        const MOST_IDS: usize = 32;
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        // SAFETY: `AT_RANDOM` is zero or the address of 16 bytes that the kernel drew when the program started.
        let drawn = unsafe { (libc::getauxval(libc::AT_RANDOM) as *const [u8; 16]).as_ref() };
        let Some(drawn) = drawn else { return Self::default() };
        let mut ancestry = Self { ids: vec![hasher.hash_one(drawn)], own: 1 };
        let program_of = |process: &str| std::fs::read_link(format!("/proc/{process}/exe")).ok();
        let (mut process, ours) = ("self".to_owned(), program_of("self"));
        while ancestry.ids.len() < MOST_IDS
            && let Ok(status) = std::fs::read(format!("/proc/{process}/stat"))
        {
            // The name, in brackets, may hold anything. The parent is the 2nd field after it, and the start time the 20th.
            let status = String::from_utf8_lossy(&status);
            let fields: Vec<_> = status.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
            let (Some(parent), Some(started)) = (fields.get(1), fields.get(19)) else { break };
            let program = program_of(&process);
            ancestry.own +=
                usize::from(ancestry.own == ancestry.ids.len() && program.is_some() && program == ours);
            ancestry.ids.push(hasher.hash_one((status.split(' ').next(), started, program)));
            process = (*parent).to_owned();
        }
        ancestry
    }
}

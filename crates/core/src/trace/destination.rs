//! Which file a process traces into. It replaces the trace of an earlier run, and never one of this run.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use super::ancestry::Ancestry;
use crate::Rank;

/// How a trace starts. The ids of its writer's [`Ancestry`] follow, then a quote. Later runs read it, so another
/// form needs another version.
const OPENING: &str = r#"[{"ph":"M","name":"anyaccel_lineage","pid":0,"args":{"version":1,"ids":""#;
const LONGEST_OPENING: u64 = 4096;
/// Process ids repeat across containers and machines that share a folder.
const MOST_NAMES: u32 = 1000;

/// Opens this process's trace, and writes its opening record. A `rank` has a file of its own: `trace.rank3.json`.
pub(super) fn open(asked: &Path, rank: Option<Rank>) -> io::Result<File> {
    let usual = rank.map_or_else(|| asked.into(), |rank| tagged(asked, format!("rank{rank}")));
    let ancestry = Ancestry::of_this_process();
    if let Some(file) = claim(&usual, &ancestry)? {
        return Ok(file);
    }
    let process = std::process::id();
    for attempt in 1..=MOST_NAMES {
        let tag = if attempt == 1 { format!("pid{process}") } else { format!("pid{process}-{attempt}") };
        let own = tagged(&usual, tag);
        if let Some(file) = claim(&own, &ancestry)? {
            tracing::warn!("ANYACCEL_TRACE: {usual:?} is another process's, so this one writes {own:?}");
            return Ok(file);
        }
    }
    Err(io::Error::other(format!("other processes have it, and {MOST_NAMES} names beside it")))
}

fn tagged(path: &Path, tag: String) -> PathBuf {
    let mut extension = OsString::from(tag + ".");
    extension.push(path.extension().unwrap_or("json".as_ref()));
    path.with_extension(extension)
}

/// `None` if another process is writing the file, or a relative has written it.
fn claim(path: &Path, ancestry: &Ancestry) -> io::Result<Option<File>> {
    let Some(mut file) = open_alone(path)? else { return Ok(None) };
    if file.metadata()?.is_file() {
        if writer_of(path).is_some_and(|writer| ancestry.is_related_to(&writer)) {
            return Ok(None);
        }
        file.set_len(0)?;
    }
    let ids: Vec<_> = ancestry.ids.iter().map(|id| format!("{id:x}")).collect();
    file.write_all(format!("{OPENING}{}\"}}}},\n", ids.join(" ")).as_bytes())?;
    Ok(Some(file))
}

fn writer_of(path: &Path) -> Option<Vec<u64>> {
    let line = BufReader::new(File::open(path).ok()?.take(LONGEST_OPENING)).lines().next()?.ok()?;
    let (ids, _) = line.strip_prefix(OPENING)?.split_once('"')?;
    ids.split(' ').map(|id| u64::from_str_radix(id, 16).ok()).collect()
}

/// Opens a file as it is, and keeps other tracers out until the process ends. `None` if one has it.
fn open_alone(path: &Path) -> io::Result<Option<File>> {
    let mut options = File::options();
    options.write(true).create(true).truncate(false);
    cfg_if::cfg_if! {
        if #[cfg(windows)] {
            const FILE_SHARE_READ: u32 = 1;
            const ERROR_SHARING_VIOLATION: i32 = 32;
            match std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, FILE_SHARE_READ).open(path) {
                Err(error) if error.raw_os_error() == Some(ERROR_SHARING_VIOLATION) => Ok(None),
                opened => opened.map(Some),
            }
        } else {
            let file = options.open(path)?;
            // A pipe or a device has no name beside it to turn to, and some file systems have no locks.
            let is_taken = file.metadata()?.is_file()
                // SAFETY: the descriptor is open.
                && unsafe { libc::flock(std::os::fd::AsRawFd::as_raw_fd(&file), libc::LOCK_EX | libc::LOCK_NB) } != 0
                && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
            Ok((!is_taken).then_some(file))
        }
    }
}

//! Compiled code on disk. Whatever goes wrong here costs a compilation and no more.
//!
//! The key covers the files in which a vendor's compiler may be, which are found without loading it. An entry also holds a
//! digest of the headers that the compiler says it read by itself. NVRTC says so only in an undocumented listing, and
//! without that nothing is cached.

use std::fs::{self, File};
use std::hash::Hash;
use std::io::{self, Read, Write};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use etcetera::BaseStrategy;
use fs4::{FileExt, TryLockError};
use siphasher::sip128::{Hasher128, SipHasher24};
use tempfile::NamedTempFile;

use crate::Settings;
use crate::driver::{CONSTANTS_APART, Compiled, Compiler, DriverResult, Source, portable_headers, stamp};

/// The format's version is in the folder's name, so that two versions do not evict each other's entries.
const FOLDER: &str = "kernels-v3";
/// How long another process may take to compile before it is assumed to be stuck.
const PATIENCE: Duration = Duration::from_secs(120);
/// How far a file's time can be from the moment at which it was written.
const COARSEST_TIME: Duration = Duration::from_secs(2);

pub(super) fn digest(value: impl Hash) -> u128 {
    let mut hasher = SipHasher24::new();
    value.hash(&mut hasher);
    hasher.finish128().as_u128()
}

/// Takes the code from the cache, or else compiles it. Of several processes that want the same, one compiles.
pub fn compile(compiler: &dyn Compiler, source: &Source, settings: &Settings) -> DriverResult<Compiled> {
    let reads_files = |flag: &String| {
        ["-I", "-include", "--include", "--pre-include"].iter().any(|start| flag.starts_with(start))
    };
    let is_known = source.include_dirs.is_empty() && !source.flags.iter().any(reads_files);
    let Some(folder) = is_known.then(|| folder(settings)).flatten() else { return compiler.compile(source) };
    let ours: Vec<_> = portable_headers().collect();
    let key = digest((env!("CARGO_PKG_VERSION"), ours, CONSTANTS_APART, compiler.identity(), source));
    let path = folder.join(format!("{key:032x}"));
    if let Some(compiled) = read(&path, key) {
        return Ok(compiled);
    }
    let _turn = take_turn(&path.with_extension("lock"));
    if let Some(compiled) = read(&path, key) {
        return Ok(compiled);
    }
    let (start, compiled) = (SystemTime::now(), compiler.compile(source)?);
    if compiled.headers.iter().flatten().any(|header| may_have_changed(header, start)) {
        return Ok(compiled);
    }
    if let Err(cause) =
        write(&path, key, &compiled).and_then(|()| evict(&folder, settings.kernel_cache_limit))
    {
        tracing::debug!("compiled kernels are not kept in {folder:?}: {cause}");
    }
    Ok(compiled)
}

/// A folder of this user's own within the chosen one, so that neither loading nor evicting meets other files.
fn folder(settings: &Settings) -> Option<PathBuf> {
    let usual = || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("anyaccel"));
    let parent = settings.kernel_cache_dir.clone().or_else(usual);
    let parent = parent.filter(|_| settings.kernel_cache && settings.kernel_cache_limit > 0)?;
    fs::create_dir_all(&parent).ok()?;
    // On Windows it inherits the permissions of its parent, which by default is the user's own.
    let (name, builder) = (FOLDER, &mut fs::DirBuilder::new());
    #[cfg(unix)]
    let (name, builder) = (format!("{name}-{}", rustix::process::geteuid().as_raw()), builder.mode(0o700));
    let folder = parent.join(name);
    builder.recursive(true).create(&folder).ok()?;
    let metadata = fs::symlink_metadata(&folder).ok()?;
    if !metadata.is_dir() || !is_private(&metadata) {
        tracing::warn!(
            "compiled kernels are not kept in {folder:?}, which is not a folder that only this user can write"
        );
        return None;
    }
    Some(folder)
}

#[cfg(unix)]
fn is_private(metadata: &fs::Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o022 == 0
}

#[cfg(not(unix))]
fn is_private(_: &fs::Metadata) -> bool {
    true
}

/// An entry is a checksum, which also covers its key, and then the code with the state of its files.
fn read(path: &Path, key: u128) -> Option<Compiled> {
    let (mut file, mut bytes) = (File::open(path).ok()?, Vec::new());
    file.metadata().ok().filter(is_private)?;
    file.read_to_end(&mut bytes).ok()?;
    let (checksum, fields) = bytes.split_first_chunk()?;
    if u128::from_le_bytes(*checksum) != digest((key, fields)) {
        return None;
    }
    let (image, symbols, kernels, inputs, headers, has_variables, state) =
        postcard::from_bytes(fields).ok()?;
    let compiled = Compiled { image, symbols, kernels, inputs, headers, has_variables };
    // The time of the last use decides what is evicted.
    let _ = file.set_modified(SystemTime::now());
    (state_of_files(&compiled)? == state).then_some(compiled)
}

fn write(path: &Path, key: u128, compiled: &Compiled) -> io::Result<()> {
    let Compiled { image, symbols, kernels, inputs, headers, has_variables } = compiled;
    let state = state_of_files(compiled).ok_or_else(|| io::Error::other("their headers are not known"))?;
    let fields = (image, symbols, kernels, inputs, headers, has_variables, state);
    let fields = postcard::to_stdvec(&fields).map_err(io::Error::other)?;
    // A reader sees a whole entry or none.
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(&digest((key, &fields)).to_le_bytes())?;
    file.write_all(&fields)?;
    Ok(file.persist(path).map(drop)?)
}

/// Covers the contents of the headers, and the stamps of the compiler's large files.
fn state_of_files(compiled: &Compiled) -> Option<u128> {
    let mut hasher = SipHasher24::new();
    compiled.inputs.iter().for_each(|path| stamp(path).hash(&mut hasher));
    for header in compiled.headers.as_ref()? {
        // A relative path would mean another file in another process.
        let is_readable = header.is_absolute() && header.is_file();
        is_readable.then(|| fs::read(header).ok())??.hash(&mut hasher);
    }
    Some(hasher.finish128().as_u128())
}

/// Whether a header was written so near to a compilation that the compiler may have read something else.
fn may_have_changed(header: &Path, start: SystemTime) -> bool {
    let written = header.metadata().and_then(|metadata| metadata.modified());
    written.is_ok_and(|written| (start - COARSEST_TIME..SystemTime::now() + COARSEST_TIME).contains(&written))
}

/// Removes the entries that were used longest ago, until the rest fit.
fn evict(folder: &Path, limit: u64) -> io::Result<()> {
    let describe = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let mut files: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(describe).collect();
    files.sort();
    let mut kept = 0;
    for (_, len, path) in files.into_iter().rev() {
        if kept + len <= limit {
            kept += len;
        } else {
            // Another process may have been quicker.
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

/// Waits for the right to compile one entry. The system takes it from a process that dies.
///
/// The file is removed with the result, and opened anew for each try, so a forked child that shares it holds nobody up.
fn take_turn(path: &Path) -> Option<NamedTempFile> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        let file = File::create(path).ok()?;
        match FileExt::try_lock(&file) {
            Ok(()) => {
                return Some(NamedTempFile::from_parts(file, tempfile::TempPath::try_from_path(path).ok()?));
            }
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(5)),
            Err(_) => break,
        }
    }
    None
}

#[cfg(test)]
mod tests;

//! Writing a file whole, or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyaccel_core::Result;
use fs4::{FileExt, TryLockError};
use same_file::Handle;

use super::cannot;

/// Writes a small file, such as a `config.json`, as safely as [`Writer::replace`](super::Writer::replace) does.
pub fn replace_file(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
    let mut partial = Partial::claim(path.as_ref())?;
    partial.write(contents.as_ref())?;
    partial.commit()
}

/// A file on its way to `path`. Its name is fixed, so killed writers do not fill the disk, and its lock keeps a second
/// writer out. If it is dropped, it is deleted.
pub(super) struct Partial<'a> {
    path: &'a Path,
    /// `None` once it has been renamed.
    name: Option<PathBuf>,
    file: Handle,
}

impl<'a> Partial<'a> {
    pub(super) fn claim(path: &'a Path) -> Result<Self> {
        let mut name =
            path.file_name().ok_or_else(|| cannot("write", path, "it is not a file's name"))?.to_owned();
        name.push(".partial");
        let name = path.with_file_name(name);
        let file = lock(&name).map_err(|cause| cannot("write", path, cause))?;
        // A private file's new contents are private from the start. After a kill, its owner must be able to try again.
        #[cfg(unix)]
        if let Ok(old) = fs::metadata(path) {
            use std::os::unix::fs::PermissionsExt;
            let _ =
                file.as_file().set_permissions(PermissionsExt::from_mode(old.permissions().mode() | 0o600));
        }
        Ok(Self { path, name: Some(name), file })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.as_file_mut().write_all(bytes).map_err(|cause| cannot("write", self.path, cause))
    }

    pub(super) fn commit(mut self) -> Result<()> {
        let failed = |cause| cannot("write", self.path, cause);
        self.file.as_file().sync_all().map_err(failed)?;
        if let Ok(old) = fs::metadata(self.path) {
            // A private file stays private, on a file system that has permissions.
            let _ = self.file.as_file().set_permissions(old.permissions());
        }
        if let Some(name) = &self.name {
            fs::rename(name, self.path).map_err(failed)?;
        }
        self.name = None;
        // This keeps renames in order across a power cut, where the system lets a folder be opened.
        let _ = File::open(self.path.with_file_name(".")).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        let _ = self.name.as_ref().map(fs::remove_file);
        // A child that another thread has just forked would otherwise hold the lock for a moment.
        let _ = FileExt::unlock(self.file.as_file());
    }
}

/// Gives the file `name`, empty and locked.
fn lock(name: &Path) -> io::Result<Handle> {
    let busy = || io::Error::other("another writer is saving it");
    // A folder from elsewhere could have a link here, to a file that would then be emptied.
    if name.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other(format!("{name:?} is in the way, and is not a regular file")));
    }
    let file =
        Handle::from_file(File::options().read(true).write(true).create(true).truncate(false).open(name)?)?;
    match FileExt::try_lock(file.as_file()) {
        Err(TryLockError::WouldBlock) => return Err(busy()),
        Err(TryLockError::Error(cause)) => {
            return Err(io::Error::other(format!("cannot lock {name:?}: {cause}")));
        }
        Ok(()) => {}
    }
    // Another writer may have committed the very file that was opened, before it gave up the lock.
    if !Handle::from_path(name).is_ok_and(|named| named == file) {
        return Err(busy());
    }
    file.as_file().set_len(0).map(|()| file)
}

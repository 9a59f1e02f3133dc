//! A temporary folder that only this user can enter.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::{env, fs, io};

/// Removed, with its contents, when dropped.
pub(crate) struct Scratch(PathBuf);

impl Scratch {
    pub fn new() -> io::Result<Self> {
        let parent = std::path::absolute(
            Some(env::temp_dir()).filter(|path| path != Path::new("")).unwrap_or("/tmp".into()),
        )?;
        let mut pattern = parent.join("anyaccel-XXXXXX\0").into_os_string().into_vec();
        // SAFETY: the pattern is a C string, which the call changes in place.
        if unsafe { libc::mkdtemp(pattern.as_mut_ptr().cast()) }.is_null() {
            let cause = io::Error::last_os_error();
            return Err(io::Error::other(format!("cannot make a folder in {parent:?}: {cause}; set TMPDIR")));
        }
        pattern.pop();
        Ok(Self(OsString::from_vec(pattern).into()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Writes a file within the folder, and gives its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> io::Result<PathBuf> {
        if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(io::Error::other(format!("{name:?} is not a plain relative path")));
        }
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&self.0))?;
        fs::write(&path, contents).map(|()| path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What is left is in the system's temporary folder.
        let _ = fs::remove_dir_all(&self.0);
    }
}

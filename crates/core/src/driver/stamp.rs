//! Telling that a file has changed, without reading it.

use std::path::Path;

/// The real path, size and time of a file or folder, as a line. One that is missing has a stamp too.
pub(crate) fn stamp(path: &Path) -> String {
    let facts = path.metadata().ok().map(|metadata| (metadata.len(), metadata.modified().ok()));
    format!("{:?} {facts:?}\n", path.canonicalize().ok())
}

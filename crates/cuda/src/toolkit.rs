//! Finding the toolkit's headers that go with an NVRTC.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyaccel_core::driver::standard_headers;
use tempfile::TempDir;

/// One of these is in each folder of the toolkit's headers.
pub(crate) const MARKS: [&str; 4] = ["cuda_fp16.h", "crt/mma.h", "nv/target", "cub/cub.cuh"];

/// Every folder that may hold headers for the library at `nvrtc`, whether or not it exists.
pub(crate) fn candidates(nvrtc: &Path) -> Vec<PathBuf> {
    // A link, as in conda's `lib`, may lead into another tree, and either may have the headers.
    let files = nvrtc.canonicalize().into_iter().chain([nvrtc.into()]);
    let mut folders = Vec::new();
    for file in files.filter(|file| file.is_absolute()) {
        let mut above = file.ancestors().skip(2);
        let (Some(root), outer) = (above.next(), above.next()) else { continue };
        // The toolkit, conda, and pip from CUDA 13.
        folders.push(root.join("include"));
        let targets = fs::read_dir(root.join("targets")).into_iter().flatten().flatten();
        folders.extend(targets.map(|target| target.path().join("include")));
        let Some(outer) = outer else { continue };
        if root.ends_with("cuda_nvrtc") {
            // pip, up to CUDA 12.
            folders.extend(
                ["cuda_runtime", "cuda_cccl", "cuda_nvcc"].map(|name| outer.join(name).join("include")),
            );
        } else if root.ends_with("lib") || root.ends_with("bin") {
            // Debian's `lib/x86_64-linux-gnu`, and Windows's `bin/x64`.
            folders.push(outer.join("include"));
        }
    }
    let mut all: Vec<PathBuf> = Vec::new();
    for folder in folders.into_iter().flat_map(|folder| [folder.join("cccl"), folder]) {
        all.extend((!all.contains(&folder)).then_some(folder));
    }
    all
}

/// Writes those of our headers that have no extension, such as `tuple`, into a temporary folder.
///
/// A header in memory comes before all others, and CUDA 12's own library includes its `"tuple"` by that name alone.
pub(crate) fn bare_headers() -> io::Result<TempDir> {
    let folder = TempDir::with_prefix("anyaccel-headers-")?;
    for (name, text) in standard_headers().filter(|header| is_bare(header.0)) {
        fs::write(folder.path().join(name), text)?;
    }
    Ok(folder)
}

pub(crate) fn is_bare(header: &str) -> bool {
    !header.contains('.')
}

pub(crate) fn has_headers(folder: &Path) -> bool {
    MARKS.iter().any(|mark| folder.join(mark).is_file())
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn headers_are_found_in_each_kind_of_installation() {
        let layouts: [(&str, &[(&str, &str)]); 5] = [
            ("cuda/lib64", &[("cuda/include/cccl", "nv/target"), ("cuda/include", "cuda_fp16.h")]),
            ("env/lib", &[("env/targets/x86_64-linux/include", "cuda_fp16.h")]),
            ("usr/lib/x86_64-linux-gnu", &[("usr/include", "cuda_fp16.h")]),
            ("nvidia/cu13/lib", &[("nvidia/cu13/include", "cuda_fp16.h")]),
            (
                "nvidia/cuda_nvrtc/lib",
                &[("nvidia/cuda_runtime/include", "cuda_fp16.h"), ("nvidia/cuda_nvcc/include", "crt/mma.h")],
            ),
        ];
        for (libraries, headers) in layouts {
            let scratch = tempfile::tempdir().unwrap();
            let root = scratch.path().canonicalize().unwrap();
            for (folder, file) in
                headers.iter().chain([&(libraries, "libnvrtc.so"), &("include", "cuda_fp16.h")])
            {
                let path = root.join(folder).join(file);
                fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, "")).unwrap();
            }
            let mut found = candidates(&root.join(libraries).join("libnvrtc.so"));
            found.retain(|folder| has_headers(folder));
            assert_eq!(found, headers.iter().map(|header| root.join(header.0)).collect::<Vec<_>>());
        }
    }
}

//! A sysfs that a test fills. Its parent process and each child make the same one.

use std::fs;
use std::path::{Path, PathBuf};

pub struct Sysfs(pub PathBuf);

impl Sysfs {
    pub fn new(test: &str) -> Self {
        Self(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("sysfs-{test}")))
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Adds the card on `bus` below `bridges`, and gives its folder.
    pub fn card(&self, bridges: &str, bus: u32, numa_node: i32, cores: &str) -> String {
        let address = format!("0000:{bus:02x}:00.0");
        let (folder, links) = (format!("devices/{bridges}/{address}"), self.0.join("bus/pci/devices"));
        self.write(&format!("{folder}/numa_node"), format!("{numa_node}\n"));
        self.write(&format!("{folder}/local_cpulist"), format!("{cores}\n"));
        fs::create_dir_all(&links).unwrap();
        if !links.join(&address).exists() {
            std::os::unix::fs::symlink(format!("../../../{folder}"), links.join(address)).unwrap();
        }
        folder
    }
}

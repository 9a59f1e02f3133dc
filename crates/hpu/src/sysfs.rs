//! What the kernel driver says about each card. Files are only read: reset switches lie beside them.

use std::fs;
use std::path::Path;

use crate::ModuleId;

pub(crate) const PCI_VENDOR: u16 = 0x1da3;

/// A card that the kernel driver has taken.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Node {
    pub(crate) module: ModuleId,
    pub(crate) pci_address: Option<String>,
    /// Such as `GAUDI2`.
    pub(crate) model: Option<String>,
    /// The driver's word for its state, unless that is `operational`.
    pub(crate) trouble: Option<String>,
    /// Whether its device file exists. A container sees every card in sysfs, and only its own in `/dev`.
    pub(crate) reachable: bool,
}

/// The cards, given where sysfs is mounted. `dev` lies beside it.
pub(crate) fn nodes(sysfs: &Path) -> Vec<Node> {
    let entries = fs::read_dir(sysfs.join("class/accel")).into_iter().flatten().flatten();
    let node = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        // `accel_controlD0` is a second door to the same card.
        name.strip_prefix("accel")?.parse::<u32>().ok()?;
        let read =
            |file| Some(fs::read_to_string(entry.path().join("device").join(file)).ok()?.trim().to_owned());
        read("vendor").filter(|vendor| *vendor == format!("{PCI_VENDOR:#06x}"))?;
        Some(Node {
            module: ModuleId::new(read("module_id")?.parse().ok()?),
            pci_address: read("pci_addr"),
            model: read("device_type"),
            trouble: read("status").filter(|status| !status.eq_ignore_ascii_case("operational")),
            reachable: sysfs.join("../dev/accel").join(&name).exists(),
        })
    };
    let mut nodes: Vec<_> = entries.filter_map(node).collect();
    nodes.sort_by_key(|node| node.module);
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_known_by_module_and_not_by_accel_index() {
        let root = tempfile::tempdir().unwrap();
        for (name, vendor, module, status) in [
            ("accel4", "0x1da3", "3", "Operational"),
            ("accel_controlD4", "0x1da3", "3", "Operational"),
            ("accel6", "0x1da3", "2", "In reset"),
            ("accel7", "0x8086", "0", "Operational"),
        ] {
            let folder = root.path().join("sys/class/accel").join(name).join("device");
            fs::create_dir_all(&folder).unwrap();
            for (file, text) in
                [("vendor", vendor), ("module_id", module), ("status", status), ("pci_addr", name)]
            {
                fs::write(folder.join(file), format!("{text}\n")).unwrap();
            }
        }
        fs::create_dir_all(root.path().join("dev/accel/accel4")).unwrap();

        let found = nodes(&root.path().join("sys"));
        let facts: Vec<_> = found
            .iter()
            .map(|node| {
                (node.module.get(), node.pci_address.as_deref(), node.trouble.as_deref(), node.reachable)
            })
            .collect();
        assert_eq!(facts, [(2, Some("accel6"), Some("In reset"), false), (3, Some("accel4"), None, true)]);
    }
}

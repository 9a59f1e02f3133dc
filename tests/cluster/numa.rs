//! Staging threads keep to their card's cores.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyaccel::{Buffer, DeviceManager};
use anyaccel_harness::Sim;

use crate::sysfs::Sysfs;

fn cores_of(thread: &Path) -> Option<String> {
    let status = fs::read_to_string(thread.join("status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).map(|list| list.trim().into())
}

/// Uploads to a card until its helpers, which may come too late for one copy, are on `cores`.
fn helpers_move_to(card: u32, cores: &str) -> bool {
    let (device, data) = (anyaccel::manager().unwrap().device(card).unwrap(), vec![7u8; 8 << 20]);
    let is_helper = |thread: &Path| {
        fs::read_to_string(thread.join("comm")).is_ok_and(|name| name.trim() == "anyaccel-copy")
    };
    (0..200).any(|_| {
        Buffer::from_slice(&data, device).unwrap();
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten().map(|thread| thread.path());
        let found: BTreeSet<_> =
            threads.filter(|thread| is_helper(thread)).filter_map(|thread| cores_of(&thread)).collect();
        found == [cores.to_owned()].into()
    })
}

#[test]
fn helpers_follow_the_card_within_the_cores_that_the_process_has() {
    let own = || cores_of(Path::new("/proc/thread-self")).unwrap();
    let allowed = own();
    let last = allowed.rsplit([',', '-']).next().unwrap();
    let sysfs = Sysfs::new("numa");
    sysfs.card("pci0000:10", 0x1a, 0, &format!("{last},8000"));
    sysfs.card("pci0000:80", 0x1b, 1, "8000");
    Sim::cuda().devices(2).env("ANYACCEL_SYSFS", &sysfs.0).env("ANYACCEL_COPY_THREADS", "3").run(|_| {
        assert!(helpers_move_to(0, last));
        assert!(helpers_move_to(1, &allowed));
        assert_eq!(own(), allowed);
    });
}

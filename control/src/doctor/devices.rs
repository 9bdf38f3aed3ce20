//! Block devices that hold replicas, and whether they can zero themselves.

use std::path::Path;

use super::{Check, Finding, Machine, Needs};

const DEVICE: Check = Check("device");

pub(super) fn examine(machine: &Machine, needs: &Needs<'_>) -> Vec<Finding> {
    let paths = needs.config.replicas.iter().flat_map(|replica| replica.devices.values());
    let examine = |path: &Path| {
        match (zeroing_bytes(machine, path), path.display()) {
        (None, path) => DEVICE.warning(
            format!("{path}: sysfs knows no such block device"),
            "name one that `lsblk -p` lists",
        ),
        (Some(0), path) => DEVICE.warning(
            format!(
                "{path} has no Write Zeroes command, so trimming data writes zeros over it, which is \
                 slow and frees nothing"
            ),
            "if the volume is often trimmed, keep it in a file on that disk instead",
        ),
        (Some(_), path) => DEVICE.ok(format!("{path} can zero itself")),
    }
    };
    paths.map(|path| examine(path)).collect()
}

/// The most that one command zeroes. A partition has its disk's queue.
fn zeroing_bytes(machine: &Machine, path: &Path) -> Option<u64> {
    let name = machine.target_name(path)?;
    ["queue", "../queue"].iter().find_map(|queue| {
        machine.number(&format!("/sys/class/block/{name}/{queue}/write_zeroes_max_bytes"))
    })
}

//! Locked memory, huge pages, io_uring and /dev/shm.

use tercet_store::StoreKind;

use super::{Check, Finding, Machine, Needs};
use crate::config::Size;

const CAP_IPC_LOCK: u32 = 14;
const CAP_SYS_ADMIN: u32 = 21;
/// The first to have the plain read and write operations.
const URING_KERNEL_MIN: [u32; 2] = [5, 6];

pub(super) fn examine(machine: &Machine, needs: &Needs<'_>) -> Vec<Finding> {
    [memlock, hugepages, io_uring, notes].iter().map(|examine| examine(machine, needs)).collect()
}

fn memlock(machine: &Machine, needs: &Needs<'_>) -> Finding {
    let check = Check("memlock");
    let fix = "`ulimit -l unlimited`, or LimitMEMLOCK=infinity as in tercet's units";
    let wanted = Size(needs.locked_bytes());
    let limit =
        match machine.field("/proc/self/limits", "Max locked memory").map(|text| text.parse()) {
            None => return check.warning("/proc/self/limits cannot be read", "mount /proc"),
            Some(Err(_)) => return check.ok("it is unlimited"),
            Some(Ok(limit)) => Size(limit),
        };
    // Queues are locked as well, so the pools must leave room.
    if limit.0 > wanted.0 {
        check.ok(format!("the limit is {limit}, and the pools need {wanted}"))
    } else if machine.has_capability(CAP_IPC_LOCK) {
        check.ok(format!(
            "the limit of {limit} binds only users without CAP_IPC_LOCK, unlike this one"
        ))
    } else if needs.uses_rdma() {
        check.error(format!("the limit is {limit}, and RDMA must lock over {wanted}"), fix)
    } else {
        let found = format!(
            "the limit is {limit}; RDMA and io_uring's registered buffers need over {wanted}"
        );
        check.warning(found, fix)
    }
}

fn hugepages(machine: &Machine, needs: &Needs<'_>) -> Finding {
    let check = Check("hugepages");
    let field = |label| machine.field("/proc/meminfo", label)?.parse::<u64>().ok();
    let transparent = machine.read("/sys/kernel/mm/transparent_hugepage/enabled");
    let fallback = match transparent {
        Some(modes) if !modes.contains("[never]") => "transparent ones",
        _ => "small pages",
    };
    let Some(page_kib) = field("Hugepagesize:").filter(|&kib| kib > 0) else {
        let found = format!("this kernel reserves none, so pools use {fallback}");
        return check.warning(found, "use a kernel with CONFIG_HUGETLBFS");
    };
    let [total, free, promised] = ["HugePages_Total:", "HugePages_Free:", "HugePages_Rsvd:"]
        .map(|label| field(label).unwrap_or(0));
    let (page, free) = (Size(page_kib << 10), free.saturating_sub(promised));
    let pools = needs.pools().into_iter().filter(|&bytes| bytes >= page.0);
    let wanted = pools.map(|bytes| bytes.div_ceil(page.0)).fold(0, u64::saturating_add);
    if wanted == 0 {
        return check
            .ok(format!("pages of {page} are larger than the pools, which use {fallback}"));
    }
    let found = format!("{free} of {total} pages of {page} are free, and the pools need {wanted}");
    // A process that runs has taken its own.
    match wanted.saturating_sub(if needs.is_running { total } else { free }) {
        0 if needs.is_running => check.ok(found + ", which it may have taken already"),
        0 => check.ok(found),
        missing => {
            let fix =
                format!("`sysctl vm.nr_hugepages={}`, and then start tercet", total + missing);
            check.warning(format!("{found}, so they use {fallback}"), fix)
        }
    }
}

fn io_uring(machine: &Machine, needs: &Needs<'_>) -> Finding {
    let check = Check("io_uring");
    let Some(error) = &machine.uring_error else { return check.ok("this process can open a ring") };
    let release = machine.read("/proc/sys/kernel/osrelease").unwrap_or_default();
    let version: Vec<u32> = release.split(['.', '-']).take(2).flat_map(str::parse).collect();
    let (cause, fix) = match machine.number("/proc/sys/kernel/io_uring_disabled") {
        Some(2) => ("kernel.io_uring_disabled is 2".into(), "`sysctl kernel.io_uring_disabled=0`"),
        Some(1) if !is_in_uring_group(machine) => (
            "kernel.io_uring_disabled is 1, and this user is not in kernel.io_uring_group".into(),
            "set kernel.io_uring_group to the group that tercet runs as",
        ),
        None if version.len() == 2 && version[..] < URING_KERNEL_MIN[..] => {
            (format!("Linux {release} is too old"), "use Linux 5.6 or later")
        }
        _ if machine.field("/proc/self/status", "Seccomp:").as_deref() == Some("2") => (
            format!("{error}, under a seccomp filter"),
            "allow io_uring_setup, io_uring_enter and io_uring_register",
        ),
        _ => (
            format!("no ring can be opened: {error}"),
            "use a kernel with io_uring, and a security policy that allows it",
        ),
    };
    if needs.config.store.0 == StoreKind::Uring && needs.images > 0 {
        check.error(cause + ", and `store` is \"uring\"", fix)
    } else {
        check.warning(cause + ", so images on disks get the slower store `threads`", fix)
    }
}

fn is_in_uring_group(machine: &Machine) -> bool {
    let group = machine.read("/proc/sys/kernel/io_uring_group");
    let status = machine.read("/proc/self/status").unwrap_or_default();
    let lines =
        status.lines().filter(|line| line.starts_with("Gid:") || line.starts_with("Groups:"));
    machine.has_capability(CAP_SYS_ADMIN)
        || lines.flat_map(str::split_whitespace).any(|word| Some(word) == group.as_deref())
}

fn notes(machine: &Machine, _: &Needs<'_>) -> Finding {
    let check = Check("shm");
    match machine.may_use("/dev/shm") {
        Ok(()) => check.ok("a replica can note its progress in /dev/shm"),
        Err(cause) => check.warning(
            format!("/dev/shm: {cause}, so a replica that is killed counts as having lost power"),
            "mount a tmpfs there, with mode 1777",
        ),
    }
}

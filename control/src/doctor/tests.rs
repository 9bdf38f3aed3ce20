//! Hosts that this machine is not, as trees of files.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Finding, Level, Machine, Needs, examine_machine};
use crate::config::Config;

const TCP_REPLICA: &str = "cores = [3]\n[[replica]]\nlisten = 'tcp:192.0.2.1:7400'";

/// Two sockets and a RoCE card. `PORT` stands for the directory of its first port.
const TUNED: &[(&str, &str)] = &[
    ("dev/infiniband/rdma_cm", ""),
    ("dev/infiniband/uverbs0", ""),
    ("dev/shm/other", ""),
    ("etc/libibverbs.d/mlx5.driver", "driver mlx5"),
    (
        "proc/meminfo",
        "HugePages_Total: 22\nHugePages_Free: 22\nHugePages_Rsvd: 0\nHugepagesize: 2048 kB",
    ),
    ("proc/self/cgroup", "0::/system.slice/tercet.service"),
    (
        "proc/self/limits",
        "Max locked memory         unlimited            unlimited            bytes",
    ),
    (
        "proc/self/status",
        "Gid:\t7\t7\t7\t7\nCapEff:\t0000000000000000\nSeccomp:\t0\nCpus_allowed_list:\t0-7",
    ),
    ("proc/sys/kernel/osrelease", "6.1.0-18-amd64"),
    ("sys/class/infiniband/mlx5_0/device/numa_node", "0"),
    ("sys/class/infiniband/mlx5_0/node_type", "1: CA"),
    ("PORT/gid_attrs/ndevs/0", "eth2"),
    ("PORT/gid_attrs/ndevs/3", "eth2"),
    ("PORT/gid_attrs/types/0", "IB/RoCE v1"),
    ("PORT/gid_attrs/types/3", "RoCE v2"),
    ("PORT/gids/0", "fe80:0000:0000:0000:48da:cbff:fed7:71ce"),
    ("PORT/gids/3", "0000:0000:0000:0000:0000:ffff:c000:0201"),
    ("PORT/gids/4", "0000:0000:0000:0000:0000:0000:0000:0000"),
    ("PORT/link_layer", "Ethernet"),
    ("PORT/phys_state", "5: LinkUp"),
    ("PORT/rate", "100 Gb/sec (4X EDR)"),
    ("PORT/state", "4: ACTIVE"),
    ("sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_0"),
    ("sys/class/net/eth2/mtu", "4200"),
    ("sys/devices/system/cpu/cpu3/cpufreq/scaling_governor", "performance"),
    ("sys/devices/system/cpu/isolated", "2-3"),
    ("sys/devices/system/cpu/online", "0-7"),
    ("sys/devices/system/node/node0/cpulist", "0-3"),
    ("sys/devices/system/node/node1/cpulist", "4-7"),
    ("sys/fs/cgroup/system.slice/tercet.service/cpu.max", "max 100000"),
];
const GONE: &str = "\0";

struct Tree(PathBuf);

impl Drop for Tree {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

/// Stands for a ring that fails to open.
const NO_URING: (&str, &str) = ("uring-error", "Operation not permitted");

fn examine(config: &str, changes: &[(&str, &str)]) -> Vec<Finding> {
    static TREES: AtomicU32 = AtomicU32::new(0);
    let name = format!("doctor-{}-{}", std::process::id(), TREES.fetch_add(1, Ordering::Relaxed));
    let tree = Tree(std::env::temp_dir().join(name));
    for &(name, text) in TUNED.iter().chain(changes) {
        let path = tree.0.join(name.replace("PORT", "sys/class/infiniband/mlx5_0/ports/1"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match text {
            GONE => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
            _ => fs::write(path, format!("{text}\n")),
        }
        .unwrap();
    }
    let config: Config = toml::from_str(config).unwrap();
    let uring_error = fs::read_to_string(tree.0.join(NO_URING.0)).ok();
    examine_machine(&Machine::at(&tree.0, uring_error), &Needs::of(&config))
}

/// Each finding that is not ok, on a line.
fn faults(config: &str, changes: &[(&str, &str)]) -> Vec<String> {
    let faults = examine(config, changes).into_iter().filter(|finding| finding.level != Level::Ok);
    let line = |Finding { level, check, found, fix }| {
        format!("{level:?} {check}: {found}: {}", fix.unwrap())
    };
    faults.map(line).collect()
}

#[track_caller]
fn assert_one_fault(config: &str, changes: &[(&str, &str)], parts: &[&str]) {
    let faults = faults(config, changes);
    assert!(faults.len() == 1 && parts.iter().all(|part| faults[0].contains(part)), "{faults:#?}");
}

#[test]
fn a_tuned_host_passes_every_check() {
    let findings = examine(TCP_REPLICA, &[]);
    assert!(findings.iter().all(|finding| finding.level == Level::Ok), "{findings:#?}");
    assert_eq!(
        findings.iter().map(|finding| finding.check).collect::<Vec<_>>().join(" "),
        "rdma port gid mtu memlock hugepages io_uring shm numa isolation governor quota"
    );
    assert!(findings[2].found.ends_with("RoCE v2 for 192.0.2.1 at index 3"), "{findings:#?}");
}

#[test]
#[cfg(feature = "verbs")]
fn each_fault_of_a_card_is_named_with_its_fix() {
    const RDMA_REPLICA: &str = "cores = [3]\n[[replica]]\nlisten = 'rdma:192.0.2.1:7400'";
    let fault = |changes: &[_], parts: &[_]| assert_one_fault(RDMA_REPLICA, changes, parts);
    assert_eq!(faults(RDMA_REPLICA, &[]), [""; 0]);
    fault(&[("sys/class/infiniband", GONE)], &["Error rdma", "no device", "tcp:"]);
    fault(&[("dev/infiniband/rdma_cm", GONE)], &["Error rdma", "rdma_cm", "rdma_ucm"]);
    fault(&[("etc/libibverbs.d", GONE)], &["ibverbs-providers"]);
    fault(
        &[("PORT/state", "1: DOWN"), ("PORT/phys_state", "3: Disabled")],
        &["Error port", "Disabled"],
    );
    fault(
        &[("PORT/state", "2: INIT"), ("PORT/link_layer", "InfiniBand")],
        &["Error port", "opensm"],
    );
    fault(&[("sys/class/infiniband/mlx5_0/ports/2/state", "1: DOWN")], &["Warning port", "port 2"]);
    fault(&[("PORT/gid_attrs/types/3", "IB/RoCE v1")], &["Warning gid", "only RoCE v1"]);
    fault(&[("PORT/gids/3", "::ffff:c000:0209")], &["Error gid", "rdma:192.0.2.1:7400"]);
    fault(&[("sys/class/net/eth2/mtu", "1500")], &["Warning mtu", "at most 1024"]);
    fault(&[("sys/class/net/eth2/mtu", "4096")], &["Warning mtu", "at most 2048"]);
    fault(
        &[("sys/class/infiniband/mlx5_0/device/numa_node", "1")],
        &["CPU 3", "from 4-7 for mlx5_0"],
    );
    fault(
        &[("proc/self/limits", "Max locked memory 65536 65536")],
        &["Error memlock", "64.0 KiB", "44.0 MiB"],
    );
    assert_eq!(
        faults(RDMA_REPLICA, &[("sys/class/infiniband/mlx5_0/device/numa_node", "-1")]),
        [""; 0]
    );

    let anywhere = RDMA_REPLICA.replace("192.0.2.1", "0.0.0.0");
    assert_one_fault(
        &anywhere,
        &[("PORT/gids/3", GONE)],
        &["Error gid", "give eth2 an IP address"],
    );
    assert_one_fault(
        &anywhere,
        &[("sys/class/infiniband/mlx5_0/node_type", "4: RNIC")],
        &["Error", "iWARP"],
    );
}

#[test]
fn each_fault_of_a_kernel_is_named_with_its_fix() {
    let fault = |changes: &[_], parts: &[_]| assert_one_fault(TCP_REPLICA, changes, parts);
    let promised =
        "HugePages_Total: 22\nHugePages_Free: 22\nHugePages_Rsvd: 3\nHugepagesize: 2048 kB";
    fault(&[("proc/meminfo", promised)], &["19 of 22", "small pages", "nr_hugepages=25"]);
    fault(&[("proc/self/limits", "Max locked memory 65536 65536")], &["Warning memlock", "ulimit"]);
    fault(&[NO_URING, ("proc/sys/kernel/osrelease", "5.4.0-1")], &["Warning io_uring", "5.6"]);
    fault(&[NO_URING, ("proc/self/status", "Seccomp:\t2")], &["Warning io_uring", "seccomp"]);
    let for_a_group = ("proc/sys/kernel/io_uring_disabled", "1");
    fault(&[NO_URING, for_a_group, ("proc/sys/kernel/io_uring_group", "-1")], &["io_uring_group"]);
    fault(
        &[NO_URING, for_a_group, ("proc/sys/kernel/io_uring_group", "7")],
        &["no ring can be opened"],
    );
    let insists = format!("store = 'uring'\n{TCP_REPLICA}");
    assert_one_fault(
        &insists,
        &[NO_URING, ("proc/sys/kernel/io_uring_disabled", "2")],
        &["Error io_uring"],
    );
    fault(&[("dev/shm", GONE)], &["Warning shm", "lost power"]);
    fault(&[("sys/devices/system/cpu/isolated", "")], &["Warning isolation", "isolcpus=3,"]);
    fault(&[("sys/devices/system/cpu/online", "0-1")], &["Error isolation", "CPU 3"]);
    fault(
        &[("sys/devices/system/cpu/cpu3/cpufreq/scaling_governor", "powersave")],
        &["powersave", "--cores 3"],
    );
    fault(&[("sys/fs/cgroup/system.slice/cpu.max", "50000 100000")], &["system.slice allows 0.50"]);
    let first_version = [
        ("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/box/1"),
        ("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000"),
        ("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"),
    ];
    fault(&first_version, &["Warning quota", "1.50", "to 2 CPUs"]);
}

#[test]
fn a_device_that_cannot_zero_itself_gets_a_warning() {
    let config = format!("{TCP_REPLICA}\ndevices = {{ vol0 = '/dev/sda' }}");
    let (node, limit) = (("dev/sda", ""), "sys/class/block/sda/queue/write_zeroes_max_bytes");
    assert_eq!(faults(&config, &[node, (limit, "33550336")]), [""; 0]);
    assert_one_fault(&config, &[node, (limit, "0")], &["Warning device", "/dev/sda", "Zeroes"]);
    assert_one_fault(&config, &[node], &["Warning device", "no such block device"]);
}

#[test]
fn a_host_without_proc_or_sys_gets_only_warnings() {
    let faults = faults("", &[("proc", GONE), ("sys", GONE)]);
    assert!(
        !faults.is_empty() && faults.iter().all(|line| line.starts_with("Warning")),
        "{faults:#?}"
    );
}

#[test]
fn an_nvme_listener_counts_for_pools_and_is_not_to_be_open_to_all() {
    let relay =
        |keys: &str| format!("cores = [3]\n{keys}\n[[volume]]\nname = 'v'\nreplicas = ['tcp:a:1']");
    let pages = [("proc/meminfo", "HugePages_Free: 32\nHugepagesize: 2048 kB")];
    let open = relay("nvme = ['tcp:192.0.2.1:4420']\nallow = ['0.0.0.0/0']");
    assert_one_fault(&open, &pages, &["Warning nvme", "tcp:192.0.2.1:4420", "`allow`"]);
    let narrow = open.replace("0.0.0.0/0", "192.0.2.0/24");
    assert_one_fault(&narrow, &[], &["Warning hugepages", "need 24"]);
    #[cfg(feature = "verbs")]
    {
        let rdma = narrow.replace("tcp:192", "rdma:192");
        assert_eq!(faults(&rdma, &pages), [""; 0]);
        let fault = |change, parts: &[_]| assert_one_fault(&rdma, &[pages[0], change], parts);
        fault(("sys/class/infiniband", GONE), &["Error rdma", "no device"]);
        fault(("PORT/gids/3", "::ffff:c000:0209"), &["Error gid", "rdma:192.0.2.1:4420"]);
        fault(
            ("proc/self/limits", "Max locked memory 65536 65536"),
            &["Error memlock", "134.0 MiB"],
        );
    }
}

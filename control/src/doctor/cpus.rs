//! The CPUs that cores poll on: where they lie, and who else may have them.

use std::path::Path;

use super::machine::cpu_list;
use super::{Check, Finding, Machine, Needs, rdma};
use crate::config::Cores;

const CPUS: &str = "/sys/devices/system/cpu";
const NODES: &str = "/sys/devices/system/node";

pub(super) fn examine(machine: &Machine, needs: &Needs<'_>) -> Vec<Finding> {
    let allowed = cpu_list(machine.field("/proc/self/status", "Cpus_allowed_list:"));
    let pinned = match &needs.config.cores {
        None => allowed.last().copied().into_iter().collect(),
        Some(Cores::Any) => Vec::new(),
        Some(Cores::Cpus(cpus)) => cpus.clone(),
    };
    let used = if pinned.is_empty() { &allowed } else { &pinned };
    vec![
        numa(machine, needs, used),
        isolation(machine, &pinned),
        governor(machine, used),
        quota(machine, pinned.len().max(1)),
    ]
}

fn list(cpus: &[usize]) -> String {
    cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

fn numa(machine: &Machine, needs: &Needs<'_>, cpus: &[usize]) -> Finding {
    let check = Check("numa");
    let is_node =
        |name: &String| name.strip_prefix("node").is_some_and(|rest| rest.parse::<u32>().is_ok());
    if machine.list(NODES).into_iter().filter(is_node).count() < 2 {
        return check.ok("there is one node");
    }
    let card = |device: String| {
        // It is -1 where the firmware does not say.
        let node = machine.number(&format!("{}/{device}/device/numa_node", rdma::DEVICES))?;
        Some((device, node, machine.read(&format!("{NODES}/node{node}/cpulist"))?))
    };
    let cards: Vec<_> = machine.list(rdma::DEVICES).into_iter().filter_map(card).collect();
    if cards.is_empty() || !needs.uses_rdma() {
        return check.ok("there are several nodes, but no card in use is tied to one");
    }
    let near: Vec<_> = cards.iter().flat_map(|(.., cpus)| cpu_list(Some(cpus.clone()))).collect();
    let far: Vec<_> = cpus.iter().copied().filter(|cpu| !near.contains(cpu)).collect();
    if far.is_empty() {
        return check.ok(format!("CPU {}: on the node of a card", list(cpus)));
    }
    let places: Vec<_> = (cards.iter())
        .map(|(device, node, cpus)| format!("{cpus} for {device} on node {node}"))
        .collect();
    check.warning(
        format!("CPU {}: on another node than any card, so data crosses sockets", list(&far)),
        format!("choose `cores` from {}", places.join(", or ")),
    )
}

fn isolation(machine: &Machine, pinned: &[usize]) -> Finding {
    let check = Check("isolation");
    if pinned.is_empty() {
        return check.ok("the core is not pinned, and shares its CPUs on purpose");
    }
    let read = |name| cpu_list(machine.read(&format!("{CPUS}/{name}")));
    let (online, isolated) = (read("online"), read("isolated"));
    if let Some(cpu) = pinned.iter().find(|cpu| !online.is_empty() && !online.contains(cpu)) {
        let fix = format!("choose `cores` from {}", list(&online));
        return check.error(format!("CPU {cpu} is not online"), fix);
    }
    let shared: Vec<_> = pinned.iter().copied().filter(|cpu| !isolated.contains(cpu)).collect();
    if shared.is_empty() {
        return check.ok(format!("CPU {}: isolated", list(pinned)));
    }
    let all = list(&[isolated, shared.clone()].concat());
    check.warning(
        format!("CPU {}: not isolated, so other tasks can stall a core", list(&shared)),
        format!("boot with isolcpus={all}, and start tercet under taskset or CPUAffinity="),
    )
}

fn governor(machine: &Machine, cpus: &[usize]) -> Finding {
    let check = Check("governor");
    let of = |&cpu: &usize| {
        Some((cpu, machine.read(&format!("{CPUS}/cpu{cpu}/cpufreq/scaling_governor"))?))
    };
    let governors: Vec<_> = cpus.iter().filter_map(of).collect();
    let (slow, names): (Vec<_>, Vec<_>) =
        governors.iter().filter(|(_, name)| name != "performance").cloned().unzip();
    match names.first() {
        Some(name) => check.warning(
            format!("CPU {}: {name}, so a core that has slept wakes at a low clock", list(&slow)),
            format!("`tercet-tune-host --cores {} --apply`", list(&slow)),
        ),
        None if governors.is_empty() => check.ok("this kernel does not scale the clock"),
        None => check.ok("performance"),
    }
}

fn quota(machine: &Machine, cores: usize) -> Finding {
    let check = Check("quota");
    let tightest = quotas(machine).into_iter().min_by(|left, right| left.0.total_cmp(&right.0));
    let Some((cpus, dir)) = tightest else { return check.ok("no cgroup limits the CPU time") };
    let found = format!("{dir} allows {cpus:.2} CPUs");
    // The control thread and the store's threads need about one more.
    if cpus >= (cores + 1) as f64 {
        return check.ok(found);
    }
    check.warning(
        found + ", and when they are used up every core stops for the rest of the period",
        format!("remove CPUQuota= or the container's CPU limit, or raise it to {} CPUs", cores + 1),
    )
}

/// The quotas, in CPUs, of this process's cgroup and of each above it, in both versions of cgroups.
fn quotas(machine: &Machine) -> Vec<(f64, String)> {
    let mut quotas = Vec::new();
    for line in machine.read("/proc/self/cgroup").unwrap_or_default().lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let mount = match controllers {
            "" => "/sys/fs/cgroup",
            _ if controllers.split(',').any(|name| name == "cpu") => "/sys/fs/cgroup/cpu",
            _ => continue,
        };
        for group in Path::new(path).ancestors() {
            let dir = format!("{mount}{}", group.display());
            let read = |name| machine.read(&format!("{dir}/{name}"));
            let limit = read("cpu.max").or_else(|| {
                Some(format!("{} {}", read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?))
            });
            // No limit is "max" or -1.
            let numbers: Vec<u64> =
                limit.unwrap_or_default().split(' ').flat_map(str::parse).collect();
            if let [quota, period @ (1..)] = numbers[..] {
                quotas.push((quota as f64 / period as f64, dir));
            }
        }
    }
    quotas
}

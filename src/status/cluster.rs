//! What `status` and `top` say of the cluster's relays, hosts and capacity.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use tercet_control::config::Size;
use tercet_control::status::{Counts, Health, HostState, HostStatus, RegistrationStatus, Status};

use super::words::{age, counted, printable, word};

/// Each relay that etcd knows or that serves something, with its volumes, worst first.
pub(crate) fn relays(status: &Status) -> Vec<(String, Counts)> {
    let mut relays = status.summary().into_owned().relays;
    for name in status.etcd.iter().flat_map(|etcd| &etcd.relays) {
        relays.entry(name.clone()).or_default();
    }
    let mut relays = Vec::from_iter(relays);
    relays.sort_by_key(|(_, counts)| Reverse(counts.worst()));
    relays
}

pub(super) fn relay_line((name, counts): &(String, Counts)) -> String {
    let degraded = match counts.degraded {
        0 => String::new(),
        count => format!(", {count} degraded"),
    };
    let volumes = counted(counts.total() as u64, "volume");
    printable(&format!("relay {name}: serves {volumes}{degraded}")) + "\n"
}

/// Of hosts that are equally well, those with less room come first.
pub(crate) fn worst_hosts_first(hosts: &[HostStatus]) -> Vec<&HostStatus> {
    let mut hosts: Vec<_> = hosts.iter().collect();
    hosts.sort_by_key(|host| {
        let is_notable = host.state != HostState::Up || host.reason.is_some();
        let percent_promised =
            100 * u128::from(host.promised_bytes) / u128::from(host.promised_limit_bytes.max(1));
        Reverse((Health::of_host(host), is_notable, percent_promised))
    });
    hosts
}

pub(super) fn copies(count: usize) -> String {
    format!("{count} {}", if count == 1 { "copy" } else { "copies" })
}

/// How many times over the capacity is promised.
pub(crate) fn overcommitment(promised_bytes: u64, capacity_bytes: u64) -> f64 {
    promised_bytes as f64 / capacity_bytes.max(1) as f64
}

/// A line that counts the hosts, and one that adds up the space of those that take copies.
pub(crate) fn totals(hosts: &[HostStatus]) -> Vec<String> {
    use HostState::*;
    if hosts.is_empty() {
        return Vec::new();
    }
    let states = [Up, Away, Lost, Draining, Drained].into_iter().filter_map(|state| {
        let count = hosts.iter().filter(|host| host.state == state).count();
        (count > 0).then(|| format!("{count} {}", word(state)))
    });
    let mut counts = format!("hosts: {}", states.collect::<Vec<_>>().join(", "));
    if let zones @ 1.. = hosts.iter().flat_map(|host| &host.zone).collect::<BTreeSet<_>>().len() {
        counts += &format!(", in {}", counted(zones as u64, "zone"));
    }
    if let count @ 1.. = hosts.iter().map(|host| host.copies_to_move).sum() {
        counts += &format!("; {} to move", copies(count));
    }
    let sum = |part: fn(&HostStatus) -> u64| {
        hosts.iter().filter(|host| host.state == Up).map(part).fold(0, u64::saturating_add)
    };
    let space = space(
        sum(|host| host.free_bytes),
        sum(|host| host.capacity_bytes),
        sum(|host| host.promised_bytes),
        sum(|host| host.promised_limit_bytes),
    );
    vec![counts, format!("capacity: {space}")]
}

fn space(free: u64, capacity: u64, promised: u64, limit: u64) -> String {
    let times = overcommitment(promised, capacity);
    let [free, capacity, promised, limit] = [free, capacity, promised, limit].map(Size);
    format!("{free} free of {capacity}; {promised} promised, {times:.1} times that; limit {limit}")
}

fn in_zone(zone: Option<&str>) -> String {
    zone.map_or_else(String::new, |zone| format!(" in {zone}"))
}

pub(super) fn registration_line(own: &RegistrationStatus) -> String {
    let RegistrationStatus { name, address, .. } = own;
    let zone = in_zone(own.zone.as_deref());
    let standing = match &own.reason {
        None => "registered in etcd".into(),
        Some(reason) => format!("not registered: {reason}"),
    };
    printable(&format!("this is the host {name}{zone}, at {address}: {standing}")) + "\n"
}

pub(super) fn host_line(host: &HostStatus) -> String {
    let zone = in_zone(host.zone.as_deref());
    let (state, age) = (word(host.state), age(host.since_unix_ms));
    let mut line = format!("host {}{zone}: {state} for {age}, {}", host.name, copies(host.copies));
    if host.copies_to_move > 0 {
        line += &format!(", {} to move", host.copies_to_move);
    }
    let HostStatus { free_bytes, capacity_bytes, promised_bytes, promised_limit_bytes, .. } = *host;
    line += "; ";
    line += &space(free_bytes, capacity_bytes, promised_bytes, promised_limit_bytes);
    let reason = host.reason.iter().map(|reason| format!("\n  {}", printable(reason)));
    printable(&line) + &reason.collect::<String>()
}

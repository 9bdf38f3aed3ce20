//! An NVMe host with a path to each of two relays that share a real etcd.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::Command as Program;

use crate::nvme_compare::try_to_count;
use crate::nvme_connect::{entries, identifiers_of};
use crate::nvme_paths::ANA_NOTICE;
use crate::support::cluster::{Cluster, Fabric};
use crate::support::etcd::start_etcd;
use crate::support::nvme::code::CONFLICT;
use crate::support::nvme::reservation::{ACQUIRE, PREEMPT, REGISTER};
use crate::support::nvme::{
    Command, Controller, DISCOVERY, Host, LISTEN, OPTIMIZED, Queue, number, text,
};
use crate::support::process::{Process, command_in, status};
use crate::support::tools::have;
use crate::support::unused_host;
use crate::support::{MIB, assert_same_bytes, noise, until};

const NAMES: [&str; 2] = ["a", "b"];
const INACCESSIBLE: u8 = 3;
/// Without "do not retry", or Linux would not try the other path.
const PATH_INACCESSIBLE: u16 = 0x302;

/// With its endpoint, once that answers.
fn await_etcd(cluster: &Cluster) -> (Process, String) {
    let host = unused_host();
    let etcd = start_etcd(cluster, &host);
    let endpoint = format!("{host}:23790");
    until("etcd", || {
        let health = ["--endpoints", &endpoint, "endpoint", "health"];
        Program::new("etcdctl").args(health).output().unwrap().status.success().then_some(())
    });
    (etcd, endpoint)
}

/// Its controller listens for events.
fn attach_to_standby(host: &Host, dir: &str) -> (Controller, Queue) {
    until("a standby that knows the volume", || {
        host.connect().ok().filter(|_| status(dir)["volumes"][0]["state"] == "standby")
    });
    let (mut controller, mut queue) = host.attach();
    assert_eq!(controller.ana_state(), INACCESSIBLE);
    for command in [
        Command::read(0, 512),
        Command::write(0, &[0xee; 512]),
        Command::write(0, &[0xee; 64 << 10]),
        Command::write_zeroes(0, 512),
        Command::deallocate(&[(0, 512)]),
        Command::flush(),
        Command::register(REGISTER, [0, 1]),
        Command::report(64),
    ] {
        assert_eq!(queue.status_of(command), PATH_INACCESSIBLE);
    }
    assert_eq!(queue.statuses_of(Command::compare_and_write(0, [0, 1])), [PATH_INACCESSIBLE; 2]);
    until("the path in the status", || {
        let path = &status(dir)["volumes"][0]["nvme_controllers"][0];
        (path["id"] == controller.id && path["ana_state"] == "inaccessible").then_some(())
    });
    controller.listen();
    (controller, queue)
}

/// As Linux does, it reads the log that each event names, and asks for the next.
fn await_optimized(controller: &mut Controller) {
    while controller.notice() != ANA_NOTICE {
        controller.log(0x04, 4096);
        controller.admin.submit(Command::event_request());
    }
    assert_eq!(controller.ana_state(), OPTIMIZED);
}

fn await_server(dirs: &[String; 2]) -> usize {
    until("a relay to serve", || {
        let statuses = dirs.each_ref().map(|dir| status(dir));
        statuses.iter().all(|status| status["etcd"]["relays"][1].is_string()).then_some(())?;
        statuses.iter().position(|status| status["volumes"][0]["state"] == "serving")
    })
}

/// The address and the port id of each entry in the discovery log.
fn paths_in(discovery: &mut Controller) -> Vec<(String, usize)> {
    let address = |entry: &[u8]| format!("{}:{}", text(&entry[512..768]), text(&entry[32..64]));
    entries(discovery).iter().map(|entry| (address(entry), number(&entry[4..6]))).collect()
}

fn hand_over_and_fail_back(cluster: &Cluster, relays: &mut [Process; 2]) {
    let dirs = NAMES.map(|name| cluster.scratch.path(name));
    let hosts = relays.each_ref().map(Host::of);
    let first = await_server(&dirs);
    let (second, content) = (1 - first, noise(1, MIB));
    let (mut old, mut old_queue) = hosts[first].attach();
    old_queue.write(0, &content);
    let (mut new, mut new_queue) = attach_to_standby(&hosts[second], &dirs[second]);
    let mut observer = hosts[second].named("observer").enable();
    assert_eq!(identifiers_of(&mut observer), identifiers_of(&mut old));
    assert_eq!((old.ana_state(), observer.size_bytes()), (OPTIMIZED, MIB));
    let changes = number(&observer.log(0x0c, 8));

    command_in(&dirs[first], &format!("handover --to {}", NAMES[second])).succeeds();
    old_queue.assert_closed();
    old.admin.assert_closed();
    await_optimized(&mut new);
    assert!(number(&observer.log(0x0c, 8)) > changes);
    assert_same_bytes(&new_queue.read(0, MIB), &content, "the data after a handover");

    let (mut back, mut back_queue) = attach_to_standby(&hosts[first], &dirs[first]);
    command_in(&dirs[second], "volume grow --size 2MiB").succeeds();
    new_queue.write(MIB, &content);
    let mut discovery = hosts[first].to(DISCOVERY).enable();
    let mut paths = paths_in(&mut discovery);
    let addresses = [first, second].map(|relay| hosts[relay].target.to_string());
    assert_eq!(Vec::from_iter(paths.iter().map(|path| path.0.clone())), addresses);
    let reversed = Vec::from_iter(paths.iter().rev().cloned());
    assert_eq!(paths_in(&mut hosts[second].to(DISCOVERY).enable()), reversed);
    discovery.listen();
    relays[second].kill();
    await_optimized(&mut back);
    assert_eq!(back.size_bytes(), 2 * MIB);
    assert_same_bytes(&back_queue.read(0, 2 * MIB), &content.repeat(2), "the data after a kill");
    back_queue.call(Command::flush());
    assert_eq!(discovery.notice(), 0x0070_f002);
    paths.pop();
    assert_eq!(paths_in(&mut discovery), paths);
}

fn revoke_and_fail_over(cluster: &Cluster, relays: &mut [Process; 2]) {
    let dirs = NAMES.map(|name| cluster.scratch.path(name));
    let hosts = relays.each_ref().map(Host::of);
    let first = await_server(&dirs);
    command_in(&dirs[first], "volume set --single-writer").succeeds();
    let [writer, rival, revoked] = ["writer", "rival", "revoked"]
        .map(|name| hosts[first].named(name).granted(&dirs[first], name));
    let (_old, mut old_queue) = writer.attach();
    old_queue.write(0, &[1; 512]);
    // The rival comes before the writer's second path, and the standby cannot tell them apart.
    let target = hosts[1 - first].target;
    let [mut revoked, mut rival, mut writer] = [revoked, rival, writer].map(|host| {
        let host = Host { target, ..host };
        until("a standby that knows the grant", || {
            let listed = command_in(&dirs[1 - first], "access list").outcome().1;
            listed.contains(&host.nqn).then(|| host.try_attach().ok())?
        })
    });
    command_in(&dirs[first], "access revoke revoked").succeeds();
    revoked.1.assert_closed();
    assert_eq!(rival.1.status_of(Command::write(0, &[2; 512])), PATH_INACCESSIBLE);

    writer.0.listen();
    relays[first].kill();
    await_optimized(&mut writer.0);
    assert_eq!(writer.1.read(0, 512), [1; 512]);
    writer.1.write(0, &[3; 512]);
    rival.1.assert_closed();
    relays[1 - first].await_log("admits one writer at a time, and has one");
}

fn preempt_and_fail_over(cluster: &Cluster, relays: &mut [Process; 2]) {
    let dirs = NAMES.map(|name| cluster.scratch.path(name));
    let hosts = relays.each_ref().map(Host::of);
    let first = await_server(&dirs);
    let [mut holder, mut victim] = ["holder", "victim"].map(|it| hosts[first].named(it).attach());
    let (mut standby, mut holders_path) =
        attach_to_standby(&hosts[1 - first].named("holder"), &dirs[1 - first]);
    let (_standby, mut victims_path) = hosts[1 - first].named("victim").attach();
    holder.1.call(Command::register(REGISTER, [0, 1]));
    victim.1.call(Command::register(REGISTER, [0, 2]));
    victim.1.call(Command::acquire(ACQUIRE, 1, [2, 0]));
    assert!(try_to_count(&mut victim.1));
    holder.1.call(Command::acquire(PREEMPT, 1, [1, 2]));
    assert!(try_to_count(&mut holder.1));
    assert_eq!(victim.1.status_of(Command::write(0, &[0; 512])), CONFLICT);

    relays[first].kill();
    // The victim tries all the time, so that the successor's first write is its own.
    let answer = until("the successor's answer", || {
        Some(victims_path.status_of(Command::write(0, &[0; 512])))
            .filter(|&status| status != PATH_INACCESSIBLE)
    });
    assert_eq!(answer, CONFLICT);
    await_optimized(&mut standby);
    assert!(try_to_count(&mut holders_path));
    assert_eq!(number(&victims_path.read(0, 512)[..8]), 3);
}

#[test]
fn a_preempted_host_cannot_write_at_either_relay() {
    with_two_relays(preempt_and_fail_over);
}

#[test]
fn a_standby_is_inaccessible_until_it_announces_that_it_serves() {
    with_two_relays(hand_over_and_fail_back);
}

#[test]
fn a_standby_follows_revocations_and_keeps_the_volume_for_its_one_writer() {
    with_two_relays(revoke_and_fail_over);
}

fn with_two_relays(run: fn(&Cluster, &mut [Process; 2])) {
    if !have(&["etcd", "etcdctl"]) {
        return;
    }
    until("a run in which no relay loses its lease", || {
        let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
        cluster.relay.stop();
        let (_etcd, endpoint) = await_etcd(&cluster);
        let mut relays = NAMES.map(|name| {
            cluster.spawn_relay(name, &["--etcd", &endpoint, "--name", name, LISTEN[0], LISTEN[1]])
        });
        match catch_unwind(AssertUnwindSafe(|| run(&cluster, &mut relays))) {
            Ok(()) => Some(()),
            // It was kept off its CPU, and the volume may have moved unasked.
            Err(_) if relays.iter().any(|relay| relay.log().contains("etcd is lost")) => None,
            Err(panic) => resume_unwind(panic),
        }
    });
}

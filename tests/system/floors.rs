//! The ranks that a relay keeps for its members, by which it notices one that went back in time.

use std::fs;

use serde_json::{Value, json};

use crate::support::cluster::{Cluster, FLUSHING, Fabric};
use crate::support::scratch::{only_volume, remove_notes};
use crate::support::tools::run;
use crate::support::{assert_contains, until};
use crate::watching::{await_event, await_report, events_in};

fn floors(cluster: &Cluster) -> Vec<Value> {
    let mut file: Value =
        serde_json::from_slice(&cluster.scratch.read("relay/relay.json")).unwrap();
    only_volume(&mut file)["notes"]["floors"].as_array().unwrap().clone()
}

/// Stops it, and replaces the directory `to` with a copy of `from`, whose times it keeps.
fn copy_replica(cluster: &mut Cluster, index: usize, from: &str, to: &str) {
    cluster.replicas[index].stop();
    let [from, to] = [from, to].map(|name| cluster.scratch.path(&format!("{name}-{index}")));
    remove_notes(to.as_ref());
    _ = fs::remove_dir_all(&to);
    run("cp", &["-a", &from, &to]);
    cluster.restart_replica(index);
}

/// Every replica has a snapshot with ones in it, and has since been given twos. The relay has ended.
fn with_snapshots(end: impl FnOnce(&mut Cluster)) -> Cluster {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.client().write(0, &[1; 512]);
    cluster.relay.stop();
    (0..3).for_each(|index| copy_replica(&mut cluster, index, "replica", "snapshot"));
    cluster.restart_relay();
    cluster.await_all_current();
    let mut client = cluster.client();
    client.write(0, &[2; 512]);
    client.flush();
    drop(client);
    end(&mut cluster);
    cluster
}

fn roll_back(cluster: &mut Cluster, index: usize) {
    copy_replica(cluster, index, "snapshot", "replica");
}

#[test]
fn a_member_that_went_back_while_the_relay_was_dead_is_named_and_repaired() {
    let mut cluster = with_snapshots(|cluster| {
        let epoch = cluster.volume()["epoch"].take();
        until("the floors to be saved", || {
            let is_new = |floor: &&Value| floor["epoch"] == epoch && floor["applied"] == 1;
            (floors(cluster).iter().filter(is_new).count() == 3).then_some(())
        });
        cluster.relay.kill();
    });
    roll_back(&mut cluster, 1);
    cluster.restart_relay();
    let dir = cluster.scratch.path("relay");
    assert_eq!(await_event(&dir, "went-back")["replica"], cluster.addresses[1]);
    await_report(&dir, 0, "healthy");
    assert_eq!(cluster.volume()["replicas"][1]["rollbacks"], 1);
    assert_eq!(cluster.stop_and_compare()[0], 2);
    assert_eq!(events_in(&dir, "went-back").len(), 1);
}

/// A sync would empty the cache of a disk that replicas may share.
#[test]
fn unflushed_writes_move_the_floors_without_a_sync() {
    let mut cluster = Cluster::flushing("1MiB");
    let (mut client, dir) = (cluster.client(), cluster.scratch.path("relay"));
    client.write(0, &[1; 512]);
    client.flush();
    let have_reached = |floors: &[Value], field: &str, seq: u64| {
        floors.iter().filter(|floor| floor[field] == seq).count() == 3
    };
    until("the flush to be noted", || have_reached(&floors(&cluster), "durable", 1).then_some(()));
    let id = cluster.volume()["id"].as_str().unwrap().to_owned();
    // Any other news is saved with a sync, and takes a write's floors along.
    let mut seq = 1;
    let unsynced = until("a write that is noted without a sync", || {
        client.write(0, &[2; 512]);
        seq += 1;
        let unsynced = until("the write to be noted", || {
            let saved = fs::read(format!("{dir}/.floors")).unwrap_or_else(|_| b"{}".into());
            let unsynced = serde_json::from_slice::<Value>(&saved).unwrap()[&id].take();
            let unsynced = unsynced.as_array().cloned().unwrap_or_default();
            let is_noted = |floors: &[Value]| have_reached(floors, "applied", seq);
            (is_noted(&unsynced) || is_noted(&floors(&cluster))).then_some(unsynced)
        });
        floors(&cluster).iter().all(|floor| floor["applied"] != seq).then_some(unsynced)
    });

    // As if each member had forgotten one more write.
    cluster.relay.kill();
    let mut raised = unsynced;
    raised.iter_mut().for_each(|floor| floor["applied"] = (seq + 1).into());
    cluster.scratch.write("relay/.floors", json!({ id: raised }).to_string());
    cluster.relay = cluster.spawn_relay("relay", &[FLUSHING]);
    await_event(&dir, "went-back");
}

#[test]
fn when_all_went_back_only_an_operator_lets_the_volume_go_on_and_only_once() {
    let mut cluster = with_snapshots(|cluster| cluster.relay.stop());
    (0..3).for_each(|index| roll_back(&mut cluster, index));
    cluster.relay = cluster.spawn_relay("relay", &[]);
    let dir = cluster.scratch.path("relay");
    for address in &cluster.addresses {
        await_report(&dir, 2, &format!("replica {address} went back in time"));
    }
    let at_stake = cluster.command("volume accept-loss --dry-run").succeeds();
    assert_contains(&at_stake, "even if it was flushed");
    cluster.command("volume accept-loss").succeeds();
    await_report(&dir, 0, "healthy");
    cluster.relay.kill();
    cluster.restart_relay();
    assert_eq!(cluster.client().read(0, 512), [1; 512]);
    cluster.relay.stop();
    assert_eq!(["went-back", "power-loss"].map(|word| events_in(&dir, word).len()), [3, 0]);
}

#[test]
fn a_member_that_alone_has_the_forgotten_writes_is_reported_as_a_fork() {
    let mut cluster = with_snapshots(|cluster| cluster.relay.stop());
    cluster.replicas[2].stop();
    (0..2).for_each(|index| roll_back(&mut cluster, index));
    cluster.relay = cluster.spawn_relay("relay", &[]);
    let dir = cluster.scratch.path("relay");
    await_report(&dir, 2, "accept-loss");
    cluster.command("volume accept-loss").succeeds();
    cluster.await_state("serving");
    cluster.restart_replica(2);
    assert_eq!(await_event(&dir, "fork")["replica"], cluster.addresses[2]);
    await_report(&dir, 1, &format!("replica {} has forked", cluster.addresses[2]));
    let tries = cluster.disconnections();
    until("another try", || (cluster.disconnections() > tries).then_some(()));
    cluster.relay.stop();
    assert_eq!((events_in(&dir, "fork").len(), cluster.image(2)[0]), (1, 2));
}

#[test]
fn old_floors_fence_nothing_and_only_members_keep_one() {
    let mut cluster = with_snapshots(|cluster| cluster.relay.stop());
    let old = cluster.scratch.read("relay/relay.json");
    let mut other = cluster.spawn_relay("other", &["--takeover"]);
    other.ready_line();
    other.stop();
    for _ in 0..2 {
        cluster.scratch.write("relay/relay.json", &old);
        cluster.relay = cluster.spawn_relay("relay", &["--takeover"]);
        cluster.relay.ready_line();
        cluster.await_all_current();
        cluster.client().write(0, &[3; 512]);
        cluster.relay.stop();
    }
    cluster.restart_relay();
    cluster.await_all_current();
    cluster.command(&format!("member remove {}", cluster.addresses[0])).succeeds();
    cluster.relay.stop();
    assert_eq!(floors(&cluster).len(), 2);
    assert_eq!(events_in(&cluster.scratch.path("relay"), "went-back").len(), 0);
}

#[test]
fn an_idle_relay_leaves_its_file_alone() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    until("two seconds without a write", || {
        let written = fs::metadata(cluster.scratch.path("relay/relay.json")).unwrap().modified();
        (written.unwrap().elapsed().ok()?.as_secs() >= 2).then_some(())
    });
    assert_eq!(floors(&cluster).len(), 3);
}

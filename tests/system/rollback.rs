//! A replica's whole directory goes back in time, as when a snapshot of its machine is restored.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use crate::support::cluster::{Cluster, Fabric};
use crate::support::model::{BLOCK, Model};
use crate::support::nbd::Client;
use crate::support::scratch::remove_notes;
use crate::support::{MIB, assert_same_bytes, until};

/// Of a replica that is not running.
struct Snapshot(Vec<(String, Vec<u8>, SystemTime)>);

impl Snapshot {
    fn take(cluster: &Cluster, index: usize) -> Self {
        let files = ["img", "meta", "sums"].map(|ending| {
            let path = cluster.file(index, ending);
            let modified = fs::metadata(&path).unwrap().modified().unwrap();
            (path.clone(), fs::read(path).unwrap(), modified)
        });
        Self(files.into())
    }

    /// Into the same files with the same times, so that nothing on that machine shows it.
    fn restore(&self) {
        for (path, content, modified) in &self.0 {
            fs::write(path, content).unwrap();
            File::open(path).unwrap().set_modified(*modified).unwrap();
            remove_notes(path.as_ref());
        }
    }
}

/// Replicas 0 and 1 have a flushed write that replica 2, which is stopped, and the snapshot of
/// replica 0 lack.
fn start() -> (Cluster, Model, Snapshot) {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let mut model = cluster.fill(MIB);
    cluster.replicas[0].stop();
    cluster.await_replica(0, "down");
    let snapshot = Snapshot::take(&cluster, 0);
    cluster.restart_replica(0);
    cluster.await_all_current();
    cluster.replicas[2].stop();
    model.write(0, MIB / 2);
    model.client.flush();
    (cluster, model, snapshot)
}

/// Replicas 0 and 2 are a majority that knows nothing of the last write.
fn roll_back(cluster: &mut Cluster, snapshot: &Snapshot) {
    cluster.replicas[..2].iter_mut().for_each(|replica| replica.stop());
    snapshot.restore();
    [0, 2].into_iter().for_each(|index| cluster.restart_replica(index));
}

#[test]
fn a_replica_that_went_back_in_time_makes_no_majority_until_it_is_repaired() {
    for relay_restarts in [false, true] {
        let (mut cluster, mut model, snapshot) = start();
        if relay_restarts {
            cluster.relay.stop();
        }
        roll_back(&mut cluster, &snapshot);
        if relay_restarts {
            cluster.relay = cluster.spawn_relay("relay", &[]);
        }
        cluster.relay.await_log("back in time");
        cluster.await_replica(2, "stale");
        assert_ne!(cluster.volume()["state"], "serving");
        assert_eq!(cluster.volume()["replicas"][0]["went_back"], true);

        cluster.restart_replica(1);
        model.client = until("the volume", || Client::open(&cluster.socket(), "").ok());
        model.assert_reads_all();
        until("health", || cluster.is_healthy().then_some(()));
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn a_new_relay_takes_the_newest_copy_if_it_can_reach_that() {
    let (mut cluster, mut model, snapshot) = start();
    cluster.relay.stop();
    fs::remove_dir_all(cluster.scratch.path("relay")).unwrap();
    cluster.replicas[0].stop();
    snapshot.restore();
    cluster.restart_replica(0);
    cluster.relay = cluster.spawn_relay("relay", &["--takeover"]);
    cluster.relay.ready_line();
    model.client = cluster.client();
    model.assert_reads_all();
    cluster.restart_replica(2);
    cluster.stop_and_expect(&model);
}

#[test]
fn the_last_copy_of_a_history_that_a_new_relay_never_saw_is_left_as_it_is() {
    for is_killed in [false, true] {
        let (mut cluster, mut model, snapshot) = start();
        if is_killed {
            // The promise leaves out the relay's last second. The read shows that it ran after that.
            std::thread::sleep(Duration::from_secs(1));
            model.assert_reads_all();
            cluster.relay.kill();
        } else {
            cluster.relay.stop();
        }
        fs::remove_dir_all(cluster.scratch.path("relay")).unwrap();
        roll_back(&mut cluster, &snapshot);
        cluster.relay = cluster.spawn_relay("relay", &["--takeover"]);
        cluster.relay.ready_line();
        cluster.client().write(BLOCK, &[7; BLOCK]);
        // More epochs than a superblock has room for.
        for _ in 0..8 {
            cluster.relay.stop();
            cluster.restart_relay();
        }

        cluster.restart_replica(1);
        for _ in 0..2 {
            cluster.relay.await_log("has forked");
            assert!(!cluster.is_healthy());
            assert_eq!(cluster.client().read(BLOCK, BLOCK), [7; BLOCK]);
            cluster.relay.stop();
            cluster.restart_relay();
        }
        cluster.replicas[1].stop();
        assert_same_bytes(&cluster.image(1), &model.content, "the forked image");
    }
}

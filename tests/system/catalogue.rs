//! What the catalogue promises: a failed step is undone, nothing piles up, and a volume is its id.

use std::fs;

use serde_json::{Value, json};

use crate::support::cluster::{Cluster, Fabric, up};
use crate::support::mount::{Mount, scratch_on};
use crate::support::nbd::Client;
use crate::support::process::{command_in, error_code, status};
use crate::support::scratch::Scratch;
use crate::support::tools::run;
use crate::support::{MIB, assert_contains, until};

/// The files of a replica's directory that belong to this volume.
fn files_of(cluster: &Cluster, replica: usize, volume: &str) -> Vec<String> {
    let entries = fs::read_dir(cluster.scratch.path(&format!("replica-{replica}"))).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.contains(volume)).collect()
}

#[test]
fn each_cause_of_a_refusal_has_its_code() {
    let scratch = Scratch::in_memory();
    let (dir, _running) = (scratch.path("up"), up(&scratch, &["--size=2MiB"]));
    for (words, code) in [
        ("volume create vol0 --size 1MiB", "volume-exists"),
        ("volume create odd --size 1000", "invalid-argument"),
        (&format!("volume create far --size 1M --replica shm:{dir}/absent"), "replica-unreachable"),
        ("volume delete vol0", "needs-confirmation"),
        ("volume delete vol0 --yes", "in-use"),
        ("volume delete other --yes", "no-such-volume"),
        ("member remove tcp:127.0.0.1:1", "no-such-member"),
    ] {
        assert_eq!(error_code(&dir, words), code, "{words}");
    }
    assert_eq!(error_code(&scratch.path("absent"), "volume grow --size 3M"), "not-running");

    let created = command_in(&dir, "volume create more --size 1MiB --json").succeeds();
    assert_eq!(serde_json::from_str::<Value>(&created).unwrap()["ok"], true);
    assert_eq!(error_code(&dir, "volume grow --size 3M"), "ambiguous");
    let (_, one) = command_in(&dir, "status --volume more").outcome();
    assert!(one.contains("more") && !one.contains("vol0"), "{one}");
}

#[test]
fn a_size_that_one_file_system_cannot_hold_is_refused_and_undone() {
    let mounts = [Mount::tmpfs(64 * MIB), Mount::tmpfs(64 * MIB), Mount::ext4(256 * MIB)];
    let cluster = Cluster::start_in(scratch_on(&mounts), Fabric::Shm, "1MiB");
    cluster.client().write(0, &[4; 512]);
    cluster.command("volume create big --size 17TiB").fails_with("too large");
    until("the other copies to go", || {
        (0..3).all(|replica| files_of(&cluster, replica, "big").is_empty()).then_some(())
    });
    cluster.command("volume grow vol0 --size 17TiB").fails_with("too large");
    for replica in 0..3 {
        let image = cluster.scratch.path(&format!("replica-{replica}/vol0.img"));
        assert_eq!(fs::metadata(image).unwrap().len(), MIB as u64);
    }
    assert_eq!(cluster.client().read(0, 512), [4; 512]);
    cluster.command("volume create big --size 1MiB").succeeds();
}

#[test]
fn a_former_members_copy_is_closed_and_listed_and_goes_with_the_volume() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (spare, dir) = (cluster.add_replica(), cluster.scratch.path("replica-0"));
    cluster.command(&format!("member replace {} {spare}", cluster.addresses[0])).succeeds();
    until("the copy to be listed", || {
        (status(&dir)["closed_copies"][0]["volume"] == "vol0").then_some(())
    });
    let descriptors = fs::read_dir(cluster.replicas[0].proc_path("fd")).unwrap();
    let mut open = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    assert_eq!(open.find(|path| path.to_string_lossy().contains("vol0.")), None);
    assert!(!files_of(&cluster, 0, "vol0").is_empty());

    cluster.command("volume delete vol0 --yes").succeeds();
    assert!((0..4).all(|replica| files_of(&cluster, replica, "vol0").is_empty()));
    assert_eq!(status(&dir)["closed_copies"], json!([]));
}

#[test]
fn a_deletion_that_ends_late_spares_a_new_volume_of_the_same_name() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (dir, spare) = (cluster.scratch.path("relay"), cluster.add_replica());
    cluster.command("volume create db --size 1MiB").succeeds();
    cluster.replicas[2].kill();
    cluster.command("volume delete db --yes").succeeds();
    assert_eq!(status(&dir)["pending_deletions"][0]["replicas"], json!([cluster.addresses[2]]));
    let replicas = format!("{} {spare}", cluster.addresses[..2].join(" "));
    cluster.command(&format!("volume create db --size 1MiB --replica {replicas}")).succeeds();
    Client::open(&cluster.socket(), "db").unwrap().write(0, &[5; 512]);

    cluster.restart_replica(2);
    until("the deletion to end", || (status(&dir)["pending_deletions"] == json!([])).then_some(()));
    assert_eq!(files_of(&cluster, 2, "db"), [""; 0]);
    assert_eq!(Client::open(&cluster.socket(), "db").unwrap().read(0, 512), [5; 512]);
}

#[test]
fn deleted_volumes_leave_no_file_record_or_descriptor() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    let cycle = |round: usize| {
        cluster.command(&format!("volume create churn{round} --size 1MiB")).succeeds();
        cluster.command(&format!("volume delete churn{round} --yes")).succeeds();
    };
    let descriptors = || [cluster.relay.descriptors(), cluster.replicas[0].descriptors()];
    cycle(0);
    let before = descriptors();
    (1..12).for_each(cycle);
    assert!((0..3).all(|replica| files_of(&cluster, replica, "churn").is_empty()));
    until("all to be released", || {
        let file = String::from_utf8(cluster.scratch.read("relay/relay.json")).unwrap();
        let is_closed = descriptors().iter().zip(before).all(|(&now, before)| now <= before);
        (is_closed && !file.contains("churn")).then_some(())
    });
}

#[test]
fn a_relay_gives_way_to_its_clone() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.client().write(0, &[6; 512]);
    let dir = cluster.scratch.path("clone");
    fs::create_dir(&dir).unwrap();
    run("cp", &[&cluster.scratch.path("relay/relay.json"), &dir]);
    let clone = cluster.spawn_relay("clone", &[]);
    clone.ready_line();
    cluster.await_state("fenced");
    let socket = cluster.scratch.path("clone/nbd.sock");
    assert_eq!(Client::connect(&socket).read(0, 512), [6; 512]);
}

#[test]
fn a_shorter_list_in_the_config_drops_no_member() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.addresses.pop();
    cluster.restart_relay_with("durability = 'flush'");
    assert_contains(&cluster.relay.log(), "its replicas stay");
    let volume = cluster.volume();
    assert_eq!(volume["replicas"].as_array().unwrap().len(), 3);
    assert_eq!(volume["durability"], "flush");
}

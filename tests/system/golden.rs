//! What an earlier release stored must open whole.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::golden::Golden;
use crate::support::loop_device::with_loop_devices;
use crate::support::nbd::Client;
use crate::support::process::Process;
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_same_bytes, noise, until};

/// Returns the status of each volume.
fn await_all_whole(cluster: &Cluster, count: usize) -> Vec<Value> {
    until("every volume to serve with three current replicas", || {
        let volumes = cluster.status()["volumes"].as_array()?.clone();
        let is_whole = |volume: &Value| {
            volume["state"] == "serving"
                && (0..3).all(|index| volume["replicas"][index]["state"] == "current")
        };
        (volumes.len() == count && volumes.iter().all(is_whole)).then_some(volumes)
    })
}

/// Returns a client of it.
fn assert_reads(cluster: &Cluster, volume: &str, content: &[u8]) -> Client {
    let mut client = Client::open(&cluster.socket(), volume).unwrap();
    for (offset, expected) in (0..).step_by(MIB).zip(content.chunks(MIB)) {
        let found = client.read(offset, expected.len());
        assert_same_bytes(&found, expected, &format!("{volume} from byte {offset}"));
    }
    client
}

/// The volume reads as it was written, takes writes, and keeps both through another start.
fn assert_opens_whole(golden: Golden) {
    let (mut cluster, mut content) = golden.start(&[]);
    let content = content.get_mut("vol0").unwrap();
    let mut client = assert_reads(&cluster, "vol0", content);
    assert_eq!(await_all_whole(&cluster, 1)[0]["size_bytes"], content.len());
    // Parts of blocks: within old data, across its end, and in a hole.
    for offset in [4608, (256 << 10) - 512, 3 * MIB + 512] {
        content[offset..][..1024].copy_from_slice(&noise(offset as u64, 1024));
        client.write(offset, &content[offset..][..1024]);
    }
    drop(client);
    cluster.relay.stop();
    cluster.replicas.iter_mut().for_each(Process::stop);
    (0..3).for_each(|index| cluster.restart_replica(index));
    cluster.restart_relay();
    await_all_whole(&cluster, 1);
    assert_reads(&cluster, "vol0", content);
    // It also fails if a busy machine costs a replica its place meanwhile.
    until("a verification with every replica", || {
        let before = cluster.with_all_connected(|| cluster.disconnections());
        let (code, report) = cluster.command("verify").outcome();
        assert!(code == Some(0) || cluster.disconnections() > before, "{report}");
        (code == Some(0)).then_some(())
    });
    cluster.await_all_current();
    cluster.relay.stop();
    cluster.replicas.iter_mut().for_each(Process::stop);
    for index in 0..3 {
        // A device may be longer than its volume.
        let image = &cluster.image(index)[..content.len()];
        assert_same_bytes(image, content, &format!("replica {index}'s image"));
    }
}

#[test]
fn replicas_that_stopped_cleanly_open_whole() {
    assert_opens_whole(Golden::unpack("stopped", Scratch::on_disk()));
}

#[test]
fn replicas_that_were_killed_with_dirty_regions_open_whole() {
    assert_opens_whole(Golden::unpack("killed", Scratch::on_disk()));
}

#[test]
fn a_replica_that_missed_writes_gets_them() {
    assert_opens_whole(Golden::unpack("lagging", Scratch::in_memory()));
}

#[test]
fn a_repair_that_was_cut_short_ends() {
    assert_opens_whole(Golden::unpack("repairing", Scratch::in_memory()));
}

#[test]
fn replicas_on_block_devices_open_whole() {
    with_loop_devices(|| {
        let golden = Golden::unpack("devices", Scratch::in_memory());
        let _disks = golden.attach_disks();
        assert_opens_whole(golden);
    });
}

#[test]
fn a_byte_that_changed_before_the_first_start_is_mended() {
    let golden = Golden::unpack("commanded", Scratch::in_memory());
    golden.rot(1, 5000);
    assert_ne!(golden.scratch.read("replica-1/vol0.img")[5000], golden.content["vol0"][5000]);
    let (mut cluster, content) = golden.start(&[]);
    await_all_whole(&cluster, 2);
    until("the mending", || {
        (cluster.command("verify --volume vol0 --repair").outcome().0 == Some(0)).then_some(())
    });
    cluster.relay.stop();
    cluster.replicas.iter_mut().for_each(Process::stop);
    (1..4).for_each(|index| assert_same_bytes(&cluster.image(index), &content["vol0"], "an image"));
}

/// The relay's flags name only `vol0`, and the members that it began with.
fn assert_commands_hold(cluster: &Cluster, content: &BTreeMap<String, Vec<u8>>) {
    let describe = |volume: &Value| {
        let replicas = volume["replicas"].as_array().unwrap().iter();
        let mut addresses: Vec<_> = replicas.map(|replica| replica["address"].as_str()).collect();
        addresses.sort();
        let settings = ["size_bytes", "durability", "nvme_hosts"].map(|key| &volume[key]);
        (volume["name"].as_str().unwrap().to_owned(), json!([settings, addresses]))
    };
    let found = Value::from_iter(await_all_whole(cluster, 2).iter().map(describe));
    let expected = json!({
        "vol0": [[4 * MIB, "always", []], cluster.addresses[1..]],
        "made": [[3 * MIB, "always", ["nqn.2026-01.org.example:a"]], cluster.addresses[..3]],
    });
    assert_eq!(found, expected);
    content.iter().for_each(|(volume, content)| _ = assert_reads(cluster, volume, content));
}

#[test]
fn a_relay_remembers_its_volumes_and_their_members() {
    let (mut cluster, content) = Golden::unpack("commanded", Scratch::in_memory()).start(&[]);
    assert_commands_hold(&cluster, &content);
    cluster.relay.stop();
    cluster.restart_relay();
    assert_commands_hold(&cluster, &content);
}

/// An etcd, perhaps with the golden keys, and its endpoint.
#[cfg(feature = "etcd")]
fn etcd_for(golden: &Golden, has_keys: bool) -> Option<(Process, String)> {
    use crate::support::etcd::start_etcd_in;
    use crate::support::unused_host;

    crate::support::tools::have(&["etcd", "etcdctl"]).then_some(())?;
    let host = unused_host();
    let (etcd, endpoint) = (start_etcd_in(&golden.scratch, &host), format!("{host}:23790"));
    let keys = String::from_utf8(golden.scratch.read("etcd.keys")).unwrap();
    for pair in keys.lines().collect::<Vec<_>>().chunks(2).filter(|_| has_keys) {
        until("etcd to take a key", || {
            let mut put = std::process::Command::new("etcdctl");
            put.args(["--endpoints", &endpoint, "put"]).args(pair);
            put.output().unwrap().status.success().then_some(())
        });
    }
    Some((etcd, endpoint))
}

#[test]
#[cfg(feature = "etcd")]
fn volumes_come_back_from_etcd_from_a_relay_of_it_or_from_both() {
    for (has_keys, has_relay) in [(true, false), (false, true), (true, true)] {
        let golden = Golden::unpack("etcd", Scratch::in_memory());
        let Some((_etcd, endpoint)) = etcd_for(&golden, has_keys) else { return };
        if !has_relay {
            std::fs::remove_dir_all(golden.scratch.path("relay")).unwrap();
        }
        let (cluster, content) = golden.start(&["--etcd", &endpoint, "--name", "new"]);
        until("etcd", || (cluster.status()["etcd"]["connected"] == true).then_some(()));
        assert_commands_hold(&cluster, &content);
    }
}

#[test]
#[cfg(feature = "etcd")]
fn a_relay_that_is_upgraded_second_still_applies_its_config() {
    let golden = Golden::unpack("etcd", Scratch::in_memory());
    let Some((_etcd, endpoint)) = etcd_for(&golden, true) else { return };
    let old = golden.scratch.path("old");
    std::fs::rename(golden.scratch.path("relay"), &old).unwrap();
    let (mut cluster, content) = golden.start(&["--etcd", &endpoint, "--name", "first"]);
    assert_commands_hold(&cluster, &content);
    cluster.addresses.truncate(3);
    let flags = ["--etcd", &endpoint, "--name", "second", "--durability=flush"];
    let second = cluster.spawn_relay("old", &flags);
    second.ready_line();
    cluster.relay.stop();
    until("the second relay's setting", || {
        let volume = &crate::support::process::status(&old)["volumes"][0];
        (volume["state"] == "serving" && volume["durability"] == "flush").then_some(())
    });
}

//! `volume create --from`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use crate::support::cluster::up;
use crate::support::nbd::Client;
use crate::support::process::{command_in, error_code, status};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

/// A volume's part of the status of the relay in `dir`, or null.
pub(crate) fn volume_in(dir: &str, name: &str) -> Value {
    let volumes = status(dir)["volumes"].as_array().unwrap().clone();
    volumes.into_iter().find(|volume| volume["name"] == name).unwrap_or_default()
}

#[track_caller]
pub(crate) fn open(dir: &str, export: &str) -> Client {
    until("the export", || Client::open(&format!("{dir}/nbd.sock"), export).ok())
}

#[track_caller]
pub(crate) fn snapshots_of(dir: &str, volume: &str) -> Vec<String> {
    let list = command_in(dir, &format!("snapshot list --volume {volume} --json")).succeeds();
    let list: Value = serde_json::from_str(&list).unwrap();
    let names = list["snapshots"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
    names.map(Into::into).collect()
}

#[test]
fn a_clone_has_its_snapshots_size_bytes_and_holes_and_then_goes_its_own_way() {
    const SIZE: usize = 8 * MIB + 512;
    let scratch = Scratch::on_disk();
    let (_tercet, mut client) = up(&scratch, &["--size", &SIZE.to_string()]);
    let (dir, mut expected) = (scratch.path("up"), vec![0; SIZE]);
    let scattered = (0..16).map(|index| (2 * MIB + index * 256 * 1024 + 512, 512));
    for (offset, length) in scattered.chain([(4096, 300 * 1024), (SIZE - 1024, 1024)]) {
        expected[offset..][..length].copy_from_slice(&noise(offset as u64, length));
        client.write(offset, &expected[offset..][..length]);
    }
    command_in(&dir, "snapshot create then").succeeds();
    command_in(&dir, "volume grow --size 16MiB").succeeds();
    client.write(0, &noise(1, 4 * MIB));

    assert_eq!(error_code(&dir, "volume create copy --from vol0/never"), "no-such-snapshot");
    assert_eq!(error_code(&dir, "volume create copy --from none/then"), "no-such-volume");
    assert_eq!(error_code(&dir, "volume create vol0 --from vol0/then"), "volume-exists");
    let answer = command_in(&dir, "volume create copy --from vol0/then").succeeds();
    assert_contains(&answer, "from vol0/then");
    let [source, clone] = ["vol0", "copy"].map(|name| volume_in(&dir, name));
    assert_eq!((&clone["size_bytes"], &clone["places"]), (&SIZE.into(), &source["places"]));
    assert_eq!(snapshots_of(&dir, "copy"), [""; 0]);
    let mut copy = Client::open(&scratch.path("up/nbd.sock"), "copy").unwrap();
    assert_same_bytes(&copy.read(0, SIZE), &expected, "the clone");
    let used = fs::metadata(scratch.path("up/replica-0/copy.img")).unwrap().blocks() * 512;
    assert!(used < MIB as u64, "the clone takes {used} bytes");

    copy.write(0, &[7; 4096]);
    assert_same_bytes(&open(&dir, "vol0/then").read(0, SIZE), &expected, "the snapshot");
    command_in(&dir, "snapshot delete then --volume vol0").succeeds();
    expected[..4096].fill(7);
    assert_same_bytes(&copy.read(0, SIZE), &expected, "the clone, without its snapshot");
}

#[test]
fn the_api_makes_a_clone_once_and_takes_no_other_volume_for_it() {
    let scratch = Scratch::in_memory();
    let (_tercet, api) = crate::api::up(&scratch);
    let (dir, create) = (scratch.path("up"), "PUT /v1/volumes/copy");
    open(&dir, "vol0").write(0, &[3; 4096]);
    command_in(&dir, "snapshot create then").succeeds();
    let wanted = json!({"from": "vol0/then", "size_bytes": MIB});
    api.refuses(409, "invalid-argument", create, json!({"from": "vol0/then", "size_bytes": 512}));
    api.refuses(409, "volume-exists", "PUT /v1/volumes/vol0", wanted.clone());
    api.expect(201, create, wanted.clone());
    assert!(api.was_done(create, wanted));
    assert_eq!(open(&dir, "copy").read(0, 4096), [3; 4096]);
}

fn filled_bytes(dir: &str) -> Option<u64> {
    volume_in(dir, "copy")["filling"]["bytes_done"].as_u64()
}

#[test]
fn a_clone_is_shut_until_it_is_full_and_goes_on_after_each_crash() {
    let (scratch, data) = (Scratch::in_memory(), noise(2, 32 * MIB));
    let flags = ["--size", "32MiB", "--repair-rate", "1MiB"];
    let (mut tercet, mut client) = up(&scratch, &flags);
    let (dir, socket) = (scratch.path("up"), scratch.path("up/nbd.sock"));
    client.write(0, &data);
    command_in(&dir, "snapshot create then").succeeds();
    let creation = command_in(&dir, "volume create copy --from vol0/then --durability flush");
    // The first crash comes as early as the clone is sure to last.
    until("the clone", || (volume_in(&dir, "copy")["epoch"].as_u64()? > 0).then_some(()));
    let mut reached = 0;
    for _ in 0..2 {
        tercet.kill();
        tercet = up(&scratch, &flags).0;
        let refusal = Client::open(&socket, "copy").err().unwrap();
        assert_contains(&refusal.to_string(), "being filled");
        reached = until("progress", || {
            let bytes = filled_bytes(&dir).unwrap();
            assert!(bytes >= reached, "it has started over");
            (bytes > reached).then_some(bytes)
        });
    }
    drop(creation);
    assert_eq!(error_code(&dir, "snapshot delete then --volume vol0"), "in-use");
    assert_eq!(error_code(&dir, "volume delete vol0 --yes"), "in-use");
    assert_eq!(error_code(&dir, "snapshot create early --volume copy"), "read-only");
    assert_eq!(error_code(&dir, "mirror promote --volume copy"), "invalid-argument");
    let (code, report) = command_in(&dir, "status").outcome();
    assert_eq!(code, Some(1));
    assert_contains(&report, "no clients until it is filled from vol0/then");

    command_in(&dir, "volume set vol0 --repair-rate 1GiB").succeeds();
    assert_same_bytes(&open(&dir, "copy").read(0, data.len()), &data, "the clone");
    assert_eq!(filled_bytes(&dir), None);
}

#[cfg(feature = "etcd")]
#[test]
fn a_clone_follows_its_source_from_relay_to_relay_until_it_is_full() {
    let (mut farm, data) = (crate::hosts::farm::Farm::start("abc", "10m"), noise(3, 32 * MIB));
    let other = farm.spawn_relay("other");
    other.ready_line();
    let dirs = [farm.relay_dir(), farm.scratch.path("other")];
    farm.command("volume create base --size 32MiB --copies 2 --prefer other").succeeds();
    open(&dirs[1], "base").write(0, &data);
    farm.command("snapshot create then --volume base").succeeds();
    farm.command("volume set base --repair-rate 1MiB").succeeds();
    let _creation = farm.command("volume create copy --from base/then --prefer relay");
    let reached = until("progress", || filled_bytes(&dirs[0]).filter(|&bytes| bytes > 0));

    farm.command("handover --volume base --to relay").succeeds();
    until("the clone to follow", || {
        (volume_in(&dirs[0], "copy")["state"] == "serving").then_some(())
    });
    assert!(filled_bytes(&dirs[0]).unwrap() >= reached);
    farm.relay.stop();
    until("the source", || (volume_in(&dirs[1], "base")["state"] == "serving").then_some(()));
    command_in(&dirs[1], "volume set base --repair-rate 1GiB").succeeds();
    assert_same_bytes(&open(&dirs[1], "copy").read(0, data.len()), &data, "the clone");
    assert_eq!(volume_in(&dirs[1], "copy")["copies"], 2);
}

//! Snapshots on disks that fill, rot and lose power, and on each kind of disk.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::cluster::Cluster;
use crate::support::damage::{Platter, STORES};
use crate::support::failing_disk::with_failing_disks;
use crate::support::load::{Load, OnClose};
use crate::support::loop_device::{Loop, with_loop_devices};
use crate::support::model::{BLOCK, CHUNK, Model, SECTOR};
use crate::support::mount::{Mount, scratch_on};
use crate::support::nbd::{Client, ENOSPC, Request, TRIM, WRITE};
use crate::support::scratch::Scratch;
use crate::support::site::Site;
use crate::support::tools::have;
use crate::support::{MIB, assert_same_bytes, gate_or_soak, noise, until};

fn take(cluster: &Cluster, name: &str) {
    cluster.command(&format!("snapshot create {name}")).succeeds();
}

fn read(cluster: &Cluster, name: &str, length: usize) -> Vec<u8> {
    let mut client = Client::open(&cluster.socket(), &format!("vol0/{name}")).unwrap();
    (0..length).step_by(MIB).flat_map(|at| client.read(at, MIB.min(length - at))).collect()
}

#[track_caller]
fn assert_holds(cluster: &Cluster, name: &str, content: &[u8]) {
    assert_same_bytes(&read(cluster, name, content.len()), content, name);
}

fn kept_bytes(cluster: &Cluster, index: usize) -> usize {
    fs::metadata(cluster.file(index, "snap")).map_or(0, |file| file.blocks() as usize * 512)
}

/// Whole blocks, parts of blocks, a hole, a trim, and the short last block.
fn change_in_every_way(model: &mut Model) {
    let size = model.content.len();
    model.write(0, 3 * CHUNK);
    model.write(5 * CHUNK + SECTOR, BLOCK);
    model.write(size - 2 * CHUNK, BLOCK);
    model.write(size - SECTOR, SECTOR);
    model.zero(Request::new(TRIM, 4 * CHUNK - BLOCK, CHUNK));
}

fn keeps_snapshots_through_a_kill(mut cluster: Cluster, flags: &[&str]) {
    let size = cluster.volume()["size_bytes"].as_u64().unwrap() as usize;
    let mut model = Model::new(cluster.client(), size);
    model.write(0, MIB);
    let moments = ["first", "second"].map(|name| {
        take(&cluster, name);
        let content = model.content.clone();
        change_in_every_way(&mut model);
        (name, content)
    });
    cluster.kill_all();
    cluster.start_all(&mut model, flags);
    moments.iter().for_each(|(name, content)| assert_holds(&cluster, name, content));
    model.assert_reads_all();
    for (name, _) in &moments {
        cluster.command(&format!("snapshot delete {name}")).succeeds();
    }
    // ext4 may keep a block of its own for the file's extents.
    until("the space to be free", || (kept_bytes(&cluster, 0) <= BLOCK).then_some(()));
}

#[test]
fn every_store_keeps_snapshots_through_a_kill_and_frees_their_space() {
    for (store, scratch) in STORES {
        let cluster = Cluster::with_store(scratch(), store, 1, 2 * MIB + SECTOR);
        keeps_snapshots_through_a_kill(cluster, &["--store", store]);
    }
}

#[test]
fn a_replica_on_a_device_keeps_snapshots_in_its_directory() {
    with_loop_devices(|| {
        let disks = Scratch::in_memory();
        let device = Loop::new(&disks, "disk", &vec![0; 4 * MIB], "4096");
        let flags = ["--device", &device.path];
        let cluster = Cluster::with_replica_flags(Scratch::on_disk(), 2 * MIB, &[&flags]);
        keeps_snapshots_through_a_kill(cluster, &flags);
    });
}

#[test]
fn verify_heals_a_kept_block_that_has_rotted() {
    let mut cluster = Cluster::with_store(Scratch::on_disk(), "auto", 2, 2 * MIB);
    let mut model = cluster.fill(MIB);
    take(&cluster, "old");
    let content = model.content.clone();
    model.write(0, MIB);
    cluster.settle(&mut model);
    Platter::open(&cluster.file(0, "snap")).rot(5 * BLOCK);
    cluster.await_verified("");
    assert_eq!(cluster.volume()["replicas"][0]["mended_blocks"], 1);

    // Now the second has nothing to offer.
    fs::remove_file(cluster.file(1, "snap")).unwrap();
    cluster.restart_relay();
    assert_holds(&cluster, "old", &content);
    cluster.await_verified("");
    assert!(kept_bytes(&cluster, 1) >= MIB);
}

#[test]
fn a_member_that_has_lost_its_map_is_repaired_and_a_lone_one_waits_for_an_operator() {
    let mut cluster = Cluster::with_store(Scratch::in_memory(), "auto", 3, 2 * MIB);
    let mut model = cluster.fill(MIB);
    take(&cluster, "old");
    let content = model.content.clone();
    model.write(0, MIB);
    cluster.settle(&mut model);
    cluster.stop_all();
    fs::remove_file(cluster.file(0, "snapmap")).unwrap();
    Platter::open(&cluster.file(1, "snapmap")).rot(40);
    cluster.start_all(&mut model, &[]);
    cluster.await_all_current();
    cluster.replicas[2].stop();
    assert_holds(&cluster, "old", &content);

    cluster.relay.stop();
    for index in 0..2 {
        cluster.replicas[index].stop();
        fs::remove_file(cluster.file(index, "snapmap")).unwrap();
        cluster.respawn_replica(index, &[]);
    }
    cluster.relay = cluster.spawn_relay("relay", &[]);
    cluster.relay.await_log("lost the map of their snapshots");
    cluster.command("volume accept-loss").succeeds();
    cluster.await_state("serving");
    model.client = cluster.client();
    model.assert_reads_all();
    assert!(Client::open(&cluster.socket(), "vol0/old").is_err());
}

#[test]
fn deleting_a_snapshot_that_has_filled_the_devices_lets_writes_resume() {
    const DATA: usize = 16 * MIB;
    if !have(&["mkfs.ext4"]) {
        return;
    }
    with_loop_devices(|| {
        for (store, format) in [("mmap", Mount::tmpfs as fn(usize) -> Mount), ("auto", Mount::ext4)]
        {
            let mounts = [32 * MIB; 3].map(format);
            let mut cluster = Cluster::with_store(scratch_on(&mounts), store, 3, DATA);
            let (mut model, before) = (cluster.fill(DATA), cluster.upheavals());
            take(&cluster, "old");
            let (content, mut writer) = (model.content.clone(), cluster.client());

            let is_full = || cluster.volume()["full"] == true;
            let waits = (0..DATA).step_by(CHUNK).any(|offset| {
                let (was_full, data) = (is_full(), &mut model.content[offset..][..CHUNK]);
                data.copy_from_slice(&noise(1 + offset as u64, CHUNK));
                writer.send(Request::new(WRITE, offset, CHUNK), data).unwrap();
                let is_answered = until("an answer or a full disk", || {
                    (writer.has_input() || was_full || is_full()).then(|| writer.has_input())
                });
                !is_answered || writer.reply().unwrap() != (0, 0)
            });
            assert!(waits && is_full(), "{store}");
            model.write(0, CHUNK);
            assert_holds(&cluster, "old", &content);
            cluster.command("snapshot delete old").succeeds();
            assert_eq!(writer.reply().unwrap(), (0, 0));
            until("health", || cluster.is_healthy().then_some(()));
            assert_eq!(cluster.upheavals().0, before.0);
            cluster.settle(&mut model);
            cluster.stop_and_expect(&model);
        }
    });
}

#[test]
fn a_trim_that_a_nearly_full_device_cannot_keep_costs_no_epoch() {
    const DATA: usize = 40 * MIB;
    with_loop_devices(|| {
        // The image frees nothing, since it is thick.
        let mounts = [72 * MIB; 3].map(Mount::tmpfs);
        let cluster = Cluster::with_store(scratch_on(&mounts), "mmap", 3, MIB);
        cluster.command("volume create big --size 40MiB --thick").succeeds();
        let (mut client, content) =
            (Client::open(&cluster.socket(), "big").unwrap(), noise(1, DATA));
        (0..DATA).step_by(MIB).for_each(|at| client.write(at, &content[at..][..MIB]));
        cluster.command("snapshot create old --volume big").succeeds();
        let epoch = || {
            cluster.status()["volumes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["epoch"].as_u64().unwrap())
                .sum::<u64>()
        };
        let before = epoch();
        assert_eq!(client.call(Request::new(TRIM, 0, DATA), &[]), ENOSPC);
        let mut old = Client::open(&cluster.socket(), "big/old").unwrap();
        assert_same_bytes(&old.read(0, 16 * MIB), &content[..16 * MIB], "the snapshot");
        cluster.command("snapshot delete old --volume big").succeeds();
        assert_eq!(client.call(Request::new(TRIM, 0, DATA), &[]), 0);
        assert_eq!(epoch(), before);
    });
}

#[test]
fn snapshots_under_load_outlast_power_cuts_on_ext4_and_xfs_devices() {
    const SIZE: usize = 4 * MIB;
    if !have(&["mkfs.xfs"]) {
        return;
    }
    with_failing_disks(|| {
        for format in [Mount::ext4_on, Mount::xfs_on] {
            let (mut site, mut moments) =
                (Site::start(1, format, "4MiB", "--durability=always"), vec![]);
            for round in 0..gate_or_soak(2, 10) {
                site.cluster.client().write(0, &vec![0; SIZE]);
                let load = Load::start(&site.cluster.socket(), SIZE, OnClose::Stop);
                load.await_answers(300);
                let name = format!("round-{round}");
                take(&site.cluster, &name);
                let content = read(&site.cluster, &name, SIZE);
                load.await_answers(fastrand::u64(1..300));
                site.cut_power([0.5, 0.0][round % 2]);
                let history = load.finish();
                history.check(&content, |_| 0);
                moments.push((name, content));
                site.restart();
                history.check_acknowledged(&site.cluster.client().read(0, SIZE));
                moments
                    .iter()
                    .for_each(|(name, content)| assert_holds(&site.cluster, name, content));
            }
        }
    });
}

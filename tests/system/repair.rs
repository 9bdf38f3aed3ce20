//! Bringing a replica back, under load and through interruptions.

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use crate::support::cluster::{Cluster, Fabric, await_all_current, up};
use crate::support::load::{Load, OnClose};
use crate::support::process::{Process, TERCET, refusal, status};
use crate::support::scratch::Scratch;
use crate::support::tools::run;
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};
use crate::watching::report;

fn copied(cluster: &Cluster, index: usize) -> usize {
    cluster.volume()["replicas"][index]["repair_bytes_copied"].as_u64().unwrap() as usize
}

fn await_copying(cluster: &Cluster, index: usize) {
    let before = copied(cluster, index);
    until("the repair to copy", || (copied(cluster, index) > before).then_some(()));
}

fn set_rate(cluster: &Cluster, rate: &str) {
    run(TERCET, &["volume", "set", "--dir", &cluster.scratch.path("relay"), "--repair-rate", rate]);
}

/// Replica 2 has missed the second half, which is returned, and a slow repair has begun.
fn in_mid_repair(fabric: Fabric) -> (Cluster, Vec<u8>) {
    let (mut cluster, content) = (Cluster::start(fabric, "128MiB"), noise(1, 64 * MIB));
    cluster.replicas[2].stop();
    let mut client = cluster.client();
    for (index, half) in content.chunks(32 * MIB).enumerate() {
        client.write((2 + index) * 32 * MIB, half);
    }
    set_rate(&cluster, "1MiB");
    cluster.restart_replica(2);
    await_copying(&cluster, 2);
    (cluster, content)
}

#[test]
fn a_killed_replica_copies_only_what_it_missed() {
    let mut cluster = Cluster::start_in(Scratch::on_disk(), Fabric::Shm, "512MiB");
    let (mut client, content) = (cluster.client(), noise(1, 32 * MIB));
    (0..16).for_each(|index| client.write(index * 32 * MIB, &content));
    for (byte, restart) in
        [(1, None), (2, Some(Process::stop as fn(&mut _))), (3, Some(Process::kill))]
    {
        let mut client = cluster.client();
        cluster.await_all_current();
        cluster.await_caught_up(&mut client);
        cluster.replicas[2].kill();
        cluster.await_replica(2, "down");
        (0..16).for_each(|index| client.write(index * 32 * MIB + 4096, &[byte; 4096]));
        if let Some(end) = restart {
            end(&mut cluster.relay);
            cluster.restart_relay();
        }
        let before = copied(&cluster, 2);
        cluster.restart_replica(2);
        cluster.await_replica(2, "current");
        assert_eq!(copied(&cluster, 2) - before, 2 * MIB);
    }
    cluster.await_all_current();
    cluster.stop_and_compare();
}

#[test]
fn a_killed_replica_that_the_majority_needs_rereads_nothing_that_it_had() {
    let mut cluster = Cluster::start_in(Scratch::on_disk(), Fabric::Tcp, "256MiB");
    let (mut client, content) = (cluster.client(), noise(1, 32 * MIB));
    cluster.replicas[2].kill();
    cluster.await_replica(2, "down");
    (0..4).for_each(|index| client.write(index * 64 * MIB, &content));
    // Its last checksums are only in memory.
    (0..4).for_each(|index| client.write(index * 64 * MIB, &content[..4096]));
    cluster.replicas[1].kill();
    cluster.await_state("no-quorum");
    cluster.restart_replica(1);
    cluster.relay.await_log("compared 0 B, replaced 0 B, and took the checksums");

    cluster.replicas[0].kill();
    cluster.await_replica(0, "down");
    cluster.restart_replica(2);
    for index in 0..4 {
        assert_same_bytes(&client.read(index * 64 * MIB, content.len()), &content, "the volume");
    }
    assert_eq!(cluster.volume()["replicas"][1]["bad_blocks"], 0);
}

#[test]
fn the_rate_cap_holds_and_can_be_changed_live() {
    let (mut cluster, content) = in_mid_repair(Fabric::Shm);
    // Before the load, under which the target may be dismissed and its repair begin anew.
    let repair = until("an estimate", || {
        Some(cluster.volume()["replicas"][2]["repair"].take()).filter(|repair| {
            repair["bytes_done"].as_u64() > Some(0) && repair["seconds_left"].is_u64()
        })
    });
    assert_eq!(repair["bytes_total"], 64 * MIB);
    assert!(repair["seconds_left"].as_u64() > Some(10));
    let dir = cluster.scratch.path("relay");
    assert_contains(&report(&dir).1, "of 64.0 MiB, about");

    let load = Load::start(&cluster.socket(), MIB, OnClose::Fail);
    let start = Instant::now();
    let before = copied(&cluster, 2);
    until("two more MiB", || (copied(&cluster, 2) >= before + 2 * MIB).then_some(()));
    cluster.await_replica(2, "repairing");
    let bytes = copied(&cluster, 2) - before;
    // The figures in `status` may be a quarter of a second old, and steps were in flight.
    assert!(bytes as f64 <= (start.elapsed().as_secs_f64() + 0.75) * MIB as f64, "{bytes}");

    assert_contains(
        &refusal(&["volume", "set", "--dir", &dir, "--repair-rate", "0"]),
        "from 1.0 MiB",
    );
    let other = ["volume", "set", "--dir", &dir, "--volume", "other", "--repair-rate", "1G"];
    assert_contains(&refusal(&other), "no volume named other");
    set_rate(&cluster, "1GiB/s");
    assert_eq!(cluster.volume()["repair_rate_bytes"], 1 << 30);
    cluster.await_all_current();
    load.await_answers(100);
    let history = load.finish();
    cluster.await_all_current();
    let image = cluster.stop_and_compare();
    history.check_acknowledged(&image);
    assert_same_bytes(&image[64 * MIB..], &content, "what was missed");
}

#[test]
fn a_half_repaired_replica_that_starts_first_overwrites_nothing() {
    let (mut cluster, content) = in_mid_repair(Fabric::Shm);
    cluster.relay.kill();
    cluster.replicas.iter_mut().for_each(Process::kill);
    cluster.restart_replica(2);
    cluster.relay = cluster.spawn_relay("relay", &[]);
    cluster.relay.await_log("is down");
    cluster.await_replica(2, "stale");
    assert_eq!(cluster.volume()["state"], "no-quorum");
    cluster.restart_replica(1);
    cluster.await_state("serving");
    set_rate(&cluster, "1GiB");
    cluster.restart_replica(0);
    cluster.await_all_current();
    assert_same_bytes(&cluster.stop_and_compare()[64 * MIB..], &content, "what was missed");
}

#[test]
fn a_repair_converges_though_its_source_and_target_are_cut() {
    // Five, so that a majority remains and the cap keeps the repair going through every cut.
    let (mut cluster, target) = (Cluster::of(5, Scratch::in_memory(), Fabric::Tcp, "64MiB"), 4);
    let load = Load::start(&cluster.socket(), 64 * MIB, OnClose::Resend);
    cluster.replicas[target].kill();
    load.await_answers(5000);
    set_rate(&cluster, "1MiB");
    cluster.restart_replica(target);
    let (mut dice, [kill, stop]) = (fastrand::Rng::with_seed(1), [Process::kill, Process::stop]);
    // Among equals the source is the last.
    for (victim, end) in [(target, kill), (3, stop), (target, stop), (target, kill), (3, kill)] {
        let (before, answers) = (copied(&cluster, target), dice.u64(1..1000));
        until("a repair to cut", || {
            // A dismissal beside a cut costs the majority, which lifts the cap and ends the repair.
            if cluster.volume()["replicas"][target]["state"] == "current" {
                cluster.replicas[target].kill();
                load.await_answers(5000);
                cluster.restart_replica(target);
                return None;
            }
            (copied(&cluster, target) > before).then(|| load.await_answers(answers))?;
            (cluster.volume()["replicas"][target]["state"] == "repairing").then_some(())
        });
        end(&mut cluster.replicas[victim]);
        cluster.restart_replica(victim);
    }
    cluster.relay.stop();
    cluster.restart_relay();
    set_rate(&cluster, "1GiB");
    cluster.await_all_current();
    load.await_answers(100);
    let history = load.finish();
    cluster.await_all_current();
    history.check_acknowledged(&cluster.stop_and_compare());
}

#[test]
fn damaged_stamps_are_not_believed() {
    // The sector of entries, and the first region's stamps.
    for page in [4, 5] {
        let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
        let mut client = cluster.client();
        client.write(0, &noise(1, MIB));
        cluster.await_caught_up(&mut client);
        cluster.replicas[1].stop();
        cluster.await_replica(1, "down");
        for (name, offset) in [("vol0.meta", page * 4096 + 9), ("vol0.img", 700_000)] {
            let path = cluster.scratch.path(&format!("replica-1/{name}"));
            fs::File::options()
                .write(true)
                .open(path)
                .unwrap()
                .write_all_at(b"rot", offset)
                .unwrap();
        }
        cluster.restart_replica(1);
        assert_eq!(cluster.await_replica(1, "current")["repair_bytes_copied"], 128 << 10);
        assert_same_bytes(&cluster.stop_and_compare(), &noise(1, MIB), "the image");
    }
}

#[test]
fn holes_are_not_reread_after_a_kill() {
    let scratch = Scratch::on_disk();
    let (mut tercet, mut client) = up(&scratch, &["--size", "64GiB", "--replicas", "2"]);
    (0..64).for_each(|index| client.write(index << 30, &[1; 4096]));
    tercet.kill();
    // The kernel counts the bytes of this store's reads, also those from holes.
    let (tercet, mut client) = up(&scratch, &["--store", "threads"]);
    await_all_current(&scratch.path("up"));
    let counts = fs::read_to_string(tercet.proc_path("io")).unwrap();
    let read: usize = counts.split_whitespace().nth(1).unwrap().parse().unwrap();
    // Each replica has 8 MiB in chunks with data.
    assert!((16 * MIB..40 * MIB).contains(&read), "{read} bytes were read");
    let replicas = status(&scratch.path("up"))["volumes"][0]["replicas"].take();
    assert_eq!([0, 1].map(|index| &replicas[index]["repair_bytes_copied"]), [0, 0]);
    assert_eq!(client.read(63 << 30, 8192), [[1; 4096], [0; 4096]].concat());
}

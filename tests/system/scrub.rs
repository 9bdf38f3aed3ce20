//! The passes that a relay runs by itself, and what it tells of the damage that it finds.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use serde_json::{Value, json};

use crate::support::cluster::{Cluster, Fabric, up};
use crate::support::nbd::{Client, EIO, READ, Request};
use crate::support::process::{Process, SHARED_HOST, status};
use crate::support::scratch::{Scratch, only_volume};
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};
use crate::watching::{await_event, await_report, events_in, report};

const BLOCK: usize = 4096;

/// Changes a byte as a failing disk would. The replica learns of nothing until the result is
/// dropped.
#[must_use]
pub(crate) fn rot(dir: &str, offset: usize) -> File {
    let image = File::options().read(true).write(true).open(format!("{dir}/vol0.img")).unwrap();
    let (mut byte, modified) = ([0], image.metadata().unwrap().modified().unwrap());
    image.read_exact_at(&mut byte, offset as u64).unwrap();
    image.write_all_at(&[!byte[0]], offset as u64).unwrap();
    image.set_modified(modified).unwrap();
    image.sync_all().unwrap();
    image
}

/// A cluster whose every replica holds `data`.
pub(crate) fn filled(scratch: Scratch, size: &str, data: &[u8]) -> Cluster {
    let cluster = Cluster::start_in(scratch, Fabric::Shm, size);
    let mut client = cluster.client();
    client.write(0, data);
    cluster.await_caught_up(&mut client);
    client.flush();
    cluster
}

fn scrub_of(dir: &str) -> Value {
    status(dir)["volumes"][0]["scrub"].take()
}

fn await_scrub(dir: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    until(what, || Some(scrub_of(dir)).filter(&holds))
}

fn has_finished(scrub: &Value) -> bool {
    !scrub["last_finished_unix_ms"].is_null()
}

fn offset(scrub: &Value) -> u64 {
    scrub["bytes_done"].as_u64().unwrap()
}

#[test]
fn a_scrub_mends_what_nobody_reads_and_names_the_replica() {
    let data = noise(1, MIB);
    let mut cluster = filled(Scratch::in_memory(), "64MiB", &data);
    let (dir, scrub) = (cluster.scratch.path("relay"), cluster.volume()["scrub"].take());
    assert!(scrub["every_ms"] == 7 * 86_400_000 && !has_finished(&scrub), "{scrub}");
    let _image = rot(&cluster.scratch.path("replica-2"), 5 * BLOCK + 9);
    cluster.restart_relay_with("scrub_every = '1s'");

    let event = await_event(&dir, "bad-block");
    assert_eq!(event["replica"], cluster.addresses[2]);
    assert_eq!(event["cause"], "4096 bytes at 20480: mended");
    await_event(&dir, "scrubbed");
    let volume = cluster.volume();
    let counts = |field: &str| [0, 1, 2].map(|index| volume["replicas"][index][field].clone());
    assert_eq!([counts("bad_blocks"), counts("mended_blocks")], [[0, 0, 1]; 2]);
    assert!(has_finished(&volume["scrub"]));
    await_report(&dir, 0, "1 bad block found, 1 mended");
    assert_same_bytes(&cluster.stop_and_compare()[..MIB], &data, "the images");
}

#[test]
fn a_scrub_goes_on_after_a_stop_a_kill_and_a_verify() {
    let scratch = Scratch::in_memory();
    let (mut tercet, mut client) = up(&scratch, &["--size", "32MiB", "--scrub-every", "never"]);
    let dir = scratch.path("up");
    assert_eq!(scrub_of(&dir)["every_ms"], Value::Null);
    (0..32).for_each(|index| client.write(index * MIB, &noise(1, MIB)));
    drop(client);
    tercet.stop();
    let (mut tercet, _) = up(&scratch, &["--scrub-every", "1s", "--scrub-rate", "1MiB"]);
    let before = offset(&await_scrub(&dir, "some progress", |scrub| offset(scrub) > MIB as u64));
    tercet.stop();

    // No new scrub is due within this period, so only the old one can run.
    let slow = ["--scrub-every", "1d", "--scrub-rate", "1MiB"];
    let (mut tercet, _) = up(&scratch, &slow);
    let resumed = offset(&await_scrub(&dir, "it to go on", |scrub| scrub["running"] == true));
    assert!(resumed >= before, "{resumed} after {before}");
    let stored = until("a save of its progress", || {
        let mut file: Value = serde_json::from_slice(&scratch.read("up/relay.json")).unwrap();
        only_volume(&mut file)["notes"]["scrub"]["offset"].as_u64().filter(|&at| at > resumed)
    });
    tercet.kill();
    let (mut tercet, _) = up(&scratch, &slow);
    assert!(offset(&await_scrub(&dir, "it to go on", |scrub| scrub["running"] == true)) >= stored);

    let verify = |flags: &[&str]| {
        until("a pass with every member", || {
            let mut verify = Process::spawn(&[&["verify", "--dir", &dir], flags].concat());
            (verify.outcome().0 == Some(0)).then_some(())
        });
    };
    verify(&[]);
    let scrub = await_scrub(&dir, "it to go on", |scrub| scrub["running"] == true);
    assert!(offset(&scrub) >= stored && !has_finished(&scrub), "{scrub}");
    verify(&["--repair"]);
    let scrub = scrub_of(&dir);
    assert!(has_finished(&scrub) && scrub["running"] == false && offset(&scrub) == 0, "{scrub}");
    tercet.stop();
    let _tercet = up(&scratch, &slow);
    assert_eq!(scrub_of(&dir), scrub);
}

#[test]
fn the_period_outlasts_restarts_and_a_clock_that_jumped_back() {
    for (since_unix_ms, period) in [(1_000, "366d"), (u64::MAX / 2, "1h")] {
        let scratch = Scratch::in_memory();
        up(&scratch, &["--size", "1MiB"]).0.stop();
        let mut file: Value = serde_json::from_slice(&scratch.read("up/relay.json")).unwrap();
        let since = &mut only_volume(&mut file)["notes"]["scrub"]["since_unix_ms"];
        assert!(std::mem::replace(since, since_unix_ms.into()).is_u64());
        scratch.write("up/relay.json", file.to_string());
        let _tercet = up(&scratch, &["--scrub-every", period]);
        await_scrub(&scratch.path("up"), "a scrub", has_finished);
    }
}

#[test]
fn only_four_volumes_are_scrubbed_at_once_and_all_get_their_turn() {
    let scratch = Scratch::in_memory();
    let serve = |flags: &[&str]| {
        let volume =
            |index| format!("[[volume]]\nname = 'v{index}'\nsize = '2M'\nreplicas = ['local:r']\n");
        let volumes: String = (0..6).map(volume).collect();
        let config = scratch.write("tercet.toml", format!("dir = 'relay'\n{volumes}"));
        Process::start(&[&["serve", "--config", &config], flags, &SHARED_HOST].concat())
    };
    let mut tercet = serve(&[]);
    for name in (0..6).map(|index| format!("v{index}")) {
        Client::open(&scratch.path("relay/nbd.sock"), &name).unwrap().write(0, &noise(1, 2 * MIB));
    }
    tercet.stop();
    let (_tercet, mut most) = (serve(&["--scrub-every", "1s", "--scrub-rate", "1MiB"]), 0);
    until("a scrub of each", || {
        let volumes = status(&scratch.path("relay"))["volumes"].take();
        let scrubs = || volumes.as_array().unwrap().iter().map(|volume| &volume["scrub"]);
        most = most.max(scrubs().filter(|scrub| scrub["running"] == true).count());
        scrubs().all(has_finished).then_some(())
    });
    assert!((1..=4).contains(&most), "{most} at once");
}

#[test]
fn a_changed_image_is_not_healthy_until_the_relay_has_checked_it() {
    let data = noise(2, MIB);
    let mut cluster = filled(Scratch::in_memory(), "1MiB", &data);
    let dir = cluster.scratch.path("relay");
    cluster.restart_relay_with("scrub_every = 'never'");
    drop(rot(&cluster.scratch.path("replica-1"), MIB - 1));
    await_report(&dir, 1, &format!("replica {} may have been changed", cluster.addresses[1]));
    let event = await_event(&dir, "check-needed");
    assert_eq!(event["replica"], cluster.addresses[1]);
    await_report(&dir, 0, "1 bad block found, 1 mended");
    assert_eq!(cluster.volume()["replicas"][1]["image_changes"], 1);
    assert_same_bytes(&cluster.stop_and_compare(), &data, "the images");
}

#[test]
fn a_replica_whose_checksums_were_deleted_gets_new_ones() {
    let mut cluster = filled(Scratch::in_memory(), "1MiB", &noise(3, MIB));
    let dir = cluster.scratch.path("relay");
    cluster.replicas[0].stop();
    fs::remove_file(cluster.scratch.path("replica-0/vol0.sums")).unwrap();
    cluster.restart_replica(0);
    assert_contains(await_event(&dir, "check-needed")["cause"].as_str().unwrap(), "unsummed");
    await_event(&dir, "scrubbed");
    until("its checksums", || {
        cluster.volume()["replicas"][0]["needs_check"].is_null().then_some(())
    });
    await_report(&dir, 0, "healthy");
    assert_eq!(events_in(&dir, "bad-block"), [Value::Null; 0]);
}

#[test]
fn a_lost_range_is_remembered_until_it_is_written() {
    let mut cluster = filled(Scratch::in_memory(), "1MiB", &noise(4, MIB));
    let (dir, at) = (cluster.scratch.path("relay"), 40 * BLOCK);
    let _images =
        [0, 1, 2].map(|index| rot(&cluster.scratch.path(&format!("replica-{index}")), at));
    assert_eq!(cluster.client().call(Request::new(READ, at, BLOCK), &[]), EIO);
    let cause = await_event(&dir, "data-lost")["cause"].take();
    assert_contains(cause.as_str().unwrap(), "4096 bytes at 163840");
    let lost = "4.0 KiB are lost, and reads of them fail (4096 bytes at 163840)";
    await_report(&dir, 1, lost);

    cluster.relay.stop();
    cluster.restart_relay();
    assert_eq!(report(&dir).0, 1);
    await_report(&dir, 1, lost);
    assert_eq!(cluster.volume()["lost_ranges"], json!([{"offset": at, "length": BLOCK}]));
    cluster.client().write(at, &[1; BLOCK]);
    await_report(&dir, 0, "healthy");
}

#[test]
fn an_erased_image_is_mended_without_flooding_the_journal() {
    let mut cluster = filled(Scratch::in_memory(), "16MiB", &noise(5, 16 * MIB));
    let (dir, image) = (cluster.scratch.path("relay"), rot(&cluster.scratch.path("replica-0"), 0));
    // Every other block, so that no two join into one range.
    for offset in (0..16 * MIB).step_by(2 * BLOCK) {
        image.write_all_at(&[0; BLOCK], offset as u64).unwrap();
    }
    // The relay may notice the foreign writes first, and mend some of them by itself.
    assert_contains(&cluster.command("verify --repair").outcome().1, "the replicas agree");
    assert_same_bytes(&cluster.stop_and_compare(), &noise(5, 16 * MIB), "the images");
    let events = events_in(&dir, "bad-block");
    assert!((2..40).contains(&events.len()), "{events:?}");
    assert_contains(&json!(events).to_string(), " more: mended");
}

#[cfg(feature = "etcd")]
#[test]
fn the_next_relay_goes_on_with_a_scrub_and_the_first_is_not_fenced_by_its_floors() {
    use crate::support::etcd::start_etcd;
    use crate::support::process::command_in;
    use crate::support::unused_host;

    if !crate::support::tools::have(&["etcd"]) {
        return;
    }
    let (mut cluster, host) =
        (filled(Scratch::in_memory(), "32MiB", &noise(6, 32 * MIB)), unused_host());
    let (_etcd, etcd) = (start_etcd(&cluster, &host), format!("{host}:23790"));
    let dirs = ["relay", "other"].map(|name| cluster.scratch.path(name));
    cluster.relay.stop();
    let flags = |name, period| {
        ["--etcd", &etcd, "--name", name, "--scrub-every", period, "--scrub-rate", "1MiB"]
    };
    cluster.relay = cluster.spawn_relay("relay", &flags("relay", "1s"));
    cluster.relay.ready_line();
    until("etcd", || (status(&dirs[0])["etcd"]["connected"] == true).then_some(()));
    // By its own clock, no scrub is due for a day.
    let other = cluster.spawn_relay("other", &flags("other", "1d"));
    other.ready_line();
    let shared = offset(&await_scrub(&dirs[1], "progress in etcd", |scrub| offset(scrub) > 0));

    command_in(&dirs[0], "handover --to other").succeeds();
    assert!(offset(&await_scrub(&dirs[1], "it to go on", |it| it["running"] == true)) >= shared);
    Client::connect(&format!("{}/nbd.sock", dirs[1])).write(0, &[1; 512]);
    command_in(&dirs[1], "handover --to relay").succeeds();
    assert_eq!(cluster.client().read(0, 512), [1; 512]);
    assert_eq!(dirs.map(|dir| events_in(&dir, "went-back").len()), [0, 0]);
}

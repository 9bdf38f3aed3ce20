//! `tercet snapshot` and the schedule, and what snapshots survive.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileExt;

use serde_json::{Value, json};
use tercet_control::admin::{self, ErrorCode, Refusal, Request, SnapshotAction, VolumeChange};

use crate::metrics::{scrape, value};
use crate::support::cluster::{Cluster, Fabric, up};
use crate::support::load::{Load, OnClose};
use crate::support::loop_device::with_loop_devices;
use crate::support::mount::{Mount, scratch_on};
use crate::support::nbd::{self, Client, TRIM};
use crate::support::process::{Process, command_in, error_code, refusal, status};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_contains, assert_same_bytes, gate_or_soak, noise, nvme, until};
use crate::watching::{await_event, await_report, events_in};

const RUNBOOKS: &str = include_str!("../../docs/runbooks.md");

fn list(dir: &str) -> Vec<Value> {
    let text = command_in(dir, "snapshot list --json").succeeds();
    serde_json::from_str::<Value>(&text).unwrap()["snapshots"].as_array().unwrap().clone()
}

fn names(snapshots: &[Value]) -> Vec<&str> {
    snapshots.iter().map(|snapshot| snapshot["name"].as_str().unwrap()).collect()
}

fn summary(dir: &str) -> Value {
    status(dir)["volumes"][0]["snapshots"].take()
}

/// `export` is a volume, or `VOLUME/SNAPSHOT`.
#[track_caller]
fn assert_holds(dir: &str, export: &str, expected: &[u8]) {
    let mut client = until(export, || Client::open(&format!("{dir}/nbd.sock"), export).ok());
    assert_same_bytes(&client.read(0, expected.len()), expected, export);
}

/// A relay learns a moment later that a client has hung up.
fn await_no_clients(dir: &str) {
    until("the clients to leave", || {
        (status(dir)["volumes"][0]["clients"] == json!([])).then_some(())
    });
}

/// As `snapshot create`, without a process for each.
fn create(dir: &str, name: &str) -> Result<String, ErrorCode> {
    let change = VolumeChange::Snapshot(name.parse().unwrap(), SnapshotAction::Create);
    let answer = admin::ask(dir.as_ref(), &Request::Change { volume: None, change }, |_| {});
    answer.map_err(|error| Refusal::of(&error).code)
}

#[test]
fn snapshots_are_taken_listed_and_deleted_and_show_in_status_events_and_metrics() {
    let scratch = Scratch::in_memory();
    let (tercet, mut client) = up(&scratch, &["--size=4MiB", "--metrics=127.0.0.1:0"]);
    let (dir, odd) = (scratch.path("up"), "é 'b' \"$c\"");
    assert_eq!(list(&dir), Vec::<Value>::new());
    let (first, mut second) = (noise(1, MIB), noise(1, MIB));
    client.write(0, &first);
    assert_eq!(command_in(&dir, "snapshot create a").succeeds(), "created vol0/a\n");
    second[..MIB / 4].fill(2);
    client.write(0, &second[..MIB / 4]);
    Process::spawn(&["snapshot", "create", odd, "--dir", &dir]).succeeds();
    client.write(MIB / 2, &[3; 8192]);

    let held = |all: &[Value]| Vec::from_iter(all.iter().map(|it| it["held_bytes"].clone()));
    let all = until("their space", || Some(list(&dir)).filter(|all| held(all) == [MIB / 4, 8192]));
    assert_eq!(names(&all), ["a", odd]);
    assert_eq!(json!([all[0]["size_bytes"], all[0]["maker"]]), json!([4 * MIB, "user"]));
    assert_contains(
        &command_in(&dir, "snapshot list").succeeds(),
        "4.0 MiB  256.0 KiB  user     a\n",
    );
    let (found, newest) = (summary(&dir), &all[1]["created_unix_ms"]);
    assert_eq!(json!([found["count"], found["mode"]]), json!([2, "writable"]));
    assert_eq!(found["newest_unix_ms"], *newest);
    await_report(&dir, 0, "snapshots 2, the newest ");
    let metrics = scrape(&tercet.address("metrics"));
    assert_eq!(value(&metrics, r#"volume_snapshots{volume="vol0"}"#), 2.0);
    let time = value(&metrics, r#"volume_newest_snapshot_timestamp_seconds{volume="vol0"}"#);
    assert_eq!(time, newest.as_f64().unwrap() / 1e3);
    assert_holds(&dir, &format!("vol0/{odd}"), &second);

    assert_eq!(error_code(&dir, "snapshot create a"), "snapshot-exists");
    assert_eq!(error_code(&dir, "snapshot delete b"), "no-such-snapshot");
    assert_eq!(error_code(&dir, "snapshot rollback b"), "no-such-snapshot");
    assert_eq!(error_code(&dir, "snapshot list --volume db"), "no-such-volume");
    for (name, cause) in
        [("x/y", "has a slash"), (&"x".repeat(65), "1 to 64 bytes"), ("", "1 to 64")]
    {
        assert_contains(&refusal(&["snapshot", "create", name, "--dir", &dir]), cause);
    }
    assert_contains(&refusal(&["volume", "create", "vol0/a", "--size=1MiB"]), "has a slash");
    command_in(&dir, "volume delete vol0").fails_with("vol0 and its 2 snapshots, for good");

    Process::spawn(&["snapshot", "delete", odd, "--dir", &dir]).succeeds();
    until("a to get its blocks", || (held(&list(&dir)) == [MIB / 4 + 8192]).then_some(()));
    assert_holds(&dir, "vol0/a", &first);
    assert_eq!(await_event(&dir, "snapshot-deleted")["cause"], odd);
    assert_eq!(events_in(&dir, "snapshot-created").len(), 2);
}

#[test]
fn a_volume_takes_512_snapshots_from_callers_at_once_and_then_refuses() {
    let scratch = Scratch::in_memory();
    let (mut tercet, mut client) = up(&scratch, &["--size=1MiB"]);
    let dir = scratch.path("up");
    client.write(0, &[1; 4096]);
    let take = |caller: usize| {
        Vec::from_iter((0..130).map(|index| create(&dir, &format!("{caller}{index:063}"))))
    };
    let answers = std::thread::scope(|scope| {
        [0, 1, 2, 3].map(|caller| scope.spawn(move || take(caller))).map(|it| it.join().unwrap())
    });
    let refusals = Vec::from_iter(answers.concat().into_iter().filter_map(Result::err));
    assert_eq!(refusals, [ErrorCode::LimitReached; 8]);
    command_in(&dir, "snapshot create more").fails_with("at most 512 snapshots; delete one");
    client.write(0, &[2; 4096]);

    // The schedule says that it cannot, once, and goes on when it can.
    command_in(&dir, "volume set --snapshot-every 1s --snapshot-keep 1").succeeds();
    await_report(
        &dir,
        1,
        "its schedule of snapshots has failed, and tries again: vol0: a volume has at most",
    );
    let before = list(&dir);
    assert!(before.len() == 512 && before.iter().all(|snapshot| snapshot["maker"] == "user"));
    for name in &names(&before)[..2] {
        command_in(&dir, &format!("snapshot delete {name}")).succeeds();
    }
    await_report(&dir, 0, "one every 1s, keeping 1");
    await_event(&dir, "schedule-failed");
    assert_eq!(events_in(&dir, "schedule-failed").len(), 1);

    tercet.stop();
    let _tercet = up(&scratch, &[]);
    assert_eq!(names(&list(&dir))[..510], names(&before)[2..]);
    assert_holds(&dir, &format!("vol0/{}", names(&before)[2]), &[1; 4096]);
}

#[test]
fn a_rollback_waits_for_no_clients_of_any_kind_and_can_be_undone() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, mut client) = nvme::up(&scratch, &["--size=4MiB"]);
    let dir = scratch.path("up");
    let mut old = noise(1, 4 * MIB);
    old[2 * MIB..].fill(0);
    client.write(0, &old[..2 * MIB]);
    command_in(&dir, "snapshot create old").succeeds();
    let mut new = noise(2, 4 * MIB);
    client.write(0, &new);
    assert_eq!(client.call(nbd::Request::new(TRIM, 0, MIB), &[]), 0);
    new[..MIB].fill(0);
    command_in(&dir, "snapshot create new").succeeds();

    command_in(&dir, "snapshot rollback old").fails_with("has clients connected (nbd-");
    assert_same_bytes(&client.read(0, 4 * MIB), &new, "the volume");
    drop(client);
    await_no_clients(&dir);
    let controller = host.attach();
    command_in(&dir, "snapshot rollback old").fails_with("has clients connected (nvme-");
    drop(controller);
    await_no_clients(&dir);

    for (name, expected) in [("old", &old), ("new", &new)] {
        let mut reader = Client::open(&scratch.path("up/nbd.sock"), "vol0/new").unwrap();
        let answer = command_in(&dir, &format!("snapshot rollback {name}")).succeeds();
        assert_eq!(answer, format!("rolled vol0 back to {name}\n"));
        assert_same_bytes(&reader.read(0, 4 * MIB), &new, "the snapshot");
        assert_holds(&dir, "vol0", expected);
        drop(reader);
        await_no_clients(&dir);
    }
    assert_eq!(names(&list(&dir)), ["old", "new"]);
    let causes = |word| Vec::from_iter(events_in(&dir, word).iter().map(|it| it["cause"].clone()));
    until("the events", || (causes("rolled-back") == ["old", "new"]).then_some(()));
    assert_eq!(causes("rolling-back"), ["old", "new"]);
}

/// Either the rollback is refused and the client's write stays, or the client comes after it.
#[test]
fn a_client_that_races_a_rollback_is_never_cut_off_by_it() {
    let scratch = Scratch::in_memory();
    let (_tercet, mut client) = up(&scratch, &["--size=1MiB"]);
    let (dir, socket) = (scratch.path("up"), scratch.path("up/nbd.sock"));
    client.write(0, &[1; 4096]);
    command_in(&dir, "snapshot create a").succeeds();
    drop(client);
    let change =
        VolumeChange::Snapshot("a".parse().unwrap(), SnapshotAction::RollBack { id: None });
    let (request, mut outcomes) = (Request::Change { volume: None, change }, BTreeSet::new());
    let mut rounds = 0..;
    while rounds.next() < Some(gate_or_soak(40, 200)) || outcomes.len() < 2 {
        await_no_clients(&dir);
        let roll_back = || admin::ask::<String>(dir.as_ref(), &request, |_| {});
        let (answer, mut client) = std::thread::scope(|scope| {
            let (rollback, head_start) = (scope.spawn(roll_back), fastrand::usize(..3));
            (0..head_start).for_each(|_| _ = status(&dir));
            let mut client = until("the volume", || Client::open(&socket, "").ok());
            client.write(0, &[2; 4096]);
            (rollback.join().unwrap(), client)
        });
        assert_eq!(client.read(0, 4096), [2; 4096]);
        assert!(answer.as_ref().err().is_none_or(|it| Refusal::of(it).code == ErrorCode::InUse));
        outcomes.insert(answer.is_ok());
    }
}

/// The full disks hold the rollback still, since it has to keep what it overwrites for `new`.
#[test]
fn a_rollback_that_waits_for_a_full_device_shows_its_progress_and_outlasts_its_relay() {
    with_loop_devices(|| {
        let mounts = [96 * MIB; 3].map(Mount::tmpfs);
        let mut cluster = Cluster::start_in(scratch_on(&mounts), Fabric::Shm, "16MiB");
        let (dir, [old, new]) =
            (cluster.scratch.path("relay"), [1, 2].map(|seed| noise(seed, 16 * MIB)));
        for (name, content) in [("old", &old), ("new", &new)] {
            let mut client = cluster.client();
            client.write(0, content);
            cluster.await_caught_up(&mut client);
            cluster.command(&format!("snapshot create {name}")).succeeds();
        }
        let ballast = |mount: &Mount| format!("{}/ballast", mount.path);
        for mount in &mounts {
            let space = rustix::fs::statvfs(&*mount.path).unwrap();
            let bytes = (space.f_bavail * space.f_frsize) as usize - 2 * MIB;
            fs::write(ballast(mount), vec![1; bytes]).unwrap();
        }
        await_no_clients(&dir);
        let command = cluster.command("snapshot rollback old");
        command.await_log("rolling back: ");
        until("full disks", || (cluster.volume()["full"] == true).then_some(()));
        cluster.relay.kill();
        command.fails_with("goes on when it is back");
        cluster.restart_relay();

        await_report(&dir, 1, "; rolling back to old, at ");
        let found = summary(&dir);
        assert!(found["mode"] == "rolling-back" && found["rollback"]["bytes_total"] == 16 * MIB);
        let refused = Client::open(&cluster.socket(), "vol0").err().unwrap();
        assert_contains(&refused.to_string(), "rolled back");
        assert_eq!(error_code(&dir, "snapshot create third"), "busy");
        assert_eq!(error_code(&dir, "snapshot rollback new"), "busy");
        assert_eq!(error_code(&dir, "snapshot delete old"), "in-use");
        let command = cluster.command("snapshot rollback old");
        command.await_log("rolling back: ");
        mounts.iter().for_each(|mount| fs::remove_file(ballast(mount)).unwrap());
        command.succeeds();
        assert_holds(&dir, "vol0", &old);
        assert_holds(&dir, "vol0/new", &new);
    });
}

#[test]
fn a_block_of_a_snapshot_that_no_member_has_fails_verify_and_is_a_concern_until_it_is_deleted() {
    let scratch = Scratch::in_memory();
    let (tercet, mut client) =
        up(&scratch, &["--size=1MiB", "--replicas=1", "--metrics=127.0.0.1:0"]);
    let (dir, old) = (scratch.path("up"), noise(1, 4096));
    client.write(0, &old);
    command_in(&dir, "snapshot create a").succeeds();
    client.write(0, &[2; 4096]);
    command_in(&dir, "verify").succeeds();
    let find = || scratch.read("up/replica-0/vol0.snap").chunks(4096).position(|it| it == old);
    let place = until("the old block to be kept", find);
    let kept = fs::File::options().write(true).open(scratch.path("up/replica-0/vol0.snap"));
    kept.unwrap().write_all_at(&[0; 512], place as u64 * 4096).unwrap();

    let (code, text) = command_in(&dir, "verify --repair").outcome();
    assert_contains(&text, "no reachable member can mend 1 bad block of its snapshots");
    assert_eq!(code, Some(1));
    await_report(&dir, 1, "has lost 1 block of snapshots");
    let series =
        format!(r#"replica_lost_snapshot_blocks{{volume="vol0",replica="local:{dir}/replica-0"}}"#);
    assert_eq!(value(&scrape(&tercet.address("metrics")), &series), 1.0);
    command_in(&dir, "snapshot delete a").succeeds();
    await_report(&dir, 0, "healthy");
    command_in(&dir, "verify").succeeds();
}

#[test]
fn the_runbook_rolls_a_volume_back() {
    let cluster = Cluster::start(Fabric::Tcp, "4MiB");
    let (dir, good, bad) = (cluster.scratch.path("relay"), noise(1, MIB), noise(2, MIB));
    cluster.command("volume set --snapshot-every 1h").succeeds();
    cluster.client().write(0, &good);
    cluster.command("snapshot create monday").succeeds();
    cluster.client().write(0, &bad);
    await_no_clients(&dir);

    let section = RUNBOOKS.split_once("## Rolling back").unwrap().1;
    let script = section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0;
    for line in script.lines() {
        let words = line.strip_prefix("tercet ").unwrap().split_once(" --dir D").unwrap().0;
        cluster.command(&words.replace("SNAPSHOT", "monday")).succeeds();
    }
    assert_holds(&dir, "vol0", &good);
    assert_holds(&dir, "vol0/before-rollback", &bad);
    assert_eq!(summary(&dir)["every_ms"], Value::Null);
}

#[test]
fn a_schedule_keeps_its_count_and_leaves_other_snapshots_alone() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let dir = cluster.scratch.path("relay");
    cluster.command("snapshot create auto-mine").succeeds();
    cluster.restart_relay_with("snapshot_every = '1s'\nsnapshot_keep = 2");
    let ids = |all: &[Value]| Vec::from_iter(all.iter().map(|it| it["id"].as_u64().unwrap()));
    let is_pruned = |all: &Vec<Value>| matches!(ids(all)[..], [1, older, _] if older > 2);
    let all = until("the first to be deleted", || Some(list(&dir)).filter(is_pruned));
    assert_eq!(
        json!(Vec::from_iter(all.iter().map(|it| &it["maker"]))),
        json!(["user", "schedule", "schedule"])
    );
    assert!(names(&all)[1].starts_with("auto-2") && names(&all)[1].contains('Z'));
    assert_contains(
        await_event(&dir, "snapshot-deleted")["cause"].as_str().unwrap(),
        "of the schedule",
    );

    cluster.command("volume set --snapshot-keep 1").succeeds();
    until("only one to be kept", || (list(&dir).len() == 2).then_some(()));
    assert_eq!(names(&list(&dir))[0], "auto-mine");
    for (flag, cause) in
        [("--snapshot-keep=0", "from 1 to 500"), ("--snapshot-every=10ms", "1s to 366d")]
    {
        assert_contains(&refusal(&["volume", "set", flag, "--dir", &dir]), cause);
    }
    cluster
        .command("volume create db --size 1MiB --snapshot-every 1d --snapshot-keep 7")
        .succeeds();
    let theirs = status(&dir)["volumes"][1]["snapshots"].take();
    assert_eq!(json!([theirs["every_ms"], theirs["keep"]]), json!([86_400_000, 7]));
}

#[test]
fn snapshots_survive_growth_and_the_replacement_of_every_member_under_load() {
    let mut cluster = Cluster::start(Fabric::Tcp, "4MiB");
    let dir = cluster.scratch.path("relay");
    let read = |name: &str, size| {
        Client::open(&format!("{dir}/nbd.sock"), &format!("vol0/{name}")).unwrap().read(0, size)
    };
    let (load, mut taken) = (Load::start(&cluster.socket(), 2 * MIB, OnClose::Fail), Vec::new());
    let mut take = |cluster: &Cluster, name: &str, size| {
        load.await_answers(100);
        cluster.command(&format!("snapshot create {name}")).succeeds();
        taken.push((name.to_owned(), read(name, size)));
    };
    take(&cluster, "small", 4 * MIB);
    cluster.command("volume grow --size 6MiB").succeeds();
    cluster.client().write(5 * MIB, &noise(1, MIB));
    for index in 0..3 {
        take(&cluster, &format!("before-{index}"), 6 * MIB);
        let (new, old) = (cluster.add_replica(), &cluster.addresses[index]);
        cluster.await_all_current();
        cluster.command(&format!("member replace {old} {new}")).succeeds();
        cluster.replicas[index].kill();
    }
    load.finish();

    let sizes = Vec::from_iter(list(&dir).iter().map(|it| it["size_bytes"].clone()));
    assert_eq!(sizes, [4, 6, 6, 6].map(|count| count * MIB));
    assert!(taken.windows(2).all(|pair| pair[0].1[..2 * MIB] != pair[1].1[..2 * MIB]));
    for (name, content) in &taken {
        assert_same_bytes(&read(name, content.len()), content, name);
    }
    cluster.await_all_current();
    cluster.command("verify").succeeds();
    await_no_clients(&dir);
    cluster.command("snapshot rollback small").succeeds();
    assert_holds(&dir, "vol0", &[&taken[0].1[..], &vec![0; 2 * MIB]].concat());
}

#[cfg(feature = "etcd")]
#[test]
fn snapshots_and_their_schedule_follow_a_failover_and_any_relay_takes_the_commands() {
    if !crate::support::tools::have(&["etcd"]) {
        return;
    }
    let mut farm = crate::hosts::farm::Farm::start("abc", "10m");
    farm.command("volume create db --size 1MiB --prefer relay").succeeds();
    let (other, dir) = (farm.spawn_relay("other"), farm.scratch.path("other"));
    other.ready_line();
    until("a standby", || (status(&dir)["volumes"][0]["served_by"] == "relay").then_some(()));
    let (old, new) = (noise(1, MIB), noise(2, MIB));
    farm.client("db").write(0, &old);
    command_in(&dir, "snapshot create old").succeeds();
    farm.client("db").write(0, &new);
    command_in(&dir, "volume set --snapshot-every 1s --snapshot-keep 1").succeeds();
    let newest = || list(&dir).pop().filter(|snapshot| snapshot["maker"] == "schedule");
    until("a scheduled snapshot", newest);
    let standby = summary(&dir);
    assert_eq!(json!([standby["count"], standby["every_ms"]]), json!([null, 1000]));

    farm.relay.kill();
    until("the failover", || (status(&dir)["volumes"][0]["state"] == "serving").then_some(()));
    await_event(&dir, "snapshot-created");
    await_event(&dir, "snapshot-deleted");
    assert_eq!(names(&list(&dir))[0], "old");
    assert_holds(&dir, "db", &new);
    await_no_clients(&dir);
    command_in(&dir, "snapshot rollback old").succeeds();
    assert_holds(&dir, "db", &old);
}

//! `tercet volume`: create, list, grow and delete.

use std::fs;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
use serde_json::{Value, json};

use crate::support::cluster::{Cluster, Fabric, await_all_current, up};
use crate::support::load::{Load, OnClose};
use crate::support::nbd::Client;
use crate::support::process::{Process, command_in, error_code, status};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

fn sizes(dir: &str) -> Value {
    let list: Value =
        serde_json::from_str(&command_in(dir, "volume list --json").succeeds()).unwrap();
    list["volumes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|volume| json!([volume["name"], volume["size_bytes"]]))
        .collect()
}

#[test]
fn creation_and_deletion_outlast_a_restart_with_the_old_flags() {
    let scratch = Scratch::in_memory();
    let (dir, socket, name) = (scratch.path("up"), scratch.path("up/nbd.sock"), "d\"b$é");
    let (mut relay, first) = up(&scratch, &["--size=1MiB"]);
    let run = |words: &str| command_in(&dir, words);
    run(&format!("volume create {name} --size 2MiB --durability always")).succeeds();
    Client::open(&socket, name).unwrap().write(MIB, &[7; 512]);
    run(&format!("volume create {name} --size 2MiB")).fails_with("already");
    run("volume create odd --size 1000").fails_with("multiple of 512");
    run(&format!("volume create far --size 1M --replica shm:{dir}/absent"))
        .fails_with("needs every replica");
    run("volume grow --size 3M").fails_with("name one with --volume");
    run("volume delete vol0").fails_with("--yes");
    run("volume delete vol0 --yes").fails_with("1 clients connected");
    drop(first);
    until("the client's end", || {
        (run("volume delete vol0 --yes").outcome().0 == Some(0)).then_some(())
    });
    assert!(!fs::exists(scratch.path("up/replica-2/vol0.img")).unwrap());

    relay.kill();
    let flags = ["up", "--dir", &dir, "--size=1MiB", "--cores=any"];
    let mut relay = Process::start(&flags);
    assert_eq!(sizes(&dir), json!([[name, 2 * MIB]]));
    assert_eq!(status(&dir)["volumes"][0]["durability"], "always");
    assert_contains(&run("volume list").succeeds(), name);
    assert_eq!(Client::open(&socket, name).unwrap().read(MIB, 512), [7; 512]);
    assert!(Client::open(&socket, "").is_err(), "the default export has moved to another volume");

    run("volume create vol0 --size 3MiB").succeeds();
    assert_eq!(Client::connect(&socket).read(0, MIB), vec![0; MIB]);
    relay.stop();
    let _relay = up(&scratch, &["--size=1MiB"]);
    assert_eq!(sizes(&dir), json!([["vol0", 3 * MIB], [name, 2 * MIB]]));
}

#[test]
fn a_deletion_finishes_by_itself_and_spares_a_new_volume_of_the_same_name() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let ([a, b, c], spare) = (cluster.addresses.clone().try_into().unwrap(), cluster.add_replica());
    cluster.replicas[1].kill();
    assert_contains(&cluster.command("volume delete vol0 --yes").succeeds(), &b);
    cluster.relay.kill();
    cluster.restart_relay();
    let status = cluster.status();
    assert_eq!(
        (&status["volumes"], &status["pending_deletions"][0]["replicas"]),
        (&json!([]), &json!([b]))
    );
    cluster.command(&format!("volume create vol0 --size 1M --replica {a} {c} {spare}")).succeeds();
    cluster.client().write(0, &[2; 512]);

    cluster.restart_replica(1);
    until("the deletion to end", || {
        (cluster.status()["pending_deletions"] == json!([])).then_some(())
    });
    assert_eq!(
        fs::read_dir(cluster.scratch.path("replica-1"))
            .unwrap()
            .flatten()
            .filter(|file| file.file_name().to_string_lossy().starts_with("vol0"))
            .count(),
        0
    );
    assert_eq!(cluster.client().read(0, 512), [2; 512]);
}

#[test]
fn a_volume_grows_under_load_and_a_replica_that_was_away_follows() {
    for scratch in [Scratch::in_memory(), Scratch::on_disk()] {
        // The last chunk is short, and the new size needs another group of regions.
        let (old, new) = (MIB + 512, 5000 * MIB);
        let mut cluster = Cluster::start_in(scratch, Fabric::Shm, &old.to_string());
        cluster.client().write(MIB, &[3; 512]);
        let load = Load::start(&cluster.socket(), MIB, OnClose::Fail);
        cluster.replicas[0].kill();
        cluster.await_replica(0, "down");
        cluster.command("volume grow --size 1MiB").fails_with("never shrinks");
        cluster.command(&format!("volume grow vol0 --size {new}")).succeeds();
        load.await_answers(100);
        let (mut client, data) = (cluster.client(), noise(1, 4096));
        assert_eq!(client.read(MIB, 1024), [[3; 512], [0; 512]].concat());
        [old, new - 4096].into_iter().for_each(|offset| client.write(offset, &data));
        let history = load.finish();

        cluster.restart_replica(0);
        cluster.await_all_current();
        cluster.relay.kill();
        cluster.replicas[1].kill();
        cluster.replicas[2].stop();
        cluster.restart_replica(2);
        cluster.relay = cluster.spawn_relay("relay", &["--size", &old.to_string()]);
        cluster.relay.ready_line();
        let mut client = cluster.client();
        history.check_acknowledged(&client.read(0, MIB));
        for offset in [old, new - 4096] {
            assert_same_bytes(&client.read(offset, 4096), &data, "the new space");
        }
        assert_eq!(
            fs::metadata(cluster.scratch.path("replica-0/vol0.img")).unwrap().len(),
            new as u64
        );
    }
}

#[test]
fn a_growth_that_the_mappings_have_no_addresses_for_is_refused() {
    let scratch = Scratch::in_memory();
    let (tercet, mut client) = up(&scratch, &["--size", "1MiB"]);
    let dir = scratch.path("up");
    client.write(0, &[1; 512]);
    // Enough for one image of 1 TiB, and not for all three.
    let limit = Rlimit { current: Some(2500 << 30), ..getrlimit(Resource::As) };
    prlimit(Some(tercet.pid()), Resource::As, limit).unwrap();
    command_in(&dir, "volume grow --size 1TiB").fails_with("cannot be mapped");
    client.write(512, &[2; 512]);
    for size in [2 * MIB, 3 * MIB] {
        command_in(&dir, &format!("volume grow --size {size}")).succeeds();
        Client::connect(&scratch.path("up/nbd.sock")).write(size - 512, &[3; 512]);
    }
    await_all_current(&dir);
    assert_eq!(client.read(0, 1024), [[1; 512], [2; 512]].concat());
}

#[test]
fn a_kill_at_any_moment_of_a_growth_leaves_the_old_size_or_the_new() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    for size in (2..12).map(|size| size * MIB) {
        cluster.client().write(size - MIB - 512, &[9; 512]);
        let words = format!("volume grow --size {size}");
        let mut growing = cluster.command(&words);
        // The moment of the fault, and no wait for anything.
        std::thread::sleep(Duration::from_micros(fastrand::u64(..25_000)));
        let replica = fastrand::usize(..3);
        cluster.replicas[replica].kill();
        cluster.relay.kill();
        let has_grown = growing.outcome().0 == Some(0);
        cluster.restart_replica(replica);
        cluster.restart_relay();
        let found = cluster.volume()["size_bytes"].take();
        assert!(found == size || (!has_grown && found == size - MIB), "{found} for {size}");
        until("the growth", || (cluster.command(&words).outcome().0 == Some(0)).then_some(()));
        assert_eq!(cluster.client().read(size - MIB - 512, 1024), [[9; 512], [0; 512]].concat());
    }
    cluster.await_all_current();
    assert_eq!(cluster.stop_and_compare().len(), 11 * MIB);
}

#[test]
fn a_setting_lasts_and_takes_effect_or_the_answer_says_when() {
    let scratch = Scratch::in_memory();
    let (dir, flags) = (scratch.path("up"), ["--size=1MiB", "--durability=flush"]);
    let (mut tercet, mut client) = up(&scratch, &flags);
    let set = |words: &str| command_in(&dir, &format!("volume set {words}")).succeeds();
    let volume = || status(&dir)["volumes"][0].take();
    let nqn = "nqn.2014-08.org.example:one";
    client.write(0, &[5; 512]);

    set(&format!(
        "--repair-rate 3MiB --scrub-every 1s --scrub-rate 2MiB --nvme-host {nqn} --prefer b"
    ));
    until("a scrub", || volume()["scrub"]["last_finished_unix_ms"].as_u64());
    set("vol0 --scrub-every never --scrub-rate=");
    assert_contains(&set("--no-quorum-timeout 5s"), "goes on with its old");
    assert_eq!(client.read(0, 512), [5; 512]);
    assert_contains(&set("--durability always"), "connect again");
    client.assert_closed();
    let settings = || {
        let it = volume();
        json!([
            it["durability"],
            it["repair_rate_bytes"],
            it["scrub"]["every_ms"],
            it["nvme_hosts"],
            it["prefer"]
        ])
    };
    let expected = json!(["always", 3 * MIB, null, [nqn], "b"]);
    assert_eq!((settings(), volume()["state"].take()), (expected.clone(), "serving".into()));

    // The old flags undo nothing.
    tercet.stop();
    let (_tercet, mut client) = up(&scratch, &flags);
    assert_eq!((settings(), client.read(0, 512)), (expected, vec![5; 512]));
    drop(client);
    until("the client to go", || volume()["clients"].as_array().unwrap().is_empty().then_some(()));
    assert_eq!(
        set("--durability flush --any-nvme-host --prefer="),
        "vol0: set durability, nvme_hosts, prefer\n"
    );
    assert_eq!(settings(), json!(["flush", 3 * MIB, null, [], null]));

    for (words, code) in [
        ("volume set --scrub-rate 1", "invalid-argument"),
        ("volume set --no-quorum-timeout soon", "invalid-argument"),
        ("volume set other --repair-rate 1GiB", "no-such-volume"),
        ("volume set --copies 3 --repair-rate 1GiB", "etcd-unavailable"),
        ("volume create more --size 1M --copies 3", "etcd-unavailable"),
        ("host drain h0", "etcd-unavailable"),
        ("rebalance", "etcd-unavailable"),
    ] {
        assert_eq!(error_code(&dir, words), code, "{words}");
    }
    assert_eq!(volume()["repair_rate_bytes"], 3 * MIB);
}

#[test]
fn one_command_refills_a_new_disk_for_all_its_volumes_without_etcd() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let names = ["vol0", "a", "b", "c", "d", "e"];
    for (name, seed) in names.iter().zip(0..) {
        if seed > 0 {
            cluster.command(&format!("volume create {name} --size 1MiB")).succeeds();
        }
        Client::open(&cluster.socket(), name).unwrap().write(0, &noise(seed, MIB));
    }
    cluster.replicas[1].stop();
    fs::remove_dir_all(cluster.scratch.path("replica-1")).unwrap();
    let refill = format!("host refill {}", cluster.addresses[1]);
    assert_eq!(error_code(&cluster.scratch.path("relay"), &refill), "replica-unreachable");
    cluster.restart_replica(1);
    assert_contains(&cluster.command(&refill).succeeds(), "refilled 6 copies");
    for (name, seed) in names.iter().zip(0..) {
        let image = cluster.scratch.read(&format!("replica-1/{name}.img"));
        assert_same_bytes(&image, &noise(seed, MIB), name);
    }
    assert!(cluster.status()["volumes"].as_array().unwrap().iter().all(|it| it["members"] == 3));
    assert_contains(&cluster.command(&refill).succeeds(), "lacks no copy");
    assert_eq!(
        error_code(&cluster.scratch.path("relay"), "host refill tcp:127.0.0.1:1"),
        "no-such-host"
    );
}

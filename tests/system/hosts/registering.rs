//! What a host tells etcd, and what the cluster remembers of it.

use std::fs;
use std::os::unix::fs::symlink;

use super::farm::{Farm, hosts_in, spawn};
use crate::support::etcd::start_etcd_in;
use crate::support::failing_disk::{FailingDisk, with_failing_disks};
use crate::support::mount::Mount;
use crate::support::process::{Process, command_in, error_code, refusal, status};
use crate::support::scratch::Scratch;
use crate::support::unused_host;
use crate::support::{MIB, assert_contains, until};
use crate::watching::events_in;

#[test]
fn a_config_that_cannot_make_a_host_is_refused_with_its_cause() {
    let scratch = Scratch::in_memory();
    let start = format!("replica --dir {} --listen", scratch.path("host"));
    for (flags, cause) in [
        ("tcp:0.0.0.0:0 --etcd 127.0.0.1:1", "is a wildcard"),
        ("tcp:[::]:0 --etcd 127.0.0.1:1", "--advertise"),
        ("tcp:127.0.0.1:0 --etcd 127.0.0.1:1 --advertise tcp:0.0.0.0:7400", "no relay can connect"),
        ("tcp:127.0.0.1:0 --etcd 127.0.0.1:1 --advertise shm:/a", "no listener is of that kind"),
        ("tcp:127.0.0.1:0 --etcd 127.0.0.1:1 --overcommit NaN", "`overcommit` must be"),
        ("tcp:127.0.0.1:0 --etcd 127.0.0.1:1 --name a/b", "no slash"),
        ("tcp:127.0.0.1:0 --zone a", "--etcd"),
    ] {
        assert_contains(
            &refusal(&format!("{start} {flags}").split(' ').collect::<Vec<_>>()),
            cause,
        );
    }
    let (etcd, replica) = ("etcd = ['127.0.0.1:1']\n", "[[replica]]\nlisten = 'shm:a'\n");
    for (text, cause) in [
        (format!("[host]\n{replica}"), "registers in etcd"),
        (format!("{etcd}[host]\n"), "needs a [[replica]]"),
        (format!("{etcd}[host]\nzone = ''\n{replica}"), "`zone` has"),
        (
            format!("{etcd}[host]\n{replica}[[replica]]\nlisten = 'shm:b'\ndir = 'b'\n"),
            "one directory",
        ),
        (format!("{etcd}nbd = ['unix:n']\n[host]\n{replica}"), "`relay = true`"),
        (format!("{etcd}rebuild_after = '0s'\n"), "from 1s"),
    ] {
        let config = scratch.write("tercet.toml", format!("dir = 'dir'\n{text}"));
        assert_contains(&refusal(&["serve", "--check", "--config", &config]), cause);
    }
    scratch.write("secret", "a secret that is long enough");
    for example in [
        include_str!("../../../deploy/examples/cluster/relay.toml"),
        include_str!("../../../deploy/examples/cluster/replica.toml"),
    ] {
        let config = scratch.write("tercet.toml", example);
        Process::spawn(&["serve", "--check", "--config", &config, "--dir", &scratch.path("dir")])
            .succeeds();
    }
    let relay = ["relay", "--dir", &scratch.path("relay"), "--etcd", "127.0.0.1:1"];
    assert_contains(&refusal(&[&relay[..], &["--durability", "flush"]].concat()), "volume set");
    assert_contains(&refusal(&[&relay[..], &["--size", "1M"]].concat()), "--replica");
    assert_contains(&refusal(&relay[..3]), "--replica");
}

#[test]
fn a_host_is_told_from_its_namesakes_and_followed_to_a_new_address() {
    let mut farm = Farm::start("abc", "10m");
    farm.create("db", "--copies 3");
    assert_eq!(error_code(&farm.dir(0), "host list"), "not-a-relay");
    assert_eq!(status(&farm.relay_dir())["etcd"]["relays"], serde_json::json!(["relay"]));

    let (dir, ip) = (farm.scratch.path("twin"), farm.ip.clone());
    let twin =
        spawn(&format!("replica --dir {dir} --listen tcp:{ip}:0 --etcd {ip}:23790 --name h0"));
    twin.await_log("another host named h0 is running");
    assert_eq!(farm.host(0)["address"], farm.address(0));
    let (code, text) = command_in(&dir, "status").outcome();
    assert_eq!(code, Some(1), "{text}");
    assert_contains(&text, "not registered: another host named h0 is running");
    let own = serde_json::json!({
        "name": "h0", "zone": "a", "address": farm.address(0), "registered": true, "reason": null,
    });
    assert_eq!(status(&farm.dir(0))["registration"], own);
    drop(twin);

    // Only [host] makes a process a host, and a config without it is a relay as it always was.
    let serve = |name: &str, more: &str| {
        let text = format!(
            "dir = '{name}'\nname = '{name}'\netcd = ['{ip}:23790']\n{more}\n[[replica]]\nlisten = 'tcp:{ip}:0'\n"
        );
        let process =
            spawn(&format!("serve --config {}", farm.scratch.write(&format!("{name}.toml"), text)));
        process.ready_line();
        process
    };
    let all = [
        serve("old", ""),
        serve("only", "[host]\nzone = 'z'\novercommit = 3"),
        serve("both", "[host]\nrelay = true"),
    ];
    until("two more hosts and two more relays", || {
        let found = status(&farm.relay_dir());
        let names: Vec<_> =
            found["hosts"].as_array().unwrap().iter().map(|it| it["name"].clone()).collect();
        let relays = serde_json::json!(["both", "old", "relay"]);
        (names == ["both", "h0", "h1", "h2", "only"] && found["etcd"]["relays"] == relays)
            .then_some(())
    });
    drop(all);

    farm.hosts[2].stop();
    let start = format!("replica --dir {} --listen tcp:{ip}:0", farm.dir(2));
    spawn(&format!("{start} --etcd {ip}:23790 --name other"))
        .fails_with("has the copies of the host h2");
    let moved = format!("tcp:{ip}:7499");
    farm.hosts[2] = farm.spawn_host_at(2, &moved);
    until("the volume to follow", || {
        let replicas = farm.volume("db")["replicas"].take();
        let is_there = |it: &serde_json::Value| it["address"] == moved && it["state"] == "current";
        replicas.as_array().unwrap().iter().any(is_there).then_some(())
    });
    assert_eq!(farm.await_whole("db", 3), [0, 1].into());

    let mut other = Farm::start("a", "10m");
    other.create("logs", "--copies 1");
    farm.hosts[2].stop();
    let stray = spawn(&format!("{start} --etcd {}:23790", other.ip));
    stray.await_log("wrong cluster");
    assert_eq!(hosts_in(&other.relay_dir()).len(), 1);

    // A host that is running finds out by itself that its directory is gone.
    fs::remove_file(other.scratch.path("h0/host.json")).unwrap();
    other.command("volume grow logs --size 2MiB").succeeds();
    assert_eq!(other.await_reason(0, "host.json has been removed")["state"], "away");
    other.hosts[0].kill();
}

#[test]
fn a_host_whose_disk_dies_beneath_the_cache_is_lost_and_its_copies_are_rebuilt() {
    with_failing_disks(|| {
        let (scratch, disk) = (Scratch::in_memory(), FailingDisk::new(256 * MIB));
        let mount = Mount::ext4_on(&disk.device.path);
        symlink(&mount.path, scratch.path("h0")).unwrap();
        let mut farm = Farm::with_flags(scratch, vec![String::new(); 3], "1s");
        farm.create("db", "--copies 3");
        farm.add_host("");
        disk.cut_power(1.0);
        farm.await_reason(0, "its disk has failed");
        until("the rebuild", || (farm.await_whole("db", 3) == [1, 2, 3].into()).then_some(()));
        farm.assert_data("db", &[1, 2, 3].into());
        farm.hosts[0].kill();
    });
}

#[test]
fn hosts_are_remembered_across_restarts_of_relays_and_the_loss_of_etcd() {
    let mut farm = Farm::start("abcd", "10m");
    farm.command("host drain h3").succeeds();
    farm.create("db", "--copies 3");
    farm.hosts[2].stop();
    until("the event", || events_in(&farm.relay_dir(), "host-away").pop());
    let since = farm.await_host(2, "away")["since_unix_ms"].take();
    farm.relay.stop();
    farm.relay = farm.spawn_relay("relay");
    farm.relay.ready_line();
    assert_eq!(farm.await_host(2, "away")["since_unix_ms"], since);

    farm.etcd.kill();
    farm.await_reason(0, "has lost etcd");
    assert_eq!(farm.error_code("host drain h0"), "etcd-unavailable");
    until("the host to say that it has lost etcd", || {
        let own = status(&farm.dir(0))["registration"].take();
        own["reason"].as_str()?.contains("etcd is lost").then_some(())
    });
    fs::remove_dir_all(farm.scratch.path("etcd")).unwrap();
    farm.etcd = start_etcd_in(&farm.scratch, &farm.ip);
    until("all four hosts", || {
        let hosts = hosts_in(&farm.relay_dir());
        let rows: Vec<_> = hosts
            .iter()
            .map(|it| format!("{} {}", it["zone"], it["state"]).replace('"', ""))
            .collect();
        (rows == ["a up", "b up", "c away", "d drained"] && hosts[0]["reason"].is_null())
            .then_some(())
    });

    // The record that the relay gave back still knows the host's disk.
    fs::rename(farm.dir(2), farm.scratch.path("unmounted")).unwrap();
    farm.restart_host(2);
    assert_eq!(farm.await_reason(2, "mount its disk")["state"], "away");
    farm.assert_data("db", &[0, 1].into());
}

#[test]
fn a_host_serves_without_etcd_and_registers_when_that_comes() {
    let (scratch, ip) = (Scratch::in_memory(), unused_host());
    let host = spawn(&format!(
        "replica --dir {} --listen tcp:{ip}:0 --etcd {ip}:23790",
        scratch.path("host")
    ));
    let address = host.address("replica");
    host.await_log("etcd is lost");
    let _etcd = start_etcd_in(&scratch, &ip);
    let dir = scratch.path("relay");
    let relay: Process = spawn(&format!("relay --dir {dir} --etcd {ip}:23790"));
    relay.ready_line();
    let found = until("the host", || hosts_in(&dir).pop());
    let machine = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!([&found["name"], &found["address"]], [machine.trim(), &address]);
}

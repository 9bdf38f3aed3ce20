//! Keys and secrets among three hosts and two relays.

use std::fs;

use serde_json::json;
use tercet_client::Options;

use super::{assert_refused, await_event, grant};
use crate::clones::volume_in;
use crate::support::cluster::SECRET;
use crate::support::etcd::start_etcd_in;
use crate::support::native::{Oracle, retry_within};
use crate::support::process::{Process, SHARED_HOST, command_in, status};
use crate::support::scratch::{Scratch, only_volume};
use crate::support::tools::have;
use crate::support::{assert_contains, until, unused_host};

const NAMES: [&str; 5] = ["a", "b", "h0", "h1", "h2"];
const NEW_SECRET: &str = "the secret that takes its place";

/// Each process has a secret's file of its own, and every link is encrypted. `a` serves `db`.
struct Fleet {
    processes: Vec<Process>,
    etcd: Process,
    host: String,
    scratch: Scratch,
}

impl Fleet {
    fn start() -> Option<Self> {
        have(&["etcd"]).then_some(())?;
        let (scratch, host) = (Scratch::in_memory(), unused_host());
        NAMES.iter().for_each(|name| _ = scratch.write(&format!("{name}.secret"), SECRET));
        let etcd = start_etcd_in(&scratch, &host);
        let mut fleet = Self { processes: Vec::new(), etcd, host, scratch };
        fleet.processes = (0..NAMES.len()).map(|index| fleet.spawn(index)).collect();
        fleet.processes.iter().for_each(|process| _ = process.ready_line());
        until("the hosts and the relays to register", || {
            let status = status(&fleet.scratch.path("a"));
            let up = status["hosts"].as_array()?.iter().filter(|host| host["state"] == "up");
            (up.count() == 3 && status["etcd"]["relays"] == json!(["a", "b"])).then_some(())
        });
        fleet.order("a", "volume create db --size 4MiB --copies 3");
        fleet.order("a", "handover --volume db --to a --json");
        fleet.await_served_by("a");
        Some(fleet)
    }

    fn address(&self, index: usize) -> String {
        format!("tcp:{}:{}", self.host, 7400 + index)
    }

    fn spawn(&self, index: usize) -> Process {
        let (name, address) = (NAMES[index], self.address(index));
        let role = if index < 2 { "relay --native" } else { "replica --listen" };
        let (dir, host) = (self.scratch.path(name), &self.host);
        let flags = format!(
            "{role} {address} --dir {dir} --name {name} --etcd {host}:23790 \
             --secret-file {dir}.secret --encryption always"
        );
        Process::spawn(&flags.split_whitespace().chain(SHARED_HOST).collect::<Vec<_>>())
    }

    fn restart(&mut self, index: usize) {
        self.processes[index].kill();
        self.processes[index] = self.spawn(index);
        self.processes[index].ready_line();
    }

    #[track_caller]
    fn order(&self, name: &str, words: &str) -> String {
        command_in(&self.scratch.path(name), words).outcome().1
    }

    /// Until both relays agree, and the volume has all its replicas.
    #[track_caller]
    fn await_served_by(&self, server: &str) {
        let agrees = |name| {
            let volume = volume_in(&self.scratch.path(name), "db");
            volume["served_by"] == server && volume["cluster"]["current_members"] == 3
        };
        until("the relays to agree", || ["a", "b"].into_iter().all(agrees).then_some(()));
    }

    fn grant(&self, relay: &str, name: &str) -> String {
        grant(&self.scratch, &self.scratch.path(relay), name, "--volume db")
    }

    fn options(&self, secret: &str) -> Options {
        Options::new([0, 1].map(|index| self.address(index))).secret(secret).volume("db")
    }

    fn oracle(&self, secret: &str) -> Oracle {
        let mut oracle = Oracle::new(&self.options(secret));
        oracle.size_shifts = 9..14;
        oracle.run(100);
        oracle
    }

    /// All that etcd has ever been told.
    fn etcd_files(&self) -> Vec<u8> {
        let files = fs::read_dir(self.scratch.path("etcd/member/wal")).unwrap();
        let head = |mut bytes: Vec<u8>| bytes.drain(..bytes.len().min(4 << 20)).collect::<Vec<_>>();
        files.flat_map(|file| head(fs::read(file.unwrap().path()).unwrap())).collect()
    }
}

#[test]
fn a_key_follows_a_failover_and_never_reaches_etcd() {
    let Some(mut fleet) = Fleet::start() else { return };
    let key = fleet.grant("b", "web");
    await_event(&fleet.scratch.path("a"), "granted", "by", "through the relay b");
    let mut oracle = fleet.oracle(&key);
    fleet.processes[0].kill();
    oracle.run(300);
    oracle.finish();

    let (digits, stored) = (key.trim().rsplit(':').next().unwrap(), fleet.etcd_files());
    let stored = String::from_utf8_lossy(&stored);
    assert!(stored.contains(r#""name":"web""#) && !stored.contains(digits));
    assert!(!stored.contains(SECRET.trim()));
}

#[test]
fn a_successor_that_has_missed_a_revocation_admits_nobody_until_it_has_caught_up() {
    let Some(mut fleet) = Fleet::start() else { return };
    let [revoked, kept] = ["old", "new"].map(|name| fleet.grant("a", name));
    let only_b = |key: &str| Options::new([fleet.address(1)]).secret(key);
    let (revoked, kept) = (only_b(&revoked), only_b(&kept));
    fleet.order("a", "handover --volume db --to b");
    fleet.await_served_by("b");
    let file_of_b = |fleet: &Fleet| serde_json::from_slice(&fleet.scratch.read("b/relay.json"));
    let old_record = until("b to store both grants", || {
        let record = only_volume(&mut file_of_b(&fleet).unwrap())["record"].take();
        record["grants"][1].is_object().then_some(record)
    });
    assert_eq!(fleet.order("b", "access revoke old --volume db"), "db: revoked old\n");
    // `b` comes back with the old record, and serves without etcd since it was the last to serve.
    fleet.processes[0].kill();
    fleet.processes[1].stop();
    let mut file = file_of_b(&fleet).unwrap();
    only_volume(&mut file)["record"] = old_record;
    fleet.scratch.write("b/relay.json", file.to_string());
    fleet.etcd.freeze();
    fleet.restart(1);
    assert_contains(&revoked.connect().err().unwrap().to_string(), "a later access list");
    fleet.etcd.thaw();
    retry_within(|| kept.connect());
    assert_refused(&revoked, "revoked");
}

#[test]
fn a_standby_with_another_secret_says_that_it_could_not_take_over() {
    let Some(mut fleet) = Fleet::start() else { return };
    fleet.scratch.write("b.secret", NEW_SECRET);
    fleet.processes[1].stop();
    fleet.processes[1] = fleet.spawn(1);
    let says = |fleet: &Fleet, code, part: &str| {
        let (found, text, ..) = command_in(&fleet.scratch.path("b"), "status").outcome();
        (found == Some(code) && text.contains(part)).then_some(())
    };
    until("the refusal to show", || says(&fleet, 1, "wrong secret"));
    fleet.scratch.write("b.secret", SECRET);
    fleet.order("b", "reload");
    until("its health", || says(&fleet, 0, "healthy"));
}

#[test]
fn the_secret_is_rotated_under_a_verifying_client() {
    let Some(mut fleet) = Fleet::start() else { return };
    let key = fleet.grant("a", "web");
    let mut oracle = fleet.oracle(&key);
    // After each step, links must be made anew between processes that have come differently far.
    let mut shake = |fleet: &mut Fleet, step: usize| {
        let successor = NAMES[(step + 1) % 2];
        fleet.restart(2 + step % 3);
        oracle.run(100);
        fleet.await_served_by(NAMES[step % 2]);
        fleet.order("a", &format!("handover --volume db --to {successor}"));
        oracle.run(100);
        fleet.await_served_by(successor);
    };
    let order = ["h0", "a", "h1", "b", "h2"];
    for (step, name) in order.into_iter().enumerate() {
        fleet.scratch.write(&format!("{name}.secret.retiring"), SECRET);
        fleet.scratch.write(&format!("{name}.secret"), NEW_SECRET);
        assert_contains(&fleet.order(name, "reload"), "a secret and a retiring one");
        shake(&mut fleet, step);
    }
    for (step, name) in order.into_iter().enumerate() {
        fs::remove_file(fleet.scratch.path(&format!("{name}.secret.retiring"))).unwrap();
        assert_contains(&fleet.order(name, "reload"), "one secret");
        if step < 3 {
            shake(&mut fleet, order.len() + step);
        }
    }
    oracle.finish();
    assert_refused(&fleet.options(SECRET), "wrong secret");
    assert_refused(&fleet.options(NEW_SECRET), "admits only whom");
}

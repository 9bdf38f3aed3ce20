//! Relays that share a real etcd. Pauses are printed, and never judged.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::cluster::{Cluster, Fabric};
use crate::support::etcd::start_etcd;
use crate::support::native::{Oracle, options};
use crate::support::nbd::Client;
use crate::support::process::{Process, SHARED_HOST, TERCET, command_in, error_code, status};
use crate::support::tools::{have, run};
use crate::support::unused_host;
use crate::support::{MIB, assert_contains, assert_same_bytes, gate_or_soak, notice, until};
use crate::watching::await_report;

const NAMES: [&str; 2] = ["a", "b"];

/// The cluster's own relay has made the volume, and is stopped.
pub(crate) struct Pair {
    pub relays: Vec<Process>,
    etcd: Process,
    /// A loopback address of this test's own.
    host: String,
    pub cluster: Cluster,
}

impl Pair {
    pub(crate) fn start() -> Option<Self> {
        have(&["etcd", "etcdctl"]).then_some(())?;
        let mut cluster = Cluster::start(Fabric::Shm, "4MiB");
        cluster.relay.stop();
        let host = unused_host();
        let mut pair =
            Self { relays: Vec::new(), etcd: start_etcd(&cluster, &host), host, cluster };
        // The replicas' addresses start at each relay's own working directory, so a test can cut one off.
        for name in NAMES {
            fs::create_dir(pair.cluster.scratch.path(&format!("home-{name}"))).unwrap();
            symlink(
                pair.cluster.scratch.path(""),
                pair.cluster.scratch.path(&format!("home-{name}/route")),
            )
            .unwrap();
        }
        pair.relays = (0..2).map(|relay| pair.spawn(relay)).collect();
        pair.settle();
        Some(pair)
    }

    /// Its first endpoint is dead.
    pub(crate) fn spawn(&self, relay: usize) -> Process {
        let (name, scratch) = (NAMES[relay], &self.cluster.scratch);
        let replicas =
            [0, 1, 2].map(|index| format!("shm:/proc/self/cwd/route/replica-{index}.sock"));
        let config = format!(
            "dir = '{name}'\nname = '{name}'\nsecret_file = 'secret'\netcd = ['{0}:23791', 'http://{0}:23790']\n\
             [[volume]]\nname = 'vol0'\nreplicas = {replicas:?}",
            self.host
        );
        let config = scratch.write(&format!("{name}.toml"), config);
        self.serve(relay, &config)
    }

    fn serve(&self, relay: usize, config: &str) -> Process {
        let home = self.cluster.scratch.path(&format!("home-{}", NAMES[relay]));
        Process::of(
            Command::new(TERCET)
                .current_dir(home)
                .args(["serve", "--config", config])
                .args(SHARED_HOST),
        )
    }

    pub(crate) fn dir(&self, relay: usize) -> String {
        self.cluster.scratch.path(NAMES[relay])
    }

    fn volume(&self, relay: usize) -> Value {
        status(&self.dir(relay))["volumes"][0].take()
    }

    /// Until one serves the first volume and the other stands by. Returns the one that serves.
    pub(crate) fn settle(&self) -> usize {
        self.relays.iter().for_each(|relay| _ = relay.ready_line());
        until("one relay to serve and one to stand by", || {
            let statuses = [0, 1].map(|relay| status(&self.dir(relay)));
            let server =
                statuses.iter().position(|status| status["volumes"][0]["state"] == "serving")?;
            let standby = &statuses[1 - server]["volumes"][0];
            let is_connected = |status: &Value| {
                status["etcd"] == json!({"connected": true, "reason": null, "relays": NAMES})
            };
            (standby["state"] == "standby"
                && standby["served_by"] == NAMES[server]
                && statuses.iter().all(is_connected))
            .then_some(server)
        })
    }

    /// The keys under `/tercet/PREFIX`, each with its revision.
    fn keys(&self, prefix: &str) -> Value {
        let endpoint = format!("--endpoints={}:23790", self.host);
        let get = [&endpoint, "get", "--write-out=json", "--prefix", &format!("/tercet/{prefix}")];
        serde_json::from_str::<Value>(&run("etcdctl", &get)).unwrap()["kvs"].take()
    }

    /// A relay that is kept off its CPU loses its session with etcd, and writes its key anew with
    /// the next. So this gives the same twice only if both relays kept theirs in between.
    fn sessions(&self) -> Value {
        self.settle();
        self.keys("relays/")
    }

    fn oracle(&self) -> Oracle {
        let [a, b] = [0, 1].map(|relay| format!("shm:{}/native.sock", self.dir(relay)));
        let mut oracle = Oracle::new(&options(&[&a, &b]));
        oracle.size_shifts = 9..16;
        oracle.run(100);
        oracle
    }

    fn finish(mut self, oracle: Oracle) {
        let expected = oracle.finish();
        until("the replicas to agree", || {
            (command_in(&self.dir(self.settle()), "verify").outcome().0 == Some(0)).then_some(())
        });
        self.relays.iter_mut().for_each(Process::stop);
        assert_same_bytes(&self.cluster.image(2), &expected, "an image");
    }
}

/// The longest wait for a completion while `goes_on`, and for a while after.
fn longest_pause(oracle: &mut Oracle, mut goes_on: impl FnMut() -> bool) -> Duration {
    let mut more = 0..200;
    let waits = std::iter::from_fn(|| {
        (goes_on() || more.next().is_some())
            .then(Instant::now)
            .inspect(|_| oracle.run(1))
            .map(|began| began.elapsed())
    });
    waits.max().unwrap()
}

fn show(what: &str, mut pauses: Vec<Duration>) {
    pauses.sort();
    let (count, median, longest) =
        (pauses.len(), pauses[pauses.len() / 2], pauses[pauses.len() - 1]);
    notice(&format!("{count} {what}: the median pause is {median:.2?}, the longest {longest:.2?}"));
}

#[test]
fn a_client_loses_nothing_through_kills_freezes_and_handovers() {
    let Some(mut pair) = Pair::start() else { return };
    let mut oracle = pair.oracle();
    let kills = (0..gate_or_soak(4, 20)).map(|_| {
        let server = pair.settle();
        oracle.run(50);
        pair.relays[server].kill();
        let pause = longest_pause(&mut oracle, || false);
        pair.relays[server] = pair.spawn(server);
        pause
    });
    show("kills", kills.collect());
    let freezes = (0..gate_or_soak(1, 20)).map(|_| {
        let server = pair.settle();
        oracle.run(50);
        pair.relays[server].freeze();
        let pause = longest_pause(&mut oracle, || false);
        pair.relays[server].thaw();
        oracle.run(200);
        pause
    });
    show("freezes", freezes.collect());
    let handovers = (0..gate_or_soak(4, 20)).map(|round| {
        until("a handover", || {
            let (sessions, standby) = (pair.sessions(), 1 - pair.settle());
            oracle.run(50);
            // On either relay.
            let mut handover =
                command_in(&pair.dir(round % 3 % 2), &format!("handover --to {}", NAMES[standby]));
            let pause = longest_pause(&mut oracle, || {
                handover.output().is_empty() && !handover.log().contains("tercet:")
            });
            if !handover.exit_status().success() && pair.sessions() != sessions {
                return None;
            }
            assert_contains(&handover.succeeds(), &format!("{} serves vol0", NAMES[standby]));
            Some(pause)
        })
    });
    show("handovers", handovers.collect());
    pair.finish(oracle);
}

#[test]
fn losing_etcd_stops_no_relay_and_even_a_restart_does_without_it() {
    let Some(mut pair) = Pair::start() else { return };
    let mut oracle = pair.oracle();
    let server = pair.settle();
    let await_outage = |pair: &Pair| {
        until("the outage", || {
            (0..2).all(|relay| status(&pair.dir(relay))["etcd"]["connected"] == false).then_some(())
        });
    };
    let mut nbd = Client::connect(&format!("{}/nbd.sock", pair.dir(server)));
    pair.etcd.kill();
    await_outage(&pair);
    oracle.run(200);
    nbd.read(0, 512);
    command_in(&pair.dir(server), "handover").fails_with("needs etcd");
    command_in(&pair.dir(server), "host list").fails_with("needs etcd");
    command_in(&pair.dir(server), "volume create more --size 1M").fails_with("needs etcd");

    pair.relays[server].kill();
    pair.relays[server] = pair.spawn(server);
    oracle.run(200);
    // It comes back with nothing, and the relays fill it again.
    fs::remove_dir_all(pair.cluster.scratch.path("etcd")).unwrap();
    pair.etcd = start_etcd(&pair.cluster, &pair.host);
    let server = pair.settle();
    pair.relays[server].stop();
    oracle.run(200);
    pair.relays[server] = pair.spawn(server);
    pair.finish(oracle);
}

#[test]
fn a_relays_lease_outlasts_its_failover_after() {
    let Some(mut pair) = Pair::start() else { return };
    pair.relays[1].stop();
    let config = fs::read_to_string(pair.cluster.scratch.path("b.toml")).unwrap();
    let config = pair.cluster.scratch.write("b.toml", format!("failover_after = '10s'\n{config}"));
    pair.relays[1] = pair.serve(1, &config);
    let endpoint = format!("--endpoints={}:23790", pair.host);
    let granted = |key: &Value| {
        let lease = format!("{:x}", key["lease"].as_i64().unwrap());
        let answer =
            run("etcdctl", &[&endpoint, "lease", "timetolive", "--write-out=json", &lease]);
        serde_json::from_str::<Value>(&answer).unwrap()["granted-ttl"].as_u64()
    };
    until("a lease of 2 s and one of 11 s", || {
        let mut seconds: Vec<_> = pair.sessions().as_array()?.iter().filter_map(granted).collect();
        seconds.sort();
        (seconds == [2, 11]).then_some(())
    });
}

#[test]
fn a_relay_that_is_cut_off_from_the_replicas_gives_way() {
    let Some(mut pair) = Pair::start() else { return };
    let mut oracle = pair.oracle();
    let server = pair.settle();
    let config = pair.cluster.scratch.path(&format!("{}.toml", NAMES[1 - server]));
    assert_contains(
        &Process::spawn(&["doctor", "--config", &config]).outcome().1,
        "replica-2.sock",
    );
    fs::remove_file(pair.cluster.scratch.path(&format!("home-{}/route", NAMES[server]))).unwrap();
    for replica in 0..3 {
        pair.cluster.replicas[replica].kill();
        pair.cluster.restart_replica(replica);
    }
    oracle.run(200);
    assert_eq!(pair.settle(), 1 - server);
    pair.finish(oracle);
}

#[test]
fn a_new_volume_goes_to_the_idlest_relay() {
    /// How long a busier relay must leave a free volume to the idlest, which may be slow.
    const CLAIM_TURN: Duration = Duration::from_millis(500);
    let Some(pair) = Pair::start() else { return };
    let replicas = pair.cluster.addresses.join(" ");
    let (mut spread, mut round) = (0, 0);
    until("the idlest relay to get six volumes", || {
        round += 1;
        let (sessions, busiest, began) = (pair.sessions(), pair.settle(), Instant::now());
        let create = format!("volume create w{round} --size 1M --replica {replicas}");
        command_in(&pair.dir(round % 2), &create).succeeds();
        let find_server = || {
            until("a relay to serve it", || {
                (0..2).find(|&relay| status(&pair.dir(relay))["volumes"][1]["state"] == "serving")
            })
        };
        let is_spread = find_server() != busiest;
        assert!(
            is_spread || began.elapsed() >= CLAIM_TURN || pair.sessions() != sessions,
            "the busier relay took w{round} at once"
        );
        spread += u32::from(is_spread);
        command_in(&pair.dir(find_server()), &format!("volume delete w{round} --yes")).succeeds();
        until("both relays to let go of it", || {
            let is_listed = (0..2).any(|relay| !status(&pair.dir(relay))["volumes"][1].is_null());
            (!is_listed && pair.keys("owners/")[1].is_null()).then_some(())
        });
        (spread == 6).then_some(())
    });
}

#[test]
fn the_catalogue_carries_changes_to_the_next_relay() {
    let Some(mut pair) = Pair::start() else { return };
    let (server, replicas) = (pair.settle(), pair.cluster.addresses.join(" "));
    let (standby, spare) = (1 - server, pair.cluster.add_replica());
    let run = |relay, words: String| command_in(&pair.dir(relay), &words);
    let more = |pair: &Pair, relay| status(&pair.dir(relay))["volumes"][1].clone();
    run(server, format!("volume create more --size 1M --replica {replicas}")).succeeds();
    run(server, format!("handover --volume more --to {}", NAMES[standby])).succeeds();
    run(server, "handover --to nobody".into()).fails_with("there are");
    // The relay that is asked passes these on to the one that serves.
    run(server, format!("member replace {} {spare} --volume more", pair.cluster.addresses[0]))
        .succeeds();
    run(server, "volume grow more --size 2M".into()).succeeds();
    let refused = run(server, "volume grow more --size 1M --json".into()).outcome().1;
    assert_eq!(
        serde_json::from_str::<Value>(&refused).unwrap()["error"]["code"],
        "invalid-argument"
    );
    assert_contains(
        &run(server, "verify --volume more".into()).outcome().1,
        "more: compared 2.0 MiB",
    );
    Client::open(&format!("{}/nbd.sock", pair.dir(standby)), "more").unwrap().write(MIB, &[5; 512]);

    pair.relays[standby].kill();
    pair.cluster.replicas[1].kill();
    let socket = format!("{}/nbd.sock", pair.dir(server));
    until("the failover", || (more(&pair, server)["state"] == "serving").then_some(()));
    assert_eq!(Client::open(&socket, "more").unwrap().read(MIB, 512), [5; 512]);
    pair.cluster.restart_replica(1);
    until("the deletion", || {
        (command_in(&pair.dir(server), "volume delete more --yes").outcome().0 == Some(0))
            .then_some(())
    });
    // Its file still has the volume.
    pair.relays[standby] = pair.spawn(standby);
    pair.settle();
    assert_eq!([0, 1].map(|relay| more(&pair, relay)), [Value::Null, Value::Null]);
    let file = format!("{}/relay.json", pair.dir(standby));
    until("it to be forgotten", || {
        (!fs::read_to_string(&file).unwrap().contains("\"more\"")).then_some(())
    });
    assert_eq!(pair.volume(standby)["name"], "vol0");
}

#[test]
fn a_deletion_outlives_etcd_and_keys_that_are_deleted_come_back() {
    let Some(mut pair) = Pair::start() else { return };
    let (server, oracle) = (pair.settle(), pair.oracle());
    let endpoint = format!("--endpoints={}:23790", pair.host);
    run("etcdctl", &[&endpoint, "del", "--prefix", "/tercet/"]);
    until("the keys", || {
        let keys = run("etcdctl", &[&endpoint, "get", "--keys-only", "--prefix", "/tercet/"]);
        let count = |kind| keys.matches(&format!("/tercet/{kind}")).count();
        (["cluster", "relays", "owners", "catalog", "settling"].map(count) == [1, 2, 1, 1, 0])
            .then_some(())
    });
    pair.relays[server].kill();
    pair.relays[server] = pair.spawn(server);
    let server = pair.settle();
    oracle.finish();

    until("the deletion", || {
        (command_in(&pair.dir(server), "volume delete vol0 --yes").outcome().0 == Some(0))
            .then_some(())
    });
    let file = format!("{}/relay.json", pair.dir(1 - server));
    until("the standby to forget it", || {
        (!fs::read_to_string(&file).unwrap().contains("phase")).then_some(())
    });
    pair.relays[server].kill();
    run("etcdctl", &[&endpoint, "del", "--prefix", "/tercet/"]);
    pair.relays[1 - server].stop();
    // Its config still lists the volume.
    pair.relays[1 - server] = pair.spawn(1 - server);
    pair.relays[1 - server].await_log("it has been deleted");
    assert_eq!(status(&pair.dir(1 - server))["volumes"], json!([]));
}

#[test]
fn a_standby_tells_how_the_volume_fares_on_its_relay() {
    let Some(mut pair) = Pair::start() else { return };
    let standby = pair.dir(1 - pair.settle());
    pair.cluster.replicas[2].kill();
    await_report(&standby, 1, "where it is degraded; 2 of 3 members");
    let volume = status(&standby)["volumes"][0].take();
    assert_eq!(
        (&volume["state"], &volume["cluster"]["failures_tolerated"]),
        (&json!("standby"), &json!(0))
    );
    assert_contains(&command_in(&standby, "volume list").succeeds(), "standby    degraded");
    pair.cluster.restart_replica(2);
    await_report(&standby, 0, "healthy");
}

#[test]
fn a_new_directory_that_finds_etcd_empty_waits_for_the_relay_that_serves() {
    let Some(mut pair) = Pair::start() else { return };
    let (server, oracle) = (pair.settle(), pair.oracle());
    let (standby, id) = (1 - server, pair.volume(server)["id"].take());
    pair.relays[standby].stop();
    fs::remove_dir_all(pair.dir(standby)).unwrap();
    pair.relays[server].freeze();
    run("etcdctl", &[&format!("--endpoints={}:23790", pair.host), "del", "--prefix", "/tercet/"]);
    // It would create a blank volume of that name on this replica.
    let config = format!(
        "dir = '{0}'\nname = '{0}'\nsecret_file = 'secret'\netcd = ['{1}:23790']\n[[volume]]\nname = 'vol0'\nsize = '1MiB'\nreplicas = ['{2}']",
        NAMES[standby],
        pair.host.clone(),
        pair.cluster.add_replica()
    );
    pair.relays[standby] = pair.serve(standby, &pair.cluster.scratch.write("blank.toml", config));
    until("its wait", || (!pair.keys("settling").is_null()).then_some(()));
    pair.relays[server].thaw();
    pair.settle();
    assert_eq!([0, 1].map(|relay| pair.volume(relay)["id"].take()), [id.clone(), id]);
    assert!(!fs::exists(pair.cluster.scratch.path("replica-3/vol0.img")).unwrap());
    oracle.finish();
}

#[test]
fn two_clusters_that_meet_refuse_each_other() {
    let Some(pair) = Pair::start() else { return };
    let (mut other, etcd) = (Cluster::start(Fabric::Shm, "1MiB"), format!("{}:23790", pair.host));
    other.relay.stop();
    other.relay = other.spawn_relay("relay", &["--etcd", &etcd, "--name", "c"]);
    other.relay.await_log("wrong cluster: it belongs to cluster");
    other.relay.ready_line();
    other.client().write(0, &[1; 512]);

    // A relay of the first cluster is pointed at the second's replicas.
    other.command("volume create theirs --size 1M").fails_with("needs etcd");
    other.relay.stop();
    other.restart_relay();
    other.command("volume create theirs --size 1M").succeeds();
    let stray = other.spawn_relay("stray", &["--volume", "theirs", "--etcd", &etcd, "--name", "d"]);
    stray.await_log("wrong cluster: its copies belong to cluster");
    assert_eq!(other.status()["volumes"][1]["state"], "serving");
}

#[test]
fn a_relay_reads_more_than_4_mib_of_keys() {
    let Some(mut pair) = Pair::start() else { return };
    let endpoint = format!("--endpoints={}:23790", pair.host);
    // etcd takes at most 1.5 MiB at a time.
    let value = pair.cluster.scratch.write("value", vec![b'x'; MIB + 1024]);
    for index in 0..4 {
        until("etcd to take a key", || {
            let mut put = Command::new("etcdctl");
            put.args([&endpoint, "put", &format!("/tercet/ballast/{index}")]);
            let output = put.stdin(fs::File::open(&value).unwrap()).output().unwrap();
            output.status.success().then_some(())
        });
    }
    let standby = 1 - pair.settle();
    pair.relays[standby].stop();
    pair.relays[standby] = pair.spawn(standby);
    pair.settle();
}

#[test]
fn two_volumes_that_an_emptied_etcd_let_share_a_name_are_both_kept() {
    let Some(mut pair) = Pair::start() else { return };
    let open = |pair: &Pair, relay, name: &str| {
        Client::open(&format!("{}/nbd.sock", pair.dir(relay)), name)
    };
    pair.relays.iter_mut().for_each(Process::stop);
    for relay in [0, 1] {
        let endpoint = format!("--endpoints={}:23790", pair.host);
        run("etcdctl", &[&endpoint, "del", "--prefix", "/tercet/"]);
        pair.relays[relay] = pair.spawn(relay);
        pair.relays[relay].ready_line();
        let create =
            format!("volume create db --size 1M --replica {}", pair.cluster.addresses[relay]);
        until("the creation", || {
            (command_in(&pair.dir(relay), &create).outcome().0 == Some(0)).then_some(())
        });
        until("the volume", || open(&pair, relay, "db").ok()).write(0, &[relay as u8 + 1; 512]);
        pair.relays[relay].stop();
    }

    pair.relays = (0..2).map(|relay| pair.spawn(relay)).collect();
    pair.relays.iter().for_each(|relay| _ = relay.ready_line());
    let labels = until("both volumes on both relays", || {
        let [first, second] = [0, 1].map(|relay| {
            let status = status(&pair.dir(relay));
            let names = status["volumes"].as_array().unwrap().iter();
            let names = names.map(|volume| volume["name"].as_str().unwrap().to_owned());
            names.filter(|name| name.starts_with("db@")).collect::<Vec<_>>()
        });
        (first.len() == 2 && first == second).then_some(first)
    });
    let first_byte = |label: &String| {
        until("its server", || (0..2).find_map(|relay| open(&pair, relay, label).ok())).read(0, 512)
            [0]
    };
    let mut bytes: Vec<_> = labels.iter().map(first_byte).collect();
    bytes.sort_unstable();
    assert_eq!(bytes, [1, 2]);
    assert!((0..2).all(|relay| open(&pair, relay, "db").is_err()));
    assert_eq!(error_code(&pair.dir(0), "volume delete db --yes"), "ambiguous");
}

#[test]
fn a_volume_that_etcd_lacks_comes_back_with_its_disks() {
    let Some(mut pair) = Pair::start() else { return };
    pair.relays.iter_mut().for_each(Process::stop);
    let endpoint = format!("--endpoints={}:23790", pair.host);
    run("etcdctl", &[&endpoint, "del", "--prefix", "/tercet/catalog/"]);
    let swap_disks = |cluster: &mut Cluster, from: &str, to: &str| {
        for index in 0..3 {
            cluster.replicas[index].stop();
            let [from, to] =
                [from, to].map(|name| cluster.scratch.path(&format!("{name}-{index}")));
            _ = fs::remove_dir_all(&to);
            fs::rename(from, to).unwrap();
            cluster.restart_replica(index);
        }
    };
    swap_disks(&mut pair.cluster, "replica", "unmounted");
    pair.relays[0] = pair.spawn(0);
    pair.relays[0].await_log("counts as deleted");
    pair.relays[0].ready_line();
    pair.relays[0].stop();
    assert!(!fs::exists(pair.cluster.scratch.path("replica-0/vol0.img")).unwrap());

    swap_disks(&mut pair.cluster, "unmounted", "replica");
    pair.relays[0] = pair.spawn(0);
    pair.relays[0].await_log("found on its replicas");
    until("it to be served", || (pair.volume(0)["state"] == "serving").then_some(()));
}

#[test]
fn a_relay_without_the_volume_in_its_config_follows_the_catalogue() {
    let Some(mut pair) = Pair::start() else { return };
    pair.relays.iter_mut().for_each(Process::stop);
    let scratch = &pair.cluster.scratch;
    let [first, second] =
        NAMES.map(|name| String::from_utf8(scratch.read(&format!("{name}.toml"))).unwrap());
    let serve = |name: &str, config: &str| {
        let relay = pair.serve(usize::from(name == "b.toml"), &scratch.write(name, config));
        relay.ready_line();
        relay
    };
    let _stricter =
        serve("a.toml", &format!("{first}\ndurability = 'always'\nnvme_hosts = ['nqn.a']"));
    until("the settings in the catalogue", || {
        let key =
            ["--endpoints", &format!("{}:23790", pair.host), "get", "--prefix", "/tercet/catalog/"];
        run("etcdctl", &key).contains("nqn.a").then_some(())
    });
    let _bare = serve("b.toml", second.split_once("[[volume]]").unwrap().0);
    until("the other relay to know them", || {
        let volume = pair.volume(1);
        (volume["durability"] == "always" && volume["nvme_hosts"] == json!(["nqn.a"])).then_some(())
    });
}

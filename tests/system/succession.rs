//! Failover that does not wait for a lease, and preferred relays. Pauses are printed, and never judged.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::cluster::SECRET;
use crate::support::etcd::start_etcd_in;
use crate::support::native::{Oracle, options};
use crate::support::process::{Process, SHARED_HOST, TERCET, command_in, status};
use crate::support::scratch::Scratch;
use crate::support::tools::have;
use crate::support::unused_host;
use crate::support::{gate_or_soak, notice, until};

const NAMES: [&str; 3] = ["a", "b", "c"];
const REPLICAS: [&str; 3] = ["r0", "r1", "r2"];

/// Three relays, each with links of its own to the sockets of three replicas.
struct Trio {
    relays: Vec<Process>,
    replicas: Vec<Process>,
    etcd: Process,
    scratch: Scratch,
}

impl Trio {
    fn start(volumes: usize, prefer: Option<&str>) -> Option<Self> {
        have(&["etcd"]).then_some(())?;
        let (scratch, host) = (Scratch::in_memory(), unused_host());
        scratch.write("secret", SECRET);
        let replicas = REPLICAS.map(|name| format!("shm:/proc/self/cwd/{name}"));
        let prefer = prefer.map_or_else(String::new, |name| format!("prefer = '{name}'"));
        let volume = |index| {
            format!(
                "[[volume]]\nname = 'v{index}'\nsize = '4MiB'\nreplicas = {replicas:?}\n{prefer}\n"
            )
        };
        let volumes: String = (0..volumes).map(volume).collect();
        for name in NAMES {
            let keys = format!(
                "dir = '{name}'\nname = '{name}'\nsecret_file = 'secret'\netcd = ['{host}:23790']"
            );
            scratch.write(&format!("{name}.toml"), format!("{keys}\n{volumes}"));
            fs::create_dir(scratch.path(&format!("home-{name}"))).unwrap();
            for replica in REPLICAS {
                symlink(
                    format!("../{replica}.sock"),
                    scratch.path(&format!("home-{name}/{replica}")),
                )
                .unwrap();
            }
        }
        let etcd = start_etcd_in(&scratch, &host);
        let mut trio = Self { relays: Vec::new(), replicas: Vec::new(), etcd, scratch };
        trio.replicas = (0..3).map(|replica| trio.start_replica(replica)).collect();
        trio.relays = (0..3).map(|relay| trio.spawn(relay)).collect();
        trio.settle();
        Some(trio)
    }

    fn start_replica(&self, index: usize) -> Process {
        let (dir, secret) = (self.scratch.path(REPLICAS[index]), self.scratch.path("secret"));
        let listen = format!("shm:{dir}.sock");
        Process::start(
            &[
                &["replica", "--dir", &dir, "--secret-file", &secret, "--listen", &listen][..],
                &SHARED_HOST,
            ]
            .concat(),
        )
    }

    fn spawn(&self, relay: usize) -> Process {
        let [home, config] = [format!("home-{}", NAMES[relay]), format!("{}.toml", NAMES[relay])]
            .map(|name| self.scratch.path(&name));
        Process::of(
            Command::new(TERCET)
                .current_dir(home)
                .args(["serve", "--config", &config])
                .args(SHARED_HOST),
        )
    }

    fn dir(&self, relay: usize) -> String {
        self.scratch.path(NAMES[relay])
    }

    fn volumes(&self, relay: usize) -> Vec<Value> {
        serde_json::from_value(status(&self.dir(relay))["volumes"].take()).unwrap()
    }

    /// Until all three agree on each volume's relay, and that has all replicas. Returns those relays.
    fn settle(&self) -> Vec<usize> {
        self.relays.iter().for_each(|relay| _ = relay.ready_line());
        until("the relays to agree", || {
            let lists = [0, 1, 2].map(|relay| self.volumes(relay));
            let server = |index: usize| {
                let server = lists.iter().position(|list| list[index]["state"] == "serving")?;
                let agrees = |list: &Vec<Value>| {
                    list[index]["served_by"] == NAMES[server]
                        && list[index]["cluster"]["current_members"] == 3
                };
                lists.iter().all(agrees).then_some(server)
            };
            let is_whole =
                |relay| status(&self.dir(relay))["etcd"]["relays"] == serde_json::json!(NAMES);
            (0..lists[0].len()).map(server).collect::<Option<_>>().filter(|_| (0..3).all(is_whole))
        })
    }

    fn oracle(&self, volume: usize) -> Oracle {
        let [a, b, c] = [0, 1, 2].map(|relay| format!("shm:{}/native.sock", self.dir(relay)));
        let mut oracle = Oracle::new(&options(&[&a, &b, &c]).volume(format!("v{volume}")));
        oracle.size_shifts = 9..14;
        oracle.run(100);
        oracle
    }

    fn takeovers(&self) -> usize {
        self.relays.iter().map(|relay| relay.log().matches("this relay takes over").count()).sum()
    }
}

fn longest_pause(oracle: &mut Oracle) -> Duration {
    let wait = |_| Some(Instant::now()).inspect(|_| oracle.run(1)).unwrap().elapsed();
    (0..300).map(wait).max().unwrap()
}

#[test]
fn a_standby_takes_over_from_a_dead_or_frozen_relay_without_etcd_and_tells_it_afterwards() {
    let Some(mut trio) = Trio::start(9, None) else { return };
    let mut oracle = trio.oracle(0);
    for is_killed in [true, false] {
        let mut pauses = Vec::new();
        // Replicas tell no standby that is late itself, as on a busy machine, and the lease then does
        // the work. So etcd is thawed after a while, and such a try does not count.
        until("takeovers during which etcd was frozen", || {
            let server = trio.settle()[0];
            trio.etcd.freeze();
            if is_killed {
                trio.relays[server].kill()
            } else {
                trio.relays[server].freeze()
            }
            let (began, others) = (Instant::now(), [(server + 1) % 3, (server + 2) % 3]);
            let pause = std::thread::scope(|scope| {
                let watch = scope.spawn(|| {
                    let has_moved =
                        || others.iter().any(|&relay| trio.volumes(relay)[0]["state"] == "serving");
                    let moved = until("a takeover", || {
                        Some(has_moved())
                            .filter(|&moved| moved || began.elapsed() > Duration::from_secs(4))
                    });
                    trio.etcd.thaw();
                    moved
                });
                Some(longest_pause(&mut oracle)).filter(|_| watch.join().unwrap())
            });
            pauses.extend(pause);
            if is_killed {
                trio.relays[server] = trio.spawn(server)
            } else {
                trio.relays[server].thaw()
            }
            (pauses.len() == gate_or_soak(2, 20)).then_some(())
        });
        let what = if is_killed { "killed" } else { "frozen" };
        notice(&format!("with etcd frozen, a {what} relay paused its client for {pauses:.0?}"));
    }
    trio.settle();
    oracle.finish();
}

#[test]
fn no_standby_takes_over_from_a_relay_that_only_one_replica_has_lost_or_whose_replicas_all_stood_still()
 {
    let Some(mut trio) = Trio::start(1, None) else { return };
    let mut oracle = trio.oracle(0);
    // A relay that is itself kept off its CPU is rightly replaced, so this looks for one quiet try.
    until("a try without a takeover", || {
        let (server, before) = (trio.settle()[0], trio.takeovers());
        let link = trio.scratch.path(&format!("home-{}/r0", NAMES[server]));
        let state = |trio: &Trio| trio.volumes(server)[0]["replicas"][0]["state"].take();

        // The replica loses this relay, which gives it up and cannot dial again, and hears the others.
        fs::remove_file(&link).unwrap();
        trio.replicas[0].kill();
        trio.replicas[0] = trio.start_replica(0);
        until("the replica to be down", || (state(&trio) != "current").then_some(()));
        oracle.run(500);
        symlink("../r0.sock", &link).unwrap();
        trio.settle();

        // The relay closes its connections to frozen replicas, which they learn only when they wake.
        trio.replicas.iter().for_each(Process::freeze);
        until("the relay to give up", || (state(&trio) != "current").then_some(()));
        trio.replicas.iter().for_each(Process::thaw);
        trio.settle();
        oracle.run(100);
        (trio.takeovers() == before).then_some(())
    });
    oracle.finish();
}

#[test]
fn a_preferred_relay_gets_its_volumes_back_after_a_restart_but_not_after_a_handover() {
    let Some(mut trio) = Trio::start(4, Some("c")) else { return };
    let await_servers = |trio: &Trio, servers: [usize; 4]| {
        until(&format!("the servers {servers:?}"), || (trio.settle() == servers).then_some(()));
    };
    await_servers(&trio, [2; 4]);
    let mut oracle = trio.oracle(0);
    trio.relays[2].kill();
    oracle.run(300);
    trio.relays[2] = trio.spawn(2);
    await_servers(&trio, [2; 4]);

    command_in(&trio.dir(0), "handover --volume v0 --to a").succeeds();
    command_in(&trio.dir(0), "volume set --volume v1 --prefer b").succeeds();
    await_servers(&trio, [0, 1, 2, 2]);
    oracle.run(100);
    oracle.finish();
}

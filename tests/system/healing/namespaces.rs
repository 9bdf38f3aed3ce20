//! Five hosts in three zones, each in a network namespace, carry 50 volumes under verifying clients.

use std::collections::BTreeSet;
use std::io;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;

use crate::hosts::farm::{hosts_in, images_in, is_whole};
use crate::support::nbd::{Client, READ, Request, WRITE};
use crate::support::process::{Process, SHARED_HOST, TERCET, command_in, status};
use crate::support::scratch::Scratch;
use crate::support::tools::have;
use crate::support::{noise, skip, until};
use crate::watching::events_in;

const ZONES: [&str; 5] = ["a", "a", "b", "b", "c"];
const RELAYS: [&str; 2] = ["r0", "r1"];
const VOLUMES: usize = 50;
const BLOCK: usize = 4096;
const BLOCKS: usize = 16;
/// The load leaves the CPUs to the seven processes.
const PAUSE: Duration = Duration::from_millis(4);

/// The relays and etcd are in the namespace that has the switch.
struct Network {
    switch: Process,
    /// Each holds a host's namespace.
    nodes: Vec<Process>,
    scratch: Scratch,
}

pub(crate) fn enter(holder: &Process, words: &str) -> Process {
    let [user, net] =
        ["user", "net"].map(|it| format!("--{it}={}", holder.proc_path(&format!("ns/{it}"))));
    let mut command = Command::new("nsenter");
    command.args([&user, &net, "--preserve-credentials", "sh", "-c", words]);
    Process::of(command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin:/sbin"))
}

impl Network {
    fn new() -> Self {
        let hold = "echo ready $$; exec sleep infinity";
        let switch = Process::of(Command::new("unshare").args([
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            hold,
        ]));
        switch.ready_line();
        let bridge =
            "ip link add name switch up type bridge; ip address add 192.0.2.1/24 dev switch";
        enter(&switch, &format!("set -e; ip link set lo up; {bridge}")).succeeds();
        let node = |number| {
            let node = enter(&switch, &format!("exec unshare --net sh -c '{hold}'"));
            let pid = node.ready_line()["ready ".len()..].to_owned();
            let cable = format!(
                "ip link add name h{number} up master switch type veth peer name eth0 netns {pid}"
            );
            enter(&switch, &cable).succeeds();
            enter(
                &node,
                &format!("ip link set eth0 up && ip address add 192.0.2.1{number}/24 dev eth0"),
            )
            .succeeds();
            node
        };
        let (nodes, scratch) = ((0..ZONES.len()).map(node).collect(), Scratch::in_memory());
        scratch.write("secret", "a secret that is long enough");
        Self { switch, nodes, scratch }
    }

    fn tercet(&self, holder: &Process, name: &str, words: &str) -> Process {
        let ([dir, secret], cores) =
            ([name, "secret"].map(|it| self.scratch.path(it)), SHARED_HOST.join(" "));
        let flags = format!(
            "--dir {dir} --name {name} --secret-file {secret} --etcd 192.0.2.1:2379 {cores}"
        );
        enter(holder, &format!("exec '{TERCET}' {words} {flags}"))
    }

    fn host(&self, number: usize) -> Process {
        let place = format!("--listen tcp:0.0.0.0:7400 --advertise tcp:192.0.2.1{number}:7400");
        let words = format!("replica {place} --zone {}", ZONES[number]);
        self.tercet(&self.nodes[number], &format!("h{number}"), &words)
    }

    fn plug(&self, host: usize, state: &str) {
        enter(&self.switch, &format!("ip link set h{host} {state}")).succeeds();
    }

    fn images(&self, host: usize) -> BTreeSet<String> {
        images_in(&self.scratch.path(&format!("h{host}")))
    }

    #[track_caller]
    fn await_state(&self, host: usize, state: &str) {
        until(&format!("h{host} to be {state}"), || {
            let hosts = hosts_in(&self.scratch.path(RELAYS[0]));
            (hosts.len() == ZONES.len() && hosts[host]["state"] == state).then_some(())
        });
    }

    /// Waits until every volume has three current members, and none on this host. Returns their hosts.
    #[track_caller]
    fn await_whole_without(&self, absent: Option<usize>) -> Vec<(String, BTreeSet<usize>)> {
        let number = |it: &Value| {
            it["address"].as_str().unwrap()["tcp:192.0.2.1".len()..][..1].parse().unwrap()
        };
        until(&format!("all volumes to be whole without {absent:?}"), || {
            let lists = RELAYS.map(|name| status(&self.scratch.path(name))["volumes"].take());
            let whole =
                lists.iter().flat_map(|it| it.as_array().unwrap()).filter(|it| is_whole(it, 3));
            let places = |it: &Value| {
                let hosts = it["replicas"].as_array().unwrap().iter().map(number);
                (it["name"].as_str().unwrap().to_owned(), hosts.collect::<BTreeSet<_>>())
            };
            let found: Vec<_> = whole.map(places).collect();
            let avoids =
                found.iter().all(|(_, hosts)| absent.is_none_or(|it| !hosts.contains(&it)));
            if found.len() == VOLUMES && avoids {
                return Some(found);
            }
            // Each look costs the relays about as much as the load does.
            thread::sleep(Duration::from_millis(200));
            None
        })
    }
}

/// The client of one volume. It follows the volume from relay to relay, and knows what it must hold.
struct Verifier {
    name: String,
    sockets: [String; 2],
    client: Option<Client>,
    content: Vec<u8>,
}

impl Verifier {
    fn call(&mut self, request: Request, payload: &[u8]) -> Vec<u8> {
        loop {
            let open =
                || self.sockets.iter().find_map(|socket| Client::open(socket, &self.name).ok());
            let mut client = self.client.take().unwrap_or_else(|| until(&self.name, open));
            let mut attempt = || -> io::Result<_> {
                client.send(request, payload)?;
                assert_eq!(client.reply()?, (0, 0), "{}: {request:?}", self.name);
                client.take(if request.kind == READ { request.length as usize } else { 0 })
            };
            if let Ok(data) = attempt() {
                self.client = Some(client);
                return data;
            }
        }
    }

    fn step(&mut self, dice: &mut fastrand::Rng) {
        let [written, read] = [(); 2].map(|()| dice.usize(..BLOCKS) * BLOCK);
        let data = noise(dice.u64(..), BLOCK);
        self.call(Request::new(WRITE, written, BLOCK), &data);
        self.content[written..][..BLOCK].copy_from_slice(&data);
        let found = self.call(Request::new(READ, read, BLOCK), &[]);
        assert!(found == self.content[read..][..BLOCK], "{} has wrong data at {read}", self.name);
    }
}

#[derive(Default)]
struct Progress {
    rounds: AtomicU64,
    is_over: AtomicBool,
}

fn start_load(scratch: &Scratch, progress: Arc<Progress>) -> JoinHandle<Vec<Verifier>> {
    let sockets = RELAYS.map(|name| scratch.path(&format!("{name}/nbd.sock")));
    thread::spawn(move || {
        let verifier = |index| Verifier {
            name: format!("v{index}"),
            sockets: sockets.clone(),
            client: None,
            content: vec![0; BLOCKS * BLOCK],
        };
        let (mut all, mut dice) =
            (Vec::from_iter((0..VOLUMES).map(verifier)), fastrand::Rng::with_seed(1));
        while !progress.is_over.load(Relaxed) {
            for verifier in &mut all {
                verifier.step(&mut dice);
                thread::sleep(PAUSE);
            }
            progress.rounds.fetch_add(1, Relaxed);
        }
        all
    })
}

#[test]
fn five_hosts_carry_fifty_volumes_through_a_death_a_return_a_drain_and_a_partition() {
    if !have(&["ip", "nsenter", "unshare"]) {
        return;
    }
    if !Command::new("unshare")
        .args(["--map-root-user", "--net", "true"])
        .status()
        .unwrap()
        .success()
    {
        return skip("this user may not make namespaces");
    }
    let network = Network::new();
    let (url, data) = ("http://192.0.2.1:2379", network.scratch.path("etcd"));
    let flags =
        format!("--data-dir={data} --listen-client-urls={url} --advertise-client-urls={url}");
    let _etcd = enter(&network.switch, &format!("exec etcd {flags}"));
    let relays =
        RELAYS.map(|name| network.tercet(&network.switch, name, "relay --rebuild-after 2s"));
    let mut hosts: Vec<_> = (0..ZONES.len()).map(|number| network.host(number)).collect();
    relays.iter().for_each(|relay| _ = relay.ready_line());
    (0..ZONES.len()).for_each(|host| network.await_state(host, "up"));
    let dirs = RELAYS.map(|name| network.scratch.path(name));
    for first in (0..VOLUMES).step_by(5) {
        let create = |it: usize| {
            command_in(&dirs[it % 2], &format!("volume create v{it} --size 1MiB --copies 3"))
        };
        Vec::from_iter((first..first + 5).map(create)).into_iter().for_each(|it| _ = it.succeeds());
    }
    let progress = Arc::<Progress>::default();
    let load = start_load(&network.scratch, progress.clone());
    let await_round = || {
        let wanted = progress.rounds.load(Relaxed) + 2;
        until("each client to go on", || {
            assert!(!load.is_finished(), "a client has failed");
            (progress.rounds.load(Relaxed) >= wanted).then_some(())
        });
    };
    let await_clean = |host: usize| {
        until(&format!("h{host} to be cleaned"), || network.images(host).is_empty().then_some(()));
    };
    let assert_spread = |places: &[(String, BTreeSet<usize>)]| {
        for (name, hosts) in places {
            let zones: BTreeSet<_> = hosts.iter().map(|&host| ZONES[host]).collect();
            assert_eq!(zones.len(), 3, "{name} is on {hosts:?}");
        }
    };
    await_round();
    assert_spread(&network.await_whole_without(None));

    assert!(!network.images(0).is_empty());
    hosts[0].kill();
    assert_spread(&network.await_whole_without(Some(0)));
    await_round();

    hosts[0] = network.host(0);
    await_clean(0);
    await_round();

    command_in(&dirs[1], "host drain h2").succeeds();
    assert_spread(&network.await_whole_without(Some(2)));
    await_clean(2);
    await_round();

    // Zone c has no other host, so its copies go to the host that has returned.
    network.plug(4, "down");
    await_round();
    network.await_whole_without(Some(4));
    network.plug(4, "up");
    network.await_state(4, "up");
    await_clean(4);
    await_round();

    progress.is_over.store(true, Relaxed);
    let (verifiers, places) = (load.join().unwrap(), network.await_whole_without(Some(4)));
    for (name, hosts) in places {
        let content = &verifiers.iter().find(|it| it.name == name).unwrap().content;
        assert_eq!(hosts, [0, 1, 3].into());
        for host in hosts {
            until(&format!("the last writes of {name} to reach h{host}"), || {
                network
                    .scratch
                    .read(&format!("h{host}/{name}.img"))
                    .starts_with(content)
                    .then_some(())
            });
        }
    }
    for event in ["data-lost", "writes-lost", "fork", "copy-kept"] {
        assert!(dirs.iter().all(|dir| events_in(dir, event).is_empty()), "{event}");
    }
}

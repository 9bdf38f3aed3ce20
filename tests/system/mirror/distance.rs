//! Two clusters in network namespaces, 40 ms apart, under load and faults. Each has an etcd, two
//! relays and three hosts.

use std::collections::BTreeSet;
use std::io;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use super::{BLOCK, MIRROR_SECRET};
use crate::healing::namespaces::enter;
use crate::namespaces::SetOnDrop;
use crate::support::nbd::{Client, READ, Request, WRITE};
use crate::support::process::{Process, SHARED_HOST, TERCET, command_in};
use crate::support::scratch::Scratch;
use crate::support::tools::have;
use crate::support::{MIB, assert_same_bytes, gate_or_soak, noise, notice, skip, until};

const SIZE: usize = 4 * MIB;
const BLOCKS: u64 = (SIZE / BLOCK) as u64;
const PROCESSES: [&str; 5] = ["r0", "r1", "h0", "h1", "h2"];
const RELAYS: usize = 2;
/// The load and the reader leave the CPUs to the twelve processes.
const WRITE_PAUSE: Duration = Duration::from_millis(2);
const READ_PAUSE: Duration = Duration::from_millis(200);
const HOLD: &str = "echo ready $$; exec sleep infinity";

struct Cluster {
    /// In the order of `PROCESSES`.
    processes: Vec<Process>,
    _etcd: Process,
    namespace: Process,
    ip: String,
    scratch: Scratch,
}

impl Cluster {
    /// Its cable ends in the interface `sNUMBER` of the namespace `between`.
    fn start(between: &Process, number: usize) -> Self {
        let namespace = enter(between, &format!("exec unshare --net sh -c '{HOLD}'"));
        let (pid, ip) =
            (namespace.ready_line()["ready ".len()..].to_owned(), format!("192.0.2.1{number}"));
        let cable = format!("ip link add name s{number} up type veth peer name eth0 netns {pid}");
        enter(between, &cable).succeeds();
        let plug =
            format!("ip link set lo up && ip link set eth0 up && ip address add {ip}/24 dev eth0");
        enter(&namespace, &plug).succeeds();
        let scratch = Scratch::in_memory();
        scratch.write("secret", format!("the secret of the cluster at {ip}"));
        scratch.write("mirror-secret", MIRROR_SECRET);
        let etcd = enter(&namespace, &format!("exec etcd --data-dir {}", scratch.path("etcd")));
        let mut cluster = Self { processes: Vec::new(), _etcd: etcd, namespace, ip, scratch };
        cluster.processes = (0..PROCESSES.len()).map(|index| cluster.spawn(index)).collect();
        cluster.processes.iter().for_each(|process| _ = process.ready_line());
        until("the hosts", || {
            let all_up = |relay| {
                let hosts = cluster.status(relay).and_then(|it| it["hosts"].as_array().cloned());
                hosts.is_some_and(|all| all.iter().filter(|it| it["state"] == "up").count() == 3)
            };
            (0..RELAYS).all(all_up).then_some(())
        });
        cluster
    }

    fn spawn(&self, index: usize) -> Process {
        let [dir, own, shared] =
            [PROCESSES[index], "secret", "mirror-secret"].map(|it| self.scratch.path(it));
        let role = match index {
            ..RELAYS => format!(
                "relay --mirror-listen tcp:{}:770{index} --mirror-secret-file {shared}",
                self.ip
            ),
            _ => format!("replica --listen tcp:127.0.0.1:740{index}"),
        };
        let (name, cores) = (PROCESSES[index], SHARED_HOST.join(" "));
        let flags =
            format!("--dir {dir} --name {name} --secret-file {own} --etcd 127.0.0.1:2379 {cores}");
        enter(&self.namespace, &format!("exec '{TERCET}' {role} {flags}"))
    }

    fn crash(&mut self, indices: &[usize]) {
        indices.iter().for_each(|&index| self.processes[index].kill());
        indices.iter().for_each(|&index| self.processes[index] = self.spawn(index));
    }

    /// The other relay takes over before this one is back.
    fn fail_over(&mut self) {
        let (server, _) = self.served();
        self.processes[server].kill();
        self.served();
        self.processes[server] = self.spawn(server);
    }

    fn status(&self, relay: usize) -> Option<Value> {
        let status = tercet_control::query_status(self.scratch.path(PROCESSES[relay]).as_ref());
        Some(serde_json::to_value(status.ok()?).unwrap())
    }

    /// The relay that serves the volume, and the volume's status there.
    #[track_caller]
    fn served(&self) -> (usize, Value) {
        let volume = |relay| Some((relay, self.status(relay)?["volumes"][0].take()));
        until("a relay to serve", || {
            (0..RELAYS).filter_map(volume).find(|(_, it)| it["state"] == "serving")
        })
    }

    fn mirror(&self) -> Value {
        self.served().1["mirror"].take()
    }

    /// A busy machine can cause a failover at any time, so these failures only mean "again".
    #[track_caller]
    fn try_order(&self, words: &str) -> Result<Value, String> {
        let passing =
            ["not-serving", "not-running", "interrupted", "etcd-unavailable", "mirror-unreachable"];
        until(words, || {
            let dir = self.scratch.path(PROCESSES[self.served().0]);
            let (code, output) = command_in(&dir, &format!("{words} --json")).outcome();
            let answer: Value = serde_json::from_str(&output).unwrap();
            match answer["error"]["code"].as_str().filter(|_| code != Some(0)) {
                Some(code) if passing.contains(&code) => None,
                Some(code) => Some(Err(code.to_owned())),
                None => Some(Ok(answer)),
            }
        })
    }

    fn sockets(&self) -> [String; RELAYS] {
        [0, 1].map(|relay| self.scratch.path(&format!("{}/nbd.sock", PROCESSES[relay])))
    }

    fn mirror_to(&self, other: &Self, more: &str) -> Result<Value, String> {
        self.try_order(&format!("mirror add --to tcp:{0}:7700 tcp:{0}:7701{more}", other.ip))
    }

    #[track_caller]
    fn image(&self) -> Vec<u8> {
        until("the volume", || read(&self.sockets(), "vol").ok())
    }

    fn snapshots(&self) -> Vec<Value> {
        self.try_order("snapshot list").unwrap()["snapshots"].as_array().unwrap().clone()
    }
}

fn call(client: &mut Client, request: Request, payload: &[u8]) -> io::Result<()> {
    client.send(request, payload)?;
    (client.reply()?.1 == 0).then_some(()).ok_or_else(|| io::Error::other("it has failed"))
}

fn connect(sockets: &[String; RELAYS], export: &str) -> io::Result<Client> {
    Client::open(&sockets[0], export).or_else(|_| Client::open(&sockets[1], export))
}

fn read(sockets: &[String; RELAYS], export: &str) -> io::Result<Vec<u8>> {
    let mut client = connect(sockets, export)?;
    call(&mut client, Request::new(READ, 0, SIZE), &[])?;
    client.take(SIZE)
}

/// Write `number`, from 1 on, has its own place and bytes. Any `BLOCKS` writes in a row cover the volume.
fn write_of(number: u64) -> (usize, Vec<u8>) {
    let data = [&number.to_le_bytes()[..], &noise(number, BLOCK - 8)].concat();
    ((number * 389 % BLOCKS) as usize * BLOCK, data)
}

/// Writes one after the other from `first` on, so that each moment has all writes up to some number.
/// Returns the last.
fn write_until(sockets: &[String; RELAYS], first: u64, is_over: impl Fn(u64) -> bool) -> u64 {
    let (mut client, mut last) = (None, first - 1);
    while !is_over(last) {
        let (offset, data) = write_of(last + 1);
        until("a write", || {
            let mut open = client.take().or_else(|| connect(sockets, "vol").ok())?;
            call(&mut open, Request::new(WRITE, offset, BLOCK), &data).ok()?;
            client = Some(open);
            Some(())
        });
        last += 1;
        thread::sleep(WRITE_PAUSE);
    }
    last
}

fn last_write_in(image: &[u8]) -> u64 {
    let number = |block: &[u8]| u64::from_le_bytes(block[..8].try_into().unwrap());
    image.chunks(BLOCK).map(number).max().unwrap()
}

/// Fails unless the image is the volume right after one of the writes, and returns its number.
#[track_caller]
fn moment_of(image: &[u8]) -> u64 {
    let (last, mut expected) = (last_write_in(image), vec![0; SIZE]);
    for (offset, data) in (last.saturating_sub(BLOCKS) + 1..=last).map(write_of) {
        expected[offset..][..BLOCK].copy_from_slice(&data);
    }
    assert_same_bytes(image, &expected, &format!("the image, from the moment after write {last},"));
    last
}

/// Compares the far volume with the source's snapshot of the same name and time.
#[track_caller]
fn assert_equals_a_snapshot(source: &Cluster, target: &Cluster) {
    until("both sides to stand still for a comparison", || {
        let shown = target.mirror()["moment_unix_ms"].take();
        let far = read(&target.sockets(), "vol")
            .ok()
            .filter(|_| target.mirror()["moment_unix_ms"] == shown)?;
        let snapshots = source.snapshots();
        assert!(snapshots.len() <= 4, "{snapshots:?}");
        let name = snapshots.iter().find(|it| it["created_unix_ms"] == shown)?["name"].as_str()?;
        let near = read(&source.sockets(), &format!("vol/{name}")).ok()?;
        assert_same_bytes(&far, &near, "the far volume");
        Some(())
    });
}

#[track_caller]
fn await_transfer(target: &Cluster) {
    until("a transfer", || {
        target.mirror()["bytes_done"].as_u64().filter(|&done| done < SIZE as u64)
    });
}

fn strike(round: usize, link: &Process, source: &mut Cluster, target: &mut Cluster) {
    let is_cut = round.is_multiple_of(3);
    if is_cut {
        link.signal(Signal::USR1);
    }
    match round % 10 {
        0 if round == 0 => {
            until("the silence to show", || source.mirror()["error"].as_str().map(drop));
        }
        1 | 6 => target.fail_over(),
        2 | 7 => source.fail_over(),
        3 => target.crash(&[0, 1, 2, 3, 4]),
        4 => source.crash(&[0, 1, 2, 3, 4]),
        5 => target.crash(&[2 + round % 3, 2 + (round + 1) % 3]),
        8 => source.crash(&[2 + round % 3]),
        _ => [&mut *source, &mut *target].into_iter().for_each(Cluster::fail_over),
    }
    assert_equals_a_snapshot(source, target);
    if is_cut {
        link.signal(Signal::USR2);
    }
}

#[test]
fn a_distant_mirror_holds_a_snapshot_of_its_source_through_cuts_and_crashes_and_goes_back() {
    if !have(&["etcd", "ip", "nsenter", "python3", "unshare"]) {
        return;
    }
    let unshare = ["--map-root-user", "--net"];
    if !Command::new("unshare").args(unshare).arg("true").status().unwrap().success() {
        return skip("this user may not make namespaces");
    }
    let between = Process::of(Command::new("unshare").args(unshare).args(["sh", "-c", HOLD]));
    between.ready_line();
    let [mut first, mut far] = [0, 1].map(|number| Cluster::start(&between, number));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/mirror/delay.py");
    let link = enter(&between, &format!("exec python3 '{script}' s0 s1 20"));
    link.ready_line();
    command_in(&first.scratch.path("r0"), "volume create vol --size 4MiB").succeeds();
    first.mirror_to(&far, " --max-lag 1s --rate 2MiB").unwrap();
    first.try_order("mirror sync").unwrap();
    far.try_order("volume set vol --durability flush").unwrap();

    let (is_over, sockets) = (AtomicBool::new(false), [first.sockets(), far.sockets()]);
    let rounds = gate_or_soak(20, 100);
    let (written, moments) = thread::scope(|scope| {
        let stop = SetOnDrop(&is_over);
        let load = scope.spawn(|| write_until(&sockets[0], 1, |_| is_over.load(Relaxed)));
        let reader = scope.spawn(|| {
            let mut moments = BTreeSet::new();
            while !is_over.load(Relaxed) {
                if let Ok(image) = read(&sockets[1], "vol") {
                    let moment = moment_of(&image);
                    assert!(
                        moments.last() <= Some(&moment),
                        "the far volume went back to {moment}"
                    );
                    moments.insert(moment);
                }
                thread::sleep(READ_PAUSE);
            }
            moments
        });
        for round in 0..rounds {
            await_transfer(&far);
            strike(round, &link, &mut first, &mut far);
            if round % 4 == 3 {
                first.try_order("mirror sync").unwrap();
            }
        }
        await_transfer(&far);
        link.signal(Signal::USR1);
        // The first site has writes that never arrive.
        let before = last_write_in(&first.image());
        until("more writes", || (last_write_in(&first.image()) > before).then_some(()));
        drop(stop);
        (load.join().unwrap(), reader.join().unwrap())
    });
    notice(&format!("a distant mirror showed {} whole moments of {written} writes", moments.len()));
    assert!(moments.len() > rounds / 4 && far.snapshots().len() <= 6);

    first.processes.iter_mut().for_each(Process::kill);
    far.try_order("mirror promote").unwrap();
    let promoted = moment_of(&far.image());
    assert!((*moments.last().unwrap()..written).contains(&promoted));
    // Writes of the far site's own, in the same pattern, so that a mix of both histories would show.
    let first_own = promoted + 1000 * BLOCKS;
    write_until(&far.sockets(), first_own, |last| last >= first_own + 50);
    let expected = far.image();

    first.crash(&[0, 1, 2, 3, 4]);
    link.signal(Signal::USR2);
    until("a refusal", || first.mirror()["error"].as_str()?.contains("promoted").then_some(()));
    assert_eq!(far.mirror_to(&first, "").unwrap_err(), "needs-confirmation");
    assert_eq!(moment_of(&first.image()), written);
    until("the reader to go", || first.served().1["clients"].as_array()?.is_empty().then_some(()));
    far.mirror_to(&first, " --overwrite").unwrap();
    far.try_order("mirror sync").unwrap();
    first.try_order("mirror promote").unwrap();
    assert_same_bytes(&first.image(), &expected, "the first site's volume");
    first.mirror_to(&far, "").unwrap();
    write_until(&first.sockets(), 1, |last| last == 10);
    first.try_order("mirror sync").unwrap();
    assert_same_bytes(&far.image(), &first.image(), "the far volume, as a mirror again");
}

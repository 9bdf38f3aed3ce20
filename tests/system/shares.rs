//! Caps, and fair shares among the volumes of a core. Only upper bounds on rates are judged.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tercet_client::{Options, Request};

use crate::support::cluster::{Cluster, Fabric, SECRET, await_all_current};
use crate::support::native::{Oracle, options, retry_within};
use crate::support::nvme::{self, PART};
use crate::support::process::{Process, command_in, status};
use crate::support::scratch::Scratch;
use crate::support::{MIB, WAIT_TIMEOUT, assert_contains, assert_same_bytes, nbd, noise, until};

const BLOCK: usize = 4096;
/// What a cap saves up for a client that has paused.
const BURST: Duration = Duration::from_millis(100);

/// Writes this data at the start of the volume, and reads it back.
type Door = Box<dyn FnMut(&[u8]) -> Vec<u8>>;

struct Relay {
    process: Process,
    dir: String,
    scratch: Scratch,
}

impl Relay {
    fn start(scratch: Scratch) -> Self {
        let (process, ..) = nvme::up(&scratch, &["--size", "16MiB"]);
        Self { process, dir: scratch.path("up"), scratch }
    }

    fn run(&self, words: &str) -> String {
        command_in(&self.dir, words).succeeds()
    }

    fn native(&self) -> Options {
        native(&self.dir, "vol0")
    }

    fn nbd(&self) -> nbd::Client {
        nbd::Client::connect(&self.scratch.path("up/nbd.sock"))
    }

    fn doors(&self) -> [(&'static str, Door); 3] {
        let (mut nbd, mut native) = (self.nbd(), retry_within(|| self.native().connect_blocking()));
        let (controller, mut queue) = nvme::Host::of(&self.process).attach();
        let by_nbd = move |data: &[u8]| {
            nbd.write(0, data);
            nbd.read(0, data.len())
        };
        let by_native = move |data: &[u8]| {
            let mut found = vec![0; data.len()];
            native.write(0, data).and_then(|()| native.read(0, &mut found)).unwrap();
            found
        };
        let by_nvme = move |data: &[u8]| {
            let _open = &controller;
            queue.write(0, data);
            queue.read(0, data.len())
        };
        [("NBD", Box::new(by_nbd)), ("native", Box::new(by_native)), ("NVMe", Box::new(by_nvme))]
    }
}

fn native(dir: &str, volume: &str) -> Options {
    Options::new([format!("shm:{dir}/native.sock")]).volume(volume)
}

fn count(dir: &str, pointer: &str) -> u64 {
    status(dir).pointer(pointer).unwrap().as_u64().unwrap()
}

fn cap_stalls(dir: &str) -> u64 {
    count(dir, "/cores/0/stalls/caps")
}

/// The requests before the last must take `each` apiece, but for the burst.
#[track_caller]
fn assert_paced((name, door): &mut (&str, Door), length: usize, each: Duration) {
    let (data, began) = (noise(length as u64, length), Instant::now());
    (0..20).for_each(|_| assert_same_bytes(&door(&data), &data, name));
    assert!(began.elapsed() + BURST >= 39 * each, "{name} took {:?}", began.elapsed());
}

#[test]
fn no_door_gets_past_a_cap_which_changes_live_and_survives_a_restart() {
    let mut relay = Relay::start(Scratch::in_memory());
    let mut doors = relay.doors();
    relay.run("volume set --iops 100");
    doors.iter_mut().for_each(|door| assert_paced(door, BLOCK, Duration::from_millis(10)));
    relay.run("volume set --iops= --bandwidth 12800KiB");
    doors.iter_mut().for_each(|door| assert_paced(door, PART, Duration::from_millis(10)));

    relay.process.stop();
    let relay = Relay::start(relay.scratch);
    let mut doors = relay.doors();
    assert_paced(&mut doors[0], PART, Duration::from_millis(10));
    assert_contains(&relay.run("status"), "caps      12.5 MiB a second; requests have waited");

    relay.run("volume set --bandwidth=");
    let before = cap_stalls(&relay.dir);
    (0..40).for_each(|_| _ = doors[0].1(&[1; MIB]));
    assert_eq!(cap_stalls(&relay.dir), before);
}

#[test]
fn a_long_request_counts_once_and_flushes_and_the_relays_own_requests_not_at_all() {
    let relay = Relay::start(Scratch::in_memory());
    let (mut nbd, mut native) = (relay.nbd(), retry_within(|| relay.native().connect()));
    let mut buffer = native.register(noise(1, 4 * MIB), 4 * MIB).unwrap().pop().unwrap();
    buffer.set_len(4 * MIB);
    // A new cap lets one request pass, and a second would have to wait.
    relay.run("volume set --iops 10");
    nbd.write(0, &noise(2, 4 * MIB));
    (0..20).for_each(|_| nbd.flush());
    relay.run("volume set --iops 11");
    for request in [Request::write(0, buffer), Request::flush(), Request::flush()] {
        native.submit(request);
        native.wait().unwrap().result.unwrap();
    }
    relay.run("volume set --bandwidth 1MiB");
    relay.run("snapshot create then");
    relay.run("volume create copy --from vol0/then");
    assert_eq!(cap_stalls(&relay.dir), 0);
}

#[test]
fn a_client_with_a_long_queue_starves_no_other_and_lets_the_core_sleep() {
    let relay = Relay::start(Scratch::in_memory());
    let (mut doors, mut greedy) = (relay.doors(), retry_within(|| relay.native().connect()));
    relay.run("volume set --iops 10");
    // At that rate they would outlast the test's patience.
    (0..5000).for_each(|_| _ = greedy.submit(Request::zero(MIB as u64, BLOCK as u64)));
    greedy.wait().unwrap().result.unwrap();
    let sleeps = count(&relay.dir, "/cores/0/sleeps");
    for (name, door) in &mut doors {
        assert_same_bytes(&door(&[7; BLOCK]), &[7; BLOCK], name);
    }
    until("longer than a client bears silence", || {
        std::iter::from_fn(|| greedy.poll()).for_each(|done| done.result.unwrap());
        assert!(greedy.outage().is_none());
        (count(&relay.dir, "/volumes/0/cap_wait_ns") > 2_000_000_000).then_some(())
    });
    assert!(count(&relay.dir, "/cores/0/sleeps") >= sleeps + 6);
    assert!(cap_stalls(&relay.dir) > 0 && greedy.in_flight() > 1000);

    relay.run("volume set --iops=");
    until("the rest", || {
        std::iter::from_fn(|| greedy.poll()).for_each(|done| done.result.unwrap());
        (greedy.in_flight() == 0).then_some(())
    });
}

#[test]
fn a_stop_lifts_the_caps_and_answers_what_waited_for_them() {
    let mut relay = Relay::start(Scratch::in_memory());
    let (mut client, data) = (relay.nbd(), noise(1, 16 * MIB));
    client.write(0, &data);
    relay.run("volume set --bandwidth 1MiB");
    client.send(nbd::Request::new(nbd::READ, 0, data.len()), &[]).unwrap();
    until("a wait", || (cap_stalls(&relay.dir) > 0).then_some(()));
    relay.process.signal(Signal::TERM);
    assert_eq!(client.reply().unwrap(), (0, 0));
    assert_same_bytes(&client.take(data.len()).unwrap(), &data, "the read");
    assert_eq!(relay.process.exit_status().code(), Some(0));
}

/// Floods a volume of the relay in `dir`, alone and then beside a client of another volume.
fn assert_flood_yields(dir: &str, flooded: &Options, neighbour: &Options) {
    let yields = || count(dir, "/cores/0/stalls/shares");
    let mut flood = Oracle::new(flooded);
    flood.size_shifts = 16..18;
    flood.run(200);
    assert_eq!(yields(), 0);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let quiet = scope.spawn(|| {
            let (mut quiet, began) =
                (retry_within(|| neighbour.connect_blocking()), Instant::now());
            while !is_over.load(Relaxed) && began.elapsed() < WAIT_TIMEOUT {
                quiet.write(0, &[1; BLOCK]).unwrap();
            }
        });
        while yields() < 20 && !quiet.is_finished() {
            flood.run(100);
        }
        is_over.store(true, Relaxed);
    });
    assert!(yields() >= 20);
    flood.finish();
}

#[test]
fn a_flood_yields_to_a_neighbour_on_its_relays_core() {
    let relay = Relay::start(Scratch::in_memory());
    relay.run("volume create quiet --size 1MiB");
    assert_flood_yields(&relay.dir, &relay.native(), &native(&relay.dir, "quiet"));
}

#[test]
fn a_flood_yields_to_another_relays_volume_on_its_replicas_core() {
    let cluster = Cluster::start(Fabric::Tcp, "16MiB");
    let other_relay = cluster.spawn_relay("other", &["--volume", "quiet", "--size", "1MiB"]);
    let [dir, other] = ["relay", "other"].map(|name| cluster.scratch.path(name));
    other_relay.ready_line();
    await_all_current(&other);
    let neighbour = native(&other, "quiet").secret(SECRET);
    assert_flood_yields(&dir, &options(&[&cluster.native()]), &neighbour);
}

//! NVMe hosts and a whole relay, all on the card.

mod host;
mod queue;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::thread;

use tempfile::TempDir;
use tercet_control::config::{Config, Cores, Size, Span, VolumeConfig};
use tercet_control::{query_status, run_until};

use crate::card::{Card, Kind, Log, Step};
use crate::conformance::rig::{noise, spin_until};
use crate::in_process::{Node, VOLUME_BYTES};
use host::{BLOCK_BYTES, DEPTH, Host, READ, WRITE, address_of, greeting, io};
use queue::{Data, Queue};

const LARGE_BYTES: usize = 128 << 10;

fn plug() -> (Card, TempDir) {
    (Card::plug(), tempfile::tempdir_in("/dev/shm").unwrap())
}

fn config_for(card: &Card) -> Config {
    let (nvme, allow) = (card.address().parse().unwrap(), "10.0.0.0/8".parse().unwrap());
    Config { nvme: vec![nvme], allow: vec![allow], ..Config::default() }
}

fn local_replica(dir: &TempDir) -> String {
    format!("local:{}", dir.path().join("replica").display())
}

fn relay_of(card: &Card, dir: &TempDir, replicas: &[String]) -> Node {
    let relay =
        Node::relay(&dir.path().join("relay"), &config_for(card), replicas, &card.address());
    spin_until("every replica", || relay.are_all_current().then_some(()));
    relay
}

/// Fills the queue with keyed reads and writes, past the place of a round trip.
fn load(queue: &mut Queue, count: usize) {
    for opcode in [READ, WRITE].into_iter().cycle().take(count) {
        queue.submit(io(opcode, LARGE_BYTES, LARGE_BYTES), Data::Keyed(vec![1; LARGE_BYTES]));
    }
}

/// Stops the relay. A single buffer that had leaked would keep its whole pool mapped.
fn assert_no_leak(card: &Card, relay: Node, mut host: Host<'_>) {
    let data = noise(fastrand::u64(..), LARGE_BYTES);
    let tag: [u8; 8] = data.as_chunks().0[0];
    card.with(|card| card.log = Some(Log::default()));
    host.io[0].call(io(WRITE, 0, LARGE_BYTES), Data::Keyed(data));
    let address = card.with(|card| card.log.take()).unwrap().targets[&u64::from_le_bytes(tag)][0];
    let (memory, mut found) = (File::open("/proc/self/mem").unwrap(), [0; 8]);
    let mut is_mapped = || memory.read_exact_at(&mut found, address).is_ok() && found == tag;
    assert!(is_mapped());
    drop((relay, host));
    card.await_unused();
    spin_until("the pool to be unmapped", || (!is_mapped()).then_some(()));
}

#[test]
fn io_at_full_depth_agrees_with_a_model_and_is_never_copied() {
    const COMMANDS: u64 = 2000;
    let (card, dir) = plug();
    let replicas = ["a", "b", "c"]
        .map(|name| Node::replica(&dir.path().join(name), &Config::default(), &card.address()));
    let addresses = replicas.each_ref().map(|replica| replica.ready.listeners[0].to_string());
    let relay = relay_of(&card, &dir, &addresses);
    let mut host = Host::new(&card, &relay.ready, "vol0", "host").with_queues(2);
    let (mut model, mut random) = (vec![0; VOLUME_BYTES as usize], fastrand::Rng::with_seed(1));
    for queue in &mut host.io {
        queue.call(io(WRITE, 0, BLOCK_BYTES), Data::InCapsule(vec![0; BLOCK_BYTES]));
    }
    // By queue and command id. No two overlap, so their order does not matter.
    let mut open = BTreeMap::<_, (u8, Range<usize>)>::new();
    let mut submitted = 0;
    spin_until("every response", || {
        for (number, queue) in host.io.iter_mut().enumerate() {
            while queue.in_flight() < DEPTH && submitted < COMMANDS {
                let bytes_max = match random.u8(..64) {
                    0 => 1 << 20,
                    1..8 => LARGE_BYTES,
                    _ => 4096,
                };
                let length = BLOCK_BYTES * random.usize(1..=bytes_max / BLOCK_BYTES);
                let offset = BLOCK_BYTES * random.usize(..=(model.len() - length) / BLOCK_BYTES);
                let range = offset..offset + length;
                if open.values().any(|(_, other)| other.start < range.end && offset < other.end) {
                    continue;
                }
                let (opcode, bytes) = ([READ, WRITE][random.usize(..2)], noise(submitted, length));
                if opcode == WRITE {
                    model[range.clone()].copy_from_slice(&bytes);
                }
                let is_in_capsule = opcode == WRITE && length <= 4096 && random.u8(..4) > 0;
                let data = if is_in_capsule { Data::InCapsule(bytes) } else { Data::Keyed(bytes) };
                open.insert(
                    (number, queue.submit(io(opcode, offset, length), data)),
                    (opcode, range),
                );
                submitted += 1;
            }
            assert!(!queue.has_ended());
            while let Some(reply) = queue.poll() {
                let (opcode, range) = open.remove(&(number, reply.id)).unwrap();
                assert_eq!((reply.status, reply.was_invalidated), (0, !reply.data.is_empty()));
                assert!(opcode == WRITE || reply.data == model[range.clone()], "{range:?}");
            }
        }
        (submitted == COMMANDS && open.is_empty()).then_some(())
    });
    model[512..][..1 << 20].copy_from_slice(&noise(COMMANDS, 1 << 20));
    host.io[0].call(io(WRITE, 512, 1 << 20), Data::Keyed(noise(COMMANDS, 1 << 20)));
    for (offset, expected) in (0..).step_by(1 << 20).zip(model.chunks(1 << 20)) {
        let read = host.io[0].call(io(READ, offset, 1 << 20), Data::Keyed(vec![1; 1 << 20]));
        assert!(read.data == expected, "at {offset}");
    }
    assert_eq!(relay.status().cores[0].bytes_copied, 0);
    // A real card would pause for up to 655 ms each time.
    assert_eq!(card.with(|card| card.not_ready.clone()), []);
}

#[test]
fn a_failed_request_a_bad_key_or_a_short_capsule_ends_that_controller_alone() {
    #[derive(Clone, Copy, Debug)]
    enum Mishap {
        Fault(Kind, Step),
        BadKey(u8),
        ShortCapsule,
    }
    use {Kind::*, Mishap::*, Step::*};

    let (card, dir) = plug();
    let relay = relay_of(&card, &dir, &[local_replica(&dir)]);
    let mut bystander = Host::new(&card, &relay.ready, "vol0", "bystander").with_queues(1);
    let pairs = card.connections();
    let faults = [Fetch, Push, Response]
        .into_iter()
        .flat_map(|kind| [Post, Transit, Acknowledgement, Flush].map(|step| Fault(kind, step)));
    for (seed, mishap) in (0..).zip(faults.chain([BadKey(READ), BadKey(WRITE), ShortCapsule])) {
        println!("{mishap:?}");
        let mut victim = Host::new(&card, &relay.ready, "vol0", "victim").with_queues(1);
        let queue = &mut victim.io[0];
        if let Fault(kind, step) = mishap {
            card.with(|card| card.fault = Some((kind, step, 2)));
        }
        load(queue, 12);
        match mishap {
            Fault(..) => {}
            BadKey(opcode) => _ = queue.submit(io(opcode, 0, 4096), Data::Forged(4096)),
            ShortCapsule => queue.send_short_capsule(),
        }
        spin_until("the queue to end", || queue.has_ended().then_some(()));
        assert_eq!(card.with(|card| card.fault), None);
        // A flush looks as if the host had closed the queue, so the rest is left to the host.
        if !matches!(mishap, Fault(_, Flush)) {
            spin_until("the controller to end", || victim.admin.has_ended().then_some(()));
        }
        bystander.round_trip(seed);
        bystander.keep_alive();
        card.await_events_acknowledged();
        drop(victim);
        spin_until("its queue pairs to go", || (card.connections() == pairs).then_some(()));
    }
    assert_eq!(relay.status().volumes[0].nvme_controllers.len(), 1);
    assert_no_leak(&card, relay, bystander);
}

#[test]
fn a_host_that_is_not_ready_for_responses_holds_up_nobody_and_loses_none() {
    let (card, dir) = plug();
    let relay = relay_of(&card, &dir, &[local_replica(&dir)]);
    let mut other = Host::new(&card, &relay.ready, "vol0", "other").with_queues(1);
    let mut slow = Host::new(&card, &relay.ready, "vol0", "slow");
    let queue = slow.dial(1, 0);
    queue.post_receives(0..1);
    slow.connect(1, queue);
    load(&mut slow.io[0], DEPTH);
    spin_until("a response to wait", || card.with(|card| card.not_ready.pop()));
    (0..10).for_each(|seed| _ = other.round_trip(seed));
    (0..DEPTH).for_each(|_| _ = slow.io[0].wait());
    assert!(!card.with(|card| card.not_ready.contains(&Kind::Capsule)));
    // This time it leaves while the relay's card still tries.
    card.with(|card| card.not_ready.clear());
    (0..2).for_each(|_| _ = slow.io[0].submit(io(READ, 0, 4096), Data::Keyed(vec![0; 4096])));
    spin_until("a response to wait", || card.with(|card| card.not_ready.pop()));
    drop(slow);
    assert_no_leak(&card, relay, other);
}

#[test]
fn hosts_that_take_no_responses_are_closed_once_others_need_their_buffers() {
    let (card, dir) = plug();
    let relay = relay_of(&card, &dir, &[local_replica(&dir)]);
    let mut other = Host::new(&card, &relay.ready, "vol0", "other").with_queues(1);
    let mut stuck = ["a", "b", "c", "d", "e", "f"].map(|name| {
        let mut host = Host::new(&card, &relay.ready, "vol0", name);
        for number in 1..=4 {
            let queue = host.dial(number, host.controller);
            queue.post_receives(0..1);
            host.connect(number, queue);
        }
        host
    });
    stuck.iter_mut().flat_map(|host| &mut host.io).for_each(|queue| load(queue, 32));
    spin_until("one to be closed", || {
        (relay.status().volumes[0].nvme_controllers.len() <= stuck.len()).then_some(())
    });
    other.round_trip(0);
    drop(stuck);
    assert_no_leak(&card, relay, other);
}

#[test]
fn a_fused_pair_is_judged_whichever_way_its_data_comes() {
    const COMPARE: u8 = 5;
    let (card, dir) = plug();
    let relay = relay_of(&card, &dir, &[local_replica(&dir)]);
    let mut host = Host::new(&card, &relay.ready, "vol0", "host").with_queues(1);
    let ways: [fn(Vec<u8>) -> Data; 2] = [Data::InCapsule, Data::Keyed];
    for (round, pair) in (0..).zip(ways.into_iter().flat_map(|first| ways.map(|it| [first, it]))) {
        // The second is a miscompare, and an abort for a failed fused command.
        for expected in [[0, 0], [0x4285, 0x4009]] {
            let ids = [0, 1].map(|half| {
                let mut command = io([COMPARE, WRITE][half], 0, 512);
                command[1] |= 1 << half;
                host.io[0].submit(command, pair[half](vec![round + half as u8; 512]))
            });
            let replies = ids.map(|_| spin_until("a response", || host.io[0].poll()));
            assert_eq!(replies.each_ref().map(|reply| reply.id), ids);
            assert_eq!(replies.map(|reply| reply.status), expected);
        }
    }
    assert_eq!(host.io[0].call(io(READ, 0, 512), Data::Keyed(vec![0; 512])).data, [4; 512]);
}

#[test]
fn a_request_that_cannot_be_served_is_rejected_with_its_reason() {
    let (card, dir) = plug();
    let relay = relay_of(&card, &dir, &[local_replica(&dir)]);
    for (greeting, reason) in [
        (greeting(1, 0, 32, 0), 2),
        (greeting(0, 1, 32, 0), 3),
        (greeting(0, 0, 1, 0), 4),
        (greeting(0, 0, DEPTH + 1, 0), 4),
    ] {
        let refusal = Queue::dial(&card, address_of(&relay.ready), 32, &greeting).err();
        assert_eq!(refusal, Some(vec![0, 0, reason, 0]));
    }
    assert_eq!(card.connections(), []);
    assert!(Host::new(&card, &relay.ready, "vol0", "host").with_queues(1).round_trip(0));
}

#[test]
fn a_card_whose_library_cannot_invalidate_leaves_that_to_the_host() {
    let (card, dir) = plug();
    card.with(|card| card.is_broadcom = true);
    let relay = relay_of(&card, &dir, &[local_replica(&dir)]);
    assert!(!Host::new(&card, &relay.ready, "vol0", "host").with_queues(1).round_trip(0));
}

#[test]
fn each_queue_finds_its_volumes_core_when_one_host_sets_up_two_at_once() {
    let ((card, dir), names) = (plug(), ["vol0", "vol1"]);
    let volume = |(core, name): (usize, &str)| {
        let replicas = vec![local_replica(&dir).parse().unwrap()];
        let volume = VolumeConfig::new(name.parse().unwrap(), Some(Size(VOLUME_BYTES)), replicas);
        VolumeConfig { core: Some(core), ..volume }
    };
    // SAFETY: the call takes no argument.
    let (home, cpu) = (dir.path().join("relay"), unsafe { libc::sched_getcpu() } as usize);
    let config = Config {
        dir: home.clone(),
        cores: Some(Cores::Cpus(vec![cpu; 2])),
        spin: Span(Default::default()),
        volumes: names.into_iter().enumerate().map(volume).collect(),
        ..config_for(&card)
    };
    let ((announce, ready), (stop, end)) = (mpsc::channel(), tokio::sync::oneshot::channel::<()>());
    let relay = thread::spawn(move || {
        run_until(config, |ready| announce.send(ready).unwrap(), || Ok(async { _ = end.await }))
    });
    let (ready, status) = (ready.recv().unwrap(), || query_status(&home).unwrap());

    let [mut first, mut second] = names.map(|name| Host::new(&card, &ready, name, "host"));
    first.ask_for_queues(2);
    first.admin.wait();
    second.ask_for_queues(2);
    // Its answer overtakes the one that must wait for its turn.
    second.keep_alive();
    first.open_queues(2);
    second.admin.wait();
    second.open_queues(2);
    let mut hosts = [first, second];
    (0..).zip(&mut hosts).for_each(|(seed, host)| _ = host.round_trip(seed));
    assert_eq!(Vec::from_iter(status().cores.iter().map(|core| core.operations)), [4, 4]);

    // A host that opens queues whenever it likes names their controller.
    hosts.iter_mut().for_each(|host| drop(host.io.pop()));
    spin_until("the relay to notice", || {
        let volumes = status().volumes;
        volumes.iter().all(|volume| volume.nvme_controllers[0].io_queues == 1).then_some(())
    });
    for (seed, host) in (2..).zip(&mut hosts) {
        let queue = host.dial(2, host.controller);
        queue.post_receives(0..DEPTH);
        host.connect(2, queue);
        host.round_trip(seed);
    }
    // From then on its controllers take no turns, though neither has opened its queues.
    hosts = names.map(|name| Host::new(&card, &ready, name, "host"));
    hosts.iter_mut().for_each(|host| host.ask_for_queues(8));
    for host in &mut hosts {
        // This would overtake an answer that waits for its turn.
        let late = host.submit_keep_alive();
        assert_ne!(host.admin.wait().id, late);
    }
    drop((hosts, stop));
    relay.join().unwrap().unwrap();
    card.await_unused();
}

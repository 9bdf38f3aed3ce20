//! A client, a relay and three replicas, all on the card, which says what each write costs.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use tercet_client::{Client, Request};
use tercet_control::config::Config;

use crate::card::{Card, Log};
use crate::conformance::rig::spin_until;
use crate::counting::{ALLOCATIONS, CORES_SEEN, IS_WATCHED};
use crate::in_process::{Node, VOLUME_BYTES, at_depth_32};

const FIRST_TAG: u64 = 0x7461_6700_0000_0000;

struct Cluster {
    relay: Node,
    _replicas: [Node; 3],
    _dir: tempfile::TempDir,
}

impl Cluster {
    fn on(card: &Card) -> Self {
        let (dir, base) = (tempfile::tempdir_in("/dev/shm").unwrap(), Config::default());
        let replicas = ["a", "b", "c"]
            .map(|name| Node::replica(&dir.path().join(name), &base, &card.address()));
        let addresses = replicas.each_ref().map(|replica| replica.ready.listeners[0].to_string());
        let relay = Node::relay(&dir.path().join("relay"), &base, &addresses, &card.address());
        Self { relay, _replicas: replicas, _dir: dir }
    }

    fn absences(&self) -> u64 {
        self.relay.status().volumes[0].replicas.iter().map(|replica| replica.disconnections).sum()
    }

    /// The log of so many writes, from a try in which every replica was sent each of them.
    fn log_of(&self, card: &Card, client: &mut Client, count: u64, length: usize) -> Log {
        // On a busy machine a replica can be kept off its CPU for long enough to be dismissed.
        spin_until("a try with every replica", || {
            spin_until("every replica", || self.relay.are_all_current().then_some(()));
            let before = self.absences();
            card.with(|card| card.log = Some(Log::default()));
            at_depth_32(client, count, |client, number| {
                let mut buffer = client.buffer(length).unwrap();
                buffer[..8].copy_from_slice(&(FIRST_TAG + number).to_le_bytes());
                Request::write(number * length as u64 % VOLUME_BYTES, buffer)
            });
            let last = FIRST_TAG + count - 1;
            let has_all = || card.with(|card| card.log.as_ref().unwrap().targets[&last].len() >= 4);
            spin_until("the last replica", || {
                (has_all() || self.absences() != before).then_some(())
            });
            card.with(|card| card.log.take()).filter(|_| self.absences() == before)
        })
    }
}

/// How many writes left for a replica from another place than that where the relay got them.
fn copies(log: &Log, count: u64) -> usize {
    let was_copied = |tag: &u64| {
        let [_client, forwards @ ..] = &log.sources[tag][..] else { unreachable!() };
        assert_eq!(forwards.len(), 3);
        forwards.iter().any(|(_, address)| *address != log.targets[tag][0])
    };
    (FIRST_TAG..FIRST_TAG + count).filter(was_copied).count()
}

#[test]
fn at_depth_32_writes_share_doorbells_and_signals_and_are_not_copied() {
    let card = Card::plug();
    let cluster = Cluster::on(&card);
    let mut client = cluster.relay.client();
    for (count, length) in [(256, 128 << 10), (256, 8 << 10), (2048, 4 << 10)] {
        // A replica that is kept off its CPU holds on to buffers, and then a write may be copied.
        // Batches, too, are what the scheduler lets them be.
        spin_until(&format!("a try at full efficiency with {length} bytes"), || {
            let log = cluster.log_of(&card, &mut client, count, length);
            let links: BTreeSet<_> =
                log.sources[&FIRST_TAG][1..].iter().map(|(pair, _)| *pair).collect();
            assert_eq!(links.len(), 3);
            let shares_calls = |&link| {
                let [doorbells, signalled] = [&log.doorbells, &log.signalled].map(|calls| {
                    calls.iter().filter(|&&pair| pair == link).count() as f64 / count as f64
                });
                println!("{doorbells} doorbells and {signalled} signalled sends for each write");
                (1.0 / 128.0..=0.25).contains(&doorbells)
                    && (1.0 / 128.0..=0.125).contains(&signalled)
            };
            let copies = copies(&log, count);
            println!("{copies} writes of {length} bytes were copied");
            (copies == 0 && (length != 4096 || links.iter().all(shares_calls))).then_some(())
        });
    }
    let core = &cluster.relay.status().cores[0];
    assert!(
        core.signalled_sends > 0 && core.inline_sends > 0 && core.doorbells < core.sends,
        "{core:?}"
    );
}

#[test]
fn no_operation_allocates() {
    let card = Card::plug();
    let cluster = Cluster::on(&card);
    assert_eq!(CORES_SEEN.load(Relaxed), 4);
    let mut client = cluster.relay.client();
    let mut round = || {
        spin_until("every replica", || cluster.relay.are_all_current().then_some(()));
        let before = ALLOCATIONS.load(Relaxed);
        IS_WATCHED.set(true);
        at_depth_32(&mut client, 500, |client, number| {
            let length = [512, 4096, 16 << 10, 128 << 10][number as usize % 4];
            let (offset, buffer) = (number * 12_800, client.buffer(length).unwrap());
            match number % 7 {
                0 => Request::flush(),
                1..4 => Request::read(offset, buffer),
                _ => Request::write(offset, buffer),
            }
        });
        IS_WATCHED.set(false);
        ALLOCATIONS.load(Relaxed) - before
    };
    round();
    for _ in 0..4 {
        let (before, count) = (cluster.absences(), round());
        // Dismissing a replica may allocate, and a busy machine can cause that.
        let what = format!("a dismissal to explain {count} allocations");
        spin_until(&what, || (count == 0 || cluster.absences() > before).then_some(()));
    }
}

#[test]
fn a_fifth_client_is_served_through_a_copy_until_another_leaves() {
    let card = Card::plug();
    let cluster = Cluster::on(&card);
    let mut clients: Vec<_> = (0..5).map(|_| cluster.relay.client()).collect();
    let copies_for = |client: &mut Client| copies(&cluster.log_of(&card, client, 64, 4096), 64);
    // Any client's write may be copied while a replica that lags holds on to its buffers.
    for client in &mut clients[..4] {
        spin_until("a try without a copy", || (copies_for(client) == 0).then_some(()));
    }
    assert_eq!(copies_for(&mut clients[4]), 64);
    assert!(cluster.relay.status().cores[0].bytes_copied >= 64 * 4096);
    clients.remove(0);
    spin_until("its place", || (copies_for(&mut cluster.relay.client()) == 0).then_some(()));
}

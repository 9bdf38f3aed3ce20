//! Takeovers and preferred relays, on snapshots that are made by hand.

use super::keys::Cluster;
use super::*;
use crate::catalog::{Generation, Origin, Settings};
use crate::config::ReplicaAddress;
use crate::rpc::Identity;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const LOST: RunId = run(0);

const fn run(relay: usize) -> RunId {
    RunId([relay as u8 + 1; 16])
}

fn replica(index: usize) -> ReplicaAddress {
    format!("tcp:replica-{index}:1").parse().unwrap()
}

/// Four relays, of which the first serves every volume from the replicas 0 to 2.
struct World {
    snapshot: Snapshot,
    catalog: Catalog,
}

impl World {
    fn new(volumes: usize, prefer: Option<&str>) -> Self {
        let (mut snapshot, mut random) = (Snapshot::default(), fastrand::Rng::with_seed(1));
        let cluster = Cluster { id: None, generation: Generation(LOST) };
        snapshot.apply(Key::Cluster, Some(Value::Cluster(cluster)), 1);
        for (relay, name) in NAMES.into_iter().enumerate() {
            let running = RunningRelay { name: name.into(), lease: 1, nvme: Default::default() };
            snapshot.apply(Key::Relay(run(relay)), Some(Value::Relay(running)), 1);
        }
        for index in 0..volumes {
            let (id, name) =
                (VolumeId(random.u128(..).to_le_bytes()), format!("v{index}").parse().unwrap());
            let settings = Settings { prefer: prefer.map(Into::into), ..Settings::default() };
            let identity = Identity { id, size_bytes: 512 };
            let record = VolumeRecord::new(
                identity,
                name,
                Origin::Command,
                &[0, 1, 2].map(replica),
                settings,
            );
            snapshot.apply(Key::Volume(id), Some(Value::Volume(record.into())), 1);
            let owner = Owner { service: Service::Serving, ..Owner::new(LOST) };
            snapshot.apply(Key::Owner(id), Some(Value::Owner(owner)), 1);
        }
        let mut catalog = Catalog::default();
        snapshot.update(&mut catalog, None);
        Self { snapshot, catalog }
    }

    fn taken(&self, relay: usize, memory: &mut Memory, seconds: u64) -> Vec<VolumeId> {
        take_over(run(relay), &self.snapshot, &self.catalog, memory, Duration::from_secs(seconds))
    }
}

fn told(reports: &[(usize, usize, bool)]) -> Memory {
    let mut memory = Memory::default();
    for &(from, relay, is_lost) in reports {
        memory.note_report(replica(from), run(relay), is_lost, Duration::ZERO);
    }
    memory
}

const MAJORITY: [(usize, usize, bool); 2] = [(0, 0, true), (2, 0, true)];

#[test]
fn a_relay_that_is_lost_again_is_replaced_again_though_the_first_try_came_to_nothing() {
    let (world, mut memory) = (World::new(1, Some("b")), told(&MAJORITY));
    let first = world.taken(1, &mut memory, 1);
    assert!(!first.is_empty());
    for (from, expected) in [(0, &[][..]), (1, &first)] {
        memory.note_report(replica(from), run(0), true, Duration::from_secs(2));
        assert_eq!(world.taken(1, &mut memory, 2), expected);
    }
}

#[test]
fn the_standbys_share_a_lost_relays_volumes_evenly_and_none_is_taken_twice() {
    let world = World::new(3000, None);
    let shares = [1, 2, 3].map(|relay| world.taken(relay, &mut told(&MAJORITY), 0));
    assert!(shares.iter().all(|share| (900..1100).contains(&share.len())));
    assert_eq!(shares.concat().len(), 3000);
    assert_eq!(BTreeSet::from_iter(shares.concat()).len(), 3000);
}

#[test]
fn only_fresh_reports_of_a_majority_of_the_members_count_and_only_once() {
    let world = World::new(1, Some("b"));
    let too_few: [&[_]; 4] = [
        &[(0, 0, true), (0, 0, true)],
        &[(0, 0, true), (3, 0, true)],
        &[(0, 0, true), (1, 2, true)],
        &[(0, 0, true), (1, 0, true), (0, 0, false)],
    ];
    assert!(too_few.iter().all(|reports| world.taken(1, &mut told(reports), 0).is_empty()));
    assert_eq!(world.taken(1, &mut told(&MAJORITY), 5), []);
    let memory = &mut told(&MAJORITY);
    assert_eq!([0, 1].map(|second| world.taken(1, memory, second).len()), [1, 0]);
}

#[test]
fn the_preferred_relay_is_the_successor_unless_it_is_lost_too() {
    let world = World::new(30, Some("c"));
    let counts =
        |reports: &[_]| [1, 2, 3].map(|relay| world.taken(relay, &mut told(reports), 0).len());
    assert_eq!(counts(&MAJORITY), [0, 30, 0]);
    let [b, c, d] = counts(&[MAJORITY, [(0, 2, true), (1, 2, true)]].concat());
    assert_eq!((b + d, c), (30, 0));
}

#[test]
fn a_successor_claims_the_key_of_the_relay_that_it_took_over_from_and_yields_to_any_other() {
    for (holder, is_claimed) in [(LOST, true), (run(2), false)] {
        let (mut world, mut memory) = (World::new(1, Some("b")), told(&MAJORITY));
        let id = world.taken(1, &mut memory, 0)[0];
        world.snapshot.apply(Key::Owner(id), Some(Value::Owner(Owner::new(holder))), 2);
        let (World { snapshot, catalog }, terms) = (&world, &[(id, TermState::default())].into());
        // However long etcd has been away.
        let late = Duration::from_secs(3600);
        match &decide(&Situation { me: run(1), snapshot, catalog, terms }, &mut memory, late)[..] {
            [(_, Action::Commit(claim))] => {
                assert!(
                    is_claimed
                        && matches!(&claim.writes[..], [(_, Some(Value::Owner(it)), _)] if it.relay == run(1))
                )
            }
            actions => assert!(!is_claimed && matches!(actions, [(_, Action::End)])),
        }
    }
}

#[test]
fn a_volume_that_is_served_needs_no_further_decision_unless_its_preferred_relay_is_new() {
    for (prefer, unsettled) in [(None, 0), (Some("a"), 0), (Some("x"), 0), (Some("b"), 1)] {
        let (World { snapshot, catalog }, mut memory) = (&World::new(1, prefer), Memory::default());
        let serving = TermState { is_serving: true, ..TermState::default() };
        let terms = &snapshot.owners().map(|(id, _)| (id, serving.clone())).collect();
        let situation = Situation { me: LOST, snapshot, catalog, terms };
        assert!(decide(&situation, &mut memory, Duration::ZERO).is_empty());
        assert_eq!(memory.unsettled().count(), unsettled);
        assert_eq!(decide(&situation, &mut memory, RETURN_AFTER).len(), unsettled);
    }
}

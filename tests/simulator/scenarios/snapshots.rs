//! Snapshots through crashes, repairs and damage. Each ending also checks them on every member.

use std::io::ErrorKind;
use std::time::Duration;

use tercet_protocol::{
    Durability, Mode, Pass, ReplicaState, RequestError, SnapshotId, SnapshotQuery, SnapshotState,
    Storage, Tag, VolumeState,
};
use tercet_store::{KeptFile, LogKind, LogLimits};

use super::{A, AGES, B, C, MOMENT, play_filled, setup, setup_with_large_blocks};
use crate::context::{SECTOR, Value};
use crate::hardware::{Health, Kind, Mishap};
use crate::relay_host::Action;
use crate::snapshot_client::SnapshotAction::{Delete, Read, Revoke, RollBack, Take};
use crate::world::{Setup, World};

/// Snapshots go by their places in the list.
impl World {
    #[track_caller]
    fn take(&mut self) {
        self.call(0, Action::Snapshot(Take)).unwrap();
    }

    #[track_caller]
    fn assert_holds(&mut self, snapshot: usize, values: &[Value]) {
        self.await_serving(0);
        assert_eq!(
            self.call(0, Action::Snapshot(Read(snapshot, 0..values.len()))).unwrap(),
            values
        );
    }

    pub(super) fn snapshots_of(&self, replica: usize) -> SnapshotState {
        self.replicas[replica].store().unwrap().snapshot_state()
    }

    fn kept_sectors(&self, replica: usize) -> usize {
        self.replicas[replica].hardware().files.kept.used_sectors()
    }

    fn cut_all_power(&mut self) {
        (0..self.replicas.len()).for_each(|replica| self.power_cycle(replica));
        self.start_relay(0, false);
    }

    pub(super) fn await_all(&mut self) {
        (0..self.setup.members).for_each(|link| self.await_replica(link, ReplicaState::Current));
    }

    fn await_writable(&mut self) {
        self.expect("the rollback's end", |world| {
            world.is_serving(0) && world.status().snapshots.mode == Mode::Writable
        });
    }
}

#[test]
fn a_deletion_passes_on_only_what_the_older_snapshot_lacks_and_frees_the_rest() {
    play_filled(&setup(3), |world, first| {
        let mut second = first.to_vec();
        world.take();
        second[1] = world.write(1);
        world.take();
        [1, 2].into_iter().for_each(|sector| _ = world.write(sector));
        world.assert_holds(1, &second);
        world.call(0, Action::Snapshot(Delete(1))).unwrap();
        world.assert_holds(0, first);
        world.expect("the freeing", |world| world.kept_sectors(A) == 2);
        world.cut_all_power();
        world.assert_holds(0, first);
        world.call(0, Action::Snapshot(Delete(0))).unwrap();
        world.expect("the freeing", |world| (A..=C).all(|host| world.kept_sectors(host) == 0));
    });
}

#[test]
fn old_bytes_are_durable_before_new_ones() {
    play_filled(&setup(1), |world, values| {
        world.take();
        world.write(5);
        world.flush();
        world.cut_all_power();
        world.assert_holds(0, values);
    });
}

#[test]
fn a_snapshot_that_a_power_loss_leaves_has_all_earlier_writes() {
    play_filled(&setup(1), |world, values| {
        let values = [&[world.write(0)], &values[1..]].concat();
        world.send(Action::Snapshot(Take));
        world.expect("its table", |world| !world.snapshots_of(A).table.list.is_empty());
        // A power loss alone would let the next sync finish.
        world.replicas[A].kill();
        world.cut_all_power();
        world.assert_holds(0, &values);
    });
}

#[test]
fn a_snapshot_whose_record_has_failed_does_not_come_back_with_later_writes() {
    play_filled(&setup(1), |world, _| {
        world.run_for(Duration::from_secs(1));
        world.fail_next(A, Kind::Sync, ErrorKind::Other);
        world.call(0, Action::Snapshot(Take)).unwrap_err();
        world.write(5);
        world.flush();
        world.cut_all_power();
        world.await_serving(0);
        assert_eq!(world.status().snapshots.list, []);
    });
}

#[test]
fn a_block_that_had_rotted_is_kept_as_lost_and_then_healed() {
    play_filled(&setup(3), |world, values| {
        world.take();
        world.rot(A, 5);
        world.write(5);
        world.expect("its healing", |world| world.status().replicas[A].mended_blocks == 1);
        world.assert_holds(0, values);
    });
}

#[test]
fn a_block_whose_write_and_checksum_were_both_lost_is_not_kept_as_it_was_before() {
    play_filled(&setup(3), |world, values| {
        let mut values = values.to_vec();
        world.run_for(AGES);
        world.replicas[A].hardware().mishaps = [Some(Mishap::Lost); 2];
        values[5] = world.write(5);
        world.run_for(AGES);
        // It forgets the checksum that it had in memory.
        world.stop(A);
        world.replicas[A].start();
        world.run_for(MOMENT);
        world.await_all();
        world.take();
        world.write(5);
        world.run_for(MOMENT);
        world.assert_holds(0, &values);
    });
}

#[test]
fn a_scrub_finds_and_heals_a_kept_block_that_has_rotted() {
    play_filled(&setup_with_large_blocks(3), |world, _| {
        world.take();
        world.fill();
        world.replicas[B].hardware().rot_kept_block();
        world.verify(0, true);
        let replica = &world.status().replicas[B];
        assert_eq!(
            (replica.bad_blocks, replica.mended_blocks, replica.lost_snapshot_blocks),
            (1, 1, 0)
        );
    });
}

#[test]
fn a_repair_gives_up_no_good_block_for_one_that_its_source_has_lost() {
    play_filled(&setup(2), |world, values| {
        world.take();
        world.write(5);
        world.flush();
        world.cut_off(B);
        world.replicas[A].hardware().rot_kept_block();
        assert_eq!(world.replicas[A].ask(SnapshotQuery::Data(SnapshotId(1)), &(5..6)), None);
        world.await_replica(B, ReplicaState::Down);
        world.rejoin(B);
        world.await_all();
        world.assert_holds(0, values);
    });
}

#[test]
fn a_block_that_all_have_lost_costs_a_rollback_no_other() {
    play_filled(&setup(1), |world, values| {
        world.take();
        world.rot(A, 5);
        world.fill();
        assert_eq!(world.call(0, Action::Snapshot(Read(0, 4..6))), Err(RequestError::BadBlock));
        world.call(0, Action::Snapshot(RollBack(0))).unwrap();
        world.await_writable();
        assert_eq!(world.read(0, 4), values[4]);
        world.assert_lost(5);
    });
}

#[test]
fn what_a_repair_has_brought_is_durable_once_its_target_joins() {
    play_filled(&setup(3), |world, values| {
        world.cut_off(C);
        world.take();
        world.fill();
        world.await_replica(C, ReplicaState::Down);
        world.rejoin(C);
        world.await_all();
        world.power_cycle(C);
        world.await_replica(C, ReplicaState::Repairing);
        assert_eq!(world.kept_sectors(C), values.len());
    });
}

#[test]
fn a_member_that_was_away_gets_the_snapshots_and_drops_the_deleted() {
    play_filled(&setup(3), |world, _| {
        world.take();
        world.write(1);
        world.cut_off(C);
        let second = world.fill();
        world.take();
        world.write(2);
        world.call(0, Action::Snapshot(Delete(0))).unwrap();
        world.await_replica(C, ReplicaState::Down);
        world.rejoin(C);
        world.await_all();
        world.expect("the freeing", |world| world.kept_sectors(C) == 1);
        let id = world.snapshots_of(C).table.list[0].id;
        assert_eq!(world.replicas[C].ask(SnapshotQuery::Data(id), &(0..64)), Some(second));
    });
}

#[test]
fn a_repair_promises_no_end_while_it_copies_snapshots() {
    play_filled(&setup(3), |world, _| {
        world.cut_off(C);
        for _ in 0..3 {
            world.take();
            world.fill();
        }
        world.expect("its absence", |world| {
            world.status().replicas[C].state != ReplicaState::Current
        });
        world.relay_mut(0).relay.set_repair_rate(16 << 10);
        world.rejoin(C);
        world.expect("the image's end, with no time left given", |world| {
            world.status().replicas[C].repair.is_some_and(|repair| {
                (repair.bytes_done, repair.time_left) == (repair.bytes_total, None)
                    && repair.bytes_done == world.sectors() as u64 * SECTOR as u64
            })
        });
    });
}

/// Only A gets what follows, and then repairs B in a new epoch. C is behind both.
fn leave_a_ahead(world: &mut World, actions: impl IntoIterator<Item = Action>) {
    world.cut_off(B);
    actions.into_iter().for_each(|action| _ = world.send(action));
    world.run_for(Duration::from_millis(200));
    world.start_relay(0, false);
    world.slow_down_repairs();
    world.rejoin(B);
}

fn go_on_without_a(world: &mut World) {
    world.replicas[A].kill();
    world.rejoin(C);
    world.start_relay(0, false);
    world.await_serving(0);
}

#[test]
fn a_target_that_becomes_the_source_still_has_its_snapshots() {
    play_filled(&setup(3), |world, values| {
        world.cut_off(C);
        world.take();
        leave_a_ahead(world, [Action::Write { sectors: 0..64, fua: false }]);
        world.expect("a copy", |world| world.replicas[B].image()[0] != values[0]);
        go_on_without_a(world);
        world.assert_holds(0, values);
    });
}

#[test]
fn a_target_that_becomes_the_source_drops_the_snapshots_that_were_still_coming() {
    play_filled(&setup(3), |world, _| {
        world.cut_off(C);
        world.write(0);
        leave_a_ahead(
            world,
            [Action::Snapshot(Take), Action::Write { sectors: 0..64, fua: false }],
        );
        world.expect("the table", |world| world.snapshots_of(B).has_unfinished);
        go_on_without_a(world);
        assert_eq!(world.snapshots_of(B).table.list, []);
    });
}

#[test]
fn a_source_whose_disk_has_lost_a_kept_block_gets_it_from_a_witness() {
    let limits =
        LogLimits { write_bytes: 4 * SECTOR, record_bytes: 16 * SECTOR, half_bytes: 1 << 16 };
    let setup = Setup { log: LogKind::Records(limits), durability: Durability::Always, ..setup(3) };
    play_filled(&setup, |world, values| {
        world.take();
        world.run_for(Duration::from_secs(1));
        let before = world.replicas[A].hardware().files.kept.clone();
        world.write(5);
        world.run_for(MOMENT);
        world.replicas[A].hardware().files.kept = before;
        world.cut_all_power();
        world.await_all();
        world.assert_holds(0, values);
    });
}

#[test]
fn a_member_that_supplies_what_a_crash_left_open_gives_no_snapshot_its_later_bytes() {
    for is_ahead in [true, false] {
        play_filled(&Setup { durability: Durability::Always, ..setup(3) }, |world, values| {
            world.take();
            world.await_all();
            world.write(5);
            world.run_for(MOMENT);
            if is_ahead {
                [A, B].into_iter().for_each(|replica| world.set_blocked(0, replica, true));
                world.send_write(4);
                world.run_for(MOMENT);
            }
            world.crash_all(|world| {
                for replica in [A, B] {
                    world.replicas[replica].hardware().make_unreadable(4);
                    world.set_blocked(0, replica, false);
                }
                world.set_blocked(0, C, true);
            });
            world.assert_lost(4);
            world.rejoin(C);
            world.await_all();
            world.read(0, 4);
            world.run_for(Duration::from_secs(5));
            world.assert_holds(0, values);
        });
    }
}

#[test]
fn a_map_that_is_short_or_damaged_counts_as_lost_and_is_repaired() {
    for is_short in [true, false] {
        play_filled(&setup(3), |world, values| {
            world.take();
            world.run_for(MOMENT);
            let before = world.replicas[A].hardware().files.kept.clone();
            [5, 6].into_iter().for_each(|sector| _ = world.write(sector));
            world.run_for(MOMENT);
            world.relays[0] = None;
            world.stop(A);
            match is_short {
                true => world.replicas[A].hardware().files.kept = before,
                false => world.replicas[A].hardware().rot_kept(KeptFile::Map, 1),
            }
            world.replicas[A].start();
            assert!(world.snapshots_of(A).is_lost);
            world.start_relay(0, false);
            world.await_all();
            world.assert_holds(0, values);
        });
    }
}

#[test]
fn a_member_without_its_map_is_no_source_though_it_is_ahead() {
    play_filled(&setup(3), |world, values| {
        world.take();
        world.cut_off(C);
        world.write(5);
        world.flush();
        world.relays[0] = None;
        world.stop(A);
        world.replicas[A].hardware().rot_kept(KeptFile::Map, 0);
        world.replicas[A].start();
        world.set_blocked(0, B, true);
        world.rejoin(C);
        world.start_relay(0, false);
        world.assert_never_serves();
        assert_eq!(world.status().state, VolumeState::Recovering);
        assert!(world.status().reason.unwrap().contains("lost the map of their snapshots"));
        world.rejoin(B);
        world.assert_holds(0, values);
    });
}

#[test]
fn a_lone_member_without_its_map_serves_once_an_operator_gives_up_its_snapshots() {
    play_filled(&setup(1), |world, values| {
        world.take();
        world.write(5);
        world.stop(A);
        world.replicas[A].hardware().rot_kept(KeptFile::Map, 0);
        world.replicas[A].start();
        world.assert_never_serves();
        assert!(world.status().at_stake.unwrap().contains("all snapshots are deleted"));
        world.judge.snapshots.may_be_gone = true;
        world.relay_mut(0).relay.accept_loss();
        assert_eq!(world.read(0, 4), values[4]);
        world.expect("the freeing", |world| world.kept_sectors(A) == 0);
    });
}

#[test]
fn a_map_that_is_written_anew_misses_no_write_meanwhile() {
    play_filled(&setup(1), |world, first| {
        for _ in 0..6 {
            world.take();
            world.fill();
        }
        world.take();
        world.relay_mut(0).relay.verify(Pass { mends: true, bytes_per_second: 1 << 30, offset: 0 });
        let has_begun = |world: &World| {
            !world.replicas[A]
                .hardware()
                .files
                .kept
                .get(KeptFile::NextMap)
                .durable
                .iter()
                .all(Option::is_none)
        };
        world.expect("a new map", has_begun);
        (0..4).for_each(|sector| _ = world.write(sector));
        world.flush();
        world.run_for(Duration::from_secs(1));
        world.cut_all_power();
        world.assert_holds(0, first);
    });
}

#[test]
fn a_rollback_shuts_clients_out_outlasts_a_power_loss_and_spares_later_snapshots() {
    play_filled(&setup(3), |world, first| {
        world.take();
        let second = world.fill();
        world.take();
        world.call(0, Action::Snapshot(RollBack(0))).unwrap();
        let write = world.send_write(0);
        assert_eq!(world.answer_to(write), Err(RequestError::ReadOnly));
        assert_eq!(world.call(0, Action::Read(0..1)), Err(RequestError::NotWhole));
        world.expect("half of it", |world| {
            (A..=C).all(|host| world.replicas[host].image()[20] == first[20])
        });
        (A..=C).for_each(|replica| world.power_cycle(replica));
        world.run_for(MOMENT);
        world.await_writable();
        assert_eq!(world.call(0, Action::Read(0..64)).unwrap(), first);
        world.assert_holds(1, &second);
    });
}

#[test]
fn on_full_disks_a_write_that_must_keep_a_block_waits_until_its_snapshot_is_deleted() {
    play_filled(&setup(3), |world, _| {
        world.take();
        world.write(9);
        // The replicas must ask their maps what the newest snapshot has.
        world.take();
        world.call(0, Action::Snapshot(Delete(1))).unwrap();
        (A..=C).for_each(|replica| world.set_health(replica, Health::Tight));
        world.run_for(Duration::from_millis(300));
        world.write(9);
        let waiting = world.send_write(20);
        world.run_for(AGES);
        assert!(!world.is_answered(waiting));
        world.relays[0].as_mut().unwrap().plan_first(Tag(1 << 20), Action::Snapshot(Delete(0)));
        world.answer_to(waiting).unwrap();
    });
}

#[test]
fn a_long_trim_stays_within_the_allowance_and_stops_when_the_disks_are_full() {
    play_filled(&setup(3), |world, values| {
        world.take();
        (A..=C)
            .for_each(|replica| world.replicas[replica].hardware().condition.allowance = 2 * 4096);
        world.run_for(Duration::from_secs(1));
        let trim = world.send(Action::Zero { sectors: 0..64, fua: false });
        world.expect("its start", |world| world.replicas[A].image()[0] == 0);
        (A..=C).for_each(|replica| world.set_health(replica, Health::Tight));
        assert_eq!(world.answer_to(trim), Err(RequestError::NoSpace));
        assert_eq!(world.read(0, 63), values[63]);
        world.assert_holds(0, values);
    });
}

#[test]
fn a_long_trim_starts_again_when_a_power_loss_has_taken_its_first_pieces() {
    play_filled(&setup(1), |world, _| {
        world.take();
        world.replicas[A].hardware().condition.allowance = 2 * 4096;
        world.run_for(Duration::from_secs(1));
        let trim = world.send(Action::Zero { sectors: 0..64, fua: false });
        world.expect("its middle", |world| world.replicas[A].image()[32] == 0);
        world.power_cycle(A);
        world.answer_to(trim).unwrap();
        assert_eq!(world.call(0, Action::Read(0..64)).unwrap(), [0; 64]);
    });
}

#[test]
fn a_relay_that_still_waits_when_its_grace_has_ended_does_not_spin() {
    play_filled(&setup(3), |world, _| {
        world.take();
        world.forget_a_write(true);
        world.replicas[B].lose_power(0.0);
        let sound = world.replicas[B].hardware().files.kept.clone();
        world.replicas[B].hardware().rot_kept(KeptFile::Map, 0);
        world.replicas[B].start();
        world.rejoin(B);
        world.power_cycle(C);
        world.start_relay(0, false);
        // The simulator stops at a host whose deadline stays in the past.
        world.assert_never_serves();
        world.replicas[B].kill();
        world.replicas[B].hardware().files.kept = sound;
        world.replicas[B].start();
    });
}

#[test]
fn a_repair_brings_the_access_list_to_a_volume_that_has_no_snapshot() {
    play_filled(&setup(3), |world, _| {
        world.cut_off(B);
        world.await_replica(B, ReplicaState::Down);
        world.call(0, Action::Snapshot(Revoke(7))).unwrap();
        world.rejoin(B);
        world.await_all();
        world.cut_all_power();
        world.await_serving(0);
        assert_eq!(world.status().snapshots.access.revision, 7);
        assert_eq!(world.snapshots_of(B).table.access.revision, 7);
    });
}

//! Reservations and compare-and-write, against writes that wait and relays that are replaced.

use std::time::Duration;

use tercet_protocol::ReservationAction::{self, Acquire, ClearGeneration, Preempt, Register};
use tercet_protocol::ReservationType::{WriteExclusive, WriteExclusiveRegistrantsOnly};
use tercet_protocol::{HostId, ReplicaState, RequestError, ReservationCommand, Tag};

use super::{A, AGES, B, C, MOMENT, play_filled, setup};
use crate::hardware::{Health, Kind};
use crate::relay_host::Action;
use crate::reservations::HostAction::{self, NextStep, Report, RivalWrite, Swap};
use crate::reservations::{OWNER, OWNER_KEY, RIVAL_KEY};
use crate::snapshot_client::SnapshotAction::{RollBack, Take};
use crate::world::World;

const USURPER: HostId = HostId([7; 16]);
const PREEMPT_OWNER: ReservationAction =
    Preempt { key: RIVAL_KEY, victim_key: OWNER_KEY, kind: WriteExclusive };

fn command(host: HostId, action: ReservationAction) -> Action {
    Action::Host(HostAction::Reserve(ReservationCommand::new(host, action)))
}

impl World {
    /// Three steps leave a rival registered, and the fourth preempts it.
    #[track_caller]
    fn take_steps(&mut self, relay: usize, count: usize) {
        (0..count).for_each(|_| _ = self.call(relay, Action::Host(NextStep)).unwrap());
    }

    /// Relay 0 keeps only A, and is not told.
    fn depose(&mut self) {
        [B, C].into_iter().for_each(|replica| self.cut_off(replica));
        self.set_blocked(1, A, true);
        self.start_relay(1, true);
        self.await_serving(1);
    }

    /// Nothing here is registered but the owner and a usurper, and nothing is reserved.
    fn register_both(&mut self) {
        self.take_steps(0, 1);
        self.call(0, command(USURPER, Register { new_key: RIVAL_KEY })).unwrap();
    }
}

#[test]
fn a_preemption_outlasts_a_rollback_a_power_loss_and_the_relay() {
    play_filled(&setup(3), |world, values| {
        world.take_steps(0, 3);
        world.call(0, Action::Snapshot(Take)).unwrap();
        world.call(0, Action::Host(RivalWrite(0))).unwrap();
        world.cut_off(A);
        world.await_replica(A, ReplicaState::Down);
        world.take_steps(0, 1);
        world.call(0, Action::Snapshot(RollBack(0))).unwrap();
        world.expect("its end", |world| world.status().snapshots.mode.subject().is_none());
        (A..=C).for_each(|replica| world.power_cycle(replica));
        world.start_relay(1, true);
        world.await_serving(1);
        assert_eq!(world.call(1, Action::Host(RivalWrite(0))), Err(RequestError::Reserved));
        assert_eq!(world.read(1, 0), values[0]);
    });
}

#[test]
fn a_repair_brings_the_reservation_to_a_volume_that_has_no_snapshot() {
    play_filled(&setup(3), |world, _| {
        world.cut_off(B);
        world.await_replica(B, ReplicaState::Down);
        world.take_steps(0, 2);
        world.rejoin(B);
        world.await_all();
        assert!(world.snapshots_of(B).table.reservations.is_holder(OWNER));
    });
}

#[test]
fn a_write_that_follows_an_unanswered_preemption_is_judged_by_it() {
    play_filled(&setup(3), |world, values| {
        world.take_steps(0, 3);
        let preemption = world.send(Action::Host(NextStep));
        let write = world.send(Action::Host(RivalWrite(0)));
        world.answer_to(preemption).unwrap();
        assert_eq!(world.answer_to(write), Err(RequestError::Reserved));
        assert_eq!(world.read(0, 0), values[0]);
    });
}

#[test]
fn a_deposed_relay_neither_reports_nor_enforces_its_old_reservation() {
    play_filled(&setup(3), |world, _| {
        world.take_steps(0, 2);
        world.depose();
        world.take_steps(1, 1);
        let again = command(OWNER, Acquire { key: OWNER_KEY, kind: WriteExclusiveRegistrantsOnly });
        let asked =
            [Action::Host(Report), Action::Host(RivalWrite(0)), again].map(|it| world.send(it));
        assert!(!world.run_until(AGES, |world| asked.iter().any(|&tag| world.is_answered(tag))));
        [B, C].into_iter().for_each(|replica| world.rejoin(replica));
        asked.into_iter().for_each(|tag| _ = world.answer_to(tag).unwrap_err());
    });
}

#[test]
fn an_operators_clearing_spares_registrants_of_a_later_generation() {
    play_filled(&setup(3), |world, _| {
        world.take_steps(0, 3);
        let clear = |generation| command(HostId::default(), ClearGeneration(generation));
        assert_eq!(world.call(0, clear(1)), Err(RequestError::Reserved));
        assert_eq!(world.status().snapshots.reservations.registrants.len(), 2);
        world.call(0, clear(2)).unwrap();
        assert_eq!(world.status().snapshots.reservations.held, None);
    });
}

#[test]
fn a_preemption_stops_the_rest_of_a_long_trim() {
    play_filled(&setup(3), |world, values| {
        world.register_both();
        world.call(0, Action::Snapshot(Take)).unwrap();
        (A..=C)
            .for_each(|replica| world.replicas[replica].hardware().condition.allowance = 2 * 4096);
        world.run_for(Duration::from_secs(1));
        let trim = world.send(Action::Zero { sectors: 0..64, fua: false });
        world.expect("its start", |world| world.replicas[A].image()[0] == 0);
        world.relay_mut(0).plan_first(Tag(1 << 20), command(USURPER, PREEMPT_OWNER));
        assert_eq!(world.answer_to(trim), Err(RequestError::Reserved));
        assert_eq!(world.read(0, 63), values[63]);
    });
}

#[test]
fn a_preemption_stops_a_compare_and_write_that_has_yet_to_write() {
    play_filled(&setup(3), |world, values| {
        world.register_both();
        let swap = world.send(Action::Host(Swap(0)));
        world.send(command(USURPER, PREEMPT_OWNER));
        assert_eq!(world.answer_to(swap), Err(RequestError::Reserved));
        assert_eq!(world.read(0, 0), values[0]);
    });
}

#[test]
fn no_write_comes_between_a_comparison_and_its_write() {
    play_filled(&setup(3), |world, _| {
        let [first, second] = [0, 0].map(|sector| world.send(Action::Host(Swap(sector))));
        world.answer_to(first).unwrap();
        // It is submitted once the first has written, and may or may not have been answered by then.
        let last = if world.answer_to(second).is_ok() { second } else { first };
        assert_eq!(world.read(0, 0), last);

        let (swap, write) = (world.send(Action::Host(Swap(0))), world.send_write(0));
        [swap, write].into_iter().for_each(|tag| _ = world.answer_to(tag).unwrap());
        assert_eq!(world.read(0, 0), write);

        let (write, swap) = (world.send_write(0), world.send(Action::Host(Swap(0))));
        assert_eq!(world.answer_to(swap), Err(RequestError::Miscompare));
        assert_eq!(world.read(0, 0), write);
    });
}

#[test]
fn a_comparison_from_before_another_relays_epoch_leads_to_no_write() {
    play_filled(&setup(3), |world, _| {
        // The comparison is answered, and its write then waits behind a change that no disk stores.
        (A..=C).for_each(|replica| world.set_health(replica, Health::HungIn(Kind::Sync)));
        let swap = world.send(Action::Host(Swap(0)));
        world.send(Action::Host(NextStep));
        world.run_for(MOMENT);
        assert!(!world.is_answered(swap));
        (A..=C).for_each(|replica| world.set_blocked(0, replica, true));
        (A..=C).for_each(|replica| world.set_health(replica, Health::Sound));
        world.start_relay(1, true);
        world.await_serving(1);
        let newer = world.plan(1, Duration::ZERO, Action::Write { sectors: 0..1, fua: true });
        world.answer_to(newer).unwrap();
        (A..=C).for_each(|replica| world.rejoin(replica));
        assert_eq!(world.answer_to(swap), Err(RequestError::Fenced));
        assert_eq!(world.read(1, 0), newer);
    });
}

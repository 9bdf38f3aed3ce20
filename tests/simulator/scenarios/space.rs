//! Disks that have only their reserves left.

use std::time::Duration;

use tercet_protocol::{Epoch, RequestError};

use super::{A, AGES, B, C, MOMENT, play, play_filled, setup};
use crate::hardware::Health;
use crate::relay_host::Action;
use crate::world::{Setup, World};

impl World {
    /// Sector 8 is a hole.
    fn fill_disks(&mut self, replicas: &[usize]) {
        self.call(0, Action::Zero { sectors: 8..9, fua: false }).unwrap();
        replicas.iter().for_each(|&replica| self.set_health(replica, Health::Tight));
        self.run_for(Duration::from_millis(300));
    }
}

#[test]
fn only_the_writes_that_need_space_wait_for_it() {
    play_filled(&setup(3), |world, values| {
        world.fill_disks(&[A, B]);
        assert_eq!(world.read(0, 0), values[0]);
        world.write(9);
        world.write(20);
        world.call(0, Action::Zero { sectors: 20..21, fua: true }).unwrap();
        let waiting = world.send_write(20);
        world.run_for(AGES);
        assert!(!world.is_answered(waiting) && world.status().is_full);
        assert!(world.replicas.iter().all(|host| host.image()[20] == 0));
        world.set_health(A, Health::Sound);
        world.answer_to(waiting).unwrap();
        assert_eq!(world.status().epoch, Epoch(1));
    });
}

#[test]
fn a_full_minority_holds_back_no_write() {
    play_filled(&setup(3), |world, _| {
        world.fill_disks(&[C]);
        world.write(8);
    });
}

#[test]
fn no_more_is_on_its_way_than_the_reserves_of_a_majority_can_take() {
    play_filled(&setup(3), |world, _| {
        for (replica, blocks) in [(B, 3), (C, 1)] {
            world.replicas[replica].hardware().condition.allowance = blocks * 4096;
        }
        world.run_for(Duration::from_secs(1));
        [A, B, C].into_iter().for_each(|replica| world.set_health(replica, Health::Hung));
        let writes: Vec<_> = (0..8).map(|sector| world.send_write(sector)).collect();
        world.run_for(MOMENT);
        assert_eq!(world.relay(0).relay.lags().max(), Some(3));
        [A, B, C].into_iter().for_each(|replica| world.set_health(replica, Health::Sound));
        writes.into_iter().for_each(|write| _ = world.answer_to(write).unwrap());
    });
}

#[test]
fn the_wait_for_space_ends_with_the_timeout() {
    play(&Setup { no_quorum_timeout: Some(Duration::from_secs(2)), ..setup(3) }, |world| {
        world.write(9);
        world.fill_disks(&[A, B, C]);
        assert_eq!(
            world.call(0, Action::Write { sectors: 8..10, fua: false }),
            Err(RequestError::NoSpace)
        );
        world.write(9);
    });
}

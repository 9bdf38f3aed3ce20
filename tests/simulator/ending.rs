//! How every run ends: the faults stop, and the volume must come back whole.

use std::time::Duration;

use tercet_protocol::{Cause, DamageStatus, Mode, Pass, ReplicaStatus, RequestError, VolumeState};

use crate::context::SECTOR;
use crate::hardware::{Health, Kind};
use crate::relay_host::{Action, Outcome};
use crate::world::{RELAYS, World};

impl World {
    /// Submits one request and waits for its answer.
    #[track_caller]
    pub(crate) fn call(&mut self, relay: usize, action: Action) -> Outcome {
        let tag = self.plan(relay, Duration::ZERO, action);
        self.answer_to(tag)
    }

    #[track_caller]
    pub(crate) fn answer_to(&mut self, tag: u64) -> Outcome {
        self.expect("an answer", |world| world.judge.outcomes.contains_key(&tag));
        self.judge.outcomes[&tag].clone()
    }

    /// Demands service from a majority, heals everything and demands equal images. Then it demands
    /// both again after a power loss.
    pub(crate) fn finish(&mut self) {
        // Without a majority that has kept its votes, only an operator could go on, and at a loss.
        let refusals =
            self.replicas.iter().filter(|host| host.hardware().has_refused_a_replay).count();
        let forgetful =
            refusals + usize::from(self.judge.has_gone_back || self.judge.has_lost_a_map);
        if refusals > 0 && self.judge.lists.iter().any(|list| forgetful * 2 >= list.len()) {
            return self.context.reach("a majority could not replay its log");
        }
        let relay = self.keep_one_relay();
        let stays_sick = self.context.below(self.replicas.len());
        self.heal(Some(stays_sick));
        let is_sound = |index: usize| index == stays_sick || !self.replicas[index].is_damaged;
        let has_first_members = self.judge.lists.len() == 1
            && !self.relay(relay).plans_a_change_of_members()
            && self.judge.lists[0].iter().all(|&id| self.host_of(id).is_some());
        if has_first_members && self.setup.members >= 3 && (0..self.replicas.len()).all(is_sound) {
            self.context.reach("a majority served while a member stayed sick");
            self.sicken_for_good(stays_sick);
            self.serve_and_use(relay);
        }
        self.heal(None);
        self.converge(relay);

        self.context.trace(format_args!("the last power loss"));
        let members = self.relay(relay).relay.members();
        let can_spare_one =
            members.len() >= 3 && members.iter().all(|&id| self.host_of(id).is_some());
        self.replicas.iter_mut().for_each(|host| host.lose_power(0.0));
        if can_spare_one && self.context.chance(0.5) {
            self.context.reach("a majority came back from a power loss without a sick member");
            self.relays[relay] = None;
            self.heal(None);
            self.sicken_for_good(stays_sick);
            // Its recovery is cut short, often just after the grace.
            self.start_relay(relay, false);
            self.run_for(self.setup.recovery_grace + self.context.span(1000..64_000));
            self.start_relay(relay, false);
            self.serve_and_use(relay);
        }
        self.heal(None);
        self.start_relay(relay, false);
        self.converge(relay);
    }

    fn sicken_for_good(&mut self, replica: usize) {
        let kind = self.context.pick(&[Kind::Read, Kind::Write, Kind::Sync, Kind::Metadata]);
        let health = self.context.pick(&[
            None,
            None,
            Some(Health::Full),
            Some(Health::FailingReads),
            Some(Health::FailingSyncs),
            Some(Health::Failing(0.3)),
            Some(Health::HungIn(kind)),
        ]);
        self.context.trace(format_args!("replica {replica} is left with the disk {health:?}"));
        let host = &mut self.replicas[replica];
        host.start();
        match health {
            Some(health) => host.hardware().health = health,
            None => host.kill(),
        }
    }

    /// A request may time out while the relay finds out who is sick, but not again and again.
    fn serve_and_use(&mut self, relay: usize) {
        for action in [Action::Write { sectors: 0..1, fua: true }, Action::Read(0..self.sectors())]
        {
            let has_worked = (0..5).any(|_| {
                self.serve(relay, false);
                matches!(self.call(relay, action.clone()), Ok(_) | Err(RequestError::BadBlock))
            });
            assert!(has_worked, "{action:?} fails though a majority works");
        }
    }

    fn keep_one_relay(&mut self) -> usize {
        let served =
            |&relay: &usize| self.relays[relay].as_ref().map(|host| host.status.last_served);
        // Only the first has the floors that show a replica which went back.
        let relay =
            (0..if self.judge.has_gone_back { 1 } else { RELAYS }).max_by_key(served).unwrap();
        self.relays[1 - relay] = None;
        if self.relays[relay].is_none() {
            self.start_relay(relay, false);
        }
        self.relay_mut(relay).is_frozen = false;
        relay
    }

    fn heal(&mut self, except: Option<usize>) {
        self.context.trace(format_args!("healing all but {except:?}"));
        for route in self.routes.iter().flatten().flatten() {
            for cell in [&route.is_blocked, &route.is_slow, &route.corrupts_next] {
                cell.set(false);
            }
        }
        for host in &mut self.replicas {
            host.hardware().health = Health::Sound;
            host.is_frozen.set(false);
            host.hardware().mishaps = [None; 2];
            host.hardware().unwritable = 0;
        }
        // What was under way, a stop included, has time to end.
        self.run_for(Duration::from_millis(600));
        for index in (0..self.replicas.len()).filter(|&index| Some(index) != except) {
            self.replicas[index].start();
        }
    }

    /// It must do so unaided, unless another relay has claimed its replicas or a member is gone for good.
    fn serve(&mut self, relay: usize, with_all: bool) {
        let is_done = |world: &Self| {
            let host = world.relay(relay);
            host.is_in(VolumeState::Serving)
                && host.relay.failure().is_none()
                && host.requests_open() == 0
                && host.relay.snapshots().mode == Mode::Writable
                && (!with_all || world.is_converged(relay))
        };
        // Long enough for the relay to notice each connection that has silently died.
        self.run_for(Duration::from_millis(2500));
        let is_fenced = |world: &Self| world.relay(relay).is_in(VolumeState::Fenced);
        self.run_until(Duration::from_secs(20), |world| is_done(world) || is_fenced(world));
        let is_claimed =
            |replica: &ReplicaStatus| matches!(replica.dismissal, Some(Cause::Promised(_)));
        let status = &self.relay(relay).status;
        if is_fenced(self) || (!self.is_serving(relay) && status.replicas.iter().any(is_claimed)) {
            assert!(self.has_had_rivals, "a relay was fenced by nobody");
            self.start_relay(relay, true);
            self.run_until(Duration::from_secs(20), is_done);
        }
        let members = self.relay(relay).relay.members();
        let is_one_gone =
            self.judge.has_lost_a_map || members.iter().any(|&id| self.host_of(id).is_none());
        if !is_done(self) && is_one_gone {
            self.relay_mut(relay).relay.accept_loss();
        }
        self.expect("the volume to come back", is_done);
    }

    /// Runs a whole verification.
    pub(crate) fn verify(&mut self, relay: usize, mends: bool) {
        let ended = self.context.count("a verification ended");
        self.relay_mut(relay).relay.verify(Pass { mends, bytes_per_second: 1 << 30, offset: 0 });
        self.expect("its end", |world| world.relay(relay).relay.status().verified_bytes.is_none());
        self.expect("its notice", |world| world.context.count("a verification ended") > ended);
    }

    /// Writes each block anew that no member has. A verification must then mend all the rest.
    /// Returns whether all is well.
    fn mend_all(&mut self, relay: usize) -> bool {
        let per_block = self.setup.geometry.block_bytes() as usize / SECTOR;
        for first in (0..self.sectors()).step_by(per_block) {
            let sectors = first..self.sectors().min(first + per_block);
            if self.call(relay, Action::Read(sectors.clone())).is_err() {
                self.call(relay, Action::Write { sectors, fua: false }).unwrap();
            }
        }
        // A device has no holes, so only a read can find rot in what should be zeros.
        self.replicas.iter().for_each(|host| host.hardware().is_device = false);
        self.verify(relay, true);
        let is_whole = |world: &Self| world.relay(relay).status.damage == DamageStatus::default();
        self.run_until(Duration::from_secs(2), is_whole)
            && self.call(relay, Action::Read(0..self.sectors())).is_ok()
    }

    fn converge(&mut self, relay: usize) {
        self.serve(relay, true);
        if self.harmed_anywhere() != 0 {
            // A page of checksums that is damaged on the disk shows only once it has left the cache.
            assert!((0..5).any(|_| self.mend_all(relay)), "damage remains");
        }
        let values = self.call(relay, Action::Read(0..self.sectors())).unwrap();
        self.call(relay, Action::Flush).unwrap();
        self.run_for(Duration::from_millis(100));
        let members = self.relay(relay).relay.members();
        for host in members.iter().filter_map(|&id| self.host_of(id)) {
            assert_eq!(*self.replicas[host].record.members, *members, "the list of replica {host}");
            let image = self.replicas[host].image();
            assert_eq!(image[..values.len()], values, "the image of replica {host}");
            let is_astray = |sector: usize| self.replicas[host].harm().wrong >> sector & 1 == 1;
            assert!(
                (values.len()..image.len()).all(|sector| image[sector] == 0 || is_astray(sector)),
                "replica {host} has more"
            );
        }
        self.check_stamps();
        self.check_snapshots(relay);
    }
}

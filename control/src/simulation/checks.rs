//! The promises, and what has happened to each volume as far as they depend on it.

use std::cell::RefMut;
use std::rc::Rc;

use anyhow::{Result, ensure};
use tercet_protocol::{RunId, VolumeId};

use super::World;
use super::relay::Relay;
use super::replicas::Image;
use crate::catalog::{Absence, Entry, Environment, Phase, VolumeRecord};
use crate::election::{Service, Transaction, Value};

#[derive(Debug)]
pub(super) struct History {
    first: Rc<VolumeRecord>,
    is_acknowledged: bool,
    was_served: bool,
    is_deletion_requested: bool,
    /// etcd has accepted the deletion.
    is_deleted: bool,
    /// A wipe or a restore has changed what etcd has of it.
    was_rolled_back: bool,
    /// That happened before any relay had served it.
    was_rolled_back_blank: bool,
    /// At some moment, neither etcd nor any relay's directory had it as active.
    was_forgotten: bool,
    /// See [`World::check_replacement`].
    was_overwritten: bool,
}

impl History {
    fn is_promised(&self) -> bool {
        (self.is_acknowledged || self.was_served) && !self.is_deleted
    }
}

impl World {
    fn history(&self, id: VolumeId) -> RefMut<'_, History> {
        RefMut::map(self.histories.borrow_mut(), |all| all.get_mut(&id).expect("etcd has had it"))
    }

    pub(super) fn note_commit(&self, run: RunId, change: &Transaction) {
        for (key, value, _) in &change.writes {
            let Some(Value::Volume(record)) = value else {
                self.log(format_args!("{run} sets {key} to {value:?}"));
                continue;
            };
            self.log(format_args!("{run} sets {key} ({}) to {:?}", record.name, record.phase));
            self.histories.borrow_mut().entry(record.id).or_insert_with(|| History {
                first: record.clone(),
                is_acknowledged: false,
                was_served: false,
                is_deletion_requested: false,
                is_deleted: false,
                was_rolled_back: false,
                was_rolled_back_blank: false,
                was_forgotten: false,
                was_overwritten: false,
            });
            let mut history = self.history(record.id);
            match record.phase {
                Phase::Deleted { .. } => {
                    assert!(history.is_deletion_requested, "nobody deleted {}", record.id);
                    history.is_deleted = true;
                }
                Phase::Abandoned { .. } => self.reach("creation undone"),
                Phase::Active if history.was_rolled_back => self.reach("record given back"),
                Phase::Active | Phase::Creating { .. } => {}
            }
        }
    }

    pub(super) fn note_acknowledgement(&self, id: VolumeId) {
        self.log(format_args!("{id} is acknowledged"));
        self.history(id).is_acknowledged = true;
    }

    pub(super) fn note_deletion_request(&self, id: VolumeId) {
        self.history(id).is_deletion_requested = true;
    }

    /// `replace` puts another etcd in this one's place.
    pub(super) fn note_rollback(&self, replace: impl FnOnce()) {
        let before = self.etcd.borrow().clone();
        replace();
        for (&id, history) in self.histories.borrow_mut().iter_mut() {
            if before.volume(id) != self.etcd.borrow().volume(id) {
                history.was_rolled_back = true;
                history.was_rolled_back_blank |= !history.was_served;
            }
        }
    }

    /// Called after each fault that destroys records.
    pub(super) fn note_losses(&self, relays: &[Rc<Relay>]) {
        for (&id, history) in self.histories.borrow_mut().iter_mut() {
            let remembered = relays.iter().map(|relay| relay.catalog().get(id));
            let mut records = remembered.chain([self.etcd.borrow().volume(id)]).flatten();
            history.was_forgotten |= history.was_rolled_back && !records.any(|it| it.is_active());
        }
    }

    /// A copy goes only with its own volume, or as a blank one whose creation is undone.
    pub(super) fn check_erasure(&self, image: &Image) {
        let id = image.copy.identity.id;
        self.log(format_args!("host {} erases {id}", image.host));
        let history = self.history(id);
        let is_active = self.etcd.borrow().volume(id).is_some_and(|record| record.is_active());
        // After a rollback, nothing tells a volume that was never served from a half-made one.
        // The same goes for an unused copy, once the only record left says that it is being made.
        let is_undone = history.was_rolled_back_blank
            || history.was_forgotten
            || !(history.is_promised() || is_active);
        assert!(history.is_deleted || (image.epoch == 0 && is_undone), "{id} has lost a copy");
    }

    /// A known gap: a host lets any creation replace a copy that no relay has used yet. So a creator
    /// that goes on after it was given up can cost the name's next volume its blank copies.
    pub(super) fn check_replacement(&self, image: &Image, is_late: bool) {
        if is_late {
            self.history(image.copy.identity.id).was_overwritten = true;
        } else {
            self.check_erasure(image);
        }
    }

    /// A blank volume never takes the name of one that exists.
    pub(super) fn check_service(&self, run: RunId, record: &VolumeRecord) {
        self.log(format_args!("{run} serves {}", record.id));
        if std::mem::replace(&mut self.history(record.id).was_served, true) {
            return self.reach("failover");
        }
        let histories = self.histories.borrow();
        let own = &histories[&record.id];
        for (id, other) in histories.iter().filter(|(id, _)| **id != record.id) {
            if other.first.name == record.name && other.is_promised() && !own.is_deleted {
                // Once etcd has lost a volume, only its replicas defend its name, and only if used.
                let is_elsewhere = other.first.addresses().ne(own.first.addresses());
                let is_hidden = (other.was_rolled_back || own.was_rolled_back)
                    && (is_elsewhere || !other.was_served);
                assert!(is_hidden, "{} is served under the name of {id}", record.id);
                self.reach("name shared");
            }
        }
    }

    /// What must come to hold once the faults have stopped.
    pub(super) fn check_rest(&self, relays: &[Rc<Relay>]) -> Result<()> {
        let listed = self.etcd.borrow().list();
        // A blank relay may found a new cluster in an empty etcd. The others then wait for an operator.
        let (relays, refused): (Vec<_>, Vec<_>) =
            relays.iter().partition(|relay| listed.check_cluster(&relay.catalog()).is_ok());
        ensure!(refused.is_empty() || self.etcd.borrow().incarnation > 0, "a relay is refused");
        if relays.is_empty() {
            return Ok(());
        }
        for (&id, history) in self.histories.borrow().iter() {
            let terms: Vec<_> =
                relays.iter().filter(|relay| relay.terms.borrow().contains_key(&id)).collect();
            // A probe does not show a blank copy, so no relay can give etcd such a volume back.
            let is_beyond_recall = history.was_forgotten
                || history.was_rolled_back_blank
                || (history.was_rolled_back && !refused.is_empty());
            let is_owed = history.is_promised() && !is_beyond_recall;
            let is_active = listed.volume(id).is_some_and(|record| record.is_active());
            ensure!(is_active || !is_owed, "{id} is lost: {history:?}");
            if is_active {
                let ([relay], Some(owner)) = (&terms[..], listed.owner(id)) else {
                    anyhow::bail!("{id} has {} terms, or no owner: {history:?}", terms.len());
                };
                ensure!(owner.relay == relay.run, "{id} has a term that is not its owner's");
                let is_served =
                    owner.service == Service::Serving && relay.terms.borrow()[&id].is_serving;
                // A rollback can bring back the record of a volume whose copies are gone.
                let is_excused = history.was_overwritten || (history.was_rolled_back && !is_owed);
                ensure!(is_served || is_excused, "{id} is not served: {history:?}");
                ensure!(!history.is_deleted || history.was_rolled_back, "{id} is back");
                for relay in &relays {
                    let catalog = relay.catalog();
                    let record = catalog.get(id).filter(|own| Some(own) == listed.volume(id));
                    let found = record.and_then(|own| catalog.find(&catalog.label(&own)).ok());
                    ensure!(found.is_some_and(|it| it.id == id), "{} lacks {id}", relay.run);
                }
                continue;
            }
            ensure!(listed.volume(id).is_none(), "etcd keeps {id}: {history:?}");
            // A rollback can take away the only record of the work that was left to do.
            if history.was_rolled_back {
                continue;
            }
            ensure!(listed.owner(id).is_none(), "{id} keeps an owner");
            // A relay that has missed a deletion before a wipe cannot tell it from unmounted disks.
            let is_unsure = |entry: &Entry| {
                entry.record.is_active() && entry.absence == Some(Absence::StoreEmptied)
            };
            let is_kept =
                |relay: &&Rc<Relay>| relay.catalog().entry(id).is_some_and(|it| !is_unsure(it));
            ensure!(!relays.iter().any(is_kept), "a relay keeps {id}: {history:?}");
            ensure!(
                terms.iter().all(|relay| relay.catalog().get(id).is_some()),
                "{id} keeps a term"
            );
            // A creator that goes on after it was given up, and then fails, leaves a blank copy.
            let is_left = |image: &Image| image.copy.identity.id == id && !image.is_late;
            ensure!(!self.images.borrow().iter().any(is_left), "{id} keeps a copy: {history:?}");
        }
        Ok(())
    }
}

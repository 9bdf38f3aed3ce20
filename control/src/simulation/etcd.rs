//! A model of etcd: revisions, transactions, leases and a log for watches.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tercet_protocol::VolumeId;

use crate::catalog::VolumeRecord;
use crate::election::{Key, Lease, SETTLING_TIME, Snapshot, Transaction, Value};

const LEASE_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Stored {
    value: Value,
    modified: i64,
    lease: Option<i64>,
}

#[derive(Clone, Default)]
pub(super) struct Etcd {
    revision: i64,
    keys: BTreeMap<Key, Stored>,
    /// When each lease ends.
    leases: BTreeMap<i64, Duration>,
    log: Vec<(Key, Option<Value>, i64)>,
    /// A restore does not take this back, since real leases have random ids.
    last_lease: i64,
    /// Counts the wipes and restores, each of which breaks all connections.
    pub incarnation: u32,
}

impl Etcd {
    pub(super) fn restore(&mut self, backup: Self, now: Duration) {
        *self = Self { last_lease: self.last_lease, incarnation: self.incarnation + 1, ..backup };
        self.leases.values_mut().for_each(|end| *end = now + LEASE_TIME);
    }

    fn grant(&mut self, end: Duration) -> i64 {
        self.last_lease += 1;
        self.leases.insert(self.last_lease, end);
        self.last_lease
    }

    pub(super) fn renew(&mut self, lease: i64, now: Duration) -> bool {
        self.leases.get_mut(&lease).map(|end| *end = now + LEASE_TIME).is_some()
    }

    pub(super) fn renew_or_grant(&mut self, lease: Option<i64>, now: Duration) -> i64 {
        let kept = lease.filter(|&lease| self.renew(lease, now));
        kept.unwrap_or_else(|| self.grant(now + LEASE_TIME))
    }

    pub(super) fn expire(&mut self, now: Duration) {
        let ended: Vec<_> = self.leases.iter().filter(|it| *it.1 <= now).map(|it| *it.0).collect();
        self.leases.retain(|_, end| *end > now);
        if !ended.is_empty() {
            let has_ended =
                |stored: &Stored| stored.lease.is_some_and(|it| ended.binary_search(&it).is_ok());
            let keys = self.keys.iter().filter(|(_, stored)| has_ended(stored));
            self.write(keys.map(|(key, _)| (key.clone(), None, Lease::None)).collect(), now);
        }
    }

    /// Returns the revision if the conditions hold, and `Err` for a lease that has ended.
    pub(super) fn commit(&mut self, change: Transaction, now: Duration) -> Result<Option<i64>, ()> {
        let modified = |key| self.keys.get(key).map_or(0, |stored| stored.modified);
        if change.unchanged.iter().any(|(key, revision)| modified(key) != *revision) {
            return Ok(None);
        }
        let has_ended =
            |lease| matches!(lease, Lease::OfRelay(id) if !self.leases.contains_key(&id));
        if change.writes.iter().any(|write| has_ended(write.2)) {
            return Err(());
        }
        self.write(change.writes, now);
        Ok(Some(self.revision))
    }

    fn write(&mut self, writes: Vec<(Key, Option<Value>, Lease)>, now: Duration) {
        let modified = self.revision + 1;
        for (key, value, lease) in writes {
            let lease = match lease {
                Lease::None => None,
                Lease::OfRelay(lease) => Some(lease),
                Lease::Settling => Some(self.grant(now + SETTLING_TIME)),
            };
            let old = self.keys.remove(&key);
            match value.clone() {
                Some(value) => {
                    self.keys.insert(key.clone(), Stored { value, modified, lease });
                }
                None if old.is_none() => continue,
                None => {}
            }
            self.revision = modified;
            self.log.push((key, value, modified));
        }
    }

    pub(super) fn list(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for (key, stored) in &self.keys {
            snapshot.apply(key.clone(), Some(stored.value.clone()), stored.modified);
        }
        snapshot.revision = self.revision;
        snapshot
    }

    /// What a host sees.
    pub(super) fn list_only(&self, keys: &[Key]) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for (key, stored) in keys.iter().filter_map(|key| self.keys.get_key_value(key)) {
            snapshot.apply(key.clone(), Some(stored.value.clone()), stored.modified);
        }
        snapshot
    }

    pub(super) fn values(&self) -> impl Iterator<Item = (&Key, &Value)> {
        self.keys.iter().map(|(key, stored)| (key, &stored.value))
    }

    pub(super) fn changes_since(&self, revision: i64) -> &[(Key, Option<Value>, i64)] {
        &self.log[self.log.partition_point(|it| it.2 <= revision)..]
    }

    /// Brings a snapshot up to date, and returns the keys that have changed.
    pub(super) fn watch(&self, snapshot: &mut Snapshot) -> Vec<Key> {
        let changes = self.changes_since(snapshot.revision);
        for (key, value, revision) in changes {
            snapshot.apply(key.clone(), value.clone(), *revision);
        }
        changes.iter().map(|(key, ..)| key.clone()).collect()
    }

    pub(super) fn revision(&self) -> i64 {
        self.revision
    }

    pub(super) fn volume(&self, id: VolumeId) -> Option<Rc<VolumeRecord>> {
        let Value::Volume(record) = &self.keys.get(&Key::Volume(id))?.value else { return None };
        Some(record.clone())
    }
}

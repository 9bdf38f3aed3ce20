//! What a host writes into etcd, as a pure function of its own keys there.

use std::rc::Rc;

use tercet_protocol::ClusterId;

use crate::catalog::{HostRecord, HostSpace, Presence, Registration};
use crate::election::{Key, Lease, Snapshot, Transaction, Value};

/// etcd hears of a change of free space once it is this part of the disk.
const FREE_STEPS: u64 = 100;

pub(crate) struct Registrar {
    pub name: String,
    /// What the host would say of itself now.
    pub own: Presence,
    /// Its record as etcd last had it, for an etcd that loses it.
    remembered: Option<Rc<HostRecord>>,
    has_registered: bool,
}

#[derive(Debug)]
pub(crate) enum Step {
    Commit(Transaction),
    Registered,
    /// The host is present, but its directory is not the one that the cluster knows.
    OtherDisk,
    /// The host stays out for now, and why.
    Refused(String),
    /// An operator has removed the host, so it stays out until it is restarted.
    Removed,
}

fn is_news(told: HostSpace, now: HostSpace) -> bool {
    HostSpace { free_bytes: told.free_bytes, ..now } != told
        || told.free_bytes.abs_diff(now.free_bytes) > now.capacity_bytes / FREE_STEPS
        || (told.usable_bytes() == 0) != (now.usable_bytes() == 0)
}

impl Registrar {
    pub(crate) fn new(name: String, own: Presence) -> Self {
        Self { name, own, remembered: None, has_registered: false }
    }

    /// `snapshot` has the cluster's key and the host's two.
    pub(crate) fn next_step(&mut self, snapshot: &Snapshot, lease: i64) -> Step {
        let (name, key) = (&self.name, Key::Presence(self.name.clone()));
        let (listed, present) = (snapshot.host(name), snapshot.presence(name));
        let is_own = present.is_some_and(|present| present.run == self.own.run);
        if let Some(cause) = self.objection(snapshot.cluster().and_then(|it| it.id), present) {
            return match is_own {
                true => Step::Commit(snapshot.write(key, None, Lease::None)),
                false => Step::Refused(cause),
            };
        }
        if !snapshot.can_read_host(name) {
            return Step::Refused(format!("a key of the host {name} in etcd cannot be read"));
        }
        self.has_registered |= is_own;
        if self.remembered.is_some() && listed.is_some_and(|record| record.is_removed) {
            return Step::Removed;
        }
        let current = listed.filter(|record| !record.is_removed);
        self.remembered = current.cloned().or(self.remembered.take());
        // A removed host may start anew. With another disk it must wait until no volume names it.
        let is_in_force = |record: &&Rc<HostRecord>| {
            !record.is_removed || record.registration.disk != self.own.registration.disk
        };
        let known = listed.filter(is_in_force).or(self.remembered.as_ref());
        let record = self.next_record(known.map(|record| &**record));
        let (own, told) = (&self.own, present.map(|present| present.registration.space));
        let space = told.filter(|&told| !is_news(told, own.registration.space));
        let space = space.unwrap_or(own.registration.space);
        let presence = Presence {
            registration: Registration { space, ..own.registration.clone() },
            ..own.clone()
        };
        let is_accepted = record.registration.disk == own.registration.disk;
        let mut change = snapshot.set_host(name, Some(record.clone()));
        change.writes.retain(|_| listed.is_none_or(|listed| **listed != record));
        if present.is_none_or(|present| **present != presence) {
            change.writes.push((
                key,
                Some(Value::Presence(presence.into())),
                Lease::OfRelay(lease),
            ));
        }
        match () {
            () if !change.writes.is_empty() => Step::Commit(change),
            () if is_accepted => Step::Registered,
            () => Step::OtherDisk,
        }
    }

    fn objection(
        &self,
        cluster: Option<ClusterId>,
        present: Option<&Rc<Presence>>,
    ) -> Option<String> {
        let own = &self.own.registration;
        if let Some((theirs, own)) = cluster.zip(own.cluster).filter(|(theirs, own)| theirs != own)
        {
            return Some(format!(
                "wrong cluster: etcd belongs to cluster {theirs}, and this host's copies to cluster \
                 {own}; correct `etcd` or `etcd_prefix`, or give the host an empty directory"
            ));
        }
        // Whatever had this very address has ended, so a restart need not wait for its lease.
        let other = present.filter(|it| it.run != self.own.run)?;
        let is_restart = other.registration.address == own.address && !self.has_registered;
        (!is_restart).then(|| {
            format!(
                "another host named {} is running at {}; unless that has just stopped, give each its \
                 own --name",
                self.name, other.registration.address
            )
        })
    }

    fn next_record(&self, known: Option<&HostRecord>) -> HostRecord {
        let own = &self.own.registration;
        let Some(known) = known else { return HostRecord::new(own.clone()) };
        // A record that was made up has no disk. A directory without copies may be an unmounted one.
        let is_same_disk = match known.registration.disk {
            Some(disk) => Some(disk) == own.disk,
            None => own.space.promised_bytes > 0,
        };
        if !is_same_disk || self.own.fault.is_some() {
            return known.clone();
        }
        let is_same_size = |space: HostSpace| {
            (space.capacity_bytes, space.limit_bytes)
                == (own.space.capacity_bytes, own.space.limit_bytes)
        };
        let space = Some(known.registration.space).filter(|&space| is_same_size(space));
        HostRecord {
            registration: Registration { space: space.unwrap_or(own.space), ..own.clone() },
            away_since_unix_ms: None,
            is_lost: false,
            ..known.clone()
        }
    }
}

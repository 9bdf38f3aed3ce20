//! A relay's copy of the keys in etcd, and the transactions that change them from that state.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::{Result, bail};
use tercet_protocol::{ClusterId, RunId, VolumeId};

use super::keys::{Cluster, Key, Owner, PassedCommand, RunningRelay, Value, hash_of};
use crate::catalog::{Catalog, Generation, HostRecord, Presence, VolumeRecord};

/// The writes happen together, and only if all conditions hold.
#[derive(Clone, Debug, Default)]
pub(crate) struct Transaction {
    /// Each key must have been changed last at this revision, which is 0 for one that is absent.
    pub unchanged: Vec<(Key, i64)>,
    /// Without a value, the key is deleted.
    pub writes: Vec<(Key, Option<Value>, Lease)>,
}

/// What ends a key's life.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lease {
    None,
    OfRelay(i64),
    /// A new lease that nobody renews, for [`Key::Settling`].
    Settling,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub revision: i64,
    /// Each value, with the revision of its last change.
    values: BTreeMap<Key, (Value, i64)>,
    /// Keys that cannot be read are never overwritten, and their volumes are left as they are.
    unreadable: BTreeSet<Key>,
    /// How many volumes each relay has or is being handed.
    loads: BTreeMap<RunId, usize>,
}

const FIRST: RunId = RunId([0; 16]);
const LAST: RunId = RunId([!0; 16]);

impl Snapshot {
    /// Without a value, the key has been deleted.
    pub(crate) fn apply(&mut self, key: Key, value: Option<Value>, revision: i64) {
        self.revision = self.revision.max(revision);
        self.unreadable.remove(&key);
        if let Some(Value::Owner(owner)) = &value {
            *self.loads.entry(owner.next_relay()).or_default() += 1;
        }
        let old = match value {
            Some(value) => self.values.insert(key, (value, revision)),
            None => self.values.remove(&key),
        };
        if let Some((Value::Owner(owner), _)) = old {
            let relay = owner.next_relay();
            let load = self.loads.remove(&relay).expect("it was counted") - 1;
            self.loads.extend((load > 0).then_some((relay, load)));
        }
    }

    pub(crate) fn note_unreadable(&mut self, key: Key) {
        self.unreadable.insert(key);
    }

    pub(crate) fn can_read(&self, id: VolumeId) -> bool {
        !self.unreadable.contains(&Key::Owner(id)) && !self.unreadable.contains(&Key::Volume(id))
    }

    fn get(&self, key: &Key) -> Option<&Value> {
        self.values.get(key).map(|(value, _)| value)
    }

    /// 0 for a key that is absent.
    pub(crate) fn revision_of(&self, key: &Key) -> i64 {
        self.values.get(key).map_or(0, |&(_, revision)| revision)
    }

    pub(crate) fn cluster(&self) -> Option<Cluster> {
        if let Value::Cluster(cluster) = self.get(&Key::Cluster)? { Some(*cluster) } else { None }
    }

    /// etcd was found empty a moment ago, and the relays that know more may not have said so yet.
    pub(crate) fn is_settling(&self) -> bool {
        self.cluster().is_none() || self.get(&Key::Settling).is_some()
    }

    pub(crate) fn relay(&self, run: RunId) -> Option<&RunningRelay> {
        if let Value::Relay(relay) = self.get(&Key::Relay(run))? { Some(relay) } else { None }
    }

    pub(crate) fn relays(&self) -> impl Iterator<Item = (RunId, &RunningRelay)> {
        self.values.range(Key::Relay(FIRST)..=Key::Relay(LAST)).filter_map(|pair| match pair {
            (Key::Relay(run), (Value::Relay(relay), _)) => Some((*run, relay)),
            _ => None,
        })
    }

    pub(crate) fn name_of(&self, run: RunId) -> String {
        self.relay(run).map_or_else(|| run.to_string(), |relay| relay.name.clone())
    }

    pub(crate) fn owner(&self, id: VolumeId) -> Option<&Owner> {
        if let Value::Owner(owner) = self.get(&Key::Owner(id))? { Some(owner) } else { None }
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = (VolumeId, &Owner)> {
        let range = Key::Owner(VolumeId(FIRST.0))..=Key::Owner(VolumeId(LAST.0));
        self.values.range(range).filter_map(|pair| match pair {
            (Key::Owner(id), (Value::Owner(owner), _)) => Some((*id, owner)),
            _ => None,
        })
    }

    pub(crate) fn volume(&self, id: VolumeId) -> Option<&Rc<VolumeRecord>> {
        if let Value::Volume(record) = self.get(&Key::Volume(id))? { Some(record) } else { None }
    }

    fn volume_ids(&self) -> impl Iterator<Item = VolumeId> {
        let range = Key::Volume(VolumeId(FIRST.0))..=Key::Volume(VolumeId(LAST.0));
        self.values
            .range(range)
            .filter_map(|(key, _)| if let Key::Volume(id) = key { Some(*id) } else { None })
    }

    pub(crate) fn commands(&self) -> impl Iterator<Item = (RunId, &PassedCommand)> {
        self.values.range(Key::Command(FIRST)..=Key::Command(LAST)).filter_map(|pair| match pair {
            (Key::Command(id), (Value::Command(command), _)) => Some((*id, command)),
            _ => None,
        })
    }

    pub(crate) fn answer(&self, id: RunId) -> Option<&serde_json::Value> {
        if let Value::Answer(line) = self.get(&Key::Answer(id))? { Some(line) } else { None }
    }

    pub(crate) fn host(&self, name: &str) -> Option<&Rc<HostRecord>> {
        if let Value::Host(host) = self.get(&Key::Host(name.into()))? { Some(host) } else { None }
    }

    /// In the order of their names.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = (&str, &Rc<HostRecord>)> {
        self.values.range(Key::Host(String::new())..).map_while(|pair| match pair {
            (Key::Host(name), (Value::Host(record), _)) => Some((name.as_str(), record)),
            _ => None,
        })
    }

    pub(crate) fn presence(&self, name: &str) -> Option<&Rc<Presence>> {
        let value = self.get(&Key::Presence(name.into()))?;
        if let Value::Presence(presence) = value { Some(presence) } else { None }
    }

    pub(crate) fn can_read_host(&self, name: &str) -> bool {
        [Key::Host, Key::Presence].iter().all(|key| !self.unreadable.contains(&key(name.into())))
    }

    pub(crate) fn placer(&self) -> Option<RunId> {
        if let Value::Placer(relay) = self.get(&Key::Placer)? { Some(*relay) } else { None }
    }

    /// Changes a host's record, unless the host has come or gone meanwhile.
    pub(crate) fn set_host(&self, name: &str, record: Option<HostRecord>) -> Transaction {
        let (value, presence) =
            (record.map(|it| Value::Host(it.into())), Key::Presence(name.into()));
        let mut change = self.write(Key::Host(name.into()), value, Lease::None);
        change.unchanged.push((presence.clone(), self.revision_of(&presence)));
        change
    }

    /// How many volumes each relay has or is being handed. Every relay sees them in the same order.
    pub(crate) fn loads(&self) -> Vec<(usize, RunId)> {
        self.relays().map(|(run, _)| (self.loads.get(&run).copied().unwrap_or(0), run)).collect()
    }

    /// Fails if this etcd and the relay's catalogue belong to different clusters.
    pub(crate) fn check_cluster(&self, catalog: &Catalog) -> Result<()> {
        if self.unreadable.contains(&Key::Cluster) {
            bail!("its key `cluster` cannot be read, so another release of tercet may be using it");
        }
        match (self.cluster().and_then(|cluster| cluster.id), catalog.cluster) {
            (Some(theirs), Some(own)) if theirs != own && catalog.entries().next().is_some() => {
                bail!(
                    "wrong cluster: it belongs to cluster {theirs}, and this relay's directory to cluster \
                 {own}; correct `etcd` or `etcd_prefix`, or give the relay a new directory"
                )
            }
            _ => Ok(()),
        }
    }

    /// Brings the catalogue up to date with these keys, or with all if `changed` is `None`. Returns the
    /// volumes whose entries have changed. The cluster has been checked.
    pub(crate) fn update(&self, catalog: &mut Catalog, changed: Option<&[Key]>) -> Vec<VolumeId> {
        let Some(cluster) = self.cluster() else { return Vec::new() };
        catalog.cluster = cluster.id.or(catalog.cluster);
        let ids: BTreeSet<_> = match changed.filter(|keys| !keys.contains(&Key::Cluster)) {
            Some(keys) => keys
                .iter()
                .filter_map(|key| if let Key::Volume(id) = key { Some(*id) } else { None })
                .collect(),
            None => {
                catalog.entries().map(|entry| entry.record.id).chain(self.volume_ids()).collect()
            }
        };
        let follow = |&id: &VolumeId| {
            self.can_read(id) && catalog.follow(id, self.volume(id), cluster.generation)
        };
        ids.into_iter().filter(follow).collect()
    }

    /// Changes one key from the state that it has here. In an etcd that has been filled anew, the
    /// same revision would mean something else.
    pub(crate) fn write(&self, key: Key, value: Option<Value>, lease: Lease) -> Transaction {
        let unchanged =
            [key.clone(), Key::Cluster].map(|key| (key.clone(), self.revision_of(&key)));
        Transaction { unchanged: unchanged.into(), writes: vec![(key, value, lease)] }
    }

    /// What etcd still needs before elections can go on: the cluster's key, its id, and each volume in
    /// today's format. `random` serves for whichever id is missing.
    pub(crate) fn next_setup(
        &self,
        catalog: &Catalog,
        random: [u8; 16],
        now_unix_ms: u64,
    ) -> Option<Transaction> {
        let Some(cluster) = self.cluster() else {
            let is_old = matches!(self.values.last_key_value(), Some((Key::OldVolume(_), _)));
            let generation =
                if is_old { Generation::OF_FORMAT_1 } else { Generation(RunId(random)) };
            let cluster = Cluster { id: catalog.cluster, generation };
            let mut setup = self.write(Key::Cluster, Some(Value::Cluster(cluster)), Lease::None);
            setup.writes.push((Key::Settling, Some(Value::Settling), Lease::Settling));
            return Some(setup);
        };
        if let Some((key @ Key::OldVolume(name), (Value::OldVolume(old), _))) =
            self.values.last_key_value()
        {
            let mut migration = self.write(key.clone(), None, Lease::None);
            let record = (**old).clone().migrate(name.clone(), None, now_unix_ms);
            if let Some(record) =
                record.filter(|record| self.volume(record.id).is_none() && self.can_read(record.id))
            {
                migration.unchanged.push((Key::Volume(record.id), 0));
                migration.writes.push((Key::Names(hash_of(name)), Some(Value::Names), Lease::None));
                migration.writes.push((
                    Key::Volume(record.id),
                    Some(Value::Volume(record.into())),
                    Lease::None,
                ));
            }
            return Some(migration);
        }
        let needs_id = !self.is_settling() && self.volume_ids().next().is_some();
        let id = catalog.cluster.or(needs_id.then_some(ClusterId(random)));
        self.set_cluster(id.filter(|_| cluster.id.is_none())?)
    }

    pub(crate) fn set_cluster(&self, id: ClusterId) -> Option<Transaction> {
        let cluster = Cluster { id: Some(id), ..self.cluster()? };
        Some(self.write(Key::Cluster, Some(Value::Cluster(cluster)), Lease::None))
    }

    /// `None` if the catalogue has moved on from `old`, or if a new volume's name is taken or may be.
    pub(crate) fn swap(
        &self,
        catalog: &Catalog,
        old: Option<&VolumeRecord>,
        new: Option<VolumeRecord>,
    ) -> Option<Transaction> {
        let VolumeRecord { id, name, .. } = old.or(new.as_ref())?;
        let is_taken = || self.is_settling() || !catalog.named(name).is_empty();
        if catalog.get(*id).as_deref() != old
            || !self.can_read(*id)
            || (old.is_none() && is_taken())
        {
            return None;
        }
        let (names, is_gain) = (Key::Names(hash_of(name)), self.volume(*id).is_none());
        let promises_more = new.as_ref().is_some_and(|new| new.promise_beyond(old) > 0);
        let mut swap =
            self.write(Key::Volume(*id), new.map(|new| Value::Volume(new.into())), Lease::None);
        swap.unchanged.extend(old.is_none().then(|| (names.clone(), self.revision_of(&names))));
        swap.writes.extend(is_gain.then_some((names, Some(Value::Names), Lease::None)));
        if promises_more {
            swap.unchanged.push((Key::Promises, self.revision_of(&Key::Promises)));
            swap.writes.push((Key::Promises, Some(Value::Promises), Lease::None));
        }
        Some(swap)
    }

    /// `None` if the new owner is not running.
    pub(crate) fn set_owner(&self, id: VolumeId, owner: Option<Owner>) -> Option<Transaction> {
        let lease = match &owner {
            Some(owner) => Lease::OfRelay(self.relay(owner.relay)?.lease),
            None => Lease::None,
        };
        Some(self.write(Key::Owner(id), owner.map(Value::Owner), lease))
    }
}

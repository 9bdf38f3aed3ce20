//! The catalogue: the one definition of each volume, and the procedures that change it.
//!
//! Its store is etcd if there is one, and otherwise the relay's file. Nothing here does I/O itself.
//! The procedures go through [`Environment`], so the simulation runs the very same code.

mod config_rule;
mod create;
mod grants;
mod hosts;
mod moves;
mod record;
mod scrub_record;
mod seed;
mod settings;
mod transfers;
mod upkeep;
mod usage;
pub(crate) mod version_1;

use std::cell::Ref;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tercet_protocol::{ClusterId, RunId, VolumeId};

use crate::config::{ReplicaAddress, VolumeName};
use crate::rpc::{ProbeReply, ReplicaRequest};
use crate::support::refusal::{refusal, require};
pub(crate) use config_rule::{AppliedConfig, apply_config};
pub(crate) use create::{Layout, create, enter, finish_creation, probe_for_creation};
pub(crate) use grants::{GRANTS_MAX, SEALS_MAX, Seal};
pub use grants::{Grant, Holder};
pub(crate) use hosts::{HostRecord, HostSpace, Presence, Registration};
pub(crate) use moves::{Cleanup, Destination, Move, Purpose, Stage};
pub(crate) use record::{Origin, Phase, Replica, VolumeRecord};
pub(crate) use scrub_record::ScrubRecord;
pub(crate) use seed::{Seeded, seed};
pub(crate) use settings::Settings;
pub(crate) use transfers::{Checkpoint, Mirror, Moment, Upstream, UpstreamKind};
pub(crate) use upkeep::{Unreachable, delete, needs_upkeep, remove_copies, upkeep};
use usage::Index;

/// How often a change is tried when others keep getting in first.
const ATTEMPTS_MAX: usize = 20;

/// One filling of etcd. It is drawn anew whenever a relay finds etcd empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Generation(pub RunId);

impl Generation {
    /// The filling that began in format 1, which had no name for it.
    pub(crate) const OF_FORMAT_1: Self = Self(RunId([0; 16]));
}

/// A relay's copy of one record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub record: Rc<VolumeRecord>,
    /// The filling of etcd that last had the record.
    pub generation: Option<Generation>,
    /// Why the store does not have it, if it does not.
    #[serde(skip)]
    pub absence: Option<Absence>,
}

/// Why etcd lacks a record that a relay remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Absence {
    /// This filling of etcd had it, so it was deleted, unless etcd was restored from a backup.
    LikelyDeleted,
    /// etcd has been emptied since.
    StoreEmptied,
}

/// What one relay knows of the catalogue. It holds only records that the store has accepted.
#[derive(Clone, Debug, Default)]
pub(crate) struct Catalog {
    /// `None` until the first volume is created or found.
    pub cluster: Option<ClusterId>,
    entries: BTreeMap<VolumeId, Entry>,
    /// The volumes that are not gone.
    by_name: BTreeMap<VolumeName, BTreeSet<VolumeId>>,
    /// The others, which wait for their copies to be removed.
    gone: BTreeSet<VolumeId>,
    /// The volumes whose entries ask for upkeep.
    untended: BTreeSet<VolumeId>,
    index: Index,
}

impl Catalog {
    pub(crate) fn entry(&self, id: VolumeId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub(crate) fn get(&self, id: VolumeId) -> Option<Rc<VolumeRecord>> {
        self.entry(id).map(|entry| entry.record.clone())
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub(crate) fn due_for_upkeep(&self) -> Vec<Rc<VolumeRecord>> {
        self.untended.iter().filter_map(|&id| self.get(id)).collect()
    }

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    pub(crate) fn set(&mut self, entry: Entry) {
        self.forget(entry.record.id);
        self.index.count(&entry.record, true);
        self.untended.extend(needs_upkeep(&entry).then_some(entry.record.id));
        match entry.record.is_gone() {
            true => &mut self.gone,
            false => self.by_name.entry(entry.record.name.clone()).or_default(),
        }
        .insert(entry.record.id);
        self.entries.insert(entry.record.id, entry);
    }

    pub(crate) fn forget(&mut self, id: VolumeId) {
        let Some(Entry { record, .. }) = self.entries.remove(&id) else { return };
        self.index.count(&record, false);
        self.untended.remove(&id);
        self.gone.remove(&id);
        if self.by_name.get_mut(&record.name).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            self.by_name.remove(&record.name);
        }
    }

    /// Takes in what etcd has for a volume, unless the relay remembers a newer state. Returns whether
    /// anything that the relay's file holds has changed.
    pub(crate) fn follow(
        &mut self,
        id: VolumeId,
        listed: Option<&Rc<VolumeRecord>>,
        generation: Generation,
    ) -> bool {
        let own = self.entries.get(&id).cloned();
        match (own.clone(), listed) {
            (_, Some(listed)) => {
                let newer =
                    own.as_ref().map(|own| &own.record).filter(|own| own.is_newer_than(listed));
                let (record, generation) = (newer.unwrap_or(listed).clone(), Some(generation));
                let has_changed =
                    own.is_none_or(|own| own.record != record || own.generation != generation);
                self.set(Entry { record, generation, absence: None });
                return has_changed;
            }
            // The creation may have been undone unseen, so it must neither finish nor keep its name.
            (Some(own), None) if matches!(own.record.phase, Phase::Creating { .. }) => {
                self.forget(id);
                return true;
            }
            (Some(own), None) if own.generation != Some(generation) => {
                self.set(Entry { absence: Some(Absence::StoreEmptied), ..own });
            }
            (Some(own), None) if own.record.is_gone() => {
                self.forget(id);
                return true;
            }
            (Some(own), None) => self.set(Entry { absence: Some(Absence::LikelyDeleted), ..own }),
            (None, None) => {}
        }
        false
    }

    /// The volumes that go by this name. There are several only after etcd has lost some of its keys.
    /// One that etcd lacks counts only if etcd has none of that name, and was emptied.
    pub(crate) fn named(&self, name: &VolumeName) -> Vec<Rc<VolumeRecord>> {
        let with = |absence| {
            let entries = self.by_name.get(name).into_iter().flatten().map(|id| &self.entries[id]);
            let entries = entries.filter(|entry| entry.absence == absence);
            entries.map(|entry| entry.record.clone()).collect::<Vec<_>>()
        };
        Some(with(None))
            .filter(|found| !found.is_empty())
            .unwrap_or_else(|| with(Some(Absence::StoreEmptied)))
    }

    /// Whether a volume that is not gone has this name, even one whose fate is not known yet.
    pub(crate) fn knows_name(&self, name: &VolumeName) -> bool {
        self.by_name.contains_key(name)
    }

    /// Every record that has or had this name.
    pub(crate) fn ids_named(&self, name: &VolumeName) -> Vec<VolumeId> {
        let gone = self.gone.iter().filter(|&id| self.entries[id].record.name == *name);
        gone.chain(self.by_name.get(name).into_iter().flatten()).copied().collect()
    }

    /// How many volumes are not gone.
    pub(crate) fn count(&self) -> usize {
        self.entries.len() - self.gone.len()
    }

    /// The volumes that users see, in the order of their names.
    pub(crate) fn volumes(&self) -> impl Iterator<Item = Rc<VolumeRecord>> {
        self.by_name.keys().flat_map(|name| self.named(name))
    }

    /// The name by which users reach a volume. While two share a name, each has its id after that, so
    /// that no client gets the one in place of the other.
    pub(crate) fn label(&self, record: &VolumeRecord) -> VolumeName {
        if self.named(&record.name).iter().all(|other| other.id == record.id) {
            record.name.clone()
        } else {
            record.name.with_suffix(&record.id.to_string()[..8])
        }
    }

    /// The volume that has this label.
    pub(crate) fn find(&self, label: &VolumeName) -> Result<Rc<VolumeRecord>> {
        let named = self.named(label);
        require!(
            named.len() < 2,
            Ambiguous,
            "several volumes are named {label}; use one of {}, and delete any that is not wanted",
            crate::support::list(named.iter().map(|record| self.label(record)))
        );
        let may_have_id = label.as_str().contains('@');
        let shared = self
            .by_name
            .iter()
            .take_while(|_| may_have_id)
            .filter(|(_, ids)| ids.len() > 1)
            .flat_map(|(name, _)| self.named(name));
        (named.into_iter().chain(shared).find(|record| self.label(record) == *label))
            .ok_or_else(|| refusal!(NoSuchVolume, "there is no volume named {label}"))
    }
}

/// What the catalogue's procedures need from the process around them.
pub(crate) trait Environment {
    fn catalog(&self) -> Ref<'_, Catalog>;

    /// This run of the relay.
    fn run(&self) -> RunId;

    /// Whether that run of a relay may still be at work.
    fn is_running(&self, run: RunId) -> bool;

    fn random_id(&self) -> Result<[u8; 16]>;

    fn unix_ms(&self) -> u64;

    /// Stores `new` in place of `old`, where `None` stands for no record. Returns false, and changes
    /// nothing, if the store has moved on from `old`; or if `old` is `None` and the store may have
    /// gained a volume of that name. Either way the catalogue then shows the store's state. After an error, the change
    /// may or may not have been made.
    async fn swap(&self, old: Option<&VolumeRecord>, new: Option<VolumeRecord>) -> Result<bool>;

    /// Drops a record that the store does not have.
    fn forget(&self, id: VolumeId);

    /// Gives the cluster this id, unless it has one. Returns the one that it has.
    async fn adopt_cluster(&self, cluster: ClusterId) -> Result<ClusterId>;

    /// Sends a request to a replica's host, and returns its reply.
    async fn ask(
        &self,
        address: &ReplicaAddress,
        volume: &VolumeName,
        request: ReplicaRequest,
    ) -> Result<Vec<u8>>;

    async fn probe(&self, address: &ReplicaAddress, volume: &VolumeName) -> Result<ProbeReply> {
        ProbeReply::decode(&self.ask(address, volume, ReplicaRequest::Probe).await?)
    }
}

/// Changes a record by compare-and-swap. `change` may be called again, with a newer record. A volume
/// that is gone is forgotten with its last copy.
pub(crate) async fn update(
    environment: &impl Environment,
    id: VolumeId,
    mut change: impl FnMut(&mut VolumeRecord) -> Result<()>,
) -> Result<()> {
    for _ in 0..ATTEMPTS_MAX {
        let old = environment.catalog().get(id);
        let old = old.ok_or_else(|| refusal!(NoSuchVolume, "the volume has been deleted"))?;
        let mut new = (*old).clone();
        change(&mut new)?;
        let is_done = new.is_gone() && new.spare_copies.is_empty();
        if new == *old && !is_done {
            return Ok(());
        }
        new.revision += 1;
        new.access_revision += u64::from(new.access_digest() != old.access_digest());
        new.check()?;
        if environment.swap(Some(&old), (!is_done).then_some(new)).await? {
            return Ok(());
        }
    }
    Err(refusal!(Conflict, "other relays keep changing the volume; try again"))
}

/// Adds a record, unless its name is taken.
async fn insert(environment: &impl Environment, record: VolumeRecord) -> Result<()> {
    record.check()?;
    for _ in 0..ATTEMPTS_MAX {
        let is_free = environment.catalog().named(&record.name).is_empty();
        require!(is_free, VolumeExists, "there is a volume named {} already", record.name);
        if environment.swap(None, Some(record.clone())).await? {
            return Ok(());
        }
    }
    Err(refusal!(Conflict, "other relays keep creating volumes; try again"))
}

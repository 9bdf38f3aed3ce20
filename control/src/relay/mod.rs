//! The relay role: the catalogue as this process has it, and a term for each volume that it serves.

mod access;
mod caps;
mod changes;
mod clients;
mod commands;
mod configs;
mod core_events;
mod environment;
mod etcd;
mod import;
mod integrity;
mod lifecycle;
mod links;
mod members;
mod notes;
mod peers;
mod placement;
mod reservations;
mod scrub;
mod slowest;
mod snapshots;
mod state_file;
mod status;
mod term;
mod transfer;
mod verify;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::Result;
use tercet_engine::RelayKey;
use tercet_protocol::VolumeId;
use tokio::sync::Notify;

use crate::catalog::{Catalog, VolumeRecord};
use crate::config::{ReplicaAddress, VolumeConfig, VolumeName};
use crate::replica::Replicas;
use crate::runtime::Runtime;
use crate::support::refusal::refusal;
pub(crate) use access::{Applicant, Credential, Denial, Permission, WriterClaim, WriterId};
pub(crate) use clients::{ClientKind, ClientSlot};
use configs::PendingConfig;
use etcd::Etcd;
pub use state_file::known_replica_count;
pub(crate) use state_file::{StateFile, known_replicas};
use term::Life;
pub(crate) use term::Term;
pub(crate) use transfer::listen_for_mirrors;

/// Only this module and those in it change a relay's state.
pub(crate) struct Relay {
    pub runtime: Rc<Runtime>,
    /// The copies that this same process keeps.
    replicas: Rc<Replicas>,
    file: Rc<StateFile>,
    catalog: RefCell<Catalog>,
    etcd: Option<Etcd>,
    /// The index of each volume in the config.
    configured: HashMap<VolumeName, usize>,
    /// The config's volumes that the catalogue has not taken in yet.
    pending: RefCell<BTreeMap<VolumeName, Rc<PendingConfig>>>,
    /// The volumes that this process is creating, each with its id once that is drawn.
    creating: RefCell<BTreeMap<VolumeName, Option<VolumeId>>>,
    /// The names of the volumes that this process is importing.
    imports: import::Imports,
    terms: RefCell<BTreeMap<VolumeId, Rc<Term>>>,
    /// The volume of each of those terms, by its key on the core.
    term_keys: RefCell<HashMap<usize, VolumeId>>,
    peers: peers::Peers,
    started: SystemTime,
    /// When this relay's last term for each volume ended.
    standby_since: RefCell<BTreeMap<VolumeId, SystemTime>>,
    /// A record may ask for upkeep.
    upkeep_due: Notify,
    scrub_permits: scrub::Permits,
    placement: placement::State,
}

impl Relay {
    pub(crate) fn new(
        runtime: Rc<Runtime>,
        replicas: Rc<Replicas>,
        file: StateFile,
    ) -> Result<Self> {
        let config = &runtime.config;
        let catalog = file.catalog(config);
        let is_pending = |volume: &&VolumeConfig| {
            file.applied(&volume.name) != Some((*volume).into())
                || (config.may_adopt() && !catalog.knows_name(&volume.name))
        };
        let pending = config
            .volumes
            .iter()
            .filter(is_pending)
            .map(|volume| (volume.name.clone(), Rc::default()));
        Ok(Self {
            etcd: config.has_etcd().then(|| Etcd::new(config)).transpose()?,
            configured: config
                .volumes
                .iter()
                .zip(0..)
                .map(|(volume, index)| (volume.name.clone(), index))
                .collect(),
            pending: RefCell::new(pending.collect()),
            catalog: catalog.into(),
            file: file.into(),
            creating: RefCell::default(),
            imports: import::Imports::default(),
            terms: RefCell::default(),
            term_keys: RefCell::default(),
            peers: peers::Peers::default(),
            started: SystemTime::now(),
            standby_since: RefCell::default(),
            upkeep_due: Notify::new(),
            scrub_permits: scrub::Permits::default(),
            placement: placement::State::default(),
            replicas,
            runtime,
        })
    }

    /// Starts to serve, or to stand for election.
    pub(crate) fn start(self: &Rc<Self>) {
        self.runtime.spawn(notes::keep(self.clone()));
        self.runtime.spawn(self.clone().keep_up());
        self.runtime.spawn(self.clone().apply_configs());
        self.runtime.spawn(self.clone().seal_keys_at_start());
        if self.etcd.is_some() {
            tokio::task::spawn_local(etcd::run(self.clone()));
            self.runtime.spawn(self.clone().follow_own_replicas());
            self.runtime.spawn(placement::run(self.clone()));
        }
    }

    /// Call once the cores have stopped every term.
    pub(crate) async fn resign(&self) {
        for term in self.terms.borrow().values() {
            lifecycle::wind_up(self, term);
            term.status.take();
        }
        if let Some(etcd) = &self.etcd {
            etcd.resign().await;
        }
    }

    pub(crate) async fn save_last_notes(&self) {
        notes::save_last(self).await;
    }

    fn configured(&self, name: &VolumeName) -> Option<&VolumeConfig> {
        Some(&self.runtime.config.volumes[*self.configured.get(name)?])
    }

    /// An address as this relay's config writes it, which may be as a relative path.
    fn spelling_of(&self, name: &VolumeName, address: &ReplicaAddress) -> ReplicaAddress {
        let mut given = self.configured(name).into_iter().flat_map(|volume| &volume.replicas);
        given.find(|given| given.absolute() == *address).unwrap_or(address).clone()
    }

    /// The labels of the volumes that this relay serves or stands by for: the config's first, in its order.
    pub(crate) fn labels(&self) -> Vec<VolumeName> {
        let (catalog, mut labels) = (self.catalog.borrow(), Vec::new());
        for VolumeConfig { name, .. } in &self.runtime.config.volumes {
            let named = catalog.named(name);
            labels.extend(named.iter().map(|record| catalog.label(record)));
            if named.is_empty() && self.pending.borrow().contains_key(name) {
                labels.push(name.clone());
            }
        }
        let others = catalog.volumes().filter(|record| !self.configured.contains_key(&record.name));
        labels.extend(others.map(|record| catalog.label(&record)));
        labels
    }

    /// Whether it is among the [`labels`](Self::labels).
    pub(crate) fn has_label(&self, label: &VolumeName) -> bool {
        self.pending.borrow().contains_key(label) || self.find(label).is_ok()
    }

    /// Whether the config or the catalogue has a volume of this name.
    pub(crate) fn knows_name(&self, name: &VolumeName) -> bool {
        self.configured.contains_key(name) || self.catalog.borrow().knows_name(name)
    }

    pub(crate) fn find(&self, label: &VolumeName) -> Result<Rc<VolumeRecord>> {
        let found = self.catalog.borrow().find(label);
        found.map_err(|error| match self.pending.borrow().contains_key(label) {
            true => {
                refusal!(NotServing, "{label} is being created or looked for; see `tercet status`")
            }
            false => error,
        })
    }

    pub(crate) fn label_of(&self, id: VolumeId) -> Option<VolumeName> {
        let catalog = self.catalog.borrow();
        catalog.get(id).filter(|record| !record.is_gone()).map(|record| catalog.label(&record))
    }

    pub(crate) fn core_of(&self, label: &VolumeName) -> usize {
        *self.runtime.hold_core(
            &self.find(label).map_or_else(|_| label.clone(), |record| record.name.clone()),
        )
    }

    /// The volume for a client that names none. It never moves on to another when that one is deleted.
    pub(crate) fn default_volume(&self) -> Option<&VolumeName> {
        self.runtime.config.volumes.first().map(|volume| &volume.name)
    }

    fn term(&self, id: VolumeId) -> Option<Rc<Term>> {
        self.terms.borrow().get(&id).cloned()
    }

    pub(crate) fn term_with(&self, key: RelayKey) -> Option<Rc<Term>> {
        self.term(*self.term_keys.borrow().get(&key.0)?)
    }

    pub(crate) fn term_of(&self, label: &VolumeName) -> Option<Rc<Term>> {
        self.term(self.find(label).ok()?.id)
    }

    /// The volume's term if it may get new clients, and otherwise why not.
    pub(crate) fn open_term(&self, label: &VolumeName) -> Result<Rc<Term>, String> {
        let record = match self.find(label) {
            Ok(record) => record,
            Err(_) if self.pending.borrow().contains_key(label) => {
                return Err("it is starting".into());
            }
            Err(error) => return Err(error.to_string()),
        };
        self.term(record.id)
            .filter(|term| term.life.get() <= Life::OnCore)
            .ok_or_else(|| self.why_standby(&record))
    }

    fn why_standby(&self, record: &VolumeRecord) -> String {
        match &self.etcd {
            _ if !record.is_active() => "it is being created".into(),
            Some(etcd) => etcd.why_standby(record.id),
            None => "it is starting or stopping".into(),
        }
    }

    /// The name of the other relay that serves this volume.
    pub(crate) fn server_of(&self, label: &VolumeName) -> Option<String> {
        self.etcd.as_ref()?.server_of(self.find(label).ok()?.id)
    }

    /// Whether etcd has given the volume to this relay, or is about to.
    pub(crate) fn is_elected(&self, label: &VolumeName) -> bool {
        self.etcd
            .as_ref()
            .zip(self.find(label).ok())
            .is_some_and(|(etcd, record)| etcd.is_elected(record.id))
    }

    pub(crate) fn has_etcd(&self) -> bool {
        self.etcd.is_some()
    }

    pub(crate) fn is_etcd_connected(&self) -> bool {
        self.etcd.as_ref().is_some_and(Etcd::is_connected)
    }

    /// Whether the relay knows which volumes there are: it has heard from etcd, or has stopped waiting to.
    pub(crate) fn has_looked(&self) -> bool {
        self.etcd.as_ref().is_none_or(Etcd::has_looked)
    }

    /// Waits until the condition holds for all the [`labels`](Self::labels) at once.
    pub(crate) async fn until_each_volume(&self, holds: impl Fn(&VolumeName) -> bool) {
        // One at a time, so that a change does not cost a look at them all.
        loop {
            let awaited: Vec<_> = self.labels().into_iter().filter(|label| !holds(label)).collect();
            if awaited.is_empty() {
                return;
            }
            for label in &awaited {
                self.runtime.until(|| holds(label) || !self.has_label(label)).await;
            }
        }
    }

    /// Tells all that depends on a volume's record that the catalogue has changed it.
    fn note_change(&self, id: VolumeId) {
        let record = self.catalog.borrow().get(id);
        if record.is_none() {
            self.standby_since.borrow_mut().remove(&id);
        }
        if let Some((term, record)) = self.term(id).zip(record) {
            term.set_record(record);
        }
        if self.catalog.borrow().entry(id).is_some_and(crate::catalog::needs_upkeep) {
            self.upkeep_due.notify_one();
        }
        self.placement.note_change(id);
        self.etcd.iter().for_each(|etcd| etcd.note_change(id));
        self.runtime.announce_change();
    }
}

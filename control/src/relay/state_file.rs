//! What a relay remembers between runs, in `relay.json`. Without etcd, this file is the catalogue's
//! store. With etcd it is a cache of that, from which an empty etcd is filled again.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tercet_protocol::{ClusterId, Epoch, RelayName, VolumeId};
use tercet_store::Directory;
use tokio::sync::{Mutex, Notify};
use tokio::time::Instant;

use super::notes::{Notes, StoredFloor};
use crate::catalog::{AppliedConfig, Catalog, Entry, Generation, Origin, version_1};
use crate::config::{Config, ReplicaAddress, VolumeName};
use crate::support::{off_thread, random_id, unix_ms};

const FILE_NAME: &str = "relay.json";
/// Has the floors while only unflushed writes move them. It is never synced, since that would empty
/// the cache of a disk that replicas may share, twice a second, for writes that need not outlast the power.
const UNSYNCED_FILE_NAME: &str = ".floors";
const FORMAT_VERSION: u32 = 2;
const DAMAGED: &str = "it is damaged or tercet did not create it, and it will not be overwritten";
/// A save spells out every volume, so saves get only one part in this many of the thread's time.
const SAVE_SPACING: u32 = 8;
/// A save may seem long only because the thread had lost its CPU.
const SAVE_PAUSE_MAX: Duration = Duration::from_millis(100);

#[derive(Debug, Serialize, Deserialize)]
struct Line {
    #[serde(flatten)]
    entry: Entry,
    /// The last epoch in which this relay served the volume, kept so that it never outbids a successor.
    last_served: Epoch,
    #[serde(default)]
    notes: Notes,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Content {
    tercet_relay: u32,
    name: RelayName,
    cluster: Option<ClusterId>,
    /// False until a start has taken in its whole config.
    has_applied_config: bool,
    /// Each volume's config, as the last start that listed it had it.
    configs: BTreeMap<VolumeName, AppliedConfig>,
    volumes: BTreeMap<VolumeId, Line>,
    /// Volumes in format 1. One that only a config describes stays here until a config lists it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    unmigrated: BTreeMap<VolumeName, Value>,
}

#[derive(Deserialize)]
struct OldLine {
    known: version_1::Volume,
    last_served: Epoch,
}

impl Content {
    fn read(dir: &Path) -> Result<Option<Self>> {
        /// The fields that every version has.
        #[derive(Deserialize)]
        struct Versioned {
            tercet_relay: u32,
        }
        #[derive(Deserialize)]
        struct Version1 {
            name: RelayName,
            volumes: BTreeMap<VolumeName, Value>,
        }

        let path = dir.join(FILE_NAME);
        let read = || {
            let bytes = match std::fs::read(&path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound && !path.is_symlink() => {
                    return Ok(None);
                }
                bytes => bytes?,
            };
            let content = match serde_json::from_slice::<Versioned>(&bytes)
                .context(DAMAGED)?
                .tercet_relay
            {
                FORMAT_VERSION => serde_json::from_slice(&bytes).context(DAMAGED)?,
                1 => {
                    let Version1 { name, volumes: unmigrated } =
                        serde_json::from_slice(&bytes).context(DAMAGED)?;
                    Self { tercet_relay: FORMAT_VERSION, name, unmigrated, ..Self::default() }
                }
                version => bail!(
                    "it has format version {version}, and this tercet knows only 1 and {FORMAT_VERSION}"
                ),
            };
            Ok(Some(content))
        };
        read().with_context(|| path.display().to_string())
    }

    fn migrate(&mut self, config: &Config) -> Result<()> {
        for (name, stored) in std::mem::take(&mut self.unmigrated) {
            let OldLine { known, last_served } = OldLine::deserialize(&stored)?;
            let mut configured = config.volumes.iter().find(|volume| volume.name == name);
            let shared = configured.filter(|_| config.has_etcd() && known.has_existed());
            if let Some(previous) = shared.and_then(|volume| known.previous_config(volume)) {
                self.configs.insert(name.clone(), previous);
                configured = None;
            } else if let Some(configured) = configured.filter(|_| known.has_existed()) {
                self.configs.insert(name.clone(), configured.into());
            } else if known.needs_config() {
                self.unmigrated.insert(name, stored);
                continue;
            }
            self.has_applied_config = true;
            let generation = known.was_in_etcd().then_some(Generation::OF_FORMAT_1);
            if let Some(record) = known.migrate(name, configured, unix_ms(SystemTime::now())) {
                let entry = Entry { record: record.into(), generation, absence: None };
                self.volumes
                    .insert(entry.record.id, Line { entry, last_served, notes: Notes::default() });
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        self.volumes.iter().try_for_each(|(id, Line { entry, .. })| {
            ensure!(entry.record.id == *id, "volume {id} has another volume's record");
            entry.record.check()
        })
    }
}

/// How many replicas the config of the last start in `dir` gave this volume.
pub fn known_replica_count(dir: &Path, volume: &VolumeName) -> Option<usize> {
    let content = Content::read(dir).ok()??;
    let old = || {
        Some(content.unmigrated.get(volume)?["known"]["identity"]["replica_count"].as_u64()?
            as usize)
    };
    content.configs.get(volume).map(|config| config.replicas.len()).or_else(old)
}

/// The addresses of each volume's replicas, as the relay in `dir` last knew them.
pub(crate) fn known_replicas(dir: &Path) -> BTreeMap<VolumeName, Vec<ReplicaAddress>> {
    let lines = Content::read(dir).ok().flatten().unwrap_or_default().volumes.into_values();
    let records = lines.map(|line| line.entry.record).filter(|record| !record.is_gone());
    records.map(|record| (record.name.clone(), record.addresses().cloned().collect())).collect()
}

pub(crate) struct StateFile {
    directory: Arc<Directory>,
    content: RefCell<Content>,
    /// The content has changed since the last save began.
    has_changed: Cell<bool>,
    /// The content has a change that `save_news` must make durable.
    has_news: Cell<bool>,
    /// Only unflushed writes have moved a floor, and `save_news` has yet to succeed.
    has_new_floors: Cell<bool>,
    /// There is news that should not wait for the next periodic save.
    pub(super) save_due: Notify,
    next_save: Cell<Option<Instant>>,
    /// What the file is known to hold.
    written: Mutex<String>,
}

impl StateFile {
    pub(crate) fn open(directory: Arc<Directory>, config: &Config) -> Result<Self> {
        let mut content = match Content::read(directory.path())? {
            Some(content) => content,
            None => Content {
                tercet_relay: FORMAT_VERSION,
                name: RelayName(random_id()?),
                ..Content::default()
            },
        };
        let path = directory.path().join(FILE_NAME);
        content
            .migrate(config)
            .and_then(|()| content.check())
            .context(DAMAGED)
            .with_context(|| path.display().to_string())?;
        if content.cluster.is_none() && !content.volumes.is_empty() && !config.has_etcd() {
            content.cluster = Some(ClusterId(random_id()?));
        }
        let names = content.volumes.values().map(|line| &line.entry.record.name);
        let names: std::collections::BTreeSet<_> =
            names.chain(config.volumes.iter().map(|volume| &volume.name)).collect();
        content.configs.retain(|name, _| names.contains(name));

        // A power loss may have taken or garbled it.
        let unsynced = std::fs::read(directory.path().join(UNSYNCED_FILE_NAME)).unwrap_or_default();
        let later: BTreeMap<VolumeId, Vec<StoredFloor>> =
            serde_json::from_slice(&unsynced).unwrap_or_default();
        for (id, line) in &mut content.volumes {
            line.notes.raise_applied(later.get(id).map_or(&[], Vec::as_slice));
        }
        Ok(Self {
            directory,
            content: content.into(),
            has_changed: Cell::new(true),
            has_news: Cell::new(false),
            has_new_floors: Cell::new(false),
            save_due: Notify::new(),
            next_save: Cell::new(None),
            written: Mutex::default(),
        })
    }

    /// The catalogue to start with. A volume that a config has made, and that only this file has, is
    /// left out while the config does not list it.
    pub(super) fn catalog(&self, config: &Config) -> Catalog {
        let (content, mut catalog) = (self.content.borrow(), Catalog::default());
        catalog.cluster = content.cluster;
        for Line { entry, .. } in content.volumes.values() {
            let is_shared = config.has_etcd() && entry.generation.is_some();
            let is_listed = || config.volumes.iter().any(|volume| volume.name == entry.record.name);
            if is_shared
                || entry.record.origin == Origin::Command
                || !entry.record.is_active()
                || is_listed()
            {
                catalog.set(entry.clone());
            }
        }
        catalog
    }

    pub(super) fn name(&self) -> RelayName {
        self.content.borrow().name
    }

    /// The change is durable after the next save, which comes soon.
    fn change(&self, change: impl FnOnce(&mut Content)) {
        change(&mut self.content.borrow_mut());
        self.has_changed.set(true);
        self.has_news.set(true);
        self.save_due.notify_one();
    }

    pub(super) fn entry(&self, id: VolumeId) -> Option<Entry> {
        Some(self.content.borrow().volumes.get(&id)?.entry.clone())
    }

    /// Stores a volume's entry. With `None`, all that is known of the volume is dropped.
    pub(super) fn set_entry(&self, id: VolumeId, entry: Option<Entry>) {
        self.change(|content| match (content.volumes.get_mut(&id), entry) {
            (_, None) => _ = content.volumes.remove(&id),
            (None, Some(entry)) => {
                _ = content
                    .volumes
                    .insert(id, Line { entry, last_served: Epoch(0), notes: Notes::default() })
            }
            (Some(line), Some(entry)) => {
                if line.entry.record.rollbacks_accepted != entry.record.rollbacks_accepted {
                    line.notes.forget_floors();
                }
                line.entry = entry;
            }
        });
    }

    /// Copies what the catalogue says of these volumes, and of the cluster.
    pub(super) fn follow(&self, catalog: &Catalog, ids: &[VolumeId]) {
        ids.iter().for_each(|&id| self.set_entry(id, catalog.entry(id).cloned()));
        catalog.cluster.into_iter().for_each(|cluster| self.set_cluster(cluster));
    }

    pub(super) fn set_cluster(&self, cluster: ClusterId) {
        if self.content.borrow().cluster != Some(cluster) {
            self.change(|content| content.cluster = Some(cluster));
        }
    }

    pub(super) fn applied(&self, name: &VolumeName) -> Option<AppliedConfig> {
        self.content.borrow().configs.get(name).cloned()
    }

    pub(super) fn set_applied(&self, name: &VolumeName, config: AppliedConfig) {
        self.change(|content| _ = content.configs.insert(name.clone(), config));
    }

    pub(super) fn has_applied_config(&self) -> bool {
        self.content.borrow().has_applied_config
    }

    pub(super) fn note_config_applied(&self) {
        self.change(|content| content.has_applied_config = true);
    }

    pub(super) fn last_served(&self, id: VolumeId) -> Epoch {
        self.content.borrow().volumes.get(&id).map_or(Epoch(0), |line| line.last_served)
    }

    pub(super) fn set_last_served(&self, id: VolumeId, epoch: Epoch) {
        self.change(|content| {
            content.volumes.get_mut(&id).into_iter().for_each(|line| line.last_served = epoch)
        });
    }

    pub(super) fn notes(&self, id: VolumeId) -> Notes {
        self.content.borrow().volumes.get(&id).map(|line| line.notes.clone()).unwrap_or_default()
    }

    /// The notes are saved once `save_news` has succeeded. `change` must not use this file.
    pub(super) fn change_notes(&self, id: VolumeId, change: impl FnOnce(&mut Notes)) {
        let mut content = self.content.borrow_mut();
        let Some(Line { notes, .. }) = content.volumes.get_mut(&id) else { return };
        let before = notes.clone();
        change(notes);
        if *notes != before {
            self.has_changed.set(true);
            if notes.is_durably_equal(&before) { &self.has_new_floors } else { &self.has_news }
                .set(true);
        }
    }

    /// Saves what has changed, and syncs unless only unflushed writes have moved the floors.
    pub(super) async fn save_news(self: &Rc<Self>) -> Result<()> {
        if self.has_news.take() {
            self.save().await.inspect_err(|_| self.has_news.set(true))?;
        } else if self.has_new_floors.get() {
            let (directory, text) = (self.directory.clone(), self.floors_as_json()?);
            let path = directory.path().join(UNSYNCED_FILE_NAME);
            off_thread(move || directory.replace_unsynced(&path, &text)).await?;
            self.has_new_floors.set(false);
        }
        Ok(())
    }

    fn floors_as_json(&self) -> Result<Vec<u8>> {
        let content = self.content.borrow();
        let floors = content.volumes.iter().map(|(id, line)| (id, line.notes.stored_floors()));
        Ok(serde_json::to_vec(&floors.collect::<BTreeMap<_, _>>())?)
    }

    /// Makes the content durable. Volumes that change together share a write.
    pub(super) async fn save(self: &Rc<Self>) -> Result<()> {
        let file = self.clone();
        // A caller that is cancelled must not let a later write overtake this one.
        let saving = tokio::task::spawn_local(async move {
            let mut written = file.written.lock().await;
            // `written` is empty after a failure.
            if !file.has_changed.get() && !written.is_empty() {
                return Ok(());
            }
            if let Some(due) = file.next_save.get().filter(|&due| due > Instant::now()) {
                tokio::time::sleep_until(due).await;
            }
            let began = Instant::now();
            file.has_changed.set(false);
            let text = serde_json::to_string_pretty(&*file.content.borrow())? + "\n";
            file.next_save.set(Some(began + (began.elapsed() * SAVE_SPACING).min(SAVE_PAUSE_MAX)));
            if std::mem::take(&mut *written) != text {
                let (directory, text) = (file.directory.clone(), text.clone());
                let path = directory.path().join(FILE_NAME);
                off_thread(move || directory.install(&path, text.as_bytes(), true)).await?;
            }
            *written = text;
            Ok(())
        });
        saving.await?
    }
}

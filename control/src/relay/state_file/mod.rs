//! What a relay remembers between runs, in `relay.json`. Without etcd, this file is the catalogue's
//! store. With etcd it is a cache of that, from which an empty etcd is filled again.
//! With many volumes, a save adds only what has changed to a [journal] beside it.

mod content;
mod journal;
mod writer;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use tercet_protocol::{ClusterId, Epoch, RelayName, VolumeId};
use tercet_store::Directory;
use tokio::sync::{Mutex, Notify};

use super::notes::{News, Notes, StoredFloor};
use crate::catalog::{AppliedConfig, Catalog, Entry, Origin};
use crate::config::{Config, VolumeName};
use crate::support::{off_thread, random_id};
pub use content::known_replica_count;
pub(crate) use content::known_replicas;
use content::{Changed, Content, Line};
use writer::Writer;

const FILE_NAME: &str = "relay.json";
/// Has the floors that only unflushed writes have moved since the last save. It is never synced, since
/// that would empty the cache of a disk that replicas may share, twice a second, for writes that need
/// not outlast the power.
const UNSYNCED_FILE_NAME: &str = ".floors";
const DAMAGED: &str = "it is damaged or tercet did not create it, and it will not be overwritten";

fn read_if_present(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        bytes => bytes.map(Some),
    }
}

pub(crate) struct StateFile {
    directory: Arc<Directory>,
    content: RefCell<Content>,
    changed: RefCell<Changed>,
    /// The content has changed since the last save began.
    has_changed: Cell<bool>,
    /// The content has a change that `save_news` must make durable.
    has_news: Cell<bool>,
    /// Only unflushed writes have moved a floor, and `save_news` has yet to succeed.
    has_new_floors: Cell<bool>,
    /// There is news that should not wait for the next periodic save.
    pub(super) save_due: Notify,
    writer: Mutex<Writer>,
}

impl StateFile {
    pub(crate) fn open(directory: Arc<Directory>, config: &Config) -> Result<Self> {
        let (content, journal) = Content::read(directory.path())?;
        let mut content = match content {
            Some(content) => content,
            None => Content::new(RelayName(random_id()?)),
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
        let names: BTreeSet<_> =
            names.chain(config.volumes.iter().map(|volume| &volume.name)).collect();
        content.configs.retain(|name, _| names.contains(name));

        // A power loss may have taken or garbled it.
        let unsynced = std::fs::read(directory.path().join(UNSYNCED_FILE_NAME)).unwrap_or_default();
        let later: BTreeMap<VolumeId, Vec<StoredFloor>> =
            serde_json::from_slice(&unsynced).unwrap_or_default();
        let mut changed = Changed::default();
        for (id, floors) in later {
            if let Some(line) = content.volumes.get_mut(&id) {
                line.notes.raise_applied(&floors);
                changed.volumes.insert(id);
            }
        }
        Ok(Self {
            writer: Writer::new(directory.clone(), journal, content.journal.is_some()).into(),
            directory,
            content: content.into(),
            changed: changed.into(),
            has_changed: Cell::new(true),
            has_news: Cell::new(false),
            has_new_floors: Cell::new(false),
            save_due: Notify::new(),
        })
    }

    /// The catalogue to start with. A volume that a config has made, and that only this file has, is
    /// left out while the config does not list it.
    pub(super) fn catalog(&self, config: &Config) -> Catalog {
        let (content, mut catalog) = (self.content.borrow(), Catalog::default());
        catalog.cluster = content.cluster;
        let listed: BTreeSet<_> = config.volumes.iter().map(|volume| &volume.name).collect();
        for Line { entry, .. } in content.volumes.values() {
            let is_shared = config.has_etcd() && entry.generation.is_some();
            if is_shared
                || entry.record.origin == Origin::Command
                || !entry.record.is_active()
                || listed.contains(&entry.record.name)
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
        if self.entry(id) == entry {
            return;
        }
        self.changed.borrow_mut().volumes.insert(id);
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
        self.changed.borrow_mut().configs.insert(name.clone());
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
        self.changed.borrow_mut().volumes.insert(id);
        self.change(|content| {
            content.volumes.get_mut(&id).into_iter().for_each(|line| line.last_served = epoch)
        });
    }

    pub(super) fn notes(&self, id: VolumeId) -> Notes {
        self.content.borrow().volumes.get(&id).map(|line| line.notes.clone()).unwrap_or_default()
    }

    /// The notes are saved once `save_news` has succeeded. `change` must not use this file.
    pub(super) fn change_notes(&self, id: VolumeId, change: impl FnOnce(&mut Notes)) {
        self.update_notes(id, |notes| {
            let before = notes.clone();
            change(notes);
            if *notes == before { News::None } else { News::Durable }
        });
    }

    /// As `change_notes`, for a caller that says itself what it has changed.
    pub(super) fn update_notes(&self, id: VolumeId, update: impl FnOnce(&mut Notes) -> News) {
        let mut content = self.content.borrow_mut();
        match content.volumes.get_mut(&id).map_or(News::None, |line| update(&mut line.notes)) {
            News::None => return,
            News::Unflushed => self.has_new_floors.set(true),
            News::Durable => self.has_news.set(true),
        }
        self.has_changed.set(true);
        self.changed.borrow_mut().volumes.insert(id);
    }

    /// Saves what has changed, and syncs unless only unflushed writes have moved the floors.
    pub(super) async fn save_news(self: &Rc<Self>) -> Result<()> {
        if self.has_news.take() {
            self.save().await.inspect_err(|_| self.has_news.set(true))
        } else if self.has_new_floors.take() {
            self.save_floors().await.inspect_err(|_| self.has_new_floors.set(true))
        } else {
            Ok(())
        }
    }

    async fn save_floors(&self) -> Result<()> {
        // The file must not drop the floors that a save under way may yet fail to store.
        let _writer = self.writer.lock().await;
        let (directory, text) = (self.directory.clone(), self.floors_as_json()?);
        let path = directory.path().join(UNSYNCED_FILE_NAME);
        Ok(off_thread(move || directory.replace_unsynced(&path, &text)).await?)
    }

    fn floors_as_json(&self) -> Result<Vec<u8>> {
        let (content, changed) = (self.content.borrow(), self.changed.borrow());
        let floors = |id| Some((id, content.volumes.get(id)?.notes.stored_floors()));
        let floors: BTreeMap<_, _> = changed.volumes.iter().filter_map(floors).collect();
        Ok(serde_json::to_vec(&floors)?)
    }

    /// Makes the content durable. Volumes that change together share a write.
    pub(super) async fn save(self: &Rc<Self>) -> Result<()> {
        let file = self.clone();
        // A caller that is cancelled must not let a later write overtake this one.
        let saving = tokio::task::spawn_local(async move {
            let mut writer = file.writer.lock().await;
            if !file.has_changed.get() {
                return Ok(());
            }
            writer.pause().await;
            file.has_changed.set(false);
            let mut changed = file.changed.take();
            writer.save(&file.content, &changed).await.inspect_err(|_| {
                let mut later = file.changed.borrow_mut();
                later.configs.append(&mut changed.configs);
                later.volumes.append(&mut changed.volumes);
                file.has_changed.set(true);
            })
        });
        saving.await?
    }

    /// Saves the content as the process stops, and leaves all of it in the one file.
    pub(super) async fn save_whole(self: &Rc<Self>) -> Result<()> {
        self.save().await?;
        let file = self.clone();
        let folding = async move { file.writer.lock().await.end_journal(&file.content).await };
        tokio::task::spawn_local(folding).await?
    }
}

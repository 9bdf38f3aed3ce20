//! What a relay remembers between runs, in `relay.json`. It keeps a relay from creating a volume
//! twice and from outbidding its successor, and shows when a replica has gone back in time.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tercet_protocol::{Epoch, RelayName};
use tercet_store::Directory;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::config::{ReplicaAddress, VolumeConfig, VolumeName};
use crate::known::Known;
use crate::node::{off_thread, random_id};
use crate::notes::{Notes, StoredFloor};

const FILE_NAME: &str = "relay.json";
/// Has the floors while only unflushed writes move them. It is never synced, since that would empty
/// the cache of a disk that replicas may share, twice a second, for writes that need not outlast the power.
const UNSYNCED_FILE_NAME: &str = ".floors";
const FORMAT_VERSION: u32 = 1;
/// A save spells out every volume, so saves get only one part in this many of the thread's time.
const SAVE_SPACING: u32 = 8;
/// A save may seem long only because the thread had lost its CPU.
const SAVE_PAUSE_MAX: Duration = Duration::from_millis(100);

#[derive(Debug, Default, Serialize, Deserialize)]
struct Line {
    known: Known,
    last_served: Epoch,
    #[serde(default)]
    notes: Notes,
}

impl Line {
    fn set(&mut self, known: Known) {
        let id = |known: &Known| known.identity.map(|identity| identity.id);
        if id(&self.known) != id(&known) {
            *self = Self::default();
        } else if self.known.rollbacks_accepted != known.rollbacks_accepted {
            self.notes.forget_floors();
        }
        self.known = known;
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Content {
    tercet_relay: u32,
    name: RelayName,
    volumes: BTreeMap<VolumeName, Line>,
}

impl Content {
    fn read(dir: &Path) -> Result<Option<Self>> {
        /// The one field that every version has.
        #[derive(Deserialize)]
        struct Versioned {
            tercet_relay: u32,
        }

        let path = dir.join(FILE_NAME);
        let read = || {
            let bytes = match std::fs::read(&path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound && !path.is_symlink() => {
                    return Ok(None);
                }
                bytes => bytes?,
            };
            let unknown =
                "it is damaged or tercet did not create it, and it will not be overwritten";
            let Versioned { tercet_relay: version } =
                serde_json::from_slice(&bytes).context(unknown)?;
            ensure!(
                version == FORMAT_VERSION,
                "it has format version {version}, and this tercet knows only {FORMAT_VERSION}"
            );
            serde_json::from_slice(&bytes).context(unknown)
        };
        read().with_context(|| path.display().to_string())
    }
}

/// How many replicas the volume was first given, if the relay's directory knows it.
pub fn known_replica_count(dir: &Path, volume: &VolumeName) -> Option<usize> {
    Some(Content::read(dir).ok()??.volumes.get(volume)?.known.identity?.replica_count)
}

/// As the relay in `dir` last knew them.
pub(crate) fn known_replicas(
    dir: &Path,
    volume: &VolumeName,
    configured: Option<&VolumeConfig>,
) -> Vec<ReplicaAddress> {
    let line =
        Content::read(dir).ok().flatten().and_then(|mut content| content.volumes.remove(volume));
    line.unwrap_or_default()
        .known
        .config(configured)
        .map(|config| config.replicas)
        .unwrap_or_default()
}

pub(crate) struct Ledger {
    pub name: RelayName,
    directory: Arc<Directory>,
    content: RefCell<Content>,
    /// Since the last save began.
    has_changed: Cell<bool>,
    /// They have changed, and `save_notes` has yet to succeed.
    has_new_notes: Cell<bool>,
    /// Only unflushed writes have moved a floor, and `save_notes` has yet to succeed.
    has_new_floors: Cell<bool>,
    next_save: Cell<Option<Instant>>,
    /// What the file is known to hold.
    written: Mutex<String>,
}

impl Ledger {
    pub(crate) fn open(directory: Arc<Directory>) -> Result<Self> {
        let mut content = match Content::read(directory.path())? {
            Some(content) => content,
            None => Content {
                tercet_relay: FORMAT_VERSION,
                name: RelayName(random_id()?),
                volumes: BTreeMap::new(),
            },
        };
        // A power loss may have taken or garbled it.
        let unsynced = std::fs::read(directory.path().join(UNSYNCED_FILE_NAME)).unwrap_or_default();
        let later: BTreeMap<VolumeName, Vec<StoredFloor>> =
            serde_json::from_slice(&unsynced).unwrap_or_default();
        for (volume, line) in &mut content.volumes {
            line.notes.raise_applied(later.get(volume).map_or(&[], Vec::as_slice));
        }
        Ok(Self {
            name: content.name,
            directory,
            content: content.into(),
            has_changed: Cell::new(true),
            has_new_notes: Cell::new(false),
            has_new_floors: Cell::new(false),
            next_save: Cell::new(None),
            written: Mutex::default(),
        })
    }

    pub(crate) fn look<T>(&self, volume: &VolumeName, look: impl FnOnce(Option<&Known>) -> T) -> T {
        look(self.content.borrow().volumes.get(volume).map(|line| &line.known))
    }

    pub(crate) fn names(&self) -> Vec<VolumeName> {
        self.content.borrow().volumes.keys().cloned().collect()
    }

    pub(crate) fn last_served(&self, volume: &VolumeName) -> Epoch {
        self.content.borrow().volumes.get(volume).map_or(Epoch(0), |line| line.last_served)
    }

    /// Durable once `save` has succeeded.
    pub(crate) fn set(&self, volume: &VolumeName, known: Known) {
        self.content.borrow_mut().volumes.entry(volume.clone()).or_default().set(known);
        self.has_changed.set(true);
    }

    /// The same.
    pub(crate) fn set_last_served(&self, volume: &VolumeName, epoch: Epoch) {
        self.content.borrow_mut().volumes.entry(volume.clone()).or_default().last_served = epoch;
        self.has_changed.set(true);
    }

    pub(crate) fn notes(&self, volume: &VolumeName) -> Notes {
        self.content.borrow().volumes.get(volume).map(|line| line.notes.clone()).unwrap_or_default()
    }

    /// Saved once `save_notes` has succeeded. `change` must not use the ledger.
    pub(crate) fn change_notes(&self, volume: &VolumeName, change: impl FnOnce(&mut Notes)) {
        let mut content = self.content.borrow_mut();
        let Some(Line { notes, .. }) = content.volumes.get_mut(volume) else { return };
        let before = notes.clone();
        change(notes);
        if *notes != before {
            self.has_changed.set(true);
            if notes.is_durably_equal(&before) {
                &self.has_new_floors
            } else {
                &self.has_new_notes
            }
            .set(true);
        }
    }

    /// Does nothing unless they have changed.
    pub(crate) async fn save_notes(self: &Rc<Self>) -> Result<()> {
        if self.has_new_notes.get() {
            self.save().await?;
            self.has_new_notes.set(self.has_changed.get());
        } else if self.has_new_floors.get() {
            let (directory, text) = (self.directory.clone(), self.floors_as_json()?);
            let path = directory.path().join(UNSYNCED_FILE_NAME);
            off_thread(move || directory.replace_unsynced(&path, &text)).await?;
        }
        self.has_new_floors.set(false);
        Ok(())
    }

    fn floors_as_json(&self) -> Result<Vec<u8>> {
        let content = self.content.borrow();
        let floors =
            content.volumes.iter().map(|(volume, line)| (volume, line.notes.stored_floors()));
        Ok(serde_json::to_vec(&floors.collect::<BTreeMap<_, _>>())?)
    }

    /// Volumes that change together share a write.
    pub(crate) async fn save(self: &Rc<Self>) -> Result<()> {
        let ledger = self.clone();
        // A caller that is cancelled must not let a later write overtake this one.
        let saving = tokio::task::spawn_local(async move {
            let mut written = ledger.written.lock().await;
            // It is empty after a failure.
            if !ledger.has_changed.get() && !written.is_empty() {
                return Ok(());
            }
            if let Some(due) = ledger.next_save.get().filter(|&due| due > Instant::now()) {
                tokio::time::sleep_until(due).await;
            }
            let began = Instant::now();
            ledger.has_changed.set(false);
            let text = serde_json::to_string_pretty(&*ledger.content.borrow())? + "\n";
            ledger
                .next_save
                .set(Some(began + (began.elapsed() * SAVE_SPACING).min(SAVE_PAUSE_MAX)));
            if std::mem::take(&mut *written) != text {
                let (directory, text) = (ledger.directory.clone(), text.clone());
                let path = directory.path().join(FILE_NAME);
                off_thread(move || directory.install(&path, text.as_bytes(), true)).await?;
            }
            *written = text;
            Ok(())
        });
        saving.await?
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};
    use tercet_protocol::VolumeId;

    use super::*;
    use crate::greeting::Identity;

    #[test]
    fn floors_end_with_their_volume_and_with_an_accepted_rollback() {
        let known = |id, size_bytes, rollbacks_accepted| {
            let identity = Some(Identity { id: VolumeId([id; 16]), size_bytes, replica_count: 1 });
            Known { identity, rollbacks_accepted, ..Known::default() }
        };
        let left_after = |next| {
            let floor = json!({"replica": "07".repeat(16), "epoch": 3, "durable": 1, "applied": 2});
            let notes = from_value(json!({"floors": [floor], "damaged_chunks": [0]})).unwrap();
            let mut line = Line { known: known(1, 512, 0), last_served: Epoch(3), notes };
            line.set(next);
            (line.notes.floors().len(), line.notes.damaged_chunks.len(), line.last_served.0)
        };
        assert_eq!(left_after(known(1, 1024, 0)), (1, 1, 3));
        assert_eq!(left_after(known(1, 512, 1)), (0, 1, 3));
        assert_eq!(left_after(known(2, 512, 0)), (0, 0, 0));
    }
}

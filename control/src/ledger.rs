//! What a relay remembers between runs, in `relay.json`. The data is safe without it; it keeps a
//! relay from creating a volume twice and from outbidding its successor.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tercet_protocol::{Epoch, RelayName};
use tercet_store::Directory;
use tokio::sync::Mutex;

use crate::config::VolumeName;
use crate::greeting::Identity;
use crate::node::{off_thread, random_id};

const FILE_NAME: &str = "relay.json";
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Known {
    #[serde(flatten)]
    pub identity: Identity,
    pub last_served: Epoch,
}

#[derive(Debug, Serialize, Deserialize)]
struct Content {
    tercet_relay: u32,
    name: RelayName,
    volumes: BTreeMap<VolumeName, Known>,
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

/// How many replicas the volume has, if the relay's directory knows it.
pub fn known_replica_count(dir: &Path, volume: &VolumeName) -> Option<usize> {
    Some(Content::read(dir).ok()??.volumes.get(volume)?.identity.replica_count)
}

pub(crate) struct Ledger {
    pub name: RelayName,
    directory: Arc<Directory>,
    content: Mutex<Content>,
}

impl Ledger {
    pub(crate) fn open(directory: Arc<Directory>) -> Result<Self> {
        let content = match Content::read(directory.path())? {
            Some(content) => content,
            None => Content {
                tercet_relay: FORMAT_VERSION,
                name: RelayName(random_id()?),
                volumes: BTreeMap::new(),
            },
        };
        Ok(Self { name: content.name, directory, content: Mutex::new(content) })
    }

    pub(crate) async fn get(&self, volume: &VolumeName) -> Option<Known> {
        self.content.lock().await.volumes.get(volume).copied()
    }

    /// Durable when it returns.
    pub(crate) async fn set(&self, volume: &VolumeName, known: Known) -> Result<()> {
        let mut content = self.content.lock().await;
        content.volumes.insert(volume.clone(), known);
        let text = serde_json::to_string_pretty(&*content)? + "\n";
        let directory = self.directory.clone();
        Ok(off_thread(move || {
            directory.install(&directory.path().join(FILE_NAME), text.as_bytes(), true)
        })
        .await?)
    }
}

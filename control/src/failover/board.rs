//! The keys of one cluster in etcd, and this relay's copy of them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tercet_protocol::RunId;

use crate::config::VolumeName;
use crate::known::Known;

const FORMAT_VERSION: u32 = 1;

/// `relays/RUN`, under that relay's lease.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Relay {
    pub run: RunId,
    pub name: String,
    pub lease: i64,
}

/// `owners/VOLUME`, under its relay's lease.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Owner {
    pub relay: RunId,
    pub service: Service,
    /// The relay is asked to finish, and to pass the key on to this one.
    pub successor: Option<RunId>,
    /// Of the key's last change, which the next must name.
    #[serde(skip)]
    pub revision: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Service {
    Serving,
    Waiting,
    /// It cannot start, or reach a majority. A relay that does reach one may take the key.
    Stranded,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    tercet: u32,
    value: T,
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { tercet: FORMAT_VERSION, value }).expect("plain data")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let unknown = "it is damaged, or tercet did not write it";
    let Versioned::<serde_json::Value> { tercet, value } =
        serde_json::from_slice(bytes).context(unknown)?;
    ensure!(
        tercet == FORMAT_VERSION,
        "it has format version {tercet}, and this tercet knows only {FORMAT_VERSION}"
    );
    serde_json::from_value(value).context(unknown)
}

#[derive(Default)]
pub(crate) struct Board {
    pub(super) revision: i64,
    /// By the ends of their keys.
    pub(super) relays: BTreeMap<String, Relay>,
    pub(super) owners: BTreeMap<VolumeName, Owner>,
    /// `volumes/VOLUME`: the catalogue.
    pub volumes: BTreeMap<VolumeName, Known>,
    /// Keys that cannot be read. They are never overwritten, and their volumes are left as they are.
    pub(super) unreadable: BTreeSet<String>,
}

impl Board {
    /// `key` lacks the prefix. Without a value it has been deleted.
    pub(super) fn apply(&mut self, key: &str, value: Option<&[u8]>, revision: i64) -> Result<()> {
        fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
            match value {
                Some(value) => map.insert(key, value),
                None => map.remove(&key),
            };
        }

        self.revision = self.revision.max(revision);
        self.unreadable.insert(key.into());
        let name = |name: &str| name.parse::<VolumeName>().map_err(anyhow::Error::msg);
        match key.split_once('/') {
            _ if value.is_none()
                && key.split_once('/').is_none_or(|(_, end)| name(end).is_err()) => {}
            Some(("relays", run)) => {
                set(&mut self.relays, run.into(), value.map(decode).transpose()?)
            }
            Some(("owners", volume)) => {
                let owner = value.map(decode).transpose()?.map(|owner| Owner { revision, ..owner });
                set(&mut self.owners, name(volume)?, owner);
            }
            Some(("volumes", volume)) => {
                let (name, known) = (name(volume)?, value.map(decode::<Known>).transpose()?);
                let settings = known.as_ref().and_then(|known| known.settings.as_ref());
                ensure!(
                    settings.is_none_or(|settings| settings.name == name),
                    "it describes another volume"
                );
                ensure!(
                    known.as_ref().is_none_or(|known| known.version < 1 << 62),
                    "its version is not plausible"
                );
                set(&mut self.volumes, name, known);
            }
            _ => {}
        }
        self.unreadable.remove(key);
        Ok(())
    }

    pub(super) fn can_read(&self, volume: &VolumeName) -> bool {
        self.unreadable.is_empty()
            || ["owners", "volumes"]
                .iter()
                .all(|kind| !self.unreadable.contains(&format!("{kind}/{volume}")))
    }

    pub(super) fn relay(&self, run: RunId) -> Option<&Relay> {
        self.relays.get(&run.to_string())
    }

    pub(super) fn name_of(&self, run: RunId) -> String {
        self.relay(run).map_or_else(|| run.to_string(), |relay| relay.name.clone())
    }

    /// How many volumes each relay has or is being handed. Every relay sees them in the same order.
    pub(super) fn loads(&self) -> Vec<(usize, RunId)> {
        let load = |run| {
            self.owners
                .values()
                .filter(|owner| owner.successor.unwrap_or(owner.relay) == run)
                .count()
        };
        self.relays.values().map(|relay| (load(relay.run), relay.run)).collect()
    }
}

//! What `relay.json` holds, and how it is read together with its journal.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tercet_protocol::{ClusterId, Epoch, RelayName, VolumeId};

use super::journal::{JOURNAL_NAME, Journal};
use super::{DAMAGED, FILE_NAME, read_if_present};
use crate::catalog::{AppliedConfig, Entry, Generation, version_1};
use crate::config::{Config, ReplicaAddress, VolumeName};
use crate::relay::notes::Notes;
use crate::support::unix_ms;

const FORMAT_VERSION: u32 = 2;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Line {
    #[serde(flatten)]
    pub entry: Entry,
    /// The last epoch in which this relay served the volume, kept so that it never outbids a successor.
    pub last_served: Epoch,
    #[serde(default)]
    pub notes: Notes,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Content {
    tercet_relay: u32,
    /// The number of the journal that has the later changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub journal: Option<u64>,
    pub name: RelayName,
    pub cluster: Option<ClusterId>,
    /// False until a start has taken in its whole config.
    pub has_applied_config: bool,
    /// Each volume's config, as the last start that listed it had it.
    pub configs: BTreeMap<VolumeName, AppliedConfig>,
    pub volumes: BTreeMap<VolumeId, Line>,
    /// Volumes in format 1. One that only a config describes stays here until a config lists it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    unmigrated: BTreeMap<VolumeName, Value>,
}

/// The parts of the content that have changed since the last save began.
#[derive(Debug, Default)]
pub(super) struct Changed {
    pub configs: BTreeSet<VolumeName>,
    pub volumes: BTreeSet<VolumeId>,
}

/// One save, as the journal has it. A volume that has been dropped has no line.
#[derive(Serialize, Deserialize)]
struct Change<Config, Line> {
    cluster: Option<ClusterId>,
    has_applied_config: bool,
    configs: BTreeMap<VolumeName, Config>,
    volumes: BTreeMap<VolumeId, Option<Line>>,
}

#[derive(Deserialize)]
struct OldLine {
    known: version_1::Volume,
    last_served: Epoch,
}

impl Content {
    pub(super) fn new(name: RelayName) -> Self {
        Self { tercet_relay: FORMAT_VERSION, name, ..Self::default() }
    }

    /// Also returns the number of the journal that lies in `dir`, or 0.
    pub(super) fn read(dir: &Path) -> Result<(Option<Self>, u64)> {
        // The journal comes first, since a relay that is running replaces it second.
        let path = dir.join(JOURNAL_NAME);
        let at_journal = || path.display().to_string();
        let bytes = read_if_present(&path).with_context(at_journal)?;
        let journal = bytes.as_deref().map(Journal::parse).transpose();
        let journal = journal.context(DAMAGED).with_context(at_journal)?;
        let number = journal.as_ref().map_or(0, |journal| journal.number);
        let mut content = Self::read_file(dir)?;
        if let Some(content) = &mut content {
            content.replay(journal).with_context(at_journal)?;
        }
        let named = content.as_ref().and_then(|content| content.journal);
        Ok((content, number.max(named.unwrap_or(0))))
    }

    fn replay(&mut self, journal: Option<Journal<'_>>) -> Result<()> {
        let Some(wanted) = self.journal else { return Ok(()) };
        let Some(journal) = journal else {
            bail!(
                "it is missing, though {FILE_NAME} says that it has the latest changes; put it back"
            );
        };
        ensure!(journal.number <= wanted, "it belongs with a later {FILE_NAME}; put that back");
        // An earlier one is left by a crash just after the file had taken it in.
        if journal.number == wanted {
            for record in journal.records().context(DAMAGED)? {
                self.apply(serde_json::from_slice(record).context(DAMAGED)?);
            }
        }
        Ok(())
    }

    fn apply(&mut self, change: Change<AppliedConfig, Line>) {
        (self.cluster, self.has_applied_config) = (change.cluster, change.has_applied_config);
        self.configs.extend(change.configs);
        for (id, line) in change.volumes {
            match line {
                Some(line) => self.volumes.insert(id, line),
                None => self.volumes.remove(&id),
            };
        }
    }

    /// The journal's record of these parts.
    pub(super) fn record_of(&self, Changed { configs, volumes }: &Changed) -> Result<Vec<u8>> {
        let config = |name: &VolumeName| Some((name.clone(), self.configs.get(name)?));
        Ok(serde_json::to_vec(&Change {
            cluster: self.cluster,
            has_applied_config: self.has_applied_config,
            configs: configs.iter().filter_map(config).collect(),
            volumes: volumes.iter().map(|&id| (id, self.volumes.get(&id))).collect(),
        })?)
    }

    /// The whole file, which names the journal that is to follow it.
    pub(super) fn text_before(&mut self, journal: Option<u64>) -> Result<String> {
        self.journal = journal;
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    fn read_file(dir: &Path) -> Result<Option<Self>> {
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
            let Some(bytes) = read_if_present(&path)? else { return Ok(None) };
            let content = match serde_json::from_slice::<Versioned>(&bytes)
                .context(DAMAGED)?
                .tercet_relay
            {
                FORMAT_VERSION => serde_json::from_slice(&bytes).context(DAMAGED)?,
                1 => {
                    let Version1 { name, volumes: unmigrated } =
                        serde_json::from_slice(&bytes).context(DAMAGED)?;
                    Self { unmigrated, ..Self::new(name) }
                }
                version => bail!(
                    "it has format version {version}, and this tercet knows only 1 and {FORMAT_VERSION}"
                ),
            };
            Ok(Some(content))
        };
        read().with_context(|| path.display().to_string())
    }

    pub(super) fn migrate(&mut self, config: &Config) -> Result<()> {
        let listed: BTreeMap<_, _> = config.volumes.iter().map(|it| (&it.name, it)).collect();
        for (name, stored) in std::mem::take(&mut self.unmigrated) {
            let OldLine { known, last_served } = OldLine::deserialize(&stored)?;
            let mut configured = listed.get(&name).copied();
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

    pub(super) fn check(&self) -> Result<()> {
        self.volumes.iter().try_for_each(|(id, Line { entry, .. })| {
            ensure!(entry.record.id == *id, "volume {id} has another volume's record");
            entry.record.check()
        })
    }
}

/// How many replicas the config of the last start in `dir` gave this volume.
pub fn known_replica_count(dir: &Path, volume: &VolumeName) -> Option<usize> {
    let content = Content::read(dir).ok()?.0?;
    let old = || {
        Some(content.unmigrated.get(volume)?["known"]["identity"]["replica_count"].as_u64()?
            as usize)
    };
    content.configs.get(volume).map(|config| config.replicas.len()).or_else(old)
}

/// The addresses of each volume's replicas, as the relay in `dir` last knew them.
pub(crate) fn known_replicas(dir: &Path) -> BTreeMap<VolumeName, Vec<ReplicaAddress>> {
    let lines =
        Content::read(dir).ok().and_then(|read| read.0).unwrap_or_default().volumes.into_values();
    let records = lines.map(|line| line.entry.record).filter(|record| !record.is_gone());
    records.map(|record| (record.name.clone(), record.addresses().cloned().collect())).collect()
}

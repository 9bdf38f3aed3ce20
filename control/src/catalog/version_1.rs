//! Reads a volume as format 1 of `relay.json` and of etcd's keys has it.

use std::collections::BTreeMap;

use serde::Deserialize;
use tercet_protocol::ReplicaId;

use super::{AppliedConfig, Origin, Phase, Settings, VolumeRecord};
use crate::config::{Durability, ReplicaAddress, VolumeConfig, VolumeName};
use crate::rpc::Identity;

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Volume {
    /// The time of its last change in etcd, or a small number.
    version: u64,
    /// `None` if it was never created, and so has no data.
    identity: Option<Identity>,
    /// `None` if only a config describes it.
    settings: Option<StoredSettings>,
    is_commanded: bool,
    edits: Edits,
    /// The replicas that still have a copy of a deleted volume.
    deleted: Option<Vec<ReplicaAddress>>,
}

#[derive(Clone, Debug, Deserialize)]
struct StoredSettings {
    replicas: Vec<ReplicaAddress>,
    #[serde(flatten)]
    rest: Settings,
}

/// What commands had done to the list of replicas that the volume began with.
#[derive(Clone, Debug, Deserialize)]
struct Edits {
    added: Vec<ReplicaAddress>,
    removed: Vec<ReplicaAddress>,
    ids: BTreeMap<String, ReplicaId>,
    joining: Option<ReplicaAddress>,
    leaving: Option<ReplicaId>,
}

impl Volume {
    /// Whether it was created or deleted, so that a config must not create it.
    pub(crate) fn has_existed(&self) -> bool {
        self.identity.is_some() || self.deleted.is_some()
    }

    /// Whether it exists, and its replicas and settings are known only to a config.
    pub(crate) fn needs_config(&self) -> bool {
        self.identity.is_some() && self.settings.is_none() && self.deleted.is_none()
    }

    /// Whether etcd has had it, which gave it the time as its version.
    pub(crate) fn was_in_etcd(&self) -> bool {
        self.version > 2
    }

    /// What to take for this config's previous state, if etcd has the volume. Relays may disagree, so
    /// each then applies only the keys that its config sets, whichever relay starts first.
    pub(crate) fn previous_config(&self, config: &VolumeConfig) -> Option<AppliedConfig> {
        let stored = self.settings.as_ref().filter(|_| self.was_in_etcd())?;
        let mut settings = Settings::default();
        if stored.rest.durability == Durability::Always {
            settings.durability = Settings::from(config).durability;
        }
        let replicas = if self.is_commanded { &config.replicas } else { &stored.replicas };
        let replicas = replicas.iter().map(ReplicaAddress::absolute).collect();
        Some(AppliedConfig { replicas, settings })
    }

    /// The volume as a relay with this config served it. `None` if nothing of it is left to keep.
    pub(crate) fn migrate(
        self,
        name: VolumeName,
        configured: Option<&VolumeConfig>,
        now_unix_ms: u64,
    ) -> Option<VolumeRecord> {
        // Format 1 says "flush" for every volume that has not chosen `always`.
        let has_chosen_always = self
            .settings
            .as_ref()
            .is_some_and(|stored| stored.rest.durability == Durability::Always);
        let stored = self.settings.map(|stored| {
            (stored.replicas, Settings { durability: Durability::Always, ..stored.rest })
        });
        let (addresses, settings) = match (stored, configured) {
            (Some((addresses, stored)), Some(config)) if self.is_commanded => {
                let mut settings = Settings::from(config);
                if has_chosen_always {
                    settings.durability = Durability::Always;
                }
                if settings.nvme_hosts.is_empty() {
                    settings.nvme_hosts = stored.nvme_hosts;
                }
                (addresses, settings)
            }
            (_, Some(config)) => (config.replicas.clone(), config.into()),
            (Some(stored), None) => stored,
            (None, None) if self.deleted.is_some() => Default::default(),
            (None, None) => return None,
        };
        let origin = if self.is_commanded { Origin::Command } else { Origin::Config };
        let mut record = VolumeRecord::new(self.identity?, name, origin, &addresses, settings);
        // With the config's settings, it is to outrank the same version from etcd.
        record.revision = self.version.saturating_add(configured.is_some().into());
        let Edits { added, removed, ids, joining, leaving } = self.edits;
        removed.iter().for_each(|address| record.retire_address(address));
        added.iter().for_each(|address| record.add_address(address));
        for replica in &mut record.replicas {
            replica.id = ids.get(&replica.address.to_string()).copied();
        }
        (record.joining, record.leaving) = (joining, leaving);
        if let Some(holders) = self.deleted {
            // That format's deletion promised to leave the copies of former members.
            record.end(Phase::Deleted { unix_ms: now_unix_ms });
            record.spare_copies.clear();
            holders.iter().for_each(|address| record.note_spare_copy(address, false));
        }
        Some(record).filter(|record| record.is_active() || !record.spare_copies.is_empty())
    }
}

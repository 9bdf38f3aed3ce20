//! A volume's settings, as the catalogue stores them.

use serde::{Deserialize, Serialize};

use crate::config::{
    Durability, HostNqn, Iops, Network, Rate, ScrubPeriod, SnapshotCount, SnapshotPeriod, Span,
    VolumeConfig, default_recovery_grace,
};

/// Each field is the `[[volume]]` key of that name. `core` is not among them, since another relay has
/// other cores.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    pub durability: Durability,
    pub no_quorum_timeout: Option<Span>,
    pub recovery_grace: Span,
    pub repair_rate: Rate,
    pub scrub_every: ScrubPeriod,
    pub scrub_rate: Option<Rate>,
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot_every: SnapshotPeriod,
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot_keep: SnapshotCount,
    pub nvme_hosts: Vec<HostNqn>,
    #[serde(skip_serializing_if = "is_default")]
    pub allow: Vec<Network>,
    #[serde(skip_serializing_if = "is_default")]
    pub private: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub single_writer: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub iops: Option<Iops>,
    #[serde(skip_serializing_if = "is_default")]
    pub bandwidth: Option<Rate>,
    pub prefer: Option<String>,
}

impl Settings {
    /// Whether they shut the volume to the network clients that it does not name.
    pub(crate) fn is_restricted(&self) -> bool {
        self.private || !self.nvme_hosts.is_empty() || !self.allow.is_empty()
    }
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            durability: Durability::default(),
            no_quorum_timeout: None,
            recovery_grace: default_recovery_grace(),
            repair_rate: Rate::default(),
            scrub_every: ScrubPeriod::default(),
            scrub_rate: None,
            snapshot_every: SnapshotPeriod::default(),
            snapshot_keep: SnapshotCount::default(),
            nvme_hosts: Vec::new(),
            allow: Vec::new(),
            private: false,
            read_only: false,
            single_writer: false,
            iops: None,
            bandwidth: None,
            prefer: None,
        }
    }
}

impl From<&VolumeConfig> for Settings {
    fn from(config: &VolumeConfig) -> Self {
        Self {
            durability: config.durability(),
            no_quorum_timeout: config.no_quorum_timeout,
            recovery_grace: config.recovery_grace,
            repair_rate: config.repair_rate,
            scrub_every: config.scrub_every,
            scrub_rate: config.scrub_rate,
            snapshot_every: config.snapshot_every,
            snapshot_keep: config.snapshot_keep,
            nvme_hosts: config.nvme_hosts.clone(),
            allow: config.allow.clone(),
            private: config.private,
            read_only: config.read_only,
            single_writer: config.single_writer,
            iops: config.iops,
            bandwidth: config.bandwidth,
            prefer: config.prefer.clone(),
        }
    }
}

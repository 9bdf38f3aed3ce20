//! A volume's settings as `relay.json` and etcd store them. Unlike a config, they may have fields
//! that a later version wrote, and a config key can change without changing what is stored.

use serde::{Deserialize, Serialize};

use crate::config::{
    Durability, HostNqn, Rate, ReplicaAddress, ScrubPeriod, Size, Span, VolumeConfig, VolumeName,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub name: VolumeName,
    pub size: Option<Size>,
    pub replicas: Vec<ReplicaAddress>,
    pub durability: StoredDurability,
    no_quorum_timeout: Option<Span>,
    recovery_grace: Span,
    repair_rate: Rate,
    #[serde(default)]
    pub nvme_hosts: Vec<HostNqn>,
    #[serde(default)]
    scrub_every: ScrubPeriod,
    scrub_rate: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum StoredDurability {
    /// Format 1 says "flush" for every volume that has not chosen `always`.
    #[serde(alias = "flush")]
    Default,
    Always,
    ChosenFlush,
}

impl From<StoredDurability> for Option<Durability> {
    fn from(stored: StoredDurability) -> Self {
        match stored {
            StoredDurability::Default => None,
            StoredDurability::Always => Some(Durability::Always),
            StoredDurability::ChosenFlush => Some(Durability::Flush),
        }
    }
}

/// `core` is not stored, since another relay has other cores.
impl From<VolumeConfig> for Settings {
    fn from(config: VolumeConfig) -> Self {
        let VolumeConfig {
            name,
            size,
            replicas,
            core: _,
            durability,
            no_quorum_timeout,
            recovery_grace,
            repair_rate,
            scrub_every,
            scrub_rate,
            nvme_hosts,
        } = config;
        Self {
            name,
            size,
            replicas,
            durability: match durability {
                None => StoredDurability::Default,
                Some(Durability::Always) => StoredDurability::Always,
                Some(Durability::Flush) => StoredDurability::ChosenFlush,
            },
            no_quorum_timeout,
            recovery_grace,
            repair_rate,
            nvme_hosts,
            scrub_every,
            scrub_rate,
        }
    }
}

impl From<Settings> for VolumeConfig {
    fn from(settings: Settings) -> Self {
        Self {
            name: settings.name,
            size: settings.size,
            replicas: settings.replicas,
            core: None,
            durability: settings.durability.into(),
            no_quorum_timeout: settings.no_quorum_timeout,
            recovery_grace: settings.recovery_grace,
            repair_rate: settings.repair_rate,
            scrub_every: settings.scrub_every,
            scrub_rate: settings.scrub_rate,
            nvme_hosts: settings.nvme_hosts,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earlier_and_later_versions_can_be_read() {
        let stored = r#"{"name": "db", "size": 512, "replicas": ["tcp:a:1"], "core": null,
            "durability": "flush", "no_quorum_timeout": null, "recovery_grace": "10s",
            "repair_rate": 536870912, "nvme_hosts": [], "not_invented_yet": 1}"#;
        let replicas = vec!["tcp:a:1".parse().unwrap()];
        let config = VolumeConfig::new("db".parse().unwrap(), Some(Size(512)), replicas);
        assert_eq!(VolumeConfig::from(serde_json::from_str::<Settings>(stored).unwrap()), config);

        let scrub_every = "never".parse().unwrap();
        let config = VolumeConfig { scrub_every, durability: Some(Durability::Flush), ..config };
        let settings = Settings::from(config.clone());
        let stored = serde_json::to_string(&settings).unwrap();
        assert_eq!(VolumeConfig::from(serde_json::from_str::<Settings>(&stored).unwrap()), config);
    }
}

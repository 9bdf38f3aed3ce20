//! What relays remember about a volume, in their ledgers and in etcd's catalogue.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tercet_protocol::ReplicaId;

use crate::config::{Durability, ReplicaAddress, VolumeConfig};
use crate::greeting::Identity;
use crate::scrub::ScrubRecord;
use crate::settings::Settings;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Known {
    /// Rises each time that etcd takes it, so that of two copies the newer can be told. It follows
    /// the clock, to stay comparable after etcd has lost its keys.
    pub version: u64,
    /// `None` until the volume is created or found. Its size may lag behind the replicas'.
    pub identity: Option<Identity>,
    /// For relays whose config does not name it.
    pub settings: Option<Settings>,
    /// `volume create` made it, and not a config.
    pub is_commanded: bool,
    pub edits: Edits,
    /// It is deleted, and these replicas have yet to hear of that. It stays known, or an old config
    /// would create it again.
    pub deleted: Option<Vec<ReplicaAddress>>,
    /// For the next relay that etcd elects. It lags behind the serving relay's own.
    pub scrub: Option<ScrubRecord>,
    /// How often an operator has accepted that members went back in time. Each time voids the floors
    /// that any relay has kept.
    #[serde(default)]
    pub rollbacks_accepted: u64,
}

/// What commands have done to the list of replicas. Applied to the old list or to one that an
/// operator has brought up to date, they give the same result. Addresses are absolute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Edits {
    added: Vec<ReplicaAddress>,
    removed: Vec<ReplicaAddress>,
    /// The member that was last seen at each address, so that a dead one can be named by it.
    ids: BTreeMap<String, ReplicaId>,
    /// To be repaired and made a member.
    pub joining: Option<ReplicaAddress>,
    /// To be removed after that.
    pub leaving: Option<ReplicaId>,
}

impl Known {
    /// Of what a config alone says.
    #[cfg(feature = "etcd")]
    pub(crate) const FIRST_VERSION: u64 = 1;
    /// Of what a relay learnt before it had an etcd, which outranks that.
    pub(crate) const VERSION_WITHOUT_ETCD: u64 = 2;

    /// `configured` is what this relay's config says of the volume.
    pub(crate) fn config(&self, configured: Option<&VolumeConfig>) -> Option<VolumeConfig> {
        let mut config = configured.cloned().or_else(|| self.settings.clone().map(Into::into))?;
        if let Some(created) = self.settings.as_ref().filter(|_| self.is_commanded) {
            (config.size, config.replicas) = (created.size, created.replicas.clone());
            config.durability = match created.durability.into() {
                Some(Durability::Always) => Some(Durability::Always),
                chosen => config.durability.or(chosen),
            };
            if config.nvme_hosts.is_empty() {
                config.nvme_hosts.clone_from(&created.nvme_hosts);
            }
        }
        config.replicas = self.edits.apply(config.replicas);
        Some(config)
    }

    /// What the catalogue is to say while a relay with this config serves, so that one without it
    /// does not fail over to weaker settings.
    #[cfg(feature = "etcd")]
    pub(crate) fn settings_under(&self, configured: Option<&VolumeConfig>) -> Option<Settings> {
        let Settings { size, replicas, .. } = self.settings.clone()?;
        Some(VolumeConfig { size, replicas, ..self.config(configured)? }.into())
    }

    /// Whether the list of replicas is still the config's own.
    pub(crate) fn is_as_configured(&self) -> bool {
        let Edits { added, removed, leaving, .. } = &self.edits;
        !self.is_commanded && added.is_empty() && removed.is_empty() && leaving.is_none()
    }
}

impl Edits {
    fn apply(&self, mut addresses: Vec<ReplicaAddress>) -> Vec<ReplicaAddress> {
        addresses.retain(|address| !self.removed.contains(&address.absolute()));
        for added in &self.added {
            if !addresses.iter().any(|address| address.absolute() == *added) {
                addresses.push(added.clone());
            }
        }
        addresses
    }

    pub(crate) fn is_changing(&self) -> bool {
        self.joining.is_some() || self.leaving.is_some()
    }

    pub(crate) fn list(&mut self, address: &ReplicaAddress) {
        let address = address.absolute();
        self.removed.retain(|other| *other != address);
        if !self.added.contains(&address) {
            self.added.push(address);
        }
    }

    pub(crate) fn unlist(&mut self, address: &ReplicaAddress) {
        let address = address.absolute();
        self.added.retain(|other| *other != address);
        self.ids.remove(&address.to_string());
        if !self.removed.contains(&address) {
            self.removed.push(address);
        }
    }

    pub(crate) fn id_at(&self, address: &ReplicaAddress) -> Option<ReplicaId> {
        self.ids.get(&address.absolute().to_string()).copied()
    }

    pub(crate) fn note_id(&mut self, address: &ReplicaAddress, id: ReplicaId) {
        self.ids.retain(|_, other| *other != id);
        self.ids.insert(address.absolute().to_string(), id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_does_not_weaken_what_a_command_asked_for() {
        let configured = VolumeConfig::new("db".parse().unwrap(), None, Vec::new());
        let (durability, nvme_hosts) = (Some(Durability::Always), vec!["nqn.a".parse().unwrap()]);
        let created = VolumeConfig { durability, nvme_hosts, ..configured.clone() };
        let settings = Some(created.clone().into());
        let known = Known { settings, is_commanded: true, ..Known::default() };
        let flushing = VolumeConfig { durability: Some(Durability::Flush), ..configured.clone() };
        assert_eq!(known.config(Some(&flushing)), Some(created));

        let known = Known { settings: Some(configured.into()), ..known };
        assert_eq!(known.config(Some(&flushing)), Some(flushing));
    }

    #[test]
    fn edits_give_one_list_from_the_old_config_and_from_an_updated_one() {
        let list = |hosts: &str| -> Vec<ReplicaAddress> {
            hosts.chars().map(|host| format!("tcp:{host}:1").parse().unwrap()).collect()
        };
        let mut edits = Edits::default();
        list("dec").iter().for_each(|address| edits.list(address));
        list("ce").iter().for_each(|address| edits.unlist(address));
        for configured in ["abc", "abd", "abcde", "ab"] {
            assert_eq!(edits.apply(list(configured)), list("abd"), "{configured}");
        }
    }
}

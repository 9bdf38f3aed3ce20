//! Whom a volume's record admits by a credential.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::VolumeRecord;
use crate::config::{CommonName, GrantName, HostNqn};

pub(crate) const GRANTS_MAX: usize = 128;
/// One for each secret of a rotation, and one for a secret that this relay has yet to get.
pub(crate) const SEALS_MAX: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub(crate) name: GrantName,
    /// That of its key's label. A certificate's grant has a random one.
    #[serde(with = "hex")]
    pub(crate) id: [u8; 16],
    pub(crate) holder: Holder,
    pub(crate) is_read_only: bool,
    pub(crate) granted_unix_ms: u64,
    pub(crate) granted_by: String,
    /// Its key, encrypted under each of the cluster's secrets, so that the catalogue alone opens nothing.
    pub(crate) seals: Vec<Seal>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seal(#[serde(with = "hex")] pub Vec<u8>);

/// Who can use a grant, and so at which front end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    /// Any native client that has the key.
    Native,
    /// The NVMe host of this name, if it proves the key.
    NvmeHost(HostNqn),
    /// An NBD client whose certificate has this name.
    Certificate(CommonName),
}

impl Grant {
    pub(crate) fn has_key(&self) -> bool {
        !matches!(self.holder, Holder::Certificate(_))
    }
}

impl VolumeRecord {
    /// Whether it is shut to the network clients that it does not name.
    pub(crate) fn is_restricted(&self) -> bool {
        self.settings.is_restricted() || !self.grants.is_empty()
    }

    pub(crate) fn grant_of(&self, holder: &Holder) -> Option<&Grant> {
        self.grants.iter().find(|grant| grant.holder == *holder)
    }

    /// Of all that decides who gets in. Zeros if that shuts nobody out.
    pub(crate) fn access_digest(&self) -> [u8; 16] {
        let settings = &self.settings;
        if !(self.is_restricted() || settings.read_only || settings.single_writer) {
            return [0; 16];
        }
        let grants: Vec<_> = self.grants.iter().map(|grant| grant.id).collect();
        let flags = [settings.private, settings.read_only, settings.single_writer];
        let list = serde_json::json!([grants, settings.nvme_hosts, settings.allow, flags]);
        *Sha256::digest(list.to_string()).first_chunk().expect("it has 32 bytes")
    }

    pub(super) fn check_grants(&self) -> Result<()> {
        ensure!(self.grants.len() <= GRANTS_MAX, "a volume has at most {GRANTS_MAX} grants");
        let is_plausible = |grant: &Grant| grant.seals.len() <= SEALS_MAX;
        ensure!(self.grants.iter().all(is_plausible), "a key has at most {SEALS_MAX} seals");
        Ok(())
    }
}

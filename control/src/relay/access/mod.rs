//! Who may use a volume. Every front end asks here, with what its client has proved.

mod commands;
mod seals;
mod stream;
mod writers;

use std::net::IpAddr;

use tercet_fabric::{KeyLabel, VolumeKey};
use tercet_protocol::VolumeId;

use super::Relay;
use crate::catalog::{Grant, Holder, VolumeRecord};
use crate::config::VolumeName;
pub(super) use stream::keep_access;
pub(super) use writers::Writers;
pub(crate) use writers::{WriterClaim, WriterId};

/// A client, as far as its handshake has shown it.
#[derive(Clone, Debug)]
pub(crate) struct Applicant {
    /// Its address or its process, for people.
    pub peer: String,
    /// `None` on a Unix socket.
    pub address: Option<IpAddr>,
    pub credential: Credential,
}

#[derive(Clone, Debug)]
pub(crate) enum Credential {
    None,
    /// The cluster's.
    Secret,
    Key(KeyLabel),
    Certificate {
        common_name: String,
    },
    /// A host only says its name. With `key`, it has proved that one too.
    NvmeHost {
        nqn: String,
        key: Option<KeyLabel>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Permission {
    pub is_read_only: bool,
    /// The grant or the credential that admits it, and its address.
    pub who: String,
    /// The name of the grant that admits it.
    pub grant: Option<String>,
}

/// Why a client is not admitted.
#[derive(Clone, Debug)]
pub(crate) enum Denial {
    /// It may try later, or elsewhere.
    Later(String),
    Never(String),
}

impl Applicant {
    /// What it has shown and where it is, without the name of any grant.
    pub(crate) fn describe(&self) -> String {
        let peer = &self.peer;
        match &self.credential {
            Credential::None => peer.clone(),
            Credential::Secret => format!("the cluster's secret at {peer}"),
            Credential::Key(label) => format!("the key {} at {peer}", hex::encode(label.id)),
            Credential::Certificate { common_name } => {
                format!("the certificate of {common_name:?} at {peer}")
            }
            Credential::NvmeHost { nqn, .. } => format!("the host {nqn:?} at {peer}"),
        }
    }

    /// The grant that it has proved. A key that is no longer one is an error, whoever else is admitted.
    fn grant_in<'a>(&self, record: &'a VolumeRecord) -> Result<Option<&'a Grant>, String> {
        let with = |is_it: &dyn Fn(&Holder) -> bool| {
            record.grants.iter().find(|grant| is_it(&grant.holder))
        };
        let (label, grant) = match &self.credential {
            Credential::None | Credential::Secret => return Ok(None),
            Credential::Certificate { common_name } => {
                return Ok(with(
                    &|it| matches!(it, Holder::Certificate(own) if own.0 == *common_name),
                ));
            }
            Credential::NvmeHost { nqn, key } => {
                match (key, with(&|it| matches!(it, Holder::NvmeHost(own) if own.0 == *nqn))) {
                    (None, None) => return Ok(None),
                    (None, Some(_)) => return Err("this host must prove its key".into()),
                    (Some(label), grant) => (label, grant),
                }
            }
            Credential::Key(label) => {
                let is_it = |it: &&Grant| it.id == label.id && it.holder == Holder::Native;
                (label, record.grants.iter().find(is_it))
            }
        };
        if label.volume != record.id.0 {
            return Err("the key is for another volume".into());
        }
        grant.filter(|grant| grant.id == label.id).map(Some).ok_or_else(|| REVOKED.into())
    }

    /// Whether the volume admits it without a grant.
    fn is_named_in(&self, record: &VolumeRecord) -> bool {
        let Some(address) = self.address.filter(|_| record.is_restricted()) else { return true };
        let is_listed = |nqn: &String| record.settings.nvme_hosts.iter().any(|it| it.0 == *nqn);
        record.settings.allow.iter().any(|network| network.0.contains(&address.to_canonical()))
            || matches!(&self.credential, Credential::NvmeHost { nqn, .. } if is_listed(nqn))
    }

    pub(super) fn permission_in(&self, record: &VolumeRecord) -> Result<Permission, String> {
        let is_read_only = record.settings.read_only;
        match self.grant_in(record)? {
            Some(grant) => Ok(Permission {
                is_read_only: is_read_only || grant.is_read_only,
                who: format!("{} at {}", grant.name, self.peer),
                grant: Some(grant.name.to_string()),
            }),
            None if self.is_named_in(record) => {
                Ok(Permission { is_read_only, who: self.describe(), grant: None })
            }
            None => Err(format!(
                "{} admits only whom its grants, `nvme_hosts` or `allow` name; see `tercet access list`",
                record.name
            )),
        }
    }
}

const REVOKED: &str = "the key has been revoked, or this relay does not know it";

impl Relay {
    /// Whether this client may see and use the volume and its snapshots. The error is for the log, and
    /// for a client that has a right to know that the volume exists.
    pub(crate) fn permission(
        &self,
        label: &VolumeName,
        applicant: &Applicant,
    ) -> Result<Permission, String> {
        match (self.find(label), self.configured(label)) {
            (Ok(record), _) => applicant.permission_in(&record),
            // The catalogue has yet to take it in, so nobody can use it, and this decides only who hears of it.
            (Err(_), Some(config)) if self.has_label(label) => {
                applicant.permission_in(&VolumeRecord::unplaced(config))
            }
            (Err(error), _) => Err(error.to_string()),
        }
    }

    /// As [`permission`](Self::permission), for lists. A relay that lacks the latest access list shows
    /// the volume to no network client.
    pub(crate) fn permission_to_see(
        &self,
        label: &VolumeName,
        applicant: &Applicant,
    ) -> Result<Permission, String> {
        let permission = self.permission(label, applicant)?;
        let term = self.term_of(label).filter(|_| applicant.address.is_some());
        term.map_or(Ok(()), |term| term.check_access_is_not_stale()).map(|()| permission)
    }

    /// Why clients that the volume names do not get in at this relay, or would not after a failover.
    pub(super) fn access_problem(&self, record: &VolumeRecord) -> Option<String> {
        let lacks_way = match self.term(record.id) {
            Some(term) => (term.check_access_is_not_stale().err())
                .map(|cause| format!("no network client gets in: {cause}")),
            None => record.addresses().find_map(|address| {
                let cause = self.refusal_by(address)?;
                Some(format!("this standby is turned away by the replica {address}: {cause}"))
            }),
        };
        lacks_way.or_else(|| {
            record.grants.iter().filter(|grant| grant.has_key()).find_map(|grant| {
                let cause = self.open_key(record.id, grant).err()?;
                Some(format!(
                    "{} cannot log in: {cause}; put that secret in the file SECRET_FILE.retiring and \
                     run `tercet reload`, or revoke the grant",
                    grant.name
                ))
            })
        })
    }

    /// As [`Applicant::describe`], with the name of its key's grant.
    pub(crate) fn describe(&self, applicant: &Applicant) -> String {
        let Credential::Key(key) = applicant.credential else { return applicant.describe() };
        let record = self.catalog.borrow().get(VolumeId(key.volume));
        let permission = record.and_then(|record| applicant.permission_in(&record).ok());
        permission.map_or_else(|| applicant.describe(), |permission| permission.who)
    }

    /// The key that a native client says it has.
    pub(crate) fn key(&self, label: KeyLabel) -> Result<VolumeKey, String> {
        let record = self.catalog.borrow().get(VolumeId(label.volume)).filter(|it| !it.is_gone());
        let record = record.ok_or(REVOKED)?;
        let is_it = |grant: &&Grant| grant.id == label.id && grant.holder == Holder::Native;
        self.open_key(record.id, record.grants.iter().find(is_it).ok_or(REVOKED)?)
    }

    /// The key that this NVMe host must prove, if the volume has one for it.
    pub(crate) fn nvme_key(
        &self,
        label: &VolumeName,
        nqn: &str,
    ) -> Result<Option<VolumeKey>, String> {
        let (Ok(record), Ok(nqn)) = (self.find(label), nqn.parse()) else { return Ok(None) };
        let grant = record.grant_of(&Holder::NvmeHost(nqn));
        grant.map(|grant| self.open_key(record.id, grant)).transpose()
    }
}

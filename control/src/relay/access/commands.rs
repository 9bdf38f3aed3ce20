//! `tercet access`.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tercet_fabric::VolumeKey;
use tercet_frontend::nvme::dhchap_secrets;
use tercet_protocol::{VolumeId, VolumeState};
use tokio::time::timeout;

use super::seals::add_seals;
use crate::admin::{Granted, NewGrant};
use crate::catalog::{self, GRANTS_MAX, Grant, Holder, VolumeRecord};
use crate::config::{GrantName, VolumeName};
use crate::relay::{Relay, Term};
use crate::runtime::Caller;
use crate::status::{AccessStatus, GrantStatus};
use crate::support::refusal::{ErrorCode, refusal, require};
use crate::support::{random_id, unix_ms};

/// How long a command waits for the replicas to store a new access list.
const STORING_TIMEOUT: Duration = Duration::from_secs(10);
const UNSTORED: &str = "; its replicas have yet to store that, so a relay that takes over without \
                        etcd may go by the old list";

impl Relay {
    /// Makes a grant and its key on the relay that was asked, so that the key itself never goes through
    /// etcd. The grant is yet to be added.
    pub(crate) fn draft_grant(
        &self,
        caller: &Caller,
        label: &VolumeName,
        NewGrant { name, holder, is_read_only, is_repeatable }: NewGrant,
    ) -> Result<(Grant, Granted)> {
        let (record, secrets) = (self.find(label)?, self.runtime.secrets());
        let is_same = |old: &&Grant| {
            is_repeatable
                && old.name == name
                && old.holder == holder
                && old.is_read_only == is_read_only
        };
        let mut grant = record.grants.iter().find(is_same).cloned().unwrap_or(Grant {
            name,
            id: random_id()?,
            holder,
            is_read_only,
            granted_unix_ms: unix_ms(SystemTime::now()),
            granted_by: caller.who().into(),
            seals: Vec::new(),
        });
        if !grant.has_key() {
            return Ok((grant, Granted::default()));
        }
        require!(
            !caller.is_overheard(),
            Unauthorized,
            "the key would cross the network in the clear; give the API a certificate, or run the \
             command on the relay's host, with --dir"
        );
        let key = if grant.seals.is_empty() {
            require!(
                !(self.has_etcd() && secrets.current().is_empty()),
                InvalidArgument,
                "keys lie in etcd sealed under the cluster's secret, and there is none; give every \
                 process a --secret-file"
            );
            let key = VolumeKey::generate(record.id.0)?;
            grant.id = key.label().id;
            add_seals(&secrets, record.id, &mut grant, &key)?;
            key
        } else {
            self.open_key(record.id, &grant).map_err(ErrorCode::Conflict.wrap())?
        };
        let (key, controller_key) = match grant.holder {
            Holder::NvmeHost(_) => Some(dhchap_secrets(&key)).unzip(),
            _ => (Some(key.to_text()), None),
        };
        Ok((grant, Granted { key, controller_key, ..Granted::default() }))
    }

    /// With `is_repeat`, the relay that was asked knew the grant already, and so may be behind.
    pub(crate) async fn add_grant(
        self: &Rc<Self>,
        label: &VolumeName,
        new: Grant,
        is_repeat: bool,
    ) -> Result<String> {
        let (id, name) = (self.find(label)?.id, &new.name);
        if new.has_key() {
            self.open_key(id, &new).map_err(|_| {
                refusal!(
                    Conflict,
                    "the relay that was asked has another secret than {label}'s relay"
                )
            })?;
        }
        let mut is_news = false;
        self.change_access(label, id, |record| {
            is_news = record.grants.iter().all(|old| old.id != new.id);
            if is_news {
                check_room_for(&new, record)?;
                require!(!is_repeat, Conflict, "{name} has been revoked meanwhile; try again");
                record.grants.push(new.clone());
                record.settings.private = true;
            }
            Ok(())
        })
        .await?;
        let rights = if new.is_read_only { "read" } else { "read and write" };
        if is_news {
            let status = GrantStatus::from(&new);
            self.record_event(
                label,
                "granted",
                Some(format!("{name} may {rights}, as {}", status.holder())),
            );
        }
        Ok(format!("{label}: {name} may {rights}{}", self.settle_access(id).await))
    }

    /// With `meant`, a grant that has taken the name since stays.
    pub(crate) async fn revoke(
        self: &Rc<Self>,
        label: &VolumeName,
        name: &GrantName,
        meant: Option<String>,
    ) -> Result<String> {
        let id = self.find(label)?.id;
        let is_meant = |grant: &Grant| {
            grant.name == *name && meant.as_ref().is_none_or(|id| *id == hex::encode(grant.id))
        };
        self.change_access(label, id, |record| {
            require!(
                record.grants.iter().any(is_meant),
                NoSuchGrant,
                "{label} has no such grant as {name}; see `tercet access list`"
            );
            record.grants.retain(|grant| !is_meant(grant));
            // Revoking the last grant must not open the volume to all, whatever a config has said since.
            record.settings.private = true;
            Ok(())
        })
        .await?;
        self.record_event(label, "revoked", Some(name.to_string()));
        Ok(format!("{label}: revoked {name}{}", self.settle_access(id).await))
    }

    /// Makes the catalogue's list the volume's, though the replicas know of a later one.
    pub(crate) async fn confirm_access(self: &Rc<Self>, label: &VolumeName) -> Result<String> {
        let term = self.served_term(label)?;
        term.check_serving()?;
        require!(
            !self.has_etcd() || self.is_etcd_connected(),
            EtcdUnavailable,
            "etcd is away, and may have the later list"
        );
        require!(
            term.check_access_is_current().is_err(),
            NothingToDo,
            "{label} goes by this relay's access list already"
        );
        let stored = term.stored_access().map_or(0, |stored| stored.revision);
        catalog::update(self, term.id, |record| {
            // The lost list may have shut out clients that this one would admit.
            record.settings.private = true;
            record.access_revision = record.access_revision.max(stored).saturating_add(1);
            Ok(())
        })
        .await?;
        self.record_event(label, "access-confirmed", None);
        Ok(format!(
            "{label}: confirmed its access list; it admits only whom that names. If it was read-only \
             or had a single writer, check that in `tercet status`{}",
            self.settle_access(term.id).await
        ))
    }

    /// Shuts a volume that names nobody, before it takes the data of one that does.
    pub(in crate::relay) async fn restrict(self: &Rc<Self>, term: &Term) -> Result<()> {
        if term.record().is_restricted() {
            return Ok(());
        }
        let shut = self.change_access(&term.name, term.id, |record| {
            record.settings.private = true;
            Ok(())
        });
        Box::pin(shut).await?;
        self.record_event(&term.name, "set", Some("private = true, as its source".into()));
        let caveat = self.settle_access(term.id).await;
        require!(caveat.is_empty(), NotServing, "{} is now private{caveat}", term.name);
        Ok(())
    }

    /// Enough changes of an old list would make it pass for the later one. And without etcd, a change
    /// at a fenced relay would never reach the one that serves.
    pub(in crate::relay) fn check_list_is_known(&self, id: VolumeId) -> Result<()> {
        let is_fenced = self.term(id).is_some_and(|term| term.is_in(VolumeState::Fenced));
        require!(
            self.has_etcd() || !is_fenced,
            NotServing,
            "another relay has taken the volume over; run the command there"
        );
        let term = self.term(id);
        term.map_or(Ok(()), |term| {
            term.check_access_is_not_stale().map_err(ErrorCode::Conflict.wrap())
        })
    }

    async fn change_access(
        self: &Rc<Self>,
        label: &VolumeName,
        id: VolumeId,
        mut change: impl FnMut(&mut VolumeRecord) -> Result<()>,
    ) -> Result<()> {
        self.check_list_is_known(id)?;
        catalog::update(self, id, |record| {
            require!(record.is_active(), NotServing, "{label} is being created or deleted");
            change(record)
        })
        .await
    }

    /// Waits until the clients that the list shuts out are closed, and the replicas have stored it.
    /// Returns what the command must add to its answer.
    pub(in crate::relay) async fn settle_access(&self, id: VolumeId) -> String {
        let Some(term) = self.term(id).filter(|term| term.is_held()) else {
            return UNSTORED.into();
        };
        _ = term.close_unpermitted().await;
        let is_awaited = || term.is_serving() && term.check_access_is_current().is_ok();
        _ = timeout(STORING_TIMEOUT, term.until(|| term.has_stored_access() || !is_awaited()))
            .await;
        match term.check_access_is_current() {
            _ if term.has_stored_access() => String::new(),
            Err(cause) if term.has_served() => {
                format!("; no network client gets in, since {cause}")
            }
            _ => UNSTORED.into(),
        }
    }

    pub(crate) fn access_status(&self, label: &VolumeName) -> Result<AccessStatus> {
        let record = self.find(label)?;
        let status_of = |grant: &Grant| GrantStatus {
            problem: grant.has_key().then(|| self.open_key(record.id, grant).err()).flatten(),
            ..grant.into()
        };
        Ok(AccessStatus {
            restricted: record.is_restricted(),
            read_only: record.settings.read_only,
            grants: record.grants.iter().map(status_of).collect(),
            nvme_hosts: record.settings.nvme_hosts.iter().map(|host| host.0.clone()).collect(),
            allow: record.settings.allow.iter().map(|network| network.0.to_string()).collect(),
        })
    }
}

fn check_room_for(new: &Grant, record: &VolumeRecord) -> Result<()> {
    let (volume, name) = (&record.name, &new.name);
    require!(
        record.grants.iter().all(|old| old.name != *name),
        GrantExists,
        "{volume} has a grant named {name} already; choose another name, or revoke that one"
    );
    if let Some(old) = record.grant_of(&new.holder).filter(|old| old.holder != Holder::Native) {
        let holder = GrantStatus::from(old).holder();
        return Err(refusal!(
            GrantExists,
            "{holder} has the grant {} of {volume} already",
            old.name
        ));
    }
    require!(
        record.grants.len() < GRANTS_MAX,
        LimitReached,
        "a volume has at most {GRANTS_MAX} grants"
    );
    Ok(())
}

impl From<&Grant> for GrantStatus {
    fn from(grant: &Grant) -> Self {
        let (protocol, nvme_host, common_name) = match &grant.holder {
            Holder::Native => ("native", None, None),
            Holder::NvmeHost(nqn) => ("nvme", Some(nqn.0.clone()), None),
            Holder::Certificate(name) => ("nbd", None, Some(name.0.clone())),
        };
        Self {
            name: grant.name.to_string(),
            id: hex::encode(grant.id),
            protocol: protocol.into(),
            nvme_host,
            common_name,
            read_only: grant.is_read_only,
            granted_unix_ms: grant.granted_unix_ms,
            granted_by: grant.granted_by.clone(),
            problem: None,
        }
    }
}

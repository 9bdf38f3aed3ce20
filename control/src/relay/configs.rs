//! Takes the config's volumes into the catalogue at a start. Without etcd, it also begins each term.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_protocol::VolumeId;
use tokio::sync::Semaphore;
use tracing::{info, warn};

use super::{Relay, lifecycle};
use crate::catalog::{self, AppliedConfig, Origin, Seeded, Settings, VolumeRecord};
use crate::config::{ReplicaAddress, Size, VolumeConfig};
use crate::support::refusal::{ErrorCode, Refusal};

const RETRY_WHILE_UNANSWERED: Duration = Duration::from_millis(100);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(1);
/// Volumes with the same replicas enter the catalogue this many at a time. Each that is under way is
/// woken by every change, so thousands at once would take a time that grows with their square.
const TRIES_AT_ONCE: usize = 64;

/// What `status` shows of a config's volume that the catalogue does not have yet.
#[derive(Default)]
pub(super) struct PendingConfig {
    /// By address, each replica that has been asked, and why it gave no answer.
    pub answers: RefCell<HashMap<String, Result<(), String>>>,
    pub obstacle: RefCell<Option<String>>,
}

/// How one try at a volume's config has ended.
enum Attempt {
    Done,
    Undecided,
    /// A replica will not make its copy, so no further try is made.
    Refused(anyhow::Error),
}

impl Relay {
    pub(super) async fn apply_configs(self: Rc<Self>) -> Result<()> {
        let is_new_directory = !self.file.has_applied_config();
        let others: Vec<_> = self
            .catalog
            .borrow()
            .volumes()
            .filter(|record| !self.configured.contains_key(&record.name))
            .collect();
        let mut permits = HashMap::new();
        for (index, config) in self.runtime.config.volumes.iter().enumerate() {
            let new_permits = || Rc::new(Semaphore::new(TRIES_AT_ONCE));
            let replicas: Vec<_> = config.replicas.iter().map(ToString::to_string).collect();
            let permits = permits.entry(replicas).or_insert_with(new_permits).clone();
            let relay = self.clone();
            // Volumes get their cores in the config's order, whichever is ready first.
            let core = self.runtime.hold_core(&config.name);
            self.runtime.spawn(async move {
                let _core = core;
                let config = &relay.runtime.config.volumes[index];
                relay
                    .start_volume(config, is_new_directory, &permits)
                    .await
                    .with_context(|| format!("volume {}", config.name))
            });
        }
        for record in others {
            self.begin_without_etcd(&record)
                .await
                .with_context(|| format!("volume {}", record.name))?;
        }
        self.runtime.until(|| self.pending.borrow().is_empty()).await;
        self.file.note_config_applied();
        Ok(())
    }

    async fn begin_without_etcd(self: &Rc<Self>, record: &VolumeRecord) -> Result<()> {
        if self.etcd.is_none() && record.is_active() {
            lifecycle::begin(self, record.id, self.runtime.config.takeover).await?;
        }
        Ok(())
    }

    async fn start_volume(
        self: &Rc<Self>,
        config: &VolumeConfig,
        is_new_directory: bool,
        permits: &Semaphore,
    ) -> Result<()> {
        let (name, log) = (&config.name, &self.runtime.log);
        let pending = self.pending.borrow().get(name).cloned();
        if let Some(pending) = pending {
            loop {
                let permit = permits.acquire().await?;
                self.runtime
                    .until(|| self.etcd.as_ref().is_none_or(|etcd| etcd.is_settled()))
                    .await;
                let (error, may_pass) =
                    match self.try_config(config, &pending, is_new_directory).await {
                        Ok(Attempt::Done) => break,
                        Ok(Attempt::Undecided) => {
                            // Another relay may enter the volume, and this one is then ready at once.
                            let is_entered = || {
                                let named = self.catalog.borrow().named(name);
                                named.iter().any(|record| record.is_active())
                            };
                            let entered = self.runtime.until(is_entered);
                            _ = tokio::time::timeout(RETRY_WHILE_UNANSWERED, entered).await;
                            continue;
                        }
                        Ok(Attempt::Refused(error)) => (error, false),
                        Err(error) => (error, true),
                    };
                drop(permit);
                if self.etcd.is_none() {
                    return Err(error);
                }
                log.warn(format!("{name}: {error:#}"));
                pending.obstacle.replace(Some(format!("{error:#}")));
                tokio::time::sleep(RETRY_AFTER_ERROR).await;
                self.runtime.until(|| may_pass || self.catalog.borrow().knows_name(name)).await;
            }
            self.file.set_applied(name, config.into());
            self.pending.borrow_mut().remove(name);
            self.runtime.announce_change();
        }
        self.runtime.until(|| self.has_looked()).await;
        let named = self.catalog.borrow().named(name);
        if named.is_empty() {
            warn!("{name}: it has been deleted, and only `tercet volume create` makes it again");
        }
        for record in named {
            if let Some(asked) = config.size.filter(|asked| asked.0 > record.size_bytes) {
                let size = Size(record.size_bytes);
                warn!(
                    "{name}: it exists and keeps its size of {size}, not {asked}; see `tercet volume grow`"
                );
            }
            self.begin_without_etcd(&record).await?;
        }
        Ok(())
    }

    async fn try_config(
        self: &Rc<Self>,
        config: &VolumeConfig,
        pending: &PendingConfig,
        is_new_directory: bool,
    ) -> Result<Attempt> {
        let (name, now) = (&config.name, AppliedConfig::from(config));
        let (named, before) = (self.catalog.borrow().named(name), self.file.applied(name));
        match (&named[..], before) {
            ([], _) if self.catalog.borrow().knows_name(name) => return Ok(Attempt::Undecided),
            ([], None) => return self.seed(config, pending).await,
            // A volume that counts as deleted is never made again, but its replicas may still hold it.
            ([], Some(_)) => {
                let takeover = self.runtime.config.takeover;
                if self.runtime.config.may_adopt() {
                    let found = catalog::seed(self, config, (true, takeover), |_, _| ()).await;
                    if matches!(found, Ok(Seeded::Adopted)) {
                        info!("{name}: found on its replicas");
                    }
                }
            }
            ([record], _) if !record.is_active() => return Ok(Attempt::Undecided),
            ([record], None) if is_new_directory => {
                let has_other_replicas = now
                    .replicas
                    .iter()
                    .any(|given| record.addresses().all(|listed| listed != given));
                if now.settings != record.settings || has_other_replicas {
                    warn!(
                        "{name}: it exists, and keeps its replicas and settings, which differ from this config's"
                    );
                }
            }
            ([record], before) => {
                let before = before.unwrap_or_else(|| AppliedConfig {
                    settings: Settings::default(),
                    ..now.clone()
                });
                self.apply_changes(record.id, &before, &now)
                    .await?
                    .iter()
                    .for_each(|left_out| warn!("{name}: {left_out}"));
            }
            _ => {
                warn!("{name}: several volumes have this name, so the config changes none of them")
            }
        }
        Ok(Attempt::Done)
    }

    async fn apply_changes(
        self: &Rc<Self>,
        id: VolumeId,
        before: &AppliedConfig,
        now: &AppliedConfig,
    ) -> Result<Vec<String>> {
        let mut left_out = Vec::new();
        let apply = |record: &mut VolumeRecord| {
            if record.is_active() {
                left_out = catalog::apply_config(record, before, now, self.runtime.config.takeover);
            }
            Ok(())
        };
        catalog::update(self, id, apply).await.map(|()| left_out)
    }

    async fn seed(
        self: &Rc<Self>,
        config: &VolumeConfig,
        pending: &PendingConfig,
    ) -> Result<Attempt> {
        let (name, takeover, mut own_failure) = (&config.name, self.runtime.config.takeover, None);
        let heard = |address: &ReplicaAddress, answer: Result<()>| {
            let trouble = answer.as_ref().map(drop).map_err(|error| format!("{error:#}"));
            let before = pending.answers.borrow_mut().insert(address.to_string(), trouble.clone());
            let is_own = match address {
                ReplicaAddress::Local(_) => true,
                ReplicaAddress::Fabric(address) => self.replicas.host_at(address).is_some(),
            };
            match &trouble {
                Err(_) if is_own => own_failure = answer.err(),
                Err(reason) if before.as_ref() != Some(&trouble) => {
                    self.runtime.log.warn(format!("{name}: replica {address} is down: {reason}"));
                }
                _ => {}
            }
        };
        let may_adopt = self.runtime.config.may_adopt();
        let size = match catalog::seed(self, config, (may_adopt, takeover), heard).await {
            Ok(Seeded::Absent(size)) => size,
            Ok(Seeded::Adopted) => {
                info!("{name}: found on its replicas");
                return Ok(Attempt::Done);
            }
            // Another replica's trouble may pass. That of this process's own would not.
            Ok(Seeded::Undecided) => return own_failure.map_or(Ok(Attempt::Undecided), Err),
            Err(error) if Refusal::of(&error).code == ErrorCode::VolumeExists => {
                return Ok(Attempt::Undecided);
            }
            Err(error) => return Err(error),
        };
        let Err(error) = self.create_volume(config, size, Default::default(), Origin::Config).await
        else {
            return Ok(Attempt::Done);
        };
        match Refusal::of(&error).code {
            ErrorCode::ReplicaRefused => Ok(Attempt::Refused(error)),
            // Another relay was quicker, or a replica has just gone away.
            ErrorCode::VolumeExists
            | ErrorCode::ReplicaOccupied
            | ErrorCode::ReplicaUnreachable => Ok(Attempt::Undecided),
            _ => Err(error),
        }
    }
}

//! The relay's part of the commands that create, grow and delete volumes, and of the smaller ones.

mod settings;

use std::rc::Rc;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use tercet_engine::VolumeCommand;
use tercet_protocol::{RelayStatus, ReplicaState, VolumeId};
use tracing::info;

use super::{Relay, Term, lifecycle, members, transfer, verify};
use crate::admin::Member;
use crate::catalog::{self, Environment, Origin, Phase, Unreachable, Upstream, VolumeRecord};
use crate::config::{
    Rate, ReplicaAddress, Size, VOLUMES_MAX, VolumeConfig, VolumeName, check_volume_size,
};
use crate::log::events::Entry;
use crate::placement::Need;
use crate::rpc::{Identity, ReplicaRequest, survey};
use crate::runtime::Caller;
use crate::status::verification::Report;
use crate::support::list;
use crate::support::refusal::{ErrorCode, refusal, require};

/// What a volume gets if hosts are registered, and its creator does not say.
const DEFAULT_COPIES: usize = 3;

/// How a new volume is kept, apart from what its config says.
#[derive(Default)]
pub(super) struct Keeping {
    /// How many copies the cluster is to place.
    pub copies: Option<usize>,
    pub is_thick: bool,
    pub upstream: Option<Upstream>,
}

fn announce(sentence: String) -> String {
    info!("{sentence}");
    sentence
}

impl Relay {
    /// The volume's term, for a command.
    pub(crate) fn served_term(&self, label: &VolumeName) -> Result<Rc<Term>> {
        self.find(label)?;
        self.open_term(label)
            .map_err(|reason| refusal!(NotServing, "no relay serves {label} at present: {reason}"))
    }

    pub(crate) fn record_event(&self, volume: &VolumeName, event: &str, cause: Option<String>) {
        self.runtime.log.record(Entry {
            volume: Some(volume.to_string()),
            event: event.into(),
            cause,
            ..Entry::default()
        });
    }

    pub(super) async fn create_volume(
        self: &Rc<Self>,
        config: &VolumeConfig,
        size: Size,
        Keeping { copies, is_thick, upstream }: Keeping,
        origin: Origin,
    ) -> Result<VolumeId> {
        let name = &config.name;
        require!(
            !self.creating.borrow().contains_key(name),
            VolumeExists,
            "there is a volume named {name} already"
        );
        let count = self.catalog.borrow().count();
        require!(count < VOLUMES_MAX, LimitReached, "a relay has at most {VOLUMES_MAX} volumes");
        self.creating.borrow_mut().insert(name.clone(), None);
        let note_id = |record: &mut VolumeRecord| {
            upstream.iter().for_each(|upstream| record.fill_from(upstream.clone()));
            self.creating.borrow_mut().insert(name.clone(), Some(record.id));
        };
        let created = match copies {
            Some(count) => {
                self.place(config, (count, Need { bytes: size.0, is_thick }), note_id).await
            }
            None => catalog::create(self, config, (size, is_thick), origin, note_id).await,
        };
        self.creating.borrow_mut().remove(name);
        created.inspect(|_| self.record_event(name, "created", None))
    }

    /// Checks a new volume's config, and returns how many copies the cluster is to place. It places
    /// them if `config` lists no replicas. Where no host is registered, `config` gets the replicas of
    /// the first volume instead.
    pub(super) fn settle_places(
        &self,
        config: &mut VolumeConfig,
        copies: Option<usize>,
    ) -> Result<Option<usize>> {
        require!(
            copies.is_none() || config.replicas.is_empty(),
            InvalidArgument,
            "give either --copies or --replica, and not both"
        );
        self.etcd.iter().try_for_each(|etcd| etcd.check_connected())?;
        let is_placed = config.replicas.is_empty() && self.has_hosts();
        let copies = copies.or(is_placed.then_some(DEFAULT_COPIES));
        if config.replicas.is_empty() && copies.is_none() {
            let first = self.labels().first().and_then(|first| self.find(first).ok());
            let stored = first.map(|first| {
                first
                    .addresses()
                    .filter(|&address| Some(address) != first.joining.as_ref())
                    .cloned()
                    .collect()
            });
            let configured = || Some(self.runtime.config.volumes.first()?.replicas.clone());
            config.replicas = stored
                .or_else(configured)
                .ok_or_else(|| refusal!(InvalidArgument, "give each replica with --replica, or let hosts register with `tercet replica --etcd`"))?;
        }
        match copies {
            Some(_) => config.check_settings(),
            None => config.check(&self.runtime.config, self.runtime.cores.len()),
        }
        .map_err(ErrorCode::InvalidArgument.wrap())?;
        Ok(copies)
    }

    /// Creates a volume, and waits until it is served.
    pub(crate) async fn create(
        self: &Rc<Self>,
        caller: &Caller,
        config: VolumeConfig,
        size: Size,
        keeping: (Option<usize>, bool),
    ) -> Result<String> {
        let name = config.name.clone();
        let id = self.create_from(caller, config, size, keeping, None).await?;
        Ok(format!("created {name} of {size}{}", self.describe_places(id)))
    }

    /// As [`create`](Self::create). With an `upstream`, the volume takes no clients until that has filled it.
    pub(super) async fn create_from(
        self: &Rc<Self>,
        caller: &Caller,
        mut config: VolumeConfig,
        size: Size,
        (copies, is_thick): (Option<usize>, bool),
        upstream: Option<Upstream>,
    ) -> Result<VolumeId> {
        let name = config.name.clone();
        require!(!self.has_label(&name), VolumeExists, "there is a volume named {name} already");
        let keeping =
            Keeping { copies: self.settle_places(&mut config, copies)?, is_thick, upstream };
        let id = self.create_volume(&config, size, keeping, Origin::Command).await?;
        if self.etcd.is_none()
            && let Err(error) = lifecycle::begin(self, id, false).await
        {
            _ = catalog::delete(self, id).await;
            return Err(error);
        }
        let is_served_elsewhere =
            || self.etcd.as_ref().is_some_and(|etcd| etcd.server_of(id).is_some());
        let awaited = || match self.term(id) {
            Some(term) if term.has_started() => None,
            None if is_served_elsewhere() || self.label_of(id).is_none() => None,
            term => {
                let links = term.iter().flat_map(|term| term.links());
                let troubles = links.filter_map(|link| {
                    Some(format!("; {}: {}", link.address, link.trouble.borrow().as_ref()?))
                });
                Some(format!(
                    "{name} is created, and is not served yet{}",
                    troubles.collect::<String>()
                ))
            }
        };
        caller.wait(&self.runtime, awaited).await?;
        require!(
            self.label_of(id).is_some(),
            Interrupted,
            "{name} has been deleted in the meantime"
        );
        Ok(id)
    }

    /// `check_clients` fails if a front end knows of clients that the term does not.
    pub(crate) async fn delete(
        self: &Rc<Self>,
        label: &VolumeName,
        force: bool,
        check_clients: impl Fn() -> Result<()>,
    ) -> Result<String> {
        let record = match self.find(label) {
            Ok(record) => record,
            Err(error) => return self.finish_deletions(label).await.unwrap_or(Err(error)),
        };
        let term = self.served_term(label);
        let check = || {
            let serving = term
                .as_ref()
                .map_err(ErrorCode::NotServing.wrap())
                .and_then(|term| term.check_serving());
            let advice =
                "another relay may be serving it; if you are sure that none is, add --force";
            if force { Ok(()) } else { serving.context(advice) }
        };
        check()?;
        let _changing = match &term {
            Ok(term) => Some(term.changing.lock().await),
            Err(_) => None,
        };
        check()?;
        let clients: Vec<_> = term.iter().flat_map(|term| term.clients.statuses()).collect();
        require!(
            clients.is_empty(),
            InUse,
            "{label} has {} clients connected ({}); detach them first, or run `tercet client evict`",
            clients.len(),
            list(
                clients.iter().take(4).map(|client| format!("{} at {}", client.id, client.address))
            )
        );
        check_clients()?;
        self.check_no_clone_needs(record.id, None)?;
        catalog::delete(self, record.id).await?;
        let snapshots = term.iter().filter_map(|term| term.snapshots()).map(|it| it.list.len());
        let along = snapshots
            .filter(|&count| count > 0)
            .map(|count| format!("with its snapshots, {count} in all"))
            .next();
        self.record_event(&record.name, "deleted", along);
        if let Some(term) = self.term(record.id) {
            lifecycle::end(self, &term).await;
        }
        Ok(self.remove_copies(label, &[record.id]).await)
    }

    /// `None` unless a deleted volume of this name still has copies.
    async fn finish_deletions(self: &Rc<Self>, name: &VolumeName) -> Option<Result<String>> {
        let is_meant = |record: &&Rc<VolumeRecord>| {
            record.name == *name && matches!(record.phase, Phase::Deleted { .. })
        };
        let ids: Vec<_> = self
            .catalog
            .borrow()
            .entries()
            .map(|entry| &entry.record)
            .filter(is_meant)
            .map(|record| record.id)
            .collect();
        if ids.is_empty() || self.knows_volume_named(name) {
            return None;
        }
        Some(Ok(self.remove_copies(name, &ids).await))
    }

    fn knows_volume_named(&self, name: &VolumeName) -> bool {
        !self.catalog.borrow().named(name).is_empty()
    }

    async fn remove_copies(self: &Rc<Self>, name: &VolumeName, ids: &[VolumeId]) -> String {
        let mut left = Vec::new();
        for &id in ids {
            // If the catalogue cannot note the outcome, upkeep asks the replicas again.
            left.extend(
                catalog::remove_copies(self, id, &Unreachable::default()).await.unwrap_or_default(),
            );
        }
        announce(match &left[..] {
            [] => format!("deleted {name}"),
            _ => format!(
                "deleted {name}; these replicas' copies go when they are back, with no further command:\n{}",
                left.join("\n")
            ),
        })
    }

    pub(crate) async fn grow(
        self: &Rc<Self>,
        caller: &Caller,
        term: &Term,
        size: Size,
    ) -> Result<String> {
        check_volume_size(size.0).map_err(ErrorCode::InvalidArgument.wrap())?;
        term.check_serving()?;
        let (name, changing) = (term.name(), term.changing.lock().await);
        term.check_serving()?;
        let before = Size(term.identity().size_bytes);
        require!(
            size.0 >= before.0,
            InvalidArgument,
            "{name} has {before}, and a volume never shrinks; --size is the new size, not the gain"
        );
        if size != before {
            let promise = |bytes| {
                catalog::update(self, term.id, move |record| {
                    record.growing_to = record.copies.and(bytes);
                    Ok(())
                })
            };
            promise(Some(size.0)).await?;
            if let Err(error) = self.make_room(term, size).await {
                _ = promise(None).await;
                return Err(error);
            }
            term.check_serving()?;
            term.execute(VolumeCommand::Grow(size.0)).await?;
        }
        drop(changing);
        let has_grown = |status: &RelayStatus| status.size_bytes >= size.0;
        let awaited = || {
            (term.reported(has_grown) != Some(true))
                .then(|| "waiting for a majority to grow".into())
        };
        term.wait(caller, awaited).await?;
        Ok(format!(
            "{name} has {size}; an NBD client sees that when it next connects, and any other now"
        ))
    }

    /// A replica that could not grow would be lost to the volume. So all that answer are asked first,
    /// and then make room, and only then does the volume grow.
    async fn make_room(self: &Rc<Self>, term: &Term, Size(size_bytes): Size) -> Result<()> {
        let (name, mut links) = (term.name(), term.links());
        links.retain(|link| {
            matches!(term.replica_state(link), ReplicaState::Current | ReplicaState::Repairing)
        });
        let identity = Identity { size_bytes, ..term.identity() };
        for request in
            [ReplicaRequest::CheckSize { size_bytes }, ReplicaRequest::MakeRoom { identity }]
        {
            let mut answers = survey(&links, |link| self.ask(&link.address, name, request.clone()));
            while let Some((link, answer)) = answers.next().await {
                answer.with_context(|| {
                    format!("{name} keeps its size, because of {}", link.address)
                })?;
            }
        }
        Ok(())
    }

    pub(crate) async fn accept_loss(self: &Rc<Self>, term: &Term, dry_run: bool) -> Result<String> {
        let name = term.name();
        let at_stake = term.reported(|status| status.at_stake.clone()).flatten().ok_or_else(|| {
            refusal!(
                NothingToDo,
                "{name} has no majority that waits for absent members or went back in time, so there \
                 is no loss to accept; see `tercet status`"
            )
        })?;
        if dry_run {
            return Ok(format!("{name} would go on {at_stake}\nNothing has been changed."));
        }
        let went_back =
            |status: &RelayStatus| status.replicas.iter().any(|replica| replica.went_back);
        let is_rollback = term.reported(went_back) == Some(true);
        transfer::void_checkpoint(self, term).await;
        term.execute(VolumeCommand::AcceptLoss).await?;
        term.record_event(None, "loss-accepted", Some(at_stake.clone()));
        if is_rollback {
            self.file.change_notes(term.id, |notes| notes.forget_floors());
            let counted = catalog::update(self, term.id, |record| {
                record.rollbacks_accepted = record.rollbacks_accepted.wrapping_add(1);
                Ok(())
            });
            // The volume goes on either way. At worst, another relay asks again.
            counted.await.unwrap_or_else(|error| term.log().warn(format!("{name}: {error:#}")));
        }
        Ok(format!("{name} goes on {at_stake}"))
    }

    pub(crate) async fn change_members(
        self: &Rc<Self>,
        caller: &Caller,
        term: &Rc<Term>,
        add: Option<ReplicaAddress>,
        remove: Option<Member>,
    ) -> Result<String> {
        members::change(self, caller, term, add, remove).await
    }
}

impl Term {
    pub(super) async fn set_repair_rate(&self, rate: Rate) -> Result<()> {
        if self.repair_rate.replace(rate) == rate {
            return Ok(());
        }
        self.announce_change();
        if self.status.borrow().is_some() {
            self.execute(VolumeCommand::SetRepairRate(rate.bytes_per_second())).await?;
        }
        info!("{}: repairs are capped at {}/s", self.name, Size(rate.bytes_per_second()));
        Ok(())
    }

    pub(crate) async fn verify(
        &self,
        caller: &Caller,
        repair: bool,
        rate: Option<Rate>,
    ) -> Result<Report> {
        verify::run(caller, self, repair, rate).await
    }
}

//! The far end of `mirror add`: makes a volume the target, unless that would lose what it holds.

use std::rc::Rc;

use anyhow::Result;
use tercet_protocol::{Maker, Mode, Snapshot, SnapshotChange, Snapshots, VolumeId};

use super::difference::written_since;
use super::frame::Pairing;
use super::sender::{check_size, common, take_snapshot};
use crate::catalog::{self, Mirror, Upstream, UpstreamKind};
use crate::config::{Size, VolumeConfig, VolumeName};
use crate::relay::{Relay, Term};
use crate::runtime::Caller;
use crate::support::refusal::{ErrorCode, Refusal, refusal, require};

const KEPT: &str = "which keeps what it holds now in a snapshot";

impl Relay {
    /// Without etcd's word, a volume that this relay does not know may still exist.
    pub(super) fn check_catalogue_is_known(&self) -> Result<()> {
        let is_known = self.runtime.is_listening()
            && (!self.has_etcd() || (self.is_etcd_connected() && self.has_looked()));
        require!(is_known, NotServing, "it is starting, or has no connection to etcd");
        Ok(())
    }
}

fn upstream_of(wanted: &Pairing, may_send_all: bool) -> Upstream {
    let kind = UpstreamKind::Mirror { max_lag: wanted.max_lag, may_send_all };
    Upstream { id: wanted.source, name: wanted.source_name.clone(), kind, checkpoint: None }
}

/// Returns the target's id.
pub(super) async fn pair(
    relay: &Rc<Relay>,
    wanted: Pairing,
    has_clients: &impl Fn(&VolumeName) -> bool,
) -> Result<VolumeId> {
    relay.check_catalogue_is_known()?;
    Mirror::check_max_lag(wanted.max_lag)?;
    let name = &wanted.target_name;
    let id = match relay.served_term(name) {
        Ok(term) => adopt(relay, &term, &wanted, || has_clients(name)).await.map(|()| term.id)?,
        Err(error) if Refusal::of(&error).code == ErrorCode::NoSuchVolume => {
            let (size, upstream) = (Size(wanted.size_bytes), upstream_of(&wanted, true));
            let config = VolumeConfig {
                private: wanted.is_restricted,
                ..VolumeConfig::new(name.clone(), Some(size), Vec::new())
            };
            relay
                .create_from(&Caller::default(), config, size, (None, false), Some(upstream))
                .await?
        }
        Err(error) => return Err(error),
    };
    relay.record_event(name, "mirror-added", Some(format!("from {}", wanted.source_name)));
    Ok(id)
}

/// Makes a volume that exists the target.
async fn adopt(
    relay: &Rc<Relay>,
    term: &Rc<Term>,
    wanted: &Pairing,
    has_clients: impl Fn() -> bool,
) -> Result<()> {
    check_partners(term, wanted)?;
    let _turn = term.transfers.take_turn().await?;
    let (name, record, table) = (&term.name, term.record(), term.served_snapshots()?);
    let base = common(&table, &wanted.snapshots);
    let is_partner = base.is_some()
        || record.upstream.as_ref().is_some_and(|upstream| upstream.id == wanted.source)
        || record.mirror.as_ref().is_some_and(|mirror| mirror.target == wanted.source);
    require!(
        is_partner || !record.is_restricted(),
        Unauthorized,
        "{name} admits only whom it names, and has never been mirrored with the source; choose \
         another name with --as, or delete it there"
    );
    let is_target = record.upstream.is_some()
        && (table.is_unused() || matches!(table.mode, Mode::Receiving { .. }));
    let mut upstream = upstream_of(wanted, base.is_none());
    if is_target || table.mode != Mode::Writable {
        let was_allowed = record.upstream.as_ref().is_some_and(|upstream| {
            matches!(upstream.kind, UpstreamKind::Mirror { may_send_all: true, .. })
        });
        require!(
            base.is_some() || was_allowed || wanted.overwrite,
            NeedsConfirmation,
            "{name} has no snapshot in common with the source; add --overwrite to send all the data"
        );
        upstream.checkpoint = record.upstream.as_ref().and_then(|it| it.checkpoint.clone());
    } else {
        require!(
            !wanted.is_repeat || wanted.overwrite,
            NeedsConfirmation,
            "{name} has been promoted; add --overwrite to make it the mirror again, {KEPT}"
        );
        require!(
            term.live_clients().is_empty() && !has_clients(),
            InUse,
            "{name} has clients connected; detach them first, or run `tercet client evict` there"
        );
        demote(relay, term, base, wanted.overwrite).await?;
    }
    catalog::update(relay, term.id, |record| {
        (record.upstream, record.mirror) = (Some(upstream.clone().into()), None);
        Ok(())
    })
    .await?;
    if wanted.is_restricted { relay.restrict(term).await } else { Ok(()) }
}

/// The refusals that no flag overrides.
fn check_partners(term: &Term, wanted: &Pairing) -> Result<()> {
    let (name, record, table) = (&term.name, term.record(), term.served_snapshots()?);
    require!(term.id != wanted.source, InvalidArgument, "{name} cannot be its own mirror");
    let is_busy = record.clone_source().is_some()
        || record.import.is_some()
        || matches!(table.mode, Mode::RollingBack(_));
    require!(!is_busy, Busy, "{name} is being filled or rolled back");
    let is_promoted = table.mode == Mode::Writable && !table.is_unused();
    if let Some(other) =
        record.upstream.as_ref().filter(|it| it.id != wanted.source && !is_promoted)
    {
        return Err(refusal!(
            InUse,
            "{name} is the mirror of another volume named {}; promote or delete it first, or choose \
             another name with --as",
            other.name
        ));
    }
    require!(
        record.mirror.as_ref().is_none_or(|mirror| mirror.target == wanted.source),
        InUse,
        "{name} is itself mirrored to a third volume; run `tercet mirror remove` there first"
    );
    check_size(term.identity().size_bytes, wanted.size_bytes)
}

/// Makes a writable volume receive. It then shows a snapshot with all that it held.
async fn demote(
    relay: &Rc<Relay>,
    term: &Rc<Term>,
    base: Option<&Snapshot>,
    overwrite: bool,
) -> Result<()> {
    let (name, io) = (&term.name, term.open_io().await?);
    let written = async |since| written_since(&io, since, term.identity().size_bytes).await;
    let shown = match base {
        Some(base) => match written(base).await? {
            0 => Some(base.clone()),
            bytes if !overwrite => {
                return Err(refusal!(
                    NeedsConfirmation,
                    "{} of {name} have been written since the common snapshot {}, and the source \
                     lacks those writes; add --overwrite to replace them, {KEPT}",
                    Size(bytes),
                    base.name
                ));
            }
            _ => None,
        },
        None => {
            require!(
                overwrite,
                NeedsConfirmation,
                "there is a volume named {name} already, with no snapshot in common with the source; \
                 choose another name with --as, or add --overwrite, {KEPT}"
            );
            None
        }
    };
    let shown = match shown {
        Some(base) => base,
        None => take_snapshot(term, "before-mirror", Maker::User).await?,
    };
    // What a promotion has left in the record must not let its sender in again.
    relay.forget_upstream(term.id).await?;
    let receiving = Mode::Receiving { shown: Some(shown.id) };
    let switch = |from: Mode, to: Mode| {
        term.change_snapshots_with(move |table: &Snapshots| {
            require!(table.mode == from, Busy, "{name} is being rolled back");
            Ok(Some(SnapshotChange::SetMode(to)))
        })
    };
    switch(Mode::Writable, receiving).await?;
    match written(&shown).await {
        Ok(0) => Ok(()),
        late => {
            switch(receiving, Mode::Writable).await?;
            late.and(Err(refusal!(InUse, "a client has just written to {name}; detach it first")))
        }
    }
}

//! `tercet mirror add`, `sync`, `remove` and `promote`, on the relay that serves the volume.

use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use tercet_protocol::{Maker, Mode, SnapshotChange, Snapshots, VolumeId};

use super::frame::{MOMENTS_MAX, Message, Pairing};
use super::link::unexpected;
use super::mirror_snapshots;
use super::sender::ask_any;
use crate::admin::NewMirror;
use crate::catalog::{self, Mirror, Moment};
use crate::config::{Rate, Size, Span};
use crate::relay::snapshots::now_ns;
use crate::relay::{Relay, Term};
use crate::runtime::Caller;
use crate::support::list;
use crate::support::refusal::{refusal, require};

const DEFAULT_MAX_LAG: Span = Span(Duration::from_secs(300));
const DEFAULT_RATE: Rate = Rate::of(64 << 20);
/// `mirror sync` gives up after this many failures. One may be of an attempt from before the command.
const SYNC_FAILURES_MAX: u64 = 3;

fn no_mirror(term: &Term) -> anyhow::Error {
    match term.record().upstream {
        Some(_) => refusal!(
            InvalidArgument,
            "{} is filled from another volume; run this on the source, or promote this one",
            term.name
        ),
        None => refusal!(NothingToDo, "{} has no mirror; see `tercet mirror add`", term.name),
    }
}

/// Says which snapshots stay after a mirror, as the end of an answer.
fn describe_leftovers(table: &Snapshots) -> String {
    match list(mirror_snapshots(table).map(|snapshot| &snapshot.name)) {
        names if names.is_empty() => names,
        names => format!(
            "\nThese snapshots stay, so that a later mirror in either direction sends only what has \
             changed: {names}\nThey take space as the volume changes; delete them if there will be none."
        ),
    }
}

impl Relay {
    /// Adds a mirror, or changes the settings of the one that the volume has.
    pub(crate) async fn add_mirror(
        self: &Rc<Self>,
        term: &Term,
        NewMirror { mut to, target_name, max_lag, rate, overwrite }: NewMirror,
    ) -> Result<String> {
        let (name, record, table) = (&term.name, term.record(), term.served_snapshots()?);
        let old = record.mirror.as_deref();
        Mirror::check_addresses(&to)?;
        let max_lag = max_lag.or(old.map(|old| old.max_lag)).unwrap_or(DEFAULT_MAX_LAG);
        let rate = rate.or(old.map(|old| old.rate)).unwrap_or(DEFAULT_RATE);
        let target_name = target_name.unwrap_or(old.map_or(name, |old| &old.target_name).clone());
        Mirror::check_max_lag(max_lag)?;
        require!(
            table.mode == Mode::Writable && term.check_open_to_clients().is_ok(),
            Busy,
            "{name} is being filled or rolled back, or is itself a mirror that has not been promoted"
        );
        let is_same = |old: &Mirror| {
            old.target_name == target_name && old.to.iter().any(|it| to.contains(it))
        };
        require!(
            old.is_none_or(is_same),
            Conflict,
            "a volume has one mirror, and {name} has another; run `tercet mirror remove` first"
        );
        self.etcd.iter().try_for_each(|etcd| etcd.check_connected())?;
        let pair = Message::Pair(Pairing {
            source: term.id,
            source_name: name.clone(),
            target_name: target_name.clone(),
            size_bytes: term.identity().size_bytes,
            max_lag,
            snapshots: mirror_snapshots(&table).rev().take(MOMENTS_MAX).map(Moment::of).collect(),
            is_repeat: old.is_some(),
            overwrite,
            is_restricted: term.may_be_restricted(),
        });
        let (_, Message::Paired { target }) = ask_any(self, &mut to, &pair).await? else {
            return Err(unexpected());
        };
        let place = format!("to {target_name} at {}", list(&to));
        let arrived_ns = old.filter(|old| old.target == target).and_then(|old| old.arrived_ns);
        let mirror =
            Mirror { to, target, target_name, max_lag, rate, added_ns: now_ns(), arrived_ns };
        catalog::update(self, term.id, |record| {
            (record.mirror, record.upstream) = (Some(mirror.clone().into()), None);
            Ok(())
        })
        .await?;
        term.record_event(None, "mirror-added", Some(place.clone()));
        Ok(format!(
            "{name} is mirrored {place}, to stay within {} at up to {}/s; `tercet mirror sync` waits \
             until its data is there",
            humantime::format_duration(max_lag.0),
            Size(rate.bytes_per_second())
        ))
    }

    pub(crate) async fn remove_mirror(self: &Rc<Self>, term: &Term) -> Result<String> {
        let mirror = term.record().mirror.clone().ok_or_else(|| no_mirror(term))?;
        catalog::update(self, term.id, |record| {
            record.mirror = None;
            Ok(())
        })
        .await?;
        term.record_event(None, "mirror-removed", None);
        Ok(format!(
            "{} is no longer mirrored; the far volume {} stays until it is promoted or deleted there{}",
            term.name,
            mirror.target_name,
            describe_leftovers(&term.snapshots().unwrap_or_default())
        ))
    }

    /// Needs neither the source nor etcd, since the mode on the replicas is what keeps senders out.
    pub(crate) async fn promote(self: &Rc<Self>, caller: &Caller, term: &Term) -> Result<String> {
        let name = &term.name;
        let roll_back = |table: &Snapshots| {
            let record = term.record();
            let is_filling = record.clone_source().is_some() || record.import.is_some();
            require!(!is_filling, InvalidArgument, "{name} is being filled, and is no mirror");
            match table.mode {
                Mode::Receiving { shown: Some(id) } => {
                    Ok(Some(SnapshotChange::SetMode(Mode::RollingBack(id))))
                }
                Mode::Writable if record.upstream.is_none() => {
                    Err(refusal!(NothingToDo, "{name} is writable already"))
                }
                Mode::RollingBack(_) => Ok(None),
                Mode::Writable if !table.is_unused() => Ok(None),
                _ => Err(refusal!(
                    NoSuchSnapshot,
                    "the first transfer to {name} has not ended, so it holds no whole moment; wait \
                     for that, or delete it"
                )),
            }
        };
        // A refusal must not end the transfer.
        roll_back(&*term.served_snapshots()?)?;
        let turn = term.transfers.take_turn().await?;
        let before = term.served_snapshots()?;
        term.change_snapshots_with(roll_back).await?;
        let forgotten = self.forget_upstream(term.id).await;
        forgotten.unwrap_or_else(|error| term.log().warn(format!("{name}: {error:#}")));
        term.transfers.note_outcome(&Ok(()));
        drop(turn);
        let moment = before.mode.subject().and_then(|id| before.get(id)).map(|snapshot| {
            let time = UNIX_EPOCH + Duration::from_nanos(snapshot.created_ns);
            match snapshot.maker {
                Maker::Mirror => {
                    format!("with its data as of {}", humantime::format_rfc3339_millis(time))
                }
                _ => "with what it held before the mirror, since no transfer had ended".into(),
            }
        });
        term.record_event(None, "promoted", moment.clone());
        let awaited = || {
            let is_done = !matches!(term.snapshots()?.mode, Mode::RollingBack(_));
            (!is_done).then(|| format!("{name} undoes the difference that it had received in part"))
        };
        term.wait(caller, awaited).await?;
        let moment = moment.map(|moment| format!(", {moment}")).unwrap_or_default();
        Ok(format!("{name} is writable{moment}{}", describe_leftovers(&before)))
    }

    pub(super) async fn forget_upstream(self: &Rc<Self>, id: VolumeId) -> Result<()> {
        catalog::update(self, id, |record| {
            record.upstream = None;
            Ok(())
        })
        .await
    }
}

impl Term {
    /// Waits until the far volume has every write that was answered before this call.
    pub(crate) async fn sync_mirror(&self, caller: &Caller) -> Result<String> {
        let (transfers, name) = (&self.transfers, &self.name);
        let target = self.record().mirror.as_ref().ok_or_else(|| no_mirror(self))?.target;
        let is_mirrored = || self.record().mirror.as_ref().is_some_and(|it| it.target == target);
        // This waits for a snapshot that is being taken, which may lack the latest writes.
        let last_id = self.change_snapshots_with(|_| Ok(None)).await?.last_id;
        let has_arrived = || transfers.has_arrived_after(last_id);
        transfers.synced_after.set(Some(last_id));
        transfers.failures.set(0);
        self.announce_change();
        let awaited = || {
            let has_failed = transfers.failures.get() >= SYNC_FAILURES_MAX;
            (is_mirrored() && !has_arrived() && !has_failed).then(|| {
                match transfers.position.get() {
                    Some((done, all)) => {
                        format!("sending {name}: at {} of {}", Size(done), Size(all))
                    }
                    None => format!("sending {name}"),
                }
            })
        };
        self.wait(caller, awaited).await?;
        require!(is_mirrored(), Interrupted, "the mirror of {name} has been removed");
        match transfers.error.borrow().as_ref().filter(|_| !has_arrived()) {
            Some(error) => Err(error.code.with(format!("{error}; the relay goes on trying"))),
            None => {
                Ok(format!("the far volume has all that was written to {name} before this command"))
            }
        }
    }
}

//! Keeps a mirror's target up to date: takes snapshots, and sends the differences between them.

use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use tercet_protocol::{Maker, Mode, SECTOR_BYTES, Snapshot, SnapshotChange, Snapshots};
use tokio::time::timeout;
use tracing::info;

use super::difference::Difference;
use super::frame::{self, Holdings, Message};
use super::link::{Link, unexpected};
use super::pace::Pace;
use super::{delete_mirror_snapshots, mirror_snapshots};
use crate::catalog::{self, Mirror, Moment};
use crate::config::{MirrorAddress, Size};
use crate::relay::snapshots::now_ns;
use crate::relay::{Relay, Term};
use crate::support::off_thread;
use crate::support::refusal::{ErrorCode, Refusal, refusal, require};

/// The pause after a failure doubles from the one to the other.
const RETRY_MIN: Duration = Duration::from_millis(250);
const RETRY_MAX: Duration = Duration::from_secs(8);
/// The most snapshots that stay only because clients read them.
const READ_SNAPSHOTS_MAX: usize = 4;

/// Ends when the volume has no mirror.
pub(super) async fn keep_sending(relay: &Rc<Relay>, term: &Rc<Term>) {
    while let Some(mirror) = term.record().mirror.clone() {
        let is_same =
            || term.record().mirror.as_ref().is_some_and(|it| it.added_ns == mirror.added_ns);
        term.transfers.arrived.set(None);
        tokio::select! {
            biased;
            () = term.until(|| !is_same()) => term.transfers.note_outcome(&Ok(())),
            () = follow(relay, term, &mirror) => {}
        }
    }
}

/// A snapshot every half of the allowed lag leaves the other half for its transfer.
async fn follow(relay: &Rc<Relay>, term: &Rc<Term>, mirror: &Mirror) {
    let (transfers, period) = (&term.transfers, mirror.max_lag.0 / 2);
    let (mut addresses, mut retry, mut is_failing) = (mirror.to.clone(), RETRY_MIN, false);
    loop {
        term.until(|| term.is_serving()).await;
        let sent = send_once(relay, term, mirror, &mut addresses).await;
        if transfers.position.get().is_some() {
            retry = RETRY_MIN;
        }
        transfers.note_outcome(&sent);
        term.announce_change();
        report(term, &sent, std::mem::replace(&mut is_failing, sent.is_err()));
        if let (Ok(()), Some((id, arrived_ns))) = (&sent, transfers.arrived.get()) {
            let age = Duration::from_nanos(now_ns().saturating_sub(arrived_ns));
            let is_wanted = || transfers.synced_after.get() >= Some(id);
            _ = timeout(period.saturating_sub(age), term.until(is_wanted)).await;
        } else {
            let is_wanted = || transfers.failures.get() == 0;
            let was_wanted = timeout(retry, term.until(is_wanted)).await.is_ok();
            retry = if was_wanted { RETRY_MIN } else { (retry * 2).min(RETRY_MAX).min(period) };
        }
    }
}

fn report(term: &Term, sent: &Result<()>, was_failing: bool) {
    let cause = sent.as_ref().err().map(|error| format!("{error:#}"));
    match &cause {
        Some(cause) => term.log().warn(format!("{}: mirror: {cause}", term.name)),
        None if was_failing => info!("{}: the mirror goes on", term.name),
        None => {}
    }
    if cause.is_some() != was_failing {
        let event = if was_failing { "mirror-resumed" } else { "mirror-failed" };
        term.log().record_change("mirror", term.entry(None, event, cause));
    }
}

/// Asks each far relay in turn, until one has the volume. That one's address moves to the front.
pub(super) async fn ask_any(
    relay: &Relay,
    addresses: &mut [MirrorAddress],
    request: &Message,
) -> Result<(Link, Message)> {
    let mut failures = Vec::new();
    for index in 0..addresses.len() {
        let asked = async {
            let (secrets, config) = (relay.runtime.mirror_secrets(), &relay.runtime.config);
            let link = Link::dial(&addresses[index], &secrets, config.encryption).await?;
            link.send(request).await?;
            let answer = link.receive().await?;
            anyhow::Ok((link, answer))
        };
        match asked.await {
            Ok(answered) => {
                addresses.swap(0, index);
                return Ok(answered);
            }
            Err(error) => match Refusal::of(&error).code {
                ErrorCode::MirrorUnreachable | ErrorCode::NotServing => {
                    failures.push(format!("{}: {error:#}", addresses[index]));
                }
                _ => return Err(error),
            },
        }
    }
    Err(ErrorCode::MirrorUnreachable.with(failures.join("; ")))
}

async fn send_once(
    relay: &Rc<Relay>,
    term: &Rc<Term>,
    mirror: &Mirror,
    addresses: &mut [MirrorAddress],
) -> Result<()> {
    let open = Message::Open { source: term.id, target: mirror.target };
    let (link, Message::Holds(holdings)) = ask_any(relay, addresses, &open).await? else {
        return Err(unexpected());
    };
    link.count_in(&term.transfers.link_bytes);
    let sending = async {
        let (base, snapshot) = choose(relay, term, mirror, &holdings).await?;
        let changed_bytes = send(term, mirror, &link, base.as_ref(), &snapshot).await?;
        anyhow::Ok((snapshot, changed_bytes))
    };
    let (snapshot, changed_bytes) = link.during(sending).await?;
    term.transfers.last_bytes.set(Some((changed_bytes, link.bytes())));
    drop(link);
    delete_unneeded(relay, term, |other| other.id < snapshot.id).await?;
    note_arrival(relay, term, mirror, &snapshot).await;
    Ok(())
}

/// The record has it for the other relays, and for the next term. The mirror can go on without that.
async fn note_arrival(relay: &Rc<Relay>, term: &Term, mirror: &Mirror, snapshot: &Snapshot) {
    let arrived_ns = Some(snapshot.created_ns);
    term.transfers.arrived.set(Some((snapshot.id, snapshot.created_ns)));
    let noted = catalog::update(relay, term.id, |record| {
        let same = record.mirror.iter_mut().filter(|stored| stored.added_ns == mirror.added_ns);
        same.for_each(|stored| stored.arrived_ns = arrived_ns);
        Ok(())
    });
    noted.await.unwrap_or_else(|error| term.log().warn(format!("{}: {error:#}", term.name)));
}

/// Spares a snapshot from which a clone is being filled, and the newest few that have readers.
pub(super) async fn delete_unneeded(
    relay: &Relay,
    term: &Term,
    is_unneeded: impl Fn(&Snapshot) -> bool,
) -> Result<()> {
    let has_no_clone = |it: &Snapshot| relay.check_no_clone_needs(term.id, Some(&it.name)).is_ok();
    let table = term.served_snapshots()?;
    let read = mirror_snapshots(&table).rev().map(|it| it.id).filter(|&id| term.has_reader_of(id));
    let read: Vec<_> = read.take(READ_SNAPSHOTS_MAX).collect();
    let is_meant = |it: &Snapshot| is_unneeded(it) && has_no_clone(it) && !read.contains(&it.id);
    delete_mirror_snapshots(term, is_meant).await
}

/// The newest snapshot that the other side has too.
pub(super) fn common<'a>(table: &'a Snapshots, theirs: &[Moment]) -> Option<&'a Snapshot> {
    mirror_snapshots(table).rfind(|snapshot| theirs.contains(&Moment::of(snapshot)))
}

/// Returns the common snapshot and the one to send, and deletes the mirror's others.
async fn choose(
    relay: &Rc<Relay>,
    term: &Term,
    mirror: &Mirror,
    holdings: &Holdings,
) -> Result<(Option<Snapshot>, Snapshot)> {
    let table = term.served_snapshots()?;
    let base = common(&table, &holdings.snapshots).cloned();
    require!(
        base.is_some() || holdings.may_send_all,
        NeedsConfirmation,
        "{} and the far volume have no snapshot in common any more; run `tercet mirror add` again \
         with --overwrite, which sends all the data",
        term.name
    );
    if let Some(base) = &base {
        note_arrival(relay, term, mirror, base).await;
    }
    check_size(holdings.size_bytes, term.identity().size_bytes)?;
    let base_id = base.as_ref().map(|base| base.id);
    let partial = common(&table, holdings.partial.as_slice())
        .filter(|partial| Some(partial.id) > base_id && partial.size_bytes >= holdings.size_bytes);
    let kept = [base_id, partial.map(|partial| partial.id)];
    delete_unneeded(relay, term, |other| !kept.contains(&Some(other.id))).await?;
    match partial {
        Some(partial) => Ok((base, partial.clone())),
        None => Ok((base, take_snapshot(term, "mirror", Maker::Mirror).await?)),
    }
}

pub(super) fn check_size(target_bytes: u64, source_bytes: u64) -> Result<()> {
    require!(
        target_bytes <= source_bytes,
        InvalidArgument,
        "the far volume has {} and never shrinks, and the source has only {}; grow the source, or \
         mirror it under another name with --as",
        Size(target_bytes),
        Size(source_bytes)
    );
    Ok(())
}

/// Takes a snapshot of a writable volume, named for the present time.
pub(super) async fn take_snapshot(term: &Term, prefix: &str, maker: Maker) -> Result<Snapshot> {
    let created_ns = now_ns();
    let time = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(created_ns));
    let name = format!("{prefix}-{}", time.to_string().replace(['-', ':'], ""));
    let take = |table: &Snapshots| {
        let is_writable = table.mode == Mode::Writable;
        require!(is_writable, Busy, "{} is being rolled back or filled", term.name);
        Ok(Some(SnapshotChange::Create { name: name.clone(), created_ns, maker }))
    };
    let table = term.change_snapshots_with(take).await?;
    table.named(&name).cloned().ok_or_else(|| refusal!(NoSuchSnapshot, "{name} has been deleted"))
}

/// Returns the size of the ranges that it has sent, once the target has taken the snapshot.
async fn send(
    term: &Rc<Term>,
    mirror: &Mirror,
    link: &Link,
    base: Option<&Snapshot>,
    snapshot: &Snapshot,
) -> Result<u64> {
    let (io, size_bytes) = (term.open_io().await?, snapshot.size_bytes);
    let begin = Message::Begin {
        base: base.map(Moment::of),
        snapshot: Moment::of(snapshot),
        size_bytes,
        is_restricted: term.may_be_restricted(),
    };
    link.send(&begin).await?;
    let Message::From { offset } = link.receive().await? else { return Err(unexpected()) };
    ensure!(
        offset <= size_bytes && offset.is_multiple_of(SECTOR_BYTES.into()),
        "the far relay asks for an impossible offset"
    );
    // No batch waits for an answer, so only TCP's window limits what is on its way.
    let stream = async {
        let mut difference = Difference::new((term, &io), base, snapshot, offset);
        let (mut pace, mut changed_bytes) = (Pace::new(), 0);
        while let Some(batch) = difference.next().await? {
            let reached = batch.reached;
            changed_bytes += batch.changed_bytes();
            let frame = off_thread(|| frame::encode(&Message::Batch(batch))).await;
            pace.wait_for(frame.len() as u64, mirror.rate).await;
            link.send_frame(&frame).await?;
            term.transfers.note_position(reached, size_bytes);
        }
        anyhow::Ok(changed_bytes)
    };
    let stored = async {
        matches!(link.receive().await?, Message::Stored).then_some(()).ok_or_else(unexpected)
    };
    Ok(tokio::try_join!(stream, stored)?.0)
}

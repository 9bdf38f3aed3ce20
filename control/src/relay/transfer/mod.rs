//! Copies snapshots from one volume to another: into a clone, and to a mirror in another cluster.
//!
//! The source's relay reads a [difference](difference), and the target's relay gives it to a
//! [receiver](receiver). For a mirror, a [link](link) lies between the two.

mod clone;
mod commands;
mod difference;
mod frame;
mod link;
mod listener;
mod pace;
mod pairing;
mod receiver;
mod sender;
mod status;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use tercet_protocol::{Maker, Mode, Snapshot, SnapshotChange, SnapshotId, Snapshots};
use tokio::sync::{Mutex, MutexGuard};

use super::{Relay, Term};
use crate::catalog::Moment;
use crate::support::refusal::{Refusal, refusal};
use crate::support::waiting::Waiters;
pub(crate) use listener::listen_for_mirrors;
pub(super) use receiver::void_checkpoint;

/// What one term knows of the transfers from or to its volume.
#[derive(Default)]
pub(super) struct Transfers {
    /// The offset and the size of the one that is under way.
    position: Cell<Option<(u64, u64)>>,
    /// Why the last one has failed.
    error: RefCell<Option<Refusal>>,
    /// How many have failed since the last progress, or the last `mirror sync`.
    failures: Cell<u64>,
    /// What has crossed the link in this term.
    link_bytes: Rc<Cell<u64>>,
    /// For the last whole transfer: what has changed, and what crossed the link for that.
    last_bytes: Cell<Option<(u64, u64)>>,
    /// The newest snapshot that has arrived, and its time. The record may lag behind this.
    arrived: Cell<Option<(SnapshotId, u64)>>,
    /// A command waits for a later snapshot than this to arrive.
    synced_after: Cell<Option<SnapshotId>>,
    /// The record may have a checkpoint whose writes are lost.
    has_void_checkpoint: Cell<bool>,
    turn: Mutex<()>,
    /// How many have asked for the turn.
    turns_wanted: Cell<u64>,
    turn_waiters: Waiters,
}

/// The sole right to change a mirror's target. Whoever asks for it last gets it, since an earlier
/// holder's sender may be gone without a word.
struct Turn<'a> {
    transfers: &'a Transfers,
    number: u64,
    _lock: Option<MutexGuard<'a, ()>>,
}

impl Turn<'_> {
    /// Gives up the work as soon as another wants the turn.
    async fn unless_wanted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Transfers { turns_wanted, turn_waiters, .. } = self.transfers;
        tokio::select! {
            biased;
            () = turn_waiters.until(|| turns_wanted.get() != self.number) => {
                Err(refusal!(Interrupted, "a command or a newer connection has ended this transfer"))
            }
            result = work => result,
        }
    }
}

impl Transfers {
    async fn take_turn(&self) -> Result<Turn<'_>> {
        self.turns_wanted.update(|count| count + 1);
        self.turn_waiters.announce();
        let waiting = Turn { transfers: self, number: self.turns_wanted.get(), _lock: None };
        let lock = waiting.unless_wanted(async { Ok(self.turn.lock().await) }).await?;
        Ok(Turn { _lock: Some(lock), ..waiting })
    }

    fn note_position(&self, offset: u64, size_bytes: u64) {
        self.position.set(Some((offset, size_bytes)));
        self.error.take();
        self.failures.set(0);
    }

    fn note_outcome(&self, outcome: &Result<()>) {
        self.position.set(None);
        self.error.replace(outcome.as_ref().err().map(Refusal::of));
        self.failures.update(|count| if outcome.is_ok() { 0 } else { count + 1 });
    }

    fn has_arrived_after(&self, id: SnapshotId) -> bool {
        self.arrived.get().is_some_and(|(arrived, _)| arrived > id)
    }
}

impl Term {
    /// Says why clients cannot have the volume, if it has yet to get its first bytes from another.
    pub(super) fn check_filled(&self) -> Result<(), String> {
        let record = self.record();
        let Some(upstream) = &record.upstream else { return Ok(()) };
        let is_whole = |table: Arc<Snapshots>| {
            !table.is_unused() && table.mode != (Mode::Receiving { shown: None })
        };
        (record.clone_source().is_none() && self.snapshots().is_some_and(is_whole))
            .then_some(())
            .ok_or_else(|| format!("{} is being filled from {}", self.name, upstream.name))
    }
}

/// Fills the volume if it is a new clone, and then mirrors it whenever its record says so.
pub(super) async fn run(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    // Boxed, so that the many volumes with neither do not carry the futures' size.
    loop {
        let has_work = || term.record().clone_source().is_some() || term.record().mirror.is_some();
        term.until(has_work).await;
        Box::pin(clone::keep_filling(&relay, &term)).await;
        Box::pin(sender::keep_sending(&relay, &term)).await;
    }
}

fn creation_of(Moment { name, created_ns }: &Moment) -> SnapshotChange {
    SnapshotChange::Create { name: name.clone(), created_ns: *created_ns, maker: Maker::Mirror }
}

/// The snapshots that transfers have taken, oldest first.
fn mirror_snapshots(table: &Snapshots) -> impl DoubleEndedIterator<Item = &Snapshot> {
    table.list.iter().filter(|snapshot| snapshot.maker == Maker::Mirror)
}

async fn delete_mirror_snapshots(term: &Term, is_meant: impl Fn(&Snapshot) -> bool) -> Result<()> {
    let next = |table: &Snapshots| {
        let mut unused = mirror_snapshots(table).filter(|it| table.mode.subject() != Some(it.id));
        unused.find(|snapshot| is_meant(snapshot)).map(|it| SnapshotChange::Delete(it.id))
    };
    while next(&*term.served_snapshots()?).is_some() {
        term.change_snapshots_with(|table| Ok(next(table))).await?;
    }
    Ok(())
}

//! Keeps a term's clients and its stream in step with the access list.
//!
//! A successor takes over without etcd, so its catalogue may lack a revocation. The stream therefore
//! has the list's revision and digest, and a relay with an older list admits no network client.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tercet_protocol::{AccessState, SnapshotChange};

use crate::catalog::{self, VolumeRecord};
use crate::relay::{Relay, Term};

const RETRY_EVERY: Duration = Duration::from_millis(250);

/// Whether the record's list is the stream's, or a later one.
fn is_current(record: &VolumeRecord, stored: &AccessState) -> bool {
    let is_blank = stored.revision == 0 && stored.digest == [0; 16];
    is_blank || record.access_revision > stored.revision || record.access_digest() == stored.digest
}

impl Term {
    /// `None` until the term has served.
    pub(super) fn stored_access(&self) -> Option<AccessState> {
        self.reported(|status| status.snapshots.access).filter(|_| self.has_served())
    }

    /// Says why no network client may come yet, if none may.
    pub(crate) fn check_access_is_current(&self) -> Result<(), String> {
        match self.stored_access() {
            Some(stored) if is_current(&self.record(), &stored) => Ok(()),
            Some(_) => Err(format!(
                "the replicas of {} know of a later access list than this relay has; if that list \
                 is lost, check `tercet access list`, and confirm it with `tercet access confirm`",
                self.name
            )),
            None => Err(format!("{} is waiting for its replicas", self.name)),
        }
    }

    /// As [`check_access_is_current`](Self::check_access_is_current), but a term that has yet to serve passes.
    pub(super) fn check_access_is_not_stale(&self) -> Result<(), String> {
        if self.has_served() { self.check_access_is_current() } else { Ok(()) }
    }

    /// Also if the relay lacks the latest list.
    pub(in crate::relay) fn may_be_restricted(&self) -> bool {
        self.record().is_restricted() || self.check_access_is_current().is_err()
    }

    /// What the stream should have, if that is not what it has.
    fn access_to_store(&self) -> Option<AccessState> {
        let (record, stored) = (self.record(), self.stored_access()?);
        let wanted = AccessState {
            revision: record.access_revision.max(stored.revision),
            digest: record.access_digest(),
            writer: self.writer_to_store(stored.writer),
        };
        (wanted != stored && is_current(&record, &stored)).then_some(wanted)
    }

    /// Whether no later relay can admit a client that the record shuts out.
    pub(super) fn has_stored_access(&self) -> bool {
        let record = self.record();
        self.stored_access().is_some_and(|stored| {
            stored.digest == record.access_digest() && stored.revision >= record.access_revision
        })
    }

    /// The stream's revision, if the same list has a lower one in the record. A relay that has taken
    /// over with a catalogue of its own counts on from there.
    fn revision_to_adopt(&self) -> Option<u64> {
        let (record, stored) = (self.record(), self.stored_access()?);
        (record.access_revision < stored.revision && record.access_digest() == stored.digest)
            .then_some(stored.revision)
    }
}

pub(in crate::relay) async fn keep_access(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    tokio::join!(store_changes(&relay, &term), follow_list(&term));
    Ok(())
}

async fn store_changes(relay: &Rc<Relay>, term: &Term) {
    loop {
        let is_due = || term.access_to_store().is_some() || term.revision_to_adopt().is_some();
        term.until(|| term.is_serving() && is_due()).await;
        if let Err(error) = Box::pin(store(relay, term)).await {
            if term.is_serving() {
                term.log().warn(format!("{}: storing who may use it: {error:#}", term.name));
            }
            tokio::time::sleep(RETRY_EVERY).await;
        }
    }
}

async fn store(relay: &Rc<Relay>, term: &Term) -> Result<()> {
    term.change_snapshots_with(|_| Ok(term.access_to_store().map(SnapshotChange::SetAccess)))
        .await?;
    let Some(revision) = term.revision_to_adopt() else { return Ok(()) };
    let digest = term.record().access_digest();
    catalog::update(relay, term.id, |record| {
        if record.access_digest() == digest {
            record.access_revision = record.access_revision.max(revision);
        }
        Ok(())
    })
    .await
}

/// Closes the clients that a change of the list has shut out.
async fn follow_list(term: &Term) {
    let revisions = || (term.record().revision, term.stored_access().map(|stored| stored.revision));
    loop {
        let seen = revisions();
        // A term that has left its core has no clients.
        _ = Box::pin(term.close_unpermitted()).await;
        term.until(|| revisions() != seen).await;
    }
}

//! A volume's writers, and the rule for one that admits a single writer at a time.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use tercet_protocol::{RunId, Writer};
use tokio::time::timeout;

use super::{Applicant, Credential, Denial};
use crate::relay::Term;

/// How long a relay keeps the volume for the writer that its predecessor had. Linux's NVMe host tries
/// again every 10 s.
const KEPT_FOR: Duration = Duration::from_secs(30);
/// A writer that has just closed its connection may not have been reported yet.
const LEAVING_TIMEOUT: Duration = Duration::from_millis(300);
const STORING_TIMEOUT: Duration = Duration::from_secs(1);

/// Identifies a writer across its connections, and on every relay.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WriterId {
    id: [u8; 16],
    /// Its connections are known to be one program's or one host's.
    may_connect_twice: bool,
    /// It goes on from an earlier connection, and may send that one's writes again.
    is_back: bool,
}

fn digest(text: &str) -> [u8; 16] {
    *Sha256::digest(text).first_chunk().expect("it has 32 bytes")
}

impl WriterId {
    pub(crate) fn native(client: RunId, is_back: bool) -> Self {
        Self { id: client.0, may_connect_twice: true, is_back }
    }

    pub(crate) fn nvme(host: &str) -> Self {
        Self { id: digest(&format!("nvme {host}")), may_connect_twice: true, is_back: false }
    }

    /// NBD has no id for a client, so two connections from one place count as two writers.
    pub(crate) fn nbd(Applicant { address, credential, .. }: &Applicant) -> Self {
        let id = digest(&match credential {
            Credential::Certificate { common_name } => format!("nbd certificate {common_name}"),
            _ => format!("nbd address {address:?}"),
        });
        Self { id, may_connect_twice: false, is_back: false }
    }
}

#[derive(Default)]
pub(in crate::relay) struct Writers {
    /// One for each claim, oldest first, with who has made it.
    attached: RefCell<Vec<(usize, WriterId, String)>>,
    /// The last writer that this term has admitted.
    last: Cell<Option<[u8; 16]>>,
    /// When the term first served.
    since: Cell<Option<Instant>>,
}

/// A writer's place in a volume. Dropping it frees the place.
pub(crate) struct WriterClaim {
    number: usize,
    id: [u8; 16],
    term: std::rc::Weak<Term>,
}

impl WriterClaim {
    /// Whether it may write now. The only writer may not until every later relay would know of it.
    pub(crate) fn is_confirmed(&self) -> bool {
        let own = Some(Writer { id: self.id, is_attached: true });
        self.term.upgrade().is_some_and(|term| {
            !term.has_single_writer() || term.stored_access().is_some_and(|it| it.writer == own)
        })
    }

    /// Whether the volume has been told since to admit one writer, and has an older one.
    pub(crate) fn is_surplus(&self) -> bool {
        self.term.upgrade().filter(|term| term.has_single_writer()).is_some_and(|term| {
            term.writers.attached.borrow().first().is_some_and(|&(number, first, _)| {
                number != self.number && !(first.id == self.id && first.may_connect_twice)
            })
        })
    }
}

impl Drop for WriterClaim {
    fn drop(&mut self) {
        if let Some(term) = self.term.upgrade() {
            term.writers.attached.borrow_mut().retain(|(number, ..)| *number != self.number);
            if term.has_single_writer() {
                term.announce_change();
            }
        }
    }
}

impl Writers {
    pub(in crate::relay) fn note_served(&self) {
        self.since.set(self.since.get().or_else(|| Some(Instant::now())));
    }

    /// Who they are, each once.
    pub(in crate::relay) fn all(&self) -> Vec<String> {
        let attached = self.attached.borrow();
        let is_first = |&(index, (_, own, _)): &(usize, &(usize, WriterId, String))| {
            !own.may_connect_twice || attached[..index].iter().all(|other| other.1.id != own.id)
        };
        attached.iter().enumerate().filter(is_first).map(|(_, (.., who))| who.clone()).collect()
    }
}

impl Term {
    pub(crate) fn has_single_writer(&self) -> bool {
        self.record().settings.single_writer
    }

    /// Says why this writer may not come now, if it may not.
    pub(crate) fn check_writer(&self, wanted: WriterId) -> Result<(), Denial> {
        if !self.has_single_writer() {
            return Ok(());
        }
        let (name, writers) = (&self.name, &self.writers);
        let stored = self.stored_access();
        let stored = stored.ok_or_else(|| Denial::Later(format!("{name} is starting")))?.writer;
        let is_other = |other: WriterId| other.id != wanted.id || !wanted.may_connect_twice;
        let other = stored.filter(|stored| stored.id != wanted.id);
        let kept_for = writers.since.get().and_then(|since| KEPT_FOR.checked_sub(since.elapsed()));
        let kept_for = kept_for.filter(|_| writers.last.get().is_none());
        let last = writers.last.get().or(stored.map(|stored| stored.id));
        if writers.attached.borrow().iter().any(|&(_, other, _)| is_other(other)) {
            Err(Denial::Never(format!("{name} admits one writer at a time, and has one")))
        } else if wanted.is_back && last.is_some_and(|last| last != wanted.id) {
            Err(Denial::Never(format!(
                "{name} admits one writer at a time, and has had another since this one"
            )))
        } else if let Some(time) = kept_for.filter(|_| other.is_some_and(|it| it.is_attached)) {
            Err(Denial::Later(format!(
                "{name} admits one writer at a time, and waits {} s more for its last one to come back",
                time.as_secs() + 1
            )))
        } else {
            Ok(())
        }
    }

    /// Counts a client that may write. It must not before its claim is confirmed.
    pub(crate) fn claim_writer(
        self: &Rc<Self>,
        wanted: WriterId,
        who: &str,
    ) -> Result<WriterClaim, Denial> {
        self.check_writer(wanted)?;
        let number = self.runtime.next_number();
        self.writers.attached.borrow_mut().push((number, wanted, who.into()));
        if self.has_single_writer() {
            self.writers.last.set(Some(wanted.id));
            self.announce_change();
        }
        Ok(WriterClaim { number, id: wanted.id, term: Rc::downgrade(self) })
    }

    /// As [`claim_writer`](Self::claim_writer), for a handshake that can wait a moment. The claim is
    /// confirmed.
    pub(crate) async fn admit_writer(
        self: &Rc<Self>,
        wanted: WriterId,
        who: &str,
    ) -> Result<WriterClaim, Denial> {
        _ = timeout(LEAVING_TIMEOUT, self.until(|| self.check_writer(wanted).is_ok())).await;
        let claim = self.claim_writer(wanted, who)?;
        match timeout(STORING_TIMEOUT, self.until(|| claim.is_confirmed())).await {
            Ok(()) => Ok(claim),
            Err(_) => Err(Denial::Later(format!(
                "the replicas of {} have not yet stored who its writer is",
                self.name
            ))),
        }
    }

    /// The writer that the stream should name, which names `stored` now.
    pub(super) fn writer_to_store(&self, stored: Option<Writer>) -> Option<Writer> {
        if !self.has_single_writer() {
            self.writers.last.set(None);
            return None;
        }
        let attached = self.writers.attached.borrow().first().map(|(_, writer, _)| writer.id);
        self.writers.last.set(attached.or(self.writers.last.get()));
        let own = self.writers.last.get().map(|id| Writer { id, is_attached: attached.is_some() });
        own.or(stored)
    }
}

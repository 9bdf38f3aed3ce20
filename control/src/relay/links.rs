//! One address of a volume's replicas, and the task that keeps it connected.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use tercet_engine::{Command, VolumeCommand};
use tercet_protocol::{LINKS_MAX, ReplicaState, VolumeState};

use super::environment::Peer;
use super::integrity::Reported;
use super::lifecycle::is_vital;
use super::peers::{Cores, Dialer, Reached};
use super::{Relay, Term};
use crate::config::ReplicaAddress;
use crate::rpc::ReplicaRequest;
use crate::rpc::notes::{self, Opened};
use crate::support::word;

const LONGEST_PAUSE_WITHOUT_MAJORITY: Duration = Duration::from_millis(250);
/// A replica that has been current for this long starts the back-off afresh.
const FORGIVEN_AFTER: Duration = Duration::from_secs(1);

struct Backoff {
    first: Duration,
    factor: u32,
    longest: Duration,
}

/// Trying costs the volume nothing.
const AFTER_ABSENCE: Backoff =
    Backoff { first: Duration::from_millis(10), factor: 2, longest: Duration::from_secs(1) };
/// Each try costs a repair, and may cost the clients a pause. The first comes soon, since a replica
/// that has only stalled misses more with each moment.
const AFTER_DISMISSAL: Backoff =
    Backoff { first: Duration::from_millis(20), factor: 4, longest: Duration::from_secs(5) };

impl Backoff {
    /// Counts one more failure, and returns the pause after it.
    fn after(&self, failures: &mut u32) -> Duration {
        let growth = self.factor.saturating_pow(*failures);
        *failures = failures.saturating_add(1);
        self.first.saturating_mul(growth).min(self.longest)
    }
}

pub(super) struct Link {
    /// The link's number on the core.
    pub slot: usize,
    /// The address as the config writes it, and as the record has it.
    pub address: ReplicaAddress,
    pub absolute: ReplicaAddress,
    pub peer: Peer,
    /// Whether the core has a connection for it.
    pub is_attached: Cell<bool>,
    /// Whether the link's address has turned out to lead to this very process.
    pub is_own: Cell<bool>,
    /// The last attempt to connect failed.
    pub is_unreachable: Cell<bool>,
    /// What makes the connection that its channel is on.
    dialer: RefCell<Option<Rc<Dialer>>>,
    /// The core of the replica's process that last had the image.
    their_core: Cell<usize>,
    /// The relay ended the last connection.
    pub was_dismissed: Cell<bool>,
    /// Why it was last taken out, until it is current again.
    pub trouble: RefCell<Option<String>>,
    pub disconnections: Cell<u64>,
    /// The replica's store, as its last connection said.
    pub store: RefCell<Option<String>>,
    /// The state that the event log last heard of.
    pub recorded: Cell<Option<ReplicaState>>,
    pub since: Cell<SystemTime>,
    pub reported: Cell<Reported>,
    /// How often it was found to have gone back in time, and to have a changed image.
    pub rollbacks: Cell<u64>,
    pub image_changes: Cell<u64>,
    /// The core has been told to repair it though it is no member.
    pub is_nominated: Cell<bool>,
    is_dropped: Cell<bool>,
}

impl Link {
    pub(super) fn new(slot: usize, address: ReplicaAddress, peer: Peer) -> Self {
        Self {
            slot,
            absolute: address.absolute(),
            address,
            peer,
            is_attached: Cell::new(false),
            is_own: Cell::new(false),
            is_unreachable: Cell::new(false),
            dialer: RefCell::default(),
            their_core: Cell::new(0),
            was_dismissed: Cell::new(false),
            trouble: RefCell::default(),
            disconnections: Cell::new(0),
            store: RefCell::default(),
            recorded: Cell::new(None),
            since: Cell::new(SystemTime::now()),
            reported: Cell::default(),
            rollbacks: Cell::new(0),
            image_changes: Cell::new(0),
            is_nominated: Cell::new(false),
            is_dropped: Cell::new(false),
        }
    }

    /// The link has reached another member or volume than it should, so its name may have moved on.
    /// One that has reached another's member keeps that one out for as long as it stays connected.
    pub(super) fn doubt_address(&self) {
        self.dialer.borrow().iter().for_each(|dialer| dialer.doubt());
    }

    /// A reason is logged once, however often it recurs.
    pub(super) fn note_trouble(&self, term: &Term, state: &str, reason: String) {
        if self.trouble.replace(Some(reason.clone())).as_ref() != Some(&reason) {
            term.log().warn(format!(
                "{}: replica {} is {state}: {reason}",
                term.name(),
                self.address
            ));
        }
    }

    /// Why the link is out now. While it has a connection, an earlier reason does not count.
    pub(super) fn present_trouble(&self) -> Option<String> {
        self.trouble.borrow().clone().filter(|_| !self.is_attached.get())
    }

    /// Call when its state may have changed.
    pub(super) fn note_state(&self, term: &Term) {
        let (state, trouble) = (term.replica_state(self), self.present_trouble());
        let is_out = matches!(state, ReplicaState::Stale | ReplicaState::Down);
        // A link passes through those states whenever an epoch begins, which is no news.
        if (trouble.is_some() || !is_out) && self.recorded.replace(Some(state)) != Some(state) {
            self.since.set(SystemTime::now());
            term.log().record_state(term.entry(
                Some(&self.address),
                &word(state),
                trouble.filter(|_| is_out),
            ));
        }
    }
}

pub(super) fn differ_from_record(term: &Term) -> bool {
    let (record, links) = (term.record(), term.links.borrow());
    let is_linked = |address: &ReplicaAddress| links.iter().any(|link| link.absolute == *address);
    record.is_active()
        && (links.len() != record.replicas.len() || !record.addresses().all(is_linked))
}

/// Gives the term a link for each of its record's addresses, and no other. The caller holds `changing`.
pub(super) async fn follow_record(relay: &Rc<Relay>, term: &Rc<Term>) -> Result<()> {
    let Some(record) = Some(term.record()).filter(|record| record.is_active()) else {
        return Ok(());
    };
    for link in term.links() {
        if record.addresses().all(|address| *address != link.absolute) {
            remove(term, &link).await?;
        }
    }
    for address in record.addresses().filter(|address| term.link_at(address).is_none()) {
        let address = relay.spelling_of(term.name(), address);
        let peer = relay
            .peer_at(&address)
            .await
            .unwrap_or_else(|error| Peer::Unusable(format!("{error:#}")));
        let slot = (0..LINKS_MAX)
            .find(|&slot| term.link_in(slot).is_none())
            .context("too many addresses")?;
        term.execute(VolumeCommand::ResetLink(slot)).await?;
        let link = Rc::new(Link::new(slot, address, peer));
        term.links.borrow_mut().push(link.clone());
        start(relay, term, link);
    }
    term.announce_change();
    Ok(())
}

/// Drops a link. The caller holds `changing`.
pub(super) async fn remove(term: &Term, link: &Link) -> Result<()> {
    link.is_dropped.set(true);
    term.links.borrow_mut().retain(|other| other.slot != link.slot);
    term.announce_change();
    term.execute(VolumeCommand::ResetLink(link.slot)).await
}

pub(super) fn start(relay: &Rc<Relay>, term: &Rc<Term>, link: Rc<Link>) {
    let (for_relay, for_term) = (relay.clone(), term.clone());
    term.spawn(async move {
        tokio::select! {
            biased;
            () = for_term.until(|| link.is_dropped.get()) => Ok(()),
            result = keep_connected(&for_relay, &for_term, &link) => result,
        }
    });
}

async fn keep_connected(relay: &Rc<Relay>, term: &Term, link: &Link) -> Result<()> {
    let (mut absences, mut dismissals) = (0, 0);
    while !term.is_in(VolumeState::Fenced) {
        let attempt = connect(relay, term, link).await;
        if link.is_unreachable.replace(attempt.is_err()) != attempt.is_err() {
            term.announce_change();
        }
        match attempt {
            Ok(command) => {
                link.is_attached.set(true);
                relay.runtime.send(term.core(), command).await;
                let forgive = async {
                    proves_itself(term, link).await;
                    (absences, dismissals) = (0, 0);
                    std::future::pending().await
                };
                tokio::select! {
                    () = term.until(|| !link.is_attached.get()) => {}
                    () = forgive => {}
                }
            }
            Err(error) if cannot_start(term) && is_vital(relay, term) => return Err(error),
            Err(error) => {
                let (reason, dialer) = (format!("{error:#}"), link.dialer.borrow().clone());
                link.note_trouble(term, "down", reason.clone());
                link.note_state(term);
                // The dialler does the trying for all the links that it has.
                if let Some(dialer) = dialer
                    && dialer.outlast(&reason).await
                {
                    continue;
                }
            }
        }
        let pause = if link.was_dismissed.take() {
            AFTER_DISMISSAL.after(&mut dismissals)
        } else {
            AFTER_ABSENCE.after(&mut absences)
        };
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = async {
                tokio::time::sleep(LONGEST_PAUSE_WITHOUT_MAJORITY).await;
                term.until(|| !term.is_in(VolumeState::Serving)).await;
            } => {}
        }
    }
    Ok(())
}

async fn proves_itself(term: &Term, link: &Link) {
    term.until(|| term.replica_state(link) == ReplicaState::Current).await;
    tokio::time::sleep(FORGIVEN_AFTER).await;
}

/// Whether this process's own replicas leave no majority to wait for.
fn cannot_start(term: &Term) -> bool {
    let links = term.links.borrow();
    let failed = links
        .iter()
        .filter(|link| matches!(link.peer, Peer::Local(_)) && link.is_unreachable.get());
    links.len() - failed.count() <= links.len() / 2
}

async fn connect(relay: &Rc<Relay>, term: &Term, link: &Link) -> Result<Command> {
    let (name, identity, cluster) = (term.name(), term.identity(), relay.catalog.borrow().cluster);
    let (key, slot) = (term.key, link.slot);
    let host = match &link.peer {
        Peer::Local(host) => host.clone(),
        Peer::Unusable(reason) => bail!("{reason}; restart the relay when it works again"),
        Peer::Remote(address) => loop {
            let cores = Cores { own: term.core(), theirs: link.their_core.get() };
            let dialer = relay.dialer(address, cores);
            link.dialer.replace(Some(dialer.clone()));
            let connection = match dialer.last_outcome().await? {
                Reached::Remote(connection) => connection,
                Reached::Own(host) => break host,
            };
            link.is_own.set(false);
            let request = ReplicaRequest::Open { identity, cluster };
            let answer = connection.ask(&relay.runtime, name, request).await;
            let (reply, channel) = answer.inspect_err(|_| link.doubt_address())?;
            match notes::decode(reply.as_bytes())? {
                Opened::Here { replica, store } => {
                    link.store.replace(Some(store));
                    return Ok(Command::ConnectLink { relay: key, link: slot, replica, channel });
                }
                Opened::OnCore(core) => {
                    ensure!(link.their_core.replace(core) != core, "a malformed reply")
                }
            }
        },
    };
    link.is_own.set(true);
    let image = relay.replicas.open(&host, name, identity, cluster).await;
    let image = image.inspect_err(|_| link.doubt_address())?;
    link.store.replace(Some(image.store.name().into()));
    Ok(Command::ConnectLoopback { relay: key, link: slot, replica: image.key })
}

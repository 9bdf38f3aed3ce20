//! One image on its core, and the relays that are connected to it.

use std::sync::Arc;
use std::time::Duration;

use tercet_fabric::{Endpoint, Error};
use tercet_memory::{MEDIUM_BUFFER_BYTES, Pool, SMALL_BUFFER_BYTES};
use tercet_protocol::{
    CHUNK_BYTES, FaultKind, HEARTBEAT, Instant, Path, Replica, ReplicaId, SESSIONS_MAX, Storage,
};
use tercet_scheduler::{LONG_QUEUE_BYTES, Ledger, WakeFlag};
use tercet_store::{FileDisk, Store};

use crate::channel::Outbox;
use crate::core::Stop;
use crate::image_share::ImageShare;
use crate::wire::{RECEIVE_BATCH, path_of, sender};
use crate::{Event, ImageCounters, ReplicaKey};

/// A relay on this core lends its own buffers, and has few large ones. A hung disk may keep this
/// many that are longer than each size.
const BORROWED_MAX: [(usize, usize); 2] = [(SMALL_BUFFER_BYTES, 32), (MEDIUM_BUFFER_BYTES, 12)];

const COMPLAIN_EVERY: Duration = Duration::from_secs(5);

pub(crate) struct ReplicaVolume {
    pub key: ReplicaKey,
    /// This volume is to stop, whatever the others do.
    pub is_leaving: bool,
    replica: Replica<Store<FileDisk>>,
    sessions: [Option<Endpoint>; SESSIONS_MAX],
    pool: Pool,
    share: ImageShare,
    counters: Arc<ImageCounters>,
    has_reported_fault: bool,
    /// While it stops: when to say that it is still waiting.
    next_complaint: Option<Instant>,
    wake_flag: WakeFlag,
    /// Until then, only a message can give it anything to do.
    quiet_until: Instant,
    /// From then on, a turn looks at the disk's condition. Nothing wakes the image for that alone.
    next_look: Instant,
}

impl ReplicaVolume {
    pub(crate) fn new(
        key: ReplicaKey,
        store: Store<FileDisk>,
        pool: Pool,
        ledger: &Ledger,
        counters: Arc<ImageCounters>,
        wake_flag: &WakeFlag,
    ) -> Self {
        Self {
            key,
            is_leaving: false,
            replica: Replica::new(store),
            sessions: Default::default(),
            pool,
            share: ImageShare::new(ledger),
            counters,
            has_reported_fault: false,
            next_complaint: None,
            wake_flag: wake_flag.clone(),
            quiet_until: Instant(0),
            next_look: Instant(0),
        }
    }

    pub(crate) fn id(&self) -> ReplicaId {
        self.replica.storage().record().replica
    }

    pub(crate) fn deadline(&self) -> Instant {
        let or_never = |deadline: Option<Instant>| deadline.unwrap_or(Instant(u64::MAX));
        or_never(self.next_complaint).min(or_never(self.replica.storage().deadline()))
    }

    /// If it has nothing to do, returns until when it may be parked.
    pub(crate) fn settle(&self) -> Option<Instant> {
        (self.is_quiet() && self.sessions.iter().flatten().all(Endpoint::is_quiet))
            .then(|| self.deadline())
    }

    fn is_quiet(&self) -> bool {
        self.next_complaint.is_none()
            && self.replica.storage().is_quiet()
            && self.replica.is_quiet()
    }

    /// Keeps headroom, so that a read never waits for a buffer behind the writes that follow it.
    pub(crate) fn pool_for_sessions(&self) -> Pool {
        self.pool.keeping_headroom()
    }

    /// When all sessions are taken, one that does not own the replica makes way.
    pub(crate) fn add_session(&mut self, mut endpoint: Endpoint) {
        endpoint.wake_on_input(&self.wake_flag);
        let vacant = self.sessions.iter().position(Option::is_none);
        let session = vacant.unwrap_or(usize::from(self.replica.owner() == Some(0)));
        self.close(session);
        self.sessions[session] = Some(endpoint);
    }

    #[cold]
    #[inline(never)]
    fn close(&mut self, session: usize) {
        self.quiet_until = Instant(0);
        self.sessions[session] = None;
        self.replica.handle_disconnect(session);
    }

    #[cold]
    #[inline(never)]
    fn notice(&self, text: String, is_routine: bool, outbox: &mut Outbox) {
        outbox.push(Event::ReplicaNotice { replica: self.key, text, is_routine });
    }

    #[inline]
    pub(crate) fn turn(&mut self, now: Instant, outbox: &mut Outbox) -> bool {
        if now < self.quiet_until && self.sessions.iter().flatten().all(Endpoint::is_idle_loopback)
        {
            return false;
        }
        let worked = self.work(now, outbox);
        self.quiet_until =
            if self.is_quiet() { self.deadline().min(self.next_look) } else { Instant(0) };
        worked
    }

    #[inline(never)]
    fn work(&mut self, now: Instant, outbox: &mut Outbox) -> bool {
        self.replica.handle_time(now);
        if self.next_look <= now {
            self.next_look = now.next_multiple_of(HEARTBEAT);
            self.pool.release_unused();
        }
        let mut worked = self
            .for_each_session(outbox, |image, session, outbox| image.receive(session, now, outbox));
        worked |= self.replica.storage_mut().poll(now);
        worked |= self.replica.handle_storage();
        worked |= self.for_each_session(outbox, Self::send);

        let storage = self.replica.storage();
        if worked {
            self.share.note_work(now);
            self.counters.publish(self.replica.load());
            self.counters.log_records.set(storage.log_records());
            self.counters.syncs.set(storage.syncs());
        }
        if let Some(fault) = storage.fault().filter(|_| !self.has_reported_fault) {
            match fault.kind {
                FaultKind::Protocol => self.notice(fault.to_string(), false, outbox),
                _ => outbox.push(Event::DiskFault { replica: self.key, text: fault.to_string() }),
            }
        }
        self.has_reported_fault = storage.fault().is_some();
        worked
    }

    fn for_each_session(
        &mut self,
        outbox: &mut Outbox,
        step: impl Fn(&mut Self, usize, &mut Outbox) -> Result<bool, Error>,
    ) -> bool {
        let mut worked = false;
        for session in 0..SESSIONS_MAX {
            if self.sessions[session].is_some() {
                worked |= step(self, session, outbox).unwrap_or_else(|error| {
                    self.notice(
                        format!("a relay's connection ended: {error}"),
                        matches!(error, Error::Closed),
                        outbox,
                    );
                    self.close(session);
                    true
                });
            }
        }
        worked
    }

    fn receive(
        &mut self,
        session: usize,
        now: Instant,
        outbox: &mut Outbox,
    ) -> Result<bool, Error> {
        let (path, before) =
            (self.sessions[session].as_ref().map_or(Path::Wire, path_of), self.replica.load());
        let worked = self.take_messages(session, path, now, outbox)?;
        // A relay on this core keeps its volume to its share by itself.
        if let Some(relay) =
            self.sessions[session].as_mut().filter(|_| worked && path == Path::Wire)
        {
            let large_writes = || self.replica.storage().writes_longer_than(MEDIUM_BUFFER_BYTES);
            let has_long_queue =
                || large_writes() as u64 > LONG_QUEUE_BYTES / u64::from(CHUNK_BYTES);
            self.share.charge((before, self.replica.load()), has_long_queue, relay, now);
        }
        Ok(worked)
    }

    #[inline]
    fn take_messages(
        &mut self,
        session: usize,
        path: Path,
        now: Instant,
        outbox: &mut Outbox,
    ) -> Result<bool, Error> {
        if self.sessions[session].as_ref().is_some_and(Endpoint::is_idle_loopback) {
            return Ok(false);
        }
        let (is_borrowing, before) = (path == Path::Memory, self.replica.load());
        let mut may_be_saturated = is_borrowing && self.replica.owner() == Some(session);
        for count in 0..RECEIVE_BATCH {
            let storage = self.replica.storage();
            if may_be_saturated
                && BORROWED_MAX
                    .iter()
                    .any(|&(bytes, most)| storage.writes_longer_than(bytes) >= most)
            {
                return Ok(count > 0);
            }
            let endpoint =
                self.sessions[session].as_mut().filter(|_| self.replica.wants_input(session));
            let Some(message) = endpoint.map(Endpoint::receive).transpose()?.flatten() else {
                return Ok(count > 0);
            };
            may_be_saturated = is_borrowing
                && message.payload.as_ref().is_some_and(|data| data.len() > SMALL_BUFFER_BYTES);
            if let Err(objection) =
                self.replica.handle_message(session, &message.header, message.payload, path)
            {
                self.notice(objection.to_string(), false, outbox);
            }
            if !is_borrowing && self.share.has_had_quantum(before, self.replica.load(), now) {
                break;
            }
        }
        Ok(true)
    }

    fn send(&mut self, session: usize, _: &mut Outbox) -> Result<bool, Error> {
        if self.replica.is_deposed(session) {
            return Err(Error::Refused("a newer one has taken its place".into()));
        }
        let mut worked = false;
        let Some(endpoint) = &mut self.sessions[session] else { return Ok(false) };
        self.replica.transmit(session, sender(endpoint, &self.pool, &mut worked));
        Ok(endpoint.flush()? || worked)
    }

    /// Finishes what it has received, and makes that durable.
    pub(crate) fn stop(&mut self, now: Instant, outbox: &mut Outbox) -> Stop {
        if self.next_complaint.take_if(|due| *due <= now).is_some() {
            outbox.push(Event::ReplicaSlowToStop { replica: self.key });
        }
        self.next_complaint.get_or_insert(now + COMPLAIN_EVERY);
        let was_connected = self.sessions.iter().any(Option::is_some);
        (0..SESSIONS_MAX).for_each(|session| self.close(session));
        let store = self.replica.storage_mut();
        let was_idle = store.is_idle();
        if !store.stop() {
            return if was_idle || was_connected { Stop::Advanced } else { Stop::Waiting };
        }
        match store.fault().map(ToString::to_string) {
            None => store.disk_mut().remove_note(),
            // On a full disk, the note is all that says what it has applied.
            Some(reason) => outbox.push(Event::ReplicaFailedToStop { replica: self.key, reason }),
        }
        Stop::Done
    }
}

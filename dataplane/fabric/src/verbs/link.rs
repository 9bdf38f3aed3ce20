//! One queue pair on its core: inject, eager and rendezvous sends, and the receives for them.
//!
//! Every buffer that the card may touch is held in one of the queues here until a completion says
//! that it is done. After any error nothing more is released: the poll group keeps the whole of
//! [`PostedBuffers`] until the queue pair is destroyed.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use tercet_memory::LARGE_SENDS_MAX;
use tercet_memory::{Buffer, BufferMut, Pool};
use zerocopy::{FromZeros, IntoBytes};

use super::connection::{Connection, DEPTHS, receive_slot, send_slot};
use super::credits::{CONTROL_CREDITS, Credits, DATA_CREDITS};
use super::frame::{
    CREDIT, Content, EAGER, EAGER_BYTES_MAX, FRAME_BYTES, Frame, INJECT_BYTES_MAX, RENDEZVOUS,
    Source, WorkId,
};
use super::poll_group::CompletionHandler;
use super::qp_handle::{QpHealth, QueuePairHandle};
use super::raw::{ReceiveChain, SendChain, Verb};
use crate::{Counters, DeferredDrop, Error, Header, Message, Stall, ZERO_COPY_SMALL_BUFFERS};

/// Cards free send slots only at a signalled completion. An eighth of the queue keeps it moving.
const SIGNAL_EVERY: u64 = 16;

/// The most pulled payloads that wait in a zero-copy pool, whose large buffers others need too.
const LANDED_PULLS_MAX: usize = 6;

// One more waits with whoever received it.
const _: () = assert!(DEPTHS.receive + LANDED_PULLS_MAX < ZERO_COPY_SMALL_BUFFERS);

/// What occupies a slot of the send queue.
#[derive(Debug)]
enum Work {
    Credit,
    /// Inline or eager, by its size.
    Eager {
        header: Header,
        payload: Option<Buffer>,
    },
    /// The first step of a rendezvous. The payload waits in `offered`.
    Offer {
        header: Header,
        source: Source,
        length: usize,
    },
    /// The second step, by the receiver.
    Pull {
        header: Header,
        source: Source,
        buffer: BufferMut,
    },
}

/// A message that has arrived, in the order of arrival.
#[derive(Debug)]
enum Arrival {
    Whole(Message),
    Offered { header: Header, source: Source, length: usize },
    Pulling,
    Pulled(Message),
}

#[derive(Debug)]
struct PostedBuffers {
    sends: VecDeque<Work>,
    /// Until the peer says that it has fetched them.
    offered: VecDeque<Buffer>,
    /// The payload halves of the posted receives, except the very first, which has none.
    receives: VecDeque<BufferMut>,
}

pub(super) struct Link {
    pub(super) connection: Connection,
    pub(super) qp_health: QpHealth,
    pool: Pool,
    zero_copy_pool: Option<Pool>,
    credits: Credits,
    posted_buffers: PostedBuffers,
    sends_completed: u64,
    sends_posted: u64,
    receives_completed: u64,
    /// From receives that brought no payload, to be posted again.
    spare: Vec<BufferMut>,
    arrivals: VecDeque<Arrival>,
    offers_waiting: usize,
    pulls_in_flight: u8,
    pulls_undelivered: usize,
    send_chain: SendChain,
    receive_chain: ReceiveChain,
    counters: Arc<Counters>,
    lacks_room: Stall,
    lacks_receive_buffer: Stall,
    lacks_pull_buffer: Stall,
}

impl Link {
    pub(super) fn new(connection: Connection, pool: Pool, counters: Arc<Counters>) -> Self {
        Self {
            connection,
            qp_health: QpHealth::default(),
            pool,
            zero_copy_pool: None,
            credits: Credits::new(),
            posted_buffers: PostedBuffers {
                sends: VecDeque::with_capacity(DEPTHS.send),
                offered: VecDeque::with_capacity(LARGE_SENDS_MAX),
                receives: VecDeque::with_capacity(DEPTHS.receive),
            },
            sends_completed: 0,
            sends_posted: 0,
            receives_completed: 0,
            spare: Vec::with_capacity(DEPTHS.receive),
            arrivals: VecDeque::with_capacity(DEPTHS.receive),
            offers_waiting: 0,
            pulls_in_flight: 0,
            pulls_undelivered: 0,
            send_chain: SendChain::new(DEPTHS.send),
            receive_chain: ReceiveChain::new(DEPTHS.receive),
            counters,
            lacks_room: Stall::default(),
            lacks_receive_buffer: Stall::default(),
            lacks_pull_buffer: Stall::default(),
        }
    }

    pub(super) fn receive_into(&mut self, pool: &Pool) {
        let zero_copy_pool = self.connection.zero_copy_pool.as_ref();
        let is_registered = zero_copy_pool
            .is_some_and(|(_, zero_copy_pool)| Arc::ptr_eq(&zero_copy_pool.0, pool.region()));
        self.zero_copy_pool = is_registered.then(|| pool.clone());
    }

    fn allocate(&self, length: usize) -> Option<BufferMut> {
        let zero_copy = self.zero_copy_pool.as_ref();
        zero_copy
            .and_then(|pool| pool.allocate_from_stock(length))
            .or_else(|| self.pool.allocate(length))
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.arrivals.is_empty() && !self.lacks_receive_buffer.is_on()
    }

    pub(super) fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        let PostedBuffers { sends, offered, .. } = &mut self.posted_buffers;
        let has_room = sends.len() < DEPTHS.send
            && !(payload.is_some_and(Buffer::is_large) && offered.len() == LARGE_SENDS_MAX);
        if self.qp_health.has_failed || !has_room || !self.credits.take_for_data() {
            let Counters { credit_stalls, send_slot_stalls, .. } = &*self.counters;
            self.lacks_room.begin(if has_room { credit_stalls } else { send_slot_stalls });
            return false;
        }
        self.lacks_room.end();
        sends.push_back(match payload {
            Some(payload) if payload.is_large() => {
                let pool = self.connection.registration_of(payload);
                let address = pool.span_of(payload[..].into()).address.into();
                offered.push_back(payload.clone());
                let source = Source { address, key: pool.remote_key().into() };
                Work::Offer { header: *header, source, length: payload.len() }
            }
            _ => Work::Eager { header: *header, payload: payload.cloned() },
        });
        true
    }

    pub(super) fn is_disconnected(&self) -> bool {
        self.qp_health.is_disconnected(&self.connection.qp_handle)
    }

    pub(super) fn receive(&mut self) -> Result<Option<Message>, Error> {
        match self.arrivals.pop_front() {
            Some(Arrival::Whole(message)) => return Ok(Some(message)),
            Some(Arrival::Pulled(message)) => {
                self.pulls_undelivered -= 1;
                return Ok(Some(message));
            }
            Some(incomplete) => self.arrivals.push_front(incomplete),
            None => {}
        }
        self.qp_health.check(&self.connection.qp_handle).map(|()| None)
    }

    /// A failure shows in `receive`, after the messages that came before it.
    pub(super) fn flush(&mut self) -> bool {
        if self.qp_health.has_failed {
            return false;
        }
        let mut post = || {
            let has_posted_receives = self.post_receives()?;
            self.start_pulls();
            Ok(self.post_sends()? | has_posted_receives)
        };
        post().unwrap_or_else(|error| {
            self.qp_health.fail(error);
            true
        })
    }

    fn post_receives(&mut self) -> Result<bool, Error> {
        let Connection { qp_handle: QueuePairHandle { pair, cq_slot, .. }, staging, .. } =
            &self.connection;
        let before = self.posted_buffers.receives.len();
        for posted in
            before..usize::from(DATA_CREDITS + CONTROL_CREDITS).saturating_sub(self.arrivals.len())
        {
            let Some(buffer) = self.spare.pop().or_else(|| self.allocate(EAGER_BYTES_MAX)) else {
                self.lacks_receive_buffer.begin(&self.counters.buffer_stalls);
                break;
            };
            self.lacks_receive_buffer.end();
            let number = self.receives_completed.max(1) + posted as u64;
            let frame = staging.span(receive_slot(number), FRAME_BYTES);
            let id = WorkId::new(cq_slot, true, number).encode();
            self.receive_chain.push(id, frame, Some(self.connection.target(&buffer)));
            self.posted_buffers.receives.push_back(buffer);
        }
        // SAFETY: each buffer stays untouched in `receives` until its completion, and there are as
        // many frame slots as receives can be posted.
        unsafe { pair.post_receives(&mut self.receive_chain)? };
        self.credits.note_posted(self.posted_buffers.receives.len());
        Ok(self.posted_buffers.receives.len() > before)
    }

    fn start_pulls(&mut self) {
        if self.offers_waiting == 0 {
            return;
        }
        for index in 0..self.arrivals.len() {
            let Arrival::Offered { header, source, length } = self.arrivals[index] else {
                continue;
            };
            if self.pulls_in_flight >= self.connection.reads_max
                || self.posted_buffers.sends.len() >= DEPTHS.send
                || (self.zero_copy_pool.is_some() && self.pulls_undelivered >= LANDED_PULLS_MAX)
            {
                return;
            }
            let Some(buffer) = self.allocate(length) else {
                return self.lacks_pull_buffer.begin(&self.counters.buffer_stalls);
            };
            self.lacks_pull_buffer.end();
            self.posted_buffers.sends.push_back(Work::Pull { header, source, buffer });
            self.arrivals[index] = Arrival::Pulling;
            self.offers_waiting -= 1;
            self.pulls_in_flight += 1;
            self.pulls_undelivered += 1;
        }
    }

    fn post_sends(&mut self) -> Result<bool, Error> {
        let first_new = (self.sends_posted - self.sends_completed) as usize;
        let sends = &mut self.posted_buffers.sends;
        // The acceptor cannot know that the dialer is ready until it has received a message from
        // it.
        let may_speak = self.connection.is_dialer || self.receives_completed > 0;
        let has_ride = sends.range(first_new..).any(|work| !matches!(work, Work::Pull { .. }));
        if may_speak && !has_ride && sends.len() < DEPTHS.send && self.credits.take_for_control() {
            sends.push_back(Work::Credit);
        }
        let mut holds_payload = false;
        for index in first_new..self.posted_buffers.sends.len() {
            let number = self.sends_posted;
            let verb = self.prepare(index, send_slot(number));
            self.sends_posted += 1;
            holds_payload |= matches!(verb, Verb::Send(_, Some(_)));
            let ends_burst = holds_payload && index + 1 == self.posted_buffers.sends.len();
            let signalled = matches!(verb, Verb::Read { .. })
                || self.sends_posted.is_multiple_of(SIGNAL_EVERY)
                || (ends_burst && self.connection.settings.releases_promptly);
            self.counters.sends.add(1);
            self.counters.signalled_sends.add(signalled.into());
            self.counters.inline_sends.add(matches!(verb, Verb::SendInline(_)).into());
            self.send_chain.push(
                WorkId::new(&self.connection.qp_handle.cq_slot, false, number).encode(),
                verb,
                signalled,
            );
        }
        // SAFETY: each request's buffer stays in `sends`, and its frame slot unused, until a
        // completion of it or of a later request. A link never leaves the thread that polls its queue.
        unsafe { self.connection.qp_handle.pair.post_sends(&mut self.send_chain)? };
        let has_posted = self.posted_buffers.sends.len() > first_new;
        self.counters.doorbells.add(has_posted.into());
        Ok(has_posted)
    }

    /// Writes the work's frame into its slot, and says how to send it.
    fn prepare(&mut self, index: usize, slot: usize) -> Verb {
        let Connection { qp_handle: QueuePairHandle { pair, .. }, staging, .. } = &self.connection;
        let inline_bytes = pair.inline_bytes().min(INJECT_BYTES_MAX);
        let (kind, header, length, copied, gathered) = match &self.posted_buffers.sends[index] {
            Work::Pull { source, buffer, .. } => {
                let (remote_address, remote_key) = (source.address.get(), source.key.get());
                return Verb::Read {
                    into: self.connection.target(buffer),
                    remote_address,
                    remote_key,
                };
            }
            Work::Credit => (CREDIT, [0; size_of::<Header>()], 0, &[][..], None),
            Work::Offer { header, source, length } => {
                (RENDEZVOUS, *header, *length, source.as_bytes(), None)
            }
            Work::Eager { header, payload: None } => (EAGER, *header, 0, &[][..], None),
            Work::Eager { header, payload: Some(small) }
                if FRAME_BYTES + small.len() <= inline_bytes =>
            {
                (EAGER, *header, small.len(), &small[..], None)
            }
            Work::Eager { header, payload: Some(large) } => {
                let span = self.connection.registration_of(large).span_of(large[..].into());
                (EAGER, *header, large.len(), &[][..], Some(span))
            }
        };
        let grants = self.credits.announce();
        let frame = Frame { kind, grants, payload_bytes: (length as u32).into(), header };
        // SAFETY: there are as many slots as the send queue is deep, so this one's last request has
        // completed. Frame and copy together are at most INJECT_BYTES_MAX, a slot's size.
        unsafe {
            staging.write(slot, frame.as_bytes());
            staging.write(slot + FRAME_BYTES, copied);
        }
        let span = staging.span(slot, FRAME_BYTES + copied.len());
        if gathered.is_none() && span.length as usize <= inline_bytes {
            Verb::SendInline(span)
        } else {
            Verb::Send(span, gathered)
        }
    }
}

impl CompletionHandler for Link {
    fn qp_handle(&self) -> &QueuePairHandle {
        &self.connection.qp_handle
    }

    fn qp_health(&mut self) -> &mut QpHealth {
        &mut self.qp_health
    }

    fn complete_sends(&mut self, number: u16) -> Result<(), Error> {
        let count = u64::from(number.wrapping_sub(self.sends_completed as u16)) + 1;
        if count > self.sends_posted - self.sends_completed {
            return Err(Error::Rdma("the card completed a send that was not posted".into()));
        }
        self.sends_completed += count;
        for work in self.posted_buffers.sends.drain(..count as usize) {
            if let Work::Pull { header, buffer, .. } = work {
                let arrival =
                    self.arrivals.iter_mut().find(|arrival| matches!(arrival, Arrival::Pulling));
                *arrival.expect("pulls complete in the order of their arrivals") =
                    Arrival::Pulled(Message { header, payload: Some(buffer.freeze()) });
                self.pulls_in_flight -= 1;
                self.credits.note_pulled();
            }
        }
        Ok(())
    }

    fn complete_receive(&mut self, number: u16, bytes: usize) -> Result<(), Error> {
        if number != self.receives_completed as u16 {
            return Err(Error::Rdma("the card completed a receive out of order".into()));
        }
        let mut frame = Frame::new_zeroed();
        // SAFETY: this slot's receive has completed, and is posted again only later.
        unsafe {
            self.connection
                .staging
                .read(receive_slot(self.receives_completed), frame.as_mut_bytes())
        };
        let buffer = (self.receives_completed > 0)
            .then(|| self.posted_buffers.receives.pop_front())
            .flatten();
        self.receives_completed += 1;
        let rest = bytes.checked_sub(FRAME_BYTES).ok_or(Error::Malformed("a short frame"))?;
        let rest = buffer.as_deref().unwrap_or_default().get(..rest);
        let content =
            frame.content(rest.ok_or(Error::Malformed("a frame that overran its buffer"))?)?;
        let pulled = usize::from(self.credits.receive(frame.grants, frame.kind == CREDIT)?);
        if pulled > self.posted_buffers.offered.len() {
            return Err(Error::Malformed("a receipt for a payload that was never offered"));
        }
        self.posted_buffers.offered.drain(..pulled);

        let header = frame.header;
        let (arrival, unused) = match (content, buffer) {
            (Content::Credit, buffer) => (None, buffer),
            (Content::Eager { length: 0 }, buffer) => {
                (Some(Arrival::Whole(Message { header, payload: None })), buffer)
            }
            (Content::Eager { length }, buffer) => {
                let mut buffer = buffer.expect("its bytes were found there");
                buffer.truncate(length);
                (Some(Arrival::Whole(Message { header, payload: Some(buffer.freeze()) })), None)
            }
            (Content::Rendezvous { source, length }, buffer) => {
                self.offers_waiting += 1;
                (Some(Arrival::Offered { header, source, length }), buffer)
            }
        };
        self.arrivals.extend(arrival);
        self.spare.extend(unused);
        Ok(())
    }

    fn into_parts(self) -> (DeferredDrop, Box<dyn Any>) {
        (Box::new(self.connection), Box::new(self.posted_buffers))
    }
}

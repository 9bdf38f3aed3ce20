//! One host's queue pair on its core.
//!
//! Every buffer that the card may touch is held in [`PostedBuffers`] until a completion says that it is
//! done. After any error nothing more is released, until the queue pair is destroyed.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use tercet_memory::{Buffer, BufferMut, Pool};
use tercet_scheduler::WakeFlag;

use super::super::frame::WorkId;
use super::super::poll_group::{Attached, CompletionHandler};
use super::super::qp_handle::{QpHealth, QueuePairHandle};
use super::super::raw::{ReceiveChain, Registration, SendChain, Verb};
use super::{COMMAND_BYTES, Connection, DATA_BYTES_MAX, RESPONSE_BYTES, Registered, SEND_DEPTH};
use crate::{Counters, DeferredDrop, Error, Poller};

/// Cards free send slots only at a signalled completion.
const SIGNAL_EVERY: u64 = 16;
/// Fetched or being fetched, and not yet taken. Each is a buffer that others need too.
const PULLS_MAX: usize = 8;

/// A place in the host's memory.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

#[derive(Debug)]
pub struct Capsule {
    pub command: [u8; COMMAND_BYTES],
    pub data: Option<Buffer>,
    /// The data had landed in the connection's own memory.
    pub was_copied: bool,
}

enum Work {
    Pull { tag: u8, buffer: BufferMut },
    Push(Buffer),
    Respond,
}

struct PostedBuffers {
    sends: VecDeque<Work>,
    /// The data halves of the posted receives. `None` stands for the connection's own slot.
    receives: VecDeque<Option<BufferMut>>,
}

struct Link {
    connection: Connection,
    qp_health: QpHealth,
    zero_copy_pool: Option<Pool>,
    /// Until it is open, one for each response: a receive that was posted sooner would miss the pool.
    receives_wanted: usize,
    posted_buffers: PostedBuffers,
    /// Completed receives, with their lengths of data. Their slots are not posted again meanwhile.
    arrivals: VecDeque<(usize, Option<BufferMut>)>,
    receives_taken: u64,
    sends_completed: u64,
    pulls_in_flight: usize,
    pulled: VecDeque<(u8, Buffer)>,
    bytes_pushing: usize,
    send_chain: SendChain,
    receive_chain: ReceiveChain,
    sends_unposted: bool,
    counters: Arc<Counters>,
}

impl Link {
    fn check(&mut self) -> Result<(), Error> {
        self.qp_health.check(&self.connection.qp_handle)
    }

    fn registration_of(&self, is_in: impl Fn(&Registration) -> bool) -> &Registration {
        self.connection.pools.iter().find(|pool| is_in(pool)).expect("a pool that it was given")
    }

    fn next_send(&self) -> u64 {
        self.sends_completed + self.posted_buffers.sends.len() as u64
    }

    fn queue(&mut self, work: Work, verb: Verb, is_awaited: bool) {
        assert!(self.posted_buffers.sends.len() < SEND_DEPTH);
        let number = self.next_send();
        let signalled = is_awaited || (number + 1).is_multiple_of(SIGNAL_EVERY);
        let id = WorkId::new(&self.connection.qp_handle.cq_slot, false, number).encode();
        self.posted_buffers.sends.push_back(work);
        self.send_chain.push(id, verb, signalled);
        self.sends_unposted = true;
        self.counters.sends.add(1);
        self.counters.signalled_sends.add(signalled.into());
    }

    fn push(&mut self, to: Remote, buffer: Buffer, is_awaited: bool) {
        let from = self.registration_of(|pool| buffer.is_in(pool.region()));
        let from = from.span_of(buffer[..].into());
        let verb = Verb::Write { from, remote_address: to.address, remote_key: to.key };
        self.bytes_pushing += buffer.len();
        self.queue(Work::Push(buffer), verb, is_awaited);
    }

    fn post_receives(&mut self) -> Result<bool, Error> {
        let in_use = self.arrivals.len() + self.posted_buffers.receives.len();
        for place in in_use..self.receives_wanted {
            let Connection { qp_handle, own, layout, .. } = &self.connection;
            let number = self.receives_taken + place as u64;
            let buffer =
                self.zero_copy_pool.as_ref().and_then(|pool| pool.allocate(DATA_BYTES_MAX));
            let data = match &buffer {
                Some(buffer) => self
                    .registration_of(|pool| buffer.is_in(pool.region()))
                    .span_of(buffer.as_raw()),
                None => own.span(layout.data(number), DATA_BYTES_MAX),
            };
            let id = WorkId::new(&qp_handle.cq_slot, true, number).encode();
            self.receive_chain.push(
                id,
                own.span(layout.command(number), COMMAND_BYTES),
                Some(data),
            );
            self.posted_buffers.receives.push_back(buffer);
        }
        // SAFETY: each buffer stays untouched in `receives` until its completion. There are as many
        // slots as receives that are posted or not yet taken.
        unsafe { self.connection.qp_handle.pair.post_receives(&mut self.receive_chain)? };
        Ok(in_use < self.receives_wanted)
    }

    /// Receives go first, since a response lets the host send another capsule.
    fn post(&mut self) -> Result<bool, Error> {
        let has_posted_receives = self.post_receives()?;
        // SAFETY: each request's buffer stays in `sends`, and its response slot unused, until a
        // completion of it or of a later request. A link never leaves the thread that polls its queue.
        unsafe { self.connection.qp_handle.pair.post_sends(&mut self.send_chain)? };
        let has_posted_sends = std::mem::take(&mut self.sends_unposted);
        self.counters.doorbells.add(has_posted_sends.into());
        Ok(has_posted_receives || has_posted_sends)
    }

    fn take_capsule(&mut self, pool: &Pool) -> Option<Capsule> {
        let (Connection { own, layout, .. }, number) = (&self.connection, self.receives_taken);
        let (length, landed) = self.arrivals.front_mut()?;
        let (length, was_copied) = (*length, *length > 0 && landed.is_none());
        let mut data = landed.take().filter(|_| length > 0);
        if was_copied {
            // SAFETY: this slot's receive has completed, and is posted again only once it is taken.
            unsafe { own.read(layout.data(number), data.insert(pool.allocate(length)?)) };
        }
        let mut command = [0; COMMAND_BYTES];
        // SAFETY: as above.
        unsafe { own.read(layout.command(number), &mut command) };
        self.arrivals.pop_front();
        self.receives_taken += 1;
        if self.receives_wanted < layout.depth {
            self.receives_wanted = 0;
        }
        let data = data.map(|mut data| {
            data.truncate(length);
            data.freeze()
        });
        Some(Capsule { command, data, was_copied })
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
        let count = usize::from(number.wrapping_sub(self.sends_completed as u16)) + 1;
        if count > self.posted_buffers.sends.len() {
            return Err(Error::Rdma("the card completed a send that was not posted".into()));
        }
        self.sends_completed += count as u64;
        for work in self.posted_buffers.sends.drain(..count) {
            match work {
                Work::Pull { tag, buffer } => {
                    self.pulls_in_flight -= 1;
                    self.pulled.push_back((tag, buffer.freeze()));
                }
                Work::Push(buffer) => self.bytes_pushing -= buffer.len(),
                Work::Respond => {}
            }
        }
        Ok(())
    }

    fn complete_receive(&mut self, number: u16, bytes: usize) -> Result<(), Error> {
        let is_next = number == (self.receives_taken + self.arrivals.len() as u64) as u16;
        let buffer = is_next.then(|| self.posted_buffers.receives.pop_front()).flatten();
        let buffer = buffer
            .ok_or_else(|| Error::Rdma("the card completed a receive out of order".into()))?;
        let length = bytes.checked_sub(COMMAND_BYTES).filter(|&length| length <= DATA_BYTES_MAX);
        let length = length.ok_or(Error::Malformed("a capsule without a whole command"))?;
        self.arrivals.push_back((length, buffer));
        Ok(())
    }

    fn into_parts(self) -> (DeferredDrop, Box<dyn Any>) {
        (Box::new(self.connection), Box::new(self.posted_buffers))
    }
}

/// An NVMe host's RDMA connection. Buffers must be of the pool that it was accepted for, or of one
/// that was added.
#[derive(Debug)]
pub struct Endpoint(Attached<Link>);

impl Endpoint {
    /// # Panics
    /// If the poller is not that of the connection's [`EndpointContext`](crate::EndpointContext).
    pub fn new(connection: Connection, poller: &mut Poller) -> Result<Self, Error> {
        let depth = connection.layout.depth;
        let mut receives = VecDeque::with_capacity(depth);
        receives.push_back(None);
        let link = Link {
            connection,
            qp_health: QpHealth::default(),
            zero_copy_pool: None,
            receives_wanted: 1,
            posted_buffers: PostedBuffers { sends: VecDeque::with_capacity(SEND_DEPTH), receives },
            arrivals: VecDeque::with_capacity(depth),
            receives_taken: 0,
            sends_completed: 0,
            pulls_in_flight: 0,
            pulled: VecDeque::with_capacity(PULLS_MAX),
            bytes_pushing: 0,
            send_chain: SendChain::new(SEND_DEPTH),
            receive_chain: ReceiveChain::new(depth),
            sends_unposted: false,
            counters: poller.counters.clone(),
        };
        Attached::new(link, poller).map(Self)
    }

    pub fn wake_on_input(&mut self, wake_flag: &WakeFlag) {
        self.0.with(|link| link.qp_health.wake_flag = wake_flag.clone());
    }

    /// With `zero_copy_pool`, which is that pool, receives are posted there from now on.
    pub fn add_pool(&mut self, Registered(pools): Registered, zero_copy_pool: Option<Pool>) {
        self.0.with(|link| {
            assert!(Arc::ptr_eq(pools[0].domain(), link.connection.own.domain()));
            link.connection.pools.extend(pools);
            link.zero_copy_pool = zero_copy_pool;
        });
    }

    /// Makes room for as many capsules as the host has asked for.
    pub fn open(&mut self) {
        self.0.with(|link| link.receives_wanted = link.connection.layout.depth);
    }

    pub fn has_capsule(&self) -> bool {
        self.0.with(|link| !link.arrivals.is_empty())
    }

    /// `None` also while its data needs a buffer and the pool has none.
    pub fn take_capsule(&mut self, pool: &Pool) -> Option<Capsule> {
        self.0.with(|link| link.take_capsule(pool))
    }

    /// A READ that the card had to hold back would hold up all that follows it.
    pub fn can_pull(&self) -> bool {
        self.0.with(|link| {
            link.posted_buffers.sends.len() < SEND_DEPTH
                && link.pulls_in_flight < link.connection.reads_max.into()
                && link.pulls_in_flight + link.pulled.len() < PULLS_MAX
        })
    }

    /// Fills the buffer from the host's memory. Only if it [can](Self::can_pull).
    pub fn pull(&mut self, tag: u8, from: Remote, buffer: BufferMut) {
        self.0.with(|link| {
            let into = link.registration_of(|pool| buffer.is_in(pool.region()));
            let into = into.span_of(buffer.as_raw());
            let verb = Verb::Read { into, remote_address: from.address, remote_key: from.key };
            link.pulls_in_flight += 1;
            link.queue(Work::Pull { tag, buffer }, verb, true);
        });
    }

    pub fn take_pulled(&mut self) -> Option<(u8, Buffer)> {
        self.0.with(|link| link.pulled.pop_front())
    }

    pub fn can_respond(&self) -> bool {
        self.0.with(|link| link.posted_buffers.sends.len() + 2 <= SEND_DEPTH)
    }

    pub fn can_send_from(&self, buffer: &Buffer) -> bool {
        self.0.with(|link| link.connection.pools.iter().any(|pool| buffer.is_in(pool.region())))
    }

    /// Writes data to the host's memory, ahead of its response. Only if it [can](Self::can_respond).
    pub fn push(&mut self, to: Remote, buffer: Buffer) {
        self.0.with(|link| link.push(to, buffer, true));
    }

    /// Writes the data to the host's memory, and then sends the response, which also invalidates a
    /// key if the card can. Only if it [can](Self::can_respond).
    pub fn respond(
        &mut self,
        response: &[u8; RESPONSE_BYTES],
        data: Option<(Remote, Buffer)>,
        invalidates: Option<u32>,
    ) {
        self.0.with(|link| {
            let has_data = data.is_some();
            if let Some((to, buffer)) = data {
                link.push(to, buffer, false);
            }
            assert!(link.posted_buffers.sends.len() < SEND_DEPTH);
            let Connection { qp_handle, own, layout, can_invalidate, .. } = &link.connection;
            let slot = layout.response(link.next_send());
            // SAFETY: there are as many slots as the send queue is deep, and that has room, so this
            // one's last request has completed.
            unsafe { own.write(slot, response) };
            let from = own.span(slot, RESPONSE_BYTES);
            let is_inline = qp_handle.pair.inline_bytes() >= RESPONSE_BYTES;
            let verb = match invalidates.filter(|_| *can_invalidate) {
                Some(remote_key) => Verb::Invalidate { from, is_inline, remote_key },
                None if is_inline => Verb::SendInline(from),
                None => Verb::Send(from, None),
            };
            link.counters.inline_sends.add(is_inline.into());
            link.queue(Work::Respond, verb, has_data);
            link.receives_wanted = link.receives_wanted.max(1);
        });
    }

    /// Data that is not known to have reached the host.
    pub fn bytes_pushing(&self) -> usize {
        self.0.with(|link| link.bytes_pushing)
    }

    /// The count of completed sends, which rises as the card gets on. The last few responses are
    /// counted only after later ones.
    pub fn sends_completed(&self) -> u64 {
        self.0.with(|link| link.sends_completed)
    }

    /// Whether the card holds a buffer for a transfer.
    pub fn is_transferring(&self) -> bool {
        self.0.with(|link| link.bytes_pushing + link.pulls_in_flight > 0)
    }

    pub fn holds_scarce_buffer(&self) -> bool {
        let is_scarce = |work: &Work| match work {
            Work::Pull { buffer, .. } => buffer.is_scarce(),
            Work::Push(buffer) => buffer.is_scarce(),
            Work::Respond => false,
        };
        self.0.with(|link| link.posted_buffers.sends.iter().any(is_scarce))
    }

    /// Starts all that is queued, with one doorbell. Says whether it did anything.
    pub fn flush(&mut self) -> Result<bool, Error> {
        self.0.with(|link| {
            link.check()?;
            link.post().inspect_err(|_| link.qp_health.has_failed = true)
        })
    }

    /// Fails once the connection has ended.
    pub fn check(&mut self) -> Result<(), Error> {
        self.0.with(Link::check)
    }

    /// Whether it can do without a turn until its wake flag is raised.
    pub fn is_quiet(&self) -> bool {
        self.0.with(|link| {
            let is_disconnected = link.qp_health.is_disconnected(&link.connection.qp_handle);
            link.arrivals.is_empty() && link.pulled.is_empty() && !is_disconnected
        })
    }
}

//! Messages between processes through shared memory. While both ends are awake there is no system
//! call: a socket only wakes a sleeper, and another tells the control thread of the peer's death.

#[cfg(feature = "fuzzing")]
mod fuzzing;
#[cfg(test)]
mod model;
mod rings;
mod setup;
mod watchlist;

use std::rc::Rc;
use std::sync::Arc;

use rustix::net::{RecvFlags, SendFlags, recv, send};
use tercet_memory::{Buffer, Pool};
use tercet_scheduler::WakeFlag;

use crate::disconnect::DisconnectSignal;
use crate::error::During;
use crate::{Counters, Error, Header, Message, Poller, Stall, Watch};
#[cfg(feature = "fuzzing")]
pub use fuzzing::fuzz_rings;
use rings::Producer;
use setup::LivenessSocket;
pub(crate) use setup::{Connection, Invitation, join};
use watchlist::Watched;
pub(crate) use watchlist::Watchlist;

#[derive(Debug)]
pub(crate) struct Endpoint {
    watched: Rc<Watched>,
    watchlist: Rc<Watchlist>,
    producer: Producer,
    pool: Pool,
    doorbell: Watch,
    disconnect_signal: Arc<DisconnectSignal>,
    has_produced: bool,
    has_consumed: bool,
    counters: Arc<Counters>,
    lacks_room: Stall,
    pub lacks_buffer: Stall,
    _liveness_socket: LivenessSocket,
}

impl Endpoint {
    pub(crate) fn new(connection: Connection, poller: &Poller, pool: Pool) -> Result<Self, Error> {
        let Connection { rings, doorbell, disconnect_signal, liveness_socket } = connection;
        Ok(Self {
            watched: poller.rings.add(rings),
            watchlist: poller.rings.clone(),
            producer: Producer::new(),
            pool,
            doorbell: Watch::new(&poller.sources, doorbell).during("watching a doorbell")?,
            disconnect_signal,
            has_produced: false,
            has_consumed: false,
            counters: poller.counters.clone(),
            lacks_room: Stall::default(),
            lacks_buffer: Stall::default(),
            _liveness_socket: liveness_socket,
        })
    }

    pub(crate) fn wake_on_input(&mut self, wake_flag: &WakeFlag) {
        self.watched.wake_flag.replace(wake_flag.clone());
        self.doorbell.wake_on_input(wake_flag);
    }

    pub(crate) fn is_quiet(&self) -> bool {
        !self.lacks_buffer.is_on()
    }

    #[inline(never)]
    pub(crate) fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        let payload = payload.map_or(&[][..], |payload| payload);
        if !self.producer.push(&self.watched.rings, header, payload) {
            self.lacks_room.begin(&self.counters.credit_stalls);
            return false;
        }
        self.lacks_room.end();
        self.counters.sends.add(1);
        self.has_produced = true;
        true
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.disconnect_signal.has_happened()
    }

    #[inline(never)]
    pub(crate) fn flush(&mut self) -> Result<bool, Error> {
        self.watchlist.rouse(&self.watched);
        // A ring has disarmed this end, even if it was for a message that is long handled. So it
        // counts as work, or the core would sleep with nobody left to wake it.
        let was_rung = self.doorbell.take_readable()
            && recv(self.doorbell.fd(), &mut [0; 64], RecvFlags::DONTWAIT)
                .is_ok_and(|(count, _)| count > 0);
        let Watched { rings, consumer, .. } = &*self.watched;
        let has_produced = std::mem::take(&mut self.has_produced);
        let has_consumed = std::mem::take(&mut self.has_consumed);
        if has_consumed {
            consumer.get().publish(rings);
        }
        if (has_produced || has_consumed) && rings.take_need_to_wake_peer(has_produced) {
            // A full socket means that the peer has wake-ups to spare.
            _ = send(self.doorbell.fd(), &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            self.counters.doorbells.add(1);
        }
        Ok(has_produced || has_consumed || was_rung)
    }

    #[inline(never)]
    pub(crate) fn receive(&mut self) -> Result<Option<Message>, Error> {
        // Read first, so that everything which the peer sent before it left is delivered.
        let is_disconnected = self.disconnect_signal.has_happened();
        let (rings, mut consumer) = (&self.watched.rings, self.watched.consumer.get());
        let Some(length) = consumer.peek(rings)? else {
            self.lacks_buffer.end();
            return if is_disconnected { Err(Error::Closed) } else { Ok(None) };
        };
        let mut payload = None;
        if length > 0 {
            let Some(buffer) = self.pool.allocate(length) else {
                self.lacks_buffer.begin(&self.counters.buffer_stalls);
                return Ok(None);
            };
            payload = Some(buffer);
        }
        self.lacks_buffer.end();
        let header = consumer.pop(rings, payload.as_deref_mut().unwrap_or_default());
        consumer.prefetch_next(rings);
        self.watched.consumer.set(consumer);
        self.counters.completions.add(1);
        self.has_consumed = true;
        Ok(Some(Message { header, payload: payload.map(|payload| payload.freeze()) }))
    }
}

//! Messages between processes through shared memory. While both ends are awake there is no system
//! call: a socket only wakes a sleeper, and another tells the control thread of the peer's death.

#[cfg(feature = "fuzzing")]
mod fuzzing;
#[cfg(test)]
mod model;
mod rings;
mod setup;

use std::rc::Rc;
use std::sync::Arc;

use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::error::During;
use crate::waker::Severance;
use crate::{Buffer, Error, Header, Message, Poller, Pool, Watch};
#[cfg(feature = "fuzzing")]
pub use fuzzing::fuzz_rings;
pub(crate) use rings::Rings;
use rings::{Consumer, Producer};
use setup::Lifeline;
pub(crate) use setup::{Connection, Invitation, join};

#[derive(Debug)]
pub(crate) struct Endpoint {
    rings: Rc<Rings>,
    producer: Producer,
    consumer: Consumer,
    pool: Pool,
    doorbell: Watch,
    severance: Arc<Severance>,
    has_produced: bool,
    has_consumed: bool,
    pub is_starved: bool,
    _lifeline: Lifeline,
}

impl Endpoint {
    pub(crate) fn new(
        connection: Connection,
        poller: &mut Poller,
        pool: Pool,
    ) -> Result<Self, Error> {
        let Connection { rings, doorbell, severance, lifeline } = connection;
        let rings = Rc::new(rings);
        poller.rings.retain(|rings| rings.strong_count() > 0);
        poller.rings.push(Rc::downgrade(&rings));
        Ok(Self {
            rings,
            producer: Producer::new(),
            consumer: Consumer::default(),
            pool,
            doorbell: Watch::new(&poller.sources, doorbell).during("watching a doorbell")?,
            severance,
            has_produced: false,
            has_consumed: false,
            is_starved: false,
            _lifeline: lifeline,
        })
    }

    pub(crate) fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        let payload = payload.map_or(&[][..], |payload| payload);
        let was_taken = self.producer.push(&self.rings, header, payload);
        self.has_produced |= was_taken;
        was_taken
    }

    pub(crate) fn is_severed(&self) -> bool {
        self.severance.has_happened()
    }

    pub(crate) fn flush(&mut self) -> Result<bool, Error> {
        // A ring has disarmed this end, even if it was for a message that is long handled. So it
        // counts as work, or the core would sleep with nobody left to wake it.
        let was_rung = self.doorbell.take_readable()
            && recv(self.doorbell.fd(), &mut [0; 64], RecvFlags::DONTWAIT)
                .is_ok_and(|(count, _)| count > 0);
        let has_produced = std::mem::take(&mut self.has_produced);
        let has_consumed = std::mem::take(&mut self.has_consumed);
        if has_consumed {
            self.consumer.publish(&self.rings);
        }
        if (has_produced || has_consumed) && self.rings.take_need_to_wake_peer(has_produced) {
            // A full socket means that the peer has wake-ups to spare.
            _ = send(self.doorbell.fd(), &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        Ok(has_produced || has_consumed || was_rung)
    }

    pub(crate) fn receive(&mut self) -> Result<Option<Message>, Error> {
        // Read first, so that everything which the peer sent before it left is delivered.
        let is_severed = self.severance.has_happened();
        self.is_starved = false;
        let Some(length) = self.consumer.peek(&self.rings)? else {
            return if is_severed { Err(Error::Closed) } else { Ok(None) };
        };
        let mut payload = None;
        if length > 0 {
            let Some(buffer) = self.pool.allocate(length) else {
                self.is_starved = true;
                return Ok(None);
            };
            payload = Some(buffer);
        }
        let header = self.consumer.pop(&self.rings, payload.as_deref_mut().unwrap_or_default());
        self.has_consumed = true;
        Ok(Some(Message { header, payload: payload.map(|payload| payload.freeze()) }))
    }
}

//! The one message interface, and the choice of provider behind it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use tercet_memory::{Buffer, Pool, Region};
use tercet_scheduler::WakeFlag;

use crate::error::During;
#[cfg(feature = "verbs")]
use crate::verbs;
use crate::{DataSocket, Error, Poller, loopback, multiplexer, shm, tcp};

/// With the fabric's own 8 bytes this makes 48, which every card sends inline.
pub type Header = [u8; 40];

#[derive(Debug)]
pub struct Message {
    pub header: Header,
    /// Never empty.
    pub payload: Option<Buffer>,
}

/// An authenticated connection on its way from the control thread to its core.
#[derive(Debug)]
pub struct Connection(pub(crate) Established);

#[derive(Debug)]
pub(crate) enum Established {
    Shm(shm::Connection),
    Tcp(DataSocket),
    #[cfg(feature = "verbs")]
    Verbs(verbs::Connection),
}

impl Connection {
    /// One end of a pair of stream sockets whose other end stays in this process. It has no
    /// handshake, and frames its messages as TCP does.
    pub fn over_stream(socket: OwnedFd) -> Self {
        Self(Established::Tcp(socket.into()))
    }

    /// As [`Endpoint::holds_no_buffers`].
    pub fn holds_no_buffers(&self) -> bool {
        matches!(self.0, Established::Shm(_))
    }

    /// Incoming payloads land in `pool`, and outgoing ones must come from the same memory.
    ///
    /// # Panics
    /// If the poller or the pool is not that of the connection's [`EndpointContext`](crate::EndpointContext).
    pub fn attach(self, poller: &mut Poller, pool: Pool) -> Result<Endpoint, Error> {
        Ok(Endpoint(match self.0 {
            Established::Shm(shm) => Provider::Shm(shm::Endpoint::new(shm, poller, pool)?),
            Established::Tcp(socket) => {
                let socket = poller.socket(socket).during("watching a socket")?;
                Provider::Tcp(tcp::Endpoint::new(socket, pool, poller.counters.clone()))
            }
            #[cfg(feature = "verbs")]
            Established::Verbs(verbs) => {
                Provider::Verbs(verbs::Endpoint::new(verbs, poller, pool)?)
            }
        }))
    }
}

/// A reliable, ordered stream of messages in both directions. After an error, drop it: messages
/// that were sent may or may not have arrived.
#[derive(Debug)]
pub struct Endpoint(Provider);

#[derive(Debug)]
enum Provider {
    Channel(multiplexer::Channel),
    Loopback(loopback::Endpoint),
    Shm(shm::Endpoint),
    Tcp(tcp::Endpoint),
    #[cfg(feature = "verbs")]
    Verbs(verbs::Endpoint),
}

macro_rules! on_provider {
    ($provider:expr, $($call:tt)*) => {
        match $provider {
            Provider::Channel(endpoint) => endpoint.$($call)*,
            Provider::Loopback(endpoint) => endpoint.$($call)*,
            Provider::Shm(endpoint) => endpoint.$($call)*,
            Provider::Tcp(endpoint) => endpoint.$($call)*,
            #[cfg(feature = "verbs")]
            Provider::Verbs(endpoint) => endpoint.$($call)*,
        }
    };
}

impl Endpoint {
    /// Two ends on one core, which pass buffers without copying them.
    pub fn loopback() -> (Self, Self) {
        let (near, far) = loopback::pair();
        (Self(Provider::Loopback(near)), Self(Provider::Loopback(far)))
    }

    pub(crate) fn of_channel(channel: multiplexer::Channel) -> Self {
        Self(Provider::Channel(channel))
    }

    /// Asks the other end of a channel to send less for a while. Any other endpoint ignores this.
    pub fn ask_to_yield(&mut self, with_rests: bool) {
        if let Provider::Channel(channel) = &mut self.0 {
            channel.ask_to_yield(with_rests);
        }
    }

    /// What the other end has last given to [`ask_to_yield`](Self::ask_to_yield), once.
    #[inline]
    pub fn take_yield_request(&mut self) -> Option<bool> {
        if let Provider::Channel(channel) = &mut self.0 {
            channel.take_yield_request()
        } else {
            None
        }
    }

    /// Whether its payloads are the sender's own buffers.
    pub fn is_loopback(&self) -> bool {
        matches!(self.0, Provider::Loopback(_))
    }

    /// False for a payload in memory that its card has not registered.
    #[cfg_attr(not(feature = "verbs"), allow(unused_variables, reason = "only verbs registers"))]
    #[inline]
    pub(crate) fn can_send(&self, payload: &Buffer) -> bool {
        match &self.0 {
            #[cfg(feature = "verbs")]
            Provider::Verbs(endpoint) => endpoint.can_send(payload),
            _ => true,
        }
    }

    /// Whether it is a loopback with nothing on its way, which is cheap to know.
    #[inline]
    pub fn is_idle_loopback(&self) -> bool {
        matches!(&self.0, Provider::Loopback(endpoint) if endpoint.is_quiet())
    }

    /// Whether it keeps no buffer between calls, whatever the peer does.
    pub fn holds_no_buffers(&self) -> bool {
        matches!(self.0, Provider::Shm(_))
    }

    /// Whether the last [`receive`](Self::receive) left a message for want of a buffer. Only for an
    /// endpoint that holds none.
    pub fn is_starved(&self) -> bool {
        matches!(&self.0, Provider::Shm(endpoint) if endpoint.lacks_buffer.is_on())
    }

    /// Whether it is known to have ended, though messages from before that may still be waiting.
    pub fn is_disconnected(&self) -> bool {
        match &self.0 {
            Provider::Channel(endpoint) => endpoint.is_disconnected(),
            Provider::Shm(endpoint) => endpoint.is_disconnected(),
            Provider::Tcp(endpoint) => endpoint.is_disconnected(),
            #[cfg(feature = "verbs")]
            Provider::Verbs(endpoint) => endpoint.is_disconnected(),
            Provider::Loopback(_) => false,
        }
    }

    /// Raises the wake flag whenever something comes for it, or it ends.
    pub fn wake_on_input(&mut self, wake_flag: &WakeFlag) {
        on_provider!(&mut self.0, wake_on_input(wake_flag));
    }

    /// After a turn without work: whether it can do without another until its wake flag is raised. Room for
    /// a message that was refused need not raise it.
    pub fn is_quiet(&self) -> bool {
        on_provider!(&self.0, is_quiet()) && !self.is_disconnected()
    }

    /// Makes payloads land in this pool where they can, if it is its owner's [`ZeroCopyPool`](crate::ZeroCopyPool).
    #[cfg_attr(not(feature = "verbs"), allow(unused_variables, reason = "only a card needs that"))]
    pub fn receive_into(&mut self, pool: &Pool) {
        #[cfg(feature = "verbs")]
        if let Provider::Verbs(endpoint) = &mut self.0 {
            endpoint.receive_into(pool);
        }
    }

    /// Lets it send payloads from this memory too. It blocks, and the peer may then read all of it.
    #[cfg_attr(not(feature = "verbs"), allow(unused_variables, reason = "only verbs registers"))]
    pub fn register(&mut self, region: &Arc<Region>) -> Result<(), Error> {
        match &mut self.0 {
            #[cfg(feature = "verbs")]
            Provider::Verbs(endpoint) => endpoint.register(region),
            _ => Ok(()),
        }
    }

    /// Queues a message for the next [`flush`](Self::flush). False if there is no room at present.
    #[must_use]
    #[inline(always)]
    pub fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        let payload = payload.filter(|payload| !payload.is_empty());
        on_provider!(&mut self.0, send(header, payload))
    }

    /// Starts all that is queued, with one doorbell. Call it every turn, after receiving, even with
    /// nothing to send: it also returns credits. Says whether it did anything.
    #[inline(always)]
    pub fn flush(&mut self) -> Result<bool, Error> {
        on_provider!(&mut self.0, flush())
    }

    /// The next message. `None` also while the pool has no buffer for its payload.
    #[inline(always)]
    pub fn receive(&mut self) -> Result<Option<Message>, Error> {
        on_provider!(&mut self.0, receive())
    }
}

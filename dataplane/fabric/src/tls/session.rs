//! Both directions of a connection whose handshake is over. It does no I/O of its own: each call
//! takes a closure that moves bytes, and returns 0 when it cannot at present.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};

use rustls::{AlertDescription, Side};

use super::inbound::{End, Inbound};
use super::keys::Keys;
use super::outbound::Outbound;

/// The keys of a connection, and all that has been read from it and not yet taken.
pub struct Session {
    inbound: Box<Inbound>,
    pub(super) outbound: Box<Outbound>,
}

impl Session {
    pub(super) fn new(side: Side, client: Keys, server: Keys) -> Self {
        let (ours, theirs) = if side == Side::Client { (client, server) } else { (server, client) };
        Self { inbound: Inbound::new(theirs, side).into(), outbound: Outbound::new(ours).into() }
    }

    /// Whether [`receive`](Self::receive) has something to do without reading.
    pub(crate) fn has_input(&self) -> bool {
        self.inbound.has_input()
    }

    /// Fills the pieces, unless `read` runs dry. An error comes after the bytes that were before it,
    /// and then at each call. The end of the stream is `UnexpectedEof`, from `read` too.
    pub(crate) fn receive(
        &mut self,
        pieces: &mut [IoSliceMut<'_>],
        read: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.inbound.receive(pieces, read)
    }

    /// Counts bytes only once `write` has taken their records, so nothing is ever left to flush. In
    /// return, the next call must start with the bytes that this one has not counted.
    pub(crate) fn send(
        &mut self,
        pieces: &[IoSlice<'_>],
        write: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.outbound.owes_key_update |= std::mem::take(&mut self.inbound.wants_key_update);
        self.outbound.send(pieces, write)
    }

    /// Tells the peer that nothing more will come, or what it has done wrong. Returns whether
    /// `write` has taken that.
    pub(crate) fn close(
        &mut self,
        write: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        match self.inbound.end {
            Some(End::Alerted(_)) => Ok(true),
            Some(End::Violation(alert, _)) => self.outbound.end(alert, write),
            _ => self.outbound.end(AlertDescription::CloseNotify, write),
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Session(..)")
    }
}

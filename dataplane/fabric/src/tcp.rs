//! Messages over a TCP stream: a little-endian payload length, the header, then the payload.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use arrayvec::ArrayVec;
use tercet_memory::LARGE_SENDS_MAX;
use tercet_memory::{BUFFER_BYTES_MAX, Buffer, BufferMut, Pool};
use tercet_scheduler::WakeFlag;

use crate::error::During;
use crate::{Counters, Error, Header, Message, Socket, Stall};

const LENGTH_BYTES: usize = size_of::<u32>();
const PREFIX_BYTES: usize = LENGTH_BYTES + size_of::<Header>();
const SEND_DEPTH: usize = 128;
/// Small messages are read in batches through this much; large payloads go straight to the pool.
const STAGING_BYTES: usize = 64 << 10;

#[derive(Debug)]
struct Outgoing {
    prefix: [u8; PREFIX_BYTES],
    payload: Option<Buffer>,
}

impl Outgoing {
    fn payload(&self) -> &[u8] {
        self.payload.as_deref().unwrap_or_default()
    }
}

#[derive(Debug)]
struct Partial {
    header: Header,
    payload: BufferMut,
    filled: usize,
}

#[derive(Debug)]
pub(crate) struct Endpoint {
    socket: Socket,
    pool: Pool,
    outgoing: VecDeque<Outgoing>,
    large_outgoing: usize,
    /// How much of the first outgoing message the kernel has taken.
    written: usize,
    staging: Box<[u8]>,
    staged: Range<usize>,
    partial: Option<Partial>,
    counters: Arc<Counters>,
    lacks_room: Stall,
    lacks_buffer: Stall,
}

impl Endpoint {
    pub(crate) fn new(socket: Socket, pool: Pool, counters: Arc<Counters>) -> Self {
        // A session reads in batches itself, so its payloads need not pass through here.
        let staging_bytes = if socket.is_encrypted() { PREFIX_BYTES } else { STAGING_BYTES };
        Self {
            socket,
            pool,
            outgoing: VecDeque::with_capacity(SEND_DEPTH),
            large_outgoing: 0,
            written: 0,
            staging: vec![0; staging_bytes].into(),
            staged: 0..0,
            partial: None,
            counters,
            lacks_room: Stall::default(),
            lacks_buffer: Stall::default(),
        }
    }

    pub(crate) fn wake_on_input(&mut self, wake_flag: &WakeFlag) {
        self.socket.wake_on_input(wake_flag);
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.socket.is_closed()
    }

    pub(crate) fn is_quiet(&self) -> bool {
        (self.outgoing.is_empty() || !self.socket.may_have_room())
            && self.staged.len() < PREFIX_BYTES
            && !self.socket.may_have_input()
    }

    #[inline(never)]
    pub(crate) fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        let is_large = payload.is_some_and(Buffer::is_large);
        if self.outgoing.len() == SEND_DEPTH || (is_large && self.large_outgoing == LARGE_SENDS_MAX)
        {
            self.lacks_room.begin(&self.counters.send_slot_stalls);
            return false;
        }
        self.lacks_room.end();
        self.large_outgoing += usize::from(is_large);
        self.counters.sends.add(1);
        let length = payload.map_or(0, |payload| payload.len() as u32);
        let mut prefix = [0; PREFIX_BYTES];
        prefix[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        prefix[LENGTH_BYTES..].copy_from_slice(header);
        self.outgoing.push_back(Outgoing { prefix, payload: payload.cloned() });
        true
    }

    #[inline(never)]
    pub(crate) fn flush(&mut self) -> Result<bool, Error> {
        if self.outgoing.is_empty() || !self.socket.may_have_room() {
            return Ok(false);
        }
        let count = {
            let pieces =
                self.outgoing.iter().flat_map(|message| [&message.prefix, message.payload()]);
            let mut pieces: ArrayVec<_, { 2 * SEND_DEPTH }> =
                pieces.filter(|piece| !piece.is_empty()).map(IoSlice::new).collect();
            let mut unwritten = &mut pieces[..];
            IoSlice::advance_slices(&mut unwritten, self.written);
            self.socket.send(unwritten).during("sending")?
        };
        self.counters.doorbells.add(1);
        self.written += count;
        while let Some(rest) = (self.outgoing.front())
            .and_then(|first| self.written.checked_sub(PREFIX_BYTES + first.payload().len()))
        {
            self.written = rest;
            let sent = self.outgoing.pop_front().and_then(|sent| sent.payload);
            self.large_outgoing -= usize::from(sent.is_some_and(|sent| sent.is_large()));
        }
        Ok(count > 0)
    }

    #[inline(never)]
    pub(crate) fn receive(&mut self) -> Result<Option<Message>, Error> {
        if self.partial.is_none() {
            let Some((length, header)) = self.peek_prefix()? else { return Ok(None) };
            if length == 0 {
                self.counters.completions.add(1);
                self.staged.start += PREFIX_BYTES;
                return Ok(Some(Message { header, payload: None }));
            }
            let Some(mut payload) = self.pool.allocate(length) else {
                self.lacks_buffer.begin(&self.counters.buffer_stalls);
                return Ok(None);
            };
            self.lacks_buffer.end();
            self.staged.start += PREFIX_BYTES;
            let filled = length.min(self.staged.len());
            payload[..filled].copy_from_slice(&self.staging[self.staged.start..][..filled]);
            self.staged.start += filled;
            self.partial = Some(Partial { header, payload, filled });
        }
        if let Some(Partial { payload, filled, .. }) = &mut self.partial {
            *filled += self.socket.receive(&mut payload[*filled..]).during("receiving")?;
        }
        let whole = self.partial.take_if(|partial| partial.filled == partial.payload.len());
        self.counters.completions.add(whole.is_some().into());
        Ok(whole
            .map(|whole| Message { header: whole.header, payload: Some(whole.payload.freeze()) }))
    }

    fn peek_prefix(&mut self) -> Result<Option<(usize, Header)>, Error> {
        if self.staged.len() < PREFIX_BYTES && self.socket.may_have_input() {
            self.staging.copy_within(self.staged.clone(), 0);
            self.staged = 0..self.staged.len();
            let vacant = &mut self.staging[self.staged.end..];
            self.staged.end += self.socket.receive(vacant).during("receiving")?;
        }
        let prefix = self.staging[self.staged.clone()].split_first_chunk::<LENGTH_BYTES>();
        let Some((length, Some(header))) =
            prefix.map(|(length, rest)| (length, rest.first_chunk()))
        else {
            return Ok(None);
        };
        match u32::from_le_bytes(*length) as usize {
            length @ 0..=BUFFER_BYTES_MAX => Ok(Some((length, *header))),
            _ => Err(Error::Malformed("a payload over 128 KiB")),
        }
    }
}

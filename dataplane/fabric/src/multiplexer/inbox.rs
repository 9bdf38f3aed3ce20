//! The messages that have come for one channel, until its owner takes them.
//!
//! A payload arrives in a buffer of the connection's. If the owner does not take it in that turn, it
//! moves to the owner's pool, or else to ordinary memory. So a channel that is stuck keeps no buffer
//! that the others need.

use std::collections::VecDeque;
use std::io::Read;

use tercet_memory::{Buffer, Pool};

use super::WINDOW;
use crate::{Header, Message};

#[derive(Debug)]
enum Payload {
    None,
    Buffer(Buffer),
    /// Its length. The bytes are the next in `spilled`.
    Spilled(usize),
}

#[derive(Debug)]
pub(super) struct Inbox {
    pool: Pool,
    messages: VecDeque<(Header, Payload)>,
    /// How many of the last messages may still be in the connection's buffers.
    fresh: usize,
    spilled: VecDeque<u8>,
}

impl Inbox {
    pub(super) fn new(pool: Pool) -> Self {
        let messages = VecDeque::with_capacity(WINDOW.messages as usize);
        Self { pool, messages, fresh: 0, spilled: VecDeque::new() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    #[inline]
    pub(super) fn push(&mut self, Message { header, payload }: Message) {
        self.messages.push_back((header, payload.map_or(Payload::None, Payload::Buffer)));
        self.fresh += 1;
    }

    /// `None` also while the owner's pool has no buffer for the payload.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<Message> {
        let (_, payload) = self.messages.front_mut()?;
        match payload {
            Payload::None => {}
            Payload::Buffer(buffer) => self.pool.adopt(buffer).then_some(())?,
            Payload::Spilled(length) => {
                let mut buffer = self.pool.allocate(*length)?;
                self.spilled.read_exact(&mut buffer).expect("its bytes were put there");
                *payload = Payload::Buffer(buffer.freeze());
            }
        }
        let (header, payload) = self.messages.pop_front()?;
        self.fresh = self.fresh.min(self.messages.len());
        if self.messages.is_empty() {
            // This starts the ring at its front again, so that most of it is never touched.
            self.messages.clear();
        }
        let payload = if let Payload::Buffer(buffer) = payload { Some(buffer) } else { None };
        Some(Message { header, payload })
    }

    /// Gives back the connection's buffers. Returns whether that has taken ordinary memory.
    #[inline]
    pub(super) fn settle(&mut self) -> bool {
        let (first, had_memory) = (self.messages.len() - self.fresh, self.spilled.capacity() > 0);
        for (_, payload) in self.messages.range_mut(first..) {
            let Payload::Buffer(buffer) = payload else { continue };
            // After one has been spilled, a later one must not take the buffer that it waits for.
            if !self.spilled.is_empty() || !self.pool.adopt(buffer) {
                self.spilled.reserve_exact(WINDOW.bytes as usize - self.spilled.len());
                self.spilled.extend(&buffer[..]);
                *payload = Payload::Spilled(buffer.len());
            }
        }
        self.fresh = 0;
        !had_memory && self.spilled.capacity() > 0
    }

    /// Frees the ordinary memory, and returns true, unless that is in use.
    pub(super) fn shrink(&mut self) -> bool {
        if self.spilled.is_empty() {
            self.spilled = VecDeque::new();
        }
        self.spilled.is_empty()
    }
}

//! Turns bytes into records.

use std::io::{self, IoSlice};
use std::ops::Range;

use rustls::AlertDescription;

use super::keys::{Keys, TAG_BYTES};
use super::{
    ALERT, APPLICATION_DATA, BUFFER_BYTES, CONTENT_BYTES_MAX, HANDSHAKE, HEADER_BYTES, KEY_UPDATE,
};

/// AES-GCM keeps its safety margin for 2^24.5 full records under one key (RFC 8446, section 5.5).
pub(super) const RECORDS_PER_KEY: u64 = 1 << 23;

const OVERHEAD_BYTES: usize = HEADER_BYTES + 1 + TAG_BYTES;
const UPDATE_NOT_REQUESTED: [u8; 5] = [KEY_UPDATE, 0, 0, 1, 0];

/// Reads across the pieces of one call.
struct Cursor<'a> {
    piece: &'a [u8],
    later: std::slice::Iter<'a, IoSlice<'a>>,
}

impl<'a> Cursor<'a> {
    /// Gives `visit` the next `length` bytes, each part with its offset among them.
    fn advance(&mut self, length: usize, mut visit: impl FnMut(usize, &'a [u8])) {
        let mut done = 0;
        while done < length {
            if self.piece.is_empty() {
                self.piece = self.later.next().expect("the pieces hold that much");
            }
            let (part, rest) = self.piece.split_at(self.piece.len().min(length - done));
            visit(done, part);
            (self.piece, done) = (rest, done + part.len());
        }
    }
}

pub(super) struct Outbound {
    pub keys: Keys,
    buffer: Box<[u8]>,
    unwritten: Range<usize>,
    /// The caller's bytes that the records in the buffer hold.
    sealed_bytes: usize,
    pub owes_key_update: bool,
    has_ended: bool,
}

impl Outbound {
    pub(super) fn new(keys: Keys) -> Self {
        Self {
            keys,
            buffer: vec![0; BUFFER_BYTES].into(),
            unwritten: 0..0,
            sealed_bytes: 0,
            owes_key_update: false,
            has_ended: false,
        }
    }

    pub(super) fn send(
        &mut self,
        pieces: &[IoSlice<'_>],
        mut write: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if self.has_ended {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let offered: usize = pieces.iter().map(|piece| piece.len()).sum();
        if offered < self.sealed_bytes {
            return Err(io::Error::other("a write followed one that was given up"));
        }
        let (mut cursor, mut sent) = (Cursor { piece: &[], later: pieces.iter() }, 0);
        cursor.advance(self.sealed_bytes, |_, _| {});
        while self.drain(&mut write)? {
            sent += std::mem::take(&mut self.sealed_bytes);
            if sent == offered {
                break;
            }
            self.fill(&mut cursor, offered - sent);
        }
        Ok(sent)
    }

    /// Returns whether the alert has left. Nothing can follow it.
    pub(super) fn end(
        &mut self,
        alert: AlertDescription,
        mut write: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        if !self.has_ended {
            if !self.drain(&mut write)? {
                return Ok(false);
            }
            let level = if alert == AlertDescription::CloseNotify { 1 } else { 2 };
            self.push(ALERT, &[level, alert.into()]);
            self.has_ended = true;
        }
        self.drain(&mut write)
    }

    /// Returns whether the buffer is empty.
    fn drain(&mut self, write: &mut impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<bool> {
        while !self.unwritten.is_empty() {
            match write(&self.buffer[self.unwritten.clone()])? {
                0 => return Ok(false),
                count => self.unwritten.start += count,
            }
        }
        self.unwritten = 0..0;
        Ok(true)
    }

    /// Seals up to `available` bytes into the empty buffer.
    fn fill(&mut self, cursor: &mut Cursor<'_>, available: usize) {
        if std::mem::take(&mut self.owes_key_update) || self.keys.sequence >= RECORDS_PER_KEY {
            self.push(HANDSHAKE, &UPDATE_NOT_REQUESTED);
            self.keys.update();
        }
        loop {
            let vacant = &mut self.buffer[self.unwritten.end..];
            let room = vacant.len().saturating_sub(OVERHEAD_BYTES);
            let length = (available - self.sealed_bytes).min(CONTENT_BYTES_MAX);
            if length == 0 || length > room {
                return;
            }
            cursor.advance(length, |offset, part| {
                vacant[HEADER_BYTES + offset..][..part.len()].copy_from_slice(part)
            });
            self.unwritten.end += self.keys.seal(vacant, APPLICATION_DATA, length);
            self.sealed_bytes += length;
        }
    }

    #[cold]
    fn push(&mut self, kind: u8, content: &[u8]) {
        let vacant = &mut self.buffer[self.unwritten.end..];
        vacant[HEADER_BYTES..][..content.len()].copy_from_slice(content);
        self.unwritten.end += self.keys.seal(vacant, kind, content.len());
    }
}

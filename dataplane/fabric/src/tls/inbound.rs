//! Turns records into bytes. No byte of a record comes out before all of it has proved authentic.

use std::io::{self, IoSliceMut};
use std::ops::Range;

use arrayvec::ArrayVec;
use rustls::{AlertDescription, Side};

use super::keys::Keys;
use super::{
    ALERT, APPLICATION_DATA, BUFFER_BYTES, CIPHERTEXT_BYTES_MAX, CONTENT_BYTES_MAX, HANDSHAKE,
    HEADER_BYTES, KEY_UPDATE, NEW_SESSION_TICKET,
};

/// In one read. A key update takes microseconds, so a flood of them could hold up a core.
const KEY_UPDATES_MAX: u32 = 32;

/// Why no more bytes will come.
#[derive(Clone, Copy, Debug)]
pub(super) enum End {
    Closed,
    Failed(io::ErrorKind),
    Alerted(AlertDescription),
    /// The alert to answer with, and what the peer sent.
    Violation(AlertDescription, &'static str),
}

impl From<End> for io::Error {
    #[cold]
    fn from(end: End) -> Self {
        let cause = match end {
            End::Closed => return io::ErrorKind::UnexpectedEof.into(),
            End::Failed(kind) => return kind.into(),
            End::Alerted(alert) => format!("the peer ended TLS with the alert {alert:?}"),
            End::Violation(_, what) => format!("TLS: received {what}"),
        };
        Self::new(io::ErrorKind::InvalidData, cause)
    }
}

fn unexpected(what: &'static str) -> End {
    End::Violation(AlertDescription::UnexpectedMessage, what)
}

const TOO_LONG: End = End::Violation(AlertDescription::RecordOverflow, "a record that is too long");
const NOT_AUTHENTIC: End = End::Violation(
    AlertDescription::BadRecordMac,
    "a record that was changed, repeated or moved on its way",
);

/// A handshake message after the handshake. It may span records.
#[derive(Default)]
struct Message {
    header: ArrayVec<u8, 4>,
    body_bytes_left: usize,
}

pub(super) struct Inbound {
    keys: Keys,
    side: Side,
    buffer: Box<[u8]>,
    /// What is left of the content of the record that was opened last.
    content: Range<usize>,
    unopened: Range<usize>,
    message: Message,
    key_updates: u32,
    /// The peer has asked for a key update, and the other direction does not know yet.
    pub wants_key_update: bool,
    pub end: Option<End>,
}

impl Inbound {
    pub(super) fn new(keys: Keys, side: Side) -> Self {
        Self {
            keys,
            side,
            buffer: vec![0; BUFFER_BYTES].into(),
            content: 0..0,
            unopened: 0..0,
            message: Message::default(),
            key_updates: 0,
            wants_key_update: false,
            end: None,
        }
    }

    pub(super) fn has_input(&self) -> bool {
        !self.content.is_empty() || self.end.is_some() || !matches!(self.next_record(), Ok(None))
    }

    pub(super) fn receive(
        &mut self,
        pieces: &mut [IoSliceMut<'_>],
        mut read: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let mut received = 0;
        for piece in pieces {
            let mut vacant = &mut piece[..];
            while !vacant.is_empty() {
                if self.content.is_empty() && !self.find_content(&mut read) {
                    return match self.end {
                        Some(end) if received == 0 => Err(end.into()),
                        _ => Ok(received),
                    };
                }
                let (filled, rest) = vacant.split_at_mut(vacant.len().min(self.content.len()));
                filled.copy_from_slice(&self.buffer[self.content.start..][..filled.len()]);
                self.content.start += filled.len();
                (vacant, received) = (rest, received + filled.len());
            }
        }
        Ok(received)
    }

    /// Opens records, and reads, until there is content. Returns whether there is.
    fn find_content(&mut self, read: &mut impl FnMut(&mut [u8]) -> io::Result<usize>) -> bool {
        while self.content.is_empty() && self.end.is_none() {
            let progress = self.next_record().and_then(|length| match length {
                Some(length) => self.open(length).map(|()| true),
                None => self.read_more(read),
            });
            match progress {
                Ok(true) => {}
                Ok(false) => break,
                Err(end) => self.end = Some(end),
            }
        }
        !self.content.is_empty()
    }

    /// The length of the next record, if all of it is in the buffer.
    fn next_record(&self) -> Result<Option<usize>, End> {
        let Some(&[kind, _, _, high, low]) = self.buffer[self.unopened.clone()].first_chunk()
        else {
            return Ok(None);
        };
        let length = usize::from(u16::from_be_bytes([high, low]));
        if kind != APPLICATION_DATA {
            return Err(unexpected("something that is not an encrypted record"));
        }
        if length > CIPHERTEXT_BYTES_MAX {
            return Err(TOO_LONG);
        }
        Ok(Some(HEADER_BYTES + length).filter(|&length| length <= self.unopened.len()))
    }

    fn read_more(
        &mut self,
        read: &mut impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> Result<bool, End> {
        if self.unopened.start > 0 {
            self.buffer.copy_within(self.unopened.clone(), 0);
            self.unopened = 0..self.unopened.len();
        }
        let count = read(&mut self.buffer[self.unopened.end..]);
        let count = count.map_err(|cause| End::Failed(cause.kind()))?;
        self.unopened.end += count;
        self.key_updates = 0;
        Ok(count > 0)
    }

    fn open(&mut self, length: usize) -> Result<(), End> {
        let start = self.unopened.start;
        self.unopened.start += length;
        let inner = self.keys.open(&mut self.buffer[start..][..length]).ok_or(NOT_AUTHENTIC)?;
        if inner.len() > CONTENT_BYTES_MAX + 1 {
            return Err(TOO_LONG);
        }
        // The content's type is the last byte before the padding of zeros.
        let content_bytes = inner.iter().rposition(|&byte| byte != 0);
        let content_bytes = content_bytes.ok_or(unexpected("a record without a type"))?;
        let content = start + HEADER_BYTES..start + HEADER_BYTES + content_bytes;
        match inner[content_bytes] {
            HANDSHAKE if content_bytes > 0 => self.take_messages(content),
            _ if !self.message.header.is_empty() => {
                Err(unexpected("a record in the middle of a handshake message"))
            }
            APPLICATION_DATA => {
                self.content = content;
                Ok(())
            }
            ALERT => self.take_alert(content),
            _ => Err(unexpected("a record of an unknown type")),
        }
    }

    #[cold]
    fn take_alert(&self, content: Range<usize>) -> Result<(), End> {
        let &[_level, description] = &self.buffer[content] else {
            return Err(End::Violation(AlertDescription::DecodeError, "a malformed alert"));
        };
        match AlertDescription::from(description) {
            AlertDescription::CloseNotify => Err(End::Closed),
            // A close_notify follows this one.
            AlertDescription::UserCanceled => Ok(()),
            alert => Err(End::Alerted(alert)),
        }
    }

    #[cold]
    fn take_messages(&mut self, mut content: Range<usize>) -> Result<(), End> {
        while let Some(index) = content.next() {
            let (byte, Message { header, body_bytes_left }) =
                (self.buffer[index], &mut self.message);
            match header[..] {
                [] | [_] | [_, _] => header.push(byte),
                [kind, high, middle] => {
                    *body_bytes_left = u32::from_be_bytes([0, high, middle, byte]) as usize;
                    match (kind, *body_bytes_left, self.side) {
                        (KEY_UPDATE, 1, _) | (NEW_SESSION_TICKET, 1.., Side::Client) => {}
                        _ => return Err(unexpected("a handshake message that is not due")),
                    }
                    header.push(byte);
                }
                [KEY_UPDATE, ..] if content.is_empty() => self.take_key_update(byte)?,
                [KEY_UPDATE, ..] => return Err(unexpected("more in the record of a key update")),
                // No session is resumed, so a ticket is skipped.
                _ => {
                    *body_bytes_left -= 1;
                    if *body_bytes_left == 0 {
                        header.clear();
                    }
                }
            }
        }
        Ok(())
    }

    fn take_key_update(&mut self, request: u8) -> Result<(), End> {
        if request > 1 {
            let alert = AlertDescription::IllegalParameter;
            return Err(End::Violation(alert, "a malformed key update"));
        }
        self.key_updates += 1;
        if self.key_updates > KEY_UPDATES_MAX {
            return Err(unexpected("a flood of key updates"));
        }
        self.message = Message::default();
        self.wants_key_update |= request == 1;
        self.keys.update();
        Ok(())
    }
}

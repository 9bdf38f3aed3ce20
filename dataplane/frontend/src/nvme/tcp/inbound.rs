//! One connection's way in: capsules, and the data that it has asked for.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::ops::Range;

use tercet_checksum::checksum;
use tercet_fabric::Socket;
use tercet_memory::{Buffer, BufferMut};
use zerocopy::little_endian::U16;

use super::super::transport::{Input, Supply};
use super::super::{Command, DEPTH_MAX, PART_BYTES, Slot, Status};
use super::CAPSULE_DATA_BYTES;
use super::pdu::{DIGEST_BYTES, Digests, Fault, Header, Part};

/// The most R2Ts that are open. Each has a tag below this, which itself stands for a capsule's data.
const TAGS: usize = 8;
/// Holds any header with its padding, and so little of the data behind it.
const STAGING_BYTES: usize = 256;

pub(super) enum Break {
    Io(io::Error),
    Fault(Fault),
}

impl From<io::Error> for Break {
    fn from(cause: io::Error) -> Self {
        Self::Io(cause)
    }
}

impl From<Fault> for Break {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

#[derive(Clone, Copy, Debug)]
enum Purpose {
    Capsule(Command),
    /// For the part that begins at `start` of a command's data.
    Fetch {
        slot: Slot,
        command_id: U16,
        start: usize,
    },
}

#[derive(Debug)]
enum Place {
    /// No byte has come.
    Undecided,
    Pool(BufferMut),
    /// The part of the connection's own memory that belongs to the transfer's tag.
    Aside,
}

#[derive(Debug)]
struct Transfer {
    purpose: Purpose,
    length: usize,
    filled: usize,
    place: Place,
    is_corrupt: bool,
}

impl Transfer {
    fn new(purpose: Purpose, length: usize) -> Self {
        Self { purpose, length, filled: 0, place: Place::Undecided, is_corrupt: false }
    }
}

/// The PDU whose data is coming.
#[derive(Clone, Debug)]
struct Current {
    tag: usize,
    range: Range<usize>,
    awaits_digest: bool,
}

#[derive(Debug)]
struct Staging {
    bytes: [u8; STAGING_BYTES],
    unread: Range<usize>,
}

impl Staging {
    fn unread(&self) -> &[u8] {
        &self.bytes[self.unread.clone()]
    }

    /// Says whether anything came.
    fn refill(&mut self, socket: &mut Socket) -> io::Result<bool> {
        if !socket.may_have_input() {
            return Ok(false);
        }
        self.bytes.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let count = socket.receive(&mut self.bytes[self.unread.end..])?;
        self.unread.end += count;
        Ok(count > 0)
    }

    /// Fills as much of `data` as it can, and reads the next header in the same call.
    fn fill(&mut self, data: &mut [u8], socket: &mut Socket) -> io::Result<usize> {
        let staged = self.unread.len().min(data.len());
        let (first, rest) = data.split_at_mut(staged);
        first.copy_from_slice(&self.unread()[..staged]);
        self.unread.start += staged;
        let wanted = rest.len();
        if wanted == 0 {
            return Ok(staged);
        }
        let count =
            socket.receive_into(&mut [IoSliceMut::new(rest), IoSliceMut::new(&mut self.bytes)])?;
        self.unread = 0..count.saturating_sub(wanted);
        Ok(staged + count.min(wanted))
    }
}

#[derive(Debug)]
pub(super) struct Inbound {
    digests: Digests,
    staging: Staging,
    current: Option<Current>,
    transfers: [Option<Transfer>; TAGS + 1],
    /// The transfers that wait for a tag.
    expected: VecDeque<(Slot, U16, Range<usize>)>,
    /// Memory for stalled transfers, whose pages stay untouched unless a host stops halfway.
    aside: Box<[u8]>,
    lacks_buffer: bool,
}

impl Inbound {
    pub(super) fn new(digests: Digests) -> Self {
        Self {
            digests,
            staging: Staging { bytes: [0; STAGING_BYTES], unread: 0..0 },
            current: None,
            transfers: Default::default(),
            expected: VecDeque::with_capacity(DEPTH_MAX),
            aside: vec![0; TAGS * PART_BYTES + CAPSULE_DATA_BYTES].into(),
            lacks_buffer: false,
        }
    }

    /// One that holds a buffer must go on looking whether others need it.
    pub(super) fn is_quiet(&self) -> bool {
        let holds_buffer = |transfer: &Transfer| matches!(transfer.place, Place::Pool(_));
        !self.lacks_buffer && !self.transfers.iter().flatten().any(holds_buffer)
    }

    pub(super) fn expect(&mut self, slot: Slot, command: &Command, start: usize) {
        self.expected.push_back((slot, command.id, start..start + command.sgl.part_bytes(start)));
    }

    /// The next R2T to send.
    pub(super) fn next_request(&mut self) -> Option<Part> {
        self.expected.front()?;
        let tag = self.transfers[..TAGS].iter().position(Option::is_none)?;
        let (slot, command_id, part) = self.expected.pop_front()?;
        let purpose = Purpose::Fetch { slot, command_id, start: part.start };
        self.transfers[tag] = Some(Transfer::new(purpose, part.len()));
        let [offset, length] = [part.start, part.len()].map(|bytes| (bytes as u32).into());
        Some(Part { command_id, tag: (tag as u16).into(), offset, length, reserved: 0.into() })
    }

    pub(super) fn receive(
        &mut self,
        socket: &mut Socket,
        supply: Supply<'_>,
    ) -> Result<Input, Break> {
        self.lacks_buffer = false;
        while self.current.is_none() {
            match self.digests.parse(self.staging.unread())? {
                Some((header, bytes)) => {
                    self.staging.unread.start += bytes;
                    if let Some(command) = self.begin(header)? {
                        return Ok(Input::Command(command, Ok(None)));
                    }
                }
                None if self.staging.refill(socket)? => {}
                None => return Ok(Input::Nothing),
            }
        }
        let input = self.receive_data(socket, supply)?;
        self.lacks_buffer = matches!(input, Input::NoBuffer);
        Ok(match input {
            Input::Nothing if self.set_aside_if_scarce(supply) => Input::Part,
            input => input,
        })
    }

    /// Returns a command that has no data.
    fn begin(&mut self, header: Header) -> Result<Option<Command>, Break> {
        let (tag, range) = match header {
            Header::Termination => {
                return Err(io::Error::other("the host has found fault with the connection").into());
            }
            Header::Capsule { command, data_bytes: 0 } => return Ok(Some(command)),
            Header::Capsule { command, data_bytes } => {
                self.transfers[TAGS] = Some(Transfer::new(Purpose::Capsule(command), data_bytes));
                (TAGS, 0..data_bytes)
            }
            Header::Data(Part { command_id: id, tag, offset, length, .. }) => {
                let (tag, length) = (usize::from(tag.get()), length.get() as usize);
                let (start, filled, wanted) = match self.transfers.get(tag) {
                    Some(&Some(Transfer {
                        purpose: Purpose::Fetch { command_id, start, .. },
                        filled,
                        length,
                        ..
                    })) if command_id == id => (start, filled, length - filled),
                    _ => return Err(Fault::field(10, "data that was not asked for").into()),
                };
                if offset.get() as usize != start + filled || length > wanted {
                    return Err(Fault::OUT_OF_RANGE.into());
                }
                (tag, filled..filled + length)
            }
        };
        self.current = Some(Current { tag, range, awaits_digest: self.digests.data });
        Ok(None)
    }

    fn receive_data(&mut self, socket: &mut Socket, supply: Supply<'_>) -> io::Result<Input> {
        let current = self.current.as_mut().expect("a header has come");
        let transfer = self.transfers[current.tag].as_mut().expect("its header was checked");
        if matches!(transfer.place, Place::Undecided) {
            // Between two PDUs of one transfer the host may wait for ever, or need more buffers.
            let comes_whole = current.range.len() == transfer.length;
            transfer.place = match comes_whole.then(|| supply.pool.allocate(transfer.length)) {
                Some(Some(buffer)) => Place::Pool(buffer),
                Some(None) => return Ok(Input::NoBuffer),
                None => Place::Aside,
            };
        }
        let data = match &mut transfer.place {
            Place::Pool(buffer) => &mut buffer[..],
            _ => &mut self.aside[current.tag * PART_BYTES..][..transfer.length],
        };
        while transfer.filled < current.range.end {
            match self.staging.fill(&mut data[transfer.filled..current.range.end], socket)? {
                0 => return Ok(Input::Nothing),
                count => transfer.filled += count,
            }
        }
        while current.awaits_digest {
            if let Some(digest) = self.staging.unread().first_chunk::<DIGEST_BYTES>() {
                transfer.is_corrupt |=
                    *digest != checksum(&data[current.range.clone()]).to_le_bytes();
                self.staging.unread.start += DIGEST_BYTES;
                current.awaits_digest = false;
            } else if !self.staging.refill(socket)? {
                return Ok(Input::Nothing);
            }
        }
        if transfer.filled < transfer.length {
            self.current = None;
            return Ok(Input::Part);
        }
        let tag = current.tag;
        Ok(self.deliver(tag, supply))
    }

    fn deliver(&mut self, tag: usize, supply: Supply<'_>) -> Input {
        let transfer = self.transfers[tag].as_mut().expect("it is whole");
        let data: Result<Buffer, _> = match std::mem::replace(&mut transfer.place, Place::Aside) {
            _ if transfer.is_corrupt => Err(Status::TRANSIENT_TRANSPORT_ERROR),
            Place::Pool(buffer) => Ok(buffer.freeze()),
            _ => {
                let data = &self.aside[tag * PART_BYTES..][..transfer.length];
                let Some(copy) = supply.pool.copy_of(data) else { return Input::NoBuffer };
                supply.bytes_copied.add(copy.len() as u64);
                Ok(copy)
            }
        };
        let purpose = transfer.purpose;
        (self.transfers[tag], self.current) = (None, None);
        match purpose {
            Purpose::Capsule(command) => Input::Command(command, data.map(Some)),
            Purpose::Fetch { slot, .. } => Input::Data(slot, data),
        }
    }

    /// Says whether that has freed a buffer.
    pub(super) fn set_aside_if_scarce(&mut self, supply: Supply<'_>) -> bool {
        let Some(Current { tag, .. }) = self.current else { return false };
        let transfer = self.transfers[tag].as_mut().expect("its header was checked");
        match &transfer.place {
            Place::Pool(buffer) if buffer.is_scarce() => {
                let data = &buffer[..transfer.filled];
                self.aside[tag * PART_BYTES..][..data.len()].copy_from_slice(data);
                supply.bytes_copied.add(data.len() as u64);
                transfer.place = Place::Aside;
                true
            }
            _ => false,
        }
    }
}

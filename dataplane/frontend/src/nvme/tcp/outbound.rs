//! One connection's way out.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use arrayvec::ArrayVec;
use tercet_checksum::checksum;
use tercet_fabric::Socket;
use tercet_memory::Buffer;
use zerocopy::transmute;

use super::super::command::Completion;
use super::super::transport::Supply;
use super::super::{Command, DEPTH_MAX, OUTBOUND_BYTES_MAX, OUTBOUND_PARTS_MAX};
use super::pdu::{DATA, DIGEST_BYTES, Digests, Fault, Head, Part, READY_TO_TRANSFER, RESPONSE};

/// An open command adds two at most: its last part or a request for a part, and its response. A few
/// earlier parts of reads come on top.
const OPEN_PDUS_MAX: usize = 2 * DEPTH_MAX + OUTBOUND_PARTS_MAX;
/// What those take besides their data.
const OPEN_BYTES_MAX: usize = OPEN_PDUS_MAX * (size_of::<Head>() + DIGEST_BYTES);
/// Reads cannot fill this, so a host that is slow to take their data can still write.
const FULL_BYTES: usize = OUTBOUND_BYTES_MAX + OPEN_BYTES_MAX;
const PIECES_MAX: usize = 128;

#[derive(Debug)]
struct Pdu {
    head: Head,
    data: Option<Buffer>,
    digest: ArrayVec<u8, DIGEST_BYTES>,
}

impl Pdu {
    fn pieces(&self) -> [&[u8]; 3] {
        [&self.head, self.data.as_deref().unwrap_or_default(), &self.digest]
    }

    fn bytes(&self) -> usize {
        self.pieces().iter().map(|piece| piece.len()).sum()
    }
}

/// What is left of these after the first `skip` bytes.
fn pieces(pdus: &VecDeque<Pdu>, mut skip: usize) -> impl Iterator<Item = &[u8]> {
    let rest = pdus.iter().flat_map(Pdu::pieces).map(move |piece| {
        let skipped = skip.min(piece.len());
        skip -= skipped;
        &piece[skipped..]
    });
    rest.filter(|piece| !piece.is_empty())
}

#[derive(Debug)]
pub(super) struct Outbound {
    digests: Digests,
    /// Output that was set aside, and is sent first. Its pages stay untouched unless the host stops
    /// reading.
    aside: VecDeque<u8>,
    pdus: VecDeque<Pdu>,
    /// Of the first PDU.
    sent: usize,
    bytes: usize,
}

impl Outbound {
    pub(super) fn new(digests: Digests) -> Self {
        Self {
            digests,
            aside: VecDeque::with_capacity(FULL_BYTES + OUTBOUND_BYTES_MAX + OPEN_BYTES_MAX),
            pdus: VecDeque::with_capacity(2 * OPEN_PDUS_MAX + 1),
            sent: 0,
            bytes: 0,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// If it is not, it has room for all that open commands may add.
    pub(super) fn is_full(&self) -> bool {
        self.pdus.len() >= OPEN_PDUS_MAX || self.bytes >= FULL_BYTES
    }

    fn push(&mut self, head: Head, data: Option<Buffer>) {
        let digested = data.as_ref().filter(|_| self.digests.data);
        let digest =
            digested.map_or_else(ArrayVec::new, |data| checksum(data).to_le_bytes().into());
        let pdu = Pdu { head, data, digest };
        self.bytes += pdu.bytes();
        self.pdus.push_back(pdu);
    }

    pub(super) fn push_request(&mut self, part: Part) {
        self.push(self.digests.head(READY_TO_TRANSFER, &transmute!(part), 0, false), None);
    }

    pub(super) fn push_data(&mut self, command: &Command, start: usize, data: Buffer) {
        let [offset, length] = [start, data.len()].map(|bytes| (bytes as u32).into());
        let part =
            Part { command_id: command.id, tag: 0.into(), offset, length, reserved: 0.into() };
        let is_last = start + data.len() == command.sgl.length();
        self.push(self.digests.head(DATA, &transmute!(part), data.len(), is_last), Some(data));
    }

    pub(super) fn push_response(&mut self, completion: Completion) {
        self.push(self.digests.head(RESPONSE, &transmute!(completion), 0, false), None);
    }

    pub(super) fn push_termination(&mut self, fault: Fault) {
        self.push(fault.head(), None);
    }

    /// One system call at most. Returns whether any byte left.
    pub(super) fn send(&mut self, socket: &mut Socket) -> io::Result<bool> {
        if self.bytes == 0 || !socket.may_have_room() {
            return Ok(false);
        }
        let count = {
            let all = <[&[u8]; 2]>::from(self.aside.as_slices()).into_iter();
            let all = all.chain(pieces(&self.pdus, self.sent)).take(PIECES_MAX);
            socket.send(&all.map(IoSlice::new).collect::<ArrayVec<_, PIECES_MAX>>())?
        };
        self.bytes -= count;
        let from_aside = count.min(self.aside.len());
        self.aside.drain(..from_aside);
        self.sent += count - from_aside;
        while let Some(bytes) =
            self.pdus.front().map(Pdu::bytes).filter(|&bytes| bytes <= self.sent)
        {
            self.sent -= bytes;
            self.pdus.pop_front();
        }
        Ok(count > 0)
    }

    /// Says whether that has freed a buffer.
    pub(super) fn set_aside_if_scarce(&mut self, supply: Supply<'_>) -> bool {
        if !self.pdus.iter().filter_map(|pdu| pdu.data.as_ref()).any(Buffer::is_scarce) {
            return false;
        }
        supply.bytes_copied.add((self.bytes - self.aside.len()) as u64);
        pieces(&self.pdus, std::mem::take(&mut self.sent))
            .for_each(|piece| self.aside.extend(piece));
        self.pdus.clear();
        true
    }
}

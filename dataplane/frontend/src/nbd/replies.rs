//! One connection's way out.
//!
//! A piece of a read is asked for only once there is room here for its data, and is copied here
//! when it comes. So a client that stops reading fills its own buffer and holds none of the pool.
//!
//! A simple reply cannot take back its header. So it is held here until its first
//! [`HELD_BYTES_MAX`] have come, and what lies beyond those is read once beforehand as a trial.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use tercet_fabric::Socket;
use tercet_memory::Buffer;
use tercet_protocol::SECTOR_BYTES;

use super::Context;
use super::command::Extent;
use super::status::Status;
use super::structured::{self, DATA_HEADER_BYTES, ENDING_BYTES_MAX};

const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
const SIMPLE_HEADER_BYTES: usize = 16;
const READ_BYTES_MAX: usize = 1 << 20;
/// Whole pieces, and enough for any read that Linux makes by default.
const HELD_BYTES_MAX: u32 = 4 << 20;

/// The most commands that one connection has open. Further ones wait in its socket.
pub(super) const COMMANDS_MAX: usize = 256;

/// Reads cannot take the last part, so they never keep the other replies out.
const CAPACITY: usize = READ_BYTES_MAX + COMMANDS_MAX * ENDING_BYTES_MAX;

// An error fits in the room of any piece.
const _: () = assert!(ENDING_BYTES_MAX <= SECTOR_BYTES as usize);

/// What a piece says of its extent.
#[derive(Clone, Copy, Debug)]
pub(super) enum Content {
    Data,
    Status { context: Context, id: u8, only_one: bool },
}

/// The most that a piece adds to the output, in any dialect.
fn room_for(content: Content, length: u32) -> usize {
    match content {
        Content::Data => DATA_HEADER_BYTES + length as usize,
        Content::Status { context, .. } => structured::status_bytes_max(context),
    }
}

#[derive(Debug)]
pub(super) struct Piece {
    pub cookie: u64,
    pub extent: Extent,
    pub content: Content,
    pub is_first: bool,
    pub is_last: bool,
    /// The piece only shows whether the range can be read.
    pub is_trial: bool,
    pub result: Option<Result<Buffer, Status>>,
}

/// How far the reply to the oldest read has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    /// Between replies, or between the chunks of a structured one.
    Between,
    /// The request's simple reply is the end of the output, and may not leave yet.
    Holding,
    /// The request's simple header is out, so nothing else may go until its last byte has.
    Flowing,
    /// The request was answered with an error.
    Dropping,
}

#[derive(Debug)]
pub(super) struct Replies {
    is_structured: bool,
    output: VecDeque<u8>,
    capacity: usize,
    /// The end of the output that may still be taken back.
    held_bytes: usize,
    /// Room that is kept for `pieces`.
    promised_bytes: usize,
    pieces: VecDeque<Piece>,
    first_piece_number: u16,
    progress: Progress,
    without_data: VecDeque<(u64, Status)>,
}

impl Replies {
    pub(super) fn new(is_structured: bool) -> Self {
        let to_hold = if is_structured { 0 } else { SIMPLE_HEADER_BYTES + HELD_BYTES_MAX as usize };
        Self {
            is_structured,
            output: VecDeque::with_capacity(CAPACITY + to_hold),
            capacity: CAPACITY + to_hold,
            held_bytes: 0,
            promised_bytes: 0,
            pieces: VecDeque::with_capacity(COMMANDS_MAX),
            first_piece_number: 0,
            progress: Progress::Between,
            without_data: VecDeque::with_capacity(COMMANDS_MAX),
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    pub(super) fn push(&mut self, cookie: u64, status: Status) {
        self.without_data.push_back((cookie, status));
    }

    /// The part of a read that needs a trial.
    pub(super) fn trial_for(&self, mut read: Extent) -> Extent {
        read.take(if self.is_structured { read.length } else { read.length.min(HELD_BYTES_MAX) });
        read
    }

    /// Drops all that has not left. No piece that was pushed before may be filled afterwards.
    pub(super) fn clear(&mut self) {
        self.output.clear();
        self.pieces.clear();
        self.without_data.clear();
        (self.held_bytes, self.promised_bytes, self.progress) = (0, 0, Progress::Between);
    }

    fn ready_bytes(&self) -> usize {
        self.output.len() - self.held_bytes
    }

    pub(super) fn has_room_for_piece(&self, content: Content, length: u32) -> bool {
        self.pieces.len() < COMMANDS_MAX
            && self.ready_bytes() + self.promised_bytes + room_for(content, length)
                <= READ_BYTES_MAX
    }

    /// Returns the number to give [`fill_piece`](Self::fill_piece).
    pub(super) fn push_piece(&mut self, piece: Piece) -> u16 {
        self.promised_bytes += room_for(piece.content, piece.extent.length);
        self.pieces.push_back(piece);
        self.first_piece_number.wrapping_add(self.pieces.len() as u16 - 1)
    }

    pub(super) fn fill_piece(&mut self, number: u16, result: Result<Buffer, Status>) {
        self.pieces[usize::from(number.wrapping_sub(self.first_piece_number))].result =
            Some(result);
    }

    /// Moves what is ready into the output. Returns how many commands that has answered in full.
    pub(super) fn assemble(&mut self) -> io::Result<usize> {
        let mut answered = 0;
        loop {
            while matches!(self.progress, Progress::Between | Progress::Dropping)
                && self.output.len() + self.promised_bytes + ENDING_BYTES_MAX <= self.capacity
                && let Some((cookie, status)) = self.without_data.pop_front()
            {
                if status != Status::Ok && self.is_structured {
                    structured::write_ending(&mut self.output, cookie, status);
                } else {
                    write_simple_header(&mut self.output, cookie, status);
                }
                answered += 1;
            }
            let Some(result) = self.pieces.front_mut().and_then(|piece| piece.result.take()) else {
                return Ok(answered);
            };
            let piece = self.pieces.pop_front().expect("it had a result");
            self.first_piece_number = self.first_piece_number.wrapping_add(1);
            self.promised_bytes -= room_for(piece.content, piece.extent.length);
            if self.is_structured {
                self.write_structured(&piece, result);
            } else {
                self.write_simple(&piece, result)?;
            }
            if piece.is_last {
                self.progress = Progress::Between;
                answered += 1;
            }
        }
    }

    fn write_structured(&mut self, piece: &Piece, result: Result<Buffer, Status>) {
        let (output, &Piece { cookie, extent, content, is_last, .. }) = (&mut self.output, piece);
        match (result, content) {
            _ if self.progress == Progress::Dropping => {}
            (Ok(data), Content::Data) => {
                structured::write_data(output, cookie, extent.offset, &data, is_last);
            }
            (Ok(map), Content::Status { context, id, only_one }) => {
                let extents = || {
                    structured::extents(context, extent, &map).take(if only_one {
                        1
                    } else {
                        usize::MAX
                    })
                };
                structured::write_status(output, cookie, id, extents, is_last);
            }
            (Err(status), _) => {
                structured::write_ending(output, cookie, status);
                self.progress = Progress::Dropping;
            }
        }
    }

    fn write_simple(&mut self, piece: &Piece, result: Result<Buffer, Status>) -> io::Result<()> {
        if piece.is_first {
            write_simple_header(&mut self.output, piece.cookie, Status::Ok);
            (self.held_bytes, self.progress) = (SIMPLE_HEADER_BYTES, Progress::Holding);
        }
        match (self.progress, result) {
            (Progress::Holding, Ok(_)) if piece.is_trial => {}
            (Progress::Holding, Ok(data)) => {
                self.output.extend(&data[..]);
                self.held_bytes += data.len();
                if piece.is_last || self.held_bytes > HELD_BYTES_MAX as usize {
                    (self.held_bytes, self.progress) = (0, Progress::Flowing);
                }
            }
            (Progress::Holding, Err(status)) => {
                self.output.truncate(self.ready_bytes());
                (self.held_bytes, self.progress) = (0, Progress::Dropping);
                write_simple_header(&mut self.output, piece.cookie, status);
            }
            (Progress::Flowing, Ok(data)) => self.output.extend(&data[..]),
            (Progress::Flowing, Err(status)) => {
                return Err(io::Error::other(format!(
                    "a read failed after its reply began: {status}"
                )));
            }
            (Progress::Between | Progress::Dropping, _) => {}
        }
        Ok(())
    }

    /// One system call at most. Returns whether any byte left.
    pub(super) fn send(&mut self, socket: &mut Socket) -> io::Result<bool> {
        let ready = self.ready_bytes();
        if ready == 0 {
            return Ok(false);
        }
        let (older, newer) = self.output.as_slices();
        let older = &older[..older.len().min(ready)];
        let newer = &newer[..ready - older.len()];
        let count = socket.send(&[IoSlice::new(older), IoSlice::new(newer)])?;
        if count == self.output.len() {
            // This also returns to the start of the buffer, which is in the cache.
            self.output.clear();
        } else {
            self.output.drain(..count);
        }
        Ok(count > 0)
    }
}

pub fn write_simple_header(output: &mut VecDeque<u8>, cookie: u64, status: Status) {
    output.extend([SIMPLE_REPLY_MAGIC, status.error_number()].map(u32::to_be_bytes).as_flattened());
    output.extend(&cookie.to_be_bytes());
}

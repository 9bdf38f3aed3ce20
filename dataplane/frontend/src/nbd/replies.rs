//! One connection's way out.
//!
//! A piece of a read is asked for only once there is room here for its data, and is copied here
//! when it comes. So a client that stops reading fills its own buffer and holds none of the pool.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use tercet_fabric::{Buffer, Socket};

use super::command::Status;

const REPLY_MAGIC: u32 = 0x6744_6698;
const HEADER_BYTES: usize = 16;
const READ_BYTES_MAX: usize = 1 << 20;

/// The most commands that one connection has open. Further ones wait in its socket.
pub(super) const COMMANDS_MAX: usize = 256;

/// Reads cannot take the last part, so they never keep the other replies out.
const CAPACITY: usize = READ_BYTES_MAX + COMMANDS_MAX * HEADER_BYTES;

#[derive(Debug)]
pub(super) struct Piece {
    pub cookie: u64,
    pub length: u32,
    pub is_first: bool,
    pub is_last: bool,
    pub result: Option<Result<Buffer, Status>>,
}

/// How far the reply to the oldest read has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    NotBegun,
    /// Its header is out, so nothing else may go until its last byte has.
    Flowing,
    /// It was answered with an error.
    Dropping,
}

#[derive(Debug)]
pub(super) struct Replies {
    output: VecDeque<u8>,
    /// Room that is kept for `pieces`.
    promised_bytes: usize,
    pieces: VecDeque<Piece>,
    first_piece_number: u16,
    progress: Progress,
    without_data: VecDeque<(u64, Status)>,
}

impl Replies {
    pub(super) fn new() -> Self {
        Self {
            output: VecDeque::with_capacity(CAPACITY),
            promised_bytes: 0,
            pieces: VecDeque::with_capacity(COMMANDS_MAX),
            first_piece_number: 0,
            progress: Progress::NotBegun,
            without_data: VecDeque::with_capacity(COMMANDS_MAX),
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    pub(super) fn push(&mut self, cookie: u64, status: Status) {
        self.without_data.push_back((cookie, status));
    }

    pub(super) fn has_room_for_piece(&self, length: u32) -> bool {
        self.pieces.len() < COMMANDS_MAX
            && self.output.len() + self.promised_bytes + HEADER_BYTES + length as usize
                <= READ_BYTES_MAX
    }

    /// Returns the number to give [`fill_piece`](Self::fill_piece).
    pub(super) fn push_piece(&mut self, piece: Piece) -> u16 {
        self.promised_bytes += HEADER_BYTES + piece.length as usize;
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
            while self.progress != Progress::Flowing
                && self.output.len() + self.promised_bytes + HEADER_BYTES <= CAPACITY
                && let Some((cookie, status)) = self.without_data.pop_front()
            {
                self.write_header(cookie, status);
                answered += 1;
            }
            let Some(result) = self.pieces.front_mut().and_then(|piece| piece.result.take()) else {
                return Ok(answered);
            };
            let piece = self.pieces.pop_front().expect("it had a result");
            self.first_piece_number = self.first_piece_number.wrapping_add(1);
            self.promised_bytes -= HEADER_BYTES + piece.length as usize;
            if piece.is_first {
                self.write_header(piece.cookie, result.as_ref().err().copied().unwrap_or_default());
                self.progress = if result.is_ok() { Progress::Flowing } else { Progress::Dropping };
            }
            if self.progress == Progress::Flowing {
                // A simple reply has no way to take back its header.
                let data =
                    result.map_err(|_| io::Error::other("a read failed after its reply began"))?;
                self.output.extend(&data[..]);
            }
            if piece.is_last {
                self.progress = Progress::NotBegun;
                answered += 1;
            }
        }
    }

    fn write_header(&mut self, cookie: u64, status: Status) {
        self.output.extend([REPLY_MAGIC, status as u32].map(u32::to_be_bytes).as_flattened());
        self.output.extend(&cookie.to_be_bytes());
    }

    /// One system call at most. Returns whether any byte left.
    pub(super) fn send(&mut self, socket: &mut Socket) -> io::Result<bool> {
        if self.output.is_empty() {
            return Ok(false);
        }
        let (older, newer) = self.output.as_slices();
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

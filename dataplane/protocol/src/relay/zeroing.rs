//! Makes a long zeroing a chunk at a time, while there are snapshots and the disks are nearly full.
//!
//! All that it replaces may have to be kept, which is far more than a reserve holds. Each piece counts
//! against the allowance as a write does, so none enters the stream that could not land.

use std::ops::Range;

use super::Relay;
use crate::request::Waiter;
use crate::{Completion, HostId, Mode, Request, RequestError, RequestKind, Tag};

pub(super) const PIECE: Tag = Tag(u64::MAX);

/// Later writes wait for it, so that it keeps its place among them.
#[derive(Debug)]
pub(super) struct LongZeroing {
    pub host: Option<HostId>,
    waiter: Waiter,
    start: u64,
    rest: Range<u64>,
    punch: bool,
    fua: bool,
    /// The one that has allowed it.
    mode: Mode,
    pieces_out: usize,
    pub error: Option<RequestError>,
}

impl LongZeroing {
    /// Whoever fills a receiving volume, or rolls one back, is none.
    pub(super) fn is_of_a_client(&self) -> bool {
        self.mode == Mode::Writable
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    pub(super) fn is_long_zeroing(&self, length: u32) -> bool {
        (self.allowance < u64::MAX || self.shortage.is_some())
            && u64::from(length) > self.config.geometry.chunk_bytes()
            && !self.latest_snapshots().list.is_empty()
    }

    #[cold]
    #[inline(never)]
    pub(super) fn start_long_zeroing(
        &mut self,
        host: Option<HostId>,
        tag: Tag,
        offset: u64,
        length: u32,
        punch: bool,
        fua: bool,
    ) {
        self.long_zeroing = Some(LongZeroing {
            host,
            waiter: self.waiter(tag, RequestKind::Write, offset, length),
            start: offset,
            rest: offset..offset + u64::from(length),
            punch,
            fua,
            mode: self.latest_snapshots().mode,
            pieces_out: 0,
            error: None,
        });
        self.has_steps = true;
    }

    /// For when unflushed writes are lost. Its client has had no answer, so it would not send it again.
    pub(super) fn restart_long_zeroing(&mut self) {
        self.long_zeroing.iter_mut().for_each(|zeroing| zeroing.rest.start = zeroing.start);
    }

    pub(super) fn finish_piece(&mut self, Completion { result, .. }: Completion<P>) {
        let zeroing = self.long_zeroing.as_mut().expect("it outlasts its pieces");
        (zeroing.pieces_out, zeroing.error) =
            (zeroing.pieces_out - 1, zeroing.error.or(result.err()));
    }

    pub(super) fn drive_long_zeroing(&mut self) -> bool {
        let Some(mut zeroing) = self.long_zeroing.take() else { return false };
        let (geometry, mut worked) = (self.config.geometry, false);
        let LongZeroing { rest, punch, fua, mode, pieces_out, error, .. } = &mut zeroing;
        if std::mem::discriminant(mode) != std::mem::discriminant(&self.latest_snapshots().mode) {
            error.get_or_insert(RequestError::ReadOnly);
        }
        *error = error.or(self.failing);
        while !rest.is_empty() && error.is_none() {
            // To wait for space here would hold up the writes that need none.
            if self.shortage.is_some() {
                *error = Some(RequestError::NoSpace);
            } else if !self.has_room_for_write() {
                self.note_full(false);
                break;
            } else {
                let end = rest.end.min(geometry.bytes_of(geometry.block_at(rest.start).0).end);
                let (offset, length) = (rest.start, (end - rest.start) as u32);
                self.submit_in_any_mode(
                    None,
                    PIECE,
                    Request::Zero { offset, length, punch: *punch, fua: *fua },
                );
                (rest.start, *pieces_out, worked) = (end, *pieces_out + 1, true);
            }
        }
        if *pieces_out > 0 || (!rest.is_empty() && error.is_none()) {
            self.long_zeroing = Some(zeroing);
            return worked;
        }
        self.completions
            .push_back(zeroing.waiter.completion(zeroing.error.map_or(Ok(None), Err), None));
        true
    }
}

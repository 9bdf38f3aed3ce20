//! Cuts a connection's reads into pieces, and submits each once its reply has room.

use tercet_protocol::{Blocks, CHUNK_BYTES, Request, SnapshotQuery};

use super::super::command::{Extent, Query};
use super::super::replies::{Content, Piece};
use super::super::status::Status;
use super::super::{Context, Dialect, MAP_BYTES_MAX};
use super::{Connection, FIRST_READ, State};
use crate::Admission;
use crate::admission::Stall;

impl Connection {
    pub(super) fn submit_reads(&mut self, admission: &mut Admission<'_>) -> bool {
        let State { reads, replies, .. } = &mut self.state;
        let (Dialect { contexts, view, .. }, mut worked) = (&self.dialect, false);
        while let Some(read) = reads.front_mut() {
            let is_trial = read.trial.length > 0;
            let source = if is_trial { &mut read.trial } else { &mut read.rest };
            let (content, length, answer_bytes) = match read.query {
                Query::Data => {
                    let length = source.length.min(CHUNK_BYTES);
                    (Content::Data, length, length as usize)
                }
                Query::Status { index, only_one } => {
                    let (context, id) = (contexts[usize::from(index)], index + 1);
                    let answer_bytes = MAP_BYTES_MAX * size_of::<Blocks>();
                    (Content::Status { context, id, only_one }, source.length, answer_bytes)
                }
            };
            if !replies.has_room_for_piece(content, length) {
                break;
            }
            let admitted = match admission.admit_read(answer_bytes) {
                Err(Stall::Full | Stall::Space) => break,
                Err(Stall::Failed(error)) => Err(error),
                Ok(reservation) => Ok(reservation),
            };
            let offset = source.offset;
            match &mut read.query {
                // Each context has a chunk of the reply, for the same range.
                Query::Status { index, .. } if usize::from(*index) + 1 < contexts.len() => {
                    *index += 1
                }
                _ => _ = source.take(length),
            }
            let is_first = !std::mem::replace(&mut read.has_begun, true);
            let is_last = read.rest.length == 0;
            let number = replies.push_piece(Piece {
                cookie: read.cookie,
                extent: Extent { offset, length },
                content,
                is_first,
                is_last,
                is_trial,
                result: None,
            });
            match admitted {
                Ok(reservation) => {
                    let request = match content {
                        Content::Data => view.read(offset, length, reservation),
                        Content::Status { context: Context::Allocation, .. } => {
                            view.map(offset, length, reservation)
                        }
                        Content::Status { context: Context::ChangesSince(older), .. } => {
                            let query = SnapshotQuery::Changes { older, newer: view.snapshot() };
                            Request::Snapshot { query, offset, length, reservation }
                        }
                    };
                    admission.submit(self.tags.of(FIRST_READ + u32::from(number)), request);
                }
                Err(error) => match Status::of(error) {
                    Some(status) => replies.fill_piece(number, Err(status)),
                    None => self.must_hang_up = true,
                },
            }
            if is_last {
                reads.pop_front();
            }
            worked = true;
        }
        worked
    }
}

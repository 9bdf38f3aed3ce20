//! Cuts a connection's reads into pieces, and submits each once its reply has room.

use tercet_protocol::{CHUNK_BYTES, Request};

use super::super::MAP_BYTES_MAX;
use super::super::command::{Extent, Query};
use super::super::replies::Piece;
use super::super::status::Status;
use super::{Connection, FIRST_READ, State};
use crate::Admission;
use crate::admission::Stall;

impl Connection {
    pub(super) fn submit_reads(&mut self, admission: &mut Admission<'_>) -> bool {
        let State { reads, replies, .. } = &mut self.state;
        let mut worked = false;
        while let Some(read) = reads.front_mut() {
            let (query, is_trial) = (read.query, read.trial.length > 0);
            let source = if is_trial { &mut read.trial } else { &mut read.rest };
            let (length, answer_bytes) = match query {
                Query::Data => {
                    let length = source.length.min(CHUNK_BYTES);
                    (length, length as usize)
                }
                Query::Allocation { .. } => (source.length, MAP_BYTES_MAX),
            };
            if !replies.has_room_for_piece(query, length) {
                break;
            }
            let admitted = match admission.admit_read(answer_bytes) {
                Err(Stall::Full | Stall::Space) => break,
                Err(Stall::Failed(error)) => Err(error),
                Ok(reservation) => Ok(reservation),
            };
            let offset = source.take(length).offset;
            let is_first = !std::mem::replace(&mut read.has_begun, true);
            let is_last = read.rest.length == 0;
            let number = replies.push_piece(Piece {
                cookie: read.cookie,
                extent: Extent { offset, length },
                query,
                is_first,
                is_last,
                is_trial,
                result: None,
            });
            match admitted {
                Ok(reservation) => {
                    let request = match query {
                        Query::Data => Request::Read { offset, length, reservation },
                        Query::Allocation { .. } => Request::Map { offset, length, reservation },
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

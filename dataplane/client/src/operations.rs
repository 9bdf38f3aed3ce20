//! The requests in flight: cut into pieces, sent, sent again after a reconnection, and completed.

use std::collections::VecDeque;

use tercet_fabric::{self as fabric, Message, Pool};
use tercet_native::{self as native, Command, Epochs, REQUESTS_MAX, Status};
use tercet_protocol::{Epoch, Header};

use crate::request::Kind;
use crate::{Buffer, Completion, Error, Request, Ticket};

enum Data {
    None,
    Into(Buffer),
    From(fabric::Buffer),
}

struct Operation {
    ticket: Ticket,
    command: Command,
    offset: u64,
    length: u64,
    data: Data,
    /// How much of it has been cut into pieces.
    cut: u64,
    /// Its unanswered pieces, plus one while more may follow.
    holds: u32,
    result: Result<(), Error>,
    /// How many unflushed writes had been answered when it was submitted.
    writes_before: u64,
}

#[derive(Clone, Copy)]
struct Piece {
    request: native::Request,
    operation: usize,
    is_sent: bool,
}

#[derive(Default)]
pub(crate) struct Operations {
    slots: Vec<Option<Operation>>,
    vacant: Vec<usize>,
    uncut: VecDeque<usize>,
    /// A piece's place is its id's remainder, and ids rise.
    pieces: Vec<Option<Piece>>,
    vacant_pieces: Vec<usize>,
    pieces_cut: u64,
    unsent: VecDeque<usize>,
    /// Answered in full, but a card may still be reading their data.
    ended: VecDeque<usize>,
    /// The epoch of the oldest write that no flush has covered.
    unflushed_since: Option<Epoch>,
    writes_answered: u64,
}

impl Operations {
    pub(crate) fn new() -> Self {
        let (pieces, vacant_pieces) = (vec![None; REQUESTS_MAX], (0..REQUESTS_MAX).collect());
        Self { pieces, vacant_pieces, ..Self::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    fn operation(&mut self, slot: usize) -> &mut Operation {
        self.slots[slot].as_mut().expect("it has not completed")
    }

    /// With an error as `result`, it completes without being sent.
    pub(crate) fn add(&mut self, ticket: Ticket, request: Request, result: Result<(), Error>) {
        let Request { kind, offset, length, buffer, fua } = request;
        let (command, data) = match (kind, buffer) {
            (Kind::Read, Some(buffer)) => (Command::Read, Data::Into(buffer)),
            (Kind::Write, Some(buffer)) => {
                (Command::Write { fua }, Data::From(buffer.whole.freeze()))
            }
            (Kind::Zero, _) => (Command::Zero { punch: true, fua }, Data::None),
            _ => (Command::Flush, Data::None),
        };
        let has_work = result.is_ok() && (length > 0 || kind == Kind::Flush);
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let writes_before = self.writes_answered;
        self.slots[slot] = Some(Operation {
            ticket,
            command,
            offset,
            length,
            data,
            cut: 0,
            holds: 1,
            result,
            writes_before,
        });
        if has_work { self.uncut.push_back(slot) } else { self.release(slot, Ok(())) }
    }

    fn release(&mut self, slot: usize, result: Result<(), Error>) {
        let operation = self.operation(slot);
        if operation.result.is_ok() {
            operation.result = result;
        }
        operation.holds -= 1;
        if operation.holds == 0 {
            self.ended.push_back(slot);
        }
    }

    fn cut_piece(&mut self) -> Option<usize> {
        let slot = *self.uncut.front()?;
        let place = self.vacant_pieces.pop()?;
        self.pieces_cut += 1;
        let id = self.pieces_cut * REQUESTS_MAX as u64 + place as u64;
        let operation = self.operation(slot);
        let (command, offset) = (operation.command, operation.offset + operation.cut);
        let length = (operation.length - operation.cut).min(command.length_max().into());
        operation.cut += length;
        // The last piece inherits the hold that the cutting had.
        if operation.cut < operation.length {
            operation.holds += 1;
        } else {
            self.uncut.pop_front();
        }
        let request = native::Request { id, command, offset, length: length as u32 };
        self.pieces[place] = Some(Piece { request, operation: slot, is_sent: false });
        Some(place)
    }

    /// Offers pieces to `send` until it returns false. Returns whether it took any.
    pub(crate) fn transmit(
        &mut self,
        mut send: impl FnMut(&Header, Option<&fabric::Buffer>) -> bool,
    ) -> bool {
        let mut has_sent = false;
        while let Some(place) = self.unsent.pop_front().or_else(|| self.cut_piece()) {
            let piece = self.pieces[place].as_mut().expect("it is unanswered");
            let operation = self.slots[piece.operation].as_ref().expect("it has a piece");
            let start = (piece.request.offset - operation.offset) as usize;
            let payload = match &operation.data {
                Data::From(data) => Some(data.slice(start..start + piece.request.length as usize)),
                _ => None,
            };
            piece.is_sent = send(&piece.request.encode(), payload.as_ref());
            if !piece.is_sent {
                self.unsent.push_front(place);
                break;
            }
            has_sent = true;
        }
        has_sent
    }

    /// After a connection has ended: all that is unanswered goes again, in its first order.
    pub(crate) fn unsend(&mut self) {
        self.pieces.iter_mut().flatten().for_each(|piece| piece.is_sent = false);
        self.unsent.clear();
        self.unsent.extend((0..REQUESTS_MAX).filter(|&place| self.pieces[place].is_some()));
        let id = |&place: &usize| self.pieces[place].map(|piece| piece.request.id);
        self.unsent.make_contiguous().sort_unstable_by_key(id);
    }

    /// Only while nothing is sent.
    pub(crate) fn fail_all(&mut self, error: impl Fn() -> Error) {
        while let Some(place) = self.unsent.pop_front() {
            let piece = self.pieces[place].take().expect("it is unanswered");
            self.vacant_pieces.push(place);
            self.release(piece.operation, Err(error()));
        }
        while let Some(slot) = self.uncut.pop_front() {
            self.release(slot, Err(error()));
        }
    }

    /// `None` for an answer that fits no request, after which the relay cannot be believed.
    pub(crate) fn answer(
        &mut self,
        id: u64,
        status: Status,
        epochs: Epochs,
        message: Message,
        pool: &Pool,
    ) -> Option<()> {
        let place = (id % REQUESTS_MAX as u64) as usize;
        let Piece { request, operation: slot, .. } =
            self.pieces[place].filter(|piece| piece.is_sent && piece.request.id == id)?;
        let has_data = request.command == Command::Read && status == Status::Ok;
        let length = message.payload.as_ref().map_or(0, |data| data.len());
        if length != if has_data { request.length as usize } else { 0 } {
            return None;
        }
        let operation = self.operation(slot);
        if let (Data::Into(buffer), Some(data)) = (&mut operation.data, message.payload) {
            place_data(buffer, (request.offset - operation.offset) as usize, data, pool);
        }
        let writes_before = operation.writes_before;
        let result = match status {
            Status::Ok => self.track_durability(request.command, epochs, writes_before),
            Status::Invalid => {
                Err(Error::Invalid("the relay refused the request as invalid".into()))
            }
            Status::NoQuorum => Err(Error::NoQuorum),
            Status::Lost => {
                self.unflushed_since = self.unflushed_since.map(|_| epochs.current);
                Err(Error::WritesLost)
            }
        };
        self.pieces[place] = None;
        self.vacant_pieces.push(place);
        self.release(slot, result);
        Some(())
    }

    /// A relay cannot tell whose writes a power loss took, nor a new one that there were any.
    fn track_durability(
        &mut self,
        command: Command,
        epochs: Epochs,
        writes_before: u64,
    ) -> Result<(), Error> {
        match command {
            Command::Write { fua: false } | Command::Zero { fua: false, .. } => {
                self.writes_answered += 1;
                self.unflushed_since.get_or_insert(epochs.current);
            }
            Command::Flush => {
                let has_later_writes = self.writes_answered > writes_before;
                let since = std::mem::replace(
                    &mut self.unflushed_since,
                    has_later_writes.then_some(epochs.current),
                );
                if since.is_some_and(|since| since < epochs.last_loss) {
                    return Err(Error::WritesLost);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Moves out the requests that have ended and whose buffers are free. Returns whether any were.
    pub(crate) fn complete_into(&mut self, completions: &mut VecDeque<Completion>) -> bool {
        let before = completions.len();
        self.ended.retain(|&slot| {
            let mut operation = self.slots[slot].take().expect("it has ended");
            let buffer = match operation.data {
                Data::None => None,
                Data::Into(buffer) => Some(buffer),
                Data::From(data) => match data.thaw() {
                    Ok(whole) => Some(Buffer::new(whole, operation.length as usize)),
                    Err(data) => {
                        operation.data = Data::From(data);
                        self.slots[slot] = Some(operation);
                        return true;
                    }
                },
            };
            completions.push_back(Completion {
                ticket: operation.ticket,
                result: operation.result,
                buffer,
            });
            self.vacant.push(slot);
            false
        });
        completions.len() > before
    }
}

/// A pool's buffer of the same size just changes places with the one that the data came in.
fn place_data(buffer: &mut Buffer, start: usize, data: fabric::Buffer, pool: &Pool) {
    let can_swap = buffer.whole.is_in(pool.region()) && buffer.capacity() == data.len();
    match if can_swap { data.thaw() } else { Err(data) } {
        Ok(data) => buffer.whole = data,
        Err(data) => buffer[start..][..data.len()].copy_from_slice(&data),
    }
}

//! The requests in flight: cut into pieces, sent, sent again after a reconnection, and completed.

use std::collections::VecDeque;

use tercet_fabric::Message;
use tercet_memory::Pool;
use tercet_native::{self as native, Command, Epochs, REQUESTS_MAX, Status};
use tercet_protocol::{Epoch, Header};

use crate::request::Kind;
use crate::{Buffer, Completion, Error, Request, Ticket};

/// How often a piece is sent again because its data was damaged, before it fails.
const DAMAGES_MAX: u8 = 3;

enum Data {
    None,
    Into(Buffer),
    From(tercet_memory::Buffer),
}

struct Operation {
    ticket: Ticket,
    command: Command,
    offset: u64,
    length: u64,
    data: Data,
    /// How much of it has been cut into pieces.
    cut: u64,
    /// The operation's unanswered pieces, plus one while more may follow.
    holds: u32,
    result: Result<(), Error>,
    /// The epoch of its first answer, if it is a write that needs a flush.
    unflushed_since: Option<Epoch>,
    /// [`Durability::reports`] when it was submitted.
    reports_before: u64,
}

/// A relay cannot tell whose writes a power loss took, and a flush covers those of all clients, so
/// each client learns of every loss.
#[derive(Default)]
struct Durability {
    /// Losses up to this epoch came before the client did, or have been reported.
    known_until: Epoch,
    /// The latest that any relay has told of.
    last_loss: Epoch,
    reports: u64,
}

impl Durability {
    /// Takes in a request as it completes, and fails a flush that cannot keep its promise.
    fn track(&mut self, operation: &mut Operation) {
        // A failed flush says nothing of a write that completes later, though it began before the loss.
        if let Some(since) = operation.unflushed_since {
            self.known_until = self.known_until.min(since);
        }
        if operation.command != Command::Flush
            || !matches!(operation.result, Ok(()) | Err(Error::WritesLost))
        {
            return;
        }
        if self.known_until < self.last_loss {
            (self.known_until, self.reports) = (self.last_loss, self.reports + 1);
        }
        // Every flush that is in flight with the one that reports a loss covers the same writes.
        if self.reports > operation.reports_before {
            operation.result = Err(Error::WritesLost);
        }
    }
}

#[derive(Clone, Copy)]
struct Piece {
    request: native::Request,
    /// Made once, so that data which changes before a second sending is noticed too.
    header: Header,
    operation: usize,
    is_sent: bool,
    damages: u8,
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
    durability: Durability,
}

impl Operations {
    pub(crate) fn new(connected_in: Epoch) -> Self {
        let (pieces, vacant_pieces) = (vec![None; REQUESTS_MAX], (0..REQUESTS_MAX).collect());
        let durability = Durability { known_until: connected_in, ..Durability::default() };
        let unsent = VecDeque::with_capacity(REQUESTS_MAX);
        Self { pieces, vacant_pieces, unsent, durability, ..Self::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub(crate) fn losses_known_until(&self) -> Epoch {
        self.durability.known_until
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
            (Kind::Zero { punch }, _) => (Command::Zero { punch, fua }, Data::None),
            _ => (Command::Flush, Data::None),
        };
        let has_work = result.is_ok() && (length > 0 || kind == Kind::Flush);
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            // The queues grow only here, and not when more happen to end at once than ever before.
            let count = self.slots.len();
            self.vacant.reserve(count);
            self.uncut.reserve(count - self.uncut.len());
            self.ended.reserve(count - self.ended.len());
            self.slots.len() - 1
        });
        self.slots[slot] = Some(Operation {
            ticket,
            command,
            offset,
            length,
            data,
            cut: 0,
            holds: 1,
            result,
            unflushed_since: None,
            reports_before: self.durability.reports,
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

    fn end_piece(&mut self, place: usize, result: Result<(), Error>) {
        let piece = self.pieces[place].take().expect("it is unanswered");
        self.vacant_pieces.push(place);
        self.release(piece.operation, result);
    }

    fn cut_piece(&mut self) -> Option<usize> {
        let slot = *self.uncut.front()?;
        let place = self.vacant_pieces.pop()?;
        self.pieces_cut += 1;
        let id = self.pieces_cut * REQUESTS_MAX as u64 + place as u64;
        let operation = self.operation(slot);
        let (command, offset) = (operation.command, operation.offset + operation.cut);
        let length = (operation.length - operation.cut).min(command.length_max().into());
        let is_continuation = operation.cut > 0;
        let request =
            native::Request { id, command, offset, length: length as u32, is_continuation };
        let header = request.encode(match &operation.data {
            Data::From(data) => &data[operation.cut as usize..][..length as usize],
            _ => &[],
        });
        operation.cut += length;
        // The last piece inherits the hold that the cutting had.
        if operation.cut < operation.length {
            operation.holds += 1;
        } else {
            self.uncut.pop_front();
        }
        self.pieces[place] =
            Some(Piece { request, header, operation: slot, is_sent: false, damages: 0 });
        Some(place)
    }

    /// Offers pieces to `send` until it returns false. Returns whether it took any.
    pub(crate) fn transmit(
        &mut self,
        mut send: impl FnMut(&Header, Option<&tercet_memory::Buffer>) -> bool,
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
            piece.is_sent = send(&piece.header, payload.as_ref());
            if !piece.is_sent {
                self.unsent.push_front(place);
                break;
            }
            has_sent = true;
        }
        has_sent
    }

    /// After a connection has ended: all that is unanswered goes again, in its first order.
    pub(crate) fn unsend(&mut self, resends_writes: bool) {
        for place in 0..REQUESTS_MAX {
            let Some(piece) = &mut self.pieces[place] else { continue };
            let is_write =
                matches!(piece.request.command, Command::Write { .. } | Command::Zero { .. });
            if std::mem::take(&mut piece.is_sent) && is_write && !resends_writes {
                self.end_piece(place, Err(Error::Interrupted));
            }
        }
        self.unsent.clear();
        self.unsent.extend((0..REQUESTS_MAX).filter(|&place| self.pieces[place].is_some()));
        let id = |&place: &usize| self.pieces[place].map(|piece| piece.request.id);
        self.unsent.make_contiguous().sort_unstable_by_key(id);
    }

    /// Only while nothing is sent.
    pub(crate) fn fail_all(&mut self, error: impl Fn() -> Error) {
        while let Some(place) = self.unsent.pop_front() {
            self.end_piece(place, Err(error()));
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
        let piece =
            self.pieces[place].as_mut().filter(|piece| piece.is_sent && piece.request.id == id)?;
        if status == Status::Damaged && piece.damages < DAMAGES_MAX {
            (piece.damages, piece.is_sent) = (piece.damages + 1, false);
            self.unsent.push_front(place);
            return Some(());
        }
        let (request, slot) = (piece.request, piece.operation);
        let has_data = request.command == Command::Read && status == Status::Ok;
        let payload = message.payload.filter(|_| status != Status::Damaged);
        let length = payload.as_ref().map_or(0, |data| data.len());
        if length != if has_data { request.length as usize } else { 0 } {
            return None;
        }
        let operation = self.operation(slot);
        if let (Data::Into(buffer), Some(data)) = (&mut operation.data, payload) {
            place_data(buffer, (request.offset - operation.offset) as usize, data, pool);
        }
        if let (Status::Ok, Command::Write { fua: false } | Command::Zero { fua: false, .. }) =
            (status, request.command)
        {
            operation.unflushed_since.get_or_insert(epochs.current);
        }
        self.durability.last_loss = self.durability.last_loss.max(epochs.last_loss);
        let result = match status {
            Status::Ok => Ok(()),
            Status::Invalid => Err(Error::invalid("the relay refused the request as invalid")),
            Status::NoQuorum => Err(Error::NoQuorum),
            Status::Lost => Err(Error::WritesLost),
            Status::BadBlock => Err(Error::BadBlock),
            Status::NoSpace => Err(Error::NoSpace),
            Status::ReadOnly => Err(Error::ReadOnly),
            Status::NoSnapshot => Err(Error::NoSnapshot),
            Status::NotWhole => Err(Error::NotWhole),
            Status::Damaged => Err(Error::Damaged),
            Status::Reserved => Err(Error::Reserved),
        };
        self.end_piece(place, result);
        Some(())
    }

    /// Moves out the requests that have ended and whose buffers are free. Returns whether any were.
    pub(crate) fn complete_into(&mut self, completions: &mut VecDeque<Completion>) -> bool {
        let before = completions.len();
        self.ended.retain(|&slot| {
            let mut operation = self.slots[slot].take().expect("it has ended");
            let buffer = match std::mem::replace(&mut operation.data, Data::None) {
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
            self.durability.track(&mut operation);
            completions.reserve(self.slots.len().saturating_sub(completions.len()));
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
fn place_data(buffer: &mut Buffer, start: usize, data: tercet_memory::Buffer, pool: &Pool) {
    let can_swap = buffer.whole.is_in(pool.region()) && buffer.capacity() == data.len();
    match if can_swap { data.thaw() } else { Err(data) } {
        Ok(data) => buffer.whole = data,
        Err(data) => buffer[start..][..data.len()].copy_from_slice(&data),
    }
}

#[cfg(test)]
mod tests {
    use tercet_memory::{Arena, POOL_BYTES_MIN};

    use super::*;

    const LOST: Result<(), Error> = Err(Error::WritesLost);
    const BEFORE: Epochs = Epochs { current: Epoch(1), last_loss: Epoch(0) };
    const AFTER: Epochs = Epochs { current: Epoch(2), last_loss: Epoch(2) };

    struct Rig(Operations, Pool);

    impl Rig {
        fn new() -> Self {
            Self(Operations::new(BEFORE.current), Pool::new(Arena::new(POOL_BYTES_MIN).unwrap()))
        }

        fn with_an_unflushed_write() -> Self {
            let mut rig = Self::new();
            assert_eq!(rig.call(Request::zero(0, 512), Status::Ok, BEFORE), Ok(()));
            rig
        }

        /// Returns the ids of its pieces.
        fn send<const N: usize>(&mut self, request: Request) -> [u64; N] {
            let mut ids = Vec::new();
            self.0.add(Ticket(0), request, Ok(()));
            self.0.transmit(|header, _| {
                ids.push(native::Request::decode(header, 0, u64::MAX).unwrap().id);
                true
            });
            ids.try_into().unwrap()
        }

        fn answer(&mut self, id: u64, status: Status, epochs: Epochs) -> Option<Result<(), Error>> {
            let (message, mut done) = (Message { header: [0; 40], payload: None }, VecDeque::new());
            self.0.answer(id, status, epochs, message, &self.1).unwrap();
            self.0.complete_into(&mut done);
            done.pop_front().map(|completion| completion.result)
        }

        fn call(&mut self, request: Request, status: Status, epochs: Epochs) -> Result<(), Error> {
            let [id] = self.send(request);
            self.answer(id, status, epochs).unwrap()
        }

        fn flush_twice(&mut self, epochs: Epochs) -> [Result<(), Error>; 2] {
            [(); 2].map(|()| self.call(Request::flush(), Status::Ok, epochs))
        }
    }

    #[test]
    fn a_loss_fails_every_flush_in_flight_and_no_later_one() {
        for status in [Status::Ok, Status::Lost] {
            let mut rig = Rig::with_an_unflushed_write();
            let ([first], [second]) = (rig.send(Request::flush()), rig.send(Request::flush()));
            assert_eq!(rig.answer(first, status, AFTER), Some(LOST));
            let [third] = rig.send(Request::flush());
            assert_eq!(rig.answer(second, Status::Ok, AFTER), Some(LOST));
            assert_eq!(rig.answer(third, Status::Ok, AFTER), Some(Ok(())));
        }
    }

    #[test]
    fn a_disk_error_fails_its_request_alone() {
        let mut rig = Rig::new();
        let zero = || Request::zero(0, 512);
        assert_eq!(rig.call(zero(), Status::BadBlock, BEFORE), Err(Error::BadBlock));
        assert_eq!(rig.call(zero(), Status::NoSpace, BEFORE), Err(Error::NoSpace));
        assert_eq!(rig.flush_twice(BEFORE), [Ok(()), Ok(())]);
    }

    #[test]
    fn only_a_flush_uses_up_the_report_of_a_loss() {
        let mut rig = Rig::with_an_unflushed_write();
        assert_eq!(rig.call(Request::zero(512, 512).fua(), Status::Lost, AFTER), LOST);
        assert_eq!(rig.call(Request::flush(), Status::NoQuorum, AFTER), Err(Error::NoQuorum));
        assert_eq!(rig.flush_twice(AFTER), [LOST, Ok(())]);
    }

    #[test]
    fn a_write_that_spans_a_loss_fails_the_first_flush_after_its_completion() {
        let mut rig = Rig::new();
        let [first, second] = rig.send(Request::zero(0, 128 << 20));
        assert_eq!(rig.answer(first, Status::Ok, BEFORE), None);
        _ = rig.call(Request::flush(), Status::Ok, AFTER);
        assert_eq!(rig.answer(second, Status::Ok, AFTER), Some(Ok(())));
        assert_eq!(rig.flush_twice(AFTER), [LOST, Ok(())]);
    }

    #[test]
    fn a_loss_is_remembered_beyond_the_relay_that_told_of_it() {
        let mut rig = Rig::with_an_unflushed_write();
        assert_eq!(rig.call(Request::zero(512, 512), Status::Ok, AFTER), Ok(()));
        assert_eq!(rig.flush_twice(Epochs { current: Epoch(3), ..BEFORE }), [LOST, Ok(())]);
    }

    #[test]
    fn a_client_learns_of_each_loss_since_it_connected_though_it_wrote_nothing() {
        let mut rig = Rig::new();
        assert_eq!(
            rig.flush_twice(Epochs { current: Epoch(1), last_loss: Epoch(1) }),
            [Ok(()), Ok(())]
        );
        assert_eq!(rig.flush_twice(AFTER), [LOST, Ok(())]);
        assert_eq!(
            rig.flush_twice(Epochs { current: Epoch(4), last_loss: Epoch(3) }),
            [LOST, Ok(())]
        );
    }
}

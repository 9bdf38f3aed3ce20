//! A device's requests on their way through the native client, in pieces that fit its buffers.

use std::collections::{HashMap, VecDeque};
use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant};

use tercet_client::{
    Buffer, Client, Completion, Error, POOL_BUFFER_BYTES_MAX, Request, SECTOR_BYTES, Ticket,
};
use tercet_memory::SMALL_BUFFER_BYTES;
use tracing::warn;

use crate::core::Device;

/// It has about 120 buffers of each size above the smallest.
pub(crate) const POOL_BYTES: usize = 32 << 20;

/// Writes may wait for space on the replicas' disks. They leave buffers, and places among the client's
/// 256 requests, to the reads and trims that can free some.
const WRITE_PIECES_MAX: usize = 192;
const LARGE_WRITE_PIECES_MAX: usize = 64;
const READ_PIECES_MAX: usize = 256;

pub(crate) const LOG_AGAIN_AFTER: Duration = Duration::from_secs(10);

/// A device's number for a request that it has open.
pub(crate) type Tag = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    Write { fua: bool },
    Zero { punch: bool, fua: bool },
    Flush,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// Its range or its memory is wrong.
    Invalid,
    ReadOnly,
    /// An NVMe host's reservation forbids it.
    Reserved,
    NoSpace,
    WritesLost,
    /// The log has the cause.
    Io,
}

#[derive(Clone, Copy, Debug)]
struct Open {
    operation: Operation,
    offset: u64,
    length: u64,
    /// How much of it has been given to the client.
    cut: u64,
    /// Its pieces in the client, plus one while more may follow.
    holds: u32,
    result: Result<(), Failure>,
}

pub(crate) struct Requests {
    pub client: Client,
    /// A flush has failed for lost writes, which changes the client's identity.
    pub has_reported_loss: bool,
    pub has_had_any: bool,
    open: Box<[Option<Open>]>,
    /// Those that wait for buffers.
    reads: VecDeque<Tag>,
    writes: VecDeque<Tag>,
    /// Each piece's request, and its position in that.
    pieces: HashMap<Ticket, (Tag, u64)>,
    read_pieces: usize,
    write_pieces: usize,
    large_write_pieces: usize,
    last_logged: Option<(Discriminant<Error>, Instant)>,
}

impl Requests {
    pub(crate) fn new(client: Client, tags: usize) -> Self {
        Self {
            client,
            has_reported_loss: false,
            has_had_any: false,
            open: vec![None; tags].into(),
            reads: VecDeque::with_capacity(tags),
            writes: VecDeque::with_capacity(tags),
            // A table that is at most half full never grows.
            pieces: HashMap::with_capacity(2 * (tags + READ_PIECES_MAX + WRITE_PIECES_MAX)),
            read_pieces: 0,
            write_pieces: 0,
            large_write_pieces: 0,
            last_logged: None,
        }
    }

    /// Unless it is refused here, the device gets one [`complete`](Device::complete) for it.
    pub(crate) fn submit(
        &mut self,
        tag: Tag,
        operation: Operation,
        offset: u64,
        length: u64,
    ) -> Result<(), Failure> {
        self.has_had_any = true;
        let fits = offset.checked_add(length).is_some_and(|end| end <= self.client.size_bytes());
        if !fits || !(offset | length).is_multiple_of(SECTOR_BYTES as u64) {
            return Err(Failure::Invalid);
        }
        self.open[tag] = Some(Open { operation, offset, length, cut: 0, holds: 1, result: Ok(()) });
        let request = match operation {
            Operation::Read => {
                self.reads.push_back(tag);
                return Ok(());
            }
            Operation::Write { .. } => {
                self.writes.push_back(tag);
                return Ok(());
            }
            Operation::Zero { punch: true, fua } => with_fua(Request::zero(offset, length), fua),
            Operation::Zero { fua, .. } => with_fua(Request::zero_in_place(offset, length), fua),
            Operation::Flush => Request::flush(),
        };
        self.pieces.insert(self.client.submit(request), (tag, 0));
        Ok(())
    }

    /// Sends what has buffers, and takes what is answered. Returns whether it did anything.
    #[inline]
    pub(crate) fn advance(&mut self, device: &mut impl Device) -> bool {
        let mut worked = false;
        while let Some(&tag) = self.writes.front()
            && self.cut(tag, device)
        {
            self.writes.pop_front();
            worked = true;
        }
        while let Some(&tag) = self.reads.front()
            && self.cut(tag, device)
        {
            self.reads.pop_front();
            worked = true;
        }
        while let Some(completion) = self.client.poll() {
            self.take(completion, device);
            worked = true;
        }
        worked
    }

    fn open(&mut self, tag: Tag) -> &mut Open {
        self.open[tag].as_mut().expect("it has not completed")
    }

    /// Gives the client as much of a read or write as has buffers. Returns whether that was all.
    fn cut(&mut self, tag: Tag, device: &mut impl Device) -> bool {
        loop {
            let Open { operation, offset, length, cut, result, .. } = *self.open(tag);
            if cut == length || result.is_err() {
                self.release(tag, Ok(()), device);
                return true;
            }
            let bytes = (length - cut).min(POOL_BUFFER_BYTES_MAX as u64) as usize;
            let Some(mut buffer) = self.buffer_for(operation, bytes) else { return false };
            let request = if let Operation::Write { fua } = operation {
                if let Err(failure) = device.copy_from(tag, cut, &mut buffer) {
                    self.release(tag, Err(failure), device);
                    return true;
                }
                self.write_pieces += 1;
                self.large_write_pieces += usize::from(bytes > SMALL_BUFFER_BYTES);
                with_fua(Request::write(offset + cut, buffer), fua)
            } else {
                self.read_pieces += 1;
                Request::read(offset + cut, buffer)
            };
            self.pieces.insert(self.client.submit(request), (tag, cut));
            let open = self.open(tag);
            (open.cut, open.holds) = (cut + bytes as u64, open.holds + 1);
        }
    }

    fn buffer_for(&self, operation: Operation, bytes: usize) -> Option<Buffer> {
        let has_room = match operation {
            Operation::Read => self.read_pieces < READ_PIECES_MAX,
            _ => {
                self.write_pieces < WRITE_PIECES_MAX
                    && (bytes <= SMALL_BUFFER_BYTES
                        || self.large_write_pieces < LARGE_WRITE_PIECES_MAX)
            }
        };
        has_room.then(|| self.client.buffer(bytes))?
    }

    fn take(&mut self, completion: Completion, device: &mut impl Device) {
        let Completion { ticket, result, buffer, .. } = completion;
        let (tag, position) = self.pieces.remove(&ticket).expect("each ticket completes once");
        let mut result = result.map_err(|error| self.failure_of(&error));
        match (self.open(tag).operation, buffer) {
            (Operation::Read, Some(data)) => {
                self.read_pieces -= 1;
                result = result.and_then(|()| device.copy_to(tag, position, &data));
            }
            (_, Some(data)) => {
                self.write_pieces -= 1;
                self.large_write_pieces -= usize::from(data.len() > SMALL_BUFFER_BYTES);
            }
            (_, None) => {}
        }
        self.release(tag, result, device);
    }

    fn release(&mut self, tag: Tag, result: Result<(), Failure>, device: &mut impl Device) {
        let open = self.open(tag);
        (open.result, open.holds) = (open.result.and(result), open.holds - 1);
        if let Some(open) = self.open[tag].take_if(|open| open.holds == 0) {
            device.complete(tag, open.result);
        }
    }

    /// A disk's user gets only an error number, so the log has each cause now and then.
    #[cold]
    fn failure_of(&mut self, error: &Error) -> Failure {
        let kind = discriminant(error);
        if self.last_logged.is_none_or(|(last, at)| last != kind || at.elapsed() > LOG_AGAIN_AFTER)
        {
            self.last_logged = Some((kind, Instant::now()));
            warn!("a request failed: {error}");
        }
        match error {
            Error::ReadOnly => Failure::ReadOnly,
            Error::Reserved => Failure::Reserved,
            Error::NoSpace => Failure::NoSpace,
            Error::WritesLost => {
                self.has_reported_loss = true;
                Failure::WritesLost
            }
            _ => Failure::Io,
        }
    }
}

fn with_fua(request: Request, fua: bool) -> Request {
    if fua { request.fua() } else { request }
}

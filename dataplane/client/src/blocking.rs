//! One call at a time, on ordinary slices.

use std::cell::RefCell;

use crate::{Buffer, Client, Completion, Error, POOL_BUFFER_BYTES_MAX, Request};

/// How many pieces of one long call are in flight.
const DEPTH: usize = 16;

/// A [`Client`] whose calls block, and copy from and to ordinary slices of any length. Offsets and
/// lengths are multiples of [`SECTOR_BYTES`](crate::SECTOR_BYTES).
#[derive(Debug)]
pub struct BlockingClient(RefCell<Client>);

impl BlockingClient {
    pub(crate) fn new(client: Client) -> Self {
        Self(client.into())
    }

    /// The volume's size. A growth shows at once.
    pub fn size_bytes(&self) -> u64 {
        self.0.borrow_mut().latest_size_bytes()
    }

    /// As [`Client::is_read_only`].
    pub fn is_read_only(&self) -> bool {
        self.0.borrow().is_read_only()
    }

    /// As [`Request::read`].
    pub fn read(&mut self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let (length, request) =
            (bytes.len(), |start, buffer| Request::read(offset + start as u64, buffer));
        self.transfer(offset, length, request, |start, data| {
            bytes[start..][..data.len()].copy_from_slice(data)
        })
    }

    /// As [`Request::write`].
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.write_as(offset, bytes, |request| request)
    }

    /// As [`Request::write`] with [`Request::fua`].
    pub fn write_fua(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.write_as(offset, bytes, Request::fua)
    }

    fn write_as(
        &mut self,
        offset: u64,
        bytes: &[u8],
        mark: fn(Request) -> Request,
    ) -> Result<(), Error> {
        let request = |start: usize, mut buffer: Buffer| {
            let length = buffer.len();
            buffer.copy_from_slice(&bytes[start..][..length]);
            mark(Request::write(offset + start as u64, buffer))
        };
        self.transfer(offset, bytes.len(), request, |_, _| {})
    }

    /// As [`Request::zero`].
    pub fn zero(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        self.0.get_mut().await_range(offset, length)?;
        self.call(Request::zero(offset, length))
    }

    /// As [`Request::flush`].
    pub fn flush(&mut self) -> Result<(), Error> {
        self.call(Request::flush())
    }

    fn call(&mut self, request: Request) -> Result<(), Error> {
        let client = self.0.get_mut();
        client.submit(request);
        client.wait().expect("one is in flight").result
    }

    /// Both closures are told where in the whole their piece starts.
    fn transfer(
        &mut self,
        offset: u64,
        length: usize,
        request: impl Fn(usize, Buffer) -> Request,
        mut done: impl FnMut(usize, &[u8]),
    ) -> Result<(), Error> {
        self.0.get_mut().await_range(offset, length as u64)?;
        let client = self.0.get_mut();
        let (mut start, mut first, mut outcome) = (0, None, Ok(()));
        loop {
            while start < length
                && outcome.is_ok()
                && client.in_flight() < DEPTH
                && let Some(buffer) = client.buffer(POOL_BUFFER_BYTES_MAX.min(length - start))
            {
                let end = start + buffer.len();
                first.get_or_insert(client.submit(request(start, buffer)));
                start = end;
            }
            let Some((Completion { ticket, result, buffer }, first)) = client.wait().zip(first)
            else {
                let is_cut_short = outcome.is_ok() && start < length;
                return if is_cut_short {
                    Err(Error::resources("the pool has no free buffer"))
                } else {
                    outcome
                };
            };
            let start = (ticket.0 - first.0) as usize * POOL_BUFFER_BYTES_MAX;
            outcome = outcome.and(result.map(|()| done(start, &buffer.expect("it had one"))));
        }
    }
}

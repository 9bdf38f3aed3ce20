//! Submitting and polling.

use std::fmt;
use std::num::NonZeroU32;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use tercet_fabric::{self as fabric, EndpointContext, Poller, PollerHandle};
use tercet_memory::{Arena, BufferMut, POOL_BYTES_MIN, Pool};
use tercet_native::HEARTBEAT;

use crate::dialer::Dialer;
use crate::session::Session;
use crate::{Buffer, Completion, Error, Identity, Options, Request, SECTOR_BYTES, Ticket};

const POOL_BYTES_MAX: usize = 4 << 30;
const IN_FLIGHT_MAX: usize = 65_536;
const CATCH_UP_TURNS_MAX: usize = 64;
const REGIONS_MAX: usize = 64;
const REGISTERED_BUFFER_BYTES_MAX: usize = 1 << 30;

/// What [`Client::try_wait`] found.
#[derive(Debug)]
#[must_use]
pub enum Wait<'a> {
    /// Call [`Client::poll`] until it gives `None`, and then ask again.
    WorkIsPending,
    /// The caller may safely sleep until this is readable. It is the same descriptor every time.
    BlockOn(BorrowedFd<'a>),
}

/// A connection to one volume, with many requests in flight. Nothing moves except inside
/// [`poll`](Self::poll), [`try_wait`](Self::try_wait) and [`wait`](Self::wait).
///
/// Dropping it abandons what is in flight, which may or may not take effect.
///
/// ```
/// # include!("../doc_relay.rs");
/// # fn main() -> Result<(), tercet_client::Error> {
/// # let (_relay, address) = doc_relay();
/// use tercet_client::{Options, Request};
///
/// let mut client = Options::new([address]).connect()?;
/// for block in 0..32 {
///     let mut buffer = client.buffer(4096).expect("the pool has over a thousand");
///     buffer.fill(block as u8);
///     client.submit(Request::write(block * 4096, buffer));
/// }
/// while let Some(completion) = client.wait() {
///     completion.result?;
/// }
///
/// let ticket = client.submit(Request::read(5 * 4096, client.buffer(4096).unwrap()));
/// let read = client.wait().unwrap();
/// assert_eq!((read.ticket, read.buffer.unwrap()[0]), (ticket, 5));
/// # Ok(()) }
/// ```
pub struct Client {
    // In this order the queue pair is closed, then destroyed, and only then its memory freed.
    session: Session,
    poller: Poller,
    /// Leaves headroom for what the relay sends.
    pool: Pool,
    tickets: u64,
    spin: Duration,
}

impl Client {
    pub(crate) fn connect(options: &Options) -> Result<Self, Error> {
        if !(POOL_BYTES_MIN..=POOL_BYTES_MAX).contains(&options.pool_bytes) {
            return Err(Error::invalid("a pool has from 16 MiB to 4 GiB"));
        }
        let identity = options.identity.clone().map_or_else(Identity::random, Ok)?;
        if let Some(seen) = identity.seen.as_ref().filter(|seen| seen.asked_for != options.volume) {
            return Err(Error::invalid(format!(
                "the client to resume had the volume {}, and asked for it in another way",
                seen.volume
            )));
        }
        let arena = Arena::new(options.pool_bytes).map_err(Error::resources)?;
        let handle = PollerHandle::new().map_err(Error::resources)?;
        let mut poller = Poller::new(&handle).map_err(Error::resources)?;
        let endpoint_context =
            EndpointContext::new(handle.clone(), arena.region().clone(), options.settings);
        let dialer = Dialer::spawn(options, &identity, endpoint_context, handle.waker().clone())?;
        let pool = Pool::new(arena);
        let session = Session::open(options, identity, dialer, pool.clone(), &mut poller)?;
        Ok(Self { session, poller, pool: pool.keeping_headroom(), tickets: 0, spin: options.spin })
    }

    /// The volume's size, as of the last poll. A growth shows at once.
    pub fn size_bytes(&self) -> u64 {
        self.session.size_bytes
    }

    /// Takes in what the relay has said since the last poll, and returns the volume's size. It never
    /// blocks, and leaves completions for the next poll.
    pub fn latest_size_bytes(&mut self) -> u64 {
        self.catch_up();
        self.size_bytes()
    }

    /// The volume's name when the client first connected, or `VOLUME/SNAPSHOT`.
    pub fn volume_name(&self) -> &str {
        &self.session.seen.volume
    }

    /// The volume's id, which it keeps for life.
    pub fn volume_id(&self) -> [u8; 16] {
        self.session.seen.volume_id.0
    }

    /// For [`Options::resume`]. Take it again after each flush that fails with [`Error::WritesLost`],
    /// or the next client reports that loss once more.
    pub fn identity(&self) -> Identity {
        self.session.identity()
    }

    /// Whether its writes are refused, as of the last connection: because it reads a snapshot, has
    /// asked for [`read_only`](Options::read_only), or is allowed no more.
    ///
    /// The client of a mirror's copy reads the snapshot that was the newest when it first connected.
    /// A client keeps its snapshot for as long as it lives.
    pub fn is_read_only(&self) -> bool {
        self.session.is_read_only
    }

    /// Requests whose completions have not been taken yet.
    pub fn in_flight(&self) -> usize {
        self.session.operations.len() + self.session.completions.len()
    }

    /// A buffer from the client's pool, with old content. It returns there when dropped.
    ///
    /// `None` above [`POOL_BUFFER_BYTES_MAX`](crate::POOL_BUFFER_BYTES_MAX), or while all of its size
    /// are in use. The default pool has about 1,700 of 4 KiB, 56 of 32 KiB and 48 of 128 KiB.
    pub fn buffer(&self, length: usize) -> Option<Buffer> {
        self.pool.allocate(length).map(|whole| Buffer::new(whole, length))
    }

    /// Divides the application's own memory into buffers of any size up to 1 GiB, and registers it
    /// with the RDMA card, if there is one. Writes leave from it without a copy; reads are copied in.
    ///
    /// It blocks, so do it once, at the start. The client keeps the memory for as long as it lives,
    /// takes 64 such pieces at most, and lets its relay read all of them. A buffer that is dropped does
    /// not come back, and on an error the memory is dropped. During an [`outage`](Self::outage), it is
    /// registered on reconnecting, and a failure to do so becomes the outage's cause.
    ///
    /// ```
    /// # include!("../doc_relay.rs");
    /// # fn main() -> Result<(), tercet_client::Error> {
    /// # let (_relay, address) = doc_relay();
    /// # use tercet_client::{Options, Request};
    /// let mut client = Options::new([address]).connect()?;
    /// let mut buffers = client.register(vec![9; 8 << 20], 4 << 20)?;
    /// client.submit(Request::write(0, buffers.pop().unwrap()).fua());
    /// let written = client.wait().unwrap();
    /// buffers.extend(written.buffer);
    /// assert_eq!((written.result, buffers.len()), (Ok(()), 2));
    /// # Ok(()) }
    /// ```
    pub fn register(
        &mut self,
        mut memory: impl AsMut<[u8]> + Send + 'static,
        buffer_bytes: usize,
    ) -> Result<Vec<Buffer>, Error> {
        let limit = memory.as_mut().len().min(REGISTERED_BUFFER_BYTES_MAX);
        let size = NonZeroU32::new(buffer_bytes as u32).filter(|_| {
            (SECTOR_BYTES..=limit).contains(&buffer_bytes)
                && buffer_bytes.is_multiple_of(SECTOR_BYTES)
        });
        let size = size.ok_or_else(|| {
            Error::invalid(format!(
                "a buffer is whole sectors, and here has at most {limit} bytes; not {buffer_bytes}"
            ))
        })?;
        if self.session.regions.len() == REGIONS_MAX {
            return Err(Error::invalid(format!("a client registers at most {REGIONS_MAX} times")));
        }
        let (region, buffers) = BufferMut::divide(memory, size);
        self.session.register(region)?;
        Ok(buffers.into_iter().map(|whole| Buffer::new(whole, buffer_bytes)).collect())
    }

    /// Queues a request, which leaves in the next poll. One that is invalid, or beyond 65,536 in
    /// flight, completes with [`Error::Invalid`].
    pub fn submit(&mut self, request: Request) -> Ticket {
        let (ticket, verdict) = (Ticket(self.tickets), self.check(&request));
        self.tickets += 1;
        self.session.operations.add(ticket, request, verdict);
        ticket
    }

    fn check(&mut self, Request { offset, length, buffer, .. }: &Request) -> Result<(), Error> {
        let is_ours = |buffer: &Buffer| {
            std::iter::once(self.pool.region())
                .chain(&self.session.regions)
                .any(|region| buffer.whole.is_in(region))
        };
        if self.in_flight() >= IN_FLIGHT_MAX {
            return Err(Error::invalid(format!("{IN_FLIGHT_MAX} requests are in flight already")));
        }
        if !buffer.as_ref().is_none_or(is_ours) {
            return Err(Error::invalid("the buffer belongs to another client"));
        }
        self.check_range(*offset, *length)
    }

    /// Takes in what the relay has said since the last poll. Returns whether the connection may have been
    /// too full for the latest heartbeat.
    #[cold]
    fn catch_up(&mut self) -> bool {
        let has_been_away = self.session.has_been_away();
        _ = (0..CATCH_UP_TURNS_MAX).all(|_| self.session.turn(&mut self.poller));
        has_been_away
    }

    /// Blocks until the volume reaches `end`, or a heartbeat must have come.
    #[cold]
    fn await_growth(&mut self, end: u64) {
        let start = Instant::now();
        while self.size_bytes() < end && start.elapsed() < HEARTBEAT * 2 {
            if matches!(self.try_wait(), Wait::BlockOn(_)) {
                self.poller.sleep(Some(HEARTBEAT));
            }
        }
    }

    /// Checks as [`check_range`](Self::check_range) does. If the range goes past the end and the client
    /// has not polled for a while, it first blocks for up to 0.75 s, in case news of a growth is on its way.
    pub fn await_range(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        let end = offset.saturating_add(length);
        if end > self.size_bytes() && self.catch_up() {
            self.await_growth(end);
        }
        self.check_range(offset, length)
    }

    /// Fails unless the range is whole sectors within the volume. [`submit`](Self::submit) checks each
    /// request, so this is for a caller that cuts one range into several.
    pub fn check_range(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        if offset.saturating_add(length) > self.size_bytes() {
            self.catch_up();
        }
        let (size, sector) = (self.size_bytes(), SECTOR_BYTES as u64);
        let problem = if !(offset | length).is_multiple_of(sector) {
            format!("are not whole sectors of {sector} bytes")
        } else if offset.checked_add(length).is_none_or(|end| end > size) {
            format!("go past the end of the volume, at {size}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("{length} bytes at offset {offset} {problem}")))
    }

    /// The next completion, if one is ready. It never blocks, and over RDMA or shared memory makes no
    /// system call while both ends are busy. Requests leave when it has run out of completions.
    #[must_use]
    pub fn poll(&mut self) -> Option<Completion> {
        if self.session.completions.is_empty() {
            self.session.turn(&mut self.poller);
        }
        self.session.completions.pop_front()
    }

    /// For an event loop of the application's own: arms every source, and looks again. No wake-up is
    /// lost, as long as this is the last call on the client before each sleep. The descriptor also
    /// turns readable four times a second, so the sleep needs no timeout.
    ///
    /// ```
    /// # include!("../doc_relay.rs");
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let (_relay, address) = doc_relay();
    /// use rustix::event::{PollFd, PollFlags, poll};
    /// use tercet_client::{Options, Request, Wait};
    ///
    /// let mut client = Options::new([address]).connect()?;
    /// client.submit(Request::zero(0, 1 << 20).fua());
    /// let completion = loop {
    ///     if let Some(completion) = client.poll() {
    ///         break completion;
    ///     }
    ///     if let Wait::BlockOn(fd) = client.try_wait() {
    ///         poll(&mut [PollFd::new(&fd, PollFlags::IN)], None)?;
    ///     }
    /// };
    /// assert_eq!(completion.result, Ok(()));
    /// # Ok(()) }
    /// ```
    pub fn try_wait(&mut self) -> Wait<'_> {
        let session = &mut self.session;
        match self.poller.try_wait(|poller| session.turn(poller) || !session.completions.is_empty())
        {
            fabric::Wait::WorkIsPending => Wait::WorkIsPending,
            fabric::Wait::BlockOn(fd) => Wait::BlockOn(fd),
        }
    }

    /// Blocks until the next completion. `None` if nothing is in flight.
    #[must_use]
    pub fn wait(&mut self) -> Option<Completion> {
        self.wait_timeout(Duration::MAX)
    }

    /// Blocks until the next completion. Returns `None` if nothing is in flight, or after
    /// `timeout`, which cancels nothing.
    #[must_use]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Completion> {
        let mut start = None;
        while self.in_flight() > 0 {
            if let Some(completion) = self.poll() {
                return Some(completion);
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            let left = timeout.checked_sub(waited)?;
            if waited >= self.spin && matches!(self.try_wait(), Wait::BlockOn(_)) {
                self.poller.sleep(Some(left.min(HEARTBEAT * 2)));
            }
        }
        None
    }

    /// Why the client had no relay at its last poll, if it had none.
    pub fn outage(&self) -> Option<&Error> {
        self.session.outage()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Client")
            .field("in_flight", &self.in_flight())
            .finish_non_exhaustive()
    }
}

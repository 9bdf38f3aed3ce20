//! The way into a volume: a request first passes the throttle and gets room and memory, and only then
//! is submitted.

use tercet_fabric::Counter;
use tercet_memory::{Buffer, BufferMut, Pool};
use tercet_protocol::{
    CompareAndWrite, HostId, Relay, Request, RequestError, ReservationCommand, ReservationError,
    SnapshotQuery, Tag,
};

use crate::Throttle;

/// Running totals of what clients submitted, after splitting into chunks.
#[derive(Debug, Default)]
pub struct Traffic {
    pub operations: Counter,
    pub bytes_read: Counter,
    pub bytes_written: Counter,
    /// Native and NVMe payloads that could not go straight to or from the volume's pool.
    pub bytes_copied: Counter,
    /// Native ones that did not have their checksum.
    pub damaged_requests: Counter,
    /// Before splitting.
    pub nbd_requests: Counter,
    /// On admin queues too.
    pub nvme_commands: Counter,
    pub nvme_errors: Counter,
    /// The volume had all the requests that it can keep.
    pub window_stalls: Counter,
    pub buffer_stalls: Counter,
    /// A volume had reached one of its caps.
    pub cap_stalls: Counter,
    /// A volume yielded to a neighbour.
    pub share_stalls: Counter,
}

/// Why a request cannot be submitted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stall {
    /// Leave it in the client's connection, which slows the client.
    Full,
    /// The write needs space that the replicas' disks lack. It waits outside the pool, and what is
    /// behind it goes on.
    Space,
    /// Answer with this error.
    Failed(RequestError),
}

#[derive(Debug)]
pub struct Admission<'a> {
    pub relay: &'a mut Relay<Buffer>,
    /// Must keep headroom.
    pub pool: &'a Pool,
    pub traffic: &'a Traffic,
    pub throttle: &'a mut Throttle,
}

impl Admission<'_> {
    /// Counts a client's request, other than a flush, before any of its pieces. False if it must wait.
    #[inline]
    pub(crate) fn count_request(&mut self) -> bool {
        self.relay.failure().is_some() || self.throttle.take_request(self.traffic)
    }

    /// The volume is not full for such a wait, so no replica is blamed for it.
    #[inline]
    fn pass_throttle(&mut self, length: usize, has_data: bool) -> Result<(), Stall> {
        let passes = self.relay.failure().is_some()
            || self.throttle.allows(length as u32, has_data, self.traffic);
        passes.then_some(()).ok_or(Stall::Full)
    }

    /// Whether the disks can take a write to this range. It may be asked many times for one write.
    #[inline]
    pub(crate) fn check_space(&mut self, offset: u64, length: u32) -> Result<(), Stall> {
        self.require_space(|relay| relay.has_space_for(offset, length))
    }

    #[inline]
    fn require_space(
        &mut self,
        has_space: impl FnOnce(&mut Relay<Buffer>) -> Result<bool, RequestError>,
    ) -> Result<(), Stall> {
        let has_space = self.relay.failure().map_or_else(|| has_space(self.relay), Err);
        has_space.map_err(Stall::Failed)?.then_some(()).ok_or(Stall::Space)
    }

    /// A compare-and-write holds its range for about as long as a read takes.
    #[inline]
    pub(crate) fn check_lock(&self, offset: u64, length: u32) -> Result<(), Stall> {
        let is_locked = self.relay.is_locked(offset, length) && self.relay.failure().is_none();
        if is_locked { Err(Stall::Full) } else { Ok(()) }
    }

    pub(crate) fn admit_write(&mut self, offset: u64, length: usize) -> Result<BufferMut, Stall> {
        self.check_space(offset, length as u32)?;
        self.check_lock(offset, length as u32)?;
        self.pass_throttle(length, true)?;
        self.admit(Relay::has_room_for_write, |admission| admission.pool.allocate(length))
    }

    /// Returns the payload in the volume's pool, which takes a copy if it is not there yet.
    pub(crate) fn admit_payload(&mut self, offset: u64, payload: &Buffer) -> Result<Buffer, Stall> {
        self.check_space(offset, payload.len() as u32)?;
        self.check_lock(offset, payload.len() as u32)?;
        self.pass_throttle(payload.len(), true)?;
        self.admit(Relay::has_room_for_write, |admission| admission.in_pool(payload))
    }

    #[inline]
    fn in_pool(&self, data: &Buffer) -> Option<Buffer> {
        if self.pool.holds(data) {
            return Some(data.clone());
        }
        self.pool.copy_of(data).inspect(|copy| self.traffic.bytes_copied.add(copy.len() as u64))
    }

    /// Returns the expected bytes in the volume's pool.
    pub(crate) fn admit_comparison(&mut self, expected: &Buffer) -> Result<Buffer, Stall> {
        self.pass_throttle(expected.len(), true)?;
        self.admit(Relay::has_room_for_read, |admission| admission.in_pool(expected))
    }

    /// Admits and submits a compare-and-write.
    pub(crate) fn compare_and_write(
        &mut self,
        host: HostId,
        tag: Tag,
        CompareAndWrite { offset, expected, payload, fua }: CompareAndWrite<&[u8]>,
    ) -> Result<(), Stall> {
        let length = payload.len() as u32;
        match self.check_space(offset, length) {
            // To wait would hold up its queue, and the trims there that could free some space.
            Err(Stall::Space) if !self.relay.is_asking_about_space() => {
                return Err(Stall::Failed(RequestError::NoSpace));
            }
            checked => checked?,
        }
        self.check_lock(offset, length)?;
        self.pass_throttle(payload.len(), true)?;
        let (expected, payload) = self.admit(
            |relay| relay.has_room_for_write() && relay.has_room_to_swap(),
            |admission| admission.pool.copy_of(expected).zip(admission.pool.copy_of(payload)),
        )?;
        self.traffic.bytes_written.add(length.into());
        self.start(length, true);
        self.relay.compare_and_write(host, tag, CompareAndWrite { offset, expected, payload, fua });
        Ok(())
    }

    /// Admits and submits a change of the reservations. The inner error is the relay's refusal.
    pub(crate) fn reserve(
        &mut self,
        tag: Tag,
        command: ReservationCommand,
    ) -> Result<Result<(), ReservationError>, Stall> {
        self.admit(Relay::can_change_table, |_| Some(()))?;
        Ok(self.relay.reserve(tag, command).inspect(|()| self.start(0, false)))
    }

    /// Admits and submits a look at the reservations, and returns room for its report.
    pub(crate) fn confirm_reservations(
        &mut self,
        tag: Tag,
        report_bytes: usize,
    ) -> Result<BufferMut, Stall> {
        let room = self.admit(Relay::has_room_for_read, |it| it.pool.allocate(report_bytes))?;
        self.start(0, false);
        self.relay.confirm_reservations(tag);
        Ok(room)
    }

    /// Returns the read's reservation.
    pub(crate) fn admit_read(&mut self, length: usize) -> Result<Buffer, Stall> {
        self.pass_throttle(length, true)?;
        self.admit(Relay::has_room_for_read, |admission| admission.pool.allocate(length))
            .map(BufferMut::freeze)
    }

    pub(crate) fn admit_zero(
        &mut self,
        offset: u64,
        length: u32,
        punch: bool,
    ) -> Result<(), Stall> {
        if punch {
            // A snapshot keeps the blocks that it replaces.
            self.require_space(|relay| relay.has_space_for_trim(offset, length))?;
        } else {
            self.check_space(offset, length)?;
        }
        self.check_lock(offset, length)?;
        self.pass_throttle(length as usize, false)?;
        self.admit(Relay::has_room_for_write, |_| Some(()))
    }

    pub(crate) fn admit_flush(&mut self) -> Result<(), Stall> {
        self.admit(Relay::has_room_for_flush, |_| Some(()))
    }

    /// For a connection that takes its own buffers, and has found none.
    pub(crate) fn note_no_buffer(&mut self) {
        self.throttle.lacks_room.begin(&self.traffic.buffer_stalls);
        self.note_full();
    }

    pub(crate) fn note_full(&mut self) {
        self.relay.note_full(self.pool.is_contended());
    }

    fn admit<T>(
        &mut self,
        has_room: impl FnOnce(&Relay<Buffer>) -> bool,
        take_buffer: impl FnOnce(&Self) -> Option<T>,
    ) -> Result<T, Stall> {
        if let Some(error) = self.relay.failure() {
            return Err(Stall::Failed(error));
        }
        let cause = match has_room(self.relay).then(|| take_buffer(self)) {
            Some(Some(admitted)) => return Ok(admitted),
            Some(None) => &self.traffic.buffer_stalls,
            None => &self.traffic.window_stalls,
        };
        self.throttle.lacks_room.begin(cause);
        self.note_full();
        Err(Stall::Full)
    }

    /// Only right after the matching `admit_*`.
    pub(crate) fn submit(&mut self, tag: Tag, request: Request<Buffer>) {
        self.count(&request);
        self.relay.submit(tag, request);
    }

    /// As [`submit`](Self::submit), for a client that may be registered for a reservation.
    pub(crate) fn submit_as(&mut self, host: HostId, tag: Tag, request: Request<Buffer>) {
        self.count(&request);
        self.relay.submit_as(Some(host), tag, request);
    }

    /// As [`submit`](Self::submit), for whoever fills a receiving volume.
    #[cold]
    pub(crate) fn submit_as_receiver(&mut self, tag: Tag, request: Request<Buffer>) {
        self.count(&request);
        self.relay.submit_as_receiver(tag, request);
    }

    #[inline]
    fn count(&mut self, request: &Request<Buffer>) {
        let (length, has_data) = match *request {
            Request::Write { ref payload, .. } => {
                self.traffic.bytes_written.add(payload.len() as u64);
                (payload.len() as u32, true)
            }
            Request::Read { length, .. }
            | Request::Snapshot { query: SnapshotQuery::Data(_), length, .. } => {
                self.traffic.bytes_read.add(u64::from(length));
                (length, true)
            }
            Request::Compare { ref expected, .. } => {
                self.traffic.bytes_read.add(expected.len() as u64);
                (expected.len() as u32, true)
            }
            Request::Zero { length, .. }
            | Request::Map { length, .. }
            | Request::Snapshot { length, .. } => (length, false),
            Request::Flush => (0, false),
        };
        self.start(length, has_data);
    }

    #[inline]
    fn start(&mut self, length: u32, has_data: bool) {
        self.throttle.lacks_room.end();
        self.traffic.operations.add(1);
        self.throttle.start(length, has_data);
    }
}

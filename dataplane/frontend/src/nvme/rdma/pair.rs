//! A host's queue pair. The card moves the data between the pool and the host's memory.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use tercet_fabric::capsules::{self, Connection, Endpoint, Registered, Remote};
use tercet_fabric::{Error, Poller};
use tercet_memory::{Buffer, Pool};
use tercet_protocol::Instant;
use tercet_scheduler::WakeFlag;
use zerocopy::transmute;

use super::super::command::{Completion, Sgl};
use super::super::transport::{Input, Supply, Transport};
use super::super::{Command, DEPTH_MAX, Ending, FETCHING_PARTS_MAX, OUTBOUND_PARTS_MAX, Slot};

const _: () = assert!(
    DEPTH_MAX <= capsules::DEPTH_MAX && super::CAPSULE_DATA_BYTES <= capsules::DATA_BYTES_MAX
);

/// The card tries for ever to reach a host that has no receive posted. It gives up on a dead one
/// far sooner than this.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Response {
    /// `None` for a part that more will follow.
    completion: Option<Completion>,
    sgl: Sgl,
    /// Where `data` begins in the command's.
    start: usize,
    data: Option<Buffer>,
}

impl Response {
    fn bytes(&self) -> usize {
        size_of::<Completion>() + self.data.as_ref().map_or(0, |data| data.len())
    }
}

#[derive(Debug)]
pub(in super::super) struct Pair {
    endpoint: Endpoint,
    fetches: VecDeque<(Slot, Sgl, usize)>,
    responses: VecDeque<Response>,
    response_bytes: usize,
    /// The card's count of sends, and since when that has stood still with work to do.
    stall: Option<(u64, Instant)>,
}

/// The host's card refuses an address that its key does not cover.
fn remote(sgl: &Sgl, start: usize) -> Remote {
    Remote { address: sgl.address.get().wrapping_add(start as u64), key: sgl.key() }
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        match error {
            Error::Closed => Self::HostLeft,
            error => Self::Fault(io::Error::other(error)),
        }
    }
}

impl Pair {
    pub(in super::super) fn new(
        connection: Connection,
        poller: &mut Poller,
    ) -> Result<Self, Error> {
        Ok(Self {
            endpoint: Endpoint::new(connection, poller)?,
            fetches: VecDeque::with_capacity(DEPTH_MAX + FETCHING_PARTS_MAX),
            responses: VecDeque::with_capacity(2 * DEPTH_MAX + OUTBOUND_PARTS_MAX),
            response_bytes: 0,
            stall: None,
        })
    }

    fn queue(&mut self, response: Response) {
        self.response_bytes += response.bytes();
        self.responses.push_back(response);
    }

    /// False if it has run out of buffers.
    fn start_fetches(&mut self, pool: &Pool) -> bool {
        while let Some((slot, sgl, start)) = self.fetches.front()
            && self.endpoint.can_pull()
        {
            let Some(buffer) = pool.allocate(sgl.part_bytes(*start)) else { return false };
            self.endpoint.pull(slot.0, remote(sgl, *start), buffer);
            self.fetches.pop_front();
        }
        true
    }
}

impl Transport for Pair {
    fn wake_on_input(&mut self, wake_flag: &WakeFlag) {
        self.endpoint.wake_on_input(wake_flag);
    }

    fn open(&mut self) {
        self.endpoint.open();
    }

    fn add_pool(&mut self, pool: Registered, zero_copy_pool: Option<Pool>) {
        self.endpoint.add_pool(pool, zero_copy_pool);
    }

    fn reaches(&self, sgl: &Sgl) -> bool {
        sgl.is_keyed()
    }

    fn receive(&mut self, supply: Supply<'_>) -> Result<Input, Ending> {
        self.endpoint.check()?;
        let mut has_buffers = self.start_fetches(supply.pool);
        if let Some((slot, data)) = self.endpoint.take_pulled() {
            return Ok(Input::Data(Slot(slot), Ok(data)));
        }
        if self.responses.len() < DEPTH_MAX && self.endpoint.has_capsule() {
            if let Some(capsule) = self.endpoint.take_capsule(supply.pool) {
                let copied = capsule.data.as_ref().filter(|_| capsule.was_copied);
                let command: Command = transmute!(capsule.command);
                let copied = copied.filter(|_| command.fabrics_kind().is_none());
                supply.bytes_copied.add(copied.map_or(0, |data| data.len() as u64));
                return Ok(Input::Command(command, Ok(capsule.data)));
            }
            has_buffers = false;
        }
        Ok(if has_buffers { Input::Nothing } else { Input::NoBuffer })
    }

    fn fetch(&mut self, slot: Slot, command: &Command, start: usize) {
        self.fetches.push_back((slot, command.sgl, start));
    }

    fn can_fetch_ahead(&self) -> bool {
        true
    }

    fn send_part(&mut self, command: &Command, start: usize, data: Buffer) {
        self.queue(Response { completion: None, sgl: command.sgl, start, data: Some(data) });
    }

    fn respond(&mut self, command: &Command, completion: Completion, data: Option<Buffer>) {
        let start = data.as_ref().map_or(0, |data| command.sgl.length() - data.len());
        self.queue(Response { completion: Some(completion), sgl: command.sgl, start, data });
    }

    fn flush(&mut self, supply: Supply<'_>) -> Result<bool, Ending> {
        self.endpoint.check()?;
        while let Some(response) = self.responses.front_mut()
            && self.endpoint.can_respond()
        {
            // A replica in this process answers from its own pool, which the card does not know.
            if let Some(data) =
                response.data.as_mut().filter(|data| !self.endpoint.can_send_from(data))
            {
                let Some(copy) = supply.pool.copy_of(data) else { break };
                supply.bytes_copied.add(copy.len() as u64);
                *data = copy;
            }
            self.response_bytes -= response.bytes();
            let Response { completion, sgl, start, data } =
                self.responses.pop_front().expect("it is there");
            let data = data.map(|data| (remote(&sgl, start), data));
            if let Some(completion) = completion {
                let invalidates = (sgl.kind == Sgl::KEYED_TO_INVALIDATE).then(|| sgl.key());
                self.endpoint.respond(&transmute!(completion), data, invalidates);
            } else if let Some((to, data)) = data {
                self.endpoint.push(to, data);
            }
        }
        Ok(self.endpoint.flush()?)
    }

    fn check_progress(&mut self, now: Instant) -> Result<(), Ending> {
        let count = self.endpoint.sends_completed();
        let since =
            self.stall.filter(|&(before, _)| before == count).map_or(now, |(_, since)| since);
        let is_waiting = self.endpoint.is_transferring() || !self.endpoint.can_respond();
        self.stall = is_waiting.then_some((count, since));
        let mut unsent = self.responses.iter().filter_map(|response| response.data.as_ref());
        if is_waiting
            && now.since(since) >= STALL_TIMEOUT
            && (self.endpoint.holds_scarce_buffer() || unsent.any(Buffer::is_scarce))
        {
            return Err(
                io::Error::other("it takes no responses, and others need their buffers").into()
            );
        }
        Ok(())
    }

    fn backlog_bytes(&self) -> usize {
        self.response_bytes + self.endpoint.bytes_pushing()
    }

    fn is_quiet(&self) -> bool {
        self.fetches.is_empty()
            && self.responses.is_empty()
            && !self.endpoint.is_transferring()
            && self.endpoint.is_quiet()
    }
}

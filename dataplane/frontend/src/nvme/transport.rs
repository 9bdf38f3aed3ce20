//! What a queue needs of RDMA or TCP: commands in, data both ways, and completions out.

use std::fmt::Debug;

#[cfg(feature = "verbs")]
use tercet_fabric::capsules;
use tercet_fabric::{Counter, Poller};
use tercet_memory::{Buffer, Pool};
use tercet_protocol::Instant;
use tercet_scheduler::WakeFlag;

use super::command::{Completion, Sgl};
use super::{Arrival, Command, Ending, Slot, Status, tcp};

#[derive(Debug)]
pub(super) enum Input {
    /// With the data in its capsule.
    Command(Command, Result<Option<Buffer>, Status>),
    /// A part that was fetched. Those of one command come in order.
    Data(Slot, Result<Buffer, Status>),
    /// Something has come, and is not whole yet.
    Part,
    Nothing,
    NoBuffer,
}

/// Where a transport gets buffers, and counts what it could not keep from copying.
#[derive(Clone, Copy)]
pub(super) struct Supply<'a> {
    pub pool: &'a Pool,
    pub bytes_copied: &'a Counter,
}

pub(super) trait Transport: Debug {
    fn wake_on_input(&mut self, wake_flag: &WakeFlag);

    /// Connect has succeeded, and so has authentication if that was required.
    fn open(&mut self) {}

    /// `zero_copy_pool` is that pool, if receives may be posted there.
    #[cfg(feature = "verbs")]
    fn add_pool(&mut self, _pool: capsules::Registered, _zero_copy_pool: Option<Pool>) {}

    /// Whether this is its way to name data outside the capsule.
    fn reaches(&self, sgl: &Sgl) -> bool;

    /// The transport takes no more commands while the host leaves too many completions unread.
    fn receive(&mut self, supply: Supply<'_>) -> Result<Input, Ending>;

    /// Asks for the part of the command's data that begins at `start`. Answered by [`Input::Data`].
    fn fetch(&mut self, slot: Slot, command: &Command, start: usize);

    /// Whether a command's next part may be fetched before the last one has come.
    fn can_fetch_ahead(&self) -> bool;

    /// For each part of the command's data but the last, in order.
    fn send_part(&mut self, command: &Command, start: usize, data: Buffer);

    /// `data` is the last part of the command's data.
    fn respond(&mut self, command: &Command, completion: Completion, data: Option<Buffer>);

    /// Says whether it did anything.
    fn flush(&mut self, supply: Supply<'_>) -> Result<bool, Ending>;

    /// Ends a host that keeps from others what cannot be set aside.
    fn check_progress(&mut self, _now: Instant) -> Result<(), Ending> {
        Ok(())
    }

    /// What it still holds for the host; 0 only if all has left.
    fn backlog_bytes(&self) -> usize;

    /// After a turn without work: whether it can do without another until its wake flag is raised.
    fn is_quiet(&self) -> bool;
}

pub(super) fn attach(arrival: Arrival, poller: &mut Poller) -> Result<Box<dyn Transport>, Ending> {
    Ok(match arrival {
        Arrival::Tcp(socket, digests) => {
            Box::new(tcp::Stream::new(poller.socket(socket)?, digests, poller.counters().clone()))
        }
        #[cfg(feature = "verbs")]
        Arrival::Rdma(connection) => Box::new(super::rdma::Pair::new(*connection, poller)?),
    })
}

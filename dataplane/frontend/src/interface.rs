//! What every front end offers to the core that runs it.

use std::io;

use tercet_memory::Buffer;
use tercet_protocol::{Completion, Instant};

use crate::nvme::{QueueId, Report};
use crate::{Admission, Traffic};

/// The control thread's number for one NBD or native connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub u64);

/// What a front end tells the control thread.
#[derive(Debug)]
pub enum FrontendEvent {
    /// A client has given up its place in the volume. There is a cause unless it simply left.
    ClientClosed(ClientId, Option<io::Error>),
    Nvme(QueueId, Report),
}

/// All the connections that one volume has in one protocol.
pub trait Frontend {
    /// Reads requests, and submits those that the volume admits. Returns whether it did anything.
    fn take_requests(
        &mut self,
        now: Instant,
        admission: &mut Admission<'_>,
        report: &mut impl FnMut(FrontendEvent),
    ) -> bool;

    /// Queues the answer to a request that this front end has submitted.
    fn complete(&mut self, completion: Completion<Buffer>, traffic: &Traffic);

    /// Sends the answers that are queued. Returns whether it did anything.
    fn send_replies(&mut self, traffic: &Traffic, report: &mut impl FnMut(FrontendEvent)) -> bool;

    /// Answered writes are gone, so the next flush of each client must fail.
    fn note_lost_writes(&mut self);

    /// From now on, each connection answers what it has submitted and closes.
    fn drain(&mut self);

    /// Closes every connection. Requests in flight are carried out, and their answers dropped.
    fn close_all(&mut self, report: &mut impl FnMut(FrontendEvent));

    /// Closes the connections that have the live image, in the same way.
    fn close_live(&mut self, report: &mut impl FnMut(FrontendEvent));

    fn is_empty(&self) -> bool;

    /// Parks the connections that are idle. Returns whether all are parked.
    ///
    /// A connection may be parked only if whatever gives it work next will raise its wake flag.
    /// Each `is_quiet` method in this crate and in the fabric answers that question for its part.
    fn park_idle(&mut self) -> bool;

    fn awake_count(&self) -> usize;
}

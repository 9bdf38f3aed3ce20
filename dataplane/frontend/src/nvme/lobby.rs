//! A core's queues that belong to no volume: admin queues, those that have not connected yet, and
//! I/O queues whose volume this relay does not serve.

use tercet_fabric::{Bell, Poller, Pool};

use super::queue::{Queue, Turn};
use super::transport::{self, Supply};
use super::{Arrival, Instruction, QueueId, Report};
use crate::Traffic;
use crate::roster::{Door, Roster};

#[derive(Debug)]
pub struct Lobby {
    pub(super) roster: Roster<Queue>,
    pub(super) pool: Pool,
}

impl Lobby {
    /// Connections on RDMA must have been accepted for this pool.
    pub fn new(pool: Pool) -> Self {
        Self { roster: Roster::new(Door::Nvme, &Bell::default()), pool }
    }

    pub fn add(
        &mut self,
        id: QueueId,
        arrival: Arrival,
        poller: &mut Poller,
        report: &mut impl FnMut(QueueId, Report),
    ) {
        match transport::attach(arrival, poller) {
            Ok(transport) => self
                .roster
                .add(|tickets, bell| Queue::new(id, transport, tickets).enrolled(tickets, bell)),
            Err(ending) => report(id, Report::Closed(ending)),
        }
    }

    /// One for a queue that has closed is dropped.
    pub fn obey(
        &mut self,
        id: QueueId,
        instruction: Instruction,
        traffic: &Traffic,
        report: &mut impl FnMut(QueueId, Report),
    ) {
        self.roster.obey(id, instruction, traffic, report);
    }

    pub fn close_all(&mut self, report: &mut impl FnMut(QueueId, Report)) {
        self.roster.dismiss(|_| true, report);
    }

    pub fn rest_idle(&mut self) {
        self.roster.rest_idle(Queue::is_quiet);
    }

    pub fn awake_count(&self) -> usize {
        self.roster.awake_count()
    }

    pub fn take_turns(
        &mut self,
        traffic: &Traffic,
        report: &mut impl FnMut(QueueId, Report),
    ) -> bool {
        let supply = Supply { pool: &self.pool, bytes_copied: &traffic.bytes_copied };
        let turn = |queue: &mut Queue| {
            let outcome = queue
                .take_commands(&mut Turn { supply, traffic, gate: None, report })
                .and_then(|worked| Ok(queue.transport.flush(supply)? || worked));
            queue.unless_ended(outcome, report)
        };
        self.roster.take_turns(turn, &mut drop)
    }
}

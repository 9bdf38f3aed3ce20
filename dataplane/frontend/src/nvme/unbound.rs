//! A core's queues that belong to no volume: admin queues, those that have not connected yet, and
//! I/O queues whose volume this relay does not serve.

use tercet_fabric::Poller;
use tercet_memory::Pool;
use tercet_scheduler::WakeFlag;

use super::queue::{Queue, Turn};
use super::transport::{self, Supply};
use super::{Arrival, Instruction, QueueId, Report};
use crate::Traffic;
use crate::connection_table::{ConnectionTable, FrontendKind};

#[derive(Debug)]
pub struct UnboundQueues {
    pub(super) connection_table: ConnectionTable<Queue>,
    pub(super) pool: Pool,
}

impl UnboundQueues {
    /// Connections on RDMA must have been accepted for this pool.
    pub fn new(pool: Pool) -> Self {
        Self {
            connection_table: ConnectionTable::new(FrontendKind::Nvme, &WakeFlag::default()),
            pool,
        }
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
                .connection_table
                .add(|tags, wake_flag| Queue::new(id, transport, tags).enrolled(tags, wake_flag)),
            Err(ending) => report(id, Report::Closed(ending)),
        }
    }

    /// One for a queue that has closed is dropped.
    pub fn execute(
        &mut self,
        id: QueueId,
        instruction: Instruction,
        traffic: &Traffic,
        report: &mut impl FnMut(QueueId, Report),
    ) {
        self.connection_table.execute(id, instruction, traffic, report);
    }

    pub fn close_all(&mut self, report: &mut impl FnMut(QueueId, Report)) {
        self.connection_table.dismiss(|_| true, report);
    }

    pub fn park_idle(&mut self) {
        self.connection_table.park_idle(Queue::is_quiet);
    }

    pub fn awake_count(&self) -> usize {
        self.connection_table.awake_count()
    }

    pub fn take_turns(
        &mut self,
        traffic: &Traffic,
        report: &mut impl FnMut(QueueId, Report),
    ) -> bool {
        let supply = Supply { pool: &self.pool, bytes_copied: &traffic.bytes_copied };
        let turn = |queue: &mut Queue| {
            let outcome = queue
                .take_commands(&mut Turn { supply, traffic, admission: None, report })
                .and_then(|worked| Ok(queue.transport.flush(supply)? || worked));
            queue.unless_ended(outcome, report)
        };
        self.connection_table.take_turns(turn)
    }
}

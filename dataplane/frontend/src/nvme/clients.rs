//! All I/O queues of one volume.

use std::collections::VecDeque;

use tercet_memory::{Buffer, Pool};
use tercet_protocol::{Completion, Instant, ReservationChange};
use tercet_scheduler::WakeFlag;

use super::queue::{Loss, Member, Queue, Turn};
use super::transport::Supply;
use super::{DEPTH_MAX, Ending, Instruction, QueueBinding, QueueId, Report, UnboundQueues};
use crate::connection_table::{ConnectionTable, FrontendKind};
use crate::{Admission, Frontend, FrontendEvent, Traffic};

/// The RDMA queues whose receives lie in the volume's pool.
const ZERO_COPY_QUEUES_MAX: usize = 8;
/// The small buffers that those keep.
pub const ZERO_COPY_BUFFERS: usize = ZERO_COPY_QUEUES_MAX * DEPTH_MAX;
/// The most hosts that are remembered. Those that have been away longest are forgotten first.
const HOSTS_REMEMBERED: usize = 1024;

#[derive(Debug)]
pub struct Clients {
    connection_table: ConnectionTable<Queue>,
    pool: Pool,
    /// Takes a write that is only to be refused, when the volume's own pool may be exhausted.
    unbound_pool: Option<Pool>,
    /// A host reconnects without telling its applications, so a loss must outlive its queues. With
    /// each, whether it has yet to learn of one.
    hosts: VecDeque<(u64, bool)>,
    is_draining: bool,
}

impl Clients {
    /// `pool` is the admission's.
    pub fn new(volume: &WakeFlag, pool: Pool) -> Self {
        Self {
            connection_table: ConnectionTable::new(FrontendKind::Nvme, volume),
            pool,
            unbound_pool: None,
            hosts: VecDeque::new(),
            is_draining: false,
        }
    }

    /// Takes a queue from the unbound queues, unless it has closed.
    pub fn admit(&mut self, unbound: &mut UnboundQueues, id: QueueId, binding: QueueBinding) {
        let Some(mut queue) = unbound.connection_table.remove(|queue| queue.id == id) else {
            return;
        };
        self.unbound_pool = Some(unbound.pool.clone());
        let QueueBinding { host, host_id, controller, view, is_spare, .. } = binding;
        let known = self.hosts.iter().position(|&(other, _)| other == host);
        let known = known.and_then(|index| self.hosts.remove(index));
        let has_lost_writes = known.is_some_and(|(_, has_lost_writes)| has_lost_writes);
        self.hosts.truncate(HOSTS_REMEMBERED - 1);
        self.hosts.push_front((host, has_lost_writes));
        #[cfg(feature = "verbs")]
        let is_zero_copy = binding.pool.is_some_and(|registered| {
            let zero_copy = self.members().filter(|member| member.is_zero_copy).count();
            let zero_copy_pool = (zero_copy < ZERO_COPY_QUEUES_MAX).then(|| self.pool.clone());
            queue.transport.add_pool(registered, zero_copy_pool);
            zero_copy < ZERO_COPY_QUEUES_MAX
        });
        let usage = binding.usage;
        queue.member = Some(Member {
            host,
            host_id,
            controller,
            view,
            is_spare,
            is_superseded: false,
            loss: if has_lost_writes { Loss::Untold } else { Loss::None },
            #[cfg(feature = "verbs")]
            is_zero_copy,
            usage,
        });
        self.connection_table.add(|tags, wake_flag| queue.enrolled(tags, wake_flag));
    }

    #[cfg(feature = "verbs")]
    fn members(&self) -> impl Iterator<Item = &Member> {
        self.connection_table.iter().filter_map(|queue| queue.member.as_ref())
    }

    fn members_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.connection_table.iter_mut().filter_map(|queue| queue.member.as_mut())
    }

    /// Drops the writes that the hosts which it has preempted have yet to submit.
    pub fn abort_preempted(&mut self, change: &ReservationChange) {
        self.connection_table.iter_mut().for_each(|queue| queue.abort_if_preempted(change));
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

    #[inline(never)]
    fn take_turns(
        &mut self,
        now: Instant,
        admission: &mut Admission<'_>,
        report: &mut impl FnMut(QueueId, Report),
    ) -> bool {
        let (traffic, has_failed) = (admission.traffic, admission.relay.failure().is_some());
        let pool = self.unbound_pool.as_ref().filter(|_| has_failed).unwrap_or(&self.pool);
        let supply = Supply { pool, bytes_copied: &traffic.bytes_copied };
        let (mut usurper, mut news) = (None, None);
        let loss_of =
            |queue: &Queue| queue.member.as_ref().map_or(Loss::None, |member| member.loss);
        let take = |queue: &mut Queue, admission: &mut Admission<'_>| {
            let loss = loss_of(queue);
            // One such queue a turn, since the others learn of it only afterwards.
            if loss != Loss::None && news.is_some() {
                return Ok(true);
            }
            let outcome = queue.transport.check_progress(now).and_then(|()| {
                queue.take_commands(&mut Turn {
                    supply,
                    traffic,
                    admission: Some(admission),
                    report,
                })
            });
            if let Some(member) = queue.member.as_ref().filter(|member| member.loss != loss) {
                news = Some((member.host, member.controller, member.loss));
            }
            if outcome.is_ok() {
                usurper = usurper.or(queue.must_take_over().then_some(queue.id));
            }
            queue.unless_ended(outcome, report)
        };
        let worked = self.connection_table.take_requests(admission, take);
        if let Some((host, controller, loss)) = news {
            self.follow_loss(host, controller, loss == Loss::Acknowledged);
        }
        usurper.map(|id| self.take_over(id, report)).is_some() || worked
    }

    /// One failed flush does for a controller, whose queues end together. The host's other paths,
    /// and its later ones, fail theirs too until it has acknowledged the loss.
    #[cold]
    fn follow_loss(&mut self, host: u64, controller: u16, is_acknowledged: bool) {
        self.hosts
            .iter_mut()
            .filter(|known| known.0 == host)
            .for_each(|known| known.1 &= !is_acknowledged);
        for member in self.members_mut().filter(|member| member.host == host) {
            if is_acknowledged || (member.controller == controller && member.loss == Loss::Untold) {
                member.loss = Loss::None;
            }
        }
    }

    /// The host's other paths may still deliver older copies of what it now writes.
    #[cold]
    fn take_over(&mut self, id: QueueId, report: &mut impl FnMut(QueueId, Report)) {
        let usurper = self
            .connection_table
            .find(|queue| queue.id == id)
            .and_then(|queue| queue.member.as_ref());
        let &Member { host, controller, .. } = usurper.expect("it has just had its turn");
        report(id, Report::TookOver);
        for member in self.members_mut().filter(|member| member.host == host) {
            if member.controller == controller {
                member.is_spare = false;
            } else {
                member.supersede();
            }
        }
    }
}

fn for_nvme(report: &mut impl FnMut(FrontendEvent)) -> impl FnMut(QueueId, Report) {
    |queue, event| report(FrontendEvent::Nvme(queue, event))
}

impl Frontend for Clients {
    #[inline]
    fn take_requests(
        &mut self,
        now: Instant,
        admission: &mut Admission<'_>,
        report: &mut impl FnMut(FrontendEvent),
    ) -> bool {
        !self.connection_table.all_parked()
            && !self.is_draining
            && self.take_turns(now, admission, &mut for_nvme(report))
    }

    fn complete(&mut self, Completion { tag, result, .. }: Completion<Buffer>, traffic: &Traffic) {
        if let Some((queue, number)) = self.connection_table.holder_of(tag) {
            queue.complete(number, result, traffic);
        }
    }

    #[inline]
    fn send_replies(&mut self, traffic: &Traffic, report: &mut impl FnMut(FrontendEvent)) -> bool {
        let supply = Supply { pool: &self.pool, bytes_copied: &traffic.bytes_copied };
        let send = |queue: &mut Queue| {
            let mut outcome = queue.transport.flush(supply);
            if self.is_draining && queue.is_finished() {
                outcome = outcome.and(Err(Ending::Dismissed));
            }
            queue.unless_ended(outcome, &mut for_nvme(report))
        };
        !self.connection_table.all_parked() && self.connection_table.take_turns(send)
    }

    fn note_lost_writes(&mut self) {
        self.hosts.iter_mut().for_each(|(_, has_lost_writes)| *has_lost_writes = true);
        self.members_mut().for_each(|member| member.loss = Loss::Untold);
    }

    fn close_all(&mut self, report: &mut impl FnMut(FrontendEvent)) {
        self.connection_table.dismiss(|_| true, &mut for_nvme(report));
    }

    fn close_live(&mut self, report: &mut impl FnMut(FrontendEvent)) {
        let is_live = |queue: &Queue| queue.view().is_live();
        self.connection_table.dismiss(is_live, &mut for_nvme(report));
    }

    fn drain(&mut self) {
        self.is_draining = true;
        self.connection_table.wake_all();
    }

    fn is_empty(&self) -> bool {
        self.connection_table.is_empty()
    }

    fn park_idle(&mut self) -> bool {
        self.connection_table.park_idle(Queue::is_quiet)
    }

    fn awake_count(&self) -> usize {
        self.connection_table.awake_count()
    }
}

//! All I/O queues of one volume.

use std::collections::VecDeque;

use tercet_fabric::{Bell, Buffer, Pool};
use tercet_protocol::{Completion, Instant};

use super::queue::{Loss, Member, Queue, Turn};
use super::transport::Supply;
use super::{DEPTH_MAX, Ending, Instruction, Lobby, QueueId, Report, Seat, Slot};
use crate::roster::{Door, Roster};
use crate::{Gate, Traffic};

/// The RDMA queues whose receives lie in the volume's pool.
const LANDED_QUEUES_MAX: usize = 8;
/// The small buffers that those keep.
pub const LANDING_BUFFERS: usize = LANDED_QUEUES_MAX * DEPTH_MAX;
/// Those that have been away longest are forgotten first.
const HOSTS_REMEMBERED: usize = 1024;

#[derive(Debug)]
pub struct Clients {
    roster: Roster<Queue>,
    pool: Pool,
    /// Takes a write that is only to be refused, when the volume's own pool may be exhausted.
    lobby_pool: Option<Pool>,
    /// A host reconnects without telling its applications, so a loss must outlive its queues. With
    /// each, whether it has yet to hear of one.
    hosts: VecDeque<(u64, bool)>,
    is_draining: bool,
}

impl Clients {
    /// `pool` is the gate's.
    pub fn new(volume: &Bell, pool: Pool) -> Self {
        Self {
            roster: Roster::new(Door::Nvme, volume),
            pool,
            lobby_pool: None,
            hosts: VecDeque::new(),
            is_draining: false,
        }
    }

    /// Takes a queue from the lobby, unless it has closed.
    pub fn admit(&mut self, lobby: &mut Lobby, id: QueueId, seat: Seat) {
        let Some(mut queue) = lobby.roster.remove(|queue| queue.id == id) else { return };
        self.lobby_pool = Some(lobby.pool.clone());
        let Seat { host, controller, is_spare, .. } = seat;
        let known = self.hosts.iter().position(|&(other, _)| other == host);
        let known = known.and_then(|index| self.hosts.remove(index));
        let has_lost_writes = known.is_some_and(|(_, has_lost_writes)| has_lost_writes);
        self.hosts.truncate(HOSTS_REMEMBERED - 1);
        self.hosts.push_front((host, has_lost_writes));
        #[cfg(feature = "verbs")]
        let is_landed = seat.pool.is_some_and(|registered| {
            let landed = self.members().filter(|member| member.is_landed).count();
            let landing = (landed < LANDED_QUEUES_MAX).then(|| self.pool.clone());
            queue.transport.add_pool(registered, landing);
            landed < LANDED_QUEUES_MAX
        });
        let usage = seat.usage;
        queue.member = Some(Member {
            host,
            controller,
            is_spare,
            is_superseded: false,
            loss: if has_lost_writes { Loss::Untold } else { Loss::None },
            #[cfg(feature = "verbs")]
            is_landed,
            usage,
        });
        self.roster.add(|tickets, bell| queue.enrolled(tickets, bell));
    }

    #[cfg(feature = "verbs")]
    fn members(&self) -> impl Iterator<Item = &Member> {
        self.roster.iter().filter_map(|queue| queue.member.as_ref())
    }

    fn members_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.roster.iter_mut().filter_map(|queue| queue.member.as_mut())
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

    pub fn is_empty(&self) -> bool {
        self.roster.is_empty()
    }

    /// Returns whether all queues rest.
    pub fn rest_idle(&mut self) -> bool {
        self.roster.rest_idle(Queue::is_quiet)
    }

    pub fn awake_count(&self) -> usize {
        self.roster.awake_count()
    }

    /// From now on, each queue answers what it has submitted and closes.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.roster.wake_all();
    }

    /// Their hosts send again what was unanswered, here or elsewhere.
    pub fn close_all(&mut self, report: &mut impl FnMut(QueueId, Report)) {
        self.roster.dismiss(|_| true, report);
    }

    /// Each host's next one.
    pub fn fail_next_flushes(&mut self) {
        self.hosts.iter_mut().for_each(|(_, has_lost_writes)| *has_lost_writes = true);
        self.members_mut().for_each(|member| member.loss = Loss::Untold);
    }

    #[inline]
    pub fn take_requests(
        &mut self,
        now: Instant,
        gate: &mut Gate<'_>,
        report: &mut impl FnMut(QueueId, Report),
    ) -> bool {
        !self.roster.all_rest() && !self.is_draining && self.take_turns(now, gate, report)
    }

    #[inline(never)]
    fn take_turns(
        &mut self,
        now: Instant,
        gate: &mut Gate<'_>,
        report: &mut impl FnMut(QueueId, Report),
    ) -> bool {
        let (traffic, has_failed) = (gate.traffic, gate.relay.failure().is_some());
        let pool = self.lobby_pool.as_ref().filter(|_| has_failed).unwrap_or(&self.pool);
        let supply = Supply { pool, bytes_copied: &traffic.bytes_copied };
        let (mut usurper, mut news) = (None, None);
        let loss_of =
            |queue: &Queue| queue.member.as_ref().map_or(Loss::None, |member| member.loss);
        let take = |queue: &mut Queue, gate: &mut Gate<'_>| {
            let loss = loss_of(queue);
            // One such queue a turn, since the others learn of it only afterwards.
            if loss != Loss::None && news.is_some() {
                return Ok(true);
            }
            let outcome = queue.transport.check_progress(now).and_then(|()| {
                queue.take_commands(&mut Turn { supply, traffic, gate: Some(gate), report })
            });
            if let Some(member) = queue.member.as_ref().filter(|member| member.loss != loss) {
                news = Some((member.host, member.controller, member.loss));
            }
            if outcome.is_ok() {
                usurper = usurper.or(queue.must_take_over().then_some(queue.id));
            }
            queue.unless_ended(outcome, report)
        };
        let worked = self.roster.take_requests(gate, take, &mut drop);
        if let Some((host, controller, loss)) = news {
            self.follow_loss(host, controller, loss == Loss::Heard);
        }
        usurper.map(|id| self.take_over(id, report)).is_some() || worked
    }

    /// One failed flush does for a controller, whose queues end together. The host's other paths,
    /// and its later ones, fail theirs too until it has heard.
    #[cold]
    fn follow_loss(&mut self, host: u64, controller: u16, is_heard: bool) {
        self.hosts
            .iter_mut()
            .filter(|known| known.0 == host)
            .for_each(|known| known.1 &= !is_heard);
        for member in self.members_mut().filter(|member| member.host == host) {
            if is_heard || (member.controller == controller && member.loss == Loss::Untold) {
                member.loss = Loss::None;
            }
        }
    }

    /// The host's other paths may still deliver older copies of what it now writes.
    #[cold]
    fn take_over(&mut self, id: QueueId, report: &mut impl FnMut(QueueId, Report)) {
        let usurper =
            self.roster.find(|queue| queue.id == id).and_then(|queue| queue.member.as_ref());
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

    pub fn complete(
        &mut self,
        Completion { ticket, result, .. }: Completion<Buffer>,
        traffic: &Traffic,
    ) {
        if let Some((queue, slot)) = self.roster.holder_of(ticket) {
            queue.complete(Slot(slot as u8), result, traffic);
        }
    }

    #[inline]
    pub fn send_replies(
        &mut self,
        traffic: &Traffic,
        report: &mut impl FnMut(QueueId, Report),
    ) -> bool {
        let supply = Supply { pool: &self.pool, bytes_copied: &traffic.bytes_copied };
        let send = |queue: &mut Queue| {
            let mut outcome = queue.transport.flush(supply);
            if self.is_draining && queue.is_finished() {
                outcome = outcome.and(Err(Ending::Dismissed));
            }
            queue.unless_ended(outcome, report)
        };
        !self.roster.all_rest() && self.roster.take_turns(send, &mut drop)
    }
}

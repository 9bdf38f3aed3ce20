//! Queues that prove a key, from their Connect on. Until then they belong to no controller.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use tercet_fabric::{KeyLabel, VolumeKey};
use tercet_frontend::nvme::{
    Answer, Authenticator, Command, Connect, Instruction, QueueId, Slot, Status, Verdict,
};

use super::connect::{Refusal, record_refusal};
use super::state::{CONNECT_TIMEOUT, QueueState, State};
use crate::relay::Relay;

/// How long a queue stays open after its refusal, so that the answer leaves first.
const TIME_TO_HEAR: Duration = Duration::from_secs(1);

pub(super) struct Login {
    connect: Connect,
    /// The id that the Connect's answer gave.
    controller: u16,
    key: KeyLabel,
    /// `None` while it is in a [`Step`].
    authenticator: Option<Authenticator>,
    /// The answer to all that follows, if the host has proved its key and is refused anyway.
    refusal: Option<Status>,
    /// Whether the log says why this queue is refused.
    pub is_refused: bool,
    /// When the queue is closed, unless a transaction has succeeded by then.
    deadline: Option<Instant>,
}

impl Login {
    pub(super) fn new(key: &VolumeKey, connect: &Connect, controller: u16) -> Self {
        Self {
            connect: connect.clone(),
            controller,
            key: key.label(),
            authenticator: Some(Authenticator::new(key, &connect.host, &connect.subsystem)),
            refusal: None,
            is_refused: false,
            deadline: None,
        }
    }

    pub(super) fn connect(&self) -> &Connect {
        &self.connect
    }

    fn end_within(&mut self, time: Duration) {
        let due = Instant::now() + time;
        self.deadline = Some(self.deadline.map_or(due, |earlier| earlier.min(due)));
    }
}

/// One authentication command with all that it needs, so that another thread can do the arithmetic.
pub(super) struct Step {
    queue: QueueId,
    host: IpAddr,
    slot: Slot,
    command: Command,
    data: Vec<u8>,
    authenticator: Authenticator,
}

impl Step {
    pub(super) fn work_out(&mut self) -> (Answer, Option<Verdict>) {
        self.authenticator.handle(&self.command, &self.data)
    }
}

impl State {
    pub(super) fn begin_step(&mut self, id: QueueId, slot: Slot, command: Command, data: Vec<u8>) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let Some(login) = &mut queue.login else { return };
        let status = login.refusal.unwrap_or(Status::SEQUENCE_ERROR);
        match login.authenticator.take() {
            Some(authenticator) => {
                let host = queue.path.host;
                self.steps.push(Step { queue: id, host, slot, command, data, authenticator });
            }
            None => self.answer(id, slot, status.into()),
        }
    }

    /// Addresses take turns, so that one with many connections delays the others little.
    pub(super) fn next_step(&mut self) -> Option<Step> {
        self.steps.retain(|step| self.queues.contains_key(&step.queue));
        let next = (!self.steps.is_empty()).then(|| self.steps.remove(0))?;
        self.steps.sort_by_key(|step| step.host == next.host);
        Some(next)
    }

    pub(super) fn finish_step(
        &mut self,
        relay: &Relay,
        Step { queue: id, host, slot, authenticator, .. }: Step,
        (mut answer, verdict): (Answer, Option<Verdict>),
    ) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let Some(login) = &mut queue.login else { return };
        if authenticator.is_over() {
            login.end_within(TIME_TO_HEAR);
        } else if authenticator.is_idle() {
            login.deadline = None;
        } else {
            login.end_within(CONNECT_TIMEOUT);
        }
        login.authenticator = Some(authenticator);
        match (verdict, &queue.state) {
            (Some(Verdict::Failed(failure)), _) if !login.is_refused => {
                login.is_refused = true;
                record_refusal(relay, host, Some(&login.connect), &failure.to_string());
            }
            (Some(Verdict::Proved), QueueState::Unconnected { .. }) => {
                let (connect, controller, key) =
                    (login.connect.clone(), login.controller, login.key);
                match self.admit(relay, id, &connect, controller, Some(key)) {
                    Ok(()) => self.instruct(id, Instruction::Unlock),
                    Err(refusal) => answer = self.refuse_proved(relay, id, refusal).into(),
                }
            }
            _ => {}
        }
        self.answer(id, slot, answer);
    }

    /// The host gets the status that its Connect would have had. AUTH_Failure1 would make Linux give
    /// the controller up, even if the relay is only busy.
    fn refuse_proved(&mut self, relay: &Relay, id: QueueId, (answer, cause): Refusal) -> Status {
        if let Some(queue) = self.queues.get_mut(&id)
            && let Some(login) = &mut queue.login
        {
            (login.authenticator, login.refusal, login.is_refused) =
                (None, Some(answer.status), true);
            login.end_within(TIME_TO_HEAR);
            record_refusal(relay, queue.path.host, Some(&login.connect), &cause);
        }
        answer.status
    }

    /// Closes the queues that have failed, and ends a controller with any that fails to authenticate again.
    pub(super) fn end_failed_logins(&mut self, relay: &Relay, now: Instant) {
        let is_due = |login: &&Login| login.deadline.is_some_and(|due| due <= now);
        let due = self.queues.iter().filter_map(|(&id, queue)| {
            let is_open = !matches!(queue.state, QueueState::Closing);
            Some((id, queue.login.as_ref().filter(is_due).filter(|_| is_open)?.is_refused))
        });
        for (id, is_refused) in due.collect::<Vec<_>>() {
            let cause = match is_refused {
                true => "it has failed to authenticate again",
                false => "it did not authenticate again in time",
            };
            match self.owner_of(id) {
                Some(key) => self.end(relay, &key, Some(cause)),
                None => self.close(id),
            }
        }
    }
}

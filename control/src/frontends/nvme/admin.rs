//! Admin commands, from their queue to their controller and back.

use std::time::{Duration, Instant};

use tercet_frontend::nvme::{Command, QueueId, Slot};

use super::reservations::PersistenceCommand;
use super::state::{ControllerKey, State};

/// How long a new controller's commands wait for the replicas to store that it is the writer.
const ADMISSION_WAIT: Duration = Duration::from_secs(2);

impl State {
    pub(super) fn administer(&mut self, queue: QueueId, slot: Slot, command: Command) {
        let Some(key) = self.owner_of(queue) else { return };
        if self.is_being_admitted(&key) || (command.asks_for_queues() && !self.has_turn(&key)) {
            return self.deferred.push((queue, slot, command));
        }
        let are_queues_scarce = self.are_queues_scarce();
        let (Some(own), now) = (self.association(&key), Instant::now()) else { return };
        own.controller.set_queues_scarce(are_queues_scarce);
        let answer = match own.controller.persistence_request(&command) {
            None => own.controller.handle(slot, &command, now),
            Some(Err(status)) => Some(status.into()),
            Some(Ok(request)) => {
                let command = PersistenceCommand { controller: key, queue, slot, request };
                return self.persistence_commands.push(command);
            }
        };
        if command.asks_for_queues() {
            own.asked_for_queues = Some(now);
        }
        let closing = (own.controller.io_queues() == 0).then(|| std::mem::take(&mut own.io));
        self.flush_if_due(&key);
        closing.into_iter().flatten().for_each(|(_, io)| self.close(io));
        if let Some(answer) = answer {
            self.answer(queue, slot, answer);
        }
        self.announce_events(&key);
    }

    pub(super) fn announce_events(&mut self, key: &ControllerKey) {
        while let Some(own) = self.association(key)
            && let Some(instruction) = own.controller.poll_event()
        {
            let admin = own.admin;
            self.instruct(admin, instruction);
        }
    }

    pub(super) fn note_flushed(&mut self, key: &ControllerKey) {
        if let Some(own) = self.association(key) {
            own.is_being_flushed = false;
            own.controller.note_flushed();
        }
        self.flush_if_due(key);
    }

    fn flush_if_due(&mut self, key: &ControllerKey) {
        if let Some(own) = self.association(key).filter(|own| !own.is_being_flushed)
            && own.controller.begin_flush()
        {
            own.is_being_flushed = true;
            self.shutdowns.push(key.clone());
        }
    }

    pub(super) fn retry_deferred(&mut self) {
        for (queue, slot, command) in std::mem::take(&mut self.deferred) {
            self.administer(queue, slot, command);
        }
    }

    /// Without this wait, the host would first find its only path inaccessible.
    fn is_being_admitted(&mut self, key: &ControllerKey) -> bool {
        self.association(key).is_some_and(|own| {
            own.standing.is_waiting() && own.since.elapsed().is_ok_and(|age| age < ADMISSION_WAIT)
        })
    }
}

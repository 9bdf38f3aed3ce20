//! The admin queue's part in reservations: notifications, and the feature that the volume keeps.

use std::rc::Rc;

use anyhow::Result;
use tercet_engine::RelayKey;
use tercet_frontend::nvme::{Answer, PersistenceRequest, QueueId, Slot, Status};
use tercet_protocol::{HostId, ReservationChange};

use super::Target;
use super::review::term_of;
use super::state::ControllerKey;

/// A command that waits for the volume.
pub(super) struct PersistenceCommand {
    pub controller: ControllerKey,
    pub queue: QueueId,
    pub slot: Slot,
    pub request: PersistenceRequest,
}

impl Target {
    /// Tells the controllers of the hosts that a change concerns.
    pub(crate) fn on_reservation_change(&self, key: RelayKey, change: &ReservationChange) {
        let Some(term) = self.relay.term_with(key) else { return };
        self.change(|state| {
            for key in state.keys_of(&self.relay.label_of(term.id)) {
                state.association(&key).into_iter().for_each(|own| own.controller.notify(change));
                state.announce_events(&key);
            }
        });
    }

    pub(super) async fn answer_persistence(self: Rc<Self>, it: PersistenceCommand) -> Result<()> {
        let host = {
            let mut state = self.state.borrow_mut();
            let own = state.association(&it.controller).filter(|own| own.may_bind());
            own.map(|own| HostId(own.controller.host_id()))
        };
        let term = it.controller.volume.as_ref().and_then(|name| term_of(&self.relay, name));
        let result = match (term.zip(host), it.request) {
            (None, _) => None,
            (Some((term, _)), PersistenceRequest::Get) => {
                term.confirmed_reservations().await.ok().map(|all| all.persists)
            }
            (Some((term, host)), PersistenceRequest::Set(persists)) => {
                let stored = Box::pin(term.set_reservation_persistence(host, persists)).await;
                stored.ok().map(|()| false)
            }
        };
        let answer = result.map_or_else(|| Status::INACCESSIBLE.into(), Answer::with);
        self.change(|state| state.answer(it.queue, it.slot, answer));
        Ok(())
    }
}

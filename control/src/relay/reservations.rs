//! Control's part in NVMe reservations: their events, and the operator's command. Hosts' commands go
//! from their queues straight into the stream.

use anyhow::Result;
use tercet_engine::VolumeCommand;
use tercet_protocol::{
    HostId, Notification, ReservationAction, ReservationChange, ReservationCommand, Reservations,
    SnapshotChange,
};

use super::Term;
use crate::support::refusal::require;
use crate::support::{list, word};

impl Term {
    /// They are at least as new as this call, whichever relay has changed them.
    pub(crate) async fn confirmed_reservations(&self) -> Result<Reservations> {
        self.check_serving()?;
        self.execute(VolumeCommand::ConfirmReservations).await?;
        Ok(self.served_snapshots()?.reservations.clone())
    }

    /// With a `generation`, registrants that have changed since are not the ones that are meant.
    pub(crate) async fn clear_reservations(&self, generation: Option<u32>) -> Result<String> {
        let (name, mut count) = (&self.name, 0);
        // A relay that has been replaced must not say that there is nothing to clear.
        self.confirmed_reservations().await?;
        self.change_snapshots_with(|table| {
            let present = table.reservations.generation;
            count = table.reservations.registrants.len();
            require!(count > 0, NothingToDo, "{name} has no registrant and no reservation");
            require!(
                generation.is_none_or(|meant| meant == present),
                NothingToDo,
                "the registrants of {name} are of generation {present} now, and stay"
            );
            let clear = ReservationAction::ClearGeneration(present);
            Ok(Some(SnapshotChange::Reserve(ReservationCommand::new(HostId::default(), clear))))
        })
        .await?;
        let sentence = format!("cleared its reservation and its registrants, {count} in all");
        self.record_event(None, "reservation", Some(sentence.clone()));
        Ok(format!("{name}: {sentence}"))
    }

    /// For NVMe's feature of that name.
    pub(crate) async fn set_reservation_persistence(
        &self,
        host: HostId,
        persists: bool,
    ) -> Result<()> {
        let command = ReservationCommand { host, action: None, persists: Some(persists) };
        self.change_snapshots(SnapshotChange::Reserve(command)).await.map(drop)
    }

    pub(super) fn record_reservation(&self, change: &ReservationChange) {
        let ReservationCommand { host, action, .. } = change.command;
        let deed = match action {
            // An operator's command records its own event, which says who gave it.
            None | Some(ReservationAction::ClearGeneration(_)) => return,
            Some(ReservationAction::Register { new_key })
            | Some(ReservationAction::Replace { new_key, .. }) => {
                format!("registered the key {new_key:#x}")
            }
            Some(ReservationAction::Unregister { .. }) => "unregistered".into(),
            Some(ReservationAction::Acquire { kind, .. }) => format!("acquired {}", word(kind)),
            Some(ReservationAction::Release { kind, .. }) => format!("released {}", word(kind)),
            Some(ReservationAction::Clear { .. }) => "cleared all registrants".into(),
            Some(ReservationAction::Preempt { victim_key, .. }) => {
                let is_victim = |it: &&(_, _)| it.1 == Notification::RegistrationPreempted;
                let victims = change.notified.iter().filter(is_victim).map(|it| it.0);
                match list(victims) {
                    victims if victims.is_empty() => format!("preempted the key {victim_key:#x}"),
                    victims => format!("preempted the key {victim_key:#x} of {victims}"),
                }
            }
        };
        self.record_event(None, "reservation", Some(format!("the NVMe host {host} {deed}")));
    }
}

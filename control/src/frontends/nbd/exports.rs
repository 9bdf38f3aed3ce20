//! The volumes as one NBD client may see them, and its admission to one of them.

use std::cell::RefCell;
use std::rc::Rc;

use tercet_frontend::nbd::{Choice, Export, Exports};
use tercet_protocol::VolumeState;

use crate::config::VolumeName;
use crate::relay::{Applicant, ClientKind, ClientSlot, Denial, Relay, Term, WriterId};

pub(super) struct VisibleVolumes<'a> {
    relay: &'a Relay,
    applicant: Applicant,
    /// The last refusal that was recorded. A client asks for one volume in several options.
    last_refusal: RefCell<Option<(String, String)>>,
}

impl<'a> VisibleVolumes<'a> {
    pub(super) fn new(relay: &'a Relay, applicant: Applicant) -> Self {
        Self { relay, applicant, last_refusal: RefCell::default() }
    }

    fn record_refusal(&self, volume: &str, cause: &str) {
        let refusal = Some((volume.into(), cause.into()));
        if self.last_refusal.replace(refusal.clone()) != refusal {
            let (peer, who) = (&self.applicant.peer, self.applicant.describe());
            self.relay.runtime.log.record_refusal(
                Some(volume),
                peer,
                &who,
                &format!("NBD: {cause}"),
            );
        }
    }

    /// The error is why the volume is shut to this client.
    fn export(&self, label: &VolumeName) -> Result<Export, String> {
        let permission = self.relay.permission_to_see(label, &self.applicant)?;
        let size_bytes = self.serving_term(label).and_then(|term| {
            term.check_room()?;
            term.reported(|status| status.size_bytes).ok_or_else(|| WAITING.into())
        });
        let term = self.relay.term_of(label);
        Ok(Export {
            name: label.to_string(),
            is_read_only: permission.is_read_only,
            has_one_writer: term.as_ref().is_some_and(|term| term.has_single_writer()),
            size_bytes,
            snapshots: term.as_ref().map(|term| term.snapshot_table()).unwrap_or_default(),
            live_refusal: term.and_then(|term| term.check_open_to_clients().err()),
        })
    }

    fn serving_term(&self, label: &VolumeName) -> Result<Rc<Term>, String> {
        let term = self.relay.open_term(label)?;
        if term.is_in(VolumeState::Fenced) {
            return Err("another relay has taken the volume over".into());
        }
        if term.has_served() { Ok(term) } else { Err(WAITING.into()) }
    }

    async fn reserve(&self, choice: &Choice) -> Result<(Rc<Term>, ClientSlot), String> {
        let (term, view) = (self.serving_term(&choice.volume.parse()?)?, choice.dialect.view);
        let admitted = term.admit(&self.applicant, view, WriterId::nbd(&self.applicant)).await;
        let admitted = admitted.map_err(|(Denial::Later(cause) | Denial::Never(cause))| cause)?;
        // A GO repeats the answer of the INFO before it, which may have offered writing.
        if admitted.view != view {
            return Err("the export has become read-only during the handshake".into());
        }
        let slot = term.add_client(ClientKind::Nbd, admitted)?;
        Ok((term, slot))
    }
}

const WAITING: &str = "the volume is waiting for its replicas";

impl Exports for VisibleVolumes<'_> {
    type Reservation = (Rc<Term>, ClientSlot);

    fn list(&self) -> Vec<Export> {
        self.relay.labels().iter().filter_map(|label| self.export(label).ok()).collect()
    }

    fn find(&self, name: Option<&str>) -> Option<Export> {
        let label = match name {
            Some(name) => name.parse().ok(),
            None => self.relay.default_volume().cloned(),
        };
        let label = label.filter(|label| self.relay.has_label(label))?;
        self.export(&label).inspect_err(|cause| self.record_refusal(label.as_str(), cause)).ok()
    }

    async fn admit(&self, choice: &Choice) -> Result<Self::Reservation, String> {
        self.reserve(choice).await.inspect_err(|cause| self.record_refusal(&choice.volume, cause))
    }
}

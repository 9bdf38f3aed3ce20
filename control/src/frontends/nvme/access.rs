//! What the access rules mean for an NVMe host: what it sees, what it must prove, and when it may write.

use std::net::IpAddr;
use std::rc::Rc;

use tercet_engine::RelayKey;
use tercet_fabric::KeyLabel;
use tercet_frontend::nvme::{Directory, nqn_of};

use super::host::HostIdentity;
use super::state::{Association, Path};
use crate::config::VolumeName;
use crate::relay::{Applicant, Credential, Denial, Relay, Term, WriterClaim, WriterId};

/// A controller's standing in the term that serves its volume.
#[derive(Default)]
pub(super) struct Standing {
    term: Option<RelayKey>,
    /// For a controller that may write. Each of its bound queues keeps that too, until it has closed.
    pub claim: Option<Rc<WriterClaim>>,
    /// Whether its queues may join that term.
    pub is_admitted: bool,
}

impl Standing {
    /// Whether a term serves its volume, and has yet to admit it.
    pub(super) fn is_waiting(&self) -> bool {
        self.term.is_some() && !self.is_admitted
    }

    /// Goes as far into the term as the rules let it. `writer` is its host, if it may write.
    pub(super) fn advance(
        &mut self,
        term: Option<&Rc<Term>>,
        writer: Option<&HostIdentity>,
        who: &str,
    ) -> Result<(), Denial> {
        if self.term != term.map(|term| term.key) {
            *self = Self { term: term.map(|term| term.key), ..Self::default() };
        }
        let Some(term) = term else { return Ok(()) };
        if self.claim.as_ref().is_some_and(|claim| claim.is_surplus()) {
            let cause = format!("{} now admits one writer at a time, and has one", term.name());
            return Err(Denial::Never(cause));
        } else if self.is_admitted {
            return Ok(());
        }
        term.check_access_is_current().map_err(Denial::Later)?;
        if let Some(host) = writer.filter(|_| self.claim.is_none()) {
            self.claim = Some(Rc::new(term.claim_writer(WriterId::nvme(host.as_str()), who)?));
        }
        self.is_admitted = self.claim.as_ref().is_none_or(|claim| claim.is_confirmed());
        Ok(())
    }
}

pub(super) fn applicant(host: IpAddr, nqn: &str, key: Option<KeyLabel>) -> Applicant {
    let credential = Credential::NvmeHost { nqn: nqn.into(), key };
    Applicant { peer: host.to_string(), address: Some(host), credential }
}

/// Discovery has no authentication, so a volume for which the host needs a key is not among these.
pub(super) fn discoverable(relay: &Relay, host: &Applicant, path: Path) -> Directory {
    let is_open =
        |name: &VolumeName| relay.find(name).is_ok() && relay.permission_to_see(name, host).is_ok();
    let subsystems = relay.labels().into_iter().filter(is_open).map(|name| nqn_of(name.as_str()));
    Directory {
        subsystems: subsystems.collect(),
        ports: relay.nvme_ports_for(path.port, path.host),
    }
}

pub(super) fn has_any_grant(relay: &Relay, nqn: &str) -> bool {
    relay.labels().iter().any(|name| !matches!(relay.nvme_key(name, nqn), Ok(None)))
}

impl Association {
    pub(super) fn applicant(&self) -> Applicant {
        applicant(self.path.host, &self.host_nqn, self.key)
    }

    /// Says why the controller must end, if the rules as they now are do not let it stay.
    pub(super) fn review_access(
        &mut self,
        relay: &Relay,
        name: &VolumeName,
        term: Option<&Rc<Term>>,
    ) -> Result<(), String> {
        self.permission = relay.permission(name, &self.applicant())?;
        let writer = (!self.view().is_read_only()).then_some(&self.host);
        if writer.is_some() && self.permission.is_read_only {
            return Err("it may now only read".into());
        }
        match self.standing.advance(term, writer, &self.permission.who) {
            Ok(()) | Err(Denial::Later(_)) => Ok(()),
            Err(Denial::Never(cause)) => Err(cause),
        }
    }
}

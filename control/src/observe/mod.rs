//! Shows a running process to people and to programs: `status`, the metrics, and systemd.

pub(crate) mod metrics;
pub(crate) mod systemd;

use std::rc::Rc;

use crate::frontends::nvme::Target;
use crate::relay::Relay;
use crate::replica::Replicas;
use crate::runtime::Runtime;
use crate::status::{CoreStatus, Status};

/// All the parts of a process.
#[derive(Clone)]
pub(crate) struct Parts {
    pub runtime: Rc<Runtime>,
    pub replicas: Rc<Replicas>,
    pub relay: Rc<Relay>,
    pub nvme: Rc<Target>,
}

impl Parts {
    pub(crate) fn status(&self) -> Status {
        let volume = |label| {
            let mut status = self.relay.volume_status(label)?;
            self.nvme.fill_status(label, &mut status);
            Some(status)
        };
        Status {
            volumes: self.relay.labels().iter().filter_map(volume).collect(),
            images: self.replicas.statuses(),
            closed_copies: self.replicas.closed_copies(),
            pending_deletions: self.relay.pending_deletions(),
            cluster_id: self.relay.cluster_id(),
            cores: self.runtime.cores.iter().map(CoreStatus::of).collect(),
            hosts: self.relay.host_statuses(),
            etcd: self.relay.etcd_status(),
        }
    }
}

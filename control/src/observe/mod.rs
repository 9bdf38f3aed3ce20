//! Shows a running process to people and to programs: `status`, the metrics, and systemd.

pub(crate) mod metrics;
mod snapshot;
pub(crate) mod systemd;

use std::rc::Rc;

use crate::frontends::nvme::Target;
use crate::relay::Relay;
use crate::replica::Replicas;
use crate::runtime::Runtime;

/// All the parts of a process.
#[derive(Clone)]
pub(crate) struct Parts {
    pub runtime: Rc<Runtime>,
    pub replicas: Rc<Replicas>,
    pub relay: Rc<Relay>,
    pub nvme: Rc<Target>,
}

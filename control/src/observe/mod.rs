//! Shows a running process to people and to programs: `status`, the metrics, and systemd.

pub(crate) mod metrics;
mod snapshot;
pub(crate) mod systemd;

use std::cell::OnceCell;
use std::rc::Rc;

use crate::frontends::nvme::Target;
use crate::registration::Registered;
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
    /// Set once a host listens, and so knows its address.
    pub registered: Rc<OnceCell<Rc<Registered>>>,
}

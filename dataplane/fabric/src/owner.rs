//! Where a new connection will live.

use std::sync::Arc;

use crate::{PollerHandle, Region};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerbsSettings {
    /// Ask the card to place data in any order. Safe here, since only completions publish data.
    pub relaxed_ordering: bool,
}

impl Default for VerbsSettings {
    fn default() -> Self {
        Self { relaxed_ordering: true }
    }
}

/// A core and one of its pools, as the control thread sees them.
#[derive(Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only verbs registers memory"))]
pub struct Owner {
    pub(crate) poller: PollerHandle,
    pub(crate) memory: Arc<Region>,
    pub(crate) settings: VerbsSettings,
    #[cfg(feature = "verbs")]
    pub(crate) registrations: crate::verbs::RegistrationCache,
}

impl Owner {
    pub fn new(poller: PollerHandle, memory: Arc<Region>, settings: VerbsSettings) -> Self {
        Self {
            poller,
            memory,
            settings,
            #[cfg(feature = "verbs")]
            registrations: Default::default(),
        }
    }
}

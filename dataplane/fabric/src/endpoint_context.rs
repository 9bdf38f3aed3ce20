//! Where a new connection will live.

use std::sync::Arc;

use tercet_memory::{Region, Share};

use crate::PollerHandle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Ask the card to place data in any order. Safe here, since only completions publish data.
    pub relaxed_ordering: bool,
    /// The IP header's whole byte, which picks the network's lossless class. For TCP too.
    pub traffic_class: Option<u8>,
    /// Let go of each sent buffer as soon as the peer has it, at the price of more completions.
    pub releases_promptly: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { relaxed_ordering: true, traffic_class: None, releases_promptly: false }
    }
}

/// The most small buffers that one connection holds of a [`ZeroCopyPool`].
pub const ZERO_COPY_SMALL_BUFFERS: usize = 80;

/// Another pool's memory, which a card may fill but the peer cannot read. What lands there needs
/// no copy to go on from that pool. Each connection that uses it holds a reference.
#[derive(Debug)]
pub struct ZeroCopyPool(pub Arc<Region>);

/// A core and one of its pools, as the control thread sees them.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only verbs registers memory"))]
pub struct EndpointContext {
    pub(crate) poller: PollerHandle,
    pub(crate) memory: Arc<Region>,
    /// Where a share of that memory has its other buffers.
    pub(crate) reserve: Option<Arc<Region>>,
    pub(crate) settings: Settings,
    pub(crate) zero_copy_pool: Option<Arc<ZeroCopyPool>>,
    #[cfg(feature = "verbs")]
    pub(crate) registrations: crate::verbs::RegistrationCache,
    #[cfg(feature = "verbs")]
    pub(crate) closed_registrations: crate::verbs::RegistrationCache,
    #[cfg(feature = "verbs")]
    pub(crate) closed_reserve_registrations: crate::verbs::RegistrationCache,
}

impl EndpointContext {
    pub fn new(poller: PollerHandle, memory: Arc<Region>, settings: Settings) -> Self {
        Self {
            poller,
            memory,
            reserve: None,
            settings,
            zero_copy_pool: None,
            #[cfg(feature = "verbs")]
            registrations: Default::default(),
            #[cfg(feature = "verbs")]
            closed_registrations: Default::default(),
            #[cfg(feature = "verbs")]
            closed_reserve_registrations: Default::default(),
        }
    }

    /// For a share of this context's memory, whose registrations it goes on using.
    #[must_use]
    pub fn for_share(&self, share: &Share) -> Self {
        Self {
            reserve: Some(share.reserve().clone()),
            #[cfg(feature = "verbs")]
            closed_reserve_registrations: Default::default(),
            ..self.clone()
        }
    }

    #[must_use]
    pub fn with_zero_copy_pool(self, zero_copy_pool: Option<Arc<ZeroCopyPool>>) -> Self {
        Self { zero_copy_pool, ..self }
    }
}

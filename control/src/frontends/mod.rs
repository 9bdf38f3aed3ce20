//! The control thread's part of each front end: its listeners and handshakes, up to the moment when a
//! connection goes to its volume's core.

pub(crate) mod native;
pub(crate) mod nbd;
pub(crate) mod nvme;

use std::time::Duration;

use crate::config::VolumeName;
use crate::relay::Relay;

/// At start, clients wait this long in the backlog before any is told that its volume is not ready.
const START_TIMEOUT: Duration = Duration::from_secs(2);
/// A TCP client whose host has not answered for this long is dropped.
const DEAD_HOST_TIMEOUT: Duration = Duration::from_secs(25);

async fn hold_clients_at_start(relay: &Relay) {
    let is_decided = |label: &VolumeName| match relay.term_of(label) {
        Some(term) => term.has_served(),
        None => relay.server_of(label).is_some(),
    };
    _ = tokio::time::timeout(START_TIMEOUT, relay.until_each_volume(is_decided)).await;
}

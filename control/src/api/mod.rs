//! The HTTP API.

use std::net::SocketAddr;

use anyhow::Result;

use crate::observe::Parts;

/// Returns the first real address, if one is configured.
pub(crate) async fn start(_: &Parts) -> Result<Option<SocketAddr>> {
    Ok(None)
}

//! The Prometheus endpoint.

use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::Result;

use crate::node::Node;

/// Returns the real address, if one is configured.
pub(crate) async fn start(_node: &Rc<Node>) -> Result<Option<SocketAddr>> {
    Ok(None)
}

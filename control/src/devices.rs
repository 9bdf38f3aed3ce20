//! Replicas on block devices.

use anyhow::Result;

use crate::node::Node;

/// Before any listener opens.
pub(crate) async fn prepare(_node: &Node) -> Result<()> {
    Ok(())
}

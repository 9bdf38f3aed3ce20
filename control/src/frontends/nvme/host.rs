//! Which controllers belong to one host.

use anyhow::Result;
use tercet_frontend::nvme::Connect;

use crate::support::random_id;

/// Equal for all paths of one host, on every relay. The rules for paths, for one writer and for lost
/// writes go by it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct HostIdentity(String);

impl HostIdentity {
    /// A host is known by its NQN, or without one by its Host Identifier. If that is zero too, NVMe
    /// says that the controller's host is no other controller's.
    pub(super) fn of(connect: &Connect) -> Result<Self> {
        if !connect.host.is_empty() {
            return Ok(Self(connect.host.clone()));
        }
        let id = if connect.host_id == [0; 16] { random_id()? } else { connect.host_id };
        // No NQN has a NUL.
        Ok(Self(format!("\0{}", hex::encode(id))))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

//! Who may use a volume, as `tercet access list` shows it. Nothing here is secret.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AccessStatus {
    /// The volume is shut to the network clients that the other fields do not name.
    pub restricted: bool,
    /// No client may write, whatever its grant says.
    pub read_only: bool,
    pub grants: Vec<GrantStatus>,
    pub nvme_hosts: Vec<String>,
    /// The networks whose clients it admits.
    pub allow: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct GrantStatus {
    pub name: String,
    /// Tells it from another grant of the same name.
    pub id: String,
    /// `native`, `nvme` or `nbd`.
    pub protocol: String,
    pub nvme_host: Option<String>,
    /// That of an NBD client's certificate.
    pub common_name: Option<String>,
    pub read_only: bool,
    pub granted_unix_ms: u64,
    pub granted_by: String,
    /// Why the volume's relay cannot admit it.
    pub problem: Option<String>,
}

impl GrantStatus {
    /// Who can use it, in words.
    pub fn holder(&self) -> String {
        match (&self.nvme_host, &self.common_name) {
            (Some(nqn), _) => format!("the NVMe host {nqn}"),
            (_, Some(name)) => format!("the NBD client whose certificate names {name}"),
            (None, None) => "a native client with its key".into(),
        }
    }
}

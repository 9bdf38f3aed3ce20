//! Which volumes a status is to list.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

/// The default asks for everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Query {
    /// Only the volume of this name, which must exist. Hosts are then left out.
    pub volume: Option<String>,
    /// Only the volumes whose names contain this text.
    pub filter: Option<String>,
    /// Only the volumes that the relay of this name serves.
    pub served_by: Option<String>,
    /// Only the volumes that have a copy on the host with this name or address.
    pub host: Option<String>,
    /// Lists only the volumes that are not healthy. `summary` counts the others too.
    pub unhealthy: bool,
    /// Lists at most this many volumes: the worst, and then the busiest. `summary` counts them all.
    #[param(maximum = 65535)]
    pub limit: Option<u16>,
}

impl Query {
    pub(crate) fn admits_name(&self, name: &str) -> bool {
        self.volume.as_ref().is_none_or(|volume| volume == name)
            && self.filter.as_ref().is_none_or(|part| name.contains(part))
    }
}

/// A request for a status on the admin socket.
#[derive(Serialize, Deserialize)]
pub struct StatusRequest {
    pub status: Query,
}

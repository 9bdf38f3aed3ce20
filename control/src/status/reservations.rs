//! A volume's NVMe reservation and registrants, as `status` shows them.

use serde::{Deserialize, Serialize};
use tercet_protocol::{Registrant, ReservationType, Reservations};
use utoipa::ToSchema;

use super::schema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ReservationStatus {
    /// `None` while nobody holds one.
    #[serde(rename = "type")]
    #[schema(value_type = Option<schema::ReservationType>)]
    pub kind: Option<ReservationType>,
    /// Rises with each registration, preemption and clearing.
    pub generation: u32,
    pub registrants: Vec<RegistrantStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RegistrantStatus {
    /// The host's NVMe Host Identifier, as a UUID.
    pub host_id: String,
    /// In hexadecimal, after `0x`.
    pub key: String,
    pub holder: bool,
}

impl From<&Reservations> for ReservationStatus {
    fn from(all: &Reservations) -> Self {
        let describe = |&Registrant { host, key }: &Registrant| RegistrantStatus {
            host_id: host.to_string(),
            key: format!("{key:#x}"),
            holder: all.is_holder(host),
        };
        Self {
            kind: all.held.map(|held| held.kind),
            generation: all.generation,
            registrants: all.registrants.iter().map(describe).collect(),
        }
    }
}

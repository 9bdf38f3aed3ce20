//! What lets one process go on where another's client has ended.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tercet_native::{Moment, Welcome};
use tercet_protocol::{Epoch, RunId, VolumeId};

use crate::Error;

/// Who a client is to its relays, and what it knows of its volume. It is no secret. Store it as text,
/// and give it to [`Options::resume`](crate::Options::resume).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub(crate) client: RunId,
    pub(crate) seen: Option<Seen>,
}

/// The data that a client has been connected to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Seen {
    /// As the options had it.
    pub asked_for: Option<String>,
    pub volume: String,
    pub volume_id: VolumeId,
    pub snapshot: Option<Moment>,
    pub rollbacks: Option<u32>,
    /// Losses of writes up to this epoch came before the client did, or have been reported.
    pub losses_known_until: Epoch,
}

impl Seen {
    pub(crate) fn first(asked_for: Option<String>, welcome: &Welcome) -> Self {
        Self {
            asked_for,
            volume: welcome.volume.clone(),
            volume_id: welcome.volume_id,
            snapshot: welcome.snapshot,
            rollbacks: welcome.rollbacks,
            losses_known_until: welcome.epoch,
        }
    }
}

impl Identity {
    pub(crate) fn random() -> Result<Self, Error> {
        let mut client = RunId::default();
        getrandom::fill(&mut client.0).map_err(Error::resources)?;
        Ok(Self { client, seen: None })
    }

    /// The same client, for an application that remembers nothing of the volume's data. It takes the
    /// volume as it finds it.
    #[must_use]
    pub fn without_history(self) -> Self {
        Self { seen: None, ..self }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&serde_json::to_string(self).expect("plain data"))
    }
}

impl FromStr for Identity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        serde_json::from_str(text)
            .map_err(|cause| Error::invalid(format!("this is no client's identity: {cause}")))
    }
}

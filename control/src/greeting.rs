//! What a relay asks of a replica's host once both have proved the secret. It travels as JSON.

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tercet_protocol::{PROTOCOL_VERSION, ReplicaId, RunId, VolumeId};

use crate::config::VolumeName;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Greeting {
    protocol: u32,
    pub volume: VolumeName,
    pub wish: Wish,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wish {
    /// From a relay whose directory does not know the volume. Answered by a [`Survey`].
    Inquire {
        takeover: bool,
        may_create: bool,
    },
    Create {
        identity: Identity,
        replica: ReplicaId,
        members: Vec<ReplicaId>,
    },
    /// Answered by [`Opened`], and a connection.
    Open {
        identity: Identity,
    },
}

/// What a volume is, apart from its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: VolumeId,
    pub size_bytes: u64,
    pub replica_count: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Survey {
    /// The same for two addresses that lead to one directory.
    pub host: RunId,
    pub holds: Option<Identity>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Opened {
    pub replica: ReplicaId,
    pub store: String,
}

impl Greeting {
    pub(crate) fn new(volume: &VolumeName, wish: Wish) -> Self {
        Self { protocol: PROTOCOL_VERSION, volume: volume.clone(), wish }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("plain data")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        /// The one field that every version has.
        #[derive(Deserialize)]
        struct Versioned {
            protocol: u32,
        }

        let Versioned { protocol } = serde_json::from_slice(bytes)
            .map_err(|_| anyhow!("this is a replica, and only relays may connect to it"))?;
        ensure!(
            protocol == PROTOCOL_VERSION,
            "wrong version: the relay speaks protocol {protocol}, the replica {PROTOCOL_VERSION}"
        );
        serde_json::from_slice(bytes).context("a malformed request")
    }
}

impl Identity {
    pub(crate) fn of(record: &tercet_protocol::Record) -> Self {
        Self {
            id: record.volume,
            size_bytes: record.geometry.size_bytes,
            replica_count: record.members.len(),
        }
    }
}

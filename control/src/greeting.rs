//! What a relay asks of a replica's host once both have proved the secret. It travels as JSON.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tercet_fabric::{Address, Error, Offer, Secret, dial};
use tercet_protocol::{PROTOCOL_VERSION, ReplicaId, RunId, VolumeId};

use crate::config::VolumeName;
use crate::host::{self, Host};
use crate::node::Node;

const UPGRADE_STEP: &str =
    "stop the relay, upgrade and restart all replicas, and then upgrade and start the relay";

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
    /// With no members, it makes a stranger that can be added.
    Create {
        identity: Identity,
        replica: ReplicaId,
        members: Vec<ReplicaId>,
    },
    /// Answered by [`Opened`], and a connection unless it comes from the host's own process. It
    /// makes room too.
    Open {
        identity: Identity,
        process: RunId,
    },
    /// For the identity's size, so that the replica can grow to it.
    MakeRoom {
        identity: Identity,
    },
    Delete {
        id: VolumeId,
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
    /// Which copy that is.
    pub replica: Option<ReplicaId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Opened {
    pub replica: ReplicaId,
    pub store: String,
    /// The image's key, for a relay in the same process.
    pub local_key: Option<usize>,
}

impl Greeting {
    pub(crate) fn new(volume: &VolumeName, wish: Wish) -> Self {
        Self { protocol: PROTOCOL_VERSION, volume: volume.clone(), wish }
    }

    /// A replica of protocol 1 names both versions when it refuses, but not what to do.
    pub(crate) async fn send(&self, address: &Address, secret: &Secret) -> Result<Offer, Error> {
        let bytes = serde_json::to_vec(self).expect("plain data");
        dial(address, secret, &bytes).await.map_err(|error| match error {
            Error::Rejected(reason)
                if reason.starts_with("wrong version") && !reason.contains(UPGRADE_STEP) =>
            {
                Error::Rejected(format!("{reason}; {UPGRADE_STEP}"))
            }
            error => error,
        })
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
            "wrong version: the relay speaks protocol {protocol}, the replica {PROTOCOL_VERSION}; \
             {UPGRADE_STEP}"
        );
        serde_json::from_slice(bytes).context("a malformed request")
    }
}

pub(crate) enum Peer {
    Local(Rc<Host>),
    Remote(Address),
    /// A directory that a command added, and why it cannot be locked.
    Unusable(String),
}

impl Peer {
    /// For any wish but `Open`. Returns the reply.
    pub(crate) async fn ask(
        &self,
        node: &Rc<Node>,
        volume: &VolumeName,
        wish: Wish,
    ) -> Result<Vec<u8>> {
        match self {
            Self::Local(host) => host::fulfil(node, host, volume, wish).await,
            Self::Unusable(reason) => Err(anyhow!("{reason}")),
            Self::Remote(address) => {
                Ok(Greeting::new(volume, wish).send(address, &node.secret).await?.reply().into())
            }
        }
    }

    /// What it holds under this name, whoever made that.
    pub(crate) async fn survey(&self, node: &Rc<Node>, volume: &VolumeName) -> Result<Survey> {
        let reply =
            self.ask(node, volume, Wish::Inquire { takeover: true, may_create: true }).await?;
        serde_json::from_slice(&reply).context("a malformed reply")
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

//! What a relay and a replica's process say to make their lasting connection, and then over it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tercet_fabric::NOTE_BYTES_MAX;
use tercet_protocol::{ReplicaId, RunId};

use super::ReplicaRequest;
use crate::config::VolumeName;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Purpose {
    /// One request, for a program that has no core.
    Ask { volume: VolumeName, request: ReplicaRequest },
    /// Answered by [`Connected`].
    Connect(Caller),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Caller {
    pub process: RunId,
    /// The relay's id in etcd, if it has one. Such relays are told of each other's loss.
    pub run: Option<RunId>,
    /// The longest time between two of its core's heartbeats.
    pub heartbeat: Duration,
    /// The core that it wants to reach.
    pub core: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Connected {
    /// A connection follows.
    Remote,
    /// The caller has reached its own process, at the `[[replica]]` with this index.
    Own(usize),
}

/// From the relay.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Question {
    /// No other of this connection has it. After an `Open` it is the number of the channel too.
    pub number: u32,
    pub volume: VolumeName,
    pub request: ReplicaRequest,
}

/// From the replica's process.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Notice {
    Answer {
        number: u32,
        reply: Result<String, String>,
    },
    /// Another relay has closed its connections or gone silent, or is heard again.
    Relay {
        run: RunId,
        is_lost: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Opened {
    /// The channel is open.
    Here { replica: ReplicaId, store: String },
    /// The image is on this other core, so the relay must ask over its connection to that one.
    OnCore(usize),
}

pub(crate) fn encode(note: &impl Serialize) -> Result<Vec<u8>> {
    let bytes = serde_json::to_vec(note)?;
    ensure!(bytes.len() <= NOTE_BYTES_MAX, "a message has at most {NOTE_BYTES_MAX} bytes");
    Ok(bytes)
}

pub(crate) fn decode<T: DeserializeOwned>(note: &[u8]) -> Result<T> {
    serde_json::from_slice(note).context("a malformed message")
}

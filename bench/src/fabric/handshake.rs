//! What benchmarks ask of each other in the fabric's handshake, as JSON.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tercet_fabric::Address;
use tercet_memory::BUFFER_BYTES_MAX;

use crate::flags::TIME_MAX;

const VERSION: u32 = 1;

/// One pool has receives for this many.
pub(super) const SERVERS_MAX: usize = 16;
pub(super) const DEPTH_MAX: usize = 4096;

#[derive(Serialize, Deserialize)]
struct HandshakeRequest {
    bench: u32,
    #[serde(rename = "wish")]
    role: PeerRole,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum PeerRole {
    /// To answer this connection's messages.
    Serve,
    /// To be a client, and send what it measured over this connection.
    Drive(Plan),
}

/// The reply to a request for either role: where the thread that takes the role runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Placement {
    pub cpu: Option<usize>,
    pub poll: String,
}

/// What one client does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    pub servers: Vec<String>,
    pub size: usize,
    /// `None` for a ping-pong.
    pub stream_depth: Option<usize>,
    pub warmup: Duration,
    pub time: Duration,
}

impl Plan {
    /// Returns its servers.
    pub(super) fn check(&self) -> Result<Vec<Address>> {
        ensure!(
            (1..=SERVERS_MAX).contains(&self.servers.len()),
            "a client has 1 to {SERVERS_MAX} servers"
        );
        ensure!(self.size <= BUFFER_BYTES_MAX, "--size is at most 128KiB, not {}", self.size);
        ensure!(
            self.stream_depth.is_none_or(|depth| (1..=DEPTH_MAX).contains(&depth)),
            "--depth is from 1 to {DEPTH_MAX}"
        );
        ensure!(self.warmup.max(self.time) <= TIME_MAX, "a run lasts at most 7 days");
        self.servers.iter().map(|server| server.parse().map_err(anyhow::Error::msg)).collect()
    }
}

impl PeerRole {
    pub(super) fn encode(self) -> Vec<u8> {
        serde_json::to_vec(&HandshakeRequest { bench: VERSION, role: self }).expect("plain data")
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let request: Value = serde_json::from_slice(bytes).context("a malformed request")?;
        let version = request
            .get("bench")
            .context("this is `tercet bench fabric --listen`, and serves no volume")?;
        ensure!(
            *version == VERSION,
            "wrong version: the client speaks bench version {version}, the server {VERSION}"
        );
        Ok(serde_json::from_value::<HandshakeRequest>(request).context("a malformed request")?.role)
    }
}

//! The relay's state as an operator sees it.

use serde::{Deserialize, Serialize};

use super::{Link, LinkState, Phase, Relay};
use crate::Epoch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VolumeState {
    Serving,
    Recovering,
    NoQuorum,
    Fenced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReplicaState {
    Current,
    /// Being sent the writes that it missed.
    Repairing,
    /// Connected, but not following the stream.
    Stale,
    Down,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaStatus {
    pub state: ReplicaState,
    /// Why it stays stale. `None` while it is only joining.
    pub exclusion: Option<String>,
    pub repair_bytes_copied: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelayStatus {
    pub state: VolumeState,
    pub epoch: Epoch,
    /// Why this relay will never serve the volume.
    pub refusal: Option<String>,
    pub replicas: Vec<ReplicaStatus>,
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// The status, if it may have changed since the last call.
    pub fn poll_status(&mut self) -> Option<RelayStatus> {
        std::mem::take(&mut self.status_changed).then(|| self.status())
    }

    pub fn status(&self) -> RelayStatus {
        let is_reachable = !self.denies_majority(|link| link.state == LinkState::Down);
        RelayStatus {
            state: match self.phase {
                Phase::Fenced => VolumeState::Fenced,
                _ if self.has_majority() => VolumeState::Serving,
                _ if is_reachable && !self.has_served => VolumeState::Recovering,
                _ => VolumeState::NoQuorum,
            },
            epoch: self.epoch,
            refusal: match &self.phase {
                Phase::Refused(reason) => Some(reason.clone()),
                _ => None,
            },
            replicas: self.links.iter().map(Link::status).collect(),
        }
    }
}

impl Link {
    fn status(&self) -> ReplicaStatus {
        let (state, exclusion) = match &self.state {
            LinkState::Down => (ReplicaState::Down, None),
            LinkState::Streaming if self.applied < self.joined_at => {
                (ReplicaState::Repairing, None)
            }
            LinkState::Streaming => (ReplicaState::Current, None),
            LinkState::Excluded(reason) => (ReplicaState::Stale, Some(reason.clone())),
            _ => (ReplicaState::Stale, None),
        };
        ReplicaStatus { state, exclusion, repair_bytes_copied: self.repair_bytes }
    }
}

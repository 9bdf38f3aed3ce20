//! The relay's state as an operator sees it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cause, Link, LinkState, Phase, Relay};
use crate::{Epoch, ReplicaId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VolumeState {
    Serving,
    Recovering,
    NoQuorum,
    Fenced,
    /// Another relay was elected to serve it. A [`Relay`] never says this of itself.
    Standby,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReplicaState {
    Current,
    /// Being sent what it missed.
    Repairing,
    /// Reachable as far as is known, but not following the stream.
    Stale,
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RepairStatus {
    pub bytes_done: u64,
    /// To hash or copy. It grows while stamps are being compared.
    pub bytes_total: u64,
    pub time_left: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaStatus {
    /// Who answered there last.
    pub replica: Option<ReplicaId>,
    pub is_member: bool,
    pub state: ReplicaState,
    /// Why the relay hung up on it.
    pub dismissal: Option<Cause>,
    /// The age of the oldest write that it has not applied, once it has stood still for a check.
    pub oldest_write: Option<Duration>,
    pub repair: Option<RepairStatus>,
    pub repair_bytes_copied: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelayStatus {
    pub state: VolumeState,
    pub epoch: Epoch,
    pub last_served: Epoch,
    /// Why it is not serving.
    pub reason: Option<String>,
    /// What [`Relay::accept_loss`] would do, if it would do anything.
    pub at_stake: Option<String>,
    pub repair_rate: u64,
    /// What clients may use.
    pub size_bytes: u64,
    /// What replicas need room for. It is more while the volume grows.
    pub wanted_bytes: u64,
    /// Empty until a replica has reported.
    pub members: Vec<ReplicaId>,
    /// How far a verification has got.
    pub verified_bytes: Option<u64>,
    pub replicas: Vec<ReplicaStatus>,
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// The status, if it may have changed since the last call.
    pub fn poll_status(&mut self) -> Option<RelayStatus> {
        std::mem::take(&mut self.status_changed).then(|| self.status())
    }

    #[cold]
    #[inline(never)]
    pub fn status(&self) -> RelayStatus {
        let (state, reason) = self.explain();
        RelayStatus {
            state,
            epoch: self.epoch,
            last_served: self.last_served,
            reason,
            at_stake: self.at_stake().filter(|_| state == VolumeState::Recovering),
            repair_rate: self.config.repair_rate,
            size_bytes: self.served_bytes,
            wanted_bytes: self.size_bytes(),
            members: self.members.to_vec(),
            verified_bytes: self.verified_bytes(),
            replicas: (0..self.links.len()).map(|link| self.link_status(link)).collect(),
        }
    }

    fn explain(&self) -> (VolumeState, Option<String>) {
        use VolumeState::{Fenced, NoQuorum, Recovering, Serving};

        let (total, majority) = (self.members.len(), self.majority());
        let answering = self.count(|link| {
            link.is_member
                && !link.health.is_stuck()
                && (link.is_following() || link.report().is_some())
        });
        let (state, reason) = match self.phase {
            Phase::Fenced => {
                (Fenced, "another relay has the volume; --takeover would take it back".into())
            }
            _ if self.has_working_majority() => return (Serving, None),
            _ if total == 0 => (NoQuorum, "no member has answered yet".into()),
            Phase::Gathering { .. } if answering < majority && self.is_about_to_grow() => {
                (Recovering, "its members are storing a larger size".into())
            }
            _ if answering < majority => (
                NoQuorum,
                format!("it needs {majority} of its {total} members, and has {answering}"),
            ),
            Phase::Leading => (Recovering, "a repair is bringing a majority up to date".into()),
            Phase::Gathering { grace_ends } => {
                let (present, intact) = self.count_reports();
                let absent = self.list_absent();
                let outlook = match grace_ends {
                    Some(end) => format!(
                        "it goes on without them in {} s",
                        end.since(self.now).as_secs_f64().ceil()
                    ),
                    None => "bring them back, or run `tercet volume accept-loss`".into(),
                };
                let reason = format!(
                    "{} of the {present} members that answer lost power or had a disk error, so \
                     acknowledged writes may be only on the absent ones ({absent}); {outlook}",
                    present - intact
                );
                (Recovering, reason)
            }
        };
        (state, Some(reason))
    }

    fn list_absent(&self) -> String {
        let has_reported =
            |id| self.links.iter().any(|link| link.replica == Some(id) && link.report().is_some());
        let absent = self.members.iter().filter(|&&id| !has_reported(id));
        absent.map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }

    fn at_stake(&self) -> Option<String> {
        let (_, best) = self.best_report().filter(|_| {
            matches!(self.phase, Phase::Gathering { .. })
                && self.count_reports().0 >= self.majority()
        })?;
        Some(format!(
            "from {} on member {}. Any later write that was answered but not flushed is lost, even if \
             it is on the absent members ({}). No flushed write is lost.",
            best.standing.rank,
            best.record.replica,
            self.list_absent()
        ))
    }

    fn link_status(&self, index: usize) -> ReplicaStatus {
        let link = &self.links[index];
        let state = match link.state {
            LinkState::Current => ReplicaState::Current,
            _ if link.is_following() => ReplicaState::Repairing,
            LinkState::Down if matches!(link.dismissal, None | Some(Cause::Silent)) => {
                ReplicaState::Down
            }
            _ => ReplicaState::Stale,
        };
        let oldest_write = self.oldest_write(index).filter(|_| link.health.is_lagging());
        ReplicaStatus {
            replica: link.replica,
            is_member: link.is_member,
            state,
            dismissal: link.dismissal.clone(),
            oldest_write: oldest_write.map(|since| self.now.since(since)),
            repair: self.repair_status(link),
            repair_bytes_copied: link.repair_bytes,
        }
    }

    fn repair_status(&self, link: &Link<P>) -> Option<RepairStatus> {
        let (repair, geometry) = (link.repair.as_ref()?, self.config.geometry);
        let seconds = (repair.found - repair.done) as f64 / repair.chunks_per_second;
        Some(RepairStatus {
            bytes_done: repair.done * geometry.chunk_bytes(),
            bytes_total: repair.found * geometry.chunk_bytes(),
            time_left: Duration::try_from_secs_f64(seconds)
                .ok()
                .filter(|_| !repair.is_comparing(geometry)),
        })
    }
}

//! The relay's state as an operator sees it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cause, DamageStatus, Link, LinkState, Phase, Relay};
use crate::{CheckReason, Epoch, ReplicaId, Snapshots};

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
    /// The reads that it could not answer, for a wrong checksum or an I/O error.
    pub bad_reads: u64,
    /// The bad blocks that have been found on it, and how many of them have been rewritten.
    pub bad_blocks: u64,
    pub mended_blocks: u64,
    /// The blocks that are known to be bad now.
    pub damaged_blocks: u64,
    /// A verification from offset 0 ends this, if the replica is current throughout.
    pub needs_check: Option<CheckReason>,
    /// The replica's disk has only the reserve left.
    pub is_full: bool,
    /// The replica has reported less than it once voted for, and has not been repaired yet.
    pub went_back: bool,
    /// Of the blocks that it keeps for snapshots, those that are known to be bad now.
    pub lost_snapshot_blocks: u64,
    /// Its map of those blocks was damaged, and it has not been repaired yet.
    pub has_lost_snapshots: bool,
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
    /// The offset up to which a verification has got.
    pub verified_bytes: Option<u64>,
    pub damage: DamageStatus,
    /// Writes that need space are held back.
    pub is_full: bool,
    pub replicas: Vec<ReplicaStatus>,
    pub snapshots: Arc<Snapshots>,
    /// The offset up to which a rollback has got.
    pub rolled_back_bytes: Option<u64>,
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
            damage: self.damage_status(),
            is_full: self.shortage.is_some(),
            snapshots: self.snapshots.clone(),
            rolled_back_bytes: self.rolled_back_bytes(),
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
            Phase::Gathering { .. } if self.waits_for_snapshots() => (
                Recovering,
                format!(
                    "members have lost the map of their snapshots ({}); bring back the others, put the .snapmap files back, or run `tercet volume accept-loss`, which may delete the snapshots and clear an NVMe reservation",
                    self.list_without_snapshots()
                ),
            ),
            _ if total == 0 => (NoQuorum, "no member has answered yet".into()),
            Phase::Gathering { .. } if answering < majority && self.is_about_to_grow() => {
                (Recovering, "its members are storing a larger size".into())
            }
            _ if answering < majority => (
                NoQuorum,
                format!("it needs {majority} of its {total} members, and has {answering}"),
            ),
            Phase::Leading if self.reconciliation.is_some() => (
                Recovering,
                "its members are comparing what they were writing when they crashed".into(),
            ),
            Phase::Leading => (Recovering, "a repair is bringing a majority up to date".into()),
            Phase::Gathering { grace_ends } => {
                let best = self.best_report().map(|(_, best)| best);
                let (present, intact) = best.map_or((0, 0), |best| self.count_present(best));
                let absent = self.list_absent();
                if present < majority && best.is_some() {
                    return (Recovering, Some(self.explain_rollback(&absent)));
                }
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

    /// Whether the members that answer would be a majority, but for those that have lost their snapshots.
    fn waits_for_snapshots(&self) -> bool {
        let reports = self.links.iter().filter_map(Link::report);
        let total = reports.clone().map(|report| report.record.members.len()).max().unwrap_or(0);
        let heard = reports.clone().filter(|report| self.is_heard(report)).count();
        heard < reports.clone().count() && reports.count() > total / 2
    }

    fn list_without_snapshots(&self) -> String {
        let reports =
            self.links.iter().filter_map(Link::report).filter(|report| report.snapshots.is_lost);
        reports.map(|report| report.record.replica.to_string()).collect::<Vec<_>>().join(", ")
    }

    fn explain_rollback(&self, absent: &str) -> String {
        let went_back = self.links.iter().filter(|link| link.went_back && link.report().is_some());
        let ids: Vec<_> =
            went_back.filter_map(|link| link.replica).map(|id| id.to_string()).collect();
        if ids.is_empty() {
            return format!(
                "the histories of the members that answer have forked, since one went back in time; \
                 bring back the absent ones ({absent}), so that a majority shares one"
            );
        }
        let remedy = if absent.is_empty() {
            "put their newer files back".into()
        } else {
            format!("bring back the absent members ({absent})")
        };
        format!(
            "members went back in time and have forgotten writes ({}), as after a restored snapshot or \
             with a damaged log; {remedy}, or run `tercet volume accept-loss`",
            ids.join(", ")
        )
    }

    fn list_absent(&self) -> String {
        let has_reported =
            |id| self.links.iter().any(|link| link.replica == Some(id) && link.report().is_some());
        let absent = self.members.iter().filter(|&&id| !has_reported(id));
        absent.map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }

    fn at_stake(&self) -> Option<String> {
        if matches!(self.phase, Phase::Gathering { .. }) && self.waits_for_snapshots() {
            return Some(format!(
                "from the member with the latest writes. If that is one that has lost the map of its snapshots ({}), all snapshots are deleted.",
                self.list_without_snapshots()
            ));
        }
        let (_, best) = self.best_report().filter(|(_, best)| {
            matches!(self.phase, Phase::Gathering { .. })
                && self.count_reports(best, |_, _| true) >= self.majority()
        })?;
        if self.count_present(best).0 < self.majority() {
            return Some(format!(
                "from {} on member {}. Any later write is lost, even if it was flushed, since members \
                 went back in time. An absent member that has one will be left as it is.",
                best.standing.rank, best.record.replica
            ));
        }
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
            bad_reads: link.tally.bad_reads,
            bad_blocks: link.tally.bad_blocks,
            mended_blocks: link.tally.mended_blocks,
            damaged_blocks: self.damage.bad_blocks_of(index),
            needs_check: (link.tally.wants_verification().then_some(CheckReason::Damaged))
                .or(link.condition.is_changed.then_some(CheckReason::Changed))
                .or(link.condition.is_unread.then_some(CheckReason::Unread))
                .or(link.condition.is_unsummed.then_some(CheckReason::Unsummed)),
            is_full: link.condition.is_full,
            went_back: link.went_back,
            // What a target could not check is replaced by its repair.
            lost_snapshot_blocks: if link.is_current() {
                link.condition.lost_snapshot_blocks
            } else {
                0
            },
            has_lost_snapshots: link.has_lost_snapshots,
        }
    }

    fn repair_status(&self, link: &Link<P>) -> Option<RepairStatus> {
        let (repair, geometry) = (link.repair.as_ref()?, self.config.geometry);
        let seconds = (repair.found - repair.done) as f64 / repair.chunks_per_second;
        Some(RepairStatus {
            bytes_done: repair.done * geometry.chunk_bytes(),
            bytes_total: repair.found * geometry.chunk_bytes(),
            // Once all chunks are done, an unknown number of the snapshots' blocks may follow.
            time_left: Duration::try_from_secs_f64(seconds)
                .ok()
                .filter(|_| !repair.is_comparing(geometry) && repair.done < repair.found),
        })
    }
}

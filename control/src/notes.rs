//! What a relay has lately seen of a volume, and keeps in `relay.json` for its next term: how far each
//! member had got, where damage lies, and how far the scrub is.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tercet_protocol::{Epoch, Floor, Rank, ReplicaId, Seq, VolumeState};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tracing::warn;

use crate::node::Node;
use crate::scrub::ScrubRecord;
use crate::volume::Volume;

/// A rollback of the writes since the last save goes unnoticed.
const SAVE_EVERY: Duration = Duration::from_millis(500);
/// A scrub's progress alone is worth one save in this many.
const PROGRESS_SPACING: u64 = 4;
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(5);
/// A status lists no more damaged chunks than this.
const CHUNKS_LISTED_MAX: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Notes {
    floors: Vec<StoredFloor>,
    /// The offsets of chunks that have bad blocks.
    pub damaged_chunks: Vec<u64>,
    /// It takes a check to find the rest again.
    pub has_more_damage: bool,
    pub scrub: Option<ScrubRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredFloor {
    replica: ReplicaId,
    epoch: u64,
    durable: u64,
    applied: u64,
}

impl Notes {
    pub(crate) fn floors(&self) -> Vec<Floor> {
        let floor = |&StoredFloor { replica, epoch, durable, applied }: &StoredFloor| {
            let [durable, applied] =
                [durable, applied].map(|seq| Rank { epoch: Epoch(epoch), seq: Seq(seq) });
            Floor { replica, durable, applied }
        };
        self.floors.iter().map(floor).collect()
    }

    pub(crate) fn stored_floors(&self) -> &[StoredFloor] {
        &self.floors
    }

    /// Whether they differ at most in writes that nobody has flushed.
    pub(crate) fn is_durably_equal(&self, other: &Self) -> bool {
        let durable = |notes: &Self| {
            let floors = notes.floors.iter().map(|&floor| StoredFloor { applied: 0, ..floor });
            Self { floors: floors.collect(), ..notes.clone() }
        };
        durable(self) == durable(other)
    }

    /// Takes in the floors that were saved later, and without a sync.
    pub(crate) fn raise_applied(&mut self, later: &[StoredFloor]) {
        for floor in &mut self.floors {
            for later in later {
                if (StoredFloor { applied: floor.applied, ..*later }) == *floor {
                    floor.applied = floor.applied.max(later.applied);
                }
            }
        }
    }

    pub(crate) fn forget_floors(&mut self) {
        self.floors.clear();
    }

    /// The latest counts and not the highest, so that no floor outlives an accepted loss.
    fn set_floor(&mut self, Floor { replica, durable, applied }: Floor) {
        let (epoch, durable, applied) = (durable.epoch.0, durable.seq.0, applied.seq.0);
        let floor = StoredFloor { replica, epoch, durable, applied };
        match self.floors.iter_mut().find(|other| other.replica == replica) {
            Some(other) => *other = floor,
            None => self.floors.push(floor),
        }
    }

    fn update(&mut self, volume: &Volume, with_progress: bool) {
        let status = volume.status.borrow();
        let Some(status) = status.as_ref() else { return };
        let floors = volume.counters.links.iter().filter_map(|counters| counters.take_floor());
        floors
            .filter(|floor| status.members.contains(&floor.replica))
            .for_each(|floor| self.set_floor(floor));
        // Until then the list of members may be that of a replica which went back.
        if status.state == VolumeState::Serving {
            self.floors.retain(|floor| status.members.contains(&floor.replica));
        }
        if volume.has_recalled_damage.get() {
            self.damaged_chunks.clone_from(&status.damage.chunks);
            self.has_more_damage = status.damage.has_more
                || status.damage.chunks.len() >= CHUNKS_LISTED_MAX
                || volume.scrub.has_forgotten_damage.get();
        }
        let record = volume.scrub.record();
        if with_progress || self.scrub.is_none_or(|noted| noted.finished != record.finished) {
            self.scrub = Some(record);
        }
    }
}

/// Brings the volume's notes up to date. The next save stores them.
pub(crate) fn take(node: &Node, volume: &Volume) {
    node.ledger.change_notes(volume.name(), |notes| notes.update(volume, true));
}

/// One task for all volumes, so that they share each write.
pub(crate) async fn keep(node: Rc<Node>) -> Result<()> {
    let mut ticks = interval(SAVE_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for round in 0.. {
        ticks.tick().await;
        let with_progress = round % PROGRESS_SPACING == 0;
        for volume in node.volumes.borrow().values() {
            node.ledger.change_notes(volume.name(), |notes| notes.update(volume, with_progress));
        }
        // Old notes can only miss a fault, so this is no reason to stop.
        if let Err(error) = node.ledger.save_notes().await {
            node.throttle.warn(format!("{error:#}"));
        }
    }
    Ok(())
}

/// As the process stops.
pub(crate) async fn save_last(node: &Node) {
    match timeout(LAST_SAVE_TIMEOUT, node.ledger.save_notes()).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => warn!("{error:#}"),
        Err(_) => warn!("relay.json may be out of date: its disk does not answer"),
    }
}

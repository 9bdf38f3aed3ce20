//! What a relay has lately seen of a volume, and keeps in `relay.json` for its next term: how far each
//! member had got, where damage lies, and how far the scrub is.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tercet_engine::RelayKey;
use tercet_protocol::{Epoch, Floor, Rank, ReplicaId, ReplicaState, Seq, VolumeState};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tracing::warn;

use super::{Relay, Term};
use crate::catalog::ScrubRecord;

/// A rollback of the writes since the last save goes unnoticed.
const SAVE_EVERY: Duration = Duration::from_millis(500);
/// A scrub's progress alone is worth one save in this many.
const PROGRESS_SPACING: u64 = 4;
/// A term's notes are brought up to date for this many rounds after it has last shown a sign of life.
const WATCHED_ROUNDS: u8 = 20;
/// Each round also takes this many terms in turn, in case some news has shown no sign.
const ROUND_TERMS: usize = 32;
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(5);
/// A status lists no more damaged chunks than this.
const CHUNKS_LISTED_MAX: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Notes {
    floors: Vec<StoredFloor>,
    /// The offsets of chunks that have bad blocks.
    pub damaged_chunks: Vec<u64>,
    /// Whether more chunks are damaged than are listed. It takes a check to find the rest again.
    pub has_more_damage: bool,
    pub scrub: Option<ScrubRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredFloor {
    replica: ReplicaId,
    epoch: u64,
    durable: u64,
    applied: u64,
}

/// What a change of the notes asks of the next save.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum News {
    None,
    /// Only writes that nobody has flushed have moved a floor.
    Unflushed,
    Durable,
}

impl Notes {
    pub(super) fn floors(&self) -> Vec<Floor> {
        let floor = |&StoredFloor { replica, epoch, durable, applied }: &StoredFloor| {
            let [durable, applied] =
                [durable, applied].map(|seq| Rank { epoch: Epoch(epoch), seq: Seq(seq) });
            Floor { replica, durable, applied }
        };
        self.floors.iter().map(floor).collect()
    }

    pub(super) fn stored_floors(&self) -> &[StoredFloor] {
        &self.floors
    }

    /// Takes in the floors that were saved later, and without a sync.
    pub(super) fn raise_applied(&mut self, later: &[StoredFloor]) {
        for floor in &mut self.floors {
            for later in later {
                if (StoredFloor { applied: floor.applied, ..*later }) == *floor {
                    floor.applied = floor.applied.max(later.applied);
                }
            }
        }
    }

    pub(super) fn forget_floors(&mut self) {
        self.floors.clear();
    }

    /// The latest counts and not the highest, so that no floor outlives an accepted loss.
    fn set_floor(&mut self, Floor { replica, durable, applied }: Floor) -> News {
        let (epoch, durable, applied) = (durable.epoch.0, durable.seq.0, applied.seq.0);
        let floor = StoredFloor { replica, epoch, durable, applied };
        let Some(noted) = self.floors.iter_mut().find(|other| other.replica == replica) else {
            self.floors.push(floor);
            return News::Durable;
        };
        match std::mem::replace(noted, floor) {
            old if old == floor => News::None,
            old if (StoredFloor { applied, ..old }) == floor => News::Unflushed,
            _ => News::Durable,
        }
    }

    /// It allocates only if there is news.
    fn update(&mut self, term: &Term, with_progress: bool) -> News {
        let status = term.status.borrow();
        let Some(status) = status.as_ref() else { return News::None };
        let floors = term.counters.links.iter().filter_map(|counters| counters.take_floor());
        let of_floors = floors
            .filter(|floor| status.members.contains(&floor.replica))
            .fold(News::None, |news, floor| news.max(self.set_floor(floor)));
        let before = (self.floors.len(), self.has_more_damage, self.scrub);
        // Until then the list of members may be that of a replica which went back.
        if status.state == VolumeState::Serving {
            self.floors.retain(|floor| status.members.contains(&floor.replica));
        }
        let mut has_other_damage = false;
        if term.has_recalled_damage.get() {
            has_other_damage = self.damaged_chunks != status.damage.chunks;
            self.damaged_chunks.clone_from(&status.damage.chunks);
            self.has_more_damage = status.damage.has_more
                || status.damage.chunks.len() >= CHUNKS_LISTED_MAX
                || term.scrub.has_forgotten_damage.get();
        }
        let record = term.scrub.record();
        if with_progress || self.scrub.is_none_or(|noted| noted.finished != record.finished) {
            self.scrub = Some(record);
        }
        let after = (self.floors.len(), self.has_more_damage, self.scrub);
        if has_other_damage || after != before { News::Durable } else { of_floors }
    }
}

/// What is cheap to read of a term, and changes whenever its notes are about to.
#[derive(Clone, Copy, Default, PartialEq)]
struct Signs {
    key: Option<RelayKey>,
    busy_ns: [u64; 2],
    epoch: u64,
    is_serving: bool,
    members: usize,
    current: usize,
    damaged: usize,
    scrub: ScrubRecord,
}

impl Signs {
    fn of(term: &Term) -> Self {
        let status = term.status.borrow();
        let Some(status) = status.as_ref() else { return Self::default() };
        Self {
            key: Some(term.key),
            busy_ns: [term.counters.write.sum.get(), term.counters.flush.sum.get()],
            epoch: status.epoch.0,
            is_serving: status.state == VolumeState::Serving,
            members: status.members.len(),
            current: status.replicas.iter().filter(|it| it.state == ReplicaState::Current).count(),
            damaged: status.damage.chunks.len(),
            scrub: term.scrub.record(),
        }
    }
}

/// The pass over all terms, which spends little on those that are idle.
#[derive(Default)]
struct Rounds {
    count: u64,
    /// In the order of the terms: the last signs, and for how many more rounds the term is watched.
    seen: Vec<(Signs, u8)>,
    /// Where this round's turns begin.
    first: usize,
}

impl Rounds {
    fn run(&mut self, relay: &Relay) {
        let (terms, with_progress) =
            (relay.terms.borrow(), self.count.is_multiple_of(PROGRESS_SPACING));
        self.count += 1;
        self.seen.resize(terms.len(), Default::default());
        self.first =
            if self.first + ROUND_TERMS < terms.len() { self.first + ROUND_TERMS } else { 0 };
        let turns = self.first..self.first + ROUND_TERMS;
        for (index, (term, (seen, rounds_left))) in terms.values().zip(&mut self.seen).enumerate() {
            let signs = Signs::of(term);
            if signs != *seen || signs.damaged > 0 {
                (*seen, *rounds_left) = (signs, WATCHED_ROUNDS);
            }
            if *rounds_left > 0 || turns.contains(&index) {
                *rounds_left = rounds_left.saturating_sub(1);
                relay.file.update_notes(term.id, |notes| notes.update(term, with_progress));
            }
        }
    }
}

/// Brings the volume's notes up to date. The next save stores them.
pub(super) fn take(relay: &Relay, term: &Term) {
    relay.file.update_notes(term.id, |notes| notes.update(term, true));
}

/// Saves the file whenever it has news. One task does so for all volumes, so that they share each write.
pub(super) async fn keep(relay: Rc<Relay>) -> Result<()> {
    let mut ticks = interval(SAVE_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut rounds = Rounds::default();
    loop {
        tokio::select! {
            _ = ticks.tick() => rounds.run(&relay),
            () = relay.file.save_due.notified() => {}
        }
        // Old notes can only miss a fault, so this is no reason to stop.
        if let Err(error) = relay.file.save_news().await {
            relay.runtime.log.warn(format!("{error:#}"));
        }
    }
}

/// Saves what is left, as the process stops.
pub(super) async fn save_last(relay: &Relay) {
    match timeout(LAST_SAVE_TIMEOUT, relay.file.save_whole()).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => warn!("{error:#}"),
        Err(_) => warn!("relay.json may be out of date: its disk does not answer"),
    }
}

//! The connections of one front end of one volume: whose turn it is, and whose tag.

use tercet_protocol::Tag;
use tercet_scheduler::{RunQueue, WakeFlag};

use crate::Admission;

/// The most NBD and native connections to one volume.
pub const CLIENTS_MAX: usize = 256;

const SLOT_BITS: u32 = 17;
const KIND_SHIFT: u32 = 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrontendKind {
    Nbd,
    Native,
    Nvme,
}

impl FrontendKind {
    pub const ALL: [Self; 3] = [Self::Nbd, Self::Native, Self::Nvme];

    /// For a tag that a front end has given.
    pub fn of(Tag(tag): Tag) -> Self {
        Self::ALL[(tag >> KIND_SHIFT) as usize]
    }
}

/// One connection's share of the tags. It is never used twice, so a completion cannot reach a
/// later connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TagRange(u64);

impl TagRange {
    /// `slot` is below 2^17.
    pub(crate) fn of(self, slot: u32) -> Tag {
        Tag(self.0 | u64::from(slot))
    }
}

/// A connection has ended, and has reported that.
pub(crate) struct Ended;

/// Whether a connection did anything in its turn.
pub(crate) type Turn = Result<bool, Ended>;

#[derive(Debug)]
struct Entry<C> {
    tags: TagRange,
    connection: C,
    has_ended: bool,
}

#[derive(Debug)]
pub(crate) struct ConnectionTable<C> {
    /// In the order of their tags.
    entries: RunQueue<Entry<C>>,
    next_tags: TagRange,
}

impl<C> ConnectionTable<C> {
    pub(crate) fn new(kind: FrontendKind, volume: &WakeFlag) -> Self {
        Self { entries: RunQueue::new(volume), next_tags: TagRange((kind as u64) << KIND_SHIFT) }
    }

    pub(crate) fn add(&mut self, connect: impl FnOnce(TagRange, &WakeFlag) -> C) {
        let tags = self.next_tags;
        self.entries.add(|wake_flag| Entry {
            tags,
            connection: connect(tags, wake_flag),
            has_ended: false,
        });
        self.next_tags.0 += 1 << SLOT_BITS;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Only then may a turn be skipped. An empty table too needs one before its volume can be parked.
    pub(crate) fn all_parked(&self) -> bool {
        self.entries.all_parked()
    }

    pub(crate) fn wake_all(&mut self) {
        self.entries.wake_all();
    }

    /// Wakes them all.
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut C> {
        self.entries.iter_mut().map(|entry| &mut entry.connection)
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &C> {
        self.entries.iter().map(|entry| &entry.connection)
    }

    pub(crate) fn find(&mut self, matches: impl Fn(&C) -> bool) -> Option<&mut C> {
        self.entries.find(|entry| matches(&entry.connection)).map(|entry| &mut entry.connection)
    }

    pub(crate) fn remove(&mut self, matches: impl Fn(&C) -> bool) -> Option<C> {
        self.entries.remove(|entry| matches(&entry.connection)).map(|entry| entry.connection)
    }

    /// With the slot, unless the connection has gone.
    pub(crate) fn holder_of(&mut self, Tag(tag): Tag) -> Option<(&mut C, u32)> {
        let slot = tag % (1 << SLOT_BITS);
        let entry = self.entries.search(|entry| entry.tags.cmp(&TagRange(tag - slot)))?;
        Some((&mut entry.connection, slot as u32))
    }

    /// For those that are awake.
    pub(crate) fn take_turns(&mut self, mut turn: impl FnMut(&mut C) -> Turn) -> bool {
        let mut has_endings = false;
        let worked = self.entries.take_turns(|entry| {
            turn(&mut entry.connection).unwrap_or_else(|Ended| {
                (entry.has_ended, has_endings) = (true, true);
                true
            })
        });
        if has_endings {
            self.entries.retain(|entry| !entry.has_ended);
        }
        worked
    }

    /// When room or a cap is scarce, the last to get some goes to the back of the line.
    pub(crate) fn take_requests(
        &mut self,
        admission: &mut Admission<'_>,
        mut take: impl FnMut(&mut C, &mut Admission<'_>) -> Turn,
    ) -> bool {
        let (mut place, mut last_served) = (0, 0);
        let turn = |connection: &mut C| {
            let served = admission.throttle.served();
            let outcome = take(connection, admission);
            place += 1;
            if admission.throttle.served() != served {
                last_served = place;
            }
            outcome
        };
        let worked = self.take_turns(turn);
        if last_served > 0 {
            self.entries.rotate(last_served);
        }
        worked
    }

    pub(crate) fn close_where(&mut self, mut ends: impl FnMut(&C) -> bool) {
        self.entries.retain(|entry| !ends(&entry.connection));
    }

    /// Parks the connections that are idle and quiet. Returns whether all are parked.
    pub(crate) fn park_idle(&mut self, is_quiet: impl Fn(&C) -> bool) -> bool {
        self.entries.park_idle(|entry| is_quiet(&entry.connection).then_some(u64::MAX));
        self.all_parked()
    }

    pub(crate) fn awake_count(&self) -> usize {
        self.entries.awake_count()
    }
}

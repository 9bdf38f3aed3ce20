//! Keeps the writes that a stalled replica misses, so that a hiccup costs neither a copy nor a pause.
//!
//! They move from the window, whose buffers and places the clients need, into a backlog. A replica
//! that is merely slow gets none, since clients would wait for all of it if a quicker one failed.

use std::time::Duration;

use super::{Link, Relay};

/// A replica has stalled once it has had writes and applied none for this long.
const STALLED_AFTER: Duration = Duration::from_millis(5);
/// The backlog stops growing when its oldest write is this old.
const AGE_MAX: Duration = Duration::from_millis(500);
/// The most that is copied in one turn.
const TURN_WRITES: usize = 64;
const TURN_BYTES: u32 = 512 << 10;

impl<P: AsRef<[u8]>> Relay<P> {
    /// Call in each turn, after the clients have had theirs. `copy` puts a payload in the backlog's
    /// memory, if there is room. Returns whether that has made room for the clients.
    #[inline]
    pub fn drive_backlog(&mut self, copy: impl FnMut(&P) -> Option<P>) -> bool {
        self.is_full && self.extend_backlog(copy)
    }

    #[cold]
    #[inline(never)]
    fn extend_backlog(&mut self, mut copy: impl FnMut(&P) -> Option<P>) -> bool {
        let is_young = self.window.oldest().is_some_and(|old| self.now < old.submitted + AGE_MAX);
        if !is_young || self.is_at_allowance() {
            return false;
        }
        let has_stalled = self.count(|link| self.has_stalled(link)) > 0;
        let (durable, mut writes, mut bytes) = (self.durable.unwrap_or_default(), 0, 0);
        while writes < TURN_WRITES
            && bytes < TURN_BYTES
            && (has_stalled || self.window.is_backlog_shrinking())
            && let Some(length) = self.window.move_to_backlog(self.acknowledged, durable, &mut copy)
        {
            (writes, bytes) = (writes + 1, bytes + length);
        }
        // Otherwise the next turn would count as a pause.
        self.is_full = writes == 0;
        writes > 0
    }

    fn has_stalled(&self, link: &Link<P>) -> bool {
        let next =
            self.window.get(link.applied.next()).filter(|_| link.applied < self.acknowledged);
        link.is_current()
            && next
                .is_some_and(|next| next.submitted.max(link.applied_at) + STALLED_AFTER <= self.now)
    }
}

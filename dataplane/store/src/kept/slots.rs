//! The free places in the file of kept blocks.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::ops::Range;

#[derive(Debug)]
pub(super) struct Slots {
    /// Free, and not yet given back to the file system. They are used first.
    unpunched: BTreeSet<u32>,
    holes: BTreeSet<u32>,
    /// All from here on are holes too.
    end: u32,
}

impl Slots {
    /// For a file of `count` slots. A crash may have left any that is not used without its punch.
    pub(super) fn new(count: u64, used: impl Iterator<Item = u32>) -> Self {
        let mut used: Vec<_> = used.collect();
        used.sort_unstable();
        let end = u32::try_from(count).unwrap_or(u32::MAX);
        let end = used.last().map_or(end, |last| end.max(last.saturating_add(1)));
        let mut used = used.into_iter().peekable();
        let unpunched = (0..end).filter(|slot| used.next_if_eq(slot).is_none()).collect();
        Self { unpunched, holes: BTreeSet::new(), end }
    }

    pub(super) fn take(&mut self) -> io::Result<u32> {
        if let Some(slot) = self.unpunched.pop_first().or_else(|| self.holes.pop_first()) {
            return Ok(slot);
        }
        let text = "the snapshots hold as many blocks as they can; delete one";
        self.end =
            self.end.checked_add(1).ok_or_else(|| io::Error::new(ErrorKind::StorageFull, text))?;
        Ok(self.end - 1)
    }

    pub(super) fn free(&mut self, slots: impl IntoIterator<Item = u32>) {
        self.unpunched.extend(slots);
    }

    pub(super) fn needs_punch(&self) -> bool {
        !self.unpunched.is_empty()
    }

    /// The next run to punch, of at most `limit` slots. It counts as punched from here on.
    pub(super) fn take_run(&mut self, limit: u32) -> Option<Range<u32>> {
        let last = self.unpunched.pop_last()?;
        let mut first = last;
        while last - first + 1 < limit && first > 0 && self.unpunched.remove(&(first - 1)) {
            first -= 1;
        }
        self.holes.extend(first..=last);
        while self.end > 0 && self.holes.remove(&(self.end - 1)) {
            self.end -= 1;
        }
        Some(first..last + 1)
    }
}

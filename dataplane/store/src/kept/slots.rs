//! The free places in the file of kept blocks.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;

/// The end of each run of slots, by its start.
#[derive(Debug, Default)]
struct Runs(BTreeMap<u32, u32>);

impl Runs {
    fn insert(&mut self, Range { start, end }: Range<u32>) {
        let end = self.0.remove(&end).unwrap_or(end);
        match self.0.range_mut(..start).next_back() {
            Some((_, before)) if *before == start => *before = end,
            _ => _ = self.0.insert(start, end),
        }
    }

    fn take_first(&mut self) -> Option<u32> {
        let (start, end) = self.0.pop_first()?;
        self.0.extend((start + 1 < end).then_some((start + 1, end)));
        Some(start)
    }

    fn take_last(&mut self, limit: u32) -> Option<Range<u32>> {
        let (start, end) = self.0.pop_last()?;
        let first = start.max(end.saturating_sub(limit));
        self.0.extend((start < first).then_some((start, first)));
        Some(first..end)
    }
}

/// How to give the space of free slots back.
#[derive(Debug)]
pub(super) enum Release {
    Punch(Range<u32>),
    /// To this many slots.
    Truncate(u32),
}

#[derive(Debug)]
pub(super) struct Slots {
    /// Free, and not yet given back to the file system. They are used first.
    unreleased: Runs,
    holes: Runs,
    /// The file ends here.
    end: u32,
}

impl Slots {
    /// For a file of `count` slots. A crash may have left any that is not used without its punch.
    pub(super) fn new(count: u64, used: impl Iterator<Item = u32>) -> Self {
        let mut used: Vec<_> = used.collect();
        used.sort_unstable();
        let end = u32::try_from(count).unwrap_or(u32::MAX);
        let end = used.last().map_or(end, |last| end.max(last.saturating_add(1)));
        let starts = [0].into_iter().chain(used.iter().map(|slot| slot.saturating_add(1)));
        let gaps = starts.zip(used.iter().copied().chain([end])).filter(|(start, end)| start < end);
        Self { unreleased: Runs(gaps.collect()), holes: Runs::default(), end }
    }

    pub(super) fn take(&mut self) -> io::Result<u32> {
        if let Some(slot) = self.unreleased.take_first().or_else(|| self.holes.take_first()) {
            return Ok(slot);
        }
        let text = "the snapshots hold as many blocks as they can; delete one";
        let end =
            self.end.checked_add(1).ok_or_else(|| io::Error::new(ErrorKind::StorageFull, text));
        Ok(std::mem::replace(&mut self.end, end?))
    }

    pub(super) fn free(&mut self, slots: impl IntoIterator<Item = u32>) {
        slots.into_iter().for_each(|slot| self.unreleased.insert(slot..slot.saturating_add(1)));
    }

    pub(super) fn needs_release(&self) -> bool {
        !self.unreleased.0.is_empty()
    }

    /// For at most `limit` slots, whose count comes with it. They count as released from here on.
    pub(super) fn next_release(&mut self, limit: u32) -> Option<(Release, u32)> {
        let run = self.unreleased.take_last(limit)?;
        self.holes.insert(run.clone());
        let count = run.end - run.start;
        if run.end < self.end {
            return Some((Release::Punch(run), count));
        }
        self.end = self.holes.take_last(u32::MAX).expect("it was just added").start;
        Some((Release::Truncate(self.end), count))
    }
}

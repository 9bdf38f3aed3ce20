//! What follows from changes, in steps that are short enough for a client's write to wait for: giving
//! space back, and writing the map anew once it is much longer than what it says.

use std::io;

use super::map::{Draft, VERSION_BYTES, VERSIONS_MAX};
use super::slots::Release;
use super::{Keeper, KeptFile, KeptMedium};

/// In one step.
const VERSIONS_AT_ONCE: u64 = 16 << 10;
const PUNCHES_AT_ONCE: usize = 32;
const PUNCH_SLOTS_MAX: u32 = 1024;
/// A map is not shortened for less than this many chunks' worth of bytes.
const SLACK_CHUNKS: u64 = 16;

impl Keeper {
    fn slack_bytes(&self) -> u64 {
        SLACK_CHUNKS * self.geometry.chunk_bytes()
    }

    fn is_map_long(&self) -> bool {
        let useful = self.index.versions * VERSION_BYTES;
        self.map.end > self.shorten_at.max(4 * useful + self.slack_bytes()) && !self.map.is_damaged
    }

    pub(super) fn needs_upkeep(&self) -> bool {
        let has_work =
            !self.index.is_settled() || self.slots.needs_release() || self.copied.is_some();
        // A damaged map may yet be put back, and then needs its blocks.
        !self.map.is_damaged && (has_work || self.is_map_long())
    }

    /// A failure costs only space.
    pub(super) fn do_upkeep(&mut self, medium: &mut dyn KeptMedium) {
        if !self.index.is_settled() {
            let mut count = 0;
            while count < VERSIONS_AT_ONCE && !self.index.is_settled() {
                count += 1 + self.index.settle_next();
            }
        } else if self.slots.needs_release() {
            let size = self.geometry.block_bytes();
            let (at, mut left) = (|slot| u64::from(slot) * size, PUNCH_SLOTS_MAX);
            for _ in 0..PUNCHES_AT_ONCE {
                let Some((release, count)) =
                    (left > 0).then(|| self.slots.next_release(left)).flatten()
                else {
                    break;
                };
                _ = match release {
                    Release::Punch(run) => medium.punch(at(run.start)..at(run.end)),
                    Release::Truncate(end) => medium.truncate(at(end)),
                };
                left -= count;
            }
        } else if self.copied.is_none() {
            self.start_shortening(medium);
        } else if self.copy_some(medium).is_err() {
            self.abandon_shortening(medium);
        }
    }

    /// Unless that is under way, or there is no map.
    pub(super) fn start_shortening(&mut self, medium: &mut dyn KeptMedium) {
        let is_due = self.copied.is_none() && self.map.end > 0 && !self.map.is_damaged;
        if is_due && self.begin_next_map(medium).is_err() {
            self.abandon_shortening(medium);
        }
    }

    pub(super) fn abandon_shortening(&mut self, medium: &mut dyn KeptMedium) {
        (self.copied, self.shorten_at) = (None, self.map.end + self.slack_bytes());
        _ = medium.remove_next_map();
    }

    /// All at once.
    pub(super) fn rewrite_map(&mut self, medium: &mut dyn KeptMedium) -> io::Result<()> {
        let mut result = self.begin_next_map(medium);
        while result.is_ok() && self.copied.is_some() {
            result = self.copy_some(medium);
        }
        result.inspect_err(|_| self.abandon_shortening(medium))
    }

    /// Until it is installed, the next map gets each new record too.
    fn begin_next_map(&mut self, medium: &mut dyn KeptMedium) -> io::Result<()> {
        self.copied = Some(0);
        self.map.begin_next(medium)?;
        self.map.append_to_next(medium, &Draft::of_tables(&self.tables), false)
    }

    fn copy_some(&mut self, medium: &mut dyn KeptMedium) -> io::Result<()> {
        let (mut versions, mut next) = (Vec::new(), self.copied.unwrap_or_default());
        while (versions.len() as u64) < self.geometry.fanout() * 32
            && let Some(chunk) = self.index.next_chunk(next)
        {
            versions.extend(self.index.versions_of(chunk).iter().map(|&version| (chunk, version)));
            next = chunk + 1;
        }
        for part in versions.chunks(VERSIONS_MAX) {
            self.map.append_to_next(medium, &Draft::of_versions(part, false), false)?;
        }
        self.copied = Some(next);
        if self.index.next_chunk(next).is_some() {
            // So that the last step has little to wait for.
            return medium.sync(KeptFile::NextMap);
        }
        self.map.append_to_next(medium, &Draft::of_tables(&self.tables), true)?;
        self.map.install_next(medium)?;
        (self.copied, self.shorten_at) = (None, 2 * self.map.end);
        Ok(())
    }
}

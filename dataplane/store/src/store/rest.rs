//! What an idle store gives back, and what happens if its files cannot be had again.

use std::io;

use tercet_protocol::{FaultKind, Instant};

use super::Store;
use crate::Disk;
use crate::disk::UNREACHABLE;

impl<D: Disk> Store<D> {
    #[inline]
    pub(super) fn rest_if_idle(&mut self, has_worked: bool) {
        let Some(delay) = D::REST_AFTER else { return };
        if has_worked {
            self.rest_at = self.now + delay;
        } else if self.rest_at <= self.now {
            self.rest_at = if self.rest() { Instant(u64::MAX) } else { self.now + delay };
        }
    }

    /// False if it is still waiting for something.
    #[cold]
    #[inline(never)]
    fn rest(&mut self) -> bool {
        if !self.is_at_rest() {
            return false;
        }
        self.sums.release();
        self.sums_batch.release();
        self.commits.release();
        self.log.release();

        self.disk.rest();
        true
    }

    /// Call before the error is handled. It says nothing about any block, and nothing has been lost.
    #[cold]
    #[inline(never)]
    pub(super) fn fail_if_unreachable(&mut self, cause: &io::Error) {
        if cause.kind() == UNREACHABLE {
            // A page of checksums that could not be read must not stay in the cache as a blank one.
            self.sums.protected = 0..0;
            self.fail(
                FaultKind::Missing,
                format!("the replica cannot open its files again: {cause}"),
            );
        }
    }
}

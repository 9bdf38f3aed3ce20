//! A volume's size only rises, and travels with the promise.
//!
//! A smaller replica has never been sent a write beyond its end. So with zeros added it is like any
//! other that has missed writes, and its rank and stamps still hold. An epoch serves only once a
//! majority has stored its size, and so every later recovery learns of that size.

use super::{Cause, Relay};
use crate::Geometry;

impl<P: AsRef<[u8]>> Relay<P> {
    /// Starts an epoch with a larger size, which the status gives once a majority has it. False if
    /// the volume does not serve, or the size is no larger or not valid.
    pub fn grow(&mut self, size_bytes: u64) -> bool {
        let grown =
            self.config.geometry.grown_to(size_bytes).filter(|_| self.has_working_majority());
        if let Some(geometry) = grown {
            self.config.geometry = geometry;
            self.gather();
            self.review();
        }
        grown.is_some()
    }

    pub(super) fn is_about_to_grow(&self) -> bool {
        self.size_bytes() > self.served_bytes
            && self.count(|link| link.is_member && link.is_connected()) >= self.majority()
    }

    /// Follow with `review`.
    pub(super) fn handle_other_size(&mut self, link: usize, held: Geometry) {
        if self.config.geometry.grown_to(held.size_bytes) == Some(held) {
            self.config.geometry = held;
            self.gather();
        } else {
            self.hang_up(link, Cause::Size { held: held.size_bytes, wanted: self.size_bytes() });
        }
    }
}

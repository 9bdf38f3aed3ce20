//! Where the next record goes. An emptied log starts again at its front, so the file grows only
//! under a load that lasts.

use tercet_protocol::Seq;

use super::LOG_PAGE_BYTES;

#[derive(Debug, Default)]
pub(crate) struct Halves {
    active: usize,
    used_bytes: u64,
    /// The last write in each. A half is free once the stored rank has reached that.
    ends: [Seq; 2],
}

impl Halves {
    /// Takes room for a record that ends with the write `end`, and returns its offset.
    pub(crate) fn place(
        &mut self,
        length: u64,
        end: Seq,
        stored: Seq,
        half_bytes: u64,
    ) -> Option<u64> {
        if self.ends.iter().all(|&end| end <= stored) {
            (self.active, self.used_bytes) = (0, 0);
        } else if self.used_bytes + length > half_bytes {
            if self.needs_checkpoint(stored) {
                return None;
            }
            (self.active, self.used_bytes) = (1 - self.active, 0);
        }
        let offset = LOG_PAGE_BYTES as u64 + self.active as u64 * half_bytes + self.used_bytes;
        (self.ends[self.active], self.used_bytes) = (end, self.used_bytes + length);
        Some(offset)
    }

    /// Whether the other half has yet to be freed.
    pub(crate) fn needs_checkpoint(&self, stored: Seq) -> bool {
        self.ends[1 - self.active] > stored
    }
}

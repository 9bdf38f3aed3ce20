//! One core's memory for the writes that stalled replicas have missed.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use crate::{Buffer, Pool, Region};

const BACKLOG_BYTES: usize = 128 << 20;
/// The part of it that each size of buffer gets, from the smallest.
const BACKLOG_SIXTEENTHS: [usize; 3] = [4, 5, 7];

/// Buffers that are registered nowhere, and take pages only while they are in use.
#[derive(Clone, Debug)]
pub struct Backlog {
    pool: Pool,
    has_pages: Rc<Cell<bool>>,
}

impl Backlog {
    pub fn new() -> io::Result<Self> {
        let pool = Pool::dividing(&Arc::new(Region::ordinary(BACKLOG_BYTES)?), BACKLOG_SIXTEENTHS);
        Ok(Self { pool, has_pages: Rc::default() })
    }

    pub fn copy_of(&self, bytes: &[u8]) -> Option<Buffer> {
        self.has_pages.set(true);
        self.pool.copy_of(bytes)
    }

    pub fn holds(&self, buffer: &Buffer) -> bool {
        buffer.is_in(self.pool.region())
    }

    pub fn release_if_empty(&self) {
        if self.has_pages.get() && self.pool.buffers_in_use() == 0 {
            self.has_pages.set(false);
            // SAFETY: only a buffer can reach the memory, since the region is never handed out.
            unsafe { self.pool.region().release() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_gives_its_pages_back_only_when_no_buffer_is_left() {
        let backlog = Backlog::new().unwrap();
        let buffer = backlog.copy_of(b"block").unwrap();
        backlog.release_if_empty();
        assert_eq!(&*buffer, b"block");
        drop(buffer);
        backlog.release_if_empty();
        assert_eq!(*backlog.pool.allocate(5).unwrap(), [0; 5]);
    }
}

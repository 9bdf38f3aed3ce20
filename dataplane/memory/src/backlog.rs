//! One core's memory for the writes that stalled replicas have missed.

use std::io;
use std::sync::Arc;

use crate::{Buffer, Pool, Region};

const BACKLOG_BYTES: usize = 128 << 20;
/// The part of it that each size of buffer gets, from the smallest.
const BACKLOG_SIXTEENTHS: [usize; 3] = [4, 5, 7];

/// Buffers that are registered nowhere, and take pages only while they are in use.
#[derive(Clone, Debug)]
pub struct Backlog(Pool);

impl Backlog {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Pool::dividing(&Arc::new(Region::ordinary(BACKLOG_BYTES)?), BACKLOG_SIXTEENTHS)))
    }

    pub fn copy_of(&self, bytes: &[u8]) -> Option<Buffer> {
        self.0.copy_of(bytes)
    }

    pub fn release_if_empty(&self) {
        self.0.release_unused();
    }
}

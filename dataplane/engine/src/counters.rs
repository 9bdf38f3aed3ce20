//! Totals that one core writes and anyone reads, without stopping it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tercet_frontend::Traffic;

#[derive(Clone, Copy, Debug, Default)]
pub struct CoreCounts {
    pub traffic: Traffic,
    pub sleeps: u64,
}

/// On cache lines of their own.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    operations: AtomicU64,
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
    sleeps: AtomicU64,
}

impl Counters {
    pub(crate) fn publish(&self, counts: &CoreCounts) {
        self.operations.store(counts.traffic.operations, Relaxed);
        self.bytes_read.store(counts.traffic.bytes_read, Relaxed);
        self.bytes_written.store(counts.traffic.bytes_written, Relaxed);
        self.sleeps.store(counts.sleeps, Relaxed);
    }

    pub(crate) fn read(&self) -> CoreCounts {
        let traffic = Traffic {
            operations: self.operations.load(Relaxed),
            bytes_read: self.bytes_read.load(Relaxed),
            bytes_written: self.bytes_written.load(Relaxed),
        };
        CoreCounts { traffic, sleeps: self.sleeps.load(Relaxed) }
    }
}

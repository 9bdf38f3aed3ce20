//! An NBD client that knows what its volume must hold.

use std::io::Write;
use std::ops::Range;

use super::nbd::{Client, EIO, READ, Request};
use super::{MIB, assert_same_bytes, noise};

pub(crate) const SECTOR: usize = 512;
/// What one checksum covers.
pub(crate) const BLOCK: usize = 4096;
pub(crate) const CHUNK: usize = 128 << 10;

/// Enough reads at once that each replica gets some.
const SPREAD: usize = 12;

pub(crate) struct Model {
    pub client: Client,
    pub content: Vec<u8>,
    writes: u64,
}

impl Model {
    /// The volume must hold zeros.
    pub(crate) fn new(client: Client, size: usize) -> Self {
        Self::holding(client, vec![0; size])
    }

    pub(crate) fn holding(client: Client, content: Vec<u8>) -> Self {
        Self { client, content, writes: 0 }
    }

    /// Writes bytes that no earlier write had.
    #[track_caller]
    pub(crate) fn write(&mut self, offset: usize, length: usize) {
        self.writes += 1;
        let data = noise(self.writes, length);
        self.client.write(offset, &data);
        self.content[offset..][..length].copy_from_slice(&data);
    }

    /// `request` is a trim or a zeroing.
    #[track_caller]
    pub(crate) fn zero(&mut self, request: Request) {
        assert_eq!(self.client.call(request, &[]), 0, "{request:?}");
        self.content[request.offset as usize..][..request.length as usize].fill(0);
    }

    /// How many of `count` reads at once gave the right bytes. The others must fail with EIO.
    #[track_caller]
    fn count_good_reads(&mut self, offset: usize, length: usize, count: usize) -> usize {
        let requests = Request::new(READ, offset, length).encode().repeat(count);
        self.client.0.write_all(&requests).unwrap();
        let (what, mut good) = (format!("a read of {length} bytes at {offset}"), 0);
        for _ in 0..count {
            match self.client.reply().unwrap().1 {
                0 => good += 1,
                EIO => continue,
                error => panic!("{what} failed with error {error}"),
            }
            let found = self.client.take(length).unwrap();
            assert_same_bytes(&found, &self.content[offset..][..length], &what);
        }
        good
    }

    /// True for the right bytes, and false for EIO.
    #[track_caller]
    pub(crate) fn can_read(&mut self, offset: usize, length: usize) -> bool {
        self.count_good_reads(offset, length, 1) == 1
    }

    /// From whichever replica.
    #[track_caller]
    pub(crate) fn assert_reads(&mut self, offset: usize, length: usize) {
        let good = self.count_good_reads(offset, length, SPREAD);
        assert_eq!(good, SPREAD, "reads of {length} bytes at {offset} failed");
    }

    #[track_caller]
    pub(crate) fn assert_reads_all(&mut self) {
        for offset in (0..self.content.len()).step_by(MIB) {
            let length = MIB.min(self.content.len() - offset);
            assert_eq!(self.count_good_reads(offset, length, 2), 2, "reads at {offset} failed");
        }
    }

    /// Each sector of `lost`, which lies within one block, fails. All else reads right.
    #[track_caller]
    pub(crate) fn assert_lost(&mut self, lost: Range<usize>) {
        let block = lost.start / BLOCK * BLOCK;
        for offset in (block..self.content.len().min(block + BLOCK)).step_by(SECTOR) {
            assert_eq!(self.can_read(offset, SECTOR), !lost.contains(&offset), "at {offset}");
        }
        assert!(!self.can_read(0, self.content.len()), "a read across {lost:?}");
        for rest in [0..lost.start, lost.end..self.content.len()] {
            assert!(rest.is_empty() || self.can_read(rest.start, rest.len()), "{rest:?} fails");
        }
    }
}

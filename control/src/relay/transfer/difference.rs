//! Reads what a snapshot holds, or where it differs from another state, in the order of the offsets.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use tercet_protocol::{
    BLOCK_BYTES, Blocks, CHUNK_BYTES, REGION_BYTES, Snapshot, SnapshotId, SnapshotQuery, ZEROS,
    each_block,
};

use super::pace::Pace;
use crate::relay::Term;
use crate::relay::clients::OwnIo;

/// A batch takes no further extent once it has this much data, or this many extents.
const BATCH_BYTES: u64 = 256 << 10;
const BATCH_EXTENTS: usize = 1024;
/// Few, so that a client's request never waits behind many.
const READS_AT_ONCE: usize = 4;
/// A search that finds nothing for this long gives an empty batch, so that its progress is kept.
const SEARCH_TIME: Duration = Duration::from_secs(1);

const BLOCK: u64 = BLOCK_BYTES as u64;
const CHUNK: u64 = CHUNK_BYTES as u64;
const REGION: u64 = REGION_BYTES as u64;

#[derive(Debug, PartialEq)]
pub(super) enum Piece {
    /// At most a chunk.
    Data { offset: u64, bytes: Vec<u8> },
    /// At most a region.
    Zeros { offset: u64, length: u32 },
}

impl Piece {
    pub(super) fn range(&self) -> Range<u64> {
        match *self {
            Self::Data { offset, ref bytes } => offset..offset.saturating_add(bytes.len() as u64),
            Self::Zeros { offset, length } => offset..offset.saturating_add(length.into()),
        }
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Batch {
    pub pieces: Vec<Piece>,
    /// With these pieces, the difference is whole up to this offset.
    pub reached: u64,
}

impl Batch {
    pub(super) fn changed_bytes(&self) -> u64 {
        self.pieces.iter().map(Piece::range).map(|range| range.end - range.start).sum()
    }
}

/// A range within one chunk.
struct Extent {
    range: Range<u64>,
    is_hole: bool,
}

/// The pieces that turn another state into the snapshot. Beyond that state's end, it must be zeros.
pub(super) struct Difference<'a> {
    term: &'a Term,
    io: &'a OwnIo,
    snapshot: SnapshotId,
    size_bytes: u64,
    /// Tells where the other state differs, up to `compared_bytes`.
    changes: Option<SnapshotQuery>,
    compared_bytes: u64,
    searched_bytes: u64,
    extents: VecDeque<Extent>,
    pace: Pace,
}

impl<'a> Difference<'a> {
    /// From an older snapshot or from nothing, starting at `offset`.
    pub(super) fn new(
        (term, io): (&'a Term, &'a OwnIo),
        base: Option<&Snapshot>,
        snapshot: &Snapshot,
        offset: u64,
    ) -> Self {
        let newer = Some(snapshot.id);
        Self {
            term,
            io,
            snapshot: snapshot.id,
            size_bytes: snapshot.size_bytes,
            changes: base.map(|base| SnapshotQuery::Changes { older: base.id, newer }),
            compared_bytes: base.map_or(0, |base| base.size_bytes),
            searched_bytes: offset,
            extents: VecDeque::new(),
            pace: Pace::new(),
        }
    }

    /// From the live image back to one of its snapshots.
    pub(super) fn back_to(volume: (&'a Term, &'a OwnIo), snapshot: &Snapshot) -> Self {
        let changes = Some(SnapshotQuery::Changes { older: snapshot.id, newer: None });
        Self { changes, ..Self::new(volume, Some(snapshot), snapshot, 0) }
    }

    /// The last batch has reached the snapshot's size.
    pub(super) async fn next(&mut self) -> Result<Option<Batch>> {
        if self.extents.is_empty() && self.searched_bytes >= self.size_bytes {
            return Ok(None);
        }
        let began = Instant::now();
        while self.extents.is_empty()
            && self.searched_bytes < self.size_bytes
            && began.elapsed() < SEARCH_TIME
        {
            self.search().await?;
        }
        let (mut taken, mut data_bytes) = (Vec::new(), 0);
        while data_bytes < BATCH_BYTES
            && taken.len() < BATCH_EXTENTS
            && let Some(extent) = self.extents.pop_front()
        {
            data_bytes += u64::from(!extent.is_hole) * (extent.range.end - extent.range.start);
            taken.push(extent);
        }
        self.pace.wait_for(data_bytes, self.term.repair_rate.get()).await;
        let reads = stream::iter(taken).map(|extent| self.read(extent)).buffered(READS_AT_ONCE);
        let pieces: Vec<_> = reads.try_concat().await?;
        let reached = self.extents.front().map_or(self.searched_bytes, |next| next.range.start);
        Ok(Some(Batch { pieces: join_zeros(pieces), reached }))
    }

    async fn search(&mut self) -> Result<()> {
        let changes = self.changes.filter(|_| self.searched_bytes < self.compared_bytes);
        let end = if changes.is_some() { self.compared_bytes } else { self.size_bytes };
        let ranges: Vec<_> = regions(self.searched_bytes..end).take(READS_AT_ONCE).collect();
        let searched_bytes = ranges.last().map_or(end, |range| range.end);
        let searches = stream::iter(ranges).map(|range| self.extents_in(range, changes));
        let found: Vec<_> = searches.buffered(READS_AT_ONCE).try_concat().await?;
        self.extents.extend(found);
        self.searched_bytes = searched_bytes;
        Ok(())
    }

    async fn extents_in(
        &self,
        range: Range<u64>,
        changes: Option<SnapshotQuery>,
    ) -> Result<Vec<Extent>> {
        let changed = match changes {
            Some(query) => Some(block_sets(&ask(self.io, query, &range).await?)),
            None => None,
        };
        if changed.as_ref().is_some_and(|sets| sets.iter().all(|&blocks| blocks == 0)) {
            return Ok(Vec::new());
        }
        let map = ask(self.io, SnapshotQuery::Map(self.snapshot), &range).await?;
        let mut extents = Vec::new();
        for (index, &has_data) in map.iter().enumerate() {
            let (start, is_hole) = ((range.start / CHUNK + index as u64) * CHUNK, has_data == 0);
            let all = if is_hole { 0 } else { Blocks::MAX };
            let blocks = changed.as_ref().and_then(|sets| sets.get(index).copied()).unwrap_or(all);
            let clipped = runs(blocks).into_iter().map(|run| {
                (start + run.start * BLOCK).max(range.start)
                    ..(start + run.end * BLOCK).min(range.end)
            });
            extents.extend(
                clipped.filter(|range| !range.is_empty()).map(|range| Extent { range, is_hole }),
            );
        }
        Ok(extents)
    }

    /// Blocks of zeros go without their bytes, so that the other volume gets holes for them.
    async fn read(&self, Extent { range, is_hole }: Extent) -> Result<Vec<Piece>> {
        if is_hole {
            let length = (range.end - range.start) as u32;
            return Ok(vec![Piece::Zeros { offset: range.start, length }]);
        }
        let data = ask(self.io, SnapshotQuery::Data(self.snapshot), &range).await?;
        let mut pieces = Vec::new();
        for part in split(range.clone(), BLOCK) {
            let offset = part.start;
            let block = &data[(offset - range.start) as usize..(part.end - range.start) as usize];
            if *block == ZEROS[..block.len()] {
                let zeros = Piece::Zeros { offset, length: block.len() as u32 };
                pieces.extend((offset < self.compared_bytes).then_some(zeros));
            } else if let Some(Piece::Data { offset: start, bytes }) = pieces.last_mut()
                && *start + bytes.len() as u64 == offset
            {
                bytes.extend_from_slice(block);
            } else {
                pieces.push(Piece::Data { offset, bytes: block.into() });
            }
        }
        Ok(pieces)
    }
}

/// How much has been written to the live image since this snapshot.
pub(super) async fn written_since(io: &OwnIo, snapshot: &Snapshot, size_bytes: u64) -> Result<u64> {
    let query = SnapshotQuery::Changes { older: snapshot.id, newer: None };
    let count = async |range| {
        let sets = block_sets(&ask(io, query, &range).await?);
        anyhow::Ok(sets.iter().map(|blocks| u64::from(blocks.count_ones()) * BLOCK).sum::<u64>())
    };
    let counts = stream::iter(regions(0..size_bytes)).map(count).buffered(READS_AT_ONCE);
    counts.try_fold(0, async |sum, bytes| Ok(sum + bytes)).await
}

async fn ask(io: &OwnIo, query: SnapshotQuery, range: &Range<u64>) -> Result<Vec<u8>> {
    let answer = io.query(query, range.start, (range.end - range.start) as u32).await;
    answer.with_context(|| format!("reading a snapshot at byte {}", range.start))
}

pub(super) fn regions(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    split(range, REGION)
}

/// Cuts a range at each multiple of `unit`.
pub(super) fn split(range: Range<u64>, unit: u64) -> impl Iterator<Item = Range<u64>> {
    let parts = (range.start / unit..range.end.div_ceil(unit))
        .map(move |index| (index * unit).max(range.start)..((index + 1) * unit).min(range.end));
    parts.filter(|part| !part.is_empty())
}

fn block_sets(answer: &[u8]) -> Vec<Blocks> {
    answer.as_chunks().0.iter().map(|&bytes| Blocks::from_le_bytes(bytes)).collect()
}

/// The ranges of neighbouring blocks in a set.
fn runs(blocks: Blocks) -> Vec<Range<u64>> {
    let mut runs = Vec::<Range<u64>>::new();
    for index in each_block(blocks).map(|index| index as u64) {
        match runs.last_mut() {
            Some(run) if run.end == index => run.end += 1,
            _ => runs.push(index..index + 1),
        }
    }
    runs
}

/// Makes one piece of neighbouring zeros within a region.
pub(super) fn join_zeros(pieces: Vec<Piece>) -> Vec<Piece> {
    let mut joined = Vec::new();
    for piece in pieces {
        match (joined.last_mut(), &piece) {
            (
                Some(Piece::Zeros { offset, length }),
                Piece::Zeros { offset: next, length: more },
            ) if *offset + u64::from(*length) == *next && !next.is_multiple_of(REGION) => {
                *length += more;
            }
            _ => joined.push(piece),
        }
    }
    joined
}

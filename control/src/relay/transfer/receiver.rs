//! Writes a difference into a volume that is receiving.
//!
//! No write is ever left in flight. It could otherwise land on what a later attempt has written.

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use tercet_protocol::{CHUNK_BYTES, Mode, RunId, Snapshot, SnapshotChange, Snapshots};

use super::Turn;
use super::difference::{Batch, Difference, Piece, join_zeros, regions, split};
use crate::catalog::{self, Checkpoint, Moment, VolumeRecord};
use crate::relay::clients::OwnIo;
use crate::relay::{Relay, Term};
use crate::support::random_id;
use crate::support::refusal::{refusal, require};

/// A crash costs at most this much of a transfer.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Receiver<'a> {
    relay: &'a Rc<Relay>,
    term: &'a Term,
    io: OwnIo,
    size_bytes: u64,
    /// Its offset is what has been written, flushed or not.
    position: Checkpoint,
    saved_at: Instant,
}

/// A volume that was created to be filled is writable on its replicas until this has run.
pub(super) async fn begin_if_new(term: &Term) -> Result<()> {
    let begin = |table: &Snapshots| {
        let is_new = table.is_unused() && term.record().upstream.is_some();
        Ok(is_new.then_some(SnapshotChange::SetMode(Mode::Receiving { shown: None })))
    };
    term.change_snapshots_with(begin).await.map(drop)
}

/// An accepted loss may take flushed writes with it, so a transfer must start over. A catalogue that
/// cannot be changed must not keep the volume from being served, and promoted.
pub(in crate::relay) async fn void_checkpoint(relay: &Rc<Relay>, term: &Term) {
    term.transfers.has_void_checkpoint.set(true);
    let voided = catalog::update(relay, term.id, |record| {
        record.upstream.iter_mut().for_each(|upstream| upstream.checkpoint = None);
        Ok(())
    });
    voided.await.unwrap_or_else(|error| term.log().warn(format!("{}: {error:#}", term.name)));
}

fn checkpoint_in(record: &mut VolumeRecord) -> Result<&mut Option<Checkpoint>> {
    let upstream = record.upstream.as_mut().ok_or_else(|| refusal!(Conflict, "it is promoted"))?;
    Ok(&mut upstream.checkpoint)
}

impl<'a> Receiver<'a> {
    /// Goes on from the record's checkpoint, if that is of the same difference.
    pub(super) async fn begin(
        (relay, term): (&'a Rc<Relay>, &'a Rc<Term>),
        base: Option<Moment>,
        snapshot: Moment,
        size_bytes: u64,
    ) -> Result<Self> {
        let io = term.open_io().await?;
        let mut position = Checkpoint { attempt: RunId(random_id()?), base, snapshot, offset: 0 };
        catalog::update(relay, term.id, |record| {
            let stored = checkpoint_in(record)?;
            let same = stored.as_ref().filter(|stored| {
                (&stored.base, &stored.snapshot) == (&position.base, &position.snapshot)
                    && stored.offset <= size_bytes
                    && !term.transfers.has_void_checkpoint.get()
            });
            position.offset = same.map_or(0, |stored| stored.offset);
            *stored = Some(position.clone());
            Ok(())
        })
        .await?;
        term.transfers.has_void_checkpoint.set(false);
        Ok(Self { relay, term, io, size_bytes, position, saved_at: Instant::now() })
    }

    pub(super) fn offset(&self) -> u64 {
        self.position.offset
    }

    pub(super) fn is_whole(&self) -> bool {
        self.offset() == self.size_bytes
    }

    /// Makes the image equal to the base and zeros beyond it, which is what a difference starts from.
    pub(super) async fn reset(&self, base: Option<&Snapshot>, turn: &Turn<'_>) -> Result<()> {
        if let Some(base) = base {
            let mut difference = Difference::back_to((self.term, &self.io), base);
            while let Some(batch) = turn.unless_wanted(difference.next()).await? {
                self.apply(&batch.pieces).await?;
            }
        }
        for region in regions(base.map_or(0, |base| base.size_bytes)..self.size_bytes) {
            self.apply(&turn.unless_wanted(self.zeros_for(region)).await?).await?;
        }
        Ok(())
    }

    /// Leaves out the holes, since each zeroing counts as a change.
    async fn zeros_for(&self, range: Range<u64>) -> Result<Vec<Piece>> {
        let map = self.io.map(range.start, (range.end - range.start) as u32).await?;
        let used = split(range, CHUNK_BYTES.into()).zip(map).filter(|(_, has_data)| *has_data != 0);
        let zeros = used.map(|(chunk, _)| Piece::Zeros {
            offset: chunk.start,
            length: (chunk.end - chunk.start) as u32,
        });
        Ok(join_zeros(zeros.collect()))
    }

    async fn apply(&self, pieces: &[Piece]) -> Result<()> {
        let write = async |piece: &Piece| {
            let written = match piece {
                Piece::Data { offset, bytes } => self.io.write(*offset, bytes).await,
                Piece::Zeros { offset, length } => self.io.zero(*offset, *length).await,
            };
            written.with_context(|| format!("writing at byte {}", piece.range().start))
        };
        let writes = stream::iter(pieces).map(write).buffer_unordered(OwnIo::DEPTH);
        writes.collect::<Vec<_>>().await.into_iter().collect()
    }

    pub(super) async fn write(&mut self, batch: &Batch) -> Result<()> {
        let mut end = self.offset();
        for range in batch.pieces.iter().map(Piece::range) {
            ensure!(end <= range.start, "the sender's pieces are out of order");
            end = range.end;
        }
        ensure!(
            (end..=self.size_bytes).contains(&batch.reached),
            "the sender's pieces lie outside the range that it has named"
        );
        self.apply(&batch.pieces).await?;
        self.position.offset = batch.reached;
        self.term.transfers.note_position(batch.reached, self.size_bytes);
        if self.saved_at.elapsed() >= CHECKPOINT_EVERY {
            self.save().await?;
        }
        Ok(())
    }

    /// Lets a later attempt go on from here.
    pub(super) async fn save(&mut self) -> Result<()> {
        self.io.flush().await.context("flushing")?;
        catalog::update(self.relay, self.term.id, |record| {
            *self.own_checkpoint_in(record)? = Some(self.position.clone());
            Ok(())
        })
        .await?;
        self.saved_at = Instant::now();
        // The command that waits for a clone shows the progress.
        self.relay.runtime.announce_change();
        Ok(())
    }

    fn own_checkpoint_in<'r>(
        &self,
        record: &'r mut VolumeRecord,
    ) -> Result<&'r mut Option<Checkpoint>> {
        let stored = checkpoint_in(record)?;
        let is_own = stored.as_ref().is_some_and(|it| it.attempt == self.position.attempt);
        require!(is_own, Interrupted, "another transfer has begun in the meantime");
        Ok(stored)
    }

    /// Makes a whole difference durable, and then the change that gives it to clients.
    pub(super) async fn finish(self, change: SnapshotChange) -> Result<()> {
        assert!(self.is_whole(), "only a whole difference is a moment");
        let epoch = || self.term.reported(|status| status.epoch);
        let (flushed_in, mode) = (epoch(), self.term.served_snapshots()?.mode);
        self.io.flush().await.context("flushing")?;
        let decide = |table: &Snapshots| {
            self.own_checkpoint_in(&mut (*self.term.record()).clone())?;
            let is_undisturbed = epoch() == flushed_in && table.mode == mode;
            require!(
                is_undisturbed && matches!(mode, Mode::Receiving { .. }),
                Interrupted,
                "the volume has been recovered or promoted in the meantime"
            );
            Ok(Some(change))
        };
        self.term.change_snapshots_with(decide).await.map(drop)
    }
}

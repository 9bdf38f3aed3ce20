//! Holds back the writes that need space while the disks have only their reserves left.
//!
//! A write that cannot land must never enter the stream, where it would stand before the reads and
//! trims that end the shortage. So the relay first asks the full replicas whether its blocks are
//! allocated.

use std::collections::VecDeque;
use std::ops::Range;

use super::query::Query;
use super::{Link, Relay};
use crate::{Blocks, Geometry, Instant, Level, RequestError, Space, Violation};

/// Two for each client that can be waiting.
const CHUNKS_MAX: usize = 512;
const QUERIES_MAX: usize = 16;

#[derive(Debug)]
enum Holes {
    Wanted,
    Asked(Query, Blocks),
    Known(Blocks),
}

#[derive(Debug)]
pub(super) struct Shortage {
    since: Instant,
    /// By chunk, oldest first.
    chunks: VecDeque<(u64, Holes)>,
}

impl Shortage {
    fn has_questions(&self) -> bool {
        self.chunks.iter().any(|(_, holes)| !matches!(holes, Holes::Known(_)))
    }

    pub(super) fn queries(&mut self) -> impl Iterator<Item = &mut Query> {
        self.chunks.iter_mut().filter_map(|(_, holes)| match holes {
            Holes::Asked(query, _) => Some(query),
            _ => None,
        })
    }

    pub(super) fn forget_answers(&mut self) {
        self.chunks.clear();
    }

    /// `None` if it has not asked this.
    pub(super) fn handle_answer(
        &mut self,
        link: usize,
        id: u32,
        geometry: Geometry,
        answer: &[u8],
    ) -> Option<Result<(), Violation>> {
        self.chunks.iter_mut().find_map(|(_, holes)| {
            let Holes::Asked(query, blocks) = holes else { return None };
            let result =
                (query.step.id == id).then(|| query.handle_answer(link, geometry, answer))?;
            *blocks |= answer.try_into().map_or(0, Blocks::from_le_bytes);
            if query.is_answered() {
                *holes = Holes::Known(*blocks);
            }
            Some(result)
        })
    }

    /// `None` until the replicas have answered.
    fn holes_of(&mut self, chunk: u64) -> Option<Blocks> {
        match self.chunks.iter().find(|(other, _)| *other == chunk) {
            Some(&(_, Holes::Known(blocks))) => return Some(blocks),
            Some(_) => return None,
            None if self.chunks.len() == CHUNKS_MAX => {
                let oldest =
                    self.chunks.iter().position(|(_, holes)| matches!(holes, Holes::Known(_)));
                self.chunks.remove(oldest?);
            }
            None => {}
        }
        self.chunks.push_back((chunk, Holes::Wanted));
        None
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Ask before each write, and each zeroing that does not punch. False if it must wait, for space
    /// or for the answer whether it needs any.
    #[inline]
    pub fn has_space_for(&mut self, offset: u64, length: u32) -> Result<bool, RequestError> {
        if self.shortage.is_none() {
            Ok(true)
        } else {
            self.is_allocated(&(offset..offset + u64::from(length)))
        }
    }

    /// Ask before each zeroing that punches. What it frees may first have to be kept for a snapshot.
    #[inline]
    pub fn has_space_for_trim(&mut self, offset: u64, length: u32) -> Result<bool, RequestError> {
        if self.latest_snapshots().list.is_empty() {
            Ok(true)
        } else {
            self.has_space_for(offset, length)
        }
    }

    /// Whether [`has_space_for`](Self::has_space_for) may have said no only for want of an answer.
    pub fn is_asking_about_space(&self) -> bool {
        self.shortage.as_deref().is_some_and(Shortage::has_questions)
    }

    /// Whether writes are being held back for space.
    pub fn lacks_space(&self) -> bool {
        self.shortage.is_some()
    }

    #[cold]
    #[inline(never)]
    fn is_allocated(&mut self, bytes: &Range<u64>) -> Result<bool, RequestError> {
        let (geometry, shortage) =
            (self.config.geometry, self.shortage.as_mut().expect("the caller found one"));
        // Only a zeroing is longer, and its purpose is to allocate.
        let (mut is_known, mut needs_space) =
            (true, bytes.end - bytes.start > crate::CHUNK_BYTES.into());
        for chunk in if needs_space { 0..0 } else { geometry.chunks_touching(bytes) } {
            match shortage.holes_of(chunk) {
                Some(holes) => needs_space |= holes & geometry.blocks_touching(chunk, bytes) != 0,
                None => (is_known, self.has_steps) = (false, true),
            }
        }
        let is_late = self
            .config
            .no_quorum_timeout
            .is_some_and(|timeout| shortage.since + timeout <= self.now);
        if needs_space && is_late {
            Err(RequestError::NoSpace)
        } else {
            Ok(is_known && !needs_space)
        }
    }

    /// Whether the window holds as much as the reserves of a majority have room for.
    #[inline]
    pub(super) fn is_at_allowance(&self) -> bool {
        self.window.disk_bytes >= self.allowance
    }

    /// A minority's full disks hold nobody back. They leave the stream when their reserves are gone.
    pub(super) fn review_space(&mut self) {
        let allowance = |link: &Link<P>| {
            Some(link.condition.allowance).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX)
        };
        self.allowance = self.reached_by_majority(allowance).unwrap_or(self.allowance);
        let is_full = |link: &Link<P>| link.votes() && link.condition.is_full;
        if self.count(|link| link.votes() && !is_full(link)) >= self.majority() {
            self.shortage = None;
        } else if self.shortage.is_none() && self.count(is_full) > 0 {
            self.shortage = Some(Box::new(Shortage {
                since: self.now,
                chunks: VecDeque::with_capacity(CHUNKS_MAX),
            }));
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn note_punch(&mut self, offset: u64, length: u32) {
        let punched = self.config.geometry.chunks_touching(&(offset..offset + u64::from(length)));
        self.shortage
            .iter_mut()
            .for_each(|shortage| shortage.chunks.retain(|(chunk, _)| !punched.contains(chunk)));
    }

    pub(super) fn drive_space(&mut self) -> bool {
        let full = self.links_where(|link| link.votes() && link.condition.is_full);
        let Some(mut shortage) = self.shortage.take_if(|_| !full.is_empty()) else { return false };
        let room = QUERIES_MAX - shortage.queries().count();
        let mut worked = false;
        for (chunk, holes) in shortage
            .chunks
            .iter_mut()
            .filter(|(_, holes)| matches!(holes, Holes::Wanted))
            .take(room)
        {
            (*holes, worked) = (Holes::Asked(self.new_query(Level::Holes, *chunk, full), 0), true);
        }
        self.shortage = Some(shortage);
        worked
    }

    /// For each link, as it last said.
    pub fn spaces(&self) -> impl Iterator<Item = Space> {
        self.links.iter().map(|link| link.condition.space)
    }
}

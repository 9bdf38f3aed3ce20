//! Lists the chunks that hold data, in order, by asking about overviews and then regions. So a pass
//! over a volume takes time in proportion to its data.

use zerocopy::FromBytes;

use super::query::Query;
use super::{Links, Relay};
use crate::{Bitmap, Contents, Geometry, Level, Violation};

#[derive(Debug)]
pub(super) struct Walk {
    first_chunk: u64,
    /// If set, only the chunks that this link has in doubt are listed.
    doubter: Option<usize>,
    next_overview: u64,
    /// Each with the number that its first bit stands for.
    regions: (u64, Bitmap),
    chunks: (u64, Bitmap),
    pub query: Option<Query>,
    reported: Contents,
}

impl Walk {
    pub(super) fn new(geometry: Geometry, first_chunk: u64, doubter: Option<usize>) -> Self {
        Self {
            first_chunk,
            doubter,
            next_overview: geometry.region_of(first_chunk) / geometry.fanout(),
            regions: (0, Bitmap::EMPTY),
            chunks: (0, Bitmap::EMPTY),
            query: None,
            reported: Contents::NONE,
        }
    }

    /// The next chunk, if it is known yet.
    pub(super) fn peek(&self) -> Option<u64> {
        Some(self.chunks.0 + self.chunks.1.first()?)
    }

    pub(super) fn advance(&mut self) {
        self.chunks.1.take_first();
    }

    /// The next question, which stays the next until it is answered.
    fn question(&self, geometry: Geometry) -> Option<(Level, u64)> {
        let region = self.regions.1.first().map(|index| (Level::Chunks, self.regions.0 + index));
        let overview = (Level::Regions, self.next_overview);
        region.or((self.next_overview < geometry.overviews()).then_some(overview))
    }

    /// Every chunk before this one has been listed or skipped.
    pub(super) fn position(&self, geometry: Geometry) -> u64 {
        let asked = || match self.question(geometry) {
            Some((Level::Chunks, region)) => region * geometry.fanout(),
            Some((_, overview)) => overview * geometry.fanout() * geometry.fanout(),
            None => geometry.chunks(),
        };
        self.peek().unwrap_or_else(asked).max(self.first_chunk).min(geometry.chunks())
    }

    pub(super) fn handle_answer(
        &mut self,
        link: usize,
        geometry: Geometry,
        answer: &[u8],
    ) -> Result<(), Violation> {
        let query = self.query.as_mut().expect("the caller found it");
        query.handle_answer(link, geometry, answer)?;
        let Contents { data, doubt } = Contents::read_from_bytes(answer).expect("it fits");
        self.reported.data = self.reported.data | data;
        if self.doubter == Some(link) {
            self.reported.doubt = doubt;
        }
        let Some(Query { step, .. }) = self.query.take_if(|query| query.is_answered()) else {
            return Ok(());
        };
        let Contents { data, doubt } = self.reported;
        let (list, range, first) = if step.level == Level::Regions {
            self.next_overview += 1;
            (
                &mut self.regions,
                geometry.regions_of(step.index),
                geometry.region_of(self.first_chunk),
            )
        } else {
            self.regions.1.take_first();
            (&mut self.chunks, geometry.chunks_of(step.index), self.first_chunk)
        };
        *list = (range.start, Bitmap::EMPTY);
        for index in (if self.doubter.is_some() { data & doubt } else { data }).iter() {
            list.1.set(index as usize, (first..range.end).contains(&(range.start + index)));
        }
        Ok(())
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Asks the next question if one is needed. Returns whether it did.
    pub(super) fn drive_walk(&mut self, walk: &mut Walk, links: Links) -> bool {
        let is_needed = walk.query.is_none() && walk.peek().is_none();
        let Some((level, index)) = walk.question(self.config.geometry).filter(|_| is_needed) else {
            return false;
        };
        (walk.query, walk.reported) = (Some(self.new_query(level, index, links)), Contents::NONE);
        true
    }
}

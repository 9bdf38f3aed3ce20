//! What disks have done wrong without saying so, and what clients may see of that.

use std::ops::Range;

use tercet_protocol::{Geometry, ReplicaState, Storage};

use crate::context::{SECTOR, Value};
use crate::world::World;

/// A set of the first 128 sectors. Only those are ever damaged.
pub(crate) type Sectors = u128;

/// No client writes a value from here up.
pub(crate) const ROT: Value = 1 << 60;

/// The sectors of all the blocks that these touch.
pub(crate) fn blocks_around(geometry: Geometry, sectors: Range<usize>) -> Sectors {
    let per_block = geometry.block_bytes() as usize / SECTOR;
    let whole =
        sectors.start - sectors.start % per_block..sectors.end.next_multiple_of(per_block).min(128);
    whole.fold(0, |all, sector| all | 1 << sector)
}

/// All that has ever happened to one disk. Nothing is taken off, since a power loss can undo a mend.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Harm {
    /// It has held wrong bytes there.
    pub wrong: Sectors,
    /// It has lost or could not read the checksums, or could not read the bytes.
    pub unchecked: Sectors,
    /// A repair or a write has put a marker there.
    pub marked: Sectors,
    /// A mend after a crash has failed there, so the block is not what the replicas agreed on.
    pub unmended: Sectors,
    pub has_failed_a_write: bool,
    /// A block that it kept for a snapshot has rotted, or could not be read.
    pub has_lost_kept_blocks: bool,
}

impl Harm {
    pub(crate) fn any(self) -> Sectors {
        self.wrong | self.unchecked | self.marked | self.unmended
    }
}

impl World {
    pub(crate) fn harmed_anywhere(&self) -> Sectors {
        self.replicas.iter().fold(self.judge.harm_of_the_wiped, |all, host| all | host.harm().any())
    }

    /// Notes the blocks in which no checksum can tell wrong bytes from right ones, and whose reads
    /// are therefore not judged: those that are wrong somewhere while a source is in doubt after a
    /// crash, and those that are wrong on as many copies as have lost their checksums.
    pub(crate) fn excuse_the_undecidable(&mut self) {
        let (mut wrong, mut wrong_twice, mut unchecked_and_wrong) = (0, 0, 0);
        for harm in self.replicas.iter().map(|host| host.harm()) {
            wrong_twice |= wrong & harm.wrong;
            wrong |= harm.wrong;
            unchecked_and_wrong |= harm.wrong & harm.unchecked;
        }
        let hosts = self.replicas.iter();
        let marked = hosts.clone().fold(0, |all, host| {
            all | (host.harm().wrong | host.harm().unchecked) & host.harm().marked
        });
        let mut stores = hosts.filter_map(|host| host.store());
        if marked != 0 && !self.judge.is_strict && stores.any(|store| store.unknown_chunks() > 0) {
            self.judge.unvouched |= marked;
        }
        let is_in_doubt = |&link: &usize| self.replicas[self.addresses[link]].has_doubts();
        let is_mixed = |&link: &usize| self.replicas[self.addresses[link]].record.mixed.is_some();
        self.judge.snapshots.may_have_lost_blocks |= self.judge.sources.iter().any(is_mixed);
        self.judge.sources.retain(is_in_doubt);
        if !self.judge.sources.is_empty() && !self.judge.is_strict {
            self.judge.excused |= wrong;
            self.judge.was_in_doubt |=
                self.replicas.iter().fold(0, |all, host| all | host.harm().unchecked);
        }
        if !self.judge.is_strict {
            self.judge.excused |= unchecked_and_wrong & (wrong_twice | self.judge.was_in_doubt);
        }
    }

    /// A read may fail only for a block that each member which was current meanwhile has had harmed.
    pub(crate) fn judge_failed_reads(&mut self) {
        for (sectors, links) in std::mem::take(&mut self.judge.failed_reads) {
            let harms = links.iter().map(|&link| self.replicas[self.addresses[link]].harm());
            let wanted = blocks_around(self.setup.geometry, sectors.clone());
            assert!(
                wanted & self.harmed_anywhere() != 0,
                "a read of {sectors:?} failed on sound disks"
            );
            // A write to part of a bad block leaves it no checksum, so nothing vouches for a lone copy.
            let sound = harms.clone().filter(|harm| harm.any() & wanted == 0).count();
            if sound == 1 && wanted & self.judge.unvouched != 0 {
                continue;
            }
            // Where mends fail, each replica may lack another block of the range.
            let is_excused = if harms.clone().any(|harm| harm.has_failed_a_write) {
                harms.clone().all(|harm| harm.any() & wanted != 0)
            } else {
                harms.fold(wanted, |all, harm| all & harm.any()) != 0
            };
            assert!(
                is_excused || wanted & self.judge.excused != 0,
                "a read of {sectors:?} failed, though one of {links:?} has it"
            );
        }
    }

    pub(crate) fn judge_mismatches(&mut self) {
        let judged =
            std::mem::replace(&mut self.judge.mismatches_judged, self.judge.mismatches.len());
        for mismatch in &self.judge.mismatches[judged..] {
            let first = mismatch.offset as usize / SECTOR;
            let blocks = blocks_around(
                self.setup.geometry,
                first..first + mismatch.length as usize / SECTOR,
            );
            assert!(blocks & !self.harmed_anywhere() == 0, "a false {mismatch:?}");
        }
    }

    /// Whether all its members are current, so that none can bring back a block.
    pub(crate) fn is_converged(&self, relay: usize) -> bool {
        let mut hosts = self.relay(relay).relay.members().iter().filter_map(|&id| self.host_of(id));
        hosts.all(|host| self.state_of(relay, host) == ReplicaState::Current)
    }
}

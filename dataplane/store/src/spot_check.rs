//! Reads a few chunks at a start, to notice an image that was overwritten or restored while its
//! modification time could not tell: on a device, or after a crash.

use tercet_protocol::{Record, each_block, sum_block};

use crate::layout::PAGE_BYTES;
use crate::stamps::Stamps;
use crate::sums::Pages;
use crate::{Medium, Stamp};

/// How many chunks are read of those written last, and how many from all over the data.
const SAMPLES: usize = 4;

/// Whether every block of the sample that has a checksum matches it.
pub(crate) fn passes(medium: &mut impl Medium, record: &Record, stamps: &Stamps) -> bool {
    let epochs = || {
        std::iter::once(record.rank.epoch)
            .chain(record.lineage.origins.iter().map(|origin| origin.rank.epoch))
    };
    let (mut newest, mut count) = (Vec::new(), 0);
    for (chunk, stamp) in stamps.known_data() {
        count += 1;
        if let Some(rank) = epochs().find_map(|epoch| stamp.rank_in(epoch)) {
            newest.insert(newest.partition_point(|&(other, _)| other > rank), (rank, chunk));
            newest.truncate(SAMPLES);
        }
    }
    let spread =
        stamps.known_data().step_by(usize::div_ceil(count, SAMPLES).max(1)).map(|(chunk, _)| chunk);
    let mut sample = newest.into_iter().map(|(_, chunk)| chunk).chain(spread);
    sample.all(|chunk| is_sound(medium, record, chunk, stamps.get(chunk)))
}

fn is_sound(medium: &mut impl Medium, record: &Record, chunk: u64, stamp: Stamp) -> bool {
    let (geometry, pages) = (record.geometry, Pages::new(record.replica, record.geometry));
    let (bytes, mut page) = (geometry.bytes_of(chunk), [0; PAGE_BYTES as usize]);
    let mut data = vec![0; (bytes.end - bytes.start) as usize];
    let read = medium
        .read_sums(pages.place_of(chunk).0 * PAGE_BYTES, &mut page)
        .and(medium.read_image(bytes.start, &mut data));
    let (sums, blocks): (_, Vec<_>) =
        (pages.decode(chunk, &page), data.chunks(geometry.block_bytes() as usize).collect());
    let mut known = each_block(sums.known(stamp) & geometry.blocks_of(chunk));
    read.is_ok()
        && sums.is_for(stamp)
        && known.all(|index| sums.sums[index] == sum_block(geometry, blocks[index]))
}

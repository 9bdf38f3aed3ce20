//! Edits to a used replica's metadata. Damage is refused or costs knowledge, and never makes the
//! replica believe something else. With its checksums made right again, it causes no panic.

use fastrand::Rng;
use tercet_memory::Pool;
use tercet_protocol::{Record, Request, Storage, Tag};
use tercet_store::{Loaded, Stamp, Store};

use crate::rig::{GEOMETRY, LIMITS, MemoryDisk, Rig, on_core};

const PAGE: usize = 4096;
/// Within a superblock: the volume's size and its three shifts, which `Directory` checks.
const GEOMETRY_BYTES: [std::ops::Range<usize>; 3] = [64..72, 250..252, 295..296];

fn used_metadata(pool: &Pool) -> Vec<u8> {
    let mut rig = Rig::serving(pool);
    for offset in [0, 20 << 10, 150 << 10] {
        rig.relay.submit(
            Tag(0),
            Request::Write { offset, payload: pool.copy_of(&[1; 512]).unwrap(), fua: false },
        );
    }
    while rig.turn(&mut |_, _| {}) {}
    let store = rig.replicas[0].storage_mut();
    while !store.stop() {
        store.poll(rig.now);
    }
    store.disk_mut().metadata.clone()
}

fn load(metadata: Vec<u8>, pool: &Pool) -> Option<(Record, Vec<Stamp>)> {
    let mut disk = MemoryDisk::new(metadata, pool);
    let loaded = Loaded::load(&mut disk, LIMITS).ok()?;
    let store = Store::new(disk, loaded);
    Some((
        store.record().clone(),
        (0..GEOMETRY.chunks()).flat_map(|chunk| store.settled_stamp(chunk)).collect(),
    ))
}

/// After a byte whose lowest bit asks for right checksums, each edit is a page, a place and a byte.
pub fn check(bytes: &[u8]) -> usize {
    let Some((mode, edits)) = bytes.split_first() else { return 0 };
    on_core(|_, pool| {
        let sound = used_metadata(pool);
        let (mut metadata, is_forged) = (sound.clone(), mode % 2 == 1);
        // Few enough that no edits match a CRC32C by chance, however the fuzzer is guided.
        for &[page, low, high, byte] in
            edits.as_chunks().0.iter().take(if is_forged { 64 } else { 3 })
        {
            let (page, place) =
                (usize::from(page) % 10, usize::from(u16::from_le_bytes([low, high])) % 512);
            if page == 9 {
                metadata.truncate(place * 72);
            } else if !(is_forged && GEOMETRY_BYTES.iter().any(|field| field.contains(&place))) {
                metadata.get_mut(page * PAGE + place).into_iter().for_each(|old| *old = byte);
            }
        }
        for page in metadata.chunks_exact_mut(PAGE).take(if is_forged { 4 } else { 0 }) {
            let sum = crc32c::crc32c(&page[20..512]);
            page[16..20].copy_from_slice(&sum.to_le_bytes());
        }
        let (Some((record, stamps)), Some((true_record, true_stamps))) =
            (load(metadata, pool), load(sound, pool))
        else {
            return 0;
        };
        let known = stamps.iter().zip(true_stamps).filter(|(stamp, _)| **stamp != Stamp::UNKNOWN);
        let known: Vec<_> = known.collect();
        assert!(
            is_forged
                || (record == true_record && known.iter().all(|(stamp, truth)| *stamp == truth))
        );
        1 + known.len() + usize::from(record != true_record)
    })
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    let mode = dice.u8(..2);
    let edits = (0..dice.usize(..4))
        .flat_map(|_| [dice.u8(..10), dice.u8(..) >> dice.u8(..4), 0, dice.u8(..)]);
    std::iter::once(mode).chain(edits).collect()
}

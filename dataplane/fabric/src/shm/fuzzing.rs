//! A peer that writes anything anywhere, at any moment.

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use tercet_memory::{BUFFER_BYTES_MAX, SharedMap};

use super::rings::{Consumer, DESCRIPTORS, HALF_BYTES, MAP_BYTES, Producer, Rings};

/// Each ten bytes are a step. Returns how many messages were delivered.
pub fn fuzz_rings(steps: &[u8]) -> usize {
    let memory = memfd_create("fuzz", MemfdFlags::CLOEXEC).expect("there are descriptors");
    ftruncate(&memory, MAP_BYTES as u64).expect("it is sparse");
    let [ours, theirs] = [(); 2].map(|()| SharedMap::new(&memory, MAP_BYTES).expect("it fits"));
    let (rings, mut payload) = (Rings::new(ours, true), vec![0; BUFFER_BYTES_MAX]);
    let (mut producer, mut consumer, mut delivered) = (Producer::new(), Consumer::default(), 0);
    for &[action, place, ref word @ ..] in steps.as_chunks::<10>().0 {
        let (word, place) = (u64::from_le_bytes(*word), usize::from(place));
        match action % 4 {
            0 => theirs.copy_in(place % 2 * HALF_BYTES + place / 2 % 3 * 128, &word.to_le_bytes()),
            1 => {
                let word = if place % 8 == 0 {
                    word
                } else {
                    ((delivered as u64 + 1) << 32) | (word % (132 << 10))
                };
                theirs
                    .copy_in(HALF_BYTES + DESCRIPTORS + delivered % 256 * 64, &word.to_le_bytes());
            }
            2 => {
                producer.push(&rings, &[0; 40], &payload[..word as usize % (BUFFER_BYTES_MAX + 1)]);
                rings.take_need_to_wake_peer(true);
            }
            _ => {
                if let Ok(Some(length)) = consumer.peek(&rings) {
                    consumer.pop(&rings, &mut payload[..length]);
                    consumer.publish(&rings);
                    delivered += 1;
                }
            }
        }
    }
    delivered
}

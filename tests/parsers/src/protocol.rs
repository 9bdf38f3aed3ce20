//! Edits to the messages of a recovery, a load and a repair, with the checksums made right again.
//! Such a peer can spoil the data, but nobody may panic, spin or keep a buffer.

use fastrand::Rng;
use tercet_protocol::{Header, Notice, Request, Tag};

use crate::rig::{Rig, on_core};

const CHECKED_BYTES: usize = 32;
const TURNS: u64 = 150;

/// Each edit is how many messages to pass first, a place, and what to put there.
fn edit(&[_, place, byte]: &[u8; 3], header: &mut Header, payload: &mut Vec<u8>) {
    match usize::from(place) {
        place @ ..CHECKED_BYTES => header[place] = byte,
        CHECKED_BYTES => payload.resize(usize::from(byte), 0xff),
        place => payload.get_mut(place - CHECKED_BYTES - 1).into_iter().for_each(|old| *old = byte),
    }
    header[32..36].copy_from_slice(&crc32c::crc32c(payload).to_le_bytes());
    let sum = crc32c::crc32c(&header[..36]);
    header[36..].copy_from_slice(&sum.to_le_bytes());
}

pub fn check(bytes: &[u8]) -> usize {
    let (mut edits, mut passed) = (bytes.as_chunks::<3>().0.iter().peekable(), 0);
    let mut tamper = |header: &mut Header, payload: &mut Vec<u8>| {
        while let Some(next) = edits.next_if(|next| usize::from(next[0]) <= passed) {
            edit(next, header, payload);
            passed = 0;
        }
        passed += 1;
    };
    on_core(|_, pool| {
        let (mut rig, mut answered) = (Rig::new(pool), 0);
        for turn in 0..TURNS {
            let (relay, offset) = (&mut rig.relay, turn % 50 * 4608);
            let buffer = pool.copy_of(&[turn as u8; 1024]).unwrap();
            if relay.failure().is_none() && relay.has_room_for_write() && relay.has_room_for_read()
            {
                let request = match turn % 5 {
                    0 => Request::Read { offset, length: 1024, reservation: buffer },
                    1 => {
                        Request::Zero { offset, length: 20 << 10, punch: true, fua: turn % 2 == 0 }
                    }
                    2 => Request::Flush,
                    _ => Request::Write { offset, payload: buffer, fua: false },
                };
                relay.submit(Tag(turn), request);
            }
            // The survivor runs ahead, so that there is something to repair.
            match turn {
                40 => relay.handle_disconnect(1),
                55 => rig.reconnect(1),
                _ => {}
            }
            rig.turn(&mut tamper);
            while let Some(notice) = rig.relay.poll_notice() {
                if let Notice::HungUp { link, .. } = notice
                    && rig.relay.failure() != Some(tercet_protocol::RequestError::Fenced)
                {
                    rig.reconnect(link);
                }
            }
            answered += std::iter::from_fn(|| rig.relay.poll_completion()).count();
        }
        rig.relay.status();
        answered
    })
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    (0..dice.usize(..6))
        .flat_map(|_| {
            [
                dice.u8(..100),
                dice.choice([0, 1, 4, 8, 15, 16, 24, 28, 32, 40, 120]).unwrap(),
                dice.u8(..72),
            ]
        })
        .collect()
}

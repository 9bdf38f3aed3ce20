//! The fabric's four parsers. The first byte picks one.

use fastrand::Rng;
use tercet_fabric::{Error, fuzzing};
use tercet_memory::BUFFER_BYTES_MAX;

use crate::rig::on_core;

thread_local! {
    static CONTROL: tokio::runtime::Runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
}

pub fn check(bytes: &[u8]) -> usize {
    let Some((&[mode, detail], rest)) = bytes.split_first_chunk() else { return 0 };
    match mode % 4 {
        0 => check_tcp(rest, 1 + usize::from(detail) * usize::from(detail)),
        1 => {
            let error =
                CONTROL.with(|control| control.block_on(fuzzing::handshake(rest, detail % 2 == 0)));
            // It goes into the log.
            assert!(!error.to_string().contains(char::is_control));
            usize::from(matches!(error, Error::Refused(_)))
        }
        #[cfg(feature = "verbs")]
        2 => fuzzing::verbs_frames(rest),
        _ => fuzzing::shm_rings(rest),
    }
}

/// However the stream is cut into pieces, out come exactly the messages that it holds.
fn check_tcp(stream: &[u8], piece_bytes: usize) -> usize {
    on_core(|poller, pool| {
        let (messages, error) = fuzzing::tcp_stream(stream, piece_bytes, poller, pool);
        let length_at = |rest: &[u8]| {
            rest.first_chunk::<44>()
                .map(|prefix| u32::from_le_bytes(prefix[..4].try_into().unwrap()) as usize)
        };
        let mut rest = stream;
        for message in &messages {
            let (whole, later) = rest.split_at(44 + length_at(rest).unwrap());
            assert_eq!(
                [&message.header, message.payload.as_deref().unwrap_or_default()].concat(),
                whole[4..]
            );
            rest = later;
        }
        match length_at(rest).filter(|_| messages.len() < 32) {
            Some(length) if length > BUFFER_BYTES_MAX => {
                assert!(matches!(error, Error::Malformed(_)))
            }
            length => assert!(
                length.is_none_or(|length| rest.len() < 44 + length)
                    && matches!(error, Error::Closed)
            ),
        }
        messages.len()
    })
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![dice.u8(..4), dice.u8(..)];
    let framed = |parts: &[&[u8]]| {
        [&(parts.concat().len() as u32).to_le_bytes()[..], &parts.concat()].concat()
    };
    for index in 0..dice.u8(1..12) {
        let mut noise = [0; 200];
        dice.fill(&mut noise);
        bytes.extend(match (bytes[0], bytes[1] % 2, index) {
            (0, ..) => {
                let length = dice.usize(..160);
                [&(length as u32).to_le_bytes(), &noise[..40 + length]].concat()
            }
            (1, 0, 0) => framed(&[b"tercet\r\n\x02\0\0\0", &noise[..32], &[0]]),
            (1, 0, _) => {
                let (is_key, proofs) = (dice.bool(), dice.usize(1..3));
                framed(&[
                    &noise[..32],
                    &[is_key.into()],
                    &noise[..32 * (proofs + usize::from(is_key))],
                ])
            }
            (1, _, 0) => framed(&[&[1], &noise[..32], &[0]]),
            (1, ..) => framed(&[&[dice.u8(..8).min(1)], &noise[..32]]),
            (2, ..) => {
                let (kind, length) = if index == 0 {
                    (1, 0)
                } else {
                    dice.choice([(2, 0), (2, 5), (3, 12)]).unwrap()
                };
                [&[kind, 64, 4, 0, length, 0, 0, 0, 0][..], &noise[..51], &[length]].concat()
            }
            _ => [1, 3, dice.u8(..)]
                .into_iter()
                .flat_map(|action| [&[action], &noise[..9]].concat())
                .collect(),
        });
    }
    bytes
}

//! Native headers. What is taken is fit for the relay, and encodes to what it came from.

use fastrand::Rng;
use tercet_native::{Command, Epochs, Reply, Request, Status};
use tercet_protocol::{self as protocol, Header, Tag};

use crate::rig::{GEOMETRY, Rig, on_core};

pub fn check(bytes: &[u8]) -> usize {
    on_core(|_, pool| {
        let (mut rig, mut taken) = (Rig::serving(pool), 0);
        for header in bytes.as_chunks::<{ size_of::<Header>() }>().0 {
            if let Some(reply) = Reply::decode(header) {
                assert_eq!(Reply::decode(&reply.encode()), Some(reply));
            }
            let claimed = u32::from_le_bytes(header[4..8].try_into().unwrap()) as usize;
            let decode =
                |payload_bytes| Request::decode(header, payload_bytes, GEOMETRY.size_bytes);
            let Ok(request @ Request { command, offset, length, .. }) =
                decode(0).or_else(|_| decode(claimed))
            else {
                continue;
            };
            assert_eq!(request.encode(), *header);
            let buffer = || pool.allocate(length as usize).unwrap().freeze();
            let request = match command {
                Command::Read => protocol::Request::Read { offset, length, reservation: buffer() },
                Command::Write { fua } => {
                    protocol::Request::Write { offset, payload: buffer(), fua }
                }
                Command::Zero { punch, fua } => {
                    protocol::Request::Zero { offset, length, punch, fua }
                }
                Command::Flush => protocol::Request::Flush,
            };
            rig.relay.submit(Tag(0), request);
            while rig.turn(&mut |_, _| {}) {}
            rig.relay.poll_completion().unwrap().result.unwrap();
            taken += 1;
        }
        taken
    })
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    let count = dice.usize(1..12);
    let header = |_| {
        let (id, fua, punch) = (dice.u64(..), dice.bool(), dice.bool());
        let command = match dice.u8(..6) {
            0 => return Reply::Heartbeat { is_serving: fua }.encode(),
            1 => {
                return Reply::Answer { id, status: Status::Lost, epochs: Epochs::default() }
                    .encode();
            }
            2 => Command::Read,
            3 => Command::Write { fua },
            4 => Command::Zero { punch, fua },
            _ => Command::Flush,
        };
        let length = (dice.u32(..200) * 512).min(command.length_max());
        Request { id, command, offset: dice.u64(..400) * 512, length }.encode()
    };
    (0..count).flat_map(header).collect()
}

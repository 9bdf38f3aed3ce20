//! Native headers. What is taken is fit for the relay, and encodes to what it came from.

use fastrand::Rng;
use tercet_native::{Command, Epochs, Reply, Request, Status, seal, verify};
use tercet_protocol::{self as protocol, Header, RequestError, SnapshotId, SnapshotQuery, Tag};

use crate::rig::{GEOMETRY, Rig, on_core};

pub fn check(bytes: &[u8]) -> usize {
    on_core(|_, pool| {
        let (mut rig, mut taken) = (Rig::serving(pool), 0);
        rig.take_snapshot("first");
        rig.take_snapshot("second");
        for header in bytes.as_chunks::<{ size_of::<Header>() }>().0 {
            if let Some(reply) = Reply::decode(header) {
                assert_eq!(Reply::decode(&reply.encode(&[])), Some(reply));
            }
            let claimed = u32::from_le_bytes(header[4..8].try_into().unwrap()) as usize;
            let decode =
                |payload_bytes| Request::decode(header, payload_bytes, GEOMETRY.size_bytes);
            let Ok(request @ Request { command, offset, length, .. }) =
                decode(0).or_else(|_| decode(claimed))
            else {
                continue;
            };
            assert_eq!(request.encode(&[]), seal(*header, &[]));
            assert_eq!(verify(header, &[]).is_ok(), seal(*header, &[]) == *header);
            let buffer = || pool.allocate((length as usize).min(128 << 10)).unwrap().freeze();
            let request = match command {
                Command::Read => protocol::Request::Read { offset, length, reservation: buffer() },
                Command::Write { fua } => {
                    protocol::Request::Write { offset, payload: buffer(), fua }
                }
                Command::Zero { punch, fua } => {
                    protocol::Request::Zero { offset, length, punch, fua }
                }
                Command::Flush => protocol::Request::Flush,
                Command::Map => protocol::Request::Map { offset, length, reservation: buffer() },
                Command::Query(query) => {
                    protocol::Request::Snapshot { query, offset, length, reservation: buffer() }
                }
            };
            rig.relay.submit(Tag(0), request);
            while rig.turn(&mut |_, _| {}) {}
            let is_known = |id| rig.relay.snapshots().get(id).is_some();
            let is_gone =
                matches!(command, Command::Query(query) if !query.subjects().all(is_known));
            let error = rig.relay.poll_completion().unwrap().result.err();
            assert_eq!(error, is_gone.then_some(RequestError::NoSnapshot));
            taken += 1;
        }
        taken
    })
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    let count = dice.usize(1..12);
    let header = |_| {
        let (id, fua, punch) = (dice.u64(..), dice.bool(), dice.bool());
        let command = match dice.u8(..9) {
            0 => return Reply::Heartbeat { is_serving: fua, size_bytes: id }.encode(&[]),
            1 => {
                return Reply::Answer { id, status: Status::Lost, epochs: Epochs::default() }
                    .encode(&[]);
            }
            2 => Command::Read,
            3 => Command::Write { fua },
            4 => Command::Zero { punch, fua },
            5 => Command::Flush,
            6 => Command::Map,
            _ => {
                let [older, newer] = [(); 2].map(|()| SnapshotId(dice.u32(..4)));
                let changes = SnapshotQuery::Changes { older, newer: fua.then_some(newer) };
                let (data, map) = (SnapshotQuery::Data(older), SnapshotQuery::Map(older));
                Command::Query(dice.choice([data, map, changes, SnapshotQuery::Usage]).unwrap())
            }
        };
        let length = (dice.u32(..200) * 512).min(command.length_max());
        Request { id, command, offset: dice.u64(..400) * 512, length, is_continuation: false }
            .encode(&[])
    };
    (0..count).flat_map(header).collect()
}

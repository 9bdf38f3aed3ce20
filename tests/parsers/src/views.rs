//! What each view lets a native connection do, in each of the volume's modes.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use tercet_fabric::{Connection, Poller};
use tercet_frontend::native::Clients;
use tercet_frontend::{Admission, ClientId, Frontend, Traffic, View, ViewError};
use tercet_memory::{Arena, Pool};
use tercet_native::{Caller, Command, Reply, Request, Status};
use tercet_protocol::{Geometry, Instant, Mode, SnapshotChange, SnapshotId, SnapshotQuery};

use crate::rig::{Rig, on_core};

const WRITE: Command = Command::Write { fua: false };
const TRIM: Command = Command::Zero { punch: true, fua: false };
const FIRST: SnapshotId = SnapshotId(1);

struct Volume<'a> {
    rig: Rig,
    clients: Clients,
    poller: &'a mut Poller,
    pool: Pool,
}

fn with_volume(test: impl FnOnce(&mut Volume<'_>)) {
    on_core(|poller, pool| {
        let rig = Rig::serving_shaped(Geometry::standard(1 << 20), pool);
        let (clients, pool) = (Clients::new(&Default::default()), pool.keeping_headroom());
        test(&mut Volume { rig, clients, poller, pool });
    });
}

impl Volume<'_> {
    /// Clients with different numbers are different clients.
    fn connect(&mut self, number: u8, view: View) -> UnixStream {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let own = Pool::new(Arena::for_client().unwrap());
        let endpoint =
            Connection::over_stream(far.into()).attach(self.poller, own.clone()).unwrap();
        let caller = Caller { client: tercet_protocol::RunId([number; 16]), attempt: 0 };
        self.clients.add(ClientId(number.into()), caller, view, endpoint, own, &mut drop);
        near
    }

    fn set_mode(&mut self, mode: Mode) {
        self.rig.change_snapshots(SnapshotChange::SetMode(mode));
    }

    /// For the first sector, which a write fills with `byte`. Returns the status and the first byte of
    /// the answer, or `None` if the connection is closed.
    fn call(
        &mut self,
        mut socket: &UnixStream,
        command: Command,
        byte: u8,
    ) -> Option<(Status, u8)> {
        let payload = if command == WRITE { vec![byte; 512] } else { Vec::new() };
        let request = Request {
            id: 1,
            command,
            offset: 0,
            length: command.length_max().min(512),
            is_continuation: false,
        };
        let length = (payload.len() as u32).to_le_bytes();
        socket.write_all(&[&length[..], &request.encode(&payload), &payload].concat()).ok()?;
        let (Self { rig, clients, poller, pool }, traffic) = (self, &Traffic::default());
        let mut worked = true;
        while worked {
            let throttle = &mut Default::default();
            let admission = &mut Admission { relay: &mut rig.relay, pool, traffic, throttle };
            worked = poller.poll() | clients.take_requests(Instant(0), admission, &mut drop);
            worked |= rig.turn(&mut |_, _| {});
            std::iter::from_fn(|| rig.relay.poll_completion())
                .for_each(|done| clients.complete(done, traffic));
            worked |= clients.send_replies(traffic, &mut drop);
        }
        let mut said = Vec::new();
        _ = socket.read_to_end(&mut said);
        let mut rest = &said[..];
        loop {
            match Reply::decode(rest[4..44].try_into().unwrap()).unwrap() {
                Reply::Answer { status, .. } => {
                    let has_data = rest[..4] != [0; 4];
                    return Some((status, if has_data { rest[44] } else { 0 }));
                }
                Reply::Heartbeat { .. } => rest = &rest[44..],
            }
        }
    }
}

#[test]
fn only_the_own_view_fills_a_receiving_volume_or_asks_about_snapshots() {
    with_volume(|volume| {
        // A client that names the own connection's caller does not displace it.
        let [own, live] = [View::Own, View::Live].map(|view| volume.connect(0, view));
        assert_eq!(volume.call(&live, WRITE, 1), Some((Status::Ok, 0)));
        assert_eq!(volume.call(&own, WRITE, 2), Some((Status::ReadOnly, 0)));
        let view = volume.rig.take_snapshot("first");
        let reader = volume.connect(1, view);
        volume.set_mode(Mode::Receiving { shown: Some(FIRST) });
        assert_eq!(volume.call(&own, WRITE, 3), Some((Status::Ok, 0)));
        let changes = SnapshotQuery::Changes { older: FIRST, newer: None };
        for (command, first_byte) in [
            (Command::Map, 1),
            (Command::Query(SnapshotQuery::Data(FIRST)), 1),
            (Command::Query(changes), 1),
            (Command::Query(SnapshotQuery::Usage), 0),
        ] {
            assert_eq!(volume.call(&own, command, 0), Some((Status::Ok, first_byte)));
            for client in [&live, &reader] {
                assert_eq!(volume.call(client, command, 0), Some((Status::Invalid, 0)));
            }
        }
        for client in [&live, &reader] {
            for command in [WRITE, TRIM] {
                assert_eq!(volume.call(client, command, 4), Some((Status::ReadOnly, 0)));
            }
        }
        assert_eq!(volume.call(&own, Command::Read, 0), Some((Status::Ok, 3)));
    });
}

#[test]
fn the_client_of_a_receiving_volume_keeps_the_moment_that_it_first_saw() {
    with_volume(|volume| {
        let choose = |volume: &Volume<'_>| View::choose(volume.rig.relay.snapshots(), None);
        let [own, live] =
            [(0, View::Own), (1, View::Live)].map(|(id, view)| volume.connect(id, view));
        volume.set_mode(Mode::Receiving { shown: None });
        assert_eq!(choose(volume), Err(ViewError::NotWhole));
        assert_eq!(volume.call(&live, Command::Read, 0), Some((Status::NotWhole, 0)));
        let [early, late] = [2, 3].map(|byte| {
            assert_eq!(volume.call(&own, WRITE, byte), Some((Status::Ok, 0)));
            volume.rig.take_snapshot(&byte.to_string());
            volume.connect(byte, choose(volume).unwrap())
        });
        volume.clients.close_live(&mut drop);
        assert_eq!(volume.call(&live, Command::Read, 0), None);
        assert_eq!(volume.call(&early, Command::Read, 0), Some((Status::Ok, 2)));
        volume.rig.change_snapshots(SnapshotChange::Delete(FIRST));
        assert_eq!(volume.call(&early, Command::Read, 0), Some((Status::NoSnapshot, 0)));
        volume.set_mode(Mode::Writable);
        assert_eq!(choose(volume), Ok(View::Live));
        assert_eq!(volume.call(&late, WRITE, 4), Some((Status::ReadOnly, 0)));
        assert_eq!(volume.call(&late, Command::Read, 0), Some((Status::Ok, 3)));
    });
}

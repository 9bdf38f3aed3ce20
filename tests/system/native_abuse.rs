//! Native clients that die, stall, scribble or send nonsense, and the one beside them.

use std::fs;
use std::os::unix::fs::FileExt;

use tercet_client::{Options, Request};
use tercet_fabric::{
    Encryption, Endpoint, EndpointContext, Header, Poller, PollerHandle, Secret, Settings, dial,
};
use tercet_memory::{Arena, POOL_BYTES_MIN, Pool};
use tercet_native::{self as native, Caller, Command, Hello, NATIVE_VERSION, Reply, Status};
use tokio::runtime::Runtime;

use crate::support::cluster::{Cluster, Fabric, SECRET, up};
use crate::support::native::{Oracle, options};
use crate::support::scratch::Scratch;
use crate::support::{MIB, noise, until};

/// Speaks the protocol itself, always as the same client.
struct RawClient {
    endpoint: Endpoint,
    poller: Poller,
    pool: Pool,
    _control: Runtime,
}

impl RawClient {
    fn connect(address: &str, attempt: u64) -> Self {
        let (handle, arena) = (PollerHandle::new().unwrap(), Arena::new(POOL_BYTES_MIN).unwrap());
        let owner =
            EndpointContext::new(handle.clone(), arena.region().clone(), Settings::default());
        let caller = Caller { client: Default::default(), attempt };
        let hello = Hello {
            instead_of: None,
            native: NATIVE_VERSION,
            volume: None,
            volume_id: None,
            rollbacks: None,
            read_only: false,
            snapshot: None,
            caller,
            describe: false,
        };
        let (control, secret) =
            (Runtime::new().unwrap(), Secret::from_text(SECRET.as_bytes()).into());
        let connection = control.block_on(async {
            let offer = dial(
                &address.parse().unwrap(),
                &secret,
                Encryption::Auto,
                &serde_json::to_vec(&hello).unwrap(),
            )
            .await;
            offer.unwrap().open(&owner).await.unwrap()
        });
        let (mut poller, pool) = (Poller::new(&handle).unwrap(), Pool::new(arena));
        let endpoint = connection.attach(&mut poller, pool.clone()).unwrap();
        Self { endpoint, poller, pool, _control: control }
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        self.send_unsealed(&native::seal(*header, payload), payload);
    }

    fn send_unsealed(&mut self, header: &Header, payload: &[u8]) {
        assert!(self.endpoint.send(header, self.pool.copy_of(payload).as_ref()));
        _ = self.endpoint.flush();
    }

    /// `None` once the connection has ended.
    fn answer(&mut self) -> Option<(u64, Status)> {
        until("an answer", || {
            self.poller.poll();
            match self.endpoint.flush().and_then(|_| self.endpoint.receive()) {
                Err(_) => Some(None),
                Ok(message) => match Reply::decode(&message?.header).unwrap() {
                    Reply::Answer { id, status, .. } => Some(Some((id, status))),
                    Reply::Heartbeat { .. } => None,
                },
            }
        })
    }
}

fn write(id: u64, offset: u64, length: u32) -> Header {
    native::Request {
        id,
        command: Command::Write { fua: false },
        offset,
        length,
        is_continuation: false,
    }
    .encode(&[])
}

#[test]
fn a_bad_request_is_refused_and_the_connection_lives() {
    let cluster = Cluster::start(Fabric::Tcp, "1MiB");
    let mut client = RawClient::connect(&cluster.native(), 1);
    let read = |length| {
        native::Request { id: 7, command: Command::Read, offset: 0, length, is_continuation: false }
            .encode(&[])
    };
    let with_byte = |index: usize, byte| {
        let mut header = write(7, 0, 512);
        header[index] = byte;
        header
    };
    for (header, payload_bytes) in [
        (write(7, 0, 1024), 512),
        (write(7, 0, 512), 0),
        (write(7, 0, 0), 0),
        (write(7, 100, 512), 512),
        (write(7, MIB as u64, 512), 512),
        (write(7, u64::MAX - 511, 512), 512),
        (read(512), 512),
        (read(256 << 10), 0),
        (with_byte(0, 99), 512),
        (with_byte(1, 0x40), 512),
        (with_byte(31, 1), 512),
    ] {
        client.send(&header, &vec![1; payload_bytes]);
        assert_eq!(client.answer(), Some((7, Status::Invalid)), "{header:?}");
    }
    client.send(&write(8, 512, 512), &[1; 512]);
    assert_eq!(client.answer(), Some((8, Status::Ok)));
    assert_eq!(cluster.client().read(0, 1024), [[0; 512], [1; 512]].concat());
}

#[test]
fn a_damaged_request_writes_nothing_and_is_counted() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    let mut client = RawClient::connect(&cluster.native(), 1);
    let mut header = native::seal(write(7, 0, 512), &[1; 512]);
    client.send_unsealed(&header, &[3; 512]);
    assert_eq!(client.answer(), Some((7, Status::Damaged)));
    // The offset becomes 512.
    header[17] ^= 2;
    client.send_unsealed(&header, &[1; 512]);
    assert_eq!(client.answer(), None);
    cluster.relay.await_log("does not have its checksum");
    assert_eq!(cluster.client().read(0, 1024), [0; 1024]);
    assert_eq!(cluster.status()["cores"][0]["damaged_requests"], 2);
}

#[test]
fn a_request_in_an_abandoned_connection_cannot_overwrite_newer_data() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    let [mut old, mut new] = [2, 3].map(|attempt| RawClient::connect(&cluster.native(), attempt));
    new.send(&write(1, 0, 512), &[2; 512]);
    assert_eq!(new.answer(), Some((1, Status::Ok)));
    let mut older = RawClient::connect(&cluster.native(), 1);
    for stale in [&mut old, &mut older] {
        stale.send(&write(1, 0, 512), &[1; 512]);
        assert_eq!(stale.answer(), None);
    }
    new.send(&write(2, 512, 512), &[2; 512]);
    assert_eq!(new.answer(), Some((2, Status::Ok)));
    assert_eq!(cluster.client().read(0, 1024), [2; 1024]);
}

#[test]
fn clients_that_stall_or_vanish_hold_up_nobody_and_leave_nothing() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        let cluster = Cluster::start(fabric, "8MiB");
        let options = options(&[&cluster.native()]);
        let mut oracle = Oracle::new(&options);
        oracle.run(10);
        let before = cluster.with_all_connected(|| cluster.relay.descriptors());
        // Together they ask for many times the volume's pool, and take none of it.
        let stall = |_| {
            let mut client = options.connect().unwrap();
            for buffer in client.register(vec![0; 32 * MIB], 4 * MIB).unwrap() {
                client.submit(Request::read(0, buffer));
            }
            _ = client.poll();
            client
        };
        let mut stalled: Vec<_> = (0..12).map(stall).collect();
        oracle.run(500);
        let mut woken = stalled.pop().unwrap();
        assert_eq!(
            std::iter::from_fn(|| woken.wait()).filter(|done| done.result.is_ok()).count(),
            8
        );
        drop((stalled, woken));
        until("their descriptors to close", || {
            oracle.run(1);
            (cluster.relay.descriptors() <= before).then_some(())
        });
        oracle.finish();
    }
}

#[test]
fn a_client_that_scribbles_on_its_rings_harms_nobody_else() {
    let scratch = Scratch::in_memory();
    let (mut tercet, mut bystander) = up(&scratch, &["--size", "1MiB"]);
    bystander.write(0, &noise(1, MIB));
    let rings = |maps: &str| -> Vec<(u64, String)> {
        let lines = maps.lines().filter(|line| line.contains("memfd:tercet-shm"));
        let start = |line: &str| u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        lines.map(|line| (start(line), line.split_whitespace().nth(4).unwrap().into())).collect()
    };
    let theirs = || rings(&fs::read_to_string(tercet.proc_path("maps")).unwrap());
    let memory = fs::File::options().write(true).open("/proc/self/mem").unwrap();
    for seed in 0..20 {
        let mut client = Options::new([tercet.address("native")]).connect().unwrap();
        let [(_, inode)] = &theirs()[..] else { panic!("it has one connection") };
        let ours = rings(&fs::read_to_string("/proc/self/maps").unwrap());
        let (start, _) = ours.into_iter().find(|(_, other)| other == inode).unwrap();
        // Junk everywhere, but descriptors with the right numbers, so that the relay takes them.
        let (mut junk, mut dice) = (noise(seed, 2 * MIB), fastrand::Rng::with_seed(seed));
        for (number, descriptor) in (1..=256).zip(junk[MIB + 4096..].chunks_mut(64)) {
            // Only the first client's fault is logged.
            let length = if seed == 0 { 129 << 10 } else { dice.u64(..132 << 10) };
            descriptor[..8].copy_from_slice(&(number << 32 | length).to_le_bytes());
        }
        memory.write_all_at(&junk, start).unwrap();
        assert_eq!(bystander.read(0, MIB), noise(1, MIB));
        _ = client.poll();
        drop(client);
        until("the relay to let go", || theirs().is_empty().then_some(()));
    }
    tercet.await_log("a payload over 128 KiB");
    tercet.stop();
}

//! NBD clients that close their sockets with requests unanswered, after a DISC and without one.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;

use crate::support::cluster::{Cluster, Fabric};
use crate::support::nbd::{
    Client, DISCONNECT, EINVAL, FLUSH, OPTION_GO, READ, REPLY_ACK, Request, TRIM, WRITE,
    export_request,
};
use crate::support::{MIB, WAIT_TIMEOUT, assert_same_bytes, noise, until};

/// Both the places of a volume's clients, and the closed connections that it keeps besides.
const PLACES: usize = 256;
/// Only the trims that fill the window touch this sector.
const FILLER: usize = 40 * MIB;

#[derive(Clone, Copy)]
enum Socket {
    Unix,
    Tcp,
}

const SOCKETS: [Socket; 2] = [Socket::Unix, Socket::Tcp];

fn start() -> Cluster {
    let mut cluster = Cluster::start(Fabric::Shm, "41MiB");
    cluster.relay.stop();
    let unix = format!("unix:{}", cluster.socket());
    cluster.relay = cluster.spawn_relay("relay", &["--nbd", "tcp:127.0.0.1:0", "--nbd", &unix]);
    cluster.relay.ready_line();
    cluster.await_all_current();
    cluster
}

fn open(cluster: &Cluster, socket: Socket) -> io::Result<Client> {
    let Socket::Tcp = socket else { return Client::open(&cluster.socket(), "") };
    let stream = TcpStream::connect(cluster.relay.address("NBD").trim_start_matches("tcp:"))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
    // The client makes only calls that any stream socket has.
    let mut client = Client(OwnedFd::from(stream).into());
    client.take(18)?;
    client.0.write_all(&3_u32.to_be_bytes())?;
    match client.option(OPTION_GO, &export_request(""))?.pop() {
        Some((REPLY_ACK, _)) => Ok(client),
        refusal => Err(io::Error::other(format!("{refusal:?}"))),
    }
}

/// Waits for a place, since the relay learns of the last client's close only a moment after it.
fn connect(cluster: &Cluster, socket: Socket) -> Client {
    until("a free place", || open(cluster, socket).ok())
}

/// Requests that write `content` from `offset` on, `length` bytes each.
fn writes(offset: usize, content: &[u8], length: usize) -> Vec<u8> {
    let write = |(index, data): (usize, &[u8])| {
        [&Request::new(WRITE, offset + index * length, length).encode(), data].concat()
    };
    content.chunks(length).enumerate().flat_map(write).collect()
}

fn disconnect() -> Vec<u8> {
    Request::new(DISCONNECT, 0, 0).encode()
}

/// Takes the majority away and fills the window, so that no later write can begin.
fn block_writes(cluster: &mut Cluster) {
    cluster.replicas[1].kill();
    cluster.replicas[2].kill();
    cluster.await_state("no-quorum");
    let stalls =
        |cluster: &Cluster| cluster.status()["cores"][0]["stalls"]["window"].as_u64().unwrap();
    let (before, mut fillers) = (stalls(cluster), Vec::new());
    until("a full window", || {
        let mut client = cluster.client();
        client.0.write_all(&Request::new(TRIM, FILLER, 512).encode().repeat(256)).unwrap();
        fillers.push(client);
        (stalls(cluster) > before).then_some(())
    });
}

/// Returns a client, once every write that had begun has been answered.
fn end_outage(cluster: &mut Cluster) -> Client {
    cluster.restart_replica(1);
    let mut client = connect(cluster, Socket::Unix);
    client.write(FILLER, &[1; 512]);
    client
}

#[track_caller]
fn await_content(client: &mut Client, offset: usize, content: &[u8]) {
    until("the writes to land", || (client.read(offset, content.len()) == content).then_some(()));
}

#[test]
fn requests_before_a_disconnect_are_carried_out_though_no_reply_can_be_sent() {
    let cluster = start();
    let mut reader = cluster.client();
    for (seed, count, length) in [(1, 1, 4096), (2, 600, 512), (3, 8, MIB)] {
        let (mut client, content) = (cluster.client(), noise(seed, count * length));
        let (first, second) = content.split_at(count / 2 * length);
        let stream = [
            writes(0, first, length),
            Request::new(FLUSH, 0, 0).encode(),
            // Its reply is more than the socket and the relay's buffer hold together.
            Request::new(READ, 0, 8 * MIB).encode(),
            writes(first.len(), second, length),
            disconnect(),
        ];
        client.0.write_all(&stream.concat()).unwrap();
        drop(client);
        await_content(&mut reader, 0, &content);
    }
}

#[test]
fn a_tcp_client_that_stops_sending_after_a_disconnect_gets_every_reply() {
    let cluster = start();
    let (mut client, content) = (connect(&cluster, Socket::Tcp), noise(4, 600 * 512));
    client.0.write_all(&[writes(0, &content, 512), disconnect()].concat()).unwrap();
    client.0.shutdown(Shutdown::Write).unwrap();
    (0..600).for_each(|_| assert_eq!(client.reply().unwrap(), (0, 0)));
    client.assert_closed();
    assert_same_bytes(&cluster.client().read(0, content.len()), &content, "the writes");
}

#[test]
fn blocked_writes_land_only_if_a_disconnect_follows_them() {
    let mut cluster = start();
    block_writes(&mut cluster);
    // A DISC in a write's data, or behind a write that is cut short, is none.
    let mut content = noise(5, 64 * 512);
    content[512..][..28].copy_from_slice(&disconnect());
    let cut_short = [Request::new(WRITE, 0, 512).encode(), disconnect()].concat();
    let mut expected = Vec::new();
    let mut bystander = cluster.client();
    for (ending, lands) in [(vec![], false), (cut_short, false), (disconnect(), true)] {
        for socket in SOCKETS {
            let mut client = connect(&cluster, socket);
            let requests = writes(expected.len(), &content, 512);
            let (first, rest) = requests.split_at(28 + 512);
            client.0.write_all(first).unwrap();
            // After a turn the relay waits with that write, and leaves the rest in the socket.
            assert_eq!(bystander.call(Request::new(READ, 1, 512), &[]), EINVAL);
            client.0.write_all(&[rest, &ending].concat()).unwrap();
            expected.extend(content.iter().map(|&byte| if lands { byte } else { 0 }));
        }
    }
    let mut client = end_outage(&mut cluster);
    assert_same_bytes(&client.read(0, expected.len()), &expected, "the volume");
}

#[test]
fn a_write_whose_client_gave_up_on_a_frozen_relay_never_lands() {
    let cluster = start();
    let mut clients = SOCKETS.map(|socket| connect(&cluster, socket));
    clients.iter_mut().for_each(Client::flush);
    cluster.relay.freeze();
    for (index, mut client) in clients.into_iter().enumerate() {
        client.send(Request::new(WRITE, index * 512, 512), &[1; 512]).unwrap();
    }
    cluster.relay.thaw();
    let mut client = cluster.client();
    client.write(FILLER, &[1; 512]);
    assert_eq!(client.read(0, 1024), [0; 1024]);
}

#[test]
fn closed_connections_free_their_places_during_an_outage() {
    let mut cluster = start();
    block_writes(&mut cluster);
    let requests = [writes(0, &[1; 512], 512), Request::new(READ, 0, 512).encode()];
    for socket in SOCKETS {
        for request in &requests {
            for _ in 0..=PLACES {
                connect(&cluster, socket).0.write_all(request).unwrap();
            }
        }
    }
    // One that half-closes keeps its place only until it closes.
    for _ in 0..=PLACES {
        let mut client = connect(&cluster, Socket::Unix);
        client.0.write_all(&requests[1]).unwrap();
        client.0.shutdown(Shutdown::Write).unwrap();
    }
    assert_eq!(end_outage(&mut cluster).read(0, 512), [0; 512]);
}

#[test]
fn disconnected_clients_are_bounded_and_neither_lock_out_nor_overwrite_later_ones() {
    let mut cluster = start();
    block_writes(&mut cluster);
    let leave = |socket, requests: Vec<u8>| {
        connect(&cluster, socket).0.write_all(&[requests, disconnect()].concat()).unwrap();
    };
    // Those that left only reads make way for those that left writes.
    (0..20).for_each(|_| leave(Socket::Tcp, Request::new(READ, 0, 512).encode()));
    for index in 0..PLACES + 20 {
        leave(SOCKETS[index % 2], writes(index * 512, &[1; 512], 512));
    }
    cluster.relay.await_log("too many closed connections");
    let mut live: Vec<_> = (0..PLACES).map(|_| connect(&cluster, Socket::Unix)).collect();
    let mut client = live.pop().unwrap();
    drop(live);
    client.send(Request::new(WRITE, 0, 200 * 512), &[2; 200 * 512]).unwrap();
    cluster.restart_replica(1);
    assert_eq!(client.reply().unwrap(), (0, 0));
    assert_same_bytes(&client.read(0, 200 * 512), &[2; 200 * 512], "the later client's write");
    let rest = client.read(200 * 512, (PLACES + 20 - 200) * 512);
    assert_eq!(rest.chunks(512).filter(|sector| sector[0] == 1).count(), PLACES - 200);
}

#[test]
fn a_stop_carries_out_what_a_disconnected_client_left() {
    let mut cluster = start();
    let (mut client, content) = (cluster.client(), noise(6, 300 * 512));
    client.flush();
    cluster.relay.freeze();
    client.0.write_all(&[writes(0, &content, 512), disconnect()].concat()).unwrap();
    drop(client);
    cluster.relay.signal(rustix::process::Signal::TERM);
    cluster.relay.thaw();
    assert!(cluster.relay.exit_status().success());
    cluster.restart_relay();
    assert_same_bytes(&cluster.client().read(0, content.len()), &content, "the writes");
}

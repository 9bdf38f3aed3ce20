//! Sessions on a core's socket, against rustls's own record layer and against each other.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::{
    CipherSuite, ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection, Side,
    SupportedCipherSuite,
};

use super::anonymous::{AnyRawKey, server_config};
use super::keys::{Keys, Suite};
use super::outbound::RECORDS_PER_KEY;
use super::{
    APPLICATION_DATA, BUFFER_BYTES, HEADER_BYTES, Session, Stream, accept, connect, provider,
};
use crate::socket::Sources;
use crate::{DataSocket, Socket};

const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

fn tcp_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let far = listener.accept().unwrap().0;
    [&near, &far].iter().for_each(|end| end.set_nodelay(true).unwrap());
    (near, far)
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

fn on_core(stream: TcpStream, session: Session) -> (Rc<Sources>, Socket) {
    let sources = Sources::new().unwrap();
    let socket = Socket::new(&sources, DataSocket { fd: stream.into(), session: Some(session) });
    (sources, socket.unwrap())
}

/// Sleeps as a core does, so a wake-up that is lost shows.
fn sleep(sources: &Sources) {
    assert!(sources.gather(Some(WAIT_TIMEOUT)), "nothing woke the core");
}

fn configs(suite: SupportedCipherSuite) -> (ClientConfig, ServerConfig) {
    let only = CryptoProvider { cipher_suites: vec![suite], ..(*provider()).clone() };
    let client = ClientConfig::builder_with_provider(only.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyRawKey))
        .with_no_client_auth();
    (client, server_config().unwrap())
}

/// rustls sends `greeting` right behind its handshake, and then echoes until our close_notify. It
/// asks for a key update after each read.
fn echo(mut stream: TcpStream, mut connection: Connection, greeting: &[u8]) {
    connection.set_buffer_limit(None);
    connection.writer().write_all(greeting).unwrap();
    loop {
        while connection.wants_write() {
            connection.write_tls(&mut stream).unwrap();
        }
        assert!(connection.read_tls(&mut stream).unwrap() > 0, "it ended without close_notify");
        let state = connection.process_new_packets().unwrap();
        if state.peer_has_closed() {
            return;
        }
        let mut bytes = vec![0; state.plaintext_bytes_to_read()];
        if !bytes.is_empty() {
            connection.reader().read_exact(&mut bytes).unwrap();
            connection.refresh_traffic_keys().unwrap();
            connection.writer().write_all(&bytes).unwrap();
        }
    }
}

fn exchange_with_rustls(suite: SupportedCipherSuite, side: Side) {
    let ((ours, theirs), (client, server)) = (tcp_pair(), configs(suite));
    let name = || "peer".try_into().unwrap();
    let peer: Connection = match side {
        Side::Client => ServerConnection::new(server.clone().into()).unwrap().into(),
        Side::Server => ClientConnection::new(client.clone().into(), name()).unwrap().into(),
    };
    let peer = thread::spawn(move || echo(theirs, peer, b"greeting"));
    // So that most writes are short.
    rustix::net::sockopt::set_socket_send_buffer_size(&ours, 20_000).unwrap();
    ours.set_nonblocking(true).unwrap();
    let control = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let (ours, session) = control.block_on(async {
        let ours = tokio::net::TcpStream::from_std(ours).unwrap();
        let stream = match side {
            Side::Client => connect(ours, &client, name()).await,
            Side::Server => accept(ours, &server).await,
        };
        let (ours, session) = stream.unwrap().into_parts();
        (ours.into_std().unwrap(), session)
    });

    let (sources, mut socket) = on_core(ours, session);
    let (content, mut dice) = (noise(2 << 20), fastrand::Rng::with_seed(1));
    let (mut sent, mut offered, mut received) = (0, 0, Vec::<u8>::new());
    while received.len() < b"greeting".len() + content.len() {
        let scale = 1 << dice.u32(1..19);
        offered = content.len().min(offered.max(sent + dice.usize(1..scale)));
        let (first, second) = content[sent..offered].split_at(dice.usize(..=offered - sent));
        let written = socket.send(&[first, &[], second].map(IoSlice::new)).unwrap();
        sent += written;
        let mut room = vec![0; dice.usize(1..scale)];
        let (first, second) = room.split_at_mut(1);
        let read = socket.receive_into(&mut [first, second].map(IoSliceMut::new)).unwrap();
        received.extend(&room[..read]);
        if written + read == 0 {
            sleep(&sources);
        }
    }
    assert!(received == [b"greeting", &content[..]].concat());
    drop(socket);
    peer.join().unwrap();
}

#[test]
fn each_suite_works_with_rustls_on_either_side_through_key_updates() {
    for &suite in &provider().cipher_suites {
        exchange_with_rustls(suite, Side::Client);
        exchange_with_rustls(suite, Side::Server);
    }
}

fn keys(sequence: u64) -> Keys {
    let mut keys = Keys::new(Suite::of(CipherSuite::TLS13_AES_128_GCM_SHA256).unwrap(), &[7; 32]);
    keys.sequence = sequence;
    keys
}

fn session(side: Side, sequence: u64) -> Session {
    Session::new(side, keys(sequence), keys(sequence))
}

fn seal(session: &mut Session, bytes: &[u8]) -> Vec<u8> {
    let mut records = Vec::new();
    let count = session.send(&[IoSlice::new(bytes)], |sealed| records.write(sealed)).unwrap();
    assert_eq!(count, bytes.len());
    records
}

fn open(session: &mut Session, mut records: &[u8]) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; records.len()];
    let count = session.receive(&mut [IoSliceMut::new(&mut bytes)], |room| records.read(room))?;
    Ok(bytes[..count].to_vec())
}

#[test]
fn a_key_is_replaced_before_it_is_worn_out() {
    let [mut near, mut far] =
        [Side::Client, Side::Server].map(|side| session(side, RECORDS_PER_KEY - 2));
    for (byte, sequence) in [RECORDS_PER_KEY - 1, RECORDS_PER_KEY, 1, 2].into_iter().enumerate() {
        assert_eq!(open(&mut far, &seal(&mut near, &[byte as u8])).unwrap(), [byte as u8]);
        assert_eq!(near.outbound.keys.sequence, sequence);
    }
}

#[test]
fn a_request_for_a_key_update_is_met_before_the_next_data() {
    let (mut ours, mut request) = (session(Side::Server, 5), [0; 27]);
    request[HEADER_BYTES..][..5].copy_from_slice(&[24, 0, 0, 1, 1]);
    keys(5).seal(&mut request, super::HANDSHAKE, 5);
    assert_eq!(open(&mut ours, &request).unwrap(), b"");
    assert_eq!(open(&mut session(Side::Client, 5), &seal(&mut ours, b"data")).unwrap(), b"data");
    assert_eq!(ours.outbound.keys.sequence, 1);
}

#[test]
fn the_sender_of_a_changed_record_learns_the_cause() {
    let [mut near, mut far] = [Side::Client, Side::Server].map(|side| session(side, 0));
    let (mut records, mut alert) = (seal(&mut near, b"data"), Vec::new());
    records[HEADER_BYTES] ^= 1;
    assert!(open(&mut far, &records).unwrap_err().to_string().contains("changed"));
    assert!(far.close(|sealed| alert.write(sealed)).unwrap());
    assert!(open(&mut near, &alert).unwrap_err().to_string().contains("BadRecordMac"));
}

#[test]
fn what_was_read_ahead_counts_as_input_and_is_part_of_the_remainder() {
    let ((ours, mut theirs), mut peer) = (tcp_pair(), session(Side::Client, 0));
    let (sources, mut socket) = on_core(ours, session(Side::Server, 0));
    theirs.write_all(&[seal(&mut peer, b"ab"), seal(&mut peer, b"cd")].concat()).unwrap();
    sleep(&sources);
    for byte in b"abc" {
        let mut found = [0];
        assert_eq!((socket.receive(&mut found).unwrap(), found), (1, [*byte]));
        assert!(socket.may_have_input());
    }
    theirs.write_all(&seal(&mut peer, b"ef")).unwrap();
    theirs.write_all(&seal(&mut peer, b"cut short")[..12]).unwrap();
    drop(theirs);
    while !socket.is_closed() {
        sleep(&sources);
    }
    let mut remainder = Vec::new();
    socket.receive_remainder(&mut remainder, 1 << 20).unwrap();
    assert_eq!(remainder, b"def");
}

/// Records without content, of about this length in all, and then one that has "!".
fn after_empty_records(bytes: usize) -> Vec<u8> {
    let (mut stream, mut keys) = (Vec::new(), keys(0));
    while stream.len() < bytes {
        // Its content is a type and then padding.
        let mut record = [0; 16_000];
        record[HEADER_BYTES] = APPLICATION_DATA;
        let length = keys.seal(&mut record, 0, 15_000);
        stream.extend(&record[..length]);
    }
    stream.extend(seal(&mut session(Side::Client, keys.sequence), b"!"));
    stream
}

#[tokio::test]
async fn a_flood_of_empty_records_ends_a_stream_on_the_control_thread() {
    let read = async |bytes| {
        let (records, session) = (after_empty_records(bytes), session(Side::Server, 0));
        let (peer_certificates, channel_binding, surplus_bytes) = Default::default();
        let mut stream = Stream {
            inner: &records[..],
            session,
            peer_certificates,
            channel_binding,
            surplus_bytes,
        };
        tokio::io::AsyncReadExt::read_u8(&mut stream).await
    };
    assert_eq!(read(BUFFER_BYTES).await.unwrap(), b'!');
    assert!(read(5 * BUFFER_BYTES).await.unwrap_err().to_string().contains("a flood of records"));
}

#[test]
fn empty_records_do_not_keep_the_core_and_hide_nothing() {
    let ((ours, mut theirs), stream) = (tcp_pair(), after_empty_records(5 * BUFFER_BYTES));
    let (sources, mut socket) = on_core(ours, session(Side::Server, 0));
    let peer = thread::spawn(move || theirs.write_all(&stream).map(|()| theirs));
    let (mut found, mut calls) = ([0], 1);
    while socket.receive(&mut found).unwrap() == 0 {
        sleep(&sources);
        calls += 1;
    }
    assert!(found == *b"!" && calls > 1);
    peer.join().unwrap().unwrap();
}

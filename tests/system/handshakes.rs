//! How a listener shares its handshakes among addresses.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, connect, socket_with};

use crate::support::native::retry_within;
use crate::support::nvme::{self, Host};
use crate::support::process::{Process, SHARED_HOST};
use crate::support::scratch::Scratch;
use crate::support::{WAIT_TIMEOUT, until};

/// More than a listener has places.
const MANY: usize = 600;

fn relay(scratch: &Scratch) -> Process {
    let listeners = ["--nbd", "tcp:127.0.0.1:0", "--native", "tcp:127.0.0.1:0"];
    let dir = scratch.path("up");
    let arguments = [&["up", "--dir", &dir, "--size", "1MiB"][..], &listeners, &nvme::LISTEN];
    Process::start(&[&arguments.concat()[..], &SHARED_HOST].concat())
}

/// From 127.0.0.`host`.
fn dial(address: &str, host: u8) -> TcpStream {
    let target: SocketAddr = address.strip_prefix("tcp:").unwrap().parse().unwrap();
    let socket =
        socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    bind(&socket, &SocketAddr::from(([127, 0, 0, host], 0))).unwrap();
    connect(&socket, &target).unwrap();
    let stream = TcpStream::from(socket);
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    stream
}

fn await_nbd_greeting(mut stream: &TcpStream) {
    let mut greeting = [0; 18];
    stream.read_exact(&mut greeting).unwrap();
    assert!(greeting.starts_with(b"NBDMAGIC"));
}

/// `enter` must get in from another address, for which a silent connection loses its place.
fn crowd(listener: &str, first_bytes: &[u8], enter: impl Fn(&str)) {
    let scratch = Scratch::in_memory();
    let relay = relay(&scratch);
    let address = relay.address(listener);
    let silent: Vec<_> = (0..MANY).map(|_| dial(&address, 2)).collect();
    silent.iter().for_each(|mut stream| stream.write_all(first_bytes).unwrap());
    // A newcomer that is accepted together with the others finds a free place.
    until("a silent connection to lose its place", || {
        enter(&address);
        relay.log().contains("its address had too many slow handshakes").then_some(())
    });
    // The oldest is closed, in either way.
    let end = (&silent[0]).read_to_end(&mut Vec::new());
    assert!(end.is_ok() || end.unwrap_err().kind() == std::io::ErrorKind::ConnectionReset);
}

#[test]
fn silent_nbd_clients_of_one_address_make_room_for_another() {
    crowd("NBD", &[], |address| await_nbd_greeting(&dial(address, 1)));
}

#[test]
fn silent_native_clients_of_one_address_make_room_for_another() {
    crowd("native", &[], |address| {
        let options = tercet_client::Options::new([address]);
        retry_within(|| options.connect_blocking()).flush().unwrap();
    });
}

#[test]
fn nvme_hosts_of_one_address_that_never_connect_make_room_for_another() {
    crowd("NVMe", &nvme::greeting(0), |address| _ = Host::at(address).attach());
}

#[test]
fn one_address_gets_more_connections_in_at_once_than_there_are_places() {
    let scratch = Scratch::in_memory();
    let relay = relay(&scratch);
    let address = relay.address("NBD");
    let streams: Vec<_> = (0..MANY).map(|_| dial(&address, 2)).collect();
    streams.into_iter().for_each(|stream| await_nbd_greeting(&stream));
    assert!(!relay.log().contains("too many"), "{}", relay.log());
}

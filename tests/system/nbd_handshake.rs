//! NBD's option phase, byte by byte.

use std::io::Write;

use crate::support::cluster::up;
use crate::support::nbd::{
    Client, INVALID, OPTION_GO, REPLY_ACK, TOO_BIG, UNKNOWN, export_request,
};
use crate::support::process::command_in;
use crate::support::scratch::Scratch;
use crate::support::{assert_contains, until};

const EXPORT_NAME: u32 = 1;
const ABORT: u32 = 2;
const LIST: u32 = 3;
const INFO: u32 = 6;

const UNSUPPORTED: u32 = 1 << 31 | 1;

const SIZE_AND_FLAGS: &[u8] = b"\0\0\0\0\0\x10\0\0\x01\x6d";

#[test]
fn each_option_gets_its_answer_and_the_handshake_goes_on() {
    let scratch = Scratch::in_memory();
    let _tercet = up(&scratch, &["--size", "1MiB"]);
    let mut client = Client::greet(&scratch.path("up/nbd.sock"), 3).unwrap();
    let listed = client.option(LIST, &[]).unwrap();
    assert_eq!(listed, [(2, b"\0\0\0\x04vol0".to_vec()), (REPLY_ACK, vec![])]);
    let block_sizes = b"\0\x03\0\0\x02\0\0\0\x10\0\x02\0\0\0".to_vec();
    assert_eq!(
        client.option(INFO, &export_request("vol0")).unwrap(),
        [(3, [b"\0\0", SIZE_AND_FLAGS].concat()), (3, block_sizes), (REPLY_ACK, vec![])]
    );
    for (option, data, error) in [
        (5, vec![], UNSUPPORTED),
        (0xdead, vec![1; 100_000], UNSUPPORTED),
        (LIST, vec![0], INVALID),
        (OPTION_GO, vec![], INVALID),
        (OPTION_GO, b"\xff\xff\xff\xffvol0\0\0".to_vec(), INVALID),
        (INFO, b"\0\0\0\x04vol0\0\x02\0\x03".to_vec(), INVALID),
        (OPTION_GO, export_request("vol1"), UNKNOWN),
        (OPTION_GO, export_request(&"x".repeat(100_000)), TOO_BIG),
    ] {
        assert_eq!(client.option(option, &data).unwrap()[0].0, error, "option {option}");
    }
    assert_eq!(client.option(OPTION_GO, &export_request("")).unwrap().pop().unwrap().0, REPLY_ACK);
    assert_eq!(client.read(0, 512), [0; 512]);
}

#[test]
fn go_repeats_the_info_before_it_though_the_volume_has_grown() {
    let scratch = Scratch::in_memory();
    let _tercet = up(&scratch, &["--size", "1MiB"]);
    let greet = || Client::greet(&scratch.path("up/nbd.sock"), 3).unwrap();
    let (request, mut mebibytes) = (export_request("vol0"), 2..);
    // A handshake's time may run out while the volume grows.
    let (info, go) = until("a handshake that spans a growth", || {
        let mut client = greet();
        let info = client.option(INFO, &request).ok()?;
        let grow = format!("volume grow vol0 --size {}M", mebibytes.next()?);
        (command_in(&scratch.path("up"), &grow).outcome().0 == Some(0)).then_some(())?;
        until("the new size", || (greet().option(INFO, &request).ok()? != info).then_some(()));
        Some((info, client.option(OPTION_GO, &request).ok()?))
    });
    assert_eq!(go, info);
}

#[test]
fn export_name_pads_unless_asked_not_to() {
    let scratch = Scratch::in_memory();
    let _tercet = up(&scratch, &["--size", "1MiB"]);
    for (flags, padding) in [(1, 124), (3, 0)] {
        let mut client = Client::greet(&scratch.path("up/nbd.sock"), flags).unwrap();
        client.send_option(EXPORT_NAME, b"vol0").unwrap();
        assert_eq!(
            client.take(10 + padding).unwrap(),
            [SIZE_AND_FLAGS, &vec![0; padding]].concat()
        );
        client.write(0, &[7; 512]);
    }
}

#[test]
fn a_handshake_that_fails_or_stalls_harms_no_other() {
    let scratch = Scratch::in_memory();
    let (tercet, mut bystander) = up(&scratch, &["--size", "1MiB"]);
    let greet = |flags| Client::greet(&scratch.path("up/nbd.sock"), flags).unwrap();
    let _stalled: Vec<_> = (0..100).map(|_| greet(3)).collect();

    greet(0x80).assert_closed();
    let mut client = greet(3);
    client.0.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    client.assert_closed();
    let mut client = greet(3);
    client.send_option(EXPORT_NAME, b"absent").unwrap();
    client.assert_closed();
    let mut client = greet(3);
    assert_eq!(client.option(ABORT, &[]).unwrap(), [(REPLY_ACK, vec![])]);
    client.assert_closed();

    tercet.await_log("no volume named \"absent\"");
    bystander.write(0, &[1; 512]);
    assert_eq!(Client::connect(&scratch.path("up/nbd.sock")).read(0, 512), [1; 512]);
}

#[test]
fn a_client_past_the_limit_is_told_so() {
    let scratch = Scratch::in_memory();
    let (_tercet, first) = up(&scratch, &["--size", "1MiB"]);
    let socket = scratch.path("up/nbd.sock");
    let mut clients: Vec<_> = (1..256).map(|_| Client::connect(&socket)).collect();
    clients.iter_mut().for_each(Client::flush);
    let refusal = Client::open(&socket, "").err().unwrap();
    assert_contains(&refusal.to_string(), "256 clients");
    drop(first);
    until("the free place", || Client::open(&socket, "").ok()).flush();
}

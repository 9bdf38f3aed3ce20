//! Structured replies and `base:allocation`.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::net::{RecvFlags, recv};
use serde_json::Value;

use crate::support::cluster::{Cluster, Fabric, up};
use crate::support::nbd::{
    Client, EINVAL, EIO, ENOSPC, FLUSH, FUA, INVALID, NO_HOLE, OPTION_GO, READ, REPLY_ACK, Request,
    TOO_BIG, TRIM, UNKNOWN, WRITE, WRITE_ZEROES, export_request,
};
use crate::support::process::{Process, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run, uri};
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

const CHUNK: usize = 128 << 10;
const GIB: usize = 1 << 30;

const STRUCTURED_REPLY: u32 = 8;
const LIST_CONTEXTS: u32 = 9;
const SET_CONTEXTS: u32 = 10;
const REPLY_CONTEXT: u32 = 4;
const ALLOCATION: &str = "base:allocation";

const BLOCK_STATUS: u16 = 7;
const DONT_FRAGMENT: u16 = 4;
const ONLY_ONE: u16 = 8;
const DATA: usize = 0;
const ZEROS: usize = 3;

fn number(bytes: &[u8]) -> usize {
    bytes.iter().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn context_request(export: &str, queries: &[&str]) -> Vec<u8> {
    let string = |text: &str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
    let mut bytes = string(export);
    bytes.extend((queries.len() as u32).to_be_bytes());
    bytes.extend(queries.iter().flat_map(|query| string(query)));
    bytes
}

fn greet_structured(socket: &str) -> Client {
    let mut client = Client::greet(socket, 3).unwrap();
    assert_eq!(client.option(STRUCTURED_REPLY, &[]).unwrap(), [(REPLY_ACK, vec![])]);
    client
}

fn go(client: &mut Client, export: &str) {
    let replies = client.option(OPTION_GO, &export_request(export)).unwrap();
    assert_eq!(replies.last().unwrap().0, REPLY_ACK);
}

fn connect_with_context(socket: &str) -> Client {
    let mut client = greet_structured(socket);
    let replies = client.option(SET_CONTEXTS, &context_request("", &[ALLOCATION])).unwrap();
    assert_eq!(replies[0], (REPLY_CONTEXT, b"\0\0\0\x01base:allocation".to_vec()));
    go(&mut client, "");
    client
}

#[derive(Debug, PartialEq)]
enum Chunk {
    Nothing,
    Data(usize, Vec<u8>),
    /// Lengths and states.
    Extents(Vec<(usize, usize)>),
    Error(u32, String),
}

/// The chunks of the next reply.
#[track_caller]
fn chunks(client: &mut Client, cookie: u64) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    loop {
        let header = client.take(20).unwrap();
        assert_eq!((number(&header[..4]), number(&header[8..16])), (0x668e_33ef, cookie as usize));
        let payload = client.take(number(&header[16..])).unwrap();
        chunks.push(match (number(&header[6..8]), payload.len()) {
            (0, 0) => Chunk::Nothing,
            (1, 9..) => Chunk::Data(number(&payload[..8]), payload[8..].into()),
            (5, length) if length % 8 == 4 && number(&payload[..4]) == 1 => Chunk::Extents(
                payload[4..]
                    .chunks(8)
                    .map(|pair| (number(&pair[..4]), number(&pair[4..])))
                    .collect(),
            ),
            (0x8001, length) if length == 6 + number(&payload[4..6]) => Chunk::Error(
                number(&payload[..4]) as u32,
                String::from_utf8(payload[6..].into()).unwrap(),
            ),
            other => panic!("a chunk's type and length are {other:?}"),
        });
        match number(&header[4..6]) {
            0 => {}
            1 => return chunks,
            flags => panic!("a chunk's flags are {flags}"),
        }
    }
}

#[track_caller]
fn ask(client: &mut Client, request: Request) -> Vec<Chunk> {
    let payload = vec![0xee; if request.kind == WRITE { request.length as usize } else { 0 }];
    client.send(Request { cookie: 0x0102_0304_0506_0708, ..request }, &payload).unwrap();
    chunks(client, 0x0102_0304_0506_0708)
}

/// Of chunks that must all be data, and follow each other from `offset` on.
#[track_caller]
fn joined(chunks: &[Chunk], offset: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    for chunk in chunks {
        let Chunk::Data(start, data) = chunk else { panic!("{chunk:?} among the data") };
        assert_eq!(*start, offset + bytes.len());
        bytes.extend(data);
    }
    bytes
}

#[track_caller]
fn assert_error(chunks: &[Chunk], error: u32, words: &str) {
    let [Chunk::Error(found, message)] = chunks else { panic!("no error about {words:?}") };
    assert_eq!(*found, error, "{message}");
    assert_contains(message, words);
}

#[track_caller]
fn extents(client: &mut Client, flags: u16, offset: usize, length: usize) -> Vec<(usize, usize)> {
    match &ask(client, Request { flags, ..Request::new(BLOCK_STATUS, offset, length) })[..] {
        [Chunk::Extents(extents)] => extents.clone(),
        other => panic!("{other:?} in place of extents"),
    }
}

#[test]
fn contexts_are_listed_and_selected() {
    let scratch = Scratch::in_memory();
    let _tercet = up(&scratch, &["--size", "1MiB"]);
    let mut client = Client::greet(&scratch.path("up/nbd.sock"), 3).unwrap();
    let good = context_request("vol0", &[ALLOCATION]);
    assert_eq!(client.option(STRUCTURED_REPLY, &[0]).unwrap()[0].0, INVALID);
    assert_eq!(client.option(SET_CONTEXTS, &good).unwrap()[0].0, INVALID);
    go(&mut client, "vol0");
    assert_eq!(client.call(Request::new(BLOCK_STATUS, 0, 512), &[]), EINVAL);
    assert_eq!(client.read(0, 512), [0; 512]);

    let mut client = greet_structured(&scratch.path("up/nbd.sock"));
    for (queries, is_listed, is_selected) in [
        (&[][..], true, false),
        (&["base:"], true, false),
        (&["qemu:dirty-bitmap:a", ALLOCATION, "base:", ALLOCATION], true, true),
        (&["base:other", "base:allocation2", "x-other:", "base", ""], false, false),
    ] {
        for (option, id, is_match) in
            [(LIST_CONTEXTS, 0, is_listed), (SET_CONTEXTS, 1, is_selected)]
        {
            let context = (REPLY_CONTEXT, [&[0, 0, 0, id], ALLOCATION.as_bytes()].concat());
            assert_eq!(
                client.option(option, &context_request("vol0", queries)).unwrap(),
                [context, (REPLY_ACK, vec![])][usize::from(!is_match)..],
                "option {option} with {queries:?}"
            );
        }
    }
    for (data, error) in [
        (vec![], INVALID),
        (good[..good.len() - 1].to_vec(), INVALID),
        ([&good[..], &[0]].concat(), INVALID),
        (b"\0\0\0\0\xff\xff\xff\xff".to_vec(), INVALID),
        (b"\0\0\0\0\0\0\0\x01\xff\xff\xff\xffbase:".to_vec(), INVALID),
        (context_request("vol1", &[ALLOCATION]), UNKNOWN),
        (context_request("vol0", &[ALLOCATION; 5000]), TOO_BIG),
    ] {
        for option in [LIST_CONTEXTS, SET_CONTEXTS] {
            assert_eq!(client.option(option, &data).unwrap()[0].0, error, "option {option}");
        }
    }
}

#[test]
fn only_the_last_selection_counts_and_only_for_its_export() {
    let scratch = Scratch::in_memory();
    let volume = |name: &str| {
        format!("[[volume]]\nname = '{name}'\nsize = '1MiB'\nreplicas = ['local:replica']\n")
    };
    let config =
        format!("dir = 'relay'\ncores = 'any'\nspin = '0us'\n{}{}", volume("a"), volume("b"));
    let _tercet = Process::start(&["serve", "--config", &scratch.write("tercet.toml", config)]);
    let socket = scratch.path("relay/nbd.sock");
    Client::open(&socket, "b").unwrap().write(0, &[1; 512]);
    for (option, data, is_selected) in [
        (LIST_CONTEXTS, context_request("a", &[]), true),
        (STRUCTURED_REPLY, vec![], true),
        (SET_CONTEXTS, context_request("a", &[ALLOCATION]), false),
        (SET_CONTEXTS, context_request("b", &[]), false),
        (SET_CONTEXTS, vec![0], false),
        (SET_CONTEXTS, vec![0; 100_000], false),
    ] {
        let mut client = greet_structured(&socket);
        client.option(SET_CONTEXTS, &context_request("b", &[ALLOCATION])).unwrap();
        client.option(option, &data).unwrap();
        go(&mut client, "b");
        let reply = ask(&mut client, Request::new(BLOCK_STATUS, 0, 512));
        if is_selected {
            assert_eq!(reply, [Chunk::Extents(vec![(512, DATA)])]);
        } else {
            assert_error(&reply, EINVAL, "select base:allocation");
        }
    }
}

#[test]
fn reads_come_in_chunks_and_errors_say_why() {
    let scratch = Scratch::in_memory();
    let _tercet = up(&scratch, &["--size", "64MiB"]);
    let mut client = connect_with_context(&scratch.path("up/nbd.sock"));
    let (end, content) = (64 * MIB, noise(1, 3 * MIB + 512));
    client.write(512, &content);
    let flagged = |flags, kind| Request { flags, ..Request::new(kind, 512, 512) };
    for (request, error, words) in [
        (Request::new(READ, end, 512), EINVAL, "past the end"),
        (Request::new(READ, 1, 512), EINVAL, "multiples of 512"),
        (Request::new(READ, 0, 32 * MIB + 512), EINVAL, "at most 32 MiB"),
        (flagged(DONT_FRAGMENT, READ), EINVAL, "flag"),
        (flagged(ONLY_ONE, READ), EINVAL, "flag"),
        (flagged(ONLY_ONE, WRITE), EINVAL, "flag"),
        (Request::new(WRITE, end - 512, 1024), ENOSPC, "past the end"),
        (Request::new(FLUSH, 0, 512), EINVAL, "a flush"),
        (Request::new(99, 0, 512), EINVAL, "command"),
        (Request::new(BLOCK_STATUS, 0, end + 512), EINVAL, "past the end"),
        (Request::new(BLOCK_STATUS, usize::MAX - 511, 1024), EINVAL, "past the end"),
        (Request::new(BLOCK_STATUS, 0, 100), EINVAL, "multiples of 512"),
        (Request::new(BLOCK_STATUS, 0, 0), EINVAL, "length above 0"),
        (flagged(NO_HOLE, BLOCK_STATUS), EINVAL, "flag"),
    ] {
        assert_error(&ask(&mut client, request), error, words);
    }
    assert_eq!(ask(&mut client, Request::new(READ, 0, 0)), [Chunk::Nothing]);
    assert_eq!(ask(&mut client, flagged(FUA, READ)), [Chunk::Data(512, content[..512].into())]);
    let reply = ask(&mut client, Request::new(READ, 512, content.len()));
    assert_same_bytes(&joined(&reply, 512), &content, "the read");
}

#[test]
fn extents_follow_writes_and_zeroings() {
    let scratch = Scratch::in_memory();
    let size = 200 * MIB + 1536;
    let _tercet = up(&scratch, &["--size", &size.to_string()]);
    let client = &mut connect_with_context(&scratch.path("up/nbd.sock"));
    assert_eq!(extents(client, 0, 0, size), [(64 * MIB, ZEROS)]);

    client.write(2 * CHUNK - 512, &[1; 1024]);
    let around = [(CHUNK - 512, ZEROS), (2 * CHUNK, DATA), (1024, ZEROS)];
    assert_eq!(extents(client, FUA, 512, 3 * CHUNK + 512), around);
    assert_eq!(extents(client, ONLY_ONE, 512, 3 * CHUNK + 512), around[..1]);
    assert_eq!(extents(client, ONLY_ONE, CHUNK + 512, 512), [(512, DATA)]);
    client.write(size - 512, &[2; 512]);
    assert_eq!(extents(client, 0, 199 * MIB, MIB + 1536), [(MIB, ZEROS), (1536, DATA)]);

    // The second chunk keeps its data, which the trim does not reach.
    assert_eq!(client.call(Request::new(TRIM, CHUNK, CHUNK - 512), &[]), 0);
    let zeroing = Request { flags: NO_HOLE, ..Request::new(WRITE_ZEROES, 2 * CHUNK, CHUNK) };
    assert_eq!(client.call(zeroing, &[]), 0);
    assert_eq!(extents(client, 0, CHUNK, 3 * CHUNK), [(CHUNK, DATA), (2 * CHUNK, ZEROS)]);

    // The longest reply there is, more often than a connection has room for.
    (0..257).for_each(|index| client.write(128 * MIB + 2 * index * CHUNK, &[3; 512]));
    let mut striped: Vec<_> = (0..513).map(|index| (CHUNK, [DATA, ZEROS][index % 2])).collect();
    (striped[0].0, striped[512].0) = (CHUNK - 512, 512);
    let request = Request::new(BLOCK_STATUS, 128 * MIB + 512, 70 * MIB);
    client.0.write_all(&request.encode().repeat(400)).unwrap();
    let expected = [Chunk::Extents(striped)];
    (0..400).for_each(|_| assert_eq!(chunks(client, 0), expected));
}

#[test]
fn a_read_that_fails_halfway_keeps_its_connection() {
    let mut cluster = Cluster::start(Fabric::Shm, "32MiB");
    cluster.restart_relay_with("no_quorum_timeout = '50ms'");
    let mut client = connect_with_context(&cluster.socket());
    until("a reply that begins with data", || {
        client.send(Request::new(READ, 0, 32 * MIB), &[]).unwrap();
        let mut header = [0; 8];
        recv(&client.0, &mut header, RecvFlags::PEEK).unwrap();
        if number(&header[6..]) == 1 {
            return Some(());
        }
        // An overloaded machine can cost the majority for a moment.
        chunks(&mut client, 0);
        None
    });
    cluster.replicas[0].kill();
    cluster.replicas[1].kill();
    let reply = chunks(&mut client, 0);
    let (data, error) = reply.split_at(reply.len() - 1);
    assert!(!joined(data, 0).is_empty());
    assert_error(error, EIO, "no majority");
    assert_error(&ask(&mut client, Request::new(BLOCK_STATUS, 0, 512)), EIO, "no majority");
    assert_error(&ask(&mut client, Request::new(WRITE, 512, 512)), EIO, "no majority");

    cluster.restart_replica(0);
    let served = [Chunk::Data(0, vec![0; 512])];
    until("a read", || (ask(&mut client, Request::new(READ, 0, 512)) == served).then_some(()));
}

/// The offset and length of each entry of a tool's JSON map for which `is_data` holds.
fn data_in(map: &str, offset: &str, is_data: impl Fn(&Value) -> bool) -> Vec<(usize, usize)> {
    let entries: Vec<Value> = serde_json::from_str(map).unwrap();
    let field = |entry: &Value, key: &str| entry[key].as_u64().unwrap() as usize;
    let data = entries.iter().filter(|entry| is_data(entry));
    data.map(|entry| (field(entry, offset), field(entry, "length"))).collect()
}

#[test]
fn backups_of_a_sparse_volume_read_only_its_data() {
    if !have(&["qemu-img", "nbdinfo", "nbdcopy"]) {
        return;
    }
    let (scratch, size) = (Scratch::in_memory(), 16 * GIB);
    let (mut tercet, mut client) = up(&scratch, &["--size", "16GiB"]);
    let places =
        [(0, CHUNK), (64 * MIB - CHUNK, 2 * CHUNK), (5 * GIB, 3 * MIB), (size - CHUNK, CHUNK)];
    let source = scratch.path("source");
    let file = File::create(&source).unwrap();
    for (offset, length) in places {
        let content = noise(offset as u64, length);
        client.write(offset, &content);
        file.write_all_at(&content, offset as u64).unwrap();
    }
    client.write(9 * GIB, &noise(1, MIB));
    assert_eq!(client.call(Request::new(TRIM, 9 * GIB, MIB), &[]), 0);
    // What is known of zeros must outlast the process.
    tercet.stop();
    let _tercet = up(&scratch, &[]);

    let uri = uri(&scratch.path("up/nbd.sock"));
    let map = run("nbdinfo", &["--map", "--json", &uri]);
    assert_eq!(data_in(&map, "offset", |entry| entry["type"] != ZEROS), places);
    let map = run("qemu-img", &["map", "-f", "raw", "--output=json", &uri]);
    assert_eq!(data_in(&map, "start", |entry| entry["zero"] == false), places);
    assert_eq!(data_in(&map, "start", |entry| entry["data"] == true), places);

    let bytes_read = || status(&scratch.path("up"))["cores"][0]["bytes_read"].as_u64().unwrap();
    let data_bytes = places.iter().map(|&(_, length)| length as u64).sum::<u64>();
    for (program, flags) in
        [("qemu-img", &["convert", "-f", "raw", "-O", "raw"][..]), ("nbdcopy", &[])]
    {
        let (before, copy) = (bytes_read(), scratch.path(program));
        run(program, &[flags, &[&uri, &copy]].concat());
        // nbdcopy rounds each extent out to whole requests.
        let read = bytes_read() - before;
        assert!((data_bytes..2 * data_bytes).contains(&read), "{program} read {read} bytes");
        run("qemu-img", &["compare", "-f", "raw", "-F", "raw", &source, &copy]);
        let copy = std::fs::metadata(copy).unwrap();
        assert_eq!(copy.len(), size as u64);
        assert!(copy.blocks() * 512 < 64 * MIB as u64, "{program}'s copy is not sparse");
    }
}

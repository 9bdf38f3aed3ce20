//! NVMe hosts that stall or send nonsense, and the clients beside them.

use std::io::{Read, Write};

use crate::nvme_io::counter;
use crate::support::nvme::pdu::{self, BOTH_DIGESTS};
use crate::support::nvme::{Command, Grant, IN_CAPSULE_MAX, PART, Queue, greeting, put, up};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_same_bytes, noise, until};

fn changed(mut bytes: Vec<u8>, field: std::ops::Range<usize>, value: usize) -> Vec<u8> {
    put(&mut bytes[field], value);
    bytes
}

fn write_capsule(queue: &mut Queue) -> Vec<u8> {
    queue.capsule(Command::write(0, &[0xee; 512])).1
}

/// Both halves of the data that a write has been asked for.
fn halves(queue: &mut Queue) -> [Vec<u8>; 2] {
    queue.piece_bytes = 512;
    queue.submit(Command::write(0, &[0xee; 1024]).solicited());
    let grant = queue.grant();
    queue.pieces(&grant).try_into().unwrap()
}

fn first_half(queue: &mut Queue) -> Vec<u8> {
    halves(queue)[0].clone()
}

type Nonsense = (&'static str, fn(&mut Queue) -> Vec<u8>);

const ON_ANY_QUEUE: [Nonsense; 13] = [
    ("noise", |_| noise(1, 200)),
    ("a second greeting", |_| greeting(0)),
    ("a termination", |queue| queue.frame(pdu::HOST_TERMINATION, 0, &[0; 16], &[])),
    ("a response", |queue| queue.frame(pdu::RESPONSE, 0, &[0; 16], &[])),
    ("an unknown type", |queue| changed(write_capsule(queue), 0..1, 0x20)),
    ("a short header", |queue| changed(write_capsule(queue), 2..3, 24)),
    ("a long header", |queue| changed(write_capsule(queue), 2..3, 255)),
    ("data inside the header", |queue| changed(write_capsule(queue), 3..4, 8)),
    ("a PDU shorter than its header", |queue| changed(write_capsule(queue), 4..8, 71)),
    ("a PDU of 4 GiB", |queue| changed(write_capsule(queue), 4..8, 0xffff_ffff)),
    ("a digest that was not agreed", |queue| changed(write_capsule(queue), 1..2, 1)),
    ("too much in the capsule", |queue| {
        queue.capsule(Command::write(0, &[0xee; IN_CAPSULE_MAX + 512]).with(39..40, 1)).1
    }),
    ("data that nobody asked for", |queue| {
        let (id, _) = queue.capsule(Command::write(0, &[0xee; 512]));
        queue.pieces(&Grant { id, tag: 0, bytes: 0..512 }).concat()
    }),
];

const ON_AN_IO_QUEUE: [Nonsense; 8] = [
    ("an unknown tag", |queue| changed(first_half(queue), 10..12, 0xfffe)),
    ("another command's id", |queue| changed(first_half(queue), 8..10, 0xfffe)),
    ("the second half first", |queue| halves(queue)[1].clone()),
    ("the first half twice", |queue| first_half(queue).repeat(2)),
    ("an offset that wraps", |queue| changed(first_half(queue), 12..16, 0xffff_fe00)),
    ("two lengths that differ", |queue| changed(first_half(queue), 16..20, 1024)),
    ("more than was asked for", |queue| {
        let fields = changed(first_half(queue), 16..20, 1536);
        queue.frame(pdu::HOST_DATA, pdu::LAST, &fields[8..24], &[0xee; 1536])
    }),
    ("more commands than it holds", |queue| {
        let write = Command::write(0, &[0xee; 512]).solicited();
        (0..129).flat_map(|_| queue.capsule(write.clone()).1).collect()
    }),
];

const WITH_DIGESTS: [Nonsense; 2] = [
    ("a wrong header digest", |queue| changed(write_capsule(queue), 48..49, 1)),
    ("a missing header digest", |queue| changed(write_capsule(queue), 1..2, 2)),
];

#[test]
fn a_pdu_that_cannot_be_followed_closes_that_controller_alone() {
    let scratch = Scratch::in_memory();
    let (tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let (mut neighbour, mut bystander) = host.named("bystander").attach();
    let before = tercet.descriptors();
    for (digests, cases, victims) in [
        (0, &ON_ANY_QUEUE[..], 0..3),
        (0, &ON_AN_IO_QUEUE, 1..2),
        (BOTH_DIGESTS, &WITH_DIGESTS, 0..3),
    ] {
        let host = host.with_digests(digests);
        for ((what, nonsense), victim) in
            cases.iter().flat_map(|case| victims.clone().map(move |victim| (case, victim)))
        {
            println!("{what} on queue {victim}");
            let (controller, queue) = host.attach();
            // The last has sent no Connect, and belongs to no controller.
            let mut queues = [controller.admin, queue, host.greet().unwrap()];
            let bytes = nonsense(&mut queues[victim]);
            _ = queues[victim].stream.write_all(&bytes);
            let (closed, spared) = if victim == 2 { (2..3, 1) } else { (0..2, 2) };
            queues[closed].iter_mut().for_each(Queue::assert_closed);
            queues[spared].status_of(Command::flush());
        }
    }
    tercet.await_log("a header with a wrong digest");
    neighbour.admin.call(Command::keep_alive());
    assert_same_bytes(&bystander.read(0, MIB), &vec![0; MIB], "the volume");
    until("their descriptors to close", || (tercet.descriptors() <= before).then_some(()));
}

#[test]
fn a_bad_greeting_is_not_answered_in_kind() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    for (what, field, value) in [
        ("a command", 0..1, 4),
        ("a short header", 2..3, 24),
        ("a long PDU", 4..8, 132),
        ("another version", 8..10, 1),
        ("alignment", 10..11, 3),
    ] {
        let (mut queue, mut said) = (host.dial().unwrap(), Vec::new());
        queue.send(&changed(greeting(0), field, value));
        let end = queue.stream.read_to_end(&mut said).map_err(|cause| cause.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{what}");
        assert!(said.first().is_none_or(|&kind| kind == pdu::TARGET_TERMINATION), "{what}");
    }
    assert_eq!(host.attach().1.read(0, 512), [0; 512]);
}

#[test]
fn hosts_that_stall_hold_up_no_one_and_can_go_on() {
    let scratch = Scratch::in_memory();
    let (tercet, host, mut nbd) = up(&scratch, &["--size=16MiB"]);
    let (dir, old, new) = (scratch.path("up"), noise(2, PART), noise(3, PART));
    nbd.write(0, &old);
    let before = tercet.descriptors();
    let mut controllers = Vec::new();
    let mut queues = |name: &str, count: usize| -> Vec<Queue> {
        let attach = |index| {
            let (controller, first) = host.named(format!("{name}-{index}")).attach();
            let others = [2, 3, 4].map(|id| controller.io_queue(id));
            controllers.push(controller);
            others.into_iter().chain([first])
        };
        (0..count).flat_map(attach).collect()
    };
    // Each kind alone wants more than the volume's pool.
    let mut deaf = queues("deaf", 1);
    for queue in &mut deaf {
        (0..127).for_each(|_| _ = queue.submit(Command::read(0, PART)));
        until("the data to begin", || queue.has_input().then_some(()));
    }
    let mut mute = queues("mute", 1);
    for queue in &mut mute {
        (0..127).for_each(|_| _ = queue.submit(Command::write(MIB, &new)));
    }
    let mut halting = queues("halting", 36);
    let mut rests = Vec::new();
    for queue in &mut halting {
        queue.submit(Command::write(2 * MIB, &new));
        let grant = queue.grant();
        let mut bytes = queue.pieces(&grant).concat();
        rests.push(bytes.split_off(5000));
        queue.send(&bytes);
    }

    let content = noise(4, 4 * MIB);
    let (_controller, mut bystander) = host.attach();
    bystander.write(8 * MIB, &content);
    assert_same_bytes(&nbd.read(8 * MIB, 4 * MIB), &content, "the bystander's data");
    nbd.write(12 * MIB, &content);
    assert_same_bytes(&bystander.read(12 * MIB, 4 * MIB), &content, "the NBD client's data");
    assert!(counter(&dir, "bytes_copied") > 0);

    halting[0].send(&rests[0]);
    assert_eq!(halting[0].answer().unwrap().status, 0);
    for _ in 0..127 {
        assert_same_bytes(&deaf[0].answer().unwrap().data, &old, "a late read");
        assert_eq!(mute[0].answer().unwrap().status, 0);
    }
    for offset in [MIB, 2 * MIB] {
        assert_same_bytes(&nbd.read(offset, PART), &new, "a late write");
    }
    drop((controllers, deaf, mute, halting));
    until("their descriptors to close", || (tercet.descriptors() <= before + 2).then_some(()));
}

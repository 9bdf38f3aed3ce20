//! Compare, and fused Compare and Write.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::nvme_io::counter;
use crate::support::cluster::{Cluster, Fabric};
use crate::support::nvme::code::{
    ATOMIC_UNIT_EXCEEDED, FAILED_FUSED, INVALID_FIELD, MISCOMPARE, MISSING_FUSED, OUT_OF_RANGE,
    SGL_TYPE, TRANSIENT_TRANSPORT_ERROR,
};
use crate::support::nvme::pdu::BOTH_DIGESTS;
use crate::support::nvme::{Command, PART, Queue, TRANSFER_MAX, number, serve, up};
use crate::support::process::Process;
use crate::support::scratch::Scratch;
use crate::support::{MIB, gate_or_soak, nbd, noise, until};

/// Adds one to the number in the first block. False if another host was quicker.
#[track_caller]
pub(crate) fn try_to_count(queue: &mut Queue) -> bool {
    let count = number(&queue.read(0, 512)[..8]);
    let statuses = queue.statuses_of(Command::compare_and_write(0, [count, count + 1]));
    assert!([[0, 0], [MISCOMPARE, FAILED_FUSED]].contains(&statuses), "{statuses:x?}");
    statuses == [0, 0]
}

#[test]
fn compare_finds_one_wrong_bit_in_any_part() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=2MiB"]);
    let (_controller, mut queue) = host.attach();
    let content = noise(1, TRANSFER_MAX);
    queue.write(512, &content);
    for length in [512, 4096, PART + 512, TRANSFER_MAX] {
        queue.call(Command::compare(512, &content[..length]));
        for place in [0, length / 2, length - 1] {
            let mut other = content[..length].to_vec();
            other[place] ^= 1;
            assert_eq!(queue.status_of(Command::compare(512, &other)), MISCOMPARE);
        }
    }
    assert_eq!(queue.status_of(Command::compare(2 * MIB, &[0; 512])), OUT_OF_RANGE);
    assert!(queue.read(512, TRANSFER_MAX) == content);
}

#[test]
fn a_pair_writes_only_if_it_is_whole_and_equal() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let (mut controller, mut queue) = host.with_digests(BOTH_DIGESTS).attach();
    let identity = controller.identify(1, 0);
    assert_eq!([522..524, 532..534].map(|field| number(&identity[field])), [1, 0]);
    let plain: fn(Command) -> Command = |command| command;
    let mut count = 0;
    for first in [plain, Command::solicited] {
        for second in [plain, Command::solicited, Command::fua] {
            for expected in [[0, 0], [MISCOMPARE, FAILED_FUSED]] {
                let [compare, write] = Command::compare_and_write(0, [count, count + 1]);
                assert_eq!(queue.statuses_of([first(compare), second(write)]), expected);
            }
            count += 1;
        }
    }

    let [compare, write] = Command::compare_and_write(0, [count, 99]);
    let (compare, write) = (|| compare.clone(), || write.clone());
    let long = |command: Command| command.with(48..50, 1).carrying(&[0; 1024]);
    let beyond = |command: Command| command.with(40..48, MIB / 512);
    for (what, pair, expected) in [
        ("no second", [compare(), Command::flush()], [MISSING_FUSED, 0]),
        ("no data and no second", [compare().solicited(), Command::flush()], [MISSING_FUSED, 0]),
        ("no first", [Command::flush(), write()], [0, MISSING_FUSED]),
        ("two blocks", [compare(), write().with(40..48, 1)], [INVALID_FIELD; 2]),
        ("two writes", [write().with(1..2, 0x41), write()], [INVALID_FIELD, FAILED_FUSED]),
        ("two compares", [compare(), compare().with(1..2, 0x42)], [FAILED_FUSED, INVALID_FIELD]),
        ("a reserved flag", [compare(), write().with(1..2, 0x43)], [MISSING_FUSED, INVALID_FIELD]),
        ("too long", [long(compare()), long(write())], [ATOMIC_UNIT_EXCEEDED; 2]),
        ("a long write", [compare(), long(write())], [FAILED_FUSED, ATOMIC_UNIT_EXCEEDED]),
        ("past the end", [beyond(compare()), write()], [OUT_OF_RANGE, FAILED_FUSED]),
        ("a keyed write", [compare(), write().with(39..40, 0x40)], [FAILED_FUSED, SGL_TYPE]),
    ] {
        assert_eq!(queue.statuses_of(pair), expected, "{what}");
    }
    assert_eq!(controller.admin.statuses_of([compare(), write()]), [INVALID_FIELD; 2]);

    queue.submit(compare().solicited());
    queue.submit(write());
    let grant = queue.grant();
    let mut corrupt = queue.pieces(&grant).concat();
    *corrupt.last_mut().unwrap() ^= 1;
    queue.send(&corrupt);
    assert_eq!([(); 2].map(|()| queue.answer().unwrap().status), [TRANSIENT_TRANSPORT_ERROR; 2]);
    assert_eq!(number(&queue.read(0, 512)[..8]), count);
    assert_eq!(queue.statuses_of([compare(), compare(), write()]), [MISSING_FUSED, 0, 0]);
}

#[test]
fn racing_hosts_lose_no_step_of_a_counter() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (host, steps) = (serve(&mut cluster, ""), gate_or_soak(100, 500));
    let (mut neighbour, is_done) = (cluster.client(), AtomicBool::new(false));
    let tries: usize = std::thread::scope(|scope| {
        let racers = [1, 2, 3, 4].map(|name| {
            let (controller, mut queue) = host.named(name).attach();
            scope.spawn(move || {
                let _controller = controller;
                (0..steps).map(|_| (1..).find(|_| try_to_count(&mut queue)).unwrap()).sum::<usize>()
            })
        });
        // The next sector shares the counter's checksum.
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                neighbour.write(512, &[7; 512]);
            }
        });
        let tries = racers.map(|racer| racer.join());
        is_done.store(true, Relaxed);
        tries.into_iter().map(Result::unwrap).sum()
    });
    assert!(tries > 4 * steps, "they never raced");
    assert_eq!(number(&cluster.stop_and_compare()[..8]), 4 * steps);
}

#[test]
fn no_door_gets_between_a_comparison_and_its_write() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (host, dir) = (serve(&mut cluster, ""), cluster.scratch.path("relay"));
    let ((controller, mut queue), mut client) = (host.attach(), cluster.client());
    let mut reader = controller.io_queue(2);
    let await_more = |name, before| until(name, || (counter(&dir, name) > before).then_some(()));
    for (kind, payload, last) in [(nbd::WRITE, &[7; 512][..], 7), (nbd::TRIM, &[], 0)] {
        client.write(0, &[0; 512]);
        cluster.replicas.iter().for_each(Process::freeze);
        let before = counter(&dir, "operations");
        Command::compare_and_write(0, [0, 1]).into_iter().for_each(|half| _ = queue.submit(half));
        await_more("operations", before);
        let before = counter(&dir, "completions");
        client.send(nbd::Request::new(kind, 0, 512), payload).unwrap();
        await_more("completions", before);
        cluster.replicas.iter().for_each(Process::thaw);
        assert_eq!([(); 2].map(|()| queue.answer().unwrap().status), [0, 0]);
        assert_eq!(client.reply().unwrap().1, 0);
        assert_eq!(queue.read(0, 512), [last; 512]);
    }

    // A host that has lost its queue reads to learn whether it has got the lock.
    cluster.replicas.iter().for_each(Process::freeze);
    let before = counter(&dir, "operations");
    Command::compare_and_write(0, [0, 1]).into_iter().for_each(|half| _ = queue.submit(half));
    await_more("operations", before);
    drop(queue);
    let before = counter(&dir, "nvme_commands");
    reader.submit(Command::read(0, 512));
    await_more("nvme_commands", before);
    cluster.replicas.iter().for_each(Process::thaw);
    assert_eq!(reader.answer().unwrap().data[0], 1);
}

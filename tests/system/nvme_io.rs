//! NVMe's I/O commands over TCP.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use fastrand::Rng;

use crate::support::cluster::{Cluster, FLUSHING, Fabric, await_all_current, await_all_parked};
use crate::support::nvme::code::{
    DO_NOT_RETRY, INTERNAL_ERROR, INVALID_FIELD, INVALID_NAMESPACE, INVALID_OPCODE, OUT_OF_RANGE,
    SGL_LENGTH, SGL_OFFSET, SGL_TYPE, TRANSIENT_TRANSPORT_ERROR, WRITE_FAULT,
};
use crate::support::nvme::pdu::{BOTH_DIGESTS, DATA_DIGEST};
use crate::support::nvme::{
    Command, Event, IN_CAPSULE_MAX, PART, QUEUE_COUNT, TRANSFER_MAX, property, put, serve, up,
};
use crate::support::process::status;
use crate::support::scratch::{Scratch, remove_notes};
use crate::support::{MIB, assert_same_bytes, noise, until};

pub(crate) fn counter(dir: &str, name: &str) -> usize {
    status(dir)["cores"][0][name].as_u64().unwrap() as usize
}

/// A command within `area`, which starts at `base` and is changed to match; and what it must read.
fn random_command(dice: &mut Rng, base: usize, area: &mut [u8]) -> (Command, Vec<u8>) {
    let range = |dice: &mut Rng, longest: usize| {
        let length = dice.usize(1..=longest.min(area.len()) / 512) * 512;
        (dice.usize(..=(area.len() - length) / 512) * 512, length)
    };
    let longest = dice.choice([1024, 2 * IN_CAPSULE_MAX, PART, TRANSFER_MAX]).unwrap();
    let (kind, (offset, length)) = (dice.u8(..12), range(dice, longest));
    let command = match kind {
        0 => return (Command::flush(), Vec::new()),
        1..4 => return (Command::read(base + offset, length), area[offset..][..length].into()),
        4 => {
            let ranges: Vec<_> = (0..dice.usize(1..5)).map(|_| range(dice, longest)).collect();
            ranges.iter().for_each(|&(offset, length)| area[offset..][..length].fill(0));
            let ranges: Vec<_> = ranges.iter().map(|range| (base + range.0, range.1)).collect();
            let command = Command::deallocate(&ranges);
            // Linux sends a whole page.
            let page = [&command.data[..], &[0xff; 4096][command.data.len()..]].concat();
            if dice.bool() { command.carrying(&page) } else { command }
        }
        5 => {
            let (offset, length) = range(dice, usize::MAX);
            area[offset..][..length].fill(0);
            // With FUA, deallocation, both or neither.
            let flags = dice.choice([0, 0x02, 0x40, 0x42]).unwrap();
            Command::write_zeroes(base + offset, length).with(51..52, flags)
        }
        _ => {
            dice.fill(&mut area[offset..][..length]);
            let command = Command::write(base + offset, &area[offset..][..length]);
            if kind == 6 { command.fua() } else { command }
        }
    };
    (if dice.u8(..4) == 0 { command.solicited() } else { command }, Vec::new())
}

#[test]
fn pipelined_commands_on_four_queues_match_a_model() {
    let scratch = Scratch::in_memory();
    // Commands in flight have no order, so each has an area to itself. They cut across chunks.
    let (area_bytes, areas) = ((300 << 10) + 512, 32);
    let mut model = vec![0; area_bytes * areas];
    let (mut tercet, host, mut nbd) = up(&scratch, &["--size", &model.len().to_string()]);
    let mut dice = Rng::with_seed(1);
    for digests in 0..=BOTH_DIGESTS {
        let (controller, first) = host.with_digests(digests).attach();
        let [second, third, fourth] = [2, 3, 4].map(|id| controller.io_queue(id));
        let mut queues = [first, second, third, fourth];
        queues[0].piece_bytes = 4096;
        queues[1].piece_bytes = 3004;
        for _ in 0..20 {
            let mut expected = [(); 4].map(|()| HashMap::new());
            for (index, area) in model.chunks_mut(area_bytes).enumerate() {
                let (command, data) = random_command(&mut dice, index * area_bytes, area);
                let queue = dice.usize(..4);
                expected[queue].insert(queues[queue].submit(command), data);
            }
            for (id, (queue, mut expected)) in (1..).zip(queues.iter_mut().zip(expected)) {
                while !expected.is_empty() {
                    let answer = queue.answer().unwrap();
                    assert_eq!((answer.status, answer.queue), (0, id));
                    assert_same_bytes(
                        &answer.data,
                        &expected.remove(&answer.id).unwrap(),
                        "a read",
                    );
                    assert!(!expected.is_empty() || answer.head == queue.commands_sent % 128);
                }
            }
        }
        assert_same_bytes(&queues[0].read(0, model.len()), &model, "the volume");
    }
    assert_same_bytes(&nbd.read(0, model.len()), &model, "the volume over NBD");
    await_all_current(&scratch.path("up"));
    tercet.stop();
    for index in 0..3 {
        let image = scratch.read(&format!("up/replica-{index}/vol0.img"));
        assert_same_bytes(&image, &model, "an image");
    }
}

#[test]
fn long_reads_and_writes_fill_128_queues_at_once() {
    let mut cluster = Cluster::start(Fabric::Shm, "32MiB");
    let mut controller = serve(&mut cluster, "").enable();
    let granted = controller.admin.call(Command::set_feature(QUEUE_COUNT, 0x03ff_03ff)).result;
    assert_eq!(granted, 0x007f_007f);
    let mut queues: Vec<_> = (1..=128).map(|id| controller.io_queue(id)).collect();
    // Together they want several times the pool.
    let (content, share) = (noise(8, 32 * MIB), MIB / 4);
    for (index, queue) in queues.iter_mut().enumerate() {
        queue.submit(Command::write(index * share, &content[index * share..][..share]));
    }
    queues.iter_mut().for_each(|queue| assert_eq!(queue.answer().unwrap().status, 0));
    let range = |index: usize| (index % 120 * share + 512, TRANSFER_MAX - index * 4096);
    for (index, queue) in queues.iter_mut().enumerate() {
        queue.submit(Command::read(range(index).0, range(index).1));
    }
    for (index, queue) in queues.iter_mut().enumerate().rev() {
        let (offset, length) = range(index);
        assert_same_bytes(&queue.answer().unwrap().data, &content[offset..][..length], "a read");
    }
}

#[test]
fn a_volume_rests_before_beside_and_after_idle_queues() {
    for poll in ["--poll=adaptive", "--poll=busy"] {
        let scratch = Scratch::in_memory();
        let ((_tercet, host, _nbd), dir) =
            (up(&scratch, &["--size=1MiB", poll]), scratch.path("up"));
        for round in 0..2 {
            await_all_parked(&dir);
            let (_controller, mut queue) = host.attach();
            let content = noise(round, PART);
            await_all_parked(&dir);
            queue.write(0, &content);
            await_all_parked(&dir);
            assert_same_bytes(&queue.read(0, content.len()), &content, "the volume");
        }
    }
}

#[test]
fn a_full_queue_of_writes_may_send_its_data_in_any_order() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, mut nbd) = up(&scratch, &["--size=16MiB"]);
    // As much as the whole pool.
    let (content, mut dice) = (noise(2, 16 * MIB), Rng::with_seed(2));
    let (_controller, mut queue) = host.with_digests(BOTH_DIGESTS).attach();
    queue.piece_bytes = 20_004;
    let (long, short) = content.split_at(4 * TRANSFER_MAX);
    let mut offset = 0;
    for data in long.chunks(TRANSFER_MAX).chain(short.chunks(100 << 10)) {
        queue.submit(Command::write(offset, data));
        offset += data.len();
    }
    let (mut transfers, mut unanswered) = (Vec::<std::vec::IntoIter<_>>::new(), 127);
    while unanswered > 0 {
        if transfers.is_empty() || queue.has_input() {
            match queue.event().unwrap() {
                Event::Grant(grant) => transfers.push(queue.pieces(&grant).into_iter()),
                Event::Answer(answer) => {
                    assert_eq!(answer.status, 0);
                    unanswered -= 1;
                }
            }
            continue;
        }
        let index = dice.usize(..transfers.len());
        let piece: Vec<u8> = transfers[index].next().unwrap();
        let cut = dice.choice([1, 8, 25, 28, 5000, piece.len() - 2]).unwrap().min(piece.len());
        [&piece[..cut], &piece[cut..]].into_iter().for_each(|part| queue.send(part));
        transfers.retain(|transfer| transfer.len() > 0);
    }
    assert_same_bytes(&nbd.read(0, content.len()), &content, "the volume");
}

#[test]
fn a_capsule_may_arrive_a_byte_at_a_time() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, mut nbd) = up(&scratch, &["--size=1MiB"]);
    let (_controller, mut queue) = host.with_digests(BOTH_DIGESTS).attach();
    let (_, capsule) = queue.capsule(Command::write(512, &noise(3, 512)));
    for byte in capsule {
        // The core has had a turn since the last byte.
        assert_eq!(nbd.read(512, 512), [0; 512]);
        queue.send(&[byte]);
    }
    assert_eq!(queue.answer().unwrap().status, 0);
    assert_eq!(nbd.read(512, 512), noise(3, 512));
}

#[test]
fn the_largest_zeroings_work_and_deallocation_frees_space() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=8GiB"]);
    let (_controller, mut queue) = host.attach();
    let (ones, edge) = ([1; 1024], [[0; 512], [1; 512]].concat());
    queue.write(32 * MIB - 512, &ones);
    queue.call(Command::write_zeroes(0, 32 * MIB).with(51..52, 0x02));
    assert_eq!(queue.read(32 * MIB - 512, 1024), edge);

    queue.write(0, &[1; 256 * 1024]);
    let ranges: Vec<_> = (0..256).map(|index| (index * 1024, 512)).collect();
    queue.call(Command::deallocate(&ranges));
    assert_same_bytes(&queue.read(0, 256 * 1024), &edge.repeat(256), "256 ranges");

    queue.write(5 << 30, &noise(4, 4 * MIB));
    queue.write((6 << 30) - 512, &ones);
    queue.call(Command::deallocate(&[(0, 6 << 30)]));
    assert_eq!(queue.read((6 << 30) - 512, 1024), edge);
    until("the space to be free", || {
        let image = std::fs::metadata(scratch.path("up/replica-0/vol0.img")).unwrap();
        (image.blocks() * 512 < MIB as u64).then_some(())
    });
}

#[test]
fn a_bad_command_gets_its_status_and_changes_nothing() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, mut nbd) = up(&scratch, &["--size=2MiB"]);
    const END: usize = 2 * MIB;
    let content = noise(5, END);
    nbd.write(0, &content);
    let (_controller, mut queue) = host.with_digests(BOTH_DIGESTS).attach();
    let write = |offset, length| Command::write(offset, &vec![0xee; length]);
    let mut wrapping = Command::deallocate(&[(0, 1024)]);
    put(&mut wrapping.data[8..], usize::MAX);
    let cases = [
        ("a read past the end", Command::read(END, 512), OUT_OF_RANGE),
        ("a write across the end", write(END - 512, 1024), OUT_OF_RANGE),
        ("a large one", write(MIB + 512, TRANSFER_MAX), OUT_OF_RANGE),
        ("a block number that wraps", write(0, 1024).with(40..48, usize::MAX), OUT_OF_RANGE),
        ("an offset that wraps", write(0, 512).with(40..48, 1 << 55), OUT_OF_RANGE),
        ("zeros across the end", Command::write_zeroes(END - 512, 1024), OUT_OF_RANGE),
        ("a bad second range", Command::deallocate(&[(0, 512), (END, 512)]), OUT_OF_RANGE),
        ("a range that wraps", wrapping, OUT_OF_RANGE),
        ("a range of no blocks", Command::deallocate(&[(512, 0)]), 0),
        ("a mere hint", Command::deallocate(&[(0, 512)]).with(44..48, 3), 0),
        ("missing ranges", Command::deallocate(&[(0, 512)]).with(40..44, 1), SGL_LENGTH),
        ("too long a list", Command::deallocate(&[(0, 512)]).transfer(PART + 4), INVALID_FIELD),
        ("too long a read", Command::read(0, TRANSFER_MAX + 512), INVALID_FIELD),
        ("too long a write", write(0, TRANSFER_MAX + 512), INVALID_FIELD),
        ("a fused write", write(0, 512).with(1..2, 0x41), INVALID_FIELD),
        ("namespace 0", write(0, 512).namespace(0), INVALID_NAMESPACE),
        ("namespace 2", Command::read(0, 512).namespace(2), INVALID_NAMESPACE),
        ("all namespaces", write(0, 512).namespace(0xffff_ffff), INVALID_NAMESPACE),
        ("a flush of namespace 2", Command::flush().namespace(2), INVALID_NAMESPACE),
        ("Write Uncorrectable", Command::write_zeroes(0, 512).with(0..1, 0x04), INVALID_OPCODE),
        ("Keep Alive", Command::keep_alive().namespace(1), INVALID_OPCODE),
        ("a short buffer", Command::read(0, 1024).transfer(512), SGL_LENGTH),
        ("too little data", write(0, 512).with(48..50, 1), SGL_LENGTH),
        ("too little outside", write(0, 512).with(48..50, 1).solicited(), SGL_LENGTH),
        ("less than its SGL", write(0, 512).with(48..50, 1).with(32..36, 1024), SGL_LENGTH),
        ("an offset in the capsule", write(0, 512).with(24..32, 512), SGL_OFFSET),
        ("a keyed write", write(0, 512).with(39..40, 0x40), SGL_TYPE),
        ("a read into the capsule", Command::read(0, 512).with(39..40, 0x01), SGL_TYPE),
    ];
    let (count, errors) = (cases.len(), cases.iter().filter(|case| case.2 != 0).count());
    for (what, command, status) in cases {
        assert_eq!(queue.status_of(command), status, "{what}");
    }
    assert_same_bytes(&queue.read(0, END), &content, "the volume");
    let dir = scratch.path("up");
    assert_eq!(counter(&dir, "nvme_errors"), errors);
    assert!(counter(&dir, "nvme_commands") >= count + END / TRANSFER_MAX);
    assert_ne!(
        queue.status_of(Command::set_property(property::CONFIGURATION, 0)) & DO_NOT_RETRY,
        0
    );
    queue.call(Command::flush());
}

#[test]
fn data_with_a_wrong_digest_is_not_written() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let (content, other) = (noise(6, PART), noise(7, PART));
    let spoil = |pdu: &mut Vec<u8>| *pdu.iter_mut().nth_back(10).unwrap() ^= 1;
    for digests in [DATA_DIGEST, BOTH_DIGESTS] {
        let host = host.with_digests(digests);
        let (_controller, mut queue) = host.attach();
        queue.write(0, &content);
        queue.piece_bytes = PART / 4;
        for command in [Command::write(0, &other[..4096]), Command::deallocate(&[(0, 4096)])] {
            let (_, mut capsule) = queue.capsule(command);
            spoil(&mut capsule);
            queue.send(&capsule);
            assert_eq!(queue.answer().unwrap().status, TRANSIENT_TRANSPORT_ERROR);
        }
        for index in 0..4 {
            queue.submit(Command::write(0, &other));
            let grant = queue.grant();
            let mut pieces = queue.pieces(&grant);
            spoil(&mut pieces[index]);
            queue.send(&pieces.concat());
            assert_eq!(queue.answer().unwrap().status, TRANSIENT_TRANSPORT_ERROR);
        }
        let mut fresh = host.greet().unwrap();
        let (_, mut capsule) = fresh.capsule(host.admin_connect());
        spoil(&mut capsule);
        fresh.send(&capsule);
        assert_eq!(fresh.answer().unwrap().status, TRANSIENT_TRANSPORT_ERROR);

        assert_same_bytes(&queue.read(0, PART), &content, "the old data");
        // A long write keeps the parts before the damaged one, and the rest is never asked for.
        queue.submit(Command::write(0, &other.repeat(8)));
        for is_spoilt in [false, true] {
            let grant = queue.grant();
            let mut pieces = queue.pieces(&grant);
            is_spoilt.then(|| spoil(&mut pieces[1]));
            queue.send(&pieces.concat());
        }
        let Event::Answer(answer) = queue.event().unwrap() else { panic!("another R2T") };
        assert_eq!(answer.status, TRANSIENT_TRANSPORT_ERROR);
        let expected = [&other[..], &[0; 7 * PART]].concat();
        assert_same_bytes(&queue.read(0, TRANSFER_MAX), &expected, "the new data");
    }
}

#[test]
fn without_a_majority_commands_fail_in_time_and_the_admin_queue_answers() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let host = serve(&mut cluster, "no_quorum_timeout = '200ms'");
    let (mut controller, mut queue) = host.attach();
    cluster.replicas[..2].iter_mut().for_each(|replica| replica.kill());
    cluster.await_state("no-quorum");
    let zeros = Command::deallocate(&[(0, 512), (4096, 512)]);
    let short = [Command::read(0, 512), Command::write(0, &[1; 512]), zeros, Command::flush()];
    let long = [Command::read(0, MIB), Command::write(0, &vec![1; MIB])];
    for command in short.into_iter().chain(long) {
        assert_eq!(queue.status_of(command) & !DO_NOT_RETRY, INTERNAL_ERROR);
        controller.admin.call(Command::keep_alive());
    }
    (0..2).for_each(|index| cluster.restart_replica(index));
    until("a write", || (queue.status_of(Command::write(0, &[2; 512])) == 0).then_some(()));
    assert_eq!(queue.read(0, MIB)[..512], [2; 512]);
}

#[test]
fn only_writes_that_nothing_made_durable_are_reported_lost() {
    let mut cluster = Cluster::flushing("1MiB");
    let host = serve(&mut cluster, "durability = 'flush'");
    let write = || Command::write(0, &[1; 512]);
    let mut lose_power = || {
        cluster.replicas.iter_mut().for_each(|replica| replica.kill());
        cluster.await_state("no-quorum");
        remove_notes(cluster.scratch.path("").as_ref());
        (0..3).for_each(|index| cluster.restart_replica(index));
        cluster.await_all_current();
    };
    for way in ["a flush", "FUA", "a shutdown"] {
        let (mut controller, mut queue) = host.attach();
        queue.call(if way == "FUA" { write().fua() } else { write() });
        match way {
            "a flush" => _ = queue.call(Command::flush()),
            "a shutdown" => controller.configure(property::SHUT_DOWN, 0b1001),
            _ => {}
        }
        lose_power();
        assert_eq!(host.attach().1.status_of(Command::flush()), 0, "after {way}");
    }
    let (_controller, mut stayer) = host.named("stayer").attach();
    let (controller, mut queue) = host.attach();
    queue.call(write());
    drop((controller, queue));
    lose_power();
    // As far as the relay can tell, this answer is lost with its connection.
    assert_eq!(host.attach().1.status_of(Command::flush()), WRITE_FAULT);
    let (_controller, returner) = host.attach();
    for queue in [&mut stayer, &mut { returner }] {
        assert_eq!(queue.status_of(Command::flush()), WRITE_FAULT);
        // More than a queue's depth.
        (0..130).for_each(|_| _ = queue.call(Command::flush()));
    }
    host.attach().1.call(Command::flush());
    host.named("newcomer").attach().1.call(Command::flush());
}

#[test]
fn only_a_volume_that_needs_flushes_has_a_volatile_cache() {
    const WRITE_CACHE: usize = 6;
    for (flags, has_cache) in [(&[][..], false), (&[FLUSHING], true)] {
        let scratch = Scratch::in_memory();
        let (_up, host, _) = up(&scratch, &[&["--size=1MiB"], flags].concat());
        let (mut controller, mut queue) = host.attach();
        assert_eq!(controller.identify(1, 0)[525] & 1 == 1, has_cache);
        let status = controller.admin.status_of(Command::get_feature(WRITE_CACHE));
        assert_eq!(status, if has_cache { 0 } else { INVALID_FIELD });
        queue.call(Command::flush());
    }
}

#[test]
fn the_log_warns_of_a_host_that_never_flushes_a_volatile_cache() {
    let scratch = Scratch::in_memory();
    let (relay, host, _) = up(&scratch, &["--size=1MiB", "--replicas=1", FLUSHING]);
    let ((_controller, mut queue), data) = (host.attach(), vec![1; PART]);
    (0..256 * MIB / PART).for_each(|_| queue.write(0, &data));
    relay.await_log("sent no flush");
}

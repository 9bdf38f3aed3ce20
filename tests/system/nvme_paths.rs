//! A host with several paths to one relay, whose old writes must never land after its new ones.

use std::io::Write;

use crate::nvme_access::assert_ended;
use crate::nvme_io::counter;
use crate::support::cluster::{Cluster, Fabric};
use crate::support::nvme::property::ENABLED;
use crate::support::nvme::{Command, OPTIMIZED, PART, QUEUE_COUNT, serve, up};
use crate::support::process::Process;
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_same_bytes, until};

const NON_OPTIMIZED: u8 = 2;
const PATH_INACCESSIBLE: u16 = 0x302;
pub(crate) const ANA_NOTICE: usize = 0x000c_0302;

#[test]
fn a_second_path_is_non_optimized_until_the_first_ends() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let (mut other_host, mut other_hosts_queue) = host.named("stranger").attach();
    let (mut first, mut first_queue) = host.attach();
    let (mut second, mut second_queue) = host.via(2).attach();
    let states = [&mut other_host, &mut first, &mut second].map(|path| path.ana_state());
    assert_eq!(states, [OPTIMIZED, OPTIMIZED, NON_OPTIMIZED]);
    second.listen();
    // A read ends nothing, and neither does a write on the optimized path.
    for byte in [1, 2] {
        first_queue.write(0, &[byte; 512]);
        assert_eq!(second_queue.read(0, 512), [byte; 512]);
    }
    drop(first);
    assert_eq!(second.notice(), ANA_NOTICE);
    assert_eq!(second.ana_state(), OPTIMIZED);

    let changes = [
        Command::write(0, &[0; 512]),
        Command::write_zeroes(0, 512),
        Command::deallocate(&[(0, 512)]),
    ];
    let mut superseded = Vec::new();
    for (source, change) in (3..).zip(changes) {
        let (mut next, mut next_queue) = host.via(source).attach();
        assert_eq!(next.ana_state(), NON_OPTIMIZED);
        second_queue.write(0, &[3; 512]);
        next.listen();
        next_queue.call(change);
        superseded.push((second, second_queue));
        assert_eq!(next.notice(), ANA_NOTICE);
        assert_eq!(next.ana_state(), OPTIMIZED);
        assert_eq!(other_hosts_queue.read(0, 512), [0; 512]);
        (second, second_queue) = (next, next_queue);
    }
    superseded.into_iter().for_each(assert_ended);
}

#[test]
fn a_promoted_path_ends_the_spare_that_the_host_may_have_tried_meanwhile() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let [first, (mut second, mut queue), (_third, mut tried)] =
        [2, 3, 4].map(|source| host.via(source).attach());
    second.listen();
    drop(first);
    assert_eq!((second.notice(), second.ana_state()), (ANA_NOTICE, OPTIMIZED));
    queue.write(0, &[1; 512]);
    tried.assert_closed();
}

#[test]
fn an_ended_controllers_writes_never_land_after_newer_ones() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let host = serve(&mut cluster, "");
    let dir = cluster.scratch.path("relay");
    let mut expected = Vec::new();
    for (round, ending) in (1..).zip(["a new Connect", "another path", "a reset", "a close"]) {
        let (mut old, mut slow) = host.attach();
        let [mut writing, mut trimming] = [2, 3].map(|id| old.io_queue(id));
        let spare = (ending == "another path").then(|| host.via(2).attach());
        slow.submit(Command::write(0, &[0xee; PART]));
        let grant = slow.grant();
        let mut bytes = slow.pieces(&grant).concat();
        let last_byte = bytes.pop().unwrap();
        slow.send(&bytes);

        // The replicas have some of these, and the others wait in the relay or its sockets.
        cluster.replicas.iter().for_each(Process::freeze);
        let operations = counter(&dir, "operations");
        for index in 0..127 {
            writing.submit(Command::write(index * 1024, &[0xee; 1024]));
        }
        let ranges: Vec<_> = (0..256).rev().map(|index| (index * 512, 512)).collect();
        (0..8).for_each(|_| _ = trimming.submit(Command::deallocate(&ranges)));
        until("the relay to begin", || (counter(&dir, "operations") > operations).then_some(()));

        let (new, mut queue) = match ending {
            "another path" => spare.unwrap(),
            "a reset" => {
                old.configure(0, 0);
                old.configure(ENABLED, 1);
                old.admin.call(Command::set_feature(QUEUE_COUNT, 0));
                let queue = old.io_queue(1);
                (old, queue)
            }
            "a close" => {
                drop(old);
                host.via(3).attach()
            }
            _ => host.attach(),
        };
        expected = vec![round; PART];
        for (index, data) in expected.chunks(4096).enumerate() {
            queue.submit(Command::write(index * 4096, data));
        }
        cluster.replicas.iter().for_each(Process::thaw);
        (0..32).for_each(|_| assert_eq!(queue.answer().unwrap().status, 0, "{ending}"));
        _ = slow.stream.write_all(&[last_byte]);
        for answer in slow.await_close() {
            assert_eq!((ending, answer.status), ("another path", PATH_INACCESSIBLE));
        }
        writing.await_close();
        trimming.await_close();
        queue.call(Command::flush());
        assert_same_bytes(&queue.read(0, PART), &expected, ending);
        drop(new);
        queue.assert_closed();
    }
    cluster.await_all_current();
    expected.resize(MIB, 0);
    assert_same_bytes(&cluster.stop_and_compare(), &expected, "the images");
}

//! NVMe reservations, by the specification's rules and at the other doors.

use std::io::Write;

use serde_json::{Value, json};
use tercet_client::Error;

use crate::clones::{open, volume_in};
use crate::nvme_io::counter;
use crate::support::cluster::{Cluster, Fabric};
use crate::support::nvme::code::{
    CONFLICT, DO_NOT_RETRY, INTERNAL_ERROR, INVALID_FIELD, INVALID_NAMESPACE, OUT_OF_SEQUENCE,
    SGL_LENGTH, WRITE_PROTECTED,
};
use crate::support::nvme::reservation::*;
use crate::support::nvme::{Command, Controller, Host, LISTEN, PART, Queue, number, serve, up};
use crate::support::process::{Process, command_in, error_code};
use crate::support::scratch::Scratch;
use crate::support::{assert_contains, native, nbd, until};

const NOTIFICATION_EVENT: usize = 0x0080_0006;
const MASK: usize = 0x82;
const PERSISTENCE: usize = 0x83;
const REGISTRATION_PREEMPTED: u8 = 1;
const RELEASED: u8 = 2;
const RESERVATION_PREEMPTED: u8 = 3;

/// Its Host Identifier is `id`.
pub(crate) fn attach(host: &Host, id: usize) -> (Controller, Queue) {
    Host { id: Some(id), ..host.named(id) }.attach()
}

#[derive(Debug, PartialEq)]
pub(crate) struct Report {
    pub generation: usize,
    pub kind: usize,
    /// Each is a Host Identifier, a key, and whether that host is a holder.
    pub registrants: Vec<(usize, usize, bool)>,
}

#[track_caller]
pub(crate) fn report(queue: &mut Queue) -> Report {
    let data = queue.call(Command::report(16 << 10)).data;
    let entry = |entry: &[u8]| (number(&entry[16..24]), number(&entry[8..16]), entry[2] == 1);
    let registrants = data[64..].chunks(64).take(number(&data[5..7])).map(entry).collect();
    Report { generation: number(&data[..4]), kind: data[4].into(), registrants }
}

/// Reads the log until it is empty.
fn notifications(controller: &mut Controller) -> Vec<u8> {
    std::iter::from_fn(|| Some(controller.log(0x80, 64)[8]).filter(|&kind| kind != 0)).collect()
}

#[test]
fn each_type_admits_its_own_readers_and_writers() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let mut hosts = [1, 2, 3].map(|id| attach(&host, id));
    assert_eq!(hosts[0].0.identify(0, 1)[31], 0xff);
    hosts[0].1.call(Command::register(REGISTER, [0, 0xa]));
    hosts[1].1.call(Command::register(REGISTER, [0, 0xb]));
    // For the holder, another registrant and a stranger: whether it may read, and write.
    let (both, reads, neither) = ([true, true], [true, false], [false, false]);
    for (kind, rights) in (1..).zip([
        [both, reads, reads],
        [both, neither, neither],
        [both, both, reads],
        [both, both, neither],
        [both, both, reads],
        [both, both, neither],
    ]) {
        hosts[0].1.call(Command::acquire(ACQUIRE, kind, [0xa, 0]));
        let registrants = vec![(1, 0xa, true), (2, 0xb, kind >= 5)];
        for ((_, queue), [may_read, may_write]) in hosts.iter_mut().zip(rights) {
            let expected = Report { generation: 2, kind, registrants: registrants.clone() };
            assert_eq!(report(queue), expected);
            for (command, is_allowed) in [
                (Command::read(0, 2 * PART), may_read),
                (Command::compare(0, &[0; 512]), may_read),
                (Command::write(0, &[0; 512]), may_write),
                (Command::write(0, &[0; 2 * PART]), may_write),
                (Command::write_zeroes(0, 512), may_write),
                (Command::deallocate(&[(0, 512)]), may_write),
                (Command::flush(), may_write),
            ] {
                let (opcode, expected) = (command.entry[0], if is_allowed { 0 } else { CONFLICT });
                assert_eq!(queue.status_of(command), expected, "{opcode} under type {kind}");
            }
            let [compared, _] = queue.statuses_of(Command::compare_and_write(0, [0, 0]));
            assert_eq!(compared, if may_write { 0 } else { CONFLICT });
        }
        hosts[0].1.call(Command::release(RELEASE, kind, 0xa));
        let told = hosts.each_mut().map(|(controller, _)| notifications(controller));
        assert_eq!(told, [vec![], vec![RELEASED; usize::from(kind > 2)], vec![]]);
        hosts[2].1.write(0, &[0; 512]);
    }
}

#[test]
fn registrations_preemptions_and_releases_follow_the_specification() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let mut hosts = [1, 2, 3].map(|id| attach(&host, id));
    let (register, acquire, release) = (Command::register, Command::acquire, Command::release);
    // Who sends what, and its status. Then the type, the keys with a star for each holder, and what
    // each host is told.
    let mut generation = 0;
    for (sender, command, status, expected) in [
        (0, acquire(ACQUIRE, 1, [1, 0]), CONFLICT, "0 [] ,,"),
        (0, register(UNREGISTER | IGNORE_KEY, [0, 0]), CONFLICT, "0 [] ,,"),
        (0, register(REPLACE, [1, 2]), CONFLICT, "0 [] ,,"),
        (0, register(REGISTER, [0, 0]), INVALID_FIELD, "0 [] ,,"),
        (0, register(REGISTER, [0, 9]), 0, "0 [9] ,,"),
        (0, register(REGISTER, [0, 9]), 0, "0 [9] ,,"),
        (0, register(REGISTER, [9, 1]), CONFLICT, "0 [9] ,,"),
        (0, register(REPLACE, [8, 1]), CONFLICT, "0 [9] ,,"),
        (0, register(REPLACE, [9, 1]), 0, "0 [1] ,,"),
        (1, register(REPLACE | IGNORE_KEY, [0, 2]), 0, "0 [1 2] ,,"),
        (2, register(REGISTER, [0, 3]), 0, "0 [1 2 3] ,,"),
        (0, acquire(PREEMPT, 1, [1, 3]), 0, "0 [1 2] ,,1"),
        (2, register(REGISTER, [0, 3]), 0, "0 [1 2 3] ,,"),
        (0, acquire(ACQUIRE, 1, [2, 0]), CONFLICT, "0 [1 2 3] ,,"),
        (0, acquire(ACQUIRE, 1, [1, 0]), 0, "1 [1* 2 3] ,,"),
        (0, acquire(ACQUIRE, 1, [1, 0]), 0, "1 [1* 2 3] ,,"),
        (0, acquire(ACQUIRE, 2, [1, 0]), CONFLICT, "1 [1* 2 3] ,,"),
        (1, acquire(ACQUIRE, 1, [2, 0]), CONFLICT, "1 [1* 2 3] ,,"),
        (1, release(RELEASE, 1, 2), 0, "1 [1* 2 3] ,,"),
        (0, release(RELEASE, 2, 1), INVALID_FIELD, "1 [1* 2 3] ,,"),
        (0, release(RELEASE, 1, 2), CONFLICT, "1 [1* 2 3] ,,"),
        (1, acquire(PREEMPT, 1, [2, 0]), INVALID_FIELD, "1 [1* 2 3] ,,"),
        (1, acquire(PREEMPT, 1, [2, 7]), CONFLICT, "1 [1* 2 3] ,,"),
        (1, acquire(PREEMPT_AND_ABORT, 1, [2, 1]), 0, "1 [2* 3] 1,,"),
        (0, acquire(PREEMPT, 1, [1, 2]), CONFLICT, "1 [2* 3] ,,"),
        // The holder preempts itself to change the type.
        (1, acquire(PREEMPT, 3, [2, 2]), 0, "3 [2* 3] ,,2"),
        (1, register(REPLACE, [2, 4]), 0, "3 [4* 3] ,,"),
        (0, register(REGISTER, [0, 3]), 0, "3 [4* 3 3] ,,"),
        (1, acquire(PREEMPT, 1, [4, 3]), 0, "3 [4*] 1,,1"),
        (2, register(REGISTER, [0, 3]), 0, "3 [4* 3] ,,"),
        (1, register(UNREGISTER, [3, 0]), CONFLICT, "3 [4* 3] ,,"),
        (1, register(UNREGISTER, [4, 0]), 0, "0 [3] ,,2"),
        (2, acquire(ACQUIRE, 5, [3, 0]), 0, "5 [3*] ,,"),
        (0, register(REGISTER, [0, 1]), 0, "5 [3* 1*] ,,"),
        (0, acquire(ACQUIRE, 5, [1, 0]), 0, "5 [3* 1*] ,,"),
        // Linux's way to unregister.
        (2, register(REPLACE, [3, 0]), 0, "5 [1*] ,,"),
        (0, register(UNREGISTER, [1, 0]), 0, "0 [] ,,"),
        (0, register(REGISTER, [0, 1]), 0, "0 [1] ,,"),
        (1, register(REGISTER, [0, 2]), 0, "0 [1 2] ,,"),
        (2, register(REGISTER, [0, 3]), 0, "0 [1 2 3] ,,"),
        (0, acquire(ACQUIRE, 6, [1, 0]), 0, "6 [1* 2* 3*] ,,"),
        (1, acquire(PREEMPT, 2, [2, 1]), 0, "6 [2* 3*] 1,,"),
        (1, acquire(PREEMPT, 2, [2, 0]), 0, "2 [2*] ,,1"),
        (0, release(CLEAR, 0, 1), CONFLICT, "2 [2*] ,,"),
        (0, register(REGISTER, [0, 1]), 0, "2 [2* 1] ,,"),
        (0, release(CLEAR, 0, 1), 0, "0 [] ,3,"),
    ] {
        let is_counted = command.entry[0] == 0x0d || command.entry[40] != 0;
        generation += usize::from(is_counted && status == 0);
        assert_eq!(hosts[sender].1.status_of(command), status, "before {expected}");
        let found = report(&mut hosts[2].1);
        let key =
            |&(_, key, holds): &(_, usize, bool)| format!("{key}{}", "*".repeat(holds.into()));
        let keys = Vec::from_iter(found.registrants.iter().map(key)).join(" ");
        let told = hosts.each_mut().map(|(controller, _)| {
            notifications(controller).iter().map(u8::to_string).collect::<String>()
        });
        assert_eq!(format!("{} [{keys}] {}", found.kind, told.join(",")), expected);
        assert_eq!(found.generation, generation, "at {expected}");
    }
}

#[test]
fn malformed_commands_and_hosts_that_may_not_reserve_change_nothing() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let (_controller, mut queue) = attach(&host, 1);
    let register = || Command::register(REGISTER, [0, 1]);
    queue.call(register().solicited());
    for (what, command, status) in [
        ("an unknown registration", Command::register(3, [1, 1]), INVALID_FIELD),
        ("an unknown acquisition", Command::acquire(3, 1, [1, 1]), INVALID_FIELD),
        ("an unknown release", Command::release(2, 1, 1), INVALID_FIELD),
        ("type 0", Command::acquire(ACQUIRE, 0, [1, 0]), INVALID_FIELD),
        ("type 7", Command::acquire(ACQUIRE, 7, [1, 0]), INVALID_FIELD),
        ("an Acquire without its key", Command::acquire(IGNORE_KEY, 1, [0, 0]), INVALID_FIELD),
        ("a Clear without its key", Command::release(CLEAR | IGNORE_KEY, 0, 0), INVALID_FIELD),
        ("a reserved persistence", register().with(43..44, 0x40), INVALID_FIELD),
        ("one key", register().carrying(&[1; 8]), SGL_LENGTH),
        ("all namespaces", register().namespace(0xffff_ffff), INVALID_NAMESPACE),
        ("a short report", Command::report(64).transfer(32), SGL_LENGTH),
        ("too long a report", Command::report(PART + 4), INVALID_FIELD),
        ("64-bit identifiers", Command::report(64).with(44..48, 0), DO_NOT_RETRY | 0x18),
    ] {
        assert_eq!(queue.status_of(command), status, "{what}");
    }
    assert_eq!(attach(&host, 0).1.status_of(register()), OUT_OF_SEQUENCE);
    assert_eq!(queue.call(Command::report(4)).data, [1, 0, 0, 0]);

    for id in 2..=128 {
        attach(&host, id).1.call(register());
    }
    assert_eq!(attach(&host, 129).1.status_of(register()), INTERNAL_ERROR | DO_NOT_RETRY);
    command_in(&scratch.path("up"), "volume set --read-only").succeeds();
    let (mut reader, mut queue) = attach(&host, 1);
    assert_eq!(queue.status_of(Command::acquire(ACQUIRE, 2, [1, 0])), WRITE_PROTECTED);
    let persist = Command::set_feature(PERSISTENCE, 1).namespace(1);
    assert_eq!(reader.admin.status_of(persist), WRITE_PROTECTED);
    let registrants = (1..=128).map(|id| (id, 1, false)).collect();
    assert_eq!(report(&mut queue), Report { generation: 128, kind: 0, registrants });
}

#[test]
fn notifications_come_as_events_unless_they_are_masked() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let [(mut own, mut queue), (mut other, mut others_queue)] = [1, 2].map(|id| attach(&host, id));
    queue.call(Command::register(REGISTER, [0, 1]));
    let mut be_preempted = || {
        others_queue.call(Command::register(REGISTER, [0, 2]));
        queue.call(Command::acquire(PREEMPT, 1, [1, 2]));
    };
    // This event needs no enabling.
    other.admin.submit(Command::event_request());
    (0..70).for_each(|_| be_preempted());
    assert_eq!(other.notice(), NOTIFICATION_EVENT);
    let page = other.log(0x80, 64);
    let fields = [0..8, 8..9, 9..10, 12..16].map(|field| number(&page[field]));
    assert_eq!(fields, [1, REGISTRATION_PREEMPTED.into(), 63, 1]);
    assert_eq!(other.admin.call(Command::event_request()).result, NOTIFICATION_EVENT);
    // A read takes one, however long it is.
    let lengths = [2 * PART].into_iter().chain([64; 63]);
    let counts = Vec::from_iter(lengths.map(|length| number(&other.log(0x80, length)[..8])));
    assert_eq!(counts, Vec::from_iter((2..64).chain([70, 0])));

    other.admin.call(Command::set_feature(MASK, 1 << REGISTRATION_PREEMPTED).namespace(1));
    assert_eq!(other.admin.call(Command::get_feature(MASK).namespace(1)).result, 0b10);
    assert_eq!(other.admin.status_of(Command::get_feature(MASK)), INVALID_NAMESPACE);
    be_preempted();
    others_queue.call(Command::register(REGISTER, [0, 2]));
    queue.call(Command::release(CLEAR, 0, 1));
    assert_eq!(notifications(&mut other), [RESERVATION_PREEMPTED]);

    let persistence = || Command::get_feature(PERSISTENCE).namespace(1);
    for (change, expected) in [(0, 0), (0xc0, 1), (0, 1), (0x80, 0)] {
        queue.call(Command::register(REGISTER, [0, 1]).with(43..44, change));
        assert_eq!(other.admin.call(persistence()).result, expected);
    }
    own.admin.call(Command::set_feature(PERSISTENCE, 1).namespace(1));
    assert_eq!(others_queue.call(Command::report(64)).data[9], 1);
}

#[test]
fn no_write_that_waited_for_its_data_lands_after_a_preemption() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let [(_own, mut queue), (victim, mut slow)] = [1, 2].map(|id| attach(&host, id));
    let [mut fused, mut other] = [2, 3].map(|id| victim.io_queue(id));
    queue.call(Command::register(REGISTER, [0, 1]));
    queue.call(Command::acquire(ACQUIRE, 3, [1, 0]));
    slow.call(Command::register(REGISTER, [0, 2]));
    slow.submit(Command::write(0, &[0xee; 2 * PART]));
    let [compare, write] = Command::compare_and_write(0, [0, 0xee]);
    [compare, write.solicited()].into_iter().for_each(|command| _ = fused.submit(command));
    let grants = [slow.grant(), fused.grant()];

    queue.call(Command::acquire(PREEMPT, 3, [1, 2]));
    // As a registrant it may write again, but not what it began before.
    other.call(Command::register(REGISTER, [0, 2]));
    for (waiting, grant) in [&mut slow, &mut fused].into_iter().zip(grants) {
        waiting.stream.write_all(&waiting.pieces(&grant).concat()).unwrap();
        assert_eq!(waiting.answer().unwrap().status, CONFLICT);
    }
    assert_eq!(queue.read(0, 2 * PART), [0; 2 * PART]);
    slow.write(0, &[1; 512]);
}

#[test]
fn a_command_is_answered_only_with_a_majority_and_a_successor_enforces_it() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (host, dir) = (serve(&mut cluster, ""), cluster.scratch.path("relay"));
    let [(_own, mut queue), (_victim, mut victim)] = [1, 2].map(|id| attach(&host, id));
    queue.call(Command::register(REGISTER, [0, 1]));
    victim.call(Command::register(REGISTER, [0, 2]));
    victim.call(Command::acquire(ACQUIRE, 1, [2, 0]));

    cluster.replicas[1..].iter().for_each(Process::freeze);
    let operations = counter(&dir, "operations");
    queue.submit(Command::acquire(PREEMPT, 1, [1, 2]));
    until("the relay to begin", || (counter(&dir, "operations") > operations).then_some(()));
    victim.submit(Command::write(0, &[0xee; 512]));
    cluster.await_state("no-quorum");
    assert!(!queue.has_input() && !victim.has_input());
    cluster.replicas[1].thaw();
    assert_eq!([queue, victim].map(|mut it| it.answer().unwrap().status), [0, CONFLICT]);

    // The successor has an empty directory, and its majority has a member that missed the change.
    cluster.relay.kill();
    [0, 2].into_iter().for_each(|replica| cluster.replicas[replica].kill());
    cluster.restart_replica(2);
    let successor = cluster.spawn_relay("successor", &["--takeover", LISTEN[0], LISTEN[1]]);
    let host = Host::of(&successor);
    until("the successor", || host.named("probe").try_attach().ok());
    let [(_own, mut queue), (_victim, mut victim)] = [1, 2].map(|id| attach(&host, id));
    assert_eq!(victim.status_of(Command::write(0, &[0xee; 512])), CONFLICT);
    assert_eq!(queue.read(0, 512), [0; 512]);
    queue.write(0, &[1; 512]);
}

#[test]
fn the_other_doors_are_shut_and_the_relays_own_work_goes_on() {
    let flags = [LISTEN[0], LISTEN[1], "--api", "127.0.0.1:0"].map(String::from);
    let cluster = Cluster::build(3, Scratch::in_memory(), Fabric::Shm, "1MiB", &flags);
    let (host, dir) = (Host::of(&cluster.relay), cluster.scratch.path("relay"));
    let order = |words: &str| cluster.command(words).succeeds();
    let reservation_of = |volume| volume_in(&dir, volume)["reservation"].take();
    let (controller, mut queue) = attach(&host, 0xab);
    queue.write(0, &[1; 512]);
    queue.call(Command::register(REGISTER, [0, 0x1f]));
    order("snapshot create unreserved");

    let mut client = cluster.client();
    let options = native::options(&[&cluster.native()]);
    let mut native = native::retry_within(|| options.connect_blocking());
    let write = nbd::Request::new(nbd::WRITE, 0, 512);
    // Only the second of these changes anything, so only that one is an event.
    queue.call(Command::release(RELEASE, 3, 0x1f));
    (0..2).for_each(|_| _ = queue.call(Command::acquire(ACQUIRE, 3, [0x1f, 0])));
    assert_eq!(client.call(write, &[2; 512]), nbd::EPERM);
    assert_eq!(client.call(nbd::Request::new(nbd::TRIM, 0, 512), &[]), nbd::EPERM);
    assert_eq!(native.write(0, &[2; 512]), Err(Error::Reserved));
    assert_eq!(client.read(0, 512), [1; 512]);
    queue.call(Command::acquire(PREEMPT, 2, [0x1f, 0x1f]));
    assert_eq!(client.call(nbd::Request::new(nbd::READ, 0, 512), &[]), nbd::EPERM);
    assert_eq!(native.read(0, &mut [0; 512]), Err(Error::Reserved));
    client.flush();

    let host_id = "ab000000-0000-0000-0000-000000000000";
    let registrants = json!([{"host_id": host_id, "key": "0x1f", "holder": true}]);
    let held = json!({"type": "exclusive-access", "generation": 2, "registrants": registrants});
    assert_eq!(reservation_of("vol0"), held);
    assert_eq!(cluster.volume()["nvme_controllers"][0]["host_id"], host_id);
    let line = format!("0x1f of the NVMe host {host_id}, holds exclusive-access");
    assert_contains(&cluster.command("status").outcome().1, &line);

    queue.write(0, &[3; 512]);
    order("snapshot create reserved");
    assert_contains(&order("verify"), "the replicas agree");
    assert_eq!(open(&dir, "vol0/reserved").read(0, 512), [3; 512]);
    order("volume create copy --from vol0/reserved");
    assert_eq!(reservation_of("copy")["registrants"], json!([]));
    open(&dir, "copy").write(0, &[4; 512]);

    drop((client, native, controller, queue));
    until("the clients to go", || (volume_in(&dir, "vol0")["clients"] == json!([])).then_some(()));
    order("snapshot rollback unreserved --volume vol0");
    assert_eq!(reservation_of("vol0"), held);
    let (mut controller, mut queue) = attach(&host, 0xab);
    assert_eq!(queue.read(0, 512), [1; 512]);

    assert_contains(&order("reservation clear --volume vol0"), "registrants, 1 in all");
    assert_eq!(notifications(&mut controller), [RESERVATION_PREEMPTED]);
    assert_eq!(error_code(&dir, "reservation clear --volume vol0"), "nothing-to-do");
    open(&dir, "vol0").write(0, &[5; 512]);

    queue.call(Command::register(REGISTER, [0, 0x1f]));
    let api = crate::api::Api::at(cluster.relay.address("API"), &cluster.scratch);
    let clear = |generation| {
        let request = format!("DELETE /v1/volumes/vol0/reservation?generation={generation}");
        api.was_done(&request, Value::Null)
    };
    assert_eq!([2, 4, 4].map(clear), [true, false, true]);
    let events = until("the events", || {
        let events = command_in(&dir, "events").succeeds();
        (events.matches("cleared its reservation").count() == 2).then_some(events)
    });
    let count = |deed| events.matches(&format!("the NVMe host {host_id} {deed}")).count();
    assert_eq!(["released", "acquired write-exclusive-registrants-only"].map(count), [0, 1]);
}

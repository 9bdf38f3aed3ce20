//! DH-HMAC-CHAP: what an NVMe host must prove, and what it can do without that.

use crate::support::nvme::chap::{Transaction, prime};
use crate::support::nvme::code::{
    AUTHENTICATION_FAILURE, AUTHENTICATION_REQUIRED, INVALID_FIELD, INVALID_OPCODE, NOT_FOUND,
    OUT_OF_SEQUENCE, SGL_LENGTH, WRONG_CONTROLLER, WRONG_SECRET,
};
use crate::support::nvme::{Command, Host, MUST_AUTHENTICATE, PART, Queue, property, up};
use crate::support::process::{Process, status};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_same_bytes, noise};

fn up_with_grant(scratch: &Scratch) -> (Process, Host) {
    let (tercet, host, _) = up(scratch, &["--size=1MiB"]);
    (tercet, host.granted(&scratch.path("up"), "web"))
}

/// A queue whose Connect has succeeded, and that has proved nothing.
#[track_caller]
fn unproved(host: &Host, connect: Command) -> Queue {
    let mut queue = host.greet().unwrap();
    assert_ne!(queue.call(connect).result & MUST_AUTHENTICATE, 0);
    queue
}

#[test]
fn every_hash_and_group_works_and_the_null_group_comes_last() {
    let scratch = Scratch::in_memory();
    let (_tercet, host) = up_with_grant(&scratch);
    let (mut controller, _) = host.attach();
    for group in 0..=5 {
        for hash in 1..=3 {
            let mut transaction = host.transaction();
            (transaction.hashes, transaction.groups) = (vec![9, hash], vec![0, 9, group]);
            let challenge = controller.admin.exchange(&transaction.negotiate()).unwrap();
            assert_eq!(challenge[8..10], [hash, group]);
            let success = controller.admin.exchange(&transaction.reply(&challenge)).unwrap();
            assert!(transaction.accepts(&success), "hash {hash}, group {group}");
            controller.admin.call(Command::authentication_send(&transaction.success()).solicited());
        }
    }
}

#[test]
fn a_wrong_secret_of_either_side_is_refused_with_its_cause() {
    let scratch = Scratch::in_memory();
    let (tercet, host) = up_with_grant(&scratch);
    let [own, controllers] = [&host.secret, &host.controller_secret].map(|it| it.clone().unwrap());
    let others = host.named("other").granted(&scratch.path("up"), "other").secret.unwrap();
    for (host, status, cause) in [
        (host.with_secrets(&others, None), WRONG_SECRET, "its DH-HMAC-CHAP secret is wrong"),
        (host.with_secrets(&controllers, None), WRONG_SECRET, "its DH-HMAC-CHAP secret is wrong"),
        (host.with_secrets(&own, Some(&own)), WRONG_CONTROLLER, "its controller secret is wrong"),
        (Host { secret: None, ..host.clone() }, AUTHENTICATION_REQUIRED, "needs --dhchap-secret"),
    ] {
        assert_eq!(host.connect().err(), Some(status), "{cause}");
        tercet.await_log(cause);
    }
    let (_controller, mut queue) = host.with_secrets(&own, None).attach();
    queue.write(0, &[1; 512]);
    let shown = tercet.log() + &status(&scratch.path("up")).to_string();
    assert!([own, controllers].iter().all(|secret| !shown.contains(&secret[10..50])));
}

#[test]
fn a_peer_with_only_the_hosts_nqn_can_neither_use_nor_disturb_its_controller() {
    let scratch = Scratch::in_memory();
    let (_tercet, host) = up_with_grant(&scratch);
    let (mut controller, mut queue) = host.attach();
    queue.write(0, &[1; 512]);
    // More than a volume has controllers, all on the real one's path.
    let mut admins: Vec<_> = (0..70).map(|_| unproved(&host, host.admin_connect())).collect();
    let mut joined = unproved(&host, host.io_connect(controller.id, 2));
    let assert_locked = |queue: &mut Queue| {
        for command in [
            Command::get_property(property::CAPABILITIES),
            Command::set_property(property::CONFIGURATION, property::ENABLED),
            Command::identify(1, 0),
            Command::keep_alive(),
            Command::read(0, 512),
            Command::write(0, &[2; 512]),
            Command::write(0, &[2; 512]).solicited(),
            Command::write_zeroes(0, 512),
            Command::flush(),
        ] {
            assert_eq!(queue.status_of(command), AUTHENTICATION_REQUIRED);
        }
        assert_eq!(queue.status_of(host.admin_connect()), OUT_OF_SEQUENCE);
    };
    for queue in [&mut admins[0], &mut joined] {
        assert_locked(queue);
        queue.exchange(&host.transaction().negotiate()).unwrap();
        assert_locked(queue);
    }
    // A wrong guess at the controller's id gets the same answer as the right one.
    unproved(&host, host.io_connect(controller.id % 0xffef + 1, 2));
    let thief = host.named("thief").granted(&scratch.path("up"), "thief");
    assert_eq!(thief.open(thief.io_connect(controller.id, 2)).err(), Some(NOT_FOUND));
    let impostor = host.with_secrets(thief.secret.as_ref().unwrap(), None);
    assert_eq!(impostor.open(host.io_connect(controller.id, 2)).err(), Some(WRONG_SECRET));
    assert_eq!(impostor.connect().err(), Some(WRONG_SECRET));

    assert_eq!(controller.io_queue(2).read(0, 512), [1; 512]);
    queue.write(0, &[3; 512]);
    controller.admin.call(Command::keep_alive());
    let listed = status(&scratch.path("up"))["volumes"][0]["nvme_controllers"].take();
    assert_eq!(listed.as_array().unwrap().len(), 1, "{listed}");
    assert_eq!(host.via(2).attach().1.read(0, 512), [3; 512]);
}

fn with(mut message: Vec<u8>, offset: usize, bytes: &[u8]) -> Vec<u8> {
    message[offset..][..bytes.len()].copy_from_slice(bytes);
    message
}

#[test]
fn a_message_that_is_malformed_repeated_or_out_of_order_fails_with_its_reason() {
    let scratch = Scratch::in_memory();
    let (_tercet, host) = up_with_grant(&scratch);
    let mut refused = Vec::new();
    let mut assert_fails = |mut queue: Queue, message: &[u8], reason: u16, what: &str| {
        assert_eq!(queue.exchange(message), Err(AUTHENTICATION_FAILURE | reason), "{what}");
        assert_eq!(queue.authenticate(host.transaction()), Err(OUT_OF_SEQUENCE), "{what}");
        assert_eq!(queue.status_of(Command::keep_alive()), AUTHENTICATION_REQUIRED, "{what}");
        refused.push(queue);
    };
    let challenged = || {
        let (mut queue, mut transaction) =
            (unproved(&host, host.admin_connect()), host.transaction());
        let challenge = queue.exchange(&transaction.negotiate()).unwrap();
        let reply = transaction.reply(&challenge);
        (queue, challenge, reply)
    };
    let (negotiate, success) = (host.transaction().negotiate(), host.transaction().success());
    let (mut recorded, _, old_reply) = challenged();
    recorded.exchange(&old_reply).unwrap();

    for (what, message, reason) in [
        ("another protocol", with(negotiate.clone(), 8, &[2]), 2),
        ("no protocol", with(negotiate.clone(), 7, &[0]), 2),
        ("a secure channel", with(negotiate.clone(), 6, &[2]), 3),
        ("unknown hashes", with(negotiate.clone(), 12, &[0, 4, 0xff]), 4),
        ("no group", with(negotiate.clone(), 11, &[0]), 5),
        ("too many hashes", with(negotiate.clone(), 10, &[31]), 6),
        ("more protocols than bytes", with(negotiate.clone(), 7, &[2]), 6),
        ("one byte", vec![0], 6),
        ("a reply first", old_reply.clone(), 7),
        ("a success first", success.clone(), 7),
        ("an unknown message", with(negotiate.clone(), 0, &[7]), 7),
    ] {
        assert_fails(unproved(&host, host.admin_connect()), &message, reason, what);
    }

    // With SHA-256 and ffdhe2048, a reply has its response at 16, its challenge at 48 and its value at 80.
    let prime = prime(1).to_be_bytes();
    let small = |value| with(vec![0; 256], 255, &[value]);
    type Change<'a> = &'a dyn Fn(Vec<u8>, &[u8]) -> Vec<u8>;
    let changes: [(&str, Change<'_>, u16); 12] = [
        ("a replayed reply", &|_, _| old_reply.clone(), 1),
        ("another value", &|reply, _| with(reply, 80, &small(2)), 1),
        ("the value 0", &|reply, _| with(reply, 80, &small(0)), 6),
        ("the value 1", &|reply, _| with(reply, 80, &small(1)), 6),
        ("the value -1", &|reply, _| with(with(reply, 80, &prime), 335, &[0xfe]), 6),
        ("the prime", &|reply, _| with(reply, 80, &prime), 6),
        ("no value", &|reply, _| with(reply, 10, &[0, 0]), 6),
        ("no response", &|reply, _| with(reply, 6, &[0]), 6),
        ("a reflected challenge", &|reply, challenge| with(reply, 48, &challenge[16..48]), 6),
        ("another transaction", &|reply, _| with(reply, 4, &[0]), 6),
        ("a skipped reply", &|_, _| success.clone(), 7),
        ("a second negotiation", &|_, _| negotiate.clone(), 7),
    ];
    for (what, change, reason) in changes {
        let (queue, challenge, reply) = challenged();
        assert_fails(queue, &change(reply, &challenge), reason, what);
    }
    assert_eq!(recorded.status_of(Command::keep_alive()), AUTHENTICATION_REQUIRED);
    assert_fails(recorded, &old_reply, 7, "a repeated reply");
    let (mut hasty, _, reply) = challenged();
    hasty.call(Command::authentication_send(&reply));
    assert_fails(hasty, &success, 7, "a success before the controller's proof");
    refused.iter_mut().for_each(Queue::assert_closed);
}

#[test]
fn a_command_with_a_wrong_field_leaves_the_transaction_as_it_was() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let receive = Command::authentication_receive;
    assert_eq!(host.enable().admin.status_of(receive(4096)), INVALID_OPCODE);
    let host = host.granted(&scratch.path("up"), "web");
    let (mut queue, mut transaction) = (unproved(&host, host.admin_connect()), host.transaction());
    assert_eq!(queue.status_of(receive(4096)), OUT_OF_SEQUENCE);
    queue.call(Command::authentication_send(&transaction.negotiate()));
    for (command, status) in [
        (receive(4096).with(43..44, 0xea), INVALID_FIELD),
        (receive(4096).with(44..48, 512), SGL_LENGTH),
        (receive(0), SGL_LENGTH),
        (receive(8192), SGL_LENGTH),
        (receive(16), INVALID_FIELD),
        (Command::authentication_send(&[0; 4100]), SGL_LENGTH),
    ] {
        assert_eq!(queue.status_of(command), status);
    }
    let challenge = queue.call(receive(304)).data;
    let success = queue.exchange(&transaction.reply(&challenge)).unwrap();
    assert!(transaction.accepts(&success));
}

#[test]
fn a_live_controller_authenticates_again_and_ends_if_that_fails() {
    let scratch = Scratch::in_memory();
    let (tercet, host) = up_with_grant(&scratch);
    let (mut controller, mut queue) = host.attach();
    let content = noise(1, MIB);
    controller.admin.authenticate(host.transaction()).unwrap();
    let mut transaction = host.transaction();
    let challenge = queue.exchange(&transaction.negotiate()).unwrap();
    queue.write(0, &content);
    queue.call(Command::authentication_send(&transaction.reply(&challenge)));
    // The verdict is fetched among reads, which wait for the same room.
    let reads = (0..MIB).step_by(PART).map(|offset| Command::read(offset, PART));
    let mut commands: Vec<_> = reads.collect();
    commands.insert(5, Command::authentication_receive(4096));
    let ids: Vec<_> = commands.into_iter().map(|command| queue.submit(command)).collect();
    let mut answers: Vec<_> = ids.iter().map(|_| queue.answer().unwrap()).collect();
    answers.sort_by_key(|answer| ids.iter().position(|&id| id == answer.id));
    assert!(transaction.accepts(&answers.remove(5).data));
    let read: Vec<_> = answers.into_iter().flat_map(|answer| answer.data).collect();
    assert_same_bytes(&read, &content, "what was read meanwhile");
    queue.call(Command::authentication_send(&transaction.success()));

    let wrong = host.controller_secret.as_ref().unwrap();
    let wrong = Transaction::new([&host.nqn, &host.subsystem], wrong, None);
    assert_eq!(queue.authenticate(wrong), Err(WRONG_SECRET));
    queue.assert_closed();
    controller.admin.assert_closed();
    tercet.await_log("it has failed to authenticate again");
}

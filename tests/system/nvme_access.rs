//! What a volume's access rules do to NVMe hosts, as they connect and while they are connected.

use crate::nvme_connect::discover;
use crate::support::nvme::code::{
    AUTHENTICATION_REQUIRED, INVALID_HOST, NOT_FOUND, WRITE_PROTECTED, WRONG_SECRET,
};
use crate::support::nvme::{Command, Controller, Queue, up, volume_nqn};
use crate::support::process::{command_in, status};
use crate::support::scratch::Scratch;
use crate::support::{assert_contains, until};

#[track_caller]
pub(crate) fn assert_ended((mut controller, mut queue): (Controller, Queue)) {
    queue.assert_closed();
    controller.admin.assert_closed();
}

#[test]
fn a_shut_volume_cannot_be_told_from_one_that_does_not_exist() {
    let scratch = Scratch::in_memory();
    let (tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let dir = scratch.path("up");
    command_in(&dir, "volume create open --size 1M").succeeds();
    command_in(&dir, "volume create shut --size 1M --private").succeeds();
    let holder = host.granted(&dir, "web --volume vol0");
    let (stranger, impostor) = (host.named("stranger"), holder.controller_secret.as_ref().unwrap());
    let impostor = host.with_secrets(impostor, None);
    for volume in ["vol0", "shut", "none"].map(volume_nqn) {
        let stranger = stranger.to(&volume);
        let answer = stranger.greet().unwrap().try_call(stranger.admin_connect()).unwrap();
        assert_eq!((answer.status, answer.result), (NOT_FOUND, 1 << 16 | 256), "{volume}");
        assert_eq!(impostor.to(&volume).connect().err(), Some(WRONG_SECRET), "{volume}");
    }
    tercet.await_log("knows of no volume");
    for host in [stranger, holder] {
        assert_eq!(discover(&host), [volume_nqn("open")].into());
        host.to(&volume_nqn("open")).attach().1.write(0, &[1; 512]);
    }
}

#[test]
fn a_controller_ends_when_the_rules_no_longer_admit_its_host() {
    let scratch = Scratch::in_memory();
    let (tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let dir = scratch.path("up");
    let change = |words: &str| command_in(&dir, words).succeeds();
    let [named, near, stranger] =
        [host.attach(), host.named("near").via(2).attach(), host.named("stranger").attach()];
    change(&format!("volume set --nvme-host {} --allow 127.0.0.2/32", host.nqn));
    assert_ended(stranger);
    let [mut named, mut near] = [named, near];
    near.1.write(0, &[1; 512]);
    change("volume set --no-allow");
    assert_ended(near);
    assert_eq!(named.1.read(0, 512), [1; 512]);

    // A host with a grant needs its key, though the list names it too.
    let holder = host.granted(&dir, "web");
    assert_ended(named);
    assert_eq!(host.connect().err(), Some(AUTHENTICATION_REQUIRED));
    let proved = holder.attach();
    assert_contains(&status(&dir)["volumes"][0]["clients"].to_string(), "web");
    let (mut late, mut transaction) = (holder.greet().unwrap(), holder.transaction());
    late.call(holder.admin_connect());
    let challenge = late.exchange(&transaction.negotiate()).unwrap();
    late.exchange(&transaction.reply(&challenge)).unwrap();
    change("access revoke web");
    assert_ended(proved);
    tercet.await_log("has been revoked");
    let success = Command::authentication_send(&transaction.success());
    assert_eq!(late.status_of(success), NOT_FOUND);
    assert_eq!(late.status_of(Command::keep_alive()), AUTHENTICATION_REQUIRED);

    host.granted(&dir, "again");
    assert_eq!(holder.connect().err(), Some(WRONG_SECRET));
    let events = change("events");
    ["login", "web at 127.0.0.1", "secret is wrong"]
        .into_iter()
        .for_each(|part| assert_contains(&events, part));
}

#[test]
fn a_host_that_may_only_read_has_a_write_protected_namespace() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let dir = scratch.path("up");
    let writer = host.granted(&dir, "writer");
    let (mut writing, (mut controller, mut queue)) =
        (writer.attach(), host.named("reader").granted(&dir, "reader --read-only").attach());
    assert_eq!([&mut writing.0, &mut controller].map(|own| own.identify(0, 1)[99]), [0, 1]);
    writing.1.write(0, &[1; 512]);
    for command in [
        Command::write(0, &[2; 512]),
        Command::write(0, &[2; 64 << 10]),
        Command::write_zeroes(0, 512),
        Command::deallocate(&[(0, 512)]),
    ] {
        assert_eq!(queue.status_of(command), WRITE_PROTECTED);
    }
    command_in(&dir, "volume set --read-only").succeeds();
    assert_ended(writing);
    assert_eq!(writer.attach().1.status_of(Command::write(0, &[2; 512])), WRITE_PROTECTED);
    assert_eq!(queue.read(0, 512), [1; 512]);
}

#[test]
fn all_controllers_of_one_host_are_the_one_writer() {
    let scratch = Scratch::in_memory();
    let (tercet, first, client) = up(&scratch, &["--size=1MiB"]);
    let dir = scratch.path("up");
    drop(client);
    let clients = || status(&dir)["volumes"][0]["clients"].as_array().unwrap().len();
    until("the NBD client to leave", || (clients() == 0).then_some(()));
    let second = first.named("second");
    let (mut older, younger) = (first.attach(), second.attach());
    command_in(&dir, "volume set --single-writer").fails_with("has 2 writers");
    drop(younger);
    until("one writer", || {
        (command_in(&dir, "volume set --single-writer").outcome().0 == Some(0)).then_some(())
    });
    older.1.write(0, &[1; 512]);

    let mut other_path = first.via(2).attach();
    other_path.1.write(0, &[2; 512]);
    assert_eq!(second.connect().err(), Some(INVALID_HOST));
    tercet.await_log("admits one writer at a time, and has one");
    let [reader, second] =
        [first.named("reader").granted(&dir, "reader --read-only"), second.granted(&dir, "second")];
    // The grants have shut the first host out, which frees the volume.
    [older, other_path].into_iter().for_each(assert_ended);
    let mut writing = until("the free volume", || second.try_attach().ok());
    writing.1.write(0, &[3; 512]);
    assert_eq!(reader.attach().1.read(0, 512), [3; 512]);
    assert_eq!(first.granted(&dir, "first").connect().err(), Some(INVALID_HOST));
}

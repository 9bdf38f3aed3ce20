//! What tercet does with the files that it finds.

use std::fs;
use std::process::Command;

use crate::support::cluster::up;
use crate::support::loop_device::with_loop_devices;
use crate::support::mount::Mount;
use crate::support::nbd::Client;
use crate::support::process::{Process, SHARED_HOST, TERCET, command_in, refusal, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

#[test]
fn two_processes_cannot_share_a_directory() {
    let scratch = Scratch::in_memory();
    let (_tercet, mut client) = up(&scratch, &["--size", "1MiB"]);
    assert_contains(&refusal(&["up", "--dir", &scratch.path("up")]), "in use by another tercet");
    let replica =
        ["replica", "--dir", &scratch.path("up/replica-1"), "--listen", "tcp:127.0.0.1:0"];
    assert_contains(&refusal(&replica), "in use by another tercet");
    client.write(0, &[1; 512]);
    Client::connect(&scratch.path("up/nbd.sock")).flush();
}

#[test]
fn a_foreign_file_is_never_overwritten() {
    for name in [
        "replica-1/vol0.img",
        "replica-2/vol0.meta",
        "relay.json",
        "relay.journal",
        "nbd.sock",
        "admin.sock",
    ] {
        for content in [noise(1, MIB), vec![]] {
            let scratch = Scratch::in_memory();
            let path = scratch.write(&format!("up/{name}"), &content);
            assert_contains(
                &refusal(&["up", "--dir", &scratch.path("up"), "--size", "1MiB"]),
                name,
            );
            assert_same_bytes(&fs::read(path).unwrap(), &content, name);
        }
    }
}

#[test]
fn a_volume_whose_disks_are_missing_is_not_made_again() {
    let scratch = Scratch::in_memory();
    up(&scratch, &["--size", "1MiB"]).0.stop();
    (0..3).for_each(|index| {
        fs::remove_dir_all(scratch.path(&format!("up/replica-{index}"))).unwrap()
    });
    assert_contains(
        &refusal(&["up", "--dir", &scratch.path("up"), "--size", "1MiB"]),
        "is the disk mounted?",
    );
    assert!(!fs::exists(scratch.path("up/replica-0/vol0.img")).unwrap());
}

#[test]
fn unusable_files_are_named_and_left_alone() {
    type Spoil = fn(&mut Vec<u8>);
    let cases: [(&str, Spoil, &str); 3] = [
        ("vol0.meta", |metadata| metadata.truncate(4096), "damaged"),
        (
            "vol0.meta",
            |metadata| [40, 8192 + 40].into_iter().for_each(|at| metadata[at] ^= 1),
            "damaged",
        ),
        ("vol0.img", |image| image.truncate(4096), "it has 4096 bytes"),
    ];
    for (name, spoil, message) in cases {
        let scratch = Scratch::in_memory();
        up(&scratch, &["--size", "1MiB", "--replicas", "1"]).0.stop();
        let name = format!("up/replica-0/{name}");
        let mut content = scratch.read(&name);
        spoil(&mut content);
        scratch.write(&name, &content);
        assert_contains(&refusal(&["up", "--dir", &scratch.path("up")]), message);
        assert_same_bytes(&scratch.read(&name), &content, &name);
    }
}

#[test]
fn a_volume_keeps_its_size_and_can_be_moved() {
    let scratch = Scratch::in_memory();
    let (mut tercet, mut client) = up(&scratch, &["--size", "1MiB", "--replicas", "2"]);
    client.write(MIB - 512, &[3; 512]);
    tercet.stop();
    let elsewhere = Scratch::on_disk();
    run("cp", &["-r", &scratch.path("up"), &elsewhere.path("up")]);
    let (tercet, mut client) = up(&elsewhere, &["--size", "2MiB"]);
    assert_contains(&tercet.ready_line(), "1.0 MiB on 2 replicas");
    assert_eq!(client.read(MIB - 512, 512), [3; 512]);
}

#[test]
fn a_damaged_replica_does_not_keep_the_majority_from_serving() {
    let scratch = Scratch::in_memory();
    let (mut tercet, mut client) = up(&scratch, &["--size", "1MiB"]);
    client.write(0, &[1; 512]);
    tercet.stop();
    for (index, pages) in [(0, &[0, 1][..]), (1, &[1, 3])] {
        let name = format!("up/replica-{index}/vol0.meta");
        let mut metadata = scratch.read(&name);
        pages.iter().for_each(|page| metadata[page * 4096..][..4096].fill(0));
        scratch.write(&name, metadata);
    }
    let (tercet, mut client) = up(&scratch, &[]);
    tercet.await_log("replica-1/vol0.meta: both copies of a superblock are damaged");
    assert_eq!(client.read(0, 512), [1; 512]);
}

#[test]
fn a_blank_image_in_place_of_the_real_one_is_not_believed() {
    let scratch = Scratch::on_disk();
    let (mut tercet, mut client) = up(&scratch, &["--size", "1MiB", "--replicas", "1"]);
    client.write(0, &[1; 512]);
    tercet.stop();
    let (image, aside) = (scratch.path("up/replica-0/vol0.img"), scratch.path("aside"));
    fs::rename(&image, &aside).unwrap();
    // Times of birth move only with the kernel's tick.
    until("a younger file", || {
        _ = fs::remove_file(&image);
        fs::File::create(&image).unwrap().set_len(MIB as u64).unwrap();
        let [new, old] = [&image, &aside].map(|path| fs::metadata(path).unwrap().created().ok());
        (new.is_none() || new != old).then_some(())
    });
    assert_contains(
        &refusal(&["up", "--dir", &scratch.path("up")]),
        "not the file that it describes",
    );
    fs::rename(&aside, &image).unwrap();
    assert_eq!(up(&scratch, &[]).1.read(0, 512), [1; 512]);
}

#[test]
fn a_signal_during_an_allocation_is_no_disk_error() {
    if !have(&["strace"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let [dir, log, image] =
        ["up", "strace.log", "up/replica-0/vol0.img"].map(|name| scratch.path(name));
    // With -D, the child is tercet itself.
    let tracing = ["-D", "-f", "-o", &log, "-P", &image, "-e", "trace=fallocate"];
    let tercet = Process::of(
        Command::new("strace")
            .args(tracing)
            .args(["-e", "inject=fallocate:error=EINTR:when=1+2", TERCET])
            .args(["up", "--dir", &dir, "--size=1MiB", "--replicas=1"])
            .args(SHARED_HOST),
    );
    tercet.ready_line();
    let mut client = Client::connect(&scratch.path("up/nbd.sock"));
    client.write(0, &[1; 512]);
    assert_eq!(client.read(0, 512), [1; 512]);
    until("the fault", || fs::read_to_string(&log).ok()?.contains("INJECTED").then_some(()));
    assert!(!tercet.log().contains("Interrupted"), "{}", tercet.log());
}

/// A relay with enough volumes to keep a journal.
fn up_with_journal(dir: &str) -> Process {
    let flags = ["up", "--dir", dir, "--size=1MiB", "--replicas=1"];
    let tercet = Process::start(&[&flags[..], &SHARED_HOST].concat());
    for index in volume_count(dir)..20 {
        command_in(dir, &format!("volume create v{index} --size 1MiB")).succeeds();
    }
    tercet
}

fn volume_count(dir: &str) -> usize {
    status(dir)["volumes"].as_array().unwrap().len()
}

#[test]
fn a_relays_journal_outlasts_a_kill_and_stays_short_and_a_stop_leaves_one_file() {
    let scratch = Scratch::in_memory();
    let (dir, journal) = (scratch.path("up"), scratch.path("up/relay.journal"));
    let mut tercet = up_with_journal(&dir);
    let (mut count, first_line) =
        (20, || fs::read_to_string(&journal).unwrap().lines().next().map(String::from));
    let first = first_line();
    until("the file to take the journal in", || {
        command_in(&dir, &format!("volume create v{count} --size 1MiB")).succeeds();
        count += 1;
        (first_line() != first).then_some(())
    });
    until("a volume that only the journal has", || {
        command_in(&dir, &format!("volume create v{count} --size 1MiB")).succeeds();
        let name = format!("\"v{count}\"");
        count += 1;
        (!String::from_utf8(scratch.read("up/relay.json")).unwrap().contains(&name)).then_some(())
    });
    command_in(&dir, "volume delete v1 --yes").succeeds();
    tercet.kill();
    let saved = fs::read(&journal).unwrap();

    let start = ["up", "--dir", &dir];
    let mut damaged = saved.clone();
    damaged[saved.len() / 2] ^= 1;
    fs::write(&journal, &damaged).unwrap();
    assert_contains(&refusal(&start), "fails its checksum");
    assert_same_bytes(&fs::read(&journal).unwrap(), &damaged, "the journal");
    fs::remove_file(&journal).unwrap();
    assert_contains(&refusal(&start), "relay.journal: it is missing");

    fs::write(&journal, [&saved[..], b"0badc0de {\"cluster\":"].concat()).unwrap();
    let mut tercet = up_with_journal(&dir);
    assert_eq!(volume_count(&dir), count - 1);
    command_in(&dir, "volume create after --size 1MiB").succeeds();
    // A relay that is running then writes the whole file.
    fs::remove_file(&journal).unwrap();
    command_in(&dir, "volume create again --size 1MiB").succeeds();
    tercet.kill();
    up_with_journal(&dir).stop();
    assert!(!fs::exists(&journal).unwrap());
    let _tercet = up_with_journal(&dir);
    assert_eq!(volume_count(&dir), count + 1);
}

#[test]
fn a_change_that_finds_no_room_in_the_journal_is_refused_and_spoils_no_other() {
    with_loop_devices(|| {
        let (mount, replicas) = (Mount::tmpfs(MIB), Scratch::in_memory());
        let address = format!("shm:{}", replicas.path("socket"));
        let replica = ["replica", "--dir", &replicas.path("replica"), "--listen", &address];
        let _replica = Process::start(&[&replica[..], &SHARED_HOST].concat());
        let dir = format!("{}/relay", mount.path);
        let relay = ["relay", "--dir", &dir, "--size=1MiB", "--replica", &address];
        let start = || Process::start(&[&relay[..], &SHARED_HOST].concat());
        let create =
            |index: usize| command_in(&dir, &format!("volume create v{index} --size 1MiB"));
        let mut tercet = start();
        (1..20).for_each(|index| _ = create(index).succeeds());

        let ballast = format!("{}/ballast", mount.path);
        fs::write(&ballast, vec![1; MIB]).unwrap_err();
        let refused = (20..200).find(|&index| create(index).outcome().0 != Some(0)).unwrap();
        fs::remove_file(&ballast).unwrap();
        create(200).succeeds();
        tercet.kill();
        let _tercet = start();
        let mut status = status(&dir);
        let names =
            status["volumes"].as_array_mut().unwrap().iter_mut().map(|it| it["name"].take());
        let names: Vec<_> = names.collect();
        assert!((1..refused).chain([200]).all(|index| names.contains(&format!("v{index}").into())));
    });
}

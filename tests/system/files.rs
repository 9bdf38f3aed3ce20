//! What tercet does with the files that it finds.

use std::fs;
use std::process::Command;

use crate::support::cluster::up;
use crate::support::nbd::Client;
use crate::support::process::{Process, SHARED_HOST, TERCET, refusal};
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
    for name in
        ["replica-1/vol0.img", "replica-2/vol0.meta", "relay.json", "nbd.sock", "admin.sock"]
    {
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

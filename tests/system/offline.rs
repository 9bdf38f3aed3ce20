//! `inspect` and `recover`.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::scrub::rot;
use crate::support::cluster::{Cluster, Fabric, await_all_current, up};
use crate::support::nbd::{Client, EIO, READ, Request};
use crate::support::process::{Process, SHARED_HOST, TERCET, refusal};
use crate::support::scratch::{Scratch, remove_notes};
use crate::support::tools::run;
use crate::support::{MIB, assert_contains, assert_same_bytes, noise};

/// The exit code, and the first volume.
fn inspect(dirs: &[&str]) -> (i32, Value) {
    let output = Command::new(TERCET).args(["inspect", "--json", "--dir"]).args(dirs).output();
    let output = output.unwrap();
    let mut report: Value = serde_json::from_slice(&output.stdout).unwrap();
    (output.status.code().unwrap(), report["volumes"][0].take())
}

#[test]
fn inspect_names_the_newest_copy_and_changes_nothing() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let dirs = [0, 1, 2].map(|index| cluster.scratch.path(&format!("replica-{index}")));
    let dirs = dirs.each_ref().map(String::as_str);
    let (_, running) = inspect(&dirs);
    assert_eq!(running["copies"][0]["running"], true);
    assert_contains(&running["warnings"].to_string(), "a process is running");
    cluster.replicas[0].stop();
    let mut client = cluster.client();
    client.write(0, &[1; 512]);
    client.flush();
    cluster.replicas[1..].iter_mut().for_each(Process::kill);
    cluster.relay.kill();
    remove_notes(Path::new(dirs[1]));

    let before = dirs.map(|dir| fs::read(format!("{dir}/vol0.meta")).unwrap());
    let (code, volume) = inspect(&dirs);
    assert_eq!((code, &volume["newest"]), (0, &dirs[2].into()), "{volume}");
    assert_eq!(volume["warnings"].as_array().unwrap().len(), 0);
    let field = |name: &str| [0, 1, 2].map(|index| volume["copies"][index][name].clone());
    assert_eq!(field("intact"), [true, false, true]);
    assert_eq!(field("dirty_bytes"), [0, MIB, MIB]);
    assert_eq!(volume["copies"][0]["members"], Value::from(field("replica_id").to_vec()));
    let text = run(TERCET, &["inspect", "--dir", dirs[0], "--dir", dirs[1]]);
    assert_contains(&text, &format!("vol0: the newest copy is {}", dirs[1]));
    assert_contains(&text, &format!("may be newer: {}", field("replica_id")[2].as_str().unwrap()));
    assert!(before == dirs.map(|dir| fs::read(format!("{dir}/vol0.meta")).unwrap()));

    cluster.scratch.write("replica-2/vol0.meta", &before[2][..4096]);
    let (code, volume) = inspect(&dirs);
    assert_eq!((code, &volume["newest"]), (1, &dirs[1].into()));
    assert_contains(volume["copies"][2]["damage"].as_str().unwrap(), "damaged");
    assert_contains(&refusal(&["recover", "--dir", dirs[2], "--yes"]), "damaged");
    let relay = cluster.scratch.path("relay");
    assert_contains(&refusal(&["inspect", "--dir", &relay]), "there is no replica");
}

#[test]
fn a_lone_survivor_becomes_a_volume_that_the_old_members_cannot_join() {
    let scratch = Scratch::in_memory();
    let (dir, data) = (scratch.path("up"), noise(1, MIB));
    let (mut tercet, mut client) = up(&scratch, &["--size", "1MiB"]);
    client.write(0, &data);
    client.flush();
    let running = refusal(&["recover", "--dir", &scratch.path("up/replica-0"), "--yes"]);
    assert_contains(&running, "stop it first");
    tercet.kill();
    let newest = inspect(&[&dir]).1["newest"].take();
    let survivor = newest.as_str().unwrap();
    remove_notes(Path::new(survivor));
    let (_, old) = inspect(&[&dir]);
    assert_contains(&refusal(&["recover", "--dir", &dir, "--yes"]), "directories of their own");
    assert_contains(&refusal(&["recover", "--dir", survivor]), "--dry-run");

    let text = run(TERCET, &["recover", "--dir", survivor, "--dry-run"]);
    assert_contains(&text, "It lost power");
    let members = old["copies"][0]["members"].as_array().unwrap().iter();
    assert_eq!(members.filter(|id| text.contains(id.as_str().unwrap())).count(), 2);
    assert_eq!(inspect(&[&dir]).1, old);

    // A crash may leave either copy of the new superblock unwritten, or both.
    let metadata = format!("{survivor}/vol0.meta");
    let before = fs::read(&metadata).unwrap();
    for lost in [0..16384, 8192..16384] {
        assert_contains(&run(TERCET, &["recover", "--dir", survivor, "--yes"]), "Recovered");
        let mut torn = fs::read(&metadata).unwrap();
        torn[lost.clone()].copy_from_slice(&before[lost]);
        fs::write(&metadata, torn).unwrap();
    }
    let text = run(TERCET, &["recover", "--dir", survivor, "--yes"]);
    assert_contains(&text, "nothing to do");
    assert_contains(&text, "--takeover");
    let (code, all) = inspect(&[&dir]);
    assert_eq!((code, &all["newest"]), (1, &Value::Null));
    assert_contains(&all["warnings"].to_string(), "different volumes");

    let (mut tercet, mut client) = up(&scratch, &[]);
    tercet.await_log("wrong volume");
    client.write(0, &[9; 512]);
    tercet.stop();
    let (relay, replica) = (scratch.path("new"), format!("local:{survivor}"));
    let role = ["relay", "--dir", &relay, "--replica", &replica, "--takeover"];
    let _relay = Process::start(&[&role[..], &SHARED_HOST].concat());
    let mut client = Client::connect(&scratch.path("new/nbd.sock"));
    assert_same_bytes(&client.read(0, MIB), &data, "the recovered volume");
    client.write(0, &[2; 512]);
    client.flush();
}

#[test]
fn inspect_and_recover_know_of_checksums_and_of_changed_images() {
    let scratch = Scratch::in_memory();
    let (mut tercet, mut client) = up(&scratch, &["--size", "1MiB"]);
    client.write(0, &noise(1, MIB));
    await_all_current(&scratch.path("up"));
    tercet.stop();
    let dirs = [0, 1, 2].map(|index| scratch.path(&format!("up/replica-{index}")));
    rot(&dirs[0], 4096).set_modified(SystemTime::now() + Duration::from_secs(1)).unwrap();
    fs::remove_file(format!("{}/vol0.sums", dirs[1])).unwrap();
    let (_, volume) = inspect(&[&scratch.path("up")]);
    let field = |name: &str| [0, 1, 2].map(|index| volume["copies"][index][name].clone());
    assert_eq!([field("changed"), field("unsummed")], [[true, false, false], [false, true, false]]);
    assert_ne!(volume["newest"], dirs[0]);
    assert_contains(&run(TERCET, &["inspect", "--dir", &dirs[1]]), "summed   not yet");

    let text = run(TERCET, &["recover", "--dir", &dirs[0], "--yes"]);
    assert_contains(&text, "something else may have written to its image");
    assert_eq!(inspect(&[&dirs[0]]).1["copies"][0]["changed"], true);
    let (relay, replica) = (scratch.path("new"), format!("local:{}", dirs[0]));
    let role = ["relay", "--dir", &relay, "--replica", &replica, "--takeover"];
    let _relay = Process::start(&[&role[..], &SHARED_HOST].concat());
    let mut client = Client::connect(&scratch.path("new/nbd.sock"));
    assert_same_bytes(&client.read(0, 4096), &noise(1, MIB)[..4096], "the sound block");
    assert_eq!(client.call(Request::new(READ, 4096, 4096), &[]), EIO);
}

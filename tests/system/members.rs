//! `tercet member`: add, remove and replace.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::cluster::{Cluster, Fabric, up};
use crate::support::load::{Load, OnClose};
use crate::support::process::{command_in, status};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_same_bytes, noise, until};

/// Until exactly these are its members, and all are current.
#[track_caller]
fn await_members(dir: &str, addresses: &[&String]) {
    let wanted: Value = addresses.iter().map(|address| json!([address, "current", true])).collect();
    until(&format!("the members {wanted}"), || {
        let volume = status(dir)["volumes"][0].take();
        let replicas = volume["replicas"].as_array().unwrap().iter();
        let found: Value = replicas
            .map(|replica| json!([replica["address"], replica["state"], replica["member"]]))
            .collect();
        (found == wanted && volume["members"] == addresses.len()).then_some(())
    });
}

#[test]
fn a_dead_member_is_replaced_under_load_and_the_old_flags_still_work() {
    let mut cluster = Cluster::start(Fabric::Tcp, "4MiB");
    let (dir, [a, b, c]) =
        (cluster.scratch.path("relay"), cluster.addresses.clone().try_into().unwrap());
    let load = Load::start(&cluster.socket(), 4 * MIB, OnClose::Fail);
    load.await_answers(300);
    cluster.replicas[0].kill();
    cluster.await_replica(0, "down");
    cluster.command(&format!("member remove {b}")).fails_with("would lose its majority");
    cluster.command(&format!("member add {b}")).fails_with("already");
    cluster.command(&format!("member replace {b}")).fails_with("holds member");
    cluster.command("member remove tcp:127.0.0.1:1").fails_with("has no replica at");
    cluster.command("member remove abc").fails_with("neither an address nor");
    let d = cluster.add_replica();
    cluster.command(&format!("member replace {a} {d}")).succeeds();
    load.await_answers(300);
    let history = load.finish();
    await_members(&dir, &[&b, &c, &d]);

    // Only with the new member is there a majority.
    cluster.relay.kill();
    cluster.replicas[1].kill();
    cluster.restart_replica(0);
    cluster.restart_relay();
    history.check_acknowledged(&cluster.client().read(0, 4 * MIB));
    history.check_acknowledged(&cluster.image(3));
    cluster.relay.stop();
    cluster.restart_replica(1);
    cluster.addresses = vec![b.clone(), c.clone(), d.clone()];
    cluster.restart_relay();
    await_members(&dir, &[&b, &c, &d]);
}

#[test]
fn a_new_disk_takes_its_old_address_even_on_a_relay_that_never_saw_the_old_one() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let data = noise(1, MIB);
    cluster.client().write(0, &data);
    cluster.replicas[2].stop();
    fs::remove_dir_all(cluster.scratch.path("replica-2")).unwrap();
    cluster.restart_replica(2);
    cluster.relay.kill();
    fs::remove_dir_all(cluster.scratch.path("relay")).unwrap();
    cluster.relay = cluster.spawn_relay("relay", &["--takeover"]);
    cluster.relay.ready_line();
    cluster.command(&format!("member replace {}", cluster.addresses[2])).succeeds();
    await_members(&cluster.scratch.path("relay"), &Vec::from_iter(&cluster.addresses));
    assert_same_bytes(&cluster.stop_and_compare(), &data, "the images");
}

#[test]
fn members_go_down_to_the_last_copy_and_come_back() {
    let scratch = Scratch::in_memory();
    let (dir, data) = (scratch.path("up"), noise(2, MIB));
    let [a, b, c] = [0, 1, 2].map(|index| format!("local:{dir}/replica-{index}"));
    let (mut relay, mut client) = up(&scratch, &["--size=1MiB"]);
    let run = |words: String| command_in(&dir, &words);
    await_members(&dir, &[&a, &b, &c]);
    let id = status(&dir)["volumes"][0]["replicas"][1]["id"].as_str().unwrap().to_owned();
    [&a, &id].into_iter().for_each(|member| _ = run(format!("member remove {member}")).succeeds());
    run(format!("member remove {c}")).fails_with("the last copy");
    client.write(0, &data);
    relay.kill();
    let (mut relay, _client) = up(&scratch, &[]);
    await_members(&dir, &[&c]);

    let foreign = scratch.write("foreign/vol0.img", "precious");
    run(format!("member add local:{}", scratch.path("foreign"))).fails_with("will not overwrite");
    assert_eq!(fs::read(foreign).unwrap(), b"precious");
    let d = format!("local:{}", scratch.path("elsewhere"));
    [&a, &d].into_iter().for_each(|address| _ = run(format!("member add {address}")).succeeds());
    await_members(&dir, &[&c, &a, &d]);
    relay.stop();
    for image in ["up/replica-0/vol0.img", "elsewhere/vol0.img"] {
        assert_same_bytes(&scratch.read(image), &data, image);
    }
}

#[test]
fn a_member_that_has_moved_keeps_its_data() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.client().write(0, &noise(3, MIB));
    cluster.await_caught_up(&mut cluster.client());
    cluster.replicas[0].stop();
    cluster.await_replica(0, "down");
    fs::rename(cluster.scratch.path("replica-0"), cluster.scratch.path("replica-3")).unwrap();
    let moved = cluster.add_replica();
    cluster.command(&format!("member replace {} {moved}", cluster.addresses[0])).succeeds();
    await_members(
        &cluster.scratch.path("relay"),
        &[&cluster.addresses[1], &cluster.addresses[2], &moved],
    );
    assert!(cluster.volume()["replicas"][2]["repair_bytes_copied"].as_u64() < Some(MIB as u64 / 2));
}

#[test]
fn an_addition_can_be_given_up_and_otherwise_outlasts_its_command_and_its_relay() {
    let mut cluster = Cluster::start(Fabric::Shm, "128MiB");
    let (dir, [a, b, c]) =
        (cluster.scratch.path("relay"), cluster.addresses.clone().try_into().unwrap());
    let mut client = cluster.client();
    (0..128).for_each(|index| client.write(index * MIB, &[1; MIB]));
    cluster.await_caught_up(&mut client);
    cluster.await_all_current();
    cluster.command("volume set --repair-rate 1MiB").succeeds();
    let d = cluster.add_replica();
    let adding = cluster.command(&format!("member add {d}"));
    assert_eq!(cluster.await_replica(3, "repairing")["member"], false);
    cluster.command(&format!("member remove {a}")).fails_with("still being added");
    cluster.command(&format!("member replace {a} {d}")).fails_with("still being added");
    cluster.command(&format!("member remove {d}")).succeeds();
    adding.fails_with("removed again");

    let replacing = cluster.command(&format!("member replace {a} {d}"));
    cluster.await_replica(3, "repairing");
    cluster.relay.kill();
    replacing.fails_with("goes on when it is back");
    cluster.restart_relay();
    cluster.command("volume set --repair-rate 1GiB").succeeds();
    await_members(&dir, &[&b, &c, &d]);
}

#[test]
fn a_kill_at_any_moment_of_a_replacement_loses_nothing() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let dir = cluster.scratch.path("relay");
    let (mut members, mut spare) = (cluster.addresses.clone(), cluster.add_replica());
    for round in 0..12 {
        let data = noise(round, MIB);
        cluster.client().write(0, &data);
        let old = members.remove(0);
        let words = format!("member replace {old} {spare}");
        let mut replacing = cluster.command(&words);
        // The moment of the fault, and no wait for anything.
        std::thread::sleep(Duration::from_micros(fastrand::u64(..100_000)));
        cluster.relay.kill();
        replacing.outcome();
        cluster.restart_relay();
        members.push(std::mem::replace(&mut spare, old));
        until("the replacement", || {
            cluster.command(&words).outcome();
            let volume = status(&dir)["volumes"][0].take();
            let replicas = volume["replicas"].as_array().unwrap();
            let is_in = |address: &String| {
                replicas
                    .iter()
                    .any(|replica| replica["address"] == **address && replica["state"] == "current")
            };
            (replicas.len() == 3 && volume["members"] == 3 && members.iter().all(is_in))
                .then_some(())
        });
        assert_same_bytes(&cluster.client().read(0, MIB), &data, "the volume");
    }
}

#[test]
fn a_majority_that_has_moved_is_found_again_and_a_volume_without_one_can_be_deleted() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.client().write(0, &[4; 512]);
    (0..2).for_each(|index| cluster.replicas[index].stop());
    cluster.await_state("no-quorum");
    (0..2).for_each(|index| _ = cluster.await_replica(index, "down"));
    fs::rename(cluster.scratch.path("replica-0"), cluster.scratch.path("replica-3")).unwrap();
    let [moved, blank] = [(); 2].map(|()| cluster.add_replica());
    cluster
        .command(&format!("member replace {} {blank}", cluster.addresses[0]))
        .fails_with("that has moved");
    cluster.command(&format!("member replace {} {moved}", cluster.addresses[0])).succeeds();
    assert_eq!(cluster.client().read(0, 512), [4; 512]);

    cluster.replicas[3].stop();
    cluster.await_state("no-quorum");
    cluster.command("volume delete vol0 --yes").fails_with("--force");
    until("the deletion", || {
        cluster.command("volume delete vol0 --yes --force").outcome();
        (!fs::exists(cluster.scratch.path("replica-2/vol0.img")).unwrap()).then_some(())
    });
}

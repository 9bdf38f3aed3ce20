//! Relays and replicas that die, return or are taken over.

use std::fs;

use crate::support::cluster::{Cluster, FLUSHING, Fabric};
use crate::support::load::{Load, OnClose};
use crate::support::nbd::{Client, EIO, FLUSH, READ, Request, WRITE};
use crate::support::process::{Process, TERCET, refusal, status};
use crate::support::scratch::{Scratch, remove_notes};
use crate::support::tools::run;
use crate::support::{MIB, assert_contains, until};

#[test]
fn with_two_replicas_down_io_waits_and_resumes_unaided() {
    for (first, second) in [(0, 1), (1, 0)] {
        let mut cluster = Cluster::start(Fabric::Tcp, "4MiB");
        let (load, mut client) =
            (Load::start(&cluster.socket(), 2 * MIB, OnClose::Fail), cluster.client());
        cluster.replicas[0].kill();
        load.await_answers(500);
        cluster.replicas[1].kill();
        cluster.await_state("no-quorum");
        assert_contains(
            cluster.volume()["reason"].as_str().unwrap(),
            "needs 2 of its 3 members, and has 1",
        );
        client.send(Request::new(WRITE, 3 * MIB, 512), &[1; 512]).unwrap();
        until("the write to reach the survivor", || (cluster.image(2)[3 * MIB] == 1).then_some(()));
        // Two more turns of the survivor and of the relay, so that a wrong answer would be here.
        let sleeps = || cluster.status()["cores"][0]["sleeps"].as_u64().unwrap();
        let before = sleeps();
        until("the relay to idle", || (sleeps() > before + 4).then_some(()));
        assert!(!client.has_input());

        cluster.restart_replica(first);
        assert_eq!(client.reply().unwrap(), (0, 0));
        load.await_answers(500);
        until("the log to say so", || {
            (cluster.relay.log().matches("serving, in").count() >= 2).then_some(())
        });
        cluster.restart_replica(second);
        cluster.await_all_current();
        let history = load.finish();
        cluster.await_all_current();
        history.check_acknowledged(&cluster.stop_and_compare());
    }
}

#[test]
fn a_write_on_two_replicas_survives_the_loss_of_one_and_of_the_relay() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.replicas[2].kill();
    cluster.client().write(0, &[1; 512]);
    cluster.relay.kill();
    cluster.replicas[0].kill();
    cluster.restart_replica(2);
    let successor = cluster.spawn_relay("second", &["--takeover"]);
    successor.ready_line();
    assert_eq!(Client::connect(&cluster.scratch.path("second/nbd.sock")).read(0, 512), [1; 512]);
    assert_eq!(cluster.image(2)[..512], [1; 512]);
}

#[test]
fn a_client_that_reconnects_loses_nothing_when_the_relay_restarts() {
    let mut cluster = Cluster::start(Fabric::Shm, "4MiB");
    let load = Load::start(&cluster.socket(), 4 * MIB, OnClose::Resend);
    for end in [Process::kill, Process::stop, Process::kill, Process::kill] {
        load.await_answers(500);
        end(&mut cluster.relay);
        cluster.restart_relay();
    }
    load.await_answers(500);
    let history = load.finish();
    cluster.await_all_current();
    history.check_acknowledged(&cluster.stop_and_compare());
}

fn a_frozen_relay_is_fenced(mut cluster: Cluster) {
    let (mut writer, mut reader) = (cluster.client(), cluster.client());
    writer.write(0, &[1; 128 << 10]);
    cluster.relay.freeze();
    writer.send(Request::new(WRITE, 0, 64 << 10), &[3; 64 << 10]).unwrap();
    reader.send(Request::new(READ, 0, 512), &[]).unwrap();
    let successor = cluster.spawn_relay("second", &["--takeover"]);
    successor.ready_line();
    let mut new = Client::connect(&cluster.scratch.path("second/nbd.sock"));
    new.write(0, &[2; 128 << 10]);

    cluster.relay.thaw();
    cluster.await_state("fenced");
    for client in [&mut writer, &mut reader] {
        assert!(!matches!(client.reply(), Ok((_, 0))));
        client.assert_closed();
    }
    assert_eq!(new.read(0, 128 << 10), [2; 128 << 10]);

    cluster.relay.stop();
    cluster.relay = cluster.spawn_relay("relay", &[]);
    cluster.relay.await_log("fenced");
    cluster.relay.stop();
    let replicas = || status(&cluster.scratch.path("second"))["volumes"][0]["replicas"].take();
    until("all to follow the successor", || {
        (0..3).all(|index| replicas()[index]["state"] == "current").then_some(())
    });
    cluster.relay = successor;
    assert_eq!(cluster.stop_and_compare()[..128 << 10], [2; 128 << 10]);
}

#[test]
fn a_relay_that_thaws_after_a_takeover_writes_nothing() {
    a_frozen_relay_is_fenced(Cluster::start(Fabric::Shm, "1MiB"));
    a_frozen_relay_is_fenced(Cluster::start(Fabric::Tcp, "1MiB"));
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "all_lab_tests_pass runs it"]
fn repair_and_fencing_work_over_rdma() {
    crate::support::lab::run(|| {
        let mut cluster = Cluster::start(Fabric::Rdma, "8MiB");
        cluster.replicas[1].kill();
        cluster.client().write(MIB, &crate::support::noise(1, 7 * MIB));
        cluster.await_replica(1, "down");
        let before = cluster.disconnections();
        cluster.restart_replica(1);
        let copied = cluster.await_replica(1, "current")["repair_bytes_copied"].as_u64().unwrap();
        // A dismissal cuts the repair, and up to 1 MiB that was in flight is sent again.
        let cuts = (cluster.disconnections() - before) as usize;
        assert!(
            (7 * MIB..=(7 + cuts) * MIB).contains(&(copied as usize)),
            "{copied} with {cuts} cuts"
        );
        a_frozen_relay_is_fenced(cluster);
    });
}

#[test]
fn a_takeover_does_not_wait_for_a_frozen_replica() {
    let cluster = Cluster::start(Fabric::Tcp, "1TiB");
    cluster.client().write((1 << 40) - 512, &[1; 512]);
    cluster.replicas[0].freeze();
    let successor = cluster.spawn_relay("second", &["--takeover"]);
    successor.ready_line();
    let mut client = Client::connect(&cluster.scratch.path("second/nbd.sock"));
    assert_eq!(client.read((1 << 40) - 512, 512), [1; 512]);
}

/// A kill and the loss of its note, which to tercet is a power loss.
fn lose_power(cluster: &mut Cluster, index: usize) {
    cluster.replicas[index].kill();
    remove_notes(cluster.scratch.path(&format!("replica-{index}")).as_ref());
}

#[test]
fn a_majority_with_one_that_lost_power_waits_for_the_third_or_for_an_operator() {
    for returns in [true, false] {
        let mut cluster = Cluster::flushing("1MiB");
        let accept = ["volume", "accept-loss", "--dir", &cluster.scratch.path("relay")];
        assert_contains(&refusal(&accept), "no loss to accept");
        cluster.replicas[2].stop();
        let mut client = cluster.client();
        client.write(0, &[1; 512]);
        client.flush();
        cluster.relay.kill();
        lose_power(&mut cluster, 0);
        cluster.replicas[1].kill();
        [0, 2].into_iter().for_each(|index| cluster.restart_replica(index));
        cluster.relay = cluster.spawn_relay("relay", &[FLUSHING]);
        cluster.relay.await_log("1 of the 2 members that answer lost power");
        assert_eq!(cluster.volume()["state"], "recovering");
        assert_contains(&Client::open(&cluster.socket(), "").err().unwrap().to_string(), "waiting");
        if returns {
            cluster.restart_replica(1)
        } else {
            _ = run(TERCET, &accept)
        }
        cluster.relay.ready_line();
        assert_eq!(cluster.client().read(0, 512), [1; 512]);
        assert_eq!(cluster.relay.log().contains("not flushed may be lost"), !returns);
    }
}

#[test]
fn by_default_a_majority_that_lost_power_goes_on_without_a_dead_member_and_has_lost_nothing() {
    for scratch in [Scratch::on_disk(), Scratch::in_memory()] {
        let mut cluster = Cluster::start_in(scratch, Fabric::Shm, "1MiB");
        cluster.restart_relay_with("recovery_grace = '100ms'");
        cluster.replicas[2].kill();
        cluster.client().write(0, &[1; 512]);
        cluster.relay.kill();
        (0..2).for_each(|index| lose_power(&mut cluster, index));
        (0..2).for_each(|index| cluster.restart_replica(index));
        cluster.relay = Process::start(&["serve", "--config", &cluster.scratch.path("relay.toml")]);
        assert_contains(&cluster.relay.log(), "going on from write 1 of epoch");
        assert_eq!(cluster.client().read(0, 512), [1; 512]);
    }
}

#[test]
fn the_next_flush_reports_writes_that_a_power_loss_may_have_taken() {
    let mut cluster = Cluster::flushing("1MiB");
    let mut clients = [cluster.client(), cluster.client()];
    clients[0].write(0, &[1; 512]);
    (0..3).for_each(|index| lose_power(&mut cluster, index));
    (0..3).for_each(|index| cluster.restart_replica(index));
    cluster.relay.await_log("are lost");
    for client in &mut clients {
        assert_eq!(client.call(Request::new(FLUSH, 0, 0), &[]), EIO);
        client.flush();
    }
    cluster.client().flush();
}

#[test]
fn a_blank_or_copied_directory_is_no_member() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.client().write(0, &[1; 512]);
    let dir = cluster.scratch.path("replica-2");
    cluster.replicas[2].stop();
    fs::remove_dir_all(&dir).unwrap();
    cluster.restart_replica(2);
    cluster.relay.await_log("A blank directory never stands in for a member");
    assert!(!fs::exists(format!("{dir}/vol0.img")).unwrap());

    cluster.replicas[2].stop();
    for name in ["vol0.img", "vol0.meta"] {
        fs::copy(cluster.scratch.path(&format!("replica-0/{name}")), format!("{dir}/{name}"))
            .unwrap();
    }
    cluster.restart_replica(2);
    cluster.relay.await_log("is a copy of the other");
    cluster.replicas[1].kill();
    cluster.await_state("no-quorum");
}

//! What a majority does and does not allow, with replicas that are frozen or killed.

use tercet_memory::POOL_BYTES_MIN;

use crate::support::cluster::{Cluster, FLUSHING, Fabric};
use crate::support::load::{Load, OnClose};
use crate::support::nbd::{Client, EIO, FLUSH, FUA, READ, Request, WRITE};
use crate::support::process::Process;
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

#[test]
fn any_two_of_three_answer() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let mut client = cluster.client();
    for index in 0..3 {
        cluster.replicas[index].freeze();
        let data = noise(index as u64, 4096);
        client.write(0, &data);
        assert_eq!(
            client.call(Request { flags: FUA, ..Request::new(WRITE, 4096, 4096) }, &data),
            0
        );
        client.flush();
        assert_eq!(client.read(0, 8192), data.repeat(2));
        cluster.replicas[index].thaw();
        cluster.await_all_current();
    }
    assert_eq!(cluster.stop_and_compare()[..4096], noise(2, 4096));
}

#[test]
fn one_of_three_answers_nothing() {
    let cluster = Cluster::build(3, Scratch::in_memory(), Fabric::Tcp, "1MiB", &[FLUSHING.into()]);
    let mut clients = [READ, WRITE, FLUSH].map(|_| cluster.client());
    cluster.replicas[1].freeze();
    cluster.replicas[2].freeze();
    clients[0].send(Request::new(READ, 8192, 512), &[]).unwrap();
    clients[1].send(Request::new(WRITE, 0, 512), &[1; 512]).unwrap();
    until("the write to reach the live replica", || (cluster.image(0)[0] == 1).then_some(()));
    clients[2].send(Request::new(FLUSH, 0, 0), &[]).unwrap();
    until("the flush to arrive", || {
        (cluster.status()["cores"][0]["operations"] == 3).then_some(())
    });
    assert!(!clients.iter().any(Client::has_input));

    cluster.replicas[2].thaw();
    clients.iter_mut().for_each(|client| assert_eq!(client.reply().unwrap(), (0, 0)));
}

#[test]
fn a_frozen_replica_holds_up_nobody_and_takes_no_memory() {
    for (victim, fabric) in [Fabric::Shm, Fabric::Tcp, Fabric::Shm].into_iter().enumerate() {
        let mut cluster = Cluster::start(fabric, "40MiB");
        let (mut client, content) = (cluster.client(), noise(1, 32 * MIB));
        let load = Load::start(&cluster.socket(), 8 * MIB, OnClose::Fail);
        client.write(8 * MIB, &content);
        cluster.await_all_current();
        let before = cluster.relay.resident_bytes();

        cluster.replicas[victim].freeze();
        (0..3).for_each(|_| client.write(8 * MIB, &content));
        load.await_answers(2000);
        let replica = cluster.volume()["replicas"][victim].take();
        assert!(replica["state"] != "current" && replica["reason"].is_string(), "{replica}");
        until("the backlog's memory to be freed", || {
            (cluster.relay.resident_bytes() < before + POOL_BYTES_MIN).then_some(())
        });

        cluster.replicas[victim].thaw();
        let history = load.finish();
        cluster.await_all_current();
        let image = cluster.stop_and_compare();
        history.check_acknowledged(&image);
        assert_same_bytes(&image[8 * MIB..], &content, "the image");
    }
}

/// The replica misses several times what the pool holds. A busy machine can make the stall too long.
#[test]
fn a_replica_that_stalls_briefly_keeps_its_place() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        let mut cluster = Cluster::start(fabric, "20MiB");
        let (mut client, content) = (cluster.client(), noise(1, 20 * MIB));
        let mut seeds = 1..;
        let last = until("a stall that costs no place", || {
            cluster.await_all_current();
            let (before, last) = (cluster.disconnections(), noise(seeds.next().unwrap(), 512));
            cluster.replicas[1].freeze();
            client.write(0, &content);
            client.write(0, &last);
            cluster.replicas[1].thaw();
            cluster.await_caught_up(&mut client);
            (cluster.disconnections() == before).then_some(last)
        });
        assert_same_bytes(
            &cluster.stop_and_compare(),
            &[&last, &content[512..]].concat(),
            "the image",
        );
    }
}

#[test]
fn killed_processes_come_back_with_everything() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let mut client = cluster.client();
    client.write(0, &[1; 4096]);
    cluster.replicas[1].kill();
    cluster.await_replica(1, "down");
    client.write(4096, &[2; 4096]);
    cluster.restart_replica(1);
    cluster.await_replica(1, "current");

    cluster.relay.kill();
    cluster.replicas.iter_mut().for_each(Process::kill);
    (0..3).for_each(|index| cluster.restart_replica(index));
    cluster.restart_relay();
    assert_eq!(cluster.client().read(0, 8192), [[1; 4096], [2; 4096]].concat());
    assert_eq!(cluster.volume()["epoch"], 2);
}

#[test]
fn a_takeover_fences_the_old_relay() {
    let cluster = Cluster::start(Fabric::Tcp, "1MiB");
    let mut old = cluster.client();
    old.write(0, &[1; 512]);
    until("all to have the write", || {
        (0..3).all(|index| cluster.image(index)[0] == 1).then_some(())
    });

    let mut uninvited = cluster.spawn_relay("second", &[]);
    uninvited.await_log("--takeover");
    uninvited.stop();
    assert_eq!(old.read(0, 512), [1; 512]);

    let successor = cluster.spawn_relay("second", &["--takeover"]);
    successor.ready_line();
    let mut new = Client::connect(&cluster.scratch.path("second/nbd.sock"));
    new.write(0, &[2; 512]);
    cluster.await_state("fenced");
    old.assert_closed();
    let refusal = Client::open(&cluster.socket(), "").err().unwrap();
    assert_contains(&refusal.to_string(), "another relay");
    assert_eq!(new.read(0, 512), [2; 512]);
}

#[test]
fn no_quorum_timeout_turns_the_wait_into_an_error() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.restart_relay_with("no_quorum_timeout = '50ms'");
    let mut client = cluster.client();
    cluster.replicas[0].kill();
    cluster.replicas[1].kill();
    assert_eq!(client.call(Request::new(WRITE, 0, 512), &[1; 512]), EIO);
    cluster.await_state("no-quorum");
    cluster.restart_replica(0);
    cluster.await_state("serving");
    client.write(0, &[2; 512]);
    assert_eq!(client.read(0, 512), [2; 512]);
}

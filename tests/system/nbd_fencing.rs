//! A relay that has lost its volume hangs up on NBD clients, which then send their requests to its
//! successor. An error in a reply would reach their applications.

use std::io::{Read, Write};
use std::thread;

use crate::support::cluster::{Cluster, Fabric};
use crate::support::nbd::{
    Client, FLUSH, OPTION_GO, READ, REPLY_ACK, Request, TRIM, WRITE, WRITE_ZEROES, export_request,
};
use crate::support::process::Process;

/// One client for each kind of request that needs the replicas, each of which has been served.
fn clients(cluster: &Cluster) -> [Client; 4] {
    let mut clients = [(); 4].map(|()| cluster.client());
    clients.iter_mut().for_each(|client| client.write(0, &[1; 512]));
    clients
}

fn send_one_of_each(clients: &mut [Client; 4]) {
    let [write, read, trim, zero] = clients;
    write.send(Request::new(WRITE, 0, 512), &[2; 512]).unwrap();
    read.send(Request::new(READ, 0, 512), &[]).unwrap();
    trim.send(Request::new(TRIM, 0, 512), &[]).unwrap();
    zero.send(Request::new(WRITE_ZEROES, 0, 512), &[]).unwrap();
}

fn take_over(cluster: &Cluster) -> Process {
    let successor = cluster.spawn_relay("second", &["--takeover"]);
    successor.ready_line();
    Client::connect(&cluster.scratch.path("second/nbd.sock")).write(0, &[3; 512]);
    successor
}

/// Returns once the relay has hung up.
#[track_caller]
fn assert_no_error(client: &mut Client) {
    while let Ok((_, error)) = client.reply() {
        assert_eq!(error, 0);
    }
    assert!(!matches!(client.0.read(&mut [0]), Ok(1..)));
}

#[test]
fn requests_that_wait_at_a_replaced_relay_get_no_reply() {
    let cluster = Cluster::start(Fabric::Tcp, "1MiB");
    let mut clients = clients(&cluster);
    let mut halfway = cluster.client();
    halfway.send(Request::new(WRITE, 0, 1024), &[2; 512]).unwrap();
    cluster.relay.freeze();
    let _successor = take_over(&cluster);
    send_one_of_each(&mut clients);
    cluster.relay.thaw();
    clients.iter_mut().chain([&mut halfway]).for_each(Client::assert_closed);
    assert_eq!(Client::connect(&cluster.scratch.path("second/nbd.sock")).read(0, 512), [3; 512]);
}

#[test]
fn a_client_that_is_admitted_during_a_takeover_gets_no_error() {
    let cluster = Cluster::start(Fabric::Tcp, "1MiB");
    let mut clients: Vec<_> =
        (0..64).map(|_| Client::greet(&cluster.socket(), 3).unwrap()).collect();
    cluster.relay.freeze();
    let _successor = take_over(&cluster);
    for client in &mut clients {
        client.send_option(OPTION_GO, &export_request("")).unwrap();
    }
    cluster.relay.thaw();
    for mut client in clients {
        let verdict = loop {
            let header = client.take(20).unwrap();
            let [kind, length] =
                [12, 16].map(|start| u32::from_be_bytes(*header[start..].first_chunk().unwrap()));
            client.take(length as usize).unwrap();
            if kind == REPLY_ACK || kind >> 31 == 1 {
                break kind;
            }
        };
        if verdict == REPLY_ACK {
            _ = client.send(Request::new(WRITE, 0, 512), &[2; 512]);
            client.assert_closed();
        }
    }
    cluster.await_state("fenced");
}

#[test]
fn a_busy_client_gets_no_error_from_a_takeover_or_a_stop() {
    for is_takeover in [true, false] {
        let mut cluster = Cluster::start(Fabric::Tcp, "1MiB");
        let mut client = cluster.client();
        let mut sender = client.0.try_clone().unwrap();
        let write = [Request::new(WRITE, 512, 512).encode(), vec![1; 512]].concat();
        let requests = [write, Request::new(FLUSH, 0, 0).encode()].concat();
        thread::scope(|scope| {
            scope.spawn(move || while sender.write_all(&requests).is_ok() {});
            assert_eq!(client.reply().unwrap(), (0, 0));
            let replies = scope.spawn(|| assert_no_error(&mut client));
            let _successor = is_takeover.then(|| take_over(&cluster));
            if !is_takeover {
                cluster.relay.stop();
            }
            replies.join().unwrap();
        });
    }
}

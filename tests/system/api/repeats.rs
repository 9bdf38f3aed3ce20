//! Requests that come twice, and callers that do not wait, on a relay without etcd.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use super::{cluster, encoded, up};
use crate::support::cluster::Cluster;
use crate::support::nbd::Client;
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_contains, noise, until};

#[test]
fn a_volume_is_created_grown_and_deleted_once_however_often_that_is_asked() {
    let scratch = Scratch::in_memory();
    let (mut tercet, api) = up(&scratch);
    let (create, spec) = ("PUT /v1/volumes/db", json!({"size_bytes": MIB, "durability": "flush"}));
    let mut answers = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| api.send(create, &spec, &[]))).map(|it| it.join().unwrap())
    });
    answers.sort_by_key(|(status, _)| *status);
    assert_eq!(answers.each_ref().map(|(status, _)| *status), [200, 200, 200, 201]);
    let id = api.get("/v1/volumes/db")["id"].take();
    assert!(answers.iter().all(|(_, answer)| answer["id"] == id));
    Client::open(&scratch.path("up/nbd.sock"), "db").unwrap().write(0, &[7; 512]);

    tercet.stop();
    let (_tercet, api) = up(&scratch);
    assert!(api.was_done(create, spec.clone()));
    assert_eq!(Client::open(&scratch.path("up/nbd.sock"), "db").unwrap().read(0, 512), [7; 512]);
    let other = json!({"size_bytes": MIB, "durability": "always"});
    assert_contains(&api.refuses(409, "volume-exists", create, other), "`durability` differs");

    let grow = |size: usize| api.was_done("POST /v1/volumes/db/grow", json!({"size_bytes": size}));
    assert_eq!([2, 2, 3, 2].map(|count| grow(count * MIB)), [false, true, false, true]);
    assert_eq!(api.get("/v1/volumes/db")["size_bytes"], 3 * MIB);
    api.expect(200, "PATCH /v1/volumes/db", json!({"repair_rate_bytes": 2 * MIB}));
    assert_eq!(api.get("/v1/volumes/db")["repair_rate_bytes"], 2 * MIB);

    let delete = format!("DELETE /v1/volumes/db?id={}", id.as_str().unwrap());
    assert_eq!([(); 2].map(|()| api.was_done(&delete, Value::Null)), [false, true]);
    api.refuses(404, "no-such-volume", "GET /v1/volumes/db", Value::Null);
    let namesake = api.expect(201, create, spec)["id"].take();
    assert!(api.was_done(&delete, Value::Null));
    assert_eq!(api.get("/v1/volumes/db")["id"], namesake);
    until("the events", || {
        let history = api.get("/v1/events?volume=db");
        let words = history["entries"].as_array()?.iter().filter_map(|it| it["event"].as_str());
        let words: Vec<_> = words.filter(|word| ["created", "started"].contains(word)).collect();
        (words == ["created"; 2]).then_some(())
    });
    assert_eq!(api.get(&format!("/v1/events?since_unix_ms={}", i64::MAX))["entries"], json!([]));
}

fn member_ids(cluster: &Cluster) -> Vec<Value> {
    let volume = cluster.volume();
    volume["replicas"].as_array().unwrap().iter().map(|replica| replica["id"].clone()).collect()
}

#[test]
fn a_repeated_change_of_members_leaves_the_members_as_they_are() {
    let (mut cluster, api) = cluster();
    let data = noise(1, MIB);
    cluster.client().write(0, &data);
    let (add, addresses) = ("POST /v1/volumes/vol0/members", cluster.addresses.clone());
    cluster.replicas[2].stop();
    fs::remove_dir_all(cluster.scratch.path("replica-2")).unwrap();
    cluster.restart_replica(2);
    // A blank disk at a member's address must not pass for that member.
    api.refuses(409, "replica-occupied", add, json!({"address": addresses[2]}));

    let spare = cluster.add_replica();
    let remove = format!("DELETE /v1/volumes/vol0/members/{}", encoded(&spare));
    for (request, body) in [
        (add, json!({"address": addresses[2], "replaces": addresses[2]})),
        (add, json!({"address": spare, "replaces": addresses[0]})),
        (add, json!({"address": addresses[0]})),
        (&remove, Value::Null),
    ] {
        let before = member_ids(&cluster);
        assert!(!api.was_done(request, body.clone()), "{body}");
        cluster.await_all_current();
        let after = member_ids(&cluster);
        assert!(api.was_done(request, body.clone()), "{body}");
        assert!(before != after && after == member_ids(&cluster), "{body}");
    }
    // The new member is there, but the old one has not gone.
    let body = json!({"address": addresses[0], "replaces": addresses[1]});
    api.refuses(409, "replica-occupied", add, body);
    let report = api.expect(200, "POST /v1/volumes/vol0/verify", json!({}));
    assert_eq!([&report["differing_bytes"], &report["size_bytes"]], [0, 4 * MIB]);
    assert_eq!(cluster.client().read(0, MIB), data);
}

#[test]
fn a_change_goes_on_when_its_caller_hangs_up_or_is_told_to_come_back() {
    let (mut cluster, api) = cluster();
    let (spare, add) = (cluster.add_replica(), "POST /v1/volumes/vol0/members");
    // The repair takes some seconds at this rate, so the caller leaves in the middle of it.
    cluster.client().write(0, &noise(1, 4 * MIB));
    api.expect(200, "PATCH /v1/volumes/vol0", json!({"repair_rate_bytes": MIB}));
    let body = json!({"address": spare, "replaces": cluster.addresses[0]}).to_string();
    let mut stream = TcpStream::connect(&api.address).unwrap();
    write!(
        stream,
        "{add} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {}\r\n\
         Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        api.token,
        body.len()
    )
    .unwrap();
    let has = |address: &str| cluster.volume()["replicas"].to_string().contains(address);
    until("the change to begin", || has(&spare).then_some(()));
    drop(stream);
    until("the old member to go", || (!has(&cluster.addresses[0])).then_some(()));

    cluster.replicas[1].freeze();
    let (create, spec) = ("PUT /v1/volumes/db", json!({"size_bytes": MIB}));
    assert_eq!(api.send(create, &spec, &["--header", "Prefer: wait=0"]).0, 202);
    cluster.replicas[1].thaw();
    until("the volume", || (api.curl("GET /v1/volumes/db/ready", &[]).0 == 200).then_some(()));
    assert!(api.was_done(create, spec));
}

#[test]
fn a_repeated_eviction_spares_a_client_that_has_come_since() {
    let scratch = Scratch::in_memory();
    let (_tercet, api) = up(&scratch);
    let connect = || {
        let mut client = Client::connect(&scratch.path("up/nbd.sock"));
        client.flush();
        (client, api.get("/v1/volumes/vol0/clients")["clients"][0].take())
    };
    let (mut first, listed) = connect();
    let (address, since) = (encoded(listed["address"].as_str().unwrap()), &listed["since_unix_ms"]);
    let evict = format!("DELETE /v1/volumes/vol0/clients/{address}?since_unix_ms={since}");
    assert!(!api.was_done(&evict, Value::Null));
    first.assert_closed();
    let (mut second, listed_later) = connect();
    assert_eq!(listed_later["address"], listed["address"]);
    assert!(api.was_done(&evict, Value::Null));
    second.flush();
}

#[cfg(feature = "etcd")]
#[test]
fn only_the_loss_that_was_shown_is_accepted_and_until_then_the_relay_is_not_ready() {
    use super::{Api, LISTEN};
    use crate::support::cluster::FLUSHING;
    use crate::support::scratch::remove_notes;

    let mut cluster = Cluster::flushing("1MiB");
    cluster.replicas[2].stop();
    let mut client = cluster.client();
    client.write(0, &[1; 512]);
    client.flush();
    cluster.relay.kill();
    cluster.replicas[..2].iter_mut().for_each(|replica| replica.kill());
    remove_notes(cluster.scratch.path("replica-0").as_ref());
    [0, 2].into_iter().for_each(|index| cluster.restart_replica(index));
    // It prints no address before it is ready.
    let address = format!("{}:7600", crate::support::unused_host());
    cluster.relay = cluster.spawn_relay("relay", &[FLUSHING, LISTEN[0], &address]);
    let api = Api::at(address, &cluster.scratch);
    cluster.relay.await_log("1 of the 2 members that answer lost power");
    api.refuses(503, "not-running", "GET /ready", Value::Null);
    api.refuses(503, "not-serving", "GET /v1/volumes/vol0/ready", Value::Null);

    let (accept, loss) = ("POST /v1/volumes/vol0/accept-loss", api.get("/v1/volumes/vol0/loss"));
    assert_contains(loss["message"].as_str().unwrap(), "would go on from write");
    api.refuses(409, "conflict", accept, json!({"loss_id": "an earlier one"}));
    assert!(!api.was_done(accept, json!({"loss_id": loss["loss_id"]})));
    cluster.relay.ready_line();
    api.get("/ready");
    assert!(api.was_done(accept, json!({"loss_id": loss["loss_id"]})));
}

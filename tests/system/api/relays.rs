//! Two relays of one etcd, each with an API.

use std::process::Command;

use serde_json::{Value, json};

use super::commands::command_at;
use super::{Api, encoded, token};
use crate::support::cluster::SECRET;
use crate::support::etcd::start_etcd_in;
use crate::support::nbd::Client;
use crate::support::process::{Process, SHARED_HOST};
use crate::support::scratch::Scratch;
use crate::support::tools::have;
use crate::support::unused_host;
use crate::support::{MIB, until};

const PROXY_CONFIG: &str = include_str!("../../../deploy/haproxy.cfg");
pub(crate) const NAMES: [&str; 2] = ["a", "b"];

/// Three hosts, `h0` to `h2`, and two relays that have no volume yet.
pub(crate) struct Site {
    pub relays: [Process; 2],
    pub apis: [Api; 2],
    pub hosts: [Process; 3],
    /// The relays' loopback addresses.
    addresses: [String; 2],
    _etcd: Process,
    pub scratch: Scratch,
}

impl Site {
    pub(crate) fn start() -> Option<Self> {
        have(&["etcd"]).then_some(())?;
        let (scratch, addresses) = (Scratch::in_memory(), [(); 2].map(|()| unused_host()));
        let (etcd, secret) =
            (start_etcd_in(&scratch, &addresses[0]), scratch.write("secret", SECRET));
        let endpoint = format!("{}:23790", addresses[0]);
        let spawn = |role: &str, name: &str, flags: &str| {
            let dir = scratch.path(name);
            let common = [role, "--dir", &dir, "--name", name, "--etcd", &endpoint];
            let flags: Vec<_> = flags.split(' ').collect();
            Process::spawn(
                &[&common[..], &["--secret-file", &secret], &flags, &SHARED_HOST].concat(),
            )
        };
        let hosts = [0, 1, 2].map(|index| {
            let flags = format!("--zone z{index} --listen tcp:{}:740{index}", addresses[0]);
            spawn("replica", &format!("h{index}"), &flags)
        });
        let relays = [0, 1].map(|index| {
            let flags =
                format!("--api {0}:7600 --nbd tcp:{0}:10809 --metrics {0}:9400", addresses[index]);
            spawn("relay", NAMES[index], &flags)
        });
        let apis = addresses.each_ref().map(|address| Api::at(format!("{address}:7600"), &scratch));
        for (relay, api) in relays.iter().zip(&apis) {
            relay.ready_line();
            until("the hosts and the relays to register", || {
                let status = api.get("/v1/status");
                let up = status["hosts"].as_array()?.iter().filter(|host| host["state"] == "up");
                (up.count() == 3 && status["etcd"]["relays"] == json!(NAMES)).then_some(())
            });
        }
        Some(Self { relays, apis, hosts, addresses, _etcd: etcd, scratch })
    }

    /// Makes a volume, and returns when both relays know that `a` serves it.
    pub(crate) fn create(&self, name: &str, copies: usize) {
        let spec = json!({"size_bytes": MIB, "copies": copies});
        self.apis[0].expect(201, &format!("PUT /v1/volumes/{name}"), spec);
        self.apis[0].expect(200, &format!("POST /v1/volumes/{name}/handover"), json!({"to": "a"}));
        self.await_server(name, 0);
    }

    #[track_caller]
    pub(crate) fn await_server(&self, volume: &str, relay: usize) {
        until(&format!("{} alone to serve {volume}", NAMES[relay]), || {
            let agrees = |(index, api): (usize, &Api)| {
                let served_by =
                    api.curl(&format!("GET /v1/volumes/{volume}"), &[]).1["served_by"].take();
                let ready = api.curl(&format!("GET /v1/volumes/{volume}/ready"), &[]).0;
                served_by == NAMES[relay] && ready == if index == relay { 200 } else { 503 }
            };
            self.apis.iter().enumerate().all(agrees).then_some(())
        });
    }

    /// A command for a relay's API. `words` has no quotes.
    pub(crate) fn command(&self, relay: usize, words: &str) -> Process {
        command_at(&self.apis[relay].address, &self.scratch.path("secret"), words)
    }
}

#[test]
fn a_repeat_at_the_other_relay_finds_its_work_done() {
    let Some(site) = Site::start() else { return };
    let [a, b] = &site.apis;
    ["db", "logs"].into_iter().for_each(|name| site.create(name, 3));
    let again = b.expect(200, "PUT /v1/volumes/db", json!({"size_bytes": MIB, "copies": 3}));
    assert_eq!(again["id"], a.get("/v1/volumes/db")["id"]);
    let grow = |api: &Api| api.was_done("POST /v1/volumes/db/grow", json!({"size_bytes": 2 * MIB}));
    assert_eq!([grow(b), grow(a)], [false, true]);

    let empty_a = "POST /v1/relays/a/handover";
    assert!(!b.was_done(empty_a, json!({"volume": "db"})));
    site.await_server("db", 1);
    site.await_server("logs", 0);
    assert!(!a.was_done(empty_a, json!({})));
    site.await_server("logs", 1);
    assert!(a.was_done(empty_a, json!({})) && b.was_done(empty_a, json!({})));
    site.await_server("db", 1);
    a.refuses(404, "no-such-relay", "POST /v1/volumes/db/handover", json!({"to": "c"}));

    let delete = format!("DELETE /v1/volumes/db?id={}", again["id"].as_str().unwrap());
    assert_eq!([a, b].map(|api| api.was_done(&delete, Value::Null)), [false, true]);
    site.create("db", 1);
    assert!(b.was_done(&delete, Value::Null));
    site.await_server("db", 0);
}

#[test]
fn a_command_of_many_steps_takes_them_all_though_nobody_waits() {
    let Some(site) = Site::start() else { return };
    let volumes = ["v0", "v1", "v2", "v3"];
    volumes.into_iter().for_each(|name| site.create(name, 1));
    let begin = |request| {
        let (status, answer) =
            site.apis[0].send(request, &json!({}), &["--header", "Prefer: wait=0"]);
        assert!(status == 202 || status == 200, "{answer}");
    };
    begin("POST /v1/relays/a/handover");
    volumes.into_iter().for_each(|name| site.await_server(name, 1));
    (0..3).for_each(|_| begin("POST /v1/rebalance"));
    until("each relay to have two", || {
        let relays = site.apis[1].get("/v1/status?limit=0")["summary"]["relays"].take();
        NAMES.iter().all(|&name| relays[name]["healthy"] == 2).then_some(())
    });
}

#[test]
fn a_host_is_drained_resumed_and_removed_and_each_may_be_asked_twice() {
    let Some(mut site) = Site::start() else { return };
    site.create("db", 2);
    let hosts = |site: &Site| site.apis[1].get("/v1/hosts")["hosts"].as_array().unwrap().clone();
    let index = hosts(&site).iter().position(|host| host["copies"] == 1).unwrap();
    let address = encoded(hosts(&site)[index]["address"].as_str().unwrap());
    for (step, state) in [("drain", "drained"), ("resume", "up"), ("drain", "drained")] {
        for api in &site.apis {
            api.expect(200, &format!("POST /v1/hosts/{address}/{step}"), Value::Null);
        }
        until(state, || (hosts(&site)[index]["state"] == state).then_some(()));
        assert_eq!(hosts(&site)[index]["copies"], 0);
    }
    site.hosts[index].stop();
    let [a, b] = &site.apis;
    let remove = format!("DELETE /v1/hosts/h{index}");
    until("the removal", || (b.curl(&remove, &[]).0 == 200).then_some(()));
    assert!(b.was_done(&remove, Value::Null));
    assert_eq!(hosts(&site).len(), 2);
    a.refuses(404, "no-such-host", "POST /v1/hosts/h7/drain", Value::Null);
    a.refuses(
        409,
        "no-room",
        "PUT /v1/volumes/big",
        json!({"size_bytes": 1u64 << 45, "copies": 2}),
    );
    a.expect(200, "POST /v1/rebalance", json!({}));
    assert_eq!(site.command(0, "host list").succeeds().lines().count(), 3);
}

#[test]
fn the_example_proxy_follows_a_volume_through_a_handover_and_a_death() {
    let Some(mut site) = Site::start().filter(|_| have(&["haproxy"])) else { return };
    site.create("vol0", 3);
    let (socket, front) = (site.scratch.path("proxy.sock"), format!("{}:7600", unused_host()));
    let config = PROXY_CONFIG
        .replace("bind :10809", &format!("bind {socket}"))
        .replace("bind :7600", &format!("bind {front}"))
        .replace("node1:", &format!("{}:", site.addresses[0]))
        .replace("node2:", &format!("{}:", site.addresses[1]));
    let _proxy = Process::of(
        Command::new("/usr/sbin/haproxy")
            .args(["-db", "-n", "100", "-f", &site.scratch.write("haproxy.cfg", config)])
            .env("TERCET_READINESS_TOKEN", token(&site.scratch, &["--readiness"])),
    );
    // A proxy that only took turns would send every other client to the standby.
    let await_proxy = || {
        until("the proxy to find the relay", || {
            (0..6).map(|_| Client::open(&socket, "vol0").ok()).collect::<Option<Vec<_>>>()?.pop()
        })
    };
    await_proxy().write(0, &[1; 512]);
    assert_eq!(site.command(0, "handover --volume vol0").succeeds(), "b serves vol0\n");
    await_proxy().write(512, &[2; 512]);
    site.relays[1].kill();
    assert_eq!(await_proxy().read(0, 1024), [[1; 512], [2; 512]].concat());
    let front = Api::at(front, &site.scratch);
    until("the proxy to leave the dead relay out", || {
        (0..4).all(|_| front.curl("GET /v1/volumes/vol0/ready", &[]).0 == 200).then_some(())
    });
}

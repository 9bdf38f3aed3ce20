//! `--metrics`, and the alerts, the dashboard and the page that name them.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::scrub::{filled, rot};
use crate::support::cluster::{Cluster, Fabric, up};
use crate::support::process::{Process, SHARED_HOST, command_in, refusal, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};
use crate::support::{MIB, WAIT_TIMEOUT, assert_contains, noise, until};

const ALERTS: &str = include_str!("../../deploy/monitoring/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../deploy/monitoring/alerts.test.yml");
const DASHBOARD: &str = include_str!("../../deploy/monitoring/dashboard.json");
const MANUAL: &str = include_str!("../../docs/monitoring.md");
const LISTEN: [&str; 2] = ["--metrics", "127.0.0.1:0"];

fn ask(address: &str, request: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    // A refusal may end in a reset.
    _ = stream.write_all(format!("{request} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes());
    _ = stream.read_to_string(&mut answer);
    answer
}

pub(crate) fn scrape(address: &str) -> String {
    scrape_path(address, "/metrics")
}

pub(crate) fn scrape_path(address: &str, path: &str) -> String {
    let answer = ask(address, &format!("GET {path}"));
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert_contains(head, "200 OK\r\ncontent-type: text/plain; version=0.0.4");
    body.into()
}

#[track_caller]
pub(crate) fn value(metrics: &str, series: &str) -> f64 {
    let found = metrics.lines().find_map(|line| line.strip_prefix(&format!("tercet_{series} ")));
    found.unwrap_or_else(|| panic!("{series} is not in:\n{metrics}")).parse().unwrap()
}

/// The families that a text names.
fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let names = words.filter(|word| word.starts_with("tercet_"));
    names
        .map(|name| {
            let family =
                ["_bucket", "_sum", "_count"].iter().find_map(|end| name.strip_suffix(end));
            family.filter(|family| family.ends_with("_seconds")).unwrap_or(name)
        })
        .collect()
}

#[test]
fn every_metric_is_well_formed_and_documented_and_none_is_made_up() {
    let scratch = Scratch::in_memory();
    let name = r#"a "b" \n {é}"#;
    let config = format!(
        "dir = 'relay'\nmetrics = '127.0.0.1:0'\n\
         [[volume]]\nname = '{name}'\nsize = '1MiB'\niops = 1000\nbandwidth = '1GiB'\n\
         replicas = ['local:a', \"local:b\\nc\"]\n"
    );
    let serve = ["serve", "--config", &scratch.write("tercet.toml", config)];
    let tercet = Process::start(&[&serve[..], &SHARED_HOST].concat());
    let metrics = until("a scrub, and the replicas' space", || {
        command_in(&scratch.path("relay"), "verify --repair").outcome();
        let metrics = scrape(&tercet.address("metrics"));
        let has = |name| metrics.contains(name);
        (has("scrub_finished") && has("replica_free_bytes")).then_some(metrics)
    });
    assert_eq!(value(&metrics, r#"volume_size_bytes{volume="a \"b\" \\n {é}"}"#), 1_048_576.0);

    let mut exported = names(&metrics);
    if status(&scratch.path("relay"))["cores"][0]["cycles"] == "unavailable" {
        exported.insert("tercet_core_hardware_events_total");
    }
    check_names(&exported, |name| {
        !is_of_hosts(name) && !is_of_mirrors(name) && !is_of_certificates(name)
    });
    check_format(&scratch, &metrics);
}

fn is_of_hosts(name: &str) -> bool {
    name.starts_with("tercet_host_")
}

fn is_of_mirrors(name: &str) -> bool {
    name.starts_with("tercet_mirror_")
}

fn is_of_certificates(name: &str) -> bool {
    name.starts_with("tercet_certificate_")
}

/// Only a process with certificates has these.
pub(crate) fn check_certificate_metrics(scratch: &Scratch, metrics: &str) {
    check_names(&names(metrics), is_of_certificates);
    check_format(scratch, metrics);
}

/// Only a volume with a mirror has these.
pub(crate) fn check_mirror_metrics(scratch: &Scratch, metrics: &str) {
    check_names(&names(metrics), is_of_mirrors);
    check_format(scratch, metrics);
}

/// Only a cluster with etcd has these.
#[cfg(feature = "etcd")]
pub(crate) fn check_host_metrics(scratch: &Scratch, metrics: &str) {
    check_names(&names(metrics), is_of_hosts);
    check_format(scratch, metrics);
}

fn check_names(exported: &BTreeSet<&str>, is_meant: fn(&str) -> bool) {
    let meant = |all: &BTreeSet<&str>| {
        all.iter()
            .filter(|name| is_meant(name))
            .map(|name| name.to_string())
            .collect::<BTreeSet<_>>()
    };
    assert_eq!(meant(&names(MANUAL)), meant(exported));
    for text in [ALERTS, ALERT_TESTS, DASHBOARD] {
        assert!(!meant(&names(text)).is_empty());
        assert_eq!(meant(&names(text)).difference(&meant(exported)).next(), None);
    }
}

fn check_format(scratch: &Scratch, metrics: &str) {
    if have(&["promtool"]) {
        run("sh", &["-c", "promtool check metrics < \"$0\"", &scratch.write("metrics", metrics)]);
    }
}

#[test]
fn a_replica_that_the_majority_hides_shows_in_the_metrics() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.relay.stop();
    cluster.relay = cluster.spawn_relay("relay", &LISTEN);
    let address = cluster.relay.address("metrics");
    cluster.await_all_current();
    cluster.replicas[2].freeze();
    let mut client = cluster.client();
    (0..20).for_each(|_| client.write(0, &[1; 4096]));
    let of = |name: &str, index: usize, more: &str| {
        format!("replica_{name}{{volume=\"vol0\",replica=\"{}\"{more}}}", cluster.addresses[index])
    };
    let expected = [
        (of("lag_writes", 2, ""), 20.0),
        (of("lag_writes", 0, ""), 0.0),
        (of("state", 0, ",state=\"current\""), 1.0),
        (of("state", 2, ",state=\"current\""), 0.0),
        ("volume_available{volume=\"vol0\"}".into(), 1.0),
        ("volume_current_members{volume=\"vol0\"}".into(), 2.0),
        ("volume_failures_tolerated{volume=\"vol0\"}".into(), 0.0),
        ("core_written_bytes_total{core=\"0\"}".into(), 81_920.0),
    ];
    let metrics = until("the lag", || {
        Some(scrape(&address))
            .filter(|metrics| expected.iter().all(|(series, want)| value(metrics, series) == *want))
    });

    let latency = cluster.volume()["replicas"][0]["latency_ns"].take();
    assert_eq!(latency["count"], value(&metrics, &of("write_latency_seconds_count", 0, "")) as u64);
    for bound in (10..=33).map(|power| 1u64 << power) {
        let buckets = latency["buckets"].as_array().unwrap().iter();
        let below = buckets.filter(|bucket| bucket[0].as_u64().unwrap() <= bound);
        let series =
            of("write_latency_seconds_bucket", 0, &format!(",le=\"{}\"", bound as f64 / 1e9));
        assert_eq!(
            value(&metrics, &series),
            below.map(|bucket| bucket[1].as_f64().unwrap()).sum::<f64>()
        );
    }
}

#[test]
fn bad_blocks_are_counted_for_their_replica_and_lost_ones_for_the_volume() {
    let mut cluster = filled(Scratch::in_memory(), "4MiB", &noise(1, MIB));
    cluster.relay.stop();
    cluster.relay = cluster.spawn_relay("relay", &LISTEN);
    let address = cluster.relay.address("metrics");
    cluster.await_all_current();
    let _images = [(1, 0), (0, 8192), (1, 8192), (2, 8192)]
        .map(|(index, offset)| rot(&cluster.scratch.path(&format!("replica-{index}")), offset));
    assert_eq!(cluster.command("verify --repair").outcome().0, Some(1));
    let of = |name: &str, index: usize| {
        format!("replica_{name}{{volume=\"vol0\",replica=\"{}\"}}", cluster.addresses[index])
    };
    let expected = [
        (of("bad_blocks_total", 0), 1),
        (of("bad_blocks_total", 1), 2),
        (of("mended_blocks_total", 0), 0),
        (of("mended_blocks_total", 1), 1),
        (of("damaged_blocks", 1), 1),
        (of("promised_bytes", 2), 4 * MIB),
        ("volume_lost_bytes{volume=\"vol0\"}".into(), 4096),
    ];
    let metrics = until("the space", || {
        Some(scrape(&address)).filter(|metrics| metrics.contains(&of("promised_bytes", 2)))
    });
    for (series, wanted) in expected {
        assert_eq!(value(&metrics, &series), wanted as f64, "{series}");
    }
}

#[test]
fn idle_and_mistaken_scrapers_hold_nothing_up() {
    let scratch = Scratch::in_memory();
    let (mut tercet, mut client) = up(&scratch, &[&LISTEN[..], &["--size", "1MiB"]].concat());
    let (address, descriptors) = (tercet.address("metrics"), tercet.descriptors());
    let mut idle: Vec<_> = (0..100).map(|_| TcpStream::connect(&address).unwrap()).collect();
    idle[99].write_all(b"GET /metr").unwrap();
    assert_contains(&scrape(&address), "tercet_build_info");
    assert!(tercet.descriptors() < descriptors + 40);
    client.write(0, &[1; 512]);
    assert_eq!(status(&scratch.path("up"))["volumes"][0]["name"], "vol0");

    for (request, code) in [
        ("GET /", "404"),
        ("GET /metrics?volume=other", "404"),
        ("POST /metrics", "405"),
        ("\0", "400"),
    ] {
        assert_contains(&ask(&address, request), &format!("HTTP/1.1 {code}"));
    }
    assert!(!ask(&address, &format!("GET /metrics?{}", "x".repeat(50_000))).contains("200 OK"));
    assert!(ask(&address, "HEAD /metrics").ends_with("\r\n\r\n"));
    tercet.stop();
}

#[test]
fn a_port_that_is_taken_is_named() {
    let (scratch, taken) = (Scratch::in_memory(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap().to_string();
    let said = refusal(&["up", "--dir", &scratch.path("up"), "--size=1MiB", "--metrics", &address]);
    assert_contains(&said, &format!("metrics listener {address}"));
    assert_contains(&said, "in use");
}

#[test]
fn the_alerts_pass_their_tests_and_the_dashboards_queries_parse() {
    for alert in ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert_contains(MANUAL, &format!("`{alert}`"));
        assert_contains(ALERT_TESTS, &format!("alertname=\"{alert}\""));
    }
    if !have(&["promtool"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter_map(|panel| panel["targets"].as_array()).flatten();
    let rules = targets.enumerate().map(|(index, target)| {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        json!({"record": format!("query_{index}"), "expr": query})
    });
    let queries = json!({"groups": [{"name": "dashboard", "rules": rules.collect::<Vec<_>>()}]});
    let queries = scratch.write("queries.yml", queries.to_string());
    run("promtool", &["check", "rules", &queries, &scratch.write("alerts.yml", ALERTS)]);
    run("promtool", &["test", "rules", &scratch.write("alerts.test.yml", ALERT_TESTS)]);
}

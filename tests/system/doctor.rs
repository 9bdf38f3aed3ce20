//! `tercet doctor`, against real peers. Its unit tests cover the hosts that this one is not.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::{fs, thread};

use serde_json::Value;

use crate::support::assert_contains;
use crate::support::cluster::{Cluster, Fabric};
use crate::support::nbd::Client;
use crate::support::process::{Process, SHARED_HOST, TERCET};
use crate::support::scratch::Scratch;

/// Each finding on a line. The exit code must agree with them.
fn doctor(flags: &[&str]) -> Vec<String> {
    let output = Command::new(TERCET).args(["doctor", "--json"]).args(flags).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap();
    let errors = findings.iter().filter(|finding| finding["level"] == "error").count();
    assert_eq!(report["errors"], errors);
    assert_eq!(output.status.code(), Some((errors > 0).into()), "{report:#}");
    let line = |finding: &Value| {
        assert_eq!(finding["level"] == "ok", finding["fix"].is_null(), "{finding}");
        ["level", "check", "found", "fix"].map(|key| finding[key].as_str().unwrap_or("")).join(" ")
    };
    findings.iter().map(line).collect()
}

#[track_caller]
fn assert_count(findings: &[String], count: usize, parts: &[&str]) {
    let matching = findings.iter().filter(|line| parts.iter().all(|part| line.contains(part)));
    assert_eq!(matching.count(), count, "{parts:?} in {findings:#?}");
}

#[test]
fn a_host_is_examined_without_a_config() {
    let findings = doctor(&[]);
    assert_count(&findings, 0, &["error "]);
    let script = "ulimit -l 64 && exec \"$0\" doctor";
    let output = Command::new("bash").args(["-c", script, TERCET]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    for check in "rdma memlock hugepages io_uring numa isolation governor quota".split(' ') {
        assert!(text.lines().any(|line| line.split_whitespace().nth(1) == Some(check)), "{text}");
    }
    assert_contains(&text, "64.0 KiB");
}

#[test]
fn replicas_are_reached_and_left_as_they_were() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let mut client = Client::connect(&cluster.scratch.path("relay/nbd.sock"));
    // The running relay knows of two replicas more than this does.
    let config = format!(
        "dir = 'relay'\nsecret_file = 'secret'\n[[volume]]\nname = 'vol0'\nreplicas = {:?}",
        &cluster.addresses[..1]
    );
    let config = cluster.scratch.write("relay.toml", config);
    let findings = doctor(&["--config", &config]);
    assert_count(&findings, 1, &["ok config"]);
    assert_count(&findings, 3, &["ok replica shm:", "held: 1 of 1"]);
    client.write(0, &[1; 512]);

    let wrong = cluster.scratch.write("wrong", "the secret of another cluster");
    let findings = doctor(&["--config", &config, "--secret-file", &wrong]);
    assert_count(&findings, 3, &["error replica", "wrong secret", "copy one secret"]);

    cluster.replicas[2].kill();
    let findings = doctor(&["--config", &config]);
    assert_count(&findings, 2, &["ok replica"]);
    assert_count(&findings, 1, &["error replica", &cluster.addresses[2], "start the replica"]);

    let (secret, dir) = (cluster.scratch.path("secret"), cluster.scratch.path("blank"));
    let listen = ["--listen", "tcp:127.0.0.1:0", "--listen", &cluster.addresses[2]];
    let role = ["replica", "--dir", &dir, "--secret-file", &secret];
    let blank = Process::start(&[&role[..], &listen, &SHARED_HOST].concat());
    let ask = |one: &str, other: &str| doctor(&["--secret-file", &secret, "--replica", one, other]);
    let tcp = blank.address("replica");
    assert_count(&ask(&cluster.addresses[0], &tcp), 1, &["error volume", "holds none", "mounted"]);
    assert_count(&ask(&cluster.addresses[2], &tcp), 1, &["error volume", "the same replica"]);
    assert!(!fs::exists(format!("{dir}/vol0.meta")).unwrap());
}

/// A server that answers one request with this body.
fn answering(body: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert_eq!(request[0], "GET /health HTTP/1.0");
        write!(stream, "HTTP/1.0 200 OK\r\n\r\n{body}").unwrap();
    });
    address
}

#[test]
fn each_endpoint_of_etcd_is_asked_for_its_health() {
    let endpoints = [r#"{"health":"true"}"#, r#"{"health":"false"}"#, "<html>"].map(answering);
    let findings = doctor(&["--etcd", &endpoints.join(",")]);
    assert_count(&findings, 1, &["ok etcd", &endpoints[0]]);
    assert_count(&findings, 1, &["error etcd", &endpoints[1], "not healthy"]);
    assert_count(&findings, 1, &["error etcd", &endpoints[2], "not etcd"]);
}

#[test]
fn a_config_that_cannot_start_is_an_error_and_the_host_is_still_examined() {
    let scratch = Scratch::in_memory();
    let config =
        scratch.write("tercet.toml", "dir = 'data'\n[[replica]]\nlisten = 'tcp:0.0.0.0:0'");
    let findings = doctor(&["--config", &config]);
    assert_count(&findings, 1, &["error config", "`secret_file`"]);
    assert_count(&findings, 1, &[" hugepages "]);
}

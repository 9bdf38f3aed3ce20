//! `tercet bench fabric`. Nothing here depends on how fast it runs.

use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::cluster::{SECRET, up};
use crate::support::process::{Process, SHARED_HOST, TERCET, bench, refusal};
use crate::support::scratch::Scratch;
use crate::support::tools::run;

fn listen(address: &str, flags: &[&str]) -> (Process, String) {
    let server =
        Process::start(&[&["bench", "fabric", "--listen", address], flags, &SHARED_HOST].concat());
    let address = server.address("bench");
    (server, address)
}

/// Two servers, against two clients here and then against themselves as clients.
fn every_pair_has_a_result(address: impl Fn(&str) -> String) {
    let scratch = Scratch::in_memory();
    let secret = format!("--secret-file={}", scratch.write("secret", SECRET));
    let [(mut first, one), (_second, other)] =
        ["a", "b"].map(|name| listen(&address(&scratch.path(name)), &[&secret]));
    for clients in ["--clients 2".into(), format!("--stream --from {one} {other}")] {
        let flags = format!(
            "{secret} --connect {one} {other} {clients} --size 0,4k,128k --time 1ms --warmup 1ms"
        );
        let results = bench("fabric", &flags);
        let runs = results["runs"].as_array().unwrap();
        assert_eq!(runs.iter().map(|run| &run["size"]).collect::<Vec<_>>(), [0, 4096, 131_072]);
        for run in runs {
            let pairs = run["pairs"].as_array().unwrap();
            let names: Vec<_> =
                pairs.iter().map(|pair| [&pair["client"], &pair["server"]]).collect();
            assert_eq!(
                json!(names),
                json!([["c0", "s0"], ["c0", "s1"], ["c1", "s0"], ["c1", "s1"]])
            );
            let ops = |figures: &Value| figures["ops"].as_u64().unwrap();
            // However little of that millisecond a client had a CPU for.
            assert!(pairs.iter().all(|pair| ops(pair) > 0), "{run}");
            assert!(ops(run) == pairs.iter().map(ops).sum::<u64>(), "{run}");
        }
        assert!(results["latency_ns"]["p50"].as_u64() > Some(0));
    }
    first.stop();
}

#[test]
fn every_pair_has_a_result_over_shm() {
    every_pair_has_a_result(|path| format!("shm:{path}"));
}

#[test]
fn every_pair_has_a_result_over_tcp() {
    every_pair_has_a_result(|_| "tcp:127.0.0.1:0".into());
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "all_lab_tests_pass runs it"]
fn both_benchmarks_run_over_rdma() {
    use crate::support::cluster::{Cluster, Fabric};
    use crate::support::lab;

    lab::run(|| {
        every_pair_has_a_result(|_| format!("rdma:{}:0", lab::address()));
        let cluster = Cluster::start(Fabric::Rdma, "2MiB");
        let target = format!(
            "--connect {} --secret-file {}",
            cluster.native(),
            cluster.scratch.path("secret")
        );
        let results = bench(
            "volume",
            &format!("{target} --rw randrw --bs 4k,64k --depth 16 --time 300ms --verify"),
        );
        assert_eq!(results["setup"]["provider"], "rdma");
    });
}

#[test]
fn the_columns_are_those_of_perftest() {
    let (_server, address) = listen("tcp:127.0.0.1:0", &[]);
    let table = |flag| {
        run(TERCET, &["bench", "fabric", "--connect", &address, "--time=1ms", "--cores=any", flag])
    };
    let (sweep, stream) = (table("--all"), table("--stream"));
    assert_contains(&sweep, "ping-pong: provider tcp");
    assert_contains(&sweep, "#bytes  #iterations  t_min[usec]  t_max[usec]  t_typical[usec]");
    assert_eq!(sweep.lines().filter(|line| line.trim().starts_with(char::is_numeric)).count(), 17);
    assert_contains(&stream, "BW peak[MiB/sec]  BW average[MiB/sec]  MsgRate[Mpps]");
}

#[test]
fn a_wrong_peer_or_one_that_dies_is_named() {
    let scratch = Scratch::in_memory();
    let ((mut server, address), _up) =
        (listen("tcp:127.0.0.1:0", &[]), up(&scratch, &["--size=1MiB"]));
    let (relay, absent) = (
        format!("shm:{}", scratch.path("up/native.sock")),
        format!("shm:{}", scratch.path("absent")),
    );
    let secret = scratch.write("secret", SECRET);
    for (flags, cause) in [
        (&["volume", "--connect", &address][..], "serves no volume"),
        (&["fabric", "--connect", &relay], "a relay's listener for clients"),
        (&["fabric", "--connect", &address, "--secret-file", &secret], "secret"),
        (&["fabric", "--connect", &absent, "--from", &address], &absent),
        (&["fabric", "--connect", &address, "--size=129KiB"], "at most 128KiB"),
        (&["fabric", "--listen", "tcp:0.0.0.0:0"], "needs --secret-file"),
    ] {
        assert_contains(&refusal(&[&["bench"], flags].concat()), cause);
    }
    let mut client = Process::spawn(
        &[&["bench", "fabric", "--connect", &address, "--time=1h"][..], &SHARED_HOST].concat(),
    );
    client.await_log("run 1 of 1");
    server.kill();
    assert_eq!(client.exit_status().code(), Some(1));
    assert_contains(&client.log(), &address);
}

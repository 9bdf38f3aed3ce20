//! `tercet bench volume`. Nothing here depends on how fast it runs.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::{Cluster, Fabric, up};
use crate::support::process::{Process, SHARED_HOST, TERCET, bench, refusal, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{run, uri};
use crate::support::{MIB, assert_contains, assert_same_bytes, until};

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count"))
}

fn connect(scratch: &Scratch) -> String {
    format!("--connect=shm:{}", scratch.path("up/native.sock"))
}

fn spawn(flags: &[&str]) -> Process {
    Process::spawn(&[&["bench", "volume", "--json"], flags, &SHARED_HOST].concat())
}

#[test]
fn a_sweep_counts_what_the_relay_counts() {
    let scratch = Scratch::in_memory();
    let _up = up(&scratch, &["--size", "8MiB"]);
    let sweep = "--rw randrw,write --bs 512,128k --depth 1,70 --flush-every 9";
    let results = bench(
        "volume",
        &format!("{} {sweep} --overwrite --time 30ms --warmup 0s", connect(&scratch)),
    );
    let runs = results["runs"].as_array().unwrap();
    assert_eq!(
        (runs.len(), &runs[7]["rw"], &runs[7]["bs"], &runs[7]["depth"]),
        (8, &json!("write"), &json!(131_072), &json!(70))
    );

    let ops = |run: &Value, kind: &str| run[kind]["ops"].as_u64().unwrap_or(0);
    let total = |kind: &str, weight: &dyn Fn(&Value) -> u64| {
        runs.iter().map(|run| ops(run, kind) * weight(run)).sum::<u64>()
    };
    let core = status(&scratch.path("up"))["cores"][0].take();
    assert_eq!(results["ops"], total("read", &|_| 1) + total("write", &|_| 1));
    assert_eq!(core["operations"], number(&results["ops"]) + total("flush", &|_| 1));
    assert_eq!(core["bytes_read"], total("read", &|run| number(&run["bs"])));
    assert_eq!(core["bytes_written"], total("write", &|run| number(&run["bs"])));
    for run in runs {
        assert!(
            (ops(run, "write").saturating_sub(1) / 9..=ops(run, "write") / 9)
                .contains(&ops(run, "flush"))
        );
        let latencies = ["min", "p50", "p99", "p999", "p9999", "max"]
            .map(|key| number(&run["latency_ns"][key]));
        assert!(latencies.is_sorted() && latencies[0] > 0, "{run}");
    }
    // So deep a load may cost a replica its place on a busy machine.
    let light = format!("{} --overwrite --time 1ms --warmup 0s", connect(&scratch));
    until("a run with every replica current", || {
        (results["all_current"] == true || bench("volume", &light)["all_current"] == true)
            .then_some(())
    });
}

#[test]
fn a_volume_with_data_is_refused_until_told() {
    let scratch = Scratch::in_memory();
    let (_up, mut client) = up(&scratch, &["--size", "9MiB"]);
    let short = format!("{} --time 10ms", connect(&scratch));
    bench("volume", &format!("{short} --bs 1536 --fill"));
    bench("volume", &format!("{short} --verify --rw randrw --bs 512,4k,2m --depth 4"));

    // One bit of a benchmark's own sector, beyond the span.
    let mut last = client.read(9 * MIB - 512, 512);
    last[511] ^= 1;
    client.write(9 * MIB - 512, &last);
    let before = client.read(0, 9 * MIB);
    for flags in [
        &["--span=1MiB"][..],
        &["--rw=read", "--fill"],
        &["--rw=randread", "--verify"],
        &["--rw=read,rw"],
    ] {
        let said = refusal(&[&["bench", "volume", &connect(&scratch)], flags].concat());
        assert_contains(&said, &format!("first at byte {}", 9 * MIB - 512));
    }
    bench("volume", &format!("{short} --rw randread"));
    assert_same_bytes(&client.read(0, 9 * MIB), &before, "the volume");
    bench("volume", &format!("{short} --overwrite --fill"));
    bench("volume", &short);
}

#[test]
fn verify_notices_a_write_that_it_did_not_make() {
    let scratch = Scratch::in_memory();
    let (_up, mut client) = up(&scratch, &["--size", "1MiB"]);
    let mut reading =
        spawn(&[&connect(&scratch), "--verify", "--rw=read", "--bs=64k", "--time=1h"]);
    reading.await_log("run 1 of 1");
    let other = client.read(0, 512);
    client.write(4096, &other);
    assert_eq!(reading.exit_status().code(), Some(1));
    assert_contains(&reading.log(), "the sector at byte 4096 holds another write of a benchmark");
}

#[test]
fn at_a_rate_a_stall_counts_against_every_request_that_was_due() {
    let scratch = Scratch::in_memory();
    let (relay, _client) = up(&scratch, &["--size", "1MiB"]);
    let flags = [&connect(&scratch), "--overwrite", "--rate=200", "--time=4s", "--warmup=0s"];
    let mut load = spawn(&flags);
    until("the load", || {
        (status(&scratch.path("up"))["cores"][0]["operations"] != 0).then_some(())
    });
    relay.freeze();
    // The stall itself, and no wait for anything.
    std::thread::sleep(std::time::Duration::from_secs(1));
    relay.thaw();
    assert!(load.exit_status().success());
    let results: Value = serde_json::from_str(&until("the results", || {
        Some(load.output()).filter(|text| !text.is_empty())
    }))
    .unwrap();
    let run = &results["runs"][0];
    assert_eq!(number(&run["ops"]) + number(&run["unsent"]), 800);
    // Only one request was in flight, so a closed loop would show the stall in its maximum alone.
    assert!(number(&run["latency_ns"]["p99"]) > 800_000_000, "{run}");
}

#[test]
fn the_table_names_the_setup_and_a_replica_that_is_away() {
    let mut cluster = Cluster::start(Fabric::Tcp, "4MiB");
    let (address, secret, plot) =
        (cluster.native(), cluster.scratch.path("secret"), cluster.scratch.path("plot.svg"));
    let flags = [
        "bench",
        "volume",
        "--connect",
        &address,
        "--secret-file",
        &secret,
        "--time=20ms",
        "--cores=any",
        "--fua",
    ];
    cluster.replicas[2].kill();
    cluster.await_replica(2, "down");
    let table = run(TERCET, &[&flags[..], &["--depth=1,2", "--plot", &plot]].concat());
    for part in [
        "volume vol0: 4.0 MiB of 4.0 MiB, durability always, FUA on each write",
        "client: provider tcp, any CPU, poll adaptive",
        "relay: any CPU, poll adaptive; replicas: 3 tcp, store mmap",
        "p99.99",
        "depth 2: not every replica was current",
    ] {
        assert_contains(&table, part);
    }
    assert_contains(&fs::read_to_string(plot).unwrap(), "randwrite 4KiB, depth 2");
}

#[test]
fn a_name_stays_text_in_a_plot() {
    let scratch = Scratch::in_memory();
    let (dir, name, plot) = (scratch.path("up"), "<script>&\"é", scratch.path("plot.svg"));
    let local = format!("local:{dir}");
    let _relay = Process::start(
        &[
            &["relay", "--dir", &dir, "--replica", &local, "--size=1MiB", "--volume", name][..],
            &SHARED_HOST,
        ]
        .concat(),
    );
    let results =
        bench("volume", &format!("{} --volume {name} --time 1ms --plot {plot}", connect(&scratch)));
    assert_eq!(results["setup"]["volume"], name);
    assert_contains(&fs::read_to_string(plot).unwrap(), "volume &lt;script&gt;&amp;&quot;é");
}

#[test]
fn a_throwaway_relay_leaves_nothing_even_when_interrupted() {
    let scratch = Scratch::in_memory();
    let (dir, is_empty) =
        (scratch.path(""), || fs::read_dir(scratch.path("")).unwrap().count() == 0);
    let results = bench(
        "volume",
        &format!(
            "--dir {dir} --size 4MiB --replicas 2 --store threads --time 10ms --verify --depth 16"
        ),
    );
    assert_eq!(
        results["setup"]["replicas"],
        json!(vec![json!({"provider": "local", "store": "threads"}); 2])
    );
    assert!(is_empty());

    for (size, step) in [("--size=128MiB", "filling"), ("--size=4MiB", "run 1 of 1")] {
        let mut long = spawn(&["--dir", &dir, size, "--replicas=1", "--time=1h"]);
        long.await_log(step);
        long.signal(Signal::INT);
        assert_eq!(long.exit_status().code(), Some(1));
        assert_contains(&long.log(), "interrupted");
        assert!(is_empty());
    }
}

#[test]
fn a_frozen_replica_spoils_a_run_before_it_is_let_go() {
    let cluster = Cluster::start(Fabric::Tcp, "4MiB");
    let (address, secret) = (cluster.native(), cluster.scratch.path("secret"));
    cluster.replicas[2].freeze();
    let load = "--overwrite --rate 200 --time 1s --warmup 0s";
    let results = bench("volume", &format!("--connect {address} --secret-file {secret} {load}"));
    assert_eq!(results["all_current"], false);
    cluster.replicas[2].thaw();
}

#[test]
fn an_nbd_export_and_a_file_take_the_same_loads_and_are_guarded_alike() {
    let (scratch, disk) = (Scratch::in_memory(), Scratch::on_disk());
    let (_up, mut client) = up(&scratch, &["--size", "1028KiB"]);
    let (export, file) =
        (uri(&scratch.path("up/nbd.sock")), disk.write("a:b", vec![0; MIB + 4096]));
    let load = "--rw randrw --bs 4k,256k --depth 1,4 --flush-every 5 --fua --time 30ms --verify";
    for (target, provider) in [(&export, "nbd"), (&file, "file")] {
        let results = bench("volume", &format!("--connect {target} {load}"));
        let setup = &results["setup"];
        assert_eq!([&setup["provider"], &setup["volume"]], [provider, target]);
        assert_eq!(
            (&setup["durability"], number(&setup["size_bytes"])),
            (&Value::Null, 1028 << 10)
        );
        assert!(results["runs"].as_array().unwrap().iter().all(|run| number(&run["ops"]) > 0));
    }
    assert_eq!([&client.read(0, 512)[..8], &disk.read("a:b")[..8]], [b"tercetb1"; 2]);

    client.write(MIB, &[1; 512]);
    disk.write("a:b", [vec![0; MIB], vec![1; 4096]].concat());
    for target in [&export, &file] {
        assert_contains(
            &refusal(&["bench", "volume", "--connect", target]),
            "first at byte 1048576",
        );
    }
    let unknown_export = export.replace(":///", ":///stranger");
    assert_contains(&refusal(&["bench", "volume", "--connect", &unknown_export]), "it refused");
    let clash = refusal(&["bench", "volume", "--connect", &file, "--hdr-log", &file]);
    assert_contains(&clash, "is measured");
}

#[test]
fn a_silent_nbd_server_ends_the_benchmark() {
    let scratch = Scratch::in_memory();
    let (up, mut client) = up(&scratch, &["--size", "1MiB"]);
    let export = uri(&scratch.path("up/nbd.sock"));
    let load = ["--rw", "write", "--warmup", "0s", "--time", "1h", "--spin", "0us"];
    let load = Process::spawn(&[&["bench", "volume", "--connect", &export][..], &load].concat());
    until("its first write", || (client.read(0, 512) != [0; 512]).then_some(()));
    up.freeze();
    load.fails_with("no request has ended for 10s");
}

#[test]
fn two_results_are_compared_by_their_common_loads() {
    let scratch = Scratch::in_memory();
    let (log, plot) = (scratch.path("a.hlog"), scratch.path("plot.svg"));
    let flags = |more: &str| format!("--size 1MiB --replicas 1 --time 10ms {more}");
    let mut first = bench("volume", &flags(&format!("--depth 1,2 --hdr-log {log}")));
    assert_eq!(first["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(first["host"], fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim());
    let counts = first["histogram"].as_array().unwrap().iter().map(|bucket| number(&bucket[1]));
    assert_eq!(counts.sum::<u64>(), number(&first["ops"]));
    let log = fs::read_to_string(log).unwrap();
    let intervals: Vec<_> = log.lines().filter(|line| line.contains(",HISTF")).collect();
    assert!(
        intervals.len() == 2 && intervals[1].starts_with("Tag=randwrite-4KiB-depth-2,"),
        "{log}"
    );

    let mut second = first.clone();
    second["runs"].as_array_mut().unwrap().remove(0);
    for (run, iops, latency) in
        [(&mut first["runs"][1], 300, 1000), (&mut second["runs"][0], 200, 2000)]
    {
        (run["iops"], run["histogram"]) = (iops.into(), json!([[latency, 50]]));
    }
    let a = scratch.write("a.json", format!("\u{feff}{first:#}\r\n"));
    let b = scratch.write("b.json", second.to_string());
    let report = run(TERCET, &["bench", "compare", &a, &b, "--json", "--plot", &plot]);
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(
        report["runs"][0]["ratio"],
        json!({"iops": 1.5, "p50": 0.5, "p99": 0.5, "p999": 0.5})
    );
    assert_eq!(report["unmatched"], json!(["randwrite 4KiB, depth 1, only in A"]));
    assert_contains(&fs::read_to_string(&plot).unwrap(), "B: randwrite 4KiB, depth 2");
    assert_contains(&run(TERCET, &["bench", "compare", &a, &b]), "A/B  1.50");
    assert_contains(&refusal(&["bench", "compare", &a, &plot]), "plot.svg is no result of");
}

#[test]
fn bad_flags_are_refused_with_their_cause() {
    for (flags, cause) in [
        ("--bs 4KB", "multiple of 512 bytes"),
        ("--bs 0", "multiple of 512 bytes"),
        ("--bs 32m --depth 64", "at most 1GiB"),
        ("--depth 0", "1..=4096"),
        ("--rate 0", "not in 1..="),
        ("--time 0s", "from 1ms"),
        ("--cores 1000", "CPU 1000 is not among"),
        ("--plot plot.png", "must end in .svg"),
        ("--plot /no/such/plot.svg", "cannot write /no/such/plot.svg"),
        ("--secret-file secret", "needs --connect"),
        ("--size 64TiB", "give a smaller --size"),
        ("--size 1MiB --span 2MiB", "but the volume has 1.0 MiB"),
        ("--size 1MiB --bs 512k --depth 3 --verify", "needs 1.5 MiB of the volume"),
        ("--connect /no/such/file", "opening /no/such/file"),
        ("--connect /dev/null", "no file and no block device"),
        ("--connect nbd:a", "an NBD URI is"),
        ("--connect /no/such/file --volume a", "are for a relay's --native address"),
        ("--hdr-log /no/such/log", "cannot write /no/such/log"),
        ("--connect shm:/no/such.sock", "shm:/no/such.sock"),
        ("--connect shm:/no/such.sock --size 1MiB", "cannot be used with"),
    ] {
        let arguments = [&["bench", "volume"][..], &flags.split(' ').collect::<Vec<_>>()].concat();
        assert_contains(&refusal(&arguments), cause);
    }
}

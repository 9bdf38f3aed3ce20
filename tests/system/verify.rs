//! `tercet verify`.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use serde_json::{Value, json};
use tercet_client::{Error, Request};

use crate::scrub::{filled, rot};
use crate::support::cluster::{Cluster, Fabric};
use crate::support::load::{Load, OnClose};
use crate::support::native::options;
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

const BLOCK: usize = 4096;
const CHUNK: usize = 128 << 10;

/// The relay would mend it by itself once the result is dropped.
fn flip(cluster: &Cluster, replica: usize, offset: usize) -> File {
    // Or on a busy disk it could see the modification time before that is put back.
    cluster.replicas[replica].freeze();
    let image = rot(&cluster.scratch.path(&format!("replica-{replica}")), offset);
    cluster.replicas[replica].thaw();
    image
}

/// The exit code and the report.
fn verify(cluster: &Cluster, flags: &str) -> (Option<i32>, Value) {
    cluster.await_all_current();
    let (code, output) = cluster.command(format!("verify --json {flags}").trim()).outcome();
    (code, serde_json::from_str::<Value>(&output).unwrap()["volumes"][0].take())
}

/// A busy machine may cost a replica its place for a moment, and then a pass is incomplete.
fn assert_no_mismatch(cluster: &Cluster) {
    until("a pass with every member", || {
        let (code, report) = verify(cluster, "");
        assert_eq!(report["ranges"], json!([]));
        (code == Some(0)).then_some(())
    });
}

#[test]
fn a_flipped_byte_in_any_image_is_found_and_mended() {
    for scratch in [Scratch::in_memory(), Scratch::on_disk()] {
        let data = noise(1, MIB);
        let mut cluster = filled(scratch, "2MiB", &data);
        assert_no_mismatch(&cluster);
        // In one block, across two chunks, and the same on a majority.
        let flips = [(0, 5), (1, 3 * CHUNK - 1), (1, 3 * CHUNK), (0, MIB - 1), (2, MIB - 1)];
        let _images = flips.map(|(replica, offset)| flip(&cluster, replica, offset));
        for (flags, code, outcome) in [("", 1, "differs"), ("--repair", 0, "mended")] {
            let ranges = [(&[0][..], 0, 1), (&[1], 95, 2), (&[0, 2], 255, 1)];
            let ranges = ranges.map(|(replicas, first, count)| {
                let replicas: Vec<_> = replicas.iter().map(|&index| &cluster.addresses[index]).collect();
                json!({"offset": first * BLOCK, "length": count * BLOCK, "replicas": replicas, "outcome": outcome})
            });
            let (found, report) = verify(&cluster, flags);
            assert_eq!((found, &report["ranges"]), (Some(code), &json!(ranges)));
        }
        assert_contains(&cluster.command("verify").succeeds(), "the replicas agree");
        assert_same_bytes(
            &cluster.stop_and_compare(),
            &[data, vec![0; MIB]].concat(),
            "the images",
        );
    }
}

#[test]
fn one_good_copy_is_enough_and_without_one_nothing_is_guessed() {
    let mut cluster = filled(Scratch::in_memory(), "1MiB", &[1; 2 * BLOCK]);
    cluster.replicas[2].kill();
    cluster.await_replica(2, "down");
    let (code, text) = cluster.command("verify").outcome();
    assert_eq!(code, Some(1));
    assert_contains(&text, "compared without some member");
    let _images = [(0, 0), (0, BLOCK), (1, BLOCK)].map(|(index, at)| flip(&cluster, index, at));
    let (code, text) = cluster.command("verify --repair").outcome();
    assert_eq!(code, Some(1));
    assert_contains(
        &text,
        &format!("bytes 0 to 4095 were bad on {}, and are", cluster.addresses[0]),
    );
    assert_contains(&text, "bytes 4096 to 8191 are bad on");
    assert_contains(&text, "no reachable copy is good");
    assert_eq!([cluster.image(0)[0], cluster.image(0)[BLOCK]], [1, !1]);
}

#[test]
fn the_rate_is_capped_and_a_pass_ends_with_its_command() {
    let cluster = filled(Scratch::in_memory(), "256MiB", &noise(1, 32 * MIB));
    let (began, mut slow) = (Instant::now(), cluster.command("verify --rate 1MiB"));
    slow.await_log("of 256.0 MiB");
    cluster.command("verify").fails_with("being verified already");
    // With what 10 ms of slack and the first chunk allow.
    let shown =
        slow.log().split("compared ").nth(1).unwrap().split(" of").next().unwrap().to_owned();
    let done = shown.parse::<tercet_control::config::Size>().unwrap().0 as f64;
    assert!(done <= (began.elapsed().as_secs_f64() + 0.5) * MIB as f64, "{shown}");
    slow.kill();
    until("another pass", || {
        (cluster.command("verify --rate 1T").outcome().0 == Some(0)).then_some(())
    });
}

#[test]
fn hot_overwrites_and_a_buffer_that_changes_in_flight_cause_no_mismatch() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (load, is_over) =
        (Load::start(&cluster.socket(), CHUNK, OnClose::Fail), AtomicBool::new(false));
    let (address, (lend, lent)) = (cluster.native(), std::sync::mpsc::channel());
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut client = options(&[&address]).connect().unwrap();
            let mut buffer = client.buffer(CHUNK).unwrap();
            lend.send(buffer.as_ptr().addr() as u64).unwrap();
            loop {
                let is_still = is_over.load(Acquire);
                client.submit(Request::write(CHUNK as u64, buffer));
                let completion = client.wait().unwrap();
                if is_still {
                    return completion.result.unwrap();
                }
                // The relay refuses data that has changed since the client summed it.
                assert!(matches!(completion.result, Ok(()) | Err(Error::Damaged)));
                buffer = completion.buffer.unwrap();
            }
        });
        // As the guest of a virtual machine may, which safe Rust cannot.
        let start = lent.recv().unwrap();
        let memory = OpenOptions::new().write(true).open("/proc/self/mem").unwrap();
        let passes = scope.spawn(|| (0..10).for_each(|_| assert_no_mismatch(&cluster)));
        for byte in (1..=u8::MAX).cycle().take_while(|_| !passes.is_finished()) {
            memory.write_all_at(&[byte; CHUNK], start).unwrap();
            std::thread::yield_now();
        }
        is_over.store(true, Release);
        writer.join().unwrap();
    });
    let history = load.finish();
    cluster.await_all_current();
    let image = cluster.stop_and_compare();
    history.check_acknowledged(&image);
    assert_ne!(image[CHUNK], 0, "the changes never reached the buffer");
}

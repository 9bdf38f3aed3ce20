//! `tercet mirror`, between two `tercet up`.

#[cfg(feature = "etcd")]
mod distance;
mod going_back;

use serde_json::{Value, json};

use crate::access::await_event;
use crate::api::Api;
use crate::clones::{open, snapshots_of, volume_in};
use crate::metrics::{check_mirror_metrics, scrape, value};
use crate::support::cluster::up;
use crate::support::nbd::{Client, Request, TRIM, WRITE};
use crate::support::process::{Process, SHARED_HOST, command_in, error_code, refusal};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, notice, until, unused_host};

const BLOCK: usize = 4096;
const EPERM: u32 = 1;
const MIRROR_SECRET: &str = "what both sites share, and nothing else";

/// One `tercet up` with a secret of its own, and the volume `vol0`.
struct Site {
    tercet: Process,
    dir: String,
    address: String,
    scratch: Scratch,
}

impl Site {
    fn start(size: &str) -> Self {
        let (scratch, address) = (Scratch::in_memory(), format!("tcp:{}:7700", unused_host()));
        scratch.write("secret", format!("the secret of the site at {address}"));
        scratch.write("mirror-secret", MIRROR_SECRET);
        let tercet = Self::run(&scratch, &address, &format!("--size {size}"));
        Self { tercet, dir: scratch.path("up"), address, scratch }
    }

    fn run(scratch: &Scratch, address: &str, more: &str) -> Process {
        let [own, shared] = ["secret", "mirror-secret"].map(|name| scratch.path(name));
        let flags = format!(
            "--secret-file {own} --mirror-secret-file {shared} --mirror-listen {address} \
             --metrics 127.0.0.1:0 --api 127.0.0.1:0 --nvme tcp:127.0.0.1:0 {more}"
        );
        up(scratch, &flags.split_whitespace().collect::<Vec<_>>()).0
    }

    fn restart(&mut self) {
        self.tercet.kill();
        self.tercet = Self::run(&self.scratch, &self.address, "");
    }

    #[track_caller]
    fn order(&self, words: &str) -> String {
        command_in(&self.dir, words).succeeds()
    }

    #[track_caller]
    fn refuses(&self, words: &str, code: &str, cause: &str) {
        assert_eq!(error_code(&self.dir, words), code);
        command_in(&self.dir, words).fails_with(cause);
    }

    fn mirror(&self, volume: &str) -> Value {
        volume_in(&self.dir, volume)["mirror"].take()
    }

    #[track_caller]
    fn await_error(&self, volume: &str, part: &str) {
        until(part, || self.mirror(volume)["error"].as_str()?.contains(part).then_some(()));
    }

    /// Waits until a transfer to this volume has come so far.
    #[track_caller]
    fn await_offset(&self, volume: &str, offset: usize) {
        let has_come = |done: &u64| *done >= offset as u64;
        until("the transfer", || self.mirror(volume)["bytes_done"].as_u64().filter(has_come));
    }

    #[track_caller]
    fn write(&self, volume: &str, offset: usize, data: &[u8]) {
        open(&self.dir, volume).write(offset, data);
        self.await_no_clients(volume);
    }

    #[track_caller]
    fn assert_holds(&self, export: &str, expected: &[u8]) {
        assert_same_bytes(&open(&self.dir, export).read(0, expected.len()), expected, export);
        self.await_no_clients(export.split('/').next().unwrap());
    }

    #[track_caller]
    fn await_no_clients(&self, volume: &str) {
        until("the clients to go", || {
            (volume_in(&self.dir, volume)["clients"] == json!([])).then_some(())
        });
    }

    #[track_caller]
    fn assert_read_only(&self, volume: &str) {
        assert_eq!(open(&self.dir, volume).call(Request::new(WRITE, 0, BLOCK), &[1; BLOCK]), EPERM);
    }
}

/// What changed in the last transfer, and what crossed the link for it.
fn last_transfer(mirror: &Value) -> [usize; 2] {
    ["last_changed_bytes", "last_link_bytes"].map(|key| mirror[key].as_u64().unwrap() as usize)
}

#[test]
fn a_reserved_volume_is_mirrored_and_its_copy_keeps_no_reservation() {
    use crate::support::nvme::code::MISCOMPARE;
    use crate::support::nvme::reservation::{ACQUIRE, REGISTER};
    use crate::support::nvme::{Command, Host};

    let [near, far] = [(); 2].map(|()| Site::start("1MiB"));
    for (site, byte) in [(&near, 1), (&far, 2)] {
        let (_controller, mut queue) = Host::of(&site.tercet).attach();
        queue.call(Command::register(REGISTER, [0, 1]));
        queue.call(Command::acquire(ACQUIRE, 2, [1, 0]));
        queue.write(0, &[byte; 512]);
    }
    far.await_no_clients("vol0");
    near.order(&format!("mirror add --to {} --overwrite", far.address));
    near.order("mirror sync");
    let (_controller, mut queue) = Host::of(&far.tercet).attach();
    let comparisons = [1, 2].map(|byte| Command::compare(0, &[byte; 512]));
    assert_eq!(queue.statuses_of(comparisons), [0, MISCOMPARE]);
    far.order("mirror promote");
    assert_eq!(volume_in(&far.dir, "vol0")["reservation"]["registrants"], json!([]));
    assert_eq!(open(&far.dir, "vol0").call(Request::new(WRITE, 0, BLOCK), &[1; BLOCK]), 0);
}

#[test]
fn a_mirror_sends_only_the_changed_blocks_and_follows_trims_and_growth() {
    let (near, far) = (Site::start("80MiB"), Site::start("1MiB"));
    let (mut client, mut expected) = (open(&near.dir, "vol0"), vec![0; 80 * MIB]);
    let assert_arrives = |expected: &[u8]| {
        near.order("mirror sync");
        let mut reader = open(&far.dir, "copy");
        let found = expected.chunks(16 * MIB).enumerate();
        let found = found.map(|(index, part)| reader.read(index * 16 * MIB, part.len()));
        assert_same_bytes(&found.collect::<Vec<_>>().concat(), expected, "the far volume");
        drop(reader);
        far.await_no_clients("copy");
        last_transfer(&near.mirror("vol0"))
    };
    let mut write = |expected: &mut [u8], offset: usize, data: &[u8]| {
        expected[offset..][..data.len()].copy_from_slice(data);
        client.write(offset, data);
    };
    near.order(&format!("mirror add --to {} --as copy --max-lag 1h", far.address));
    near.order("mirror sync");
    assert_eq!(last_transfer(&near.mirror("vol0"))[0], 0);

    write(&mut expected, 62 * MIB, &noise(1, 4 * MIB));
    write(&mut expected, MIB, &b"a line of a log, much as the last\n".repeat(64 * 1024));
    let [changed, sent] = assert_arrives(&expected);
    assert!(changed > 6 * MIB && (4 * MIB..4 * MIB + MIB / 8).contains(&sent), "{changed}, {sent}");
    far.assert_read_only("copy");
    assert_eq!(error_code(&far.dir, "snapshot create mine --volume copy"), "read-only");

    let mut blocks: Vec<_> = (0..expected.len() / BLOCK).collect();
    fastrand::Rng::with_seed(2).shuffle(&mut blocks);
    let (before, mut reader) = (expected[62 * MIB..66 * MIB].to_vec(), open(&far.dir, "copy"));
    for &block in &blocks[..500] {
        write(&mut expected, block * BLOCK, &noise(block as u64 + 100, BLOCK));
    }
    near.order("mirror sync");
    let [changed, sent] = last_transfer(&near.mirror("vol0"));
    notice(&format!("a mirror sent {sent} bytes for {changed} in scattered blocks of noise"));
    assert!(changed == 500 * BLOCK && (changed..=changed * 12 / 10).contains(&sent));
    assert_same_bytes(&reader.read(62 * MIB, 4 * MIB), &before, "an earlier reader's moment");
    drop(reader);
    far.await_no_clients("copy");

    assert_eq!(client.call(Request::new(TRIM, 63 * MIB, 2 * MIB), &[]), 0);
    expected[63 * MIB..65 * MIB].fill(0);
    near.order("volume grow --size 81MiB");
    expected.extend(vec![0; MIB - BLOCK].into_iter().chain(noise(3, BLOCK)));
    open(&near.dir, "vol0").write(81 * MIB - BLOCK, &noise(3, BLOCK));
    let [_, sent] = assert_arrives(&expected);
    assert!(sent < 2 * BLOCK, "{sent}");
    let snapshots = snapshots_of(&near.dir, "vol0");
    assert_eq!((snapshots.len(), &snapshots), (1, &snapshots_of(&far.dir, "copy")));
}

#[test]
fn a_transfer_keeps_to_its_rate_and_goes_on_where_it_was_after_a_crash_of_either_side() {
    let (mut near, mut far, data) = (Site::start("12MiB"), Site::start("1MiB"), noise(4, 12 * MIB));
    near.write("vol0", 0, &data);
    let (add, began) =
        (format!("mirror add --to {} --as copy", far.address), std::time::Instant::now());
    near.order(&format!("{add} --rate 1MiB"));
    far.await_offset("copy", 3 * MIB);
    assert!(began.elapsed().as_secs_f64() > 2.9, "it has exceeded its rate");
    let refusal = Client::open(&far.scratch.path("up/nbd.sock"), "copy").err().unwrap();
    assert_contains(&refusal.to_string(), "being filled from");
    far.refuses("mirror promote --volume copy", "no-such-snapshot", "holds no whole moment");

    far.restart();
    far.await_offset("copy", 4 * MIB);
    let again = far.mirror("copy")["link_bytes"].as_u64().unwrap() as usize;
    let reached = far.mirror("copy")["bytes_done"].as_u64().unwrap() as usize;
    assert!(again + MIB < reached, "it took {again} bytes to reach {reached}");
    near.restart();
    near.order(&format!("{add} --rate 1GiB"));
    near.order("mirror sync");
    far.assert_holds("copy", &data);
    let sent = near.mirror("vol0")["link_bytes"].as_u64().unwrap() as usize;
    assert!(sent < 8 * MIB + MIB / 2, "{sent}");
}

#[test]
fn a_mirror_takes_no_unrelated_volume_unasked_and_says_how_to_go_on_without_a_common_snapshot() {
    let (near, mut far, third) = (Site::start("2MiB"), Site::start("1MiB"), Site::start("2MiB"));
    let (mut ours, theirs) = (noise(5, 2 * MIB), noise(6, MIB));
    ours[..MIB / 2].fill(0);
    near.write("vol0", MIB / 2, &ours[MIB / 2..]);
    far.write("vol0", 0, &theirs);
    let add = |to: &Site, more: &str| format!("mirror add --volume vol0 --to {}{more}", to.address);
    near.refuses(&add(&far, ""), "needs-confirmation", "there is a volume named vol0 already");
    near.refuses(&add(&near, " --overwrite"), "invalid-argument", "its own mirror");
    near.refuses(&add(&far, " --max-lag 10ms"), "invalid-argument", "from 1s to 30d");
    far.refuses(&add(&near, " --overwrite"), "invalid-argument", "never shrinks");
    near.refuses("mirror sync", "nothing-to-do", "has no mirror");
    let client = open(&far.dir, "vol0");
    near.refuses(&add(&far, " --overwrite"), "in-use", "has clients connected");
    drop(client);
    far.scratch.write("mirror-secret", "the secret of somebody else");
    far.restart();
    near.refuses(&add(&far, " --overwrite"), "mirror-unreachable", "same --mirror-secret-file");
    far.scratch.write("mirror-secret", MIRROR_SECRET);
    far.restart();
    far.assert_holds("vol0", &theirs);

    near.order(&add(&far, " --overwrite --max-lag 1h"));
    near.order("mirror sync");
    far.assert_holds("vol0", &ours);
    let kept = snapshots_of(&far.dir, "vol0").remove(0);
    assert_contains(&kept, "before-mirror-");
    far.assert_holds(&format!("vol0/{kept}"), &theirs);
    third.refuses(&add(&far, " --overwrite"), "in-use", "the mirror of another volume");
    third.refuses(&add(&near, " --overwrite"), "in-use", "mirrored to a third volume");
    near.refuses(&add(&third, " --overwrite"), "conflict", "a volume has one mirror");
    far.refuses(&add(&third, " --overwrite"), "busy", "has not been promoted");

    near.order(&format!("snapshot delete {}", snapshots_of(&near.dir, "vol0")[0]));
    near.write("vol0", 0, &[9; BLOCK]);
    near.refuses("mirror sync", "needs-confirmation", "again with --overwrite");
    near.refuses(&add(&far, ""), "needs-confirmation", "--overwrite");
    far.assert_holds("vol0", &ours);
    near.order(&add(&far, " --overwrite"));
    near.order("mirror sync");
    ours[..BLOCK].fill(9);
    far.assert_holds("vol0", &ours);

    assert_contains(&near.order("mirror remove"), "These snapshots stay");
    assert_eq!(near.mirror("vol0"), Value::Null);
    far.assert_read_only("vol0");
    for site in [&near, &far] {
        let catalogue = String::from_utf8(site.scratch.read("up/relay.json")).unwrap();
        assert!(!(catalogue + &site.tercet.log()).contains(MIRROR_SECRET));
    }
}

#[test]
fn a_far_volume_s_own_old_data_never_passes_for_a_moment_of_the_source() {
    let (near, far) = (Site::start("64MiB"), Site::start("64MiB"));
    (0..8).for_each(|part| near.write("vol0", part * 8 * MIB, &noise(part as u64, 8 * MIB)));
    far.write("vol0", 0, &[7; BLOCK]);
    near.order(&format!("mirror add --volume vol0 --to {} --overwrite --rate 1MiB", far.address));
    let mirror =
        until("the far side's status", || Some(far.mirror("vol0")).filter(|it| !it.is_null()));
    assert!(mirror["lag_ms"].is_null() && mirror["moment_unix_ms"].is_null(), "{mirror}");
    far.refuses("volume grow vol0 --size 128MiB", "read-only", "vol0");
    assert_contains(&far.order("mirror promote"), "what it held before the mirror");
    far.assert_holds("vol0", &[7; BLOCK]);
}

#[test]
fn a_listener_for_mirrors_needs_a_secret_off_loopback() {
    let scratch = Scratch::in_memory();
    let up =
        ["up", "--dir", &scratch.path("up"), "--size", "1MiB", "--mirror-listen", "tcp:0.0.0.0:0"];
    assert_contains(&refusal(&[&up[..], &SHARED_HOST].concat()), "secret-file");
}

#[test]
fn the_api_runs_a_mirror_and_its_lag_shows_in_status_and_the_metrics() {
    let (near, mut far) = (Site::start("1MiB"), Site::start("1MiB"));
    let api_of = |site: &Site| Api::at(site.tercet.address("API"), &site.scratch);
    let (api, path) = (api_of(&near), "/v1/volumes/vol0/mirror");
    assert_eq!(api.get(path), json!({"mirror": null}));
    let wanted = json!({"addresses": [far.address], "peer": "copy", "max_lag_ms": 1000});
    (0..2).for_each(|_| _ = api.expect(200, &format!("PUT {path}"), wanted.clone()));
    near.write("vol0", 0, &[1; BLOCK]);
    api.expect(200, &format!("POST {path}/sync"), Value::Null);
    far.assert_holds("copy", &[1; BLOCK]);
    near.write("vol0", 0, &[2; BLOCK]);
    until("the next transfer, unasked", || {
        (open(&far.dir, "copy").read(0, BLOCK) == [2; BLOCK]).then_some(())
    });
    assert_contains(&command_in(&far.dir, "mirror status").outcome().1, "copy: from vol0; ");
    let metrics = scrape(&far.tercet.address("metrics"));
    assert!(value(&metrics, r#"mirror_link_bytes_total{volume="copy",side="target"}"#) > 0.0);

    far.tercet.kill();
    near.await_error("vol0", "refused");
    let mirror =
        until("lateness", || Some(api.get(path)["mirror"].take()).filter(|it| it["late"] == true));
    let manual = include_str!("../../docs/configuration.md");
    mirror
        .as_object()
        .unwrap()
        .keys()
        .for_each(|field| assert_contains(manual, &format!("`{field}`")));
    for command in ["status", "mirror status"] {
        let (code, report) = command_in(&near.dir, command).outcome();
        assert_eq!(code, Some(1));
        assert_contains(&report, &format!("to copy at {}; ", far.address));
        assert_contains(&report, "its mirror is late, and its last transfer has failed");
    }
    let metrics = scrape(&near.tercet.address("metrics"));
    let of = |name| value(&metrics, &format!(r#"mirror_{name}{{volume="vol0",side="source"}}"#));
    assert!(of("lag_seconds") > 1.0 && of("max_lag_seconds") == 1.0 && of("failing") == 1.0);
    check_mirror_metrics(&near.scratch, &metrics);

    far.restart();
    let (far_api, promote) = (api_of(&far), "POST /v1/volumes/copy/mirror/promote");
    assert_eq!([(); 2].map(|()| far_api.was_done(promote, Value::Null)), [false, true]);
    api.refuses(409, "needs-confirmation", &format!("PUT {path}"), wanted);
    assert_eq!(
        [(); 2].map(|()| api.was_done(&format!("DELETE {path}"), Value::Null)),
        [false, true]
    );
}

#[test]
fn a_mirror_neither_opens_a_restricted_volume_nor_overwrites_one() {
    let [near, far] = ["1MiB"; 2].map(Site::start);
    for site in [&near, &far] {
        site.order("volume set --private");
    }
    let add = format!("mirror add --to {}", far.address);
    near.refuses(&format!("{add} --overwrite"), "unauthorized", "admits only whom it names");
    near.order(&format!("{add} --as copy"));
    assert_eq!(volume_in(&far.dir, "copy")["restricted"], true);
    await_event(&far.dir, "refused", "by", "the mirror at 127.");
    await_event(&far.dir, "created", "by", "the mirror at 127.");
}

#[test]
fn a_far_volume_is_shut_before_it_gets_the_data_of_a_restricted_one() {
    let [near, far] = ["1MiB"; 2].map(Site::start);
    let is_restricted = |name| volume_in(&far.dir, name)["restricted"] == true;
    near.order("volume set --private");
    near.order(&format!("mirror add --to {} --overwrite", far.address));
    assert!(is_restricted("vol0"));

    near.order("volume create later --size 1MiB");
    near.order(&format!("mirror add --volume later --to {}", far.address));
    near.order("mirror sync --volume later");
    assert!(!is_restricted("later"));
    near.order("volume set later --allow 192.0.2.1");
    near.write("later", 0, &[1; BLOCK]);
    near.order("mirror sync --volume later");
    assert!(is_restricted("later"));
}

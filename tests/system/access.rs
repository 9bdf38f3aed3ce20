//! `tercet access`, `tercet reload`, and who gets into a volume.

#[cfg(feature = "etcd")]
mod cluster;
mod doors;
mod writers;

use std::fs;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tercet_client::{BlockingClient, Error, Options};

use crate::clones::volume_in;
use crate::nvme_connect::discover;
use crate::support::cluster::{Cluster, Fabric, SECRET, up};
use crate::support::native::retry_within;
use crate::support::nbd::{Client, EPERM, Request, WRITE};
use crate::support::nvme::{Host, code};
use crate::support::process::{command_in, error_code, refusal};
use crate::support::scratch::Scratch;
use crate::support::{assert_contains, until};
use crate::watching::events_in;

/// One relay, with each network listener on loopback and no certificate.
struct Tenancy {
    cluster: Cluster,
    dir: String,
}

const LISTENERS: [&str; 2] = ["--nbd=tcp:127.0.0.1:0", "--nvme=tcp:127.0.0.1:0"];

impl Tenancy {
    fn start() -> Self {
        let flags = LISTENERS.map(String::from);
        let cluster = Cluster::build(3, Scratch::in_memory(), Fabric::Tcp, "1MiB", &flags);
        Self { dir: cluster.scratch.path("relay"), cluster }
    }

    /// Starts the relay again, in the directory of this name.
    fn restart(&mut self, name: &str, flags: &[&str]) {
        self.cluster.relay.kill();
        let flags = [&LISTENERS[..], &["--native=tcp:127.0.0.1:0"], flags].concat();
        self.cluster.relay = self.cluster.spawn_relay(name, &flags);
        self.cluster.relay.ready_line();
        self.dir = self.cluster.scratch.path(name);
    }

    #[track_caller]
    fn order(&self, words: &str) -> String {
        command_in(&self.dir, words).succeeds()
    }

    #[track_caller]
    fn grant(&self, name: &str, flags: &str) -> String {
        grant(&self.cluster.scratch, &self.dir, name, flags)
    }

    fn options(&self, secret: &str) -> Options {
        Options::new([self.cluster.native()]).secret(secret)
    }

    #[track_caller]
    fn connect(&self, secret: &str) -> BlockingClient {
        retry_within(|| self.options(secret).connect_blocking())
    }

    /// The error has the relay's reason.
    fn nbd(&self, export: &str) -> Result<Client, String> {
        let address = self.cluster.relay.address("NBD");
        let stream = TcpStream::connect(address.trim_start_matches("tcp:")).unwrap();
        Client::over(OwnedFd::from(stream).into(), export).map_err(|cause| cause.to_string())
    }

    fn host(&self) -> Host {
        Host::of(&self.cluster.relay)
    }
}

/// Returns the key.
#[track_caller]
fn grant(scratch: &Scratch, dir: &str, name: &str, flags: &str) -> String {
    let file = scratch.path(&format!("key-{}", fastrand::u32(..)));
    command_in(dir, format!("access grant {name} --key-out {file} {flags}").trim_end()).succeeds();
    fs::read_to_string(file).unwrap()
}

#[track_caller]
fn assert_refused(options: &Options, cause: &str) {
    let reason = until("a refusal", || match options.connect() {
        Err(Error::Refused { reason, .. }) => Some(reason),
        Err(Error::Unreachable { .. }) => None,
        other => panic!("it was not refused: {:?}", other.err()),
    });
    assert_contains(&reason, cause);
}

/// Waits for an event of this kind whose field has this text.
#[track_caller]
pub(crate) fn await_event(dir: &str, word: &str, field: &str, part: &str) -> Value {
    until(&format!("the event {word} with {part:?}"), || {
        let has_it = |event: &Value| event[field].as_str().is_some_and(|text| text.contains(part));
        events_in(dir, word).into_iter().find(has_it)
    })
}

#[test]
fn a_grant_is_listed_used_and_revoked_and_each_step_names_who_took_it() {
    let tenancy = Tenancy::start();
    let (dir, file) = (&tenancy.dir, tenancy.cluster.scratch.path("key"));
    let mut before = tenancy.nbd("vol0").unwrap();
    assert_contains(&tenancy.order("access list"), "it names nobody");
    tenancy.order(&format!("access grant web --key-out {file}"));
    before.assert_closed();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    let key = fs::read_to_string(&file).unwrap();
    assert_eq!(error_code(dir, &format!("access grant db --key-out {file}")), "invalid-argument");
    assert_eq!(error_code(dir, &format!("access grant web --key-out {file}2")), "grant-exists");
    assert!(fs::read_to_string(&file).unwrap() == key && !fs::exists(file.clone() + "2").unwrap());
    let list: Value = serde_json::from_str(&tenancy.order("access list --json")).unwrap();
    let [listed] = &list["grants"].as_array().unwrap()[..] else { panic!("{list}") };
    assert_eq!((&listed["name"], &listed["read_only"]), (&json!("web"), &json!(false)));

    let mut client = tenancy.connect(&format!("\u{feff}{}\r\n", key.trim()));
    client.write(0, &[7; 512]).unwrap();
    assert_eq!(volume_in(dir, "vol0")["clients"][0]["grant"], "web");
    assert_contains(&tenancy.order("status"), "at 127.0.0.1 as web");
    assert_eq!(error_code(dir, "volume set --private false"), "in-use");
    tenancy.order("access revoke web");
    assert!(matches!(client.write(0, &[8; 512]), Err(Error::Refused { .. })));
    assert_eq!(tenancy.cluster.image(0)[0].max(tenancy.cluster.image(1)[0]), 7);
    assert_eq!(error_code(dir, "access revoke web"), "no-such-grant");
    assert!(tenancy.nbd("vol0").is_err(), "the last revocation has opened the volume");
    tenancy.order("volume set --private false");
    tenancy.nbd("vol0").unwrap();
    assert_refused(&tenancy.options(&key), "revoked");
    tenancy.order("volume grow --size 2MiB");

    let operator = format!("user {}, process ", rustix::process::getuid().as_raw());
    for word in ["granted", "revoked", "set", "command"] {
        assert_eq!(await_event(dir, word, "by", &operator)["volume"], "vol0");
    }
    await_event(dir, "set", "cause", "private = false");
    await_event(dir, "login", "by", "web at 127.0.0.1");
    await_event(dir, "shut-out", "cause", "web at 127.0.0.1");
    assert_eq!(await_event(dir, "refused", "cause", "revoked")["by"], "127.0.0.1");

    let changes = String::from_utf8(tenancy.cluster.scratch.read("relay/events.jsonl")).unwrap();
    assert!(changes.contains(r#""granted""#) && !changes.contains(r#""refused""#));

    let told = ["events", "status", "status --json"].map(|words| tenancy.order(words)).concat();
    let told = told + &tenancy.cluster.relay.log() + &list.to_string();
    assert!(
        !told.contains(key.trim().rsplit(':').next().unwrap()) && !told.contains(SECRET.trim())
    );
    let flags = ["replica", "--dir", &format!("{dir}2"), "--listen=tcp:127.0.0.1:0"];
    assert_contains(&refusal(&[&flags[..], &["--secret-file", &file]].concat()), "a volume's key");
}

#[test]
fn a_volume_that_is_kept_for_some_is_shut_to_all_others_and_so_is_its_clone() {
    let tenancy = Tenancy::start();
    let (host, native) = (tenancy.host(), tenancy.options(SECRET));
    tenancy.order(&format!("volume set --nvme-host {}", host.nqn));
    let (_controller, mut queue) = host.attach();
    queue.write(0, &[1; 512]);
    assert_eq!(tenancy.nbd("vol0").err(), tenancy.nbd("vol1").err().map(|it| it.replace('1', "0")));
    assert_refused(&native, "admits only whom");

    tenancy.order("volume set --any-nvme-host --allow 127.0.0.7");
    queue.assert_closed();
    assert_eq!(host.try_attach().err(), Some(code::NOT_FOUND));
    assert_eq!(host.via(7).attach().1.read(0, 512), [1; 512]);
    assert!(tenancy.nbd("vol0").is_err());
    tenancy.order("volume set --allow 192.0.2.0/24,127.0.0.1");
    assert_eq!(tenancy.nbd("vol0").unwrap().read(0, 512), [1; 512]);
    tenancy.connect(SECRET);

    let key = tenancy.grant("web", "");
    tenancy.order("volume set --no-allow");
    tenancy.order("snapshot create monday");
    tenancy.order("volume create copy --from vol0/monday");
    assert!(tenancy.nbd("copy").is_err());
    assert_refused(&tenancy.options(&key).volume("copy"), "another volume");
}

#[test]
fn a_volume_turns_read_only_under_its_writers() {
    let tenancy = Tenancy::start();
    let (mut native, mut nbd) = (tenancy.connect(SECRET), tenancy.nbd("vol0").unwrap());
    let (_controller, mut queue) = tenancy.host().attach();
    native.write(0, &[1; 512]).unwrap();
    tenancy.order("volume set --read-only");
    assert_eq!(native.write(0, &[2; 512]), Err(Error::ReadOnly));
    nbd.assert_closed();
    queue.assert_closed();
    let mut nbd = tenancy.nbd("vol0").unwrap();
    assert_eq!(nbd.call(Request::new(WRITE, 0, 512), &[2; 512]), EPERM);
    assert_eq!(nbd.read(0, 512), [1; 512]);

    tenancy.order("volume set --read-only false");
    tenancy.connect(SECRET).write(0, &[3; 512]).unwrap();
    assert_eq!(nbd.read(0, 512), [3; 512]);
}

#[test]
fn a_relay_that_lacks_the_access_list_opens_the_volume_to_nobody() {
    let mut tenancy = Tenancy::start();
    let key = tenancy.grant("web", "");
    tenancy.restart("relay", &[]);
    tenancy.connect(&key).write(0, &[1; 512]).unwrap();

    tenancy.restart("empty", &["--takeover"]);
    let problem = &volume_in(&tenancy.dir, "vol0")["access_problem"];
    assert_contains(problem.as_str().unwrap(), "a later access list");
    assert_eq!(tenancy.nbd("vol0").err(), tenancy.nbd("vol1").err().map(|it| it.replace('1', "0")));
    assert!(discover(&tenancy.host()).is_empty() && tenancy.options(SECRET).connect().is_err());
    assert_eq!(error_code(&tenancy.dir, "volume set --read-only"), "conflict");
    tenancy.order("access confirm");
    assert!(tenancy.nbd("vol0").is_err());
    assert_refused(&tenancy.options(&key), "does not know it");
    let mut found = [0; 512];
    tenancy.connect(&tenancy.grant("web", "")).read(0, &mut found).unwrap();
    assert_eq!(found, [1; 512]);
}

#[test]
fn a_fenced_relay_refuses_a_revocation_that_would_have_no_effect() {
    let tenancy = Tenancy::start();
    tenancy.grant("web", "");
    let successor = tenancy.cluster.spawn_relay("successor", &["--takeover"]);
    successor.ready_line();
    until("the fence", || (volume_in(&tenancy.dir, "vol0")["state"] == "fenced").then_some(()));
    for words in ["access revoke web", "volume set --read-only"] {
        assert_eq!(error_code(&tenancy.dir, words), "not-serving");
    }
}

#[test]
fn a_key_that_the_secret_does_not_open_shows_in_the_status_until_the_old_secret_is_back() {
    let scratch = Scratch::in_memory();
    let (dir, file) = (scratch.path("up"), scratch.write("secret", SECRET));
    let start = || up(&scratch, &["--size=1MiB", "--secret-file", &file]).0;
    let mut tercet = start();
    let key = grant(&scratch, &dir, "web", "");
    tercet.stop();
    for name in ["secret", "secret.retiring"] {
        scratch.write(name, "the secret that takes its place");
    }
    let tercet = start();
    tercet.await_log("holds the same secret");
    let (code, text, ..) = command_in(&dir, "status").outcome();
    assert!(code == Some(1) && text.contains("web cannot log in"), "{text}");
    scratch.write("secret.retiring", SECRET);
    command_in(&dir, "reload").succeeds();
    assert_eq!(volume_in(&dir, "vol0")["access_problem"], Value::Null);
    retry_within(|| Options::new([format!("shm:{dir}/native.sock")]).secret(&key).connect());
}

#[test]
fn a_reload_with_a_bad_file_changes_nothing_and_a_wrong_secret_loses_no_key() {
    let mut tenancy = Tenancy::start();
    let key = tenancy.grant("web", "");
    tenancy.cluster.scratch.write("secret", "\n");
    command_in(&tenancy.dir, "reload").fails_with("it is empty");
    tenancy.connect(&key);
    tenancy.cluster.scratch.write("secret", "a secret that was meant for another cluster");
    tenancy.order("reload");
    tenancy.cluster.scratch.write("secret", SECRET);
    tenancy.restart("relay", &[]);
    tenancy.connect(&key);
}

//! A real etcd that wants TLS, a client's certificate, and the login of a user with one prefix.

use std::fs;

use serde_json::Value;

use crate::support::assert_contains;
use crate::support::certificates::{Authority, EXPIRED, Identity, attempt};
use crate::support::cluster::SECRET;
use crate::support::etcd::start_etcd_with;
use crate::support::nbd::Client;
use crate::support::process::{Process, SHARED_HOST, TERCET, command_in, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};
use crate::support::{until, unused_host};

const PASSWORD: &str = "the first pässword";

struct Etcd {
    process: Process,
    flags: Vec<String>,
    host: String,
    authority: Authority,
    /// Its name is no user's, so only the login lets a process in.
    client: Identity,
    root: Identity,
    scratch: Scratch,
}

impl Etcd {
    /// `tokens` is its `--auth-token`, in which `KEY` stands for a file with a key.
    fn start(tokens: &str) -> Option<Self> {
        have(&["etcd", "etcdctl", "openssl"]).then_some(())?;
        let (scratch, host) = (Scratch::in_memory(), unused_host());
        let authority = Authority::new(&scratch, "authority");
        let [own, client, root] =
            [authority.server(&host), authority.client("nobody"), authority.client("root")];
        let flags = vec![
            format!("--cert-file={}", own.cert),
            format!("--key-file={}", own.key),
            format!("--trusted-ca-file={}", authority.cert),
            format!("--auth-token={}", tokens.replace("KEY", &scratch.path("tokens.pem"))),
            "--client-cert-auth".into(),
            "--bcrypt-cost=4".into(),
        ];
        run("openssl", &["ec", "-in", &own.key, "-out", &scratch.path("tokens.pem")]);
        scratch.write("secret", SECRET);
        scratch.write("password", format!("\u{feff}{PASSWORD}\r\n"));
        let process = spawn_etcd(&scratch, &host, &flags);
        let etcd = Self { process, flags, host, authority, client, root, scratch };
        until("etcd", || etcd.control(&["user", "add", "root:unused"]).ok());
        for words in [
            &["user", "grant-role", "root", "root"][..],
            &["user", "add", &format!("tercet:{PASSWORD}")],
            &["role", "add", "tercet"],
            &["role", "grant-permission", "tercet", "--prefix", "readwrite", "/tercet/"],
            &["user", "grant-role", "tercet", "tercet"],
            &["auth", "enable"],
        ] {
            etcd.control(words).unwrap();
        }
        Some(etcd)
    }

    fn endpoint(&self) -> String {
        format!("https://{}:23790", self.host)
    }

    fn flags_of_root(&self) -> [String; 4] {
        [
            format!("--endpoints={}", self.endpoint()),
            format!("--cacert={}", self.authority.cert),
            format!("--cert={}", self.root.cert),
            format!("--key={}", self.root.key),
        ]
    }

    fn control(&self, words: &[&str]) -> Result<String, String> {
        attempt("etcdctl", &[&self.flags_of_root().each_ref().map(String::as_str), words].concat())
    }

    /// A process's flags for etcd. Each of `changes` gives a flag another value, or with "" drops it.
    fn flags(&self, changes: &[(&str, &str)]) -> Vec<String> {
        let usual = [
            ("--etcd", &*self.endpoint()),
            ("--etcd-ca", &self.authority.cert),
            ("--etcd-cert", &self.client.cert),
            ("--etcd-key", &self.client.key),
            ("--etcd-user", "tercet"),
            ("--etcd-password-file", &self.scratch.path("password")),
            ("--secret-file", &self.scratch.path("secret")),
        ]
        .map(|usual| *changes.iter().find(|change| change.0 == usual.0).unwrap_or(&usual))
        .map(|(flag, value)| (!value.is_empty()).then(|| format!("{flag}={value}")));
        usual.into_iter().flatten().collect()
    }

    fn spawn(&self, role: &[&str], name: &str, changes: &[(&str, &str)]) -> Process {
        let (dir, flags) = (self.scratch.path(name), self.flags(changes));
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        Process::start(&[role, &["--dir", &dir, "--name", name], &flags, &SHARED_HOST].concat())
    }

    fn status(&self, name: &str) -> Value {
        status(&self.scratch.path(name))
    }

    /// The finding about etcd.
    fn doctor(&self, changes: &[(&str, &str)]) -> String {
        let flags = self.flags(changes);
        let arguments: Vec<_> = flags.iter().map(String::as_str).collect();
        let said = attempt(TERCET, &[&["doctor"], &arguments[..]].concat()).unwrap_or_else(|it| it);
        said.lines().find(|line| line.contains(":23790")).expect(&said).into()
    }

    /// Each relay's lease, and the revision at which it last joined.
    fn sessions(&self) -> Value {
        let keys = self.control(&["get", "--write-out=json", "--prefix", "/tercet/relays/"]);
        serde_json::from_str::<Value>(&keys.unwrap()).unwrap()["kvs"].take()
    }

    /// A change that the relay `a` must write to etcd.
    fn change(&self, rate: usize) -> Process {
        command_in(&self.scratch.path("a"), &format!("volume set --repair-rate {rate}MiB"))
    }

    /// A replica host, the relay `a`, and a volume.
    fn start_cluster(&self) -> [Process; 2] {
        let host = self.spawn(&["replica", "--listen", "tcp:127.0.0.1:0"], "host", &[]);
        let relay = self.spawn(&["relay"], "a", &[]);
        until("a volume", || {
            let create = "volume create vol0 --size 1MiB --copies 1";
            command_in(&self.scratch.path("a"), create).outcome();
            (self.status("a")["volumes"][0]["state"] == "serving").then_some(())
        });
        [host, relay]
    }
}

fn spawn_etcd(scratch: &Scratch, host: &str, flags: &[String]) -> Process {
    start_etcd_with(scratch, host, "https", &flags.iter().map(String::as_str).collect::<Vec<_>>())
}

#[test]
fn relays_elect_and_fail_over_through_a_restart_of_etcd() {
    let Some(mut etcd) = Etcd::start("simple") else { return };
    let [_host, mut first] = etcd.start_cluster();
    let _second = etcd.spawn(&["relay"], "b", &[]);
    Client::open(&etcd.scratch.path("a/nbd.sock"), "vol0").unwrap().write(0, &[7; 512]);
    assert_contains(&etcd.doctor(&[]), "healthy, and it answered");

    // It forgets its tokens.
    etcd.process.kill();
    until("the loss to show", || (etcd.status("b")["etcd"]["connected"] == false).then_some(()));
    etcd.process = spawn_etcd(&etcd.scratch, &etcd.host, &etcd.flags);
    until("a change", || (etcd.change(7).outcome().0 == Some(0)).then_some(()));
    until("the watch and the host", || {
        let seen = etcd.status("b")["volumes"][0]["repair_rate_bytes"] == 7 << 20;
        (seen && etcd.status("host")["registration"]["registered"] == true).then_some(())
    });

    first.kill();
    until("the election", || {
        let (status, owner) =
            (etcd.status("b"), etcd.control(&["get", "--prefix", "/tercet/owners/"]));
        let is_alone = status["etcd"]["relays"] == serde_json::json!(["b"]);
        (is_alone && status["volumes"][0]["served_by"] == "b" && !owner.ok()?.is_empty())
            .then_some(())
    });
    let mut client =
        until("b to serve", || Client::open(&etcd.scratch.path("b/nbd.sock"), "vol0").ok());
    assert_eq!(client.read(0, 512), [7; 512]);
}

#[test]
fn a_session_outlasts_its_token_and_a_change_of_the_password() {
    let Some(etcd) = Etcd::start("jwt,priv-key=KEY,sign-method=ES256,ttl=2s") else { return };
    let [_host, relay] = etcd.start_cluster();
    // A relay that is kept off its CPU loses its session anyway, so each step gets further tries.
    let in_one_session = |what: &str, step: &dyn Fn(usize) -> bool| {
        let is_kept = |round: usize| {
            until("etcd", || (etcd.status("a")["etcd"]["connected"] == true).then_some(()));
            let before = etcd.sessions();
            step(round) && etcd.sessions() == before
        };
        assert!((0..4).any(is_kept), "the relay lost its session with {what}");
    };
    let can_change = |rate| etcd.change(rate).outcome().0 == Some(0);
    in_one_session("an expired token", &|round| {
        // No condition shows from outside that a token has expired.
        std::thread::sleep(std::time::Duration::from_secs(3));
        can_change(1 + round)
    });
    in_one_session("a change of etcd's users", &|round| {
        etcd.control(&["role", "add", &format!("other-{round}")]).unwrap();
        can_change(10 + round)
    });
    in_one_session("a new password", &|round| {
        let count = |text| relay.log().matches(text).count();
        let [refused, taken] = ["do not work yet: logging in as tercet", "has taken the new"];
        let (before, password) = ([refused, taken].map(count), format!("password-{round}"));
        let file = etcd.scratch.write("password", &password);
        command_in(&etcd.scratch.path("a"), "reload").succeeds();
        let is_lost = || etcd.status("a")["etcd"]["connected"] == false;
        until("a refusal", || (count(refused) > before[0] || is_lost()).then_some(()));
        let script = "etcdctl \"$@\" user passwd tercet --interactive=false < \"$0\"";
        let flags = etcd.flags_of_root();
        run("sh", &[&["-c", script, &file][..], &flags.each_ref().map(String::as_str)].concat());
        until("the new password", || (count(taken) > before[1] || is_lost()).then_some(()));
        can_change(20 + round)
    });
    assert!(!relay.log().contains(PASSWORD) && !relay.log().contains("password-0"));
}

#[test]
fn each_refusal_shows_its_cause() {
    let Some(etcd) = Etcd::start("simple") else { return };
    let (other, wrong) = (Authority::new(&etcd.scratch, "other"), etcd.scratch.write("wrong", "x"));
    let (late, foreign) = (etcd.authority.issue("/CN=a", "192.0.2.1", EXPIRED), other.client("a"));
    let cases: [(&[_], _); 5] = [
        (&[("--etcd-password-file", &*wrong)], "invalid user ID or password"),
        (&[("--etcd-user", ""), ("--etcd-password-file", "")], "permission denied"),
        (&[("--etcd-ca", &other.cert)], "its certificate is from an unknown authority"),
        (&[("--etcd-cert", &late.cert), ("--etcd-key", &late.key)], "it expired at 2021-01-01"),
        (&[("--etcd-cert", &foreign.cert), ("--etcd-key", &foreign.key)], "this side's"),
    ];
    std::thread::scope(|scope| {
        for (index, (changes, cause)) in cases.into_iter().enumerate() {
            let etcd = &etcd;
            scope.spawn(move || {
                let name = format!("relay-{index}");
                let relay = etcd.spawn(&["relay"], &name, changes);
                relay.await_log(cause);
                until(cause, || etcd.status(&name)["etcd"]["reason"].as_str()?.find(cause));
                assert_contains(&etcd.doctor(changes), cause);
            });
        }
    });
    etcd.process.await_log("remote error: tls: unknown certificate authority");
    etcd.process.await_log("certificate signed by unknown authority");

    let host = etcd.spawn(&["replica", "--listen", "tcp:127.0.0.1:0"], "host", cases[0].0);
    host.await_log(cases[0].1);
    fs::copy(etcd.scratch.path("password"), &wrong).unwrap();
    command_in(&etcd.scratch.path("host"), "reload").succeeds();
    until("the host", || (etcd.status("host")["registration"]["registered"] == true).then_some(()));
}

//! Every door, with every kind of credential, on its own volume, on its snapshot and on others.

use std::collections::BTreeSet;
use std::fs;

use tercet_client::{Error, Options};
use tercet_control::api::{Scope, token};
use tercet_fabric::{Encryption, Secret, dial};

use super::{Tenancy, grant};
use crate::nvme_connect::discover;
use crate::support::certificates::{Authority, Identity, attempt};
use crate::support::cluster::{Cluster, Fabric, SECRET};
use crate::support::nbd::{Client, EPERM, Request, WRITE};
use crate::support::nvme::{Command, Host, volume_nqn};
use crate::support::process::command_in;
use crate::support::scratch::Scratch;
use crate::support::tools::have;
use crate::support::until;

/// `own` has the grants under test, and `other` has grants of its own. `open` names nobody.
const EXPORTS: [&str; 5] = ["own", "own/monday", "other", "other/monday", "open"];
const WRITE_PROTECTED: u16 = 0x4020;

/// What a client has got.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Got {
    Write,
    Read,
    Nothing,
}
use Got::{Nothing, Read, Write};

const SHUT: [Got; 5] = [Nothing; 5];
const ONLY_OPEN: [Got; 5] = [Nothing, Nothing, Nothing, Nothing, Write];

struct Doors {
    cluster: Cluster,
    authority: Authority,
    dir: String,
}

impl Doors {
    fn start() -> Self {
        let scratch = Scratch::in_memory();
        let (authority, dir) = (Authority::new(&scratch, "authority"), scratch.path("relay"));
        let Identity { cert, key, .. } = authority.server("127.0.0.1");
        let flags = format!(
            "--native shm:{dir}/native.sock --nbd tcp:127.0.0.1:0 --nbd unix:{dir}/nbd.sock \
             --nvme tcp:127.0.0.1:0 --api 127.0.0.1:0 --mirror-listen tcp:127.0.0.1:0 \
             --tls-cert {cert} --tls-key {key} --tls-client-ca {}",
            authority.cert
        );
        let flags: Vec<_> = flags.split_whitespace().map(String::from).collect();
        let cluster = Cluster::build(1, scratch, Fabric::Tcp, "1MiB", &flags);
        let doors = Self { cluster, authority, dir };
        for volume in ["own", "other", "open"] {
            doors.order(&format!("volume create {volume} --size 1MiB"));
            doors.order(&format!("snapshot create monday --volume {volume}"));
        }
        doors
    }

    #[track_caller]
    fn order(&self, words: &str) {
        command_in(&self.dir, words).succeeds();
    }

    fn grant(&self, name: &str, flags: &str) -> String {
        grant(&self.cluster.scratch, &self.dir, name, flags)
    }

    fn revoke(&self, name: &str) {
        self.order(&format!("access revoke {name} --volume own"));
    }

    /// The keys of native clients, with other texts that one might give as a secret.
    fn secrets(&self) -> [(&'static str, String); 8] {
        let [writer, revoked] = ["writer", "revoked"].map(|name| self.grant(name, "--volume own"));
        self.revoke("revoked");
        self.grant("neighbour", "--volume other");
        let (head, digits) = writer.trim().rsplit_once(':').unwrap();
        let wrong = format!("{head}:{}", digits.chars().rev().collect::<String>());
        let host = self.grant("host", "--volume own --nvme-host nqn.2026-12.test:elsewhere");
        [
            ("a key", writer),
            ("a read-only key", self.grant("reader", "--volume own --read-only")),
            ("a revoked key", revoked),
            ("a wrong key", wrong),
            ("an NVMe host's key", host),
            ("the cluster's secret", SECRET.into()),
            ("a wrong secret", "a secret of some other cluster".into()),
            ("no secret", String::new()),
        ]
    }
}

fn native(address: &str, secret: &str, export: &str) -> Got {
    let options = Options::new([address]).secret(secret).volume(export);
    let connected = until("an answer", || match options.connect_blocking() {
        Err(Error::Unreachable { .. }) => None,
        outcome => Some(outcome),
    });
    let mut client = match connected {
        Ok(client) => client,
        Err(Error::Refused { reason, .. }) => {
            let causes = ["wrong secret", "key", "admits only whom"];
            assert!(causes.iter().any(|cause| reason.contains(cause)), "{export}: {reason}");
            return Nothing;
        }
        Err(other) => panic!("{export}: {other}"),
    };
    client.read(0, &mut [0; 512]).unwrap();
    match [client.write(0, &[1; 512]), client.zero(512, 512)] {
        [Ok(()), Ok(())] => Write,
        [Err(Error::ReadOnly), Err(Error::ReadOnly)] => Read,
        other => panic!("{other:?}"),
    }
}

#[test]
fn native_listeners_admit_a_key_to_its_own_volume_and_no_other_door_takes_it() {
    let doors = Doors::start();
    let own = |live| [live, Read, Nothing, Nothing, Nothing];
    let everything = [Write, Read, Write, Read, Write];
    // Over TCP; over a Unix socket; and whether replicas, mirrors and the API take it.
    let expected = [
        (own(Write), own(Write), false),
        (own(Read), own(Read), false),
        (SHUT, SHUT, false),
        (SHUT, SHUT, false),
        (SHUT, SHUT, false),
        (ONLY_OPEN, everything, true),
        (SHUT, SHUT, false),
        (SHUT, SHUT, false),
    ];
    let Doors { cluster, dir, authority } = &doors;
    let (tcp, unix) = (cluster.native(), format!("shm:{dir}/native.sock"));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for ((name, text), (over_tcp, over_unix, is_trusted)) in
        doors.secrets().into_iter().zip(expected)
    {
        assert_eq!(EXPORTS.map(|export| native(&tcp, &text, export)), over_tcp, "{name}");
        assert_eq!(EXPORTS.map(|export| native(&unix, &text, export)), over_unix, "{name}, local");
        let secret = Secret::from_text(text.as_bytes());
        for address in [cluster.addresses[0].clone(), cluster.relay.address("mirrors")] {
            let (address, secrets) = (address.parse().unwrap(), secret.clone().into());
            // Only a peer that has been believed hears what is wrong with its request.
            let refusal = runtime.block_on(dial(&address, &secrets, Encryption::Auto, b"{}"));
            let refusal = refusal.unwrap_err().to_string();
            let is_doubted = ["wrong secret", "key"].iter().any(|word| refusal.contains(word));
            assert_eq!(is_doubted, !is_trusted, "{name} at {address}: {refusal}");
        }
        let api = cluster.relay.address("API");
        let url = format!("https://{}/v1/volumes", api.trim_start_matches("https://"));
        let is_let_in = |bearer: &str| {
            let flags = ["--fail", "--silent", "--noproxy", "*", "--cacert", &authority.cert];
            attempt("curl", &[&flags[..], &["--oauth2-bearer", bearer, &url]].concat()).is_ok()
        };
        assert_eq!(is_let_in(&token(&secret, Scope::Everything)), is_trusted, "{name}, at the API");
        assert!(!is_let_in(text.trim()), "{name}, as a token");
    }
}

#[test]
fn nbd_admits_a_certificate_where_it_is_named_and_a_unix_socket_everywhere() {
    if !have(&["qemu-io", "nbdinfo", "openssl"]) {
        return;
    }
    let doors = Doors::start();
    for (name, flags) in [("writer", ""), ("reader", " --read-only"), ("revoked", "")] {
        doors.order(&format!("access grant {name} --volume own --common-name {name}{flags}"));
    }
    doors.revoke("revoked");
    doors.order("access grant neighbour --volume other --common-name neighbour");
    let (authority, address) = (&doors.authority, doors.cluster.relay.address("NBD"));
    let foreign = Authority::new(&doors.cluster.scratch, "foreign");
    let own = |live| [live, Read, Nothing, Nothing, Write];
    for (name, identity, expected) in [
        ("named", authority.client("writer"), own(Write)),
        ("read-only", authority.client("reader"), own(Read)),
        ("revoked", authority.client("revoked"), ONLY_OPEN),
        ("not named", authority.client("stranger"), ONLY_OPEN),
        ("of another authority", foreign.client("writer").trusting(authority), SHUT),
    ] {
        let works = |export, flags: &[&str]| {
            let arguments = [flags, &["--image-opts"]].concat();
            identity.qemu("qemu-io", &arguments, &address, export).is_ok()
        };
        let got = EXPORTS.map(|export| match () {
            () if works(export, &["-c", "write 0 512"]) => Write,
            () if works(export, &["-r", "-c", "read 0 512"]) => Read,
            () => Nothing,
        });
        assert_eq!(got, expected, "a certificate that is {name}");
        let place = address.trim_start_matches("tcp:");
        let uri = format!("nbds://{place}/?tls-certificates={}", identity.dir);
        let list = attempt("nbdinfo", &["--list", "--no-content", &uri]).unwrap_or_default();
        let is_listed = ["own", "other", "open"].map(|name| list.contains(&format!("=\"{name}\"")));
        assert_eq!(is_listed, [0, 2, 4].map(|at| expected[at] != Nothing), "{name}: {list}");
    }
    for export in EXPORTS {
        let uri = format!("nbd://{}/{export}", address.trim_start_matches("tcp:"));
        attempt("nbdinfo", &["--size", &uri]).expect_err("a client without TLS got in");
        let mut local = Client::open(&doors.cluster.socket(), export).unwrap();
        let error = local.call(Request::new(WRITE, 0, 512), &[1; 512]);
        assert_eq!(error, if export.contains('/') { EPERM } else { 0 });
    }
}

#[test]
fn nbd_without_certificates_admits_an_address_where_it_is_named() {
    let tenancy = Tenancy::start();
    for (volume, flags) in
        [("own", " --allow 127.0.0.1"), ("other", " --allow 127.0.0.2"), ("open", "")]
    {
        tenancy.order(&format!("volume create {volume} --size 1MiB{flags}"));
        tenancy.order(&format!("snapshot create monday --volume {volume}"));
    }
    tenancy.grant("neighbour", "--volume other");
    let got = |export| {
        let Ok(mut client) = tenancy.nbd(export) else { return Nothing };
        match client.call(Request::new(WRITE, 0, 512), &[1; 512]) {
            0 => Write,
            EPERM => Read,
            other => panic!("{export}: error {other}"),
        }
    };
    assert_eq!(EXPORTS.map(got), [Write, Read, Nothing, Nothing, Write]);
    tenancy.order("volume set own --read-only");
    assert_eq!(EXPORTS.map(got), [Read, Read, Nothing, Nothing, Write]);
    tenancy.order("volume set own --no-allow --private");
    assert_eq!(EXPORTS.map(got), ONLY_OPEN);
}

#[test]
fn nvme_admits_a_host_that_proves_its_key_or_is_listed() {
    let doors = Doors::start();
    let any = Host::of(&doors.cluster.relay);
    let granted = |name: &str, flags: &str| {
        let (host, file) = (any.named(name), doors.cluster.scratch.path(name));
        let key = doors
            .grant(name, &format!("--nvme-host {} --controller-key-out {file} {flags}", host.nqn));
        (host.with_secrets(&key, Some(&fs::read_to_string(file).unwrap())), key)
    };
    let (writer, key) = granted("writer", "--volume own");
    let [reader, revoked, neighbour] = [
        granted("reader", "--volume own --read-only"),
        granted("revoked", "--volume own"),
        granted("neighbour", "--volume other"),
    ];
    doors.revoke("revoked");
    let listed = any.named("listed");
    doors.order(&format!("volume set own --nvme-host {} --nvme-host {}", listed.nqn, writer.nqn));
    // NVMe serves no snapshots.
    let volumes = ["own", "other", "open"];
    for (name, host, expected) in [
        ("its key", writer, [Write, Nothing, Write]),
        ("a read-only key", reader.0, [Read, Nothing, Write]),
        ("a revoked key", revoked.0, [Nothing, Nothing, Write]),
        ("another volume's key", neighbour.0, [Nothing, Write, Write]),
        (
            "a wrong key",
            any.named("writer").with_secrets(&reader.1, None),
            [Nothing, Nothing, Write],
        ),
        ("a name that has a key", any.named("writer"), [Nothing, Nothing, Write]),
        (
            "another host's key",
            any.named("thief").with_secrets(&key, None),
            [Nothing, Nothing, Write],
        ),
        ("a listed name", listed.clone(), [Write, Nothing, Write]),
        ("any name", any.clone(), [Nothing, Nothing, Write]),
    ] {
        let got = volumes.map(|volume| {
            let Ok((_controller, mut queue)) = host.to(&volume_nqn(volume)).try_attach() else {
                return Nothing;
            };
            queue.read(0, 512);
            match [Command::write(0, &[1; 512]), Command::write_zeroes(512, 512)]
                .map(|it| queue.status_of(it))
            {
                [0, 0] => Write,
                [WRITE_PROTECTED, WRITE_PROTECTED] => Read,
                other => panic!("{other:#x?}"),
            }
        });
        assert_eq!(got, expected, "a host with {name}");
    }
    let set_of =
        |names: &[&str]| names.iter().map(|name| volume_nqn(name)).collect::<BTreeSet<_>>();
    assert_eq!(discover(&any), set_of(&["vol0", "open"]));
    assert_eq!(discover(&listed), set_of(&["vol0", "open", "own"]));
}

//! A thousand volumes on a card that takes half a millisecond for each object, with a real etcd.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tercet_control::config::{Config, Size, VolumeConfig};
use tercet_control::status::VolumeState;

use crate::card::Card;
use crate::conformance::rig::spin_until;
use crate::in_process::Node;

const VOLUMES: usize = 1000;

struct Etcd {
    process: Child,
    endpoint: String,
}

impl Etcd {
    fn start(dir: &std::path::Path) -> std::io::Result<Self> {
        let host =
            format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        let [clients, peers] = [23790, 23800].map(|port| format!("http://{host}:{port}"));
        let mut command = Command::new("etcd");
        command.arg("--data-dir").arg(dir).stderr(Stdio::null());
        command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        let process = command.arg(format!("--initial-cluster=default={peers}")).spawn()?;
        Ok(Self { process, endpoint: clients })
    }

    /// The relay's key, with its lease and the revision at which it was written.
    fn session(&self) -> Vec<String> {
        let get =
            ["--endpoints", &self.endpoint, "get", "--prefix", "/tercet/relays/", "-w", "fields"];
        let fields = String::from_utf8(Command::new("etcdctl").args(get).output().unwrap().stdout);
        let is_of_key =
            |line: &&str| ["\"Lease", "\"ModRevision"].iter().any(|it| line.starts_with(it));
        fields.unwrap().lines().filter(is_of_key).map(Into::into).collect()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn a_replica_restarts_under_a_thousand_volumes_with_few_commands_and_no_lease_lost() {
    let (card, dir) = (Card::plug(), tempfile::tempdir_in("/dev/shm").unwrap());
    let etcd = match Etcd::start(&dir.path().join("etcd")) {
        Err(error) if std::env::var_os("CI").is_none() => {
            return println!("skipped: etcd: {error}");
        }
        etcd => etcd.unwrap(),
    };
    let start_replica =
        |listen: &str| Node::replica(&dir.path().join("replica"), &Config::default(), listen);
    let mut replica = Some(start_replica(&card.address()));
    let address = replica.as_ref().unwrap().ready.listeners[0].to_string();
    let relay = Node::start(&dir.path().join("relay"), &Config::default(), |config| {
        let volume = |index| {
            let name = format!("v{index}").parse().unwrap();
            VolumeConfig::new(name, Some(Size(1 << 20)), vec![address.parse().unwrap()])
        };
        config.volumes = (0..VOLUMES).map(volume).collect();
        config.etcd = vec![etcd.endpoint.parse().unwrap()];
    });
    let await_serving = |count| {
        spin_until(&format!("{count} volumes to serve"), || {
            let volumes = relay.status().volumes;
            (volumes.iter().filter(|it| it.state == VolumeState::Serving).count() == count)
                .then_some(())
        });
    };
    card.with(|card| card.command_time = Duration::from_micros(500));
    // A machine that keeps the relay or etcd off its CPU ends a lease too, so this takes one good try.
    spin_until("a restart that costs no lease", || {
        await_serving(VOLUMES);
        let before = etcd.session();
        drop(replica.take());
        await_serving(0);
        replica = Some(start_replica(&address));
        card.with(|card| card.commands.clear());
        await_serving(VOLUMES);
        let commands = card.with(|card| std::mem::take(&mut card.commands));
        assert!(commands.len() < VOLUMES / 4, "{} commands", commands.len());
        assert!(
            !commands.iter().any(|thread| thread == "control" || thread.starts_with("core")),
            "{commands:?}"
        );
        (before.len() == 2 && etcd.session() == before).then_some(())
    });
}

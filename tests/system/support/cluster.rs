//! A relay and its replicas, each in a process of its own.

use std::fs;
use std::os::unix::fs::FileExt;

use serde_json::Value;

use super::nbd::Client;
use super::process::{Process, SHARED_HOST, command_in, status};
use super::scratch::Scratch;
use super::{assert_same_bytes, until};

pub(crate) const SECRET: &str = "a secret for this test alone\n";
pub(crate) const FLUSHING: &str = "--durability=flush";

#[derive(Clone, Copy)]
pub(crate) enum Fabric {
    Shm,
    Tcp,
    #[cfg(feature = "verbs")]
    Rdma,
}

pub(crate) struct Cluster {
    pub relay: Process,
    pub replicas: Vec<Process>,
    pub addresses: Vec<String>,
    // Last, so that no process outlives it.
    pub scratch: Scratch,
}

fn start_replica(scratch: &Scratch, index: usize, address: &str) -> Process {
    let (dir, secret) = (scratch.path(&format!("replica-{index}")), scratch.path("secret"));
    let role = ["replica", "--dir", &dir, "--listen", address, "--secret-file", &secret];
    Process::start(&[&role[..], &SHARED_HOST].concat())
}

fn spawn_relay(scratch: &Scratch, name: &str, addresses: &[String], flags: &[&str]) -> Process {
    let (dir, secret) = (scratch.path(name), scratch.path("secret"));
    let mut arguments = vec!["relay", "--dir", &dir, "--secret-file", &secret];
    arguments.extend(addresses.iter().flat_map(|address| ["--replica", address]));
    Process::spawn(&[&arguments, flags, &SHARED_HOST].concat())
}

impl Cluster {
    pub(crate) fn start(fabric: Fabric, size: &str) -> Self {
        Self::start_in(Scratch::in_memory(), fabric, size)
    }

    pub(crate) fn start_in(scratch: Scratch, fabric: Fabric, size: &str) -> Self {
        Self::of(3, scratch, fabric, size)
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn with_relay_flags(fabric: Fabric, size: &str, flags: &[String]) -> Self {
        Self::build(3, Scratch::in_memory(), fabric, size, flags)
    }

    /// With a cache that a power loss can empty. A relay that is started later needs the flag again.
    pub(crate) fn flushing(size: &str) -> Self {
        Self::build(3, Scratch::on_disk(), Fabric::Shm, size, &[FLUSHING.into()])
    }

    pub(crate) fn of(count: usize, scratch: Scratch, fabric: Fabric, size: &str) -> Self {
        Self::build(count, scratch, fabric, size, &[])
    }

    pub(crate) fn build(
        count: usize,
        scratch: Scratch,
        fabric: Fabric,
        size: &str,
        more: &[String],
    ) -> Self {
        scratch.write("secret", SECRET);
        let listen = |index: usize| match fabric {
            Fabric::Shm => format!("shm:{}", scratch.path(&format!("replica-{index}.sock"))),
            Fabric::Tcp => "tcp:127.0.0.1:0".into(),
            #[cfg(feature = "verbs")]
            Fabric::Rdma => format!("rdma:{}:{}", super::lab::address(), 7400 + index),
        };
        let replicas: Vec<_> =
            (0..count).map(|index| start_replica(&scratch, index, &listen(index))).collect();
        let addresses: Vec<_> = replicas.iter().map(|replica| replica.address("replica")).collect();
        let native = match fabric {
            Fabric::Shm => format!("shm:{}", scratch.path("relay/native.sock")),
            _ => listen(count),
        };
        let mut flags = vec!["--size", size, "--native", &native];
        flags.extend(more.iter().map(String::as_str));
        let relay = spawn_relay(&scratch, "relay", &addresses, &flags);
        relay.ready_line();
        let cluster = Self { relay, replicas, addresses, scratch };
        cluster.await_all_current();
        cluster
    }

    /// Starts the `count` replicas that `scratch` already holds, over shared memory, and its relay
    /// with the first three of them. They may not be current yet.
    pub(crate) fn resume(scratch: Scratch, count: usize, relay_flags: &[&str]) -> Self {
        scratch.write("secret", SECRET);
        let address = |index| format!("shm:{}", scratch.path(&format!("replica-{index}.sock")));
        let addresses: Vec<_> = (0..count).map(address).collect();
        let replicas = (0..count).map(|index| start_replica(&scratch, index, &addresses[index]));
        let replicas = replicas.collect();
        let relay = spawn_relay(&scratch, "relay", &addresses[..3], relay_flags);
        relay.ready_line();
        Self { relay, replicas, addresses, scratch }
    }

    /// A relay for these replicas, in the directory of this name. It may not be ready yet.
    pub(crate) fn spawn_relay(&self, name: &str, flags: &[&str]) -> Process {
        spawn_relay(&self.scratch, name, &self.addresses, flags)
    }

    pub(crate) fn restart_relay(&mut self) {
        self.relay = self.spawn_relay("relay", &[]);
        self.relay.ready_line();
    }

    /// Stops it first. `key` is a line of its volume's config.
    pub(crate) fn restart_relay_with(&mut self, key: &str) {
        self.relay.stop();
        let volume = format!("[[volume]]\nname = 'vol0'\nreplicas = {:?}\n{key}", self.addresses);
        let config = self
            .scratch
            .write("relay.toml", format!("dir = 'relay'\nsecret_file = 'secret'\n{volume}"));
        self.relay = Process::start(&["serve", "--config", &config]);
        self.await_all_current();
    }

    pub(crate) fn restart_replica(&mut self, index: usize) {
        self.replicas[index] = start_replica(&self.scratch, index, &self.addresses[index]);
    }

    /// One more replica's process, which is no member yet. Returns its address.
    pub(crate) fn add_replica(&mut self) -> String {
        let replica = start_replica(&self.scratch, self.replicas.len(), "tcp:127.0.0.1:0");
        let address = replica.address("replica");
        self.replicas.push(replica);
        address
    }

    /// A command for the relay, which may not have ended yet. `words` has no quotes.
    pub(crate) fn command(&self, words: &str) -> Process {
        command_in(&self.scratch.path("relay"), words)
    }

    pub(crate) fn socket(&self) -> String {
        self.scratch.path("relay/nbd.sock")
    }

    /// On the cluster's fabric, until the relay restarts and has only its default.
    pub(crate) fn native(&self) -> String {
        self.relay.address("native")
    }

    pub(crate) fn client(&self) -> Client {
        Client::connect(&self.socket())
    }

    pub(crate) fn status(&self) -> Value {
        status(&self.scratch.path("relay"))
    }

    pub(crate) fn volume(&self) -> Value {
        self.status()["volumes"][0].take()
    }

    #[track_caller]
    pub(crate) fn await_state(&self, state: &str) {
        until(state, || (self.volume()["state"] == state).then_some(()));
    }

    /// Returns that replica's part of the status.
    #[track_caller]
    pub(crate) fn await_replica(&self, index: usize, state: &str) -> Value {
        until(&format!("replica {index} to be {state}"), || {
            Some(self.volume()["replicas"][index].clone()).filter(|found| found["state"] == state)
        })
    }

    #[track_caller]
    pub(crate) fn await_all_current(&self) {
        await_all_current(&self.scratch.path("relay"));
    }

    /// Of all replicas together.
    pub(crate) fn disconnections(&self) -> u64 {
        let volume = self.volume();
        let replicas = volume["replicas"].as_array().unwrap();
        replicas.iter().map(|replica| replica["disconnections"].as_u64().unwrap()).sum()
    }

    /// What `measure` finds while every replica is connected.
    #[track_caller]
    pub(crate) fn with_all_connected<T>(&self, mut measure: impl FnMut() -> T) -> T {
        until("a moment with every replica", || {
            let before = self.disconnections();
            self.await_all_current();
            let found = measure();
            (self.disconnections() == before).then_some(found)
        })
    }

    /// A majority answers, so only the images show that every replica has the last write.
    #[track_caller]
    pub(crate) fn await_caught_up(&self, client: &mut Client) {
        let (old, mark) = (client.read(0, 512), [0xa5; 512]);
        for content in [&mark[..], &old] {
            client.write(0, content);
            for index in 0..self.replicas.len() {
                let image = fs::File::open(self.scratch.path(&format!("replica-{index}/vol0.img")))
                    .unwrap();
                let mut found = [0; 512];
                until("the replicas to catch up", || {
                    image.read_exact_at(&mut found, 0).unwrap();
                    (found == content).then_some(())
                });
            }
        }
    }

    pub(crate) fn image(&self, index: usize) -> Vec<u8> {
        fs::read(self.scratch.path(&format!("replica-{index}/vol0.img"))).unwrap()
    }

    /// Stops everything, and returns the one image that all replicas must hold.
    #[track_caller]
    pub(crate) fn stop_and_compare(&mut self) -> Vec<u8> {
        self.relay.stop();
        self.replicas.iter_mut().for_each(Process::stop);
        let first = self.image(0);
        for index in 1..self.replicas.len() {
            assert_same_bytes(&self.image(index), &first, &format!("replica {index}'s image"));
        }
        first
    }
}

/// All at once, in the first volume of the relay in `dir`. A busy machine can cost a healthy replica
/// its place, and a stop does not wait for its repair.
#[track_caller]
pub(crate) fn await_all_current(dir: &str) {
    until("every replica to be current", || {
        let status = status(dir);
        let replicas = status["volumes"][0]["replicas"].as_array().filter(|all| !all.is_empty())?;
        replicas.iter().all(|replica| replica["state"] == "current").then_some(())
    });
}

/// No turn of any core visits a volume, an image or a connection.
#[track_caller]
pub(crate) fn await_all_parked(dir: &str) {
    until("everything to rest", || {
        let status = status(dir);
        status["cores"].as_array()?.iter().all(|core| core["awake"] == 0).then_some(())
    });
}

/// `tercet up` with the directory `up` of `scratch`, and a client of it.
pub(crate) fn up(scratch: &Scratch, flags: &[&str]) -> (Process, Client) {
    let dir = scratch.path("up");
    let process = Process::start(&[&["up", "--dir", &dir], flags, &SHARED_HOST].concat());
    (process, Client::connect(&scratch.path("up/nbd.sock")))
}

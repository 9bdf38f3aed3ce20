//! Clusters whose replicas' files are changed behind their backs.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::cluster::{Cluster, SECRET};
use super::model::Model;
use super::process::{Process, SHARED_HOST};
use super::scratch::Scratch;
use super::{assert_same_bytes, until};

type NewScratch = fn() -> Scratch;

/// Each store, with a directory that suits it. On a disk `auto` is io_uring where that is allowed.
pub(crate) const STORES: [(&str, NewScratch); 3] =
    [("mmap", Scratch::in_memory), ("auto", Scratch::on_disk), ("threads", Scratch::on_disk)];

/// An image, in a file or on a device. A replica learns of a foreign write when the file is closed
/// or its time changes, so until this is dropped its changes are as silent as a disk's.
pub(crate) struct Platter(File);

impl Platter {
    pub(crate) fn open(path: &str) -> Self {
        Self(File::options().read(true).write(true).open(path).unwrap())
    }

    pub(crate) fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.0.read_exact_at(&mut bytes, offset as u64).unwrap();
        bytes
    }

    /// Inverts one byte, and keeps the time of modification.
    pub(crate) fn rot(&self, offset: usize) {
        let modified = self.0.metadata().unwrap().modified().unwrap();
        self.0.write_all_at(&[!self.read(offset, 1)[0]], offset as u64).unwrap();
        self.0.set_modified(modified).unwrap();
        self.0.sync_all().unwrap();
    }

    pub(crate) fn holds(&self, content: &[u8]) -> bool {
        self.read(0, content.len()) == content
    }
}

fn spawn_replica(scratch: &Scratch, index: usize, flags: &[&str]) -> Process {
    let (dir, secret) = (scratch.path(&format!("replica-{index}")), scratch.path("secret"));
    let listen = format!("shm:{dir}.sock");
    let role = ["replica", "--dir", &dir, "--listen", &listen, "--secret-file", &secret];
    Process::spawn(&[&role, flags, &SHARED_HOST].concat())
}

impl Cluster {
    /// Over shared memory, with a replica for each list of flags.
    pub(crate) fn with_replica_flags(scratch: Scratch, size: usize, flags: &[&[&str]]) -> Self {
        let secret = scratch.write("secret", SECRET);
        let spawn = |index| spawn_replica(&scratch, index, flags[index]);
        let replicas: Vec<_> = (0..flags.len()).map(spawn).collect();
        let addresses: Vec<_> = replicas.iter().map(|replica| replica.address("replica")).collect();
        let (dir, size) = (scratch.path("relay"), size.to_string());
        let mut role = vec!["relay", "--dir", &dir, "--secret-file", &secret, "--size", &size];
        role.extend(addresses.iter().flat_map(|address| ["--replica", address]));
        let relay = Process::start(&[&role[..], &SHARED_HOST].concat());
        let cluster = Self { relay, replicas, addresses, scratch };
        cluster.await_all_current();
        cluster
    }

    pub(crate) fn with_store(scratch: Scratch, store: &str, count: usize, size: usize) -> Self {
        Self::with_replica_flags(scratch, size, &vec![&["--store", store][..]; count])
    }

    /// For a cluster over shared memory. It may not be ready yet, or ever.
    pub(crate) fn respawn_replica(&mut self, index: usize, flags: &[&str]) {
        self.replicas[index] = spawn_replica(&self.scratch, index, flags);
    }

    /// `ending` is `img`, `meta` or `sums`.
    pub(crate) fn file(&self, index: usize, ending: &str) -> String {
        self.scratch.path(&format!("replica-{index}/vol0.{ending}"))
    }

    pub(crate) fn platters(&self) -> Vec<Platter> {
        (0..self.replicas.len()).map(|index| Platter::open(&self.file(index, "img"))).collect()
    }

    /// Fills the first `data` bytes, on every replica.
    pub(crate) fn fill(&self, data: usize) -> Model {
        let size = self.volume()["size_bytes"].as_u64().unwrap() as usize;
        let mut model = Model::new(self.client(), size);
        model.write(0, data);
        self.settle(&mut model);
        model
    }

    /// Flushes, and waits until every image is as it must be.
    #[track_caller]
    pub(crate) fn settle(&self, model: &mut Model) {
        model.client.flush();
        for index in 0..self.replicas.len() {
            until(&format!("replica {index}'s image to be right"), || {
                let image = fs::read(self.file(index, "img")).ok()?;
                image.starts_with(&model.content).then_some(())
            });
        }
    }

    /// The epoch and the count of disconnections, which a fault of one block must leave alone.
    pub(crate) fn upheavals(&self) -> (u64, u64) {
        (self.volume()["epoch"].as_u64().unwrap(), self.disconnections())
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.command("status").outcome().0 == Some(0)
    }

    /// Runs `verify` with these flags until a pass has every member and leaves nothing bad. Another
    /// pass may be under way, and a busy machine may cost a replica its place.
    #[track_caller]
    pub(crate) fn await_verified(&self, flags: &str) {
        until("a clean verification", || {
            self.await_all_current();
            let words = format!("verify --volume vol0 {flags}");
            (self.command(words.trim()).outcome().0 == Some(0)).then_some(())
        });
    }

    pub(crate) fn stop_all(&mut self) {
        self.relay.stop();
        self.replicas.iter_mut().for_each(Process::stop);
    }

    pub(crate) fn kill_all(&mut self) {
        self.relay.kill();
        self.replicas.iter_mut().for_each(Process::kill);
    }

    /// Gives the model a new connection.
    pub(crate) fn start_all(&mut self, model: &mut Model, replica_flags: &[&str]) {
        (0..self.replicas.len()).for_each(|index| self.respawn_replica(index, replica_flags));
        self.replicas.iter().for_each(|replica| _ = replica.ready_line());
        self.restart_relay();
        model.client = self.client();
    }

    #[track_caller]
    pub(crate) fn stop_and_expect(&mut self, model: &Model) {
        self.await_all_current();
        assert_same_bytes(&self.stop_and_compare(), &model.content, "the images");
    }
}

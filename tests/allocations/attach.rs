//! The core of `tercet attach`, under a guest and under an NBD client.

use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use blkio::{Blkio, ReqFlags};
use tercet_attach::{Settings, nbd, vhost_user};
use tercet_client::Options;
use tercet_control::config::Config;

use crate::in_process::{Node, SECRET};
use crate::{VOLUME_BYTES, assert_none_allocates, nbd_round, open_nbd_at};

const LENGTHS: [usize; 4] = [512, 4096, 16 << 10, 1 << 20];

/// Its threads last as long as the process.
fn attach(relay: &Node, socket: &Path, is_nbd: bool) {
    let options = Options::new([relay.ready.native[0].to_string()]).secret(SECRET);
    let settings =
        Settings { options, cpus: Vec::new(), spin: Some(Duration::ZERO), socket_owner: None };
    let (socket, (ready, has_started)) = (socket.to_owned(), mpsc::channel());
    std::thread::spawn(move || {
        let run = if is_nbd { nbd::run } else { vhost_user::run };
        run(&settings, &socket, |_: &_| ready.send(()).unwrap()).unwrap();
    });
    has_started.recv().unwrap();
}

pub(crate) fn check() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = |name: &str| dir.path().join(name);
    let replicas = [format!("local:{}", path("a").display())];
    let native = format!("shm:{}", path("native.sock").display());
    let relay =
        Node::relay_of_size(VOLUME_BYTES, &path("relay"), &Config::default(), &replicas, &native);
    attach(&relay, &path("nbd.sock"), true);
    attach(&relay, &path("disk.sock"), false);

    let mut stream = open_nbd_at(path("nbd.sock").to_str().unwrap(), "", &[]);
    let mut driver = Blkio::new("virtio-blk-vhost-user").unwrap();
    driver.set_str("path", path("disk.sock").to_str().unwrap()).unwrap();
    driver.connect().unwrap();
    let mut queue = driver.start().unwrap().queues.pop().unwrap();
    let memory = driver.alloc_mem_region(1 << 20).unwrap();
    driver.map_mem_region(&memory).unwrap();
    let (buffer, plain) = (std::ptr::with_exposed_provenance_mut(memory.addr), ReqFlags::empty());

    assert_none_allocates(&relay, "attach", |base| {
        nbd_round(&mut stream);
        for length in LENGTHS.repeat(20) {
            queue.write(base, buffer, length, 0, plain);
            queue.read(base, buffer, length, 0, plain);
            queue.write_zeroes(base, length as u64, 0, plain);
            queue.discard(base, length as u64, 0, plain);
            queue.flush(0, plain);
            let mut completions = [const { MaybeUninit::uninit() }; 5];
            assert_eq!(queue.do_io(&mut completions, 5, None, None).unwrap(), 5);
            // SAFETY: `do_io` has filled as many as it counted.
            assert_eq!(completions.map(|done| unsafe { done.assume_init() }.ret), [0; 5]);
        }
    });
}

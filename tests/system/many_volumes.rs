//! Hundreds of volumes on one relay: what an idle one costs, and what they do to each other.

use serde_json::Value;

use crate::support::cluster::SECRET;
use crate::support::loop_device::with_loop_devices;
use crate::support::mount::Mount;
use crate::support::native::{Oracle, options};
use crate::support::process::{Process, SHARED_HOST, status};
use crate::support::scratch::Scratch;
use crate::support::until;

const COUNT: usize = 300;

fn replica(scratch: &Scratch, listen: &str, cores: &[&str]) -> Process {
    let (dir, secret) = (scratch.path("replica"), scratch.write("secret", SECRET));
    let arguments = ["replica", "--dir", &dir, "--secret-file", &secret, "--listen", listen];
    Process::start(&[&arguments, cores].concat())
}

fn relay(scratch: &Scratch, address: &str, count: usize, cores: &[&str]) -> Process {
    let volume =
        |index| format!("[[volume]]\nname = 'v{index}'\nsize = '4MiB'\nreplicas = ['{address}']\n");
    let volumes: String = (0..count).map(volume).collect();
    let config =
        scratch.write("relay.toml", format!("dir = 'relay'\nsecret_file = 'secret'\n{volumes}"));
    Process::start(&[&["serve", "--config", &config], cores].concat())
}

fn volumes(scratch: &Scratch) -> Vec<Value> {
    serde_json::from_value(status(&scratch.path("relay"))["volumes"].take()).unwrap()
}

fn await_all(scratch: &Scratch, state: &str) {
    until(&format!("every volume to be {state}"), || {
        volumes(scratch).iter().all(|volume| volume["state"] == state).then_some(())
    });
}

fn oracle(scratch: &Scratch, volume: usize) -> Oracle {
    let address = format!("shm:{}", scratch.path("relay/native.sock"));
    Oracle::new(&options(&[&address]).volume(format!("v{volume}")))
}

#[test]
fn idle_volumes_share_one_connection_hold_no_descriptor_or_thread_and_send_nothing() {
    with_loop_devices(idle_volumes_cost_nothing);
}

fn idle_volumes_cost_nothing() {
    for provider in ["tcp", "shm"] {
        // Each image reports its disk's free space when that changes, so no other test may share it.
        let (disk, scratch) = (Mount::tmpfs(2 << 30), Scratch::in_memory());
        std::os::unix::fs::symlink(&disk.path, scratch.path("replica")).unwrap();
        let listen = match provider {
            "tcp" => format!("tcp:{}:7400", crate::support::unused_host()),
            _ => format!("shm:{}", scratch.path("replica.sock")),
        };
        let mut keeper = replica(&scratch, &listen, &SHARED_HOST);
        let mut server = relay(&scratch, &listen, COUNT, &SHARED_HOST);
        let mut busy = oracle(&scratch, COUNT - 1);
        for _ in 0..2 {
            await_all(&scratch, "serving");
            busy.run(100);
            for process in [&keeper, &server] {
                until("descriptors and threads to go", || {
                    (process.descriptors() < 50 && process.threads("comm").len() < 30).then_some(())
                });
                assert!(process.resident_bytes() < (64 << 20) + COUNT * (512 << 10));
            }
            // Over any two heartbeats, each volume would have sent one too.
            let counts = || {
                let core = status(&scratch.path("replica"))["cores"][0].take();
                let total = |names: &[&str]| {
                    names.iter().map(|name| core[name].as_u64().unwrap()).sum::<u64>()
                };
                (total(&["busy_ns", "idle_ns", "sleeping_ns"]), total(&["sends"]))
            };
            until("a second in which only the connection has had heartbeats", || {
                let (began, before) = counts();
                let (_, after) = until("time to pass", || {
                    Some(counts()).filter(|it| it.0 > began + 1_000_000_000)
                });
                (after - before < COUNT as u64).then_some(())
            });
            keeper.kill();
            await_all(&scratch, "no-quorum");
            keeper = replica(&scratch, &listen, &SHARED_HOST);
        }
        busy.finish();
        server.stop();
        keeper.stop();
    }
}

#[test]
fn a_volume_that_is_idle_again_gives_back_what_its_many_requests_took() {
    const USED: usize = 16;
    let scratch = Scratch::in_memory();
    let listen = format!("shm:{}", scratch.path("replica.sock"));
    let _keeper = replica(&scratch, &listen, &SHARED_HOST);
    let server = relay(&scratch, &listen, 1 + USED, &SHARED_HOST);
    await_all(&scratch, "serving");
    let address = format!("shm:{}", scratch.path("relay/native.sock"));
    let write_to = |volume: usize| {
        let mut client =
            options(&[&address]).volume(format!("v{volume}")).connect_blocking().unwrap();
        (0..4096).for_each(|_| client.write(0, &[7; 512]).unwrap());
    };
    write_to(0);
    let before = server.resident_bytes();
    (1..=USED).for_each(write_to);
    until("the memory to go", || {
        (server.resident_bytes() < before + USED * (128 << 10)).then_some(())
    });
}

#[test]
fn a_volume_reaches_its_image_whichever_cores_the_two_are_on() {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> =
        (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).take(2).collect();
    let [first, second] = cpus[..] else { return crate::support::skip("it needs two CPUs") };
    let (scratch, cpus) = (Scratch::in_memory(), format!("{first},{second}"));
    let (listen, two) =
        (format!("shm:{}", scratch.path("replica.sock")), ["--cores", &cpus, "--spin", "0us"]);
    let mut keeper = replica(&scratch, &listen, &two);
    let mut server = relay(&scratch, &listen, 8, &two);
    let images = status(&scratch.path("replica"))["images"].take();
    assert_eq!(images.as_array().unwrap().iter().filter(|image| image["core"] == 1).count(), 4);
    let mut oracles: Vec<_> = (0..8).map(|volume| oracle(&scratch, volume)).collect();
    for cores in [&SHARED_HOST[..], &two] {
        oracles.iter_mut().for_each(|oracle| oracle.run(50));
        keeper.stop();
        keeper = replica(&scratch, &listen, cores);
    }
    oracles.into_iter().for_each(|oracle| _ = oracle.finish());
    server.stop();
}

//! What many idle images cost. `TERCET_IMAGES` sets their number, and `TERCET_IMAGES_DIR` their place.
//! The test prints its figures, and runs itself again so that no other test adds to them.

use std::time::Instant;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tercet_memory::{POOL_BYTES_MIN, Pool};
use tercet_protocol::{Operation, Promise, Seq, Storage, Terms};

use super::*;

fn count_in(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

/// Mappings, and resident KiB.
fn memory() -> (usize, usize) {
    let pages = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = pages.split(' ').nth(1).unwrap().parse().unwrap();
    (fs::read_to_string("/proc/self/maps").unwrap().lines().count(), pages * 4)
}

/// Of the whole process, to a hundredth of a second.
fn cpu_ms() -> u64 {
    let status = fs::read_to_string("/proc/self/stat").unwrap();
    let fields = status.rsplit(')').next().unwrap().split(' ').skip(12).take(2);
    fields.map(|ticks| 10 * ticks.parse::<u64>().unwrap()).sum()
}

/// Gives turns as an engine does.
struct Core {
    stores: Vec<Store<FileDisk>>,
    ring: Option<Ring>,
    began: Instant,
    descriptors_max: usize,
}

impl Core {
    fn run(&mut self, what: &str, mut is_done: impl FnMut(&mut Store<FileDisk>) -> bool) {
        let (began, cpu) = (Instant::now(), cpu_ms());
        let mut left: Vec<_> = self.stores.iter_mut().collect();
        while !left.is_empty() {
            let now = tercet_protocol::Instant(0) + self.began.elapsed();
            self.ring.iter().for_each(Ring::collect);
            left.retain_mut(|store| {
                store.poll(now);
                assert!(store.fault().is_none(), "{:?}", store.fault());
                !is_done(store)
            });
            self.ring.iter().for_each(Ring::submit);
            self.descriptors_max = self.descriptors_max.max(count_in("/proc/self/fd"));
            assert!(began.elapsed() < 5 * WAIT_TIMEOUT, "never saw the end of {what}");
            std::thread::sleep(Duration::from_millis(20));
        }
        println!("{what}: {:.2?}, {} ms of CPU", began.elapsed(), cpu_ms() - cpu);
    }
}

#[test]
fn idle_images_hold_no_descriptor_and_little_memory_and_few_are_open_at_once() {
    let Ok(count) = std::env::var("TERCET_IMAGES") else {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.arg("idle_images_hold_no_descriptor").env("TERCET_IMAGES", "300");
        return assert!(alone.status().unwrap().success());
    };
    let (count, limit) = (count.parse::<usize>().unwrap(), getrlimit(Resource::Nofile));
    let descriptors = limit.maximum.map_or(2 * count, |most| (2 * count).min(most as usize));
    setrlimit(Resource::Nofile, Rlimit { current: Some(descriptors as u64), ..limit }).unwrap();
    let place = std::env::var("TERCET_IMAGES_DIR").unwrap_or("/dev/shm".into());
    let dir = tempfile::tempdir_in(place).unwrap();
    let directory = Directory::lock(dir.path()).unwrap();
    let (pool, io) = (Pool::new(Arena::new(POOL_BYTES_MIN).unwrap()), settings().core);
    let mut core =
        Core { stores: Vec::new(), ring: None, began: Instant::now(), descriptors_max: 0 };
    let (before, descriptors_before) = (memory(), count_in("/proc/self/fd"));
    let limits = settings().limits;
    for name in (0..count).map(|index| format!("v{index}")) {
        directory.create(&name, new_record(1 << 30)).unwrap();
        let settings =
            OpenSettings { kind: StoreKind::Auto, limits, pool_bytes: 64 * MIB, core: io.clone() };
        core.stores
            .push(directory.open(&name, settings).unwrap().attach(pool.clone(), &mut core.ring));
    }
    println!("creating and opening: {:.2?}, {} ms of CPU", core.began.elapsed(), cpu_ms());
    // The reserve, inotify and the ring stay.
    let await_closed =
        || rig::until("all are closed", || count_in("/proc/self/fd") <= descriptors_before + 3);
    await_closed();

    for store in &mut core.stores {
        store.store_promise(Promise { epoch: Epoch(1), ..store.record().promise }, 1 << 30);
    }
    core.run("promising", |store| store.is_idle());
    for store in &mut core.stores {
        let Record { members, durability, lineage, .. } = store.record().clone();
        store.begin(Seq(0));
        store.push(Operation::Join(Terms { members, durability, lineage, is_source: true }.into()));
    }
    core.run("joining", |store| store.progress().durable.is_some());
    core.run("writing", |store| {
        let seq = store.progress().applied.next();
        if store.is_idle()
            && seq.0 <= 8
            && let Some(payload) = pool.copy_of(&[1; 4096])
        {
            let checksum = tercet_protocol::checksum(&payload);
            store.push(Operation::Write { seq, offset: seq.0 * 7 * MIB, payload, checksum });
            store.flush(seq);
        }
        store.progress().durable == Some(Seq(8))
    });
    core.run("coming to rest", |store| store.is_quiet() && store.deadline().is_none());
    await_closed();
    let (mappings, resident) = (memory().0 - before.0, memory().1.saturating_sub(before.1));
    println!("{mappings} mappings, {resident} KiB, at most {} descriptors", core.descriptors_max);
    assert!(mappings <= 5 * count + 100 && resident <= 200 * count + (16 << 10));
    assert!(core.descriptors_max < descriptors * 3 / 4);

    if count >= 1000 {
        // This waits for nothing: it is the time over which the monitor's cost is measured.
        let cpu = cpu_ms();
        std::thread::sleep(Duration::from_secs(20));
        println!("20 idle seconds: {} ms of CPU", cpu_ms() - cpu);
    }
    let (began, space) = (Instant::now(), directory.space().unwrap());
    println!("{space:?} in {:.2?}", began.elapsed());
    assert_eq!(space.promised, (count as u64) << 30);
    core.run("stopping", |store| store.stop());
    for store in &mut core.stores {
        assert_eq!(store.disk_mut().condition().foreign_changes, 0);
        store.disk_mut().remove_note();
    }
}

//! The strict card. Whatever a real one would punish at random, it records as a violation.
//!
//! It frees send slots only at a polled completion, checks a source until then, keeps junk in a
//! destination until its completion is polled, spoils the invalid fields of a failed one, leaves a
//! destroyed queue pair's completions behind, and has the smallest limits of any card.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each pointer is valid by the C interface")]

mod cm;
mod events;
mod objects;
mod thread_domains;
mod wire;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use ibverbs_sys as sys;

use crate::conformance::rig::spin_until;
use crate::counting::IS_EXEMPT;
pub(crate) use cm::bindings as rdma_cm;
use events::Events;
pub(crate) use wire::{Kind, Step};

/// The address of the C structure, which is never freed.
type Handle = usize;

fn leak<T>(object: T) -> Handle {
    Box::into_raw(Box::new(object)).expose_provenance()
}

fn pointer<T>(handle: Handle) -> *mut T {
    std::ptr::with_exposed_provenance_mut(handle)
}

/// Sets errno, and returns `result`.
fn failing<T>(errno: i32, result: T) -> T {
    unsafe { *libc::__errno_location() = errno };
    result
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Health {
    #[default]
    Sound,
    /// The card completes nothing, and only destroy calls work.
    Dead,
    /// Destroy calls fail with EIO too.
    Unplugged,
}

/// What a test may set and read.
#[derive(Debug, Default)]
pub(crate) struct Behaviour {
    /// The errno for a registration that asks for relaxed ordering.
    pub refuses_relaxed_ordering: Option<i32>,
    /// The errno for any registration over 1 MiB.
    pub refuses_memory: Option<i32>,
    /// The listener learns of a data connection's establishment only after `rdma_notify`.
    pub loses_ready_to_use: bool,
    /// The card claims the extensions that include SEND_WITH_INV, like any, but its library lacks
    /// that.
    pub is_broadcom: bool,
    /// The protection domains of NVMe hosts, which alone may let a peer write.
    pub host_domains: Vec<Handle>,
    /// The kind of each send that found no receive, and had to wait for one.
    pub not_ready: Vec<Kind>,
    /// Fails a request of this kind in this way, after letting so many pass.
    pub fault: Option<(Kind, Step, usize)>,
    /// The next READ uses this address and key, as a hostile peer could.
    pub forged_source: Option<(u64, u32)>,
    pub last_source: Option<(u64, u32)>,
    /// The size and the access flags of each attempt.
    pub registrations: Vec<(usize, u32)>,
    /// The completion vectors that completion queues have used.
    pub vectors: BTreeSet<i32>,
    /// The card has no doorbell left for a thread domain.
    pub refuses_thread_domains: bool,
    /// For each thread domain, the completion queues of the queue pairs that have sent in it.
    pub thread_domains: BTreeMap<Handle, BTreeSet<Handle>>,
    pub traffic_classes: Vec<u8>,
    /// How long it takes to make or destroy an object, as a real card's firmware does.
    pub command_time: Duration,
    /// The name of the thread that gave each such command, while they take time.
    pub commands: Vec<String>,
    pub violations: Vec<String>,
    /// Kept only if a test asks for it.
    pub log: Option<Log>,
}

#[derive(Debug, Default)]
pub(crate) struct Log {
    /// The queue pair of each call that posted sends, and of each request that was signalled.
    pub doorbells: Vec<Handle>,
    pub signalled: Vec<Handle>,
    /// By a payload's first eight bytes: each queue pair and address that it was taken from.
    pub sources: BTreeMap<u64, Vec<(Handle, u64)>>,
    /// The addresses that each payload was put at, by its first eight bytes.
    pub targets: BTreeMap<u64, Vec<u64>>,
}

struct Device {
    address: Ipv4Addr,
    health: Health,
    /// The type, and the element.
    events: Events<(u32, Handle)>,
    unacknowledged: Vec<Handle>,
}

#[derive(Default)]
struct World {
    behaviours: BTreeMap<Ipv4Addr, Behaviour>,
    devices: BTreeMap<Handle, Device>,
    /// The device of every object that has one.
    objects: BTreeMap<Handle, Handle>,
    memory: BTreeMap<Handle, objects::Memory>,
    channels: BTreeMap<Handle, Events<Handle>>,
    queues: BTreeMap<Handle, wire::Queue>,
    pairs: BTreeMap<Handle, wire::Pair>,
    parent_domains: BTreeMap<Handle, thread_domains::Parent>,
    cm: cm::State,
}

/// What the card allocates while this lives does not count as its caller's.
struct Locked(MutexGuard<'static, World>, Firmware);

/// Makes the caller wait for its commands once the card is unlocked, since data flows meanwhile.
struct Firmware;

thread_local!(static COMMAND_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) });

impl Drop for Firmware {
    fn drop(&mut self) {
        if let Some(time) = Some(COMMAND_TIME.take()).filter(|time| !time.is_zero()) {
            std::thread::sleep(time);
        }
    }
}

impl Deref for Locked {
    type Target = World;

    fn deref(&self) -> &World {
        &self.0
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.0
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        IS_EXEMPT.set(false);
    }
}

fn world() -> Locked {
    static WORLD: std::sync::LazyLock<Mutex<World>> = std::sync::LazyLock::new(Mutex::default);
    IS_EXEMPT.set(true);
    Locked(WORLD.lock().unwrap_or_else(|poisoned| poisoned.into_inner()), Firmware)
}

impl World {
    fn behaviour(&mut self, device: Handle) -> &mut Behaviour {
        self.behaviours.get_mut(&self.devices[&device].address).unwrap()
    }

    fn note_command(&mut self, device: Handle) {
        let card = self.behaviours.get_mut(&self.devices[&device].address);
        if let Some(card) = card.filter(|card| !card.command_time.is_zero()) {
            COMMAND_TIME.set(COMMAND_TIME.get() + card.command_time);
            card.commands.push(std::thread::current().name().unwrap_or_default().into());
        }
    }

    fn log(&mut self, pair: Handle, entry: impl FnOnce(&mut Log)) {
        let device = self.pairs[&pair].device;
        self.behaviour(device).log.as_mut().map(entry);
    }

    fn require(&mut self, device: Handle, holds: bool, violation: &str) -> bool {
        if !holds {
            self.behaviour(device).violations.push(violation.into());
        }
        holds
    }

    fn is_host(&mut self, pair: Handle) -> bool {
        let Some(&wire::Pair { device, domain, .. }) = self.pairs.get(&pair) else { return false };
        self.behaviour(device).host_domains.contains(&domain)
    }

    fn is_sound(&self, device: Handle) -> bool {
        self.devices[&device].health == Health::Sound
    }

    fn raise(&mut self, device: Handle, event: u32, element: Handle) {
        self.devices.get_mut(&device).unwrap().events.push((event, element));
    }

    fn device_at(&self, address: Ipv4Addr) -> Option<Handle> {
        let is_there =
            |device: &Device| device.address == address && device.health != Health::Unplugged;
        self.devices.iter().find(|(_, device)| is_there(device)).map(|(handle, _)| *handle)
    }
}

/// One test's own device, with an address of its own. It fails the test if it saw a violation.
pub(crate) struct Card {
    address: Ipv4Addr,
    device: Handle,
}

impl Card {
    pub(crate) fn plug() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let address = Ipv4Addr::from_bits(0x0a00_0000 + COUNT.fetch_add(1, Ordering::Relaxed));
        world().behaviours.insert(address, Behaviour::default());
        Self { address, device: objects::open_device(address) }
    }

    pub(crate) fn address(&self) -> String {
        format!("rdma:{}:0", self.address)
    }

    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Behaviour) -> T) -> T {
        action(world().behaviour(self.device))
    }

    /// Soft-RoCE tells only the ids; other drivers fail the async descriptor too.
    pub(crate) fn unplug(&self, fails_descriptor: bool) {
        let world = &mut *world();
        let device = world.devices.get_mut(&self.device).unwrap();
        device.health = Health::Unplugged;
        if fails_descriptor {
            device.events.signal();
        }
        world.announce_removal(self.device);
    }

    pub(crate) fn speak_iwarp(&self) {
        let context = pointer::<sys::ibv_context>(self.device);
        unsafe { (*(*context).device).transport_type = sys::IBV_TRANSPORT_IWARP };
    }

    pub(crate) fn plug_again(&mut self) {
        self.device = objects::open_device(self.address);
    }

    /// Of the data connections, oldest first: each one's queue pair and completion queue.
    pub(crate) fn connections(&self) -> Vec<(Handle, Handle)> {
        let world = world();
        let mut pairs: Vec<_> = world
            .pairs
            .iter()
            .filter(|(_, pair)| pair.device == self.device && pair.is_for_data())
            .collect();
        pairs.sort_by_key(|(_, pair)| pair.number);
        pairs.into_iter().map(|(handle, pair)| (*handle, pair.queue)).collect()
    }

    /// Whatever the event says is dead stops without a completion.
    pub(crate) fn raise(&self, event: u32, element: Handle) {
        let world = &mut *world();
        match event {
            sys::IBV_EVENT_DEVICE_FATAL => {
                world.devices.get_mut(&self.device).unwrap().health = Health::Dead
            }
            sys::IBV_EVENT_CQ_ERR => world.queues.get_mut(&element).unwrap().is_dead = true,
            _ => {}
        }
        world.raise(self.device, event, element);
    }

    /// Makes every descriptor readable, with nothing to read.
    pub(crate) fn wake_for_nothing(&self) {
        let world = world();
        world.devices[&self.device].events.signal();
        let channels =
            world.channels.iter().filter(|(handle, _)| world.objects[handle] == self.device);
        channels.for_each(|(_, events)| events.signal());
        world.wake_ids(self.device);
    }

    pub(crate) fn await_events_acknowledged(&self) {
        spin_until("the events to be read", || {
            let device = &world().devices[&self.device];
            (device.events.is_empty() && device.unacknowledged.is_empty()).then_some(())
        });
    }

    /// How often the async descriptors of this card, and of its earlier lives, are being watched.
    pub(crate) fn watchers(&self) -> usize {
        let world = world();
        let lives = world.devices.values().filter(|device| device.address == self.address);
        lives.map(|device| device.events.duplicates()).sum()
    }

    pub(crate) fn is_listening(&self) -> bool {
        world().has_listener(self.device)
    }

    pub(crate) fn objects(&self) -> usize {
        let world = world();
        world
            .objects
            .values()
            .filter(|device| world.devices[device].address == self.address)
            .count()
    }

    pub(crate) fn await_unused(&self) {
        spin_until("every object to be destroyed", || {
            (self.objects() + self.watchers() == 0).then_some(())
        });
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        let violations = self.with(|card| std::mem::take(&mut card.violations));
        if std::thread::panicking() {
            println!("the card saw {violations:?}");
        } else {
            assert!(violations.is_empty(), "the card saw {violations:?}");
        }
    }
}

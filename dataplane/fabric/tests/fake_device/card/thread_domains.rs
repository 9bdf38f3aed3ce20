//! Thread domains, which a provider offers through the table of functions before its context.

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr::null_mut;

use ibverbs_sys as sys;

use super::{Handle, World, failing, leak, pointer, world};

#[allow(warnings, clippy::all, unreachable_pub, reason = "generated")]
mod bindings {
    use ibverbs_sys::{ibv_context, ibv_parent_domain_init_attr, ibv_pd, ibv_td, ibv_td_init_attr};

    include!(concat!(env!("OUT_DIR"), "/extension.rs"));
}

pub(super) struct Parent {
    pub domain: Handle,
    thread_domain: Handle,
}

/// Returns the context, behind its table.
pub(super) fn extend(mut context: sys::ibv_context) -> Handle {
    context.abi_compat = std::ptr::without_provenance_mut(usize::MAX);
    let table = bindings::verbs_context {
        alloc_td: Some(alloc_td),
        dealloc_td: Some(dealloc_td),
        alloc_parent_domain: Some(alloc_parent_domain),
        sz: size_of::<bindings::verbs_context>(),
        context,
        ..unsafe { std::mem::zeroed() }
    };
    leak(table) + offset_of!(bindings::verbs_context, context)
}

extern "C" fn alloc_td(
    context: *mut sys::ibv_context,
    _: *mut sys::ibv_td_init_attr,
) -> *mut sys::ibv_td {
    let world = &mut *world();
    if world.behaviour(context.addr()).refuses_thread_domains {
        return failing(libc::ENOMEM, null_mut());
    }
    world.create(context.addr(), sys::ibv_td { context }).map_or(null_mut(), pointer)
}

extern "C" fn dealloc_td(domain: *mut sys::ibv_td) -> c_int {
    let (world, domain) = (&mut *world(), domain.addr());
    let is_in_use = world.parent_domains.values().any(|parent| parent.thread_domain == domain);
    world.destroy(domain, is_in_use)
}

unsafe extern "C" fn alloc_parent_domain(
    context: *mut sys::ibv_context,
    wanted: *mut sys::ibv_parent_domain_init_attr,
) -> *mut sys::ibv_pd {
    let (world, wanted) = (&mut *world(), unsafe { &*wanted });
    let parent = Parent { domain: wanted.pd.addr(), thread_domain: wanted.td.addr() };
    let handle = world.create(context.addr(), sys::ibv_pd { context, handle: 0 });
    let keep = |&handle: &Handle| _ = world.parent_domains.insert(handle, parent);
    handle.inspect(keep).map_or(null_mut(), pointer)
}

impl World {
    /// Queue pairs in a thread domain share a doorbell with no lock.
    pub(super) fn check_sender(&mut self, pair: Handle) {
        let Some(pair) = self.pairs.get(&pair) else { return };
        let Some(parent) = self.parent_domains.get(&pair.parent_domain) else { return };
        let (device, queue, thread_domain) = (pair.device, pair.queue, parent.thread_domain);
        let thread = std::thread::current().id();
        let poller = self.queues.get_mut(&queue).map(|it| *it.polled_by.get_or_insert(thread));
        self.require(device, poller == Some(thread), "two threads sent in one thread domain");
        self.behaviour(device).thread_domains.entry(thread_domain).or_default().insert(queue);
    }
}

//! Thread domains: the queue pairs of one core get a doorbell of their own, and take no lock.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::Arc;

use ibverbs_sys as sys;

use super::extension::verbs_context;
use super::{Context, Domain};

/// The provider's optional functions, found as the header's `verbs_get_ctx_op` finds them. Their
/// table lies before the context and grows at its front, so an older library's is shorter. Only
/// the fields from `alloc_parent_domain` on may be read through the result.
fn extension(context: &Context) -> Option<*const verbs_context> {
    let table = context.raw().wrapping_byte_sub(offset_of!(verbs_context, context));
    let table = table.cast::<verbs_context>().cast_const();
    let needed = size_of::<verbs_context>() - offset_of!(verbs_context, alloc_parent_domain);
    // SAFETY: the device is open. This value of `abi_compat` says that a table comes before it.
    let has_table = unsafe { (*context.raw()).abi_compat.addr() == usize::MAX };
    // SAFETY: every table ends with its size and the context.
    (has_table && unsafe { (*table).sz } >= needed).then_some(table)
}

#[derive(Debug)]
pub(crate) struct ThreadDomain {
    raw: NonNull<sys::ibv_td>,
    free: unsafe extern "C" fn(*mut sys::ibv_td) -> i32,
    context: Arc<Context>,
}

// SAFETY: providers count a thread domain's users atomically. Only its queue pairs lose their locks.
unsafe impl Send for ThreadDomain {}
// SAFETY: as for Send.
unsafe impl Sync for ThreadDomain {}

impl ThreadDomain {
    /// `None` if the provider has no thread domains, or the card no doorbell left.
    pub(crate) fn new(context: &Arc<Context>) -> Option<Arc<Self>> {
        let table = extension(context)?;
        // SAFETY: the table has these fields, and the header's `ibv_alloc_td` makes this same call.
        let (raw, free) = unsafe {
            let (make, free) = ((*table).alloc_td?, (*table).dealloc_td?);
            (make(context.raw(), &mut sys::ibv_td_init_attr::default()), free)
        };
        Some(Arc::new(Self { raw: NonNull::new(raw)?, free, context: context.clone() }))
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        // SAFETY: its parent domains held an `Arc` of it, so they are gone.
        unsafe { (self.free)(self.raw.as_ptr()) };
    }
}

/// Stands for a protection domain when a queue pair is made, and puts that in a thread domain.
#[derive(Debug)]
pub(super) struct ParentDomain {
    raw: NonNull<sys::ibv_pd>,
    _parts: (Arc<Domain>, Arc<ThreadDomain>),
}

impl ParentDomain {
    /// `None` if the provider refuses. The queue pair then works as well, with its locks.
    pub(super) fn new(domain: &Arc<Domain>, thread: &Arc<ThreadDomain>) -> Option<Self> {
        let table = extension(&thread.context)?;
        let mut attributes = sys::ibv_parent_domain_init_attr {
            pd: domain.raw(),
            td: thread.raw.as_ptr(),
            ..Default::default()
        };
        // SAFETY: the table has this field. Both domains are alive, and the result keeps them.
        let raw = unsafe { (*table).alloc_parent_domain?(thread.context.raw(), &mut attributes) };
        Some(Self { raw: NonNull::new(raw)?, _parts: (domain.clone(), thread.clone()) })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for ParentDomain {
    fn drop(&mut self) {
        // SAFETY: its one queue pair owns it, and was destroyed first.
        unsafe { sys::ibv_dealloc_pd(self.raw()) };
    }
}

//! Memory that an application has handed over.

use std::ptr::NonNull;

/// Keeps the owner of some bytes where it is, and never looks at it again until it is dropped.
#[derive(Debug)]
pub(crate) struct Lent(NonNull<dyn AsMut<[u8]> + Send>);

impl Lent {
    /// The bytes are exclusively the caller's for as long as this lives.
    pub(crate) fn new(owner: impl AsMut<[u8]> + Send + 'static) -> (Self, NonNull<[u8]>) {
        let mut lent = Self(NonNull::from(Box::leak(Box::new(owner))));
        // SAFETY: the box was just leaked, and this is the only borrow that is ever made of it.
        let bytes = NonNull::from(unsafe { lent.0.as_mut() }.as_mut());
        (lent, bytes)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the borrow of its bytes ends with `self`.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

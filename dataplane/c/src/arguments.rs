//! Checks the pointers that C passes, as far as that can be done.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;

use crate::status::Failure;

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T, Failure> {
    pointer.ok_or_else(|| Failure::invalid(format_args!("`{name}` is null")))
}

/// # Safety
/// `pointer` is null, or a string with a final zero byte that stays unchanged for `'a`.
pub(crate) unsafe fn string<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr, Failure> {
    let pointer = required(NonNull::new(pointer.cast_mut()), name)?;
    // SAFETY: it is not null, and the caller promises the rest.
    Ok(unsafe { CStr::from_ptr(pointer.as_ptr()) })
}

/// # Safety
/// As for [`string`].
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str, Failure> {
    // SAFETY: the caller's promise.
    let string = unsafe { string(pointer, name) }?;
    string.to_str().map_err(|_| Failure::invalid(format_args!("`{name}` is not UTF-8")))
}

/// Checks the start of `count` items. An empty array may be null.
pub(crate) fn array<T>(start: *const T, count: usize, name: &str) -> Result<NonNull<T>, Failure> {
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(Failure::invalid(format_args!("`{name}` cannot be {count} long")));
    }
    required(NonNull::new(start.cast_mut()).or((count == 0).then(NonNull::dangling)), name)
}

/// The application's bytes that a write takes. No reference to them is ever made, since C need not
/// have initialised them.
pub(crate) struct Source(NonNull<[u8]>);

impl Source {
    /// # Safety
    /// `data` is null, or `length` bytes that stay readable and unchanged for as long as this is used.
    pub(crate) unsafe fn new(data: *const c_void, length: usize) -> Result<Self, Failure> {
        Ok(Self(NonNull::slice_from_raw_parts(array(data.cast(), length, "data")?, length)))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn copy_to(&self, start: usize, piece: &mut [u8]) {
        assert!(start + piece.len() <= self.len());
        // SAFETY: the range lies in what `new` was promised, and `piece` is borrowed exclusively.
        unsafe {
            let from = self.0.cast::<u8>().add(start).as_ptr();
            from.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len());
        }
    }
}

/// The application's bytes that a read fills.
pub(crate) struct Destination(Source);

impl Destination {
    /// # Safety
    /// `data` is null, or `length` bytes that only this may touch for as long as it is used.
    pub(crate) unsafe fn new(data: *mut c_void, length: usize) -> Result<Self, Failure> {
        // SAFETY: the caller promises more than that.
        unsafe { Source::new(data, length) }.map(Self)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn copy_from(&self, start: usize, piece: &[u8]) {
        assert!(start + piece.len() <= self.len());
        // SAFETY: the range lies in what `new` was promised, which `piece` therefore is no part of.
        unsafe {
            let to = self.0.0.cast::<u8>().add(start).as_ptr();
            to.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
        }
    }
}

//! Where and how to connect.

use std::ffi::{OsStr, c_char, c_void};
use std::fs::File;
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::time::Duration;

use tercet_client::Options;

use crate::arguments::{array, required, string, text};
use crate::status::{Failure, Status, guard};

const SECRET_BYTES_MAX: usize = 64 << 10;

/// Where and how to connect. One value can open any number of clients, which do not need it
/// afterwards.
#[derive(Debug)]
pub struct OptionsHandle(pub(crate) Options);

fn change(
    options: Option<&mut OptionsHandle>,
    change: impl FnOnce(Options) -> Result<Options, Failure>,
) -> Status {
    guard(|| {
        let options = required(options, "options")?;
        options.0 = change(options.0.clone())?;
        Ok(Status::TercetOk)
    })
}

fn with_secret(options: Options, secret: &[u8]) -> Result<Options, Failure> {
    if secret.len() > SECRET_BYTES_MAX {
        return Err(Failure::invalid("a secret or key has at most 64 KiB"));
    }
    Ok(options.secret(secret))
}

/// Makes options with `count` relay addresses, each `rdma:HOST:PORT`, `shm:PATH` or `tcp:HOST:PORT`.
/// After a failure `*options` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tercet_options_new(
    addresses: *const *const c_char,
    count: usize,
    options: Option<&mut MaybeUninit<*mut OptionsHandle>>,
) -> Status {
    guard(|| {
        let options = required(options, "options")?.write(null_mut());
        let first = array(addresses, count, "addresses")?;
        // SAFETY: the caller passes `count` pointers, each null or a string.
        let address = |index| unsafe { text(first.add(index).read(), "addresses[i]") };
        let addresses = (0..count).map(address).collect::<Result<Vec<_>, _>>()?;
        *options = Box::into_raw(Box::new(OptionsHandle(Options::new(addresses))));
        Ok(Status::TercetOk)
    })
}

/// Frees the options. It does nothing with null.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_options_free(options: Option<Box<OptionsHandle>>) {
    drop(options);
}

/// A volume's name, or `VOLUME/SNAPSHOT` to read a snapshot. By default, the relay's first volume.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tercet_options_volume(
    options: Option<&mut OptionsHandle>,
    name: *const c_char,
) -> Status {
    // SAFETY: the caller passes null or a string.
    change(options, |options| Ok(options.volume(unsafe { text(name, "name") }?)))
}

/// The content of the relay's secret file, or of a key file from `tercet access grant`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tercet_options_secret(
    options: Option<&mut OptionsHandle>,
    secret: *const c_void,
    length: usize,
) -> Status {
    change(options, |options| {
        let start = array(secret.cast::<u8>(), length, "secret")?;
        // SAFETY: the caller passes that many bytes.
        with_secret(options, unsafe { std::slice::from_raw_parts(start.as_ptr(), length) })
    })
}

/// Reads a secret file or a key file, and sets its content as `tercet_options_secret` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tercet_options_secret_file(
    options: Option<&mut OptionsHandle>,
    path: *const c_char,
) -> Status {
    change(options, |options| {
        // SAFETY: the caller passes null or a string.
        let path = Path::new(OsStr::from_bytes(unsafe { string(path, "path") }?.to_bytes()));
        let mut secret = Vec::new();
        File::open(path)
            .and_then(|file| file.take(SECRET_BYTES_MAX as u64 + 1).read_to_end(&mut secret))
            .map_err(|error| Failure::invalid(format!("reading {}: {error}", path.display())))?;
        with_secret(options, &secret)
    })
}

/// When the client wants a `tcp:` connection encrypted: "auto", which is the default and means off
/// loopback, "always" or "off". It is also encrypted if only the relay wants that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tercet_options_encryption(
    options: Option<&mut OptionsHandle>,
    when: *const c_char,
) -> Status {
    change(options, |options| {
        // SAFETY: the caller passes null or a string.
        let when = unsafe { text(when, "when") }?;
        Ok(options.encryption(when.parse().map_err(Failure::invalid)?))
    })
}

/// Opens the volume only for reading. Such a client does not count on a volume with one writer.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_options_read_only(options: Option<&mut OptionsHandle>) -> Status {
    change(options, |options| Ok(options.read_only()))
}

/// The memory that the data of requests passes through: from 16 MiB, the default, to 4 GiB. RDMA
/// locks it.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_options_pool_bytes(
    options: Option<&mut OptionsHandle>,
    bytes: usize,
) -> Status {
    change(options, |options| Ok(options.pool_bytes(bytes)))
}

/// Requests fail once they have waited this long for a relay that serves. By default they wait for
/// ever.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_options_reconnect_timeout(
    options: Option<&mut OptionsHandle>,
    timeout_ms: u32,
) -> Status {
    let timeout = Duration::from_millis(timeout_ms.into());
    change(options, |options| Ok(options.reconnect_timeout(timeout)))
}

/// By default an unanswered write is sent again after a reconnection, and so may take effect twice.
/// If clients share sectors, turn that off, and such a write fails with TERCET_INTERRUPTED.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_options_resend_writes(
    options: Option<&mut OptionsHandle>,
    resends: bool,
) -> Status {
    change(options, |options| Ok(options.resend_writes(resends)))
}

/// How long a call that blocks polls before it sleeps. By default, 50 microseconds.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_options_spin(options: Option<&mut OptionsHandle>, spin_us: u32) -> Status {
    change(options, |options| Ok(options.spin(Duration::from_micros(spin_us.into()))))
}

/// Whether an RDMA card may place data in any order. By default it may, where it can.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_options_relaxed_ordering(
    options: Option<&mut OptionsHandle>,
    is_allowed: bool,
) -> Status {
    change(options, |options| Ok(options.relaxed_ordering(is_allowed)))
}

/// The IP header's traffic class byte, for RDMA and TCP.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_options_traffic_class(
    options: Option<&mut OptionsHandle>,
    traffic_class: u8,
) -> Status {
    change(options, |options| Ok(options.traffic_class(traffic_class)))
}

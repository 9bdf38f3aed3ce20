//! libtercet: the native client for C. `include/tercet.h` is generated from these sources, so the
//! comments of exported items are written for C programmers.

#![allow(clippy::missing_safety_doc, reason = "the header states one rule for all pointers")]

// The header has the functions in this order.
pub mod status;

pub mod options;

pub mod handle;

pub mod blocking;

pub mod polling;

mod arguments;
mod queue;
mod signals;

/// Offsets and lengths are multiples of this.
pub const TERCET_SECTOR_BYTES: usize = 512;
const _: () = assert!(TERCET_SECTOR_BYTES == tercet_client::SECTOR_BYTES);

/// The most requests that a client may have submitted and not yet collected.
pub const TERCET_IN_FLIGHT_MAX: usize = 32768;

/// A flag: the request completes only once it would survive a power loss.
pub const TERCET_FUA: u32 = 1;

#[cfg(test)]
mod tests {
    use std::{env, fs};

    #[test]
    fn the_header_is_what_the_sources_generate() {
        let path = |name| format!("{}/{name}", env!("CARGO_MANIFEST_DIR"));
        let config = cbindgen::Config::from_file(path("cbindgen.toml")).unwrap();
        let builder = cbindgen::Builder::new().with_config(config).with_src(path("src/lib.rs"));
        let mut header = Vec::new();
        builder.generate().unwrap().write(&mut header);
        // Rust borrows a client shared, because of its lock. To C, a call changes it.
        let header = String::from_utf8(header).unwrap();
        let header = header.replace("const struct tercet_client *", "struct tercet_client *");
        if env::var_os("WRITE_HEADER").is_some() {
            fs::write(path("include/tercet.h"), &header).unwrap();
        }
        let is_current = fs::read_to_string(path("include/tercet.h")).unwrap() == header;
        assert!(is_current, "tercet.h is stale; run this test with WRITE_HEADER=1");
    }
}

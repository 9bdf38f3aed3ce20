//! Volumes that admit one writer at a time.

use tercet_client::Error;

use super::{Tenancy, assert_refused};
use crate::support::cluster::SECRET;
use crate::support::native::retry_within;
use crate::support::nvme::code;
use crate::support::process::error_code;
use crate::support::{assert_contains, until};

const TAKEN: &str = "one writer at a time";

#[test]
fn a_writer_at_any_door_keeps_out_the_writers_of_every_door_and_no_reader() {
    let tenancy = Tenancy::start();
    let (native, nbd) = (tenancy.connect(SECRET), tenancy.nbd("vol0").unwrap());
    assert_eq!(error_code(&tenancy.dir, "volume set --single-writer"), "in-use");
    drop(nbd);
    until("the second writer to go", || {
        let mut set = tenancy.cluster.command("volume set --single-writer");
        set.exit_status().success().then_some(())
    });
    let assert_taken = || {
        assert_refused(&tenancy.options(SECRET), TAKEN);
        assert_contains(&tenancy.nbd("vol0").err().unwrap(), TAKEN);
        assert_eq!(tenancy.host().named("other").try_attach().err(), Some(code::INVALID_HOST));
        let mut reader = retry_within(|| tenancy.options(SECRET).read_only().connect_blocking());
        assert_eq!(reader.write(0, &[1; 512]), Err(Error::ReadOnly));
    };
    assert_taken();
    drop(native);
    let mut nbd = until("the volume to be free", || tenancy.nbd("vol0").ok());
    nbd.write(0, &[2; 512]);
    assert_taken();
    drop(nbd);
    let (_controller, mut queue) = until("the same", || tenancy.host().try_attach().ok());
    queue.write(0, &[3; 512]);
    assert_taken();
}

#[test]
fn the_next_relay_keeps_the_volume_for_a_writer_that_had_not_left() {
    let mut tenancy = Tenancy::start();
    tenancy.order("volume set --single-writer");
    let _before = tenancy.nbd("vol0").unwrap();
    tenancy.restart("relay", &[]);
    let Err(Error::Unreachable { reason, .. }) = tenancy.options(SECRET).connect() else {
        panic!("another writer has taken its place");
    };
    assert_contains(&reason, "for its last one to come back");
    until("the writer to be let in", || tenancy.nbd("vol0").ok()).write(0, &[1; 512]);
    until("the next one to be let in", || tenancy.options(SECRET).connect().ok());
}

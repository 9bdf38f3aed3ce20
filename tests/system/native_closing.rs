//! Native clients that leave with requests unanswered.

use tercet_client::Request;

use crate::support::cluster::{Cluster, Fabric};
use crate::support::native::options;
use crate::support::until;

#[test]
fn a_write_whose_client_gave_up_on_a_frozen_relay_never_lands() {
    let cluster = Cluster::start(Fabric::Tcp, "1MiB");
    let mut client = options(&[&cluster.native()]).connect().unwrap();
    client.submit(Request::flush());
    assert_eq!(client.wait().unwrap().result, Ok(()));
    cluster.relay.freeze();
    let mut buffer = client.buffer(512).unwrap();
    buffer.fill(1);
    client.submit(Request::write(0, buffer));
    assert!(client.poll().is_none());
    drop(client);
    cluster.relay.thaw();
    let mut reader = cluster.client();
    reader.write(512, &[2; 512]);
    assert_eq!(reader.read(0, 512), [0; 512]);
}

#[test]
fn a_client_that_leaves_during_an_outage_frees_its_connection() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        let mut cluster = Cluster::start(fabric, "1MiB");
        let mut client = options(&[&cluster.native()]).connect().unwrap();
        cluster.replicas[1].kill();
        cluster.replicas[2].kill();
        cluster.await_state("no-quorum");
        // More than the relay takes from one connection, so it reads this one no further.
        (0..300).for_each(|_| _ = client.submit(Request::zero(0, 512)));
        until("the relay to take all that it will", || {
            assert!(client.poll().is_none());
            (cluster.status()["cores"][0]["operations"].as_u64() >= Some(256)).then_some(())
        });
        // All other places go to NBD clients.
        let open = || crate::support::nbd::Client::open(&cluster.socket(), "").ok();
        let _others: Vec<_> = (0..255).map(|_| open().unwrap()).collect();
        until("every place to be taken", || open().is_none().then_some(()));
        drop(client);
        until("its place", open);
    }
}

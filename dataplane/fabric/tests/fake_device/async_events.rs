//! What each async event does, and what it leaves alone.

use std::time::{Duration, Instant};

use ibverbs_sys as sys;
use tercet_fabric::{Encryption, dial};

use crate::card::Card;
use crate::conformance::rig::{Core, End, Site, admit, mixed, secret, spin_until};
use crate::{close, connect, exchange, load_until_failure};

const PORT: usize = 1;

#[test]
fn a_storm_of_harmless_events_changes_nothing() {
    let card = Card::plug();
    let mut site = Site::new(&card.address());
    let mut ends = connect(&mut site);
    let (objects, (pair, _)) = (card.connections(), card.connections()[0]);
    for _ in 0..100 {
        (0..100).for_each(|_| card.raise(sys::IBV_EVENT_CLIENT_REREGISTER, PORT));
        exchange(&mut ends, 2);
    }
    for (event, element) in [
        (sys::IBV_EVENT_SM_CHANGE, PORT),
        (sys::IBV_EVENT_PORT_ACTIVE, PORT),
        (sys::IBV_EVENT_PORT_ERR, PORT + 1),
        (sys::IBV_EVENT_GID_CHANGE, PORT),
        (sys::IBV_EVENT_LID_CHANGE, PORT),
        (sys::IBV_EVENT_PKEY_CHANGE, PORT),
        (sys::IBV_EVENT_COMM_EST, pair),
        (sys::IBV_EVENT_SQ_DRAINED, pair),
        (sys::IBV_EVENT_PATH_MIG, pair),
        (sys::IBV_EVENT_PATH_MIG_ERR, pair),
        (sys::IBV_EVENT_QP_LAST_WQE_REACHED, pair),
        // Of objects that belong to someone else in this process, and of no known type.
        (sys::IBV_EVENT_SRQ_ERR, 64),
        (sys::IBV_EVENT_SRQ_LIMIT_REACHED, 64),
        (sys::IBV_EVENT_WQ_FATAL, 64),
        (sys::IBV_EVENT_QP_FATAL, 64),
        (sys::IBV_EVENT_CQ_ERR + 1000, pair),
    ] {
        card.raise(event, element);
    }
    card.await_events_acknowledged();
    exchange(&mut ends, 100);
    assert_eq!((card.connections(), card.watchers()), (objects, 1));
}

#[test]
fn a_wake_up_with_nothing_to_read_is_no_error() {
    let card = Card::plug();
    let mut site = Site::new(&card.address());
    let mut ends = connect(&mut site);
    for _ in 0..100 {
        card.wake_for_nothing();
        for End { poller, .. } in &mut ends {
            poller.try_wait(|poller| poller.poll());
            poller.sleep(Some(Duration::ZERO));
        }
        exchange(&mut ends, 2);
    }
    // The watcher and the listener are still there.
    card.raise(sys::IBV_EVENT_PORT_ERR, PORT);
    assert!(load_until_failure(&mut ends).1.to_string().contains("port 1 is down"));
    connect(&mut site);
}

#[test]
fn events_outlive_the_control_thread_that_first_used_the_device() {
    let card = Card::plug();
    let mut first = Site::new(&card.address());
    let first_ends = connect(&mut first);
    let mut site = Site::new(&card.address());
    let mut ends = connect(&mut site);
    drop((first_ends, first));
    card.raise(sys::IBV_EVENT_PORT_ERR, PORT);
    assert!(load_until_failure(&mut ends).1.to_string().contains("port 1 is down"));
}

#[test]
fn a_port_that_was_down_before_the_first_use_ends_nothing() {
    let card = Card::plug();
    // So many that a watcher would still be reading them when there is a connection to end.
    (0..20_000).for_each(|_| card.raise(sys::IBV_EVENT_PORT_ERR, PORT));
    card.raise(sys::IBV_EVENT_PORT_ACTIVE, PORT);
    let mut site = Site::new(&card.address());
    let mut ends = connect(&mut site);
    card.await_events_acknowledged();
    exchange(&mut ends, 30);
}

#[test]
fn a_fatal_event_ends_what_it_names_and_nothing_else() {
    for (event, name) in [
        (sys::IBV_EVENT_QP_FATAL, "local work queue catastrophic error"),
        (sys::IBV_EVENT_QP_REQ_ERR, "invalid request local work queue error"),
        (sys::IBV_EVENT_QP_ACCESS_ERR, "local access violation work queue error"),
        (sys::IBV_EVENT_CQ_ERR, "CQ error"),
        (sys::IBV_EVENT_PORT_ERR, "port 1 is down"),
        (sys::IBV_EVENT_DEVICE_FATAL, "local catastrophic error"),
    ] {
        let cards = [Card::plug(), Card::plug()];
        let [mut site, mut other_site] = cards.each_ref().map(|card| Site::new(&card.address()));
        let (mut hit, mut beside, mut elsewhere) =
            (connect(&mut site), connect(&mut site), connect(&mut other_site));
        for end in &mut hit {
            while end.send(mixed) {}
            end.turn();
        }
        let (pair, queue) = cards[0].connections()[0];
        let (element, hits_all) = match event {
            sys::IBV_EVENT_CQ_ERR => (queue, false),
            sys::IBV_EVENT_PORT_ERR | sys::IBV_EVENT_DEVICE_FATAL => (PORT, true),
            _ => (pair, false),
        };
        cards[0].raise(event, element);
        let (_, error) = load_until_failure(&mut hit);
        assert!(error.to_string().contains(&format!("strict0: {name}")), "{error}");
        hit.iter_mut().for_each(close);

        exchange(&mut elsewhere, 100);
        if hits_all {
            _ = load_until_failure(&mut beside)
        } else {
            exchange(&mut beside, 100)
        }
        if event != sys::IBV_EVENT_DEVICE_FATAL {
            connect(&mut site);
        }
        drop((hit, beside, site));
        cards[0].await_unused();
    }
}

#[test]
fn a_core_outlives_its_completion_queue_and_its_devices() {
    let (mut card, steady) = (Card::plug(), Card::plug());
    let (mut site, mut steady_site) = (Site::new(&card.address()), Site::new(&steady.address()));
    let (mut poller, pool, endpoint_context) = Core::new(site.settings).start();
    let link = |site: &mut Site, poller: &mut _| {
        site.link(&endpoint_context, &endpoint_context)
            .map(|end| end.attach(poller, pool.clone()).unwrap())
    };
    let ping = |ends: &mut [tercet_fabric::Endpoint; 2], poller: &mut tercet_fabric::Poller| {
        let mut is_sent = false;
        spin_until("a message or an error", || {
            poller.poll();
            is_sent = is_sent || ends[0].send(&[0; 40], pool.copy_of(&[1; 8192]).as_ref());
            ends.iter_mut().for_each(|end| _ = end.flush());
            ends[1].receive().transpose()
        })
    };
    let mut bystanders = link(&mut steady_site, &mut poller);
    let mut most_objects = None;
    for round in 0..9 {
        let mut ends = link(&mut site, &mut poller);
        ping(&mut ends, &mut poller).unwrap();
        spin_until("the dead device to be let go", || {
            while poller.take_deferred_drop().is_some() {}
            (card.watchers() == 1 && card.objects() <= *most_objects.get_or_insert(card.objects()))
                .then_some(())
        });
        match round % 3 {
            0 => card.raise(sys::IBV_EVENT_CQ_ERR, card.connections()[0].1),
            kind => card.unplug(kind == 1),
        }
        ping(&mut ends, &mut poller).unwrap_err();
        drop(ends);
        while poller.take_deferred_drop().is_some() {}
        ping(&mut bystanders, &mut poller).unwrap();
        if round % 3 > 0 {
            site.control
                .block_on(dial(&site.address(), &secret(), Encryption::Auto, b""))
                .unwrap_err();
            card.plug_again();
            spin_until("the listener to be back", || card.is_listening().then_some(()));
        }
    }
    drop(bystanders);
    spin_until("every buffer", || {
        while poller.take_deferred_drop().is_some() {}
        poller.poll();
        (pool.buffers_in_use() == 0).then_some(())
    });
}

#[test]
fn a_removed_device_keeps_its_buffers_while_the_kernel_may_still_be_stopping_it() {
    let card = Card::plug();
    let mut site = Site::new(&card.address());
    let [mut end, _peer] = connect(&mut site);
    card.unplug(true);
    let closed_at = Instant::now();
    end.endpoint = None;
    // Its queue pair's destruction fails with EIO.
    spin_until("the queue pair to be given up", || {
        end.turn();
        (card.connections().len() == 1).then_some(())
    });
    spin_until("every buffer", || {
        end.turn();
        (end.pool.buffers_in_use() == 0).then_some(())
    });
    assert!(closed_at.elapsed() >= Duration::from_secs(5), "{:?}", closed_at.elapsed());
}

#[test]
fn data_that_beats_the_handshake_establishes_the_connection() {
    let card = Card::plug();
    card.with(|card| card.loses_ready_to_use = true);
    let mut site = Site::new(&card.address());
    let (address, far) = (site.address(), Core::new(site.settings));
    let (mut poller, pool, near) = Core::new(site.settings).start();
    let dialing = async {
        let connection = dial(&address, &secret(), Encryption::Auto, b"")
            .await
            .unwrap()
            .open(&near)
            .await
            .unwrap();
        let mut endpoint = connection.attach(&mut poller, pool).unwrap();
        endpoint.flush().unwrap();
        endpoint
    };
    let accepting = async {
        let request = admit(&mut site.listener).await.unwrap();
        request.accept(b"", &far.endpoint_context).await
    };
    site.control.block_on(async { tokio::join!(dialing, accepting) }).1.unwrap();
}

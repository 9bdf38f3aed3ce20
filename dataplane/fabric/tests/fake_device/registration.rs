//! What is asked of the card for the pool and for an application's memory, and whom a key serves.

use std::num::NonZeroU32;

use ibverbs_sys::ibv_access_flags as Access;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tercet_memory::{BufferMut, POOL_BYTES_MIN};

use crate::card::{Behaviour, Card};
use crate::conformance::rig::{End, Site, mixed, run_until};
use crate::{connect, load_until_failure};

const OWN_BYTES: usize = 3 << 20;

fn register_own_memory(end: &mut End) -> Result<(), tercet_fabric::Error> {
    end.endpoint()
        .register(&BufferMut::divide(vec![0; OWN_BYTES], NonZeroU32::new(4096).unwrap()).0)
}

#[test]
fn relaxed_ordering_is_asked_for_dropped_if_refused_and_can_be_switched_off() {
    for (is_wanted, refusal, attempts) in [
        (true, None, &[true][..]),
        (true, Some(libc::EINVAL), &[true, false]),
        (true, Some(libc::EOPNOTSUPP), &[true, false]),
        (false, None, &[false]),
    ] {
        let card = Card::plug();
        card.with(|card| card.refuses_relaxed_ordering = refusal);
        let mut site = Site::new(&card.address());
        site.settings.relaxed_ordering = is_wanted;
        register_own_memory(&mut connect(&mut site)[0]).unwrap();
        let asked = |bytes: usize| -> Vec<bool> {
            let all = card
                .with(|card| card.registrations.clone())
                .into_iter()
                .filter(|(size, _)| *size == bytes);
            all.map(|(_, access)| access & Access::IBV_ACCESS_RELAXED_ORDERING.0 != 0).collect()
        };
        assert_eq!(asked(POOL_BYTES_MIN), attempts.repeat(2));
        assert_eq!(asked(OWN_BYTES), attempts);
    }
}

#[test]
fn cores_spread_over_the_cards_interrupts() {
    let card = Card::plug();
    let mut site = Site::new(&card.address());
    (0..16).for_each(|_| _ = connect(&mut site));
    assert_eq!(card.with(|card| card.vectors.len()), 4);
}

#[test]
fn each_core_sends_in_a_thread_domain_of_its_own_if_the_card_has_one_left() {
    for (is_refused, expected) in [(false, &[1, 1][..]), (true, &[])] {
        let card = Card::plug();
        card.with(|card| card.refuses_thread_domains = is_refused);
        let mut ends = connect(&mut Site::new(&card.address()));
        let mut count = 0;
        run_until(&mut ends, |first, second| {
            count += usize::from(second.receive(mixed).unwrap());
            first.send(mixed);
            count == 100
        });
        let queues = |card: &mut Behaviour| -> Vec<_> {
            card.thread_domains.values().map(|queues| queues.len()).collect()
        };
        assert_eq!(card.with(queues), expected);
    }
}

#[test]
fn a_memlock_failure_is_not_retried_and_names_the_need_the_limit_and_the_fix() {
    let limit = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), ..limit }).unwrap();
    for errno in [libc::ENOMEM, libc::EPERM] {
        let card = Card::plug();
        let mut site = Site::new(&card.address());
        let mut ends = connect(&mut site);
        card.with(|card| (card.refuses_memory, card.registrations) = (Some(errno), Vec::new()));
        let said = register_own_memory(&mut ends[0]).unwrap_err().to_string();
        for part in ["needs 3072 KiB", "limit is 64 KiB", "ulimit -l unlimited"] {
            assert!(said.contains(part), "{said}");
        }
        assert_eq!(card.with(|card| card.registrations.len()), 1);
    }
}

#[test]
fn a_key_opens_nothing_on_another_owners_connection() {
    let card = Card::plug();
    let mut site = Site::new(&card.address());
    let mut victims = connect(&mut site);
    let stolen = card.with(|card| card.last_source).unwrap();
    let mut ends = connect(&mut site);
    card.with(|card| card.forged_source = Some(stolen));
    let (_, error) = load_until_failure(&mut ends);
    assert!(error.to_string().contains("access"), "{error}");
    crate::exchange(&mut victims, 30);
}

#[test]
fn the_traffic_class_is_set_by_the_dialer_of_a_data_connection() {
    let card = Card::plug();
    let mut site = Site::new(&card.address());
    connect(&mut site);
    site.settings.traffic_class = Some(106);
    connect(&mut site);
    assert_eq!(card.with(|card| card.traffic_classes.clone()), [106]);
}

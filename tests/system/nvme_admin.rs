//! An NVMe controller's admin queue.

use std::time::{Duration, Instant};

use crate::support::nvme::code::{
    INVALID_FIELD, INVALID_LOG_PAGE, INVALID_NAMESPACE, INVALID_OPCODE, INVALID_PARAMETER,
    OUT_OF_SEQUENCE, SGL_LENGTH, SGL_TYPE, TOO_MANY_EVENT_REQUESTS,
};
use crate::support::nvme::property::{CAPABILITIES, CONFIGURATION, ENABLED, STATUS, VERSION};
use crate::support::nvme::{
    Command, EVENT_MASK, Host, IN_CAPSULE_MAX, OPTIMIZED, QUEUE_COUNT, TRANSFER_MAX, number, text,
    up, volume_nqn,
};
use crate::support::process::command_in;
use crate::support::scratch::Scratch;
use crate::support::{MIB, noise, until};

const CHANGED_NAMESPACES: usize = 0x04;
const NAMESPACE_NOTICE: usize = 0x0004_0002;

#[test]
fn properties_follow_enabling_and_a_reset() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let mut controller = host.connect().unwrap();
    let capabilities = controller.property(CAPABILITIES);
    let bits = |first: usize, count: usize| capabilities >> first & ((1 << count) - 1);
    // Queues of 128, only the NVM command set, pages of 4 KiB, and a timeout.
    assert_eq!([bits(0, 16), bits(37, 8), bits(48, 4)], [127, 1, 0]);
    assert_ne!(bits(24, 8), 0);
    let others = [VERSION, CONFIGURATION, STATUS].map(|offset| controller.property(offset));
    assert_eq!(others, [0x0001_0400, 0, 0]);
    assert_eq!([0x0c, 0x20, 0x3c].map(|reserved| controller.property(reserved)), [0; 3]);
    for round in 0..3 {
        assert_eq!(controller.admin.status_of(Command::identify(1, 0)), OUT_OF_SEQUENCE);
        for configuration in [ENABLED - 1, ENABLED] {
            controller.configure(configuration, configuration & 1);
            assert_eq!(controller.property(CONFIGURATION), configuration);
        }
        controller.admin.call(Command::set_feature(QUEUE_COUNT, 0));
        let mut queue = controller.io_queue(1);
        assert_eq!(queue.read(0, 512), [round; 512]);
        queue.write(0, &[round + 1; 512]);
        controller.configure(0, 0);
        queue.assert_closed();
    }
}

#[test]
fn identify_has_what_linux_demands() {
    let scratch = Scratch::in_memory();
    let size = (5 << 40) + 512;
    let (_tercet, host, _) = up(&scratch, &["--size", &size.to_string(), "--replicas=1"]);
    let mut controller = host.enable();
    let identity = controller.identify(1, 0);
    for (name, field, value) in [
        ("CMIC", 76..77, 0x0b),
        ("MDTS", 77..78, (TRANSFER_MAX / 4096).ilog2() as usize),
        ("CNTLID", 78..80, controller.id),
        ("VER", 80..84, controller.property(VERSION)),
        ("OAES", 92..96, 1 << 8 | 1 << 11),
        ("ANAGRPMAX", 344..348, 1),
        ("NANAGRPID", 348..352, 1),
        ("SQES and CQES", 512..514, 0x4466),
        ("MAXCMD", 514..516, 128),
        ("NN", 516..520, 1),
        ("ONCS", 520..522, 0b10_1101),
        ("AWUN and AWUPF: only one block is atomic", 526..530, 0),
        ("MNAN", 540..544, 1),
        ("IOCCSZ", 1792..1796, (64 + IN_CAPSULE_MAX) / 16),
        ("IORCSZ", 1796..1800, 1),
        ("ICDOFF", 1800..1802, 0),
        ("MSDBD", 1803..1804, 1),
    ] {
        assert_eq!(number(&identity[field]), value, "{name}");
    }
    for (name, field, mask) in [
        ("LPA", 261..262, 4),
        ("KAS", 320..322, 0xffff),
        ("ANATT", 342..343, 0xff),
        ("ANACAP", 343..344, 4),
        ("VWC", 525..526, 0b110),
        ("SGLS", 536..540, 3),
    ] {
        assert_ne!(number(&identity[field]) & mask, 0, "{name}");
    }
    for name in [&identity[4..24], &identity[24..64], &identity[64..72]] {
        assert!(name[0] != b' ' && name.iter().all(|byte| (b' '..=b'~').contains(byte)));
    }
    assert_eq!(text(&identity[768..1024]), volume_nqn("vol0"));

    let namespace = controller.identify(0, 1);
    for (name, field, value) in [
        ("NSZE", 0..8, size / 512),
        ("NCAP", 8..16, size / 512),
        ("NLBAF and FLBAS", 25..27, 0),
        ("NMIC", 30..31, 1),
        ("ANAGRPID", 92..96, 1),
        ("NSATTR", 99..100, 0),
        ("LBAF 0", 128..131, 9 << 16),
    ] {
        assert_eq!(number(&namespace[field]), value, "{name}");
    }
    assert_eq!(namespace[33] & 7, 1, "deallocated blocks read as zeros");
    assert_eq!([0, 1].map(|after| number(&controller.identify(2, after)[..8])), [1, 0]);
    let (list, mut kinds) = (controller.identify(3, 1), Vec::new());
    for record in list.chunks(20).take_while(|record| record[1] != 0) {
        assert!(record[1] == 16 && record[4..] != [0; 16]);
        assert!(record[0] != 2 || record[4..] == namespace[104..120]);
        kinds.push(record[0]);
    }
    kinds.sort();
    assert_eq!(kinds, [2, 3], "an NGUID and a UUID");

    // Block numbers that need more than 32 bits.
    let (_controller, mut queue) = host.attach();
    queue.write(size - 512, &[1; 512]);
    assert_eq!(queue.read(size - 1024, 1024), [[0; 512], [1; 512]].concat());
    assert_eq!(queue.read((size - 512) % (1 << 41), 512), [0; 512]);
}

#[test]
fn log_pages_and_features_say_what_is_so() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let mut controller = Host { keep_alive_ms: 600_000, ..host.clone() }.enable();
    // Zero-based counts of submission and completion queues.
    let granted = controller.admin.call(Command::set_feature(QUEUE_COUNT, 0x003f_003f)).result;
    assert_eq!(granted, 0x003f_003f);
    controller.admin.call(Command::set_feature(EVENT_MASK, 1 << 8));
    let keep_alive = 0x0f;
    for (feature, value) in [(QUEUE_COUNT, granted), (EVENT_MASK, 1 << 8), (keep_alive, 600_000)] {
        assert_eq!(controller.admin.call(Command::get_feature(feature)).result, value);
    }
    let mut queues = [1, 2, 3, 64].map(|id| controller.io_queue(id));
    assert_eq!(
        host.greet().unwrap().status_of(host.io_connect(controller.id, 65)),
        INVALID_PARAMETER
    );
    let abort = Command::new(0x08).with(40..42, 1);
    assert_eq!(controller.admin.call(abort).result & 1, 1, "not aborted");

    queues[0].write(0, &noise(1, MIB));
    assert_eq!(queues[3].read(0, MIB / 2), noise(1, MIB / 2));
    // Thousands of blocks, rounded up, and then commands; reads first.
    until("the traffic in the SMART log", || {
        let smart = controller.log(0x02, 512);
        assert_eq!(smart[0], 0, "critical warnings");
        ([32, 48, 64, 80].map(|at| number(&smart[at..at + 8])) == [2, 3, 1, 1]).then_some(())
    });
    // In kelvins, from cold to hot: a threshold, the temperature, a threshold, WCTEMP and CCTEMP.
    let [under, over] = [1 << 20, 0]
        .map(|kind| controller.admin.call(Command::get_feature(0x04).with(44..48, kind)).result);
    let (smart, identity) = (controller.log(0x02, TRANSFER_MAX), controller.identify(1, 0));
    let [now, warning, critical] =
        [&smart[1..3], &identity[266..268], &identity[268..270]].map(number);
    assert!([273, under, now, over, warning, critical].is_sorted() && now < warning);
    assert!(smart[512..].iter().all(|&byte| byte == 0));
    assert_eq!(controller.log(0x01, 64), [0; 64]);
    let firmware = controller.log(0x03, 512);
    assert_eq!((firmware[0], &firmware[8..16]), (1, &controller.identify(1, 0)[64..72]));
    assert_eq!(controller.log(CHANGED_NAMESPACES, 4096), [0; 4096]);
    assert_eq!(controller.ana_state(), OPTIMIZED);
    let groups_only = controller.admin.call(Command::get_log(0x0c, 0, 48).with(41..42, 1)).data;
    assert_eq!((number(&groups_only[20..24]), groups_only[32]), (0, OPTIMIZED));
}

#[test]
fn a_bad_admin_command_gets_its_status_and_the_controller_lives() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let (mut controller, mut queue) = host.attach();
    let firmware = || Command::new(0x11).with(40..44, 2047).carrying(&[0; 8192]);
    for (what, command, status) in [
        ("Create I/O Queue", Command::new(0x01), INVALID_OPCODE),
        ("Format", Command::new(0x80).namespace(1), INVALID_OPCODE),
        ("firmware in the capsule", firmware(), INVALID_OPCODE),
        ("firmware outside it", firmware().solicited(), INVALID_OPCODE),
        ("authentication", Command::fabrics(6).transfer(4096), INVALID_OPCODE),
        ("an unknown structure", Command::identify(0x7f, 0), INVALID_FIELD),
        ("namespace 0", Command::identify(0, 0), INVALID_NAMESPACE),
        ("namespace 2", Command::identify(0, 2), INVALID_NAMESPACE),
        ("identifiers of namespace 2", Command::identify(3, 2), INVALID_NAMESPACE),
        ("a short buffer", Command::identify(1, 0).transfer(512), SGL_LENGTH),
        ("a keyed buffer", Command::identify(1, 0).with(39..40, 0x40), SGL_TYPE),
        ("an unknown log", Command::get_log(0x6f, 0, 512), INVALID_LOG_PAGE),
        ("the discovery log", Command::get_log(0x70, 0, 1024), INVALID_LOG_PAGE),
        ("a log longer than its buffer", Command::get_log(2, 0, 512).transfer(4), SGL_LENGTH),
        ("a log of 2 GiB", Command::get_log(2, 0, 2 << 30), INVALID_FIELD),
        ("an odd log offset", Command::get_log(2, 1, 4), INVALID_FIELD),
        ("an unknown feature", Command::get_feature(0x7e), INVALID_FIELD),
        ("setting that", Command::set_feature(0x7e, 0), INVALID_FIELD),
        ("an unknown property", Command::get_property(0x1000), INVALID_FIELD),
        ("half of CAP", Command::get_property(4), INVALID_FIELD),
        ("a long log in a longer buffer", Command::get_log(2, 0, 512).transfer(MIB), SGL_LENGTH),
        ("a log beyond MDTS", Command::get_log(2, 0, TRANSFER_MAX + 4), INVALID_FIELD),
        ("a wrong width", Command::get_property(STATUS).with(40..41, 1), INVALID_FIELD),
        ("setting the version", Command::set_property(VERSION, 0), INVALID_FIELD),
    ] {
        assert_eq!(controller.admin.status_of(command), status, "{what}");
    }
    let far = controller.admin.try_call(Command::get_log(2, usize::MAX - 3, 8)).unwrap();
    assert!(far.status == INVALID_FIELD || far.data == [0; 8]);
    let last = controller.admin.call(Command::keep_alive());
    assert_eq!((last.queue, last.head), (0, controller.admin.commands_sent % 32));
    assert_eq!(queue.read(0, 512), [0; 512]);
}

#[test]
fn a_growth_reaches_connected_hosts() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let (mut controller, mut queue) = host.attach();
    let [mut late, mut deaf] = ["late", "deaf"].map(|name| host.named(name).enable());
    late.admin.call(Command::set_feature(EVENT_MASK, 1 << 8));
    deaf.admin.call(Command::set_feature(EVENT_MASK, 0));
    deaf.admin.submit(Command::event_request());
    for size in [2 * MIB, 3 * MIB] {
        controller.listen();
        // Nothing has changed yet, so this is answered first.
        controller.admin.call(Command::keep_alive());
        command_in(&scratch.path("up"), &format!("volume grow --size {size}")).succeeds();
        assert_eq!(controller.notice(), NAMESPACE_NOTICE);
        // Reading the list empties it.
        for first in [1, 0] {
            assert_eq!(number(&controller.log(CHANGED_NAMESPACES, 4096)[..8]), first);
        }
        assert_eq!(controller.size_bytes(), size);
        queue.write(size - 512, &[7; 512]);
        assert_eq!(queue.read(size - 1024, 1024), [[0; 512], [7; 512]].concat());
    }
    assert_eq!(late.admin.call(Command::event_request()).result, NAMESPACE_NOTICE);
    assert_eq!(deaf.size_bytes(), 3 * MIB);
}

#[test]
fn event_requests_have_a_limit_and_end_with_a_reset() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let mut controller = host.enable();
    let limit = controller.identify(1, 0)[259] + 1;
    // In all, more than its queue holds.
    for _ in 0..40 {
        (0..limit).for_each(|_| _ = controller.admin.submit(Command::event_request()));
        assert_eq!(controller.admin.status_of(Command::event_request()), TOO_MANY_EVENT_REQUESTS);
        controller.configure(0, 0);
        controller.configure(ENABLED, 1);
    }
    controller.admin.call(Command::set_feature(EVENT_MASK, 1 << 8));
    command_in(&scratch.path("up"), "volume grow --size 2MiB").succeeds();
    // No old request is answered first.
    assert_eq!(controller.admin.call(Command::event_request()).result, NAMESPACE_NOTICE);
}

#[test]
fn a_silent_host_loses_its_controller_but_never_early() {
    let scratch = Scratch::in_memory();
    let (tercet, patient, _) = up(&scratch, &["--size=1MiB"]);
    let (mut bystander, _queue) = patient.attach();
    let host = Host { keep_alive_ms: 500, ..patient };
    let (silence, began) = (Duration::from_secs(1), Instant::now());
    let mut mute = host.named("mute").connect().unwrap();

    let (mut controller, mut queue) = host.named("tiring").attach();
    let mut last_sign = began;
    until("twice the silence to pass", || {
        let now = Instant::now();
        // On a busy machine, this very loop may be too slow.
        let is_alive = controller.admin.try_call(Command::keep_alive()).is_ok();
        last_sign = if is_alive { now } else { last_sign };
        (!is_alive || began.elapsed() > 2 * silence).then_some(())
    });
    queue.assert_closed();
    assert!(last_sign.elapsed() >= silence);
    controller.admin.assert_closed();
    tercet.await_log("keep-alive");

    mute.admin.assert_closed();
    assert!(began.elapsed() >= silence + Duration::from_secs(5));
    bystander.admin.call(Command::keep_alive());
}

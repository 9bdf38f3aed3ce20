//! C programs that are built against the installed package, outside the checkout, and run under valgrind.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::failover::Pair;
use crate::support::nbd::Client;
use crate::support::package::Package;
use crate::support::process::{Process, command_in};
use crate::support::tools::{have, run};
use crate::support::{MIB, assert_contains, assert_same_bytes, until};

const SOURCES: [(&str, &str); 3] = [
    ("check.h", include_str!("c_library/check.h")),
    ("arguments.c", include_str!("c_library/arguments.c")),
    ("failover.c", include_str!("c_library/failover.c")),
];

struct Workplace {
    package: Package,
    libdir: String,
}

impl Workplace {
    fn new(package: Package) -> Self {
        SOURCES.iter().for_each(|(name, text)| _ = package.scratch.write(name, text));
        let triplet = run("dpkg-architecture", &["--query", "DEB_HOST_MULTIARCH"]);
        Self { libdir: package.path(&format!("usr/lib/{}", triplet.trim())), package }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.package.scratch.path("")).env("LD_LIBRARY_PATH", &self.libdir);
        command
    }

    fn shell(&self, line: &str) -> String {
        let mut shell = self.command("sh");
        shell.env("PKG_CONFIG_LIBDIR", format!("{}/pkgconfig", self.libdir));
        shell.env("PKG_CONFIG_SYSROOT_DIR", self.package.path(""));
        Process::of(shell.args(["-ec", line])).succeeds()
    }

    fn compile(&self, source: &str, program: &str) {
        let flags = "-g -O1 -Wall -Wextra -Werror -pthread $(pkg-config --cflags --libs tercet)";
        self.shell(&format!("cc {source} -o {program} {flags}"));
    }

    /// Any error or lost memory fails it.
    fn valgrind(&self, program: &str, arguments: &[&str]) -> Process {
        let flags = ["--quiet", "--error-exitcode=99", "--leak-check=full", "--fair-sched=try"];
        Process::of(self.command("valgrind").args(flags).arg(program).args(arguments))
    }
}

/// One test, since it takes seconds to build the package.
#[test]
fn c_programs_work_with_the_installed_package_through_a_failover() {
    if !have(&["cc", "c++", "pkg-config", "valgrind"]) {
        return;
    }
    let (Some(package), Some(mut pair)) = (Package::install(), Pair::start()) else { return };
    let place = Workplace::new(package);
    let secret = pair.cluster.scratch.path("secret");
    let relays = [0, 1].map(|relay| format!("shm:{}/native.sock", pair.dir(relay)));

    place.compile("root/usr/share/tercet/examples/blocks.c", "blocks");
    assert_contains(&place.shell("objdump -p blocks | grep NEEDED"), " libtercet.so.0\n");
    let mut example = place.command("./blocks");
    Process::of(example.env("TERCET_SECRET_FILE", &secret).args(&relays)).succeeds();
    assert_eq!(nbd(&pair, pair.settle()).read(63 * 4096, 512)[..18], *b"This is block 63.\0");
    for compiler in ["cc -std=c99", "c++ -xc++"] {
        place
            .shell(&format!("{compiler} -pedantic-errors -fsyntax-only root/usr/include/tercet.h"));
    }

    let arguments = [secret.as_str(), &relays[0], &relays[1]];
    place.compile("arguments.c", "arguments");
    place.valgrind("./arguments", &arguments).succeeds();

    place.compile("failover.c", "failover");
    let program = place.valgrind("./failover", &arguments);
    let at = |request: &str, action: &mut dyn FnMut()| {
        program.await_log(request);
        action();
        program.signal(Signal::USR1);
    };
    let mut first = 0;
    at("grow the volume", &mut || {
        first = pair.settle();
        command_in(&pair.dir(first), "volume grow --size 8MiB").succeeds();
        // The core has had a whole turn since.
        nbd(&pair, first).flush();
    });
    at("freeze the relay", &mut || {
        first = pair.settle();
        pair.relays[first].freeze();
    });
    at("kill the relay", &mut || pair.relays[first].kill());
    at("kill the last relay", &mut || pair.relays[1 - first].kill());
    at("start a relay", &mut || pair.relays[first] = pair.spawn(first));
    program.succeeds();
    let expected = fs::read(place.package.scratch.path("expected")).unwrap();
    assert_same_bytes(&nbd(&pair, first).read(0, 8 * MIB), &expected, "the volume");
}

fn nbd(pair: &Pair, relay: usize) -> Client {
    until("NBD", || Client::open(&format!("{}/nbd.sock", pair.dir(relay)), "vol0").ok())
}

//! The Debian package, built from the tests' own binaries and installed into a root of its own.

use rustix::process::geteuid;

use super::process::TERCET;
use super::scratch::Scratch;
use super::skip;
use super::tools::{have, run};

pub(crate) struct Package {
    pub file: String,
    /// The root is `root` in here.
    pub scratch: Scratch,
}

impl Package {
    pub(crate) fn install() -> Option<Self> {
        have(&["dpkg", "dpkg-shlibdeps"]).then_some(())?;
        if !geteuid().is_root() {
            skip("only root can give files to the package's user");
            return None;
        }
        let scratch = Scratch::on_disk();
        // Cargo puts a dependency's library beside the test.
        let library = std::env::current_exe().unwrap().with_file_name("libtercet_c.so");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/build-deb");
        let build = ["DPKG_DEB_COMPRESSOR_TYPE=none", script, "--out", &scratch.path("")];
        let inputs = ["--binary", TERCET, "--library", library.to_str().unwrap()];
        let file = run("env", &[build, inputs].concat()).trim().into();
        scratch.write("root/var/lib/dpkg/status", "");
        scratch.write("root/etc/passwd", "root:x:0:0::/:/bin/sh\n");
        let package = Self { file, scratch };
        package.dpkg(&["--install", &package.file]);
        Some(package)
    }

    /// Where the package has put `/PATH`.
    pub(crate) fn path(&self, path: &str) -> String {
        self.scratch.path(&format!("root/{path}"))
    }

    pub(crate) fn dpkg(&self, action: &[&str]) {
        let root = format!("--root={}", self.path(""));
        let log = format!("--log={}", self.scratch.path("log"));
        // This machine has its dependencies, but that root does not.
        let flags = [&root, &log, "--force-depends", "--force-script-chrootless"];
        run("dpkg", &[&flags, action].concat());
    }
}

//! Certificates, made with the `openssl` command.

use std::fs;

use super::scratch::Scratch;
use super::tools::run;

const NEW_KEY: [&str; 5] = ["-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"];

/// The first and the last moment of a certificate.
pub(crate) type Dates = [&'static str; 2];
pub(crate) const CURRENT: Dates = ["20200101000000Z", "20900101000000Z"];
pub(crate) const EXPIRED: Dates = ["20200101000000Z", "20210101000000Z"];

pub(crate) struct Authority {
    dir: String,
    /// The file of its own certificate.
    pub cert: String,
}

/// A certificate and its key. `dir` has them and their authority's certificate under the names that
/// QEMU and libnbd look for.
pub(crate) struct Identity {
    pub dir: String,
    pub cert: String,
    pub key: String,
}

impl Authority {
    /// Its files go into the directory `name` of `scratch`.
    pub(crate) fn new(scratch: &Scratch, name: &str) -> Self {
        let dir = scratch.path(name);
        scratch.write(&format!("{name}/index"), "");
        let config = format!(
            "[ca]\ndefault_ca = own\n\
             [own]\ndatabase = {dir}/index\nnew_certs_dir = {dir}\nserial = {dir}/serial\n\
             certificate = {dir}/cert.pem\nprivate_key = {dir}/key.pem\n\
             default_md = sha256\npolicy = any\nunique_subject = no\ncopy_extensions = copy\n\
             [any]\ncommonName = optional\norganizationName = optional\n"
        );
        scratch.write(&format!("{name}/config"), config);
        let [cert, key] = ["cert", "key"].map(|file| format!("{dir}/{file}.pem"));
        let subject = format!("/CN={name}");
        let request = ["req", "-x509", "-days", "3650", "-subj", &subject, "-out", &cert];
        let more = ["-keyout", &key, "-addext", "keyUsage = keyCertSign"];
        run("openssl", &[&request[..], &more, &NEW_KEY].concat());
        Self { dir, cert }
    }

    /// For a server at this IP address.
    pub(crate) fn server(&self, host: &str) -> Identity {
        self.issue("/CN=server", host, CURRENT)
    }

    pub(crate) fn client(&self, common_name: &str) -> Identity {
        self.issue(&format!("/CN={common_name}"), "192.0.2.1", CURRENT)
    }

    /// The certificate serves a client, and a server at the IP address `host`.
    pub(crate) fn issue(&self, subject: &str, host: &str, [first, last]: Dates) -> Identity {
        let dir = format!("{}/{}", self.dir, fastrand::u32(..));
        fs::create_dir(&dir).unwrap();
        let [request, cert, key, authority] = ["request", "client-cert", "client-key", "ca-cert"]
            .map(|file| format!("{dir}/{file}.pem"));
        let names = format!("subjectAltName = IP:{host}");
        let extensions = [
            &names,
            "basicConstraints = CA:FALSE",
            "keyUsage = digitalSignature, keyEncipherment",
            "extendedKeyUsage = serverAuth, clientAuth",
        ];
        let extensions = extensions.map(|extension| ["-addext", extension]);
        let ask = ["req", "-new", "-utf8", "-subj", subject, "-out", &request, "-keyout", &key];
        run("openssl", &[&ask[..], &NEW_KEY, extensions.as_flattened()].concat());
        let config = format!("{}/config", self.dir);
        let sign = ["ca", "-batch", "-rand_serial", "-config", &config, "-in", &request];
        let more = ["-out", &cert, "-startdate", first, "-enddate", last];
        run("openssl", &[&sign[..], &more].concat());
        fs::copy(&self.cert, authority).unwrap();
        Identity { dir, cert, key }
    }
}

impl Identity {
    /// Makes it expect servers of another authority than its own.
    pub(crate) fn trusting(self, authority: &Authority) -> Self {
        fs::copy(&authority.cert, format!("{}/ca-cert.pem", self.dir)).unwrap();
        self
    }

    /// QEMU's arguments for an export at `tcp:HOST:PORT`. The last is the image, for `--image-opts`.
    pub(crate) fn qemu_image(&self, address: &str, export: &str) -> [String; 3] {
        let (host, port) = address.trim_start_matches("tcp:").rsplit_once(':').unwrap();
        let credentials = format!("tls-creds-x509,id=tls,endpoint=client,dir={}", self.dir);
        let image = format!("driver=nbd,host={host},port={port},export={export},tls-creds=tls");
        ["--object".into(), credentials, image]
    }

    /// Runs `qemu-img` or `qemu-io` on an export, as [`attempt`] does. `arguments` has `--image-opts`.
    pub(crate) fn qemu(
        &self,
        program: &str,
        arguments: &[&str],
        address: &str,
        export: &str,
    ) -> Result<String, String> {
        let image = self.qemu_image(address, export);
        attempt(program, &[arguments, &image.each_ref().map(String::as_str)].concat())
    }
}

/// What a program printed on stdout if it succeeded, and otherwise all that it printed.
pub(crate) fn attempt(program: &str, arguments: &[&str]) -> Result<String, String> {
    let output = std::process::Command::new(program).args(arguments).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(stdout) } else { Err(stdout + &stderr) }
}

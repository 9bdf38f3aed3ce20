//! Certificates and keys as users have them, judged by `serve --check`.

use std::fs;

use super::HOST;
use crate::support::assert_contains;
use crate::support::certificates::{Authority, EXPIRED, attempt};
use crate::support::process::TERCET;
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};

const OWN: &str = "tls_cert = 'cert.pem'\ntls_key = 'key.pem'\n";

fn check(scratch: &Scratch, keys: &str) -> Result<String, String> {
    let volume = "[[volume]]\nname = 'vol0'\nreplicas = ['tcp:127.0.0.1:1']";
    let config = scratch.write("tercet.toml", format!("dir = 'data'\n{keys}\n{volume}"));
    attempt(TERCET, &["serve", "--check", "--config", &config])
}

fn check_pair(scratch: &Scratch, cert: &[u8], key: &[u8]) -> Result<String, String> {
    scratch.write("cert.pem", cert);
    scratch.write("key.pem", key);
    check(scratch, OWN)
}

/// What `openssl` writes to its `-out`. `words` has no quotes.
fn openssl(scratch: &Scratch, words: &str) -> Vec<u8> {
    run("openssl", &words.split(' ').chain(["-out", &scratch.path("out")]).collect::<Vec<_>>());
    scratch.read("out")
}

#[test]
fn every_usual_form_of_pem_is_taken() {
    if !have(&["openssl"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let authority = Authority::new(&scratch, "authority");
    let own = authority.server(HOST);
    let [cert, key, issuer] =
        [&own.cert, &own.key, &authority.cert].map(|file| fs::read_to_string(file).unwrap());
    let bare = &cert[cert.find("-----BEGIN").unwrap()..];
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let sec1 = String::from_utf8(openssl(&scratch, &format!("ec -text -in {}", own.key))).unwrap();
    assert_contains(&sec1, "BEGIN EC PRIVATE KEY");
    for (cert, key) in [
        (cert.clone(), sec1),
        (windows(bare), windows(&key)),
        (format!("{}{issuer}", bare.trim_end()), key.trim_end().into()),
        (bare.replace('\n', " \n    "), key.clone()),
        (windows(&key) + &windows(bare), windows(bare) + &windows(&key)),
    ] {
        check_pair(&scratch, cert.as_bytes(), key.as_bytes()).unwrap();
    }
    for (words, label) in [
        ("genrsa -traditional", "BEGIN RSA PRIVATE KEY"),
        ("genpkey -algorithm ed25519", "BEGIN PRIVATE KEY"),
        ("ecparam -genkey -name secp384r1", "BEGIN EC PARAMETERS"),
    ] {
        let key = openssl(&scratch, words);
        assert_contains(str::from_utf8(&key).unwrap(), label);
        let sign = format!("req -x509 -subj /CN=a -key {}", scratch.write("new.pem", &key));
        check_pair(&scratch, &openssl(&scratch, &sign), &key).unwrap();
    }
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    if !have(&["openssl"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let authority = Authority::new(&scratch, "authority");
    let (own, late) = (authority.server(HOST), authority.issue("/CN=late", HOST, EXPIRED));
    let early = authority.issue("/CN=early", HOST, ["20890101000000Z", "20900101000000Z"]);
    let read = |file: &String| fs::read(file).unwrap();
    let (cert, key) = (read(&own.cert), read(&own.key));
    let convert = |words: &str, file: &str| openssl(&scratch, &format!("{words} -in {file}"));
    let utf16 = "\u{feff}-----BEGIN".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (cert, fault) in [
        (convert("x509 -outform der", &own.cert), "it is DER"),
        (Vec::new(), "it is empty"),
        (utf16, "it is UTF-16"),
        (key.clone(), "it has no PEM block that starts with BEGIN CERTIFICATE"),
        (cert[..cert.len() - 40].into(), "it is cut short"),
        (
            b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----".into(),
            "a certificate in",
        ),
        (vec![b'x'; 2 << 20], "it is longer than the limit"),
    ] {
        let said = check_pair(&scratch, &cert, &key).unwrap_err();
        assert_contains(&said, &format!("cert.pem: {fault}"));
    }
    let one_line = String::from_utf8(key.clone()).unwrap().replace('\n', "");
    for (key, fault) in [
        (convert("pkey -outform der", &own.key), "key.pem: it is DER"),
        (
            convert("pkey -aes128 -passout pass:word", &own.key),
            "key.pem: the key in it is encrypted",
        ),
        (convert("ec -aes128 -passout pass:word", &own.key), "key.pem: the key in it is encrypted"),
        (openssl(&scratch, "ecparam -genkey -name secp256k1"), "key.pem: it is not RSA of"),
        (cert.clone(), "key.pem: it has no PEM block with a private key"),
        (one_line.clone().into(), "key.pem: it is cut short"),
        (read(&late.key), "key.pem does not belong to the certificate"),
    ] {
        let said = check_pair(&scratch, &cert, &key).unwrap_err();
        assert_contains(&said, fault);
        assert!(!said.contains(&one_line[80..100]), "{said}");
    }
    for (it, fault) in [(late, "it expired at 2021-01-01"), (early, "not valid before 2089-01-01")]
    {
        assert_contains(&check_pair(&scratch, &read(&it.cert), &read(&it.key)).unwrap_err(), fault);
    }
}

#[test]
fn keys_that_do_not_fit_together_are_refused() {
    if !have(&["openssl"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    super::install(&scratch, &Authority::new(&scratch, "authority").server(HOST));
    let (open, clients) = ("nbd = ['tcp:0.0.0.0:0']\n", "tls_client_ca = 'authority/cert.pem'\n");
    check(&scratch, &format!("{OWN}{open}{clients}")).unwrap();
    let login = "etcd_user = 'a'\netcd_password_file = 'password'";
    for (keys, fault) in [
        (format!("{OWN}{open}"), "off loopback it needs"),
        ("tls_cert = 'cert.pem'".into(), "go together"),
        (clients.into(), "it needs `tls_cert`"),
        (format!("{OWN}{clients}tls_listeners = ['api']"), "\"nbd\" in `tls_listeners`"),
        (format!("{OWN}tls_listeners = ['nvme']"), "unknown variant `nvme`"),
        (format!("{OWN}tls_client_ca = 'absent.pem'"), "absent.pem: No such file"),
        ("etcd = ['https://a:1']".into(), "needs --etcd-ca or `etcd_ca`"),
        ("etcd = ['http://a:1']\netcd_ca = 'cert.pem'".into(), "http://a:1 has no TLS"),
        (format!("etcd = ['192.0.2.1:1']\n{login}"), "in the clear"),
        (format!("etcd = ['127.0.0.1:1']\n{login}"), "password: No such file"),
    ] {
        assert_contains(&check(&scratch, &keys).unwrap_err(), fault);
    }
}

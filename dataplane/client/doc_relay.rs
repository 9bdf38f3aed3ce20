// Included by the examples, so that they run against a real relay.

/// Serves 16 MiB until the process ends. Returns its directory and its address.
fn doc_relay() -> (tempfile::TempDir, String) {
    use tercet_control::config::{Config, Cores, ReplicaAddress, Size, VolumeConfig};

    let dir = tempfile::tempdir().unwrap();
    let replicas = vec![ReplicaAddress::Local(dir.path().into())];
    let volumes = vec![VolumeConfig::new("vol0".parse().unwrap(), Some(Size(16 << 20)), replicas)];
    let config = Config { dir: dir.path().into(), cores: Some(Cores::Any), volumes, ..Config::default() };
    let (announce, ready) = std::sync::mpsc::channel();
    std::thread::spawn(move || tercet_control::run(config, |ready| announce.send(ready).unwrap()).unwrap());
    (dir, ready.recv().unwrap().native[0].to_string())
}

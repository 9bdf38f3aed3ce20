//! What must hold for any input to each parser.
//!
//! Each module has `check`, which panics if that does not hold and otherwise says how far the input
//! got, and `example`, which makes an input that gets far. The seeded tests distort such examples,
//! and the fuzzer starts from them.

#![forbid(unsafe_code)]

pub mod dhchap;
pub mod fabric;
pub mod metadata;
pub mod native;
pub mod nbd;
pub mod nvme;
pub mod protocol;
mod rig;
pub mod tls;
#[cfg(test)]
mod views;

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use fastrand::Rng;

    fn distort(bytes: &mut Vec<u8>, dice: &mut Rng) {
        for _ in 0..dice.usize(..4) {
            let Some(index) = dice.choice(0..bytes.len()) else { return };
            match dice.u8(..8) {
                0 => bytes.truncate(index),
                1 => _ = bytes.remove(index),
                2 => bytes.insert(index, dice.u8(..)),
                3 | 4 => bytes[index] = dice.choice([0, 1, 0x7f, 0x80, 0xff]).unwrap(),
                _ => bytes[index] ^= 1 << dice.u8(..8),
            }
        }
    }

    /// With `CORPUS` set, it leaves some examples there.
    fn holds(name: &str, example: fn(&mut Rng) -> Vec<u8>, check: fn(&[u8]) -> usize) {
        let mut reaches = std::collections::BTreeSet::new();
        for seed in 0..3000 {
            let mut dice = Rng::with_seed(seed);
            let mut bytes = example(&mut dice);
            if let Some(corpus) = std::env::var_os("CORPUS").filter(|_| seed < 50) {
                let dir = Path::new(&corpus).join(name);
                fs::create_dir_all(&dir)
                    .and_then(|()| fs::write(dir.join(seed.to_string()), &bytes))
                    .unwrap();
            }
            distort(&mut bytes, &mut dice);
            let reach = std::panic::catch_unwind(|| check(&bytes));
            reaches.insert(reach.unwrap_or_else(|_| panic!("seed {seed} failed")));
        }
        assert!(reaches.len() > 5, "the inputs get nowhere: {reaches:?}");
    }

    macro_rules! test_each {
        ($($name:ident),+) => {$(
            #[test]
            fn $name() {
                holds(stringify!($name), super::$name::example, super::$name::check);
            }
        )+};
    }

    test_each!(dhchap, fabric, metadata, native, nbd, nvme, protocol, tls);
}

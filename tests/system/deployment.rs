//! deploy/: the example configs, the units, the tuning and the package.

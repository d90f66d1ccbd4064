//! The package on a whole Debian system in QEMU, with systemd as its first process and virtio-net as its driver.
//! `cargo xtask vm` makes the disk and the package, and runs these tests.

mod machine;
mod systemd;

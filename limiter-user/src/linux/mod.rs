//! Everything that asks the kernel: BPF, the network, and the files of an instance.

pub mod allocator;
pub mod bpf;
pub mod host;
pub mod instance;

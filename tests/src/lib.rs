//! What the tests, the demonstration and the benchmark share: a packet builder, and the means to run
//! the real binary between network namespaces that have no way out.

pub mod attacks;
pub mod avalanche;
pub mod bpf;
pub mod cpus;
pub mod daemon;
pub mod dns;
pub mod figures;
pub mod floods;
pub mod http;
pub mod instance;
pub mod interrupt;
pub mod mmdb;
pub mod namespace;
pub mod network;
pub mod nginx;
pub mod packet;
pub mod page;
pub mod pcap;
pub mod process;
pub mod recipes;
pub mod redis;
pub mod site;
pub mod status;
pub mod tcp;
pub mod traffic;
pub mod tunnel;

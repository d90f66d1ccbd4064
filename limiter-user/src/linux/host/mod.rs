//! What this host is like: its interfaces, its own addresses, and whether it can run the program.

pub mod advice;
pub mod answers;
mod conntrack;
pub mod cpu;
pub mod device;
mod dhcp;
mod drivers;
pub mod filters;
pub mod flows;
pub mod forwards;
pub mod ifb;
mod interface;
mod netlink;
mod nexthops;
pub mod protected;
pub mod requirements;
pub mod services;
pub mod sockets;
pub mod sshd;

pub use self::{
    interface::{Framing, Interface, Mode, addresses},
    netlink::changes,
};

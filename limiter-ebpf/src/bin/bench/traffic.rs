//! Rewrites the repeated packet. The loader sets the globals, so the verifier removes the branches
//! that a workload does not take.

use aya_ebpf::{
    Global,
    helpers::{bpf_get_prandom_u32, bpf_xdp_store_bytes},
    programs::XdpContext,
};
use network_types::{
    eth::EthHdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
};

use crate::at;

#[unsafe(no_mangle)]
static IPV6: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static SOURCES: Global<u32> = Global::new(1);
/// A source's number is halved up to this many times, less one, at random. With the logarithm of
/// `SOURCES`, each doubling of rank has about the same share of the packets, as under Zipf's law.
#[unsafe(no_mangle)]
static HALVINGS: Global<u32> = Global::new(0);
/// The destination port is one of `PORTS`, from `FIRST_PORT` up.
#[unsafe(no_mangle)]
static PORTS: Global<u32> = Global::new(1);
#[unsafe(no_mangle)]
static FIRST_PORT: Global<u32> = Global::new(0);
/// The packet as it was given, and its length.
#[unsafe(no_mangle)]
static FRAME: Global<[u8; 128]> = Global::new([0; 128]);
#[unsafe(no_mangle)]
static FRAME_LENGTH: Global<u32> = Global::new(1);

#[inline(always)]
pub fn vary(context: &XdpContext) -> Option<()> {
    restore(context)?;
    let mut number = below(SOURCES.load());
    if HALVINGS.load() != 0 {
        number >>= below(HALVINGS.load()) & 31;
    }
    // An odd multiplier scatters the numbers over many subnets, and maps no two to one.
    let scattered = number.wrapping_mul(0x9e37_79b1) & 0x3fff_ffff;
    let ip_header = if IPV6.load() == 0 {
        // From 11.0.0.0 to 74.255.255.255, which is all unicast.
        store(context, EthHdr::LEN + 12, (0x0b00_0000 + scattered).to_be())?;
        Ipv4Hdr::LEN
    } else {
        // Each source is a /64 of its own.
        store(context, EthHdr::LEN + 8, (0x2001_0db8_4000_0000 + u64::from(scattered)).to_be())?;
        Ipv6Hdr::LEN
    };
    if PORTS.load() > 1 {
        let port = (FIRST_PORT.load() + below(PORTS.load())) as u16;
        store(context, EthHdr::LEN + ip_header + 2, port.to_be())?;
    }
    Some(())
}

/// Puts the packet back if the subject turned it into a reply, which swaps the MAC addresses.
#[inline(always)]
fn restore(context: &XdpContext) -> Option<()> {
    let frame = (&raw const FRAME).cast::<u8>();
    // SAFETY: `at` has checked the packet's bounds, and a `Global` is laid out as its value.
    let intact = unsafe { *at::<u8>(context, 5)? == frame.add(5).read_volatile() };
    if !intact {
        let length = FRAME_LENGTH.load().clamp(1, 128);
        // SAFETY: the helper checks the packet's bounds, and reads at most the 128 bytes of `FRAME`.
        unsafe { bpf_xdp_store_bytes(context.ctx, 0, frame.cast_mut().cast(), length) };
    }
    Some(())
}

#[inline(always)]
fn below(bound: u32) -> u32 {
    // SAFETY: the helper has no preconditions.
    let random = unsafe { bpf_get_prandom_u32() };
    ((u64::from(random) * u64::from(bound)) >> 32) as u32
}

/// Writes with one instruction. Byte-wide writes would stall the subject's wider read.
#[inline(always)]
fn store<T>(context: &XdpContext, offset: usize, value: T) -> Option<()> {
    // SAFETY: `at` has checked the bounds, and the verifier refuses an alignment that the CPU would.
    unsafe { at::<T>(context, offset)?.write_volatile(value) };
    Some(())
}

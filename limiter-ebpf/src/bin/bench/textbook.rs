//! The limiter of the tutorials: a token bucket per source in an LRU hash, on the fine clock.
//!
//! It has every advantage that comes of doing less. Its rule is compiled in, it keeps no counters,
//! it parses no tags or extension headers, and it takes no lock, so it is not exact across CPUs.

use aya_ebpf::{bindings::BPF_ANY, helpers::bpf_ktime_get_ns, macros::map, maps::LruHashMap, programs::XdpContext};
use network_types::{
    eth::{EthHdr, EtherType},
    ip::{IpProto, Ipv4Hdr, Ipv6Hdr},
};

use crate::at;

const SOURCES: u32 = 262_144;
const PORTS: core::ops::Range<u16> = 9000..10_000;
/// 1000/s. Tokens are kept as the nanoseconds that earned them, which saves a division.
const TOKEN: u64 = 1_000_000;
const BURST: u64 = 100 * TOKEN;

#[repr(C)]
struct Bucket {
    tokens: u64,
    refilled_at: u64,
}

#[map]
static BY_ADDRESS: LruHashMap<u32, Bucket> = LruHashMap::with_max_entries(SOURCES, 0);
/// IPv6 sources, by their /64.
#[map]
static BY_PREFIX: LruHashMap<u64, Bucket> = LruHashMap::with_max_entries(SOURCES, 0);

/// `None` for a packet that the rule does not match.
#[inline(always)]
pub fn admits(context: &XdpContext) -> Option<bool> {
    let ether_type: u16 = load(context, 12)?;
    if ether_type == EtherType::Ipv4 as u16 {
        let source = load(context, EthHdr::LEN + 12)?;
        let header = usize::from(load::<u8>(context, EthHdr::LEN)? & 0xf) * 4;
        let is_later_fragment = u16::from_be(load(context, EthHdr::LEN + 6)?) & 0x1fff != 0;
        let protocol = load(context, EthHdr::LEN + 9)?;
        (header >= Ipv4Hdr::LEN && !is_later_fragment && matches(context, protocol, header)?)
            .then(|| take_token(&BY_ADDRESS, source))
    } else if ether_type == EtherType::Ipv6 as u16 {
        let prefix = load(context, EthHdr::LEN + 8)?;
        let protocol = load(context, EthHdr::LEN + 6)?;
        matches(context, protocol, Ipv6Hdr::LEN)?.then(|| take_token(&BY_PREFIX, prefix))
    } else {
        None
    }
}

#[inline(always)]
fn matches(context: &XdpContext, protocol: u8, ip_header: usize) -> Option<bool> {
    let has_ports = protocol == IpProto::Udp as u8 || protocol == IpProto::Tcp as u8;
    Some(has_ports && PORTS.contains(&u16::from_be(load(context, EthHdr::LEN + ip_header + 2)?)))
}

#[inline(always)]
fn take_token<K>(buckets: &LruHashMap<K, Bucket>, source: K) -> bool {
    // SAFETY: the helper has no preconditions.
    let now = unsafe { bpf_ktime_get_ns() };
    let Some(bucket) = buckets.get_ptr_mut(&source) else {
        let bucket = Bucket { tokens: BURST - TOKEN, refilled_at: now };
        let _ = buckets.insert(&source, &bucket, BPF_ANY.into());
        return true;
    };
    // SAFETY: a value of an LRU map stays allocated. A race with another CPU only miscounts.
    let bucket = unsafe { &mut *bucket };
    let tokens = (bucket.tokens + now.saturating_sub(bucket.refilled_at)).min(BURST);
    let admitted = tokens >= TOKEN;
    *bucket = Bucket { tokens: if admitted { tokens - TOKEN } else { tokens }, refilled_at: now };
    admitted
}

#[inline(always)]
fn load<T>(context: &XdpContext, offset: usize) -> Option<T> {
    // SAFETY: `at` has checked the bounds, and the verifier refuses an alignment that the CPU would.
    at::<T>(context, offset).map(|field| unsafe { field.read_volatile() })
}

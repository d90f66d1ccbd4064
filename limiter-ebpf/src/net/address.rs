//! Addresses of both families in one form.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Family(u32);

impl Family {
    pub const V4: Self = Self(0);
    pub const V6: Self = Self(1);
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        Self(address.is_ipv6().into())
    }

    #[inline(always)]
    pub fn numbered(index: u32) -> Self {
        Self(index & 1)
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 & 1) as usize
    }
}

/// The kind of a source address, which decides the prefix length that counts as one source.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct SourceKind(pub(crate) u8);

/// A value for each [`SourceKind`]. The fourth is unused, and lets a mask bound the index.
pub type ByKind<T> = [T; 4];

impl SourceKind {
    pub const V4: Self = Self(0);
    pub const V6: Self = Self(1);
    /// IPv6 addresses whose /64 is shared by hosts that have nothing to do with each other: NAT64, Teredo and
    /// link-local ones. The last 32 bits of the first two are an IPv4 address.
    pub const V6_SHARED: Self = Self(2);
    pub const ALL: [Self; 3] = [Self::V4, Self::V6, Self::V6_SHARED];

    #[inline(always)]
    pub fn of(family: Family, address: Address) -> Self {
        const NAT64: u64 = 0x0064_ff9b;
        const TEREDO: u64 = 0x2001_0000;
        match address.high >> 32 {
            _ if family == Family::V4 => Self::V4,
            0 | NAT64 | TEREDO => Self::V6_SHARED,
            _ if address.is_link_local_v6() => Self::V6_SHARED,
            _ => Self::V6,
        }
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 & 3) as usize
    }

    pub fn family(self) -> Family {
        if self == Self::V4 { Family::V4 } else { Family::V6 }
    }

    /// Gives its prefix length, from a rule's for IPv4 and IPv6.
    pub fn length(self, [v4, v6]: [u8; 2]) -> u8 {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
            _ => v6.max(96 + v4),
        }
    }
}

/// An address, aligned to the top: IPv4 fills the upper half of `high`. A prefix is then the same mask in both
/// families.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Address {
    pub high: u64,
    pub low: u64,
}

impl Address {
    #[inline(always)]
    pub fn v4(octets: &[u8; 4]) -> Self {
        Self { high: u64::from(u32::from_be_bytes(*octets)) << 32, low: 0 }
    }

    #[inline(always)]
    pub fn v6(octets: &[u8; 16]) -> Self {
        let [high, low] = bytemuck::cast_ref::<_, [[u8; 8]; 2]>(octets);
        Self { high: u64::from_be_bytes(*high), low: u64::from_be_bytes(*low) }
    }

    /// Says whether an IPv6 address lies between Teredo's and the link-local ones, as nearly all do. One comparison
    /// then shows that it is of [`SourceKind::V6`].
    #[inline(always)]
    pub fn is_ordinary_v6(self) -> bool {
        (0x2001_0001..0xfe80_0000).contains(&((self.high >> 32) as u32))
    }

    #[inline(always)]
    pub fn is_link_local_v6(self) -> bool {
        self.high >> 54 == 0xfe80 >> 6
    }

    #[inline(always)]
    pub fn is_v4_mapped(self) -> bool {
        self.high == 0 && self.low >> 32 == 0xffff
    }

    pub fn from_bits(bits: u128) -> Self {
        Self { high: (bits >> 64) as u64, low: bits as u64 }
    }

    pub fn bits(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    pub fn ip(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => Ipv4Addr::from_bits((self.high >> 32) as u32).into(),
            _ => Ipv6Addr::from_bits(self.bits()).into(),
        }
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::v4(&v4.octets()),
            IpAddr::V6(v6) => Self::v6(&v6.octets()),
        }
    }
}

//! The keyed hash that turns addresses into the keys of a table.

use bytemuck::{Pod, Zeroable};

use crate::net::address::{Address, ByKind, Family, SourceKind};

/// The bits of an address that count. All zeroes counts none, and so joins both families.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Prefix {
    mask: Address,
    /// The salt keeps equal bits apart when their family or length differs.
    ///
    /// ```text
    ///  63     9     8     7      0
    /// | secret | family | length |
    /// ```
    salt: u64,
}

impl Prefix {
    const TAG: u64 = 0x1ff;

    /// Makes one that is yet to be [`Self::keyed`].
    pub fn new(family: Family, length: u8) -> Self {
        let mask = Address::from_bits(!u128::MAX.checked_shr(length.into()).unwrap_or(0));
        Self { mask, salt: (family.index() as u64) << 8 | u64::from(length) }
    }

    /// Makes its salt secret, or anyone could work out the IPv6 network that has the digest of an IPv4 address.
    #[must_use]
    pub fn keyed(self, secret: &Secret) -> Self {
        let tag = self.salt & Self::TAG;
        Self { salt: secret.hash(secret.chain(tag, 0)) & !Self::TAG | tag, ..self }
    }

    /// Gives it the salt that all hosts agree on.
    #[inline(always)]
    #[must_use]
    pub fn public(self) -> Self {
        Self { salt: (self.salt & Self::TAG).wrapping_mul(GOLDEN), ..self }
    }

    /// Makes one for each kind of source, from a rule's lengths for IPv4 and IPv6.
    pub fn of_sources(lengths: [u8; 2]) -> ByKind<Self> {
        let [v4, v6, shared] = SourceKind::ALL.map(|kind| Self::new(kind.family(), kind.length(lengths)));
        [v4, v6, shared, Self::default()]
    }

    #[inline(always)]
    pub fn digest(&self, address: Address, secret: &Secret) -> u64 {
        let upper = address.high & self.mask.high ^ self.salt;
        match self.mask.low {
            0 => upper,
            mask => secret.chain(upper, address.low & mask),
        }
    }
}

/// 2^64 divided by the golden ratio.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// The key of a hash, so that a sender cannot aim at a set or at another source's slot.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Secret {
    whitener: u64,
    multiplier: u64,
}

impl Default for Secret {
    fn default() -> Self {
        Self::PUBLIC
    }
}

impl Secret {
    /// This key is for digests that all hosts must agree on, and that place nothing in a table.
    pub const PUBLIC: Self = Self::new([0, GOLDEN]);

    pub const fn new([whitener, multiplier]: [u64; 2]) -> Self {
        Self { whitener, multiplier: multiplier | 1 }
    }

    /// The hash is a bijection, so two sources that fit in 64 bits never share a hash.
    #[inline(always)]
    pub fn hash(&self, digest: u64) -> u64 {
        let mixed = (digest ^ self.whitener).wrapping_mul(self.multiplier);
        (mixed ^ mixed >> 32).wrapping_mul(GOLDEN)
    }

    /// Gives a hash whose lower half is as good as its upper.
    #[inline(always)]
    pub fn mix(&self, digest: u64) -> u64 {
        self.chain(digest, 0)
    }

    /// Gives that of a source: an IPv4 address, or an IPv6 /64 where strangers do not share that.
    #[inline(always)]
    pub fn source(&self, kind: SourceKind, address: Address) -> u64 {
        self.mix(
            address.high ^ self.spread(if kind == SourceKind::V6_SHARED { address.low } else { kind.index() as u64 }),
        )
    }

    /// Spreads a small number over a word, in a way that no sender can cancel with the bits of an address.
    #[inline(always)]
    pub fn spread(&self, number: u64) -> u64 {
        number.wrapping_mul(self.multiplier)
    }

    /// Folds one more word into a digest.
    #[inline(always)]
    pub fn chain(&self, digest: u64, word: u64) -> u64 {
        let hash = self.hash(digest);
        hash ^ hash >> 32 ^ word
    }
}

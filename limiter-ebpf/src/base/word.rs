//! The unit of state that CPUs share.

use core::sync::atomic::AtomicU64;
#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

/// A 64-bit atomic.
///
/// `get` and `set` are relaxed: on arm64 another CPU may see two of them in either order. `add`, and a `replace` that
/// succeeds, are full barriers. So where order matters, the writer publishes with one of those, and the reader reaches
/// the other words through [`after`].
#[repr(transparent)]
#[derive(Debug, Default)]
pub struct Word(AtomicU64);

impl Word {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        #[cfg(target_arch = "bpf")]
        // SAFETY: the pointer comes from a live atomic, and BPF loads an aligned word in one piece.
        return unsafe { self.0.as_ptr().read_volatile() };
        #[cfg(not(target_arch = "bpf"))]
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        #[cfg(target_arch = "bpf")]
        // SAFETY: the pointer comes from a live atomic, and BPF stores an aligned word in one piece.
        return unsafe { self.0.as_ptr().write_volatile(value) };
        #[cfg(not(target_arch = "bpf"))]
        self.0.store(value, Relaxed);
    }

    /// Stores `new` if the word still holds `old`, and says whether it did.
    #[inline(always)]
    pub fn compare_exchange(&self, old: u64, new: u64) -> bool {
        #[cfg(target_arch = "bpf")]
        {
            use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
            // SAFETY: the pointer comes from a live atomic.
            unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(self.0.as_ptr(), old, new).1 }
        }
        #[cfg(not(target_arch = "bpf"))]
        self.0.compare_exchange(old, new, SeqCst, Relaxed).is_ok()
    }

    /// Adds, wrapping, and returns what the word held before.
    #[inline(always)]
    pub fn add(&self, amount: u64) -> u64 {
        #[cfg(target_arch = "bpf")]
        {
            use core::intrinsics::{AtomicOrdering::SeqCst, atomic_xadd};
            // SAFETY: the pointer comes from a live atomic.
            unsafe { atomic_xadd::<_, _, { SeqCst }>(self.0.as_ptr(), amount) }
        }
        #[cfg(not(target_arch = "bpf"))]
        self.0.fetch_add(amount, SeqCst)
    }
}

/// One cache line of the arena, the memory that holds every rule's state.
#[repr(C)]
#[derive(Debug, Default)]
pub struct CacheLine(pub [Word; CacheLine::WORDS as usize]);

impl CacheLine {
    pub const WORDS: u32 = 8;
}

/// Zero. A load whose address has this added to it comes after the load that gave `loaded`.
///
/// BPF has no load-acquire before Linux 6.15. But arm64 keeps two loads in order if the address of the second is
/// computed from the first, whatever the result.
#[inline(always)]
pub fn zero_after(loaded: u64) -> usize {
    #[cfg(target_arch = "bpf")]
    {
        let mut zero = loaded as usize;
        // SAFETY: it only clears the register.
        unsafe { core::arch::asm!("{0} &= 0", inout(reg) zero, options(pure, nomem, nostack)) };
        zero
    }
    #[cfg(not(target_arch = "bpf"))]
    {
        _ = loaded;
        core::sync::atomic::fence(Acquire);
        0
    }
}

/// `place`, to be read after the load that gave `loaded`.
#[inline(always)]
pub fn after<T>(loaded: u64, place: &T) -> &T {
    // SAFETY: the address is unchanged.
    unsafe { &*core::ptr::from_ref(place).byte_add(zero_after(loaded)) }
}

/// All ones if `a < b`, else zero, for values below 2^63.
///
/// BPF has no conditional move. Where the outcome is a coin toss, arithmetic is cheaper than a branch, and it leaves
/// the verifier one path to follow.
#[inline(always)]
pub fn below(a: u64, b: u64) -> u64 {
    opaque((opaque(a.wrapping_sub(b)) as i64 >> 63) as u64)
}

/// The lesser of two values below 2^63, without a branch.
#[inline(always)]
pub fn least(a: u64, b: u64) -> u64 {
    b.wrapping_add(a.wrapping_sub(b) & below(a, b))
}

/// Hides a value from the optimiser, which would turn masks back into branches.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    #[cfg(target_arch = "bpf")]
    let value = {
        let mut value = value;
        // An empty template would give two lines of BTF one address, which the kernel refuses. The JIT drops the move.
        // SAFETY: it changes nothing.
        unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(pure, nomem, nostack)) };
        value
    };
    value
}

/// Hides a value from the verifier. It tracks the range of each value along every path, and can merge two paths only
/// where those ranges agree.
#[inline(always)]
pub fn blur(value: u64) -> u64 {
    #[cfg(target_arch = "bpf")]
    let value = {
        // SAFETY: the helper takes nothing. The verifier turns it into a load, and knows nothing of the result.
        let unknown = unsafe { aya_ebpf::helpers::generated::bpf_jiffies64() };
        opaque(value ^ unknown) ^ unknown
    };
    value
}

/// Counts a loop in 64 bits. Linux 6.1 forgets a narrower counter that is spilled, and takes the loop to be endless.
#[inline(always)]
pub fn turns(first: u32, end: u32) -> core::ops::Range<u64> {
    first.into()..opaque(end.into())
}

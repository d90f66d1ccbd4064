//! The atomic words that CPUs share with each other and with the daemon.

use core::sync::atomic::AtomicU64;
#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

/// A 64-bit atomic.
///
/// `get` and `set` are relaxed: on arm64 another CPU may see two of them in either order. `add`, and a
/// `compare_exchange` that succeeds, are full barriers. So where order matters, the writer publishes with one of those,
/// and the reader reaches the other words through [`after`].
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
            let (found, _) = unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(self.0.as_ptr(), old, new) };
            // The flag that comes with it would take a second branch.
            super::verifier::opaque(found) == old
        }
        #[cfg(not(target_arch = "bpf"))]
        self.0.compare_exchange(old, new, SeqCst, Relaxed).is_ok()
    }

    /// Sets these bits.
    #[inline(always)]
    pub fn or(&self, bits: u64) {
        #[cfg(target_arch = "bpf")]
        {
            use core::intrinsics::{AtomicOrdering::SeqCst, atomic_or};
            // SAFETY: the pointer comes from a live atomic.
            unsafe { atomic_or::<_, _, { SeqCst }>(self.0.as_ptr(), bits) };
        }
        #[cfg(not(target_arch = "bpf"))]
        self.0.fetch_or(bits, SeqCst);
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

/// A type that can be laid over shared memory.
///
/// # Safety
///
/// The type is `repr(C)` and made of [`Word`]s alone.
pub unsafe trait AtomicWords {}
// SAFETY: it is one word.
unsafe impl AtomicWords for Word {}
// SAFETY: it is an array of words.
unsafe impl AtomicWords for CacheLine {}

/// One cache line of the state, the memory that holds what every rule has counted.
#[repr(C)]
#[derive(Clone, Debug, Default)]
pub struct CacheLine(pub [Word; CacheLine::WORDS as usize]);

impl CacheLine {
    pub const WORDS: u32 = 8;

    /// Views the first words of the line as a `T`.
    #[inline(always)]
    pub fn view<T: AtomicWords>(&self) -> &T {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        // SAFETY: both types are words alone, and the line has enough of them.
        unsafe { &*core::ptr::from_ref(self).cast() }
    }
}

/// A clone is a snapshot, which is not atomic as a whole.
impl Clone for Word {
    fn clone(&self) -> Self {
        Self(AtomicU64::new(self.get()))
    }
}

/// Gives zero. A load whose address has this added to it comes after the load that gave `loaded`.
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

/// Gives `place`, to be read after the load that gave `loaded`.
#[inline(always)]
pub fn after<T>(loaded: u64, place: &T) -> &T {
    // SAFETY: the address is unchanged.
    unsafe { &*core::ptr::from_ref(place).byte_add(zero_after(loaded)) }
}

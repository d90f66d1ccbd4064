//! The workarounds for the BPF verifier and for the compiler's BPF back end. On the host they do nothing special.
//!
//! The verifier follows every path through a program, and gives up after a million instructions. It can merge two
//! paths only where it knows the same about each value. So most of these take a branch away, or hide what it knows.

use super::hints::Hint;

/// Hides a value from the compiler, which would turn masks back into branches and drop the bounds that it can prove.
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

/// Has a value worked out here and now. The compiler would put that off, and keep its inputs on the stack meanwhile.
#[inline(always)]
pub fn in_order(value: u64) -> u64 {
    #[cfg(target_arch = "bpf")]
    let value = {
        let mut value = value;
        // SAFETY: it changes nothing.
        unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
        value
    };
    value
}

/// Marks a branch that is hardly ever taken. The compiler would otherwise load its constants ahead of the test.
#[inline(always)]
pub fn rare() {
    core::hint::cold_path();
    Hint::Rare.give(0);
}

/// Gives the same reference, through which the compiler reads the fields anew.
///
/// It would otherwise keep each field that it has read on the stack, which is scarce and no faster than the original.
#[inline(always)]
pub fn reloaded<T>(reference: &T) -> &T {
    let address = in_order(core::ptr::from_ref(reference) as u64);
    // SAFETY: the address is unchanged.
    unsafe {
        core::hint::assert_unchecked(address != 0);
        &*(address as *const T)
    }
}

/// Hides a value from the verifier, so that paths which gave it different values can merge.
#[inline(always)]
pub fn untracked(value: u64) -> u64 {
    #[cfg(target_arch = "bpf")]
    let value = {
        // SAFETY: the helper takes nothing. The verifier turns it into a load, and knows nothing of the result.
        let unknown = unsafe { aya_ebpf::helpers::generated::bpf_jiffies64() };
        opaque(value ^ unknown) ^ unknown
    };
    value
}

/// Does what [`untracked`] does, without a helper. `unknown` has been read from a map, and is below 2^31.
#[inline(always)]
pub fn untracked_by(value: u32, unknown: u32) -> u32 {
    let hidden = u64::from(value ^ (opaque(unknown.into()) as i32 >> 31) as u32);
    #[cfg(target_arch = "bpf")]
    let hidden = {
        let mut hidden = hidden;
        // The specialiser knows `unknown`. This tells it to hide the value in its own way.
        // SAFETY: it changes nothing.
        unsafe { core::arch::asm!("{0} |= 0", inout(reg) hidden, options(pure, nomem, nostack)) };
        hidden
    };
    hidden as u32
}

/// Shows the verifier a bound on an offset into a frame. No header starts anywhere near that far in.
#[inline(always)]
pub fn bounded_offset(offset: usize) -> usize {
    bounded_index(offset, 1 << 15)
}

/// Shows the verifier that an index is below `count`, a power of two. Linux 6.1 forgets the bounds of a 32-bit value
/// that is spilled to the stack.
#[inline(always)]
pub fn bounded_index(index: usize, count: usize) -> usize {
    opaque(index as u64) as usize % count
}

/// Counts a loop in 64 bits. Linux 6.1 forgets a narrower counter that is spilled, and takes the loop to be endless.
#[inline(always)]
pub fn counter(first: u32, end: u32) -> core::ops::Range<u64> {
    first.into()..opaque(end.into())
}

/// Gives all ones if `a < b`, and otherwise zero, for values below 2^63.
///
/// BPF has no conditional move. Where the outcome is unpredictable, arithmetic is cheaper than a branch, and it leaves
/// the verifier one path to follow.
#[inline(always)]
pub fn less_mask(a: u64, b: u64) -> u64 {
    opaque((opaque(a.wrapping_sub(b)) as i64 >> 63) as u64)
}

/// Gives the lesser of two values that are less than 2^63 apart, without a branch.
#[inline(always)]
pub fn branchless_min(a: u64, b: u64) -> u64 {
    b.wrapping_add(a.wrapping_sub(b) & less_mask(a, b))
}

/// Gives all zeroes. For plain ones the compiler would call `memset`, which on BPF writes a byte at a time.
#[inline(always)]
pub fn zeroes<const WORDS: usize>() -> [u64; WORDS] {
    [opaque(0); WORDS]
}

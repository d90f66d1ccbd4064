//! Keeps the daemon small after a large change, where glibc's allocator would keep what has been freed.

/// Has each large block go back to the system when it is freed, which lowers the peak while a list is rebuilt, and has
/// all threads share one heap. It must be called before any thread starts.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: they take no pointer, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives back what compiling a policy or reading a list has freed.
pub fn release() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and leaves every live allocation alone.
    unsafe {
        libc::malloc_trim(0);
    }
}

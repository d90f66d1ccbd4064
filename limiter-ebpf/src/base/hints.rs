//! What the packet path tells the daemon's specialiser. Anywhere else a hint changes nothing.
//!
//! A hint is an exclusive or whose result nothing reads, with a constant that says which hint it is.

/// Every hint's constant has this in its upper half.
pub const MARK: i32 = 0x1ee7 << 16;

#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub enum Hint {
    /// The code that follows is compiled once for each value of these three that is a constant.
    Family = MARK,
    Step,
    Rule,
    /// This branch is hardly ever taken.
    Rare,
    /// The value must be worked out, though nothing uses it.
    Keep,
}

impl Hint {
    /// The number of those that choose a copy of the code, which come first.
    pub const COPIES: usize = 3;
    /// With this value, the copies for all other values meet again.
    pub const ANY: u64 = u64::MAX;

    #[inline(always)]
    pub fn give(self, value: u64) {
        #[cfg(target_arch = "bpf")]
        {
            macro_rules! emit {
                ($($hint:ident),*) => {
                    match self {
                        // SAFETY: it changes only a register that it is given for that.
                        $(Self::$hint => unsafe {
                            core::arch::asm!(
                                "{0} ^= {1}", inout(reg) value => _, const Self::$hint as i32, options(nomem, nostack)
                            )
                        }),*
                    }
                };
            }
            emit!(Family, Step, Rule, Rare, Keep);
        }
        #[cfg(not(target_arch = "bpf"))]
        let _ = (self, value);
    }
}

//! The encoding of BPF instructions (RFC 9669).

use strum::FromRepr;

pub type Register = u8;
/// The registers below this one are free to use. A call takes its arguments from 1 on, and keeps only those from 6.
pub const FRAME_POINTER: Register = 10;
pub const FIRST_PRESERVED: Register = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Instruction {
    pub opcode: u8,
    pub destination: Register,
    pub source: Register,
    pub offset: i16,
    pub immediate: i32,
}

// The lowest three bits of an opcode are its class.
pub const LOAD: u8 = 1;
pub const STORE_IMMEDIATE: u8 = 2;
pub const STORE: u8 = 3;
pub const ALU32: u8 = 4;
pub const JUMP: u8 = 5;
pub const JUMP32: u8 = 6;
pub const ALU64: u8 = 7;

/// This bit of an ALU or jump opcode takes the operand from the source register.
pub const FROM_REGISTER: u8 = 8;
pub const MEMORY: u8 = 0x60;
pub const ATOMIC: u8 = 0xc0;
pub const NEGATE: u8 = 0x80;
pub const MOVE: u8 = 0xb0;
pub const BYTE_SWAP: u8 = 0xd0;

/// This one is two instructions long. Its source register says what it loads.
pub const LOAD_WIDE: u8 = 0x18;
pub const OF_MAP: Register = 1;
pub const OF_MAP_VALUE: Register = 2;
pub const OF_FUNCTION: Register = 4;
pub const GOTO: u8 = JUMP;
pub const CALL: u8 = 0x80 | JUMP;
/// The source register of a call to a function of the program, and not to a helper.
pub const LOCAL: Register = 1;
pub const EXIT: u8 = 0x90 | JUMP;

/// In the immediate of an atomic operation, these have the old value returned.
pub const FETCH: i32 = 1;
pub const COMPARE_EXCHANGE: i32 = 0xf0 | FETCH;

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromRepr)]
pub enum Arithmetic {
    Add = 0x00,
    Subtract = 0x10,
    Multiply = 0x20,
    Divide = 0x30,
    Or = 0x40,
    And = 0x50,
    ShiftLeft = 0x60,
    ShiftRight = 0x70,
    Remainder = 0x90,
    Xor = 0xa0,
    ShiftRightSigned = 0xc0,
}

impl Arithmetic {
    pub fn is_commutative(self) -> bool {
        matches!(self, Self::Add | Self::Multiply | Self::Or | Self::And | Self::Xor)
    }
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromRepr)]
pub enum Comparison {
    Equal = 0x10,
    Greater = 0x20,
    AtLeast = 0x30,
    Unequal = 0x50,
    SignedGreater = 0x60,
    SignedAtLeast = 0x70,
    Less = 0xa0,
    AtMost = 0xb0,
    SignedLess = 0xc0,
    SignedAtMost = 0xd0,
}

impl Comparison {
    /// Gives the one that holds where this does not, and the one that holds with the operands swapped.
    fn relatives(self) -> [Self; 2] {
        match self {
            Self::Equal => [Self::Unequal, self],
            Self::Unequal => [Self::Equal, self],
            Self::Greater => [Self::AtMost, Self::Less],
            Self::AtLeast => [Self::Less, Self::AtMost],
            Self::Less => [Self::AtLeast, Self::Greater],
            Self::AtMost => [Self::Greater, Self::AtLeast],
            Self::SignedGreater => [Self::SignedAtMost, Self::SignedLess],
            Self::SignedAtLeast => [Self::SignedLess, Self::SignedAtMost],
            Self::SignedLess => [Self::SignedAtLeast, Self::SignedGreater],
            Self::SignedAtMost => [Self::SignedGreater, Self::SignedAtLeast],
        }
    }

    pub fn negated(self) -> Self {
        self.relatives()[0]
    }

    pub fn swapped(self) -> Self {
        self.relatives()[1]
    }
}

/// The numbers are the size bits of a load or a store. Arithmetic has only the last two.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromRepr)]
pub enum Width {
    Bits8 = 0x10,
    Bits16 = 0x08,
    Bits32 = 0x00,
    Bits64 = 0x18,
}

impl Width {
    pub fn bits(self) -> u32 {
        [32, 16, 8, 64][self as usize >> 3]
    }

    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    pub fn signed(self, number: u64) -> i64 {
        (number as i64) << (64 - self.bits()) >> (64 - self.bits())
    }

    /// Gives the immediate that stands for a number, if there is one.
    pub fn immediate(self, number: u64) -> Option<i32> {
        self.signed(number).try_into().ok()
    }

    pub fn alu(self) -> u8 {
        if self == Self::Bits64 { ALU64 } else { ALU32 }
    }

    pub fn jump(self) -> u8 {
        if self == Self::Bits64 { JUMP } else { JUMP32 }
    }
}

impl Instruction {
    pub fn new(opcode: u8, destination: Register, source: Register) -> Self {
        Self { opcode, destination, source, ..Self::default() }
    }

    pub fn class(self) -> u8 {
        self.opcode & 7
    }

    /// Gives the operation of an ALU or jump instruction.
    pub fn code(self) -> u8 {
        self.opcode & 0xf0
    }

    pub fn width(self) -> Width {
        match self.class() {
            ALU32 | JUMP32 => Width::Bits32,
            ALU64 | JUMP => Width::Bits64,
            _ => Width::from_repr(self.opcode & 0x18).expect("two bits have four values"),
        }
    }

    /// Says whether it is a jump within its function.
    pub fn is_jump(self) -> bool {
        matches!(self.class(), JUMP | JUMP32) && self.opcode != CALL && self.opcode != EXIT
    }

    /// Says whether its immediate stands for a function.
    pub fn names_function(self) -> bool {
        matches!((self.opcode, self.source), (CALL, LOCAL) | (LOAD_WIDE, OF_FUNCTION))
    }
}

impl From<u64> for Instruction {
    fn from(word: u64) -> Self {
        let [opcode, registers, ..] = word.to_le_bytes();
        let (offset, immediate) = ((word >> 16) as i16, (word >> 32) as i32);
        Self { opcode, destination: registers & 15, source: registers >> 4, offset, immediate }
    }
}

impl From<Instruction> for u64 {
    fn from(Instruction { opcode, destination, source, offset, immediate }: Instruction) -> Self {
        let start = u16::from_le_bytes([opcode, source << 4 | destination]);
        u64::from(immediate as u32) << 32 | u64::from(offset as u16) << 16 | u64::from(start)
    }
}

//! The code that is left of the template: blocks with no loop, in which each value is assigned once.

use aya_obj::generated::bpf_func_id;
use smallvec::SmallVec;

use super::instruction::{Arithmetic, Comparison, Instruction, Width};

/// A number or a pointer that is known only when the program runs. The first five are the parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub usize);

pub const MAX_PARAMETERS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Value(Value),
    Number(u64),
    /// The map with this descriptor.
    Map(i32),
    /// An offset in some memory.
    Address(Memory, i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    Stack,
    /// The value of the map with this descriptor.
    Map(i32),
}

impl Operand {
    pub fn value(self) -> Option<Value> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }

    pub fn is_parameter(self) -> bool {
        self.value().is_some_and(|Value(value)| value < MAX_PARAMETERS)
    }

    pub fn number(self) -> Option<u64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Arithmetic(Arithmetic, Width),
    /// This clears the upper half.
    Truncate,
    /// An instruction that changes one register, by its opcode and its immediate. It is kept as it is.
    Unary(u8, i32),
    /// The first operand is an address, to which the offset is added. The next is what to store.
    Load(Width, i16),
    Store(Width, i16),
    /// It has its immediate too. A compare-and-swap has the value that it expects as its third operand.
    Atomic(Width, i16, i32),
    Call(Callee),
    /// It only keeps its operand from being removed.
    Keep,
    /// It gives its first operand, which has only the bits of its second. See [`super::conceal`].
    Conceal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Callee {
    Helper(i32),
    Function(i32),
}

impl Callee {
    pub const JIFFIES: Self = Self::Helper(bpf_func_id::BPF_FUNC_jiffies64 as i32);
    pub const LOOKUP: Self = Self::Helper(bpf_func_id::BPF_FUNC_map_lookup_elem as i32);
}

pub type Operands = SmallVec<Operand, 2>;

#[derive(Clone, Debug)]
pub struct Statement {
    pub result: Value,
    pub operation: Operation,
    pub operands: Operands,
    /// It stays even if nothing uses its result.
    pub has_effect: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Condition {
    pub comparison: Comparison,
    pub width: Width,
    pub operands: [Operand; 2],
}

#[derive(Clone, Debug)]
pub enum Terminator {
    /// It has an argument for each parameter of its target.
    Jump(usize, Vec<Operand>),
    /// It goes to the first block if the condition holds, and else to the second. Nothing else leads to those.
    Branch(Condition, [usize; 2]),
    Exit(Operand),
}

impl Terminator {
    pub fn operands(&self) -> &[Operand] {
        match self {
            Self::Jump(_, arguments) => arguments,
            Self::Branch(condition, _) => &condition.operands,
            Self::Exit(result) => std::slice::from_ref(result),
        }
    }

    pub fn successors(&self) -> &[usize] {
        match self {
            Self::Jump(target, _) => std::slice::from_ref(target),
            Self::Branch(_, targets) => targets,
            Self::Exit(_) => &[],
        }
    }
}

#[derive(Clone, Debug)]
pub struct Block {
    pub predecessors: Vec<usize>,
    /// These take the values in which its predecessors differ.
    pub parameters: Vec<Value>,
    pub statements: Vec<Statement>,
    pub terminator: Terminator,
    /// The template says that it hardly ever runs.
    pub is_rare: bool,
}

/// Each block comes after all that lead to it.
#[derive(Debug, Default)]
pub struct Graph {
    pub blocks: Vec<Block>,
    /// The kind of each value.
    pub kinds: Vec<Kind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Number,
    /// It may be a pointer.
    Pointer,
}

impl Graph {
    pub fn add_value(&mut self, kind: Kind) -> Value {
        self.kinds.push(kind);
        Value(self.kinds.len() - 1)
    }

    pub fn kind(&self, operand: Operand) -> Kind {
        match operand {
            Operand::Value(Value(value)) => self.kinds[value],
            Operand::Number(_) => Kind::Number,
            Operand::Map(_) | Operand::Address(..) => Kind::Pointer,
        }
    }
}

impl From<Callee> for Instruction {
    fn from(callee: Callee) -> Self {
        use super::instruction::{CALL, LOCAL};
        match callee {
            Callee::Helper(immediate) => Self { immediate, ..Self::new(CALL, 0, 0) },
            Callee::Function(immediate) => Self { immediate, ..Self::new(CALL, 0, LOCAL) },
        }
    }
}

//! Builds the graph, and leaves out each operation whose result is known or has been worked out before.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::{
    graph::{
        Block, Callee, Condition, Graph, Kind, MAX_PARAMETERS, Operand, Operands, Operation, Statement, Terminator,
        Value,
    },
    instruction::{Arithmetic, Comparison, Width},
};

/// What is known of a value. It is never more than the verifier of Linux 6.1 works out, or a test that the verifier
/// needs would be removed.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    most: u64,
    /// The bits that may be set.
    pub bits: u64,
}

impl Bounds {
    pub const NONE: Self = Self::of_bits(u64::MAX);

    pub const fn of_bits(bits: u64) -> Self {
        Self { most: bits, bits }
    }

    fn new(most: u64, bits: u64) -> Self {
        Self { most: most.min(bits), bits: bits & u64::MAX.unbounded_shr(most.leading_zeros()) }
    }

    fn within(self, width: Width) -> Self {
        Self::new(self.most, self.bits & width.mask())
    }

    fn after(self, arithmetic: Arithmetic, width: Width, other: Self, constant: Option<u64>) -> Self {
        let (a, b, shift) = (self.within(width), other.within(width), constant.map(|by| by as u32 % width.bits()));
        let up_to = |most: Option<u64>| most.filter(|&most| most <= width.mask()).unwrap_or(width.mask());
        match (arithmetic, shift) {
            (Arithmetic::Add, _) if a.bits & b.bits == 0 => Self::new(a.most + b.most, a.bits | b.bits),
            (Arithmetic::Add, _) => Self::new(up_to(a.most.checked_add(b.most)), u64::MAX),
            (Arithmetic::And, _) => Self::new(a.most.min(b.most), a.bits & b.bits),
            // That verifier follows the others only if their second operand is a constant.
            (_, None) if arithmetic != Arithmetic::Subtract => Self::NONE,
            (Arithmetic::Multiply, _) if (a.most | b.most) >> (width.bits() / 2) == 0 => {
                Self::new(a.most * b.most, u64::MAX)
            }
            (Arithmetic::Or | Arithmetic::Xor, _) => Self::of_bits(a.bits | b.bits),
            (Arithmetic::ShiftLeft, Some(by)) => Self::new(up_to(a.most.checked_mul(1 << by)), a.bits << by),
            (Arithmetic::ShiftRight, Some(by)) => Self::new(a.most >> by, a.bits >> by),
            _ => Self::NONE.within(width),
        }
    }
}

/// What some blocks have found, which holds in every block that they dominate.
struct Scoped<K, V>(FxHashMap<K, Vec<(usize, V)>>);

impl<K: Hash + Eq, V: Copy> Scoped<K, V> {
    fn get(&self, key: &K, mut block: usize, dominators: &[usize]) -> Option<V> {
        self.0.get(key)?.iter().rev().find_map(|&(origin, found)| {
            while block > origin {
                block = dominators[block];
            }
            (block == origin).then_some(found)
        })
    }
}

/// The 64-bit arithmetic that has made a value.
type Origin = (Arithmetic, [Operand; 2]);

pub struct Builder {
    pub graph: Graph,
    /// The immediate dominator of each block.
    dominators: Vec<usize>,
    /// What is known of each value.
    values: Vec<(Bounds, Option<Origin>)>,
    results: Scoped<(Operation, Operands), Value>,
    outcomes: Scoped<Condition, bool>,
    /// The results that the latest block has added.
    latest: Vec<(Operation, Operands)>,
}

impl Builder {
    pub fn new() -> Self {
        let (results, outcomes) = (Scoped(FxHashMap::default()), Scoped(FxHashMap::default()));
        let (graph, dominators, values, latest) = Default::default();
        let mut builder = Self { graph, dominators, values, results, outcomes, latest };
        (0..MAX_PARAMETERS).for_each(|_| _ = builder.value(Kind::Pointer, Bounds::NONE));
        builder.start_block(Vec::new());
        builder
    }

    /// Statements go to the latest block.
    pub fn start_block(&mut self, predecessors: Vec<usize>) -> usize {
        let common = |mut a: usize, mut b: usize| {
            while a != b {
                (a, b) = (self.dominators[a.max(b)], a.min(b));
            }
            a
        };
        let dominator = predecessors.iter().copied().reduce(common).unwrap_or(0);
        self.dominators.push(dominator);
        self.latest.clear();
        let (parameters, statements, terminator) = (Vec::new(), Vec::new(), Terminator::Exit(Operand::Number(0)));
        self.graph.blocks.push(Block { predecessors, parameters, statements, terminator, is_rare: false });
        self.current()
    }

    /// Takes back the latest block, which nothing leads to yet.
    pub fn discard_block(&mut self) {
        self.latest.drain(..).for_each(|key| _ = self.results.0.get_mut(&key).and_then(Vec::pop));
        self.graph.blocks.pop();
        self.dominators.pop();
    }

    /// Has the predecessors of the latest block jump to it.
    pub fn connect(&mut self) {
        for from in self.block().predecessors.clone() {
            self.graph.blocks[from].terminator = Terminator::Jump(self.current(), Vec::new());
        }
    }

    pub fn current(&self) -> usize {
        self.graph.blocks.len() - 1
    }

    pub fn block(&mut self) -> &mut Block {
        self.graph.blocks.last_mut().expect("there is a first block")
    }

    fn value(&mut self, kind: Kind, bounds: Bounds) -> Value {
        self.values.push((bounds, None));
        self.graph.add_value(kind)
    }

    pub fn bounds(&self, operand: Operand) -> Bounds {
        match operand {
            Operand::Value(Value(number)) => self.values[number].0,
            Operand::Number(number) => Bounds::of_bits(number),
            _ => Bounds::NONE,
        }
    }

    /// Gives the operands of the 64-bit arithmetic of this kind that has made a value.
    pub fn made_by(&self, operand: Operand, kind: Arithmetic) -> Option<[Operand; 2]> {
        let (arithmetic, operands) = self.values[operand.value()?.0].1?;
        (arithmetic == kind).then_some(operands)
    }

    /// Adds a parameter to the block, with an argument from each of its predecessors.
    pub fn parameter(&mut self, arguments: impl Iterator<Item = Operand>) -> Operand {
        let (mut kind, mut bounds) = (Kind::Number, Bounds::of_bits(0));
        for (index, argument) in arguments.enumerate() {
            let (own, from) = (self.bounds(argument), self.block().predecessors[index]);
            bounds = Bounds { most: bounds.most.max(own.most), bits: bounds.bits | own.bits };
            kind = kind.max(self.graph.kind(argument));
            if let Terminator::Jump(_, arguments) = &mut self.graph.blocks[from].terminator {
                arguments.push(argument);
            }
        }
        let value = self.value(kind, bounds);
        self.block().parameters.push(value);
        Operand::Value(value)
    }

    /// Adds an operation whose result may differ each time.
    pub fn push(&mut self, operation: Operation, operands: Operands, bounds: Bounds, has_effect: bool) -> Value {
        let is_pointer = match operation {
            Operation::Arithmetic(Arithmetic::Add, _) => {
                operands.iter().any(|&it| self.graph.kind(it) == Kind::Pointer)
            }
            Operation::Load(..) => operands[0].is_parameter(),
            Operation::Call(callee) => callee == Callee::LOOKUP,
            _ => false,
        };
        // A load from the context gives a pointer, though it has 32 bits.
        let result =
            if is_pointer { self.value(Kind::Pointer, Bounds::NONE) } else { self.value(Kind::Number, bounds) };
        self.block().statements.push(Statement { result, operation, operands, has_effect });
        result
    }

    /// Gives the result of an operation that depends only on `key`. `make` adds it, if no earlier one can stand for it.
    pub fn once(&mut self, key: (Operation, Operands), make: impl FnOnce(&mut Self) -> Value) -> Operand {
        let block = self.current();
        Operand::Value(self.results.get(&key, block, &self.dominators).unwrap_or_else(|| {
            let value = make(self);
            self.latest.push(key.clone());
            self.results.0.entry(key).or_default().push((block, value));
            value
        }))
    }

    pub fn pure(&mut self, operation: Operation, operands: &[Operand], bounds: Bounds) -> Operand {
        self.once((operation, operands.into()), |builder| builder.push(operation, operands.into(), bounds, false))
    }

    pub fn truncate(&mut self, operand: Operand, width: Width) -> Operand {
        match (operand, self.bounds(operand)) {
            (Operand::Number(number), _) => Operand::Number(number & width.mask()),
            (_, bounds) if bounds.most <= width.mask() => operand,
            (_, bounds) => self.pure(Operation::Truncate, &[operand], bounds.within(width)),
        }
    }

    pub fn swap_bytes(&mut self, operand: Operand, opcode: u8, bits: i32) -> Operand {
        if let Operand::Number(number) = operand {
            return Operand::Number(number.swap_bytes() >> (64 - bits));
        }
        // The verifier knows nothing of the result, but no index is made of a whole word in this way.
        let bounds = if bits == 64 { Bounds::of_bits(self.bounds(operand).bits.swap_bytes()) } else { Bounds::NONE };
        self.pure(Operation::Unary(opcode, bits), &[operand], bounds)
    }

    pub fn arithmetic(&mut self, arithmetic: Arithmetic, width: Width, a: Operand, b: Operand) -> Operand {
        use {Arithmetic::*, Operand::Number};
        let is_shift = matches!(arithmetic, ShiftLeft | ShiftRight | ShiftRightSigned);
        let constant =
            b.number().map(|number| number & if is_shift { (width.bits() - 1).into() } else { width.mask() });
        let b = constant.map_or(b, Number);
        let log = constant.filter(|number| number.is_power_of_two()).map(|number| Number(number.ilog2().into()));
        let bounds = self.bounds(a).after(arithmetic, width, self.bounds(b), constant);
        match (arithmetic, a, constant, log) {
            (_, Number(a), Some(b), _) => return Number(compute(arithmetic, width, a, b)),
            _ if arithmetic.is_commutative()
                && (a.number().is_some() || a.value().is_none() && b.value().is_some()) =>
            {
                return self.arithmetic(arithmetic, width, b, a);
            }
            (Add, Operand::Address(memory, offset), Some(b), _) => {
                return Operand::Address(memory, offset.wrapping_add(b as i32));
            }
            (Subtract, _, Some(b), _) => return self.arithmetic(Add, width, a, Number(b.wrapping_neg())),
            (Add | Or | Xor | ShiftLeft | ShiftRight | ShiftRightSigned, _, Some(0), _) => {
                return self.truncate(a, width);
            }
            (And, _, Some(mask), _) if self.bounds(a).within(width).bits & !mask == 0 => {
                return self.truncate(a, width);
            }
            (Or, _, None, _) if self.bounds(a).bits & self.bounds(b).bits & width.mask() == 0 => {
                return self.arithmetic(Add, width, a, b);
            }
            (Multiply, _, Some(0), _) => return b,
            (Multiply, _, _, Some(log)) => return self.arithmetic(ShiftLeft, width, a, log),
            (Divide, _, _, Some(log)) => return self.arithmetic(ShiftRight, width, a, log),
            (Remainder, _, Some(b), Some(_)) => return self.arithmetic(And, width, a, Number(b - 1)),
            (Xor | Subtract, ..) if a == b => return Number(0),
            _ if bounds.most == 0 => return Number(0),
            _ => {}
        }
        if let Some(simpler) = (width == Width::Bits64).then(|| self.combine(arithmetic, a, b)).flatten() {
            return simpler;
        }
        let result = self.pure(Operation::Arithmetic(arithmetic, width), &[a, b], bounds);
        result
            .value()
            .inspect(|value| self.values[value.0].1 = (width == Width::Bits64).then_some((arithmetic, [a, b])));
        result
    }

    /// Joins 64-bit arithmetic with that which has made its first operand.
    fn combine(&mut self, arithmetic: Arithmetic, a: Operand, b: Operand) -> Option<Operand> {
        use {Arithmetic::*, Operand::Number, Width::Bits64};
        let with_number = |kind| self.made_by(a, kind).and_then(|[inner, by]| Some((inner, by.number()?)));
        Some(match (arithmetic, b.number()) {
            // This is how the template hides a value from the verifier, which a constant has no need of.
            (Xor, None) => {
                let hidden = |[hiding, other]: [Operand; 2]| {
                    self.made_by(hiding, Xor).filter(|&[by, own]| by == other && own.number().is_some())
                };
                hidden([a, b]).or(hidden([b, a]))?[1]
            }
            (And, Some(mask)) if with_number(Or).is_some_and(|(_, set)| mask & !set == 0) => b,
            (Add | And | Xor, Some(b)) => {
                let (inner, first) = with_number(arithmetic)?;
                self.arithmetic(arithmetic, Bits64, inner, Number(compute(arithmetic, Bits64, first, b)))
            }
            (ShiftRight, Some(by)) => match (with_number(ShiftRight), with_number(ShiftLeft)) {
                (Some((inner, first)), _) if first + by < 64 => {
                    self.arithmetic(ShiftRight, Bits64, inner, Number(first + by))
                }
                (_, Some((inner, left))) if left <= by && left <= self.bounds(inner).most.leading_zeros().into() => {
                    self.arithmetic(ShiftRight, Bits64, inner, Number(by - left))
                }
                (_, Some((inner, 32))) if by == 32 => self.truncate(inner, Width::Bits32),
                _ => return None,
            },
            _ => return None,
        })
    }

    /// Says whether a condition holds, if that is known here. A number is its second operand.
    pub fn decide(&self, condition: Condition) -> Option<bool> {
        let Condition { comparison, width, operands: [a, b] } = condition;
        let (bounds, b) = (self.bounds(a).within(width), b.number().map(|number| number & width.mask()));
        let is_address = matches!(a, Operand::Address(..));
        let is_equal = |b| (b & !bounds.bits != 0 || b > bounds.most || b == 0 && is_address).then_some(false);
        let by_bounds = b.and_then(|b| match (comparison, a) {
            (_, Operand::Number(a)) => Some(holds(comparison, width, a, b)),
            (Comparison::Equal, _) => is_equal(b),
            (Comparison::Unequal, _) => is_equal(b).map(|is| !is),
            (Comparison::Less | Comparison::AtLeast | Comparison::Greater | Comparison::AtMost, _) => {
                let [lowest, highest] = [0, bounds.most].map(|a| holds(comparison, width, a, b));
                (lowest == highest).then_some(lowest)
            }
            _ => None,
        });
        by_bounds.or_else(|| self.outcomes.get(&condition, self.current(), &self.dominators))
    }

    /// Notes the outcome of the branch that leads to this block.
    pub fn assume(&mut self, condition: Condition, holds: bool) {
        let (block, negated) = (self.current(), Condition { comparison: condition.comparison.negated(), ..condition });
        self.outcomes.0.entry(condition).or_default().push((block, holds));
        self.outcomes.0.entry(negated).or_default().push((block, !holds));
    }
}

/// Does what the kernel does, also for a division by zero.
fn compute(arithmetic: Arithmetic, width: Width, a: u64, b: u64) -> u64 {
    let (a, b, by) = (a & width.mask(), b & width.mask(), b as u32 % width.bits());
    let result = match arithmetic {
        Arithmetic::Add => a.wrapping_add(b),
        Arithmetic::Subtract => a.wrapping_sub(b),
        Arithmetic::Multiply => a.wrapping_mul(b),
        Arithmetic::Divide => a.checked_div(b).unwrap_or(0),
        Arithmetic::Remainder => a.checked_rem(b).unwrap_or(a),
        Arithmetic::Or => a | b,
        Arithmetic::And => a & b,
        Arithmetic::Xor => a ^ b,
        Arithmetic::ShiftLeft => a << by,
        Arithmetic::ShiftRight => a >> by,
        Arithmetic::ShiftRightSigned => (width.signed(a) >> by) as u64,
    };
    result & width.mask()
}

fn holds(comparison: Comparison, width: Width, a: u64, b: u64) -> bool {
    match comparison {
        Comparison::Equal => (a ^ b) & width.mask() == 0,
        Comparison::Less => a & width.mask() < b & width.mask(),
        Comparison::SignedLess => width.signed(a) < width.signed(b),
        Comparison::Greater | Comparison::SignedGreater => holds(comparison.swapped(), width, b, a),
        _ => !holds(comparison.negated(), width, a, b),
    }
}

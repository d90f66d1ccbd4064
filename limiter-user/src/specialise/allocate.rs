//! Turns the graph into instructions, with each value in a register or in a stack slot.
//!
//! It goes forwards, and spills the value whose next use is furthest away when it needs a register (Belady's rule). So
//! a rare path adds nothing to the path that it leaves. Where paths meet, the others adapt to the most frequent.

use std::collections::BTreeSet;

use super::{
    analyse::{Analysis, Live},
    emit::{Code, Item},
    graph::{Block, Graph, MAX_PARAMETERS, Memory, Operand, Operation, Statement, Terminator, Value},
    instruction::{self as bpf, Comparison, FIRST_PRESERVED, FRAME_POINTER, Instruction, Register, Width},
};

const REGISTERS: std::ops::Range<Register> = 0..FRAME_POINTER;

/// Where the values are at some point.
#[derive(Clone, Default)]
struct Places {
    registers: [Option<Value>; FRAME_POINTER as usize],
    /// Those that are in their stack slots.
    spilled: BTreeSet<Value>,
}

impl Places {
    fn register_of(&self, operand: Operand) -> Option<Register> {
        let value = operand.value()?;
        (0..FRAME_POINTER).rfind(|&register| self.registers[usize::from(register)] == Some(value))
    }
}

/// Writes the code of one block.
struct Writer<'a> {
    block: &'a Block,
    live_out: &'a Live,
    /// The index of the statement at hand.
    index: usize,
    places: Places,
    /// A bit for each register that the instruction at hand needs.
    reserved: u16,
    code: Code,
}

pub fn run(graph: &Graph, analysis: &Analysis) -> Vec<Code> {
    let mut writers: Vec<Writer> = Vec::new();
    for (number, block) in graph.blocks.iter().enumerate() {
        let mut places = Places::default();
        match analysis.hottest(&block.predecessors) {
            Some(hottest) => places = meet(&mut writers, block, hottest, &analysis.live_in[number]),
            None => (0..MAX_PARAMETERS).for_each(|index| places.registers[1 + index] = Some(Value(index))),
        }
        let code = Code { successors: block.terminator.successors().into(), ..Code::default() };
        let mut writer = Writer { block, live_out: &analysis.live_out[number], index: 0, places, reserved: 0, code };
        for statement in &block.statements {
            writer.statement(statement);
        }
        writer.terminator();
        writers.push(writer);
    }
    writers.into_iter().map(|writer| writer.code).collect()
}

/// Chooses the places at the start of a block, and has each of its predecessors put the values there.
fn meet(writers: &mut [Writer], block: &Block, hottest: usize, live: &Live) -> Places {
    let (model, mut places) = (&writers[hottest], Places::default());
    for &value in live.keys() {
        let register = model.places.register_of(Operand::Value(value));
        register.inspect(|&register| places.registers[usize::from(register)] = Some(value));
        if register.is_none() || block.predecessors.iter().all(|&from| writers[from].places.spilled.contains(&value)) {
            places.spilled.insert(value);
        }
    }
    let mut homeless = Vec::new();
    for (&parameter, &argument) in block.parameters.iter().zip(model.block.terminator.operands()) {
        match model.places.register_of(argument).map(|register| &mut places.registers[usize::from(register)]) {
            Some(register @ None) => *register = Some(parameter),
            _ => homeless.push(parameter),
        }
    }
    for parameter in homeless {
        match places.registers.iter_mut().rfind(|register| register.is_none()) {
            Some(register) => *register = Some(parameter),
            None => _ = places.spilled.insert(parameter),
        }
    }
    if matches!(model.block.terminator, Terminator::Jump(..)) {
        block.predecessors.iter().for_each(|&from| writers[from].adapt(&block.parameters, &places));
    }
    places
}

impl Writer<'_> {
    fn push(&mut self, instruction: Instruction) {
        self.code.items.push(Item::Instruction(instruction));
    }

    fn holder(&mut self, register: Register) -> &mut Option<Value> {
        &mut self.places.registers[usize::from(register)]
    }

    /// Gives the distance to a value's next use, from the statement at `index` on.
    fn next_use(&self, value: Value, index: usize) -> Option<usize> {
        let statements = self.block.statements.iter().map(|statement| &statement.operands[..]);
        let mut uses = statements.chain([self.block.terminator.operands()]).skip(index);
        let later = || Some(*self.live_out.get(&value)? as usize + self.block.statements.len() + 1);
        uses.position(|operands| operands.contains(&Operand::Value(value))).or_else(later)
    }

    fn outlives(&self, operand: Operand) -> bool {
        operand.value().is_some_and(|value| self.next_use(value, self.index + 1).is_some())
    }

    fn spill(&mut self, value: Value) {
        if self.places.spilled.insert(value) {
            let register = self.places.register_of(Operand::Value(value)).expect("a live value is somewhere");
            self.code.items.push(Item::Spill(register, value));
        }
    }

    /// Gives how soon the content of a register is needed, if it is.
    fn need(&self, register: Register) -> Option<usize> {
        let value = self.places.registers[usize::from(register)]?;
        self.next_use(value, self.index).filter(|_| self.places.register_of(Operand::Value(value)) == Some(register))
    }

    /// Reserves an empty register. For a value that lasts it prefers one that a call keeps.
    fn take(&mut self, lasts: bool) -> Register {
        let free = REGISTERS.filter(|register| self.reserved & 1 << register == 0);
        let rank =
            |&register: &Register| (self.need(register).unwrap_or(usize::MAX), (register >= FIRST_PRESERVED) == lasts);
        let register = free.max_by_key(rank).expect("an instruction needs at most three");
        self.empty(register);
        register
    }

    fn empty(&mut self, register: Register) {
        if let Some(value) = self.need(register).and(*self.holder(register)) {
            self.spill(value);
        }
        *self.holder(register) = None;
        self.reserved |= 1 << register;
    }

    /// Moves what a register holds to one that a call keeps, or else spills it, if it is needed after this statement.
    fn preserve(&mut self, register: Register) {
        let Some(value) = self.need(register).and(*self.holder(register)) else { return };
        if self.outlives(Operand::Value(value)) {
            match (FIRST_PRESERVED..FRAME_POINTER).find(|&other| self.need(other).is_none()) {
                Some(other) => self.fetch(other, Operand::Value(value)),
                None => self.spill(value),
            }
        }
    }

    /// Overwrites a register with an operand.
    fn fetch(&mut self, to: Register, operand: Operand) {
        let copy = |from| Instruction::new(bpf::ALU64 | bpf::MOVE | bpf::FROM_REGISTER, to, from);
        let with = |opcode, immediate| Instruction { immediate, ..Instruction::new(opcode, to, 0) };
        let wide = |source, low, high| {
            vec![
                Instruction { source, ..with(bpf::LOAD_WIDE, low) },
                Instruction { immediate: high, ..Instruction::default() },
            ]
        };
        let code = match operand {
            Operand::Value(value) if *self.holder(to) == Some(value) => return,
            Operand::Value(value) => match self.places.register_of(operand) {
                Some(from) => vec![copy(from)],
                None => {
                    self.code.items.push(Item::Reload(to, value));
                    Vec::new()
                }
            },
            Operand::Number(number) => match Width::Bits64.immediate(number) {
                Some(immediate) => vec![with(bpf::ALU64 | bpf::MOVE, immediate)],
                None if number <= u32::MAX.into() => vec![with(bpf::ALU32 | bpf::MOVE, number as i32)],
                None => wide(0, number as i32, (number >> 32) as i32),
            },
            Operand::Map(descriptor) => wide(bpf::OF_MAP, descriptor, 0),
            Operand::Address(Memory::Map(descriptor), offset) => wide(bpf::OF_MAP_VALUE, descriptor, offset),
            Operand::Address(Memory::Stack, offset) => vec![copy(FRAME_POINTER), with(bpf::ALU64, offset)],
        };
        self.code.items.extend(code.into_iter().map(Item::Instruction));
        *self.holder(to) = operand.value();
    }

    /// Puts operands in given registers, as if all at once. All else that is needed is elsewhere already.
    fn fetch_all(&mut self, mut moves: Vec<(Register, Operand)>) {
        while !moves.is_empty() {
            let is_in_the_way = |&(to, own): &(Register, Operand)| {
                let held = self.places.registers[usize::from(to)].map(Operand::Value).filter(|&held| held != own);
                let is_sole =
                    |held: Operand| self.places.registers.iter().filter(|&&it| it == held.value()).count() == 1;
                held.filter(|&held| is_sole(held) && moves.iter().any(|&(_, wanted)| wanted == held))
            };
            let next = moves.iter().position(|it| is_in_the_way(it).is_none()).unwrap_or(0);
            // The moves that are left form cycles.
            is_in_the_way(&moves[next]).and_then(Operand::value).inspect(|&value| self.spill(value));
            let (to, operand) = moves.remove(next);
            self.fetch(to, operand);
        }
    }

    /// Reserves a register that holds an operand.
    fn read(&mut self, operand: Operand) -> Register {
        if operand == Operand::Address(Memory::Stack, 0) {
            return FRAME_POINTER;
        }
        let register = self.places.register_of(operand).unwrap_or_else(|| self.take(false));
        self.fetch(register, operand);
        self.reserved |= 1 << register;
        register
    }

    /// Reserves a register that holds an operand, and may be overwritten.
    fn consume(&mut self, operand: Operand, lasts: bool) -> Register {
        let own = self.places.register_of(operand).filter(|_| !self.outlives(operand));
        let register = own.unwrap_or_else(|| self.take(lasts));
        self.fetch(register, operand);
        self.reserved |= 1 << register;
        register
    }

    /// Gives an ALU or jump instruction its second operand.
    fn with_operand(&mut self, opcode: u8, width: Width, operand: Operand) -> Instruction {
        match operand.number().and_then(|number| width.immediate(number)) {
            Some(immediate) => Instruction { immediate, ..Instruction::new(opcode, 0, 0) },
            None => Instruction::new(opcode | bpf::FROM_REGISTER, 0, self.read(operand)),
        }
    }

    fn statement(&mut self, &Statement { result, operation, ref operands, .. }: &Statement) {
        let lasts = self.live_out.contains_key(&result);
        let instruction = match (operation, &operands[..]) {
            (Operation::Arithmetic(arithmetic, width), &[a, b]) => {
                let swaps = arithmetic.is_commutative() && self.outlives(a) && !self.outlives(b);
                let (a, b) = if swaps && b.number().is_none() { (b, a) } else { (a, b) };
                let instruction = self.with_operand(width.alu() | arithmetic as u8, width, b);
                Instruction { destination: self.consume(a, lasts), ..instruction }
            }
            (Operation::Unary(opcode, immediate), &[a]) => {
                Instruction { immediate, ..Instruction::new(opcode, self.consume(a, lasts), 0) }
            }
            (Operation::Truncate, &[a]) => self.with_result(bpf::ALU32 | bpf::MOVE | bpf::FROM_REGISTER, a, lasts),
            (Operation::Load(width, offset), &[base]) => {
                Instruction { offset, ..self.with_result(bpf::LOAD | bpf::MEMORY | width as u8, base, lasts) }
            }
            (Operation::Store(width, offset), &[base, value]) => {
                let stored = self.with_operand(0, width, value);
                let class = if stored.opcode == 0 { bpf::STORE_IMMEDIATE } else { bpf::STORE };
                Instruction {
                    opcode: class | bpf::MEMORY | width as u8,
                    destination: self.read(base),
                    offset,
                    ..stored
                }
            }
            (Operation::Atomic(width, offset, immediate), &[base, value, ref expected @ ..]) => {
                if let &[expected] = expected {
                    self.preserve(0);
                    if self.places.register_of(expected) != Some(0) || [base, value].contains(&expected) {
                        self.empty(0);
                    }
                    self.fetch(0, expected);
                    self.reserved |= 1;
                }
                let destination = self.read(base);
                let source = if expected.is_empty() { self.consume(value, lasts) } else { self.read(value) };
                Instruction { opcode: bpf::STORE | bpf::ATOMIC | width as u8, destination, source, offset, immediate }
            }
            (Operation::Call(callee), arguments) => {
                (0..FIRST_PRESERVED).for_each(|register| self.preserve(register));
                self.fetch_all((1..).zip(arguments.iter().copied()).collect());
                self.places.registers[..FIRST_PRESERVED.into()].fill(None);
                callee.into()
            }
            _ => return self.index += 1,
        };
        self.push(instruction);
        let written = match operation {
            Operation::Store(..) => None,
            Operation::Atomic(_, _, bpf::COMPARE_EXCHANGE) => Some(0),
            Operation::Atomic(..) => Some(instruction.source),
            _ => Some(instruction.destination),
        };
        written.inspect(|&register| *self.holder(register) = Some(result));
        (self.index, self.reserved) = (self.index + 1, 0);
    }

    /// Makes an instruction that reads one register and writes another, or the same if that is then free.
    fn with_result(&mut self, opcode: u8, operand: Operand, lasts: bool) -> Instruction {
        let source = self.read(operand);
        let destination = if source == FRAME_POINTER || self.outlives(operand) { self.take(lasts) } else { source };
        Instruction::new(opcode, destination, source)
    }

    fn terminator(&mut self) {
        match self.block.terminator {
            Terminator::Jump(..) => {}
            Terminator::Branch(condition, _) => {
                let [a, b] = condition.operands;
                let instruction = self.with_operand(condition.width.jump(), condition.width, b);
                self.code.branch =
                    Some((condition.comparison, Instruction { destination: self.read(a), ..instruction }));
                // The verifier learns a bound only for the register, so the stack slot is out of date.
                if b.number().is_some() && !matches!(condition.comparison, Comparison::Equal | Comparison::Unequal) {
                    a.value().inspect(|value| _ = self.places.spilled.remove(value));
                }
            }
            Terminator::Exit(result) => {
                self.fetch(0, result);
                self.push(Instruction::new(bpf::EXIT, 0, 0));
            }
        }
    }

    /// Puts the values where the target of the block's jump has them.
    fn adapt(&mut self, parameters: &[Value], wanted: &Places) {
        let arguments = self.block.terminator.operands();
        let argument = |value| parameters.iter().position(|&own| own == value).map(|index| arguments[index]);
        for &value in &wanted.spilled {
            match argument(value) {
                Some(argument) => {
                    self.reserved = 0;
                    let register = self.read(argument);
                    self.code.items.push(Item::Spill(register, value));
                }
                None => self.spill(value),
            }
        }
        let source = |value| argument(value).unwrap_or(Operand::Value(value));
        self.fetch_all(REGISTERS.zip(wanted.registers).filter_map(|(to, value)| Some((to, source(value?)))).collect());
    }
}

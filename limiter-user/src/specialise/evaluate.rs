//! Runs the template with all that is constant, and leaves the rest as a graph.
//!
//! A block of the template is copied for each turn of its loops, and for each value of the [`Hint`]s that choose a
//! copy. All paths that come to the same copy meet there, and what differs among them is no longer a constant.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use aya_obj::generated::bpf_func_id as Helper;
use indexmap::IndexSet;
use limiter_ebpf::base::hints::{self, Hint};

use super::{
    conceal,
    flow::Flow,
    fold::{Bounds, Builder},
    graph::{Callee, Condition, Graph, Memory, Operand, Operands, Operation, Terminator, Value},
    instruction::{self as bpf, Arithmetic, Comparison, FRAME_POINTER, Instruction, Width},
    link::Program,
};

/// A program with more blocks than this would take the verifier too long.
const MAX_BLOCKS: usize = 60_000;
/// To allocate registers takes time by the square of a block's length, so one this long is not continued.
const LONG_BLOCK: usize = 64;
/// This many statements are worth repeating on a path, to spare it a branch.
const MAX_REPEATED: usize = 3;

/// Part of a map's value that stays as it is while the program is in force.
pub struct ConstantMemory<'a> {
    pub descriptor: i32,
    pub offset: usize,
    pub bytes: &'a [u8],
}

#[derive(Default)]
pub struct Constants<'a> {
    pub memory: Vec<ConstantMemory<'a>>,
    /// The descriptors of the arrays, in which a key always leads to the same place.
    pub arrays: Vec<i32>,
    /// The program is to be easier on the verifier, and a little slower.
    pub are_concealed: bool,
}

impl Constants<'_> {
    fn holds(&self, operand: Operand) -> bool {
        matches!(operand, Operand::Address(Memory::Map(map), offset) if self.read(map, offset, Width::Bits8).is_some())
    }

    fn read(&self, descriptor: i32, offset: i32, width: Width) -> Option<u64> {
        self.memory.iter().filter(|memory| memory.descriptor == descriptor).find_map(|memory| {
            let rest = memory.bytes.get(usize::try_from(offset).ok()?.checked_sub(memory.offset)?..)?;
            let bytes = rest.get(..width.bits() as usize / 8)?;
            Some(bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
        })
    }
}

/// A function of the template, with those of its arguments that are addresses in constant memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Instance {
    pub function: usize,
    pub known: Vec<Option<Operand>>,
}

/// One copy of a block. Every jump leads to a greater one, so in this order each comes after all that lead to it.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Copy {
    /// The header and the turn of each of its loops, and last the block itself.
    position: Vec<(usize, u32)>,
    choices: [Option<u64>; Hint::COPIES],
}

/// What the registers hold, and after them the spill slots, of which there is one for each four bytes.
type Variables = Vec<Option<Operand>>;

/// How a block of the template ends, with the blocks that it leads to.
enum End {
    Jump(usize),
    /// It has a branch whose outcome is known.
    Decided(usize),
    Branch(Condition, [usize; 2]),
    Exit,
}

struct Evaluator<'a> {
    flow: &'a Flow<'a>,
    template: &'a Program,
    constants: &'a Constants<'a>,
    instances: &'a mut IndexSet<Instance>,
    builder: Builder,
    /// The blocks of the graph that lead to each copy that is yet to be made.
    waiting: BTreeMap<Copy, Vec<(usize, Variables)>>,
    copy: Copy,
    variables: Variables,
}

/// Gives the graph of a function. It adds to `instances` those that it calls, and names them by their indexes there.
pub fn run(
    flow: &Flow,
    Instance { known, .. }: &Instance,
    template: &Program,
    constants: &Constants,
    instances: &mut IndexSet<Instance>,
) -> Result<Graph> {
    let mut variables = vec![None; usize::from(FRAME_POINTER) + 1];
    (0..).zip(known).for_each(|(index, known)| variables[1 + index] = known.or(Some(Operand::Value(Value(index)))));
    variables[usize::from(FRAME_POINTER)] = Some(Operand::Address(Memory::Stack, 0));
    let (builder, waiting, copy) = (Builder::new(), BTreeMap::new(), Copy::default());
    let mut evaluator = Evaluator { flow, template, constants, instances, builder, waiting, copy, variables };
    // The tick is read once, and here, where the call has no other values to save.
    evaluator.call(Callee::JIFFIES)?;
    evaluator.jump(0, 0);
    while let Some((copy, mut incoming)) = evaluator.waiting.pop_first() {
        ensure!(evaluator.builder.current() < MAX_BLOCKS, "the program would be too long");
        if incoming.len() > 1 {
            incoming.retain(|(from, variables)| !evaluator.skip(&copy, *from, variables));
        }
        if !incoming.is_empty() {
            evaluator.enter(copy, incoming);
            let end = evaluator.run_block()?;
            evaluator.leave(end);
        }
    }
    Ok(evaluator.builder.graph)
}

impl Evaluator<'_> {
    /// Has a block of the graph go on with a block of the template.
    fn jump(&mut self, from: usize, target: usize) {
        let turn = |header| {
            let mut outer = self.copy.position.iter().rev().skip(1);
            outer.find(|&&(own, _)| own == header).map_or(0, |&(_, turn)| turn + u32::from(header == target))
        };
        let loops = self.flow.blocks[target].loops.iter().map(|&header| (header, turn(header)));
        let copy = Copy { position: loops.chain([(target, 0)]).collect(), choices: self.copy.choices };
        self.waiting.entry(copy).or_default().push((from, self.variables.clone()));
    }

    /// Takes one path through a block by itself, if there is next to nothing for it to do there, and says whether it
    /// has. Paths so meet as late as they can, and a flag that one has set is still a constant where it is tested.
    fn skip(&mut self, copy: &Copy, from: usize, variables: &Variables) -> bool {
        (self.copy, self.variables) = (copy.clone(), variables.clone());
        let own = self.builder.start_block(vec![from]);
        let (end, block) = (self.run_block(), self.builder.block());
        match end {
            Ok(End::Jump(target) | End::Decided(target)) if block.statements.is_empty() && !block.is_rare => {
                self.builder.discard_block();
                self.jump(from, target);
            }
            Ok(End::Jump(target) | End::Decided(target)) if block.statements.len() <= MAX_REPEATED => {
                self.builder.connect();
                self.jump(own, target);
            }
            _ => {
                self.builder.discard_block();
                return false;
            }
        }
        true
    }

    fn enter(&mut self, copy: Copy, mut incoming: Vec<(usize, Variables)>) {
        self.copy = copy;
        if let [(from, variables)] = &mut incoming[..]
            && *from == self.builder.current()
            && self.builder.block().statements.len() < LONG_BLOCK
        {
            return self.variables = std::mem::take(variables);
        }
        self.builder.start_block(incoming.iter().map(|&(from, _)| from).collect());
        self.builder.connect();
        let count = incoming.iter().map(|(_, variables)| variables.len()).max().unwrap_or(0);
        let merge = |index: usize| {
            let all = incoming.iter().map(|(_, variables)| variables.get(index).copied().flatten());
            // The compiler leaves a variable unset on a path that does not use it.
            let first = all.clone().flatten().next()?;
            let is_same = all.clone().all(|own| own.map_or(first.value().is_none(), |own| own == first));
            if is_same {
                return Some(first);
            }
            let parameter = self.builder.parameter(all.map(|own| own.unwrap_or(Operand::Number(0))));
            let bits = self.builder.bounds(parameter).bits;
            Some(if self.constants.are_concealed {
                conceal::mark(&mut self.builder, parameter, bits)
            } else {
                parameter
            })
        };
        self.variables = (0..count).map(merge).collect();
    }

    fn leave(&mut self, end: End) {
        let from = self.builder.current();
        match end {
            End::Jump(target) | End::Decided(target) => self.jump(from, target),
            End::Exit => self.builder.block().terminator = Terminator::Exit(self.get(0)),
            End::Branch(condition, targets) => {
                self.builder.block().terminator = Terminator::Branch(condition, [from + 1, from + 2]);
                for (target, holds) in targets.into_iter().zip([true, false]) {
                    let side = self.builder.start_block(vec![from]);
                    self.builder.assume(condition, holds);
                    self.jump(side, target);
                }
            }
        }
    }

    fn run_block(&mut self) -> Result<End> {
        let block = &self.flow.blocks[self.copy.position.last().expect("it ends with its block").0];
        let mut code = block.code.iter().copied();
        while let Some(instruction) = code.next() {
            match (instruction.opcode, instruction.class()) {
                (bpf::EXIT, _) => return Ok(End::Exit),
                (bpf::GOTO, _) => {}
                (bpf::CALL, _) => {
                    let callee = if instruction.source == bpf::LOCAL { Callee::Function } else { Callee::Helper };
                    let result = self.call(callee(instruction.immediate))?;
                    self.variables[..bpf::FIRST_PRESERVED.into()].fill(None);
                    self.set(0, result);
                }
                (bpf::LOAD_WIDE, _) => {
                    let (low, high) = (instruction.immediate, code.next().context("it is cut short")?.immediate);
                    let constant = match instruction.source {
                        0 => Operand::Number((high as u64) << 32 | u64::from(low as u32)),
                        bpf::OF_MAP => Operand::Map(low),
                        bpf::OF_MAP_VALUE => Operand::Address(Memory::Map(low), high),
                        _ => bail!("cannot evaluate {instruction:x?}"),
                    };
                    self.set(instruction.destination.into(), constant);
                }
                (_, bpf::JUMP | bpf::JUMP32) => return self.branch(instruction, &block.successors),
                (_, bpf::ALU32 | bpf::ALU64) => self.calculate(instruction)?,
                _ => self.access(instruction)?,
            }
        }
        Ok(End::Jump(block.successors[0]))
    }

    fn get(&self, variable: usize) -> Operand {
        self.variables.get(variable).copied().flatten().unwrap_or(Operand::Number(0))
    }

    fn set(&mut self, variable: usize, operand: Operand) {
        self.variables.resize(self.variables.len().max(variable + 1), None);
        self.variables[variable] = Some(operand);
    }

    /// Gives the two operands of an ALU or jump instruction.
    fn operands(&self, instruction: Instruction) -> [Operand; 2] {
        let second = match instruction.opcode & bpf::FROM_REGISTER {
            0 => Operand::Number(instruction.immediate as u64),
            _ => self.get(instruction.source.into()),
        };
        [self.get(instruction.destination.into()), second]
    }

    fn branch(&self, instruction: Instruction, targets: &[usize]) -> Result<End> {
        let comparison = Comparison::from_repr(instruction.code());
        let comparison = comparison.with_context(|| format!("cannot evaluate {instruction:x?}"))?;
        let (comparison, operands) = match self.operands(instruction) {
            [a @ Operand::Number(_), b] => (comparison.swapped(), [b, a]),
            operands => (comparison, operands),
        };
        let condition = Condition { comparison, width: instruction.width(), operands };
        Ok(match self.builder.decide(condition) {
            Some(holds) => End::Decided(targets[usize::from(!holds)]),
            None => End::Branch(condition, [targets[0], targets[1]]),
        })
    }

    fn calculate(&mut self, instruction: Instruction) -> Result<()> {
        let Instruction { opcode, immediate, .. } = instruction;
        let (width, [a, b]) = (instruction.width(), self.operands(instruction));
        ensure!(instruction.offset == 0, "cannot evaluate {instruction:x?}");
        if opcode == bpf::ALU64 | Arithmetic::Xor as u8 && immediate & !0xffff == hints::MARK {
            return Hint::from_repr(immediate).context("a hint is unknown").map(|hint| self.take_hint(hint, a));
        }
        let result = match (instruction.code(), Arithmetic::from_repr(instruction.code()), a) {
            (bpf::MOVE, ..) => self.builder.truncate(b, width),
            (bpf::NEGATE, _, Operand::Number(a)) => Operand::Number(a.wrapping_neg() & width.mask()),
            (bpf::BYTE_SWAP, ..) if opcode & bpf::FROM_REGISTER != 0 => self.builder.swap_bytes(a, opcode, immediate),
            // This is how the template marks what it hides from the verifier.
            _ if (opcode, immediate) == (bpf::ALU64 | Arithmetic::Or as u8, 0) && self.constants.are_concealed => {
                let bits = self.builder.bounds(a).bits | Width::Bits32.mask();
                conceal::mark(&mut self.builder, a, bits)
            }
            // To clear a register by `&= 0` orders two loads on arm64, so that stays.
            (_, Some(arithmetic), _) if (opcode, immediate) != (bpf::ALU64 | Arithmetic::And as u8, 0) => {
                self.builder.arithmetic(arithmetic, width, a, b)
            }
            _ => self.builder.pure(Operation::Unary(opcode, immediate), &[a], Bounds::NONE),
        };
        self.set(instruction.destination.into(), result);
        Ok(())
    }

    fn take_hint(&mut self, hint: Hint, value: Operand) {
        match hint {
            Hint::Family | Hint::Step | Hint::Rule => {
                self.copy.choices[(hint as i32 - hints::MARK) as usize] = value.number().filter(|&it| it != Hint::ANY);
            }
            Hint::Rare => self.builder.block().is_rare = true,
            Hint::Keep => _ = self.builder.push(Operation::Keep, [value].into(), Bounds::NONE, true),
        }
    }

    /// Runs a load, a store or an atomic operation.
    fn access(&mut self, instruction: Instruction) -> Result<()> {
        let Instruction { opcode, destination, source, offset, immediate } = instruction;
        let (class, width) = (instruction.class(), instruction.width());
        let pointer = if class == bpf::LOAD { source } else { destination };
        let is_spill = pointer == FRAME_POINTER && i32::from(offset) < -self.flow.addressed_stack;
        let slot = usize::from(FRAME_POINTER) + usize::from(offset.unsigned_abs()) / 4;
        let (base, offset) = self.address(self.get(pointer.into()), offset);
        let value = if class == bpf::STORE { self.get(source.into()) } else { Operand::Number(immediate as u64) };
        match (opcode & 0xe0, class) {
            (bpf::MEMORY, bpf::LOAD) => {
                let loaded = if is_spill {
                    self.builder.truncate(self.get(slot), width)
                } else {
                    self.load(width, base, offset)
                };
                self.set(destination.into(), loaded);
            }
            (bpf::MEMORY, _) if is_spill => {
                ensure!(width.bits() >= 32, "the template keeps more than spills below its objects on the stack");
                self.set(slot, value);
            }
            (bpf::MEMORY, _) => {
                self.builder.push(Operation::Store(width, offset), [base, value].into(), Bounds::NONE, true);
            }
            (bpf::ATOMIC, bpf::STORE) if !is_spill => {
                let expected = (immediate == bpf::COMPARE_EXCHANGE).then(|| self.get(0));
                let operands = [base, value].into_iter().chain(expected).collect();
                let old = self.builder.push(Operation::Atomic(width, offset, immediate), operands, Bounds::NONE, true);
                if immediate & bpf::FETCH != 0 {
                    self.set(if expected.is_some() { 0 } else { source.into() }, Operand::Value(old));
                }
            }
            _ => bail!("cannot evaluate {instruction:x?}"),
        }
        Ok(())
    }

    /// Moves a constant from a pointer into the offset of an access.
    fn address(&self, base: Operand, offset: i16) -> (Operand, i16) {
        let added = match base {
            Operand::Address(Memory::Stack, added) => Some((Operand::Address(Memory::Stack, 0), added.into())),
            _ => self.builder.made_by(base, Arithmetic::Add).and_then(|[base, by]| Some((base, by.number()? as i64))),
        };
        added.and_then(|(base, by)| Some((base, offset.checked_add(by.try_into().ok()?)?))).unwrap_or((base, offset))
    }

    fn load(&mut self, width: Width, base: Operand, offset: i16) -> Operand {
        if let Operand::Address(Memory::Map(descriptor), start) = base
            && let Some(number) = self.constants.read(descriptor, start + i32::from(offset), width)
        {
            return Operand::Number(number);
        }
        let bounds = Bounds::of_bits(width.mask());
        Operand::Value(self.builder.push(Operation::Load(width, offset), [base].into(), bounds, false))
    }

    fn call(&mut self, callee: Callee) -> Result<Operand> {
        let is = |helper: Helper| callee == Callee::Helper(helper as i32);
        let count = match callee {
            Callee::Function(index) => self.template.functions[index as usize].parameters,
            Callee::JIFFIES => 0,
            Callee::LOOKUP => 2,
            _ if is(Helper::BPF_FUNC_ktime_get_ns) => 0,
            _ if is(Helper::BPF_FUNC_tail_call) => 3,
            _ if is(Helper::BPF_FUNC_ringbuf_output) => 4,
            Callee::Helper(id) => bail!("the parameters of helper {id} are unknown"),
        };
        let arguments: Operands = (1..=count).map(|at| self.get(at)).collect();
        let operation = Operation::Call(match callee {
            Callee::Function(function) => {
                let known = arguments.iter().map(|&argument| self.constants.holds(argument).then_some(argument));
                let instance = Instance { function: function as usize, known: known.collect() };
                Callee::Function(self.instances.insert_full(instance).0 as i32)
            }
            helper => helper,
        });
        let key = match arguments[..] {
            [] if callee == Callee::JIFFIES => Some(Operands::new()),
            [map @ Operand::Map(descriptor), key]
                if callee == Callee::LOOKUP && self.constants.arrays.contains(&descriptor) =>
            {
                self.just_stored(key).map(|index| [map, index].into())
            }
            _ => None,
        };
        let has_effect = key.is_none();
        let push = |builder: &mut Builder| builder.push(operation, arguments, Bounds::NONE, has_effect);
        Ok(match key {
            Some(key) => self.builder.once((operation, key), push),
            None => Operand::Value(push(&mut self.builder)),
        })
    }

    /// Gives the 32 bits at an address, if the last effect in this block was to store them there.
    fn just_stored(&mut self, address: Operand) -> Option<Operand> {
        let (base, offset) = self.address(address, 0);
        let last = self.builder.block().statements.iter().rfind(|statement| statement.has_effect)?;
        (last.operation == Operation::Store(Width::Bits32, offset) && last.operands[0] == base)
            .then(|| last.operands[1])
    }
}

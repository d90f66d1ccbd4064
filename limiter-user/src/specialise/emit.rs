//! Gives the spilled values their stack slots, and puts the blocks in a row.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use super::{
    analyse::Analysis,
    graph::Value,
    instruction::{self as bpf, Comparison, FRAME_POINTER, Instruction, Register, Width},
};

/// An offset has 16 bits, and the verifier lengthens the code as it inlines helpers.
const LONGEST_JUMP: isize = 24_000;

#[derive(Clone, Copy, Debug)]
pub enum Item {
    Instruction(Instruction),
    /// These store a register to a value's slot, and load it from there.
    Spill(Register, Value),
    Reload(Register, Value),
}

#[derive(Clone, Debug, Default)]
pub struct Code {
    pub items: Vec<Item>,
    /// The jump to its first successor, if it has two. The instruction lacks the comparison and the offset.
    pub branch: Option<(Comparison, Instruction)>,
    pub successors: Vec<usize>,
}

/// The slots go below the `addressed_stack` bytes that the template's own objects have.
pub fn run(mut blocks: Vec<Code>, analysis: &Analysis, addressed_stack: i32) -> Vec<Instruction> {
    let slots = assign_slots(&mut blocks);
    let offset = |value| (-(addressed_stack + 7) / 8 * 8 - 8 * (slots[&value] + 1)) as i16;
    let access = |class, destination, source, value| Instruction {
        offset: offset(value),
        ..Instruction::new(class | bpf::MEMORY | Width::Bits64 as u8, destination, source)
    };

    // A jump to a block that only jumps goes straight to where that leads.
    for number in (0..blocks.len()).rev() {
        let onward = |&next: &usize| match &blocks[next] {
            Code { items, branch: None, successors } if items.is_empty() => successors[0],
            _ => next,
        };
        blocks[number].successors = blocks[number].successors.iter().map(onward).collect();
        let Code { branch, successors, .. } = &mut blocks[number];
        successors.dedup();
        branch.take_if(|_| successors.len() == 1);
    }
    let mut order = arrange(&blocks, analysis);
    loop {
        let (mut code, mut starts, mut jumps) = (Vec::new(), vec![(0, 0); blocks.len()], Vec::new());
        for (index, &number) in order.iter().enumerate() {
            starts[number] = (code.len(), index);
            code.extend(blocks[number].items.iter().map(|&item| match item {
                Item::Instruction(instruction) => instruction,
                Item::Spill(register, value) => access(bpf::STORE, FRAME_POINTER, register, value),
                Item::Reload(register, value) => access(bpf::LOAD, register, FRAME_POINTER, value),
            }));
            for (instruction, side) in blocks[number].jumps(order.get(index + 1)) {
                jumps.push((code.len(), number, side));
                code.push(instruction);
            }
        }
        // A jump that is too long goes by way of another, halfway there.
        let mut relays = Vec::new();
        for (at, number, side) in jumps {
            let target = blocks[number].successors[side];
            let distance = starts[target].0 as isize - at as isize - 1;
            code[at].offset = distance as i16;
            if distance.abs() > LONGEST_JUMP {
                relays.push((starts[number].1.midpoint(starts[target].1), blocks.len()));
                blocks[number].successors[side] = blocks.len();
                blocks.push(Code { successors: vec![target], ..Code::default() });
            }
        }
        if relays.is_empty() {
            return code;
        }
        relays.sort_unstable();
        relays.into_iter().rev().for_each(|(index, relay)| order.insert(index, relay));
    }
}

impl Code {
    /// Gives the jumps that end it if block `next` follows, each with the index of its successor.
    fn jumps(&self, next: Option<&usize>) -> impl Iterator<Item = (Instruction, usize)> {
        let is_turned = self.branch.is_some() && self.successors.first() == next;
        let branch = self.branch.map(|(comparison, instruction)| {
            let comparison = if is_turned { comparison.negated() } else { comparison };
            (Instruction { opcode: instruction.opcode | comparison as u8, ..instruction }, usize::from(is_turned))
        });
        let rest = self.successors.len().checked_sub(1).filter(|_| !is_turned && self.successors.last() != next);
        branch.into_iter().chain(rest.map(|side| (Instruction::new(bpf::GOTO, 0, 0), side)))
    }
}

/// Lets values share a slot unless both are live in theirs at once. It drops each spill that is never read.
fn assign_slots(blocks: &mut [Code]) -> BTreeMap<Value, i32> {
    let (mut live_in, mut conflicts) = (vec![BTreeSet::new(); blocks.len()], BTreeMap::<_, BTreeSet<_>>::new());
    for (number, block) in blocks.iter_mut().enumerate().rev() {
        let mut live: BTreeSet<Value> = block.successors.iter().flat_map(|&next| &live_in[next]).copied().collect();
        block.items.reverse();
        block.items.retain(|&item| match item {
            Item::Instruction(_) => true,
            Item::Reload(_, value) => {
                live.insert(value);
                true
            }
            Item::Spill(_, value) => {
                let is_read = live.remove(&value);
                if is_read {
                    conflicts.entry(value).or_default().extend(&live);
                    live.iter().for_each(|&other| _ = conflicts.entry(other).or_default().insert(value));
                }
                is_read
            }
        });
        block.items.reverse();
        live_in[number] = live;
    }
    let mut slots = BTreeMap::new();
    for (value, others) in conflicts {
        let taken: BTreeSet<i32> = others.iter().filter_map(|other| slots.get(other)).copied().collect();
        slots.insert(value, (0..).find(|slot| !taken.contains(slot)).expect("there are enough numbers"));
    }
    slots
}

/// Gives the blocks in an order in which each is followed by its most frequent successor, where that is still free.
fn arrange(blocks: &[Code], analysis: &Analysis) -> Vec<usize> {
    let (mut order, mut is_placed, mut waiting) = (Vec::new(), vec![false; blocks.len()], BinaryHeap::new());
    let mut next = Some(0);
    while let Some(number) = next {
        order.push(number);
        is_placed[number] = true;
        let successors = Vec::from_iter(blocks[number].successors.iter().copied().filter(|&next| !is_placed[next]));
        // Positive numbers are in the order of their bits.
        waiting.extend(successors.iter().map(|&next| (analysis.frequencies[next].to_bits(), next)));
        let mut others = std::iter::from_fn(|| waiting.pop()).map(|(_, block)| block);
        next = analysis.hottest(&successors).or_else(|| others.find(|&block| !is_placed[block]));
    }
    order
}

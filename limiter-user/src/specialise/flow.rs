//! The basic blocks of the template, and its loops.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::instruction::{ALU64, Arithmetic, EXIT, FRAME_POINTER, FROM_REGISTER, GOTO, Instruction, MOVE};

pub struct Flow<'a> {
    /// These are in reverse postorder, so only the jump back to a loop's header goes to an earlier one.
    pub blocks: Vec<Block<'a>>,
    /// The code takes addresses in this many bytes at the top of its stack. Below them it only spills registers.
    pub addressed_stack: i32,
}

pub struct Block<'a> {
    pub code: &'a [Instruction],
    /// The target of its jump, if it has one, and then the block that follows it.
    pub successors: Vec<usize>,
    /// The headers of the loops that it is in, the outermost first.
    pub loops: Vec<usize>,
}

impl<'a> Flow<'a> {
    pub fn new(code: &'a [Instruction]) -> Result<Self> {
        let successors = |last: usize| {
            let target = code[last].is_jump().then(|| last.wrapping_add_signed(isize::from(code[last].offset) + 1));
            target.into_iter().chain((![GOTO, EXIT].contains(&code[last].opcode)).then_some(last + 1))
        };
        let branches = (0..code.len()).filter(|&at| code[at].is_jump() || code[at].opcode == EXIT);
        let starts = branches.flat_map(|at| successors(at).chain([at + 1])).chain([0, code.len()]);
        let starts = Vec::from_iter(starts.collect::<BTreeSet<_>>());
        let edges = |block: usize| successors(starts[block + 1] - 1).map(|at| starts.partition_point(|&it| it < at));
        ensure!(starts.last() == Some(&code.len()), "the template jumps out of itself");

        let (mut order, mut is_seen, mut path) = (Vec::new(), vec![false; starts.len()], vec![0]);
        while let Some(&block) = path.last() {
            is_seen[block] = true;
            match edges(block).find(|&next| !is_seen[next]) {
                Some(next) => path.push(next),
                None => order.extend(path.pop()),
            }
        }
        order.reverse();
        let mut numbers = vec![0; starts.len()];
        order.iter().enumerate().for_each(|(number, &block)| numbers[block] = number);
        let block = |&block: &usize| Block {
            code: &code[starts[block]..starts[block + 1]],
            successors: edges(block).map(|next| numbers[next]).collect(),
            loops: Vec::new(),
        };
        let mut flow = Self { blocks: order.iter().map(block).collect(), addressed_stack: addressed_stack(code) };
        flow.find_loops().map(|()| flow)
    }

    /// A loop is all that leads back to its header without passing it.
    fn find_loops(&mut self) -> Result<()> {
        let mut predecessors = vec![Vec::new(); self.blocks.len()];
        for (number, block) in self.blocks.iter().enumerate() {
            block.successors.iter().for_each(|&next| predecessors[next].push(number));
        }
        for header in 0..self.blocks.len() {
            let mut waiting = Vec::from_iter(predecessors[header].iter().copied().filter(|&from| from >= header));
            self.blocks[header].loops.extend((!waiting.is_empty()).then_some(header));
            while let Some(block) = waiting.pop() {
                ensure!(block >= header, "a loop of the template has two entries");
                if self.blocks[block].loops.last() != Some(&header) {
                    self.blocks[block].loops.push(header);
                    waiting.extend(&predecessors[block]);
                }
            }
        }
        Ok(())
    }
}

/// LLVM takes an address by a copy of the frame pointer and an addition. It puts its spills below all such objects.
fn addressed_stack(code: &[Instruction]) -> i32 {
    let depth = |[copy, add]: &[Instruction; 2]| {
        let is_copy = copy.opcode == ALU64 | MOVE | FROM_REGISTER && copy.source == FRAME_POINTER;
        (is_copy && add.opcode == ALU64 | Arithmetic::Add as u8).then(|| -add.immediate)
    };
    code.array_windows().filter_map(depth).max().unwrap_or(0)
}

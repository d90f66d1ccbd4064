//! Removes what nothing uses, and finds what the allocation of registers needs to know.

use rustc_hash::FxHashMap;

use super::graph::{Callee, Graph, Operand, Operation, Terminator, Value};

/// A branch is taken to go to its rare side this seldom.
const RARE: f64 = 1e-3;
/// A use on such a side counts as this many statements further away.
const FAR: u32 = 10_000;

/// The values that are live at some point, each with the number of statements until its next use.
pub type Live = FxHashMap<Value, u32>;

pub struct Analysis {
    /// An estimate of the share of all packets that come to each block.
    pub frequencies: Vec<f64>,
    /// What is live at the start of each block, but for its parameters, and after its terminator.
    pub live_in: Vec<Live>,
    pub live_out: Vec<Live>,
}

impl Analysis {
    /// Gives the most frequent of some blocks, and of equals the last.
    pub fn hottest(&self, blocks: &[usize]) -> Option<usize> {
        blocks.iter().copied().max_by(|&a, &b| self.frequencies[a].total_cmp(&self.frequencies[b]))
    }
}

pub fn run(graph: &Graph) -> Analysis {
    let frequencies = frequencies(graph);
    let (mut live_in, mut live_out) = (vec![Live::default(); graph.blocks.len()], Vec::new());
    for (number, block) in graph.blocks.iter().enumerate().rev() {
        let mut live = Live::default();
        for &next in block.terminator.successors() {
            let detour = if frequencies[next] < frequencies[number] / 10.0 { FAR } else { 0 };
            for (&value, &distance) in &live_in[next] {
                let nearest = live.entry(value).or_insert(u32::MAX);
                *nearest = (distance + detour).min(*nearest);
            }
        }
        live_out.push(live.clone());
        let length = block.statements.len() as u32;
        live.values_mut().for_each(|distance| *distance += length + 1);
        live.extend(values(block.terminator.operands()).map(|value| (value, length)));
        for (index, statement) in (0..length).zip(&block.statements).rev() {
            live.remove(&statement.result);
            live.extend(values(&statement.operands).map(|value| (value, index)));
        }
        live.retain(|value, _| !block.parameters.contains(value));
        live_in[number] = live;
    }
    live_out.reverse();
    Analysis { frequencies, live_in, live_out }
}

fn values(operands: &[Operand]) -> impl Iterator<Item = Value> {
    operands.iter().filter_map(|operand| operand.value())
}

/// Every use comes after its definition, so one pass backwards finds all.
pub fn remove_unused(graph: &mut Graph) {
    let mut is_used = vec![false; graph.kinds.len()];
    for number in (0..graph.blocks.len()).rev() {
        let block = &mut graph.blocks[number];
        values(block.terminator.operands()).for_each(|Value(value)| is_used[value] = true);
        for statement in block.statements.iter().rev() {
            if statement.has_effect || is_used[statement.result.0] {
                values(&statement.operands).for_each(|Value(value)| is_used[value] = true);
            }
        }
        block.statements.retain(|statement| statement.has_effect || is_used[statement.result.0]);
        let kept = Vec::from_iter(block.parameters.iter().map(|parameter| is_used[parameter.0]));
        block.parameters.retain(|parameter| is_used[parameter.0]);
        for from in block.predecessors.clone() {
            if let Terminator::Jump(_, arguments) = &mut graph.blocks[from].terminator {
                *arguments = arguments.iter().zip(&kept).filter(|(_, is_kept)| **is_kept).map(|(&it, _)| it).collect();
            }
        }
    }
}

fn frequencies(graph: &Graph) -> Vec<f64> {
    // A block weighs less if all its ways lead to a rare one, or if it calls a function.
    let mut weights = vec![1.0; graph.blocks.len()];
    for (number, block) in graph.blocks.iter().enumerate().rev() {
        let calls = block.statements.iter().any(|it| matches!(it.operation, Operation::Call(Callee::Function(_))));
        let onward = block.terminator.successors().iter().map(|&next| weights[next]).reduce(f64::max).unwrap_or(1.0);
        weights[number] = if block.is_rare { RARE } else { onward.min(if calls { 0.25 } else { 1.0 }) };
    }
    let mut frequencies = vec![0.0; graph.blocks.len()];
    frequencies[0] = 1.0;
    for (number, block) in graph.blocks.iter().enumerate() {
        let successors = block.terminator.successors();
        let share = frequencies[number] / successors.iter().map(|&next| weights[next]).sum::<f64>();
        successors.iter().for_each(|&next| frequencies[next] += share * weights[next]);
    }
    frequencies
}

//! Hides numbers from a verifier that would otherwise follow too many paths.
//!
//! Older verifiers keep two paths apart for as long as they differ in a number that has decided a branch. So a value in
//! which paths differ, and each value that a branch tests, is combined with a zero that the verifier does not know. It
//! still needs the tests of pointers and of indexes, and those of flags, which may say whether a pointer is valid.

use super::{
    fold::{Bounds, Builder},
    graph::{Callee, Graph, Kind, Operand, Operation, Statement, Terminator, Value},
    instruction::{Arithmetic, Width},
};

/// Gives a number with nothing known of it but that it has only these bits.
pub fn mark(builder: &mut Builder, operand: Operand, bits: u64) -> Operand {
    match builder.graph.kind(operand) {
        Kind::Number if operand.value().is_some() => {
            builder.pure(Operation::Conceal, &[operand, Operand::Number(bits)], Bounds::of_bits(bits))
        }
        _ => operand,
    }
}

/// Conceals what is marked, and has each branch test a concealed copy of its operand.
pub fn run(graph: &mut Graph) {
    let is_needed = Vec::from_iter(indexes(graph).into_iter().zip(flags(graph)).map(|(a, b)| a || b));
    let statement = |result, arithmetic, operands: [Operand; 2]| {
        let operation = Operation::Arithmetic(arithmetic, Width::Bits64);
        Statement { result, operation, operands: operands.into(), has_effect: false }
    };
    let [ticks, zero] = [(); 2].map(|()| graph.add_value(Kind::Number));
    let mut statements = vec![
        Statement {
            result: ticks,
            operation: Operation::Call(Callee::JIFFIES),
            operands: [].into(),
            has_effect: false,
        },
        statement(zero, Arithmetic::Subtract, [Operand::Value(ticks); 2]),
    ];
    let hide = |graph: &mut Graph, statements: &mut Vec<_>, operand| {
        let hidden = graph.add_value(Kind::Number);
        statements.push(statement(hidden, Arithmetic::Xor, [Operand::Value(zero), operand]));
        Operand::Value(hidden)
    };
    for number in 0..graph.blocks.len() {
        for own in std::mem::take(&mut graph.blocks[number].statements) {
            let own = match (own.operation, &own.operands[..]) {
                (Operation::Conceal, &[value, bits]) => {
                    let hidden = if is_needed[own.result.0] { value } else { hide(graph, &mut statements, value) };
                    statement(own.result, Arithmetic::And, [hidden, bits])
                }
                _ => own,
            };
            statements.push(own);
        }
        if let Terminator::Branch(mut condition, targets) = graph.blocks[number].terminator {
            let is_free = |operand: Operand| match operand {
                Operand::Value(Value(value)) => graph.kinds[value] == Kind::Number && !is_needed[value],
                _ => operand.number().is_some(),
            };
            if condition.operands.into_iter().all(is_free) {
                condition.operands[0] = hide(graph, &mut statements, condition.operands[0]);
                graph.blocks[number].terminator = Terminator::Branch(condition, targets);
            }
        }
        graph.blocks[number].statements = std::mem::take(&mut statements);
    }
}

/// Says of each value whether it may tell if a pointer is valid. That is any that comes into a block beside something
/// which is a pointer on only some paths, and what follows from such a value alone.
fn flags(graph: &Graph) -> Vec<bool> {
    let mut is_flag = vec![false; graph.kinds.len()];
    for block in &graph.blocks {
        let arguments =
            |index: usize| block.predecessors.iter().map(move |&from| graph.blocks[from].terminator.operands()[index]);
        let is_mixed = block.parameters.iter().enumerate().any(|(index, &Value(value))| {
            graph.kinds[value] == Kind::Pointer && arguments(index).any(|it| graph.kind(it) != Kind::Pointer)
        });
        block.parameters.iter().for_each(|&Value(value)| is_flag[value] = is_mixed);
        for Statement { result, operation, operands, .. } in &block.statements {
            if let (
                Operation::Arithmetic(..) | Operation::Truncate | Operation::Conceal,
                [Operand::Value(first)] | [Operand::Value(first), Operand::Number(_)],
            ) = (operation, &operands[..])
            {
                is_flag[result.0] = is_flag[first.0];
            }
        }
    }
    is_flag
}

/// Says of each value whether it is added to a pointer, perhaps after it has been scaled.
fn indexes(graph: &Graph) -> Vec<bool> {
    use Arithmetic::{Add, Multiply, ShiftLeft};
    let mut is_index = vec![false; graph.kinds.len()];
    for block in graph.blocks.iter().rev() {
        if let Terminator::Jump(target, arguments) = &block.terminator {
            for (parameter, argument) in graph.blocks[*target].parameters.iter().zip(arguments) {
                argument.value().inspect(|value| is_index[value.0] |= is_index[parameter.0]);
            }
        }
        for Statement { result, operation, operands, .. } in block.statements.iter().rev() {
            if matches!(
                operation,
                Operation::Arithmetic(Add | Multiply | ShiftLeft, _) | Operation::Truncate | Operation::Conceal
            ) && (is_index[result.0] || graph.kinds[result.0] == Kind::Pointer)
            {
                operands.iter().filter_map(|operand| operand.value()).for_each(|Value(value)| is_index[value] = true);
            }
        }
    }
    is_index
}

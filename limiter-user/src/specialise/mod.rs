//! Specialises the packet path for one policy, by partial evaluation of its BPF code.
//!
//! The template is the whole pipeline, as the Rust compiler has built it for any policy. Here it is run with the
//! policy's settings, rules and classifier as constants. What depends on the packet or on the state is left, as a new
//! program: loops over rules are unrolled, tests of features are gone, and rates and addresses are in the code.
//!
//! | Step | Does |
//! |---|---|
//! | `flow` | Finds the template's basic blocks and loops. |
//! | `evaluate`, `fold` | Run it, and note what is not constant as a graph of blocks in static single assignment form. |
//! | `conceal` | Hides values from an older verifier, if that needs it. |
//! | `analyse` | Removes what nothing uses, and finds what is live and how often each block runs. |
//! | `allocate`, `emit` | Give each value a register or a stack slot, and lay the blocks out. |
//!
//! The kernel verifies the result like any other program.

mod allocate;
mod analyse;
mod conceal;
mod emit;
mod evaluate;
mod flow;
mod fold;
mod graph;
mod instruction;
mod link;
#[cfg(test)]
mod tests;

use anyhow::Result;
use indexmap::IndexSet;

use self::evaluate::Instance;
pub use self::{
    evaluate::{ConstantMemory, Constants},
    link::Program,
};

/// Gives a program that does what `template` does, wherever its memory is as `constants` say.
///
/// A function that is given an address in that memory gets a copy for it. The others stay as they are.
pub fn specialise(template: &Program, constants: &Constants) -> Result<Program> {
    let plain = |function: usize| Instance { function, known: vec![None; template.functions[function].parameters] };
    let (mut instances, mut functions) = (IndexSet::from([plain(0)]), Vec::new());
    while let Some(instance) = instances.get_index(functions.len()).cloned() {
        let mut function = template.functions[instance.function].clone();
        if functions.is_empty() || instance != plain(instance.function) {
            let flow = flow::Flow::new(&function.code)?;
            let mut graph = evaluate::run(&flow, &instance, template, constants, &mut instances)?;
            analyse::remove_unused(&mut graph);
            if constants.are_concealed {
                conceal::run(&mut graph);
            }
            let analysis = analyse::run(&graph);
            function.code = emit::run(allocate::run(&graph, &analysis), &analysis, flow.addressed_stack);
        } else {
            for call in function.code.iter_mut().filter(|instruction| instruction.names_function()) {
                call.immediate = instances.insert_full(plain(call.immediate as usize)).0 as i32;
            }
        }
        functions.push(function);
    }
    Ok(Program { functions })
}

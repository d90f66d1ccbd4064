//! A program as its functions, which the kernel takes end to end.

use indexmap::IndexSet;

use super::instruction::Instruction;

#[derive(Clone, Debug)]
pub struct Function {
    /// Its calls name other functions by their indexes in the program.
    pub(super) code: Vec<Instruction>,
    /// The id of its type in the object's BTF.
    pub type_id: u32,
    pub(super) parameters: usize,
}

/// The first function is the main one.
#[derive(Clone, Debug)]
pub struct Program {
    pub(super) functions: Vec<Function>,
}

impl Program {
    /// Cuts linked code at the start of each function, which comes with its type and the number of its parameters.
    pub fn new(code: &[u64], functions: &[(usize, u32, usize)]) -> Self {
        let decode = |at: usize| match Instruction::from(code[at]) {
            call if call.names_function() => {
                let target = at.wrapping_add_signed(call.immediate as isize + 1);
                Instruction { immediate: functions.partition_point(|&(start, ..)| start < target) as i32, ..call }
            }
            other => other,
        };
        let ends = functions.iter().skip(1).map(|&(start, ..)| start).chain([code.len()]);
        let function = |(&(start, type_id, parameters), end)| Function {
            code: (start..end).map(decode).collect(),
            type_id,
            parameters,
        };
        Self { functions: functions.iter().zip(ends).map(function).collect() }
    }

    /// Gives the code, and the start and the type of each function. The verifier refuses one that nothing calls.
    pub fn link(&self) -> (Vec<u64>, Vec<[u32; 2]>) {
        let (mut reached, mut starts, mut length) = (IndexSet::from([0]), Vec::new(), 0);
        while let Some(Function { code, type_id, .. }) = reached.get_index(starts.len()).map(|&at| &self.functions[at])
        {
            reached.extend(code.iter().filter(|it| it.names_function()).map(|call| call.immediate as usize));
            starts.push([length, *type_id]);
            length += code.len() as u32;
        }
        let encode = |(at, &instruction): (i32, &Instruction)| match instruction.names_function() {
            true => {
                let [start, _] =
                    starts[reached.get_index_of(&(instruction.immediate as usize)).expect("it is reached")];
                u64::from(Instruction { immediate: start as i32 - at - 1, ..instruction })
            }
            false => instruction.into(),
        };
        ((0..).zip(reached.iter().flat_map(|&index| &self.functions[index].code)).map(encode).collect(), starts)
    }
}

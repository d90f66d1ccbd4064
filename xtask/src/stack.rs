//! Measures the stack of every call chain in a BPF object, as the verifier does.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow, ensure};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind, SymbolKind};

/// The verifier allows this many bytes for all the frames of a chain together.
const LIMIT: u64 = 512;
/// This many stay free, for the features to come.
const RESERVE: u64 = 160;
/// It is never loaded. The daemon gives each program that it makes of this a frame of its own.
const TEMPLATE: &str = "limiter_fast";
/// Linux 6.1 rounds each frame up to this.
const ALIGNMENT: u64 = 32;

const FRAME_POINTER: u8 = 10;
const MOVE: u8 = 0xbf;
const ADD: u8 = 0x07;
const CALL: u8 = 0x85;
const LOAD_WIDE: u8 = 0x18;
/// The source register of a call to a function of the object, and not to a helper.
const LOCAL: u8 = 1;

#[derive(Clone, Copy)]
struct Instruction {
    opcode: u8,
    destination: u8,
    source: u8,
    offset: i16,
    immediate: i32,
}

impl From<&[u8; 8]> for Instruction {
    fn from(&[opcode, registers, low, high, a, b, c, d]: &[u8; 8]) -> Self {
        let (offset, immediate) = (i16::from_le_bytes([low, high]), i32::from_le_bytes([a, b, c, d]));
        Self { opcode, destination: registers & 15, source: registers >> 4, offset, immediate }
    }
}

/// The index of a section, and an offset in it.
type Address = (usize, u64);

struct Function {
    name: String,
    frame: u64,
    /// The functions that it calls, or hands to a helper as callbacks.
    callees: Vec<Address>,
}

/// The functions of one chain, each with the size of its frame.
pub struct Chain(Vec<(String, u64)>);

impl Chain {
    fn bytes(&self) -> u64 {
        self.0.iter().map(|(_, frame)| frame.max(&1).next_multiple_of(ALIGNMENT)).sum()
    }

    /// Fails if it leaves less than the reserve free.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.bytes() + RESERVE <= LIMIT,
            "{self}, and {RESERVE} must stay free\n  fix: move work out of the largest frame, into a subprogram beside it"
        );
        Ok(())
    }
}

impl std::fmt::Display for Chain {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let frames: Vec<_> = self.0.iter().map(|(name, frame)| format!("{name} {frame}")).collect();
        write!(
            formatter,
            "the deepest call chain uses {} of {LIMIT} bytes of stack ({})",
            self.bytes(),
            frames.join(", ")
        )
    }
}

pub fn deepest(object: &[u8]) -> Result<Chain> {
    fn from(functions: &BTreeMap<Address, Function>, function: &Function) -> Chain {
        let callees = function.callees.iter().map(|callee| from(functions, &functions[callee]));
        let rest = callees.max_by_key(Chain::bytes).into_iter().flat_map(|chain| chain.0);
        Chain([(function.name.clone(), function.frame)].into_iter().chain(rest).collect())
    }
    let functions = functions(object).map_err(|error| anyhow!("cannot read the BPF object: {error}"))?;
    let chains =
        functions.values().filter(|function| function.name != TEMPLATE).map(|function| from(&functions, function));
    chains.max_by_key(Chain::bytes).context("the BPF object has no code")
}

fn functions(object: &[u8]) -> object::Result<BTreeMap<Address, Function>> {
    let (file, mut functions) = (object::File::parse(object)?, BTreeMap::new());
    for symbol in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let Some(index) = symbol.section_index() else { continue };
        let section = file.section_by_index(index)?;
        let mut to_code = HashMap::new();
        for (at, relocation) in section.relocations() {
            let RelocationTarget::Symbol(target) = relocation.target() else { continue };
            let target = file.symbol_by_index(target)?;
            if let Some(index) = target.section_index()
                && file.section_by_index(index)?.kind() == SectionKind::Text
            {
                to_code.insert(at, (index.0, target.address()));
            }
        }
        let code = section.data_range(symbol.address(), symbol.size())?.unwrap_or_default();
        let code: Vec<_> = code.as_chunks().0.iter().map(Instruction::from).collect();
        let callees = (symbol.address()..).step_by(8).zip(&code).filter_map(|(at, instruction)| {
            let (immediate, relocated) = (i64::from(instruction.immediate), to_code.get(&at).copied());
            let ((section, base), distance) = match (instruction.opcode, instruction.source) {
                (CALL, LOCAL) => (relocated.unwrap_or((index.0, at)), 8 * (immediate + 1)),
                (LOAD_WIDE, _) => (relocated?, immediate),
                _ => return None,
            };
            Some((section, base.wrapping_add_signed(distance)))
        });
        let function = Function { name: symbol.name()?.into(), frame: frame(&code), callees: callees.collect() };
        functions.insert((index.0, symbol.address()), function);
    }
    Ok(functions)
}

/// Gives the furthest that the code reaches below the frame pointer, by an access or by taking an address.
fn frame(code: &[Instruction]) -> u64 {
    const CLASS: u8 = 7;
    let reach = |(at, instruction): (usize, &Instruction)| match instruction.opcode & CLASS {
        1 if instruction.source == FRAME_POINTER => instruction.offset.into(),
        2 | 3 if instruction.destination == FRAME_POINTER => instruction.offset.into(),
        _ if instruction.opcode == MOVE && instruction.source == FRAME_POINTER => {
            let is_offset = |next: &&Instruction| next.opcode == ADD && next.destination == instruction.destination;
            code[at..].iter().find(is_offset).map_or(0, |add| add.immediate)
        }
        _ => 0,
    };
    code.iter().enumerate().map(reach).min().unwrap_or(0).min(0).unsigned_abs().into()
}

//! Random programs give the same results before and after, in an interpreter that shares no arithmetic with the rest.

use std::collections::HashMap;

use aya_obj::generated::bpf_func_id::BPF_FUNC_ktime_get_ns;
use fastrand::Rng;

use super::{
    instruction::{self as bpf, Instruction},
    *,
};

/// The map whose words are constants, and the one that has the inputs and takes the results.
const FIXED: i32 = 1;
const VARYING: i32 = 2;
const WORDS: i16 = 8;
/// A program has this many variables on its stack, beside those in the registers below the next.
const SPILLED: i16 = 12;
const POINTER: u8 = 8;
const COUNTER: u8 = 9;

fn address(descriptor: i32, word: i16) -> u64 {
    ((descriptor as u64) << 40) + 8 * word as u64
}

/// Runs a program of one function, in which every access has 64 bits.
fn interpret(code: &[u64], memory: &mut HashMap<u64, u64>) -> u64 {
    let (mut r, mut at) = ([0xdead_u64; 11], 0);
    r[10] = 1 << 20;
    loop {
        let Instruction { opcode, destination, source, offset, immediate } = code[at].into();
        let (d, s, is_narrow) = (usize::from(destination), usize::from(source), matches!(opcode & 7, 4 | 6));
        let b = if opcode & 8 == 0 { immediate as u64 } else { r[s] };
        let (a, b, by) = if is_narrow { (r[d] as u32 as u64, b as u32 as u64, b % 32) } else { (r[d], b, b % 64) };
        let [sa, sb] = [a, b].map(|it| if is_narrow { (it as i32).into() } else { it as i64 });
        let place = |base: u64| base.wrapping_add_signed(offset.into());
        at += 1;
        match opcode {
            0x18 => {
                let high = code[at] >> 32;
                r[d] = if source == 0 { high << 32 | immediate as u32 as u64 } else { address(immediate, 0) + high };
                at += 1;
            }
            0x79 => r[d] = memory[&place(r[s])],
            0x7a => _ = memory.insert(place(r[d]), immediate as u64),
            0x7b => _ = memory.insert(place(r[d]), r[s]),
            0xdb => {
                let old = memory[&place(r[d])];
                let (new, to) = if immediate == 1 {
                    (old.wrapping_add(r[s]), s)
                } else {
                    (if old == r[0] { r[s] } else { old }, 0)
                };
                memory.insert(place(r[d]), new);
                r[to] = old;
            }
            0x85 => r[..6].copy_from_slice(&[77, 0xdead, 0xdead, 0xdead, 0xdead, 0xdead]),
            0x95 => return r[0],
            _ if matches!(opcode & 7, 5 | 6) => {
                let is_taken = [
                    true,
                    a == b,
                    a > b,
                    a >= b,
                    false,
                    a != b,
                    sa > sb,
                    sa >= sb,
                    false,
                    false,
                    a < b,
                    a <= b,
                    sa < sb,
                    sa <= sb,
                ];
                at = at.wrapping_add_signed(if is_taken[usize::from(opcode >> 4)] { offset.into() } else { 0 });
            }
            _ => {
                let result = match opcode >> 4 {
                    0 => a.wrapping_add(b),
                    1 => a.wrapping_sub(b),
                    2 => a.wrapping_mul(b),
                    3 => a.checked_div(b).unwrap_or(0),
                    4 => a | b,
                    5 => a & b,
                    6 => a << by,
                    7 => a >> by,
                    8 => a.wrapping_neg(),
                    9 => a.checked_rem(b).unwrap_or(a),
                    10 => a ^ b,
                    11 => b,
                    _ => (sa >> by) as u64,
                };
                r[d] = if is_narrow { result as u32 as u64 } else { result };
            }
        }
    }
}

fn instruction(opcode: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> Instruction {
    Instruction { opcode, destination, source, offset, immediate }
}

fn number(random: &mut Rng) -> u64 {
    [random.u64(..5), 1 << random.u32(..64), (1 << random.u32(..64)) - 1, 32, random.u64(..)][random.usize(..5)]
}

/// Makes an access to a word of a map.
fn access(descriptor: i32, access: Instruction) -> Vec<Instruction> {
    vec![instruction(bpf::LOAD_WIDE, POINTER, bpf::OF_MAP_VALUE, 0, descriptor), Instruction::default(), access]
}

fn reload(register: u8, slot: i16) -> Instruction {
    instruction(0x79, register, 10, -8 * slot, 0)
}

/// Makes some statements, with branches nested this deep, and if `may_loop` with loops.
fn statements(random: &mut Rng, depth: u32, may_loop: bool) -> Vec<Instruction> {
    let mut code = Vec::new();
    for _ in 0..random.usize(2..14) {
        let (a, b, word, slot) =
            (random.u8(..POINTER), random.u8(..POINTER), 8 * random.i16(0..WORDS), random.i16(1..=SPILLED));
        let (form, immediate) = (random.u8(..2) * 8, number(random) as i32);
        let b_or_none = if form == 0 { 0 } else { b };
        code.extend(match random.u8(..if depth == 0 { 14 } else { 18 }) {
            0..8 => {
                let code = [0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12][random.usize(..12)] << 4;
                vec![instruction(
                    code | form | [4, 7, 7][random.usize(..3)],
                    a,
                    b_or_none,
                    0,
                    immediate * i32::from(form == 0),
                )]
            }
            8 => access([FIXED, VARYING][random.usize(..2)], instruction(0x79, a, POINTER, word, 0)),
            9 => access(VARYING, instruction(0x7b, POINTER, a, word, 0)),
            10 => access(VARYING, instruction(0xdb, POINTER, a, word, [1, bpf::COMPARE_EXCHANGE][random.usize(..2)])),
            11 => vec![instruction(0x7b, 10, a, -8 * slot, 0)],
            12 => vec![reload(a, slot)],
            13 => {
                let call = instruction(bpf::CALL, 0, 0, 0, BPF_FUNC_ktime_get_ns as i32);
                [call].into_iter().chain((1..6).map(|register| reload(register, register.into()))).collect()
            }
            14 if may_loop => {
                let body = statements(random, depth - 1, false);
                let end =
                    [instruction(0x07, COUNTER, 0, 0, 1), instruction(0xa5, COUNTER, 0, -2 - body.len() as i16, 3)];
                [&[instruction(0xb7, COUNTER, 0, 0, 0)][..], &body, &end].concat()
            }
            _ => {
                let [one, other] = [(); 2].map(|()| statements(random, depth - 1, may_loop));
                let code = [1, 2, 3, 5, 6, 7, 10, 11, 12, 13][random.usize(..10)] << 4 | form | random.u8(5..=6);
                let branch = instruction(code, a, b_or_none, one.len() as i16 + 1, immediate * i32::from(form == 0));
                [&[branch][..], &one, &[instruction(bpf::GOTO, 0, 0, other.len() as i16, 0)], &other].concat()
            }
        });
    }
    code
}

/// Its result depends on every variable.
fn program(random: &mut Rng) -> Vec<u64> {
    let mut code = Vec::new();
    for slot in 1..=SPILLED {
        code.extend(access([FIXED, VARYING][random.usize(..2)], instruction(0x79, 0, POINTER, slot % WORDS * 8, 0)));
        code.push(instruction(0x7b, 10, 0, -8 * slot, 0));
    }
    code.extend((0..POINTER).map(|register| reload(register, 1 + i16::from(register))));
    code.extend(statements(random, 3, true));
    let mix = |register| [instruction(0x27, 0, 0, 0, 0x0101_0193), instruction(0x0f, 0, register, 0, 0)];
    code.extend((1..POINTER).flat_map(mix));
    (1..=SPILLED).for_each(|slot| code.extend([reload(1, slot)].into_iter().chain(mix(1))));
    code.into_iter().chain([instruction(bpf::EXIT, 0, 0, 0, 0)]).map(u64::from).collect()
}

#[test]
fn a_specialised_program_gives_the_same_result_and_leaves_the_same_memory() {
    for seed in 0..1500 {
        let random = &mut Rng::with_seed(seed);
        let (template, fixed) = (program(random), [(); WORDS as usize].map(|()| number(random)));
        let memory = vec![ConstantMemory { descriptor: FIXED, offset: 0, bytes: bytemuck::bytes_of(&fixed) }];
        let constants = Constants { memory, arrays: Vec::new(), are_concealed: seed % 3 == 0 };
        let (specialised, _) = specialise(&Program::new(&template, &[(0, 0, 1)]), &constants).unwrap().link();
        for _ in 0..8 {
            let inputs = [(); WORDS as usize].map(|()| number(random));
            let run = |code, fixed: &[u64]| {
                let words = |descriptor, words: &[u64]| {
                    Vec::from_iter((0..).map(|at| address(descriptor, at)).zip(words.to_vec()))
                };
                let mut memory = [words(FIXED, fixed), words(VARYING, &inputs)].concat().into_iter().collect();
                (interpret(code, &mut memory), Vec::from_iter((0..WORDS).map(|at| memory[&address(VARYING, at)])))
            };
            // It has no need of the constants' memory.
            assert_eq!(run(&specialised, &[]), run(&template, &fixed), "seed {seed}");
        }
    }
}

#[test]
fn a_jump_over_more_than_its_offset_can_hold_still_arrives() {
    let mut code = access(VARYING, instruction(0x79, 0, POINTER, 0, 0));
    let body = [instruction(0x27, 0, 0, 0, 3), instruction(0x07, 0, 0, 0, 1), instruction(0x07, COUNTER, 0, 0, 1)];
    code.extend([instruction(0xb7, COUNTER, 0, 0, 0), instruction(0x15, 0, 0, 4, 0)].into_iter().chain(body));
    code.extend([
        instruction(0xa5, COUNTER, 0, -4, 20_000),
        instruction(0x07, 0, 0, 0, 5),
        instruction(bpf::EXIT, 0, 0, 0, 0),
    ]);
    let template = Vec::from_iter(code.into_iter().map(u64::from));
    let (specialised, _) = specialise(&Program::new(&template, &[(0, 0, 1)]), &Constants::default()).unwrap().link();
    assert!(specialised.len() > 40_000);
    for input in [0, 7] {
        let run = |code| interpret(code, &mut [(address(VARYING, 0), input)].into());
        assert_eq!(run(&specialised), run(&template));
    }
}

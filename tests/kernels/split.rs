//! On the CPU, a kernel that is split at its barriers gives what it gives on fibers. Most kernels are in `split.cu`.

use std::collections::HashSet;

use anyaccel::{Device, Grid, Program};
use anyaccel_attributes::compiler_test;
use fastrand::Rng;

use crate::{cpu, words};

const SOURCE: &str = include_str!("split.cu");
const BLOCKS: [[usize; 3]; 6] = [[1, 1, 1], [64, 1, 1], [77, 1, 1], [5, 7, 3], [32, 8, 1], [1024, 1, 1]];

/// Runs a kernel both ways in blocks of several shapes, and says whether it was split.
fn compare(source: &str, name: &str, device: Device) -> bool {
    let (programs, mut is_split) =
        ([Program::source(source), Program::source(source).define("FIBERS", 1)], true);
    for threads in BLOCKS {
        let len = 1 + 3 * threads.iter().product::<usize>();
        let [found, expected] = programs
            .each_ref()
            .map(|program| words(program, name, Grid::new([3], threads), len, device).unwrap());
        assert_eq!(expected[0], 0, "{name} was split, so nothing is compared");
        assert!(found[1..] == expected[1..], "{name} in blocks of {threads:?}: {found:?} for {expected:?}");
        is_split &= found[0] == 1;
    }
    is_split
}

#[compiler_test]
fn kernels_are_split_only_where_that_changes_no_result() {
    let (split, others) = SOURCE.split_once("These stay on fibers").unwrap();
    for lanes in [32, 64] {
        let device = cpu(|settings| settings.cpu_warp_size = lanes);
        for (text, expected) in [(split, true), (others, false)] {
            for definition in text.split("__global__ void ").skip(1) {
                let name = definition.split_once('(').unwrap().0;
                assert_eq!(compare(SOURCE, name, device), expected, "{name}");
            }
        }
    }
}

#[compiler_test]
fn a_program_whose_split_form_does_not_compile_runs_on_fibers() {
    // The operator's write is not seen, and the compiler refuses it.
    let source = format!(
        "{}
        struct Adder {{ __device__ void operator>>(unsigned& value) const {{ value += 3; }} }};
        __global__ void hides_a_write(unsigned* out) {{
            START
            unsigned value = 1;
            if (own() % 2) Adder() >> value;
            __syncthreads();
            note(out, value);
        }}",
        prelude()
    );
    assert!(!compare(&source, "hides_a_write", cpu(|_| ())));
}

#[compiler_test]
fn a_large_program_is_compiled_in_parts_unless_it_has_a_variable() {
    // Each loop over threads repeats this name, which makes the split source long and leaves it quick to compile.
    let long = "n".repeat(30_000);
    let mut source = format!("#define thread {long}\n__device__ void helper() {{}}\n");
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    for (number, name) in names.iter().enumerate() {
        source += &format!(
            "__global__ void {name}(unsigned* out) {{
                unsigned thread = threadIdx.x;
                out[0] = __syncthreads_count(thread < {number});
                out[1] = __syncthreads_count(thread < 9) + COUNT;
                if (thread == 0) out[2] = (size_t)helper >> 12, out[3] = anyaccel::cpu::runs_block;
            }}\n"
        );
    }
    let device = cpu(|_| ());
    for has_variable in [false, true] {
        let start = match has_variable {
            false => "#define COUNT 0",
            true => "static __device__ unsigned count;\n#define COUNT atomicAdd(&count, 1)",
        };
        let (program, mut places) = (Program::source(&format!("{start}\n{source}")), HashSet::new());
        for (number, name) in (0..).zip(names) {
            let found = words(&program, name, Grid::new([1], [16]), 4, device).unwrap();
            let counted = if has_variable { 16 * number + 15 } else { 0 };
            assert_eq!([found[0], found[1], found[3]], [number, 9 + counted, 1], "{name}");
            places.insert(found[2]);
        }
        assert_eq!(places.len() == 1, has_variable, "{places:?}");
    }
}

fn prelude() -> &'static str {
    SOURCE.split_once("// ---- These are split").unwrap().0
}

/// Writes random code that has no race, and has its meetings where all threads that are left come to them.
struct Author {
    random: Rng,
    /// The variables in scope, and whether each is the same in all threads.
    variables: Vec<(String, bool)>,
    names: usize,
}

#[derive(Clone, Copy)]
struct Place {
    depth: usize,
    is_uniform: bool,
    /// Within a loop, whether all threads must leave it together.
    loop_is_uniform: Option<bool>,
}

impl Author {
    fn value(&mut self, is_uniform: bool) -> String {
        let operands: Vec<&str> =
            self.variables.iter().filter(|v| v.1 || !is_uniform).map(|v| &*v.0).collect();
        let indices = if is_uniform { ["blockIdx.x", "threads()"] } else { ["own()", "threadIdx.x"] };
        let [a, b] =
            [(); 2].map(|()| *self.random.choice([&operands[..], &indices].concat().iter()).unwrap());
        format!("({a} {} {b} * {}u)", self.random.choice(["+", "^", "-"]).unwrap(), self.random.u32(..4))
    }

    fn declare(&mut self, is_uniform: bool) -> String {
        self.names += 1;
        self.variables.push((format!("v{}", self.names), is_uniform));
        format!("v{}", self.names)
    }

    fn block(&mut self, place: Place) -> String {
        let outer = self.variables.len();
        let count = self.random.usize(2..if place.depth == 0 { 12 } else { 5 });
        let mut text: String =
            (0..count).map(|_| self.statement(Place { depth: place.depth + 1, ..place })).collect();
        text += &format!("note(out, {});", self.value(false));
        self.variables.truncate(outer);
        format!("{{ {text} }}\n")
    }

    fn statement(&mut self, place: Place) -> String {
        let is_uniform = self.random.bool();
        let (value, other) = (self.value(is_uniform), self.value(false));
        let test = if self.random.bool() { format!("{value} % 4 == 1") } else { format!("{value} < 90") };
        let inner = Place { is_uniform: place.is_uniform && is_uniform, ..place };
        match self.random.usize(..if place.depth < 4 { 11 } else { 7 }) {
            0 | 1 => format!("unsigned {} = {value};", self.declare(is_uniform)),
            2 | 3 => {
                let can_change = |v: &&(String, bool)| v.0.starts_with('v') && (!v.1 || inner.is_uniform);
                let targets: Vec<_> = self.variables.iter().filter(can_change).collect();
                self.random.choice(targets).map_or(String::new(), |v| format!("{} += {value};", v.0))
            }
            4 if place.is_uniform => format!(
                "s[own()] = {other}; __syncthreads(); note(out, s[{value} % threads()]); __syncthreads();
                 note(out, __shfl_down_sync(~0u, {other}, 3));"
            ),
            5 if place.loop_is_uniform.is_some_and(|must| !must || inner.is_uniform) => {
                format!("if ({test}) {};", self.random.choice(["break", "continue"]).unwrap())
            }
            4 | 5 => format!("note(out, {other});"),
            6 => format!("if (({other} + blockIdx.x) % 23 == 5) return;"),
            7 | 8 => format!("if ({test}) {} else {}", self.block(inner), self.block(inner)),
            _ => {
                self.names += 1;
                let (counter, inner) = (
                    format!("i{}", self.names),
                    Place { is_uniform: inner.is_uniform && self.random.bool(), ..inner },
                );
                self.variables.push((counter.clone(), is_uniform));
                let body = self.block(Place { loop_is_uniform: Some(inner.is_uniform), ..inner });
                self.variables.pop();
                format!("for (int {counter} = {value} % 64; {counter} < 70; {counter} += 29) {body}")
            }
        }
    }
}

#[compiler_test]
fn random_kernels_give_the_same_split_as_on_fibers() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut author = Author { random: Rng::with_seed(seed), variables: Vec::new(), names: 0 };
    let (mut source, names) = (prelude().to_owned(), ["a", "b", "c", "d", "e", "f"]);
    for name in names {
        let body = author.block(Place { depth: 0, is_uniform: true, loop_is_uniform: None });
        source += &format!(
            "__global__ void {name}(unsigned* out) {{ START __shared__ unsigned s[1024]; s[own()] = 0; __syncthreads(); {body} }}\n"
        );
    }
    let device = cpu(|_| ());
    assert!(names.iter().all(|name| compare(&source, name, device)), "{source}");
}

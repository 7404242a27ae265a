//! A register machine that evaluates a tape with SIMD.

use std::cell::Cell;

use raphson_dsl::{Function, Inputs, MAX_AXES, Op, Tape};

use super::kernel::{Column, Job, call_input};
use super::simd::{self, LANES, Real, dispatch_simd};

/// The SIMD vectors in one register: enough to amortize an instruction's dispatch, and few enough to stay in cache.
const MAX_VECTORS_PER_REGISTER: usize = 16;

/// The elements are `Cell`s because an instruction's destination may also be one of its operands.
type Register<'a> = &'a [Cell<Real>];

thread_local! {
    /// Reused between calls without clearing, since every register is written before it is read.
    static REGISTER_MEMORY: Cell<Vec<Real>> = const { Cell::new(Vec::new()) };
}

/// A tape after register allocation.
#[derive(Clone, Debug)]
pub(super) struct Bytecode {
    /// One for each step of the tape. The tape's inputs come first, in the order of a job's columns.
    instructions: Vec<Instruction>,
    register_count: usize,
    output_registers: Vec<usize>,
}

#[derive(Clone, Debug)]
struct Instruction {
    op: Op,
    operands: [usize; MAX_AXES],
    destination: usize,
}

impl Bytecode {
    /// Allocates a register for each step, reusing those whose last reader has run.
    pub fn compile(tape: &Tape) -> Self {
        const NEVER: usize = usize::MAX;
        let mut release_after = vec![0; tape.steps.len()];
        for (index, step) in tape.steps.iter().enumerate() {
            for argument in step.args() {
                release_after[argument] = index;
            }
        }
        for &output in &tape.outputs {
            release_after[output] = NEVER;
        }

        let mut instructions: Vec<Instruction> = Vec::new();
        let mut free_registers = Vec::new();
        let mut register_count = 0;
        for (index, step) in tape.steps.iter().enumerate() {
            let mut operands = [0; MAX_AXES];
            for (operand, argument) in operands.iter_mut().zip(step.args()) {
                *operand = instructions[argument].destination;
                if release_after[argument] == index {
                    // An argument that is repeated, as in `x*x`, must be released only once.
                    release_after[argument] = NEVER;
                    free_registers.push(*operand);
                }
            }
            let destination = free_registers.pop().unwrap_or(register_count);
            register_count = register_count.max(destination + 1);
            instructions.push(Instruction { op: step.op, operands, destination });
        }
        let output_registers = tape.outputs.iter().map(|&output| instructions[output].destination).collect();
        Self { instructions, register_count, output_registers }
    }

    pub fn execute(&self, job: Job) {
        let Job { point_count, columns, inputs, outputs } = job;
        let register_stride = point_count.div_ceil(LANES).min(MAX_VECTORS_PER_REGISTER);
        let mut memory = REGISTER_MEMORY.take();
        memory.resize(memory.len().max(self.register_count * register_stride), Real::default());
        let register_file = Cell::from_mut(memory.as_mut_slice()).as_slice_of_cells();
        dispatch_simd(
            #[inline(always)]
            || {
                for first_point in (0..point_count).step_by(MAX_VECTORS_PER_REGISTER * LANES) {
                    let vector_count = (point_count - first_point).div_ceil(LANES).min(MAX_VECTORS_PER_REGISTER);
                    let register = |index: usize| &register_file[index * register_stride..][..vector_count];
                    for (index, instruction) in self.instructions.iter().enumerate() {
                        let destination = register(instruction.destination);
                        if let Op::Var(_) = instruction.op {
                            load_register(columns[index], first_point, destination);
                        } else {
                            let [a, b, c, d] = instruction.operands;
                            let operands = [register(a), register(b), register(c), register(d)];
                            apply_operation(instruction.op, operands, destination, inputs);
                        }
                    }
                    for (output, &index) in outputs.chunks_exact_mut(point_count).zip(&self.output_registers) {
                        store_register(register(index), &mut output[first_point..]);
                    }
                }
            },
        );
        REGISTER_MEMORY.set(memory);
    }
}

/// Complete vectors are copied without a length check on each.
#[inline(always)]
fn load_register(column: Column, first_point: usize, destination: Register) {
    let (complete_vectors, _) = match column {
        Column::PerPoint(values) => values[first_point..].as_chunks(),
        Column::Constant(_) => Default::default(),
    };
    for (vector, &lanes) in destination.iter().zip(complete_vectors) {
        vector.set(Real(lanes));
    }
    if let Some(remaining @ [_, ..]) = destination.get(complete_vectors.len()..) {
        let last_vector = column.load(first_point + complete_vectors.len() * LANES);
        for vector in remaining {
            vector.set(last_vector);
        }
    }
}

#[inline(always)]
fn store_register(source: Register, output: &mut [f64]) {
    let (complete_vectors, remainder) = output.as_chunks_mut();
    for (lanes, vector) in complete_vectors.iter_mut().zip(source) {
        Real(*lanes) = vector.get();
    }
    if let Some(last_vector) = source.get(complete_vectors.len()) {
        last_vector.get().store(remainder);
    }
}

#[inline(always)]
fn apply_operation(op: Op, [a, b, c, d]: [Register; MAX_AXES], destination: Register, inputs: &dyn Inputs) {
    macro_rules! for_each_vector {
        ($k:ident => $value:expr) => {
            for $k in 0..destination.len() {
                destination[$k].set($value);
            }
        };
    }
    match op {
        Op::Const(bits) => for_each_vector!(k => f64::from_bits(bits).into()),
        Op::Neg => for_each_vector!(k => -a[k].get()),
        Op::Add => for_each_vector!(k => a[k].get() + b[k].get()),
        Op::Sub => for_each_vector!(k => a[k].get() - b[k].get()),
        Op::Mul => for_each_vector!(k => a[k].get() * b[k].get()),
        Op::Div => for_each_vector!(k => a[k].get() / b[k].get()),
        Op::Pow => for_each_vector!(k => a[k].get().powf(b[k].get())),
        Op::Powi(n) => for_each_vector!(k => a[k].get().powi(n)),
        Op::Atan2 => for_each_vector!(k => a[k].get().atan2(b[k].get())),
        Op::Min => for_each_vector!(k => a[k].get().min(b[k].get())),
        Op::Max => for_each_vector!(k => a[k].get().max(b[k].get())),
        Op::Less => for_each_vector!(k => simd::less(a[k].get(), b[k].get())),
        Op::LessEq => for_each_vector!(k => simd::less_eq(a[k].get(), b[k].get())),
        Op::Select => for_each_vector!(k => simd::select(a[k].get(), b[k].get(), c[k].get())),
        Op::Function(function) => match function {
            Function::Sin => for_each_vector!(k => a[k].get().sin()),
            Function::Cos => for_each_vector!(k => a[k].get().cos()),
            Function::Tan => for_each_vector!(k => a[k].get().tan()),
            Function::Asin => for_each_vector!(k => a[k].get().asin()),
            Function::Acos => for_each_vector!(k => a[k].get().acos()),
            Function::Atan => for_each_vector!(k => a[k].get().atan()),
            Function::Sinh => for_each_vector!(k => a[k].get().sinh()),
            Function::Cosh => for_each_vector!(k => a[k].get().cosh()),
            Function::Tanh => for_each_vector!(k => a[k].get().tanh()),
            Function::Sech => for_each_vector!(k => simd::sech(a[k].get())),
            Function::Exp => for_each_vector!(k => a[k].get().exp()),
            Function::Ln => for_each_vector!(k => a[k].get().ln()),
            Function::Sqrt => for_each_vector!(k => a[k].get().sqrt()),
            Function::Abs => for_each_vector!(k => a[k].get().abs()),
            Function::Sign => for_each_vector!(k => simd::sign(a[k].get())),
            Function::Erf => for_each_vector!(k => simd::erf(a[k].get())),
        },
        Op::Input(call) => {
            for_each_vector!(k => call_input(inputs, call, &[a, b, c, d].map(|operand| operand[k].get())[..call.arity]))
        }
        Op::Var(_) | Op::Pi | Op::Integral | Op::Jump => unreachable!("{op:?} is not an arithmetic instruction"),
    }
}

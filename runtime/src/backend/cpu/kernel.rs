//! Evaluates a tape at many points, through the interpreter or through the Rust that the macro generated from it.

use raphson_dsl::{InputCall, Inputs, MAX_AXES, MultiIndex, Tape, Var};

use super::interpreter::Bytecode;
use super::simd::{LANES, Real, dispatch_simd};

/// The values of one input of a kernel.
#[derive(Clone, Copy)]
pub(crate) enum Column<'a> {
    /// One value for all points.
    Constant(f64),
    /// One value per point.
    PerPoint(&'a [f64]),
}

impl Column<'_> {
    #[inline(always)]
    pub(super) fn load(self, first_point: usize) -> Real {
        match self {
            Self::Constant(value) => value.into(),
            Self::PerPoint(values) => Real::load(&values[first_point..]),
        }
    }
}

/// The arguments of one call of a kernel. Output `k` at point `i` is written to `outputs[k*point_count + i]`.
pub struct Job<'a> {
    pub(super) point_count: usize,
    pub(super) columns: &'a [Column<'a>],
    pub(super) inputs: &'a dyn Inputs,
    pub(super) outputs: &'a mut [f64],
}

/// A kernel that the macro generated.
pub type Generated = fn(Job);
/// The callback through which generated code evaluates an `input`, given its index, derivative orders and arguments.
pub type Input<'a> = &'a dyn Fn(usize, [u8; MAX_AXES], &[Real]) -> Real;

pub(super) fn call_input(inputs: &dyn Inputs, call: InputCall, arguments: &[Real]) -> Real {
    let lane_arguments = |lane: usize| std::array::from_fn(|k| arguments.get(k).map_or(0.0, |Real(lanes)| lanes[lane]));
    Real(std::array::from_fn(|lane| inputs.call(call, lane_arguments(lane))))
}

/// Evaluates a generated function, with `I` inputs and `O` outputs, at a job's points.
#[inline(always)]
pub fn run<const I: usize, const O: usize>(job: Job, function: impl Fn(&[Real; I], Input) -> [Real; O]) {
    let Job { point_count, columns, inputs, outputs } = job;
    let evaluate_input = |input, orders, arguments: &[Real]| {
        call_input(inputs, InputCall { input, orders: MultiIndex(orders), arity: arguments.len() }, arguments)
    };
    dispatch_simd(
        #[inline(always)]
        || {
            let mut arguments = [Real::default(); I];
            for first_point in (0..point_count).step_by(LANES) {
                for (argument, column) in arguments.iter_mut().zip(columns) {
                    *argument = column.load(first_point);
                }
                for (k, result) in function(&arguments, &evaluate_input).into_iter().enumerate() {
                    result.store(&mut outputs[k * point_count + first_point..(k + 1) * point_count]);
                }
            }
        },
    );
}

/// A tape, with the code that evaluates it on the CPU.
#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    pub tape: Tape,
    implementation: Implementation,
}

#[derive(Clone, Debug)]
enum Implementation {
    Generated(Generated),
    Interpreted(Bytecode),
}

impl Kernel {
    pub fn generated(tape: &Tape, function: Generated) -> Self {
        Self { tape: tape.clone(), implementation: Implementation::Generated(function) }
    }

    pub fn interpreted(tape: &Tape) -> Self {
        Self { tape: tape.clone(), implementation: Implementation::Interpreted(Bytecode::compile(tape)) }
    }

    /// Returns the outputs as `[outputs, point_count]`. `get_column` supplies each input of the tape.
    pub fn run<'a>(&self, point_count: usize, inputs: &dyn Inputs, get_column: impl Fn(Var) -> Column<'a>) -> Vec<f64> {
        let columns: Vec<_> = self.tape.inputs.iter().map(|&var| get_column(var)).collect();
        let mut outputs = vec![0.0; self.tape.outputs.len() * point_count];
        self.run_into(&mut outputs, point_count, inputs, &columns);
        outputs
    }

    /// [`Kernel::run`] into a buffer, with one column per input of the tape.
    pub fn run_into(&self, outputs: &mut [f64], point_count: usize, inputs: &dyn Inputs, columns: &[Column]) {
        let job = Job { point_count, columns, inputs, outputs };
        match &self.implementation {
            Implementation::Generated(function) => function(job),
            Implementation::Interpreted(bytecode) => bytecode.execute(job),
        }
    }
}

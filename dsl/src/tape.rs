//! Straight-line code with many outputs: the one form that is evaluated, printed as Rust and printed as CUDA.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::Interval;
use crate::expr::{Graph, Id, InputCall, MAX_AXES, Op, Point, Var};

/// One step of a tape. Its operands are the results of earlier steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instruction {
    pub op: Op,
    args: [u32; MAX_AXES],
}

impl Instruction {
    pub fn args(&self) -> impl Iterator<Item = usize> {
        self.args[..self.op.arity()].iter().map(|&arg| arg as usize)
    }
}

/// The first steps load `inputs`, in order. No step is computed twice.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tape {
    pub inputs: Vec<Var>,
    pub steps: Vec<Instruction>,
    /// The step that holds each result.
    pub outputs: Vec<usize>,
}

/// The values of a problem's `input` functions.
pub trait Inputs {
    fn call(&self, call: InputCall, at: Point) -> f64;

    /// Bounds on a call whose first argument lies in `argument`.
    fn compute_bounds(&self, _call: InputCall, _argument: Interval) -> Interval {
        Interval::ENTIRE
    }
}

/// For tapes that call no input.
pub struct NoInputs;

impl Inputs for NoInputs {
    fn call(&self, _: InputCall, _: Point) -> f64 {
        unreachable!("this tape calls no input")
    }
}

impl Tape {
    pub(crate) fn lower(graph: &mut Graph, outputs: &[Id]) -> Self {
        let mut nodes = graph.walk(outputs, |graph, id| graph.value(id).is_none());
        let var = |id| if let Op::Var(var) = graph.node(id).op { Some(var) } else { None };
        nodes.sort_by_key(|&id| (var(id).is_none(), var(id)));
        let mut tape = Self { inputs: nodes.iter().map_while(|&id| var(id)).collect(), ..Self::default() };
        let mut steps = FxHashMap::default();
        let mut step_of = |tape: &mut Self, id: Id, instruction: Option<Instruction>| {
            *steps.entry(id).or_insert_with(|| {
                let constant = Instruction { op: Op::constant(graph.value(id).unwrap_or(0.0)), args: [0; MAX_AXES] };
                tape.steps.push(instruction.unwrap_or(constant));
                tape.steps.len() - 1
            })
        };
        for id in nodes {
            let node = graph.node(id);
            let mut args = [0; MAX_AXES];
            for (arg, &operand) in args.iter_mut().zip(node.args()) {
                *arg = step_of(&mut tape, operand, None) as u32;
            }
            step_of(&mut tape, id, Some(Instruction { op: node.op, args }));
        }
        tape.outputs = outputs.iter().map(|&id| step_of(&mut tape, id, None)).collect();
        tape
    }

    /// The expression of each output. `bind` gives an expression for each variable, or returns the variable.
    pub(crate) fn load(&self, graph: &mut Graph, bind: impl Fn(Var) -> Result<Id, Var>) -> Vec<Id> {
        let mut ids = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            let args: Vec<_> = step.args().map(|index| ids[index]).collect();
            ids.push(match step.op {
                Op::Var(var) => bind(var).unwrap_or_else(|var| graph.var(var)),
                op => graph.apply(op, &args),
            });
        }
        self.outputs.iter().map(|&output| ids[output]).collect()
    }

    /// Runs the tape at one point, and hands its outputs to `read`.
    pub fn evaluate<R>(
        &self,
        var: impl Fn(Var) -> f64,
        inputs: &dyn Inputs,
        read: impl FnOnce(&mut dyn Iterator<Item = f64>) -> R,
    ) -> R {
        // Geometry calls small tapes in inner loops, where an allocation would dominate.
        let (mut small, mut large) = ([0.0; 48], Vec::new());
        let values = small.get_mut(..self.steps.len()).unwrap_or_else(|| {
            large.resize(self.steps.len(), 0.0);
            &mut large
        });
        for (index, step) in self.steps.iter().enumerate() {
            let args = step.args.map(|arg| values[arg as usize]);
            values[index] = match step.op {
                Op::Var(which) => var(which),
                Op::Input(call) => inputs.call(call, args),
                op => op.apply(args).expect("tapes hold no integral or jump"),
            };
        }
        read(&mut self.outputs.iter().map(|&step| values[step]))
    }

    /// The partial derivatives of the first `output_count` outputs, as `[variables, outputs]`.
    ///
    /// Any variable may be listed: a param, a coordinate, a normal or a state variable. All others are held fixed, and
    /// so are the input functions, although a formula for one may read the params. Where a variable is an argument of an
    /// input, the result calls that input's next derivative, which the problem may not provide.
    pub fn differentiate(&self, output_count: usize, variables: &[Var]) -> Self {
        let mut graph = Graph::new(None);
        let roots = self.load(&mut graph, Err);
        let mut derivatives = Vec::new();
        for &variable in variables {
            graph.reset_work_counter();
            derivatives.extend(graph.differentiate_by_variable(&roots[..output_count], variable));
        }
        graph.reset_work_counter();
        Self::lower(&mut graph, &derivatives)
    }

    /// Whether the results can differ from one task to the next.
    pub fn varies_by_task(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.op, Op::Var(Var::Param(_)) | Op::Input(_)))
    }
}

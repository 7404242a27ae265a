//! Evaluates tapes on a solution, at any points.

use std::collections::BTreeMap;

use raphson_dsl::{Domain, Op, Point, PointWithNormal, Side, StateVariable, Tape, Var};

use crate::backend::{Column, Kernel};
use crate::space::DiscreteFunction;

/// The number of points at which the fields' sizes are sampled.
const SIZE_SAMPLE_COUNT: usize = 128;
/// A field is zero up to its error if its size is below this multiple of that error.
const MAX_SIGNAL_TO_ERROR: f64 = 10.0;
/// A field's size at one time is at least this share of its size over all times, since it may be zero at that time.
const MIN_SHARE_OF_ALL_TIMES: f64 = 1e-6;

/// A solution's variables at some points. Each is computed when a tape first reads it.
pub(super) struct PointValues<'a> {
    domain: &'a Domain<'a>,
    function: &'a DiscreteFunction,
    /// The values of the reductions that the tapes may read.
    reductions: &'a [f64],
    pub nodes: &'a [PointWithNormal],
    columns: BTreeMap<Var, Vec<f64>>,
}

impl<'a> PointValues<'a> {
    pub fn new(
        domain: &'a Domain<'a>,
        function: &'a DiscreteFunction,
        reductions: &'a [f64],
        nodes: &'a [PointWithNormal],
    ) -> Self {
        Self { domain, function, reductions, nodes, columns: BTreeMap::new() }
    }

    /// The outputs of `kernel`, as `[outputs, points]`.
    pub fn run(&mut self, kernel: &Kernel) -> Vec<f64> {
        for &variable in &kernel.tape.inputs {
            self.get_column(variable);
        }
        kernel.run(self.nodes.len(), self.domain.inputs, |variable| Column::PerPoint(&self.columns[&variable]))
    }

    pub fn get_column(&mut self, variable: Var) -> &mut Vec<f64> {
        if !self.columns.contains_key(&variable) {
            self.add_columns(variable);
        }
        self.columns.get_mut(&variable).expect("the column has been added")
    }

    /// Adds the column of `variable`, and of the same derivative of the other components.
    fn add_columns(&mut self, variable: Var) {
        let column = match variable {
            Var::State(StateVariable::Jet { orders, side, .. }) => {
                let points: Vec<_> = self.nodes.iter().map(|node| self.move_off_cuts(node, side)).collect();
                let interleaved = self.function.derivative(orders, &points);
                let component_count = self.function.component_count;
                for component in 0..component_count {
                    let column = interleaved.iter().skip(component).step_by(component_count).copied().collect();
                    self.columns.insert(Var::State(StateVariable::Jet { component, orders, side }), column);
                }
                return;
            }
            Var::State(StateVariable::Unknown(index)) => vec![self.function.unknown_value(index); self.nodes.len()],
            Var::State(StateVariable::Integral(index)) => vec![self.reductions[index]; self.nodes.len()],
            _ => self.nodes.iter().map(|&node| self.domain.known_value(variable, node)).collect(),
        };
        self.columns.insert(variable, column);
    }

    /// A point on a cut belongs to the upper patch. This moves it to the lower one where that is the side to read.
    pub fn move_off_cuts(&self, node: &PointWithNormal, side: Side) -> Point {
        let is_split = |axis: usize| {
            let is_here = |split: &f64| (split - node.point[axis]).abs() <= self.domain.position_tolerance(axis);
            self.domain.splits(axis).into_iter().find(is_here)
        };
        std::array::from_fn(|axis| match side {
            Side::Here if node.normal[axis] > 0.0 => node.point[axis].next_down(),
            Side::Here => node.point[axis],
            Side::Upper => is_split(axis).unwrap_or(node.point[axis]),
            Side::Lower => is_split(axis).map_or(node.point[axis], f64::next_down),
        })
    }
}

/// A real expression in the fields.
#[derive(Clone, Debug)]
pub(super) struct Expression {
    /// Its first output is the value.
    pub kernel: Kernel,
}

impl Expression {
    pub fn new(tape: &Tape) -> Self {
        Self { kernel: Kernel::interpreted(tape) }
    }

    pub fn evaluate(&self, values: &mut PointValues) -> Vec<f64> {
        let mut outputs = values.run(&self.kernel);
        outputs.truncate(values.nodes.len());
        outputs
    }

    /// The kernel of its derivative in each of the variables that it reads.
    pub fn differentiate(&self) -> Kernel {
        Kernel::interpreted(&self.kernel.tape.differentiate(1, &self.kernel.tape.inputs))
    }

    /// At each point, the size that the expression would have if none of its terms cancelled or passed through zero.
    /// `derivatives` is from [`Self::differentiate`], and `field_sizes` from [`measure_field_sizes`].
    pub fn measure_terms(&self, values: &mut PointValues, derivatives: &Kernel, field_sizes: &[f64]) -> Vec<f64> {
        let domain = values.domain;
        let mut sizes: Vec<_> = self.evaluate(values).into_iter().map(f64::abs).collect();
        let derivatives = values.run(derivatives);
        for (&variable, derivatives) in self.kernel.tape.inputs.iter().zip(derivatives.chunks(sizes.len().max(1))) {
            let min_magnitude = match variable {
                Var::State(StateVariable::Jet { component, orders, .. }) => {
                    field_sizes[component] / orders.steps().map(|axis| domain.extent(axis)).product::<f64>()
                }
                Var::State(_) => 0.0,
                _ => continue,
            };
            for ((size, derivative), value) in sizes.iter_mut().zip(derivatives).zip(values.get_column(variable)) {
                let term = derivative.abs() * value.abs().max(min_magnitude);
                *size += if term.is_finite() { term } else { 0.0 };
            }
        }
        sizes
    }
}

/// The root mean square of each component, at `time` if that is given. One that vanishes gets the largest's.
pub(super) fn measure_field_sizes(
    domain: &Domain,
    [function, comparison]: [&DiscreteFunction; 2],
    time: Option<f64>,
) -> Vec<f64> {
    let program = domain.program;
    let samples = domain.samples(program.equations(), SIZE_SAMPLE_COUNT * SIZE_SAMPLE_COUNT).take(SIZE_SAMPLE_COUNT);
    let mut points: Vec<_> = samples.map(|node| node.point).collect();
    let mut sizes_over_time = vec![0.0; function.component_count];
    if let Some((axis, time)) = program.time.zip(time) {
        points.iter_mut().for_each(|point| point[axis] = time);
        sizes_over_time = measure_field_sizes(domain, [function, comparison], None);
    }
    let [values, others] = [function, comparison].map(|function| function.values(&points));
    let differences: Vec<_> = values.iter().zip(others).map(|(value, other)| value - other).collect();
    let compute_rms = |values: &[f64], component: usize| {
        let squares = values.iter().skip(component).step_by(function.component_count).map(|value| value * value);
        (squares.sum::<f64>() / points.len().max(1) as f64).sqrt()
    };
    let components = 0..function.component_count;
    let largest = components.clone().map(|component| compute_rms(&values, component)).fold(0.0, f64::max);
    let measure = |component| {
        let size = compute_rms(&values, component);
        let is_resolved = size > MAX_SIGNAL_TO_ERROR * compute_rms(&differences, component);
        f64::max(if is_resolved { size } else { largest }, MIN_SHARE_OF_ALL_TIMES * sizes_over_time[component])
    };
    components.map(measure).collect()
}

/// Whether `tape` reads `param`, or calls an input, whose formula may read it.
pub(super) fn may_read_param(tape: &Tape, param: usize) -> bool {
    tape.inputs.contains(&Var::Param(param)) || tape.steps.iter().any(|step| matches!(step.op, Op::Input(_)))
}

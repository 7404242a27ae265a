//! The values of a problem's outputs on a solution, and their errors.
//!
//! [`support`] divides each reduction's support along the solution's patches and the geometry. [`integral`] and
//! [`extremum`] choose points in it, and the reduction is the weighted sum of its expression there. The same points then
//! serve a second approximation of the solution, for the error, and neighbouring tasks, for the gradient.

mod extremum;
mod integral;
mod integrand;
mod support;
mod switches;

use integrand::Integrand;
use raphson_dsl::{Domain, Output, PointWithNormal, ReductionKind, StateVariable, Support, Var};
use support::SupportMesh;

use super::expression::measure_field_sizes;
use super::levels::Approximation;
use crate::error::Result;
use crate::mesh::QuadraturePoints;
use crate::problem::Task;

/// The outputs of a solution, as it reports them.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct OutputValues {
    pub values: Vec<f64>,
    /// `[outputs, params]`, or empty.
    pub gradients: Vec<f64>,
}

/// A number that is derived from a solution.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Estimate {
    pub value: f64,
    pub error: f64,
    /// The size that it would have if none of its terms cancelled or passed through zero.
    pub term_size: f64,
}

/// Two approximations may err alike at one point, so they are also compared at these fractions of its patch from it.
const NEIGHBOUR_OFFSETS: [f64; 2] = [-0.03, 0.03];
/// The differences in the parts of an integral may cancel by chance. This share of their magnitudes counts regardless.
const UNCANCELLED_SHARE: f64 = 0.03;
/// Two approximations may round alike. The error is at least this share of the terms.
pub(super) const MIN_RELATIVE_ERROR: f64 = 2.0 * f64::EPSILON;

/// Weighted points on one kind of boundary, or with `Support::Domain` on none.
#[derive(Clone)]
struct Samples {
    boundary: Support,
    points: QuadraturePoints,
}

impl Samples {
    fn at_node(node: PointWithNormal) -> Self {
        Self { boundary: Support::Domain, points: QuadraturePoints { nodes: vec![node], weights: vec![1.0] } }
    }

    fn sum(&self, values: &[f64]) -> f64 {
        self.points.weights.iter().zip(values).map(|(weight, value)| weight * value).sum()
    }
}

/// The points whose weighted sum is a reduction.
#[derive(Clone)]
struct Rule {
    samples: Vec<Samples>,
    /// The error of that sum, for the solution that the points were chosen on.
    error: f64,
}

/// The outputs of one task on one approximation of its solution.
pub(super) struct EvaluatedOutputs {
    pub values: Vec<f64>,
    reductions: Vec<f64>,
    rules: Vec<Rule>,
}

impl EvaluatedOutputs {
    /// Integrals are computed to the relative accuracy `tol`. `get_rule` may supply a reduction's points.
    fn compute<'r>(
        task: &Task,
        approximation: &Approximation,
        tol: f64,
        get_rule: impl Fn(usize) -> Option<&'r Rule>,
    ) -> Result<Self> {
        let domain = task.domain()?;
        let mut outputs = Self { values: Vec::new(), reductions: Vec::new(), rules: Vec::new() };
        for (index, reduction) in domain.program.reductions.iter().enumerate() {
            let integrand = Integrand::new(task, &domain, reduction, approximation, &outputs.reductions);
            let (value, rule) = match get_rule(index) {
                Some(rule) => (integrand.sum_each(&rule.samples).into_iter().sum(), None),
                None => choose_rule(&integrand, tol).map(|(value, rule)| (value, Some(rule)))?,
            };
            outputs.reductions.push(value);
            outputs.rules.extend(rule);
        }
        let unknowns = list_unknowns(&domain, approximation);
        let combine = |output| combine_reductions(&domain, output, &outputs.reductions, &unknowns);
        outputs.values = domain.program.outputs.iter().map(combine).collect();
        Ok(outputs)
    }

    pub fn new(task: &Task, approximation: &Approximation, tol: f64) -> Result<Self> {
        Self::compute(task, approximation, tol, |_| None)
    }

    /// The outputs of a task that differs slightly in `param`. With `keeps_points`, a reduction whose support does not
    /// move keeps its points.
    pub fn evaluate_neighbour(
        &self,
        task: &Task,
        approximation: &Approximation,
        param: usize,
        keeps_points: bool,
        tol: f64,
    ) -> Result<Vec<f64>> {
        let get_rule = |index: usize| {
            let is_fixed = keeps_points && !support::may_move(task, &task.program().reductions[index], param);
            is_fixed.then(|| &self.rules[index])
        };
        Ok(Self::compute(task, approximation, tol, get_rule)?.values)
    }

    /// Each output with its error, which is `share` times the difference from `comparison`.
    pub fn estimate_errors(
        &self,
        task: &Task,
        [approximation, comparison]: [&Approximation; 2],
        share: f64,
        tol: f64,
    ) -> Result<Vec<Estimate>> {
        let domain = task.domain()?;
        let mut compared_values = Vec::new();
        let mut estimates = Vec::new();
        for (index, (reduction, rule)) in domain.program.reductions.iter().zip(&self.rules).enumerate() {
            let integrand = Integrand::new(task, &domain, reduction, approximation, &self.reductions);
            let compared = Integrand::new(task, &domain, reduction, comparison, &compared_values);
            let (compared_value, local_difference) = compare_reductions(&integrand, &compared, rule, tol)?;
            let value = self.reductions[index];
            let term_size = measure_terms(&integrand, comparison, rule);
            let difference = (value - compared_value).abs() + local_difference;
            let error = share * difference + rule.error + MIN_RELATIVE_ERROR * term_size;
            estimates.push(Estimate { value, error, term_size });
            compared_values.push(compared_value);
        }
        for (value, other) in list_unknowns(&domain, approximation).into_iter().zip(list_unknowns(&domain, comparison))
        {
            let error = share * (value - other).abs() + MIN_RELATIVE_ERROR * value.abs();
            estimates.push(Estimate { value, error, term_size: value.abs() });
        }
        Ok(domain.program.outputs.iter().map(|output| propagate_errors(&domain, output, &estimates)).collect())
    }
}

/// The value of a reduction, and the points that give it. NaN at a time that the solve did not reach.
fn choose_rule(integrand: &Integrand, tol: f64) -> Result<(f64, Rule)> {
    let Some(mesh) = integrand.find_mesh() else {
        return Ok((f64::NAN, Rule { samples: Vec::new(), error: f64::NAN }));
    };
    let Integrand { task, domain, reduction, .. } = *integrand;
    if let Some(node) = support::find_single_point(domain, &reduction.constraint) {
        let rule = Rule { samples: vec![Samples::at_node(node)], error: 0.0 };
        return Ok((integrand.sum_each(&rule.samples)[0], rule));
    }
    let level_sets = support::find_level_sets(task, reduction)?;
    let support = SupportMesh::new(task, domain, &reduction.constraint, mesh, &level_sets)?;
    Ok(match reduction.kind {
        ReductionKind::Value | ReductionKind::Integral => integral::integrate(integrand, &support, tol),
        ReductionKind::Maximum => extremum::find_extremum(integrand, &support, 1.0),
        ReductionKind::Minimum => extremum::find_extremum(integrand, &support, -1.0),
    })
}

/// The reduction of `compared`, and a measure of the two integrands' difference that cannot cancel by chance.
fn compare_reductions(integrand: &Integrand, compared: &Integrand, rule: &Rule, tol: f64) -> Result<(f64, f64)> {
    let sums = compared.sum_each(&rule.samples);
    let list_differences = |samples: &[Samples], sums: &[f64]| -> Vec<f64> {
        integrand.sum_each(samples).into_iter().zip(sums).map(|(sum, other)| (sum - other).abs()).collect()
    };
    let local_difference = match rule.samples.as_slice() {
        [Samples { points, .. }] if points.len() == 1 => {
            let neighbours = list_neighbours(integrand.domain, integrand.approximation, points.nodes[0]);
            let samples: Vec<_> = neighbours.into_iter().map(Samples::at_node).collect();
            list_differences(&samples, &compared.sum_each(&samples)).into_iter().fold(0.0, f64::max)
        }
        samples => UNCANCELLED_SHARE * list_differences(samples, &sums).into_iter().sum::<f64>(),
    };
    // A jump that moves with the solution passes between fixed points unnoticed.
    let has_moving_jump = !integrand.reduction.level_sets.outputs.is_empty();
    let value = if has_moving_jump { choose_rule(compared, tol)?.0 } else { sums.into_iter().sum() };
    Ok((value, local_difference))
}

/// Points near `node` in its patch. A node on a split stays on it, since both sides may be read.
pub(super) fn list_neighbours(
    domain: &Domain,
    approximation: &Approximation,
    node: PointWithNormal,
) -> Vec<PointWithNormal> {
    let Some(mesh) = approximation.function.find_slab_at(node.point).map(|slab| &slab.mesh) else { return Vec::new() };
    let cell = mesh.bounding_boxes[mesh.locate(node.point)];
    let mut neighbours = Vec::new();
    for axis in cell.free_axes().filter(|&axis| !domain.splits(axis).contains(&node.point[axis])) {
        for offset in NEIGHBOUR_OFFSETS {
            let mut point = node.point;
            point[axis] += offset * cell.width(axis);
            if (cell.low[axis]..=cell.high[axis]).contains(&point[axis]) && domain.contains(point, 0.0) {
                neighbours.push(PointWithNormal { point, ..node });
            }
        }
    }
    neighbours
}

fn measure_terms(integrand: &Integrand, comparison: &Approximation, rule: &Rule) -> f64 {
    let Integrand { domain, approximation, .. } = *integrand;
    let functions = [&approximation.function, &comparison.function];
    let field_sizes = measure_field_sizes(domain, functions, support::find_time(domain, integrand.reduction));
    let derivatives = integrand.expression.differentiate();
    let measure = |samples: &Samples| {
        let mut values = integrand.read(&samples.points.nodes);
        samples.sum(&integrand.expression.measure_terms(&mut values, &derivatives, &field_sizes))
    };
    rule.samples.iter().map(measure).sum()
}

fn list_unknowns(domain: &Domain, approximation: &Approximation) -> Vec<f64> {
    (0..domain.program.unknowns.len()).map(|index| approximation.function.unknown_value(index)).collect()
}

fn combine_reductions(domain: &Domain, output: &Output, reductions: &[f64], unknowns: &[f64]) -> f64 {
    let read_variable = |variable| match variable {
        Var::State(StateVariable::Integral(index)) => reductions[index],
        Var::State(StateVariable::Unknown(index)) => unknowns[index],
        _ => domain.known_value(variable, PointWithNormal::default()),
    };
    output.tape.evaluate(read_variable, domain.inputs, |values| values.sum())
}

/// Moves each argument by its error, which also works where the output has no derivative. `arguments` holds the
/// reductions and then the unknowns.
fn propagate_errors(domain: &Domain, output: &Output, arguments: &[Estimate]) -> Estimate {
    let reduction_count = domain.program.reductions.len();
    let combine = |values: &[f64]| {
        let (reductions, unknowns) = values.split_at(reduction_count);
        combine_reductions(domain, output, reductions, unknowns)
    };
    let mut values: Vec<_> = arguments.iter().map(|argument| argument.value).collect();
    let value = combine(&values);
    let mut estimate = Estimate { value, error: 0.0, term_size: 0.0 };
    for (index, argument) in arguments.iter().enumerate().filter(|(_, argument)| argument.error != 0.0) {
        let changes = [-1.0, 1.0].map(|sign| {
            values[index] = argument.value + sign * argument.error;
            (combine(&values) - value).abs()
        });
        values[index] = argument.value;
        let change = changes[0].max(changes[1]);
        if change != 0.0 {
            estimate.error += change;
            estimate.term_size += change / argument.error * argument.term_size;
        }
    }
    estimate
}

//! A reduction's expression on one approximation of the solution.
//!
//! The gradient of a Galerkin solution converges slowly on the boundary, above all near a singular corner. The method's
//! own flux there is conservative, and its integral converges like the energy. So a boundary integral reads the gradient
//! `∇u + σ·n·d` that this flux stands for, with the penalty `σ` and the gap `d` that satisfies the conditions.

use nalgebra::{DMatrix, DVector};
use raphson_dsl::{
    Constraint, Domain, MultiIndex, PointWithNormal, Reduction, ReductionKind, Side, StateVariable, Support, Var,
};
use rayon::prelude::*;

use super::{Samples, support};
use crate::mesh::Mesh;
use crate::problem::Task;
use crate::solver::expression::{Expression, PointValues};
use crate::solver::levels::Approximation;

/// With more components, the gaps would take too long to solve for, and the plain gradient is read.
const MAX_GAP_COMPONENT_COUNT: usize = 32;

pub(super) struct Integrand<'a> {
    pub task: &'a Task,
    pub domain: &'a Domain<'a>,
    pub reduction: &'a Reduction,
    pub approximation: &'a Approximation,
    pub expression: Expression,
    /// The values of the reductions before this one.
    earlier_reductions: &'a [f64],
}

/// A condition with its residuals and Jacobian entries at some nodes, as `[outputs, nodes]`.
struct EvaluatedCondition<'a> {
    constraint: &'a Constraint,
    outputs: Vec<f64>,
}

impl<'a> Integrand<'a> {
    pub fn new(
        task: &'a Task,
        domain: &'a Domain<'a>,
        reduction: &'a Reduction,
        approximation: &'a Approximation,
        earlier_reductions: &'a [f64],
    ) -> Self {
        let expression = Expression::new(&reduction.constraint.tape);
        Self { task, domain, reduction, approximation, expression, earlier_reductions }
    }

    /// The mesh at the reduction's time. `None` if the solve did not get there.
    pub fn find_mesh(&self) -> Option<&'a Mesh> {
        let point = support::flatten_to_pins(self.domain, &self.reduction.constraint).low;
        self.approximation.function.find_slab_at(point).map(|slab| &*slab.mesh)
    }

    /// The nodes per axis of a Gauss rule that is about exact for the square of the solution.
    pub fn count_nodes(&self) -> usize {
        const MAX_NODE_COUNTS: [usize; 4] = [40, 20, 12, 12];
        let axis_count = self.domain.program.axes.len();
        let function_count = self.approximation.function.slabs.first().map_or(1, |slab| slab.layout.function_count);
        let node_count = (function_count as f64).powf(1.0 / axis_count as f64) as usize + 1 + axis_count;
        node_count.min(MAX_NODE_COUNTS[axis_count - 1])
    }

    pub fn read<'n>(&'n self, nodes: &'n [PointWithNormal]) -> PointValues<'n> {
        PointValues::new(self.domain, &self.approximation.function, self.earlier_reductions, nodes)
    }

    pub fn evaluate(&self, samples: &Samples) -> Vec<f64> {
        let mut values = self.read(&samples.points.nodes);
        let is_derivative = |variable: &StateVariable| find_derivative_axis(*variable).is_some();
        if samples.boundary != Support::Domain
            && self.reduction.kind == ReductionKind::Integral
            && !self.approximation.penalty_factors.is_empty()
            && self.domain.program.components.len() <= MAX_GAP_COMPONENT_COUNT
            && self.reduction.constraint.variables.iter().any(is_derivative)
        {
            self.correct_gradients(&mut values, samples.boundary);
        }
        self.expression.evaluate(&mut values)
    }

    /// The weighted sum over each of `samples`.
    pub fn sum_each(&self, samples: &[Samples]) -> Vec<f64> {
        samples.par_iter().with_min_len(4).map(|samples| samples.sum(&self.evaluate(samples))).collect()
    }

    fn correct_gradients(&self, values: &mut PointValues, boundary: Support) {
        let nodes = values.nodes;
        let mut conditions = Vec::new();
        for (constraint, kernel) in self.domain.program.constraints.iter().zip(self.task.problem.kernels()) {
            if nodes.first().is_some_and(|&node| self.is_stated_on(constraint, boundary, node)) {
                conditions.push(EvaluatedCondition { constraint, outputs: values.run(kernel) });
            }
        }
        let mesh = &self.approximation.function.slabs[0].mesh;
        for (index, &node) in nodes.iter().enumerate() {
            let element = mesh.locate(values.move_off_cuts(&node, Side::Here));
            let cell = mesh.bounding_boxes[element];
            let inverse_width: f64 = cell.free_axes().map(|axis| node.normal[axis].abs() / cell.width(axis)).sum();
            let penalty = self.approximation.penalty_factors[element] * inverse_width;
            let Some(gaps) = self.solve_gaps(&conditions, nodes, index, penalty) else { continue };
            for (component, gap) in gaps.iter().enumerate() {
                for axis in cell.free_axes() {
                    let orders = MultiIndex::along(axis, 1);
                    let variable = Var::State(StateVariable::Jet { component, orders, side: Side::Here });
                    values.get_column(variable)[index] += penalty * node.normal[axis] * gap;
                }
            }
        }
    }

    /// Whether `constraint` is a condition on the part of the boundary that has `node`, its filter aside.
    fn is_stated_on(&self, constraint: &Constraint, boundary: Support, node: PointWithNormal) -> bool {
        match (constraint.support, constraint.pins.as_slice()) {
            (Support::Domain, [pin]) => {
                boundary == Support::BoxFaces && node.point[pin.axis] == self.domain.position(pin)
            }
            (stated, _) => stated == Support::Boundary || stated == boundary,
        }
    }

    /// Solves `g + (∂g/∂u + σ·∂g/∂(∂ₙu))·d = 0` at one node, for the smallest gaps `d`. A pressure has none.
    fn solve_gaps(
        &self,
        conditions: &[EvaluatedCondition],
        nodes: &[PointWithNormal],
        index: usize,
        penalty: f64,
    ) -> Option<DVector<f64>> {
        let components = &self.domain.program.components;
        let node = nodes[index];
        let holding = || conditions.iter().filter(|condition| self.domain.passes_filter(condition.constraint, node));
        let row_count = holding().map(|condition| condition.constraint.residuals.len()).sum();
        let mut matrix = DMatrix::zeros(row_count, components.len());
        let mut residuals = Vec::new();
        for EvaluatedCondition { constraint, outputs } in holding() {
            let first_row = residuals.len();
            let mut outputs = outputs.iter().skip(index).step_by(nodes.len());
            residuals.extend(outputs.by_ref().take(constraint.residuals.len()).map(|residual| -residual));
            for (entry, derivative) in constraint.jacobian.iter().zip(outputs) {
                let variable = constraint.variables[entry.variable];
                let StateVariable::Jet { component, .. } = variable else { continue };
                if components[component].orders.0.contains(&2) {
                    let change = find_derivative_axis(variable).map_or(1.0, |axis| penalty * node.normal[axis]);
                    matrix[(first_row + entry.residual, component)] += derivative * change;
                }
            }
        }
        for (mut row, residual) in matrix.row_iter_mut().zip(&mut residuals) {
            let largest: f64 = row.amax();
            row /= largest;
            *residual /= largest;
        }
        let multipliers = (&matrix * matrix.transpose()).cholesky()?.solve(&DVector::from_vec(residuals));
        Some(matrix.tr_mul(&multipliers)).filter(|gaps| gaps.iter().all(|gap| gap.is_finite()))
    }
}

/// The axis of a first derivative of a field.
fn find_derivative_axis(variable: StateVariable) -> Option<usize> {
    let StateVariable::Jet { orders, .. } = variable else { return None };
    orders.steps().next().filter(|_| orders.total() == 1)
}

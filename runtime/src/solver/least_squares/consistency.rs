//! Detects equations and conditions that contradict each other.
//!
//! Least squares returns a best fit even if no solution exists, and refinement can confine the residual to tiny
//! patches, where the error indicator ignores it. So each stated constraint is also measured on its own support,
//! relative to the size of its terms, with derivatives scaled by the whole domain.

use std::collections::BTreeMap;

use raphson_dsl::{Constraint, Domain, MultiIndex, Pin, Point, Span, Support};

use super::discretization::Discretization;
use super::slab::SlabSolution;
use crate::assembly::{ResidualBlock, SystemState};
use crate::metrics::Moments;

/// The mean relative residual above which a constraint is violated. A violation raises the estimate to that residual.
#[derive(Clone, Copy, Debug)]
pub(super) struct ConsistencyOptions {
    /// A condition may have this multiple of the tolerance: derivatives on a boundary are less accurate than the L2
    /// error.
    pub condition_tol_factor: f64,
    /// It may have at most this multiple of `√tol`, so that a loose tolerance still detects a contradiction.
    pub condition_sqrt_tol_factor: f64,
    /// A condition's residual below this is attributed to rounding errors.
    pub min_condition_residual: f64,
    /// A violation above this ends the solve at once if the levels agree, since refinement would not remove it.
    pub conclusive_residual: f64,
    /// In a problem with a gauge, a residual of this multiple of the tails is one that refinement only spreads out...
    pub min_residual_to_tail: f64,
    /// ...and it ends the solve on this many meshes in a row.
    pub max_imbalanced_mesh_count: usize,
}

impl Default for ConsistencyOptions {
    fn default() -> Self {
        Self {
            condition_tol_factor: 1e3,
            condition_sqrt_tol_factor: 0.5,
            min_condition_residual: 1e-9,
            conclusive_residual: 0.2,
            min_residual_to_tail: 100.0,
            max_imbalanced_mesh_count: 3,
        }
    }
}

/// The condition, at a point or on an integral, that fixes a steady problem's free constant. The other statements then
/// have a solution only if their sources balance.
pub(super) fn find_gauge(domain: &Domain) -> Option<Span> {
    let program = domain.program;
    let is_gauge = |constraint: &&Constraint| {
        let is_interior = |pin: &Pin| domain.face_at(pin.axis, domain.position(pin)).is_none();
        let is_at_point = constraint.pins.len() == program.axes.len()
            && (constraint.pins.len() > 1 || constraint.pins.iter().any(is_interior));
        constraint.support == Support::Global || constraint.support == Support::Domain && is_at_point
    };
    let has_other_freedom = program.time.is_some() || !program.unknowns.is_empty() || !program.observations.is_empty();
    program.constraints.iter().find(is_gauge).filter(|_| !has_other_freedom).map(|constraint| constraint.residuals[0])
}

/// A statement that the solution does not satisfy.
pub(super) struct Violation {
    pub span: Span,
    /// The mean over the statement's support.
    pub relative_residual: f64,
    /// Where the relative residual is largest.
    pub location: Point,
}

/// The relative residual of one statement, over all its points so far.
#[derive(Default)]
struct ResidualStatistics {
    span: Span,
    weighted_sum: f64,
    total_weight: f64,
    maximum: f64,
    maximum_location: Point,
}

pub(super) struct ConstraintResiduals<'a> {
    discretization: &'a Discretization<'a>,
    /// By the index of the constraint, and the index of the residual within it.
    statistics: BTreeMap<(usize, usize), ResidualStatistics>,
}

impl<'a> ConstraintResiduals<'a> {
    pub fn new(discretization: &'a Discretization<'a>) -> Self {
        Self { discretization, statistics: BTreeMap::new() }
    }

    /// `moments` are those of `solution`.
    pub fn add_slab(&mut self, solution: &SlabSolution, moments: &[Moments]) {
        let domain = &self.discretization.domain;
        for (index, block) in solution.system.blocks.iter().enumerate() {
            let is_observation = !block.targets.is_empty();
            if !block.constraint.is_user_defined() || is_observation {
                continue;
            }
            let cell_weight = block.points.cell.volume_fraction(domain);
            let term_sizes = sum_term_sizes(domain, block, index, &solution.state, solution.scales(), moments);
            for (residual, &span) in block.constraint.residuals.iter().enumerate() {
                let key = (block.points.constraint, residual);
                let statistics =
                    self.statistics.entry(key).or_insert(ResidualStatistics { span, ..Default::default() });
                let values = solution.state.blocks[index].residual(residual);
                for (point, (node, weight)) in block.points.quadrature.iter().enumerate() {
                    let value = values[point];
                    let relative =
                        if value == 0.0 { 0.0 } else { (value.abs() / term_sizes[residual][point]).min(1.0) };
                    statistics.weighted_sum += cell_weight * weight * relative;
                    statistics.total_weight += cell_weight * weight;
                    if relative > statistics.maximum {
                        statistics.maximum = relative;
                        statistics.maximum_location = node.point;
                    }
                }
            }
        }
    }

    /// The violated statement with the largest mean relative residual.
    pub fn find_worst_violation(&self) -> Option<Violation> {
        let mut violations = Vec::new();
        for (&(constraint, _), statistics) in &self.statistics {
            let relative_residual = statistics.weighted_sum / statistics.total_weight;
            if relative_residual > self.allowed_residual(constraint) {
                let location = statistics.maximum_location;
                violations.push(Violation { span: statistics.span, relative_residual, location });
            }
        }
        violations.into_iter().max_by(|left, right| left.relative_residual.total_cmp(&right.relative_residual))
    }

    fn allowed_residual(&self, constraint: usize) -> f64 {
        let Discretization { domain, tol, stepping_axis, options, .. } = self.discretization;
        let options = &options.consistency;
        if !domain.program.constraints[constraint].is_equations() {
            let allowed = (options.condition_tol_factor * tol).min(options.condition_sqrt_tol_factor * tol.sqrt());
            allowed.max(options.min_condition_residual)
        } else if stepping_axis.is_some() {
            // An evolution equation has a solution for any source.
            f64::INFINITY
        } else {
            // High derivatives amplify a small error.
            tol.cbrt()
        }
    }
}

/// For each residual and point of `block`, the sum of `|∂R/∂v| (|v − mean| + typical size of v)` over its variables `v`.
fn sum_term_sizes(
    domain: &Domain,
    block: &ResidualBlock,
    block_index: usize,
    state: &SystemState,
    scales: &[f64],
    moments: &[Moments],
) -> Vec<Vec<f64>> {
    let evaluation = &state.blocks[block_index];
    let mut sizes = vec![vec![0.0; block.point_count()]; block.constraint.residuals.len()];
    for (index, entry) in block.constraint.jacobian.iter().enumerate() {
        let access = &block.accesses[entry.variable];
        let typical_size = access.orders.steps().fold(scales[access.quantity], |size, axis| size / domain.extent(axis));
        let derivatives = block.jacobian_entry(evaluation, index);
        let values = evaluation.jet(entry.variable);
        let mean = if access.orders == MultiIndex::NONE { moments[access.quantity].mean } else { 0.0 };
        for (point, size) in sizes[entry.residual].iter_mut().enumerate() {
            *size += derivatives[point].abs() * ((values[point] - mean).abs() + typical_size);
        }
    }
    sizes
}

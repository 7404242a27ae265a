//! One round of the adaptive solve: the solutions of two degrees on one mesh, and the estimate from their difference.

use raphson_dsl::Point;

use super::Unsuitable;
use super::indicator::{ElementIndicator, compute_indicators};
use super::newton::{NewtonSolution, NewtonTolerance, solve_newton};
use super::options::GalerkinOptions;
use super::tangent::to_approximation;
use crate::assembly::{GalerkinSpace, GalerkinSystem, WeakProblem};
use crate::mesh::{Cell, Element, ElementMesh};
use crate::metrics::{FieldErrors, SquaredNorms};
use crate::solver::levels::Approximation;
use crate::solver::poles::PoleGuard;
use crate::space::DiscreteFunction;

/// What a solve has done so far.
#[derive(Default)]
pub(super) struct WorkCounters {
    pub flop_count: f64,
    pub newton_iteration_count: usize,
}

pub(super) struct Round<'a> {
    pub problem: &'a WeakProblem<'a>,
    pub options: &'a GalerkinOptions,
    pub mesh: &'a ElementMesh,
    pub corners: &'a [Cell],
    pub diffusion_factor: f64,
    pub tol: f64,
    pub newton_tolerance: f64,
    /// The operations of assembling one Jacobian at the fine degree.
    pub assembly_flops: f64,
    pub pole_guard: &'a PoleGuard<'a>,
    /// The previous round's [`RoundResult::offset_ratio`]. `None` in the first round.
    pub offset_ratio: Option<f64>,
}

pub(super) struct RoundResult {
    pub function: DiscreteFunction,
    pub coarse: Approximation,
    pub estimate: f64,
    pub indicators: Vec<ElementIndicator>,
    /// The memory of the fine space's factors, and the operations of computing them.
    pub factor_bytes: f64,
    pub factor_flops: f64,
    pub diffusion_lengths: Point,
    /// The largest norm of a component over its scale, which multiplies the rounding errors.
    pub offset_ratio: f64,
    /// A component whose point condition holds a force. That has no solution in a plane or in space.
    pub loaded_gauge: Option<usize>,
    /// A primary that the Jacobian leaves free.
    pub free_component: Option<usize>,
    /// The largest ratio of a primary's responses to a generic load, at the fine and the coarse degree.
    pub amplification_ratio: f64,
}

impl Round<'_> {
    pub fn solve(&self, guess: Option<&DiscreteFunction>, work: &mut WorkCounters) -> Result<RoundResult, Unsuitable> {
        let fine_space = GalerkinSpace::new(self.problem, self.mesh);
        let (coarse_state, coarse_amplifications, coarse_point_errors) = {
            let space = fine_space.to_subspace(self.get_degree_drop());
            let system = GalerkinSystem { space: &space, diffusion_factor: self.diffusion_factor };
            let solution = self.iterate(system, self.build_initial_state(system, guess)?, 0.0, work)?;
            let point_errors: Vec<_> = solution.linearization.measure_point_errors(&solution.state).collect();
            (fine_space.prolong(&space, &solution.state), solution.linearization.compute_amplification(), point_errors)
        };
        let system = GalerkinSystem { space: &fine_space, diffusion_factor: self.diffusion_factor };
        let fine = self.iterate(system, coarse_state.clone(), self.options.newton_share_of_tol, work)?;
        if !fine.linearization.is_elliptic {
            return Err(Unsuitable::NotElliptic);
        }
        let amplifications = fine.linearization.compute_amplification();
        let free_component =
            amplifications.as_ref().and_then(|amplifications| self.find_free_component(amplifications));
        // On the first mesh the cause may be a boundary that has its conditions elsewhere, which least squares can take.
        if self.offset_ratio.is_none() && (amplifications.is_none() || free_component.is_some()) {
            return Err(Unsuitable::Underdetermined);
        }
        let is_primary = |&component: &usize| self.problem.components[component].is_primary;
        let amplification_ratio = amplifications.zip(coarse_amplifications).map_or(1.0, |(fine, coarse)| {
            (0..fine.len()).filter(is_primary).map(|component| fine[component] / coarse[component]).fold(1.0, f64::max)
        });

        let coarse = to_approximation(&fine_space, &coarse_state);
        let difference: Vec<_> = fine.state.iter().zip(coarse_state).map(|(fine, coarse)| fine - coarse).collect();
        let (relative_difference, weights) = self.measure_difference(&fine_space, &fine.state, &difference);
        let mut indicators =
            compute_indicators(&fine_space, &fine, &difference, &weights, self.get_degree_drop(), self.corners);
        let options = &self.options.estimate;
        let min_share = (relative_difference / options.unresolved_difference).min(options.max_unresolved_factor);
        let share = self.weigh_indicators(&mut indicators, fine.linearization.diffusion_lengths).max(min_share);
        let checks = &self.options.checks;
        let mut point_error: f64 = 0.0;
        let mut loaded_gauge = None;
        for ((component, error), (_, coarse_error)) in
            fine.linearization.measure_point_errors(&fine.state).zip(coarse_point_errors)
        {
            let relative = error / fine.scales[component];
            point_error = point_error.max(relative);
            let is_converged = (error / coarse_error - 1.0).abs() < checks.max_point_error_change;
            let is_significant = relative > self.tol.max(checks.min_point_error_over_newton * self.newton_tolerance);
            loaded_gauge = loaded_gauge.or((is_converged && is_significant).then_some(component));
        }
        let norms = fine_space.compute_norms(&fine.state);
        let offset_ratio = norms.iter().zip(&fine.scales).map(|(norm, scale)| norm / scale).fold(1.0, f64::max);
        Ok(RoundResult {
            estimate: (share * relative_difference + fine.remaining_error)
                .max(point_error)
                .max(relative_difference.min(offset_ratio * options.max_rounding_difference))
                .max(options.min_estimate),
            function: fine_space.to_function(&fine.state),
            factor_flops: fine.linearization.flop_count(),
            factor_bytes: (size_of::<f64>() * fine.linearization.entry_count()) as f64,
            diffusion_lengths: fine.linearization.diffusion_lengths,
            indicators,
            coarse,
            offset_ratio,
            loaded_gauge,
            free_component: free_component.filter(is_primary),
            amplification_ratio,
        })
    }

    fn get_degree_drop(&self) -> usize {
        self.options.degree_drops[self.problem.domain().program.axes.len() - 1]
    }

    /// Turns the elements' shares of the difference into their shares of the fine solution's error. Returns that error
    /// as a multiple of the difference.
    fn weigh_indicators(&self, indicators: &mut [ElementIndicator], diffusion_lengths: Point) -> f64 {
        let factors: Vec<_> = (0..indicators.len())
            .map(|element| self.compute_error_factor(element, &indicators[element], diffusion_lengths))
            .collect();
        let total: f64 =
            indicators.iter().zip(&factors).map(|(indicator, factor)| factor * indicator.total_error()).sum();
        if !total.is_normal() {
            return factors.into_iter().fold(0.0, f64::max);
        }
        for (indicator, factor) in indicators.iter_mut().zip(factors) {
            indicator.error = indicator.error.map(|error| factor / total * error);
        }
        total
    }

    /// The error that an element leaves in the fine solution, over its part of the difference.
    fn compute_error_factor(&self, element: usize, indicator: &ElementIndicator, diffusion_lengths: Point) -> f64 {
        let options = &self.options.estimate;
        let Element { degree, is_cut, .. } = self.mesh.elements[element];
        let dimension_index = self.problem.domain().program.axes.len() - 1;
        let rough_factor = options.rough_factors[dimension_index];
        if indicator.corners.is_empty() {
            // A cut element's coefficients do not measure the rate of convergence.
            if is_cut {
                return rough_factor;
            } else if self.options.refinement.is_smooth(indicator) {
                let predicted = options.smooth_safety_factor * indicator.decay_rate.powi(self.get_degree_drop() as i32);
                return predicted.clamp(options.min_smooth_factor, options.smooth_factors[dimension_index]);
            }
            let ratio = indicator.decay_rate.min(1.0).powi(self.get_degree_drop() as i32);
            return (options.decay_safety_factor * ratio / (1.0 - ratio)).clamp(rough_factor, options.max_rough_factor);
        }
        let reduction = (degree as f64 / (degree - self.get_degree_drop()) as f64).powf(options.corner_exponent);
        let cell = &self.mesh.mesh.cells[element];
        let measure_aspect_ratio = |corner: &Cell| {
            let axes = cell.free_axes().filter(|&axis| corner.width(axis) == 0.0);
            let widths = axes.map(|axis| cell.width(axis) / diffusion_lengths[axis]);
            widths.clone().fold(0.0, f64::max) / widths.fold(f64::INFINITY, f64::min)
        };
        let aspect_ratio = indicator.corners.iter().map(measure_aspect_ratio).fold(1.0, f64::max);
        (reduction - 1.0).recip().max(rough_factor) * (aspect_ratio / options.max_corner_aspect_ratio).max(1.0)
    }

    fn iterate<'s>(
        &self,
        system: GalerkinSystem<'s>,
        state: Vec<f64>,
        share_of_first_step: f64,
        work: &mut WorkCounters,
    ) -> Result<NewtonSolution<'s>, Unsuitable> {
        let tolerance = NewtonTolerance { absolute: self.newton_tolerance, share_of_first_step };
        // A direct solve of a linear problem needs no second step, unless a ridge or the rounding matters.
        let mut options = self.options.newton;
        options.limits.stops_after_full_step = self.problem.is_linear()
            && self.problem.components.iter().all(|index| index.is_primary)
            && self.newton_tolerance > self.offset_ratio.unwrap_or(1.0) * self.options.min_unrefined_tolerance;
        let (result, solution) =
            solve_newton(system, state, tolerance, &options, self.pole_guard, &mut work.flop_count);
        work.newton_iteration_count += result.iteration_count;
        // Every other step reuses a Jacobian, and the coarse space costs less.
        work.flop_count += 0.5 * self.assembly_flops * result.iteration_count as f64;
        solution.ok_or(Unsuitable::NewtonFailed(result.status))
    }

    /// The projection of `guess`, or else of the problem's own. A primary that has none starts from a constant.
    fn build_initial_state(
        &self,
        system: GalerkinSystem,
        guess: Option<&DiscreteFunction>,
    ) -> Result<Vec<f64>, Unsuitable> {
        let (space, domain) = (system.space, self.problem.domain());
        let components = &domain.program.components;
        if self.problem.is_linear() {
            return Ok(vec![0.0; space.layout.len()]);
        }
        if let Some(guess) = guess {
            return Ok(space.project(&|points| guess.values(points)));
        }
        // At zero, a condition such as radiation or a flux `u^3*u_x` may have no derivative, or no value.
        let balanced =
            [0.0, 1.0].into_iter().find_map(|value| system.balance_constants(&vec![value; components.len()]));
        let constants = balanced.unwrap_or_else(|| vec![1.0; components.len()]);
        if components.iter().all(|component| component.guess.is_none()) {
            return Ok(space.build_constant_state(&constants));
        }
        let evaluate_at = |&point: &Point| {
            components.iter().zip(&constants).map(move |(component, &constant)| {
                let value = component.guess.as_ref().map_or(constant, |guess| domain.value(guess, point.into()));
                if value.is_finite() { value } else { 0.0 }
            })
        };
        Ok(space.project(&|points| points.iter().flat_map(evaluate_at).collect()))
    }

    /// A primary or a judged multiplier whose response to a generic load is unbounded.
    fn find_free_component(&self, amplifications: &[f64]) -> Option<usize> {
        let program = self.problem.domain().program;
        (0..amplifications.len()).find(|&component| {
            let is_primary = self.problem.components[component].is_primary;
            let is_judged = program.fields[program.components[component].field].judged;
            (is_primary || is_judged)
                && amplifications[component] > self.options.estimate.max_amplifications[usize::from(!is_primary)]
        })
    }

    /// The largest relative difference of a judged field, and each component's weight in the squared error.
    fn measure_difference(&self, space: &GalerkinSpace, state: &[f64], difference: &[f64]) -> (f64, Vec<f64>) {
        let program = self.problem.domain().program;
        let moments = space.compute_moments(state);
        let differences = space.compute_norms(difference);
        let squared_norms = |component: usize| SquaredNorms::new(differences[component].powi(2), &moments[component]);
        let largest = FieldErrors::from_component_ranges(
            program.fields.iter().map(|field| field.components.clone()),
            squared_norms,
        )
        .largest_sizes();
        let mut weights = vec![0.0; moments.len()];
        let mut worst: f64 = 0.0;
        for field in &program.fields {
            let errors = FieldErrors::from_component_ranges(std::iter::once(field.components.clone()), squared_norms);
            let relative = errors.max_relative_difference(&self.options.estimate.vanishing, largest, self.tol);
            worst = worst.max(if field.judged { relative } else { 0.0 });
            // The adjoint problem omits the couplings between groups, so every group's error is weighed directly.
            if field.judged
                || self.problem.group_count() > 1 && self.problem.components[field.components.start].is_primary
            {
                weights[field.components.clone()].fill(if errors.mean_squared_error() > 0.0 {
                    relative * relative / errors.mean_squared_error()
                } else {
                    0.0
                });
            }
        }
        (worst, weights)
    }
}

//! The adaptive Galerkin solve of a steady problem that has a weak form.
//!
//! Each [round](round) solves at two degrees on one mesh, and returns the finer solution. Their difference gives the
//! estimate, and [`indicator`] says where it arises, so that [`refinement`] can raise degrees or subdivide elements.

mod checks;
mod indicator;
mod newton;
mod options;
mod refinement;
mod round;
mod tangent;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use options::GalerkinOptions;
use raphson_dsl::{ConstraintFeatures, Domain, NoWeakForm, Point};
use round::{Round, RoundResult, WorkCounters};
use tracing::debug;

use super::levels::{Approximation, Levels};

use super::diagnoses::{format_imbalance, format_undetermined};
use super::poles::PoleGuard;
use super::solution::Solution;
use super::table_ranges::find_extrapolation;
use super::waves::mark_unresolved_waves;
use crate::assembly::{GalerkinSpace, GalerkinSystem, WeakProblem};
use crate::mesh::{Cell, ElementMesh, Subdivision};
use crate::monitor::{Progress, Stage};
use crate::nonlinear::{ContinuationStep, NewtonStatus, run_continuation};
use crate::problem::Task;
use crate::space::DiscreteFunction;
use checks::RoundChecker;
use refinement::RefinementPlanner;

/// Why this solver gives no solution. Least squares then solves the task, or says what is wrong with it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Unsuitable {
    NoWeakForm(NoWeakForm),
    InteriorCondition,
    /// The regions or the data need too many elements, or leave none.
    Geometry,
    /// The first mesh would exceed the limit of memory or of work.
    TooLarge,
    NotElliptic,
    Underdetermined,
    OutsideTable,
    /// A boundary with too few or too many conditions also ends here, as a singular system.
    NewtonFailed(NewtonStatus),
}

impl std::fmt::Display for Unsuitable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::NoWeakForm(reason) => write!(formatter, "{reason}"),
            Self::InteriorCondition => write!(formatter, "a condition holds inside the domain"),
            Self::Geometry => write!(formatter, "the regions or the tables need too many elements"),
            Self::TooLarge => write!(formatter, "the first mesh would exceed the limit of memory or of work"),
            Self::NotElliptic => write!(formatter, "the equations are not elliptic"),
            Self::Underdetermined => write!(formatter, "the Jacobian leaves a field free"),
            Self::OutsideTable => write!(formatter, "the solution leaves the range of a table"),
            Self::NewtonFailed(status) => write!(formatter, "Newton's method {status}"),
        }
    }
}

/// Why refinement ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Termination {
    Converged,
    /// More rounds do not lower the estimate, as at the level of rounding errors.
    Stagnated,
    RoundLimit,
    WorkLimit,
    MemoryLimit,
    /// The Jacobian has a null vector in this component.
    Undetermined {
        component: usize,
    },
    /// A point condition on this component holds a net source.
    Incompatible {
        component: usize,
    },
}

/// The best solution of some rounds.
#[derive(Clone)]
struct Adapted {
    mesh: Arc<ElementMesh>,
    function: DiscreteFunction,
    coarse: Approximation,
    estimate: f64,
    /// Where the most error arises.
    location: Point,
    termination: Termination,
}

/// Solves `task` to the tolerance `tol`. A solve that misses it has a `shortfall`.
pub(super) fn solve_galerkin(
    task: &Task,
    domain: Domain,
    tol: f64,
    guess: Option<&DiscreteFunction>,
    progress: Progress,
) -> Result<(Solution, Termination), Unsuitable> {
    let weak_form = task.derive_weak_form().map_err(Unsuitable::NoWeakForm)?;
    if !domain.crossing_diagnostics(&weak_form.crossings).is_empty() {
        return Err(Unsuitable::NoWeakForm(NoWeakForm::NotDivergenceForm));
    }
    let problem = WeakProblem::new(domain, &weak_form).ok_or(Unsuitable::InteriorCondition)?;
    let options = GalerkinOptions::default();
    let mesh = Arc::new(build_initial_mesh(task, &problem, &options, tol).ok_or(Unsuitable::Geometry)?);
    let cost = problem.estimate_cost(&mesh);
    if cost.get_bytes() > options.limits.max_bytes || 2.0 * cost.get_flops() > options.limits.max_flop_count {
        return Err(Unsuitable::TooLarge);
    }
    let features = task.find_features();
    let mut solver = GalerkinSolver {
        features: &features,
        pole_guard: PoleGuard::new(domain, &features),
        problem: &problem,
        options: &options,
        corners: problem.find_singular_corners(&mesh),
        progress,
        work: WorkCounters::default(),
    };
    let adapted = solver.solve(mesh, guess, tol)?;
    let extrapolation = find_extrapolation(task, tol, |inputs| {
        let mut recording = domain;
        recording.inputs = inputs;
        let Some(problem) = WeakProblem::new(recording, &weak_form) else { return };
        let space = GalerkinSpace::new(&problem, &adapted.mesh);
        GalerkinSystem { space: &space, diffusion_factor: 1.0 }
            .assemble_residual(&space.project(&|points| adapted.function.values(points)));
    });
    if extrapolation.is_some() {
        return Err(Unsuitable::OutsideTable);
    }
    let solution = Solution {
        task: task.clone(),
        shortfall: format_shortfall(&domain, &adapted, &options, tol),
        function: adapted.function,
        tol,
        error_estimate: adapted.estimate,
        newton_steps: solver.work.newton_iteration_count,
        seconds: 0.0,
        estimate_seconds: 0.0,
        levels: Some(Levels::new(adapted.coarse, tangent::GalerkinTangents { mesh: adapted.mesh })),
        outputs: Default::default(),
    };
    Ok((solution, adapted.termination))
}

/// The box, cut at the splits and between the pieces of the tables, and fitted to the geometry and to any waves.
fn build_initial_mesh(task: &Task, problem: &WeakProblem, options: &GalerkinOptions, tol: f64) -> Option<ElementMesh> {
    let domain = problem.domain();
    let axis_count = domain.program.axes.len();
    let mut cuts: Vec<_> = (0..axis_count).map(|axis| domain.splits(axis)).collect();
    for (axis, cuts) in cuts.iter_mut().enumerate() {
        let breakpoints = task.find_table_breakpoints(axis, tol);
        (breakpoints.len() <= options.max_knot_counts[axis_count - 1]).then_some(())?;
        let margin = 1e3 * domain.position_tolerance(axis);
        for position in breakpoints {
            let is_interior = domain.low[axis] + margin < position && position < domain.high[axis] - margin;
            if is_interior && cuts.iter().all(|cut| (cut - position).abs() > margin) {
                cuts.push(position);
            }
        }
        cuts.sort_by(f64::total_cmp);
        cuts.dedup();
    }
    let cuts: Vec<_> = cuts.iter().map(Vec::as_slice).collect();
    let degree = options.choose_initial_degree(axis_count, tol);
    let mut mesh = ElementMesh::new(&problem.geometry, &Subdivision::from_grid(&cuts, degree))?;
    loop {
        let cells = &mesh.mesh.bounding_boxes;
        let marks = mark_unresolved_waves(domain, cells, options.checks.max_phase_per_degree * degree as f64);
        if marks.iter().all(Vec::is_empty) {
            return Some(mesh);
        }
        let plan: Vec<_> =
            cells.iter().zip(marks).map(|(cell, axes)| Subdivision::bisect(cell, &axes, degree)).collect();
        mesh = mesh.refine(&problem.geometry, &plan)?;
    }
}

struct GalerkinSolver<'a> {
    problem: &'a WeakProblem<'a>,
    options: &'a GalerkinOptions,
    corners: Vec<Cell>,
    features: &'a [ConstraintFeatures],
    pole_guard: PoleGuard<'a>,
    progress: Progress<'a>,
    work: WorkCounters,
}

impl GalerkinSolver<'_> {
    /// Where Newton's method fails on a nonlinear problem, it starts again by continuation from stronger diffusion.
    fn solve(
        &mut self,
        mesh: Arc<ElementMesh>,
        guess: Option<&DiscreteFunction>,
        tol: f64,
    ) -> Result<Adapted, Unsuitable> {
        let failure = match self.adapt(mesh.clone(), guess, 1.0, tol, usize::MAX) {
            Err(failure @ Unsuitable::NewtonFailed(_)) if !self.problem.is_linear() => failure,
            result => return result,
        };
        debug!(%failure, "starting continuation");
        let options = self.options;
        let start = run_continuation(&options.continuation, |factor, previous: Option<&Adapted>| {
            (self.progress)(Stage::Continuation, factor.recip());
            let mesh = previous.map_or(&mesh, |previous| &previous.mesh).clone();
            let guess = previous.map(|previous| &previous.function);
            match self.adapt(mesh, guess, factor, options.continuation_tol, options.continuation_round_count) {
                _ if self.work.flop_count > options.limits.max_flop_count => ContinuationStep::Aborted,
                Ok(adapted) => ContinuationStep::Solved(adapted),
                Err(_) => ContinuationStep::Failed,
            }
        });
        let start = start.map_err(|_| failure)?;
        self.adapt(start.mesh, Some(&start.function), 1.0, tol, usize::MAX)
    }

    /// Solves and refines until the estimate is within `tol`, or a limit is reached.
    fn adapt(
        &mut self,
        mut mesh: Arc<ElementMesh>,
        guess: Option<&DiscreteFunction>,
        diffusion_factor: f64,
        tol: f64,
        max_round_count: usize,
    ) -> Result<Adapted, Unsuitable> {
        let (problem, options) = (self.problem, self.options);
        let mut estimates: Vec<f64> = Vec::new();
        let mut latest: Option<DiscreteFunction> = None;
        let mut best: Option<Adapted> = None;
        let mut offset_ratio = None;
        let checker = RoundChecker { domain: problem.domain(), options, features: self.features, tol };
        loop {
            let from_estimate =
                options.newton_share_of_estimate * estimates.last().map_or(0.0, |estimate| estimate.min(1.0));
            let newton_tolerance = from_estimate.max(options.newton_share_of_tol * tol);
            let round = Round {
                problem,
                options,
                mesh: &mesh,
                corners: &self.corners,
                diffusion_factor,
                tol,
                newton_tolerance,
                assembly_flops: problem.estimate_cost(&mesh).assembly_flops,
                pole_guard: &self.pole_guard,
                offset_ratio,
            };
            let mut result = round.solve(latest.as_ref().or(guess), &mut self.work)?;
            offset_ratio = Some(result.offset_ratio);
            // A step of a continuation gives only a guess.
            let verdict = if max_round_count == usize::MAX { checker.check_round(&mesh, &result) } else { Ok(None) };
            if !matches!(verdict, Ok(None)) {
                // No digit of this round or of an earlier one is known to be right.
                result.estimate = result.estimate.max(1.0);
                estimates.fill(1.0);
                best = None;
            }
            let max_degree = mesh.elements.iter().map(|element| element.degree).max();
            debug!(
                element_count = mesh.elements.len(),
                max_degree,
                estimate = result.estimate,
                newton_iteration_count = self.work.newton_iteration_count,
                spent_flops = self.work.flop_count,
                "Galerkin round"
            );
            estimates.push(result.estimate);
            (self.progress)(
                Stage::Refining,
                ((result.estimate / estimates[0]).ln() / (tol / estimates[0]).ln()).clamp(0.0, 1.0),
            );

            let refined = verdict.and_then(|plan| match plan {
                Some(_) if estimates.len() >= options.checks.max_round_count => Err(Termination::Stagnated),
                Some(plan) => self.apply_plan(&mesh, &plan, &result),
                None => self.refine(&mesh, &result, &estimates, tol, max_round_count),
            });
            let errors = result.indicators.iter().map(indicator::ElementIndicator::total_error).enumerate();
            let worst = errors.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(element, _)| element);
            let location = mesh.mesh.bounding_boxes[worst].centre();
            latest = Some(result.function.clone());
            let current = Adapted {
                mesh,
                function: result.function,
                coarse: result.coarse,
                estimate: result.estimate,
                location,
                termination: Termination::Converged,
            };
            let better = best.filter(|best| best.estimate < current.estimate).unwrap_or(current);
            match refined {
                Ok(refined) => mesh = Arc::new(refined),
                Err(termination) => return Ok(Adapted { termination, ..better }),
            }
            best = Some(better);
        }
    }

    /// The next mesh by the indicators, or why there is none.
    fn refine(
        &self,
        mesh: &ElementMesh,
        result: &RoundResult,
        estimates: &[f64],
        tol: f64,
        max_round_count: usize,
    ) -> Result<ElementMesh, Termination> {
        let limits = &self.options.limits;
        let (earlier, recent) = estimates.split_at(estimates.len().saturating_sub(limits.stagnation_round_count));
        let least = |estimates: &[f64]| estimates.iter().copied().fold(f64::INFINITY, f64::min);
        if result.estimate <= tol {
            return Err(Termination::Converged);
        } else if estimates.len() >= max_round_count {
            return Err(Termination::RoundLimit);
        } else if least(recent) > limits.stagnation_share * least(earlier) {
            return Err(Termination::Stagnated);
        }
        let planner = RefinementPlanner {
            options: &self.options.refinement,
            domain: self.problem.domain(),
            mesh,
            diffusion_lengths: result.diffusion_lengths,
            estimate_ratio: if let [.., previous, latest] = estimates { latest / previous } else { 0.0 },
        };
        let refine_towards = |target: f64| {
            let plan = planner.plan_refinement(&result.indicators, target).ok_or(Termination::Stagnated)?;
            self.apply_plan(mesh, &plan, result)
        };
        let target = tol / result.estimate;
        let modest_targets = limits.modest_targets.into_iter().filter(|&modest| modest > target);
        modest_targets.fold(refine_towards(target), |refined, modest| {
            refined.or_else(|limit| refine_towards(modest).map_err(|_| limit))
        })
    }

    /// The next mesh, unless it would exceed a limit.
    fn apply_plan(
        &self,
        mesh: &ElementMesh,
        plan: &[Subdivision],
        result: &RoundResult,
    ) -> Result<ElementMesh, Termination> {
        let limits = &self.options.limits;
        let refined = mesh.refine(&self.problem.geometry, plan).ok_or(Termination::MemoryLimit)?;
        let [cost, next_cost] = [mesh, &refined].map(|mesh| self.problem.estimate_cost(mesh));
        // In nested dissection the top front has the size of a cross-section, which grows with the element count.
        let count_growth = refined.elements.len() as f64 / mesh.elements.len() as f64;
        let front_growth = if self.problem.channel_count() > 3 { count_growth.cbrt() } else { 1.0 };
        let factor_bytes = result.factor_bytes * front_growth * next_cost.matrix_bytes / cost.matrix_bytes;
        let factor_flops = result.factor_flops * front_growth.powi(3) * next_cost.matrix_flops / cost.matrix_flops;
        if 1.5 * factor_bytes + next_cost.table_bytes > limits.max_bytes {
            Err(Termination::MemoryLimit)
        } else if self.work.flop_count + factor_flops + next_cost.assembly_flops > limits.max_flop_count {
            Err(Termination::WorkLimit)
        } else {
            Ok(refined)
        }
    }
}

fn format_shortfall(domain: &Domain, adapted: &Adapted, options: &GalerkinOptions, tol: f64) -> Option<String> {
    let reason = match adapted.termination {
        Termination::Converged => return None,
        Termination::Undetermined { component } => return Some(format_undetermined(domain, component)),
        Termination::Incompatible { component } => {
            let name = &domain.program.components[component].name;
            return Some(format_imbalance(&format!("the condition on `{name}` at a point")));
        }
        Termination::Stagnated | Termination::RoundLimit => "refinement no longer lowers it".to_owned(),
        Termination::WorkLimit => format!("the limit of {:.1e} operations was reached", options.limits.max_flop_count),
        Termination::MemoryLimit => format!("the memory limit of {:.1} GB was reached", options.limits.max_bytes / 1e9),
    };
    Some(format!(
        "the error estimate is {:.1e}, above the tolerance of {tol:.1e}, and {reason}, with {} elements. Most of the error \
         arises near {}. Look there for a singular corner, conditions that disagree or a very thin layer; or ask for a \
         looser `tol`, or `judge` fewer fields",
        adapted.estimate,
        adapted.mesh.elements.len(),
        domain.program.format_point(&adapted.location)
    ))
}

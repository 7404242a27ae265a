//! Measures a reduced model's errors on tasks that it was not trained on, and calibrates its estimate with them.

use raphson_dsl::{Point, quasi_random};
use rayon::prelude::*;

use super::options::ReducedOptions;
use super::snapshots::Snapshot;
use crate::backend::{LANES, Real};
use crate::mesh::{QuadraturePoints, sample_domain};
use crate::metrics::{FieldErrors, VanishingFieldRule};
use crate::model::{Calibration, Indicators, LaneStatus, ReducedModel, ReferenceMap, Workspace, sample_function_cells};
use crate::problem::Task;
use crate::train::reference::ReferenceSolution;

/// A closed form is compared at up to this many points.
const CLOSED_FORM_POINT_COUNT: usize = 6000;

/// A true solution at points that do not depend on the model's mesh, so that they show what that mesh misses.
pub(super) struct ValidationTask<'a> {
    snapshot: &'a Snapshot,
    reference_points: Vec<Point>,
    weights: Vec<f64>,
    /// `[points, components]`.
    expected: Vec<f64>,
    expected_unknowns: Vec<f64>,
}

pub(super) struct Measurement {
    pub status: LaneStatus,
    /// The relative error, including that of the true solution.
    pub error: f64,
    pub mse: f64,
}

/// Solves `tasks` on all threads, and applies `read` to each task's index, status and coefficients.
pub(super) fn solve_tasks<R: Send>(
    model: &ReducedModel,
    base: &Task,
    tasks: &[&[f64]],
    read: impl Fn(usize, LaneStatus, &[f64]) -> R + Sync,
) -> Vec<R> {
    let solve_group = |workspace: &mut Workspace, (group_index, group): (usize, &[&[f64]])| -> Vec<R> {
        model.load_tasks(group.iter().copied(), workspace);
        model.solve_lanes(base, workspace);
        let read_lane = |lane: usize| {
            let coefficients: Vec<_> = workspace.coefficients.iter().map(|Real(lanes)| lanes[lane]).collect();
            read(
                group_index * LANES + lane,
                workspace.statuses[lane],
                &coefficients[..model.parameters.basis.mode_count()],
            )
        };
        (0..group.len()).map(read_lane).collect()
    };
    tasks.par_chunks(LANES).enumerate().map_init(|| model.create_workspace(), solve_group).flatten_iter().collect()
}

impl<'a> ValidationTask<'a> {
    pub fn new(snapshot: &'a Snapshot, map: &ReferenceMap, program: &raphson_dsl::Program) -> Self {
        let domain = snapshot.task.domain().expect("a solved task has a valid domain");
        let quadrature = match &snapshot.solution {
            ReferenceSolution::Solved { function, .. } => sample_function_cells(&domain, function),
            _ => {
                let nodes: Vec<_> =
                    sample_domain(&domain, (0..CLOSED_FORM_POINT_COUNT).map(quasi_random)).map(Into::into).collect();
                QuadraturePoints { weights: vec![1.0 / nodes.len() as f64; nodes.len()], nodes }
            }
        };
        let points: Vec<_> = quadrature.points().collect();
        let to_reference = |&point: &Point| map.to_reference(&snapshot.geometry, point).unwrap_or([f64::NAN; _]);
        let channels = snapshot.evaluate_channels(program, &points[..1]);
        Self {
            reference_points: points.iter().map(to_reference).collect(),
            expected: snapshot.solution.evaluate(&points),
            expected_unknowns: channels[program.components.len()..][..program.unknowns.len()].to_vec(),
            weights: quadrature.weights,
            snapshot,
        }
    }

    fn measure(&self, model: &ReducedModel, status: LaneStatus, coefficients: &[f64]) -> Measurement {
        let program = self.snapshot.task.program();
        let basis = &model.parameters.basis;
        let component_count = program.components.len();
        let unknown_channels: Vec<_> = (component_count..).take(program.unknowns.len()).collect();
        let function = basis.build_function(coefficients, basis.mesh.clone(), component_count, &unknown_channels);
        let errors =
            FieldErrors::from_values(program, &function.values(&self.reference_points), &self.expected, |point| {
                self.weights[point]
            });
        let label_error = self.snapshot.solution.get_error_estimate();
        let mut error =
            errors.max_relative_difference(&VanishingFieldRule::default(), errors.largest_sizes(), label_error);
        let slab = &function.slabs[0];
        for (actual, expected) in slab.coefficients[slab.layout.unknown_offset(0)..].iter().zip(&self.expected_unknowns)
        {
            error = error.max((actual / expected - 1.0).abs());
        }
        Measurement { status, error: error + label_error, mse: errors.mean_squared_error() }
    }
}

pub(super) fn measure_errors(model: &ReducedModel, tasks: &[ValidationTask]) -> Vec<Measurement> {
    let params: Vec<_> = tasks.iter().map(|task| task.snapshot.task.params()).collect();
    solve_tasks(model, &tasks[0].snapshot.task, &params, |index, status, coefficients| {
        tasks[index].measure(model, status, coefficients)
    })
}

/// Scales each indicator to be right for the median task. The floor covers the tasks for which both are too small.
pub(super) fn calibrate_estimate(measurements: &[Measurement], options: &ReducedOptions) -> Calibration {
    let finite: Vec<_> = measurements
        .iter()
        .filter(|measurement| (measurement.error + measurement.status.indicators.residual).is_finite())
        .collect();
    let find_median_ratio = |get: fn(Indicators) -> f64| {
        let ratios = finite.iter().map(|measurement| measurement.error / get(measurement.status.indicators));
        let mut ratios: Vec<_> = ratios.filter(|ratio| ratio.is_finite()).collect();
        ratios.sort_by(f64::total_cmp);
        ratios.get(ratios.len() / 2).copied().unwrap_or(0.0)
    };
    Calibration {
        residual_factor: find_median_ratio(|indicators| indicators.residual),
        truncation_factor: find_median_ratio(|indicators| indicators.truncation),
        floor: options.estimate_floor_fraction * finite.iter().map(|measurement| measurement.error).fold(0.0, f64::max),
    }
}

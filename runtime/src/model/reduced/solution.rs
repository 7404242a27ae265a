//! A reduced model's answers as [`Solution`]s, with the full solve for the tasks that it declines.

use std::sync::Arc;
use std::time::Instant;

use raphson_dsl::{Domain, Point};
use rayon::prelude::*;

use super::{OutputBuffers, OutputRequest, ReducedModel, Workspace};
use crate::backend::{LANES, Real};
use crate::error::Result;
use crate::mesh::{Cell, CellTree, Mesh};
use crate::monitor::Stage;
use crate::problem::Task;
use crate::solver::{OutputValues, Solution, SolveOptions, solve_with};
use crate::space::DiscreteFunction;

/// Moves each cut of `tree` to `move_position(axis, position)`.
fn move_cuts(tree: &mut CellTree, move_position: &impl Fn(usize, f64) -> f64) {
    if let CellTree::Cut { axis, position, children, .. } = tree {
        *position = move_position(*axis, *position);
        children.iter_mut().for_each(|child| move_cuts(child, move_position));
    }
}

impl ReducedModel {
    /// The tasks must belong to this model's problem.
    pub fn solve_all(&self, tasks: &[Task], options: SolveOptions) -> Result<Vec<Result<Solution>>> {
        let Some(first_task) = tasks.first() else { return Ok(Vec::new()) };
        options.check(first_task)?;
        let tol = options.requested_tol(first_task)?.unwrap_or(self.parameters.tol);
        let answer_group =
            |workspace: &mut Workspace, group: &[Task]| self.answer_group(group, tol, options, workspace);
        let answers: Vec<_> =
            tasks.par_chunks(LANES).map_init(|| self.create_workspace(), answer_group).flatten_iter().collect();
        let complete = |(task, answer): (&Task, Option<Solution>), options: SolveOptions| match answer {
            Some(solution) => Ok(solution),
            None => {
                tracing::debug!(params = task.format_params(), tol, "the model declines the task; solving it in full");
                solve_with(task, SolveOptions { tol: Some(tol), ..options })
            }
        };
        Ok(options.map_tasks(tasks.iter().zip(answers).collect(), Stage::SolvingTasks, complete))
    }

    /// The solution of each of up to [`LANES`] tasks that the model can answer within `tol`.
    fn answer_group(
        &self,
        tasks: &[Task],
        tol: f64,
        options: SolveOptions,
        workspace: &mut Workspace,
    ) -> Vec<Option<Solution>> {
        let start = Instant::now();
        // A `Solution` has polynomials on boxes, which the displacement of a region would bend. The estimate does not
        // cover derivatives of the fields.
        let is_supported = self.parameters.map.regions.is_empty()
            && !options.quantities.is_some_and(|quantities| quantities.has_expressions());
        let problem = &tasks[0].problem;
        let outputs = self.find_outputs(problem);
        let is_covered = |task: &Task| {
            let covers_outputs = match outputs {
                Some(_) => std::ptr::eq(task.program(), problem.program()),
                None => task.program().outputs.is_empty(),
            };
            is_supported && covers_outputs && self.covers_params(&task.params) && self.covers_inputs(task)
        };
        let is_covered: Vec<_> = tasks.iter().map(is_covered).collect();
        let Some(covered_index) = is_covered.iter().position(|&is_covered| is_covered) else {
            return vec![None; tasks.len()];
        };
        self.load_tasks(tasks.iter().map(Task::params), workspace);
        self.solve_lanes(&tasks[covered_index], workspace);
        let geometry = workspace.geometry.clone();
        let request = if options.gradient { OutputRequest::Gradients } else { OutputRequest::Values };
        let mut buffers = OutputBuffers::default();
        if let Some(outputs) = outputs {
            self.compute_outputs(outputs, request, &tasks[covered_index], workspace, &mut buffers);
            buffers.entries.truncate(outputs.count_entries(request));
        }
        let seconds = start.elapsed().as_secs_f64() / tasks.len() as f64;

        let answer_lane = |(lane, task): (usize, &Task)| {
            let status = workspace.statuses[lane];
            let read_lane = |values: &[Real]| -> Vec<_> { values.iter().map(|Real(lanes)| lanes[lane]).collect() };
            let mut values = read_lane(&buffers.entries);
            let output_error =
                outputs.map_or(0.0, |outputs| self.estimate_output_error(outputs, values.iter().copied()));
            let error_estimate = self.parameters.calibration.estimate_error(status.indicators).max(output_error);
            let domain = task.domain().ok().filter(|_| is_covered[lane] && error_estimate <= tol)?;
            let gradients = values.split_off(task.program().outputs.len());
            let function = self.build_function(&domain, &read_lane(&geometry), &read_lane(&workspace.coefficients))?;
            Some(Solution {
                task: task.clone(),
                function,
                tol,
                error_estimate,
                shortfall: None,
                newton_steps: status.iteration_count,
                seconds,
                estimate_seconds: 0.0,
                levels: None,
                outputs: OutputValues { values, gradients },
            })
        };
        tasks.iter().enumerate().map(answer_lane).collect()
    }

    /// The fields in `domain`, onto which `geometry` maps the reference domain axis by axis.
    fn build_function(&self, domain: &Domain, geometry: &[f64], coefficients: &[f64]) -> Option<DiscreteFunction> {
        let basis = &self.parameters.basis;
        let map = &self.parameters.map;
        if !map.is_valid(geometry) {
            return None;
        }
        let mesh = if map.is_identity() { basis.mesh.clone() } else { Arc::new(self.move_mesh(domain, geometry)) };
        let component_count = self.program.components.len();
        let mut unknown_channels = Vec::new();
        for unknown in &domain.program.unknowns {
            unknown_channels
                .push(component_count + self.program.unknowns.iter().position(|other| other.name == unknown.name)?);
        }
        Some(basis.build_function(&coefficients[..basis.mode_count()], mesh, component_count, &unknown_channels))
    }

    fn move_mesh(&self, domain: &Domain, geometry: &[f64]) -> Mesh {
        let map = &self.parameters.map;
        // Faces and splits are found by exact comparison, so the rounding errors of their knots are removed.
        let mut geometry = geometry.to_vec();
        for axis in 0..map.knots.len() {
            for position in domain.splits(axis).into_iter().chain([domain.low[axis], domain.high[axis]]) {
                let knots = geometry[map.get_knot_range(axis)].iter_mut();
                if let Some(knot) =
                    knots.min_by(|first, second| (**first - position).abs().total_cmp(&(**second - position).abs()))
                {
                    *knot = position;
                }
            }
        }
        let move_position = |axis: usize, position: f64| map.move_coordinate(&geometry, axis, position);
        let move_point = |point: Point| std::array::from_fn(|axis| move_position(axis, point[axis]));
        let mut mesh = Mesh::clone(&self.parameters.basis.mesh);
        move_cuts(&mut mesh.tree, &move_position);
        for cell in mesh.cells.iter_mut().chain(&mut mesh.bounding_boxes) {
            *cell = Cell { low: move_point(cell.low), high: move_point(cell.high) };
        }
        mesh
    }
}

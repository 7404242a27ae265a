//! Checked answers of a reduced model for many tasks, on all threads, with no allocation per task.

use raphson_dsl::{Domain, Point};
use rayon::prelude::*;

use super::points::{PointEvaluator, PointFrame, TaskFunction, copy_lanes};
use super::{OutputBuffers, OutputModel, OutputRequest, ReducedModel, Workspace};
use crate::backend::{LANES, Real};
use crate::model::batch::{Batch, BatchPart, BatchRequest};

pub(crate) struct ReducedEvaluator<'a> {
    model: &'a ReducedModel,
    points: PointEvaluator,
}

/// One thread's buffers.
pub(crate) struct Worker {
    workspace: Workspace,
    lane_values: Vec<Real>,
    function: TaskFunction,
    output_buffers: OutputBuffers,
}

impl<'a> ReducedEvaluator<'a> {
    pub fn new(model: &'a ReducedModel, points: &[Point], frame: PointFrame) -> Self {
        Self { model, points: PointEvaluator::new(model, points, frame) }
    }

    /// Fills `batch`, and marks the tasks that the model answers as converged. `workers` grows to one per thread in use.
    pub(in crate::model) fn solve(&self, request: BatchRequest, workers: &mut Vec<Worker>, batch: &mut Batch) {
        let model = self.model;
        let BatchRequest { base, params, .. } = request;
        let outputs = model.find_outputs(&base.problem).filter(|_| request.outputs != OutputRequest::None);
        if !model.covers_inputs(base) || outputs.is_none() && request.outputs != OutputRequest::None {
            return;
        }
        let Ok(reference_domain) = Domain::new(&model.program, &model.parameters.map.reference_params, base) else {
            return;
        };
        let part_size = batch.task_count().div_ceil(rayon::current_num_threads()).next_multiple_of(LANES).max(LANES);
        while workers.len() < batch.task_count().div_ceil(part_size) {
            workers.push(Worker {
                workspace: model.create_workspace(),
                lane_values: Vec::new(),
                function: TaskFunction::new(model),
                output_buffers: OutputBuffers::default(),
            });
        }
        let solve_part = |(mut part, worker): (BatchPart, &mut Worker)| {
            while let Some(group) = part.split_off_front(LANES) {
                self.solve_group(&reference_domain, request, outputs, worker, group);
            }
        };
        let mut remaining = batch.as_part(params);
        if let ([worker], true) = (workers.as_mut_slice(), remaining.converged.len() <= part_size) {
            return solve_part((remaining, worker));
        }
        let parts: Vec<_> = std::iter::from_fn(|| remaining.split_off_front(part_size)).collect();
        parts.into_par_iter().zip(workers).for_each(solve_part);
    }

    fn solve_group(
        &self,
        reference_domain: &Domain,
        request: BatchRequest,
        outputs: Option<&OutputModel>,
        worker: &mut Worker,
        mut group: BatchPart,
    ) {
        let model = self.model;
        let Worker { workspace, lane_values, function, output_buffers } = worker;
        let task_count = group.converged.len();
        let param_count = group.params.len() / task_count;
        let params = group.params;
        let get_params = |lane: usize| &params[lane * param_count..][..param_count];
        model.load_tasks((0..task_count).map(get_params), workspace);
        model.solve_lanes(reference_domain.inputs, workspace);

        let mut is_answered = [true; LANES];
        self.points.evaluate(model, reference_domain, workspace, (lane_values, function), &mut group, &mut is_answered);
        for (lane, status) in workspace.statuses.iter().enumerate().take(task_count) {
            function.load_lane(&workspace.geometry, &[], lane);
            is_answered[lane] &=
                model.covers_params(get_params(lane)) && model.parameters.map.is_valid(&function.geometry);
            group.error_estimates[lane] = model.parameters.calibration.estimate_error(status.indicators);
            group.newton_steps[lane] = status.iteration_count;
        }
        if let Some(outputs) = outputs {
            model.compute_outputs(outputs, request.outputs, reference_domain.inputs, workspace, output_buffers);
            let entries = &output_buffers.entries[..outputs.count_entries(request.outputs)];
            let (values, gradients) = entries.split_at(outputs.output_count());
            copy_lanes(values, group.outputs);
            copy_lanes(gradients, group.gradients);
            for (lane, estimate) in group.error_estimates.iter_mut().enumerate() {
                *estimate =
                    estimate.max(model.estimate_output_error(outputs, entries.iter().map(|Real(lanes)| lanes[lane])));
            }
        }
        for (lane, is_converged) in group.converged.iter_mut().enumerate() {
            *is_converged = is_answered[lane] && group.error_estimates[lane] <= request.max_estimate;
        }
    }
}

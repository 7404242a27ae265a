//! Validation: tasks that are excluded from training and solved as at inference time.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::examples::SolvedTask;
use super::labels::{HostLabels, LabelledPoints};
use super::layout::ModelLayout;
use super::run::ValidatedModel;
use crate::backend::download;
use crate::error::Result;
use crate::metrics::{FieldErrors, Moments, SquaredNorms};
use crate::model::{ModelParameters, OutputLayerSolver};
use crate::problem::Task;

/// The index of the point set for validation. No training loss uses it.
const VALIDATION_POINT_SET: usize = 1000;
const MAX_MEASURED_POINTS_PER_SLAB: usize = 8192;

pub(crate) struct ValidationSet {
    pub tasks: Vec<Task>,
    /// The reference values in each time slab. If this is empty, a model is scored by its held-out residual.
    pub labels: Vec<LabelledPoints>,
}

impl ValidationSet {
    /// Takes the labels from the tasks' reference solutions.
    pub fn from_solutions(layout: &ModelLayout, solved_tasks: &[SolvedTask]) -> Result<Self> {
        let slab_count = layout.slab_count();
        let mut labels = Vec::with_capacity(slab_count);
        for slab_index in 0..slab_count {
            let examples: Vec<_> =
                solved_tasks.iter().map(|solved| solved.to_example(slab_index, slab_count)).collect();
            labels
                .push(layout.upload_labels(layout.compute_labels(&examples, VALIDATION_POINT_SET, 1.0)?, DType::F64)?);
        }
        Ok(Self { tasks: solved_tasks.iter().map(|solved| solved.task.clone()).collect(), labels })
    }

    /// Takes the labels from the tasks' measurements.
    pub fn from_measurements(layout: &ModelLayout, tasks: Vec<Task>) -> Result<Self> {
        let slab_count = layout.slab_count();
        let mut labels = Vec::with_capacity(slab_count);
        for slab_index in 0..slab_count {
            let task_slabs: Vec<_> = tasks.iter().map(|task| (task, slab_index)).collect();
            let host_labels = HostLabels::from_measurements(&task_slabs, slab_count, MAX_MEASURED_POINTS_PER_SLAB, 0)?;
            labels.push(layout.upload_labels(host_labels, DType::F64)?);
        }
        Ok(Self { tasks, labels })
    }

    /// Solves the tasks with `parameters`, including their Newton settings, and sets `worst_validation_error`.
    pub fn validate_model(&self, layout: &ModelLayout, parameters: ModelParameters) -> Result<ValidatedModel> {
        let solver = OutputLayerSolver::new(layout.assembler.clone(), Arc::new(parameters))?;
        let solution = solver.solve(&self.tasks, false)?;
        let mut parameters = Arc::unwrap_or_clone(solver.parameters);
        let network = &parameters.network;
        let (mse, worst_error) = if self.labels.is_empty() {
            let residual = layout.create_held_out_residual(VALIDATION_POINT_SET)?;
            Self::summarize_residuals(&residual.compute_squared_norms(
                &network.tabulate(&residual.points)?,
                &self.tasks,
                &solution,
            )?)
        } else {
            self.compute_errors(layout, |slab_index, labels| {
                solution.evaluate_slab(slab_index, &network.tabulate(&labels.points)?)
            })?
        };
        parameters.worst_validation_error = worst_error;
        Ok(ValidatedModel { parameters, mse })
    }

    /// Returns the mean of the tasks' squared residual norms, and the largest norm. NaN counts as infinity.
    pub fn summarize_residuals(squared_norms: &[f64]) -> (f64, f64) {
        let squares = squared_norms.iter().map(|&square| if square.is_nan() { f64::INFINITY } else { square });
        let mean_square = squares.clone().sum::<f64>() / squared_norms.len() as f64;
        (mean_square, squares.fold(0.0, f64::max).sqrt())
    }

    /// Returns the mean squared error over the tasks, and the largest error of any task relative to its variation.
    ///
    /// `predict(slab_index, labels)` gives the values at that slab's labelled points, as `[tasks, components, points]`.
    pub fn compute_errors(
        &self,
        layout: &ModelLayout,
        predict: impl Fn(usize, &LabelledPoints) -> candle_core::Result<Tensor>,
    ) -> Result<(f64, f64)> {
        let scales = &layout.assembler.scales;
        let component_count = scales.len();
        let slab_count = layout.slab_count() as f64;
        // For each task and component.
        let mut squared_errors = vec![0.0; self.tasks.len() * component_count];
        let mut label_moments = vec![Moments::default(); squared_errors.len()];
        for (slab_index, labels) in self.labels.iter().enumerate() {
            let squares = download(&labels.compute_squared_errors(&predict(slab_index, labels)?)?)?;
            let (_, _, point_count) = labels.labels.dims3()?;
            for (task, task_labels) in download(&labels.labels)?.chunks(2 * component_count * point_count).enumerate() {
                let (values, weights) = task_labels.split_at(component_count * point_count);
                for (component, scale) in scales.iter().enumerate() {
                    let index = task * component_count + component;
                    squared_errors[index] +=
                        squares[2 * task * component_count + component] * scale * scale / slab_count;
                    for point in component * point_count..(component + 1) * point_count {
                        label_moments[index].add_sample(weights[point] / slab_count, values[point] * scale);
                    }
                }
            }
        }
        let mut errors = Vec::with_capacity(self.tasks.len());
        for (squares, moments) in squared_errors.chunks(component_count).zip(label_moments.chunks(component_count)) {
            let judged_fields = self.tasks[0].program().fields.iter().filter(|field| field.judged);
            let get_norms = |component: usize| SquaredNorms::new(squares[component], &moments[component]);
            errors.push(FieldErrors::from_component_ranges(
                judged_fields.map(|field| field.components.clone()),
                get_norms,
            ));
        }
        let mse = errors.iter().map(FieldErrors::mean_squared_error).sum::<f64>() / errors.len() as f64;
        Ok((mse, errors.iter().map(FieldErrors::max_error_over_variation).fold(0.0, f64::max)))
    }
}

//! Labels at held-out points, on the host and on the device.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Tensor};
use raphson_dsl::{MAX_AXES, MultiIndex, Point, quasi_random};
use rayon::prelude::*;

use super::examples::TrainingExample;
use crate::assembly::locate_in_slab;
use crate::backend::{map, sum_over_points, upload};
use crate::error::{Error, Result};
use crate::mesh::{Cell, QuadraturePoints};
use crate::nn::{EncodedPoints, Encoding};
use crate::problem::Task;

/// Reference coordinates are multiplied by this and rounded, so that points that differ by rounding errors are merged.
const POINT_KEY_SCALE: f64 = 1e12;
/// The offset into the quasi-random sequence between successive point sets.
const POINT_SET_STRIDE: usize = 7919;

pub(crate) struct HostLabels {
    reference_points: Vec<Point>,
    /// For each task, `[2 × components, points]`: the values and then their weights. A component's weights sum to one.
    task_labels: Vec<Vec<f64>>,
}

/// A point at which at least one task has a measurement.
struct MeasuredPoint<'a> {
    reference_point: Point,
    /// The index of each such task, with its value for every component.
    measurements: Vec<(usize, &'a [f64])>,
}

impl HostLabels {
    pub fn from_examples(examples: &[TrainingExample], points: QuadraturePoints) -> Result<Self> {
        let reference_points: Vec<_> = points.points().collect();
        let compute_labels = |example: &TrainingExample| {
            let values = example.evaluate_solution(&reference_points);
            if !values.iter().all(|value| value.is_finite()) {
                let params = example.task().format_params();
                return Err(Error::Failed(format!("the solution of the task {params} is not finite everywhere")));
            }
            let component_count = example.task().program().components.len();
            let mut labels = Vec::with_capacity(2 * values.len());
            for component in 0..component_count {
                labels.extend(values.iter().skip(component).step_by(component_count));
            }
            labels.extend(points.weights.repeat(component_count));
            Ok(labels)
        };
        let task_labels = examples.par_iter().map(compute_labels).collect::<Result<_>>()?;
        Ok(Self { reference_points, task_labels })
    }

    /// Samples about `max_point_count` of the points that are measured in any of `task_slabs`, which pairs tasks with
    /// slab indices. Each `point_set` gives a different sample. A missing measurement has zero weight.
    pub fn from_measurements(
        task_slabs: &[(&Task, usize)],
        slab_count: usize,
        max_point_count: usize,
        point_set: usize,
    ) -> Result<Self> {
        let (first_task, _) = task_slabs[0];
        let component_count = first_task.program().components.len();
        let all_points = collect_measured_points(task_slabs, slab_count)?;
        // A fixed stride would alias with the lines of a grid, so the sample is quasi-random.
        let probability = max_point_count as f64 / all_points.len() as f64;
        let mut sampled_points = Vec::new();
        for (index, point) in all_points.into_iter().enumerate() {
            if quasi_random(index + POINT_SET_STRIDE * point_set)[0] < probability {
                sampled_points.push(point);
            }
        }

        let point_count = sampled_points.len().max(1);
        let weights_offset = component_count * point_count;
        let mut reference_points = vec![Point::default(); point_count];
        let mut task_labels = vec![vec![0.0; 2 * weights_offset]; task_slabs.len()];
        for (point_index, point) in sampled_points.into_iter().enumerate() {
            reference_points[point_index] = point.reference_point;
            for (task_index, values) in point.measurements {
                for (component, &value) in values.iter().enumerate().filter(|(_, value)| value.is_finite()) {
                    let index = component * point_count + point_index;
                    task_labels[task_index][index] = value;
                    task_labels[task_index][weights_offset + index] = 1.0;
                }
            }
        }
        for labels in &mut task_labels {
            for weights in labels[weights_offset..].chunks_mut(point_count) {
                let total = weights.iter().sum::<f64>().max(1.0);
                weights.iter_mut().for_each(|weight| *weight /= total);
            }
        }
        Ok(Self { reference_points, task_labels })
    }

    /// Divides the values by the component `scales` and uploads them. `dtype` applies to the encoded points only.
    pub fn upload(
        mut self,
        encoding: &Encoding,
        scales: &[f64],
        dtype: DType,
        device: &Device,
    ) -> Result<LabelledPoints> {
        let point_count = self.reference_points.len();
        for labels in &mut self.task_labels {
            for (values, scale) in labels.chunks_mut(point_count).zip(scales) {
                values.iter_mut().for_each(|value| *value /= scale);
            }
        }
        let shape = [self.task_labels.len(), 2 * scales.len(), point_count];
        Ok(LabelledPoints {
            points: encoding.encode(&self.reference_points, &[MultiIndex::NONE], dtype, device)?,
            labels: upload(self.task_labels.concat(), shape, DType::F64, device)?,
        })
    }
}

/// Groups the measurements in `task_slabs` by point, in lexicographic order of the reference coordinates.
fn collect_measured_points<'a>(task_slabs: &[(&'a Task, usize)], slab_count: usize) -> Result<Vec<MeasuredPoint<'a>>> {
    let mut points = BTreeMap::<[i64; MAX_AXES], MeasuredPoint>::new();
    for (task_index, &(task, slab_index)) in task_slabs.iter().enumerate() {
        let program = task.program();
        let bounding_box = Cell::bounding_box(&task.domain()?);
        let Some(measurements) = &task.measurements else { continue };
        for (&point, values) in measurements.points.iter().zip(measurements.values.chunks(program.components.len())) {
            let (point_slab, reference_point) = locate_in_slab(program, slab_count, bounding_box.to_reference(point));
            if point_slab == slab_index {
                let key = reference_point.map(|coordinate| (coordinate * POINT_KEY_SCALE).round() as i64);
                let entry = points.entry(key).or_insert(MeasuredPoint { reference_point, measurements: Vec::new() });
                entry.measurements.push((task_index, values));
            }
        }
    }
    Ok(points.into_values().collect())
}

pub(crate) struct LabelledPoints {
    pub points: EncodedPoints,
    /// `[tasks, 2 × components, points]`: the values, in units of the component scales, and then their weights.
    pub labels: Tensor,
}

impl LabelledPoints {
    /// The labels of `task_count` consecutive tasks.
    pub fn narrow(&self, first_task: usize, task_count: usize) -> candle_core::Result<Self> {
        Ok(Self { points: self.points.clone(), labels: self.labels.narrow(0, first_task, task_count)? })
    }

    /// For `values` of shape `[tasks, components, points]`, returns each component's mean squared error and then each
    /// component's mean squared label.
    pub fn compute_squared_errors(&self, values: &Tensor) -> candle_core::Result<Tensor> {
        let weighted_squares = map([&self.labels, values], |[labels, values]| {
            let (labels, weights) = labels.split_at(values.len());
            let errors = values.iter().zip(labels).map(|(&value, &label)| value - label);
            let terms = errors.chain(labels.iter().copied());
            terms.zip(weights.iter().cycle()).map(|(term, &weight)| weight * term * term).collect()
        })?;
        sum_over_points(&weighted_squares)
    }

    /// The gradient with respect to `values` of the mean squared errors, summed with `component_weights`.
    pub fn compute_error_gradient(&self, values: &Tensor, component_weights: &Tensor) -> candle_core::Result<Tensor> {
        map([values, &self.labels, component_weights], |[values, labels, component_weights]| {
            let (labels, weights) = labels.split_at(values.len());
            (0..values.len()).map(|i| (values[i] - labels[i]) * weights[i] * component_weights[i] * 2.0).collect()
        })
    }
}

//! The input vector of a hypernetwork: a task's parameters, and its input functions sampled at sensor points.

use raphson_dsl::{InputCall, Inputs, MAX_AXES, MultiIndex, Program};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::problem::{Task, spans_decades};

/// Maps a task to standardised features: its parameters, its sensor values, and one constant.
///
/// Parameters and input functions are each sorted by name, so reordering a problem file does not change the features.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Embedding {
    /// The number of sensor points per input function.
    pub sensor_count: usize,
    /// For each feature: its mean, its inverse standard deviation, and 1 if its logarithm is taken first (else 0).
    pub scaling: Vec<[f64; 3]>,
}

impl Embedding {
    /// Standardises each feature to zero mean and unit variance over `tasks`. A constant feature maps to zero.
    pub fn fit(tasks: &[Task], sensor_count: usize) -> Result<Self> {
        let features = tasks.iter().map(|task| compute_raw_features(task, sensor_count)).collect::<Result<Vec<_>>>()?;
        let mut scaling = Vec::new();
        for index in 0..features[0].len() {
            let values = features.iter().map(|task_features| task_features[index]).collect();
            let is_parameter = index < tasks[0].params.len();
            scaling.push(fit_scaling(values, is_parameter));
        }
        Ok(Self { sensor_count, scaling })
    }

    /// Whether the number of features is that of a task of `program`.
    pub fn matches(&self, program: &Program) -> bool {
        let sensor_value_count = find_sampled_inputs(program).len().checked_mul(self.sensor_count);
        sensor_value_count.is_some_and(|count| count + program.params.len() + 1 == self.scaling.len())
    }

    pub fn embed(&self, task: &Task) -> Result<Vec<f64>> {
        let raw_features = compute_raw_features(task, self.sensor_count)?;
        let mut features = Vec::with_capacity(raw_features.len());
        for (value, &[mean, inverse_deviation, logarithm_flag]) in raw_features.into_iter().zip(&self.scaling) {
            let value = if logarithm_flag == 0.0 { value } else { value.max(f64::MIN_POSITIVE).ln() };
            features.push(inverse_deviation * (value - mean));
        }
        Ok(features)
    }
}

/// An input function of one coordinate.
struct SampledInput {
    /// The index in [`Program::inputs`].
    index: usize,
    axis: usize,
}

/// The input functions that sensors sample, sorted by name.
fn find_sampled_inputs(program: &Program) -> Vec<SampledInput> {
    let mut inputs = Vec::new();
    for (index, input) in program.inputs.iter().enumerate() {
        if let [(_, Some(axis))] = input.formals[..] {
            inputs.push(SampledInput { index, axis });
        }
    }
    inputs.sort_by_key(|input| &program.inputs[input.index].name);
    inputs
}

/// The features of `task` before standardisation.
fn compute_raw_features(task: &Task, sensor_count: usize) -> Result<Vec<f64>> {
    let domain = task.domain()?;
    let mut parameters: Vec<_> = task.problem.params().into_iter().zip(&task.params).collect();
    parameters.sort_by_key(|&(name, _)| name);
    let mut features: Vec<f64> = parameters.into_iter().map(|(_, &value)| value).collect();
    for SampledInput { index, axis } in find_sampled_inputs(task.program()) {
        for sensor in 0..sensor_count {
            let position = domain.low[axis] + (sensor as f64 + 0.5) / sensor_count as f64 * domain.extent(axis);
            let call = InputCall { input: index, orders: MultiIndex::NONE, arity: 1 };
            features.push(task.call(call, [position; MAX_AXES]));
        }
    }
    // The constant keeps the vector non-empty for a problem with no parameters.
    features.push(0.0);
    Ok(features)
}

/// One entry of [`Embedding::scaling`], from a feature's `values` over the training tasks.
fn fit_scaling(mut values: Vec<f64>, is_parameter: bool) -> [f64; 3] {
    let min = values.iter().copied().fold(f64::INFINITY, f64::min);
    let max = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let is_logarithmic = is_parameter && spans_decades(min, max);
    if is_logarithmic {
        values.iter_mut().for_each(|value| *value = value.ln());
    }
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let deviation = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt();
    let inverse_deviation = if max > min { deviation.recip() } else { 0.0 };
    [mean, inverse_deviation, f64::from(is_logarithmic)]
}

//! The loss of per-task networks against target values: labels, or the values of teachers.

use candle_core::DType;

use super::TrainingContext;
use super::description::LossSource;
use crate::backend::{download, map, upload};
use crate::error::Result;
use crate::model::{LossAndGradient, POINT_SET_COUNT, evaluate_in_batches, get_training_dtype};
use crate::nn::{Matrices, MlpBatch};
use crate::problem::Task;
use crate::train::dataset::Dataset;
use crate::train::examples::SolvedTask;
use crate::train::labels::LabelledPoints;
use crate::train::layout::ModelLayout;
use crate::train::reference::ReferenceSolution;

/// Uploads the targets that `loss_source` needs, one entry per point set. For teachers' values, these are only the points
/// and their quadrature weights.
pub(super) fn upload_labelled_points(
    layout: &ModelLayout,
    dataset: &Dataset,
    loss_source: LossSource,
) -> Result<Vec<LabelledPoints>> {
    // Measurements and teachers supply their values separately, so zero functions are placeholders for solutions.
    let create_placeholder = |task: &Task| SolvedTask { task: task.clone(), solution: ReferenceSolution::zero(task) };
    let placeholders: Vec<_> = dataset.training_tasks.iter().map(create_placeholder).collect();
    let solved_tasks = dataset.solutions().unwrap_or(&placeholders);
    let examples: Vec<_> = solved_tasks.iter().map(|solved_task| solved_task.to_example(0, 1)).collect();
    let dtype = get_training_dtype(&layout.assembler);
    let mut point_sets = Vec::new();
    for index in 0..POINT_SET_COUNT {
        let targets = match loss_source {
            LossSource::Labels => dataset.compute_labels(layout, &examples, index)?,
            LossSource::TeacherValues => Some(layout.compute_labels(&examples[..1], index, 1.0)?),
            LossSource::Physics | LossSource::TeacherWeights => None,
        };
        if let Some(targets) = targets {
            point_sets.push(layout.upload_labels(targets, dtype)?);
        }
    }
    Ok(point_sets)
}

/// Returns each network's squared error against `labels`, and its gradient.
///
/// `networks` pairs each task's index in `labels` with its layers. The indices must be consecutive.
pub(super) fn compute_label_loss(
    context: &TrainingContext,
    labels: &LabelledPoints,
    networks: &[(usize, &Matrices)],
) -> Result<Vec<LossAndGradient>> {
    let component_weights = context.layout.component_weights();
    let component_count = component_weights.len();
    let (_, first_layers) = networks[0];
    evaluate_in_batches(&[&labels.points], networks, first_layers, |batch| {
        let (first_task_index, _) = batch[0];
        let labels = labels.narrow(first_task_index, batch.len())?;
        let task_layers: Vec<_> = batch.iter().map(|&(_, layers)| layers).collect();
        let networks = MlpBatch::upload(&task_layers, &labels.points)?;
        let pass = networks.forward(context.options.network.activation, &labels.points)?;
        let weights = upload(component_weights.clone(), [1, component_count, 1], DType::F64, labels.labels.device())?;
        let gradients = pass.backward(&labels.compute_error_gradient(&pass.jets, &weights)?)?;
        // Per task: each component's mean squared error, followed by each component's mean square.
        let statistics = download(&labels.compute_squared_errors(&pass.jets)?)?;
        let mut results = Vec::new();
        for (errors, gradient) in statistics.chunks(2 * component_count).zip(gradients) {
            let loss = errors.iter().zip(&component_weights).map(|(error, weight)| error * weight).sum();
            results.push(LossAndGradient { loss, gradient });
        }
        Ok(results)
    })
}

/// [`compute_label_loss`], with the values of each task's teacher in place of the labels of `placeholders`.
pub(super) fn compute_teacher_value_loss(
    context: &TrainingContext,
    placeholders: &LabelledPoints,
    teacher_layers: &[Matrices],
    task_layers: &[Matrices],
) -> Result<Vec<LossAndGradient>> {
    let points = &placeholders.points;
    let teacher_values = MlpBatch::upload(&teacher_layers.iter().collect::<Vec<_>>(), points)?
        .forward(context.options.network.activation, points)?
        .jets;
    let labels = map([&placeholders.labels, &teacher_values], |[placeholders, values]| {
        let quadrature_weights = &placeholders[values.len()..];
        [values, quadrature_weights].concat()
    })?;
    let networks: Vec<_> = task_layers.iter().enumerate().collect();
    compute_label_loss(context, &LabelledPoints { points: points.clone(), labels }, &networks)
}

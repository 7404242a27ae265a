//! The L-BFGS stage: refines all weights of the base network, in double precision.

use std::cell::{Ref, RefCell};

use argmin::core::{CostFunction, Executor, Gradient, State};
use argmin::solver::linesearch::MoreThuenteLineSearch;
use argmin::solver::quasinewton::LBFGS;
use candle_core::{DType, Tensor};
use faer::Mat;

use super::options::LbfgsOptions;
use super::{StageStep, TrainingContext};
use crate::error::{Error, Result};
use crate::model::{POINT_SET_COUNT, PhysicsLoss};
use crate::nn::{Matrices, flatten_matrices, unflatten_matrices};
use crate::problem::Task;

/// Runs one round of iterations on one point set, and returns the loss after it.
pub(super) fn run_round(context: &TrainingContext, layers: &mut Matrices, step: StageStep) -> Result<f64> {
    let physics_loss = context.create_physics_loss(step.index % POINT_SET_COUNT, DType::F64)?;
    let task = &context.base_task;
    let mut row_scales = Vec::new();
    let initial = physics_loss.evaluate_batch(&[(task, layers)], &mut row_scales)?.remove(0);
    // With this scale the first trial step, along the negative gradient, ends where the linearised loss is zero.
    let loss_scale = initial.gradient.iter().map(Mat::squared_norm_l2).sum::<f64>() / initial.loss;
    if !loss_scale.is_normal() {
        tracing::debug!(initial.loss, loss_scale, "skipping an L-BFGS round: the loss scale is zero or not finite");
        return Ok(initial.loss);
    }
    let shapes: Vec<_> = layers.iter().map(Mat::shape).collect();
    let objective = LbfgsObjective {
        physics_loss: &physics_loss,
        task,
        shapes: &shapes,
        loss_scale,
        row_scales,
        last_evaluation: RefCell::default(),
    };
    let (best_weights, best_cost) = run_lbfgs(objective, flatten_matrices(layers), context.options.lbfgs)
        .map_err(|cause| Error::Failed(format!("L-BFGS failed: {cause}")))?;
    if let Some(weights) = best_weights {
        *layers = unflatten_matrices(&weights, &shapes);
    }
    Ok(best_cost * loss_scale)
}

/// Returns the best weights, if any had a finite cost, and their cost.
fn run_lbfgs(
    objective: LbfgsObjective,
    initial_weights: Vec<f64>,
    options: LbfgsOptions,
) -> Result<(Option<Vec<f64>>, f64), argmin::core::Error> {
    let solver = LBFGS::new(MoreThuenteLineSearch::new(), options.history_size)
        .with_tolerance_cost(0.0)?
        .with_tolerance_grad(0.0)?;
    let result = Executor::new(objective, solver)
        .configure(|state| state.param(initial_weights).max_iters(options.iterations_per_round))
        .run()?;
    Ok((result.state.get_best_param().cloned(), result.state.get_best_cost()))
}

/// One task's physics loss, divided by `loss_scale`, as a function of the flattened weights.
struct LbfgsObjective<'a> {
    physics_loss: &'a PhysicsLoss,
    task: &'a Task,
    shapes: &'a [(usize, usize)],
    loss_scale: f64,
    /// Fixed for the round, so that the gradient is that of the cost.
    row_scales: Vec<Tensor>,
    /// The line search requests the cost and the gradient separately, and one pass computes both.
    last_evaluation: RefCell<Evaluation>,
}

#[derive(Default)]
struct Evaluation {
    weights: Vec<f64>,
    cost: f64,
    gradient: Vec<f64>,
}

impl LbfgsObjective<'_> {
    fn evaluate(&self, weights: &[f64]) -> Result<Ref<'_, Evaluation>> {
        if self.last_evaluation.borrow().weights != weights {
            let layers = unflatten_matrices(weights, self.shapes);
            let mut row_scales = self.row_scales.clone();
            let result = self.physics_loss.evaluate_batch(&[(self.task, &layers)], &mut row_scales)?.remove(0);
            self.last_evaluation.replace(Evaluation {
                weights: weights.to_vec(),
                cost: result.loss / self.loss_scale,
                gradient: flatten_matrices(&result.gradient).into_iter().map(|entry| entry / self.loss_scale).collect(),
            });
        }
        Ok(self.last_evaluation.borrow())
    }
}

impl CostFunction for LbfgsObjective<'_> {
    type Param = Vec<f64>;
    type Output = f64;

    fn cost(&self, weights: &Vec<f64>) -> Result<f64, argmin::core::Error> {
        Ok(self.evaluate(weights)?.cost)
    }
}

impl Gradient for LbfgsObjective<'_> {
    type Param = Vec<f64>;
    type Gradient = Vec<f64>;

    fn gradient(&self, weights: &Vec<f64>) -> Result<Vec<f64>, argmin::core::Error> {
        Ok(self.evaluate(weights)?.gradient.clone())
    }
}

//! The base stage: gradient steps on the physics loss of the base task.

use super::{HypernetState, StageStep, TrainingContext};
use crate::error::Result;
use crate::model::{POINT_SET_COUNT, create_optimiser};
use crate::nn::normalize_gradient;

/// Takes one step, and returns the loss before it.
pub(super) fn take_step(context: &TrainingContext, state: &mut HypernetState, step: StageStep) -> Result<f64> {
    let base = &mut state.layers[..context.base_layer_count()];
    if step.is_first() {
        let matrices =
            base.iter().enumerate().map(|(index, layer)| (layer.shape(), context.base_init.rate_multiplier(index)));
        let default_optimiser = context.description.default_optimiser;
        state.optimiser = create_optimiser(context.settings(), default_optimiser, matrices, step.count);
    }
    let physics_loss = &context.physics_losses[step.index % POINT_SET_COUNT];
    let result = physics_loss.evaluate(&[(&context.base_task, &base.to_vec())])?.remove(0);
    state.optimiser.update(base, &normalize_gradient(result.gradient), step.index);
    Ok(result.loss)
}

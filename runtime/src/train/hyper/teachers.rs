//! The teacher stage: each training task adapts the fixed base network, to give the hypernetwork its targets.

use super::{HypernetState, StageStep, TrainingContext};
use crate::error::Result;
use crate::model::Adaptation;

/// Takes one step for every teacher, and returns their mean loss before it.
pub(super) fn take_step(context: &TrainingContext, state: &mut HypernetState, step: StageStep) -> Result<f64> {
    let base = &state.layers[..context.base_layer_count()];
    let form = context.description.delta_form;
    let tasks = &context.training_tasks;
    if step.is_first() {
        let default_optimiser = context.description.default_optimiser;
        let teacher = Adaptation::with_default_optimiser(context.settings(), default_optimiser, form, base, step.count);
        state.teachers = vec![teacher; tasks.len()];
    }
    Adaptation::take_step(&mut state.teachers, tasks, (form, base), &context.physics_losses, step.index)
}

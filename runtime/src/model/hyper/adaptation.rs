//! Per-task training of a weight delta on the physics loss.

use faer::Mat;
use raphson_dsl::{Optimisation, Settings};
use serde::{Deserialize, Serialize};

use super::delta::DeltaForm;
use super::loss::PhysicsLoss;
use crate::backend::Stored;
use crate::error::Result;
use crate::model::method::Method;
use crate::nn::{MAX_PRECONDITIONED_DIMENSION, Matrices, Optimiser, normalize_gradient};
use crate::problem::Task;

/// The defaults of the `learning_rate` setting.
const ADAM_LEARNING_RATE: f64 = 3e-3;
const SOAP_LEARNING_RATE: f64 = 1e-2;

impl Method {
    /// The default of the `optimiser` setting. SOAP reaches a lower loss than Adam, but starts slowly, and maps similar
    /// tasks to dissimilar weights, which makes poor teachers.
    pub(crate) fn default_optimiser(self) -> Optimisation {
        match self {
            Self::Pinn | Self::Iwr | Self::Poi => Optimisation::Adam,
            _ => Optimisation::Soap,
        }
    }
}

/// Creates the optimiser that `settings` select. `matrices` yields each matrix's shape and learning-rate multiplier.
pub(crate) fn create_optimiser(
    settings: &Settings,
    default_optimiser: Optimisation,
    matrices: impl Iterator<Item = ((usize, usize), f64)>,
    step_count: usize,
) -> Optimiser {
    let (max_preconditioned_dimension, default_rate) = match settings.optimiser.unwrap_or(default_optimiser) {
        Optimisation::Adam => (0, ADAM_LEARNING_RATE),
        Optimisation::Soap => (MAX_PRECONDITIONED_DIMENSION, SOAP_LEARNING_RATE),
    };
    let learning_rate = settings.learning_rate.unwrap_or(default_rate);
    let matrices = matrices.map(|(shape, multiplier)| (shape, multiplier * learning_rate));
    Optimiser::new(matrices, max_preconditioned_dimension, step_count)
}

/// One task's weight delta and its optimiser state.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Adaptation {
    #[serde(with = "serde_with::As::<Vec<Stored>>")]
    pub delta: Matrices,
    optimiser: Optimiser,
}

impl Adaptation {
    /// Starts an adaptation of `base` that will take `step_count` steps.
    pub fn new(settings: &Settings, method: Method, form: DeltaForm, base: &[Mat<f64>], step_count: usize) -> Self {
        Self::with_default_optimiser(settings, method.default_optimiser(), form, base, step_count)
    }

    /// [`Self::new`], given the optimiser to use unless `settings` select one.
    pub fn with_default_optimiser(
        settings: &Settings,
        default_optimiser: Optimisation,
        form: DeltaForm,
        base: &[Mat<f64>],
        step_count: usize,
    ) -> Self {
        let matrices = form.compute_shapes(base).into_iter().map(|shape| (shape, 1.0));
        let optimiser = create_optimiser(settings, default_optimiser, matrices, step_count);
        Self { delta: form.create_initial_delta(base), optimiser }
    }

    /// Takes one optimiser step for each task, and returns the mean loss before it. Steps cycle through `losses`.
    pub fn take_step(
        adaptations: &mut [Self],
        tasks: &[Task],
        (form, base): (DeltaForm, &[Mat<f64>]),
        losses: &[PhysicsLoss],
        step_index: usize,
    ) -> Result<f64> {
        let task_layers: Vec<_> = adaptations.iter().map(|adaptation| form.apply(base, &adaptation.delta)).collect();
        let networks: Vec<_> = tasks.iter().zip(&task_layers).collect();
        let results = losses[step_index % losses.len()].evaluate(&networks)?;
        for (adaptation, result) in adaptations.iter_mut().zip(&results) {
            let gradient = normalize_gradient(form.pull_back(&adaptation.delta, &result.gradient));
            adaptation.optimiser.update(&mut adaptation.delta, &gradient, step_index);
        }
        Ok(results.iter().map(|result| result.loss).sum::<f64>() / tasks.len() as f64)
    }
}

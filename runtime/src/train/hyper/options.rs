//! The tuning constants of the per-task methods. Those that a problem's `method { ... }` can set name their key.

use raphson_dsl::{Activation, MAX_AXES, Program};

use crate::model::DEFAULT_ADAPT_STEP_COUNT;

#[derive(Clone)]
pub(super) struct HypernetOptions {
    pub network: NetworkOptions,
    pub schedule: ScheduleOptions,
    pub initialisation: InitialisationOptions,
    pub lbfgs: LbfgsOptions,
    pub hypernetwork: HypernetworkStageOptions,
    pub batch: BatchOptions,
    pub correction: CorrectionOptions,
    /// The number of validations in a run.
    pub validation_count: usize,
    /// Without labels, the components' scales come from an untrained one-layer model's solutions of this many tasks.
    pub scale_estimate_task_count: usize,
    /// The number of features of that model.
    pub scale_estimate_width: usize,
}

impl Default for HypernetOptions {
    fn default() -> Self {
        Self {
            network: NetworkOptions::default(),
            schedule: ScheduleOptions::default(),
            initialisation: InitialisationOptions::default(),
            lbfgs: LbfgsOptions::default(),
            hypernetwork: HypernetworkStageOptions::default(),
            batch: BatchOptions::default(),
            correction: CorrectionOptions::default(),
            validation_count: 20,
            scale_estimate_task_count: 4,
            scale_estimate_width: 160,
        }
    }
}

impl HypernetOptions {
    /// The defaults, overridden by the settings of `program` and by `step_count`.
    pub fn from_settings(program: &Program, step_count: Option<usize>) -> Self {
        let settings = &program.settings;
        let mut options = Self::default();
        let Self { network, schedule, batch, .. } = &mut options;
        network.width = settings.pinn_width.unwrap_or(network.width);
        network.depth = settings.pinn_depth.unwrap_or(network.depth);
        network.activation = settings.activation.unwrap_or(network.activation);
        network.point_counts = settings.pinn_points.map_or(network.point_counts, |count| [count; MAX_AXES]);
        network.rank = settings.rank.unwrap_or(network.rank);
        network.sensor_count = settings.sensors.unwrap_or(network.sensor_count);
        network.hypernetwork_widths = settings.hyper_widths.clone();
        schedule.main_step_count = step_count.unwrap_or(schedule.main_step_count);
        schedule.teacher_step_count = settings.adapt_steps.unwrap_or(schedule.teacher_step_count);
        batch.size = settings.batch.unwrap_or(batch.size);
        options
    }
}

/// The sizes of the base network and of the hypernetwork.
#[derive(Clone)]
pub(super) struct NetworkOptions {
    /// `pinn_width`: the units per hidden layer of the base network.
    pub width: usize,
    /// `pinn_depth`: its hidden layers.
    pub depth: usize,
    /// `activation`.
    pub activation: Activation,
    /// `pinn_points`: the collocation points, for a domain of one to four axes.
    pub point_counts: [usize; MAX_AXES],
    /// `rank`: the rank of a low-rank delta.
    pub rank: usize,
    /// `sensors`: the points at which the embedding samples each input function.
    pub sensor_count: usize,
    /// `hyper_widths`: the hypernetwork's hidden layers. `None` selects the method's default.
    pub hypernetwork_widths: Option<Vec<usize>>,
    /// The default of `hyper_widths` for every method whose hypernetwork is not linear.
    pub default_hypernetwork_widths: Vec<usize>,
}

impl Default for NetworkOptions {
    fn default() -> Self {
        Self {
            width: 64,
            depth: 4,
            activation: Activation::Sin,
            point_counts: [600, 1400, 2048, 4096],
            rank: 4,
            sensor_count: 128,
            hypernetwork_widths: None,
            default_hypernetwork_widths: vec![128; 3],
        }
    }
}

/// The lengths of the stages.
#[derive(Clone, Copy)]
pub(super) struct ScheduleOptions {
    /// `steps`: the steps of the hypernetwork stage, or of the base stage if the method has no hypernetwork.
    pub main_step_count: usize,
    /// Before a hypernetwork stage, the base stage takes `main_step_count` divided by this.
    pub pretraining_divisor: usize,
    /// L-BFGS runs one round per this many steps of the base stage.
    pub steps_per_lbfgs_round: usize,
    /// `adapt_steps`: the steps of the teacher stage.
    pub teacher_step_count: usize,
}

impl Default for ScheduleOptions {
    fn default() -> Self {
        Self {
            main_step_count: 4000,
            pretraining_divisor: 4,
            steps_per_lbfgs_round: 800,
            teacher_step_count: DEFAULT_ADAPT_STEP_COUNT,
        }
    }
}

/// The initial weights of a base network with sine activations.
#[derive(Clone, Copy)]
pub(super) struct InitialisationOptions {
    /// The maximum number of training tasks whose wave numbers are measured.
    pub max_task_count: usize,
    /// The first layer's maximum wave number is at least this multiple of the tasks'.
    pub wave_number_margin: f64,
    /// A lower bound on that maximum. It is also the wave number whose learning-rate multiplier is one.
    pub min_wave_number: f64,
    /// Another lower bound, per `width^(1/axes)`: low frequencies alone are a poor basis for the Newton correction.
    pub wave_number_per_unit: f64,
    /// The factor on the weights of the later hidden layers.
    pub hidden_gain: f64,
    /// The factor on the weights of the output layer.
    pub output_gain: f64,
}

impl Default for InitialisationOptions {
    fn default() -> Self {
        Self {
            max_task_count: 16,
            wave_number_margin: 1.25,
            min_wave_number: 2.0,
            wave_number_per_unit: 0.25,
            hidden_gain: 0.7,
            output_gain: 0.1,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct LbfgsOptions {
    /// The iterations on one point set. A round counts as one training step.
    pub iterations_per_round: u64,
    /// The number of curvature pairs that are stored.
    pub history_size: usize,
}

impl Default for LbfgsOptions {
    fn default() -> Self {
        Self { iterations_per_round: 200, history_size: 50 }
    }
}

/// The learning-rate multipliers of the hypernetwork stage.
#[derive(Clone, Copy)]
pub(super) struct HypernetworkStageOptions {
    /// For the output layer. A delta sums over the last hidden layer's units, so it changes faster than those weights.
    pub output_rate_multiplier: f64,
    /// For all layers if the tasks differ in an input function, which makes the gradients noisy.
    pub sensor_rate_multiplier: f64,
}

impl Default for HypernetworkStageOptions {
    fn default() -> Self {
        Self { output_rate_multiplier: 0.3, sensor_rate_multiplier: 0.3 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct BatchOptions {
    /// `batch`: the tasks per step of the hypernetwork stage.
    pub size: usize,
    /// The fraction of the stage over which the curriculum expands from the base task to all training tasks.
    pub curriculum_fraction: f64,
    /// The pool of tasks grows as the curriculum's radius to the power of the number of varying parameters, up to this.
    pub max_curriculum_dimension: usize,
}

impl Default for BatchOptions {
    fn default() -> Self {
        Self { size: 4, curriculum_fraction: 0.5, max_curriculum_dimension: 3 }
    }
}

/// The selection of the Newton correction of the output layer.
#[derive(Clone)]
pub(super) struct CorrectionOptions {
    /// Validated in order. The one with the lowest mean squared error is selected.
    pub candidates: Vec<CorrectionCandidate>,
    /// The candidates are solved with the Newton settings for this fraction of the uncorrected worst error.
    pub expected_error_ratio: f64,
    /// The selected correction is validated again with the Newton settings for its worst error. Those are rejected if
    /// the worst or the root mean square error grows by more than this factor.
    pub max_error_growth: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct CorrectionCandidate {
    pub ridge: f64,
    /// The row weight of the equations, relative to the boundary and initial conditions.
    pub equation_weight: f64,
}

impl Default for CorrectionOptions {
    fn default() -> Self {
        Self {
            candidates: vec![
                CorrectionCandidate { ridge: 1e-13, equation_weight: 4.0 },
                CorrectionCandidate { ridge: 1e-13, equation_weight: 1.0 },
                CorrectionCandidate { ridge: 1e-11, equation_weight: 4.0 },
                CorrectionCandidate { ridge: 1e-8, equation_weight: 4.0 },
            ],
            expected_error_ratio: 1e-2,
            max_error_growth: 1.5,
        }
    }
}

//! What distinguishes the per-task methods, as data.

use raphson_dsl::Optimisation;

use super::options::HypernetOptions;
use crate::model::{DeltaForm, Method};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum StageKind {
    /// Trains the base network on the base task's physics loss.
    Base,
    /// Refines the base network by L-BFGS. Each step is one round of iterations.
    Lbfgs,
    /// Trains a delta for each training task on its physics loss.
    Teachers,
    /// Trains the hypernetwork on batches of training tasks.
    Hypernetwork,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stage {
    pub kind: StageKind,
    pub step_count: usize,
}

/// A step's position within its stage.
#[derive(Clone, Copy)]
pub(super) struct StageStep {
    pub index: usize,
    /// The number of steps in the stage.
    pub count: usize,
}

impl StageStep {
    pub fn is_first(self) -> bool {
        self.index == 0
    }
}

/// What the hypernetwork stage minimises.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LossSource {
    /// The residuals of the predicted networks.
    Physics,
    /// Their errors against reference solutions or measurements.
    Labels,
    /// Their errors against the values of the teachers' networks.
    TeacherValues,
    /// The distance of the predicted deltas from the teachers' deltas.
    TeacherWeights,
}

impl LossSource {
    pub fn uses_teachers(self) -> bool {
        matches!(self, Self::TeacherValues | Self::TeacherWeights)
    }
}

#[derive(Debug)]
pub(super) struct HypernetworkDescription {
    pub loss_source: LossSource,
    /// Empty for a linear hypernetwork.
    pub hidden_widths: Vec<usize>,
}

#[derive(Debug)]
pub(super) struct MethodDescription {
    /// Only to be recorded in the model.
    pub method: Method,
    pub stages: Vec<Stage>,
    pub delta_form: DeltaForm,
    /// Used unless the `optimiser` setting selects one.
    pub default_optimiser: Optimisation,
    pub hypernetwork: Option<HypernetworkDescription>,
    /// Whether the model solves only the base task, and is validated on that alone.
    pub is_single_task: bool,
}

impl MethodDescription {
    pub fn new(method: Method, options: &HypernetOptions) -> Self {
        let HypernetOptions { schedule, network, .. } = options;
        let step_count = schedule.main_step_count;
        let base = Stage { kind: StageKind::Base, step_count };
        let pretraining = Stage { kind: StageKind::Base, step_count: step_count / schedule.pretraining_divisor };
        let lbfgs = Stage { kind: StageKind::Lbfgs, step_count: step_count.div_ceil(schedule.steps_per_lbfgs_round) };
        let teachers = Stage { kind: StageKind::Teachers, step_count: schedule.teacher_step_count };
        let hypernetwork = Stage { kind: StageKind::Hypernetwork, step_count };
        let (stages, loss_source) = match method {
            Method::Pinn => (vec![base, lbfgs], None),
            Method::Finetune | Method::Lora => (vec![base], None),
            Method::Pihlora | Method::Hyperpinn => (vec![pretraining, hypernetwork], Some(LossSource::Physics)),
            Method::Tsb | Method::Dnn => (vec![hypernetwork], Some(LossSource::Labels)),
            Method::Iwr => (vec![pretraining, teachers, hypernetwork], Some(LossSource::TeacherWeights)),
            Method::Poi => (vec![pretraining, teachers, hypernetwork], Some(LossSource::TeacherValues)),
            Method::Auto | Method::Reduced | Method::Newton => unreachable!("`{method}` has another trainer"),
        };
        let default_widths = if method == Method::Dnn { &[][..] } else { &network.default_hypernetwork_widths };
        let hidden_widths = network.hypernetwork_widths.as_deref().unwrap_or(default_widths).to_vec();
        Self {
            method,
            stages,
            delta_form: DeltaForm::for_method(method, network.rank),
            default_optimiser: method.default_optimiser(),
            hypernetwork: loss_source.map(|loss_source| HypernetworkDescription { loss_source, hidden_widths }),
            is_single_task: method == Method::Pinn,
        }
    }

    /// The steps of all stages.
    pub fn step_count(&self) -> usize {
        self.stages.iter().map(|stage| stage.step_count).sum()
    }

    /// Converts the index of a step in the run to its stage and its position there.
    pub fn locate_step(&self, run_index: usize) -> (StageKind, StageStep) {
        let mut index = run_index;
        for stage in &self.stages {
            if index < stage.step_count {
                return (stage.kind, StageStep { index, count: stage.step_count });
            }
            index -= stage.step_count;
        }
        unreachable!("step {run_index} is outside a run of {} steps", self.step_count())
    }
}

//! The training and validation tasks of a run, with their labels.

use std::sync::Arc;

use raphson_dsl::Labels;

use super::examples::{SolvedTask, TrainingExample};
use super::family::Family;
use super::initial_weights::{InitialWeightOptions, InitialWeights};
use super::labels::HostLabels;
use super::layout::{ModelLayout, ModelSize};
use super::reference::ReferenceSolution;
use super::run::TrainOptions;
use super::validation::ValidationSet;
use crate::assembly::check_learnable;
use crate::error::{Error, Result};
use crate::model::{Method, ModelParameters, OutputLayerSolver};
use crate::monitor::NO_PROGRESS;
use crate::problem::Task;

/// In a training loss, a cell's weight is its volume to this power, so a thin front counts for more than its volume.
pub(super) const LOSS_VOLUME_EXPONENT: f64 = 0.6;

/// What the loss compares the predictions with.
#[derive(Clone, Copy, PartialEq)]
enum Supervision {
    ReferenceSolutions,
    Measurements,
    ResidualOnly,
}

pub(crate) struct Dataset {
    supervision: Supervision,
    /// The training tasks.
    pub training_tasks: Vec<Task>,
    pub validation_tasks: Vec<Task>,
    /// The reference solutions of the training tasks and then the validation tasks. Empty unless they are the labels.
    solutions: Vec<SolvedTask>,
}

impl Dataset {
    pub fn new(family: &Family, options: &TrainOptions) -> Result<Self> {
        let (tasks, validation) = family.split_tasks(options.seed, options.method)?;
        tasks[0].checked_domain()?;
        check_learnable(&tasks[0])?;
        let label_source = family.base.program().settings.labels;
        let supervision = select_supervision(options.method, label_source, tasks[0].measurements.is_some())?;
        let solutions = if supervision == Supervision::ReferenceSolutions {
            let all_tasks = [tasks.as_slice(), &validation].concat();
            SolvedTask::solve_all(&all_tasks, label_source, options.progress.unwrap_or(NO_PROGRESS))?
        } else {
            Vec::new()
        };
        Ok(Self { supervision, training_tasks: tasks, validation_tasks: validation, solutions })
    }

    /// The reference solutions of the training tasks, if they are the labels.
    pub fn solutions(&self) -> Option<&[SolvedTask]> {
        self.solutions.get(..self.training_tasks.len())
    }

    /// The weight of the squared residual in the loss of [`Method::Newton`].
    pub fn physics_weight(&self) -> f64 {
        match self.supervision {
            Supervision::ResidualOnly => 1.0,
            _ => self.training_tasks[0].program().settings.physics_weight.unwrap_or(0.0),
        }
    }

    /// Builds the validation set, with its labels at held-out points of `layout`.
    pub fn build_validation_set(&self, layout: &ModelLayout) -> Result<ValidationSet> {
        match self.supervision {
            Supervision::ReferenceSolutions => {
                ValidationSet::from_solutions(layout, &self.solutions[self.training_tasks.len()..])
            }
            Supervision::Measurements => ValidationSet::from_measurements(layout, self.validation_tasks.clone()),
            Supervision::ResidualOnly => Ok(ValidationSet { tasks: self.validation_tasks.clone(), labels: Vec::new() }),
        }
    }

    /// The labels of `examples`, or `None` if the run has no labels. Each `point_set` gives different points.
    pub fn compute_labels(
        &self,
        layout: &ModelLayout,
        examples: &[TrainingExample],
        point_set: usize,
    ) -> Result<Option<HostLabels>> {
        match self.supervision {
            Supervision::ReferenceSolutions => {
                layout.compute_labels(examples, point_set, LOSS_VOLUME_EXPONENT).map(Some)
            }
            Supervision::Measurements => {
                let task_slabs: Vec<_> = examples.iter().map(|example| (example.task(), example.slab_index)).collect();
                let max_point_count = layout.assembler.collocation.points.len();
                HostLabels::from_measurements(&task_slabs, layout.slab_count(), max_point_count, point_set).map(Some)
            }
            Supervision::ResidualOnly => Ok(None),
        }
    }
}

fn select_supervision(method: Method, label_source: Option<Labels>, has_measurements: bool) -> Result<Supervision> {
    let allows_labels = label_source != Some(Labels::None);
    if allows_labels && method.learns_from_labels() {
        return Ok(if has_measurements { Supervision::Measurements } else { Supervision::ReferenceSolutions });
    }
    if has_measurements {
        let hint = "leave the labels out, or train `newton`, `tsb` or `dnn` without `labels = none`";
        return Err(Error::Input(format!("this run would not use the labels that it was given; {hint}")));
    }
    if method.learns_from_labels() && method != Method::Newton {
        return Err(Error::Input(format!("`{method}` learns from labels, so it cannot have `labels = none`")));
    }
    Ok(Supervision::ResidualOnly)
}

/// Approximate solutions, which give the component scales and the initial iterates when there are no reference
/// solutions. They are the problem's `guess`, or else the predictions of an untrained model of `size`.
pub(crate) fn compute_approximate_solutions(
    tasks: &[Task],
    size: ModelSize,
    options: &TrainOptions,
) -> Result<Vec<SolvedTask>> {
    let from_guess =
        |task: &Task| ReferenceSolution::from_guess(task).map(|solution| SolvedTask { task: task.clone(), solution });
    if let Some(guesses) = tasks.iter().map(from_guess).collect() {
        return Ok(guesses);
    }
    let layout = ModelLayout::new(&tasks[0], &[], false, size, &options.device.open()?)?;
    let initial_weights = InitialWeights::new(&layout, size, &InitialWeightOptions::default());
    solve_with_model(&layout, initial_weights.build_parameters(&layout, options.seed), tasks)
}

/// Pairs each task with the solution that a model with these `parameters` gives.
pub(super) fn solve_with_model(
    layout: &ModelLayout,
    parameters: ModelParameters,
    tasks: &[Task],
) -> Result<Vec<SolvedTask>> {
    let solver = OutputLayerSolver::new(layout.assembler.clone(), Arc::new(parameters))?;
    let mut solved_tasks = Vec::with_capacity(tasks.len());
    for (task, (function, _)) in tasks.iter().zip(solver.solve_to_functions(tasks)?) {
        let solution = ReferenceSolution::Solved { function, error_estimate: f64::INFINITY };
        solved_tasks.push(SolvedTask { task: task.clone(), solution });
    }
    Ok(solved_tasks)
}

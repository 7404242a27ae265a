//! The immutable data that the stages and the validation share.

use candle_core::DType;
use raphson_dsl::Settings;

use super::description::MethodDescription;
use super::initialisation::BaseInit;
use super::options::HypernetOptions;
use crate::error::Result;
use crate::model::{Embedding, POINT_SET_COUNT, PhysicsLoss, get_training_dtype};
use crate::problem::Task;
use crate::train::dataset::{Dataset, compute_approximate_solutions};
use crate::train::layout::{ModelLayout, ModelSize};
use crate::train::run::TrainOptions;

pub(super) struct TrainingContext {
    pub description: MethodDescription,
    pub options: HypernetOptions,
    pub layout: ModelLayout,
    pub base_init: BaseInit,
    /// The task that the base network learns.
    pub base_task: Task,
    pub training_tasks: Vec<Task>,
    pub embedding: Embedding,
    /// One per point set, in the training precision.
    pub physics_losses: Vec<PhysicsLoss>,
}

impl TrainingContext {
    pub fn new(
        description: MethodDescription,
        options: HypernetOptions,
        base_task: Task,
        dataset: &Dataset,
        train_options: &TrainOptions,
    ) -> Result<Self> {
        let layout = create_layout(&options, &base_task, dataset, train_options)?;
        for task in dataset.training_tasks.iter().chain(&dataset.validation_tasks) {
            layout.assembler.collocation.check_task(task)?;
        }
        let mut context = Self {
            embedding: Embedding::fit(&dataset.training_tasks, options.network.sensor_count)?,
            base_init: BaseInit::new(&options.network, options.initialisation, &dataset.training_tasks)?,
            training_tasks: dataset.training_tasks.clone(),
            physics_losses: Vec::new(),
            description,
            options,
            layout,
            base_task,
        };
        let dtype = get_training_dtype(&context.layout.assembler);
        context.physics_losses =
            (0..POINT_SET_COUNT).map(|index| context.create_physics_loss(index, dtype)).collect::<Result<_>>()?;
        Ok(context)
    }

    pub fn settings(&self) -> &Settings {
        &self.base_task.program().settings
    }

    /// The number of layers of the base network, including its output layer.
    pub fn base_layer_count(&self) -> usize {
        self.options.network.depth + 1
    }

    /// Training uses the point sets with an index below [`POINT_SET_COUNT`].
    pub fn create_physics_loss(&self, point_set_index: usize, dtype: DType) -> Result<PhysicsLoss> {
        let network = (&self.layout.encoding, self.options.network.activation);
        PhysicsLoss::new(&self.layout.assembler, &self.base_task, network, point_set_index, dtype)
    }
}

/// With reference solutions, the scales come from those and the mesh adapts to them. Otherwise the scales come from
/// approximate solutions.
fn create_layout(
    options: &HypernetOptions,
    base_task: &Task,
    dataset: &Dataset,
    train_options: &TrainOptions,
) -> Result<ModelLayout> {
    let program = base_task.program();
    let network = &options.network;
    let point_count = network.point_counts[program.axes.len() - 1];
    let size =
        ModelSize { width: network.width, depth: network.depth, point_count, slab_count: 1 }.check_limits(program)?;
    if let Some(solutions) = dataset.solutions() {
        return ModelLayout::new(base_task, solutions, true, size, &train_options.device.open()?);
    }
    let tasks: Vec<_> = std::iter::once(base_task)
        .chain(&dataset.training_tasks)
        .take(options.scale_estimate_task_count)
        .cloned()
        .collect();
    let estimate_size = ModelSize { width: options.scale_estimate_width, depth: 1, ..size };
    let solutions = compute_approximate_solutions(&tasks, estimate_size, train_options)?;
    ModelLayout::new(base_task, &solutions, false, size, &train_options.device.open()?)
}

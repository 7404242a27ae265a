//! The parts of a model that are fixed before its weights: size, collocation points, scales and input encoding.

use std::sync::Arc;

use candle_core::DType;
use raphson_dsl::{MAX_AXES, Program};

use super::examples::{SolvedTask, TrainingExample, compute_component_scales, select_examples};
use super::labels::{HostLabels, LabelledPoints};
use super::mesh_design::{MeshDesignOptions, MeshDesigner};
use super::singularities::{SingularityOptions, find_singularities};
use crate::assembly::{
    BatchAssembler, Collocation, RowWeights, mask_unjudged_scales, points_per_cell, required_derivatives,
    sample_held_out_points, slab_bounding_box,
};
use crate::error::{Error, Result};
use crate::mesh::{Cell, Mesh};
use crate::model::{HeldOutResidual, ModelParameters, NetworkModel, NewtonSettings};
use crate::nn::{EncodedPoints, Encoding, Network};
use crate::problem::Task;

struct DefaultSize {
    width: usize,
    depth: usize,
    points_per_feature: usize,
}

/// For one to four axes.
const DEFAULT_SIZES: [DefaultSize; MAX_AXES] = [
    DefaultSize { width: 32, depth: 3, points_per_feature: 6 },
    DefaultSize { width: 96, depth: 4, points_per_feature: 7 },
    DefaultSize { width: 128, depth: 4, points_per_feature: 8 },
    DefaultSize { width: 160, depth: 4, points_per_feature: 10 },
];
/// The limit on the `f64` entries of the feature table, and of the Gram matrix.
const MAX_TABLE_ENTRIES: f64 = 2e8;
/// Copies of the feature table in a step: each layer's sums and outputs, their adjoints, and the collected features.
const TABLE_COPIES: f64 = 6.0;
/// The backward pass needs the Cholesky factor of every task of a minibatch.
const MAX_RETAINED_FACTOR_COUNT: usize = 20;
const GRAM_COPIES_PER_THREAD: f64 = 3.0;
/// A task's iterate, its checkpoint, and its labels on every point set, in units of its jets.
const JET_COPIES_PER_TASK: f64 = 12.0;
/// The expected error that selects the Newton settings during training, when the model's error is not yet known.
const EXPECTED_TRAINING_ERROR: f64 = 1e-6;

#[derive(Clone, Copy)]
pub(crate) struct ModelSize {
    pub width: usize,
    pub depth: usize,
    pub point_count: usize,
    pub slab_count: usize,
}

impl ModelSize {
    /// The size in the program's settings, with defaults by the number of axes.
    pub fn from_settings(program: &Program) -> Result<Self> {
        let settings = &program.settings;
        let default = &DEFAULT_SIZES[program.axes.len() - 1];
        let depth = settings.depth.unwrap_or(default.depth);
        let width = settings.width.unwrap_or(default.width * default.depth / depth);
        let point_count = settings.points.unwrap_or(default.points_per_feature * width * depth);
        let slab_count = settings.time_blocks.filter(|_| supports_time_slabs(program)).unwrap_or(1);
        Self { width, depth, point_count, slab_count }.check_limits(program)
    }

    /// Fails if the feature table or the Gram matrix would exceed [`MAX_TABLE_ENTRIES`].
    pub fn check_limits(self, program: &Program) -> Result<Self> {
        let feature_count = self.width * self.depth;
        let table_entries_per_feature = self.point_count * count_derivatives(program);
        let gram_entries_per_feature = feature_count * program.components.len().pow(2);
        if feature_count as f64 * table_entries_per_feature.max(gram_entries_per_feature) as f64 > MAX_TABLE_ENTRIES {
            return Err(Error::Input(format!(
                "a model of {feature_count} features at {} points is too large; lower `width`, `depth` or `points`",
                self.point_count
            )));
        }
        Ok(self)
    }

    /// The peak memory of the tables, the Gram matrices and the labels of `task_count` tasks.
    pub fn estimate_training_bytes(self, program: &Program, task_count: usize) -> f64 {
        let feature_count = (self.width * self.depth) as f64;
        let component_count = program.components.len() as f64;
        let table_entries_per_feature = (self.point_count * count_derivatives(program)) as f64;
        let concurrent_count = rayon::current_num_threads().min(task_count).max(1) as f64;
        let table_entries = (TABLE_COPIES + concurrent_count) * feature_count * table_entries_per_feature;
        let gram_count = task_count.min(MAX_RETAINED_FACTOR_COUNT) as f64 + GRAM_COPIES_PER_THREAD * concurrent_count;
        let gram_entries = gram_count * (feature_count * component_count).powi(2);
        let task_entries = JET_COPIES_PER_TASK * task_count as f64 * component_count * table_entries_per_feature;
        size_of::<f64>() as f64 * (table_entries + gram_entries + task_entries)
    }
}

/// The number of derivatives of each feature in the table.
fn count_derivatives(program: &Program) -> usize {
    raphson_dsl::jets::closure(&required_derivatives(program.equations())).len()
}

/// Whether the program has a time axis that is not periodic.
pub(super) fn supports_time_slabs(program: &Program) -> bool {
    program.time.is_some_and(|time_axis| !program.axes[time_axis].periodic)
}

pub(crate) struct ModelLayout {
    /// A task of the family, which supplies the geometry.
    pub representative_task: Task,
    /// The bounding box of the first time slab.
    pub bounding_box: Cell,
    pub mesh: Mesh,
    pub encoding: Encoding,
    pub assembler: Arc<BatchAssembler>,
}

impl ModelLayout {
    /// `solved_tasks` give the component scales. With `adapts_mesh`, the mesh is also refined to resolve them.
    pub fn new(
        representative_task: &Task,
        solved_tasks: &[SolvedTask],
        adapts_mesh: bool,
        size: ModelSize,
        device: &candle_core::Device,
    ) -> Result<Self> {
        let domain = representative_task.checked_domain()?;
        let program = representative_task.program();
        let scales = match solved_tasks {
            [] => vec![1.0; program.components.len()],
            _ => compute_component_scales(solved_tasks),
        };
        let error_scales = mask_unjudged_scales(program, &scales);
        let examples = if adapts_mesh { select_examples(solved_tasks, size.slab_count) } else { Vec::new() };
        let bounding_box = slab_bounding_box(&domain, 0, size.slab_count);

        let designer = MeshDesigner {
            domain: &domain,
            bounding_box,
            target_cell_count: size.point_count.div_ceil(points_per_cell(program.axes.len())),
            options: MeshDesignOptions::default(),
        };
        let candidates = find_singularities(&examples, &error_scales, &SingularityOptions::default());
        let (graded_mesh, singularities) = designer.build_graded_mesh(candidates);
        let mesh = designer.refine_to_examples(graded_mesh, &examples, &error_scales);
        let encoding = designer.build_encoding(&mesh, singularities);

        let collocation = Arc::new(Collocation::new(&domain, &mesh, size.slab_count));
        for solved in solved_tasks {
            collocation.check_task(&solved.task)?;
        }
        let assembler = Arc::new(BatchAssembler::new(&representative_task.problem, collocation, &scales, device)?);
        Ok(Self { representative_task: representative_task.clone(), bounding_box, mesh, encoding, assembler })
    }

    pub fn slab_count(&self) -> usize {
        self.assembler.collocation.slab_count
    }

    pub fn create_held_out_residual(&self, point_set: usize) -> Result<HeldOutResidual> {
        HeldOutResidual::new(&self.assembler, &self.representative_task.domain()?, &self.encoding, point_set)
    }

    pub fn encode_collocation_points(&self) -> Result<EncodedPoints> {
        let BatchAssembler { collocation, jet, device, .. } = &*self.assembler;
        Ok(self.encoding.encode(&collocation.reference_points(), jet, DType::F64, device)?)
    }

    /// Evaluates the examples' solutions at [held-out points](sample_held_out_points). A cell's weight is its volume to
    /// the power `volume_exponent`.
    pub fn compute_labels(
        &self,
        examples: &[TrainingExample],
        point_set: usize,
        volume_exponent: f64,
    ) -> Result<HostLabels> {
        let domain = self.representative_task.domain()?;
        let points = sample_held_out_points(&domain, &self.mesh, &self.bounding_box, point_set, volume_exponent);
        HostLabels::from_examples(examples, points)
    }

    /// Encodes the labels' points, and uploads the labels in units of the component scales.
    pub fn upload_labels(&self, labels: HostLabels, dtype: DType) -> Result<LabelledPoints> {
        labels.upload(&self.encoding, &self.assembler.scales, dtype, &self.assembler.device)
    }

    /// Each component's weight in the loss: one if its field is judged, and otherwise zero.
    pub fn component_weights(&self) -> Vec<f64> {
        let program = self.representative_task.program();
        program.components.iter().map(|component| f64::from(program.fields[component.field].judged)).collect()
    }

    /// Builds model parameters that have no warm-start coefficients and are not yet validated.
    pub fn build_parameters(&self, network: Network, row_weights: RowWeights) -> ModelParameters {
        ModelParameters {
            network,
            adapter: None,
            mixing: None,
            row_weights,
            scales: self.assembler.scales.clone(),
            mesh_preorder: self.mesh.to_preorder(&self.bounding_box),
            slab_count: self.slab_count(),
            warm_start_params: vec![self.representative_task.params.clone()],
            warm_start_coefficients: vec![Vec::new()],
            newton: NewtonSettings::for_error(EXPECTED_TRAINING_ERROR),
            worst_validation_error: f64::MAX,
            calibrations: Vec::new(),
            input_hash: None,
        }
    }

    pub fn build_model(&self, parameters: ModelParameters) -> NetworkModel {
        NetworkModel::new(&self.representative_task.problem, parameters, self.assembler.collocation.clone())
    }
}

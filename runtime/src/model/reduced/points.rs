//! A reduced model's fields at given points.

use faer::Mat;
use raphson_dsl::{Domain, MultiIndex, Point};

use super::{ReducedModel, Workspace};
use crate::backend::{LANES, Real};
use crate::linalg::PackedMatrix;
use crate::mesh::Cell;
use crate::model::batch::BatchPart;
use crate::problem::MAX_BOUNDARY_TOLERANCE;
use crate::space::Basis;

/// What the coordinates of some points refer to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PointFrame {
    Physical,
    /// They run from -1 to 1 across each task's bounding box.
    BoundingBox,
}

impl PointFrame {
    pub fn to_physical(self, bounding_box: &Cell, point: Point) -> Point {
        match self {
            Self::Physical => point,
            Self::BoundingBox => bounding_box.to_physical(point),
        }
    }
}

/// Writes the first lanes of `vectors` to `rows`, which is `[lanes, vectors]`.
pub(super) fn copy_lanes(vectors: &[Real], rows: &mut [f64]) {
    // A block of vectors stays in cache while each of its lanes is read.
    const BLOCK_LENGTH: usize = 256;
    for (block_index, block) in vectors.chunks(BLOCK_LENGTH).enumerate() {
        for (lane, row) in rows.chunks_mut(vectors.len()).enumerate() {
            for (value, Real(lanes)) in row[block_index * BLOCK_LENGTH..].iter_mut().zip(block) {
                *value = lanes[lane];
            }
        }
    }
}

pub(super) enum PointEvaluator {
    /// All tasks have one domain, so the modes are tabulated as `[points × components, modes]`.
    Fixed { table: PackedMatrix, value_count: usize },
    /// Each task's points are mapped back to the reference domain.
    Moving { points: Vec<Point>, frame: PointFrame },
}

/// One task's fields on the patches that have been read so far.
pub(super) struct TaskFunction {
    pub geometry: Vec<f64>,
    coefficients: Vec<f64>,
    /// `[patches, channels, functions]`.
    polynomials: Vec<f64>,
    /// `[patches, channels]`.
    is_combined: Vec<bool>,
    function_values: Vec<f64>,
}

impl TaskFunction {
    pub fn new(model: &ReducedModel) -> Self {
        let basis = &model.parameters.basis;
        Self {
            geometry: vec![0.0; model.parameters.map.geometry_length()],
            coefficients: vec![0.0; basis.mode_count()],
            polynomials: vec![0.0; basis.modes.nrows()],
            is_combined: vec![false; basis.mesh.cells.len() * basis.channel_count],
            function_values: vec![0.0; basis.polynomials.len()],
        }
    }

    pub fn load_lane(&mut self, geometry: &[Real], coefficients: &[Real], lane: usize) {
        for (target, source) in [(&mut self.geometry, geometry), (&mut self.coefficients, coefficients)] {
            for (value, Real(lanes)) in target.iter_mut().zip(source) {
                *value = lanes[lane];
            }
        }
        self.is_combined.fill(false);
    }

    /// Writes the first channels at a point of the reference domain.
    fn evaluate(&mut self, model: &ReducedModel, point: Point, patch: usize, values: &mut [f64]) {
        let basis = &model.parameters.basis;
        let bounding_box = basis.mesh.bounding_boxes[patch];
        basis.polynomials.evaluate_at(bounding_box.to_reference(point), &mut self.function_values);
        let function_count = self.function_values.len();
        for (channel, value) in values.iter_mut().enumerate() {
            let index = patch * basis.channel_count + channel;
            let polynomial = &mut self.polynomials[index * function_count..][..function_count];
            if !std::mem::replace(&mut self.is_combined[index], true) {
                basis.combine_modes(patch, channel, &self.coefficients, polynomial);
            }
            *value = polynomial.iter().zip(&self.function_values).map(|(weight, value)| weight * value).sum();
        }
    }
}

impl PointEvaluator {
    pub fn new(model: &ReducedModel, points: &[Point], frame: PointFrame) -> Self {
        let map = &model.parameters.map;
        if !map.is_identity() {
            return Self::Moving { points: points.to_vec(), frame };
        }
        let basis = &model.parameters.basis;
        let component_count = model.program.components.len();
        let bounding_box = map.get_bounding_box();
        let physical_points = points.iter().map(|&point| frame.to_physical(&bounding_box, point));
        let mut located: Vec<_> = physical_points.map(|point| (point, basis.mesh.locate(point))).enumerate().collect();
        located.sort_by_key(|&(_, (_, patch))| patch);
        let (indices, located): (Vec<usize>, Vec<_>) = located.into_iter().unzip();
        let mut sorted_table = Mat::zeros(points.len(), basis.mode_count());
        let mut table = Mat::zeros(points.len() * component_count, basis.mode_count());
        for component in 0..component_count {
            basis.tabulate(&located, component, MultiIndex::NONE, sorted_table.as_mut());
            for (row, &index) in sorted_table.row_iter().zip(&indices) {
                table.row_mut(index * component_count + component).copy_from(row);
            }
        }
        Self::Fixed { table: PackedMatrix::new(table.as_ref()), value_count: table.nrows() }
    }

    /// Writes the fields of the first lanes to `group.values`, as `[tasks, points, components]`, with NaN outside a task's
    /// domain. Clears `is_answered` where a point could not be located.
    pub fn evaluate(
        &self,
        model: &ReducedModel,
        reference_domain: &Domain,
        workspace: &Workspace,
        (lane_values, function): (&mut Vec<Real>, &mut TaskFunction),
        group: &mut BatchPart,
        is_answered: &mut [bool; LANES],
    ) {
        let values = &mut *group.values;
        match self {
            _ if values.is_empty() => {}
            Self::Fixed { table, value_count } => {
                lane_values.resize(table.padded_row_count(), Real::default());
                table.multiply(&workspace.coefficients, lane_values);
                copy_lanes(&lane_values[..*value_count], values);
            }
            Self::Moving { points, frame } => {
                let map = &model.parameters.map;
                let component_count = model.program.components.len();
                for (lane, task_values) in values.chunks_mut(points.len() * component_count).enumerate() {
                    function.load_lane(&workspace.geometry, &workspace.coefficients, lane);
                    let bounding_box = map.get_task_bounding_box(&function.geometry);
                    let param_count = workspace.params.len();
                    let params = &group.params[lane * param_count..][..param_count];
                    let domain = Domain { params, low: bounding_box.low, high: bounding_box.high, ..*reference_domain };
                    for (&point, point_values) in points.iter().zip(task_values.chunks_mut(component_count)) {
                        let target = frame.to_physical(&bounding_box, point);
                        if !domain.contains(target, MAX_BOUNDARY_TOLERANCE) {
                            point_values.fill(f64::NAN);
                        } else if let Some(point) = map.to_reference(&function.geometry, target) {
                            let patch = model.parameters.basis.mesh.locate(point);
                            function.evaluate(model, point, patch, point_values);
                        } else {
                            is_answered[lane] = false;
                        }
                    }
                }
            }
        }
    }
}

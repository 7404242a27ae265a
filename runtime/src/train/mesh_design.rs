//! Adapts the collocation mesh and the coordinate warps to the fine structure of a family's solutions.

use raphson_dsl::{Domain, MAX_AXES, Point};
use rayon::prelude::*;

use super::examples::TrainingExample;
use crate::mesh::{Cell, Mesh};
use crate::nn::{Encoding, Singularity, Warp};
use crate::space::{LegendreBasis, Projector};

/// Lengths are in reference coordinates of the time slab, which run from -1 to 1.
#[derive(Clone, Debug)]
pub(super) struct MeshDesignOptions {
    /// The degree of the Legendre projection whose tail is a cell's error indicator.
    pub degree: usize,
    /// The relative error that is added for a cell as wide as the slab. Smooth regions need points too, because the
    /// global basis would oscillate between sparse ones.
    pub baseline_error: f64,
    /// The largest number of examples on which the indicator is evaluated.
    pub max_example_count: usize,
    /// Each pass refines one in this many cells.
    pub cells_per_refined_cell: usize,
    /// The largest width of a cell that contains a singularity.
    pub max_width_at_singularity: f64,
    /// Further away, the largest ratio of a cell's width to its distance from the singularity.
    pub max_width_per_distance: f64,
    /// The largest length of such a cell along a singular line.
    pub max_length_along_singularity: f64,
    /// Cell boundaries that are closer than this are one breakpoint of a warp.
    pub breakpoint_tolerance: f64,
}

impl Default for MeshDesignOptions {
    fn default() -> Self {
        Self {
            degree: 4,
            baseline_error: 0.03,
            max_example_count: 48,
            cells_per_refined_cell: 8,
            max_width_at_singularity: 0.02,
            max_width_per_distance: 4.0,
            max_length_along_singularity: 0.6,
            breakpoint_tolerance: 1e-9,
        }
    }
}

pub(super) struct MeshDesigner<'a> {
    pub domain: &'a Domain<'a>,
    /// The bounding box of the first time slab.
    pub bounding_box: Cell,
    pub target_cell_count: usize,
    pub options: MeshDesignOptions,
}

#[derive(Clone, Copy)]
struct CellIndicator {
    cell: Cell,
    by_axis: Point,
}

impl CellIndicator {
    fn total(&self) -> f64 {
        self.by_axis.iter().sum()
    }

    fn dominant_axis(&self) -> usize {
        (0..MAX_AXES).max_by(|&a, &b| self.by_axis[a].total_cmp(&self.by_axis[b])).unwrap_or(0)
    }
}

impl MeshDesigner<'_> {
    /// Meshes the first slab, cut at the domain's splits and graded towards the singularities. Returns the mesh and the
    /// singularities whose grading fits into `target_cell_count`.
    pub fn build_graded_mesh(&self, candidates: Vec<Singularity>) -> (Mesh, Vec<Singularity>) {
        let splits: Vec<_> = self.bounding_box.free_axes().map(|axis| self.domain.splits(axis)).collect();
        let mut mesh = Mesh::new(self.domain, &splits);
        if let Some(time_axis) = self.domain.program.time {
            let Cell { low, high } = self.bounding_box;
            mesh = mesh.with_interval(time_axis, [low[time_axis], high[time_axis]]);
        }
        let mut singularities = Vec::new();
        for singularity in candidates {
            if let Some(graded_mesh) = self.grade_towards(mesh.clone(), &singularity) {
                mesh = graded_mesh;
                singularities.push(singularity);
            } else {
                tracing::debug!(
                    centre = ?singularity.centre,
                    target_cell_count = self.target_cell_count,
                    "dropped a singularity that needs too many cells"
                );
            }
        }
        (mesh, singularities)
    }

    /// Returns `None` if the grading needs more than `target_cell_count` cells.
    fn grade_towards(&self, mut mesh: Mesh, singularity: &Singularity) -> Option<Mesh> {
        while mesh.cells.len() <= self.target_cell_count {
            let marked_axes: Vec<_> =
                mesh.bounding_boxes.iter().map(|cell| self.find_axes_to_bisect(cell, singularity)).collect();
            let refined_mesh = mesh.refine_patches(self.domain, &marked_axes);
            if refined_mesh.bounding_boxes == mesh.bounding_boxes {
                return Some(refined_mesh);
            }
            mesh = refined_mesh;
        }
        None
    }

    /// The axes along which `cell` is too wide for its distance from `singularity`. The features vary down to the core
    /// radius, so between sparse points they could represent a spurious source.
    fn find_axes_to_bisect(&self, cell: &Cell, singularity: &Singularity) -> Vec<usize> {
        let options = &self.options;
        let low = self.bounding_box.to_reference(cell.low);
        let high = self.bounding_box.to_reference(cell.high);
        let cell = Cell { low, high };
        let distance = singularity.compute_distance_to_box(low, high);
        let max_width = options.max_width_at_singularity.max(options.max_width_per_distance * distance);
        if !singularity.axes.iter().any(|&axis| cell.width(axis) > max_width) {
            return Vec::new();
        }
        let get_limit =
            |axis| if singularity.axes.contains(&axis) { max_width } else { options.max_length_along_singularity };
        cell.free_axes().filter(|&axis| cell.width(axis) > get_limit(axis)).collect()
    }

    /// Refines `mesh` to about `target_cell_count` cells, where any example has a large error indicator.
    /// `error_scales` has one entry per component, and is infinite for those that are not judged.
    pub fn refine_to_examples(&self, mut mesh: Mesh, examples: &[TrainingExample], error_scales: &[f64]) -> Mesh {
        let axis_count = self.domain.program.axes.len();
        let basis = LegendreBasis::new(0..axis_count, self.options.degree);
        let projector = Projector::new(axis_count, &basis);
        let stride = examples.len().div_ceil(self.options.max_example_count).max(1);
        let bounding_box = &self.bounding_box;
        let baseline_error = self.options.baseline_error;
        let compute_indicator = |cell: &Cell| {
            let mut max_tail_energy = Point::default();
            for example in examples.iter().step_by(stride) {
                let coefficients = projector.project(cell, |points| {
                    let points: Vec<_> = points.iter().map(|&point| bounding_box.to_reference(point)).collect();
                    example.evaluate_solution(&points)
                });
                let tail_energy = basis.tail_energy(&coefficients, error_scales);
                max_tail_energy = std::array::from_fn(|axis| max_tail_energy[axis].max(tail_energy[axis]));
            }
            let relative_width = |axis: usize| cell.width(axis) / bounding_box.width(axis);
            let volume: f64 = (0..axis_count).map(relative_width).product();
            let mut by_axis = Point::default();
            for axis in 0..axis_count {
                by_axis[axis] = volume * (max_tail_energy[axis].sqrt() + baseline_error * relative_width(axis));
            }
            CellIndicator { cell: *cell, by_axis }
        };

        // At least half of the target is added, however many cells the singularities took.
        let max_cell_count = self.target_cell_count.max(mesh.cells.len() + self.target_cell_count / 2);
        let mut indicators: Vec<CellIndicator> = Vec::new();
        while mesh.cells.len() < max_cell_count {
            let get_or_compute = |cell: &Cell| {
                let cached = indicators.iter().find(|indicator| indicator.cell == *cell);
                cached.copied().unwrap_or_else(|| compute_indicator(cell))
            };
            indicators = mesh.bounding_boxes.par_iter().map(get_or_compute).collect();
            let refined_mesh = mesh.refine_patches(self.domain, &self.mark_cells(&indicators, max_cell_count));
            if refined_mesh.bounding_boxes == mesh.bounding_boxes {
                break;
            }
            mesh = refined_mesh;
        }
        tracing::debug!(cell_count = mesh.cells.len(), example_count = examples.len(), "built the collocation mesh");
        mesh
    }

    /// For each cell, the axes to bisect: the dominant axis of the cells with the largest indicators.
    fn mark_cells(&self, indicators: &[CellIndicator], max_cell_count: usize) -> Vec<Vec<usize>> {
        let cell_count = indicators.len();
        let marked_count = cell_count.div_ceil(self.options.cells_per_refined_cell).min(max_cell_count - cell_count);
        let mut ranking: Vec<_> = (0..cell_count).collect();
        ranking.sort_by(|&a, &b| indicators[b].total().total_cmp(&indicators[a].total()));
        let mut marked_axes = vec![Vec::new(); cell_count];
        for &index in &ranking[..marked_count] {
            marked_axes[index].push(indicators[index].dominant_axis());
        }
        marked_axes
    }

    /// Gives each axis the warp that spaces the cell boundaries along it evenly, and each split a jump.
    pub fn build_encoding(&self, mesh: &Mesh, singularities: Vec<Singularity>) -> Encoding {
        let mut warps = Vec::new();
        for axis in self.bounding_box.free_axes() {
            let mut breakpoints: Vec<_> =
                mesh.cells.iter().map(|cell| self.bounding_box.to_reference(cell.low)[axis]).collect();
            breakpoints.push(1.0);
            breakpoints.sort_by(f64::total_cmp);
            breakpoints.dedup_by(|a, b| (*a - *b).abs() < self.options.breakpoint_tolerance);
            warps.push(Warp::equalising(axis, &breakpoints));
        }
        for split in &self.domain.program.splits {
            let position = self.bounding_box.to_reference([self.domain.position(split); MAX_AXES])[split.axis];
            warps.push(Warp::jump(split.axis, position));
        }
        Encoding { axis_count: self.domain.program.axes.len(), warps, singularities }
    }
}

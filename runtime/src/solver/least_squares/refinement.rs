//! Mesh adaptation: bisects the patches with large indicators, and merges smooth ones.

use raphson_dsl::Point;
use tracing::debug;

use super::budget::WorkBudget;
use super::discretization::Discretization;
use super::indicator::PatchErrors;
use super::termination::Limit;
use crate::mesh::{Cell, Mesh};
use crate::space::TimeSlab;

#[derive(Clone, Copy, Debug)]
pub(super) struct RefinementOptions {
    /// The refinement rounds per slab. More indicate a singularity that bisection does not resolve.
    pub max_rounds: usize,
    /// The patches per slab. In one dimension this limit is reached before the memory limit.
    pub max_patches: usize,
    /// A patch is bisected only along axes where it is wider than this many position tolerances.
    pub min_patch_width: f64,
    /// The smallest squared indicators stay unmarked, up to this fraction of the squared allowed indicator in total.
    pub unmarked_fraction: f64,
    /// A patch stays unmarked below this fraction of the largest squared indicator, since its error is often pollution.
    pub min_fraction_of_worst_patch: f64,
    /// A marked patch is bisected along each axis with at least this fraction of its largest squared indicator.
    pub min_fraction_of_worst_axis: f64,
    /// Two patches merge if their union's squared indicator is below this fraction of one patch's share of the
    /// allowance. The margin keeps the next slab from bisecting it again.
    pub coarsening_fraction: f64,
}

impl Default for RefinementOptions {
    fn default() -> Self {
        Self {
            max_rounds: 80,
            max_patches: 4000,
            min_patch_width: 10.0,
            unmarked_fraction: 0.25,
            min_fraction_of_worst_patch: 1e-2,
            min_fraction_of_worst_axis: 0.2,
            coarsening_fraction: 0.1,
        }
    }
}

/// The current mesh, and the limits on its refinement. In time stepping it is never cut along the time axis.
pub(super) struct MeshRefiner<'a> {
    discretization: &'a Discretization<'a>,
    initial_mesh: Mesh,
    mesh: Mesh,
    round_count: usize,
    hit_memory_limit: bool,
    last_limit: Option<Limit>,
}

impl<'a> MeshRefiner<'a> {
    pub fn new(discretization: &'a Discretization<'a>, initial_mesh: Mesh) -> Self {
        let mesh = initial_mesh.clone();
        Self { discretization, initial_mesh, mesh, round_count: 0, hit_memory_limit: false, last_limit: None }
    }

    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    pub fn set_mesh(&mut self, mesh: Mesh) {
        self.mesh = mesh;
    }

    /// Returns to the initial mesh, and returns the one that it replaces.
    pub fn reset_mesh(&mut self) -> Mesh {
        std::mem::replace(&mut self.mesh, self.initial_mesh.clone())
    }

    pub fn reset_round_count(&mut self) {
        self.round_count = 0;
    }

    /// Whether any refinement so far exceeded the memory limit.
    pub fn hit_memory_limit(&self) -> bool {
        self.hit_memory_limit
    }

    /// The limit that most recently prevented a refinement.
    pub fn last_limit(&self) -> Option<Limit> {
        self.last_limit
    }

    /// Bisects patches to bring `errors` towards `allowed_indicator`. Returns false if a limit prevents that.
    pub fn refine(&mut self, errors: &PatchErrors, allowed_indicator: f64, budget: &WorkBudget) -> bool {
        let marks = self.mark_patches(errors, allowed_indicator);
        let refined = self.mesh.refine_patches(&self.discretization.domain, &marks);
        let patch_count = refined.cells.len();
        self.hit_memory_limit |= !self.discretization.fits_in_memory(patch_count);
        self.round_count += 1;
        if let Some(limit) = self.find_exceeded_limit(&refined, budget) {
            debug!(?limit, patch_count, indicator = errors.total(), "refinement refused");
            self.last_limit = Some(limit);
            return false;
        }
        debug!(patch_count, indicator = errors.total(), allowed_indicator, "mesh refined");
        self.mesh = refined;
        true
    }

    fn find_exceeded_limit(&self, refined: &Mesh, budget: &WorkBudget) -> Option<Limit> {
        let options = &self.discretization.options;
        if !self.discretization.fits_in_memory(refined.cells.len()) {
            Some(Limit::MemoryBytes(options.discretization.max_slab_bytes))
        } else if budget.is_exhausted() {
            Some(Limit::Flops(budget.max_flops))
        } else if refined.cells.len() > options.refinement.max_patches {
            Some(Limit::Patches(options.refinement.max_patches))
        } else if self.round_count > options.refinement.max_rounds {
            Some(Limit::RefinementRounds(options.refinement.max_rounds))
        } else if refined.bounding_boxes == self.mesh.bounding_boxes {
            Some(Limit::PatchWidth)
        } else {
            None
        }
    }

    /// For each patch, the axes along which to bisect it.
    fn mark_patches(&self, errors: &PatchErrors, allowed_indicator: f64) -> Vec<Vec<usize>> {
        let discretization = self.discretization;
        let options = &discretization.options.refinement;
        let axes = discretization.mesh_axes();
        let sum_over_axes = |squares: &Point| axes.clone().map(|axis| squares[axis]).sum();
        let totals: Vec<f64> = errors.squares.iter().map(sum_over_axes).collect();
        let threshold = compute_marking_threshold(&totals, allowed_indicator, options);

        let mut marks = vec![Vec::new(); totals.len()];
        for (patch, squares) in errors.squares.iter().enumerate().filter(|&(patch, _)| totals[patch] >= threshold) {
            let largest = axes.clone().map(|axis| squares[axis]).fold(0.0, f64::max);
            for axis in axes.clone() {
                if squares[axis] >= options.min_fraction_of_worst_axis * largest
                    && discretization.can_bisect(&self.mesh.bounding_boxes[patch], axis)
                {
                    marks[patch].push(axis);
                }
            }
        }
        marks
    }

    /// Merges sibling patches on whose union the coarse solution `slab` is smooth.
    pub fn coarsen(&mut self, slab: &TimeSlab, time_axis: usize, scales: &[f64], allowed_indicator: f64) {
        let discretization = self.discretization;
        let domain = &discretization.domain;
        if !domain.program.regions.is_empty() {
            return;
        }
        let fraction = discretization.options.refinement.coarsening_fraction;
        let max_square = fraction * allowed_indicator.powi(2) / self.mesh.cells.len() as f64;
        let cell = slab.mesh.cells[0];
        let interval = [cell.low[time_axis], cell.high[time_axis]];
        self.mesh = self.mesh.coarsen_patches(|union: &Cell, axis| {
            let union_in_slab = union.with_interval(time_axis, interval);
            let coefficients = discretization.projector.project(&union_in_slab, |points| slab.values(points));
            let tail = discretization.estimate_tail_error(&discretization.coarse, &coefficients, scales);
            tail[axis] * union.volume_fraction(domain) < max_square
        });
    }
}

/// The smallest squared indicator that marks a patch.
fn compute_marking_threshold(squares: &[f64], allowed_indicator: f64, options: &RefinementOptions) -> f64 {
    let mut sorted = squares.to_vec();
    sorted.sort_by(f64::total_cmp);
    let max_unmarked_total = options.unmarked_fraction * allowed_indicator * allowed_indicator;
    let mut total = 0.0;
    for &square in &sorted {
        total += square;
        if total > max_unmarked_total {
            return square.max(options.min_fraction_of_worst_patch * sorted[sorted.len() - 1]);
        }
    }
    f64::INFINITY
}

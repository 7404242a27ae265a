//! Refinement in size and degree: a higher degree where the solution is smooth, and grading towards singular corners.

use raphson_dsl::{Domain, Point};

use super::indicator::ElementIndicator;
use crate::mesh::{Cell, Element, ElementMesh, Subdivision};

#[derive(Clone, Copy, Debug)]
pub(super) struct RefinementOptions {
    /// The elements with the least error are left alone, while their errors sum to this share of the target.
    pub unrefined_share: f64,
    /// So is any with less than this share of the worst one's error, which may be only an effect of that.
    pub min_share_of_worst: f64,
    /// After a round that leaves `stalled_share` of the estimate, at least `stalled_marked_share` of the elements are
    /// refined, since a few unreliable indicators may hide all others.
    pub stalled_share: f64,
    pub stalled_marked_share: f64,
    /// The solution counts as smooth where its coefficients fall by this factor per degree, or faster.
    pub max_smooth_decay: f64,
    /// The highest degree in one to three dimensions, and in an element that a region cuts, where rounding sets it.
    pub max_degrees: [usize; 3],
    pub max_cut_degrees: [usize; 3],
    /// An axis is subdivided if it has this share of the worst axis's error.
    pub min_axis_share: f64,
    /// The correlation from which a singularity is taken to lie at one end of an axis.
    pub min_end_correlation: f64,
    /// Each layer around a singularity is this share of the one before, and is expected to leave this share of the error.
    pub grading_ratio: f64,
    pub error_share_per_layer: f64,
    pub max_layer_count: usize,
    /// The elements at a singularity may be this many times as wide as was aimed for.
    pub grading_slack: f64,
}

impl Default for RefinementOptions {
    fn default() -> Self {
        Self {
            unrefined_share: 0.3,
            min_share_of_worst: 1e-3,
            stalled_share: 0.5,
            stalled_marked_share: 0.4,
            max_smooth_decay: 0.35,
            max_degrees: [28, 14, 9],
            max_cut_degrees: [28, 10, 6],
            min_axis_share: 0.25,
            min_end_correlation: 0.6,
            grading_ratio: 0.2,
            error_share_per_layer: 0.12,
            max_layer_count: 3,
            grading_slack: 2.0,
        }
    }
}

impl RefinementOptions {
    pub fn get_max_degree(&self, element: &Element, domain: &Domain) -> usize {
        let max_degrees = if element.is_cut { self.max_cut_degrees } else { self.max_degrees };
        max_degrees[domain.program.axes.len() - 1]
    }

    pub fn is_smooth(&self, indicator: &ElementIndicator) -> bool {
        indicator.corners.is_empty() && indicator.decay_rate <= self.max_smooth_decay
    }
}

/// Decides what to make of each element of a mesh.
pub(super) struct RefinementPlanner<'a> {
    pub options: &'a RefinementOptions,
    pub domain: &'a Domain<'a>,
    pub mesh: &'a ElementMesh,
    /// The length along each axis that diffusion covers in the same time. A singularity is round in these units.
    pub diffusion_lengths: Point,
    /// The latest estimate over the one before.
    pub estimate_ratio: f64,
}

impl RefinementPlanner<'_> {
    /// The subdivisions that should take the indicators' sum from 1 to `target`. `None` if nothing can change.
    pub fn plan_refinement(&self, indicators: &[ElementIndicator], target: f64) -> Option<Vec<Subdivision>> {
        let mut errors: Vec<_> = indicators.iter().map(ElementIndicator::total_error).collect();
        errors.sort_by(f64::total_cmp);
        let mut sum = 0.0;
        let first_marked = errors.iter().position(|error| {
            sum += error;
            sum > self.options.unrefined_share * target
        })?;
        let mut threshold = errors[first_marked].max(self.options.min_share_of_worst * errors[errors.len() - 1]);
        if self.estimate_ratio > self.options.stalled_share {
            let rank = (1.0 - self.options.stalled_marked_share) * errors.len() as f64;
            threshold = threshold.min(errors[rank as usize]);
        }
        let marked_count = errors.iter().filter(|&&error| error >= threshold).count();
        let target_per_element = (1.0 - 2.0 * self.options.unrefined_share) * target / marked_count as f64;
        let mut has_changed = false;
        let mut subdivisions = Vec::new();
        for (index, indicator) in indicators.iter().enumerate() {
            let error = indicator.total_error();
            let refined = if error >= threshold {
                self.refine_element(index, indicator, target_per_element / error)
            } else {
                None
            };
            has_changed |= refined.is_some();
            subdivisions.push(refined.unwrap_or(Subdivision::Element { degree: self.mesh.elements[index].degree }));
        }
        has_changed.then_some(subdivisions)
    }

    /// The refinement that should multiply an element's error by `reduction`. `None` if it is too narrow to subdivide.
    fn refine_element(&self, index: usize, indicator: &ElementIndicator, reduction: f64) -> Option<Subdivision> {
        let options = self.options;
        let cell = self.mesh.mesh.cells[index];
        let element = &self.mesh.elements[index];
        let max_degree = options.get_max_degree(element, self.domain);
        if options.is_smooth(indicator) && element.degree < max_degree {
            let increase = (reduction.ln() / (2.0 * indicator.decay_rate.max(0.1).ln())).ceil().clamp(1.0, 2.0);
            return Some(Subdivision::Element { degree: max_degree.min(element.degree + increase as usize) });
        }
        let worst = indicator.error.into_iter().fold(0.0, f64::max);
        let is_marked =
            |&axis: &usize| indicator.error[axis] >= options.min_axis_share * worst && self.has_room(&cell, axis);
        let marked_axes: Vec<_> = cell.free_axes().filter(is_marked).collect();
        let mut corners = indicator.corners.clone();
        if corners.is_empty() && !options.is_smooth(indicator) {
            corners.extend(self.locate_singularity(&cell, indicator, &marked_axes));
        }
        let flat_axes =
            |corner: &Cell| cell.free_axes().filter(move |&axis| corner.width(axis) == 0.0).collect::<Vec<_>>();
        let graded_axes: Vec<_> = corners.iter().flat_map(flat_axes).collect();
        let narrowest = graded_axes.iter().map(|&axis| self.scale_width(&cell, axis)).fold(f64::INFINITY, f64::min);
        let layer_count =
            (reduction.ln() / options.error_share_per_layer.ln()).ceil().clamp(1.0, options.max_layer_count as f64);
        // Along an edge, and where there is no singularity, an axis is halved.
        let halved_axes: Vec<_> = marked_axes.into_iter().filter(|axis| !graded_axes.contains(axis)).collect();
        let grading = Grading {
            planner: self,
            corners: &corners,
            width: narrowest * options.grading_ratio.powf(layer_count),
            degree: element.degree,
        };
        let subdivision = grading.bisect(cell, &self.mesh.mesh.bounding_boxes[index], &halved_axes);
        matches!(subdivision, Subdivision::Cut { .. }).then_some(subdivision)
    }

    /// The vertex, edge or face of the cell at which the solution's coefficients place a singularity or a layer.
    fn locate_singularity(&self, cell: &Cell, indicator: &ElementIndicator, marked_axes: &[usize]) -> Option<Cell> {
        let mut corner = *cell;
        for &axis in
            marked_axes.iter().filter(|&&axis| indicator.singular_end[axis].abs() >= self.options.min_end_correlation)
        {
            corner = corner
                .flattened(axis, if indicator.singular_end[axis] > 0.0 { cell.high[axis] } else { cell.low[axis] });
        }
        (corner != *cell).then_some(corner)
    }

    fn has_room(&self, cell: &Cell, axis: usize) -> bool {
        cell.width(axis) > 1e3 * self.domain.position_tolerance(axis)
    }

    fn scale_width(&self, cell: &Cell, axis: usize) -> f64 {
        cell.width(axis) / self.diffusion_lengths[axis]
    }
}

/// Geometric grading towards some singularities, each a cell that is flat along the axes across it.
struct Grading<'a> {
    planner: &'a RefinementPlanner<'a>,
    corners: &'a [Cell],
    /// The scaled width that the elements at a singularity are to have.
    width: f64,
    degree: usize,
}

impl Grading<'_> {
    /// Cuts `cell` through the middle of `bounding_box` along each of `axes`, and grades the parts.
    fn bisect(&self, cell: Cell, bounding_box: &Cell, axes: &[usize]) -> Subdivision {
        let Some((&axis, rest)) = axes.split_first() else { return self.grade(cell) };
        let position = bounding_box.interpolate(axis, 0.5);
        let sides = cell.cut(axis, position).map(|half| self.bisect(half, bounding_box, rest));
        Subdivision::Cut { axis, position, sides: Box::new(sides) }
    }

    /// Cuts the widest axis across a singularity that the cell touches, until none is too wide.
    fn grade(&self, cell: Cell) -> Subdivision {
        let planner = self.planner;
        let touching = || self.corners.iter().filter(|corner| cell.touches(corner));
        let candidates = cell
            .free_axes()
            .filter(|&axis| touching().any(|corner| corner.width(axis) == 0.0) && planner.has_room(&cell, axis));
        let widest = candidates.map(|axis| (axis, planner.scale_width(&cell, axis))).max_by(|a, b| a.1.total_cmp(&b.1));
        let Some((axis, width)) = widest.filter(|&(_, width)| width > planner.options.grading_slack * self.width)
        else {
            return Subdivision::Element { degree: self.degree };
        };
        let positions: Vec<_> =
            touching().filter(|corner| corner.width(axis) == 0.0).map(|corner| corner.low[axis]).collect();
        let fraction = planner.options.grading_ratio.max(self.width / width);
        let position = match positions.iter().find(|&&position| cell.low[axis] < position && position < cell.high[axis])
        {
            Some(&interior) => interior,
            None if positions.iter().all(|&position| position == cell.low[axis]) => cell.interpolate(axis, fraction),
            None if positions.iter().all(|&position| position == cell.high[axis]) => {
                cell.interpolate(axis, 1.0 - fraction)
            }
            None => cell.interpolate(axis, 0.5),
        };
        Subdivision::Cut { axis, position, sides: Box::new(cell.cut(axis, position).map(|half| self.grade(half))) }
    }
}

//! Finds the points at which a family is singular: corners where conditions disagree, and kinks in a source.
//!
//! A cell's error indicator is the tail of a Legendre projection, which decays quickly under bisection except at a
//! singularity. The cells with the largest indicators are bisected repeatedly. One whose indicator then still exceeds
//! those of all surrounding cells contains a singularity. Cells are in reference coordinates of a time slab.

use raphson_dsl::{Domain, Point, PointWithNormal, quasi_random};
use rayon::prelude::*;

use super::examples::TrainingExample;
use super::forcing::evaluate_forcing;
use crate::mesh::Cell;
use crate::nn::Singularity;
use crate::space::{LegendreBasis, Projector};

#[derive(Clone, Debug)]
pub(super) struct SingularityOptions {
    /// The degree of the Legendre projection.
    pub degree: usize,
    /// A singularity must have the same location in this many examples.
    pub example_count: usize,
    /// The number of points at which the magnitude of each source term is measured.
    pub source_sample_count: usize,
    /// The number of cells that are kept from one bisection level to the next.
    pub beam_width: usize,
    /// The largest number of singularities that are returned.
    pub max_singularity_count: usize,
    /// The bisection level at which a cell is tested.
    pub detection_level: usize,
    /// The further bisections that locate the singularity within that cell.
    pub location_level_count: usize,
    /// A smaller relative indicator does not limit a model's accuracy.
    pub min_indicator: f64,
    /// A cell is compared with those at this distance, in cell widths.
    pub neighbour_distance: usize,
    /// Their indicators must be below this fraction of the cell's.
    pub max_neighbour_ratio: f64,
    /// The [core radius](Singularity::core_radius) where the solution's gradient is unbounded.
    pub sharp_core_radius: f64,
    /// The core radius where only a source has a kink.
    pub kink_core_radius: f64,
}

impl Default for SingularityOptions {
    fn default() -> Self {
        Self {
            degree: 4,
            example_count: 3,
            source_sample_count: 256,
            beam_width: 16,
            max_singularity_count: 4,
            detection_level: 8,
            location_level_count: 5,
            min_indicator: 1e-4,
            neighbour_distance: 4,
            max_neighbour_ratio: 0.1,
            sharp_core_radius: 0.004,
            kink_core_radius: 0.016,
        }
    }
}

/// `error_scales` has one entry per component, and is infinite for those that are not judged.
pub(super) fn find_singularities(
    examples: &[TrainingExample],
    error_scales: &[f64],
    options: &SingularityOptions,
) -> Vec<Singularity> {
    let axis_count = examples.first().map_or(0, |example| example.bounding_box.free_axes().count());
    if axis_count < 2 {
        return Vec::new();
    }
    let detector = Detector::new(examples, error_scales, axis_count, options);
    let mut cells = bisect_cell(&Cell::reference(axis_count));
    for _ in 1..options.detection_level {
        let ranking = detector.rank_cells(cells.iter().flat_map(bisect_cell).collect());
        cells = ranking
            .into_iter()
            .take(options.beam_width)
            .take_while(|ranked| ranked.indicator > options.min_indicator)
            .map(|ranked| ranked.cell)
            .collect();
    }
    let mut singularities: Vec<Singularity> = Vec::new();
    for cell in cells {
        if singularities.len() == options.max_singularity_count {
            break;
        }
        let min_distance = options.neighbour_distance as f64 * cell.width(0);
        if singularities.iter().any(|found| found.compute_distance_to_box(cell.low, cell.high) < min_distance) {
            continue;
        }
        if let Some(singularity) = detector.locate_singularity(cell) {
            let Singularity { centre, axes, is_sharp, .. } = &singularity;
            tracing::debug!(centre = ?&centre[..axis_count], ?axes, is_sharp, "found a singularity");
            singularities.push(singularity);
        }
    }
    singularities
}

/// Bisects `cell` along every free axis.
fn bisect_cell(cell: &Cell) -> Vec<Cell> {
    let mut children = vec![*cell];
    for axis in cell.free_axes() {
        children = children.iter().flat_map(|child| child.cut(axis, cell.interpolate(axis, 0.5))).collect();
    }
    children
}

/// Translates `cell` along `axis` by `offset` cell widths.
fn translate_cell(cell: &Cell, axis: usize, offset: f64) -> Cell {
    cell.with_interval(axis, [cell.interpolate(axis, offset), cell.interpolate(axis, offset + 1.0)])
}

/// The source terms of the equations, which are the first constraint.
fn evaluate_sources(example: &TrainingExample, domain: &Domain, reference_points: &[Point]) -> Vec<f64> {
    let points: Vec<PointWithNormal> =
        reference_points.iter().map(|&point| example.bounding_box.to_physical(point).into()).collect();
    evaluate_forcing(example.task(), domain, 0, &points)
}

/// The functions that an indicator covers.
#[derive(Clone, Copy, PartialEq)]
enum IndicatorScope {
    Solution,
    SolutionAndSources,
}

struct ScaledExample<'a> {
    example: &'a TrainingExample<'a>,
    domain: Domain<'a>,
    /// The scale of each component, and then of each source term. It is infinite for those that are ignored.
    scales: Vec<f64>,
}

impl<'a> ScaledExample<'a> {
    fn new(example: &'a TrainingExample, error_scales: &[f64], sample_points: &[Point]) -> Self {
        let domain = example.solved_task.domain();
        let sources = evaluate_sources(example, &domain, sample_points);
        let source_count = sources.len() / sample_points.len();
        let mut scales = error_scales.to_vec();
        for source_index in 0..source_count {
            let magnitudes = sources.iter().skip(source_index).step_by(source_count).map(|value| value.abs());
            let mean = magnitudes.sum::<f64>() / sample_points.len() as f64;
            scales.push(if mean > 0.0 { mean } else { f64::INFINITY });
        }
        Self { example, domain, scales }
    }

    fn contains_cell(&self, cell: &Cell) -> bool {
        bisect_cell(cell).iter().map(Cell::centre).all(|centre| {
            centre.iter().all(|coordinate| coordinate.abs() < 1.0)
                && self.domain.in_regions(self.example.bounding_box.to_physical(centre))
        })
    }
}

struct RankedCell {
    cell: Cell,
    indicator: f64,
}

struct Detector<'a> {
    examples: Vec<ScaledExample<'a>>,
    basis: LegendreBasis,
    projector: Projector,
    options: &'a SingularityOptions,
}

impl<'a> Detector<'a> {
    fn new(
        examples: &'a [TrainingExample],
        error_scales: &[f64],
        axis_count: usize,
        options: &'a SingularityOptions,
    ) -> Self {
        let sample_points: Vec<_> =
            (0..options.source_sample_count).map(|index| quasi_random(index).map(|unit| 2.0 * unit - 1.0)).collect();
        let examples = examples
            .iter()
            .take(options.example_count)
            .map(|example| ScaledExample::new(example, error_scales, &sample_points))
            .collect();
        let basis = LegendreBasis::new(0..axis_count, options.degree);
        Self { examples, projector: Projector::new(axis_count, &basis), basis, options }
    }

    fn compute_indicator(&self, cell: &Cell) -> f64 {
        self.compute_scoped_indicator(cell, IndicatorScope::SolutionAndSources)
    }

    /// The minimum over the examples of the projection's relative tail norm. It is zero outside the domain.
    fn compute_scoped_indicator(&self, cell: &Cell, scope: IndicatorScope) -> f64 {
        let mut min_indicator = f64::INFINITY;
        for scaled in &self.examples {
            if !scaled.contains_cell(cell) {
                return 0.0;
            }
            let ScaledExample { example, domain, scales } = scaled;
            let mut coefficients = self.projector.project(cell, |points| example.evaluate_solution(points));
            if scope == IndicatorScope::SolutionAndSources {
                coefficients.extend(self.projector.project(cell, |points| evaluate_sources(example, domain, points)));
            }
            let tail_norm = self.basis.tail_energy(&coefficients, scales).iter().sum::<f64>().sqrt();
            // `max` maps NaN to zero.
            min_indicator = min_indicator.min(tail_norm.max(0.0));
        }
        min_indicator
    }

    /// Sorts `cells` by decreasing indicator.
    fn rank_cells(&self, cells: Vec<Cell>) -> Vec<RankedCell> {
        let mut ranking: Vec<_> =
            cells.into_par_iter().map(|cell| RankedCell { cell, indicator: self.compute_indicator(&cell) }).collect();
        ranking.sort_by(|a, b| b.indicator.total_cmp(&a.indicator));
        ranking
    }

    /// Returns `None` for a front or a boundary layer, which continues through the surrounding cells.
    fn locate_singularity(&self, cell: Cell) -> Option<Singularity> {
        let options = self.options;
        let threshold = options.max_neighbour_ratio * self.compute_indicator(&cell);
        let distance = options.neighbour_distance as f64;
        let decays_along = |&axis: &usize| {
            let neighbours = [-distance, distance].map(|offset| translate_cell(&cell, axis, offset));
            neighbours.iter().all(|neighbour| self.compute_indicator(neighbour) < threshold)
        };
        let axes: Vec<_> = cell.free_axes().filter(decays_along).collect();
        if axes.len() < 2 {
            return None;
        }
        let ring = list_ring_cells(cell, &axes, options.neighbour_distance);
        if ring.par_iter().any(|neighbour| self.compute_indicator(neighbour) >= threshold) {
            return None;
        }

        let mut smallest_cell = cell;
        for _ in 0..options.location_level_count {
            smallest_cell = self.rank_cells(bisect_cell(&smallest_cell))[0].cell;
        }
        // Snap to a nearby face. Only then is the direction to the centre constant along that face, as the boundary
        // condition may be.
        let snap_to_face =
            |position: f64| if position.abs() > 1.0 - cell.width(0) { position.signum() } else { position };
        let centre = smallest_cell.centre().map(snap_to_face);
        let is_sharp = self.compute_scoped_indicator(&cell, IndicatorScope::Solution) > options.min_indicator;
        let core_radius = if is_sharp { options.sharp_core_radius } else { options.kink_core_radius };
        Some(Singularity { centre, axes, core_radius, is_sharp })
    }
}

/// The translates of `cell` along `axes` whose Chebyshev distance from it is `distance` cell widths.
fn list_ring_cells(cell: Cell, axes: &[usize], distance: usize) -> Vec<Cell> {
    let mut neighbours = vec![(cell, false)];
    for &axis in axes {
        let mut translates = Vec::new();
        for (neighbour, is_on_ring) in neighbours {
            for index in 0..=2 * distance {
                let translate = translate_cell(&neighbour, axis, index as f64 - distance as f64);
                translates.push((translate, is_on_ring || index == 0 || index == 2 * distance));
            }
        }
        neighbours = translates;
    }
    neighbours.into_iter().filter_map(|(neighbour, is_on_ring)| is_on_ring.then_some(neighbour)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::monitor::NO_PROGRESS;
    use crate::problem::{Pde, Problem};
    use crate::train::examples::SolvedTask;

    const SQUARE: &str = "x in [-1, 1], y in [-1, 1]";
    const CUBE: &str = "x in [-1, 1], y in [-1, 1], z in [-1, 1]";

    fn find_in_poisson_problem(domain: &str, exact: &str) -> Vec<Singularity> {
        let text = format!("domain {domain}; field u; exact u = {exact}; lap(u) = exact; u = exact on boundary");
        let solved_tasks = SolvedTask::solve_all(&[Problem::parse(&text).unwrap().task()], None, NO_PROGRESS).unwrap();
        find_singularities(&[solved_tasks[0].to_example(0, 1)], &[1.0], &SingularityOptions::default())
    }

    #[test]
    fn finds_corners_kinks_and_edges() {
        for (domain, exact, [expected_x, expected_y], is_sharp) in [
            (SQUARE, "atan2(y + 1, 1 - x)", [1.0, -1.0], true),
            (SQUARE, "((x - 0.3)^2 + 2*(y + 0.45)^2)^1.5", [0.3, -0.45], false),
            (CUBE, "atan2(y + 1, x + 1)*(2 + z)", [-1.0, -1.0], true),
        ] {
            let singularities = find_in_poisson_problem(domain, exact);
            let [singularity] = &singularities[..] else { panic!("{exact}: {singularities:?}") };
            let distance = (singularity.centre[0] - expected_x).hypot(singularity.centre[1] - expected_y);
            assert!(distance < 0.5 * singularity.core_radius, "{exact}: {singularity:?}");
            assert_eq!(singularity.axes, [0, 1], "{exact}");
            assert_eq!(singularity.is_sharp, is_sharp, "{exact}");
        }
    }

    #[test]
    fn ignores_waves_boundary_layers_and_fronts() {
        for exact in ["sin(40*x)*cos(30*y)", "exp(300*(x - 1))", "tanh(300*(x - 0.7*y))", "tanh(300*(x^2 + y^2 - 0.4))"]
        {
            let singularities = find_in_poisson_problem(SQUARE, exact);
            assert!(singularities.is_empty(), "{exact}: {singularities:?}");
        }
    }
}

//! Checks for errors that both degrees share, and that their difference therefore cannot show.

use raphson_dsl::{ConstraintFeatures, Domain, FeatureKind, Interval};

use super::Termination;
use super::options::GalerkinOptions;
use super::round::RoundResult;
use crate::mesh::{Cell, ConstraintSampler, ElementMesh, QuadratureRule, Subdivision};
use crate::solver::hidden_features::{FeatureSearch, is_event};

#[derive(Clone, Copy, Debug)]
pub(super) struct CheckOptions {
    /// The radians by which a wave that the equations carry may turn across an element of the first mesh, per degree.
    pub max_phase_per_degree: f64,
    /// The response to a generic load may be this many times as large at the fine degree. More indicates an eigenvalue
    /// that tends to zero.
    pub max_amplification_ratio: f64,
    /// A point condition holds a force if its errors at the two degrees, which have different quadrature points, differ by
    /// less than this fraction...
    pub max_point_error_change: f64,
    /// ...and exceed this multiple of Newton's tolerance.
    pub min_point_error_over_newton: f64,
    /// A peak of the data counts if it exceeds an element's samples by this fraction of the range of all samples.
    pub min_peak_fraction: f64,
    /// A jump that the solution triggers counts if the quadrature misses a larger fraction of the domain than the estimate,
    /// and than this.
    pub min_sliver_fraction: f64,
    /// The rounds after which a solve gives up if a check still fails.
    pub max_round_count: usize,
    /// The elements around a hidden feature become at most this many times as wide as it.
    pub max_width_over_feature: f64,
}

impl Default for CheckOptions {
    fn default() -> Self {
        Self {
            max_phase_per_degree: 1.0,
            max_amplification_ratio: 10.0,
            max_point_error_change: 0.01,
            min_point_error_over_newton: 30.0,
            min_peak_fraction: 0.01,
            min_sliver_fraction: 1e-10,
            max_round_count: 40,
            max_width_over_feature: 3.0,
        }
    }
}

/// Checks the rounds of one adaptive solve.
pub(super) struct RoundChecker<'a> {
    pub domain: &'a Domain<'a>,
    pub options: &'a GalerkinOptions,
    pub features: &'a [ConstraintFeatures],
    pub tol: f64,
}

impl RoundChecker<'_> {
    /// Fails if the problem has no solution or many. If the round's estimate cannot be trusted, returns the refinement
    /// that will tell.
    pub fn check_round(
        &self,
        mesh: &ElementMesh,
        round: &RoundResult,
    ) -> Result<Option<Vec<Subdivision>>, Termination> {
        let options = &self.options.checks;
        if let Some(component) = round.free_component {
            return Err(Termination::Undetermined { component });
        }
        if let Some(component) = round.loaded_gauge {
            // Both degrees may have missed a source that restores the balance.
            let plan = self.refine_hidden_features(mesh, round, true);
            return plan.map(Some).ok_or(Termination::Incompatible { component });
        }
        let is_converged = round.estimate <= self.tol;
        if is_converged && round.amplification_ratio > options.max_amplification_ratio {
            return Ok(Some(self.refine_uniformly(mesh)));
        }
        Ok(self.refine_hidden_features(mesh, round, is_converged))
    }

    fn refine_uniformly(&self, mesh: &ElementMesh) -> Vec<Subdivision> {
        let refine_element = |(cell, element): (&Cell, _)| {
            let degree = self.options.refinement.get_max_degree(element, self.domain).min(element.degree + 2);
            let axes: Vec<_> = cell.free_axes().filter(|_| degree <= element.degree).collect();
            Subdivision::bisect(cell, &axes, degree.max(element.degree))
        };
        mesh.mesh.cells.iter().zip(&mesh.elements).map(refine_element).collect()
    }

    /// Grades the mesh towards each feature that the quadrature neither follows nor samples. `None` if there is none.
    /// Functions of the solution count only if that `is_converged`.
    fn refine_hidden_features(
        &self,
        mesh: &ElementMesh,
        round: &RoundResult,
        is_converged: bool,
    ) -> Option<Vec<Subdivision>> {
        let solution = &round.function.slabs[0];
        let mut targets: Vec<Option<Cell>> = vec![None; mesh.elements.len()];
        let mut rules = std::collections::BTreeMap::new();
        for (constraint, features) in self.features.iter().enumerate() {
            // The quadrature follows the other features of the data by their level sets.
            let detectors = features.detectors.iter();
            for detector in detectors.filter(|detector| {
                if detector.reads_solution() { is_converged } else { detector.kind == FeatureKind::Peak }
            }) {
                let mut detections = Vec::new();
                for (index, element) in mesh.elements.iter().enumerate() {
                    let rule =
                        &*rules.entry(element.degree).or_insert_with(|| QuadratureRule::gauss(element.degree + 1));
                    let sampler = ConstraintSampler {
                        domain: self.domain,
                        mesh: &mesh.mesh,
                        previous_mesh: None,
                        slabs: vec![0],
                        rule: &|_| rule.clone(),
                    };
                    for points in &sampler.sample_part(constraint, index, mesh.mesh.bounding_boxes[index]) {
                        detections
                            .push((index, FeatureSearch { domain: self.domain, solution, points, detector }.run()));
                    }
                }
                let ranges = detections.iter().map(|(_, detection)| detection.sampled_range);
                let Some(range) = ranges.reduce(Interval::union) else { continue };
                for (index, detection) in detections {
                    for feature in detection.features {
                        let measure_excess =
                            |range: Interval| (feature.value - range.high).max(range.low - feature.value);
                        let is_significant = if detector.reads_solution() {
                            // A contour of the solution clips some element's corner on any mesh.
                            let is_large = is_event(detector)
                                && feature.cell.volume_fraction(self.domain)
                                    > round.estimate.max(self.options.checks.min_sliver_fraction);
                            is_large || measure_excess(range) > range.width()
                        } else {
                            measure_excess(detection.sampled_range)
                                > self.options.checks.min_peak_fraction * range.width()
                        };
                        targets[index] = targets[index].or(is_significant.then_some(feature.cell));
                    }
                }
            }
        }
        let subdivide = |(index, target): (usize, &Option<Cell>)| {
            let degree = mesh.elements[index].degree;
            target.map_or(Subdivision::Element { degree }, |target| {
                self.grade_towards(mesh.mesh.cells[index], &target, degree, 1)
            })
        };
        targets.iter().any(Option::is_some).then(|| targets.iter().enumerate().map(subdivide).collect())
    }

    /// Bisects the part of `cell` that holds the centre of `target` until it is narrow enough, at least `min_depth` times.
    fn grade_towards(&self, cell: Cell, target: &Cell, degree: usize, min_depth: usize) -> Subdivision {
        let get_ratio =
            |axis: usize| cell.width(axis) / target.width(axis).max(1e3 * self.domain.position_tolerance(axis));
        let widest = target.free_axes().max_by(|&first, &second| get_ratio(first).total_cmp(&get_ratio(second)));
        let max_ratio = if min_depth > 0 { 0.0 } else { self.options.checks.max_width_over_feature };
        let Some(axis) = widest.filter(|&axis| get_ratio(axis) > max_ratio) else {
            return Subdivision::Element { degree };
        };
        let position = cell.interpolate(axis, 0.5);
        let target_side = usize::from(target.interpolate(axis, 0.5) >= position);
        let halves = cell.cut(axis, position);
        let sides = [0, 1].map(|side| match side == target_side {
            true => self.grade_towards(halves[side], target, degree, 0),
            false => Subdivision::Element { degree },
        });
        Subdivision::Cut { axis, position, sides: Box::new(sides) }
    }
}

//! Designs the map from one reference domain onto the domain of every task in the trained ranges.

use faer::Mat;
use faer::linalg::solvers::SolveLstsq;
use raphson_dsl::{Domain, MAX_AXES, Op, Point, Program, Tape, quasi_random, with_coordinate};
use rayon::prelude::*;

use super::regression::Regression;
use super::sampling::ParamSampler;
use crate::mesh::{Cell, QuadraturePoints, QuadratureRule, sample_domain};
use crate::model::{Expansion, KnotRole, MappedRegion, ReferenceMap, TrainedRange};
use crate::problem::Task;
use crate::random::RandomStream;

/// The geometry is sampled on this many tasks, and as many again for each param that varies.
const PROBE_TASK_COUNT: usize = 48;
/// The points at which a knot's plane and the map's Jacobian are sampled.
const PROBE_POINT_COUNT: usize = 256;
/// The lines along each axis on which a region's boundary is sampled, and the most points that are kept.
const BOUNDARY_LINE_COUNT: usize = 16;
const MAX_BOUNDARY_POINT_COUNT: usize = 96;
/// The largest acceptable error in a position, relative to the box.
const POSITION_TOLERANCE: f64 = 5e-8;
/// The map may shrink a volume to no less than this fraction of what it does to the box.
const MIN_RELATIVE_VOLUME: f64 = 0.02;
/// A displacement is found by continuation from the reference task, in this many steps of so many iterations.
const CONTINUATION_STEP_COUNT: usize = 8;
const ITERATIONS_PER_STEP: usize = 3;
const FINAL_ITERATION_COUNT: usize = 12;
/// Among displacements that fit, that with the least gradient is taken. A translation counts this much.
const TRANSLATION_PENALTY: f64 = 1e-3;
const MIN_DAMPING: f64 = 1e-5;

/// The map, and each task's geometry vector.
pub(super) struct Geometry {
    pub map: ReferenceMap,
    pub expansion: Expansion,
}

/// The cause of a failure, as a clause of an error message.
type Reason = &'static str;

struct MapDesigner<'a> {
    base: &'a Task,
    ranges: &'a [TrainedRange],
    reference: Domain<'a>,
    probes: Vec<Domain<'a>>,
}

/// `program` has its statements in the canonical order.
pub(super) fn design_geometry(
    base: &Task,
    program: &Program,
    ranges: &[TrainedRange],
    reference_params: &[f64],
) -> Result<Geometry, Reason> {
    let reference =
        Domain::new(program, reference_params, base).map_err(|_| "the middle of the ranges has no valid domain")?;
    let may_move = program.geometry().chain(program.switches.iter().map(|(_, tape)| tape)).any(Tape::varies_by_task);
    let varying_count = ranges.iter().filter(|range| range.varies()).count();
    let probe_count = if may_move { PROBE_TASK_COUNT * (1 + varying_count) } else { 0 };
    let probe_params = ParamSampler::new(ranges, RandomStream::Points, 0).draw_tasks(probe_count);
    let mut probes: Vec<_> = probe_params.iter().filter_map(|params| Domain::new(program, params, base).ok()).collect();
    probes.push(reference);
    let designer = MapDesigner { base, ranges, reference, probes };
    // A jump in the data is followed if it can be, which it cannot if it passes another knot.
    designer.design(true).or_else(|_| designer.design(false))
}

/// The sorted positions along `axis` of the bounds, of the splits, and with `includes_pins` of the conditions.
fn list_knots(domain: &Domain, axis: usize, includes_pins: bool, includes_switches: bool) -> Vec<f64> {
    let program = domain.program;
    let mut knots = [vec![domain.low[axis], domain.high[axis]], domain.splits(axis)].concat();
    if includes_pins {
        knots.extend(program.constraints.iter().filter_map(|constraint| Some(domain.position(constraint.pin(axis)?))));
    }
    if includes_switches {
        knots.extend(domain.find_switch_positions(axis, program.switches.iter()));
    }
    knots.sort_by(f64::total_cmp);
    knots.dedup_by(|first, second| (*first - *second).abs() <= 4.0 * domain.position_tolerance(axis));
    knots
}

impl MapDesigner<'_> {
    fn design(&self, includes_switches: bool) -> Result<Geometry, Reason> {
        let program = self.reference.program;
        let mut map = ReferenceMap {
            reference_params: self.reference.params.to_vec(),
            knots: Vec::new(),
            space_axes: program.space_axes().collect(),
            moving_axes: [false; MAX_AXES],
            regions: Vec::new(),
        };
        let mut vectors = vec![Vec::new(); self.probes.len()];
        for axis in 0..program.axes.len() {
            let by_probe: Vec<_> =
                self.probes.par_iter().map(|probe| list_knots(probe, axis, true, includes_switches)).collect();
            let mut knots = list_knots(&self.reference, axis, true, includes_switches);
            if by_probe.iter().any(|other| other.len() != knots.len()) {
                return Err("its splits and conditions meet or leave the box within the ranges");
            }
            let tolerance = self.reference.position_tolerance(axis);
            let is_fixed =
                |other: &Vec<f64>| other.iter().zip(&knots).all(|(moved, knot)| (moved - knot).abs() <= tolerance);
            map.moving_axes[axis] = !by_probe.iter().all(is_fixed);
            if !map.moving_axes[axis] {
                knots = list_knots(&self.reference, axis, false, false);
            }
            for (vector, moved) in vectors.iter_mut().zip(&by_probe) {
                vector.extend(if map.moving_axes[axis] { moved } else { &knots });
            }
            map.knots.push(knots);
        }
        if !self.are_regions_mapped(&map, &vectors) {
            self.add_displacements(&mut map, &mut vectors)?;
        }

        let samples: Vec<_> = self.probes.iter().map(|probe| probe.params).collect();
        let values = Mat::from_fn(vectors.len(), map.geometry_length(), |row, column| vectors[row][column]);
        let weights = vec![1.0; samples.len()];
        let regression = Regression {
            samples: &samples,
            values: values.as_ref(),
            weights: &weights,
            features: None,
            target_error: 0.0,
        };
        let linear_ranges: Vec<_> =
            self.ranges.iter().map(|range| TrainedRange { is_logarithmic: false, ..range.clone() }).collect();
        let fit = regression.fit_best_scales(&linear_ranges);
        let size = (0..program.axes.len()).map(|axis| self.reference.extent(axis)).fold(0.0, f64::max);
        let (knot_errors, displacement_errors) = fit.errors.split_at(map.knot_count());
        let is_accurate = knot_errors.iter().all(|&error| error <= POSITION_TOLERANCE * size)
            && displacement_errors.iter().all(|&error| error <= POSITION_TOLERANCE * size.max(1.0));
        if !map.is_identity() && !is_accurate {
            return Err("its geometry is not a smooth function of the params");
        }
        Ok(Geometry { map, expansion: fit.expansion })
    }

    fn list_boundary_points(&self, region: usize) -> Vec<Point> {
        let rule = QuadratureRule::uniform([BOUNDARY_LINE_COUNT; MAX_AXES], [0.5; MAX_AXES]);
        let mut cell = Cell::bounding_box(&self.reference);
        if let Some(time) = self.reference.program.time {
            cell = cell.flattened(time, cell.low[time]);
        }
        let on_lines = QuadraturePoints::on_region_boundaries(&self.reference, &cell, &rule, |index| index == region);
        let projected = self.reference.find_boundary_points(region).map(|location| location.point);
        let points: Vec<_> = on_lines.points().chain(projected).collect();
        points.iter().copied().step_by(points.len().div_ceil(MAX_BOUNDARY_POINT_COUNT).max(1)).collect()
    }

    /// Whether `map` takes each region's boundary to that of every probe task.
    fn are_regions_mapped(&self, map: &ReferenceMap, vectors: &[Vec<f64>]) -> bool {
        (0..self.reference.program.regions.len()).all(|region| {
            let points = self.list_boundary_points(region);
            self.probes.iter().zip(vectors).all(|(probe, vector)| {
                let measure =
                    |&point: &Point| measure_boundary_offset(probe, region, map.to_physical(vector, point)).0.abs();
                points.iter().all(|point| measure(point) <= POSITION_TOLERANCE * self.get_size())
            })
        })
    }

    /// The largest spatial extent of the reference domain.
    fn get_size(&self) -> f64 {
        self.reference.program.space_axes().map(|axis| self.reference.extent(axis)).fold(0.0, f64::max)
    }

    fn add_displacements(&self, map: &mut ReferenceMap, vectors: &mut [Vec<f64>]) -> Result<(), Reason> {
        let program = self.reference.program;
        let calls_input = |tape: &Tape| tape.steps.iter().any(|step| matches!(step.op, Op::Input(_)));
        if program.regions.iter().any(|region| calls_input(&region.level)) {
            return Err("a region reads an input, and the geometry moves");
        }
        let boundaries: Vec<_> = (0..program.regions.len()).map(|region| self.list_boundary_points(region)).collect();
        for (index, (region, points)) in program.regions.iter().zip(&boundaries).enumerate() {
            let lengths = points.iter().map(|&point| {
                evaluate_gradient(&self.reference, index, point).iter().map(|entry| entry * entry).sum::<f64>().sqrt()
            });
            let gradient_scale = lengths.sum::<f64>() / points.len() as f64;
            if !gradient_scale.is_normal() {
                return Err("a region has no boundary in the middle of the ranges");
            }
            let knots =
                map.knots.iter().enumerate().flat_map(|(axis, knots)| knots.iter().map(move |&knot| (axis, knot)));
            let knot_roles = knots.map(|(axis, position)| self.classify_knot(index, axis, position)).collect();
            map.regions.push(MappedRegion { region: region.clone(), gradient_scale, knot_roles });
        }
        for axis in program.space_axes() {
            map.moving_axes[axis] = true;
        }
        let map = &*map;
        vectors.par_iter_mut().zip(&self.probes).for_each(|(vector, probe)| {
            let knots = vector.clone();
            for (region, points) in boundaries.iter().enumerate() {
                vector.extend(self.fit_displacement(map, &knots, probe.params, region, points));
            }
        });
        if !self.are_regions_mapped(map, vectors) {
            return Err("a region's shape does not change by an affine map");
        }
        if !vectors.par_iter().all(|vector| self.is_invertible(map, vector)) {
            return Err("a region moves too far for one reference domain");
        }
        Ok(())
    }

    fn classify_knot(&self, region: usize, axis: usize, position: f64) -> KnotRole {
        let domain = &self.reference;
        let mut points =
            (0..PROBE_POINT_COUNT).map(|index| with_coordinate(domain.point_at(quasi_random(index)), axis, position));
        let is_excluded = |point: Point| domain.value(&domain.program.regions[region].level, point.into()) < 0.0;
        if !points.clone().any(|point| domain.in_regions(point)) {
            KnotRole::Outside
        } else if points.any(is_excluded) {
            KnotRole::Crossed
        } else {
            KnotRole::Obstacle
        }
    }

    /// The entries of the geometry vector that take `points` onto the boundary of `region` in the task with `params`.
    fn fit_displacement(
        &self,
        map: &ReferenceMap,
        knots: &[f64],
        params: &[f64],
        region: usize,
        points: &[Point],
    ) -> Vec<f64> {
        let length = map.displacement_length();
        let first_index = map.knot_count() + region * length;
        let blend = |start: &[f64], end: &[f64], fraction: f64| -> Vec<_> {
            start.iter().zip(end).map(|(start, end)| start * (1.0 - fraction) + end * fraction).collect()
        };
        // The unknowns are the translations over the region's size, and the slopes.
        let distances =
            points.iter().map(|point| map.space_axes.iter().map(|&axis| (point[axis] - points[0][axis]).abs()).sum());
        let size = distances.reduce(f64::max).filter(|&size: &f64| size > 0.0).unwrap_or(self.get_size());
        let get_penalty = |index: usize| {
            if index.is_multiple_of(map.space_axes.len() + 1) { TRANSLATION_PENALTY / size } else { 1.0 }
        };

        let mut vector = vec![0.0; map.geometry_length()];
        for iteration in 0..CONTINUATION_STEP_COUNT * ITERATIONS_PER_STEP + FINAL_ITERATION_COUNT {
            let fraction = ((1 + iteration / ITERATIONS_PER_STEP) as f64 / CONTINUATION_STEP_COUNT as f64).min(1.0);
            vector[..knots.len()].copy_from_slice(&blend(&map.knots.concat(), knots, fraction));
            let params = blend(self.reference.params, params, fraction);
            let domain = Domain { params: &params, inputs: self.base, ..self.reference };
            let mut matrix = Mat::<f64>::zeros(points.len() + length, length);
            let mut residuals = Mat::<f64>::zeros(points.len() + length, 1);
            let row_scale = (size * (points.len() as f64).sqrt()).recip();
            for (row, &point) in points.iter().enumerate() {
                let (offset, normal) = measure_boundary_offset(&domain, region, map.to_physical(&vector, point));
                residuals[(row, 0)] = row_scale * offset;
                map.visit_terms(point, point, |index, axis, value| {
                    if (first_index..first_index + length).contains(&index) {
                        matrix[(row, index - first_index)] = row_scale * normal[axis] * value;
                    }
                });
            }
            let damping = residuals.norm_l2().max(MIN_DAMPING);
            for index in 0..length {
                matrix[(points.len() + index, index)] = damping * get_penalty(index);
                residuals[(points.len() + index, 0)] = damping * get_penalty(index) * vector[first_index + index];
            }
            let step = matrix.qr().solve_lstsq(&residuals);
            for (entry, step) in vector[first_index..].iter_mut().zip(step.col(0).iter()) {
                *entry -= step;
            }
        }
        vector[first_index..][..length].to_vec()
    }

    fn is_invertible(&self, map: &ReferenceMap, vector: &[f64]) -> bool {
        let task_box = map.get_task_bounding_box(vector);
        let box_ratio = task_box.volume_fraction(&self.reference);
        let mut points = sample_domain(&self.reference, (0..PROBE_POINT_COUNT).map(quasi_random));
        points.all(|point| map.compute_jacobian(vector, point).determinant() >= MIN_RELATIVE_VOLUME * box_ratio)
    }
}

fn evaluate_gradient(domain: &Domain, region: usize, point: Point) -> Point {
    let read_point = |outputs: &mut dyn Iterator<Item = f64>| std::array::from_fn(|_| outputs.next().unwrap_or(0.0));
    domain.program.regions[region].gradient.evaluate(
        |var| domain.known_value(var, point.into()),
        domain.inputs,
        read_point,
    )
}

/// The signed distance of a nearby `point` from the boundary of `region`, and its gradient.
fn measure_boundary_offset(domain: &Domain, region: usize, point: Point) -> (f64, Point) {
    let gradient = evaluate_gradient(domain, region, point);
    let length = gradient.iter().map(|entry| entry * entry).sum::<f64>().sqrt();
    (domain.value(&domain.program.regions[region].level, point.into()) / length, gradient.map(|entry| entry / length))
}

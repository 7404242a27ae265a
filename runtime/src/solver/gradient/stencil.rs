//! The neighbouring tasks of a central difference, and how the mesh moves to each.

use raphson_dsl::{Domain, LevelSet, MAX_AXES, Pin, Tape, with_coordinate};

use crate::mesh::{Knot, Morph};
use crate::problem::Task;
use crate::solver::expression::may_read_param;
use crate::space::DiscreteFunction;

/// A cut lies on a level set if it is within this many position tolerances of it.
const MAX_PLANE_DISTANCE: f64 = 4.0;
/// Newton steps that follow a plane to a neighbouring task. It moves so little that these reach rounding.
const PLANE_NEWTON_STEP_COUNT: usize = 4;

pub(in crate::solver) struct Neighbour {
    pub task: Task,
    /// Its param less the original one.
    pub offset: f64,
    /// The derivative of a quantity is the sum of its values times these weights.
    pub weight: f64,
    pub morph: Morph,
}

pub(in crate::solver) struct Stencil {
    pub param: usize,
    pub neighbours: Vec<Neighbour>,
    /// Whether the mesh, a boundary or a feature of the data moves with the param.
    pub moves_geometry: bool,
    /// Whether the data have a jump or a kink that no cut of the mesh can follow.
    pub has_curved_feature: bool,
}

pub(super) struct StencilBuilder<'a> {
    task: &'a Task,
    domain: Domain<'a>,
    level_sets: Vec<LevelSet>,
    /// The positions of the mesh's cuts along each axis.
    cuts: [Vec<f64>; MAX_AXES],
}

impl<'a> StencilBuilder<'a> {
    /// `None` if the Jacobian does not give the tangent. It omits the motion of a jump that depends on the solution, and
    /// in a fit the curvature of the model times the misfit.
    pub fn new(task: &'a Task, function: &DiscreteFunction) -> Option<Self> {
        let program = task.program();
        let formulas = task.list_formulas();
        if !program.observations.is_empty() || program.has_moving_jump(&formulas) {
            return None;
        }
        let tapes: Vec<_> = program.constraints.iter().map(|constraint| &constraint.tape).collect();
        let level_sets = program.find_level_sets(&tapes, &formulas)?;
        let cuts = std::array::from_fn(|axis| {
            let cells = function.slabs.iter().flat_map(|slab| &slab.mesh.cells);
            let mut cuts: Vec<_> = cells.flat_map(|cell| [cell.low[axis], cell.high[axis]]).collect();
            cuts.sort_by(f64::total_cmp);
            cuts.dedup();
            cuts
        });
        Some(Self { task, domain: task.domain().ok()?, level_sets, cuts })
    }

    /// `formula` has each offset in steps, with its weight. `None` if no morph can follow the geometry.
    pub fn build(&self, param: usize, formula: &[(f64, f64)], step: f64) -> Option<Stencil> {
        let mut neighbours = Vec::new();
        // A power of two keeps the offsets exact when they are added to the param.
        let step = step.log2().round().exp2();
        for &(offset, weight) in formula {
            let mut task = self.task.clone();
            task.params[param] += offset * step;
            let morph = self.build_morph(&task.domain().ok()?)?;
            neighbours.push(Neighbour { task, offset: offset * step, weight: weight / step, morph });
        }
        let reads_param = |tape: &Tape| may_read_param(tape, param);
        // A layer's contours only help the quadrature, and need not follow it.
        let sharp_sets = || self.level_sets.iter().filter(|level_set| level_set.min_variation == 0.0);
        let moves_geometry = neighbours.iter().any(|neighbour| !neighbour.morph.is_identity())
            || self.domain.program.geometry().chain(sharp_sets().map(|level_set| &level_set.value)).any(reads_param);
        let has_curved_feature =
            sharp_sets().any(|level_set| level_set.region.is_none() && find_plane_axis(level_set).is_none());
        Some(Stencil { param, neighbours, moves_geometry, has_curved_feature })
    }

    fn build_morph(&self, moved: &Domain) -> Option<Morph> {
        let domain = &self.domain;
        let program = domain.program;
        let mut morph = Morph::between(domain, moved);
        let follow_pin = |pin: &Pin| Knot { from: domain.position(pin), to: moved.position(pin) };
        for pin in program.splits.iter().chain(program.constraints.iter().flat_map(|constraint| &constraint.pins)) {
            morph.add_knot(pin.axis, follow_pin(pin)).then_some(())?;
        }
        for is_sharp in [true, false] {
            for level_set in self.level_sets.iter().filter(|level_set| (level_set.min_variation == 0.0) == is_sharp) {
                let Some(axis) = find_plane_axis(level_set) else { continue };
                for knot in self.follow_plane(level_set, axis, moved) {
                    (morph.add_knot(axis, knot) || !is_sharp).then_some(())?;
                }
            }
        }
        // The solution jumps by its error at a cut, so an output on a cut must stay on one side of it.
        for pin in program.reductions.iter().flat_map(|reduction| &reduction.constraint.pins) {
            let knot = follow_pin(pin);
            let reach = 2.0 * (knot.to - morph.map_position(pin.axis, knot.from)).abs();
            let is_near = |cut: &f64| (cut - knot.from).abs() <= reach + domain.position_tolerance(pin.axis);
            if self.cuts[pin.axis].iter().any(is_near) {
                morph.add_knot(pin.axis, knot);
            }
        }
        Some(morph)
    }

    /// The cuts that lie on the zero set of a function of one coordinate, each with that root in `moved`.
    fn follow_plane(&self, level_set: &LevelSet, axis: usize, moved: &Domain) -> Vec<Knot> {
        let compute_step = |domain: &Domain, position: f64| {
            let node = with_coordinate(domain.low, axis, position).into();
            let read_variable = |variable| domain.known_value(variable, node);
            let derivative = level_set.gradient.evaluate(read_variable, domain.inputs, |values| values.sum::<f64>());
            domain.value(&level_set.value, node) / derivative
        };
        let max_distance = MAX_PLANE_DISTANCE * self.domain.position_tolerance(axis);
        let roots = self.cuts[axis].iter().filter(|&&cut| compute_step(&self.domain, cut).abs() <= max_distance);
        let follow = |&from: &f64| {
            let refine = |domain| (0..PLANE_NEWTON_STEP_COUNT).fold(from, |root, _| root - compute_step(domain, root));
            Knot { from, to: from + (refine(moved) - refine(&self.domain)) }
        };
        roots.map(follow).collect()
    }
}

/// The axis of a level set that depends on only one.
fn find_plane_axis(level_set: &LevelSet) -> Option<usize> {
    let mut axes = (0..MAX_AXES).filter(|&axis| level_set.depends_on(axis));
    axes.next().filter(|_| axes.next().is_none())
}

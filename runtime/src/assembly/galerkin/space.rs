//! The quadrature points and basis tables of a mesh, at one of the two degrees of an error estimate.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use faer::{Col, Mat};
use raphson_dsl::{MAX_AXES, PointWithNormal, Support};
use rayon::prelude::*;

use super::WeakProblem;
use super::integrands::{PointTable, TabulatedBasis};
use super::layout::GalerkinLayout;
use crate::mesh::{Cell, ElementMesh, Face, FacePoints, QuadraturePoints, QuadratureRule, fit_hull};
use crate::space::{LocalBasis, MAX_LOCAL_DEGREE};

/// The penalty exceeds the constant of the trace inequality by this factor, which makes the form coercive.
const PENALTY_MARGIN: f64 = 1.5;
/// Power iterations for that constant in a cut element.
const POWER_ITERATION_COUNT: usize = 8;
const EXTRA_NODES_IN_ONE_DIMENSION: usize = 20;

/// A run of an element's surface points on one face, or on one part of the boundary.
pub(super) struct Segment {
    pub points: Range<usize>,
    pub trace: Option<TraceLink>,
    /// Its index in [`GalerkinSpace::condition_sites`], and its side there.
    pub condition_site: Option<(usize, usize)>,
}

#[derive(Clone, Copy)]
pub(super) struct TraceLink {
    pub face: usize,
    /// Which of the face's traces. A split has one for each side.
    pub trace: usize,
}

pub(super) struct ElementTables {
    pub basis: LocalBasis,
    pub degree: usize,
    pub measure: f64,
    pub volume: PointTable,
    pub surface: PointTable,
    pub segments: Vec<Segment>,
    /// The penalty is this factor times the inverse width of the bounding box along the normal.
    penalty_factor: f64,
    pub penalties: Vec<f64>,
}

pub(super) struct FaceTables {
    pub basis: LocalBasis,
    pub degree: usize,
    /// Points by functions. Empty where the face has no interior points.
    pub values: Mat<f64>,
    pub trace_count: usize,
}

/// Points at which conditions hold: on the boundary with one side, or on a split with two.
pub(super) struct ConditionSite {
    pub nodes: Vec<PointWithNormal>,
    /// For each side, its element and its points among that element's surface points.
    pub sides: Vec<(usize, Range<usize>)>,
    /// The constraints that hold at some node, in order, each with a flag per node.
    pub constraints: Vec<(usize, Vec<bool>)>,
    support: Support,
}

pub(crate) struct GalerkinSpace<'a> {
    pub problem: &'a WeakProblem<'a>,
    pub mesh: &'a ElementMesh,
    pub layout: GalerkinLayout,
    pub(super) elements: Vec<ElementTables>,
    pub(super) faces: Vec<FaceTables>,
    pub(super) condition_sites: Vec<ConditionSite>,
}

/// An element's surface points while they are collected.
#[derive(Default)]
struct SurfaceBuilder {
    points: QuadraturePoints,
    segments: Vec<Segment>,
}

impl SurfaceBuilder {
    fn append(
        &mut self,
        nodes: impl Iterator<Item = (PointWithNormal, f64)>,
        trace: Option<TraceLink>,
        condition_site: Option<(usize, usize)>,
    ) -> Range<usize> {
        let start = self.points.len();
        nodes.for_each(|(node, weight)| self.points.push(node, weight));
        self.segments.push(Segment { points: start..self.points.len(), trace, condition_site });
        start..self.points.len()
    }
}

/// The Gauss nodes per axis. More nodes reduce the aliasing of sources and nonlinear terms, and in one dimension cost little.
fn count_nodes(axis_count: usize, degree: usize) -> usize {
    degree + 1 + if axis_count == 1 { EXTRA_NODES_IN_ONE_DIMENSION } else { 0 }
}

fn get_gauss_rule(node_count: usize) -> &'static QuadratureRule {
    static RULES: [OnceLock<QuadratureRule>; MAX_LOCAL_DEGREE + 3 + EXTRA_NODES_IN_ONE_DIMENSION] =
        [const { OnceLock::new() }; _];
    RULES[node_count].get_or_init(|| QuadratureRule::gauss(node_count))
}

/// The Gauss rule for a degree in some elements. A curved boundary raises the integrands' degree along its axes.
fn choose_rule(
    problem: &WeakProblem,
    mesh: &ElementMesh,
    elements: impl Iterator<Item = usize> + Clone,
    degree: usize,
) -> QuadratureRule {
    let level_sets = elements.flat_map(|element| &mesh.elements[element].active.level_sets);
    QuadratureRule(std::array::from_fn(|axis| {
        let is_curved = level_sets.clone().any(|&index| problem.geometry.level_sets[index].depends_on(axis));
        get_gauss_rule(count_nodes(problem.channel_count() - 1, degree) + usize::from(is_curved)).nodes(axis).to_vec()
    }))
}

impl<'a> GalerkinSpace<'a> {
    /// The space in which each element has its own degree.
    pub fn new(problem: &'a WeakProblem<'a>, mesh: &'a ElementMesh) -> Self {
        Self::build(problem, mesh, None, 0)
    }

    /// The subspace with degrees lower by `degree_drop`. It has the same bases and penalties, and other quadrature points.
    pub fn to_subspace(&self, degree_drop: usize) -> Self {
        Self::build(self.problem, self.mesh, Some(self), degree_drop)
    }

    /// The same functions, carried to a moved copy of the mesh, so that a state means the same in both spaces.
    /// `None` if a face has gained or lost its unknowns.
    pub fn move_to<'b>(&self, problem: &'b WeakProblem<'b>, mesh: &'b ElementMesh) -> Option<GalerkinSpace<'b>> {
        let degree_drop = self.mesh.elements[0].degree - self.elements[0].degree;
        let moved = GalerkinSpace::build(problem, mesh, Some(self), degree_drop);
        let has_same_traces = self.faces.iter().zip(&moved.faces).all(|(old, new)| old.trace_count == new.trace_count);
        has_same_traces.then_some(moved)
    }

    /// For each element, its penalty over the inverse width of its bounding box along the normal.
    pub fn list_penalty_factors(&self) -> Vec<f64> {
        self.elements.iter().map(|tables| tables.penalty_factor).collect()
    }

    fn build(
        problem: &'a WeakProblem<'a>,
        mesh: &'a ElementMesh,
        parent: Option<&GalerkinSpace>,
        degree_drop: usize,
    ) -> Self {
        let geometry = &problem.geometry;
        let is_curved = |element: usize| !mesh.elements[element].active.level_sets.is_empty();
        let sample_face = |(index, face): (usize, &Face)| {
            let elements = || face.elements.into_iter().flatten();
            let degree =
                elements().map(|element| mesh.elements[element].degree).max().unwrap_or_default() - degree_drop;
            let points = mesh.sample_face(geometry, face, &choose_rule(problem, mesh, elements(), degree));
            let basis =
                parent.map(|parent| parent.faces[index].basis.move_with(&parent.mesh.faces[index].cell, &face.cell));
            (FaceTables::new(problem, face, &points, degree, basis), points)
        };
        let (faces, face_points): (Vec<_>, Vec<_>) =
            mesh.faces.par_iter().enumerate().with_min_len(16).map(sample_face).unzip();
        let sample_element = |index: usize| {
            let rule = &choose_rule(problem, mesh, std::iter::once(index), mesh.elements[index].degree - degree_drop);
            mesh.sample_element(geometry, index, rule)
        };
        let (volumes, boundaries): (Vec<_>, Vec<_>) =
            (0..mesh.elements.len()).into_par_iter().with_min_len(4).map(sample_element).unzip();
        let (surfaces, mut condition_sites) = collect_surfaces(problem, mesh, &face_points, boundaries);
        condition_sites.par_iter_mut().with_min_len(16).for_each(|site| site.find_constraints(problem));

        let tabulate = |(index, (volume, surface)): (usize, (QuadraturePoints, SurfaceBuilder))| {
            let degree = mesh.elements[index].degree - degree_drop;
            let inherited = parent.map(|parent| &parent.elements[index]);
            let bounding_box = mesh.mesh.bounding_boxes[index];
            let basis = match inherited {
                Some(tables) => tables.basis.move_with(&tables.basis.bounding_box, &bounding_box),
                None if mesh.elements[index].is_cut => LocalBasis::on_points(bounding_box, degree, &volume),
                None => LocalBasis::on_box(bounding_box),
            };
            let at_volume = if is_curved(index) {
                TabulatedBasis::new(&basis, degree, &volume)
            } else {
                get_box_table(problem.channel_count() - 1, degree)
            };
            let mut tables = ElementTables {
                measure: volume.weights.iter().sum(),
                surface: PointTable::new(
                    &surface.points,
                    TabulatedBasis::new(&basis, degree, &surface.points),
                    &bounding_box,
                ),
                volume: PointTable::new(&volume, at_volume, &bounding_box),
                segments: surface.segments,
                penalty_factor: 0.0,
                penalties: Vec::new(),
                basis,
                degree,
            };
            tables.set_penalties(inherited.map(|tables| tables.penalty_factor), mesh.elements[index].is_cut);
            tables
        };
        let elements: Vec<_> =
            volumes.into_par_iter().zip(surfaces).enumerate().with_min_len(4).map(tabulate).collect();
        let count_functions =
            |tables: &ElementTables| [0, 1].map(|drop| tables.basis.function_count(tables.degree - drop));
        let element_sizes: Vec<_> = elements.iter().map(count_functions).collect();
        let layout = GalerkinLayout::new(
            problem,
            &element_sizes,
            faces.iter().map(|face| face.trace_count * face.values.ncols()),
        );
        Self { problem, mesh, layout, elements, faces, condition_sites }
    }

    /// The coefficients of one component in one element.
    pub fn component_range(&self, component: usize, element: usize) -> Range<usize> {
        let index = self.problem.components[component];
        self.layout.element_range(index.group, index.row, element)
    }

    /// The coefficients of one row of a group on one trace.
    pub(super) fn trace_range(&self, group: usize, row: usize, link: TraceLink) -> Range<usize> {
        let function_count = self.faces[link.face].values.ncols();
        let position = link.trace * self.problem.groups[group].fields.primary_count + row;
        let start = self.layout.face_block(group, link.face).start + position * function_count;
        start..start + function_count
    }

    /// The volume of the part of an element that lies in the domain.
    pub fn element_measure(&self, element: usize) -> f64 {
        self.elements[element].measure
    }

    /// The functions of each trace of a face.
    pub fn trace_function_count(&self, face: usize) -> usize {
        self.faces[face].values.ncols()
    }

    pub fn trace_degree(&self, face: usize) -> usize {
        self.faces[face].degree
    }
}

/// The table of any box that no level set cuts.
fn get_box_table(axis_count: usize, degree: usize) -> Arc<TabulatedBasis> {
    type ByDegree = [OnceLock<Arc<TabulatedBasis>>; MAX_LOCAL_DEGREE + 1];
    static TABLES: [ByDegree; MAX_AXES] = [const { [const { OnceLock::new() }; _] }; _];
    let tabulate = || {
        let cell = Cell::reference(axis_count);
        TabulatedBasis::new(
            &LocalBasis::on_box(cell),
            degree,
            &QuadraturePoints::grid(&cell, get_gauss_rule(count_nodes(axis_count, degree))),
        )
    };
    TABLES[axis_count][degree].get_or_init(tabulate).clone()
}

fn find_split(problem: &WeakProblem, face: &Face) -> Option<usize> {
    let domain = problem.domain();
    domain.program.splits.iter().position(|pin| pin.axis == face.axis && domain.position(pin) == face.positions[0])
}

fn collect_surfaces(
    problem: &WeakProblem,
    mesh: &ElementMesh,
    face_points: &[FacePoints],
    curved_boundaries: Vec<Vec<(usize, QuadraturePoints)>>,
) -> (Vec<SurfaceBuilder>, Vec<ConditionSite>) {
    let mut surfaces: Vec<_> = mesh.elements.iter().map(|_| SurfaceBuilder::default()).collect();
    let mut sites = Vec::new();
    let mut boundaries = Vec::new();
    for (index, (face, points)) in mesh.faces.iter().zip(face_points).enumerate() {
        for (side, support, points) in &points.boundary {
            let nodes = points.points().map(|point| face.view_from(*side, point)).collect();
            boundaries.extend(
                face.elements[*side]
                    .map(|element| (element, *support, QuadraturePoints { nodes, weights: points.weights.clone() })),
            );
        }
        let ([Some(lower), Some(upper)], 1..) = (face.elements, points.interior.len()) else { continue };
        let split = find_split(problem, face);
        let sides = [(0, lower), (1, upper)].map(|(side, element)| {
            // A coefficient may jump at a split, so each side reads it just within its own cell.
            let view = |(node, weight): (PointWithNormal, f64)| {
                let mut node = face.view_from(side, node.point);
                node.point = split.map_or(node.point, |_| face.offset_into(problem.domain(), side, node.point));
                (node, weight)
            };
            let link = TraceLink { face: index, trace: split.map_or(0, |_| side) };
            (
                element,
                surfaces[element].append(
                    points.interior.iter().map(view),
                    Some(link),
                    split.map(|_| (sites.len(), side)),
                ),
            )
        });
        if let Some(split) = split {
            let nodes = points.interior.points().map(|point| face.view_from(0, point)).collect();
            sites.push(ConditionSite {
                nodes,
                sides: sides.into(),
                constraints: Vec::new(),
                support: Support::Split(split),
            });
        }
    }
    for (element, parts) in curved_boundaries.into_iter().enumerate() {
        boundaries.extend(parts.into_iter().map(|(region, points)| (element, Support::Region(region), points)));
    }
    for (element, support, points) in boundaries {
        let range = surfaces[element].append(points.iter(), None, Some((sites.len(), 0)));
        sites.push(ConditionSite {
            nodes: points.nodes,
            sides: vec![(element, range)],
            constraints: Vec::new(),
            support,
        });
    }
    (surfaces, sites)
}

impl ConditionSite {
    fn find_constraints(&mut self, problem: &WeakProblem) {
        for constraint in 1..problem.domain().program.constraints.len() {
            let flags = self.nodes.iter().map(|&node| problem.holds_at(constraint, self.support, node));
            if flags.clone().any(|holds| holds) {
                self.constraints.push((constraint, flags.collect()));
            }
        }
    }
}

impl FaceTables {
    fn new(problem: &WeakProblem, face: &Face, points: &FacePoints, degree: usize, basis: Option<LocalBasis>) -> Self {
        let interior = &points.interior;
        if interior.len() == 0 {
            return Self { basis: LocalBasis::on_box(face.cell), degree, values: Mat::new(), trace_count: 0 };
        }
        let area: f64 = face.cell.free_axes().map(|axis| face.cell.width(axis)).product();
        let is_whole = interior.weights.iter().sum::<f64>() > (1.0 - 1e-12) * area;
        let basis = basis.unwrap_or_else(|| match is_whole {
            true => LocalBasis::on_box(face.cell),
            false => LocalBasis::on_points(fit_hull(&face.cell, interior.points()), degree, interior),
        });
        let values = basis.tabulate(degree, interior.points(), 1).remove(0);
        Self { basis, degree, values, trace_count: if find_split(problem, face).is_some() { 2 } else { 1 } }
    }
}

impl ElementTables {
    fn set_penalties(&mut self, inherited_factor: Option<f64>, is_cut: bool) {
        let cell = self.basis.bounding_box;
        let inverse_width = |point: usize| {
            cell.free_axes().map(|axis| self.surface.normals[axis][point].abs() / cell.width(axis)).sum::<f64>()
        };
        let inverse_widths: Vec<_> = (0..self.surface.len()).map(inverse_width).collect();
        self.penalty_factor = inherited_factor.unwrap_or_else(|| match is_cut {
            true => PENALTY_MARGIN * self.estimate_trace_constant(&inverse_widths),
            false => (cell.free_axes().count() * (self.degree + 1).pow(2)) as f64,
        });
        self.penalties = inverse_widths.into_iter().map(|inverse_width| self.penalty_factor * inverse_width).collect();
    }

    /// The largest ratio of a polynomial's weighted square on the surface to its square in the volume.
    fn estimate_trace_constant(&self, inverse_widths: &[f64]) -> f64 {
        let values = self.surface.basis.channels[0].subcols(0, self.basis.function_count(self.degree - 1));
        let mut vector = Col::from_fn(values.ncols(), |row| raphson_dsl::quasi_random(row)[MAX_AXES - 1] - 0.4);
        let mut norm = vector.norm_l2();
        for _ in 0..POWER_ITERATION_COUNT {
            let mut on_surface = values * (vector / norm);
            for (point, value) in on_surface.iter_mut().enumerate() {
                *value *= self.surface.weights[point] / (inverse_widths[point] * self.measure);
            }
            vector = values.transpose() * on_surface;
            norm = vector.norm_l2();
        }
        norm
    }
}

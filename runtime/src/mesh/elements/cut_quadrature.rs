//! High-order quadrature in a cell that level sets cut, by dimension reduction (Saye, SIAM J. Sci. Comput. 37, 2015).
//!
//! A cell is subdivided until, along one *height* axis, every zero set in it is the graph of a smooth function. Lines
//! along that axis are cut at the roots, and each piece gets a Gauss rule. The lines' base points come from the same
//! algorithm in one dimension less, for the functions whose roots mark where a graph enters, leaves or meets another.

use std::cell::Cell as Flag;

use raphson_dsl::{MAX_AXES, Point, PointWithNormal, with_coordinate};

use super::implicit::{ActiveSets, ImplicitGeometry, find_sign_change};
use crate::mesh::{Cell, QuadraturePoints, QuadratureRule};

/// Across a cell, the derivative along the height axis keeps at least this share of its largest value. That keeps the
/// graph's branch points away from the cell, so that Gauss rules converge fast.
const MIN_DERIVATIVE_RATIO: f64 = 0.35;
/// The most that the graph's slope may vary, in units of the cell's sides.
const MAX_SLOPE_VARIATION: f64 = 4.0;
/// Bisections of a cell in search of a height axis, and of a line to isolate its roots.
const MAX_CELL_BISECTIONS: usize = 7;
const MAX_LINE_BISECTIONS: usize = 14;
/// Roots closer than this fraction of their line are one root.
const ROOT_SEPARATION: f64 = 1e-12;

/// A function whose roots are break points of the rule.
#[derive(Clone)]
struct BreakFunction {
    kind: BreakKind,
    /// The coordinates that are held at a face of some enclosing cell.
    fixed: [Option<f64>; MAX_AXES],
}

#[derive(Clone)]
enum BreakKind {
    LevelSet(usize),
    /// The difference of the heights of two functions' graphs.
    Crossing {
        pair: Box<[BreakFunction; 2]>,
        axis: usize,
        interval: [f64; 2],
    },
}

/// A line along a height axis.
struct Line<'a> {
    base: Point,
    weight: f64,
    axis: usize,
    /// Its two ends and the roots between them, in order. A level set's root has its index.
    breaks: &'a [(f64, Option<usize>)],
}

impl Line<'_> {
    fn midpoint(&self, segment: usize) -> Point {
        with_coordinate(self.base, self.axis, 0.5 * (self.breaks[segment].0 + self.breaks[segment + 1].0))
    }
}

/// The rules of one cell. Their weights are lengths, areas or volumes.
pub(crate) struct CutQuadrature<'a> {
    geometry: &'a ImplicitGeometry<'a>,
    active: &'a ActiveSets,
    rule: &'a QuadratureRule,
    is_resolved: Flag<bool>,
}

impl<'a> CutQuadrature<'a> {
    /// Each piece of each line gets the nodes of `rule`.
    pub fn new(geometry: &'a ImplicitGeometry<'a>, active: &'a ActiveSets, rule: &'a QuadratureRule) -> Self {
        Self { geometry, active, rule, is_resolved: Flag::new(true) }
    }

    /// False once a rule was built on a part of a cell that had no good height axis.
    pub fn is_resolved(&self) -> bool {
        self.is_resolved.get()
    }

    /// Points in the parts of `cell`, which may be flat, on which `keeps` holds.
    pub fn fill(&self, cell: &Cell, keeps: impl Fn(Point) -> bool) -> QuadraturePoints {
        let mut points = QuadraturePoints::default();
        self.for_each_node(cell, &self.list_functions(), &keeps, &mut |point, weight| {
            points.push(point.into(), weight)
        });
        points
    }

    /// Points on the regions' boundaries within `cell`, with outward normals, for each region that has any.
    pub fn cover_boundaries(&self, cell: &Cell) -> Vec<(usize, QuadraturePoints)> {
        let functions = self.list_functions();
        let mut boundaries = Vec::new();
        for &level_set in &self.active.level_sets {
            let Some(region) = self.geometry.level_sets[level_set].region else { continue };
            let mut points = QuadraturePoints::default();
            self.for_each_line(cell, &functions, Some(level_set), 0, &mut |line| {
                self.add_boundary_point(line, level_set, &mut points);
            });
            boundaries.extend((points.len() > 0).then_some((region, points)));
        }
        boundaries
    }

    /// The roots of the level sets along a cell with one free axis.
    pub(super) fn find_roots(&self, line: &Cell) -> Vec<f64> {
        let mut roots = Vec::new();
        self.for_each_line(line, &self.list_functions(), None, 0, &mut |line| {
            roots.extend(line.breaks[1..line.breaks.len() - 1].iter().map(|&(position, _)| position));
        });
        roots
    }

    fn add_boundary_point(&self, line: &Line, level_set: usize, points: &mut QuadraturePoints) {
        let Some(index) = line.breaks.iter().position(|&(_, source)| source == Some(level_set)) else { return };
        let [is_below_inside, is_above_inside] =
            [index - 1, index].map(|segment| self.geometry.contains(&self.active.regions, line.midpoint(segment)));
        let point = with_coordinate(line.base, line.axis, line.breaks[index].0);
        let gradient = self.geometry.evaluate_gradient(level_set, point);
        let length = gradient.iter().map(|entry| entry * entry).sum::<f64>().sqrt();
        let area_ratio = length / gradient[line.axis].abs();
        if is_below_inside != is_above_inside && area_ratio.is_finite() {
            let sign = if is_below_inside { 1.0 } else { -1.0 } * gradient[line.axis].signum();
            let normal = gradient.map(|entry| sign * entry / length);
            points.push(PointWithNormal { point, normal }, line.weight * area_ratio);
        }
    }

    fn list_functions(&self) -> Vec<BreakFunction> {
        let function = |&index| BreakFunction { kind: BreakKind::LevelSet(index), fixed: [None; MAX_AXES] };
        self.active.level_sets.iter().map(function).collect()
    }

    fn for_each_node(
        &self,
        cell: &Cell,
        functions: &[BreakFunction],
        keeps: &dyn Fn(Point) -> bool,
        visit: &mut dyn FnMut(Point, f64),
    ) {
        if cell.free_axes().next().is_none() {
            return if keeps(cell.low) {
                visit(cell.low, 1.0)
            };
        }
        self.for_each_line(cell, functions, None, 0, &mut |line| {
            for (segment, ends) in line.breaks.windows(2).enumerate() {
                if keeps(line.midpoint(segment)) {
                    let length = ends[1].0 - ends[0].0;
                    for node in self.rule.nodes(line.axis) {
                        let point = with_coordinate(line.base, line.axis, ends[0].0 + node.position * length);
                        visit(point, line.weight * node.weight * length);
                    }
                }
            }
        });
    }

    /// If a level set is `required`, the lines cross its zero set, and parts of the cell without it are skipped.
    fn for_each_line(
        &self,
        cell: &Cell,
        functions: &[BreakFunction],
        required: Option<usize>,
        depth: usize,
        visit: &mut dyn FnMut(&Line),
    ) {
        if required.is_some_and(|level_set| !self.geometry.may_vanish(level_set, cell)) {
            return;
        }
        let functions: Vec<_> = functions.iter().filter(|function| self.may_vanish(function, cell)).cloned().collect();
        let is_line = cell.free_axes().count() == 1;
        let candidates = cell
            .free_axes()
            .filter(|&axis| required.is_none_or(|level_set| self.geometry.level_sets[level_set].depends_on(axis)));
        let scores =
            candidates.map(|axis| (axis, if is_line { 1.0 } else { self.score_height_axis(cell, &functions, axis) }));
        let Some((axis, score)) = scores.max_by(|a, b| a.1.total_cmp(&b.1)) else { return };
        if score < 1.0 && depth < MAX_CELL_BISECTIONS {
            let axis =
                self.choose_bisection_axis(cell, functions.iter().filter_map(|function| function.as_level_set(cell)));
            for half in cell.cut(axis, cell.interpolate(axis, 0.5)) {
                self.for_each_line(&half, &functions, required, depth + 1, visit);
            }
            return;
        }
        self.is_resolved.update(|is_resolved| is_resolved && score >= 1.0);

        let interval = [cell.low[axis], cell.high[axis]];
        let (graphs, mut base_functions): (Vec<_>, Vec<_>) =
            functions.into_iter().partition(|function| self.depends_on(function, axis));
        if !is_line {
            base_functions.extend(list_base_functions(&graphs, axis, interval));
        }
        let mut breaks = Vec::new();
        self.for_each_node(&cell.flattened(axis, interval[0]), &base_functions, &|_| true, &mut |base, weight| {
            breaks.clear();
            for function in &graphs {
                let depth = if is_line { 0 } else { MAX_LINE_BISECTIONS };
                self.collect_roots(function, base, axis, interval, depth, &mut breaks);
            }
            sort_breaks(&mut breaks, interval);
            visit(&Line { base, weight, axis, breaks: &breaks });
        });
    }

    fn collect_roots(
        &self,
        function: &BreakFunction,
        base: Point,
        axis: usize,
        interval: [f64; 2],
        depth: usize,
        roots: &mut Vec<(f64, Option<usize>)>,
    ) {
        let segment = Cell { low: base, high: base }.with_interval(axis, interval);
        let level_set = function.as_level_set(&segment);
        if let Some((index, segment)) = level_set.filter(|_| depth < MAX_LINE_BISECTIONS) {
            if !self.geometry.bound(&self.geometry.level_sets[index].value, &segment)[0].straddles_zero() {
                return;
            }
            if self.geometry.bound(&self.geometry.level_sets[index].gradient, &segment)[axis].straddles_zero() {
                let middle = segment.interpolate(axis, 0.5);
                for half in [[interval[0], middle], [middle, interval[1]]] {
                    self.collect_roots(function, base, axis, half, depth + 1, roots);
                }
                return;
            }
        }
        let root =
            find_sign_change(|position| self.evaluate(function, with_coordinate(base, axis, position)), interval);
        roots.extend(root.map(|position| (position, level_set.map(|(index, _)| index))));
    }

    /// At least 1 if every zero set is a well-behaved graph along `axis`. An axis that none depends on scores 0.
    fn score_height_axis(&self, cell: &Cell, functions: &[BreakFunction], axis: usize) -> f64 {
        let graphs = functions.iter().filter(|function| self.depends_on(function, axis));
        let mut score = if functions.is_empty() || graphs.clone().next().is_some() { f64::MAX } else { 0.0 };
        for (index, cell) in graphs.filter_map(|function| function.as_level_set(cell)) {
            let gradient = self.geometry.bound(&self.geometry.level_sets[index].gradient, &cell);
            let derivative = gradient[axis].abs();
            let others = cell.free_axes().filter(|&other| other != axis);
            let variation = others.map(|other| gradient[other].width() * cell.width(other)).fold(0.0, f64::max);
            let by_ratio = derivative.low / (MIN_DERIVATIVE_RATIO * derivative.high);
            let by_variation = MAX_SLOPE_VARIATION * derivative.low * cell.width(axis) / variation;
            score = score.min(if by_ratio > 0.0 { by_ratio.min(by_variation) } else { f64::MIN_POSITIVE });
        }
        score
    }

    /// The axis along which the gradients of some level sets, each with its cell, vary the most.
    pub(super) fn choose_bisection_axis(&self, cell: &Cell, level_sets: impl Iterator<Item = (usize, Cell)>) -> usize {
        let mut scores = Point::default();
        for (index, cell) in level_sets {
            let gradient = self.geometry.bound(&self.geometry.level_sets[index].gradient, &cell);
            let change = |axis: usize| gradient[axis].abs().high.min(f64::MAX) * cell.width(axis);
            let largest = cell.free_axes().map(change).fold(f64::MIN_POSITIVE, f64::max);
            for axis in cell.free_axes() {
                let relative_width = cell.width(axis) / self.geometry.domain.extent(axis);
                let variation = (gradient[axis].width() * cell.width(axis) / largest).min(2.0);
                // Unbounded gradients and planes give no preference, and then the widest axis is halved.
                scores[axis] += variation + 1e-3 * if change(axis) > 0.0 { relative_width } else { 0.0 };
            }
        }
        cell.free_axes().max_by(|&a, &b| scores[a].total_cmp(&scores[b])).unwrap_or_default()
    }

    fn depends_on(&self, function: &BreakFunction, axis: usize) -> bool {
        function.fixed[axis].is_none()
            && match &function.kind {
                BreakKind::LevelSet(index) => self.geometry.level_sets[*index].depends_on(axis),
                BreakKind::Crossing { pair, .. } => pair.iter().any(|function| self.depends_on(function, axis)),
            }
    }

    fn may_vanish(&self, function: &BreakFunction, cell: &Cell) -> bool {
        // A layer's contour stays active in the parts of a cell, however little it varies across them.
        function.as_level_set(cell).is_none_or(|(index, cell)| {
            self.geometry.bound(&self.geometry.level_sets[index].value, &cell)[0].straddles_zero()
        })
    }

    fn evaluate(&self, function: &BreakFunction, point: Point) -> f64 {
        let point = function.fix_coordinates(point);
        match &function.kind {
            BreakKind::LevelSet(index) => self.geometry.evaluate_level_set(*index, point),
            BreakKind::Crossing { pair, axis, interval } => {
                let find_height = |function| {
                    let along_line = |position| self.evaluate(function, with_coordinate(point, *axis, position));
                    // A graph that has left the cell continues along the face through which it left.
                    let nearer_end =
                        || interval[usize::from(along_line(interval[1]).abs() < along_line(interval[0]).abs())];
                    find_sign_change(along_line, *interval).unwrap_or_else(nearer_end)
                };
                find_height(&pair[0]) - find_height(&pair[1])
            }
        }
    }
}

impl BreakFunction {
    fn fix_coordinates(&self, point: Point) -> Point {
        std::array::from_fn(|axis| self.fixed[axis].unwrap_or(point[axis]))
    }

    /// The level set's index, and the cell over which it is evaluated when this function is evaluated over `cell`.
    fn as_level_set(&self, cell: &Cell) -> Option<(usize, Cell)> {
        let BreakKind::LevelSet(index) = self.kind else { return None };
        Some((index, Cell { low: self.fix_coordinates(cell.low), high: self.fix_coordinates(cell.high) }))
    }
}

/// The functions on the base of a cell that vanish where one of `graphs` meets a face of the cell, or another graph.
fn list_base_functions(graphs: &[BreakFunction], axis: usize, interval: [f64; 2]) -> Vec<BreakFunction> {
    let mut functions = Vec::new();
    for (index, graph) in graphs.iter().enumerate() {
        for end in interval {
            let mut on_face = graph.clone();
            on_face.fixed[axis] = Some(end);
            functions.push(on_face);
        }
        for other in &graphs[..index] {
            let kind = BreakKind::Crossing { pair: Box::new([graph.clone(), other.clone()]), axis, interval };
            let mut fixed = [None; MAX_AXES];
            fixed[axis] = Some(interval[0]);
            functions.push(BreakFunction { kind, fixed });
        }
    }
    functions
}

/// Sorts the roots, merges those that coincide, and adds the line's ends.
fn sort_breaks(breaks: &mut Vec<(f64, Option<usize>)>, [low, high]: [f64; 2]) {
    let separation = ROOT_SEPARATION * (high - low);
    breaks.retain(|&(position, _)| low < position && position < high);
    breaks.sort_by(|a, b| a.0.total_cmp(&b.0));
    breaks.dedup_by(|next, kept| {
        let coincides = next.0 - kept.0 <= separation;
        // The regions' level sets have the lowest indices, and a boundary must not be lost to a feature of the data.
        if coincides && next.1.is_some() && (kept.1.is_none() || next.1 < kept.1) {
            kept.1 = next.1;
        }
        coincides
    });
    breaks.insert(0, (low, None));
    breaks.push((high, None));
}

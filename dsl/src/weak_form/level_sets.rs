//! The smooth functions whose zero sets a quadrature rule must follow: the pieces of each region's boundary, and the
//! jumps, kinks and thin layers of the data.

use rustc_hash::FxHashSet;

use super::NoWeakForm;
use crate::expr::{Graph, Id, Uses};
use crate::features::inline_formulas;
use crate::{Formula, Function, Op, Program, Tape, Var};

/// The most smooth pieces of one expression.
const MAX_BRANCHES: usize = 2000;
/// The most level sets in the data.
const MAX_DATA_LEVEL_SETS: usize = 2000;
/// A smooth step or bump is integrated piecewise between these values of its argument.
const LAYER_CONTOURS: [f64; 4] = [-20.0, -4.0, 4.0, 20.0];
/// Where that argument varies by less than this across a cell, a Gauss rule sees the layer without them.
const MIN_LAYER_VARIATION: f64 = 30.0;

/// A smooth function of the coordinates and the params.
#[derive(Clone, Debug)]
pub struct LevelSet {
    pub value: Tape,
    /// One output per axis.
    pub gradient: Tape,
    /// The region whose boundary may lie on its zero set. `None` for a feature of the data.
    pub region: Option<usize>,
    /// It is ignored in a cell across which it varies by less than this.
    pub min_variation: f64,
}

impl LevelSet {
    pub fn depends_on(&self, axis: usize) -> bool {
        self.value.inputs.contains(&Var::Coordinate(axis))
    }
}

impl Program {
    /// The level sets of the regions and the `where` filters, and of the data in `tapes`.
    /// `formulas` has each input's formula. `None` if a region has a jump or reads a table.
    pub fn find_level_sets(&self, tapes: &[&Tape], formulas: &[Option<&Formula>]) -> Option<Vec<LevelSet>> {
        let graph = &mut Graph::new(self.time);
        let roots: Vec<_> = tapes.iter().flat_map(|tape| tape.load(graph, Err)).collect();
        find_level_sets(self, graph, &roots, formulas).ok()
    }

    /// Whether a residual has a jump whose position depends on the solution. Its Jacobian row omits that dependence.
    pub fn has_moving_jump(&self, formulas: &[Option<&Formula>]) -> bool {
        let graph = &mut Graph::new(self.time);
        let mut roots = Vec::new();
        for constraint in &self.constraints {
            for residual in constraint.tape.load(graph, Err).into_iter().take(constraint.residuals.len()) {
                roots.push(inline_formulas(graph, residual, formulas));
            }
        }
        let nodes = graph.walk(&roots, |graph, id| graph.uses(id).intersects(Uses::SOLUTION));
        nodes.into_iter().any(|id| graph.node(id).op.is_switch())
    }
}

pub(super) fn find_level_sets(
    program: &Program,
    graph: &mut Graph,
    residuals: &[Id],
    formulas: &[Option<&Formula>],
) -> Result<Vec<LevelSet>, NoWeakForm> {
    let mut level_sets = Vec::new();
    let mut seen = FxHashSet::default();
    let mut add = |graph: &mut Graph, id: Id, region: Option<usize>, min_variation: f64| {
        if graph.uses(id).intersects(Uses::AXES) && seen.insert((id, region)) {
            let gradient: Vec<_> = (0..program.axes.len()).map(|axis| graph.derivative(id, axis)).collect();
            let value = Tape::lower(graph, &[id]);
            level_sets.push(LevelSet { value, gradient: Tape::lower(graph, &gradient), region, min_variation });
        }
    };
    for (index, region) in program.regions.iter().enumerate() {
        let level = region.level.load(graph, Err)[0];
        let level = inline_formulas(graph, level, formulas);
        for id in list_smooth_branches(graph, level, false).ok_or(NoWeakForm::UnsupportedRegion)? {
            add(graph, id, Some(index), 0.0);
        }
    }
    let mut roots = residuals.to_vec();
    for filter in program.constraints.iter().filter_map(|constraint| constraint.filter.as_ref()) {
        roots.push(filter.load(graph, Err)[0]);
    }
    let roots: Vec<_> = roots.into_iter().map(|root| inline_formulas(graph, root, formulas)).collect();
    for (function, min_variation) in list_data_features(graph, &roots).into_iter().take(MAX_DATA_LEVEL_SETS) {
        if min_variation > 0.0 && !follows_layer(program, &Tape::lower(graph, &[function])) {
            continue;
        }
        for id in list_smooth_branches(graph, function, true).unwrap_or_default() {
            add(graph, id, None, min_variation);
        }
    }
    Ok(level_sets)
}

/// Whether quadrature follows the contours of a smooth layer with this argument. In three dimensions that costs more
/// than grading the mesh, unless the contours are planes across one axis.
pub(crate) fn follows_layer(program: &Program, argument: &Tape) -> bool {
    program.axes.len() < 3 || argument.inputs.iter().filter(|var| matches!(var, Var::Coordinate(_))).count() < 2
}

/// The functions of position that vanish where the data under `roots` jump, have a kink or cross a layer's contour.
fn list_data_features(graph: &mut Graph, roots: &[Id]) -> Vec<(Id, f64)> {
    let mut features = Vec::new();
    for id in graph.walk(roots, |graph, id| graph.uses(id).intersects(Uses::AXES)) {
        let node = graph.node(id);
        if !(Uses::AXES | Uses::PARAM).contains(graph.uses(id)) {
            continue;
        }
        match (node.op, node.args()) {
            (Op::Less | Op::LessEq | Op::Min | Op::Max, &[a, b]) => features.push((graph.sub(a, b), 0.0)),
            (Op::Function(Function::Abs | Function::Sign), &[a]) => features.push((a, 0.0)),
            (Op::Function(Function::Tanh | Function::Erf | Function::Sech | Function::Exp), &[a]) => {
                for contour in LAYER_CONTOURS {
                    let contour = graph.constant(contour);
                    features.push((graph.sub(a, contour), MIN_LAYER_VARIATION));
                }
            }
            _ => {}
        }
    }
    features
}

/// `root` with each `min`, `max` and `abs` replaced by one of its branches, in every way. The zero sets of these hold
/// that of `root`, and meet at its corners. `None` if they are too many, or if `root` has a jump that is not allowed,
/// or calls an input, which interval arithmetic cannot bound.
fn list_smooth_branches(graph: &mut Graph, root: Id, allows_jumps: bool) -> Option<Vec<Id>> {
    let mut branches = Vec::new();
    let mut pending = vec![root];
    while let Some(expression) = pending.pop() {
        if branches.len() > MAX_BRANCHES || graph.uses(expression).contains(Uses::INPUT) {
            return None;
        }
        let is_switch =
            |op| matches!(op, Op::Min | Op::Max | Op::Select | Op::Function(Function::Abs | Function::Sign));
        // Outermost first, so that a chain of `min` gives one branch per operand.
        let nodes = graph.walk(&[expression], |graph, id| graph.uses(id).intersects(Uses::AXES));
        let Some(switch) = nodes.into_iter().rev().map(|id| graph.node(id)).find(|node| is_switch(node.op)) else {
            branches.push(expression);
            continue;
        };
        let choices = match (switch.op, switch.args()) {
            (Op::Min | Op::Max, &[a, b]) => [a, b],
            (Op::Function(Function::Abs), &[a]) => [a, graph.neg(a)],
            (Op::Select, &[_, a, b]) if allows_jumps => [a, b],
            _ if allows_jumps => [graph.constant(1.0), graph.constant(-1.0)],
            _ => return None,
        };
        for choice in choices {
            let replace = |_: &mut Graph, op, args: &[Id]| (op == switch.op && args == switch.args()).then_some(choice);
            pending.push(graph.rewrite(expression, Uses::AXES, replace));
        }
    }
    Some(branches)
}

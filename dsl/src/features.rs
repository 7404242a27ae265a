//! The parts of a problem's expressions that can hide something between sample points: peaks, switches and poles.

use rustc_hash::FxHashSet;

use crate::expr::{Graph, Id, ONE, Uses};
use crate::weak_form::follows_layer;
use crate::{Formula, Function, InputCall, MultiIndex, Op, Program, Side, StateVariable, Tape, Var};

/// The most detectors of one constraint.
const MAX_DETECTORS: usize = 2000;
/// From this exponent on, a power of a smooth function is a narrow peak, as in `sin(t)^100`.
const MIN_PEAKED_EXPONENT: i32 = 8;

/// What a [`Detector`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FeatureKind {
    Jump,
    Kink,
    /// A smooth step or bump that the weak form follows by its level sets.
    Layer,
    /// Any other smooth peak, such as that of a rational function, a high power or a table.
    Peak,
}

/// A function of the coordinates and the solution that takes an extreme value inside a feature.
#[derive(Clone, Debug)]
pub struct Detector {
    pub kind: FeatureKind,
    pub tape: Tape,
}

impl Detector {
    pub fn reads_solution(&self) -> bool {
        self.tape.inputs.iter().any(|input| matches!(input, Var::State(_)))
    }
}

/// The features of one constraint.
#[derive(Clone, Debug, Default)]
pub struct ConstraintFeatures {
    pub detectors: Vec<Detector>,
    /// For each quotient whose denominator depends only on the fields' values: that denominator, and the factors of the
    /// numerator that could cancel its zero.
    pub quotients: Vec<Tape>,
}

/// The features of each constraint. For each input, `formulas` holds its formula and `is_table` whether it has a table.
pub fn find_features(program: &Program, formulas: &[Option<&Formula>], is_table: &[bool]) -> Vec<ConstraintFeatures> {
    let mut graph = Graph::new(program.time);
    let mut features = Vec::new();
    for constraint in &program.constraints {
        graph.reset_work_counter();
        let mut residuals = constraint.tape.load(&mut graph, Err);
        residuals.truncate(constraint.residuals.len());
        let roots: Vec<_> = residuals.into_iter().map(|root| inline_formulas(&mut graph, root, formulas)).collect();
        let nodes = graph.walk(&roots, |graph, id| graph.uses(id).intersects(Uses::AXES | Uses::FIELD));
        features.push(ConstraintFeatures {
            detectors: list_detectors(program, &mut graph, &nodes, is_table),
            quotients: list_quotients(&mut graph, &nodes),
        });
    }
    features
}

/// Replaces each call of an input that has a formula by that formula.
pub(crate) fn inline_formulas(graph: &mut Graph, root: Id, formulas: &[Option<&Formula>]) -> Id {
    graph.rewrite(root, Uses::INPUT, |graph, op, args| {
        let Op::Input(call) = op else { return None };
        let (_, tape) = formulas[call.input]?.derivatives.iter().find(|(orders, _)| *orders == call.orders)?;
        let bind = |var| if let Var::Coordinate(index) = var { Ok(args[index]) } else { Err(var) };
        tape.load(graph, bind).first().copied()
    })
}

fn list_detectors(program: &Program, graph: &mut Graph, nodes: &[Id], is_table: &[bool]) -> Vec<Detector> {
    let mut predicates = FxHashSet::default();
    let mut seen = FxHashSet::default();
    let mut detectors = Vec::new();
    for &id in nodes {
        let node = graph.node(id);
        let (kind, function) = match (node.op, node.args()) {
            (Op::Less | Op::LessEq | Op::Function(Function::Sign), _) => (FeatureKind::Jump, id),
            // `and` and `or`, which can make a thin window of two wide conditions.
            (Op::Min | Op::Max, [first, _]) if predicates.contains(first) => (FeatureKind::Jump, id),
            (Op::Min | Op::Max, args) => (FeatureKind::Kink, graph.apply(Op::Less, args)),
            (Op::Function(Function::Abs), &[argument]) => (FeatureKind::Kink, graph.call(Function::Sign, argument)),
            (Op::Function(Function::Exp | Function::Sech), _) => (FeatureKind::Layer, id),
            (Op::Function(Function::Tanh | Function::Erf), &[argument]) => {
                (FeatureKind::Layer, graph.call(Function::Sech, argument))
            }
            (Op::Function(Function::Atan), &[argument]) => (FeatureKind::Peak, graph.call(Function::Sech, argument)),
            (Op::Div, &[_, denominator]) => (FeatureKind::Peak, graph.div(ONE, denominator)),
            (Op::Powi(exponent), _) if !(0..MIN_PEAKED_EXPONENT).contains(&exponent) => (FeatureKind::Peak, id),
            (Op::Pow, _) => (FeatureKind::Peak, id),
            // The curvature shows a narrow bump even on a large, smooth background.
            (Op::Input(call), args) if is_table[call.input] => {
                let curvature = InputCall { orders: MultiIndex::along(0, 2), ..call };
                (FeatureKind::Peak, graph.apply(Op::Input(curvature), args))
            }
            _ => continue,
        };
        if kind == FeatureKind::Jump && node.op != Op::Function(Function::Sign) {
            predicates.insert(id);
        }
        let uses = graph.uses(function);
        let can_be_bounded = !uses.intersects(Uses::NORMAL | Uses::INTEGRAL);
        if uses.intersects(Uses::AXES | Uses::FIELD) && can_be_bounded && seen.insert(function) {
            let tape = Tape::lower(graph, &[function]);
            let kind =
                if kind == FeatureKind::Layer && !follows_layer(program, &tape) { FeatureKind::Peak } else { kind };
            detectors.push(Detector { kind, tape });
        }
        if detectors.len() == MAX_DETECTORS {
            break;
        }
    }
    detectors
}

fn list_quotients(graph: &mut Graph, nodes: &[Id]) -> Vec<Tape> {
    let mut quotients = Vec::new();
    for &id in nodes {
        let node = graph.node(id);
        let (numerator, denominator) = match (node.op, node.args()) {
            (Op::Div, &[numerator, denominator]) => (numerator, denominator),
            (Op::Powi(exponent), &[base]) if exponent < 0 => (ONE, base),
            _ => continue,
        };
        // An even power has a pole where its base changes sign.
        let power = graph.node(denominator);
        let base = if matches!(power.op, Op::Powi(_)) { power.args()[0] } else { denominator };
        if graph.uses(base).contains(Uses::FIELD) && depends_only_on_values(graph, base) {
            let factors = keep_value_factors(graph, numerator);
            quotients.push(Tape::lower(graph, &[base, factors]));
        }
    }
    quotients
}

fn depends_only_on_values(graph: &mut Graph, id: Id) -> bool {
    let is_allowed = |var: &Var| {
        matches!(var, Var::Param(_) | Var::State(StateVariable::Jet { orders: MultiIndex::NONE, side: Side::Here, .. }))
    };
    Tape::lower(graph, &[id]).inputs.iter().all(is_allowed)
}

/// The product of those factors of `product` that depend on the fields' values alone.
fn keep_value_factors(graph: &mut Graph, product: Id) -> Id {
    let mut kept = ONE;
    let mut pending = vec![product];
    while let Some(id) = pending.pop() {
        let node = graph.node(id);
        if matches!(node.op, Op::Mul | Op::Neg) && !graph.exceeds_work_limit() {
            graph.add_work(1);
            pending.extend(node.args());
        } else if graph.uses(id).contains(Uses::FIELD) && depends_only_on_values(graph, id) {
            kept = graph.mul(kept, id);
        }
    }
    kept
}

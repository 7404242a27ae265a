//! Interned expressions: equal terms are one node, so a residual and its rows share their work.

mod derive;
mod op;
mod picard;
mod simplify;

pub(crate) use derive::Gradient;
pub use op::{Function, InputCall, MAX_AXES, MultiIndex, Op, Point, Side, StateVariable, Var};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::limits;

/// A node of a [`Graph`]. Operands come before the nodes that use them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id(u32);

pub(crate) const ZERO: Id = Id(0);
pub(crate) const ONE: Id = Id(1);

bitflags::bitflags! {
    /// What an expression depends on. The lowest bits are the axes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Uses: u16 {
        const AXES = 0b1111;
        const PARAM = 1 << 4;
        const INPUT = 1 << 5;
        const NORMAL = 1 << 6;
        const FIELD = 1 << 7;
        const UNKNOWN = 1 << 8;
        const INTEGRAL = 1 << 9;
        const JUMP = 1 << 10;
        const SOLUTION = Self::FIELD.bits() | Self::UNKNOWN.bits() | Self::INTEGRAL.bits();
    }
}

impl Uses {
    pub fn axis(axis: usize) -> Self {
        Self::from_bits_retain(1 << axis)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub op: Op,
    args: [Id; MAX_AXES],
}

impl Node {
    pub fn args(&self) -> &[Id] {
        &self.args[..self.op.arity()]
    }
}

#[derive(Clone)]
struct Entry {
    node: Node,
    uses: Uses,
    /// Known when the node depends on nothing, even if it is kept as a formula, like `2*pi`.
    value: Option<f64>,
}

#[derive(Clone)]
pub(crate) struct Graph {
    entries: Vec<Entry>,
    interned: FxHashMap<Node, Id>,
    /// The axes along which an integral still varies: time, if there is one.
    time: Uses,
    work: usize,
    derivatives: [FxHashMap<Id, Id>; MAX_AXES],
    gradients: FxHashMap<Id, Gradient>,
    /// The switches that a derivative has been taken across, each with that derivative's axis.
    pub crossings: Vec<(Id, usize)>,
}

impl Graph {
    pub fn new(time: Option<usize>) -> Self {
        let mut graph = Self {
            entries: Vec::new(),
            interned: FxHashMap::default(),
            time: time.map_or(Uses::empty(), Uses::axis),
            work: 0,
            derivatives: Default::default(),
            gradients: FxHashMap::default(),
            crossings: Vec::new(),
        };
        assert_eq!([graph.constant(0.0), graph.constant(1.0)], [ZERO, ONE]);
        graph
    }

    pub fn node(&self, id: Id) -> Node {
        self.entries[id.0 as usize].node
    }

    pub fn uses(&self, id: Id) -> Uses {
        self.entries[id.0 as usize].uses
    }

    pub fn value(&self, id: Id) -> Option<f64> {
        self.entries[id.0 as usize].value
    }

    pub fn add_work(&mut self, work: usize) {
        self.work += work;
    }

    pub fn reset_work_counter(&mut self) {
        self.work = 0;
    }

    /// Past the limit every result is zero and every walk is empty, so callers need to ask only once, at the end.
    pub fn exceeds_work_limit(&self) -> bool {
        self.work > limits::MAX_WORK_STEPS
    }

    pub fn constant(&mut self, value: f64) -> Id {
        // Adding zero turns -0 into 0.
        self.intern(Op::constant(value + 0.0), &[])
    }

    pub fn var(&mut self, var: Var) -> Id {
        self.intern(Op::Var(var), &[])
    }

    fn intern(&mut self, op: Op, operands: &[Id]) -> Id {
        self.add_work(1);
        if self.exceeds_work_limit() {
            return ZERO;
        }
        let node = Node { op, args: std::array::from_fn(|k| operands.get(k).copied().unwrap_or(ZERO)) };
        // The key ignores the order of commutative operands; the node keeps the order first written.
        let mut key = node;
        if matches!(op, Op::Add | Op::Mul) {
            key.args[..2].sort();
        }
        if let Some(&id) = self.interned.get(&key) {
            return id;
        }
        let id = Id(self.entries.len() as u32);
        let value = self.result(op, operands);
        self.entries.push(Entry { node, uses: self.uses_of(node), value });
        self.interned.insert(key, id);
        id
    }

    /// The value of `op(operands)`, if it depends on nothing.
    fn result(&self, op: Op, operands: &[Id]) -> Option<f64> {
        let mut values = Point::default();
        for (value, &operand) in values.iter_mut().zip(operands) {
            *value = self.value(operand)?;
        }
        op.apply(values)
    }

    fn uses_of(&self, node: Node) -> Uses {
        let operands = node.args().iter().fold(Uses::empty(), |all, &arg| all | self.uses(arg));
        match node.op {
            Op::Var(Var::Coordinate(axis)) => Uses::axis(axis),
            Op::Var(Var::Normal(_)) => Uses::NORMAL,
            Op::Var(Var::Param(_)) => Uses::PARAM,
            Op::Var(Var::State(StateVariable::Jet { .. })) => Uses::FIELD | Uses::AXES,
            Op::Var(Var::State(StateVariable::Unknown(_))) => Uses::UNKNOWN,
            Op::Var(Var::State(StateVariable::Integral(_))) => Uses::INTEGRAL | self.time,
            Op::Integral => Uses::INTEGRAL | operands & self.time,
            Op::Input(_) => Uses::INPUT | operands,
            Op::Jump => Uses::JUMP | operands,
            _ => operands,
        }
    }

    /// The nodes under `roots`, operands first. The walk stays out of nodes that `enter` rejects.
    pub fn walk(&mut self, roots: &[Id], enter: impl Fn(&Self, Id) -> bool) -> Vec<Id> {
        let (mut order, mut seen) = (Vec::new(), FxHashSet::default());
        let mut stack: Vec<_> = roots.iter().rev().map(|&root| (root, false)).collect();
        while let Some((id, operands_done)) = stack.pop() {
            if operands_done {
                order.push(id);
            } else if !self.exceeds_work_limit() && enter(self, id) && seen.insert(id) {
                self.add_work(1);
                stack.push((id, true));
                stack.extend(self.node(id).args().iter().rev().map(|&arg| (arg, false)));
            }
        }
        if self.exceeds_work_limit() { Vec::new() } else { order }
    }

    /// Rebuilds `root` from the leaves up. `transform` sees each node that uses any of `within`, with its new operands.
    pub fn rewrite(
        &mut self,
        root: Id,
        within: Uses,
        mut transform: impl FnMut(&mut Self, Op, &[Id]) -> Option<Id>,
    ) -> Id {
        let mut rewritten = FxHashMap::default();
        for id in self.walk(&[root], |graph, id| graph.uses(id).intersects(within)) {
            let node = self.node(id);
            let args = node.args.map(|arg| rewritten.get(&arg).copied().unwrap_or(arg));
            let args = &args[..node.op.arity()];
            let new = transform(self, node.op, args).unwrap_or_else(|| self.apply(node.op, args));
            rewritten.insert(id, new);
        }
        rewritten.get(&root).copied().unwrap_or(root)
    }

    /// Replaces each variable for which `with` has an expression, all at once.
    pub fn substitute(&mut self, root: Id, mut with: impl FnMut(&mut Self, Var) -> Option<Id>) -> Id {
        self.rewrite(root, Uses::all(), |graph, op, _| if let Op::Var(var) = op { with(graph, var) } else { None })
    }

    /// The state variables under `roots`, in order.
    pub fn collect_state_variables(&mut self, roots: &[Id]) -> Vec<StateVariable> {
        let nodes = self.walk(roots, |graph, id| graph.uses(id).intersects(Uses::SOLUTION));
        let as_variable = |id| if let Op::Var(Var::State(variable)) = self.node(id).op { Some(variable) } else { None };
        let mut variables: Vec<_> = nodes.into_iter().filter_map(as_variable).collect();
        variables.sort();
        variables
    }
}

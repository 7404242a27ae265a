//! Picard rows: Newton's, with every coefficient lagged at the last iterate.

use rustc_hash::FxHashMap;

use super::{Gradient, Graph, Id, MAX_AXES, Op, StateVariable, Uses, ZERO};

impl Graph {
    /// In a product, the factor with the highest derivative stays live and the other is lagged. A whole power keeps
    /// one live factor. Denominators and all other functions are lagged entirely.
    pub fn picard_row(&mut self, root: Id) -> Gradient {
        let mut highest = FxHashMap::default();
        for id in self.walk(&[root], |graph, id| graph.uses(id).intersects(Uses::SOLUTION)) {
            let node = self.node(id);
            let of = |k: usize| highest.get(&node.args[k]).copied().flatten();
            let live_order = match node.op {
                Op::Var(super::Var::State(StateVariable::Jet { orders, .. })) => Some(1 + orders.total()),
                Op::Var(_) => Some(0),
                Op::Add | Op::Sub | Op::Mul => of(0).max(of(1)),
                Op::Select => of(1).max(of(2)),
                Op::Neg | Op::Div | Op::Powi(1..) => of(0),
                _ => None,
            };
            highest.insert(id, live_order);
        }
        let order = |id| highest.get(&id).copied().flatten();
        self.linearise(root, &mut FxHashMap::default(), |graph, id, mut d: [Id; MAX_AXES]| {
            let [a, b, ..] = graph.node(id).args;
            match graph.node(id).op {
                Op::Neg | Op::Add | Op::Sub | Op::Select => {}
                Op::Mul => d[usize::from(order(a) > order(b))] = ZERO,
                Op::Div => d[1] = ZERO,
                Op::Powi(n @ 1..) => {
                    let lagged = graph.powi(a, n - 1);
                    return graph.mul(lagged, d[0]);
                }
                _ => return ZERO,
            }
            graph.chain(id, d)
        })
    }
}

//! Forward Taylor jets through a network's activation.
//!
//! For `y = σ(z)` and `s = σ'(z)`, `dy = s·dz`, and `s` is a product of `y` and `z` or has a rule of the same
//! form. So Leibniz's rule gives each derivative from lower ones, in far fewer steps than repeated differentiation.

use std::collections::{BTreeMap, BTreeSet};

use crate::expr::{Graph, Id, ONE, ZERO};
use crate::{Activation, Function, MAX_AXES, MultiIndex, Point, Side, StateVariable, Tape, Var};

/// In an activation's tapes, the component that holds the jet of its argument.
pub const ARGUMENT: usize = 0;
/// The component that holds the bias, which is added to the argument's value.
pub const BIAS: usize = 1;
/// The component that holds the gradient of a loss in the result's jet.
pub const ADJOINT: usize = 2;
/// The component that holds the result's jet, on the way back.
pub const RESULT: usize = 3;

type Jet = BTreeMap<MultiIndex, Id>;

/// The derivatives that must be carried to get `requested`: these and all below them, the value first.
pub fn closure(requested: &[MultiIndex]) -> Vec<MultiIndex> {
    let mut all = BTreeSet::from([MultiIndex::NONE]);
    let mut pending = requested.to_vec();
    while let Some(orders) = pending.pop() {
        if all.insert(orders) {
            pending.extend((0..MAX_AXES).map(|axis| {
                let mut lower = orders;
                lower.0[axis] = lower.0[axis].saturating_sub(1);
                lower
            }));
        }
    }
    all.into_iter().collect()
}

/// `total - subset` and the multi-index binomial coefficient, or `None` unless `subset <= total`.
fn split_orders(total: MultiIndex, subset: MultiIndex) -> Option<(MultiIndex, f64)> {
    let (mut rest, mut binomial) = (total, 1.0);
    for (rest, taken) in rest.0.iter_mut().zip(subset.0) {
        *rest = rest.checked_sub(taken)?;
        binomial = (1..=taken).fold(binomial, |binomial, k| binomial * f64::from(*rest + k) / f64::from(k));
    }
    Some((rest, binomial))
}

/// The sum of products, each times its factor. Like ones are gathered.
fn sum_of_products(graph: &mut Graph, terms: impl Iterator<Item = (f64, Id, Id)>) -> Id {
    let mut factors = BTreeMap::new();
    terms.for_each(|(factor, a, b)| *factors.entry(graph.mul(a, b)).or_insert(0.0) += factor);
    factors.into_iter().fold(ZERO, |sum, (product, factor)| {
        let term = graph.scale(factor, product);
        graph.add(sum, term)
    })
}

/// A derivative of `a·b`.
fn leibniz(graph: &mut Graph, orders: MultiIndex, a: &Jet, b: impl Fn(MultiIndex) -> Id) -> Id {
    let term =
        |(&lower, &a): (&MultiIndex, &Id)| split_orders(orders, lower).map(|(rest, binomial)| (binomial, a, b(rest)));
    sum_of_products(graph, a.iter().filter_map(term))
}

/// A derivative of the function whose differential is `sigma_prime·dz`. Its value is not known.
fn differentiate_by_chain_rule(graph: &mut Graph, orders: MultiIndex, sigma_prime: &Jet, z: &Jet) -> Option<Id> {
    let axis = orders.steps().next()?;
    Some(leibniz(graph, split_orders(orders, MultiIndex::along(axis, 1))?.0, sigma_prime, |rest| z[&rest.raised(axis)]))
}

impl Activation {
    fn value(self, graph: &mut Graph, z: Id) -> Id {
        match self {
            Self::Sin => graph.call(Function::Sin, z),
            Self::Tanh => graph.call(Function::Tanh, z),
            Self::Gaussian => {
                let square = graph.powi(z, 2);
                let exponent = graph.neg(square);
                graph.call(Function::Exp, exponent)
            }
        }
    }

    /// A derivative of `σ'(z)`, from those of `y` up to it.
    fn differentiate_sigma_prime(self, graph: &mut Graph, orders: MultiIndex, z: &Jet, y: &Jet) -> Id {
        match self {
            Self::Sin => match differentiate_by_chain_rule(graph, orders, y, z) {
                Some(negative) => graph.neg(negative),
                None => graph.call(Function::Cos, z[&orders]),
            },
            Self::Tanh => {
                let square = leibniz(graph, orders, y, |rest| y[&rest]);
                graph.sub(if orders == MultiIndex::NONE { ONE } else { ZERO }, square)
            }
            Self::Gaussian => {
                let product = leibniz(graph, orders, y, |rest| z[&rest]);
                graph.scale(-2.0, product)
            }
        }
    }
}

fn variables(graph: &mut Graph, component: usize, jet: &[MultiIndex]) -> Jet {
    jet.iter()
        .map(|&orders| (orders, graph.var(Var::State(StateVariable::Jet { component, orders, side: Side::Here }))))
        .collect()
}

/// Two tapes over a [`closure`]: the jet of `activation(argument + bias)`, and the loss's gradient in the argument's jet.
pub fn activation(activation: Activation, jet: &[MultiIndex]) -> [Tape; 2] {
    let graph = &mut Graph::new(None);
    let [mut z, bias, adjoint, result] =
        [ARGUMENT, BIAS, ADJOINT, RESULT].map(|component| variables(graph, component, jet));
    z.insert(MultiIndex::NONE, graph.add(z[&MultiIndex::NONE], bias[&MultiIndex::NONE]));

    let (mut y, mut sigma_prime) = (Jet::new(), Jet::new());
    for &orders in jet {
        let value = differentiate_by_chain_rule(graph, orders, &sigma_prime, &z)
            .unwrap_or_else(|| activation.value(graph, z[&orders]));
        y.insert(orders, value);
        sigma_prime.insert(orders, activation.differentiate_sigma_prime(graph, orders, &z, &y));
    }

    let sigma_prime: Jet =
        jet.iter().map(|&orders| (orders, activation.differentiate_sigma_prime(graph, orders, &z, &result))).collect();
    let gradient = |&orders: &MultiIndex| {
        let term = |(&higher, &adjoint): (&MultiIndex, &Id)| {
            split_orders(higher, orders).map(|(rest, binomial)| (binomial, adjoint, sigma_prime[&rest]))
        };
        sum_of_products(graph, adjoint.iter().filter_map(term))
    };
    let backward = jet.iter().map(gradient).collect();
    [y.into_values().collect(), backward].map(|outputs: Vec<Id>| Tape::lower(graph, &outputs))
}

/// Over the coordinates, the jets of some functions of the offset `d` from `centre` along `axes`, and of its length `r`,
/// which is rounded off within `core`. If `is_sharp`, they are each `d/r` and then `1 - 2·ln(r)/ln(core)`. Otherwise
/// they are each `d·d/r`, row by row up to the diagonal.
pub fn radial(centre: Point, axes: &[usize], core: f64, is_sharp: bool, jet: &[MultiIndex]) -> Tape {
    let graph = &mut Graph::new(None);
    let offset = |&axis: &usize| {
        let (coordinate, centre) = (graph.var(Var::Coordinate(axis)), graph.constant(centre[axis]));
        graph.sub(coordinate, centre)
    };
    let offsets: Vec<_> = axes.iter().map(offset).collect();
    let rounded = [&offsets[..], &[graph.constant(core)]].concat();
    let square = graph.inner_product(&rounded, &rounded);
    let (distance, logarithm) = (graph.call(Function::Sqrt, square), graph.call(Function::Ln, square));
    let mut values: Vec<_> = offsets.iter().map(|&offset| graph.div(offset, distance)).collect();
    if is_sharp {
        let logarithm = graph.scale(-core.ln().recip(), logarithm);
        values.push(graph.add(logarithm, ONE));
    } else {
        let pairs = (0..axes.len()).flat_map(|row| (0..=row).map(move |column| (row, column)));
        values = pairs.map(|(row, column)| graph.mul(values[row], offsets[column])).collect();
    }
    let pairs = values.into_iter().flat_map(|value| jet.iter().map(move |&orders| (value, orders)));
    let outputs: Vec<_> = pairs.map(|(value, orders)| graph.partial(value, orders)).collect();
    Tape::lower(graph, &outputs)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NoInputs;

    #[test]
    fn both_tapes_agree_with_the_chain_rule_and_are_shorter() {
        let jet = closure(&[MultiIndex([4, 0, 0, 0]), MultiIndex([2, 2, 0, 0]), MultiIndex([0, 1, 2, 1])]);
        let run = |tape: &Tape, results: &[f64]| {
            let read = |var| {
                let Var::State(StateVariable::Jet { component, orders, .. }) = var else { unreachable!() };
                let index = jet.binary_search(&orders).unwrap();
                if component == RESULT { results[index] } else { (1.7 * index as f64 + component as f64 + 0.3).sin() }
            };
            tape.evaluate(read, &NoInputs, |outputs| outputs.collect::<Vec<_>>())
        };
        for kind in [Activation::Sin, Activation::Tanh, Activation::Gaussian] {
            let graph = &mut Graph::new(None);
            let [z, bias, adjoint] = [ARGUMENT, BIAS, ADJOINT].map(|component| variables(graph, component, &jet));
            let (z, value) = (z[&MultiIndex::NONE], kind.value(graph, z[&MultiIndex::NONE]));
            let forward: Vec<_> = jet.iter().map(|&orders| graph.partial(value, orders)).collect();
            let loss = graph.inner_product(&adjoint.into_values().collect::<Vec<_>>(), &forward);
            let backward = graph.gradient(loss)[..jet.len()].iter().map(|entry| entry.1).collect();
            let shifted = graph.add(z, bias[&MultiIndex::NONE]);
            let biased = |_: &mut Graph, var| (var == Var::State(StateVariable::value(ARGUMENT))).then_some(shifted);

            let tapes = activation(kind, &jet);
            let results = run(&tapes[0], &[]);
            for (tape, expected) in tapes.iter().zip([forward, backward]) {
                let expected: Vec<_> = expected.into_iter().map(|id| graph.substitute(id, biased)).collect();
                let expected = Tape::lower(graph, &expected);
                assert!(tape.steps.len() < expected.steps.len());
                for (actual, expected) in run(tape, &results).into_iter().zip(run(&expected, &[])) {
                    assert!(
                        (actual - expected).abs() < 1e-12 * expected.abs().max(1.0),
                        "{kind:?}: {actual} is not {expected}"
                    );
                }
            }
        }
    }
}

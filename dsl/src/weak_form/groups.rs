//! Partitions the components into groups, so that the cost of a solve follows their coupling.

use std::collections::{BTreeMap, HashSet};

use pathfinding::undirected::connected_components::connected_components;

use super::{DivergenceForm, FieldGroup, WeakTerm, WeakTerms};
use crate::StateVariable;
use crate::expr::{Graph, Id};

/// Up to this many components form one group: a direct solve then costs less than an iteration between groups.
const MAX_UNPARTITIONED_COMPONENTS: usize = 4;

/// `conditions` holds each residual of each condition, with the index of its constraint.
pub(super) fn build_groups(
    graph: &mut Graph,
    equations: &[DivergenceForm],
    conditions: &[(usize, Id)],
) -> Vec<FieldGroup> {
    let mut by_component: Vec<_> = equations.iter().collect();
    by_component.sort_by_key(|equation| equation.component);
    let partition = partition_components(graph, &by_component, conditions);
    let mut group_indices = vec![0; equations.len()];
    for (index, components) in partition.iter().enumerate() {
        components.iter().for_each(|&component| group_indices[component] = index);
    }
    let mut residuals = vec![BTreeMap::<usize, Vec<Id>>::new(); partition.len()];
    for &(constraint, residual) in conditions {
        if let Some(&(component, _)) = list_variables(graph, &[residual]).first() {
            residuals[group_indices[component]].entry(constraint).or_default().push(residual);
        }
    }
    let groups = partition.into_iter().zip(residuals);
    groups.map(|(components, residuals)| lower_group(graph, &by_component, components, residuals)).collect()
}

/// The component and the derivative order of each variable under `roots`.
fn list_variables(graph: &mut Graph, roots: &[Id]) -> Vec<(usize, usize)> {
    let describe = |variable| match variable {
        StateVariable::Jet { component, orders, .. } => Some((component, orders.total())),
        _ => None,
    };
    graph.collect_state_variables(roots).into_iter().filter_map(describe).collect()
}

/// Only a primary's value in another primary's source is a coupling weak enough to cross groups.
fn partition_components(
    graph: &mut Graph,
    equations: &[&DivergenceForm],
    conditions: &[(usize, Id)],
) -> Vec<Vec<usize>> {
    let components: Vec<_> = (0..equations.len()).collect();
    if components.len() <= MAX_UNPARTITIONED_COMPONENTS {
        return vec![components];
    }
    let mut neighbours = vec![Vec::new(); equations.len()];
    let mut connect = |first: usize, second: usize| {
        neighbours[first].push(second);
        neighbours[second].push(first);
    };
    for equation in equations {
        for (component, _) in list_variables(graph, &equation.flux) {
            connect(equation.component, component);
        }
        for (component, order) in list_variables(graph, &[equation.source]) {
            if order > 0 || !equation.is_primary() || !equations[component].is_primary() {
                connect(equation.component, component);
            }
        }
    }
    for &(_, residual) in conditions {
        list_variables(graph, &[residual]).windows(2).for_each(|pair| connect(pair[0].0, pair[1].0));
    }
    let sort = |set: HashSet<usize>| {
        let mut members: Vec<_> = set.into_iter().collect();
        members.sort_unstable();
        members
    };
    let sets = connected_components(&components, |&component| neighbours[component].clone());
    let mut partition: Vec<_> = sets.into_iter().map(sort).collect();
    partition.sort_unstable();
    partition
}

fn lower_group(
    graph: &mut Graph,
    equations: &[&DivergenceForm],
    mut components: Vec<usize>,
    conditions: BTreeMap<usize, Vec<Id>>,
) -> FieldGroup {
    components.sort_by_key(|&component| !equations[component].is_primary());
    let mut expressions = Vec::new();
    for (row, &component) in components.iter().enumerate() {
        let channels = std::iter::once(&equations[component].source).chain(&equations[component].flux);
        expressions.extend(channels.enumerate().map(|(channel, &id)| (WeakTerm { row, channel }, id)));
    }
    let volume = WeakTerms::lower(graph, &expressions, |_| true, |_| true);
    let surface =
        WeakTerms::lower(graph, &expressions, |term| term.channel > 0, |entry| entry.term.channel + entry.channel > 0);
    let lower_condition = |(constraint, residuals): (usize, Vec<Id>)| {
        let rows: Vec<_> =
            residuals.into_iter().enumerate().map(|(row, id)| (WeakTerm { row, channel: 0 }, id)).collect();
        (constraint, WeakTerms::lower(graph, &rows, |_| true, |_| true))
    };
    FieldGroup {
        primary_count: components.iter().filter(|&&component| equations[component].is_primary()).count(),
        conditions: conditions.into_iter().map(lower_condition).collect(),
        components,
        volume,
        surface,
    }
}

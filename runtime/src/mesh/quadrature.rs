//! One-dimensional quadrature rules, and the weighted point sets that are their tensor products.

use std::num::NonZeroUsize;

use raphson_dsl::{MAX_AXES, Point, PointWithNormal, with_coordinate};

use super::cell::Cell;

/// A node of a one-dimensional rule on `[0, 1]`.
#[derive(Clone, Copy)]
pub(crate) struct QuadratureNode {
    pub position: f64,
    pub weight: f64,
}

/// A one-dimensional rule for each axis. The weights of each sum to one.
#[derive(Clone)]
pub(crate) struct QuadratureRule(pub [Vec<QuadratureNode>; MAX_AXES]);

impl QuadratureRule {
    /// The Gauss-Legendre rule with `node_count` nodes along every axis.
    pub fn gauss(node_count: usize) -> Self {
        let rule = gauss_quad::GaussLegendre::new(NonZeroUsize::new(node_count).unwrap_or(NonZeroUsize::MIN));
        let nodes: Vec<_> = rule
            .iter()
            .map(|(position, weight)| QuadratureNode { position: 0.5 * (position + 1.0), weight: 0.5 * weight })
            .collect();
        Self(std::array::from_fn(|_| nodes.clone()))
    }

    /// Evenly spaced nodes, each at the fraction `offset[axis]` of its subinterval.
    pub fn uniform(node_counts: [usize; MAX_AXES], offset: Point) -> Self {
        Self(std::array::from_fn(|axis| {
            let node_count = node_counts[axis] as f64;
            let build_node = |index: usize| QuadratureNode {
                position: (index as f64 + offset[axis]) / node_count,
                weight: 1.0 / node_count,
            };
            (0..node_counts[axis]).map(build_node).collect()
        }))
    }

    pub fn nodes(&self, axis: usize) -> &[QuadratureNode] {
        &self.0[axis]
    }

    /// Adds a node of weight zero at `position` along every axis.
    pub(super) fn add_unweighted_node(&mut self, position: f64) {
        for nodes in &mut self.0 {
            nodes.push(QuadratureNode { position, weight: 0.0 });
        }
    }
}

/// Points with normals and weights. On one cell, the weights are fractions of its measure.
#[derive(Clone, Debug, Default)]
pub(crate) struct QuadraturePoints {
    pub nodes: Vec<PointWithNormal>,
    pub weights: Vec<f64>,
}

impl QuadraturePoints {
    pub(super) fn single(point: Point) -> Self {
        Self { nodes: vec![point.into()], weights: vec![1.0] }
    }

    /// The tensor-product rule on all of `cell`, ignoring the regions.
    pub fn grid(cell: &Cell, rule: &QuadratureRule) -> Self {
        cell.free_axes().fold(Self::single(cell.low), |points, axis| points.extrude(cell, axis, rule))
    }

    pub fn push(&mut self, node: PointWithNormal, weight: f64) {
        self.nodes.push(node);
        self.weights.push(weight);
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Each node with its weight.
    pub fn iter(&self) -> impl Iterator<Item = (PointWithNormal, f64)> {
        self.nodes.iter().copied().zip(self.weights.iter().copied())
    }

    pub fn points(&self) -> impl Iterator<Item = Point> + Clone {
        self.nodes.iter().map(|node| node.point)
    }

    /// The same points in the reference coordinates of `cell`.
    pub fn into_reference(mut self, cell: &Cell) -> Self {
        for node in &mut self.nodes {
            node.point = cell.to_reference(node.point);
        }
        self
    }

    /// The tensor product with `rule` along one `axis` of `cell`. That axis varies fastest.
    pub(super) fn extrude(&self, cell: &Cell, axis: usize, rule: &QuadratureRule) -> Self {
        let mut product = Self::default();
        for (node, weight) in self.iter() {
            for axis_node in rule.nodes(axis) {
                let point = with_coordinate(node.point, axis, cell.interpolate(axis, axis_node.position));
                product.push(PointWithNormal { point, ..node }, weight * axis_node.weight);
            }
        }
        product
    }
}

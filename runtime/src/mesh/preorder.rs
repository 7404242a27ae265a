//! A mesh as a flat list that does not depend on the size of the domain, which is how model files store it.

use raphson_dsl::Domain;

use super::cell::Cell;
use super::tree::{CellTree, Mesh};

/// The deepest tree that is read, which bounds the recursion on a corrupt file.
const MAX_TREE_DEPTH: usize = 200;

/// A cut's axis and its position as a fraction of the root cell, or `None` for a leaf.
pub(crate) type PreorderNode = Option<(usize, f64)>;

struct PreorderReader<'a> {
    domain: &'a Domain<'a>,
    root_cell: Cell,
    nodes: &'a mut dyn Iterator<Item = PreorderNode>,
}

impl PreorderReader<'_> {
    /// Reads the subtree of `cell`, and adds its patches to `mesh`.
    fn read_subtree(&mut self, mesh: &mut Mesh, cell: Cell, depth: usize) -> Option<CellTree> {
        let Some((axis, fraction)) = self.nodes.next()? else { return Some(mesh.add_leaf(self.domain, cell)) };
        if axis >= self.domain.program.axes.len() || depth >= MAX_TREE_DEPTH {
            return None;
        }
        let position = self.snap_to_split(axis, self.root_cell.interpolate(axis, fraction));
        let is_inside = cell.low[axis] < position && position < cell.high[axis];
        if !is_inside {
            return None;
        }
        let [lower_cell, upper_cell] = cell.cut(axis, position);
        let lower = self.read_subtree(mesh, lower_cell, depth + 1)?;
        let upper = self.read_subtree(mesh, upper_cell, depth + 1)?;
        Some(CellTree::Cut { axis, position, is_fixed: false, children: Box::new([lower, upper]) })
    }

    /// Removes the rounding error from a cut that lies on one of the domain's splits.
    fn snap_to_split(&self, axis: usize, position: f64) -> f64 {
        let tolerance = self.domain.position_tolerance(axis);
        self.domain.splits(axis).into_iter().find(|split| (split - position).abs() <= tolerance).unwrap_or(position)
    }
}

impl Mesh {
    /// The tree's nodes in preorder, lower child first, with positions relative to `root_cell`.
    pub fn to_preorder(&self, root_cell: &Cell) -> Vec<PreorderNode> {
        let mut nodes = Vec::new();
        let mut stack = vec![&self.tree];
        while let Some(tree) = stack.pop() {
            if let CellTree::Cut { axis, position, ref children, .. } = *tree {
                nodes.push(Some((axis, (position - root_cell.low[axis]) / root_cell.width(axis))));
                stack.extend(children.iter().rev());
            } else {
                nodes.push(None);
            }
        }
        nodes
    }

    /// The inverse of [`Self::to_preorder`]. `None` if `nodes` does not describe a tree of cells within `root_cell`.
    pub fn from_preorder(
        domain: &Domain,
        root_cell: Cell,
        nodes: &mut dyn Iterator<Item = PreorderNode>,
    ) -> Option<Self> {
        let mut mesh = Self::empty();
        mesh.tree = PreorderReader { domain, root_cell, nodes }.read_subtree(&mut mesh, root_cell, 0)?;
        Some(mesh)
    }
}

//! A binary tree of cells that covers the domain's box. The leaves that intersect the domain are the patches.

use raphson_dsl::{Domain, Point, Program};

use super::cell::Cell;
use super::cut_cells::fit_bounding_box;
use crate::linalg::EliminationTree;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum CellTree {
    /// A leaf that lies outside the domain.
    Empty,
    Patch(usize),
    Cut {
        axis: usize,
        position: f64,
        /// Whether the cut lies on a split or on a jump in the data, so that coarsening must keep it.
        is_fixed: bool,
        /// The lower side, then the upper.
        children: Box<[CellTree; 2]>,
    },
}

impl CellTree {
    /// The order of nested dissection that the cuts give.
    pub fn to_elimination_tree(&self) -> EliminationTree {
        match self {
            Self::Empty => EliminationTree::Empty,
            Self::Patch(_) => EliminationTree::Leaf,
            Self::Cut { children, .. } => {
                EliminationTree::branch(children[0].to_elimination_tree(), children[1].to_elimination_tree())
            }
        }
    }
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Mesh {
    pub tree: CellTree,
    /// Each patch's cell, in the order of the tree's leaves.
    pub cells: Vec<Cell>,
    /// The part of each cell that its basis spans: all of it, unless a region cuts it.
    pub bounding_boxes: Vec<Cell>,
}

/// Given the mesh being built and a subtree of the old mesh, adds and returns a replacement, or returns `None`.
type SubtreeReplacer<'a> = dyn Fn(&mut Mesh, &CellTree) -> Option<CellTree> + 'a;

impl Mesh {
    pub(super) fn empty() -> Self {
        Self { tree: CellTree::Empty, cells: Vec::new(), bounding_boxes: Vec::new() }
    }

    /// One patch over `cell`, ignoring the regions.
    pub fn single(cell: Cell) -> Self {
        Self { tree: CellTree::Patch(0), cells: vec![cell], bounding_boxes: vec![cell] }
    }

    /// The domain's box, with fixed cuts at the sorted positions `cuts[axis]`.
    pub fn new(domain: &Domain, cuts: &[Vec<f64>]) -> Self {
        let cuts: Vec<_> = cuts.iter().map(Vec::as_slice).collect();
        let mut mesh = Self::empty();
        mesh.tree = mesh.add_subtree(domain, Cell::bounding_box(domain), &cuts, true);
        mesh
    }

    /// Adds the patches of a balanced subtree that divides `cell` at the sorted positions `cuts[axis]`.
    fn add_subtree(&mut self, domain: &Domain, cell: Cell, cuts: &[&[f64]], is_fixed: bool) -> CellTree {
        let cut_axes = (0..cuts.len()).filter(|&axis| !cuts[axis].is_empty());
        let Some(axis) = cut_axes.max_by_key(|&axis| cuts[axis].len()) else { return self.add_leaf(domain, cell) };
        let median = cuts[axis].len() / 2;
        let position = cuts[axis][median];
        let [lower_cell, upper_cell] = cell.cut(axis, position);
        let mut child_cuts = cuts.to_vec();
        child_cuts[axis] = &cuts[axis][..median];
        let lower = self.add_subtree(domain, lower_cell, &child_cuts, is_fixed);
        child_cuts[axis] = &cuts[axis][median + 1..];
        let upper = self.add_subtree(domain, upper_cell, &child_cuts, is_fixed);
        CellTree::Cut { axis, position, is_fixed, children: Box::new([lower, upper]) }
    }

    /// Adds `cell` as a patch, unless it lies outside the domain.
    pub(super) fn add_leaf(&mut self, domain: &Domain, cell: Cell) -> CellTree {
        match fit_bounding_box(domain, &cell) {
            Some(bounding_box) => self.add_patch(cell, bounding_box),
            None => CellTree::Empty,
        }
    }

    fn add_patch(&mut self, cell: Cell, bounding_box: Cell) -> CellTree {
        self.cells.push(cell);
        self.bounding_boxes.push(bounding_box);
        CellTree::Patch(self.cells.len() - 1)
    }

    /// A copy in which `replace` may replace any subtree.
    fn replace_subtrees(&self, replace: &SubtreeReplacer) -> Self {
        let mut mesh = Self::empty();
        mesh.tree = self.copy_subtree(&self.tree, &mut mesh, replace);
        mesh
    }

    fn copy_subtree(&self, tree: &CellTree, target: &mut Self, replace: &SubtreeReplacer) -> CellTree {
        if let Some(replacement) = replace(target, tree) {
            return replacement;
        }
        match *tree {
            CellTree::Empty => CellTree::Empty,
            CellTree::Patch(patch) => target.add_patch(self.cells[patch], self.bounding_boxes[patch]),
            CellTree::Cut { axis, position, is_fixed, ref children } => {
                let children = children.each_ref().map(|child| self.copy_subtree(child, target, replace));
                CellTree::Cut { axis, position, is_fixed, children: Box::new(children) }
            }
        }
    }

    /// Bisects each patch along the axes in `axes_by_patch[patch]`.
    pub fn refine_patches(&self, domain: &Domain, axes_by_patch: &[Vec<usize>]) -> Self {
        let mut axes_by_patch = axes_by_patch.to_vec();
        if let Some(time) = domain.program.time
            && domain.program.integral_count() > 0
        {
            self.align_time_cuts(time, &mut axes_by_patch);
        }
        self.replace_subtrees(&|target, tree| {
            let &CellTree::Patch(patch) = tree else { return None };
            if axes_by_patch[patch].is_empty() {
                return None;
            }
            let centre = self.bounding_boxes[patch].centre();
            let mut cuts: Vec<&[f64]> = vec![&[]; centre.len()];
            for &axis in &axes_by_patch[patch] {
                cuts[axis] = std::slice::from_ref(&centre[axis]);
            }
            Some(target.add_subtree(domain, self.cells[patch], &cuts, false))
        })
    }

    /// Extends a bisection in time to all patches with the same start time, so that each of [`Self::slabs`] spans
    /// space.
    fn align_time_cuts(&self, time: usize, axes_by_patch: &mut [Vec<usize>]) {
        let mut bisected_start_times = Vec::new();
        for (cell, axes) in self.cells.iter().zip(axes_by_patch.iter()) {
            if axes.contains(&time) {
                bisected_start_times.push(cell.low[time]);
            }
        }
        for (cell, axes) in self.cells.iter().zip(axes_by_patch) {
            if bisected_start_times.contains(&cell.low[time]) {
                axes.push(time);
            }
        }
    }

    /// Merges each pair of sibling patches for which `can_merge(union, cut_axis)` holds.
    pub fn coarsen_patches(&self, can_merge: impl Fn(&Cell, usize) -> bool) -> Self {
        self.replace_subtrees(&|target, tree| {
            let CellTree::Cut { axis, is_fixed: false, ref children, .. } = *tree else { return None };
            let [CellTree::Patch(lower), CellTree::Patch(upper)] = **children else { return None };
            let union = Cell { low: self.cells[lower].low, high: self.cells[upper].high };
            can_merge(&union, axis).then(|| target.add_patch(union, union))
        })
    }

    /// The same patches over another `interval` of `axis`. No cut may lie along that axis.
    pub fn with_interval(&self, axis: usize, interval: [f64; 2]) -> Self {
        let move_cells = |cells: &[Cell]| cells.iter().map(|cell| cell.with_interval(axis, interval)).collect();
        Self {
            tree: self.tree.clone(),
            cells: move_cells(&self.cells),
            bounding_boxes: move_cells(&self.bounding_boxes),
        }
    }

    /// The first patch of each time interval on which an integral has its own coefficients. With integrals, all of
    /// space is cut at the same times.
    pub fn slabs(&self, program: &Program) -> Vec<usize> {
        let Some(time) = program.time.filter(|_| program.integral_count() > 0) else { return vec![0] };
        let start_time = |patch: usize| self.cells[patch].low[time];
        let mut first_patches: Vec<_> = (0..self.cells.len()).collect();
        first_patches.sort_by(|&first, &second| start_time(first).total_cmp(&start_time(second)));
        first_patches.dedup_by_key(|patch| start_time(*patch));
        first_patches
    }

    /// The patch that contains `point`. A point on a cut belongs to the upper side.
    pub fn locate(&self, point: Point) -> usize {
        let mut tree = &self.tree;
        while let CellTree::Cut { axis, position, children, .. } = tree {
            tree = &children[usize::from(point[*axis] >= *position)];
        }
        if let CellTree::Patch(patch) = tree {
            return *patch;
        }
        // The point lies on the boundary, or in a sliver too thin to have a patch. Use the nearest one.
        let distance =
            |patch: usize| self.bounding_boxes[patch].to_reference(point).into_iter().map(f64::abs).fold(0.0, f64::max);
        let patches = 0..self.bounding_boxes.len();
        patches.min_by(|&first, &second| distance(first).total_cmp(&distance(second))).unwrap_or(0)
    }

    /// The patches whose cells touch `cell`.
    pub fn find_touching_patches(&self, cell: &Cell) -> Vec<usize> {
        let mut patches = Vec::new();
        let mut stack = vec![&self.tree];
        while let Some(tree) = stack.pop() {
            match tree {
                CellTree::Empty => {}
                CellTree::Patch(patch) => patches.push(*patch),
                CellTree::Cut { axis, position, children, .. } => {
                    let [lower, upper] = &**children;
                    if cell.high[*axis] >= *position {
                        stack.push(upper);
                    }
                    if cell.low[*axis] <= *position {
                        stack.push(lower);
                    }
                }
            }
        }
        patches
    }
}
